"""Plan the data stages: questions, images, tokens, the split and the encoded examples."""

from functools import cached_property

from vqaflow.config.settings import DataSettings, RunSettings
from vqaflow.engine.stage import ExternalSource, InputFile, ResultDirectory, Stage
from vqaflow.planning import resources
from vqaflow.planning.context import PlanningContext
from vqaflow.planning.question_sources import UserTableSource, create_question_source
from vqaflow.planning.resources import Workload
from vqaflow.stages import data as stages
from vqaflow.stages.directories import (
    ExampleDirectory,
    IdDirectory,
    QuestionDirectory,
    SplitAssignmentDirectory,
    TokenDirectory,
)
from vqaflow.stages.features import FetchImagesStage


class DatasetPlanner:
    """Plans the stages that all runs on one data set share."""

    def __init__(
        self, context: PlanningContext, data_settings: DataSettings, is_vqa_cp: bool, unlabeled_split: str | None
    ) -> None:
        """If `unlabeled_split` is set, the data set is only that test split of VQA v2."""
        self.context, self.graph, self.catalog = context, context.graph, context.catalog
        self.data_settings, self.unlabeled_split = data_settings, unlabeled_split
        self.question_source = create_question_source(self.catalog, data_settings, is_vqa_cp, unlabeled_split)
        self.name = self.question_source.name
        self.subset_image_count = data_settings.images if data_settings.source != "scenes" else None
        self.user_values_by_column: dict[str, list[str]] = {}  # a cache that `checks` fills from a user's table
        self._label = "vqa_cp_v2" if is_vqa_cp else self.name

    @cached_property
    def workload(self) -> Workload:
        """The estimated size of the data set, or of the subset that `data.images` selects."""
        full = self.question_source.estimate_workload()
        image_count = min(full.image_count, self.subset_image_count or full.image_count)
        question_count = full.question_count * (image_count + 1) // (full.image_count + 1)
        return Workload(question_count, image_count, full.test_fraction)

    @cached_property
    def questions(self) -> QuestionDirectory:
        """The planned directory of the questions of all splits, limited to the subset that `data.images` selects."""
        request = resources.estimate_text_resources(self.question_source.estimate_workload())
        questions = self.graph.add_stage(self.question_source.build_read_stage(), self._label, request)
        if not self.subset_image_count:
            return questions
        stage = stages.SubsetStage(questions=questions, images=self.subset_image_count, seed=self.data_settings.seed)
        return self.graph.add_stage(stage, f"{self.name}-{self.subset_image_count}", request)

    @cached_property
    def original_ids(self) -> IdDirectory | None:
        """The question ids as a user's table spells them. None for other sources, whose ids are stored unchanged."""
        if not isinstance(self.question_source, UserTableSource):
            return None
        stage = self.question_source.build_read_ids_stage()
        request = resources.estimate_text_resources(self.workload)
        return self.graph.add_stage(stage, self.name, request, stages.ReadTableStage.rule)

    @property
    def zero_padded_ids(self) -> IdDirectory | None:
        """`original_ids` if they have leading zeros, which an export would otherwise lose."""
        if isinstance(self.question_source, UserTableSource) and self.question_source.metadata.has_leading_zeros:
            return self.original_ids
        return None

    @cached_property
    def local_images(self) -> list[InputFile]:
        """The image archives and directories that need no download."""
        if not self.data_settings.photos:
            return self.question_source.list_local_image_sources()
        return [source for name in self.data_settings.photos if (source := self.catalog.find_existing_or_pinned(name))]

    @cached_property
    def images(self) -> list[InputFile]:
        """The image archives and directories. For a subset, one archive that holds only the subset's images."""
        user_images = [self.catalog.find_or_plan_download(name) for name in self.data_settings.photos]
        if not self.subset_image_count:
            return [*user_images] or self.question_source.plan_images()
        is_coco = self.data_settings.source == "vqa2" and not user_images
        sources = self.local_images if is_coco or user_images else self.question_source.plan_images()
        external_sources = [source for source in sources if isinstance(source, ExternalSource)]
        official_sources = list(filter(self.catalog.is_official_file, external_sources)) if is_coco else []
        stage = FetchImagesStage(
            questions=self.questions,
            images=[source for source in sources if source not in official_sources],
            official=[source for source in official_sources if not source.is_missing],
            hosts=self.catalog.download_manifest.photos if is_coco else [],
            cache=self.catalog.resolve_path("coco-photos"),
        )
        request = resources.estimate_image_fetch_resources(self.subset_image_count)
        directory = self.graph.add_stage(stage, self.graph[self.questions].label, request)
        return [directory.get_result_file(directory.archive)]

    def find_hints(self, settings: RunSettings) -> InputFile | None:
        """Return the file of region importance scores that `settings.hints` names, or else the data set's own."""
        if settings.hints:
            return self.catalog.find_or_plan_download(settings.hints)
        return self.question_source.find_hints()

    def plan_tokens(self, max_tokens: int, questions: QuestionDirectory | None = None) -> TokenDirectory:
        stage = stages.TokenizeStage(questions=questions or self.questions, max_tokens=max_tokens)
        return self.add_text_stage(stage, self.name)

    def plan_split(self, settings: RunSettings) -> SplitAssignmentDirectory:
        split = settings.split
        stage = stages.SplitStage(
            questions=self.questions,
            kind=split.kind,
            seed=split.seed,
            holdout=split.holdout,
            test_ids=self.catalog.find_or_plan_download(split.test_ids) if split.test_ids else None,
            validation=split.validation,
        )
        return self.add_text_stage(stage, f"{self.name}-{split.kind}-s{split.seed}")

    def plan_examples(self, settings: RunSettings) -> ExampleDirectory:
        """Plan the word and answer vocabularies, and the questions and targets encoded with them."""
        split, text, answers = settings.split, settings.text, settings.answers
        glove_members = [f"glove.6B.{text.word_width}d.txt"] if text.glove == "glove.6B.zip" else []
        stage = stages.EncodeStage(
            questions=self.questions,
            tokens=self.plan_tokens(text.max_tokens),
            split=self.plan_split(settings),
            glove=self.catalog.find_or_plan_download(text.glove, *glove_members) if text.glove else None,
            word_width=text.word_width if text.glove else 0,
            fraction=settings.fraction,
            answers=stages.AnswerVocabularyConfig(
                kind=answers.kind, min_count=answers.min_count, top=answers.top, single_label=answers.single_label
            ),
        )
        return self.add_text_stage(stage, f"{self.name}-{split.kind}-s{split.seed}-f{settings.fraction:g}")

    def add_text_stage[Out: ResultDirectory](self, stage: Stage[Out], label: str) -> Out:
        """Add `stage` to the graph, with the resources for processing this data set's text."""
        return self.graph.add_stage(stage, label, resources.estimate_text_resources(self.workload))
