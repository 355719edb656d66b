"""`vqaflow status` and `vqaflow tables`: report on studies that may be unfinished."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from vqaflow.engine.status import get_result_status
from vqaflow.maintenance.invocations import read_address_history, record_invocation
from vqaflow.maintenance.reuse import PlannedStudy, find_reusable_results
from vqaflow.planning.plan import Plan
from vqaflow.scheduler.preflight import list_store_notices
from vqaflow.scheduler.progress import format_run_names
from vqaflow.scheduler.study_loading import StudySelection


def print_study_status(arguments: argparse.Namespace) -> None:
    for study in StudySelection(arguments.configfile, arguments.config).plan_studies(only_latest=True):
        print(*format_status_report(study.plan), *_format_directory_notice(study), sep="\n")


def write_partial_products(arguments: argparse.Namespace) -> None:
    """Run `vqaflow tables`: write the selected studies' tables, figures and report page from their finished runs."""
    for study in StudySelection(arguments.configfile, arguments.config).plan_studies(only_latest=True):
        products = study.plan.write_partial_products()
        with contextlib.chdir(study.working_directory):  # record the plan whose tables the user saw last
            record_invocation(study.plan, study.invocation)
        print(study.plan.format_summary(products), *_format_directory_notice(study), sep="\n")


def format_status_report(plan: Plan) -> Iterator[str]:
    runs, history = plan.run_planner.run_by_scores.values(), read_address_history(plan)
    finished_count = plan.count_finished_runs()
    yield f"{plan.study.title}: {finished_count} of {len(runs)} runs done"
    run_names = format_run_names(plan)
    width = max(map(len, run_names.values()), default=0)
    reusable_results = find_reusable_results(plan) if finished_count < len(runs) else []
    reuse_reasons = {reusable.result: reusable.reason for reusable in reusable_results}
    for run in runs:
        status, detail = get_result_status(plan.store, plan.store_state, plan.graph[run.scores], history)
        if status == "pending" and not detail:
            detail = reuse_reasons.get(plan.graph[run.training_directory], "")
        yield f"  {run_names[plan.graph[run.scores]]:{width}}  {status:11}  {detail}".rstrip()
    for scores in (*plan.run_planner.test_set_runs, *plan.run_planner.external_entries):
        status, detail = get_result_status(plan.store, plan.store_state, plan.graph[scores], history)
        if status != "done":
            yield f"  {scores.address:{width}}  {status:11}  {detail}".rstrip()
    product_status = "not up to date" if plan.list_outdated_outputs() else "up to date"
    yield f"  The products in {plan.study_directory.display_path} are {product_status}."
    yield from (f"  {notice}" for notice in list_store_notices(plan))


def _format_directory_notice(study: PlannedStudy) -> list[str]:
    """Return a line that names the working directory of `study`, or no line if that is the current directory."""
    return [] if study.working_directory == Path.cwd() else [f"  Its paths start from {study.working_directory}."]
