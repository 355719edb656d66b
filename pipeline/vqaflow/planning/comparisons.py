"""What a method is compared with: its baseline, its controls (blind runs and priors), and published scores."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import Field

from vqaflow.config.components import ComponentConfig
from vqaflow.config.settings import ensure_list, expand_dotted_keys, to_dotted_keys
from vqaflow.config.study import EVALUATION_SPLITS, GridSettings
from vqaflow.errors import UserError, suggest_choice
from vqaflow.evaluation.measures import STANDARD_METRICS
from vqaflow.options import Options
from vqaflow.planning.grids import MATCHED_BASELINE, Cell, expand_grid
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.run_stages import PlannedRun, RunPlanner
from vqaflow.planning.runs import COMPONENT_SECTIONS, DEFAULT_INFERENCE, PhaseConfig, RunConfig, SettingsResolver
from vqaflow.planning.test_sets import TestSetPlanner
from vqaflow.stages import products
from vqaflow.stages.directories import ScoreDirectory
from vqaflow.stages.products import BaselineRuns, PublishedScores, SeedScores
from vqaflow.stages.runs import ScorePriorStage

# A run may differ from a paper's in these settings, which only add random variation or locate a file.
IGNORED_SETTING_KEYS = ("seed", "precision", "sources", "test_sources", "hints")
AccuracyType = Literal["official", "simple"]


@dataclass(frozen=True)
class PlannedMethod:
    """The planned runs and scores of one cell."""

    cell: Cell
    runs: list[PlannedRun]  # one per seed; empty for published scores, an external model or a sweep
    scores_per_seed: SeedScores  # on the cell's test set
    candidate_scores: SeedScores = field(default_factory=list)

    @property
    def comparison_key(self) -> tuple[object, ...]:
        """The examples, features and model, which a method shares with its matched baseline."""
        return self.runs[0].examples, self.runs[0].features, self.runs[0].config.model

    def to_default_test_split(self) -> PlannedMethod:
        return PlannedMethod(replace(self.cell, scored_on="test"), self.runs, [run.scores for run in self.runs])


MethodWithBaseline = tuple[PlannedMethod, BaselineRuns | None]


class PublishedScoreEntry(Options):
    where: dict[str, Any]
    """The settings of the run, or the `label` of the row, that these scores are for. `scored_on` names a test set."""
    overall: float | None = None
    yes_no: float | None = None
    number: float | None = None
    other: float | None = None


class RowSetupOverrides(Options):
    settings: dict[str, Any] = Field(default={})
    accuracy: AccuracyType | None = None
    note: str | None = None
    """How the paper's evaluation of this row differs from vqaflow's."""


class PublishedResults(Options):
    """A paper's scores and setup, as read from a file such as those in `config/published`."""

    source: str
    questions: int
    """The number of questions in the paper's data set."""
    accuracy: AccuracyType = "official"
    settings: dict[str, Any] | None = Field(default={})
    """The paper's settings that differ from vqaflow's defaults. None if no settings reproduce the paper's training."""
    rows: dict[str, RowSetupOverrides] = Field(default={})
    """Overrides for single rows, by row label."""
    conditions: dict[str, dict[str, Any]] = Field(default={})
    """The accepted values of each setting that has several or that the paper leaves open, in groups of any name."""
    defaults: dict[str, Any] = Field(default={})
    """The defaults of `where` for every entry of `numbers`."""
    numbers: list[PublishedScoreEntry]
    counts: dict[str, dict[str, int]] = Field(default={})

    def find_published_scores(self, cell: Cell, registry: ComponentRegistry) -> PublishedScores | None:
        """Return the paper's scores for `cell`. An entry for its row label is preferred to one for its settings."""
        test_name = "test" if cell.scored_on in EVALUATION_SPLITS else cell.scored_on
        actual = cell.unshrunk_settings | {"label": cell.row.heading.get("label"), "scored_on": test_name}
        if cell.runs[0].list_shadowing_components(registry) and not cell.is_published_only:
            return None  # the paper's scores are those of the built-in component
        defaults = {"scored_on": "test", "inference": DEFAULT_INFERENCE.name} | self.defaults
        matches = [entry for entry in self.numbers if not _list_mismatched_keys(defaults | entry.where, actual)]
        if not (entry := max(matches, key=lambda entry: "label" in entry.where, default=None)):
            return None
        row = self.rows.get(entry.where.get("label", ""), RowSetupOverrides())
        return PublishedScores(
            values=entry.model_dump(include=set(STANDARD_METRICS), exclude_none=True),
            accuracy=row.accuracy or self.accuracy,
            note=f"{entry.where['label']}: {row.note}" if row.note else None,
            departures=self._list_differing_settings(cell.runs[0], entry, row, registry),
        )

    def _list_differing_settings(
        self, run: RunConfig, entry: PublishedScoreEntry, row: RowSetupOverrides, registry: ComponentRegistry
    ) -> list[str]:
        """Return the keys of the settings in which `run` differs from the paper's run for `entry`."""
        if self.settings is None:
            return ["the training recipe"]
        actual = run.flatten_settings()
        where = {
            key: actual.get(key, value) if isinstance(value, list) else value
            for key, value in (self.defaults | entry.where).items()
            if key not in ("label", "scored_on")
        }
        expected = _resolve_paper_run([self.settings, row.settings, where], run, registry).flatten_settings()
        conditions = {key: values for group in self.conditions.values() for key, values in group.items()}
        differing_keys = [
            key
            for key in (actual.keys() & expected.keys()) - conditions.keys()
            if actual[key] != expected[key] and key.rpartition(".")[2] not in IGNORED_SETTING_KEYS
        ]
        return sorted(differing_keys + _list_mismatched_keys(conditions, actual))


def is_debiasing_method(planner: RunPlanner, method: PlannedMethod) -> bool:
    """Return whether `method` has a non-default inference rule, or an objective that is not itself a baseline."""
    run = method.runs[0].config
    return run.inference != DEFAULT_INFERENCE or _has_non_baseline_objective(planner.registry, run)


def plan_matched_baseline(
    planner: RunPlanner, method: PlannedMethod, other_methods: list[PlannedMethod]
) -> BaselineRuns | None:
    """Plan the runs of `method` without debiasing, if `other_methods` has a baseline with its `comparison_key`."""
    peers = [other for other in other_methods if other.comparison_key == method.comparison_key]
    if not is_debiasing_method(planner, method) or all(is_debiasing_method(planner, peer) for peer in peers):
        return None
    for objective in (phase.objective for phase in method.runs[0].config.phases):
        baseline_name = _get_baseline_name(planner.registry, objective)
        if not objective.is_user_defined and ("Objective", baseline_name) in planner.registry.user_components:
            notice = f"{objective.name} has no matched baseline: objectives.{baseline_name}.file shadows the built-in."
            planner.context.notices[notice] = None
            return None
    runs = [planner.plan_run(_derive_baseline_run(planner.registry, run.config)) for run in method.runs]
    scores = [TestSetPlanner(planner).plan_run_scores(run, method.cell.scored_on) for run in runs]
    return BaselineRuns(runs=scores, label=None)


def find_baseline_by_label(
    method: PlannedMethod, label: str, column_methods: list[PlannedMethod]
) -> BaselineRuns | None:
    """Return the scores of the row of `column_methods` that has `label`. None if it is `method`, or has no scores."""
    rows = {other.cell.row.heading["label"]: other for other in column_methods if "label" in other.cell.row.heading}
    if label not in rows:
        raise UserError(f"The baseline {label} is no row's label. {suggest_choice(label, rows)}")
    baseline = rows[label]
    if baseline is method or not baseline.scores_per_seed:
        return None
    has_equal_seed_count = len(baseline.scores_per_seed) == len(method.scores_per_seed)
    can_pair_seeds = has_equal_seed_count or baseline.cell.is_external or method.cell.is_external
    if baseline.cell.question_set_key != method.cell.question_set_key or not can_pair_seeds:
        raise UserError(
            f"The baseline {label} has other test questions or fewer seeds than a row. Give that row `baseline: null`."
        )
    return BaselineRuns(runs=baseline.scores_per_seed, label=label)


def plan_controls(planner: RunPlanner, methods: list[MethodWithBaseline], caption: str) -> products.ControlsLayout:
    """Plan the blind runs, baselines and priors of those `methods` that train on the largest `fraction`."""
    max_fraction = max(method.runs[0].config.settings.fraction for method, _ in methods)
    method_by_scores: dict[object, PlannedMethod] = {}
    baseline_by_scores: dict[object, BaselineRuns] = {}
    for method, baseline in methods:
        if method.runs[0].config.settings.fraction == max_fraction:
            method_by_scores.setdefault(tuple(method.scores_per_seed), method)
            if baseline:
                baseline_by_scores.setdefault(tuple(method.scores_per_seed), baseline)
    distinct_methods = list(method_by_scores.values())
    all_blind_scores = [_plan_blind_runs(planner, method) for method in distinct_methods]
    rows, run_by_examples = [], {}
    for method, blind_scores in zip(distinct_methods, all_blind_scores, strict=True):
        if method.scores_per_seed in all_blind_scores:  # it is already shown as another row's blind run
            continue
        baseline = baseline_by_scores.get(tuple(method.scores_per_seed))
        if not baseline and method.cell.row.baseline_label == MATCHED_BASELINE:
            baseline = plan_matched_baseline(planner, method, distinct_methods)
        row = products.ControlRow(
            heading=list(method.cell.row.heading.items()),
            column=list(method.cell.column.heading.items()),
            runs=method.scores_per_seed,
            baseline=baseline,
            twin=blind_scores,
        )
        rows.append(row)
        run_by_examples[method.runs[0].examples] = method.runs[0]
    priors = [_plan_prior_scores(run) for run in run_by_examples.values()]
    return products.ControlsLayout(caption=caption, rows=rows, priors=priors)


def _get_baseline_name(registry: ComponentRegistry, objective: ComponentConfig) -> str | None:
    """Return the name of the objective that `objective` is compared with, or None if it is itself a baseline."""
    return registry.get_settings_class("Objective", objective.name).baseline


def _has_non_baseline_objective(registry: ComponentRegistry, run: RunConfig) -> bool:
    return any(_get_baseline_name(registry, phase.objective) for phase in run.phases)


def _derive_baseline_run(registry: ComponentRegistry, run: RunConfig) -> RunConfig:
    """Return `run` with no inference rule, and each objective replaced by its baseline, on the same schedule."""
    if not _has_non_baseline_objective(registry, run):
        return run.to_default_inference()
    phases: list[PhaseConfig] = []
    for phase in run.phases:
        name = _get_baseline_name(registry, phase.objective) or phase.objective.name
        overrides: dict[str, object] = {"after": phases[-1].objective.name if phases else None}
        if phases:
            overrides["continue_optimizer"] = phase.objective.settings["continue_optimizer"]
        if phase is not run.phases[-1]:
            overrides["keep_optimizer"] = phase.objective.settings["keep_optimizer"]
        if name == phase.objective.name:
            objective = replace(phase.objective, settings=phase.objective.settings | overrides)
        else:
            layers = [{"objectives": {name: run.settings.objectives.get(name, {}) | overrides}}]
            objective = SettingsResolver(registry, layers).resolve_component("Objective", name)
        phases.append(replace(phase, objective=objective))
    return replace(run.to_default_inference(), phases=phases)


def _plan_prior_scores(run: PlannedRun) -> products.PriorBaselines:
    """Plan the scores of answering by question type alone, on the examples of `run`."""

    def plan_prior(name: str, inverted: bool = False, knows_test: bool = False) -> ScoreDirectory:
        questions, label = run.dataset.questions, run.dataset.graph[run.examples].label
        stage = ScorePriorStage(examples=run.examples, questions=questions, inverted=inverted, knows_test=knows_test)
        return run.dataset.add_text_stage(stage, f"{name}-{label}")

    return products.PriorBaselines(
        examples=run.examples,
        usual=plan_prior("prior"),
        inverted=plan_prior("inverted_prior", inverted=True),
        of_test=plan_prior("test_prior", knows_test=True),
    )


def _plan_blind_runs(planner: RunPlanner, method: PlannedMethod) -> SeedScores:
    """Plan the runs of `method` without images, if the study's `controls` select it. Otherwise return []."""
    run, controls = method.runs[0].config, planner.context.study.controls
    for key, component in {"twin_models": run.model, "twin_objectives": run.phases[-1].objective}.items():
        is_default = key not in controls.model_fields_set  # the defaults name built-in components
        if component.name not in getattr(controls, key) or (is_default and component.is_user_defined):
            return []
    if not run.extractor or planner.is_missing_hints(run.to_blind_run()):
        return []
    ((default_cell,),) = expand_grid(planner.context, GridSettings(set={"objective": run.objective_name}))
    if run.flatten_settings()["gamma"] != default_cell.unshrunk_settings["gamma"]:
        return []
    return [planner.plan_run(seed_run.config.to_blind_run(), method.cell).scores for seed_run in method.runs]


def _resolve_paper_run(layers: list[dict[str, Any]], run: RunConfig, registry: ComponentRegistry) -> RunConfig:
    """Return the run that a paper's `layers` define. Shadowing components may lack its settings, so use `run`'s."""
    prefixes = tuple(f"{COMPONENT_SECTIONS[type_]}.{name}." for type_, name in registry.list_shadowed_components())
    layers = [to_dotted_keys(layer) for layer in layers]
    layers = [{key: value for key, value in layer.items() if not key.startswith(prefixes)} for layer in layers]
    run_settings = to_dotted_keys(run.settings.model_dump())
    layers.append({key: value for key, value in run_settings.items() if key.startswith(prefixes)})
    return SettingsResolver(registry, list(map(expand_dotted_keys, layers))).resolve_run()


def _list_mismatched_keys(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    """Return the keys whose `actual` value is not among their `expected` values, ignoring keys not in `actual`."""
    return [key for key, values in expected.items() if key in actual and actual[key] not in ensure_list(values)]
