"""Which results of a graph are finished, and why the others must run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from vqaflow.engine.graph import Result, ResultGraph
from vqaflow.engine.identity import DIGEST_LENGTH, SOURCE_DIGEST_PREFIX, Identity
from vqaflow.engine.record import Record
from vqaflow.engine.store import Corruption, ResultStore, inspect_result
from vqaflow.engine.version_lock import describe_code_changes
from vqaflow.errors import format_list
from vqaflow.io.files import read_json


class StoreState:
    """The state of each result of `graph` at the time of construction, which does not modify the store."""

    def __init__(self, graph: ResultGraph, is_forced: Callable[[Result], bool] = lambda _: False) -> None:
        self.finished: dict[Result, Record] = {}
        self.corrupt_results: dict[Result, Corruption] = {}
        self.forced_results: set[Result] = set()  # includes their transitive dependents
        self.outdated_results: set[Result] = set()  # complete, but the content of an input has changed
        for result in graph.results:
            state, inputs = inspect_result(result.directory), result.stage.list_content_dependencies()
            if is_forced(result) or not self.forced_results.isdisjoint(result.dependencies):
                self.forced_results.add(result)
            elif isinstance(state, Corruption):
                self.corrupt_results[result] = state
            elif state and any(self._has_input_changed(graph[directory], state) for directory in inputs):
                self.outdated_results.add(result)
            elif state:
                self.finished[result] = state

    def list_pending_results(self, targets: Iterable[Result]) -> list[Result]:
        """Return what must be built for `targets`, in topological order. A finished result's inputs are skipped."""
        pending: dict[Result, None] = {}

        def visit_results(results: Iterable[Result]) -> None:
            for result in results:
                if result not in self.finished and result not in pending:
                    visit_results(result.dependencies)
                    pending[result] = None

        visit_results(targets)
        return list(pending)

    def list_repairable_results(self) -> list[Result]:
        """Return the corrupt results that can be rebuilt without running an expensive stage."""
        return [
            result
            for result in self.corrupt_results
            if not any(pending.stage.is_expensive for pending in self.list_pending_results([result]))
        ]

    def _has_input_changed(self, dependency: Result, record: Record) -> bool:
        if dependency in self.finished:
            return not record.is_derived_from(self.finished[dependency])
        return dependency in self.outdated_results


def get_result_status(store: ResultStore, state: StoreState, target: Result, history: list[str]) -> tuple[str, str]:
    """Return the status of `target` and a detail. `history` lists the study's previous addresses, oldest first."""
    if not (pending := state.list_pending_results([target])):
        return "done", ""
    started = [result for result in pending if store.get_scratch_directory(result.address).path.exists()]
    for result in started:
        if store.is_running(result.address):
            return "in progress", _format_progress_or_rule_name(store, result)
    for result in started:
        if not store.get_scratch_directory(result.address).stopped_marker.exists():
            return "failed", f"see {store.to_display_path(store.get_log_path(result.address))}"
    if started:
        return "pending", "interrupted; the next run resumes it"
    reasons = [reason for result in pending for reason in _list_rerun_reasons(store, result, history)]
    return "pending", f"changed: {format_list(dict.fromkeys(reasons))}" if reasons else ""


def has_result_failed(store: ResultStore, state: StoreState, target: Result) -> bool:
    return get_result_status(store, state, target, history=[])[0] == "failed"


def _format_progress_or_rule_name(store: ResultStore, result: Result) -> str:
    try:
        progress = read_json(store.get_scratch_directory(result.address).progress_path)
    except FileNotFoundError:
        return result.rule
    time_left = timedelta(seconds=round(progress["seconds_left"]))
    return f"epoch {progress['epoch']} of {progress['epochs']}, {time_left} left in this phase"


def _list_rerun_reasons(store: ResultStore, result: Result, history: list[str]) -> list[str]:
    """Return how `result` differs from the most similar result in `history` with the same rule and label."""
    prefix = result.address[:-DIGEST_LENGTH]
    addresses = (old for old in reversed(history) if old[:-DIGEST_LENGTH] == prefix and old != result.address)
    states = (inspect_result(store.get_result_directory(address)) for address in addresses)
    records = (state for state in states if isinstance(state, Record) and state.recipe)
    return min((list(_describe_changes(record, result.identity)) for record in records), key=len, default=[])


def _describe_changes(previous: Record, identity: Identity) -> Iterator[str]:
    for key, old, new in _iter_changed_values(previous.settings, identity.settings):
        yield f"{key.replace('.settings.', '.')} ({_summarize_if_long_list(old)} → {_summarize_if_long_list(new)})"
    yield from describe_code_changes(previous.code, identity.code)
    for name, old, new in _iter_changed_values(previous.inputs, identity.inputs):
        if SOURCE_DIGEST_PREFIX in f"{old}{new}":  # any other input is a pending result, which gives its own reason
            yield f"the content of the {name} input"


def _iter_changed_values(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key, the old value and the new value of each difference between two nested mappings."""
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            for subkey, old_item, new_item in _iter_changed_values(old, new):
                yield f"{key}.{subkey}", old_item, new_item
        elif old != new:
            yield key, old, new


def _summarize_if_long_list(value: object) -> str:
    if isinstance(value, list) and len(value) > 2:
        return f"{len(value)} values from {value[0]} to {value[-1]}"
    return str(value)
