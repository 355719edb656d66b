"""`vqaflow try`: run a study's user-defined code on one batch of generated scenes, in this process."""

import argparse
import tempfile
import time
from typing import Any

from vqaflow.config.components import ComponentType
from vqaflow.engine import job
from vqaflow.errors import UserError
from vqaflow.planning.plan import Plan
from vqaflow.planning.runs import COMPONENT_SECTIONS, RunConfig
from vqaflow.scheduler.study_loading import StudySelection
from vqaflow.training.run_metadata import read_run_metadata

TRIAL_STUDY_CONFIG = {
    "name": "trial",
    "data": {"source": "scenes", "images": 12},
    "split": {"holdout": 0.2},
    "answers": {"min_count": 1},
    "extractors": {"grid": {"backbone": "timm/test_convnext", "pretrained": False, "image_size": 128}},
    "shards": 1,
    "controls": {"enabled": False},
    "shrink": {"set": {"training": {"epochs": 1, "max_steps": 1, "batch_size": 8}, "max_predictions": 8}},
}
# The settings that a trial copies from the user's run.
INHERITED_KEYS = {"model", "objective", "inference", "gamma", "branch_hidden", "training", "blind"}
INHERITED_KEYS |= set(COMPONENT_SECTIONS.values()) - {"extractors"}


def try_user_code(arguments: argparse.Namespace) -> None:
    """Run `vqaflow try`: train and score each combination of components that includes a user-defined one."""
    plan = StudySelection(arguments.configfile, arguments.config).plan_requested_study().plan
    user_components = plan.context.registry.user_components.keys()
    run_by_components = {_get_components(run.config): run.config for run in plan.run_planner.run_by_scores.values()}
    runs = [run for components, run in run_by_components.items() if not user_components.isdisjoint(components)]
    if not runs:
        raise UserError(f"No run of {plan.study.title} uses user-defined code. Select the study with --configfile.")
    for run in runs:
        start_time = time.monotonic()
        components = [component for component in _get_components(run) if component in user_components]
        print(", ".join(f"{component_type.lower()} {name}" for component_type, name in components), flush=True)
        with tempfile.TemporaryDirectory() as directory:
            _run_trial_plan(Plan(_build_trial_config(plan, run) | {"data_dir": directory, "results_dir": directory}))
        print(f"  Trained, saved, loaded and scored in {time.monotonic() - start_time:.1f} s.")


def _get_components(run: RunConfig) -> tuple[tuple[ComponentType, str], ...]:
    """Return the type and name of the extractor, the model, each objective and the inference rule of `run`."""
    components: list[tuple[ComponentType, str]] = [("Extractor", run.extractor.name)] if run.extractor else []
    components += [("Model", run.model.name), *(("Objective", phase.objective.name) for phase in run.phases)]
    return (*components, ("Inference", run.inference.name))


def _build_trial_config(plan: Plan, run: RunConfig) -> dict[str, Any]:
    """Return the config of a tiny study with a single run, which has the components of `run`."""
    registry = plan.context.registry
    settings = run.settings.model_dump(mode="json", include=INHERITED_KEYS, exclude_unset=True)
    config: dict[str, Any] = TRIAL_STUDY_CONFIG | {"device": plan.study.device}
    for component_type, name in registry.user_components:
        section = COMPONENT_SECTIONS[component_type]
        path = registry.get_module(component_type, name).path.absolute()
        config[section] = config.get(section, {}) | {name: getattr(run.settings, section)[name] | {"file": str(path)}}
    if run.extractor and run.extractor.is_user_defined:
        settings["features"] = run.extractor.name
    return config | {"text": {"word_width": run.settings.text.word_width}, "tables": {"main": {"set": settings}}}


def _run_trial_plan(plan: Plan) -> None:
    """Compute the only run of `plan` up to its scores, and print the losses of each phase."""
    (run,) = plan.run_planner.run_by_scores.values()
    for result in plan.store_state.list_pending_results([plan.graph[run.scores]]):
        job.build_result(plan.store, plan.build_spec(result))
    for epoch in read_run_metadata(run.training_directory)["history"]:
        print(f"  {epoch['objective']}:", ", ".join(f"{name} {loss:.4g}" for name, loss in epoch["losses"].items()))
