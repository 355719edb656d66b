"""The stages that train a run, predict answers with it or with an external model, and score the answers."""

from dataclasses import dataclass, field
from pathlib import Path

from vqaflow.config.components import ComponentConfig
from vqaflow.engine.stage import ExternalSource, InputFile, ResultDirectory, Stage, StageInput
from vqaflow.stages import directories

__identity__ = False


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The optimisation settings of one training phase."""

    first_epoch: int  # the number of epochs in the run's preceding phases
    rates: list[float]  # the learning rate of each epoch
    batch_size: int
    optimizer: str
    betas: tuple[float, float]
    epsilon: float
    clip: float | None  # the maximum gradient norm
    precision: str
    balanced: bool  # whether sampling makes every answer equally likely
    start_at_prior: bool  # whether the classifier's bias is initialised to the answers' log-odds
    max_steps: int | None


@dataclass(frozen=True, kw_only=True)
class InferenceAssets:
    """What a run directory stores besides the weights, so that it can answer questions about new images."""

    extractor: ComponentConfig | None
    normalise_features: bool
    sentence_encoder: str | None
    revisions: dict[str, str | None]  # by Hugging Face repository
    user_code: dict[Path, str]  # source code by path in the run directory


@dataclass(frozen=True, kw_only=True)
class BaseTrainStage[Out: ResultDirectory](Stage[Out]):
    unit, is_expensive, is_resumable = "train", True, True

    objective: ComponentConfig
    training: TrainingConfig
    seed: int
    word_width: int
    max_tokens: int
    examples: directories.ExampleDirectory
    features: directories.FeatureDirectory | None = None
    sentences: directories.SentenceDirectory | None = None  # the questions' sentence embeddings
    hints: directories.HintDirectory | None = None
    device: str = field(compare=False)
    checkpoint_seconds: float = field(compare=False)
    tensorboard: Path = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class TrainBranchStage(BaseTrainStage[directories.BranchDirectory]):
    """Trains only the objective's question-only branch, and records its log-priors for `TrainStage` to reuse."""

    rule = "branch"

    earlier: directories.BranchDirectory | None  # the question-only branch after the preceding phase


@dataclass(frozen=True, kw_only=True)
class TrainStage(BaseTrainStage[directories.RunDirectory]):
    rule = "train"

    model: ComponentConfig
    earlier: directories.RunDirectory | None  # the result of the preceding phase
    # The question-only branch, if it was trained separately. That saves computation, but changes no result.
    branch: directories.BranchDirectory | None = field(default=None, compare=False)
    usage: InferenceAssets = field(compare=False)  # what `Run.ask` needs besides the weights

    def get_inputs_by_name(self) -> dict[str, list[StageInput]]:
        inputs = super().get_inputs_by_name()
        if self.usage.extractor and self.usage.extractor.files:  # these files are copied into the run directory
            inputs["extractor"] = list(self.usage.extractor.files.values())
        if self.branch:
            inputs["branch"] = [self.branch]
        return inputs


@dataclass(frozen=True, kw_only=True)
class AttachInferenceStage(Stage[directories.RunDirectory]):
    """Derives a run that predicts with an inference rule, or with its objective's logits, from a trained run."""

    rule, unit = "equip", "equip"

    trained: directories.RunDirectory  # the result of the run's last phase
    examples: directories.ExampleDirectory
    features: directories.FeatureDirectory | None  # lets `Run.ask` find the feature store
    inference: ComponentConfig
    objective: ComponentConfig | None
    own_code: dict[Path, str] = field(compare=False)  # user-defined source code by path in the run directory

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [self.trained]


@dataclass(frozen=True, kw_only=True)
class PredictStage(Stage[directories.PredictionDirectory]):
    """Predicts the test, holdout and validation splits, also with shuffled images, and explains a test sample."""

    rule, unit = "predict", "predict"

    trained: directories.RunDirectory  # the run that predicts
    examples: directories.ExampleDirectory
    features: directories.FeatureDirectory | None
    sentences: directories.SentenceDirectory | None
    limit: int | None  # the maximum number of questions per split
    # vqaflow 0.2 passed the test labels to such a model, so predictions from that release must not be reused.
    has_user_model_without_rule: bool = False
    device: str = field(compare=False)

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [self.trained]


@dataclass(frozen=True, kw_only=True)
class BaseAnswerStage[Out: ResultDirectory](Stage[Out]):
    """The base of the stages in which a run answers questions from outside its dataset."""

    trained: directories.RunDirectory  # the run that predicts
    questions: directories.QuestionDirectory
    tokens: directories.TokenDirectory
    features: directories.FeatureDirectory | None
    trained_on: directories.FeatureDirectory | None = None  # the training features, for a transductive rule
    sentences: directories.SentenceDirectory | None
    device: str = field(compare=False)

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [self.trained]


@dataclass(frozen=True, kw_only=True)
class SubmissionStage(BaseAnswerStage[directories.SubmissionDirectory]):
    rule, unit = "predict", "submit"


@dataclass(frozen=True, kw_only=True)
class ScoreStage(Stage[directories.ScoreDirectory]):
    rule, unit = "score", "score"

    predictions: directories.PredictionDirectory
    questions: directories.QuestionDirectory
    examples: directories.ExampleDirectory  # gives the highest accuracy that the answer list allows

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [self.predictions]


@dataclass(frozen=True, kw_only=True)
class ScorePriorStage(Stage[directories.ScoreDirectory]):
    rule, unit = "score", "score_prior"

    examples: directories.ExampleDirectory
    questions: directories.QuestionDirectory
    inverted: bool  # whether to sample rare answers instead of predicting each question type's best answer
    knows_test: bool = False  # whether the prior is computed from the test split


@dataclass(frozen=True, kw_only=True)
class SelectTestSetStage(Stage[directories.QuestionDirectory]):
    """Selects a test set from `questions`. Each optional field that is set is a further filter."""

    rule, unit = "subset", "pick"

    questions: directories.QuestionDirectory
    split: directories.SplitAssignmentDirectory | None  # keeps only the test split
    ids: list[ExternalSource]  # files with the question ids to include
    without: list[ExternalSource]  # files with the question ids to exclude
    may_lack_ids: bool  # whether unknown ids are allowed, because the study uses a subset of its dataset
    kind: str | None  # "head" for frequent answers, "tail" for rare ones
    examples: directories.ExampleDirectory | None  # keeps only the questions that the answer list covers
    limit: int | None  # the maximum number of questions


@dataclass(frozen=True, kw_only=True)
class AnswerTestSetStage(BaseAnswerStage[directories.PredictionDirectory]):
    rule, unit = "predict", "answer"


@dataclass(frozen=True, kw_only=True)
class PredictPretrainedStage(Stage[directories.PredictionDirectory]):
    rule, unit, is_expensive, is_resumable = "predict", "ask_pretrained", True, True

    weights: InputFile
    questions: directories.QuestionDirectory
    images: list[InputFile]
    device: str = field(compare=False)
    checkpoint_seconds: float = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class ScoreAnswersStage(Stage[directories.ScoreDirectory]):
    """Scores `predictions` on a separate test set, or those of a pretrained model, unlike `ScoreStage`."""

    rule, unit = "score", "score_answers"

    predictions: directories.PredictionDirectory
    questions: directories.QuestionDirectory
    examples: directories.ExampleDirectory | None  # None for an external model, which has no answer list

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [self.predictions]


@dataclass(frozen=True, kw_only=True)
class ScoreFileStage(Stage[directories.ScoreDirectory]):
    rule, unit = "score", "score_file"

    file: ExternalSource
    columns: dict[str, str]
    questions: directories.QuestionDirectory
    original_ids: directories.IdDirectory | None = None


@dataclass(frozen=True, kw_only=True)
class ScoreSubsetStage(Stage[directories.ScoreDirectory]):
    """Restricts a run's test `scores` to `questions`."""

    rule, unit = "score", "score_part"

    scores: directories.ScoreDirectory
    questions: directories.QuestionDirectory

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [self.scores]


@dataclass(frozen=True, kw_only=True)
class SweepCandidate:
    settings: list[tuple[str, object]]
    seeds: list[directories.ScoreDirectory]  # each seed's scores, whose validation accuracy is compared
    shown: directories.ScoreDirectory  # one seed's scores on the row's test set, output if this candidate wins


@dataclass(frozen=True, kw_only=True)
class SelectCandidateStage(Stage[directories.ScoreDirectory]):
    """Selects the sweep candidate with the best validation accuracy, and outputs its scores for one seed."""

    rule, unit = "choose", "choose"

    candidates: list[SweepCandidate]

    def list_content_dependencies(self) -> list[ResultDirectory]:
        return [scores for candidate in self.candidates for scores in (*candidate.seeds, candidate.shown)]
