"""Times training and prediction at the papers' model sizes, using vqaflow's real training loop and batching."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from vqaflow.engine.stage import ScratchDirectory
from vqaflow.gpu import devices
from vqaflow.io import tensors
from vqaflow.models.parts.linear import apply_linear
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.runs import SettingsResolver
from vqaflow.stages.directories import ExampleDirectory, FeatureDirectory, HintDirectory, RunDirectory
from vqaflow.stages.runs import InferenceAssets, TrainStage
from vqaflow.training.loop import Checkpointer, run_training_loop
from vqaflow.training.monitor import TrainingMonitor
from vqaflow.training.run_metadata import write_run_metadata
from vqaflow.training.trained_model import TrainedModel
from vqaflow.training.trainer import build_trainer
from vqaflow.training.training_data import TrainingData

from benchmarks import synthetic
from benchmarks.peer import OpenVqaBaseline
from benchmarks.timing import BenchmarkRow, time_implementations

IMAGE_COUNT = 8000
WARM_UP_ROUND_COUNT = 3  # untimed, because the heap needs several steps of varying shapes to reach its final size
GPU_STEP_MULTIPLIER = 30  # on a GPU, a few steps would be too short to time
OPENVQA_BAN_SETTINGS = {"hidden": 1024, "glimpse_rank": 3, "counter": False, "second_embedding": "none"}


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    model: str
    step_count: int
    has_adaptive_regions: bool = False
    objective: str = "bce"
    model_settings: dict = field(default_factory=dict)
    has_openvqa_baseline: bool = False
    training_settings: dict = field(default_factory=dict)
    objective_settings: dict = field(default_factory=dict)


CASES = [
    BenchmarkCase("updn", "updn", 3, has_openvqa_baseline=True),
    BenchmarkCase(
        "ban", "ban", 1, has_adaptive_regions=True, model_settings=OPENVQA_BAN_SETTINGS, has_openvqa_baseline=True
    ),
    BenchmarkCase("mcan", "mcan", 3, has_adaptive_regions=True, has_openvqa_baseline=True),
    BenchmarkCase("updn_lp_focal", "updn", 3, objective="lp_focal"),
    BenchmarkCase("ban_paper_lp_focal", "ban", 1, has_adaptive_regions=True, objective="lp_focal"),
    BenchmarkCase("mcan_lp_focal", "mcan", 2, has_adaptive_regions=True, objective="lp_focal"),
    BenchmarkCase("mfb", "guided_attention", 2),
    BenchmarkCase("lstm_vgg", "lstm_vgg", 4),
]


class TrainingHarness:
    """The data, model and trainer for a BenchmarkCase, constructed as a training job would construct them."""

    def __init__(self, case: BenchmarkCase, directory: Path, device: torch.device, seed: int) -> None:
        settings = {
            "model": case.model,
            "objective": case.objective,
            "models": {case.model: case.model_settings},
            "objectives": {case.objective: case.objective_settings | {"training": case.training_settings}},
        }
        run = SettingsResolver(ComponentRegistry(), [settings]).resolve_run()
        phase, self.run_directory, self.seeds = run.phases[-1], RunDirectory(directory), itertools.count(seed)
        self.step_count = case.step_count * (GPU_STEP_MULTIPLIER if device.type == "cuda" else 1)
        self.config = replace(phase.build_training_config(), max_steps=self.step_count)
        stage = TrainStage(
            model=run.model,
            objective=phase.objective,
            training=self.config,
            seed=seed,
            word_width=300,
            max_tokens=synthetic.MAX_TOKENS,
            examples=ExampleDirectory(directory),
            features=FeatureDirectory(directory / f"adaptive-{case.has_adaptive_regions}"),
            sentences=None,
            hints=HintDirectory(directory) if case.objective_settings.get("regions") else None,
            earlier=None,
            usage=InferenceAssets(
                extractor=None, normalise_features=False, sentence_encoder=None, revisions={}, user_code={}
            ),
            device=device.type,
            checkpoint_seconds=np.inf,
            tensorboard=directory,
        )
        self.training_data = TrainingData(stage, device, devices.select_compute_dtype(device, self.config.precision))
        self.trainer = build_trainer(stage, self.training_data)
        write_run_metadata(self.run_directory, stage, self.training_data.sizes, device.type, [])
        tensors.save_tensors(self.run_directory.model, self.trainer.model.state_dict())
        self.question_count = self.step_count * self.config.batch_size

    def train(self, step_count: int | None = None) -> None:
        """Train for `step_count` steps (default: `self.step_count`) with a new seed, so that batch shapes vary."""
        config = replace(self.config, max_steps=step_count or self.step_count)
        scratch = ScratchDirectory(self.run_directory.path)
        checkpointer, monitor = Checkpointer(scratch, self.trainer, np.inf), TrainingMonitor(scratch, None)
        run_training_loop(self.trainer, self.training_data, config, next(self.seeds), checkpointer, monitor)

    def estimate_matmul_seconds(self) -> float:
        """Return a lower bound for `train`: the time of its matrix products at the device's peak throughput."""
        flops = count_flops(partial(self.train, 1))
        dataset = self.training_data.dataset
        matrix = torch.randn(2048, 2048, device=dataset.device, dtype=dataset.dtype)
        durations = []
        for _ in range(8):
            start_time = time.perf_counter()
            [apply_linear(matrix, matrix) for _ in range(self.step_count)][-1][0, 0].item()  # .item() synchronizes
            durations.append(time.perf_counter() - start_time)
        return flops / (2 * 2048**3) * min(durations)


class _FlopCounter(TorchDispatchMode):
    """Replaces torch's FlopCounterMode, whose module hooks fail if a method computes gradients within its step."""

    flop_count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if operation.overloadpacket is torch.ops.mkldnn._linear_pointwise:
            self.flop_count += 2 * len(arguments[0]) * arguments[1].numel()
        elif count := flop_registry.get(operation.overloadpacket):
            self.flop_count += count(*arguments, **(keywords or {}), out_val=result)
        return result


def count_flops(function: Callable[[], object]) -> int:
    with _FlopCounter() as counter:
        function()
    return counter.flop_count


def write_training_inputs(directory: Path, image_count: int, seed: int) -> None:
    """Write random examples, hints, and fixed and adaptive features for `image_count` images to `directory`."""
    rng = np.random.default_rng(seed)
    synthetic.write_examples(ExampleDirectory(directory), rng, image_count)
    synthetic.write_hints(HintDirectory(directory), rng, image_count)
    for is_adaptive in (False, True):
        store_path = FeatureDirectory(directory / f"adaptive-{is_adaptive}").store
        synthetic.write_feature_store(store_path, rng, image_count, is_adaptive)


def measure_networks(
    directory: Path, openvqa_checkout: Path | None, case_names: list[str], round_count: int, seed: int, precision: str
) -> Iterator[BenchmarkRow]:
    write_training_inputs(directory, IMAGE_COUNT, seed)
    with devices.acquire_device("auto") as device:
        print(devices.describe_device(device, devices.select_compute_dtype(device, precision)))
        for case in CASES:
            if not case_names or case.name in case_names:
                settings = {"precision": precision}
                harness = TrainingHarness(replace(case, training_settings=settings), directory, device, seed)
                yield from _measure_case(case, harness, openvqa_checkout, round_count)


def get_openvqa_dtypes(vqaflow_dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtypes to time OpenVQA with, by baseline name: its default float32, and `vqaflow_dtype`.

    Following vqaflow avoids autocast on devices that would only emulate bfloat16.
    """
    dtypes = {"peer": torch.float32}
    return dtypes if vqaflow_dtype == torch.float32 else dtypes | {"peer_autocast": vqaflow_dtype}


def _measure_case(
    case: BenchmarkCase, harness: TrainingHarness, checkout: Path | None, round_count: int
) -> Iterator[BenchmarkRow]:
    """Time training for `case`, and prediction if its objective is BCE, against the OpenVQA `checkout` if any."""
    dataset, batch_size = harness.training_data.dataset, harness.config.batch_size
    rows = np.arange(max(harness.question_count, 256))
    openvqa = OpenVqaBaseline(checkout, case.model, dataset, rows) if checkout and case.has_openvqa_baseline else None
    harness.train(WARM_UP_ROUND_COUNT * case.step_count)
    matmul_seconds = harness.estimate_matmul_seconds()
    implementations = {"vqaflow": harness.train}
    openvqa_dtypes = get_openvqa_dtypes(dataset.dtype) if openvqa else {}
    for name, dtype in openvqa_dtypes.items():
        openvqa.train(8, 8, dtype)  # warm-up
        implementations[name] = partial(openvqa.train, harness.question_count, batch_size, dtype)
    for row in time_implementations(f"train_{case.name}", harness.question_count, implementations, round_count):
        yield replace(row, note=f"floor {matmul_seconds:.3f} s")

    if case.objective == "bce":
        model = TrainedModel(harness.run_directory, dataset.device)
        model.predict_top_answers(dataset, rows[-8:])  # warm-up
        implementations = {"vqaflow": partial(model.predict_top_answers, dataset, rows)}
        for name, dtype in openvqa_dtypes.items():
            if dtype == dataset.dtype:
                implementations[name] = partial(openvqa.predict, len(rows), batch_size, dtype)
        yield from time_implementations(f"predict_{case.name}", len(rows), implementations, round_count)
