"""Loading a trained model and its inference rule from a run directory, and predicting answers with them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from vqaflow.batches.dataset import TARGET_COLUMNS, Dataset, iter_chunks
from vqaflow.batches.regions import RegionSource
from vqaflow.config.components import build_component
from vqaflow.data.vocabularies import check_finite_probabilities
from vqaflow.errors import UserError
from vqaflow.gpu import devices
from vqaflow.inferences.base import PREDICTION_BATCH_SIZE, BaseInference, Known, TrainingExamples, Unlabelled
from vqaflow.io import tensors
from vqaflow.io.parquet import factorize_column, pad_list_column, read_table
from vqaflow.io.progress import create_progress_bar
from vqaflow.io.tensors import load_tensors
from vqaflow.models.batch import Batch, Output, Sizes
from vqaflow.objectives.base import BaseObjective, Task
from vqaflow.objectives.question_types import QuestionTypes
from vqaflow.seeds import create_rng
from vqaflow.stages.directories import RunDirectory
from vqaflow.training.run_metadata import load_component_config, read_run_metadata
from vqaflow.training.training_data import get_answer_embeddings

DEFAULT_TOP_K = 5


class TrainedModel:
    def __init__(
        self, directory: RunDirectory, device: torch.device, training_regions: RegionSource | None = None
    ) -> None:
        """Load the run in `directory`. Pass `training_regions` if the datasets to predict use another feature store."""
        metadata = read_run_metadata(directory)
        self.sizes = Sizes(**metadata["sizes"])
        self.device, self.dtype = device, devices.select_compute_dtype(device, metadata["precision"])
        self.word_vocabulary = read_table(directory.words, ["word"])
        self.answer_texts: pa.Array = read_table(directory.answers, ["spelling"])["spelling"].combine_chunks()
        config = load_component_config(directory, metadata["model"], metadata["own_model"])
        build_model = partial(build_component, "Model", config, self.sizes)
        self.model: nn.Module = build_model()
        self.model.load_state_dict(tensors.load_tensors(directory.model)[0])
        self.model.eval().to(device)
        self.inference_rule: InferenceRule | None = None
        if "inference" in metadata:
            self.inference_rule = InferenceRule(directory, self.model, build_model, self.sizes, device)
        self.training_regions = training_regions

    def predict_top_answers(
        self, dataset: Dataset, rows: np.ndarray, top_k: int = DEFAULT_TOP_K
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `top_k` most probable labels and their probabilities for each of `rows` of `dataset`."""
        order, labels, probabilities = [], [], []
        progress_bar = create_progress_bar("predict", len(rows), "question")
        with devices.create_autocast(self.device, self.dtype), progress_bar:
            for indices in self._group_rows_by_split(dataset, rows):
                group_rows = rows[indices]
                # Sort by image, so that a batch projects each image's regions once.
                image_order = np.argsort(dataset.image_indices[group_rows], kind="stable")
                order.append(indices[image_order])
                for logits in self._iter_logits(dataset, group_rows[image_order]):
                    top = logits.softmax(1, dtype=torch.float32).topk(min(top_k, logits.shape[1]))
                    labels.append(top.indices)
                    probabilities.append(top.values)
                    progress_bar.update(len(logits))
        inverse_order = np.argsort(np.concatenate(order))
        top_probabilities = torch.cat(probabilities).cpu().numpy()[inverse_order]
        if self.inference_rule and not np.isfinite(top_probabilities).all():
            raise UserError(f"The rule {self.inference_rule.name}, or its model, gives scores that are NaN or +inf.")
        check_finite_probabilities(top_probabilities)
        return torch.cat(labels).cpu().numpy()[inverse_order], top_probabilities

    def _group_rows_by_split(self, dataset: Dataset, rows: np.ndarray) -> list[np.ndarray]:
        """Return indices into `rows`: one group, or one per split if a transductive rule could leak between splits."""
        if not (self.inference_rule and self.inference_rule.is_transductive and "split" in dataset.table.column_names):
            return [np.arange(len(rows))]
        splits = factorize_column(dataset.table["split"])[0][rows]
        return [np.flatnonzero(splits == split) for split in np.unique(splits)]

    def _iter_logits(self, dataset: Dataset, rows: np.ndarray) -> Iterator[Tensor]:
        if not (rule := self.inference_rule):
            batches = map(dataset.build_unlabelled_batch, iter_chunks(rows, PREDICTION_BATCH_SIZE))
            return map(torch.inference_mode()(lambda batch: self.model(batch).logits), batches)
        devices.seed_device(self.device, 0)  # makes a stochastic rule reproducible
        training_regions = self.training_regions or dataset.region_source
        questions = rule.build_unlabelled_questions(dataset, rows, training_regions, dataset.has_shuffled_images)
        return map(torch.inference_mode()(rule.build_predictor(questions)), questions.batches())


class ObjectiveLogitsModel(nn.Module):
    """Wraps `model`, replacing its logits with the `answer_logits` of `objective`."""

    def __init__(self, model: nn.Module, objective: BaseObjective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> Output:
        output = self.model(batch)
        return replace(output, logits=self.objective.answer_logits(output, batch))


class InferenceRule:
    """The inference rule of the run in `directory`, applied to the trained `model`."""

    def __init__(
        self, directory: RunDirectory, model: Any, build_model: Callable[[], Any], sizes: Sizes, device: torch.device
    ) -> None:
        metadata = read_run_metadata(directory)
        self.directory, self.name = directory, metadata["inference"]["name"]
        self.question_types = types = QuestionTypes.load(directory.question_types)
        objective = None
        if "objective" in metadata:
            answer_embeddings = get_answer_embeddings(read_table(directory.answers))
            task = Task(sizes, model.question_width, model.joint_width, lambda: types, answer_embeddings, build_model)
            is_user_defined = directory.user_objective.exists()
            config = load_component_config(directory, metadata["objective"], is_user_defined)
            objective = build_component("Objective", config, task)
            objective.load_state_dict(load_tensors(directory.objective)[0])
            model = ObjectiveLogitsModel(model, objective.eval().to(device))
        config = load_component_config(directory, metadata["inference"], directory.user_inference.exists())
        self.model: nn.Module = model
        self.inference: BaseInference = build_component("Inference", config, Known(types, objective))
        self.inference.eval().to(device)
        self.is_transductive: bool = self.inference.settings.transductive
        if type(self.inference).adapt is not BaseInference.adapt and not self.is_transductive:
            raise UserError(f"The rule {self.name} defines `adapt`. Give its Settings `transductive = True`.")

    def build_predictor(self, questions: Unlabelled) -> Callable[[Batch], Tensor]:
        """Return a function from a batch to answer scores. A transductive rule first adapts to `questions`."""
        if not self.is_transductive:
            return partial(self.inference, self.model)
        inference, model = copy.deepcopy((self.inference, self.model))  # so that no question set affects another
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()  # otherwise cuDNN would compact the copied weights on every call
        with torch.no_grad():
            inference.adapt(model, questions)
        return partial(inference, model.eval())

    def build_unlabelled_questions(
        self, dataset: Dataset, rows: np.ndarray, training_regions: RegionSource, shuffle_images: bool
    ) -> Unlabelled:
        """Return `rows` of `dataset` as the rule's input. `shuffle_images` permutes the training examples' images."""

        @cache
        def load_training_examples() -> TrainingExamples:
            table = read_table(self.directory.training_images)
            image_indices = training_regions.find_image_indices(table["image_id"])
            # If only `dataset` had shuffled images, the rule would mistake that for a distribution shift.
            if shuffle_images:
                image_indices = create_rng("shuffled images").permutation(image_indices)
            types, word_ids = table["question_type"].to_numpy(), pad_list_column(table["words"])
            labels, scores, votes = (pad_list_column(table[name]) for name in TARGET_COLUMNS)
            return TrainingExamples(training_regions, image_indices, types, word_ids, (labels, scores, votes))

        return Unlabelled(dataset, rows, self._resolve_question_types(dataset), load_training_examples)

    def _resolve_question_types(self, dataset: Dataset) -> np.ndarray:
        """Return the type index of each question in `dataset`, or -1 if it is unknown and the rule needs none."""
        # Prefer prefixes if they determine the training types: they need no annotation, so `ask` matches the tables.
        if self.question_types.remainder is not None:
            return self.question_types.classify_by_prefix(dataset.word_ids)
        if "question_type" in dataset.table.column_names:
            return self.question_types.encode_type_names(dataset.table["question_type"].to_pylist())
        if self.inference.settings.needs_types:
            raise UserError(
                f"The rule {self.name} needs each question's type, which in this run's data does not follow from the "
                "wording. Put the questions, with a question_type column, under `tests` in the study."
            )
        return np.full(len(dataset.table), -1)
