"""Compares losses, gradients and logits with values recorded from the authors' code on the same weights and inputs.

Every number in stored/parity.json came from these repositories, in float32 with dropout off. None came from vqaflow,
so never fix a failure by storing vqaflow's values.

    UpDn     hengyuan-hu/bottom-up-attention-vqa 3925206
    BAN      jnhwkim/ban-vqa ef4cc36
    MCAN     MILVLG/openvqa f8f9966
    CF-VQA   yuleiniu/cfvqa 736795b, with the UpDn above
    GGE      GeraldHan/GGE 1ac8667
    AdaVQA   guoyang9/AdaVQA eec47df
    RMLVQA   val-iisc/RMLVQA 4e0d615
    D-VQA    Zhiquan-Wen/D-VQA 688c4dc
    GenB     chojw/genb 9994b5e, run under PyTorch 1.2
    CSS      yanxinzju/CSS-VQA da1cc1d, with its mask token as the unknown-word token, and real padding in every pass

Their training loops (CF-VQA's criterion) ran on one batch, with the random draws below, and with unclipped gradient
descent as the optimiser. The inputs avoid the differences that docs/readings.md lists: for example, no label is
answer 0. Each question also has a unique top answer.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from vqaflow.config import components
from vqaflow.data.vocabularies import UNKNOWN_TOKEN_ID
from vqaflow.models.batch import Batch, Questions, RaggedLayout, Regions, Sizes, Targets
from vqaflow.models.layers import Dropout, WordEmbedding
from vqaflow.objectives.base import Task
from vqaflow.objectives.question_types import QuestionTypes

REFERENCE_PATH = Path(__file__).parents[1] / "stored" / "parity.json"
SIZES = Sizes(words=30, answers=40, word_width=8, max_tokens=14, region_width=32, fewest_regions=10)
WORD_COUNTS = [3, 14, 5, 6, 4, 9, 1, 7]
REGION_COUNTS = {"updn": [36] * 8, "ban": [10, 40, 13, 27, 10, 19, 36, 100], "mcan": [10, 40, 13, 27, 10, 19, 36, 100]}
# The image order in each of D-VQA's two forward passes with mismatched pairs.
PERMUTATIONS = [[3, 0, 7, 1, 6, 2, 4, 5], [5, 2, 4, 7, 0, 6, 1, 3]]
LEARNING_RATE = 0.01
MODEL_SETTINGS = {
    "updn": {"hidden": 16},
    "updn_wide": {"hidden": 16, "batch_norm": True, "padding": "right"},
    "ban": {"hidden": 16, "glimpses": 2},
    "mcan": {"hidden": 16, "layers": 2, "heads": 2, "pooling_hidden": 8},
}
CASES = {  # the objective, its settings, and phase_progress
    "cf_vqa sum": ("cf_vqa", {"hidden": 8}, 0),
    "cf_vqa harmonic": ("cf_vqa", {"hidden": 8, "fusion": "harmonic"}, 0),
    "cf_vqa simplified": ("cf_vqa", {"hidden": 8, "image_branch": False}, 0),
    "gge together": ("gge", {"hidden": 8}, 0),
    "gge in_turn": ("gge", {"hidden": 8, "steps": "in_turn"}, 0),
    "adavqa": ("adavqa", {}, 0),
    "rmlvqa early": ("rmlvqa", {"noise": 0}, 14 / 30),
    "rmlvqa late": ("rmlvqa", {"noise": 0}, 15 / 30),
    "rmlvqa noisy": ("rmlvqa", {}, 15 / 30),
    "d_vqa early": ("d_vqa", {}, 11 / 25),
    "d_vqa late": ("d_vqa", {}, 12 / 25),
    "genb": ("genb", {"hidden": 16}, 0),
    "css words": ("css", {}, 0),
    "css regions": ("css", {"regions": True}, 0),
    "css without mixin": ("css", {"mixin": False}, 0),
}


def create_rng(name):
    """Return a legacy generator seeded by `name`. NumPy guarantees that its sequence never changes."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def draw_uniform(name, *shape, low=-1.0, high=1.0):
    return torch.tensor(create_rng(name).uniform(low, high, shape), dtype=torch.float32)


@torch.no_grad()
def make_deterministic(network):
    """Disable dropout in `network`, and set its parameters to values that depend only on their names and shapes."""
    for name, weight in network.named_parameters():
        values = draw_uniform(name, *weight.shape)
        if weight.dim() == 2:
            weight.copy_(values * (6 / weight.shape[1]) ** 0.5)
        else:
            weight.copy_(values / 4 + {"gain": 8, "weight": 1}.get(name.rpartition(".")[2], 0))
    for module in network.modules():
        if isinstance(module, Dropout):
            module.probability = 0
        if isinstance(module, WordEmbedding):
            module.weight[0] = 0
    return network


def create_model(name):
    config = components.ComponentConfig(name, MODEL_SETTINGS[name])
    return make_deterministic(components.build_component("Model", config, SIZES))


def create_question_types():
    """Return types of VQA-CP v2's training size. Answer 2 has exactly `min_votes`, and the last type a high entropy."""
    votes = draw_uniform("votes", 3, SIZES.answers, low=0, high=90).round() + torch.tensor([[0], [0], [50]])
    votes[:, :3] = torch.tensor([0, 49, 50])
    priors = draw_uniform("priors", 3, SIZES.answers, low=0) ** 3
    return QuestionTypes(list("abc"), torch.tensor([146_061] * 3), priors, votes, 10, [[], [2, 3], [4]], 0)


def create_batch(counts=REGION_COUNTS["updn"]):
    cpu, rows = torch.device("cpu"), sum(counts)
    words = torch.tensor(create_rng("words").randint(2, SIZES.words, sum(WORD_COUNTS)))
    boxes = draw_uniform("boxes", rows, 2, 2, low=0).sort(1).values.flatten(1)
    labels = 1 + draw_uniform("labels", 8, SIZES.answers - 1).argsort(1)[:, :5]
    labels[4] = labels[0]  # a pair for the contrastive term
    scores = torch.tensor([[1, 0.9, 0.6, 0.3, 0]] * 8)
    votes = torch.tensor([[10.0, 0, 0, 0, 0]] * 8)  # so that CF-VQA's sampled label is deterministic
    return Batch(
        Questions(words, RaggedLayout(np.array(WORD_COUNTS), cpu)),
        Regions(draw_uniform("features", rows, SIZES.region_width).relu(), boxes, RaggedLayout(np.array(counts), cpu)),
        Targets(labels, scores, votes, torch.arange(8) % 3, draw_uniform("hints", rows, low=0)),
    )


def create_model_and_objective(case):
    name, settings, progress = CASES[case]
    model = create_model("updn_wide" if name == "d_vqa" else "updn")
    task = Task(SIZES, 16, 16, create_question_types, torch.zeros(SIZES.answers, 1), lambda: create_model("updn"))
    config = components.ComponentConfig(name, settings)
    objective = make_deterministic(components.build_component("Objective", config, task))
    objective.phase_progress = progress
    if name == "cf_vqa":
        model.classifier[-1].bias.data[0] = -40  # below the lower bound of the fused logits
    if name == "rmlvqa":
        objective.answers.data -= 0.5  # so that some angles, plus their margins, exceed π
    if name == "css":
        model.classifier[-1].gain.data *= 6  # so that the number of critical regions varies
    return model, objective


def patch_random_functions(monkeypatch):
    permutations = iter(PERMUTATIONS)
    monkeypatch.setattr(torch, "randperm", lambda _: torch.tensor(next(permutations)))
    monkeypatch.setattr(torch, "rand", torch.zeros)
    monkeypatch.setattr(torch, "randn", lambda *shape, device: draw_uniform("noise", *shape))
    monkeypatch.setattr(torch, "randn_like", lambda tensor: draw_uniform("noise", *tensor.shape))


def train_one_batch(model, objective):
    """Train on one batch. Return the named losses and outputs, and each step's gradients by parameter name."""
    batch, outputs, steps, passes = create_batch(), {}, [], []
    weights = dict(model.named_parameters("model")) | dict(objective.named_parameters())
    if objective.settings.has_own_logits:
        outputs["logits"] = objective.answer_logits(model(batch), batch)
    if hasattr(objective, "frequencies"):
        outputs["frequencies"] = objective.frequencies

    def learn(terms, only=None, clip=True):
        outputs.update(terms)
        sum(terms.values()).backward(inputs=None if only is None else list(only.parameters()))
        steps.append({})
        for name, weight in weights.items():
            steps[-1][name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.data -= LEARNING_RATE * steps[-1][name]
            weight.grad = None

    model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0]))
    objective.train_on(model, batch, learn)
    for index, model_input in enumerate(passes):
        if (is_masked := model_input.questions.words == UNKNOWN_TOKEN_ID).any():
            outputs[f"pass {index}: hidden words"] = is_masked.nonzero()
        if not (is_kept := model_input.regions.features.any(1)).all():
            outputs[f"pass {index}: critical regions"] = (is_kept if index == 1 else ~is_kept).nonzero()
    return outputs, steps


def summarise_outputs(outputs, steps=()):
    """Return `outputs` with five logits per question, and the norm and a projection of each module's step gradient."""
    summary = {
        name: (values[:, :5] if name == "logits" else values).flatten().tolist() for name, values in outputs.items()
    }
    for index, gradients in enumerate(steps):
        for network in sorted({name.split(".")[0] for name in gradients}):
            names = sorted(name for name in gradients if name.split(".")[0] == network)
            gradient = torch.cat([gradients[name].flatten() for name in names]).double()
            if gradient.any():
                projection = gradient @ draw_uniform(network, len(gradient)).double()
                summary[f"step {index}: {network}"] = [gradient.norm().item(), projection.item()]
    return summary


def assert_matches_reference(case, actual, tolerance=5e-5):
    expected = json.loads(REFERENCE_PATH.read_text())[case]
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, abs=1e-6 + tolerance * max(map(abs, values))), name


@pytest.mark.parametrize("name", REGION_COUNTS)
def test_model_logits_match_reference(name):
    logits = create_model(name)(create_batch(REGION_COUNTS[name])).logits
    assert_matches_reference(name, summarise_outputs({"logits": logits}))


@pytest.mark.parametrize("case", CASES)
def test_objective_losses_and_gradients_match_reference(case, monkeypatch):
    model, objective = create_model_and_objective(case)
    patch_random_functions(monkeypatch)
    tolerance = 2e-3 if case == "css regions" else 5e-5  # the authors' softmax adds 1e-5 to its denominator
    assert_matches_reference(case, summarise_outputs(*train_one_batch(model, objective)), tolerance)
