"""Runs the networks of a user-supplied OpenVQA checkout as a baseline.

OpenVQA gets every optimisation that needs no change to its code: its batches are already padded and on the device,
and its UpDn gets 36 regions, although its data loader would pad to 100.
"""

import importlib
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import torch
import yaml
from torch.nn import functional as F
from vqaflow.batches.dataset import Dataset
from vqaflow.gpu import devices

from benchmarks.synthetic import ANSWER_COUNT, FEATURE_WIDTH, MAX_TOKENS, WORD_COUNT

CONFIG_NAME_BY_MODEL = {"updn": "butd", "ban": "ban_8", "mcan": "mcan_small"}


class OpenVqaBaseline:
    """OpenVQA's implementation of `model`, with the `rows` of `dataset` preloaded as padded tensors."""

    def __init__(self, checkout: Path, model: str, dataset: Dataset, rows: np.ndarray) -> None:
        sys.path.insert(0, str(checkout))
        config = yaml.safe_load((checkout / f"configs/vqa/{CONFIG_NAME_BY_MODEL[model]}.yml").read_text())
        sizes = {"WORD_EMBED_SIZE": 300, "IMG_FEAT_SIZE": FEATURE_WIDTH, "BA_HIDDEN_SIZE": 3 * config["HIDDEN_SIZE"]}
        inputs = {"DATASET": "vqa", "USE_GLOVE": False, "FEAT_SIZE": {"vqa": {"FRCN_FEAT_SIZE": (100, FEATURE_WIDTH)}}}
        options = types.SimpleNamespace(**config, **sizes, **inputs)
        with warnings.catch_warnings(action="ignore"):
            network_type = importlib.import_module(f"openvqa.models.{config['MODEL_USE']}.net").Net
            self.network = network_type(options, None, WORD_COUNT, ANSWER_COUNT)
        for module in self.network.to(dataset.device).modules():
            if isinstance(module, torch.nn.Dropout):
                module.inplace = False  # current torch rejects in-place dropout after a ReLU
        self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-4)
        self.device, self.max_gradient_norm = dataset.device, config["GRAD_NORM_CLIP"]
        accumulation_steps = config["GRAD_ACCU_STEPS"]
        self.micro_batch_size = config["BATCH_SIZE"] // accumulation_steps if accumulation_steps > 1 else len(rows)

        batch = dataset.build_batch(rows)
        features = batch.regions.per_question(batch.regions.features).float()
        self.features = batch.regions.layout.pad_right(features, 36 if model == "updn" else 100)
        self.words = batch.questions.layout.pad_right(batch.questions.words, MAX_TOKENS)
        self.targets = batch.targets.dense(ANSWER_COUNT)

    def compute_logits(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        with devices.create_autocast(self.device, dtype):
            return self.network(self.features[rows], None, None, self.words[rows]).float()

    def train(self, question_count: int, batch_size: int, dtype: torch.dtype) -> None:
        self.network.train()
        for batch in torch.arange(question_count).split(batch_size):
            self.optimizer.zero_grad()
            for rows in batch.split(self.micro_batch_size):
                logits = self.compute_logits(rows, dtype)
                loss = F.binary_cross_entropy_with_logits(logits, self.targets[rows], reduction="sum")
                loss.backward()
            if self.max_gradient_norm > 0:
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.max_gradient_norm)
            self.optimizer.step()
        loss.item()  # synchronizes with the device

    @torch.no_grad()
    def predict(self, question_count: int, batch_size: int, dtype: torch.dtype) -> None:
        self.network.eval()
        batches = torch.arange(question_count).split(min(batch_size, self.micro_batch_size))
        torch.cat([self.compute_logits(rows, dtype).argmax(1) for rows in batches]).cpu()
