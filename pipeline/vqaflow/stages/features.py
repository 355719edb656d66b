"""The stages that turn images or published feature files into a feature store."""

from dataclasses import dataclass, field
from pathlib import Path

from vqaflow.config.components import ComponentConfig
from vqaflow.engine.stage import ExternalSource, InputFile, ResultDirectory, Stage, StageInput
from vqaflow.stages import directories

__identity__ = False


@dataclass(frozen=True, kw_only=True)
class FetchImagesStage(Stage[directories.ImageDirectory]):
    """Builds an archive of the images that `questions` refer to, and downloads the missing ones from `hosts`."""

    rule, unit = "photos", "photos"

    questions: directories.QuestionDirectory
    images: list[InputFile]  # the image sources other than `official`
    # Not part of the identity: a COCO image is the same whether it comes from an archive or is downloaded singly.
    official: list[ExternalSource] = field(compare=False)  # COCO's archives, if they are available locally
    hosts: list[str] = field(compare=False)
    cache: Path = field(compare=False)  # the directory for singly downloaded images


@dataclass(frozen=True, kw_only=True)
class FetchHubModelStage(Stage[ResultDirectory]):
    rule, unit = "weights", None

    name: str
    revision: str | None  # None if the Hugging Face Hub is unreachable


@dataclass(frozen=True, kw_only=True)
class FetchZooModelStage(Stage[directories.ZooModelDirectory]):
    rule, unit = "weights", None

    name: str


@dataclass(frozen=True)
class ReusableExtraction:
    """A finished extraction from which another extraction can copy the features of unchanged images."""

    directory: directories.ExtractionDirectory
    hardware: list[str]


@dataclass(frozen=True, kw_only=True)
class ExtractShardStage(Stage[directories.ShardDirectory]):
    rule, unit, is_resumable = "extract", "extract", True

    extractor: ComponentConfig
    images: list[InputFile]
    files: list[InputFile]  # the weights that the extractor loads
    index: int  # the index of this shard
    count: int  # the number of shards
    device: str = field(compare=False)
    checkpoint_seconds: float = field(compare=False)
    fingerprint_directory: Path = field(compare=False)
    donors: list[ReusableExtraction] = field(compare=False, default_factory=list)


@dataclass(frozen=True, kw_only=True)
class JoinShardsStage(Stage[directories.ExtractionDirectory]):
    """Merges the shards of an extraction. Its identity does not depend on the number of shards."""

    rule, unit, is_expensive = "features", "extract", True

    extractor: ComponentConfig
    images: list[InputFile]
    files: list[InputFile]  # the weights that the extractor loads
    shards: list[directories.ShardDirectory] = field(compare=False)

    def get_inputs_by_name(self) -> dict[str, list[StageInput]]:
        return {"shards": list(self.shards)}

    def list_consumed_inputs(self) -> list[ResultDirectory]:
        return list(self.shards)


@dataclass(frozen=True, kw_only=True)
class ImportFeaturesStage(Stage[directories.FeatureDirectory]):
    rule, unit, is_expensive = "features", "import", True

    sources: list[ExternalSource]
    id_files: list[ExternalSource]  # only for the identity: the reader finds them beside their HDF5 files


@dataclass(frozen=True, kw_only=True)
class NormaliseFeaturesStage(Stage[directories.FeatureDirectory]):
    rule, unit = "features", "normalise"

    features: directories.FeatureDirectory


@dataclass(frozen=True, kw_only=True)
class EmbedQuestionsStage(Stage[directories.SentenceDirectory]):
    rule, unit, is_expensive = "embed", "embed", True

    questions: directories.QuestionDirectory
    weights: InputFile
    device: str = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class ScoreHintsStage(Stage[directories.HintDirectory]):
    """Converts `hints` into an importance score for each image region of each question."""

    rule, unit = "hints", "hints"

    hints: InputFile
    questions: directories.QuestionDirectory
    features: directories.FeatureDirectory
    imported: bool  # whether `features` were imported, which allows hints with one score per region
