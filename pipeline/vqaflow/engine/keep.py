"""`vqaflow keep`: reusing finished results that differ from the planned ones only by code."""

import filecmp
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from vqaflow.engine.graph import Result, ResultGraph
from vqaflow.engine.record import Record, compute_file_manifest, deduplicate_lineage, get_utc_timestamp
from vqaflow.engine.stage import ResultDirectory
from vqaflow.engine.status import StoreState
from vqaflow.engine.store import UNREADABLE_MESSAGE, ResultStore, inspect_result
from vqaflow.engine.version_lock import DigestsByUnit, build_code_state, describe_code_changes, has_new_version
from vqaflow.errors import format_list
from vqaflow.io.archives import list_files_recursively
from vqaflow.io.filesystem import link_or_copy_file

CODE_HISTORY_PIN_KEY = "code-history"
MAX_CODE_STATE_COUNT = 200
FILE_DIGEST_KEY = "file"


@dataclass(frozen=True)
class ReuseCandidate:
    """A finished result in the store, current or superseded, that has not yet been matched to a planned result."""

    directory: ResultDirectory
    config_digest: str
    code: DigestsByUnit  # of the result and its ancestors
    code_state: DigestsByUnit  # `code` in the form that `build_code_state` returns
    finished_at: str
    read_record: Callable[[], Record]  # lazy, because completing a record without checksums hashes every file
    reason: str = ""  # replaces the default reason, which lists the code changes


@dataclass(frozen=True)
class EquivalenceCheck:
    """An inexpensive result with a new unit version. Its dependents are reusable if it equals the previous result."""

    result: Result
    previous_directory: ResultDirectory


@dataclass(frozen=True)
class ReusableResult:
    """A planned `result`, with the stored `candidate` whose files it can reuse if `equivalence_checks` pass."""

    result: Result
    candidate: ReuseCandidate
    reason: str
    equivalence_checks: list[EquivalenceCheck]  # in topological order


@dataclass(frozen=True)
class UserCodeFile:
    path: Path
    digest: str  # covers the file and its helper modules, but not the name that a study gives the component


class CodeHistory:
    """The code states that have run on a store, which tell `vqaflow keep` which edit the user is confirming.

    All studies share the history, because an edit affects every study that uses the file. `user_files` has the units
    that are not in `package_directory`. Units with the same name but from different files are unrelated.
    """

    def __init__(
        self, store: ResultStore, code: DigestsByUnit, package_directory: Path, user_files: Mapping[str, UserCodeFile]
    ) -> None:
        self._pins, self._planned_code = store.pins, code
        self._user_files = {unit: file for unit, file in user_files.items() if unit in code}
        paths = {unit: user_files[unit].path if unit in user_files else package_directory for unit in code}
        self._path_by_unit = {unit: os.path.relpath(path, store.directory.resolve()) for unit, path in paths.items()}
        self._key_by_unit = {unit: f"{unit}@{path}" for unit, path in self._path_by_unit.items()}
        history = self._pins.get(CODE_HISTORY_PIN_KEY)
        self._states: list[DigestsByUnit] = history["states"] if history else []  # cumulative, oldest first

    def record_planned_code(self) -> None:
        """Append the plan's code digests to the store's history if they have changed. The caller must hold a lock."""
        latest = self._states[-1] if self._states else {}
        state = dict(latest)
        for unit, file in self._user_files.items():
            # Other studies' units from an edited file have unknown new digests, so store the file's digest for them.
            suffix, marker = f"@{self._path_by_unit[unit]}", {FILE_DIGEST_KEY: file.digest}
            if latest.get(suffix) != marker:
                state |= {key: marker for key in (*latest, suffix) if key.endswith(suffix)}
        state |= {key: self._planned_code[unit] for unit, key in self._key_by_unit.items()}
        if state != latest:
            self._pins.set(CODE_HISTORY_PIN_KEY, {"states": [*self._states, state][-MAX_CODE_STATE_COUNT:]})

    def find_previous_code(self) -> DigestsByUnit:
        """Return the digests with which the plan's units last ran before the latest edit, or {} if none is recorded."""
        for state in reversed(self._states):
            code = {unit: state[key] for unit, key in self._key_by_unit.items() if key in state}
            for unit, file in self._user_files.items():
                if code.get(unit) == {FILE_DIGEST_KEY: file.digest}:
                    code[unit] = self._planned_code[unit]
            if describe_code_changes(code, self._planned_code):
                return code
        return {}

    def is_from_another_source(self, unit: str, module_digests: dict[str, str]) -> bool:
        """Return whether `module_digests` are recorded for a unit that is named `unit` but comes from another file."""
        entries = (entry for state in self._states for entry in state.items() if entry[0].startswith(f"{unit}@"))
        return any(key != self._key_by_unit[unit] and digests == module_digests for key, digests in entries)


def list_reuse_candidates(store: ResultStore) -> list[ReuseCandidate]:
    candidates = []
    for directory in store.list_result_directories() + store.list_superseded_directories():
        record = inspect_result(directory)
        if isinstance(record, Record) and record.recipe and record.address == directory.address:
            code = _merge_units_shallowly(entry.code for entry in record.full_lineage)
            state = build_code_state((entry.address, entry.code) for entry in record.full_lineage)
            read_record = partial(Record.read, directory.record_path)
            candidates.append(ReuseCandidate(directory, record.recipe, code, state, record.finished, read_record))
    return candidates


def find_reusable_results(
    graph: ResultGraph, store_state: StoreState, candidates: Iterable[ReuseCandidate], address_history: list[str]
) -> list[ReusableResult]:
    """Return the results of `graph` that can reuse one of `candidates`, preferring the latest in `address_history`."""
    recency = {address: index for index, address in enumerate(address_history)}
    ranked = sorted(candidates, key=lambda old: (recency.get(old.directory.address, -1), old.finished_at), reverse=True)
    selected = _select_candidates(graph, store_state, ranked)
    for result, corruption in store_state.corrupt_results.items():
        is_recoverable = result.stage.is_expensive and corruption.message == UNREADABLE_MESSAGE
        if is_recoverable and (recovered := _recover_candidate(result, store_state.finished)):
            selected[result] = recovered
    planned_state, reusable_results = build_planned_code_state(graph), []
    for result in filter(selected.__contains__, graph.results):
        candidate = selected[result]
        changed = [other for other in result.ancestors_and_self if has_new_version(candidate.code, other.identity.code)]
        if all(other is not result and other in selected and not other.stage.is_expensive for other in changed):
            checks = [EquivalenceCheck(other, selected[other].directory) for other in changed]
            reason = candidate.reason or _format_finish_time_and_code_changes(candidate, planned_state)
            reusable_results.append(ReusableResult(result, candidate, reason, checks))
    return reusable_results


def build_planned_code_state(graph: ResultGraph) -> DigestsByUnit:
    return build_code_state((result.address, result.identity.code) for result in graph.results)


def are_outputs_equal(check: EquivalenceCheck) -> bool:
    """Return whether the results of `check` are equal. Parquet bytes name the writer, so tables are compared."""
    from vqaflow.io.parquet import read_table  # imported here, so that planning does not load pyarrow

    current, previous = check.result.directory, check.previous_directory
    names = Record.read(current.record_path).files
    return names == Record.read(previous.record_path).files and all(
        filecmp.cmp(current.path / name, previous.path / name, shallow=False)
        or (name.endswith(".parquet") and read_table(current.path / name).equals(read_table(previous.path / name)))
        for name in names
    )


def reuse_result(graph: ResultGraph, reusable: ReusableResult) -> None:
    """Hard-link the candidate's files to the planned address. The old address stays valid if the edit is undone."""
    store, result, previous = graph.store, reusable.result, reusable.candidate.read_record()
    result_by_config = {planned.identity.config_digest: planned for planned in graph.results}
    rebuilt_results = {check.result for check in reusable.equivalence_checks}
    lineage = []
    for entry in previous.lineage:
        if ancestor := result_by_config.get(entry.recipe):
            entry = replace(entry, address=ancestor.address, code=ancestor.identity.code)
            if ancestor in rebuilt_results:
                entry = Record.read(ancestor.directory.record_path).lineage_entry
        lineage.append(entry)
    kept = [*previous.kept, f"{get_utc_timestamp()[:10]}, from {previous.address}: {reusable.reason}"]
    record = replace(previous, address=result.address, lineage=lineage, kept=kept, **result.identity.to_record_fields())
    with store.get_file_lock(result.address):
        if isinstance(inspect_result(result.directory), Record):  # a job has built it in the meantime
            return
        scratch = store.get_scratch_directory(result.address)
        output = ResultDirectory(scratch.output_path)
        shutil.rmtree(output.path, ignore_errors=True)
        for name in record.files:
            link_or_copy_file(reusable.candidate.directory.path / name, output.path / name)
        record.write(output)
        store.commit_result(output, result.directory)
        shutil.rmtree(scratch.path)


def _select_candidates(
    graph: ResultGraph, store_state: StoreState, candidates: list[ReuseCandidate]
) -> dict[Result, ReuseCandidate]:
    """Assign each result of `graph` the first matching item of `candidates`, such that all have the same code state."""
    # Otherwise a table could get its baseline from before a functional edit and its method from after that edit.
    result_by_config = {result.identity.config_digest: result for result in graph.results}
    selected: dict[Result, ReuseCandidate] = {}
    common_state: DigestsByUnit = {}
    for candidate in candidates:
        result = result_by_config.get(candidate.config_digest)
        if not result or result in selected or describe_code_changes(common_state, candidate.code_state):
            continue
        is_stored = result in store_state.finished or result in store_state.outdated_results
        is_needed = result.stage.is_reusable and not is_stored and not graph.store.is_running(result.address)
        if is_needed or has_new_version(candidate.code, result.identity.code):
            selected[result] = candidate
            common_state |= candidate.code_state
    return selected


def _merge_units_shallowly(codes: Iterable[DigestsByUnit]) -> DigestsByUnit:
    return {unit: digests for code in codes for unit, digests in code.items()}


def _format_finish_time_and_code_changes(candidate: ReuseCandidate, planned_state: DigestsByUnit) -> str:
    changes = describe_code_changes(candidate.code_state, planned_state)
    prefix = f"made {candidate.finished_at[:16].replace('T', ' ')} UTC"
    return f"{prefix}; changed since: {format_list(changes)}" if changes else f"{prefix}, and set aside"


def _recover_candidate(result: Result, finished: Mapping[Result, Record]) -> ReuseCandidate | None:
    """Return a candidate that rebuilds the unreadable record of `result` from its files, unless one is empty."""
    directory, config_digest = result.directory, result.identity.config_digest
    names = [name for name in list_files_recursively(directory.path) if name != directory.record_path.name]
    if not names or not all((directory.path / name).stat().st_size for name in names):
        return None

    def build_record() -> Record:
        inputs = [finished[dependency] for dependency in result.dependencies if dependency in finished]
        lineage = deduplicate_lineage(entry for record in inputs for entry in record.full_lineage)
        fields = compute_file_manifest(directory, names) | result.identity.to_record_fields()
        return Record(address=result.address, finished=get_utc_timestamp(), lineage=lineage, **fields)

    code = _merge_units_shallowly(ancestor.identity.code for ancestor in result.ancestors_and_self)
    return ReuseCandidate(directory, config_digest, code, {}, get_utc_timestamp(), build_record, "its record was lost")
