"""Building batches from a table of examples, with a fixed number of array operations for any batch size."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from vqaflow.batches.regions import RegionSource
from vqaflow.data.vocabularies import UNKNOWN_TOKEN_ID
from vqaflow.features.store import read_sentence_vectors
from vqaflow.io.parquet import factorize_column, flatten_list_column, pad_list_column
from vqaflow.models.batch import Batch, Questions, RaggedLayout, Regions, Targets, concatenate_ranges, to_device
from vqaflow.seeds import permute_images
from vqaflow.stages.directories import SentenceDirectory

# A word that occurs n times is replaced by the unknown token with probability α / (α + n), which trains that token.
WORD_DROPOUT_ALPHA = 0.25
TARGET_COLUMNS = ("labels", "scores", "votes")


class Dataset:
    """Builds batches from `table`, which has the columns of examples.parquet, or only ids and words if unlabelled."""

    def __init__(
        self, table: pa.Table, region_source: RegionSource, dtype: torch.dtype, sentences: SentenceDirectory | None
    ) -> None:
        self.table, self.region_source, self.device, self.dtype = table, region_source, region_source.device, dtype
        self.word_ids = pad_list_column(table["words"])
        self.image_indices = region_source.find_image_indices(table["image_id"])
        if "labels" in table.column_names:
            self.labels, self.scores, self.votes = (pad_list_column(table[name]) for name in TARGET_COLUMNS)
            self.question_types = factorize_column(table["question_type"])[0]
        else:
            self.labels = self.scores = self.votes = np.zeros((len(table), 1), np.float32)
            self.question_types = np.zeros(len(table), np.int64)
        self.sentence_vectors: tuple[np.ndarray, np.ndarray] | None = None
        if sentences:
            self.sentence_vectors = read_sentence_vectors(sentences.store, table["question_id"].to_pylist())
        self.word_dropout_probabilities: np.ndarray | None = None
        self.hints: tuple[np.ndarray, np.ndarray] | None = None
        self.has_shuffled_images = False

    def shuffle_images(self, rows: np.ndarray) -> None:
        """Permute the images that `rows` use, in place, so that every question about one of them gets another image."""
        self.image_indices, self.has_shuffled_images = permute_images(self.image_indices, rows), True

    def enable_word_dropout(self, word_counts: np.ndarray) -> None:
        self.word_dropout_probabilities = WORD_DROPOUT_ALPHA / (WORD_DROPOUT_ALPHA + word_counts)

    def add_hints(self, hint_table: pa.Table) -> np.ndarray:
        """Include the hints of `hint_table` in later batches, and return the rows of the questions that have one."""
        hint_row_by_score, scores = flatten_list_column(hint_table["hints"])
        hinted_ids = hint_table["question_id"].combine_chunks()
        hint_rows = pc.index_in(self.table["question_id"], hinted_ids).fill_null(-1).to_numpy()
        self.hints = scores.to_numpy(), np.searchsorted(hint_row_by_score, hint_rows)
        return np.flatnonzero(hint_rows >= 0)

    def find_split_rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(pc.equal(self.table["split"], split).to_numpy())

    def build_batch(
        self, rows: np.ndarray, dropout_rng: np.random.Generator | None = None, regions: Regions | None = None
    ) -> Batch:
        """Return the batch of `rows`, with word dropout if `dropout_rng` is given. `regions` overrides their images."""
        device, padded_words = self.device, self.word_ids[rows]
        words = padded_words[padded_words > 0].astype(np.int64)
        if dropout_rng and self.word_dropout_probabilities is not None:
            words[dropout_rng.random(len(words)) < self.word_dropout_probabilities[words]] = UNKNOWN_TOKEN_ID
        deduplicate = dropout_rng is None  # only for prediction
        regions = regions or self.region_source.gather_regions(self.image_indices[rows], self.dtype, deduplicate)
        sentences = hints = None
        if self.sentence_vectors:
            vectors, vector_index_by_row = self.sentence_vectors
            vector_indices = vector_index_by_row[rows]
            sentences = to_device(np.asarray(vectors[vector_indices]), device).to(self.dtype)
        if self.hints:
            hint_scores, starts = self.hints
            hints = to_device(hint_scores[concatenate_ranges(starts[rows], regions.layout.lengths)], device)
        targets = (self.labels[rows].astype(np.int64), self.scores[rows], self.votes[rows], self.question_types[rows])
        labels, scores, votes, question_types = (to_device(array, device) for array in targets)
        questions = Questions(to_device(words, device), RaggedLayout((padded_words > 0).sum(1), device), sentences)
        return Batch(questions, regions, Targets(labels, scores, votes, question_types, hints))

    def build_unlabelled_batch(
        self, rows: np.ndarray, question_types: np.ndarray | None = None, regions: Regions | None = None
    ) -> Batch:
        """Return the prediction batch of `rows`, with zeroed labels. `question_types` and `regions` replace theirs."""
        batch = self.build_batch(rows, regions=regions)
        types = batch.targets.question_types if question_types is None else to_device(question_types, self.device)
        zeros = torch.zeros(len(rows), 1, device=self.device)
        return replace(batch, targets=Targets(zeros.long(), zeros, zeros, types))


def iter_chunks(rows: np.ndarray, chunk_size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))
