"""Factories for random batches and for small models, objectives and trainers."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
from vqaflow.config import components
from vqaflow.models.batch import Batch, Questions, RaggedLayout, Regions, Sizes, Targets
from vqaflow.objectives.base import Task
from vqaflow.objectives.question_types import QuestionTypes
from vqaflow.stages.runs import TrainingConfig
from vqaflow.training.trainer import Trainer

from tests.support.studies import TINY_CONFIG

CPU = torch.device("cpu")
SIZES = Sizes(words=30, answers=7, word_width=8, max_tokens=14, region_width=12, fewest_regions=10, sentence_width=6)
MODEL_CONFIGS = {name: (name, settings) for name, settings in TINY_CONFIG["models"].items()} | {
    "lang_att": ("lang_att", {"hidden": 16}),
    "ssl_backbone": ("updn_wide", {"hidden": 16, "batch_norm": True, "padding": "right"}),
    "two_way_lstm": ("guided_attention", {"hidden": 16, "encoder": "lstm", "two_way": True, "fusion": "product"}),
    "bert": ("guided_attention", {"hidden": 16, "mfb_output": 8, "encoder": "bert", "activation": "tanh"}),
}
METHOD_CONFIGS = [
    ("cf_vqa", {"hidden": 8}),
    ("gge", {"hidden": 8, "steps": "in_turn"}),
    ("adavqa", {}),
    ("rmlvqa", {}),
    ("d_vqa", {}),
    ("genb", {"hidden": 8}),
    ("css", {}),
    ("css", {"regions": True}),
]
_PRIORS = torch.from_numpy(np.random.default_rng(0).random((3, 7), np.float32))
QUESTION_TYPES = QuestionTypes(
    names=["is", "how many", "the rest"],
    counts=torch.tensor([100, 100, 100]),
    priors=_PRIORS,
    votes=(100 * _PRIORS * (_PRIORS > 0.3)).round(),
    annotators=10,
    openings=[[2], [3, 4], []],
    remainder=2,
)


def create_model(name, sizes=SIZES):
    torch.manual_seed(0)
    name, settings = MODEL_CONFIGS[name]
    model = components.build_component("Model", components.ComponentConfig(name, settings), sizes)
    if name == "lang_att":
        model.set_answer_vocabulary(["yes", "no", *(f"number {count}" for count in range(sizes.answers - 2))], None)
    return model


def create_objective(name, model, **settings):
    torch.manual_seed(1)
    widths = model.question_width, model.joint_width
    task = Task(SIZES, *widths, lambda: QUESTION_TYPES, torch.randn(7, 4), lambda: copy.deepcopy(model))
    return components.build_component("Objective", components.ComponentConfig(name, settings), task)


def create_trainer(model_name, objective_name, objective_settings, device, dtype, optimizer="adam"):
    model = create_model(model_name)
    objective = create_objective(objective_name, model, **objective_settings)
    return create_trainer_for_model(model, objective, device, dtype, optimizer)


def create_trainer_for_model(model, objective, device=CPU, dtype=torch.float32, optimizer="adam"):
    config = TrainingConfig(
        first_epoch=0,
        rates=[1e-3],
        batch_size=6,
        optimizer=optimizer,
        betas=(0.9, 0.999),
        epsilon=1e-8,
        clip=0.25,
        precision="auto",
        balanced=False,
        start_at_prior=False,
        max_steps=None,
    )
    return Trainer(model, objective, config, SimpleNamespace(device=device, dtype=dtype))


def create_batch(question_indices=range(6), device=CPU):
    """Return a batch of `question_indices` from six fixed random questions with varied word and region counts."""
    word_counts = np.array([1, 14, 5, 6, 3, 9])[list(question_indices)]
    region_counts = np.array([10, 40, 13, 27, 10, 19])[list(question_indices)]
    examples = []
    for index, word_count, region_count in zip(question_indices, word_counts, region_counts, strict=True):
        rng = np.random.default_rng(index)
        examples.append(
            {
                "words": rng.integers(1, SIZES.words, word_count),
                "sentences": rng.standard_normal((1, SIZES.sentence_width), np.float32),
                "features": rng.random((region_count, SIZES.region_width), np.float32),
                "boxes": np.sort(rng.random((region_count, 2, 2), np.float32), 1).reshape(-1, 4),
                "labels": rng.permutation(SIZES.answers)[None, :3],
                "scores": np.float32([[1, 0.6, 0]]),
                "votes": np.float32([[8, 2, 0]]),
                "types": np.array([index % 3]),
                "hints": rng.random(region_count, np.float32),
            }
        )
    arrays = {key: np.concatenate([example[key] for example in examples]) for key in examples[0]}
    tensors = {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}
    return Batch(
        Questions(tensors["words"], RaggedLayout(word_counts, device), tensors["sentences"]),
        Regions(tensors["features"], tensors["boxes"], RaggedLayout(region_counts, device)),
        Targets(*(tensors[key] for key in ("labels", "scores", "votes", "types", "hints"))),
    )
