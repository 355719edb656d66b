"""`vqaflow keep` and `vqaflow prune`: list results, ask for confirmation, and then reuse or delete them."""

import argparse
import sys

from vqaflow.engine import prune
from vqaflow.maintenance.invocations import STUDIES_LOCK_NAME
from vqaflow.maintenance.reuse import apply_result_reuse, find_prunable_results, find_reusable_results
from vqaflow.scheduler.study_loading import StudySelection


def reuse_finished_results(arguments: argparse.Namespace) -> None:
    """Run `vqaflow keep`: link the results that differ from the plan only in code to their new addresses."""
    studies = StudySelection(arguments.configfile, arguments.config).plan_studies(only_latest=False)
    reusable_per_study = [find_reusable_results(study.plan, arguments.edited) for study in studies]
    all_reusable = [reusable for reusable_results in reusable_per_study for reusable in reusable_results]
    reason_by_address = {reusable.result.address: reusable.reason for reusable in all_reusable}
    width = max(map(len, reason_by_address), default=0)
    for address, reason in reason_by_address.items():
        print(f"{address:{width}}  {reason}")
    print(f"{len(reason_by_address)} finished results differ from the plan only in code.")
    if checked := {check.result.address for reusable in all_reusable for check in reusable.equivalence_checks}:
        print(f"First, {len(checked)} inexpensive inputs are recomputed, and must equal the previous results.")
    with_edits = [reusable for study in studies for reusable in find_reusable_results(study.plan, include_edited=True)]
    if skipped := {reusable.result.address for reusable in with_edits} - reason_by_address.keys():
        print(f"{len(skipped)} more were made by vqaflow 0.1 before your user-defined code was edited.")
        print("If that edit was harmless too, add --edited.")
    if not (all_reusable and (arguments.yes or _ask_confirmation("Reuse them as results of the current code?"))):
        return
    rejections = []
    for study, reusable_results in zip(studies, reusable_per_study, strict=True):
        if reusable_results:
            rejections += apply_result_reuse(study, reusable_results)
    print(*dict.fromkeys(rejections), "The rest are kept." if rejections else "Kept.", sep="\n", end=" ")
    print("The next run of the workflow writes the tables.")


def prune_unused_results(arguments: argparse.Namespace) -> None:
    """Run `vqaflow prune`: list the results that no study references, and delete them after confirmation."""
    selection = StudySelection(arguments.configfile, arguments.config)
    store = selection.store

    def scan_store() -> tuple[list[prune.PruneCandidate], list[str]]:
        inventory = selection.build_inventory()
        if selection.has_explicit_configfiles:
            inventory.studies.append(selection.plan_requested_study())
        return find_prunable_results(inventory, arguments.old)

    candidates, notices = scan_store()
    size_by_path = prune.compute_freed_bytes(candidates)
    for notice in notices:
        print(notice)
    for path, size in size_by_path.items():
        print(f"{size / 1e6:10,.1f} MB  {path.relative_to(store.directory)}")
    total_mb = sum(size_by_path.values()) / 1e6
    print(f"{total_mb:10,.1f} MB in {len(size_by_path)} results that no study in {store.display_root} references.")
    if not (candidates and (arguments.yes or _ask_confirmation("Delete them?"))):
        return
    # A study may have started during the prompt, so scan again. The lock prevents another from starting.
    with store.get_file_lock(STUDIES_LOCK_NAME):
        unused = [candidate for candidate in scan_store()[0] if candidate.directory.path in size_by_path]
        for candidate in unused:
            prune.delete_result(store, candidate.directory)
    prune.delete_stale_launches(store)
    skipped_count = len(candidates) - len(unused)
    print(f"Deleted, except for {skipped_count} that a study now references." if skipped_count else "Deleted.")


def _ask_confirmation(question: str) -> bool:
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
