"""Planning the studies that a command selects, from config files that are read exactly as Snakemake reads them."""

import contextlib
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.common.configfile import load_configfile
from snakemake.utils import update_config
from snakemake_interface_common.exceptions import WorkflowError

from vqaflow.config.files import find_config_file, get_results_directory, validate_yaml_file
from vqaflow.engine.store import ResultStore
from vqaflow.errors import UserError
from vqaflow.maintenance import invocations
from vqaflow.maintenance.invocations import Invocation, InvocationRecord
from vqaflow.maintenance.reuse import PlannedStudy, StudyInventory
from vqaflow.planning.plan import Plan


class StudySelection:
    """The study that `--configfile` names or, by default, every study that has run in the results directory."""

    def __init__(self, configfiles: list[str], assignments: list[str]) -> None:
        paths = configfiles or [str(find_config_file("config.yaml"))]
        self.invocation = Invocation.from_working_directory(paths, _parse_config_overrides(assignments))
        self.has_explicit_configfiles = bool(configfiles)

    @cached_property
    def store(self) -> ResultStore:
        return open_store(self.invocation)

    def plan_requested_study(self) -> PlannedStudy:
        return PlannedStudy(build_plan(self.invocation), self.invocation, Path.cwd())

    def plan_studies(self, only_latest: bool) -> list[PlannedStudy]:
        """Plan the selected studies, or exit if none can be planned. See `build_inventory` for `only_latest`."""
        if self.has_explicit_configfiles or not invocations.list_study_titles(self.store):
            # With no config file here, the default would be the packaged demo.
            if not (self.has_explicit_configfiles or Path("config/config.yaml").exists()):
                root = self.store.display_root
                raise UserError(f"No study has run in {root}. Go to its directory, or add --config results_dir=DIR.")
            return [self.plan_requested_study()]
        inventory = self.build_inventory(only_latest)
        if inventory.warnings:
            print(*inventory.warnings, sep="\n", file=sys.stderr)
        if not inventory.studies:
            sys.exit(1)
        return inventory.studies

    def build_inventory(self, only_latest: bool = False) -> StudyInventory:
        """Plan every recorded invocation or, if `only_latest`, each study's latest with this command's overrides."""
        store, inventory = self.store, StudyInventory(self.store)
        # A different spelling of the same results_dir would change the paths in the products.
        overrides = {key: value for key, value in self.invocation.overrides.items() if key != "results_dir"}
        for title in invocations.list_study_titles(store):
            records = invocations.read_invocation_records(store, title)
            local_records = [record for record in records if record.find_working_directory(store) == Path.cwd()]
            for record in (local_records or records)[-1:] if only_latest else records:
                inventory.latest_plan_addresses.update(record.named + record.completed)
                without_overrides = record.start.keep_only_directory_overrides()
                if not only_latest and without_overrides != record.start:
                    with contextlib.suppress(UserError, OSError):  # the study may be invalid without its overrides
                        inventory.studies.append(_replan_study(store, record, without_overrides))
                try:
                    invocation = record.start.merge_overrides(overrides if only_latest else {})
                    inventory.studies.append(_replan_study(store, record, invocation))
                except (UserError, OSError) as error:
                    inventory.unplannable_study_addresses.update(invocations.list_recorded_addresses(records))
                    inventory.warnings.append(f"{title} cannot be planned now, and keeps all its results: {error}")
        return inventory


def build_plan(invocation: Invocation, loaded_config: dict[str, Any] | None = None) -> Plan:
    """Plan the study of `invocation`. Pass the merged config as `loaded_config` if Snakemake has loaded it."""
    paths = [Path(name) for name in invocation.configfiles]
    if loaded_config is None:
        loaded_config = load_config(invocation)
    else:
        for path in paths:
            validate_yaml_file(path)
    return Plan(loaded_config, [path.parent for path in paths])


def load_config(invocation: Invocation) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for path in invocation.configfiles:
        validate_yaml_file(Path(path))
        try:
            update_config(config, load_configfile(path))
        except WorkflowError as error:
            raise UserError(f"{path}: {error}") from None
    update_config(config, invocation.overrides)
    return config


def open_store(invocation: Invocation) -> ResultStore:
    return ResultStore(get_results_directory(load_config(invocation)))


def _replan_study(store: ResultStore, record: InvocationRecord, invocation: Invocation) -> PlannedStudy:
    """Plan `invocation` from the current content of its config files, on `store` even if the store has moved."""
    if not (directory := record.find_working_directory(store)):
        raise UserError(f"{' or '.join(invocation.configfiles)} is no longer in {record.directories[-1]}.")
    with contextlib.chdir(directory):
        is_same_store = open_store(invocation).directory.resolve() == store.directory.resolve()
        overrides = {} if is_same_store else {"results_dir": str(store.directory.parent)}
        return PlannedStudy(build_plan(invocation.merge_overrides(overrides)), invocation, directory)


def _parse_config_overrides(assignments: list[str]) -> dict[str, Any]:
    if not assignments:
        return {}
    from snakemake.cli import parse_config  # imported late, because the import takes longer than planning

    try:
        return parse_config(assignments)
    except ValueError as error:
        raise UserError(str(error)) from None
