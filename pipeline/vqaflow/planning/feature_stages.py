"""Plan the import or incremental extraction of image features, which depend on the questions only for a subset."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

from vqaflow.config.components import ComponentConfig
from vqaflow.data.file_names import get_gqa_info_path, list_id_file_candidates
from vqaflow.engine.graph import Result, ResultGraph
from vqaflow.engine.identity import Identity
from vqaflow.engine.record import Record
from vqaflow.engine.stage import ExternalSource, InputFile, ResultDirectory
from vqaflow.engine.status import StoreState
from vqaflow.engine.store import inspect_result, is_file_unchanged
from vqaflow.errors import UserError
from vqaflow.features.image_signatures import read_image_signatures
from vqaflow.io.files import read_json
from vqaflow.options import MODEL_ZOO_PREFIX
from vqaflow.planning import resources
from vqaflow.planning.context import PlanningContext
from vqaflow.planning.data_stages import DatasetPlanner
from vqaflow.planning.runs import IMPORTED_EXTRACTOR
from vqaflow.stages import features as stages
from vqaflow.stages.directories import ExtractionDirectory, FeatureDirectory, SentenceDirectory

# If detectron2 is not importable, these rules run the stages that need it in a conda environment.
CONDA_RULE_BY_RULE = {"extract": "detect", "weights": "zoo"}
DETECTRON2_EXTRACTORS = ("detectron2", "visual_genome")
IMAGE_SELECTION_FIELDS = ("images", "index", "count")  # stage fields that select images, and change no image's features

type ExtractionCandidate = tuple[ExtractionDirectory, Record]


def plan_feature_store(dataset: DatasetPlanner, extractor: ComponentConfig, should_normalise: bool) -> FeatureDirectory:
    plan_store = _plan_feature_import if extractor.name == IMPORTED_EXTRACTOR else _plan_feature_extraction
    features = plan_store(dataset, extractor)
    if not should_normalise:
        return features
    stage, original = stages.NormaliseFeaturesStage(features=features), dataset.graph[features]
    return dataset.graph.add_stage(stage, f"{original.label}-unit", original.resource_request)


def estimate_feature_store_mb(dataset: DatasetPlanner, extractor: ComponentConfig, features: FeatureDirectory) -> float:
    """Return the size of the store in `features` if it exists, and otherwise an estimate that errs on the high side."""
    if features.store.exists():
        return features.store.stat().st_size / 1e6
    if extractor.name != IMPORTED_EXTRACTOR:
        return resources.estimate_extracted_features_mb(extractor, _estimate_extracted_image_count(dataset))
    # Published files hold float32, and the store holds float16.
    imported_mb = sum(source.size for source in _find_feature_files(dataset, extractor)) / 2e6
    return max(imported_mb, resources.estimate_extracted_features_mb(extractor, dataset.workload.image_count))


def plan_sentence_embeddings(dataset: DatasetPlanner, encoder_name: str) -> SentenceDirectory:
    device = dataset.context.study.device
    stage = stages.EmbedQuestionsStage(
        questions=dataset.questions, weights=plan_pretrained_weights(dataset.context, encoder_name), device=device
    )
    request = resources.estimate_embedding_resources(dataset.workload, device, encoder_name)
    return dataset.graph.add_stage(stage, f"{dataset.name}-{Path(encoder_name).name}", request)


def plan_pretrained_weights(context: PlanningContext, name: str) -> InputFile:
    """Return the weights at the local path `name`, or plan their download from detectron2's zoo or Hugging Face."""
    if Path(name).exists():
        return context.catalog.get_source(Path(name))
    request = resources.estimate_copy_resources(1000)
    directory: ResultDirectory
    if name.startswith(MODEL_ZOO_PREFIX):
        name, rule = name.removeprefix(MODEL_ZOO_PREFIX), _select_native_or_conda_rule("weights")
        directory = context.graph.add_stage(stages.FetchZooModelStage(name=name), name, request, rule)
    elif is_hub_model_name(name):
        stage = stages.FetchHubModelStage(name=name, revision=context.catalog.get_hub_revision(name))
        directory = context.graph.add_stage(stage, name, request)
    else:
        raise UserError(f"{name} is neither a path that exists nor a Hugging Face name such as timm/resnet50.a1_in1k.")
    return directory.get_result_file(directory.path)


def is_hub_model_name(name: str) -> bool:
    """Return whether `name` has the form of a Hugging Face repository, and is not a file."""
    is_file = Path(name).exists() or name.endswith((".pkl", ".pth", ".bin", ".safetensors"))
    return name.count("/") == 1 and not is_file and not name.startswith(MODEL_ZOO_PREFIX)


def needs_detectron2(extractor: ComponentConfig) -> bool:
    return extractor.name in DETECTRON2_EXTRACTORS and not extractor.is_user_defined


def assign_reusable_features(
    graph: ResultGraph, store_state: StoreState, pending_results: list[Result]
) -> list[stages.ReusableExtraction]:
    """Give each unfinished shard the previous extractions that it can copy rows from, and return all of those.

    A shard then extracts only new and changed images, so its resource request is reduced accordingly.
    """
    all_donors = []
    for result in pending_results:
        if not isinstance(stage := result.stage, stages.JoinShardsStage) or result in store_state.forced_results:
            continue
        shards = [graph[directory] for directory in stage.shards]
        if not (candidates := _list_compatible_extractions(graph, [result.identity, shards[0].identity])):
            continue
        signatures = None  # unknown until the images are downloaded or generated
        if all(file.path.exists() for file in stage.images):
            signatures = read_image_signatures((file.path for file in stage.images), graph.store.fingerprint_directory)
        donors, reused_fraction = _select_reusable_extractions(candidates, signatures)
        all_donors += donors
        for shard in shards:
            if isinstance(shard.stage, stages.ExtractShardStage) and shard not in store_state.finished:
                shard.stage, request = replace(shard.stage, donors=donors), shard.resource_request
                shard.resource_request = resources.reduce_extraction_resources(request, reused_fraction, len(shards))
    return all_donors


def _plan_feature_extraction(dataset: DatasetPlanner, extractor: ComponentConfig) -> FeatureDirectory:
    context, study, label = dataset.context, dataset.context.study, f"{dataset.name}-{extractor.name}"
    file_names = context.build_component_settings("Extractor", extractor).files()
    stage_extractor = context.to_stage_component("Extractor", extractor, file_names)
    files = [plan_pretrained_weights(context, name) for name in file_names]
    image_count = _estimate_extracted_image_count(dataset)
    request = resources.estimate_extraction_resources(extractor, image_count / study.shards, study.device)
    rule = _select_native_or_conda_rule("extract") if needs_detectron2(extractor) else None
    shards = []
    for index in range(study.shards):
        shard = stages.ExtractShardStage(
            extractor=stage_extractor,
            images=dataset.images,
            files=files,
            index=index,
            count=study.shards,
            device=study.device,
            checkpoint_seconds=60 * study.checkpoint_minutes,
            fingerprint_directory=dataset.graph.store.fingerprint_directory,
        )
        shards.append(dataset.graph.add_stage(shard, f"{label}-{index + 1}of{study.shards}", request, rule))
    stage = stages.JoinShardsStage(extractor=stage_extractor, images=dataset.images, files=files, shards=shards)
    return dataset.graph.add_stage(stage, label, resources.estimate_shard_merge_resources(extractor, image_count))


def _estimate_extracted_image_count(dataset: DatasetPlanner) -> int:
    file_count = sum(source.files for source in dataset.images if isinstance(source, ExternalSource))
    return max(dataset.workload.image_count, file_count)


def _select_native_or_conda_rule(rule: str) -> str:
    return rule if importlib.util.find_spec("detectron2") else CONDA_RULE_BY_RULE[rule]


def _plan_feature_import(dataset: DatasetPlanner, extractor: ComponentConfig) -> FeatureDirectory:
    sources = _find_feature_files(dataset, extractor)
    sidecar_files = []
    for path in (source.configured_path for source in sources):
        sidecar_files.append(_find_sidecar_file(dataset, list_id_file_candidates(path)))
        sidecar_files.append(_find_sidecar_file(dataset, [get_gqa_info_path(path)]))
    stage = stages.ImportFeaturesStage(sources=sources, id_files=list(dict.fromkeys(filter(None, sidecar_files))))
    # The store and its spool file each take half the size of the sources.
    request = resources.estimate_copy_resources(sum(source.size for source in sources) / 1e6)
    return dataset.graph.add_stage(stage, f"{dataset.name}-imported", request)


def _find_feature_files(dataset: DatasetPlanner, extractor: ComponentConfig) -> list[ExternalSource]:
    key = "test_sources" if dataset.unlabeled_split else "sources"
    if not (sources := [dataset.catalog.find_or_plan_download(name) for name in extractor.settings[key]]):
        raise UserError(f"extractors.imported.{key} should name the feature files in {dataset.catalog.data_directory}.")
    return sources


def _find_sidecar_file(dataset: DatasetPlanner, paths: list[Path]) -> ExternalSource | None:
    """Return the one of `paths` that the importer reads: the first that exists, or else the first that is pinned."""
    sources = [source for path in paths if (source := dataset.catalog.find_existing_or_pinned(str(path)))]
    return next((source for source in sources if not source.is_missing), sources[0] if sources else None)


def _list_compatible_extractions(graph: ResultGraph, identities: list[Identity]) -> list[ExtractionCandidate]:
    """Return the finished stores and shards that have the extractor, weights and code of `identities`, newest first."""
    expected_fields = _drop_image_selection_fields(identities[0].settings | identities[0].inputs)
    candidates = []
    for rule in (stages.JoinShardsStage.rule, stages.ExtractShardStage.rule):
        for directory in map(ExtractionDirectory, graph.store.directory.glob(f"{rule}/*")):
            if (
                directory.image_signatures.exists()
                and isinstance(record := inspect_result(directory), Record)
                and _drop_image_selection_fields(record.settings | record.inputs) == expected_fields
                and any(record.code == identity.code for identity in identities)
            ):
                candidates.append((directory, record))
    return sorted(candidates, key=lambda candidate: candidate[1].finished, reverse=True)


def _select_reusable_extractions(
    candidates: list[ExtractionCandidate], signatures: dict[str, str] | None
) -> tuple[list[stages.ReusableExtraction], float]:
    """Return the intact `candidates` that may hold an image in `signatures`, and the fraction of images they hold."""
    donors, missing = [], set((signatures or {}).values())
    for directory, record in candidates:
        if signatures and not missing:
            break
        present = missing.intersection(read_json(directory.image_signatures)["signatures"].values())
        is_useful = present or signatures is None
        if is_useful and all(is_file_unchanged(directory, record, name) for name in record.checksums):
            donors.append(stages.ReusableExtraction(directory, record.hardware))
            missing -= present
    return donors, 1 - len(missing) / len(signatures) if signatures else 0


def _drop_image_selection_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in IMAGE_SELECTION_FIELDS}
