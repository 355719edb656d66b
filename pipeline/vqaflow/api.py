"""The public Python API: query a trained model, and load a study's scores and answers."""

import importlib
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image

from vqaflow.batches.dataset import Dataset, iter_chunks
from vqaflow.batches.regions import RegionSource
from vqaflow.config import components
from vqaflow.data.ids import parse_image_id
from vqaflow.data.questions import restore_original_ids
from vqaflow.data.vocabularies import convert_tokens_to_ids, tokenize_texts
from vqaflow.engine.codebase import SourceModule
from vqaflow.engine.identity import DIGEST_LENGTH
from vqaflow.engine.record import Record
from vqaflow.engine.store import STORE_DIRECTORY_NAME
from vqaflow.engine.user_code import create_empty_package, install_user_modules
from vqaflow.errors import UserError, format_list
from vqaflow.evaluation.answer_files import join_scores_with_questions
from vqaflow.evaluation.predict import Explanation, explain_predictions
from vqaflow.features import hub
from vqaflow.features.images import convert_to_oriented_rgb, load_image_file
from vqaflow.features.store import scale_to_unit_norm
from vqaflow.io.archives import list_files_recursively
from vqaflow.io.files import read_json
from vqaflow.io.parquet import read_table
from vqaflow.migrations import format_1
from vqaflow.options import MODEL_ZOO_PREFIX
from vqaflow.report.heatmap import draw_region_heatmap
from vqaflow.stages.directories import (
    FeatureDirectory,
    IdDirectory,
    PageDirectory,
    QuestionDirectory,
    RunDirectory,
    ScoreDirectory,
    ZooModelDirectory,
)
from vqaflow.stages.features import FetchZooModelStage
from vqaflow.training.run_metadata import RunMetadata, load_component_config, read_run_metadata
from vqaflow.training.trained_model import TrainedModel

IMAGE_BATCH_SIZE = 64  # the number of distinct images whose features are in memory at a time

ImageInput = str | Path | Image.Image


def load_scores(study: str | Path) -> pd.DataFrame:
    """Return the scores.csv of the study directory `study`, such as results/demo."""
    return pd.read_csv(PageDirectory(Path(study)).scores)


def load_answers(study: str | Path, split: str | None = None) -> pd.DataFrame:
    """Return one row per run and question of `study`, with the answer, the ground truth and the score."""
    return _read_study_answers(Path(study), split).to_pandas()


@dataclass(frozen=True)
class Reply:
    answers: list[tuple[str, float]]  # (answer, probability), most probable first
    regions: Explanation  # boxes with coordinates from 0 to 1, and their attention and Grad-CAM weights

    def picture(self, image: ImageInput, by: str = "attention") -> Image.Image:
        """Return `image` with a heatmap `by` "attention" or "grad_cam". A model without attention uses Grad-CAM."""
        weights = (self.regions["attention"] if by == "attention" else None) or self.regions["grad_cam"]
        return draw_region_heatmap(_load_rgb_image(image), self.regions["boxes"], weights)


class Run:
    """A trained model, loaded from the run directory `path`.

    `features` is the feature store of a run on imported features, if that file has moved. `trust_code` allows a run
    with user-defined components to execute the code in its directory.
    """

    def __init__(self, path: str | Path, features: str | Path | None = None, trust_code: bool = False) -> None:
        self.directory = RunDirectory(Path(path).resolve())
        if not self.directory.model.exists():
            raise UserError(f"{path} is not a run directory. The `run` column of scores.csv lists them.")
        self.run_metadata = read_run_metadata(self.directory)
        self._feature_store_override = features
        self._user_modules = _read_user_modules(self.directory, self.run_metadata)
        if self._user_modules and not trust_code:
            files = format_list(module.path for module in self._user_modules if module.source)
            raise UserError(f"This run needs to execute {files}. Review that code, then allow it with --trust-code.")
        install_user_modules(self._user_modules)
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.trained_model = TrainedModel(self.directory, device)

    @cached_property
    def feature_store_path(self) -> Path:
        """The `features` argument, else the matching file in the run's result store, else the path at training time."""
        if self._feature_store_override:
            return Path(self._feature_store_override)
        record_path = self.directory.record_path
        if record_path.exists() and (features_input := Record.read(record_path).inputs.get("features")):
            digest = format_1.strip_store_file_name(features_input)[-DIGEST_LENGTH:]
            for path in self.directory.path.parent.parent.glob(f"features/*-{digest}"):
                return FeatureDirectory(path).store
        return Path(self.run_metadata["features"] or "")

    def ask(self, image: ImageInput, question: str, top: int = 5) -> Reply:
        """Return the `top` answers to `question`. `image` is a path, a Pillow image or an imported image's id."""
        model = self.trained_model
        dataset, rows = self._build_dataset([image], [0], [question]), np.arange(1)
        (labels,), (probabilities,) = model.predict_top_answers(dataset, rows, top)
        answers = list(zip(model.answer_texts.take(labels).to_pylist(), probabilities.tolist(), strict=True))
        return Reply(answers, explain_predictions(model, dataset, rows, labels[:1])[0])

    def predict(self, images: Iterable[ImageInput], questions: Iterable[str]) -> pd.DataFrame:
        """Return the `answer` and its `probability` for each image and question. A repeated image is processed once."""
        images, questions = list(images), list(questions)
        if len(images) != len(questions):
            raise UserError(f"There are {len(images):,} images for {len(questions):,} questions. Give one for each.")
        image_keys = [id(image) if isinstance(image, Image.Image) else str(image) for image in images]
        image_indices, _ = pd.factorize(np.array(image_keys, object))
        _, first_rows = np.unique(image_indices, return_index=True)  # the first row of each distinct image
        sorted_rows = np.argsort(image_indices, kind="stable")
        batch_starts = np.searchsorted(image_indices[sorted_rows], np.arange(0, len(first_rows), IMAGE_BATCH_SIZE))
        batches = zip(iter_chunks(first_rows, IMAGE_BATCH_SIZE), np.split(sorted_rows, batch_starts[1:]), strict=False)
        labels, probabilities = np.zeros(len(images), np.int64), np.zeros(len(images))
        for image_rows, rows in batches:
            batch_images, batch_questions = [images[row] for row in image_rows], [questions[row] for row in rows]
            indices_in_batch = (image_indices[rows] % IMAGE_BATCH_SIZE).tolist()
            dataset = self._build_dataset(batch_images, indices_in_batch, batch_questions)
            top_labels, top_probabilities = self.trained_model.predict_top_answers(dataset, np.arange(len(rows)), 1)
            labels[rows], probabilities[rows] = top_labels[:, 0], top_probabilities[:, 0]
        answers = self.trained_model.answer_texts.take(labels).to_pylist()
        return pd.DataFrame({"answer": answers, "probability": probabilities})

    def _build_dataset(self, images: Sequence[ImageInput], image_indices: list[int], questions: list[str]) -> Dataset:
        """Return an unlabelled dataset in which `questions[i]` is about `images[image_indices[i]]`."""
        model = self.trained_model
        if (rule := model.inference_rule) and rule.is_transductive:
            raise UserError(
                f"The rule {rule.name} learns from a whole set of questions and the training images, so it cannot "
                "answer here. List the questions under `tests` or `submissions`, or use the run without this rule."
            )
        if not all(isinstance(question, str) and question.strip() for question in questions):
            raise UserError("A question is empty.")
        tokens = pa.chunked_array([tokenize_texts(questions, model.sizes.max_tokens)], pa.list_(pa.string()))
        regions, image_ids = self._extract_regions(images)
        word_ids = convert_tokens_to_ids(tokens, model.word_vocabulary)
        table = pa.table({"image_id": [image_ids[index] for index in image_indices], "words": word_ids})
        dataset = Dataset(table, regions, model.dtype, None)
        if self.run_metadata["sentence_encoder"]:
            dataset.sentence_vectors = self._sentence_encoder(questions), np.arange(len(questions))
        return dataset

    def _extract_regions(self, images: Sequence[ImageInput]) -> tuple[RegionSource, list[str]]:
        """Return a source with the region features of `images`, and each image's id in that source."""
        extractor_config, device = self.run_metadata["extractor"], self.trained_model.device
        if extractor_config is None:
            return RegionSource.from_directory(None, device), [""] * len(images)
        if extractor_config["name"] == "imported":
            return self._find_stored_regions(images)
        extractor, outputs = self._extractor, []
        with torch.inference_mode():
            for start in range(0, len(images), extractor.batch_size):
                batch = images[start : start + extractor.batch_size]
                outputs += extractor([extractor.prepare(_load_rgb_image(image)) for image in batch])
        features = np.concatenate([values.half().cpu().numpy() for values, *_ in outputs])  # a store has float16
        if self.run_metadata["normalise_features"]:
            features = scale_to_unit_norm(features).astype(np.float16)
        boxes = torch.tensor([box for _, image_boxes, *_ in outputs for box in image_boxes.tolist()]).clamp(0, 1)
        offsets = np.cumsum([0, *(len(image_boxes) for _, image_boxes, *_ in outputs)])
        image_ids = list(map(str, range(len(images))))
        return RegionSource(torch.tensor(features), boxes, offsets, image_ids, device), image_ids

    def _find_stored_regions(self, images: Sequence[ImageInput]) -> tuple[RegionSource, list[str]]:
        """Return the run's imported features and the ids of `images`, all of which must be in the feature store."""
        if not (store_path := self.feature_store_path).is_file():
            raise UserError(f"This run's feature store is no longer at {store_path}. Give its path with --features.")
        image_ids = ["" if isinstance(image, Image.Image) else parse_image_id(str(image)) for image in images]
        for image, index in zip(images, self._region_source.image_index.find_indices(image_ids), strict=True):
            if index < 0:
                raise UserError(
                    "This run was trained on imported features, whose extractor vqaflow does not have, so it cannot "
                    f"take a new image. Give the id of an image in {store_path}; {image} is not one."
                )
        return self._region_source, image_ids

    @cached_property
    def _region_source(self) -> RegionSource:
        return RegionSource.open(self.feature_store_path, self.trained_model.device)

    @cached_property
    def _extractor(self) -> Any:
        assert self.run_metadata["extractor"]
        is_user_defined = self.run_metadata.get("own_extractor", False)
        config = load_component_config(self.directory, self.run_metadata["extractor"], is_user_defined)
        install_user_modules(self._user_modules)  # another `Run` may have installed modules with the same names
        module_name = components.get_module_name("Extractor", config.name, config.is_user_defined)
        try:
            module = importlib.import_module(module_name)
        except ImportError as error:
            raise UserError(f"This run's features need {error.name}. Install it into this environment.") from None
        weight_names = module.Settings(**config.all_settings).files()
        with tempfile.TemporaryDirectory() as download_directory:
            weight_paths = [self._fetch_weights(name, Path(download_directory)) for name in weight_names]
            return components.build_component("Extractor", config, weight_paths, self.trained_model.device)

    @cached_property
    def _sentence_encoder(self) -> Any:
        from vqaflow.features.sentence_embeddings import BertSentenceEncoder

        weights_path = self._fetch_weights(str(self.run_metadata["sentence_encoder"]), Path())
        return BertSentenceEncoder(weights_path, self.trained_model.device)

    def _fetch_weights(self, name: str, download_directory: Path) -> Path:
        """Return a local path to `name`, which is a detectron2 model zoo entry, a path or a Hugging Face repository."""
        if name.startswith(MODEL_ZOO_PREFIX):
            from vqaflow.features.extractors.faster_rcnn import fetch_model_zoo_weights

            stage = FetchZooModelStage(name=name.removeprefix(MODEL_ZOO_PREFIX))
            fetch_model_zoo_weights(stage, ZooModelDirectory(download_directory))
            return download_directory
        if Path(name).exists():
            return Path(name)
        return hub.download_hub_snapshot(name, self.run_metadata.get("revisions", {}).get(name))


def _load_rgb_image(image: ImageInput) -> Image.Image:
    return convert_to_oriented_rgb(image.copy()) if isinstance(image, Image.Image) else load_image_file(Path(image))


def _read_user_modules(directory: RunDirectory, metadata: RunMetadata) -> list[SourceModule]:
    """Return the user-defined components and helper modules that are saved in `directory`, without executing them."""
    get_module_name = partial(components.get_module_name, is_user_defined=True)
    component_paths = {}
    if metadata["own_model"]:
        component_paths[get_module_name("Model", metadata["model"]["name"])] = directory.user_model
    if metadata["extractor"] and metadata.get("own_extractor"):
        component_paths[get_module_name("Extractor", metadata["extractor"]["name"])] = directory.user_extractor
    if directory.user_objective.exists():
        component_paths[get_module_name("Objective", metadata["objective"]["name"])] = directory.user_objective
    if directory.user_inference.exists():
        component_paths[get_module_name("Inference", metadata["inference"]["name"])] = directory.user_inference
    helper_files = list_files_recursively(directory.helper_modules)
    helper_paths = {SourceModule.derive_module_name(file): directory.helper_modules / file for file in helper_files}
    packages = [create_empty_package(name.rpartition(".")[0]) for name in component_paths]
    return packages + [SourceModule.read(name, path) for name, path in (helper_paths | component_paths).items()]


def _read_study_answers(study_directory: Path, split: str | None = None) -> pa.Table:
    """Return one row per finished run in `study_directory` and question in `split` (default: every split)."""
    if not (index_path := PageDirectory(study_directory).scores_index).exists():
        raise UserError(f"{index_path} does not exist. Pass the directory of a finished study, such as results/demo.")
    store, runs = study_directory.resolve().parent / STORE_DIRECTORY_NAME, read_json(index_path)["runs"]
    read_questions = cache(lambda address: read_table(QuestionDirectory(store / address).table))
    tables = []
    for run in runs:
        if not (split_names := {key: name for key, name in run["splits"].items() if split in (None, name)}):
            continue
        scores = read_table(ScoreDirectory(store / run["scores"]).table)
        id_directory = IdDirectory(store / run["original_ids"]) if run.get("original_ids") else None
        for stored_name, display_name in split_names.items():
            split_scores = scores.filter(pc.field("split") == stored_name)
            constants = run["settings"] | {"split": display_name}
            columns = {name: pa.repeat(value, len(split_scores)) for name, value in constants.items()}
            columns |= join_scores_with_questions(split_scores, read_questions(run["questions"]))
            tables.append(restore_original_ids(pa.table(columns), id_directory))
    if not tables:
        names = ", ".join(sorted({name for run in runs for name in run["splits"].values()}))
        raise UserError(f"No finished run of {study_directory} is scored on {split or 'any split'}. Splits: {names}.")
    return pa.concat_tables(tables, promote_options="permissive")
