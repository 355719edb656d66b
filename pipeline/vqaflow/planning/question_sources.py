"""The sources of a study's questions and images: VQA v2, VQA-CP v2, a user's table, or generated scenes."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Protocol

from vqaflow.config.settings import DataSettings, list_files_by_part
from vqaflow.data.file_names import get_annotation_file_names, get_image_archive_names, get_question_file_names
from vqaflow.data.ids import has_leading_zeros
from vqaflow.engine.stage import ExternalSource, InputFile, Stage
from vqaflow.errors import UserError
from vqaflow.io.fingerprints import hash_json
from vqaflow.planning.resources import Workload, estimate_text_resources
from vqaflow.planning.source_catalog import SourceCatalog
from vqaflow.stages import data as stages
from vqaflow.stages.directories import QuestionDirectory, SceneDirectory

VQA2_SPLITS = ["train", "val"]
VQA_CP_SPLITS = ["train", "test"]
DEFAULT_SCENE_COUNT = 6000
HINT_FILE_NAMES = ("hints.json", "hints.pkl")
# For resource estimates:
BYTES_PER_ANNOTATION, BYTES_PER_TABLE_ROW, QUESTIONS_PER_IMAGE = 790, 80, 5
UNLABELED_SPLIT_WORKLOAD = Workload(447_793, 81_434)


class QuestionSource(Protocol):
    @property
    def name(self) -> str: ...

    def estimate_workload(self) -> Workload:
        """Estimate the numbers of questions and images, from which jobs get their resource requests."""

    def build_read_stage(self) -> Stage[QuestionDirectory]: ...

    def plan_images(self) -> list[InputFile]:
        """Return the source's image archives or directories, and plan the download of missing ones."""

    def list_local_image_sources(self) -> list[InputFile]:
        """Return the source's image archives or directories that need no download."""

    def find_hints(self) -> InputFile | None: ...


def create_question_source(
    catalog: SourceCatalog, data_settings: DataSettings, is_vqa_cp: bool, unlabeled_split: str | None
) -> QuestionSource:
    if (is_vqa_cp or unlabeled_split) and data_settings.source != "vqa2":
        raise UserError("VQA-CP v2 and submissions need `data.source: vqa2`.")
    if data_settings.source == "scenes":
        return SyntheticSceneSource(catalog, data_settings.images or DEFAULT_SCENE_COUNT, data_settings.seed)
    if data_settings.source == "table":
        return UserTableSource(catalog, data_settings)
    if unlabeled_split:
        return UnlabeledVqa2Source(catalog, unlabeled_split)
    return VqaCpSource(catalog) if is_vqa_cp else Vqa2Source(catalog)


class Vqa2Source:
    def __init__(self, catalog: SourceCatalog) -> None:
        self.catalog, self.name, self.split_names = catalog, "vqa2", VQA2_SPLITS

    def estimate_workload(self) -> Workload:
        return _estimate_workload_from_bytes(self._plan_annotation_files(), BYTES_PER_ANNOTATION)

    def build_read_stage(self) -> Stage[QuestionDirectory]:
        questions = [self.catalog.find_or_plan_download(*get_question_file_names(split)) for split in VQA2_SPLITS]
        annotations = self._plan_annotation_files()
        return stages.ReadVqaStage(parts=VQA2_SPLITS, questions=[*questions], annotations=[*annotations])

    def plan_images(self) -> list[InputFile]:
        return [self.catalog.find_or_plan_download(*get_image_archive_names(split)) for split in self.split_names]

    def list_local_image_sources(self) -> list[InputFile]:
        sources = (self.catalog.find_existing_or_pinned(*get_image_archive_names(split)) for split in self.split_names)
        return [source for source in sources if source]

    def find_hints(self) -> InputFile | None:
        return self.catalog.find_existing_or_pinned(*HINT_FILE_NAMES)

    def _plan_annotation_files(self) -> list[ExternalSource]:
        return [self.catalog.find_or_plan_download(*get_annotation_file_names(split)) for split in VQA2_SPLITS]


class VqaCpSource(Vqa2Source):
    """VQA-CP v2: read from its four official files if all exist, or else rebuilt from VQA v2 and the test ids."""

    def estimate_workload(self) -> Workload:
        if self._has_all_official_files:
            return _estimate_workload_from_bytes(self._find_official_files("annotations"), BYTES_PER_ANNOTATION)
        return super().estimate_workload()

    def build_read_stage(self) -> Stage[QuestionDirectory]:
        if self._has_all_official_files:
            questions, annotations = self._find_official_files("questions"), self._find_official_files("annotations")
            return stages.ReadVqaStage(parts=VQA_CP_SPLITS, questions=[*questions], annotations=[*annotations])
        vqa2_stage, request = super().build_read_stage(), estimate_text_resources(self.estimate_workload())
        return stages.RebuildVqaCpStage(
            questions=self.catalog.graph.add_stage(vqa2_stage, self.name, request),
            test_ids=self.catalog.find_or_plan_download("qid2type_cpv2.json", "qid2type_cpv2.json.gz"),
            train=self.catalog.download_manifest.vqa_cp_v2["train"],
            test=self.catalog.download_manifest.vqa_cp_v2["test"],
        )

    @cached_property
    def _has_all_official_files(self) -> bool:
        files = self._find_official_files("questions") + self._find_official_files("annotations")
        return len(files) == 2 * len(VQA_CP_SPLITS)

    def _find_official_files(self, file_type: str) -> list[ExternalSource]:
        file_names = (f"vqacp_v2_{split}_{file_type}.json" for split in VQA_CP_SPLITS)
        return [source for name in file_names if (source := self.catalog.find_existing_or_pinned(name))]


class UnlabeledVqa2Source(Vqa2Source):
    """A test split of VQA v2, whose answers are not public."""

    def __init__(self, catalog: SourceCatalog, split_name: str) -> None:
        self.catalog, self.name, self.split_names = catalog, f"vqa2-{split_name}", [split_name]

    def estimate_workload(self) -> Workload:
        return UNLABELED_SPLIT_WORKLOAD

    def build_read_stage(self) -> Stage[QuestionDirectory]:
        archive, member = get_question_file_names(self.split_names[0])
        questions = self.catalog.find_or_plan_download(archive, member)
        return stages.ReadUnansweredStage(part=self.split_names[0], member=member, questions=questions)


@dataclass(frozen=True)
class QuestionTableMetadata:
    """What planning needs to know about the content of a user's question files."""

    corrected_labels: str | None = None  # see `ReadTableStage.corrected_labels`
    has_leading_zeros: bool = False
    counts: tuple[int, int, int] | None = None  # the numbers of questions, images and test questions


@dataclass
class UserTableSource:
    catalog: SourceCatalog
    data_settings: DataSettings
    name: str = "table"

    def estimate_workload(self) -> Workload:
        if not self.metadata.counts:
            return _estimate_workload_from_bytes(self._user_files.files, BYTES_PER_TABLE_ROW)
        question_count, image_count, test_count = self.metadata.counts
        workload = Workload(question_count, image_count)
        return replace(workload, test_fraction=test_count / question_count) if test_count else workload

    def build_read_stage(self) -> Stage[QuestionDirectory]:
        return stages.ReadTableStage(**vars(self._user_files), corrected_labels=self.metadata.corrected_labels)

    def plan_images(self) -> list[InputFile]:
        """Plan an archive of the images that are embedded in the question files."""
        stage = stages.UnpackImagesStage(**vars(self._user_files))
        directory = self.catalog.graph.add_stage(stage, self.name, estimate_text_resources(self.estimate_workload()))
        return [directory.get_result_file(directory.archive)]

    def list_local_image_sources(self) -> list[InputFile]:
        return []

    def find_hints(self) -> InputFile | None:
        return self.catalog.find_existing_or_pinned(*HINT_FILE_NAMES)

    def build_read_ids_stage(self) -> stages.ReadIdsStage:
        """Return the stage that stores the question ids as the user's files spell them, with any leading zeros."""
        return stages.ReadIdsStage(**vars(self._user_files))

    @cached_property
    def metadata(self) -> QuestionTableMetadata:
        """The question files' metadata. It is pinned, so that the files are read once and may then be deleted."""
        files, pins = self._user_files, self.catalog.graph.store.pins
        key = f"tables/{hash_json([files.parts, [file.identity for file in files.files], files.columns])[:16]}"
        if pinned := pins.get(key):
            return QuestionTableMetadata(**pinned)
        from vqaflow.data.sources import question_files  # here, because pyarrow is slow to import
        from vqaflow.data.sources.importing import group_files_by_split, read_user_questions

        reader = question_files.QuestionFileReader(files.columns)
        try:
            table = read_user_questions(group_files_by_split(files), reader)
        except UserError, OSError:  # the job that reads the files reports the error
            return QuestionTableMetadata()
        is_padded = has_leading_zeros(table["original_id"].to_pylist())
        test_count = sum(split in ("val", "test") for split in table["part"].to_pylist())
        counts = len(table), len(table["image_id"].unique()), test_count
        metadata = QuestionTableMetadata(", ".join(sorted(reader.label_corrections)) or None, is_padded, counts)
        pins.set(key, asdict(metadata))
        return metadata

    @cached_property
    def _user_files(self) -> stages.UserQuestionFiles:
        settings = self.data_settings
        entries = [*list_files_by_part(settings.questions), *list_files_by_part(settings.annotations)]
        columns = {str(role): name for role, name in settings.columns.items()}
        files = [self.catalog.find_or_plan_download(name) for _, name in entries]
        return stages.UserQuestionFiles(parts=[split for split, _ in entries], files=files, columns=columns)


@dataclass
class SyntheticSceneSource:
    catalog: SourceCatalog
    scene_count: int
    seed: int
    name: str = "scenes"

    def estimate_workload(self) -> Workload:
        return Workload(3 * self.scene_count, self.scene_count)

    def build_read_stage(self) -> Stage[QuestionDirectory]:
        questions = [self._get_generated_archive(get_question_file_names(split)[0]) for split in VQA2_SPLITS]
        annotations = [self._get_generated_archive(get_annotation_file_names(split)[0]) for split in VQA2_SPLITS]
        return stages.ReadVqaStage(parts=VQA2_SPLITS, questions=questions, annotations=annotations)

    def plan_images(self) -> list[InputFile]:
        return [self._get_generated_archive(get_image_archive_names(split)[0]) for split in VQA2_SPLITS]

    def list_local_image_sources(self) -> list[InputFile]:
        return self.plan_images()

    def find_hints(self) -> InputFile | None:
        return self._scene_directory.get_result_file(self._scene_directory.hints)

    @cached_property
    def _scene_directory(self) -> SceneDirectory:
        stage = stages.GenerateScenesStage(images=self.scene_count, seed=self.seed)
        return self.catalog.graph.add_stage(stage, self.name, estimate_text_resources(self.estimate_workload()))

    def _get_generated_archive(self, name: str) -> InputFile:
        return self._scene_directory.get_result_file(self._scene_directory.path / name)


def _estimate_workload_from_bytes(files: list[ExternalSource], bytes_per_question: int) -> Workload:
    question_count = sum(file.size for file in files) // bytes_per_question
    return Workload(question_count, question_count // QUESTIONS_PER_IMAGE)
