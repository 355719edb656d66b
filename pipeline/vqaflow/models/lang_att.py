"""LangAtt (Jing et al. 2020): decomposes a question into a type phrase, an object phrase and a concept phrase."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output, RaggedLayout, Sizes
from vqaflow.models.layers import WordEmbedding
from vqaflow.models.parts.recurrent import GRU
from vqaflow.options import ModelSettings, Width

MAX_ANSWER_WORDS = 3
MASKED_LOGIT = -1e4  # finite in every floating-point dtype


class Settings(ModelSettings):
    recipe = {"epochs": 30, "optimizer": "adamax", "learning_rate": 2e-3, "batch_size": 512, "schedule": []}

    hidden: Width = 512
    """The width to which the phrases, the image and the answers are projected."""
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.1
    """A word with at least this attention weight in the type phrase is excluded from the other two phrases."""


@dataclass(frozen=True, kw_only=True)
class LangAttOutput(Output):
    """An `Output` with the extra tensors that LangAtt's objective reads. `question` is the type phrase."""

    form_logits: Tensor  # whether each question is a yes/no question
    yes_logits: Tensor  # whether the answer to a yes/no question is "yes"
    mask_logits: Tensor  # whether each answer is possible for the question's type
    other_logits: Tensor  # the answer logits for a question that is not a yes/no question
    yes_mask: Tensor  # true at the index of the answer "yes"
    no_mask: Tensor


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        hidden = self.joint_width = settings.hidden
        self.question_width, self.max_tokens, self.threshold = sizes.word_width, sizes.max_tokens, settings.threshold
        self.embedding = WordEmbedding(sizes)
        self.attend_words = nn.Linear(sizes.word_width, 3, bias=False)
        self.form = nn.Linear(sizes.word_width, 1)  # classifies the question as yes/no or other
        self.kind, self.object, self.concept = (nn.Linear(sizes.word_width, hidden) for _ in range(3))  # kind: type
        self.attend_regions, self.image = (nn.Linear(sizes.region_width, hidden) for _ in range(2))
        self.answer_embedding = nn.Embedding(MAX_ANSWER_WORDS * sizes.answers + 1, sizes.word_width, padding_idx=0)
        self.answer_encoder = GRU(sizes.word_width, hidden)
        # Each answer's left-padded word ids for `answer_embedding`, and masks of the answers "yes" and "no".
        self.spelling: Tensor = nn.Buffer(torch.arange(1, sizes.answers + 1)[:, None].repeat(1, MAX_ANSWER_WORDS))
        self.yes: Tensor = nn.Buffer(torch.zeros(sizes.answers, dtype=torch.bool))
        self.no: Tensor = nn.Buffer(torch.zeros(sizes.answers, dtype=torch.bool))

    def set_answer_vocabulary(self, answers: list[str], vectors: Tensor | None) -> None:
        """Tokenise `answers`, and initialise the embedding of each one-word answer from its row of GloVe `vectors`."""
        word_ids: dict[str, int] = {}
        answer_words = [answer.split()[:MAX_ANSWER_WORDS] for answer in answers]
        sequences = [[word_ids.setdefault(word, len(word_ids) + 1) for word in words] for words in answer_words]
        self.spelling = torch.tensor([[0] * (MAX_ANSWER_WORDS - len(ids)) + ids for ids in sequences])
        self.yes, self.no = (torch.tensor([answer == word for answer in answers]) for word in ("yes", "no"))
        for answer, vector in zip(answers, [] if vectors is None else vectors, strict=False):
            if answer in word_ids and vector.any():
                self.answer_embedding.weight.data[word_ids[answer]] = vector

    def forward(self, batch: Batch) -> LangAttOutput:
        questions, regions = batch.questions, batch.regions
        words = questions.layout.pad_right(self.embedding(questions.words), self.max_tokens)
        type_scores, *other_scores = self.attend_words(words).float().unbind(2)
        type_weights = type_scores.softmax(1)  # includes the padding, or a short question could lose every word
        is_unused = type_weights < self.threshold
        other_weights = [scores.masked_fill(~is_unused, MASKED_LOGIT).softmax(1) * is_unused for scores in other_scores]
        type_phrase, object_phrase, concept_phrase = (torch.stack([type_weights, *other_weights], 1) @ words).unbind(1)

        keys = regions.per_question(self.attend_regions(regions.features))
        attention = regions.layout.softmax(regions.layout.dot(keys, self.object(object_phrase)))
        image, answers = self.image(regions.pool_features(attention)), self._encode_answer_vocabulary()
        form_logits = self.form(type_phrase).float().squeeze(1)
        yes_logits = (self.concept(concept_phrase) * image).float().sum(1)
        mask_logits = F.linear(self.kind(type_phrase), answers).float()
        mask = mask_logits.sigmoid()
        if not self.training:
            mask = mask + (mask.round(decimals=1) - mask).detach()
        other_logits = mask * F.linear(image, answers)
        logits = self._combine_logits(form_logits[:, None], yes_logits[:, None], other_logits)
        return LangAttOutput(
            logits,
            type_phrase,
            image,
            attention,
            form_logits=form_logits,
            yes_logits=yes_logits,
            mask_logits=mask_logits,
            other_logits=other_logits,
            yes_mask=self.yes,
            no_mask=self.no,
        )

    def _encode_answer_vocabulary(self) -> Tensor:
        layout = RaggedLayout(np.full(len(self.spelling), MAX_ANSWER_WORDS), self.spelling.device)
        words = self.answer_embedding(self.spelling.flatten())
        return self.answer_encoder.encode_left_padded(words, layout, MAX_ANSWER_WORDS)

    def _combine_logits(self, form_logits: Tensor, yes_logits: Tensor, other_logits: Tensor) -> Tensor:
        """Select the yes/no or the other branch by `form_logits`. In training, mix them so that any objective works."""
        log_p_yes, log_p_no = F.logsigmoid(yes_logits), F.logsigmoid(-yes_logits)
        yes_no_logits = torch.where(self.yes, log_p_yes, torch.where(self.no, log_p_no, MASKED_LOGIT))
        if not self.training:
            return torch.where((form_logits > 0) & (self.yes | self.no).any(), yes_no_logits, other_logits)
        yes_no_branch = F.logsigmoid(form_logits) + yes_no_logits
        other_branch = F.logsigmoid(-form_logits) + other_logits.log_softmax(1)
        return torch.stack([yes_no_branch, other_branch]).logsumexp(0)
