"""lock.json: the behaviour version of each built-in unit, and the module digests at which it was last verified."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from vqaflow.io.files import write_text

LOCK_FILE_NAME = "lock.json"
VERSION_KEY = "version"
LIBRARY_UNIT = "library"  # the unit for the package's modules that user-defined code imports

# The code in an identity. For each unit: its version, and the digest of each module that differs from the lock.
DigestsByUnit = dict[str, dict[str, str]]


@dataclass(frozen=True)
class VersionLock:
    versions: dict[str, int]  # by unit
    digests: dict[str, str]  # by module

    @classmethod
    def read(cls, package_directory: Path) -> "VersionLock":
        return cls(**json.loads((package_directory / LOCK_FILE_NAME).read_bytes()))

    def write(self, package_directory: Path) -> None:
        write_text(package_directory / LOCK_FILE_NAME, json.dumps(asdict(self), indent=1, sort_keys=True) + "\n")

    def compute_unit_identity(self, unit: str, digests: dict[str, str]) -> DigestsByUnit:
        """Return the version of `unit` and the `digests` that differ from the lock, or all if it has no version."""
        if unit not in self.versions:
            return {unit: digests}
        edited = {module: digest for module, digest in digests.items() if self.digests.get(module) != digest}
        return {unit: {VERSION_KEY: str(self.versions[unit]), **edited}}


def merge_units(codes: Iterable[DigestsByUnit]) -> DigestsByUnit:
    """Return the union of `codes`, in which each unit has the module digests that it has in any of them."""
    merged: DigestsByUnit = {}
    for code in codes:
        for unit, digests in code.items():
            merged[unit] = merged.get(unit, {}) | digests
    return merged


def build_code_state(results: Iterable[tuple[str, DigestsByUnit]]) -> DigestsByUnit:
    """Join the code of `results`, which are pairs of address and code, into one state that can be compared.

    Stage units and the library cover different modules in different results, so their keys get a "/context" suffix.
    Otherwise a module that one result does not import would appear to be unedited.
    """
    state: DigestsByUnit = {}
    for address, code in results:
        user_units = ", ".join(sorted(unit for unit, digests in code.items() if VERSION_KEY not in digests))
        rule = address.partition("/")[0]
        for unit, digests in code.items():
            context = user_units if unit == LIBRARY_UNIT else rule if unit.startswith("stage ") else ""
            state[f"{unit}/{context}" if context else unit] = digests
    return state


def has_new_version(before: DigestsByUnit, after: DigestsByUnit) -> bool:
    """Return whether a unit in `after` has another version in `before`, where a missing version counts as 1."""
    versions = {unit: digests[VERSION_KEY] for unit, digests in after.items() if VERSION_KEY in digests}
    return any(before.get(unit, {}).get(VERSION_KEY, "1") != version for unit, version in versions.items())


def describe_code_changes(before: DigestsByUnit, after: DigestsByUnit) -> list[str]:
    """Describe each version and module that differs within the units that `before` and `after` have in common."""
    changes = []
    for unit in sorted(before.keys() & after.keys()):
        old, new = before[unit], after[unit]
        for key in sorted(key for key in old | new if old.get(key) != new.get(key)):
            if key == VERSION_KEY:
                changes.append(f"{unit.partition('/')[0]} (version {old.get(key)} → {new.get(key)})")
            else:
                changes.append(f"the code of {key.removesuffix('.__own__')}")
    return list(dict.fromkeys(changes))
