"""Tests that the benchmarks compare implementations fairly."""

import torch
from vqaflow.models.parts import linear

from benchmarks import networks


def test_openvqa_uses_autocast_only_if_vqaflow_uses_bfloat16():
    assert set(networks.get_openvqa_dtypes(torch.float32).values()) == {torch.float32}
    assert set(networks.get_openvqa_dtypes(torch.bfloat16).values()) == {torch.float32, torch.bfloat16}


def test_flop_count_includes_onednn_matrix_products(monkeypatch):
    monkeypatch.setattr(linear, "is_onednn_faster", lambda *_, **__: True)
    assert networks.count_flops(lambda: linear.apply_linear(torch.ones(300, 200), torch.ones(400, 200))) == 48e6
