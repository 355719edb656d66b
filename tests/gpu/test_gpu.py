"""Compares the CUDA code paths with the CPU's. `make gpu` runs these on a GPU, and test_pretend_cuda.py on a mock."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.testing import assert_close
from vqaflow.batches import regions
from vqaflow.batches.dataset import Dataset
from vqaflow.check.training import check_gpu_training
from vqaflow.config import components
from vqaflow.features import store
from vqaflow.gpu import devices
from vqaflow.models import mcan
from vqaflow.models.attention import select_attention_kernels
from vqaflow.models.layers import Dropout
from vqaflow.stages.directories import FeatureDirectory
from vqaflow.training.trainer import Trainer

from tests.objectives.test_objectives import OBJECTIVE_NAMES, SMALL_SETTINGS
from tests.support import batches, studies

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
CPU, GPU = batches.CPU, torch.device("cuda:0")
DTYPES = [torch.bfloat16, torch.float32]
MODEL_OBJECTIVE_PAIRS = list(product(batches.MODEL_CONFIGS, OBJECTIVE_NAMES))
MODEL_OBJECTIVE_PAIRS.remove(("lstm_vgg", "att_align"))  # lstm_vgg has no attention


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def create_trainer(model, objective, dtype, **options):
    return batches.create_trainer(model, objective, SMALL_SETTINGS.get(objective, {}), GPU, dtype, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("model", "objective"), MODEL_OBJECTIVE_PAIRS)
def test_step_updates_all_parameters_without_synchronizing(model, objective, dtype):
    trainer, batch = create_trainer(model, objective, dtype), batches.create_batch(device=GPU)
    with forbid_synchronization():
        losses = trainer.train_batch(batch, 1e-3)
    assert all(loss.isfinite() for loss in losses.values())
    assert all(weight.is_cuda and weight.isfinite().all() for weight in trainer.parameters())
    assert len(trainer.optimizer.state) == len(trainer.trainable_parameters)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("model", ["updn", "ssl_backbone", "ban", "mcan", "lang_att"])
def test_objective_with_custom_step_or_logits_does_not_synchronize(model, dtype):
    for name, settings in [("lang_att", {})] if model == "lang_att" else batches.METHOD_CONFIGS:
        trainer, batch = batches.create_trainer(model, name, settings, GPU, dtype), batches.create_batch(device=GPU)
        trainer.objective.phase_progress = 0.9
        for seed in (0, 3):  # with these seeds, CSS masks regions once and words once
            torch.manual_seed(seed)
            with forbid_synchronization():
                losses = trainer.train_batch(batch, 1e-3)
            assert all(loss.is_cuda and loss.isfinite() for loss in losses.values()), name


def test_tf32_is_disabled_in_float32():
    for dtype in DTYPES:
        create_trainer("updn", "bce", dtype)
        assert torch.backends.cudnn.allow_tf32 == (dtype == torch.bfloat16)


def test_adamax_does_not_synchronize():
    trainer = create_trainer("updn", "bce", torch.bfloat16, optimizer="adamax")
    batch = batches.create_batch(device=GPU)
    with forbid_synchronization():
        first, second = (trainer.train_batch(batch, 1e-2)["answer"] for _ in range(2))
    assert second < first


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=str)
@pytest.mark.parametrize("name", batches.MODEL_CONFIGS)
def test_gpu_logits_match_cpu(name, dtype, tolerance):
    def compute_logits(model, batch):
        shared = batch.regions.permute_images(np.array([1, 1, 3, 0, 3, 5]))
        return model(replace(batch, regions=shared)).logits.float()

    model, batch = batches.create_model(name).eval(), batches.create_batch(device=GPU)
    expected = compute_logits(model, batches.create_batch())
    model.to(GPU)
    with torch.inference_mode(), devices.create_autocast(GPU, dtype), forbid_synchronization():
        actual = compute_logits(model, batch)
    assert_close(actual.cpu(), expected, atol=tolerance, rtol=tolerance)


def compute_gradients(name, objective, device, dtype):
    """Return the model's gradients by parameter name. Dropout is disabled, because its masks differ between devices."""
    model = batches.create_model(name).eval().to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.train()  # cuDNN has no backward pass otherwise
    with devices.create_autocast(device, dtype):
        losses = batches.create_objective(objective, model)(model, batches.create_batch(device=device))
    sum(losses.values()).backward()
    return {key: weight.grad.cpu() for key, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("objective", ["bce", "hint"])
@pytest.mark.parametrize("name", batches.MODEL_CONFIGS)
def test_gpu_gradients_match_cpu(name, objective):
    actual, expected = (compute_gradients(name, objective, device, torch.float32) for device in (GPU, CPU))
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["updn", "ban", "mcan"])
def test_batched_weight_cast_gives_each_parameter_its_gradient(name):
    actual = compute_gradients(name, "bce", GPU, torch.bfloat16)
    expected = compute_gradients(name, "bce", CPU, torch.float32)
    max_norm = max(gradient.norm() for gradient in expected.values())
    for key, gradient in expected.items():
        assert (actual[key] - gradient).norm() < 0.2 * gradient.norm() + 0.01 * max_norm, key


def test_attention_dropout_applies_only_in_training():
    model, batch = batches.create_model("mcan").to(GPU), batches.create_batch(device=GPU)
    for name, module in model.named_modules():
        if isinstance(module, Dropout) and not name.endswith("guided.dropout"):
            module.probability = 0
    assert not torch.allclose(model(batch).logits, model(batch).logits, atol=1e-4)
    assert_close(model.eval()(batch).logits, model(batch).logits)


def test_parameters_stay_float32_during_forward_and_after_exception():
    model, batch, dtypes = batches.create_model("mcan").to(GPU), batches.create_batch(device=GPU), []

    def record_dtypes_and_raise(layer, _):
        dtypes.extend(weight.dtype for weight in (layer.weight, *model.parameters()))
        raise ValueError("in a hook")

    hook = model.classifier.register_forward_pre_hook(record_dtypes_and_raise)
    with pytest.raises(ValueError, match="in a hook"), devices.create_autocast(GPU, torch.bfloat16):
        model(batch)
    hook.remove()
    assert set(dtypes) == {torch.float32}
    assert model.classifier(torch.ones(1, model.joint_width, device=GPU)).dtype == torch.float32


def test_fused_attention_has_no_second_derivative(monkeypatch):
    monkeypatch.setattr(mcan, "select_attention_kernels", lambda second_derivative: select_attention_kernels(False))
    with pytest.raises(RuntimeError, match="not implemented"):
        compute_gradients("mcan", "hint", GPU, torch.float32)


# These cases verify that the mock device raises the same errors as a GPU.
INJECTED_ERRORS = {
    "host tensor": ("same device", lambda logits: logits + torch.ones(7)),
    "host weights": ("same device", lambda logits: F.linear(logits, torch.ones(7, 7))),
    "mixed sum": ("(?i)type", lambda logits: logits.float().index_add(0, logits.argmax(1) * 0, logits)),
    "item": ("synchroniz", lambda logits: logits / logits.max().item()),
    "branch": ("synchroniz", lambda logits: logits if logits.isfinite().all() else logits * 0),
    "mask": ("synchroniz", lambda logits: logits + logits[logits > 0].sum()),
    "blocking copy": ("synchroniz", lambda logits: logits + torch.ones(7).to(GPU)),
    "literal": ("synchroniz", lambda logits: logits + logits.new_tensor([1.0] * 7)),
}


@pytest.mark.parametrize(("message", "inject_error"), INJECTED_ERRORS.values(), ids=INJECTED_ERRORS)
def test_injected_error_is_detected_in_training_step(message, inject_error):
    trainer, batch = create_trainer("updn", "bce", torch.bfloat16), batches.create_batch(device=GPU)
    trainer.model.classifier.register_forward_hook(lambda _, __, logits: inject_error(logits))
    with pytest.raises(RuntimeError, match=message), forbid_synchronization():
        trainer.train_batch(batch, 1e-3)


def test_copy_from_pinned_memory_does_not_synchronize():
    pinned, resident = torch.empty(4, pin_memory=True), torch.zeros(5, device=GPU)
    pinned.numpy()[:] = [1, 2, 3, 4]
    copied = torch.cuda.Event()
    with forbid_synchronization():
        resident[1:4].copy_(pinned[:3], non_blocking=True)
        copied.record()
    copied.synchronize()
    assert resident.tolist() == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("memory_fraction", [0, 0.6])
def test_resident_and_streamed_features_are_equal(monkeypatch, tmp_path, memory_fraction):
    monkeypatch.setattr(regions, "MAX_GPU_MEMORY_FRACTION", memory_fraction)
    features = torch.randn(20, 4).half()
    with store.open_feature_writer(FeatureDirectory(tmp_path).store) as writer:
        for image_id, part in enumerate(features.split([5, 15])):
            writer.add_image(str(image_id), part.numpy(), np.zeros((len(part), 4), np.float32))
    source = regions.RegionSource.from_directory(FeatureDirectory(tmp_path), GPU)
    assert source.features.is_cuda == bool(memory_fraction)
    assert_close(source.gather_regions(np.array([1, 0]), torch.float32).features.cpu(), features.float().roll(-5, 0))


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """Return a directory with tiny DETR and BERT checkpoints."""
    from tests.stored import inputs

    directory = tmp_path_factory.mktemp("checkpoints")
    inputs.write_case_inputs(directory)
    return directory


@pytest.fixture(params=[(torch.float32, 2e-3), (torch.bfloat16, 0.1)], ids=["float32", "bfloat16"])
def tolerance(request, monkeypatch):
    """Make the GPU compute in the parametrised dtype and the CPU in float32, and return that dtype's tolerance."""
    gpu_dtype, tolerance = request.param
    dtype_by_device_type = {"cuda": gpu_dtype, "cpu": torch.float32}
    monkeypatch.setattr(devices, "select_compute_dtype", lambda device: dtype_by_device_type[device.type])
    return tolerance


EXTRACTOR_SETTINGS = {
    "grid": {"backbone": "timm/test_convnext", "pretrained": False, "image_size": 128, "cells": 2},
    "pooled": {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32},
    "detr": {"short_side": 32, "min_regions": 6, "max_regions": 6},
}


@pytest.mark.parametrize("name", EXTRACTOR_SETTINGS)
def test_gpu_extractor_output_matches_cpu(checkpoint_directory, tolerance, name):
    pixels = np.random.default_rng(0).integers(256, size=(2, 40, 60, 3), dtype="u1")
    images = list(map(Image.fromarray, pixels))
    files = [checkpoint_directory / "detr"] if name == "detr" else []

    @torch.inference_mode()
    def extract_regions(device):
        config = components.ComponentConfig(name, EXTRACTOR_SETTINGS[name])
        extractor = components.build_component("Extractor", config, files, device)
        fields = zip(*extractor([extractor.prepare(image) for image in images]), strict=True)
        # Sort, because the order of regions with nearly equal scores may differ between devices.
        return [torch.stack([tensor.float().cpu().sort(0).values for tensor in field]) for field in fields]

    for actual, expected in zip(extract_regions(GPU), extract_regions(CPU), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def test_gpu_bert_vectors_match_cpu(checkpoint_directory, tolerance):
    from vqaflow.features.sentence_embeddings import BertSentenceEncoder

    sentences = ["what color is the ball", "boxes"]
    actual, expected = (BertSentenceEncoder(checkpoint_directory / "bert", device)(sentences) for device in (GPU, CPU))
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_inference_rules_predict_on_gpu(scene_files, tmp_path):
    rows = [{"inference": "logit_adjustment"}, {"inference": "prior_adaptation"}, {"objective": "adavqa"}]
    overrides = {"device": "cuda", "training.max_steps": 1, "max_predictions": 9, "tables": {"main": {"rows": rows}}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    assert studies.read_scores(plan.study_directory.path).overall.count() == 6


def test_study_runs_without_synchronizing_in_training_steps(scene_files, tmp_path, monkeypatch):
    monkeypatch.setattr(Dataset, "build_batch", forbid_synchronization()(Dataset.build_batch))
    monkeypatch.setattr(Trainer, "train_batch", forbid_synchronization()(Trainer.train_batch))
    rows = {"model": ["updn", "ban", "mcan"], "blind": [False, True]}
    overrides = {"device": "cuda", "training.max_steps": 2, "tables": {"main": {"rows": rows}}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    assert len(studies.read_scores(plan.study_directory.path)) == 12
    metadata_texts = [path.read_text() for path in tmp_path.rglob("run.json")]
    assert metadata_texts
    assert all(torch.cuda.get_device_name() in text for text in metadata_texts)


def test_check_gpu_training_reports_torch_version():
    assert f"runs torch {torch.__version__}" in check_gpu_training(GPU)
