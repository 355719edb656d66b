"""Plan the scoring of runs and external models on the study's own test split or on its named test sets."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Literal

from vqaflow.config.settings import DataSettings
from vqaflow.config.study import EVALUATION_SPLITS, PredictionFileSettings, TestSetSettings
from vqaflow.engine.stage import Stage
from vqaflow.errors import UserError, suggest_choice
from vqaflow.planning import feature_stages, resources
from vqaflow.planning.data_stages import DatasetPlanner
from vqaflow.planning.run_stages import PlannedRun, RunPlanner
from vqaflow.planning.runs import IMPORTED_EXTRACTOR, RunConfig
from vqaflow.stages import runs as stages
from vqaflow.stages.directories import FeatureDirectory, QuestionDirectory, ScoreDirectory
from vqaflow.stages.products import ExternalModelEntry

ExternalScoreStage = stages.ScoreFileStage | stages.ScoreAnswersStage


class TestSetPlanner:
    """Plans the questions, features and scores with which a run or an external model is evaluated."""

    def __init__(self, planner: RunPlanner) -> None:
        self.planner, self.context, self.graph = planner, planner.context, planner.graph
        self._used_image_keys: dict[str, set[str]] = {}  # by test set: which of `photos` and `features` a cell reads

    def check_images_are_used(self) -> None:
        """Reject a test set's `photos` or `features` if no cell that is scored on it reads them."""
        if self.context.study.shrink:  # it may replace the features that the rows name
            return
        for name, used_keys in self._used_image_keys.items():
            for key in ("photos", "features"):
                if getattr(self._get_test_set(name), key) and key not in used_keys:
                    raise UserError(f"tests.{name}.{key} has no effect: no row scored on {name} reads it. Remove it.")

    def plan_run_scores(self, run: PlannedRun, test_name: str, is_sweep_candidate: bool = False) -> ScoreDirectory:
        """Plan the scores of `run` on the test set `test_name`, without training it again."""
        if test_name in EVALUATION_SPLITS:
            return run.scores
        config, questions = run.config, self._plan_test_questions(run.config, test_name)
        label = f"{self.graph[run.inference_directory].label}-{test_name}"
        dataset = self._get_dataset(config, test_name)
        stage: Stage[ScoreDirectory] = stages.ScoreSubsetStage(scores=run.scores, questions=questions)
        if self._get_test_set(test_name).questions:
            features = self._plan_test_features(config, test_name)
            answer_stage = stages.AnswerTestSetStage(
                trained=run.inference_directory,
                questions=questions,
                tokens=dataset.plan_tokens(config.settings.text.max_tokens, questions),
                features=features,
                trained_on=run.features if config.is_transductive else None,
                sentences=self.planner.plan_sentence_embeddings(config, dataset),
                device=self.context.study.device,
            )
            request = self.planner.estimate_inference_resources(config, dataset, features)
            predictions = self.graph.add_stage(answer_stage, label, request)
            stage = stages.ScoreAnswersStage(predictions=predictions, questions=questions, examples=run.examples)
        scores = self.graph.add_stage(stage, label, resources.estimate_scoring_resources(dataset.workload))
        if not is_sweep_candidate and scores not in self.planner.test_set_runs:
            self.planner.test_set_runs[scores] = replace(
                run, scores=scores, test_set_name=test_name, test_set_questions=questions, in_domain_scores=run.scores
            )
        return scores

    def get_scored_questions(self, run: RunConfig, test_name: str) -> QuestionDirectory:
        if test_name in EVALUATION_SPLITS:
            return self.planner.get_run_dataset(run).questions
        return self._plan_test_questions(run, test_name)

    def plan_prediction_file_scores(
        self, prediction_file: PredictionFileSettings, run: RunConfig, test_name: str, label: str
    ) -> ScoreDirectory:
        """Plan the scores of `prediction_file` on the test set `test_name`. `run` provides only the data and split."""
        stage = stages.ScoreFileStage(
            file=self.context.catalog.find_or_plan_download(prediction_file.file),
            columns=prediction_file.model_dump(exclude={"file"}, exclude_none=True),
            questions=self._plan_test_questions(run, test_name),
            original_ids=self._get_dataset(run, test_name).original_ids,
        )
        return self._add_external_model_scores(stage, prediction_file.file, run, test_name, label)

    def plan_pretrained_scores(self, model_name: str, run: RunConfig, test_name: str, label: str) -> ScoreDirectory:
        """Plan the answers and scores of the pretrained `model_name`. `run` provides only the data and split."""
        questions, study = self._plan_test_questions(run, test_name), self.context.study
        stage = stages.PredictPretrainedStage(
            weights=feature_stages.plan_pretrained_weights(self.context, model_name),
            questions=questions,
            images=self._get_image_dataset(run, test_name, "photos").images,
            device=study.device,
            checkpoint_seconds=60 * study.checkpoint_minutes,
        )
        workload = self._get_dataset(run, test_name).workload
        test_fraction = 1 if self._get_test_set(test_name).questions else workload.test_fraction
        count = min(round(workload.question_count * test_fraction), run.settings.max_predictions or sys.maxsize)
        request = resources.estimate_pretrained_resources(count, study.device, model_name)
        predictions = self.graph.add_stage(stage, f"{Path(model_name).name}-{test_name}", request)
        score_stage = stages.ScoreAnswersStage(predictions=predictions, questions=questions, examples=None)
        return self._add_external_model_scores(score_stage, model_name, run, test_name, label)

    def _add_external_model_scores(
        self, stage: ExternalScoreStage, origin: str, run: RunConfig, test_name: str, label: str
    ) -> ScoreDirectory:
        request = resources.estimate_scoring_resources(self._get_dataset(run, test_name).workload)
        scores = self.graph.add_stage(stage, f"{Path(origin).name}-{test_name}", request)
        entry = ExternalModelEntry(origin=origin, label=label, test=test_name, scores=scores, questions=stage.questions)
        self.planner.external_entries.setdefault(scores, entry)
        return scores

    def _get_test_set(self, name: str) -> TestSetSettings:
        tests = {key: test for key, test in self.context.study.tests.items() if test} | {"test": TestSetSettings()}
        if name in tests:
            return tests[name]
        if name in EVALUATION_SPLITS:
            raise UserError(f"A model that the study does not train has no {name} split. Score it on a test set.")
        raise UserError(f"scored_on: there is no test set {name}. {suggest_choice(name, [*tests, *EVALUATION_SPLITS])}")

    def _get_dataset(self, run: RunConfig, test_name: str) -> DatasetPlanner:
        """Return the data set of the question files of the test set `test_name`, or else the data set of `run`."""
        test_set = self._get_test_set(test_name)
        if not test_set.questions:
            return self.planner.get_run_dataset(run)
        data_settings = DataSettings(
            source="table",
            questions={"test": list(test_set.questions)},
            annotations={"test": list(test_set.annotations)},
            photos=tuple(name for name in test_set.photos if name not in test_set.questions),
            columns=test_set.columns,
        )
        return self.planner.get_dataset(data_settings)

    def _plan_test_questions(self, run: RunConfig, test_name: str) -> QuestionDirectory:
        test_set, dataset = self._get_test_set(test_name), self._get_dataset(run, test_name)
        uses_run_data, filters_answers = not test_set.questions, run.settings.answers.kind in ("top", "yes_no")
        self._used_image_keys.setdefault(test_name, set())
        stage = stages.SelectTestSetStage(
            questions=dataset.questions,
            split=dataset.plan_split(run.settings) if uses_run_data else None,
            ids=list(map(self.context.catalog.find_or_plan_download, test_set.ids)),
            without=list(map(self.context.catalog.find_or_plan_download, test_set.without)),
            may_lack_ids=bool(dataset.subset_image_count),
            kind=test_set.kind,
            examples=dataset.plan_examples(run.settings) if uses_run_data and filters_answers else None,
            limit=run.settings.max_predictions,
        )
        return dataset.add_text_stage(stage, test_name)

    def _get_image_dataset(self, run: RunConfig, test_name: str, key: Literal["photos", "features"]) -> DatasetPlanner:
        """Return the data set that provides `key` for the test set `test_name`."""
        test_set = self._get_test_set(test_name)
        if getattr(test_set, key):
            self._used_image_keys[test_name].add(key)
            return self._get_dataset(run, test_name)
        # The study's images are no substitute for the test set's, since different images may have the same id.
        if test_set.photos or test_set.features:
            reader = "A run on imported features" if key == "features" else "A row that reads image files"
            raise UserError(f"{reader} cannot use the images of the test set {test_name}. Set tests.{test_name}.{key}.")
        return self.planner.get_run_dataset(run)

    def _plan_test_features(self, run: RunConfig, test_name: str) -> FeatureDirectory | None:
        if not run.extractor:
            return None
        if run.extractor.name != IMPORTED_EXTRACTOR:
            return self.planner.plan_features(run, self._get_image_dataset(run, test_name, "photos"))
        dataset = self._get_image_dataset(run, test_name, "features")
        if sources := self._get_test_set(test_name).features:
            extractor = replace(run.extractor, settings=run.extractor.settings | {"sources": list(sources)})
            run = replace(run, extractor=extractor)
        return self.planner.plan_features(run, dataset)
