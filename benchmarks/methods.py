"""Compares the cost of each debiasing method's training step with BCE's, on UpDn at the paper's widths."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from vqaflow.gpu import devices

from benchmarks import networks
from benchmarks.networks import BenchmarkCase, TrainingHarness
from benchmarks.timing import BenchmarkRow, time_implementations

STEP_COUNT, BATCH_SIZE = 3, 256
OBJECTIVES_WITH_DEFAULTS = ["cf_vqa", "gge", "adavqa", "rmlvqa", "genb", "css"]
CASES = [
    *(BenchmarkCase(name, "updn", STEP_COUNT, objective=name) for name in OBJECTIVES_WITH_DEFAULTS),
    BenchmarkCase("css_on_regions", "updn", STEP_COUNT, objective="css", objective_settings={"regions": True}),
    BenchmarkCase("d_vqa", "updn", STEP_COUNT, objective="d_vqa", objective_settings={"mismatches_after": 0}),
    BenchmarkCase("lang_att", "lang_att", STEP_COUNT, objective="lang_att"),
]


def measure_methods(directory: Path, round_count: int, seed: int, precision: str) -> Iterator[BenchmarkRow]:
    networks.write_training_inputs(directory, networks.IMAGE_COUNT, seed)
    with devices.acquire_device("auto") as device:

        def warm_up_case(case: BenchmarkCase) -> tuple[TrainingHarness, int]:
            """Return a warmed-up harness for `case`, and the FLOP count of STEP_COUNT steps."""
            settings = {"precision": precision, "batch_size": BATCH_SIZE}
            harness = TrainingHarness(replace(case, training_settings=settings), directory, device, seed)
            harness.train(networks.WARM_UP_ROUND_COUNT * STEP_COUNT)
            # Count several steps, because CSS selects its augmentation randomly in each.
            return harness, networks.count_flops(partial(harness.train, STEP_COUNT))

        baseline, baseline_flops = warm_up_case(BenchmarkCase("bce", "updn", STEP_COUNT))
        for case in CASES:
            harness, flops = warm_up_case(case)
            implementations = {"vqaflow": harness.train, "bce": baseline.train}
            (row,) = time_implementations(f"train_{case.name}", harness.question_count, implementations, round_count)
            time_ratio, flop_ratio = row.seconds / row.baseline_seconds, flops / baseline_flops
            yield replace(row, note=f"{time_ratio:.1f}× BCE's time for {flop_ratio:.1f}× its FLOPs")
