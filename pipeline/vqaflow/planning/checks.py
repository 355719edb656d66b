"""Checks that reject a study which would fail hours later, or whose tables would be misleading."""

import itertools
from collections import defaultdict

from vqaflow.config.components import ComponentType
from vqaflow.config.study import EVALUATION_SPLITS
from vqaflow.errors import UserError, suggest_choice
from vqaflow.evaluation.measures import ANSWER_TYPE_BY_METRIC, MEASURES, answer_type_to_metric, metric_to_answer_type
from vqaflow.planning.data_stages import DatasetPlanner
from vqaflow.planning.grids import Cell
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.runs import BASELINE_OBJECTIVE, DEFAULT_INFERENCE, IMPORTED_EXTRACTOR, RunConfig
from vqaflow.stages.data import ReadTableStage


def check_user_component_name(component_type: ComponentType, name: str) -> None:
    """Reject an invalid `name`, or that of a built-in component which stored runs and reports recognize by name."""
    if not name.isidentifier():
        reason = "it is not a Python identifier"
    elif (component_type, name) == ("Objective", BASELINE_OBJECTIVE):
        reason = "the built-in objective of that name is the default baseline, and replaces any objective at γ = 0"
    elif (component_type, name) == ("Inference", DEFAULT_INFERENCE.name):
        reason = "that name marks the runs without an inference rule, which the other rules are compared with"
    elif (component_type, name) == ("Extractor", IMPORTED_EXTRACTOR):
        reason = "that name marks the runs that read feature files and have no extractor"
    else:
        return
    raise UserError(f"{name} cannot name a user-defined {component_type.lower()}: {reason}. Choose another name.")


def check_run_compatibility(run: RunConfig, registry: ComponentRegistry) -> None:
    """Reject `run` if one of its objectives is incompatible with the previous phase or with the model."""
    objectives = [phase.objective for phase in run.phases]
    for previous, current in itertools.pairwise(objectives):
        widths = {objective.name: objective.settings.get("branch_hidden") for objective in (previous, current)}
        if all(widths.values()) and len(set(widths.values())) > 1 and current.settings.get("question_loss", True):
            raise UserError(
                f"{current.name} continues the question-only branch of {previous.name}, but their branch_hidden are "
                f"{widths[current.name]} and {widths[previous.name]}. Set `branch_hidden` once, outside `objectives`."
            )
    model = run.model.name
    for objective in objectives:
        settings_class = registry.get_settings_class("Objective", objective.name)
        if settings_class.needs_model not in (None, model):
            raise UserError(f"The objective {objective.name} works only with `model: {settings_class.needs_model}`.")
        if settings_class.needs_model and run.model.is_user_defined and not objective.is_user_defined:
            raise UserError(
                f"The objective {objective.name} works only with the built-in model {model}, "
                f"which models.{model}.file shadows. Rename your model."
            )
        if settings_class.needs_attention and not registry.get_settings_class("Model", model).has_attention:
            raise UserError(f"{objective.name} trains a model's attention, and {model} has none. Use hint.")


def check_varied_settings(cells: list[list[Cell]]) -> None:
    """Reject a setting that the headings of `cells` vary to no effect, since one run would get several headings."""
    computed_cells = [cell for row in cells for cell in row if not cell.is_published_only]
    for cell in computed_cells:
        gamma = (cell.row.settings_layer | cell.column.settings_layer).get("gamma")
        objective, run_gamma = cell.unshrunk_settings["objective"], cell.unshrunk_settings["gamma"]
        if gamma is not None and (run_gamma is None or (objective == BASELINE_OBJECTIVE and float(gamma))):
            raise UserError(f"{objective} has no γ, so `gamma: {gamma}` would change nothing. Give it a separate row.")
    for key in {key for cell in computed_cells for key in cell.row.heading | cell.column.heading} - {"label"}:
        # The cells of a group have headings that differ only in `key`. A group maps each value of `key` to its runs.
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for cell in computed_cells:
            if key in (heading := cell.row.heading | cell.column.heading):
                context = [item for item in (*cell.row.heading.items(), *cell.column.heading.items()) if item[0] != key]
                runs = cell.unshrunk_settings, [run.seed for run in cell.runs], cell.sweep_candidates
                signature = runs, cell.prediction_file, cell.pretrained_model, cell.scored_on
                groups[repr(context)][repr(heading[key])] = repr(signature)
        varied_groups = [group for group in groups.values() if len(group) > 1]
        if varied_groups and all(len(set(group.values())) == 1 for group in varied_groups):
            raise UserError(f"{key} is varied, but none of these runs uses it. Remove it, or vary another setting.")


def check_metric_names(metrics: list[str], dataset: DatasetPlanner) -> None:
    """Reject each of `metrics` that is neither a measure nor an answer type of `dataset`, if those are known."""
    measure_keys = [measure.key for measure in MEASURES if measure.key not in ANSWER_TYPE_BY_METRIC]
    for metric in metrics:
        answer_types = [] if metric in measure_keys else _list_answer_types(dataset)
        if answer_types and metric_to_answer_type(metric) not in answer_types:
            valid_metrics = [*measure_keys, *map(answer_type_to_metric, answer_types)]
            raise UserError(f"{metric} is not a metric of this data. {suggest_choice(metric, valid_metrics)}")


def check_scoring_split(run: RunConfig, scored_on: str, dataset: DatasetPlanner) -> None:
    """Reject `scored_on` if that split of `run` is empty, or is part of its training data."""
    split = run.settings.split
    if scored_on in ("holdout", "validation"):
        if not getattr(split, scored_on):
            raise UserError(f"scored_on is {scored_on}, but split.{scored_on} is 0.")
    elif split.kind == "train_val" and not _has_user_test_split(dataset):
        raise UserError("A run on train + val has seen val, and cannot be scored on it. Use `scored_on: holdout`.")


def check_image_figure_cells(cells: list[list[Cell]]) -> None:
    """Reject `cells` of a figure of example images, unless each is a trained run on one of the study's splits."""
    for cell in itertools.chain(*cells):
        if cell.is_external or cell.sweep_candidates or cell.scored_on not in EVALUATION_SPLITS:
            raise UserError("This figure shows runs on their own test split. Remove its other rows and its scored_on.")


def check_sweep_candidates(cell: Cell) -> None:
    """Reject the `select` of `cell` if test data could affect it, or its candidates are incomparable or identical."""
    candidates = [candidate for _, candidate in cell.sweep_candidates]
    if not all(candidate.runs[0].settings.split.validation for candidate in candidates):
        raise UserError("select chooses on the validation split. Set split.validation, such as to 0.1.")
    if any(candidate.runs[0].settings.answers.kind == "customary" for candidate in candidates):
        raise UserError("Customary answers are counted with the test labels, which select must not see. Use `counted`.")
    comparison_keys = {
        repr((candidate.question_set_key, candidate.runs[0].settings.split, [run.seed for run in candidate.runs]))
        for candidate in candidates
    }
    if len(comparison_keys) > 1:
        raise UserError("The candidates of select must have the same questions and seeds. Vary other settings.")
    if len({repr(candidate.unshrunk_settings) for candidate in candidates}) < len(candidates):
        raise UserError("Some candidates of select are the same run. Vary a setting that the run uses.")


def _has_user_test_split(dataset: DatasetPlanner) -> bool:
    """Return whether `dataset` is a user's table with a test split. If its files were deleted, assume a test split."""
    stage = dataset.question_source.build_read_stage()
    return isinstance(stage, ReadTableStage) and "test" in _read_distinct_values(dataset, stage).get("part", ["test"])


def _list_answer_types(dataset: DatasetPlanner) -> list[str]:
    """Return the answer types of `dataset`, or [] for a user's table whose files were deleted."""
    if isinstance(stage := dataset.question_source.build_read_stage(), ReadTableStage):
        return _read_distinct_values(dataset, stage).get("answer_type", [])
    return list(ANSWER_TYPE_BY_METRIC.values())


def _read_distinct_values(dataset: DatasetPlanner, stage: ReadTableStage) -> dict[str, list[str]]:
    """Return the distinct values of the columns "answer_type" and "part", or {} if a file of `stage` is missing."""
    if not dataset.user_values_by_column and not any(file.is_missing for file in stage.files):
        from vqaflow.data.sources import question_files  # here, because pyarrow is slow to import
        from vqaflow.data.sources.importing import group_files_by_split, read_user_questions

        table = read_user_questions(group_files_by_split(stage), question_files.QuestionFileReader(stage.columns))
        dataset.user_values_by_column = {name: table[name].unique().to_pylist() for name in ("answer_type", "part")}
    return dataset.user_values_by_column
