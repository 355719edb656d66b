"""The dependency graph of a study's results, each at an address that ends in its identity digest."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import ClassVar

from vqaflow.engine.identity import DIGEST_LENGTH, Identity, compute_identity
from vqaflow.engine.record import Record
from vqaflow.engine.stage import (
    ExternalSource,
    ResultDirectory,
    ResultFile,
    Stage,
    iter_stage_inputs,
    list_input_directories,
)
from vqaflow.engine.store import ResultStore, inspect_result
from vqaflow.engine.version_lock import DigestsByUnit, merge_units


@dataclass(frozen=True)
class ResourceRequest:
    STARTUP_MINUTES: ClassVar[int] = 10

    memory_mb: int
    working_seconds: float
    thread_count: int = 1
    loading_seconds: float = 0  # spent once per job, not once per result
    disk_mb: float = 0
    timing_keys: tuple[str, ...] = ()  # most specific first; results with a common key run at a comparable speed
    measured_hardware: str | None = None  # set if the times are measurements, not defaults

    @classmethod
    def combine_sequential(cls, requests: Iterable["ResourceRequest"]) -> "ResourceRequest":
        """Return the resources of one job that serves `requests` one after another."""
        requests = list(requests)
        return cls(
            max((request.memory_mb for request in requests), default=0),
            sum(request.working_seconds for request in requests),
            max((request.thread_count for request in requests), default=1),
            max((request.loading_seconds for request in requests), default=0),
            sum(request.disk_mb for request in requests),
        )

    @property
    def total_seconds(self) -> float:
        """The loading and working time, excluding `STARTUP_MINUTES`."""
        return self.loading_seconds + self.working_seconds

    @property
    def time_limit_minutes(self) -> int:
        return self.STARTUP_MINUTES + math.ceil(self.total_seconds / 60)


@dataclass(eq=False)
class Result:
    """A node of the graph: the planned output of one stage, which may not have been built yet."""

    stage: Stage
    label: str
    identity: Identity
    directory: ResultDirectory
    resource_request: ResourceRequest
    rule: str  # the Snakemake rule; differs from `stage.rule` if the job runs in another environment
    dependencies: list["Result"]
    identity_inputs: list["Result | ExternalSource"]
    estimate: ResourceRequest = field(init=False)  # `resource_request`, with measured speeds once jobs are planned

    def __post_init__(self) -> None:
        self.estimate = self.resource_request

    @property
    def address(self) -> str:
        return self.directory.address

    @cached_property
    def ancestors_and_self(self) -> list["Result"]:
        """The results among the transitive `identity_inputs`, and this result, in topological order."""
        parents = (parent for parent in self.identity_inputs if isinstance(parent, Result))
        return [*dict.fromkeys(ancestor for parent in parents for ancestor in parent.ancestors_and_self), self]

    @cached_property
    def source_digests(self) -> dict[str, str]:
        """The digests of the external sources among the transitive `identity_inputs`, by file name."""
        digests: dict[str, str] = {}
        for parent in self.identity_inputs:
            if isinstance(parent, ExternalSource):
                digests[parent.path.name] = parent.identity[:DIGEST_LENGTH]
            else:
                digests |= parent.source_digests
        return digests


class ResultGraph:
    """Collects results in topological order. Stages with equal identities share one result."""

    def __init__(self, store: ResultStore, get_stage_code: Callable[[Stage], DigestsByUnit]) -> None:
        self.store, self._get_stage_code = store, get_stage_code
        self._result_by_digest: dict[str, Result] = {}
        self._get_stored_addresses = cache(self._scan_addresses_by_result_digest)

    @property
    def results(self) -> list[Result]:
        return list(self._result_by_digest.values())

    def __getitem__(self, output: ResultDirectory | ResultFile) -> Result:
        directory = output.directory if isinstance(output, ResultFile) else output
        return self._result_by_digest[directory.path.name[-DIGEST_LENGTH:]]

    def add_stage[Out: ResultDirectory](
        self, stage: Stage[Out], label: str, resource_request: ResourceRequest, rule: str | None = None
    ) -> Out:
        """Add the result of `stage` unless the graph has it, and return its directory for use as an input."""
        dependencies = [self[directory] for directory in list_input_directories(stage)]
        inputs = [value if isinstance(value, ExternalSource) else self[value] for value in iter_stage_inputs(stage)]
        # A dependency that is not in the identity does a part of this result's work, so its code must count here.
        delegated_code = (dependency.identity.code for dependency in dependencies if dependency not in inputs)
        code = merge_units([*delegated_code, self._get_stage_code(stage)])
        identity = compute_identity(stage, code, lambda directory: self[directory].identity)
        if identity.digest not in self._result_by_digest:
            keys = (f"{type(stage).__name__} {key}".strip() for key in resource_request.timing_keys or [""])
            request = replace(resource_request, timing_keys=tuple(keys))
            address = self._choose_address(stage.rule, label, identity.digest)
            output = stage.to_output_directory(self.store.get_result_directory(address).path)
            result = Result(stage, label, identity, output, request, rule or stage.rule, dependencies, inputs)
            self._result_by_digest[identity.digest] = result
        return stage.to_output_directory(self._result_by_digest[identity.digest].directory.path)

    def _choose_address(self, rule: str, label: str, digest: str) -> str:
        """Return the address for `digest`. A result that is stored under another label keeps its address."""
        default_address = f"{rule}/{re.sub(r'[^A-Za-z0-9_.]+', '-', label)[:100]}-{digest}"
        stored_addresses = self._get_stored_addresses(rule).get(digest, [])
        for address in stored_addresses if default_address not in stored_addresses else ():
            record = inspect_result(self.store.get_result_directory(address))
            if isinstance(record, Record) and record.address == address:  # a user's copy records another address
                return address
        return default_address

    def _scan_addresses_by_result_digest(self, rule: str) -> dict[str, list[str]]:
        addresses_by_digest: dict[str, list[str]] = {}
        for path in sorted(self.store.directory.glob(f"{rule}/*")):
            addresses_by_digest.setdefault(path.name[-DIGEST_LENGTH:], []).append(f"{rule}/{path.name}")
        return addresses_by_digest
