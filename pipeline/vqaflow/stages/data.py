"""The stages that turn a dataset's files into encoded training examples."""

from dataclasses import dataclass, field
from pathlib import Path

from vqaflow.engine.stage import ExternalSource, InputFile, ResultDirectory, Stage
from vqaflow.stages import directories

__identity__ = False


@dataclass(frozen=True, kw_only=True)
class DownloadStage(Stage[ResultDirectory]):
    rule, unit, is_reusable = "download", None, False

    path: Path
    hosts: list[str]  # the mirrors, in the order in which they are tried
    sha256: list[str]  # the accepted checksums
    git_blob: str | None  # the file's Git blob hash, if it is in a repository
    advice: str | None = field(compare=False)  # the suggested fix if every mirror fails
    size: int = field(compare=False)  # in bytes

    @property
    def checksum_path(self) -> Path:
        """The file that stores the download's SHA-256, which identifies a download that has no published checksum."""
        return self.path.with_name(f".{self.path.name}.sha256")


@dataclass(frozen=True, kw_only=True)
class FreezeFileStage(Stage[ResultDirectory]):
    """Copies a user's data file into the store, so that later edits do not affect the jobs that read it."""

    rule, unit, is_reusable = "freeze", None, False

    file: ExternalSource
    name: str


@dataclass(frozen=True, kw_only=True)
class GenerateScenesStage(Stage[directories.SceneDirectory]):
    rule, unit = "generate", "generate"

    images: int  # the image count
    seed: int


@dataclass(frozen=True, kw_only=True)
class ReadVqaStage(Stage[directories.QuestionDirectory]):
    rule, unit = "read", "read_vqa"

    parts: list[str]  # the split name of each file in `questions`
    questions: list[InputFile]
    annotations: list[InputFile]


@dataclass(frozen=True, kw_only=True)
class ReadUnansweredStage(Stage[directories.QuestionDirectory]):
    rule, unit = "read", "read_unanswered"

    part: str  # "test" or "test-dev"
    member: str  # the file's name in the archive `questions`
    questions: InputFile


@dataclass(frozen=True, kw_only=True)
class UserQuestionFiles:
    parts: list[str]  # the split name of each of `files`, or ""
    files: list[ExternalSource]  # both questions and annotations
    columns: dict[str, str]  # column names by role


@dataclass(frozen=True, kw_only=True)
class UnpackImagesStage(Stage[directories.ImageDirectory], UserQuestionFiles):
    """Writes the images that are embedded in the cells of `files` to a zip archive."""

    rule, unit = "photos", "unpack"


@dataclass(frozen=True, kw_only=True)
class ReadTableStage(Stage[directories.QuestionDirectory], UserQuestionFiles):
    rule, unit = "read", "read_table"

    # Set if vqaflow 0.2 read different labels from these files, so that only runs on such files are retrained.
    corrected_labels: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReadIdsStage(Stage[directories.IdDirectory], UserQuestionFiles):
    """Records each question's id exactly as its file spells it. No training stage depends on this stage."""

    rule, unit = "ids", "read_ids"  # with the rule `read`, it would have the config digest of `ReadTableStage`


@dataclass(frozen=True, kw_only=True)
class RebuildVqaCpStage(Stage[directories.QuestionDirectory]):
    rule, unit = "read", "rebuild_vqa_cp"

    questions: directories.QuestionDirectory
    test_ids: ExternalSource
    train: int  # the expected number of training questions
    test: int  # the expected number of test questions


@dataclass(frozen=True, kw_only=True)
class SubsetStage(Stage[directories.QuestionDirectory]):
    rule, unit = "subset", "subset"

    questions: directories.QuestionDirectory
    images: int  # the number of images to keep
    seed: int


@dataclass(frozen=True, kw_only=True)
class TokenizeStage(Stage[directories.TokenDirectory]):
    rule, unit = "tokenize", "tokenize"

    questions: directories.QuestionDirectory
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class SplitStage(Stage[directories.SplitAssignmentDirectory]):
    rule, unit = "split", "split"

    questions: directories.QuestionDirectory
    kind: str
    seed: int
    holdout: float  # a fraction of the training questions, as is `validation`
    test_ids: ExternalSource | None = None
    validation: float = 0


@dataclass(frozen=True, kw_only=True)
class AnswerVocabularyConfig:
    kind: str
    min_count: int
    top: int  # the answer count if `kind` is "top"
    single_label: bool


@dataclass(frozen=True, kw_only=True)
class EncodeStage(Stage[directories.ExampleDirectory]):
    rule, unit = "encode", "encode"

    questions: directories.QuestionDirectory
    tokens: directories.TokenDirectory
    split: directories.SplitAssignmentDirectory
    glove: ExternalSource | None
    word_width: int  # the width of the GloVe vectors, or 0 without `glove`
    fraction: float  # the fraction of the training questions to use
    answers: AnswerVocabularyConfig
