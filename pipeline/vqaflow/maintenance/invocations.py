"""The store's record of each study: how it was invoked, and which results its plans have referenced."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vqaflow.engine.store import ResultStore
from vqaflow.io.files import read_json, write_json
from vqaflow.migrations import format_1
from vqaflow.planning.plan import Plan

INVOCATION_FORMAT_VERSION = 2
STUDIES_LOCK_NAME = "studies"  # held while a record is written, and while `vqaflow prune` deletes


@dataclass(frozen=True)
class Invocation:
    """The command-line arguments that select a study: `--configfile` and `--config`."""

    configfiles: list[str]
    overrides: dict[str, Any]

    @classmethod
    def from_working_directory(cls, configfiles: list[Any], overrides: dict[str, Any]) -> Invocation:
        """Make the `configfiles` under the working directory relative, so that they stay valid if it moves."""
        paths = (str(Path(path).absolute()).removeprefix(f"{Path.cwd()}/") for path in configfiles)
        return cls(list(dict.fromkeys(paths)), dict(overrides))

    def merge_overrides(self, overrides: dict[str, Any]) -> Invocation:
        return Invocation(self.configfiles, self.overrides | overrides)

    def keep_only_directory_overrides(self) -> Invocation:
        overrides = {key: value for key, value in self.overrides.items() if key.endswith("_dir")}
        return Invocation(self.configfiles, overrides)


@dataclass(frozen=True)
class InvocationRecord:
    """One invocation of a study, with the addresses of the results that it references."""

    start: Invocation
    directories: list[str]  # the working directory relative to results_dir (valid if both move), then absolute
    named: list[str]  # the addresses in the invocation's latest plan
    earlier: list[str]  # the other addresses in previous plans with the same study title, oldest first
    completed: list[str] = field(default_factory=list)  # the addresses in the latest plan that ran to completion

    def matches_current_invocation(self, store: ResultStore, invocation: Invocation) -> bool:
        """Return whether this record is of `invocation` and was made from the current working directory."""
        return self.start == invocation and Path.cwd() in self._resolve_working_directories(store)

    def find_working_directory(self, store: ResultStore) -> Path | None:
        """Return the first of the recorded directories and the current one that has the invocation's config files."""
        for directory in [*self._resolve_working_directories(store), Path.cwd()]:
            if directory.is_dir() and all((directory / name).exists() for name in self.start.configfiles):
                return directory
        return None

    def _resolve_working_directories(self, store: ResultStore) -> list[Path]:
        return [(store.directory.parent / directory).resolve() for directory in self.directories]


def record_invocation(plan: Plan, invocation: Invocation) -> None:
    """Save the addresses of `plan` in the store's record of `invocation` from the current working directory."""
    # Other records are unchanged, so that neither a trial nor a study with the same title makes results prunable.
    store, title, addresses = plan.store, plan.study.title, plan.result_addresses
    with store.get_file_lock(STUDIES_LOCK_NAME):
        plan.read_code_history().record_planned_code()
        old_records = read_invocation_records(store, title)
        records = [record for record in old_records if not record.matches_current_invocation(store, invocation)]
        directories = [os.path.relpath(Path.cwd(), store.directory.parent.resolve()), str(Path.cwd())]
        planned = set(addresses)
        earlier = [address for address in list_recorded_addresses(old_records) if address not in planned]
        # The new plan may never finish, so the last completed plan stays referenced until it does.
        completed = [address for record in old_records if record not in records for address in record.completed]
        if plan.products.page_output.result in plan.store_state.finished:
            completed = addresses
        records.append(InvocationRecord(invocation, directories, addresses, earlier, completed))
        content = {"starts": list(map(asdict, records))}
        write_json(store.studies_directory / f"{title}.json", content, INVOCATION_FORMAT_VERSION)


def read_invocation_records(store: ResultStore, title: str) -> list[InvocationRecord]:
    """Return the recorded invocations of the study `title`, oldest first."""
    if not (path := store.studies_directory / f"{title}.json").exists():
        return []
    content = format_1.upgrade_study_file(read_json(path, INVOCATION_FORMAT_VERSION))
    return [InvocationRecord(Invocation(**fields.pop("start")), **fields) for fields in content["starts"]]


def list_study_titles(store: ResultStore) -> list[str]:
    return sorted(path.stem for path in store.studies_directory.glob("*.json"))


def list_recorded_addresses(records: list[InvocationRecord]) -> list[str]:
    """Return each address that `records` have ever referenced, once, with the most recently referenced last."""
    addresses = [address for record in records for address in record.earlier + record.named]
    return list(dict.fromkeys(reversed(addresses)))[::-1]


def read_address_history(plan: Plan) -> list[str]:
    """Return the study's recorded addresses, oldest first. Those from the plan's working directory count as newest."""
    records = read_invocation_records(plan.store, plan.study.title)
    records.sort(key=lambda record: record.find_working_directory(plan.store) == plan.working_directory)
    return list_recorded_addresses(records)


def list_working_directory_addresses(plan: Plan) -> set[str]:
    """Return the study's recorded addresses, but only of invocations from the plan's working directory."""
    records = read_invocation_records(plan.store, plan.study.title)
    records = [record for record in records if record.find_working_directory(plan.store) == plan.working_directory]
    return set(list_recorded_addresses(records))
