"""The base class of every inference rule, and the training data and unlabelled questions that a rule can read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.batches.dataset import Dataset, iter_chunks
from vqaflow.batches.regions import RegionSource
from vqaflow.models.batch import Batch, Regions, Targets, to_device
from vqaflow.objectives.base import BaseObjective
from vqaflow.objectives.question_types import QuestionTypes
from vqaflow.seeds import create_rng

PREDICTION_BATCH_SIZE = 256
TFIDF_PROJECTION_WIDTH = 256
QUERY_CHUNK_SIZE = 1024


class BaseInference(nn.Module):
    """Scores each answer. The highest score is the prediction, and the scores' softmax is reported as probabilities."""

    def __init__(self, settings: Any, known: Known) -> None:
        super().__init__()
        self.settings = settings

    def adapt(self, model: nn.Module, questions: Unlabelled) -> None:
        """Adapt to a complete set of `questions` before any is answered. Called if `Settings.transductive` is true."""

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch).logits


@dataclass(frozen=True)
class Known:
    """The information from training that an inference rule's constructor receives."""

    types: QuestionTypes
    objective: BaseObjective | None  # the trained objective, if `Settings.needs_objective` is true

    @property
    def priors(self) -> Tensor:
        """The mean training target, indexed by `targets.question_types`. An unseen type has the overall mean."""
        return self.types.compute_priors_with_fallback()


@dataclass(frozen=True)
class TrainingExamples:
    region_source: RegionSource
    image_indices: np.ndarray  # the index of each training question's image in `region_source`
    question_types: np.ndarray
    word_ids: np.ndarray
    targets: tuple[np.ndarray, np.ndarray, np.ndarray]  # labels, scores and votes

    def find_rows_of_type(self, type_index: int) -> np.ndarray:
        """Return the indices of the examples whose question type is `type_index`, or all indices if there are none."""
        is_match = self.question_types == type_index
        return np.flatnonzero(is_match | ~is_match.any())


@dataclass(frozen=True)
class Unlabelled:
    """A set of questions to answer, whose batches have question types but no ground-truth answers."""

    _dataset: Dataset
    _rows: np.ndarray
    _question_types: np.ndarray  # the type index of every row of `_dataset`
    _load_training_examples: Callable[[], TrainingExamples]

    def __len__(self) -> int:
        return len(self._rows)

    def by_type(self) -> Iterator[tuple[int, Unlabelled]]:
        """Yield the index of each question type, with the subset of the questions that have that type."""
        types = self._question_types[self._rows]
        for type_index in np.unique(types).tolist():
            yield type_index, replace(self, _rows=self._rows[types == type_index])

    def batches(self) -> Iterator[Batch]:
        return (self._build_batch(rows) for rows in iter_chunks(self._rows, PREDICTION_BATCH_SIZE))

    def with_training_images(self, count: int) -> Iterator[Iterator[Batch]]:
        """Yield `count` batch iterators, where each question has a similar training question's image and targets."""
        examples, types = self._load_training_examples(), self._question_types[self._rows]
        neighbors = np.zeros((len(self), count), np.int64)
        for type_index in np.unique(types).tolist():
            candidates, rng = examples.find_rows_of_type(type_index), create_rng("training images", type_index + 1)
            is_match = types == type_index
            queries = self._dataset.word_ids[self._rows[is_match]]
            neighbors[is_match] = candidates[_find_neighbors(queries, examples.word_ids[candidates], count, rng)]
        return (self._iter_neighbor_batches(examples, column) for column in neighbors.T)

    def _iter_neighbor_batches(self, examples: TrainingExamples, neighbors: np.ndarray) -> Iterator[Batch]:
        """Yield the batches in which question `i` has the image and the targets of row `neighbors[i]` of `examples`."""
        for chunk in iter_chunks(np.arange(len(self)), PREDICTION_BATCH_SIZE):
            example_rows = neighbors[chunk]
            image_indices = examples.image_indices[example_rows]
            regions = examples.region_source.gather_regions(image_indices, self._dataset.dtype, deduplicate=True)
            batch = self._build_batch(self._rows[chunk], regions)
            labels, scores, votes = (to_device(array[example_rows], self._dataset.device) for array in examples.targets)
            yield replace(batch, targets=Targets(labels.long(), scores, votes, batch.targets.question_types))

    def _build_batch(self, rows: np.ndarray, regions: Regions | None = None) -> Batch:
        return self._dataset.build_unlabelled_batch(rows, self._question_types[rows], regions)


def _find_neighbors(queries: np.ndarray, candidates: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the `count` nearest `candidates` of each query by tf-idf cosine, breaking ties randomly."""
    vectors = _compute_tfidf_vectors([queries, candidates], rng)
    query_vectors, candidate_vectors = vectors.split([len(queries), len(candidates)])
    unique_count, neighbors = min(count, len(candidates)), []
    for rows in iter_chunks(np.arange(len(queries)), QUERY_CHUNK_SIZE):
        jitter = 1e-3 * torch.from_numpy(rng.random((len(rows), len(candidates)), np.float32))
        neighbors.append(jitter.addmm_(query_vectors[rows], candidate_vectors.T).topk(unique_count).indices)
    return torch.cat(neighbors).numpy()[:, np.arange(count) % unique_count]


def _compute_tfidf_vectors(word_id_arrays: list[np.ndarray], rng: np.random.Generator) -> Tensor:
    """Return a unit vector for each row of the padded `word_id_arrays`: a random projection of its 1- and 2-grams."""
    max_length = max(array.shape[1] for array in word_id_arrays)
    padded_arrays = [np.pad(array, ((0, 0), (0, max_length - array.shape[1]))) for array in word_id_arrays]
    words = np.concatenate(padded_arrays).astype(np.int64)
    bigrams = (words[:, :-1] * (words.max() + 1) + words[:, 1:]) * (words[:, 1:] > 0)
    terms, term_indices, counts = np.unique(np.hstack([words, bigrams]), return_inverse=True, return_counts=True)
    idf = np.log1p(len(words) / counts) * (terms > 0)
    embeddings = rng.standard_normal((len(terms), TFIDF_PROJECTION_WIDTH), np.float32) * idf[:, None].astype(np.float32)
    bags = torch.from_numpy(term_indices.reshape(len(words), -1))
    return F.normalize(F.embedding_bag(bags, torch.from_numpy(embeddings), mode="sum"))
