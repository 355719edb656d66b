"""The settings of a study: defaults for all its runs, and tables and figures that are grids over run settings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from vqaflow.config import settings
from vqaflow.config.settings import ColumnRole, FileNames, RunSettings, ensure_list
from vqaflow.engine.store import STORE_DIRECTORY_NAME
from vqaflow.options import Options

EVALUATION_SPLITS = ("test", "holdout", "validation")

EntryName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=80, coerce_numbers_to_str=True)]
SeedList = Annotated[list[NonNegativeInt], Field(min_length=1), BeforeValidator(ensure_list)]
GridAxis = dict[str, Any] | list[dict[str, Any]]


class GridSettings(Options):
    """The settings that tables and figures share."""

    caption: Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value))] = ""
    """The caption, as plain text."""
    set: dict[str, Any] = Field(default={})
    """Run settings that apply to every cell."""
    rows: GridAxis = Field(default={})
    """A list of values per setting, for one row per combination; or a list of rows, each with a `label`."""
    columns: GridAxis = Field(default={})
    """The columns, in the same form as `rows`. In a list, each column may have its own `metrics`."""
    metrics: Annotated[list[str], BeforeValidator(ensure_list)] = Field(default=[])
    """Any of `overall`, `shuffled` and the data's answer types, such as `yes_no`. By default, all but `shuffled`."""
    scored_on: EntryName = "test"
    """The questions to score: `test`, `holdout`, `validation` or a name under `tests`. Rows and columns may set it."""
    accuracy: Literal["official", "simple"] = "official"
    """`simple` is min(1, matches / 3), as in the attention and fusion paper."""
    baseline: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The label of the baseline row for gains. A row may set another, or `null`. By default, the plain loss."""
    seeds: SeedList | None = None
    """Seeds that replace the study's `seeds`."""


class TableSettings(GridSettings):
    kind: Literal["accuracy", "question_types", "counts"] = "accuracy"
    """`question_types` has a row per question type and a column per method. `counts` lists the size of each split."""


class FigureSettings(GridSettings):
    kind: Literal["lines", "cases", "grad_cam", "weights", "question_lengths", "top_answers"]
    """`weights`, `question_lengths` and `top_answers` need no training."""


class TestSetSettings(Options):
    """A test set: the study's test split or the files in `questions`, filtered by `ids`, `without` and `kind`."""

    ids: FileNames = ()
    """Files in `data_dir` with the ids of the questions to include."""
    without: FileNames = ()
    """Files in `data_dir` with the ids of the questions to exclude."""
    kind: Literal["head", "tail"] | None = None
    """Selects the questions whose answer is frequent (`head`) or rare (`tail`) for their type, by GQA-OOD's rule."""
    questions: FileNames = ()
    """Question files in `data_dir`, in any format that `init` reads. All their questions are test questions."""
    annotations: FileNames = ()
    """The answer files for `questions`, if the answers are in separate files."""
    columns: dict[ColumnRole, str] = Field(default={})
    """The column names of these files, in the same form as `data.columns`."""
    photos: FileNames = ()
    """Directories or zip archives of images, or question files that embed images. By default, the study's images."""
    features: FileNames = ()
    """For runs on imported features: the feature files for `questions`. By default, the run's features."""

    @pydantic.model_validator(mode="after")
    def _validate_question_files(self) -> Self:
        if not self.questions and (self.annotations or self.columns or self.photos or self.features):
            raise ValueError("annotations, columns, photos and features require `questions`")
        return self


class PredictionFileSettings(Options):
    """The long form of a row's `predictions`: a `file` in `data_dir`, and its column names."""

    file: str
    prediction: str | None = None
    """The name of the column with the predicted answers, if it is not a standard name."""
    id: str | None = None
    """The name of the column with the question ids, if it is not a standard name."""


class SubmissionSettings(Options):
    set: dict[str, Any] = Field(default={})
    """The settings of the run that answers. It uses the study's first seed."""
    part: Literal["test", "test-dev"] = "test"
    """The unlabelled part of VQA v2 to answer."""


class ControlSettings(Options):
    """The settings of the control experiments, which compare debiasing methods with blind runs and priors."""

    enabled: bool = True
    """Whether a study with a debiasing objective gets the `controls` table and the `trade-off` figure."""
    tables: list[EntryName] | None = None
    """The tables whose runs are listed in `controls`. By default, all tables."""
    twin_models: list[str] = Field(default=["updn"])
    """The models that get a blind twin: the same run, trained without images."""
    twin_objectives: list[str] = Field(default=["cross_entropy", "lp_focal"])
    """The objectives that get a blind twin, at the study's top-level γ."""


class ShrinkSettings(Options):
    """Changes that apply to every run, after the grids are expanded. The products are written to `NAME-small`."""

    width: Annotated[float, Field(gt=0, le=1)] = 1
    """The factor by which every layer width is multiplied."""
    seeds: PositiveInt | None = None
    """The number of seeds to keep, from the start of the list."""
    set: dict[str, Any] = Field(default={})
    """Run settings that override all others."""
    replace: dict[str, dict[str, Any]] = Field(default={})
    """For each setting, a mapping from values to their replacements."""


class Study(RunSettings):
    name: EntryName
    """The study's name. Its products are written to `results_dir/NAME`."""
    seeds: SeedList = Field(default=[0])
    """Each cell has one run per seed. A seed determines the initial weights, the batch order and the dropout."""
    tests: dict[EntryName, TestSetSettings | None] = Field(default={})
    """Additional test sets by name, for `scored_on`. Adding one retrains nothing."""
    tables: dict[EntryName, TableSettings | None] = Field(default={})
    """The tables by name. An overlay removes a table by setting it to `null`."""
    figures: dict[EntryName, FigureSettings | None] = Field(default={})
    """The figures by name. An overlay removes a figure by setting it to `null`."""
    submissions: dict[EntryName, SubmissionSettings | None] = Field(default={})
    """Result files for the VQA evaluation server, by name."""
    controls: ControlSettings = ControlSettings()
    published: str | None = None
    """A file under `config/` with a paper's scores, which tables show beside the study's scores."""
    shrink: ShrinkSettings | None = None
    data_dir: Path = Path("data")
    """The directory in which source files are searched for, and to which they are downloaded."""
    results_dir: Path = Path("results")
    """The output directory. Studies with the same `results_dir` share their common results."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses a GPU if there is one, and fails if Slurm allocated a GPU that cannot be used."""
    shards: Annotated[int, Field(gt=0, le=1000)] = 8
    """The number of jobs that extract the features."""
    job_hours: NonNegativeFloat = 16
    """The maximum time limit of a job. Runs share a job up to it, and longer work resumes. 0: one job per phase."""
    checkpoint_minutes: NonNegativeFloat = 5
    """The interval between checkpoints."""

    @property
    def title(self) -> str:
        """The name of the study's output directory: `name`, with the suffix `-small` if `shrink` is set."""
        return f"{self.name}-small" if self.shrink else self.name

    @pydantic.field_validator("name")
    @classmethod
    def _reject_store_name(cls, name: str) -> str:
        if name.lower() == STORE_DIRECTORY_NAME:
            raise ValueError("The result store has this name. Give the study another")
        return name

    @pydantic.field_validator("tests")
    @classmethod
    def _reject_split_names(cls, tests: dict[str, TestSetSettings | None]) -> dict[str, TestSetSettings | None]:
        for name in tests.keys() & set(EVALUATION_SPLITS):
            raise ValueError(f"{name} is the name of a split. Give the test set another")
        return tests

    @pydantic.field_validator("data_dir", "results_dir", mode="before")
    @classmethod
    def _parse_directory_path(cls, path: object) -> Path:
        if "{" in str(path) or "}" in str(path):
            raise ValueError("Snakemake reads braces as a wildcard. Use a path without them")
        return Path(str(path)).expanduser()


def parse_study(config: dict[str, Any]) -> Study:
    """Validate `config` as a `Study`, after expanding its dotted keys."""
    verbatim_keys = ("tests", "tables", "figures", "submissions", "shrink")  # dots in their entries' keys must stay
    verbatim = {key: config[key] for key in verbatim_keys if key in config}
    expanded = settings.expand_dotted_keys({key: value for key, value in config.items() if key not in verbatim})
    return settings.validate_settings(Study, expanded | verbatim)
