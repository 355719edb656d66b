"""The training examples of a phase, their order in each epoch, and their statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vqaflow.batches.dataset import Dataset, iter_chunks
from vqaflow.batches.regions import RegionSource
from vqaflow.engine.stage import ScratchDirectory
from vqaflow.errors import UserError
from vqaflow.gpu import devices
from vqaflow.io.parquet import factorize_column, flatten_list_column, read_table
from vqaflow.models.batch import Batch, Sizes, to_device
from vqaflow.objectives.question_types import QuestionTypes, infer_question_prefixes
from vqaflow.seeds import create_rng
from vqaflow.stages.runs import BaseTrainStage


class TrainingData:
    def __init__(self, stage: BaseTrainStage, device: torch.device, dtype: torch.dtype) -> None:
        self.word_vocabulary = read_table(stage.examples.words)
        self.answer_vocabulary = read_table(stage.examples.answers)
        regions = RegionSource.from_directory(stage.features, device)
        self.dataset = dataset = Dataset(read_table(stage.examples.table), regions, dtype, stage.sentences)
        dataset.enable_word_dropout(self.word_vocabulary["count"].to_numpy())
        self.train_rows = dataset.find_split_rows("train")
        if stage.hints:
            self.train_rows = np.intersect1d(self.train_rows, dataset.add_hints(read_table(stage.hints.table)))
        if not len(self.train_rows):
            raise UserError("No training question is left. Raise the fraction, or give hints for training questions.")
        self.sizes = Sizes(
            words=len(self.word_vocabulary),
            answers=len(self.answer_vocabulary),
            word_width=stage.word_width,
            max_tokens=stage.max_tokens,
            region_width=regions.features.shape[1],
            fewest_regions=int(np.diff(regions.offsets)[dataset.image_indices].min()) if stage.features else 0,
            sentence_width=dataset.sentence_vectors[0].shape[1] if dataset.sentence_vectors else 0,
        )
        self.recorded_log_priors: np.ndarray | None = None  # for each step, if the question-only branch is shared

    def build_batch(self, rows: np.ndarray, dropout_rng: np.random.Generator, step: int) -> Batch:
        """Return the training batch of `rows`, with the recorded log-priors, if any, of the phase's step `step`."""
        batch = self.dataset.build_batch(rows, dropout_rng)
        if self.recorded_log_priors is None:
            return batch
        log_priors = to_device(self.recorded_log_priors[step, : len(rows)], self.dataset.device)
        return replace(batch, targets=replace(batch.targets, log_priors=log_priors))

    def sample_epoch_batches(self, batch_size: int, seed: int, epoch: int, balanced: bool) -> list[np.ndarray]:
        """Return the rows of each batch of `epoch`. `balanced` samples with replacement, uniformly over answers."""
        rng, rows = create_rng("order", seed, epoch), self.train_rows
        if not balanced:
            return list(iter_chunks(rng.permutation(rows), batch_size))
        top_labels = self.dataset.labels[rows, 0]
        is_in_vocabulary = self.dataset.scores[rows, 0] > 0
        weights = is_in_vocabulary / np.maximum(np.bincount(top_labels, is_in_vocabulary)[top_labels], 1)
        return list(iter_chunks(rng.choice(rows, len(rows), p=weights / weights.sum()), batch_size))

    @cached_property
    def question_types(self) -> QuestionTypes:
        return summarize_question_types(self.dataset, self.train_rows, self.sizes.answers)


def summarize_question_types(dataset: Dataset, rows: np.ndarray, answer_count: int) -> QuestionTypes:
    """Return the counts, answer priors and prefixes of the question types, computed only from `rows` of `dataset`."""
    names, types = factorize_column(dataset.table["question_type"])[1], dataset.question_types[rows]
    counts = np.bincount(types, minlength=len(names))

    def sum_by_type_and_answer(values: np.ndarray) -> np.ndarray:
        flat_indices = (types[:, None] * answer_count + dataset.labels[rows]).ravel()
        return np.bincount(flat_indices, values[rows].ravel(), len(names) * answer_count).reshape(len(names), -1)

    prefixes, fallback_type = infer_question_prefixes(names, types, dataset.word_ids[rows])
    return QuestionTypes(
        names=names,
        counts=torch.from_numpy(counts),
        priors=torch.from_numpy(sum_by_type_and_answer(dataset.scores) / np.maximum(counts, 1)[:, None]).float(),
        votes=torch.from_numpy(sum_by_type_and_answer(dataset.votes)).float(),
        annotators=int(dataset.votes[rows].sum(1).max()),
        openings=prefixes,
        remainder=fallback_type,
    )


@contextmanager
def open_training_data(stage: BaseTrainStage, scratch: ScratchDirectory) -> Iterator[TrainingData]:
    """Acquire the device of `stage`, record it in `scratch`, and yield the training data on that device."""
    with devices.acquire_device(stage.device) as device:
        dtype = devices.select_compute_dtype(device, stage.training.precision)
        scratch.record_hardware(devices.describe_device(device, dtype))
        yield TrainingData(stage, device, dtype)


def get_glove_vectors(vocabulary: pa.Table) -> Tensor | None:
    if "vector" not in vocabulary.column_names:
        return None
    return torch.tensor(flatten_list_column(vocabulary["vector"])[1].to_numpy()).view(len(vocabulary), -1)


def get_answer_embeddings(answer_vocabulary: pa.Table) -> Tensor:
    """Return the GloVe vectors of `answer_vocabulary`, or one zero per answer if the study does not use GloVe."""
    vectors = get_glove_vectors(answer_vocabulary)
    return torch.zeros(len(answer_vocabulary), 1) if vectors is None else vectors
