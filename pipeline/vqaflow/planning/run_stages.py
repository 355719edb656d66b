"""Plan the stages of a run: its training phases, their shared question-only branch, its predictions and scores."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from vqaflow.config.components import ComponentConfig, ComponentType
from vqaflow.config.settings import DataSettings
from vqaflow.engine.graph import ResourceRequest
from vqaflow.errors import UserError
from vqaflow.planning import checks, feature_stages, grids, resources
from vqaflow.planning.context import PlanningContext
from vqaflow.planning.data_stages import DatasetPlanner
from vqaflow.planning.grids import Cell
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.runs import DEFAULT_INFERENCE, IMPORTED_EXTRACTOR, PhaseConfig, RunConfig
from vqaflow.report.names import disambiguate_names
from vqaflow.stages import directories
from vqaflow.stages import runs as stages
from vqaflow.stages.directories import BranchDirectory, ExampleDirectory, FeatureDirectory, RunDirectory, ScoreDirectory
from vqaflow.stages.features import ScoreHintsStage
from vqaflow.stages.products import ExternalModelEntry, SelectedRunEntry

OBJECTIVES_WITH_BRANCH = ("warm_up", "lp_focal")  # built-in objectives whose phases can share one branch training
BRANCH_SETTING_KEYS = ("branch_hidden", "keep_optimizer", "continue_optimizer")
RELATIVE_RUN_DIRECTORY = RunDirectory(Path())  # its paths are relative to a run directory


@dataclass(frozen=True, eq=False)
class PlannedRun:
    config: RunConfig
    dataset: DatasetPlanner
    examples: ExampleDirectory
    features: FeatureDirectory | None
    training_directory: RunDirectory
    inference_directory: RunDirectory  # with the inference rule attached, or else `training_directory`
    predictions: directories.PredictionDirectory
    scores: ScoreDirectory
    cell: Cell | None  # the first cell that shows the run
    # These are set if `scores` are on a named test set.
    test_set_name: str = "test"
    test_set_questions: directories.QuestionDirectory | None = None
    in_domain_scores: ScoreDirectory | None = None


class RunPlanner:
    def __init__(self, context: PlanningContext) -> None:
        self.context, self.graph, self.registry = context, context.graph, context.registry
        self.run_by_scores: dict[ScoreDirectory, PlannedRun] = {}
        self.test_set_runs: dict[ScoreDirectory, PlannedRun] = {}  # the runs as scored on named test sets
        self.external_entries: dict[ScoreDirectory, ExternalModelEntry] = {}  # models that the study does not train
        self.sweep_selections: dict[ScoreDirectory, SelectedRunEntry] = {}
        self.reportable_scores: set[ScoreDirectory] = set()  # the runs whose test scores may be shown
        self.run_links: dict[str, RunDirectory] = {}  # by the name of the symlink in the study directory
        self._dataset_cache: dict[object, DatasetPlanner] = {}
        self._feature_store_cache: dict[object, FeatureDirectory] = {}
        self._feature_store_mb: dict[FeatureDirectory, float] = {}

    def get_run_dataset(self, run: RunConfig, unlabeled_split: str | None = None) -> DatasetPlanner:
        is_vqa_cp = run.settings.split.kind == "vqa_cp_v2" and not unlabeled_split
        return self.get_dataset(run.settings.data, is_vqa_cp, unlabeled_split)

    def get_dataset(
        self, data_settings: DataSettings, is_vqa_cp: bool = False, unlabeled_split: str | None = None
    ) -> DatasetPlanner:
        dataset = DatasetPlanner(self.context, data_settings, is_vqa_cp, unlabeled_split)
        return self._dataset_cache.setdefault((data_settings.model_dump_json(), is_vqa_cp, unlabeled_split), dataset)

    def find_zero_padded_ids(self, questions: directories.QuestionDirectory) -> directories.IdDirectory | None:
        """Return the `zero_padded_ids` of the data set that `questions` are derived from."""
        for dataset in self._dataset_cache.values():
            if dataset.zero_padded_ids and self.graph[dataset.questions] in self.graph[questions].ancestors_and_self:
                return dataset.zero_padded_ids
        return None

    def is_missing_hints(self, run: RunConfig) -> bool:
        """Return whether a phase of `run` needs hints, but the run is blind or has no hints file."""
        needs_hints = any(phase.needs_hints for phase in run.phases)
        return needs_hints and not (run.extractor and self.get_run_dataset(run).find_hints(run.settings))

    def format_display_names(self) -> dict[ScoreDirectory, str]:
        """Name each run after the first cell that shows it. Only the seeds of one method share a name."""
        runs = self.run_by_scores.values()
        settings = [run.config.flatten_settings() for run in runs]
        names = [grids.format_run_display_name(values, run.cell) for values, run in zip(settings, runs, strict=True)]
        return dict(zip(self.run_by_scores, disambiguate_names(names, settings), strict=True))

    def plan_run(self, run: RunConfig, cell: Cell | None = None, is_sweep_candidate: bool = False) -> PlannedRun:
        """Plan all stages of `run`. Without `cell` it gets no symlink. A sweep candidate's test scores stay hidden."""
        dataset = self.get_run_dataset(run)
        examples, features = dataset.plan_examples(run.settings), self.plan_features(run, dataset)
        trained = self._plan_training(run, examples)
        with_inference = self._attach_inference(run, cell, trained)
        label = self.graph[with_inference].label
        stage = stages.PredictStage(
            trained=with_inference,
            examples=examples,
            features=features,
            sentences=self.plan_sentence_embeddings(run, dataset),
            limit=run.settings.max_predictions,
            has_user_model_without_rule=run.model.is_user_defined and with_inference == trained,
            device=self.context.study.device,
        )
        predictions = self.graph.add_stage(stage, label, self.estimate_inference_resources(run, dataset, features))
        score_stage = stages.ScoreStage(predictions=predictions, questions=dataset.questions, examples=examples)
        scores = self.graph.add_stage(score_stage, label, resources.estimate_scoring_resources(dataset.workload))
        if not is_sweep_candidate:
            self.reportable_scores.add(scores)
        planned_run = PlannedRun(run, dataset, examples, features, trained, with_inference, predictions, scores, cell)
        return self.run_by_scores.setdefault(scores, planned_run)

    def plan_submission(self, cell: Cell, split_name: str) -> directories.SubmissionDirectory:
        """Plan the answers of the first seed of `cell` to the unlabeled VQA v2 split `split_name`."""
        run, dataset = cell.runs[0], self.get_run_dataset(cell.runs[0])
        trained = self._attach_inference(run, cell, self._plan_training(run, dataset.plan_examples(run.settings)))
        test_dataset = self.get_run_dataset(run, split_name)
        stage = stages.SubmissionStage(
            trained=trained,
            questions=test_dataset.questions,
            tokens=test_dataset.plan_tokens(run.settings.text.max_tokens),
            features=self.plan_features(run, test_dataset),
            trained_on=self.plan_features(run, dataset) if run.is_transductive else None,
            sentences=self.plan_sentence_embeddings(run, test_dataset),
            device=self.context.study.device,
        )
        request = self.estimate_inference_resources(run, test_dataset, stage.features)
        return self.graph.add_stage(stage, f"{self.graph[trained].label}-{split_name}", request)

    def plan_features(self, run: RunConfig, dataset: DatasetPlanner) -> FeatureDirectory | None:
        """Plan the image features of `dataset` with the extractor of `run`. Return None for a blind run."""
        if not (extractor := run.extractor):
            return None
        key = (dataset, extractor.name, json.dumps(extractor.settings), run.settings.normalise_features)
        if key not in self._feature_store_cache:
            features = feature_stages.plan_feature_store(dataset, extractor, run.settings.normalise_features)
            self._feature_store_cache[key] = features
            self._feature_store_mb[features] = feature_stages.estimate_feature_store_mb(dataset, extractor, features)
        return self._feature_store_cache[key]

    def plan_sentence_embeddings(self, run: RunConfig, dataset: DatasetPlanner) -> directories.SentenceDirectory | None:
        encoder_name = self._get_sentence_encoder_name(run)
        return feature_stages.plan_sentence_embeddings(dataset, encoder_name) if encoder_name else None

    def estimate_inference_resources(
        self, run: RunConfig, dataset: DatasetPlanner, features: FeatureDirectory | None
    ) -> ResourceRequest:
        pass_count = self.registry.get_settings_class("Inference", run.inference.name).passes
        return self._estimate_resources(run, dataset, pass_count, features, run.inference.name)

    def _plan_training(self, run: RunConfig, examples: ExampleDirectory) -> RunDirectory:
        """Plan the phases of `run`, and return the directory of the last one."""
        context, dataset, assets = self.context, self.get_run_dataset(run), self._build_inference_assets(run)
        checks.check_run_compatibility(run, self.registry)
        encoder_names = [assets.sentence_encoder] if assets.sentence_encoder else []
        previous_phase, branch = None, None
        for phase in run.phases:
            # After a phase without a shared branch, there is no shared branch to continue from.
            branch = self._plan_branch_training(run, phase, examples, branch) if branch or not previous_phase else None
            stage = stages.TrainStage(
                model=context.to_stage_component("Model", run.model, encoder_names),
                objective=context.to_stage_component("Objective", phase.objective, []),
                training=phase.build_training_config(),
                seed=run.seed,
                word_width=run.settings.text.word_width,
                max_tokens=run.settings.text.max_tokens,
                examples=examples,
                features=self.plan_features(run, dataset),
                sentences=self.plan_sentence_embeddings(run, dataset),
                hints=self._plan_hint_scores(run, dataset) if phase.needs_hints else None,
                earlier=previous_phase,
                branch=branch,
                usage=assets,
                device=context.study.device,
                checkpoint_seconds=60 * context.study.checkpoint_minutes,
                tensorboard=self.graph.store.tensorboard_directory,
            )
            name, training = phase.objective.name, phase.training_settings
            passes_per_step = self.registry.get_settings_class("Objective", name).passes
            pass_count = training.epochs * passes_per_step * run.settings.fraction
            request = self._estimate_resources(run, dataset, pass_count, stage.features, name, training.batch_size)
            request = replace(request, disk_mb=resources.PHASE_WEIGHTS_MB)
            previous_phase = self.graph.add_stage(stage, grids.format_phase_label(run, phase), request)
        assert previous_phase
        return previous_phase

    def _attach_inference(self, run: RunConfig, cell: Cell | None, directory: RunDirectory) -> RunDirectory:
        """Plan a copy of `directory` with any inference rule or objective logits of `run`, and a link for `cell`."""
        inference, objective = run.inference, run.phases[-1].objective
        needs_objective = (
            self.registry.get_settings_class("Objective", objective.name).has_own_logits
            or self.registry.get_settings_class("Inference", inference.name).needs_objective
        )
        if needs_objective or inference != DEFAULT_INFERENCE:
            dataset = self.get_run_dataset(run)
            user_code = self._collect_user_code("Inference", inference.name, RELATIVE_RUN_DIRECTORY.user_inference)
            if needs_objective:
                user_code |= self._collect_user_code("Objective", objective.name, RELATIVE_RUN_DIRECTORY.user_objective)
            stage = stages.AttachInferenceStage(
                trained=directory,
                examples=dataset.plan_examples(run.settings),
                features=self.plan_features(run, dataset),
                inference=self.context.to_stage_component("Inference", inference, []),
                objective=self.context.to_stage_component("Objective", objective, []) if needs_objective else None,
                own_code=user_code,
            )
            request = resources.estimate_text_resources(dataset.workload)
            directory = self.graph.add_stage(stage, grids.format_run_label(run), request, stages.PredictStage.rule)
        if cell:
            self.run_links.setdefault(grids.format_link_name(run, cell.explicit_settings), directory)
        return directory

    def _plan_branch_training(
        self, run: RunConfig, phase: PhaseConfig, examples: ExampleDirectory, previous_branch: BranchDirectory | None
    ) -> BranchDirectory | None:
        """Plan the question-only branch of `phase` as a stage that other runs share. None if it cannot be shared."""
        if not (objective := derive_branch_objective(phase.objective, self.registry)):
            return None
        study, text, training = self.context.study, run.settings.text, phase.training_settings
        stage = stages.TrainBranchStage(
            objective=objective,
            training=replace(phase.build_training_config(), start_at_prior=False),
            seed=run.seed,
            word_width=text.word_width,
            max_tokens=text.max_tokens,
            examples=examples,
            earlier=previous_branch,
            device=study.device,
            checkpoint_seconds=60 * study.checkpoint_minutes,
            tensorboard=self.graph.store.tensorboard_directory,
        )
        keys = (resources.format_speed_key(study.device, objective, text.word_width, training.batch_size),)
        workload, epoch_count = self.get_run_dataset(run).workload, training.epochs * run.settings.fraction
        request = resources.estimate_network_resources(workload, epoch_count, study.device, keys)
        request = replace(request, disk_mb=resources.PHASE_WEIGHTS_MB)
        return self.graph.add_stage(stage, grids.format_branch_label(run, phase), request, stages.TrainStage.rule)

    def _build_inference_assets(self, run: RunConfig) -> stages.InferenceAssets:
        context, extractor, encoder_name = self.context, run.extractor, self._get_sentence_encoder_name(run)
        file_names = context.build_component_settings("Extractor", extractor).files() if extractor else []
        hub_names = filter(feature_stages.is_hub_model_name, [*file_names, encoder_name or ""])
        user_code = self._collect_user_code("Model", run.model.name, RELATIVE_RUN_DIRECTORY.user_model)
        if extractor:
            user_code |= self._collect_user_code("Extractor", extractor.name, RELATIVE_RUN_DIRECTORY.user_extractor)
        return stages.InferenceAssets(
            extractor=context.to_stage_component("Extractor", extractor, file_names) if extractor else None,
            normalise_features=run.settings.normalise_features,
            sentence_encoder=encoder_name,
            revisions={name: context.catalog.get_hub_revision(name) for name in hub_names},
            user_code=user_code,
        )

    def _collect_user_code(self, component_type: ComponentType, name: str, main_path: Path) -> dict[Path, str]:
        """Return the sources of the component `name` by their paths in a run directory, or {} if it is built in."""
        main_name = self.registry.get_module(component_type, name).name
        helper_directory = RELATIVE_RUN_DIRECTORY.helper_modules
        return {
            main_path if module.name == main_name else helper_directory / module.relative_path: module.source
            for module in self.registry.user_components.get((component_type, name), {}).values()
        }

    def _plan_hint_scores(self, run: RunConfig, dataset: DatasetPlanner) -> directories.HintDirectory:
        features = self.plan_features(run, dataset)
        if not (run.extractor and features and (hints := dataset.find_hints(run.settings))):
            raise UserError(f"{run.objective_name} needs images and hints. Set `hints` to a file in data_dir.")
        is_imported = run.extractor.name == IMPORTED_EXTRACTOR
        stage = ScoreHintsStage(hints=hints, questions=dataset.questions, features=features, imported=is_imported)
        return dataset.add_text_stage(stage, self.graph[features].label)

    def _estimate_resources(
        self,
        run: RunConfig,
        dataset: DatasetPlanner,
        pass_count: float,
        features: FeatureDirectory | None,
        component_name: str,
        batch_size: int = 0,
    ) -> ResourceRequest:
        """Estimate `pass_count` passes over `dataset` with the objective or inference rule `component_name`."""
        cost = self.registry.get_settings_class("Model", run.model.name).cost
        store_mb = self._feature_store_mb[features] if features else 0
        device = self.context.study.device
        setup = device, run.model, run.extractor, run.settings.text.word_width, batch_size
        # Until this component has been timed, the second key gives it the speed of others in the same setup.
        keys = resources.format_speed_key(*setup, component_name), resources.format_speed_key(*setup)
        return resources.estimate_network_resources(dataset.workload, cost * pass_count, device, keys, store_mb)

    def _get_sentence_encoder_name(self, run: RunConfig) -> str | None:
        return self.context.build_component_settings("Model", run.model).sentence_encoder()


def derive_branch_objective(objective: ComponentConfig, registry: ComponentRegistry) -> ComponentConfig | None:
    """Return `objective` with only the settings of its question-only branch, or None if that cannot train alone."""
    if objective.name not in OBJECTIVES_WITH_BRANCH or objective.is_user_defined:
        return None
    is_independent = objective.settings.get("question_loss", True) and objective.settings.get("detach", True)
    # An edited objective may train its branch differently from the shared stage.
    if not is_independent or registry.is_component_edited("Objective", objective.name):
        return None
    return ComponentConfig(objective.name, {key: objective.settings[key] for key in BRANCH_SETTING_KEYS})
