"""The detectron2 Faster R-CNN that the `detectron2` and `visual_genome` extractors share, and its weight files.

This module may import only the libraries of detectron2's conda environment.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.structures import Boxes
from detectron2.utils.file_io import PathManager
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vqaflow.data.sources import download
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.features.extractors.detector_settings import FasterRcnnSettings
from vqaflow.features.extractors.region_selection import select_regions
from vqaflow.gpu import devices
from vqaflow.io.archives import PickleGlobalOverrides, load_pickled_dict
from vqaflow.stages.directories import ZooModelDirectory
from vqaflow.stages.features import FetchZooModelStage

# A .pkl checkpoint may contain tensors. `_load_from_bytes` is replaced because torch's version unpickles any object.
TENSOR_GLOBALS: PickleGlobalOverrides = {
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.storage._load_from_bytes": lambda content: _load_torch_file(io.BytesIO(content)),
}
LOAD_ERRORS = (OSError, EOFError, RuntimeError, TypeError, AttributeError, pickle.UnpicklingError, SafetensorError)

PathManager.set_logging(False)  # iopath's telemetry fails, and prints a traceback


class FasterRcnnExtractor:
    batch_size = 1  # images differ in size, and padding would change their features

    def __init__(self, settings: FasterRcnnSettings, config: Any, device: torch.device) -> None:
        config.merge_from_list(["MODEL.DEVICE", str(device), "MODEL.RPN.POST_NMS_TOPK_TEST", settings.proposals])
        self.settings, self.device, self.is_bgr = settings, device, config.INPUT.FORMAT == "BGR"
        self.model = build_model(config).eval()

    def prepare(self, image: Image.Image) -> Tensor:
        pixels = np.array(image.resize(self.settings.compute_resized_size(image.size), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).flip([2] if self.is_bgr else []).permute(2, 0, 1)

    def detect_regions(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, box (in 0..1) and most probable foreground class of each region in `pixels`."""
        images = self.model.preprocess_image([{"image": pixels}])
        feature_maps = self.model.backbone(images.tensor)
        (proposals,), _ = self.model.proposal_generator(images, feature_maps)
        boxes = proposals.proposal_boxes  # not regressed, since the features are pooled from the proposals
        with devices.create_autocast(self.device, devices.select_compute_dtype(self.device, self.settings.precision)):
            features = self._pool_features(feature_maps, boxes)
        scores = self.model.roi_heads.box_predictor.cls_score(features).softmax(1)[:, :-1]
        indices = select_regions(boxes.tensor, scores, self.settings)
        height, width = pixels.shape[1:]
        normalised_boxes = boxes.tensor[indices] / boxes.tensor.new_tensor([width, height] * 2)
        return features[indices], normalised_boxes, scores[indices].argmax(1)

    def load_weights_strictly(self, state: dict[str, Tensor], path: Path, model_name: str, suggested_fix: str) -> None:
        """Load `state`, which was read from `path`. Raise `UserError` if a name or shape does not match the model."""
        # detectron2's loader only warns of a mismatch, which leaves some weights random.
        expected = self.model.state_dict()
        shared = [name for name in state if name in expected]
        names_by_error = {
            "missing": [name for name in expected if name not in state],
            "unexpected": [name for name in state if name not in expected],
            mark_as_message("wrong shape"): [name for name in shared if expected[name].shape != state[name].shape],
        }
        if causes := [f"{error}: {format_list(names, 3)}" for error, names in names_by_error.items() if names]:
            raise UserError(f"The weights in {path} do not fit {model_name} ({'; '.join(causes)}). {suggested_fix}")
        self.model.load_state_dict(state)

    def _pool_features(self, feature_maps: dict[str, Tensor], boxes: Boxes) -> Tensor:
        heads = self.model.roi_heads
        if hasattr(heads, "res5"):  # the C4 architecture
            pooled = heads.pooler([feature_maps[name] for name in heads.in_features], [boxes])
            return heads.res5(pooled).float().mean((2, 3))
        return heads.box_head(heads.box_pooler([feature_maps[name] for name in heads.box_in_features], [boxes])).float()


def read_detector_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the state dict in `path`, a checkpoint file or a directory with one, without executing code from it."""
    if path.is_dir():
        files = (file for suffix in ("safetensors", "pkl", "pth", "bin") for file in sorted(path.glob(f"*.{suffix}")))
        path = next(files, path)
    content: Any
    try:
        if path.suffix == ".pkl":
            content = load_pickled_dict(path, TENSOR_GLOBALS)
        else:
            content = load_file(path) if path.suffix == ".safetensors" else _load_torch_file(path)
        return {name: torch.as_tensor(value) for name, value in dict(content.get("model", content)).items()}
    except LOAD_ERRORS as error:
        cause = str(error).partition("\n")[0] or mark_as_message("it is truncated")
        raise UserError(f"{path} is not a complete checkpoint ({cause}). Download it again.") from None


def fetch_model_zoo_weights(stage: FetchZooModelStage, output: ZooModelDirectory) -> None:
    """Download the model zoo's checkpoint for the config `stage.name`, whose URL only detectron2 can resolve."""
    try:
        download.download_with_retries(model_zoo.get_checkpoint_url(stage.name), output.weights)
    except (RuntimeError, download.DownloadError) as error:
        raise UserError(
            f"The model zoo's weights for {stage.name} could not be fetched ({error}). "
            "Check the network, or set extractors.detectron2.weights to a file."
        ) from None


def _load_torch_file(file: Any) -> Any:
    return torch.load(file, "cpu", weights_only=True)
