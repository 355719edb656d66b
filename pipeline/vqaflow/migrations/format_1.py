"""Reading the results of vqaflow 0.1 (format 1), mainly for `vqaflow keep` and `vqaflow prune`.

A format 1 record names its settings and inputs almost as the current stages do, so its config digest can be derived.
"""

import ast
import os
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from vqaflow.config.components import ComponentType
from vqaflow.engine.codebase import SourceModule
from vqaflow.engine.graph import ResultGraph
from vqaflow.engine.identity import SOURCE_DIGEST_PREFIX, compute_config_digest
from vqaflow.engine.keep import ReuseCandidate
from vqaflow.engine.record import Record, compute_file_manifest, deduplicate_lineage
from vqaflow.engine.stage import ResultDirectory
from vqaflow.engine.store import ResultStore, inspect_result
from vqaflow.engine.syntax import serialize_syntax_tree
from vqaflow.engine.version_lock import DigestsByUnit
from vqaflow.errors import CorruptFileError, format_list
from vqaflow.io.files import read_json
from vqaflow.io.fingerprints import hash_json
from vqaflow.stages.directories import FeatureDirectory, PredictionDirectory, RunDirectory
from vqaflow.stages.features import FetchHubModelStage

NON_MIGRATABLE_RULES = {"download", "extract", "score", "tabulate"}
SINGLE_FILE_RULES = {"features", "embed", "hints"}  # as an input, format 1 names the file and format 2 the directory
DIRECTORY_CLASS_BY_RULE: dict[str, type[ResultDirectory]] = {"train": RunDirectory, "predict": PredictionDirectory}
LEGACY_PACKAGES = {"Model": "vqaflow.models", "Objective": "vqaflow.objectives", "Extractor": "vqaflow.features"}
LEGACY_REUSE_REASON = "made by vqaflow 0.1"


class MissingRecordError(Exception):
    """An input of a format 1 result has neither a record nor a spec in the store."""


@dataclass
class LegacyResultReader:
    """Converts the format 1 results in the store of `graph` to reuse candidates."""

    graph: ResultGraph
    user_modules: dict[tuple[ComponentType, str], SourceModule]
    identity_by_digest: dict[str, str]  # each source file's current identity, by its SHA-256
    download_checksums: list[list[str]]  # the accepted SHA-256 values of each downloadable file

    def __post_init__(self) -> None:
        self.store = self.graph.store
        self._module_by_name = {
            f"{LEGACY_PACKAGES[component_type]}.{name}": module
            for (component_type, name), module in self.user_modules.items()
            if component_type in LEGACY_PACKAGES
        }
        self._get_module_digest = cache(lambda name: _compute_legacy_digest(self._module_by_name[name]))
        self._get_identity = cache(self._read_identity)
        self._get_config_digest = cache(self._compute_config_digest)
        self._get_code_digests = cache(self._collect_code_digests)
        self._get_migrated_record = cache(self._migrate_record)
        self._new_source_identities = self._map_source_identities()

    def list_reuse_candidates(self) -> list[ReuseCandidate]:
        """Return a candidate for each migratable format 1 result in the store, whether or not `graph` can reuse it."""
        candidates = []
        for directory in self.store.list_result_directories():
            record, address = inspect_result(directory), directory.address
            if not (isinstance(record, Record) and _is_migratable(record) and record.address == address):
                continue
            try:
                digest, code = self._get_config_digest(address), self._get_code_digests(address)
            except MissingRecordError:
                continue
            paths = {name: module.path for name, module in self._module_by_name.items() if name in code}
            edited = [path for name, path in paths.items() if code[name][name] != self._get_module_digest(name)]
            reason = LEGACY_REUSE_REASON + (f", before {format_list(edited)} was edited" if edited else "")
            read_record = partial(self._require_migrated_record, address)
            candidates.append(ReuseCandidate(directory, digest, code, code, record.finished, read_record, reason))
        return candidates

    def _map_source_identities(self) -> dict[str, str]:
        """Return the current identity of each source file, by each identity that format 1 may have given the file."""
        identities = dict(self.identity_by_digest)
        # Format 1 identifies a download that has no published checksum by its name and Git blob hash.
        for path in self.store.directory.glob("download/*/download.json"):
            settings = self._get_identity(ResultDirectory(path.parent).address)["settings"]
            if (checksum := read_json(path)["sha256"]) in self.identity_by_digest:
                identities[hash_json([Path(settings["path"]).name, settings["git_blob"]])] = identities[checksum]
        # It identifies any other download by the first of its accepted checksums.
        for checksums in self.download_checksums:
            for checksum in set(checksums) & self.identity_by_digest.keys():
                identities[checksums[0]] = identities[checksum]
        return identities

    def _read_identity(self, address: str) -> dict[str, Any]:
        """Return the settings, inputs and code of `address` from its record or, if it was deleted, from its spec."""
        spec_path = self.store.directory / "_specs" / f"{address}.json"
        for path in (self.store.get_result_directory(address).record_path, spec_path):
            try:
                content = read_json(path)
            except FileNotFoundError, CorruptFileError:
                continue
            return content.get("identity", content)
        raise MissingRecordError

    def _compute_config_digest(self, address: str) -> str:
        """Return the config digest that the current planner would give the format 1 result at `address`."""
        identity, rule = self._get_identity(address), address.partition("/")[0]
        config = dict(identity["settings"])
        for name, value in identity["inputs"].items():
            config["trained" if name == "run" else name] = self._migrate_input(value)
        for component in config.keys() & {"model", "extractor"}:
            settings = {key: value for key, value in config[component]["settings"].items() if value != "own file"}
            config[component] = {"name": config[component]["name"], "settings": settings}
        if rule == "weights":  # format 1 records no revision, so assume the one that is pinned now
            stages = (result.stage for result in self.graph.results)
            revisions = {stage.name: stage.revision for stage in stages if isinstance(stage, FetchHubModelStage)}
            config["revision"] = revisions.get(config["name"])
        if address.startswith("photos/vqa2"):  # COCO's official archives are no longer part of the identity
            official = {SOURCE_DIGEST_PREFIX + checksums[0] for checksums in self.download_checksums if checksums}
            config["images"] = [source for source in config["images"] if source not in official]
        return compute_config_digest(rule, {name: value for name, value in config.items() if value is not None})

    def _migrate_input(self, value: Any) -> Any:
        """Convert a format 1 input (a source digest, a path in the store, a list or None) for a config digest."""
        if not isinstance(value, str):
            return value and [self._migrate_input(item) for item in value]
        if value.startswith(SOURCE_DIGEST_PREFIX):
            identity = value.removeprefix(SOURCE_DIGEST_PREFIX)
            return SOURCE_DIGEST_PREFIX + self._new_source_identities.get(identity, identity)
        rule, name, *file_path = value.split("/")
        return "/".join([self._get_config_digest(f"{rule}/{name}"), *([] if rule in SINGLE_FILE_RULES else file_path)])

    def _list_input_addresses(self, address: str) -> list[str]:
        values = self._get_identity(address)["inputs"].values()
        paths = (path for value in values for path in (value if isinstance(value, list) else [value]))
        return ["/".join(path.split("/")[:2]) for path in paths if path and not path.startswith(SOURCE_DIGEST_PREFIX)]

    def _collect_code_digests(self, address: str) -> DigestsByUnit:
        """Return the code digests of the result at `address` and of all its direct and indirect inputs."""
        code = _convert_to_units(self._get_identity(address)["code"])
        for input_address in self._list_input_addresses(address):
            code = self._get_code_digests(input_address) | code
        return code

    def _require_migrated_record(self, address: str) -> Record:
        record = self._get_migrated_record(address)
        assert record
        return record

    def _migrate_record(self, address: str) -> Record | None:
        """Return the record of `address` in the current format, or None if that result is missing or corrupt."""
        directory_class = DIRECTORY_CLASS_BY_RULE.get(address.partition("/")[0], ResultDirectory)
        directory = directory_class(self.store.get_result_directory(address).path)
        if not isinstance(record := inspect_result(directory), Record):
            return None
        input_records = filter(None, map(self._get_migrated_record, self._list_input_addresses(address)))
        hardware = []
        if isinstance(directory, RunDirectory):  # "CPU, 2 threads, bfloat16" becomes "CPU, bfloat16"
            device, *_, dtype = read_json(directory.run_metadata)["device"].split(", ")
            hardware = [f"{device}, {dtype}"]
        lineage = deduplicate_lineage(origin for input_record in input_records for origin in input_record.full_lineage)
        manifest = compute_file_manifest(directory, record.files)
        digest, code = self._get_config_digest(address), _convert_to_units(record.code)
        return replace(record, **manifest, recipe=digest, code=code, hardware=hardware, lineage=lineage)


def mark_as_migrated(store: ResultStore, old_address: str, new_address: str) -> None:
    store.pins.set(f"carried/{old_address}", {"to": new_address})


def is_unmigrated_result(store: ResultStore, record: Record | None) -> bool:
    """Return whether `record` is of format 1, has not been migrated, and is not cheap to recompute."""
    if record is None or record.recipe or record.address.startswith(("tabulate/", "score/")):
        return False
    return not store.pins.get(f"carried/{record.address}")


def upgrade_study_file(content: dict[str, Any]) -> dict[str, Any]:
    """Return a study file's `content` in the current format. Format 1 stores only the latest invocation."""
    if "starts" in content:
        return content
    directory = content.pop("directory")  # absolute, and so wrong after a move
    is_working_directory = all(map(os.path.exists, content["start"]["configfiles"]))
    return {"starts": [content | {"directories": [str(Path.cwd()) if is_working_directory else directory]}]}


def upgrade_product_checksums(files: list[str] | dict[str, str | None]) -> dict[str, str | None]:
    """Return the checksum of each of a study's product `files`. Format 1 lists only names, which map to None."""
    return files if isinstance(files, dict) else dict.fromkeys(files)


def strip_store_file_name(features_input: str) -> str:
    """Return a run's `features_input` as a directory. Format 1 records the feature store's file instead."""
    return features_input.removesuffix(f"/{FeatureDirectory(Path()).store}")


def _is_migratable(record: Record) -> bool:
    return not record.recipe and record.address.partition("/")[0] not in NON_MIGRATABLE_RULES


def _compute_legacy_digest(module: SourceModule) -> str:
    """Return the format 1 digest of `module`: a hash of its syntax tree without docstrings and `pass`."""

    class DocstringRemover(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST | None:
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            return None if is_docstring or isinstance(node, ast.Pass) else self.generic_visit(node)

    return hash_json(serialize_syntax_tree(DocstringRemover().visit(module.parse())))[:16]


def _convert_to_units(digest_by_module: dict[str, Any]) -> DigestsByUnit:
    """Return `digest_by_module` with one unit per module, because format 1 has no units."""
    return {module: {module: digest} for module, digest in digest_by_module.items()}
