"""All code that computes a result is in its identity."""

import pkgutil
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from vqaflow.config.files import PACKAGE_DIRECTORY
from vqaflow.engine import job
from vqaflow.engine.codebase import SourceModule
from vqaflow.engine.version_lock import VersionLock
from vqaflow.planning.registry import ComponentRegistry

from tests.stored import cases
from tests.support import studies

TOOL_ID = 4


@pytest.fixture
def executed_modules(monkeypatch):
    """By result name, the package's modules whose functions start, in any thread, while the result is computed."""
    modules_by_result, result_stack = defaultdict(set), []

    def record_function_start(code, _):
        if result_stack and code.co_filename.startswith(str(PACKAGE_DIRECTORY)) and code.co_name != "<module>":
            relative_path = Path(code.co_filename).relative_to(PACKAGE_DIRECTORY.parent).as_posix()
            modules_by_result[result_stack[-1]].add(SourceModule.derive_module_name(relative_path))
        return sys.monitoring.DISABLE

    def resolve_traced_function(name):
        def run_traced(stage, output):
            result_stack.append(output.path.parent.name)
            sys.monitoring.restart_events()
            pkgutil.resolve_name(name)(stage, output)
            result_stack.pop()

        return run_traced

    monkeypatch.setattr(job, "pkgutil", SimpleNamespace(resolve_name=resolve_traced_function))
    sys.monitoring.use_tool_id(TOOL_ID, "identity")
    sys.monitoring.register_callback(TOOL_ID, sys.monitoring.events.PY_START, record_function_start)
    sys.monitoring.set_events(TOOL_ID, sys.monitoring.events.PY_START)
    yield modules_by_result
    sys.monitoring.free_tool_id(TOOL_ID)


def test_every_module_that_runs_for_a_result_is_in_its_identity(executed_modules, monkeypatch):
    # With no digest in the lock, an identity lists every module that it covers.
    empty_lock = VersionLock(VersionLock.read(PACKAGE_DIRECTORY).versions, {})
    monkeypatch.setattr(VersionLock, "read", lambda package: empty_lock)
    monkeypatch.setattr(ComponentRegistry, "is_component_edited", lambda *_: False)
    results, compute_results = [], studies.compute_results

    def record_and_compute_results(plan, pending):
        results.extend(pending)
        compute_results(plan, pending)

    monkeypatch.setattr(studies, "compute_results", record_and_compute_results)
    cases.compute_case_outputs()

    modules = ComponentRegistry().code.modules
    excluded = {name for name, module in modules.items() if "\n__identity__ = False" in module.source}
    excluded.add("vqaflow.engine.user_code")  # its import hook is called for every library's import
    uncovered = set()
    for result in (result for result in results if result.stage.unit):
        # A dependency that is not in the identity does a part of this result's work.
        delegates = [dependency for dependency in result.dependencies if dependency not in result.ancestors_and_self]
        executed = set().union(*(executed_modules[part.directory.path.name] for part in (result, *delegates)))
        codes = (ancestor.identity.code for ancestor in result.ancestors_and_self)
        covered = {name for code in codes for digests in code.values() for name in digests}
        uncovered |= {(result.stage.unit, name) for name in executed - covered - excluded}
    assert {"vqaflow.training.phases", "vqaflow.models.mcan"} <= set().union(*executed_modules.values())
    assert sorted(uncovered) == []
    # `vqaflow keep` treats two results with the same config digest as two builds of one result.
    digests_and_types = {(result.identity.config_digest, type(result.stage)) for result in results}
    assert len(digests_and_types) == len(dict(digests_and_types))
