"""Kernel launch counts, and the rules of the mock device that counts them. test_pretend_cuda.py runs these tests."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from benchmarks import launches, networks
from tests.gpu.test_gpu import forbid_synchronization
from tests.pretend_cuda import driver
from tests.pretend_cuda.tensors import GPU

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.Event is not driver.FakeCudaEvent, reason="needs the mock device"),
]


@pytest.mark.parametrize(("name", "attention_count"), [("ban_paper_lp_focal", 0), ("mcan_lp_focal", 18)])
def test_full_depth_training_step_takes_at_most_1000_launches(name, attention_count, tmp_path):
    networks.write_training_inputs(tmp_path, launches.IMAGE_COUNT, seed=0)
    case = replace(launches.CASES_BY_NAME[name], model_settings={"hidden": 64})
    harness = networks.TrainingHarness(case, tmp_path, GPU, seed=0)
    with forbid_synchronization():
        counts = launches.count_vqaflow_launches(harness)
    assert counts.total() <= 1000
    assert counts["fused_attention"] == counts["fused_attention_backward"] == attention_count
    assert counts["_fused_adam_"] == 1


def test_launch_count_excludes_views():
    matrix = torch.ones(2, 3, device=GPU, requires_grad=True)
    counts = launches.count_launches(
        lambda: torch.autograd.grad(matrix.T[None].exp(), matrix, matrix.new_empty(1, 3, 2))
    )
    assert counts == {"exp": 1, "mul": 1}


def test_unfusable_foreach_counts_one_launch_per_tensor():
    matrices, scalars = ([torch.ones(shape, device=GPU) for _ in range(5)] for shape in ((2, 3), ()))
    assert launches.count_launches(lambda: torch._foreach_mul(matrices, matrices)).total() == 1
    assert launches.count_launches(lambda: torch._foreach_mul(matrices, scalars)).total() == 5


def test_misaligned_mask_or_head_width_adds_attention_launches():
    def count_attention_launches(width, length):
        heads, mask = torch.ones(2, 2, length, width, device=GPU), torch.zeros(2, 1, 1, length, device=GPU)
        return launches.count_launches(lambda: F.scaled_dot_product_attention(heads, heads, heads, mask)).total()

    assert count_attention_launches(width=8, length=8) == 1
    assert count_attention_launches(width=8, length=9) == 3
    assert count_attention_launches(width=2, length=8) > 3


def test_event_wait_and_pageable_copy_synchronize():
    resident = torch.zeros(2, device=GPU)
    for operation in (torch.cuda.Event().synchronize, lambda: resident.copy_(torch.ones(2), non_blocking=True)):
        with pytest.raises(RuntimeError, match="synchronizing"), forbid_synchronization():
            operation()


def test_layer_norm_rejects_mixed_dtypes_only_on_gpu():
    rows, weight = torch.ones(2, 4, dtype=torch.bfloat16), torch.ones(4)
    assert F.layer_norm(rows, [4], weight).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="one dtype"):
        F.layer_norm(rows.to(GPU), [4], weight.to(GPU))
