"""Expand a table or figure into cells of runs. Format run labels and display names, which no identity includes."""

import itertools
import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from vqaflow.config.settings import (
    RunSettings,
    SettingsLayer,
    ensure_list,
    expand_dotted_keys,
    merge_layers,
    to_dotted_keys,
    validate_settings,
)
from vqaflow.config.study import EntryName, GridAxis, GridSettings, PredictionFileSettings
from vqaflow.errors import UserError
from vqaflow.io.fingerprints import hash_json
from vqaflow.options import Options
from vqaflow.planning.context import PlanningContext
from vqaflow.planning.runs import DEFAULT_INFERENCE, PhaseConfig, RunConfig, SettingsResolver
from vqaflow.planning.source_catalog import resolve_bottom_up_features
from vqaflow.report import names

MATCHED_BASELINE = ""  # as a `baseline_label`: compare with the same run without debiasing
MAX_RUNS_PER_TABLE = 10_000
BASE_LABEL_KEYS = {"model", "objective", "inference", "gamma", "fraction", "seed", "blind"}
SAFE_SUFFIX_PATTERN = re.compile(r"[\w.=+-]{,150}", re.ASCII)


class _AxisEntryOptions(Options):
    scored_on: EntryName | None = None
    predictions: str | PredictionFileSettings | None = None
    pretrained: str | None = None
    select: GridAxis | None = None


@dataclass(frozen=True)
class AxisEntry:
    """A row or a column of a table or figure."""

    heading: dict[str, Any]  # the settings that it varies, or its label
    settings_layer: SettingsLayer
    metrics: list[str]
    is_published_only: bool  # it shows published scores, and has no runs
    baseline_label: str | None  # the row that gains are relative to, MATCHED_BASELINE, or None for no gains
    scored_on: str | None
    predictions: PredictionFileSettings | None
    pretrained: str | None
    select: GridAxis | None  # a sweep, whose best candidate it shows
    explicit_keys: frozenset[str]  # the keys that the study gives for it


@dataclass(frozen=True)
class Cell:
    """The runs and settings at one row and column of a table or figure, before their stages are planned."""

    row: AxisEntry
    column: AxisEntry
    runs: list[RunConfig]  # one per seed
    unshrunk_settings: dict[str, Any]  # the run's flattened settings, before the study's `shrink` is applied
    explicit_settings: dict[str, Any]  # the settings of its table, row and column, by dotted key
    scored_on: str
    sweep_candidates: list[tuple[dict[str, Any], Cell]]  # (swept settings, cell) for each candidate of `select`
    settings_layers: list[SettingsLayer]  # the study's, the table's, the row's and the column's settings

    @property
    def question_set_key(self) -> tuple[object, ...]:
        """A key that is equal for two cells if they are scored on the same questions."""
        settings, split = self.runs[0].settings, self.runs[0].settings.split
        answer_filter = settings.answers if settings.answers.kind in ("top", "yes_no") else None
        if self.scored_on not in ("holdout", "validation"):  # both are taken from train, and change no test set
            split = split.model_copy(update={"holdout": 0, "validation": 0})
        return settings.data, split, answer_filter, settings.max_predictions, self.scored_on

    @property
    def prediction_file(self) -> PredictionFileSettings | None:
        return self.column.predictions or self.row.predictions

    @property
    def pretrained_model(self) -> str | None:
        return self.column.pretrained or self.row.pretrained

    @property
    def is_external(self) -> bool:
        """Whether the cell's answers come from a model that the study does not train."""
        return bool(self.prediction_file or self.pretrained_model)

    @property
    def is_published_only(self) -> bool:
        return self.row.is_published_only or self.column.is_published_only


def expand_grid(context: PlanningContext, grid: GridSettings) -> list[list[Cell]]:
    """Return the cells of `grid`, row by row."""
    cell_count = _count_axis_entries(grid.rows) * _count_axis_entries(grid.columns)
    if cell_count * len(grid.seeds or context.study.seeds) > MAX_RUNS_PER_TABLE:
        raise UserError(f"It has more than {MAX_RUNS_PER_TABLE:,} runs. Vary fewer settings at once.")
    columns, rows = _parse_axis(grid.columns, grid), _parse_axis(grid.rows, grid)
    return [[_build_cell_with_sweep(context, grid, row, column) for column in columns] for row in rows]


def build_resolver(context: PlanningContext, layers: list[SettingsLayer]) -> tuple[SettingsResolver, str | None]:
    """Return a resolver for `layers` and, for `features: bottom_up`, a notice naming the substituted extractor."""
    layers, user_components = _remove_seeds(layers), context.registry.user_components
    resolver = SettingsResolver(context.registry, layers)
    if resolver.settings.features != "bottom_up" or ("Extractor", "bottom_up") in user_components:
        return resolver, None
    settings = resolver.resolve_component("Extractor", "bottom_up").settings
    name, defaults, notice = resolve_bottom_up_features(context.catalog, settings["prefer"], settings["detector"])
    if ("Extractor", name) in user_components:
        raise UserError(
            f"`features: bottom_up` needs the built-in extractor {name}, which extractors.{name}.file shadows. "
            f"Rename your extractor, or set `features: {name}` to use it."
        )
    return SettingsResolver(context.registry, [{"extractors": {name: defaults}}, *layers, {"features": name}]), notice


def format_run_label(run: RunConfig) -> str:
    """Return the label of `run` in directory names: that of its last phase, with any non-default inference rule."""
    return format_phase_label(run, run.phases[-1], "" if run.inference == DEFAULT_INFERENCE else run.inference.name)


def format_phase_label(run: RunConfig, phase: PhaseConfig, inference_name: str = "") -> str:
    """Return the label of `phase` in its directory name, such as "updn-lp_focal-g2-s0"."""
    gamma = phase.objective.settings.get("gamma")
    blind_part, gamma_part = "blind" if run.settings.blind else "", f"g{gamma:g}" if isinstance(gamma, float) else ""
    parts = run.model.name, blind_part, phase.objective.name, gamma_part, inference_name
    return _join_with_fraction_and_seed(run, *parts)


def format_branch_label(run: RunConfig, phase: PhaseConfig) -> str:
    """Return the directory label of the separately trained question-only branch of `phase`, which names no model."""
    return _join_with_fraction_and_seed(run, phase.objective.name)


def format_link_name(run: RunConfig, cell_settings: dict[str, Any]) -> str:
    """Return the name of the symlink to `run`: its label and `cell_settings`, which no other cell can change."""
    settings = {key: value for key, value in sorted(cell_settings.items()) if key not in BASE_LABEL_KEYS}
    suffix = "".join(f"-{key}={json.dumps(value, default=str).strip('"')}" for key, value in settings.items())
    return format_run_label(run) + (suffix if SAFE_SUFFIX_PATTERN.fullmatch(suffix) else f"-{hash_json(suffix)[:6]}")


def format_run_display_name(settings: dict[str, Any], cell: Cell | None) -> str:
    """Return a run's name in reports: the row label of `cell` if it has one, and else a summary of `settings`."""
    if not (cell and "label" in cell.row.heading):
        return names.format_method_name(settings)
    # A column that only names a test set shows the same run.
    column = [] if cell.column.scored_on or not cell.column.settings_layer else list(cell.column.heading.items())
    name = names.format_cell_method_name(settings, list(cell.row.heading.items()), column)
    return f"{name}, blind" if settings["blind"] and not cell.runs[0].settings.blind else name


def _build_cell_with_sweep(context: PlanningContext, grid: GridSettings, row: AxisEntry, column: AxisEntry) -> Cell:
    keys = [key for entry in (row, column) for key in ("predictions", "pretrained", "select") if getattr(entry, key)]
    if len(keys) > 1:
        raise UserError(f"A cell has both {keys[0]} and {keys[1]}. Give each a row of its own.")
    if len({row.scored_on, column.scored_on} - {None}) > 1:
        raise UserError(f"A row is scored on {row.scored_on} and a column on {column.scored_on}. Keep one of the two.")
    cell = _build_cell(context, grid, row, column)
    if not (sweep := row.select or column.select):
        return cell
    if _count_axis_entries(sweep) * len(cell.runs) > MAX_RUNS_PER_TABLE:
        raise UserError(f"select has more than {MAX_RUNS_PER_TABLE:,} runs. Vary fewer settings at once.")
    entries = _parse_axis(sweep, grid)
    swept_keys = {key for entry in entries for key in to_dotted_keys(entry.settings_layer)}
    for key in swept_keys & (to_dotted_keys(row.settings_layer).keys() | to_dotted_keys(column.settings_layer).keys()):
        raise UserError(f"select varies {key}, which its row or column also sets. Remove one of the two.")
    candidates = []
    for entry in entries:
        swept_column = replace(column, settings_layer=merge_layers([column.settings_layer, entry.settings_layer]))
        candidates.append((entry.heading, _build_cell(context, grid, row, swept_column)))
    return replace(cell, sweep_candidates=candidates)


def _build_cell(context: PlanningContext, grid: GridSettings, row: AxisEntry, column: AxisEntry) -> Cell:
    study = context.study
    study_layer = study.model_dump(include=set(RunSettings.model_fields), exclude_unset=True)
    layers = [study_layer, expand_dotted_keys(grid.set), row.settings_layer, column.settings_layer]
    layer_seeds = [layer["seed"] for layer in layers if "seed" in layer]
    cell_seeds = validate_settings(GridSettings, {"seeds": layer_seeds[-1]}).seeds if layer_seeds else grid.seeds
    seeds = list(dict.fromkeys(cell_seeds or study.seeds))

    resolver, notice = build_resolver(context, layers)
    run = resolver.resolve_run()
    settings = run.flatten_settings()
    if shrink := study.shrink:
        replacements = {
            key: new_values[str(settings[key])]
            for key, new_values in shrink.replace.items()
            if str(settings.get(key)) in new_values
        }
        shrunk_layers = [*resolver.layers, expand_dotted_keys(replacements), expand_dotted_keys(shrink.set)]
        run = SettingsResolver(context.registry, shrunk_layers, shrink.width).resolve_run()
        seeds = seeds[: shrink.seeds]
        if notice and "features" in replacements:
            notice = f"Features: {replacements['features']} in place of {settings['features']}, to shrink the study."
    if notice:
        context.notices[notice] = None
    runs, scored_on = [replace(run, seed=seed) for seed in seeds], column.scored_on or row.scored_on or grid.scored_on
    explicit_settings = to_dotted_keys(merge_layers(_remove_seeds(layers[1:])))
    return Cell(row, column, runs, settings, explicit_settings, scored_on, [], layers)


def _remove_seeds(layers: list[SettingsLayer]) -> list[SettingsLayer]:
    return [{key: value for key, value in layer.items() if key != "seed"} for layer in layers]


def _count_axis_entries(axis: GridAxis) -> int:
    return len(axis) if isinstance(axis, list) else math.prod(len(ensure_list(values)) for values in axis.values())


def _parse_axis(axis: GridAxis, grid: GridSettings) -> list[AxisEntry]:
    """Return one entry per item of the list `axis`, or per combination of the values of the dict `axis`."""
    if isinstance(axis, dict):
        axis = [dict(zip(axis, values, strict=True)) for values in itertools.product(*map(ensure_list, axis.values()))]
    if not axis:
        raise UserError("A list of rows, columns or values is empty. Give it an entry, or remove it.")
    return [_parse_axis_entry(entry, grid) for entry in axis]


def _parse_axis_entry(entry: dict[str, Any], grid: GridSettings) -> AxisEntry:
    settings = dict(entry)
    label, is_published_only = settings.pop("label", None), bool(settings.pop("quoted", False))
    metrics = validate_settings(GridSettings, {"metrics": settings.pop("metrics", grid.metrics)}).metrics
    baseline_label = settings.pop("baseline", grid.baseline or MATCHED_BASELINE)
    heading = dict(settings) if label is None else {"label": str(label)}
    option_values = {key: settings.pop(key) for key in _AxisEntryOptions.model_fields if key in settings}
    options = validate_settings(_AxisEntryOptions, option_values)
    predictions = options.predictions
    return AxisEntry(
        heading=heading,
        settings_layer=expand_dotted_keys(settings),
        metrics=metrics,
        is_published_only=is_published_only,
        baseline_label=None if baseline_label is None else str(baseline_label),
        scored_on=options.scored_on,
        predictions=PredictionFileSettings(file=predictions) if isinstance(predictions, str) else predictions,
        pretrained=options.pretrained,
        select=options.select,
        explicit_keys=frozenset(entry),
    )


def _join_with_fraction_and_seed(run: RunConfig, *parts: str) -> str:
    fraction = run.settings.fraction
    return "-".join(filter(None, [*parts, f"f{fraction:g}" if fraction < 1 else "", f"s{run.seed}"]))
