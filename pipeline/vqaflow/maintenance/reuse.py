"""Which stored results the studies of a results directory can reuse after a code change, and which none needs."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from vqaflow.engine import keep
from vqaflow.engine.keep import EquivalenceCheck, ReusableResult, ReuseCandidate
from vqaflow.engine.prune import PruneCandidate, find_prune_candidates
from vqaflow.engine.store import ResultStore
from vqaflow.engine.version_lock import describe_code_changes
from vqaflow.errors import UserError
from vqaflow.maintenance import invocations
from vqaflow.migrations import format_1
from vqaflow.planning.feature_stages import assign_reusable_features
from vqaflow.planning.plan import Plan


@dataclass(frozen=True)
class PlannedStudy:
    """The current plan of one invocation of a study, with the working directory in which it was built."""

    plan: Plan
    invocation: invocations.Invocation
    working_directory: Path


@dataclass
class StudyInventory:
    """All invocations that `store` has recorded, planned again from the current content of their config files."""

    store: ResultStore
    studies: list[PlannedStudy] = field(default_factory=list)
    latest_plan_addresses: set[str] = field(default_factory=set)  # as recorded: their jobs may still be queued
    unplannable_study_addresses: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def find_reusable_results(plan: Plan, include_edited: bool = False) -> list[ReusableResult]:
    """Return the results of `plan` for which the store has a finished result that differs only in code.

    `include_edited` adds results of vqaflow 0.1 whose user-defined code has changed, which an upgrade does not explain.
    """
    legacy = _list_legacy_candidates(plan)
    if not include_edited:
        legacy = [candidate for candidate in legacy if candidate.reason == format_1.LEGACY_REUSE_REASON]
    candidates, history = _list_latest_edit_candidates(plan) + legacy, invocations.read_address_history(plan)
    reusable_results = keep.find_reusable_results(plan.graph, plan.store_state, candidates, history)
    has_failed = cache(lambda check: plan.store.pins.get(_format_failed_check_pin_key(check)))
    return [reusable for reusable in reusable_results if not any(map(has_failed, reusable.equivalence_checks))]


def apply_result_reuse(study: PlannedStudy, reusable_results: list[ReusableResult]) -> list[str]:
    """Reuse each of `reusable_results` whose equivalence checks pass, and return a message per failed check."""
    plan, rejection_counts = study.plan, Counter[EquivalenceCheck]()
    with contextlib.chdir(study.working_directory):
        invocations.record_invocation(plan, study.invocation)  # first, so that `prune` cannot delete the new links
    run_check = cache(partial(_run_equivalence_check, plan))
    for reusable in reusable_results:
        if failed_check := next((check for check in reusable.equivalence_checks if not run_check(check)), None):
            rejection_counts[failed_check] += 1
            continue
        keep.reuse_result(plan.graph, reusable)
        plan.store.pins.pin_sources(reusable.result.stage)
        if reusable.candidate.reason.startswith(format_1.LEGACY_REUSE_REASON):
            format_1.mark_as_migrated(plan.store, reusable.candidate.directory.address, reusable.result.address)
    return [
        f"{count} are not kept, since {check.result.address} does not reproduce {check.previous_directory.address}. "
        "CHANGELOG.md says why."
        for check, count in rejection_counts.items()
    ]


def find_prunable_results(inventory: StudyInventory, include_legacy: bool) -> tuple[list[PruneCandidate], list[str]]:
    """Return the results that no study references, can reuse or can copy features from, and notices for the user."""
    store, unplannable = inventory.store, inventory.unplannable_study_addresses
    referenced = inventory.latest_plan_addresses | unplannable
    protected = {old.path for old in store.list_superseded_directories() if old.address in unplannable}
    for plan in (study.plan for study in inventory.studies):
        referenced.update(plan.result_addresses)
        pending = plan.list_pending_results()
        donors = assign_reusable_features(plan.graph, plan.store_state, pending)
        protected.update(donor.directory.path for donor in donors)
        if not any(result.stage.is_reusable for result in pending):
            continue
        pending_set = set(pending)
        for reusable in find_reusable_results(plan):
            if reusable.result in pending_set:
                protected.add(reusable.candidate.directory.path)
                protected.update(check.previous_directory.path for check in reusable.equivalence_checks)
    candidates, notices = find_prune_candidates(store, referenced, protected)
    # Format 1 records only one invocation per study title, so another invocation may still need these.
    legacy = [old for old in candidates if not include_legacy and format_1.is_unmigrated_result(store, old.record)]
    if legacy:
        notices.append(
            f"Leaving {len(legacy)} results of vqaflow 0.1 that `vqaflow keep` has not migrated. "
            "Run it for each study that you still need. Then `vqaflow prune --old` lists the rest."
        )
    return [candidate for candidate in candidates if candidate not in legacy], inventory.warnings + notices


def _list_legacy_candidates(plan: Plan) -> list[ReuseCandidate]:
    catalog, registry = plan.context.catalog, plan.context.registry
    user_modules = {component: registry.get_module(*component) for component in registry.user_components}
    checksums = [entry.sha256 for entry in catalog.download_manifest.files.values()]
    reader = format_1.LegacyResultReader(plan.graph, user_modules, catalog.identity_by_digest, checksums)
    return reader.list_reuse_candidates()


def _list_latest_edit_candidates(plan: Plan) -> list[ReuseCandidate]:
    """Return the stored results that differ from `plan` by at most the latest recorded edit of the same files."""
    planned_code, history = keep.build_planned_code_state(plan.graph), plan.read_code_history()
    previous_code = history.find_previous_code()
    local_addresses = invocations.list_working_directory_addresses(plan)

    def is_eligible(candidate: ReuseCandidate) -> bool:
        code = candidate.code_state
        if not describe_code_changes(code, planned_code):
            return True
        # The history lacks the units that last ran under vqaflow 0.2, or at another path.
        unrecorded_units = (plan.user_files.keys() & code.keys() & planned_code.keys()) - previous_code.keys()
        edited_units = [unit for unit in unrecorded_units if code[unit] != planned_code[unit]]
        if edited_units and candidate.directory.address not in local_addresses:
            return False
        is_from_another_file = any(history.is_from_another_source(unit, code[unit]) for unit in edited_units)
        return not (is_from_another_file or describe_code_changes(previous_code, code))

    return list(filter(is_eligible, keep.list_reuse_candidates(plan.store)))


def _run_equivalence_check(plan: Plan, check: EquivalenceCheck) -> bool:
    """Compute `check.result` unless that is expensive, and return whether it equals `check.previous_directory`."""
    plan.refresh_store_state()
    pending = plan.store_state.list_pending_results([check.result])
    if any(result.stage.is_expensive for result in pending):
        return False
    try:
        for result in pending:
            plan.execute_spec(plan.build_spec(result))
    except UserError:  # the job has printed its error
        return False
    is_equal = keep.are_outputs_equal(check)
    if is_equal:
        format_1.mark_as_migrated(plan.store, check.previous_directory.address, check.result.address)
    else:
        plan.store.pins.set(_format_failed_check_pin_key(check), {"to": check.result.address})
    return is_equal


def _format_failed_check_pin_key(check: EquivalenceCheck) -> str:
    return f"differs/{check.previous_directory.address}/{check.result.identity.digest}"
