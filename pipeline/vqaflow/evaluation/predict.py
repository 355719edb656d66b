"""The prediction stages: a trained run's answers to unseen questions, and the region weights that explain them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypedDict

import numpy as np
import pyarrow as pa
import torch

from vqaflow.batches.dataset import Dataset
from vqaflow.batches.regions import RegionSource
from vqaflow.data.questions import read_question_table
from vqaflow.data.vocabularies import convert_tokens_to_ids
from vqaflow.engine.stage import ResultDirectory, ScratchDirectory
from vqaflow.evaluation.answer_files import write_submission_json
from vqaflow.gpu import devices
from vqaflow.io.parquet import read_table, write_table
from vqaflow.models.batch import to_device
from vqaflow.seeds import EXPLAINED_QUESTION_COUNT, sample_rows
from vqaflow.stages.directories import PredictionDirectory, SubmissionDirectory
from vqaflow.stages.runs import AnswerTestSetStage, BaseAnswerStage, PredictStage, SubmissionStage
from vqaflow.training.trained_model import TrainedModel

EVALUATION_SPLITS = ("test", "holdout", "validation")
UNLABELLED_COLUMNS = ("question_id", "image_id", "question_type")


class Explanation(TypedDict):
    boxes: list[list[float]]  # one per image region, in 0..1; the other lists hold one weight per box
    attention: list[float] | None
    grad_cam: list[float]


def predict_evaluation_splits(stage: PredictStage, output: PredictionDirectory) -> None:
    """Predict the test, holdout and validation splits, also with shuffled images, and explain a test sample."""
    with devices.acquire_device(stage.device) as device:
        model, table = TrainedModel(stage.trained, device), read_table(stage.examples.table)
        ScratchDirectory.from_output(output).record_hardware(devices.describe_device(device, model.dtype))
        dataset = Dataset(table, RegionSource.from_directory(stage.features, device), model.dtype, stage.sentences)
        split_rows = [sample_rows(dataset.find_split_rows(split), stage.limit) for split in EVALUATION_SPLITS]
        test_rows, rows = split_rows[0], np.concatenate(split_rows)
        labels, probabilities = model.predict_top_answers(dataset, rows)
        columns = {
            "answer": model.answer_texts.take(labels[:, 0]),
            "top_answers": pa.FixedSizeListArray.from_arrays(model.answer_texts.take(labels.ravel()), labels.shape[1]),
            "top_probabilities": pa.FixedSizeListArray.from_arrays(probabilities.ravel(), labels.shape[1]),
        }
        if stage.features and len(test_rows):
            explained_rows = sample_rows(test_rows, EXPLAINED_QUESTION_COUNT)
            explained_labels = labels[np.searchsorted(test_rows, explained_rows), 0]
            explanations = pa.Table.from_pylist(explain_predictions(model, dataset, explained_rows, explained_labels))
            question_ids = table["question_id"].take(explained_rows)
            write_table(output.explanations, explanations.append_column("question_id", question_ids))
            dataset.shuffle_images(rows)
            columns["shuffled_answer"] = _predict_best_answers(model, dataset, rows)
    predictions = table.select(["question_id", "split"]).take(rows)
    for name, column in columns.items():
        predictions = predictions.append_column(name, column)
    write_table(output.table, predictions)
    # Reports read these copies, so that they do not depend on the directory with the weights.
    shutil.copyfile(stage.trained.run_metadata, output.run_metadata)
    record_path = stage.trained.training_record if model.inference_rule else stage.trained.record_path
    shutil.copyfile(record_path, output.training_record)


def predict_test_set(stage: AnswerTestSetStage, output: PredictionDirectory) -> None:
    """Write the run's answer to each of `stage.questions` to `output`, also with shuffled images unless it is blind."""
    with _open_model_and_dataset(stage, output) as (model, dataset):
        rows = np.arange(len(dataset.table))
        columns = {"question_id": dataset.table["question_id"], "split": ["test"] * len(rows)}
        columns["answer"] = _predict_best_answers(model, dataset, rows)
        if stage.features:
            dataset.shuffle_images(rows)
            columns["shuffled_answer"] = _predict_best_answers(model, dataset, rows)
    write_table(output.table, pa.table(columns))


def write_submission(stage: SubmissionStage, output: SubmissionDirectory) -> None:
    """Write the run's answers to an unlabelled split in the format of the VQA evaluation server."""
    with _open_model_and_dataset(stage, output) as (model, dataset):
        answers = _predict_best_answers(model, dataset, np.arange(len(dataset.table)))
    write_submission_json(output.answers, dataset.table["question_id"].to_pylist(), answers.to_pylist())


def explain_predictions(
    model: TrainedModel, dataset: Dataset, rows: np.ndarray, predicted_labels: np.ndarray
) -> list[Explanation]:
    """Return each region's attention and Grad-CAM weight (Selvaraju et al. 2017) for `predicted_labels` at `rows`."""
    batch = dataset.build_unlabelled_batch(rows)
    regions = batch.regions.track_gradients()
    with devices.create_autocast(model.device, model.dtype):
        output = (model.inference_rule or model).model(replace(batch, regions=regions))
    logits = output.logits
    if model.inference_rule:  # its prediction may differ from the highest logit
        logits = logits.gather(1, to_device(predicted_labels[:, None], model.device))
    (gradient,) = torch.autograd.grad(logits.amax(1).sum(), regions.features)
    # This is element-wise Grad-CAM. The original averages the gradient over the regions, which suits average pooling,
    # but here would cancel the attention weights.
    grad_cam = (gradient.float() * regions.features.detach()).relu().sum(1)

    def split_by_question(values: torch.Tensor) -> list[list]:
        return [chunk.tolist() for chunk in values.detach().float().cpu().split(regions.layout.lengths.tolist())]

    attentions = [None] * len(rows) if output.attention is None else split_by_question(output.attention)
    questions = zip(split_by_question(regions.boxes), attentions, split_by_question(grad_cam), strict=True)
    return [Explanation(boxes=boxes, attention=attention, grad_cam=weights) for boxes, attention, weights in questions]


@contextmanager
def _open_model_and_dataset(stage: BaseAnswerStage, output: ResultDirectory) -> Iterator[tuple[TrainedModel, Dataset]]:
    """Yield the trained model of `stage`, and an unlabelled dataset of `stage.questions` in the model's vocabulary."""
    with devices.acquire_device(stage.device) as device:
        training_regions = RegionSource.open(stage.trained_on.store, device) if stage.trained_on else None
        model, table = TrainedModel(stage.trained, device, training_regions), read_question_table(stage.questions)
        ScratchDirectory.from_output(output).record_hardware(devices.describe_device(device, model.dtype))
        word_ids = convert_tokens_to_ids(read_table(stage.tokens.table)["tokens"], model.word_vocabulary)
        table = table.select([name for name in table.column_names if name in UNLABELLED_COLUMNS])
        regions = RegionSource.from_directory(stage.features, device)
        yield model, Dataset(table.append_column("words", word_ids), regions, model.dtype, stage.sentences)


def _predict_best_answers(model: TrainedModel, dataset: Dataset, rows: np.ndarray) -> pa.Array:
    return model.answer_texts.take(model.predict_top_answers(dataset, rows, 1)[0][:, 0])
