"""`make lock`: update the digests in lock.json if every unit still reproduces its stored outputs.

With --check, only report whether the lock is outdated. `cases` is imported lazily, so that this needs no torch.
"""

import ast
import json
import sys
from pathlib import Path

from vqaflow.config.components import COMPONENT_PACKAGES
from vqaflow.config.files import PACKAGE_DIRECTORY
from vqaflow.engine import syntax
from vqaflow.engine.stage import iter_stage_types
from vqaflow.engine.version_lock import LIBRARY_UNIT, LOCK_FILE_NAME, VersionLock
from vqaflow.io.fingerprints import hash_json
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.stages import data, features, runs

OUTPUTS_PATH = Path(__file__).with_name("outputs.json")
CHANGELOG_PATH = Path(__file__).parents[2] / "CHANGELOG.md"
DETECTORS = ["detectron2", "visual_genome"]


def build_current_lock(registry):
    """Return the lock for the current source code, with the versions in `registry.lock` and 1 for a new unit."""
    versioned_modules = {module.__name__ for module in (data, features, runs)}
    # User-defined code may import the API, which no built-in unit does.
    units, digests = [LIBRARY_UNIT], registry.code.compute_module_digests(["vqaflow.api"])
    for stage_type in iter_stage_types():
        if stage_type.unit and stage_type.__module__ in versioned_modules:
            units.append(f"stage {stage_type.unit}")
            digests |= registry.compute_stage_digests(stage_type)
    for component_type in COMPONENT_PACKAGES:
        for name, module in registry.find_built_in_modules(component_type).items():
            if f"class {component_type}" in module.source:
                units.append(f"{component_type.lower()} {name}")
                digests |= registry.code.compute_module_digests([module.name])
    return VersionLock({unit: registry.lock.versions.get(unit, 1) for unit in units}, digests)


def compute_unit_outputs(registry):
    from tests.stored.cases import compute_case_outputs

    return compute_case_outputs() | {f"extractor {name}": summarise_detector(registry, name) for name in DETECTORS}


def summarise_detector(registry, name):
    """Return the entry for the extractor `name`. It cannot run here, so its output is a digest of its code.

    The digest omits import statements, so that moving an imported module does not change it.
    """
    modules = (registry.get_module("Extractor", extractor) for extractor in (name, "faster_rcnn"))
    trees = (syntax.strip_nonfunctional_code(module.parse(), lambda _: False) for module in modules)
    body = [node for tree in trees for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
    versions = {f"extractor {name}": str(registry.lock.versions[f"extractor {name}"])}
    digest = hash_json(syntax.serialize_syntax_tree(body))[:16]
    return {"versions": versions, "recipe": None, "outputs": {"code": digest}}


def find_lock_errors(expected, actual, lock):
    """List unversioned changes from `expected` to `actual`, and units of `lock` with no case or changelog entry."""
    from tests.stored.cases import is_within_tolerance

    errors = []
    for key, old in expected.items():
        new = actual.get(key)
        if new is None or old["recipe"] != new["recipe"]:
            errors.append(
                f"{key} is missing, or has other settings. Mark a new setting with its previously implicit value. "
                f"If the change is intended, delete its line from {OUTPUTS_PATH.name}."
            )
        elif old["versions"] == new["versions"] and not is_within_tolerance(old["outputs"], new["outputs"]):
            units = ", ".join(new["versions"])
            errors.append(f"{key} has different outputs, but none of these units has a new version: {units}.")
    covered_units = {unit for entry in actual.values() for unit in entry["versions"]}
    errors += [f"No stored case runs {unit}." for unit in lock.versions.keys() - covered_units]
    for unit, version in lock.versions.items():
        if version > 1 and f"`{unit}` {version}" not in CHANGELOG_PATH.read_text("utf-8"):
            errors.append(f"CHANGELOG.md should say what runs again under `{unit}` {version}.")
    return errors


def update_lock(registry):
    from tests.stored.cases import is_within_tolerance

    old, new = registry.lock, build_current_lock(registry)
    VersionLock(new.versions, old.digests).write(PACKAGE_DIRECTORY)  # a new unit needs its version before it runs
    expected, actual = json.loads(OUTPUTS_PATH.read_text()), compute_unit_outputs(ComponentRegistry())
    if errors := find_lock_errors(expected, actual, new):
        fix = f"Undo the change, or raise the version of the changed unit in {PACKAGE_DIRECTORY / LOCK_FILE_NAME}."
        sys.exit("\n".join([*errors, f"The lock was not updated. {fix}"]))
    # An entry within tolerance keeps its stored values, so that small drifts cannot accumulate undetected.
    entries = actual | {key: expected[key] for key in actual if is_within_tolerance(expected.get(key), actual[key])}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    OUTPUTS_PATH.write_text(f"{{\n{lines}\n}}\n")
    new.write(PACKAGE_DIRECTORY)
    print(f"{len(actual)} stored outputs match. {len(new.digests.items() - old.digests.items())} digests updated.")


def check_lock(registry):
    old, new = registry.lock, build_current_lock(registry)
    if old != new:
        changed = {name for name, _ in (old.digests | old.versions).items() ^ (new.digests | new.versions).items()}
        sys.exit(f"The lock is outdated for {', '.join(sorted(changed))}. Run `make lock`.")


if __name__ == "__main__":
    (check_lock if sys.argv[1:] == ["--check"] else update_lock)(ComponentRegistry())
