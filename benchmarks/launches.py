"""Counts the kernel launches of a training step on the simulated GPU. docs/gpu.md describes the method."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks import networks
from benchmarks.peer import OpenVqaBaseline
from tests import pretend_cuda
from tests.pretend_cuda import ledger
from tests.pretend_cuda.tensors import GPU

IMAGE_COUNT, BATCH_SIZE = 40, 32  # the launch count depends on neither
CASES_BY_NAME = {case.name: replace(case, training_settings={"batch_size": BATCH_SIZE}) for case in networks.CASES}


def count_launches(run_step: Callable[[], object]) -> Counter[str]:
    """Return the launches by operation in the second call of `run_step`. The first creates the optimiser's state."""
    for _ in range(2):
        ledger.launch_counts.clear()
        run_step()
    return ledger.launch_counts.copy()


def count_vqaflow_launches(harness: networks.TrainingHarness) -> Counter[str]:
    rng, data = np.random.default_rng(0), harness.training_data
    rows = rng.choice(data.train_rows, BATCH_SIZE, replace=False)
    return count_launches(lambda: harness.trainer.train_batch(data.dataset.build_batch(rows, rng), 1e-4))


def count_openvqa_launches(openvqa: OpenVqaBaseline, dtype: torch.dtype) -> Counter[str]:
    return count_launches(lambda: openvqa.train(BATCH_SIZE, BATCH_SIZE, dtype))


def print_launch_counts(openvqa_checkout: Path | None, seed: int) -> None:
    pretend_cuda.install_fake_cuda()
    print(f"{'':20}{'vqaflow':>9}{'peer':>15}{'peer_autocast':>15}")
    with tempfile.TemporaryDirectory() as directory:
        networks.write_training_inputs(Path(directory), IMAGE_COUNT, seed)
        for case in CASES_BY_NAME.values():
            harness = networks.TrainingHarness(case, Path(directory), GPU, seed)
            line = f"{case.name:20}{count_vqaflow_launches(harness).total():9,}"
            if openvqa_checkout and case.has_openvqa_baseline:
                dataset = harness.training_data.dataset
                openvqa = OpenVqaBaseline(openvqa_checkout, case.model, dataset, np.arange(BATCH_SIZE))
                for dtype in networks.get_openvqa_dtypes(dataset.dtype).values():
                    line += f"{count_openvqa_launches(openvqa, dtype).total():15,}"
            print(line, flush=True)
