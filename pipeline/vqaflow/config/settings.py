"""The settings of one run, merged from layers: the study's, a table's, a row's and a column's, in that order."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from vqaflow.errors import UserError
from vqaflow.options import Options, Rate

ColumnRole = Literal["image", "question", "answer", "split", "id", "question_type", "answer_type"]
QuestionFilesSetting = str | list[str] | dict[Literal["train", "val", "test"], str | list[str]] | None
SettingsLayer = dict[str, Any]


def ensure_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


FileNames = Annotated[tuple[str, ...], BeforeValidator(ensure_list)]


def list_files_by_part(files: QuestionFilesSetting) -> list[tuple[str, str]]:
    """Return a (part, file name) pair for each file in `files`. The part is "" if the setting names no parts."""
    parts = files.items() if isinstance(files, dict) else [("", files)]
    return [(part, name) for part, names in parts for name in ensure_list(names) if name]


class DataSettings(Options):
    source: Literal["vqa2", "scenes", "table"] = "vqa2"
    """The dataset: VQA v2 in `data_dir`, generated scenes, or your own table of questions."""
    images: Annotated[int, Field(ge=3, le=10_000_000)] | None = None
    """The number of images to keep, with their questions. For scenes, the number to generate (6,000 by default)."""
    seed: NonNegativeInt = 0
    """The seed that selects the images to keep, or that generates the scenes."""
    questions: QuestionFilesSetting = None
    """Your question files in `data_dir`: one file, a list, or the files of each part (`train`, `val`, `test`)."""
    annotations: QuestionFilesSetting = None
    """Your answer files, in the same form as `questions`, if the answers are in separate files."""
    photos: FileNames = ()
    """Directories or zip archives of your images, in `data_dir`. Not needed if the question files embed the images."""
    columns: dict[ColumnRole, str] = Field(default={})
    """The column names of your files, by role, such as `{image: photo}`."""

    @pydantic.model_validator(mode="after")
    def _validate_question_and_annotation_files(self) -> Self:
        if (self.source == "table") != bool(self.questions):
            raise ValueError("User-provided data needs both `source: table` and `questions`")
        if not dict(list_files_by_part(self.annotations)).keys() <= dict(list_files_by_part(self.questions)).keys():
            raise ValueError("annotations should have the same parts as questions")
        return self


class SplitSettings(Options):
    kind: Literal["plain", "changing_priors", "vqa_cp_v2", "train_val", "listed"] = "plain"
    """In order: the data's parts, a changing-priors split, the official VQA-CP v2, train plus val, or `test_ids`."""
    test_ids: str | None = None
    """For `listed`: a file in `data_dir` with the ids of the test questions. All other questions are for training."""
    seed: NonNegativeInt = 0
    """The seed of the split, of the hold-out set, and of the training questions that `fraction` selects."""
    holdout: Rate = 0.02
    """The fraction of the training questions that is held out to measure in-domain accuracy."""
    validation: Annotated[float, Field(ge=0, le=1 / 3)] = 0
    """The approximate fraction of the training questions held out with changed priors, for `select`. At most 1/3."""

    @pydantic.model_validator(mode="after")
    def _validate_test_ids(self) -> Self:
        if (self.kind == "listed") != bool(self.test_ids):
            raise ValueError("A split by question ids needs both `kind: listed` and `test_ids`")
        return self


class TextSettings(Options):
    max_tokens: Annotated[int, Field(gt=0, le=512)] = 14
    """The maximum number of words per question. Longer questions are truncated."""
    glove: str | None = None
    """A GloVe text file or its zip archive, in `data_dir`. Without it, word embeddings are initialised randomly."""
    word_width: PositiveInt = 300
    """The width of the word embeddings, which the GloVe vectors must match."""


class AnswerSettings(Options):
    kind: Literal["counted", "customary", "top", "yes_no"] = "counted"
    """`customary` also counts test answers (3,129 on VQA v2). `top` and `yes_no` drop questions with other answers."""
    min_count: PositiveInt = 9
    """For `counted` and `customary`: an answer is listed if it is the main answer of at least this many questions."""
    top: Annotated[int, Field(ge=2)] = 1000
    """For `top`: the number of most frequent answers to list."""
    single_label: bool = False
    """Whether to train only on each question's main answer, instead of on soft targets."""


class LearningRateChange(Options):
    """After `after` epochs, the learning rate is `times` × the base `learning_rate`."""

    after: NonNegativeInt
    times: PositiveFloat


class TrainingSettings(Options):
    epochs: Annotated[int, Field(gt=0, le=10_000)] = 10
    """The number of epochs of each phase."""
    batch_size: PositiveInt = 256
    """The number of questions per training step."""
    learning_rate: PositiveFloat = 1e-3
    """The base learning rate, which `schedule` scales."""
    schedule: tuple[LearningRateChange, ...] = (
        LearningRateChange(after=10, times=0.5),
        LearningRateChange(after=15, times=0.25),
    )
    """After `after` epochs, counted over all phases of the run, the learning rate is `times` × `learning_rate`."""
    optimizer: Literal["adam", "adamax"] = "adam"
    """The optimiser, which uses no weight decay."""
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    """The optimiser's decay rates for its two moment estimates."""
    epsilon: PositiveFloat = 1e-8
    """The constant that the optimiser adds to its denominator."""
    clip: PositiveFloat | None = 0.25
    """The maximum gradient norm. The gradients of the model and of the objective's networks are clipped separately."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` uses bfloat16 if the hardware supports it, and float32 otherwise."""
    balanced: bool = False
    """Whether to sample each epoch with replacement, so that every answer is equally likely."""
    start_at_prior: bool = False
    """Whether the classifier's bias starts at each answer's log-odds. This avoids a long BCE plateau on small data."""
    max_steps: PositiveInt | None = None
    """The maximum number of training steps per phase, for a quick trial."""


class RunSettings(Options):
    data: DataSettings = DataSettings()
    split: SplitSettings = SplitSettings()
    text: TextSettings = TextSettings()
    answers: AnswerSettings = AnswerSettings()
    training: TrainingSettings = TrainingSettings()
    features: str = "grid"
    """The name of the feature extractor. Its settings are under `extractors.NAME`."""
    model: str = "updn"
    """The name of the model. Its settings are under `models.NAME`, which may have a `training` block."""
    objective: str = "lp_focal"
    """The name of the loss. Its settings are under `objectives.NAME`, which may have a `training` block."""
    inference: str = "argmax"
    """The rule that turns outputs into an answer. Its settings are under `inferences.NAME`, and retrain nothing."""
    gamma: NonNegativeFloat | None = None
    """The γ of each objective that has one. With 0, the run is the cross-entropy baseline."""
    branch_hidden: PositiveInt | None = None
    """The hidden width of the question-only branch, in the warm-up and in LP-Focal."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """The fraction of the training questions to train on. A smaller fraction is a subset of a larger one."""
    blind: bool = False
    """Whether the model receives one constant region instead of the image."""
    normalise_features: bool = False
    """Whether to scale each region's feature vector to unit L2 norm."""
    hints: str | None = None
    """The hints file in `data_dir`, for HINT, SCR and AttAlign. By default, `hints.json` or `hints.pkl`."""
    max_predictions: PositiveInt | None = None
    """The maximum number of questions to score per split, as a seeded sample, for a quick trial."""
    extractors: dict[str, dict[str, Any]] = Field(default={})
    models: dict[str, dict[str, Any]] = Field(default={})
    objectives: dict[str, dict[str, Any]] = Field(default={})
    inferences: dict[str, dict[str, Any]] = Field(default={})


def validate_settings[T: Options](settings_type: type[T], values: object, section: str = "") -> T:
    """Return `values` as a `settings_type`, or raise `UserError` with one line per invalid key of `section`."""
    try:
        return settings_type.model_validate(values)
    except pydantic.ValidationError as validation_error:
        lines = []
        for error in validation_error.errors():
            # Omit the type names, such as `list[str]`, that a union adds to the location.
            key = ".".join(str(part) for part in (section, *error["loc"]) if part != "" and "[" not in str(part))
            message = ": ".join(filter(None, [key, error["msg"].removeprefix("Value error, ")]))
            lines.append(message if isinstance(error["input"], dict) else f"{message}, not {error['input']!r:.80}.")
        raise UserError("\n".join(dict.fromkeys(lines))) from None


def read_settings_file[T: Options](settings_type: type[T], path: Path) -> T:
    try:
        values = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return validate_settings(settings_type, values)
    except (UserError, yaml.YAMLError) as error:
        raise UserError(f"{path}: {error}") from None


def expand_dotted_keys(settings: Mapping[str, Any]) -> SettingsLayer:
    """Return `settings` with nested keys in place of dotted ones: `split.seed: 1` becomes `split: {seed: 1}`."""
    layers = []
    for key, value in settings.items():
        value = expand_dotted_keys(value) if isinstance(value, Mapping) else value
        for part in reversed(str(key).split(".")):
            value = {part: value}
        layers.append(value)
    return merge_layers(layers)


def to_dotted_keys(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= to_dotted_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def merge_layers(layers: Iterable[SettingsLayer]) -> SettingsLayer:
    """Merge the nested dicts `layers` recursively. A later layer overrides an earlier one."""
    merged: SettingsLayer = {}
    for layer in layers:
        for key, value in layer.items():
            are_dicts = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge_layers([merged[key], value]) if are_dicts else value
    return merged


def get_settings_section(layer: SettingsLayer, *keys: str) -> SettingsLayer:
    """Return the dict at the nested `keys` of `layer`, or an empty dict if it is missing."""
    for key in keys:
        layer = layer.get(key) or {}
        if not isinstance(layer, dict):
            raise UserError(f"{'.'.join(keys)} should be a block of settings, not {layer!r}.")
    return layer
