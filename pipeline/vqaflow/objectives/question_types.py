"""The answer statistics and the word prefix of each question type, computed from the training questions."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vqaflow.io import tensors

MIN_MATCH_FRACTION = 0.9  # the share of a type that must have its prefix, and the minimum accuracy of prefixes


@dataclass(frozen=True)
class QuestionTypes:
    """Training statistics and prefixes, indexed by question type. It has no per-question data."""

    names: list[str]
    counts: Tensor  # the number of training questions of each type
    priors: Tensor  # types × answers: the mean target
    votes: Tensor  # types × answers: the number of annotator votes
    annotators: int  # the maximum number of annotators per question
    openings: list[list[int]]  # each type's prefix, as word ids; empty if its questions share no prefix
    remainder: int | None  # the type of a question that matches no prefix; None if prefixes do not determine types

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        tensors.save_tensors(path, arrays, {name: value for name, value in vars(self).items() if name not in arrays})

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, metadata = tensors.load_tensors(path)
        return cls(**metadata | arrays)

    def classify_by_prefix(self, word_ids: np.ndarray) -> np.ndarray:
        """Return the type index of each question in `word_ids`, which has one padded row per question."""
        assert self.remainder is not None
        matches = match_longest_prefix(word_ids, self.openings)
        return np.where(matches < 0, self.remainder, matches)

    def encode_type_names(self, names: list[str]) -> np.ndarray:
        """Return the type index of each of `names`, or -1 for a type that has no training question."""
        index_by_name = {name: index for index, name in enumerate(self.names) if self.counts[index]}
        return np.array([index_by_name.get(name, -1) for name in names], np.int64)

    def compute_priors_with_fallback(self) -> Tensor:
        """Return `priors`, with the overall mean target for types without questions and in an extra row, index -1."""
        overall = self.counts.float() @ self.priors / self.counts.sum()
        return torch.cat([torch.where(self.counts[:, None] > 0, self.priors, overall), overall[None]])


def infer_question_prefixes(
    type_names: list[str], type_indices: np.ndarray, word_ids: np.ndarray
) -> tuple[list[list[int]], int | None]:
    """Return each type's prefix as word ids, and the type for unmatched questions (None if prefixes misclassify)."""
    counters: list[Counter[tuple[int, ...]]] = [Counter() for _ in type_names]
    lengths = [len(name.split()) for name in type_names]
    for type_index, row in zip(type_indices.tolist(), word_ids[:, : max(lengths)].tolist(), strict=True):
        counters[type_index][tuple(filter(None, row[: lengths[type_index]]))] += 1
    prefixes = [
        next((list(prefix) for prefix, count in counter.items() if count >= MIN_MATCH_FRACTION * counter.total()), [])
        for counter in counters
    ]
    matches = match_longest_prefix(word_ids, prefixes)
    default_type = int(np.bincount(type_indices[matches < 0] if (matches < 0).any() else type_indices).argmax())
    is_correct = np.where(matches < 0, default_type, matches) == type_indices
    return prefixes, default_type if is_correct.mean() >= MIN_MATCH_FRACTION else None


def match_longest_prefix(word_ids: np.ndarray, prefixes: list[list[int]]) -> np.ndarray:
    """Return the index of the longest of `prefixes` that each row of `word_ids` starts with, or -1 if none matches."""
    indices, max_length = {tuple(prefix): index for index, prefix in enumerate(prefixes)}, max(map(len, prefixes))
    unique_rows, inverse = np.unique(word_ids[:, : max(max_length, 1)], axis=0, return_inverse=True)
    matches = [
        next((indices[row[:length]] for length in range(max_length, 0, -1) if row[:length] in indices), -1)
        for row in map(tuple, unique_rows.tolist())
    ]
    return np.array(matches, np.int64)[inverse.ravel()]
