"""The extraction stages: run an extractor on one shard of the images, and merge the shards."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import batched
from typing import Any, Protocol

import torch
from PIL import Image

from vqaflow.config.components import build_component
from vqaflow.engine.interruption import divide_into_resumable_parts
from vqaflow.engine.stage import ScratchDirectory
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.features import store
from vqaflow.features.image_signatures import read_image_signatures
from vqaflow.features.images import ImageCollection
from vqaflow.gpu import devices
from vqaflow.io.files import read_json, write_json, write_text
from vqaflow.io.progress import create_progress_bar
from vqaflow.stages.directories import ExtractionDirectory, ShardDirectory
from vqaflow.stages.features import ExtractShardStage, JoinShardsStage, ReusableExtraction

type ImageLoader = Callable[[str], Image.Image]  # by image id

log = logging.getLogger(__name__)


class Extractor(Protocol):
    batch_size: int

    def prepare(self, image: Image.Image) -> Any:
        """Return the network's input for `image`. This method runs in the decoding threads."""

    def __call__(self, prepared: list[Any]) -> list[tuple[torch.Tensor, ...]]:
        """Return each image's features (regions × width), boxes (regions × 4, in 0..1) and optional class indices."""


def extract_feature_shard(stage: ExtractShardStage, output: ShardDirectory) -> None:
    """Write the features of one shard, reusing those of previous extractions and of interrupted attempts."""
    scratch = ScratchDirectory.from_output(output)
    source_paths = [source.path for source in stage.images]
    images = ImageCollection(source_paths)
    write_text(output.image_count_file, str(len(images.image_ids)))
    if not (shard_ids := images.image_ids[stage.index :: stage.count]):
        return
    all_signatures = read_image_signatures(source_paths, stage.fingerprint_directory)
    signatures = {image_id: all_signatures[image_id] for image_id in shard_ids}

    def load_image(image_id: str) -> Image.Image:
        return images.load_image(image_id, signatures[image_id])

    with ExitStack() as open_files:
        blocks: dict[str, store.ImageFeatureBlock] = {}
        for extraction in stage.donors:
            missing = {image_id: signature for image_id, signature in signatures.items() if image_id not in blocks}
            blocks |= _open_reusable_features(extraction, missing, scratch, open_files)
        new_ids = [image_id for image_id in shard_ids if image_id not in blocks]
        saved_ids = {image_id for path in scratch.list_parts() for image_id in store.FeatureStore(path).image_ids}
        pending_ids = [image_id for image_id in new_ids if image_id not in saved_ids]
        log.info("Images to extract: %d. Reused: %d.", len(pending_ids), len(shard_ids) - len(pending_ids))
        if pending_ids:
            _extract_with_checkpoints(stage, load_image, pending_ids, len(new_ids), scratch)
        for path in scratch.list_parts():
            blocks |= store.open_feature_blocks(path, open_files)
        store.write_feature_store(output.store, blocks)
    write_json(output.image_signatures, {"signatures": signatures})


def merge_feature_shards(stage: JoinShardsStage, output: ExtractionDirectory) -> None:
    nonempty_shards = [shard for shard in stage.shards if shard.store.exists()]
    blocks: dict[str, store.ImageFeatureBlock] = {}
    signatures: dict[str, str] = {}
    with ExitStack() as open_files:
        for shard in nonempty_shards:
            shard_blocks = store.open_feature_blocks(shard.store, open_files)
            if duplicate_ids := blocks.keys() & shard_blocks.keys():
                raise UserError(f"Image {format_list(sorted(duplicate_ids))} occurs twice. Keep one copy of each.")
            blocks |= shard_blocks
            if shard.image_signatures.exists():
                signatures |= read_json(shard.image_signatures)["signatures"]
        store.write_feature_store(output.store, blocks)
    count = len(blocks)
    if any(int(shard.image_count_file.read_text()) != count for shard in stage.shards):
        raise UserError(f"The shards hold {count:,} images, which is not all of them. Run with --forcerun extract.")
    write_json(output.image_signatures, {"signatures": signatures})


def _open_reusable_features(
    extraction: ReusableExtraction, signatures: dict[str, str], scratch: ScratchDirectory, exit_stack: ExitStack
) -> dict[str, store.ImageFeatureBlock]:
    """Return the feature blocks in `extraction` of the images whose stored signature equals that in `signatures`."""
    try:
        stored = read_json(extraction.directory.image_signatures)["signatures"]
        matching_ids = [image_id for image_id, signature in signatures.items() if stored.get(image_id) == signature]
        if not matching_ids:
            return {}
        blocks = store.open_feature_blocks(extraction.directory.store, exit_stack)
    except FileNotFoundError:  # the extraction was pruned or merged after planning
        return {}
    for hardware in extraction.hardware:
        scratch.record_hardware(hardware)
    return {image_id: blocks[image_id] for image_id in matching_ids}


def _extract_with_checkpoints(
    stage: ExtractShardStage, load_image: ImageLoader, image_ids: list[str], total_count: int, scratch: ScratchDirectory
) -> None:
    """Extract `image_ids` into part files in `scratch`. `total_count` includes the images of previous attempts."""
    config = stage.extractor
    suggested_fix = mark_as_message("Lower the extractor's image size")
    with devices.acquire_device(stage.device, suggested_fix) as device, torch.inference_mode():
        dtype = devices.select_compute_dtype(device, config.all_settings.get("precision", "auto"))
        scratch.record_hardware(devices.describe_device(device, dtype))
        extractor: Extractor = build_component("Extractor", config, [file.path for file in stage.files], device)
        batch_size = extractor.batch_size
        inputs = _prefetch_inputs(lambda image_id: extractor.prepare(load_image(image_id)), image_ids, 2 * batch_size)
        all_batches = batched(image_ids, batch_size)
        description = mark_as_message(f"{config.name} features {stage.index + 1}/{stage.count}")
        with create_progress_bar(description, total_count, "image", total_count - len(image_ids)) as progress_bar:
            for path, batches in divide_into_resumable_parts(all_batches, scratch, stage.checkpoint_seconds):
                with store.open_feature_writer(path) as writer:
                    for batch_ids in batches:
                        _extract_batch(extractor, batch_ids, inputs, writer)
                        progress_bar.update(len(batch_ids))


def _extract_batch(
    extractor: Extractor, image_ids: Sequence[str], inputs: Iterator[Any], writer: store.FeatureStoreWriter
) -> None:
    """Run `extractor` on one item of `inputs` for each of `image_ids`, and add the regions to `writer`."""
    batch = [next(inputs) for _ in image_ids]
    if getattr(extractor, "pads_batches", False):
        # The batch size selects the kernels, which round differently. Padding makes features independent of it.
        outputs = extractor(batch + batch[-1:] * (extractor.batch_size - len(batch)))[: len(batch)]
    else:
        outputs = extractor(batch)
    for image_id, (features, boxes, *optional) in zip(image_ids, outputs, strict=True):
        classes = [None if tensor is None else tensor.cpu().numpy() for tensor in optional]
        writer.add_image(image_id, features.half().cpu().numpy(), boxes.float().cpu().numpy(), *classes)


def _prefetch_inputs(load_input: Callable[[str], Any], image_ids: Sequence[str], prefetch_count: int) -> Iterator[Any]:
    """Yield `load_input` of each of `image_ids`, computed in threads up to `prefetch_count` images ahead.

    After a `UserError`, load the remaining images without yielding, so that one error lists every unreadable image.
    """
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pending = deque(pool.submit(load_input, image_id) for image_id in image_ids[:prefetch_count])
        errors = []
        for next_index in range(prefetch_count, len(image_ids) + prefetch_count):
            if next_index < len(image_ids):
                pending.append(pool.submit(load_input, image_ids[next_index]))
            try:
                prepared = pending.popleft().result()
            except UserError as error:
                errors.append(str(error))
            if not errors:
                yield prepared
        if errors:
            raise UserError("\n".join(errors))
