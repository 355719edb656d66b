"""The maximum time limit of each rule's jobs on this cluster. Slurm never starts a job that requests more."""

import contextlib
import getpass
import os
import re
from dataclasses import MISSING, dataclass
from functools import cache
from typing import Any

from snakemake.exceptions import WorkflowError
from snakemake.resources import Resource

from vqaflow.planning.jobs import TimeLimit
from vqaflow.scheduler import slurm
from vqaflow.scheduler.slurm import parse_slurm_duration

DEFAULT_QOS = "normal"


@dataclass(frozen=True)
class _SubmissionTarget:
    partitions: str | None
    account: str | None
    qos: str | None
    cluster: str | None


class TimeLimitResolver:
    def __init__(self, default_resources: Any, rule_resources: Any, qos: str | None) -> None:
        """Take Snakemake's parsed values of --default-resources, --set-resources and --slurm-qos, in that order."""
        self._default_resources, self._rule_resources, self._qos = default_resources, rule_resources or {}, qos
        self._query_max_minutes = cache(_query_max_minutes)

    def get_limit(self, rule: str) -> TimeLimit:
        overrides = _get_raw_resource_values(self._rule_resources.get(rule))
        resources = _get_raw_resource_values(self._default_resources) | overrides
        extra_qos = re.search(r"(?:--qos[= ]|-q )(\S+)", resources.get("slurm_extra", ""))
        target = _SubmissionTarget(
            resources.get("slurm_partition"),
            resources.get("slurm_account"),
            (extra_qos and extra_qos[1]) or self._qos or resources.get("qos") or os.environ.get("SBATCH_QOS"),
            resources.get("cluster") or resources.get("clusters") or resources.get("slurm_cluster"),
        )
        fixed_minutes = None
        if runtime := overrides.get("runtime"):
            with contextlib.suppress(WorkflowError):  # an expression, whose value depends on the job
                fixed_minutes = int(runtime if runtime.isdigit() else Resource("runtime", runtime).value or 0)
        return TimeLimit(self._query_max_minutes(target), fixed_minutes)


@dataclass(frozen=True)
class Profile:
    """The values of Snakemake's profiles that `vqaflow plan` uses: --configfile, --config and the time limits."""

    configfiles: list[str]
    assignments: list[str]
    time_limits: TimeLimitResolver


def load_profiles(names: list[str]) -> Profile:
    from snakemake.cli import parse_args  # imported late, because the import takes longer than planning

    _, options = parse_args([argument for name in names for argument in ("--profile", name)])
    qos = None if options.slurm_qos is MISSING else options.slurm_qos
    time_limits = TimeLimitResolver(options.default_resources, options.set_resources, qos)
    return Profile(options.configfile or [], options.config or [], time_limits)


def _get_raw_resource_values(resources: Any) -> dict[str, str]:
    return {name: str(resource.raw).strip("'\"") for name, resource in (resources or {}).items()}


def _query_max_minutes(target: _SubmissionTarget) -> int | None:
    """Return the lowest limit of the partitions, QOS and association of `target`. None without a limit or Slurm."""
    clusters = slurm.format_cluster_option([target.cluster] if target.cluster else [])
    lines = slurm.run_slurm_command("scontrol", *clusters, "--all", "--oneliner", "show", "partition") or []
    partitions = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines if line.startswith("PartitionName=")]
    if target.partitions:
        partitions = [fields for fields in partitions if fields["PartitionName"] in target.partitions.split(",")]
    else:
        partitions = [fields for fields in partitions if fields.get("Default") == "YES"]

    qos_limits = {name: parse_slurm_duration(limit) for name, limit in _query_accounting("qos", "format=Name,MaxWall")}
    association_limit, default_qos = _query_association(target)
    partition_qos_limits = [qos_limits.get(fields.get("QoS", "")) for fields in partitions]
    qos_limit = min(filter(None, [qos_limits.get(target.qos or default_qos), *partition_qos_limits]), default=None)
    limits = [parse_slurm_duration(fields.get("MaxTime", "")) for fields in partitions]
    limits.append(qos_limit or association_limit)  # a QOS limit overrides the association's limit
    return min((max(1, seconds // 60) for seconds in limits if seconds), default=None)


def _query_association(target: _SubmissionTarget) -> tuple[int | None, str]:
    """Return the MaxWall in seconds and the default QOS of the association that a job would use."""
    user = f"user={getpass.getuser()}"
    account = target.account or next((row[0] for row in _query_accounting("user", user, "format=DefaultAccount")), "")
    selection = [user, f"account={account}", *([f"cluster={target.cluster}"] if target.cluster else [])]
    rows = _query_accounting("association", *selection, "format=Partition,MaxWall,DefaultQOS,QOS")
    # An association for the job's partition takes precedence over an association for all partitions.
    for partition, max_wall, default_qos, allowed_qos in sorted(rows, reverse=True):
        if not partition or partition in (target.partitions or "").split(","):
            only_qos = allowed_qos if "," not in allowed_qos else None
            return parse_slurm_duration(max_wall), default_qos or only_qos or DEFAULT_QOS
    return None, DEFAULT_QOS


def _query_accounting(entity: str, *options: str) -> list[list[str]]:
    """Return the rows of `sacctmgr show` for `entity`, or none if the command fails."""
    lines = slurm.run_slurm_command("sacctmgr", "--noheader", "--parsable2", "show", entity, *options) or []
    return [line.split("|") for line in lines]
