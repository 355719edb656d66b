"""CSS (Chen et al. 2020): trains on each batch again, with its critical word or regions masked and answers removed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from vqaflow.data.vocabularies import UNKNOWN_TOKEN_ID
from vqaflow.errors import UserError
from vqaflow.models.batch import Batch, Output, Targets
from vqaflow.models.layers import WordEmbedding
from vqaflow.objectives import lm
from vqaflow.objectives.base import BaseObjective, Learn, Task, binary_cross_entropy
from vqaflow.options import ObjectiveSettings

HINTED_REGION_COUNT, INVERSE_TEMPERATURE, CRITICAL_PROBABILITY_MASS = 9, 10, 0.65


class Settings(ObjectiveSettings):
    baseline = "bce"
    recipe = {"epochs": 30, "optimizer": "adamax", "learning_rate": 2e-3, "batch_size": 512, "schedule": []}
    passes = 3

    regions: bool = False
    """Mask regions instead of words in half of the batches. This requires hints."""
    mixin: bool = True
    """Use the LM+H loss. If false, use binary cross-entropy."""
    entropy_weight: NonNegativeFloat = 0.36
    """The weight of the entropy penalty of LM+H."""
    top: PositiveInt = 5
    """The number of top answers, predicted from only the critical word or regions, to remove from the targets."""

    def needs_hints(self) -> bool:
        return self.regions


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.mixin = lm.Objective(lm.Settings(entropy_weight=settings.entropy_weight), task) if settings.mixin else None
        self.prefix_lengths = nn.Buffer(torch.tensor(list(map(len, task.types.openings))), persistent=False)

    def train_on(self, model: nn.Module, batch: Batch, learn: Learn) -> None:
        use_regions = self.settings.regions and bool(torch.rand(()) < 0.5)
        mask_critical = self._mask_critical_regions if use_regions else self._mask_critical_word
        output, only_critical, without_critical, has_critical = mask_critical(model, batch)
        learn(self._compute_losses(output, batch.targets))

        with torch.no_grad():
            logits = model(only_critical).logits
        top_answers = logits.topk(min(self.settings.top, logits.shape[1])).indices
        is_removed = (batch.targets.labels[:, :, None] == top_answers[:, None, :]).any(2) & has_critical[:, None]
        output = model(without_critical)
        terms = self._compute_losses(output, replace(batch.targets, scores=batch.targets.scores * ~is_removed))
        learn({f"counterfactual_{name}": term for name, term in terms.items()})

    def _compute_losses(self, output: Output, targets: Targets) -> dict[str, Tensor]:
        """Return the LM+H loss terms if `settings.mixin` is set, and otherwise binary cross-entropy."""
        if self.mixin:
            return self.mixin.compute_losses(output, targets)
        return {"answer": binary_cross_entropy(output.logits, targets)}

    def _mask_critical_word(self, model: nn.Module, batch: Batch) -> tuple[Output, Batch, Batch, Tensor]:
        """Return (output, batch with only the critical word, batch without it, mask of questions that have one)."""
        questions, layout = batch.questions, batch.questions.layout
        with _capture_word_embeddings(model) as embeddings:
            output = model(batch)
        if not embeddings or any(embedding.shape[:-1] != questions.words.shape for embedding in embeddings):
            raise UserError("css masks words, so the model must pass `questions.words` to a WordEmbedding.")
        positions = torch.arange(layout.max_length, device=layout.device)
        is_candidate = layout.mask & (positions >= self.prefix_lengths[batch.targets.question_types, None])
        sensitivity = layout.pad(_compute_sensitivity(output, batch.targets, embeddings))
        sensitivity = sensitivity.masked_fill(~is_candidate, -torch.inf)
        is_critical = is_candidate & (positions == sensitivity.argmax(1, keepdim=True))

        def mask_words(mask: Tensor) -> Batch:
            words = questions.words.masked_fill(layout.pack(mask), UNKNOWN_TOKEN_ID)
            return replace(batch, questions=replace(questions, words=words))

        return output, mask_words(is_candidate & ~is_critical), mask_words(is_critical), is_candidate.any(1)

    def _mask_critical_regions(self, model: nn.Module, batch: Batch) -> tuple[Output, Batch, Batch, Tensor]:
        """Return the same four values as `_mask_critical_word`, for the critical regions."""
        assert batch.targets.hints is not None
        regions, layout = batch.regions.track_gradients(), batch.regions.layout
        output = model(replace(batch, regions=regions))
        sensitivity = layout.pad(_compute_sensitivity(output, batch.targets, [regions.features]), -torch.inf)
        hinted = layout.pad(batch.targets.hints, -torch.inf).topk(min(HINTED_REGION_COUNT, layout.max_length)).indices
        # As in the authors' code, the sensitivity sets only the number of critical regions, and the hints select them.
        probabilities = (INVERSE_TEMPERATURE * sensitivity.gather(1, hinted)).softmax(1).sort(descending=True).values
        counts = (probabilities.cumsum(1) <= CRITICAL_PROBABILITY_MASS).sum(1, keepdim=True).clamp(min=1)
        is_selected = torch.arange(hinted.shape[1], device=layout.device) < counts
        is_critical = layout.pack(torch.zeros_like(layout.mask).scatter(1, hinted, is_selected))
        critical, noncritical = map(batch.regions.mask_rows, (is_critical, ~is_critical))
        return output, replace(batch, regions=critical), replace(batch, regions=noncritical), is_selected[:, 0]


def _compute_sensitivity(output: Output, targets: Targets, inputs: list[Tensor]) -> Tensor:
    """Return the gradient of the ground-truth answers' logits with respect to `inputs`, summed over each row."""
    logit_sum = (targets.pick(output.logits) * (targets.scores > 0)).sum()
    return torch.cat(torch.autograd.grad(logit_sum, inputs, retain_graph=True), 1).sum(1, dtype=torch.float32)


@contextmanager
def _capture_word_embeddings(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the output of each `WordEmbedding` of `model`, with gradients enabled."""
    outputs: list[Tensor] = []
    layers = (module for module in model.modules() if isinstance(module, WordEmbedding))
    hooks = [layer.register_forward_hook(lambda _, __, out: outputs.append(out.requires_grad_())) for layer in layers]
    yield outputs
    for hook in hooks:
        hook.remove()
