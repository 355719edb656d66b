"""The stages that write a study's tables, figures and report page, and the layouts that assign runs to cells.

These stages are cheap and have no version, so any edit to their code reruns them.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from vqaflow.engine import stage
from vqaflow.engine.stage import InputFile, ResultDirectory, Stage, StageInput
from vqaflow.stages import directories

__identity__ = False

# The label of a row or a column, or the settings that it varies. Not a dict, because a digest ignores key order.
HeadingPairs = list[tuple[str, Any]]
SeedScores = list[directories.ScoreDirectory]  # the scores of one method, one directory per seed


@dataclass(frozen=True, kw_only=True)
class RunEntry:
    name: str = ""  # the method's name on the report page, the same for all its seeds
    folder: str  # the run directory, as displayed
    settings: dict[str, Any]  # by dotted key, as in scores.csv
    sources: dict[str, str]  # the digest of each source file, by file name
    scores: directories.ScoreDirectory
    predictions: directories.PredictionDirectory | None  # only if the product shows examples: a job hashes all inputs
    examples: directories.ExampleDirectory
    questions: directories.QuestionDirectory
    photos: list[InputFile]  # the image sources
    test: str | None = "test"  # the test set of `scores`; None for a sweep candidate, whose test scores are hidden
    tested_on: directories.QuestionDirectory | None = None  # the questions of a named test set
    in_domain: directories.ScoreDirectory | None = None  # with a named test set, the scores that include the hold-out
    shadowing_files: dict[str, str] = field(default_factory=dict)  # by the built-in component that each replaces


@dataclass(frozen=True, kw_only=True)
class ExternalModelEntry:
    """The scores of a model that vqaflow did not train."""

    origin: str  # the predictions file, or the model's Hugging Face repository
    label: str = ""  # the label of the first row that shows the model
    test: str  # the name of the test set
    scores: directories.ScoreDirectory
    questions: directories.QuestionDirectory


@dataclass(frozen=True, kw_only=True)
class SelectedRunEntry:
    """The scores of the best candidate of a sweep, for one seed."""

    test: str  # the name of the test set
    scores: directories.ScoreDirectory
    questions: directories.QuestionDirectory
    candidates: SeedScores  # this seed's scores for each candidate, in the order of the sweep


@dataclass(frozen=True, kw_only=True)
class GridColumn:
    heading: HeadingPairs
    metrics: list[str]


@dataclass(frozen=True, kw_only=True)
class BaselineRuns:
    runs: SeedScores
    label: str | None  # the baseline row's label, or None for the same training with the plain loss


@dataclass(frozen=True, kw_only=True)
class PublishedScores:
    values: dict[str, float]  # by metric
    accuracy: str  # "official" or "simple"
    note: str | None  # how the paper obtained `values`
    departures: list[str]  # the settings in which the study's run differs from the paper's


@dataclass(frozen=True, kw_only=True)
class GridCell:
    runs: SeedScores
    baseline: BaselineRuns | None
    quote: PublishedScores | None  # the paper's scores for this cell
    scored_on: str
    predictions: str | None  # the predictions file of an external model
    pretrained: str | None  # the name of a pretrained external model
    candidates: SeedScores  # all runs of a sweep, of which `runs` are the best
    questions: int  # an id that is equal for all cells that are scored on the same questions

    @property
    def split(self) -> str:
        """The value of the `split` column that selects this cell's questions in its score files."""
        return self.scored_on if self.scored_on in ("holdout", "validation") else "test"


@dataclass(frozen=True, kw_only=True)
class PaperReference:
    source: str  # the citation
    questions: int  # the number of questions in the paper's data


@dataclass(frozen=True, kw_only=True)
class GridLayout:
    kind: Literal["accuracy", "question_types", "lines", "cases", "grad_cam"]
    caption: str
    accuracy: str
    rows: list[HeadingPairs]
    columns: list[GridColumn]
    cells: list[list[GridCell]]
    paper: PaperReference | None


@dataclass(frozen=True, kw_only=True)
class ControlRow:
    heading: HeadingPairs  # the heading of the method's row in its table
    column: HeadingPairs  # the heading of the method's column in that table
    runs: SeedScores  # the method, which the controls table compares with `baseline` and `twin`
    baseline: BaselineRuns | None
    twin: SeedScores  # the same method, trained without images


@dataclass(frozen=True, kw_only=True)
class PriorBaselines:
    examples: directories.ExampleDirectory
    usual: directories.ScoreDirectory  # predicts each question type's best training answer
    inverted: directories.ScoreDirectory  # samples training answers in inverse proportion to their frequency
    of_test: directories.ScoreDirectory  # predicts each question type's best test answer


@dataclass(frozen=True, kw_only=True)
class ControlsLayout:
    """The table of how much of each method's gain needs the image, or the plot of test against hold-out accuracy."""

    caption: str
    rows: list[ControlRow]
    priors: list[PriorBaselines]


@dataclass(frozen=True, kw_only=True)
class DatasetCountsLayout:
    caption: str
    settings: dict[str, Any]
    questions: list[directories.QuestionDirectory]
    split: directories.SplitAssignmentDirectory | None  # the split of `questions[0]`, or None for the dataset's parts
    quoted: dict[str, dict[str, int]]  # the paper's counts, by split


@dataclass(frozen=True, kw_only=True)
class QuestionLengthsLayout:
    caption: str
    settings: dict[str, Any]
    examples: directories.ExampleDirectory
    tokens: directories.TokenDirectory


@dataclass(frozen=True, kw_only=True)
class TopAnswersLayout:
    caption: str
    settings: dict[str, Any]
    examples: directories.ExampleDirectory


@dataclass(frozen=True, kw_only=True)
class FocalWeightsLayout:
    """The plot of the LP-Focal weight, (1 − prior) to the power γ, against γ for two example priors."""

    caption: str


TableLayout = GridLayout | ControlsLayout | DatasetCountsLayout
FigureLayout = GridLayout | ControlsLayout | QuestionLengthsLayout | TopAnswersLayout | FocalWeightsLayout


@dataclass(frozen=True, kw_only=True)
class ProductStage[Out: ResultDirectory](Stage[Out]):
    unit, is_reusable = "products", False

    name: str
    pending: list[ResultDirectory] = field(default_factory=list)  # unfinished inputs, which leave empty cells
    failed: list[str] = field(default_factory=list)  # the addresses in `pending` that a failed job blocks

    def get_inputs_by_name(self) -> dict[str, list[StageInput]]:
        pending_paths = {directory.path for directory in self.pending}

        def is_available(stage_input: StageInput) -> bool:
            directory = stage.get_input_directory(stage_input)
            return directory is None or directory.path not in pending_paths

        inputs_by_name = super().get_inputs_by_name()
        inputs_by_name.pop("pending", None)
        return {name: list(filter(is_available, inputs)) for name, inputs in inputs_by_name.items()}

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return stage.list_input_directories(self)


@dataclass(frozen=True, kw_only=True)
class TableStage(ProductStage[directories.TableDirectory]):
    rule = "tabulate"

    layout: TableLayout
    runs: list[RunEntry]


@dataclass(frozen=True, kw_only=True)
class FigureStage(ProductStage[directories.FigureDirectory]):
    rule = "draw"

    layout: FigureLayout
    runs: list[RunEntry]


@dataclass(frozen=True, kw_only=True)
class PageFigure:
    name: str
    caption: str
    folder: directories.FigureDirectory


@dataclass(frozen=True, kw_only=True)
class PageStage(ProductStage[directories.PageDirectory]):
    rule = "page"

    runs: list[RunEntry]
    outside: list[ExternalModelEntry]  # the models that vqaflow did not train
    chosen: list[SelectedRunEntry]  # the best candidates of the sweeps
    original_ids: dict[str, directories.IdDirectory | None]  # by the address of the questions
    tables: list[tuple[str, directories.TableDirectory]]
    figures: list[PageFigure]


@dataclass(frozen=True, kw_only=True)
class PublishStage(ProductStage[directories.SubmissionDirectory]):
    """Copies `submission` as a product for the study directory. It uploads nothing."""

    rule = "publish"

    submission: directories.SubmissionDirectory
