"""Compares each objective with its formula on dense targets, and checks which parameters each loss term trains."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from vqaflow.models.batch import Targets
from vqaflow.objectives.base import compute_focal_weights

from tests.support import batches

BATCH = batches.create_batch()
TARGETS = BATCH.targets.dense(7)
REGION_COUNTS = BATCH.regions.layout.lengths.tolist()
SMALL_SETTINGS = {"warm_up": {"branch_hidden": 8}, "lp_focal": {"branch_hidden": 8}, "rubi": {"hidden": 8}}
OBJECTIVE_NAMES = ["cross_entropy", "bce", "focal", "advreg", "lm", "ssl", "att_align", "hint", "scr_influence", "scr"]
OBJECTIVE_NAMES += SMALL_SETTINGS


def create_modules(name, backbone="updn", **settings):
    model = batches.create_model(backbone).eval()
    return model, batches.create_objective(name, model, **SMALL_SETTINGS.get(name, {}) | settings).eval()


def compute_ce(logits, weights=1):
    return -(weights * TARGETS * logits.log_softmax(1)).sum(1).mean()


def compute_bce(logits):
    return F.binary_cross_entropy_with_logits(logits, TARGETS, reduction="none").sum(1).mean()


def compute_sensitivity(model, answer_mask):
    features = BATCH.regions.features.clone().requires_grad_()
    logits = model(replace(BATCH, regions=replace(BATCH.regions, features=features))).logits
    return torch.autograd.grad((logits * answer_mask).sum(), features)[0].sum(1).split(REGION_COUNTS)


def compute_ranking_loss(importance):
    total = 0
    for scores, hints in zip(importance, BATCH.targets.hints.split(REGION_COUNTS), strict=True):
        scores, hints = scores.tolist(), hints.tolist()
        pairs = itertools.product(range(len(scores)), repeat=2)
        total += sum(max(0, scores[j] - scores[i]) for i, j in pairs if hints[i] >= hints[j])
    return total / sum(REGION_COUNTS)


class ConstantBranch(torch.nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, _):
        return self.logits


def test_cross_entropy_and_bce_match_formulas():
    for name, formula in (("cross_entropy", compute_ce), ("bce", compute_bce)):
        model, objective = create_modules(name)
        assert_close(objective(model, BATCH), {"answer": formula(model(BATCH).logits)})


def test_warm_up_matches_formula():
    model, objective = create_modules("warm_up")
    logits, prior = model(BATCH).logits, objective.branch(BATCH.questions)
    expected = {"answer": compute_ce(logits), "question_only": compute_ce(prior)}
    assert_close(objective(model, BATCH), expected)


@pytest.mark.parametrize("gamma", [0, 0.5, 4])
def test_lp_focal_and_focal_match_formulas(gamma):
    model, objective = create_modules("lp_focal", gamma=gamma)
    logits, prior = model(BATCH).logits, objective.branch(BATCH.questions)
    weights = (1 - prior.softmax(1)) ** gamma if gamma else 1
    assert_close(objective(model, BATCH), {"answer": compute_ce(logits, weights), "question_only": compute_ce(prior)})
    _, focal = create_modules("focal", gamma=gamma)
    assert_close(focal(model, BATCH)["answer"], compute_ce(logits, (1 - logits.softmax(1)) ** gamma))


@pytest.mark.parametrize("gamma", [1, 2, 4])
def test_lp_focal_weights_match_example_in_paper(gamma):
    model, objective = create_modules("lp_focal", gamma=gamma)
    objective.branch = ConstantBranch(torch.tensor([[0.5, 0.1, 0.1, 0.1, 0.1, 0.05, 0.05]]).log())
    batch = batches.create_batch([0])
    for label, weight in ((0, 0.5**gamma), (1, 0.9**gamma)):
        targets = Targets(torch.tensor([[label]]), torch.ones(1, 1), torch.ones(1, 1), torch.zeros(1))
        loss = objective(model, replace(batch, targets=targets))["answer"]
        assert_close(loss / -model(batch).logits.log_softmax(1)[0, label], torch.tensor(weight))


@pytest.mark.parametrize("gamma", [0, 0.5, 4])
def test_lp_focal_is_finite_when_prior_is_one(gamma):
    model, objective = create_modules("lp_focal", gamma=gamma, detach=False)
    prior = (1e4 * F.one_hot(BATCH.targets.labels[:, 0], 7)).requires_grad_()
    objective.branch = ConstantBranch(prior)
    loss = sum(objective(model, BATCH).values())
    loss.backward()
    assert all(value.isfinite().all() for value in (loss, prior.grad, *(weight.grad for weight in model.parameters())))
    assert compute_focal_weights(torch.zeros(1), gamma).item() == pytest.approx(0 if gamma else 1, abs=1e-5)


def test_branch_keeps_initial_weights_without_question_loss():
    _, warm_up = create_modules("warm_up")
    initial = {name: weight.clone() for name, weight in warm_up.state_dict().items()}
    trained = {name: weight + 1 for name, weight in initial.items()}
    for question_loss, expected in ((True, trained), (False, initial)):
        _, objective = create_modules("lp_focal", question_loss=question_loss)
        objective.load_previous_phase(trained)
        assert_close(dict(objective.state_dict()), expected)


def test_advreg_matches_formula_and_reverses_adversary_gradient():
    model, objective = create_modules("advreg", reversal=0.25, entropy_weight=2)
    output = model(BATCH)
    blind = objective.adversary(output.question)
    entropies = [torch.distributions.Categorical(logits=logits).entropy().mean() for logits in (blind, output.logits)]
    entropy_loss = -2 * (entropies[0] - entropies[1])
    expected = {"answer": compute_ce(output.logits), "adversary": compute_ce(blind), "entropy": entropy_loss}
    losses = objective(model, BATCH)
    assert_close(losses, expected)
    for term, factor in (("adversary", -0.25), ("entropy", 1)):
        (gradient,) = torch.autograd.grad(losses[term], model.embedding.weight, retain_graph=True)
        (formula_gradient,) = torch.autograd.grad(expected[term], model.embedding.weight, retain_graph=True)
        assert_close(gradient, factor * formula_gradient, atol=1e-8, rtol=1e-3)


def test_rubi_samples_label_in_proportion_to_votes():
    model, objective = create_modules("rubi")
    output = model(BATCH)
    mask = objective.mask(output.question)
    logits = {"answer": output.logits * mask.sigmoid(), "question_only": objective.classifier(mask)}
    unanimous = replace(BATCH, targets=replace(BATCH.targets, votes=torch.tensor([[1e-30, 9, 0]] * 6)))
    expected = {name: F.cross_entropy(values, BATCH.targets.labels[:, 1]) for name, values in logits.items()}
    assert_close(objective(model, unanimous), expected)
    batch = batches.create_batch([0])
    first_label_loss = -(output.logits * mask.sigmoid()).log_softmax(1)[0, batch.targets.labels[0, 0]]
    with torch.no_grad():
        draws = [objective(model, batch)["answer"].isclose(first_label_loss).item() for _ in range(300)]
    assert np.mean(draws) == pytest.approx(0.8, abs=0.08)


def test_learned_mixin_matches_formula():
    model, objective = create_modules("lm", entropy_weight=0.36)
    output, prior, epsilon = model(BATCH), objective.priors[BATCH.targets.question_types], 1 / (1 + np.e)
    bias = F.softplus(objective.gate(output.joint)) * torch.log((prior + epsilon) / (1 - prior + epsilon))
    entropy = torch.distributions.Bernoulli(logits=bias).entropy().mean()
    assert_close(objective(model, BATCH), {"answer": compute_bce(output.logits + bias), "entropy": 0.36 * entropy})
    assert list(create_modules("lm")[1](model, BATCH)) == ["answer"]


def test_ssl_matches_formula():
    model, objective = create_modules("ssl")
    torch.manual_seed(3)
    mismatched = replace(BATCH, regions=batches.create_batch(torch.randperm(6).tolist()).regions)
    penalty = model(mismatched).logits.softmax(1)[range(6), TARGETS.argmax(1)].mean()
    torch.manual_seed(3)
    assert_close(objective(model, BATCH), {"answer": compute_bce(model(BATCH).logits), "mismatch": 3 * penalty})


def test_hint_and_att_align_match_formulas():
    model, hint = create_modules("hint")
    output = model(BATCH)
    _, att_align = create_modules("att_align")
    sensitivities, attention = compute_sensitivity(model, TARGETS > 0), output.attention.split(REGION_COUNTS)
    for objective, importance in ((hint, sensitivities), (att_align, attention)):
        expected = {"answer": compute_bce(output.logits), "ranking": torch.tensor(2 * compute_ranking_loss(importance))}
        assert_close(objective(model, BATCH), expected, atol=1e-9, rtol=1e-4)


def test_scr_matches_formula():
    model, objective = create_modules("scr")
    logits, target_gradients = model(BATCH).logits.detach(), compute_sensitivity(model, TARGETS > 0)
    answer_gradients = [compute_sensitivity(model, torch.eye(7)[answer]) for answer in range(7)]
    influences, critics = [], []
    for index, hints in enumerate(BATCH.targets.hints.split(REGION_COUNTS)):
        gradients = target_gradients[index]
        threshold = hints.sort(descending=True).values[5] - 1e-5
        is_hinted = hints > (threshold + 0.1 if threshold < 0.2 else threshold)
        proposals = hints.topk(5).indices.tolist()
        losses = {i: (gradients[~is_hinted] - gradients[i] + 1e-4).relu().sum() for i in proposals}
        best = min(losses, key=lambda i: losses[i] or np.inf)
        influences += [losses[best]] if losses[best] else []
        label = TARGETS[index].argmax()
        for answer in logits[index].topk(4).indices:
            if (margin := logits[index, answer].sigmoid() - logits[index, label].sigmoid()) > 0:
                distance = 1 - objective.answer_embeddings[answer] @ objective.answer_embeddings[label]
                gap = answer_gradients[answer][index][best] - gradients[best]
                critics.append(margin * distance * gap * is_hinted[best])
    expected = {"answer": compute_bce(logits), "influence": 20 * torch.stack(influences).mean()}
    assert_close(create_modules("scr_influence")[1](model, BATCH), expected, atol=1e-9, rtol=1e-4)
    expected["critic"] = 1500 * torch.stack(critics).mean()
    assert_close(objective(model, BATCH), expected, atol=1e-9, rtol=1e-3)


ENCODER = {"embedding", "encoder"}
ATTENTION = ENCODER | {"attend_regions", "attend_question", "attention_score"}
MODEL = ATTENTION | {"fuse_image", "fuse_question", "classifier"}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("cross_entropy", {}, {"answer": MODEL}),
        ("bce", {}, {"answer": MODEL}),
        ("focal", {}, {"answer": MODEL}),
        ("warm_up", {}, {"answer": MODEL, "question_only": {"branch"}}),
        ("lp_focal", {}, {"answer": MODEL, "question_only": {"branch"}}),
        ("lp_focal", {"question_loss": False}, {"answer": MODEL}),
        ("lp_focal", {"detach": False}, {"answer": MODEL | {"branch"}, "question_only": {"branch"}}),
        ("advreg", {}, {"answer": MODEL, "adversary": ENCODER | {"adversary"}, "entropy": ENCODER}),
        ("rubi", {}, {"answer": MODEL | {"mask"}, "question_only": {"mask", "objective classifier"}}),
        (
            "lm",
            {"entropy_weight": 1},
            {"answer": MODEL | {"gate", "smoothing"}, "entropy": MODEL - {"classifier"} | {"gate", "smoothing"}},
        ),
        ("ssl", {}, {"answer": MODEL, "mismatch": MODEL}),
        ("att_align", {}, {"answer": MODEL, "ranking": ATTENTION}),
        ("hint", {}, {"answer": MODEL, "ranking": MODEL}),
        ("scr_influence", {}, {"answer": MODEL, "influence": MODEL}),
        ("scr", {}, {"answer": MODEL, "influence": MODEL, "critic": MODEL}),
    ],
)
def test_each_loss_term_trains_expected_modules(name, settings, expected):
    model, objective = create_modules(name, **settings)
    weights = dict(model.named_parameters())
    for key, weight in objective.named_parameters():
        weights[key.replace("classifier", "objective classifier", 1)] = weight
    weights = {key: weight for key, weight in weights.items() if weight.requires_grad}
    trained_modules = {}
    for term, loss in objective(model, BATCH).items():
        gradients = torch.autograd.grad(loss, list(weights.values()), retain_graph=True, allow_unused=True)
        pairs = zip(weights, gradients, strict=True)
        trained_modules[term] = {key.split(".")[0] for key, grad in pairs if grad is not None and grad.any()}
    assert trained_modules == expected


@pytest.mark.parametrize("backbone", batches.MODEL_CONFIGS)
def test_every_objective_gives_finite_gradients_in_bfloat16(backbone):
    for name in OBJECTIVE_NAMES:
        if (name, backbone) != ("att_align", "lstm_vgg"):  # lstm_vgg has no attention
            model, objective = (part.train() for part in create_modules(name, backbone))
            with torch.autocast("cpu", torch.bfloat16):
                losses = objective(model, BATCH)
            sum(losses.values()).backward()
            assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad), name
