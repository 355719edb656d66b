"""Notices and errors that are reported before any job starts: about the plan, the store and the machine."""

import os
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import Any

from vqaflow.engine.graph import Result
from vqaflow.engine.stage import ExternalSource, list_external_sources
from vqaflow.engine.store import UNREADABLE_MESSAGE
from vqaflow.errors import format_count, format_list
from vqaflow.gpu.driver import CONDA_CUDA_VERSION, CudaDriver, format_conda_cuda_fix, get_torch_cuda_major
from vqaflow.io.filesystem import find_existing_ancestor, find_file_locking_error
from vqaflow.maintenance.reuse import find_reusable_results
from vqaflow.planning.feature_stages import CONDA_RULE_BY_RULE
from vqaflow.planning.plan import Plan
from vqaflow.planning.source_catalog import REGION_RANGE_BY_RELEASE
from vqaflow.scheduler.slurm import AllocationTracker
from vqaflow.stages.data import DownloadStage
from vqaflow.stages.features import FetchImagesStage, ScoreHintsStage

FIXED_REGION_COUNT = REGION_RANGE_BY_RELEASE["fixed"][0]
DETECT_RULE = CONDA_RULE_BY_RULE["extract"]
CONDA_ENVIRONMENT_FILE = "detectron2.yaml"


class ExecutionEnvironment:
    """The machine or cluster, and the Snakemake options, with which `pending_results` would be computed."""

    def __init__(self, workflow: Any, plan: Plan, pending_results: list[Result]) -> None:
        self.workflow, self.plan, self.pending_results = workflow, plan, pending_results
        self.is_conda_enabled = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)
        self.uses_conda_detector = self.is_conda_enabled and DETECT_RULE in {result.rule for result in pending_results}
        self._needs_cuda_build = self.uses_conda_detector and plan.study.device != "cpu" and self._has_gpu_resource()

    def select_conda_build(self) -> None:
        """Make conda choose torch's CUDA build if detectron2's jobs get a GPU, although a login node has no driver."""
        if self._needs_cuda_build:
            os.environ.setdefault("CONDA_OVERRIDE_CUDA", CONDA_CUDA_VERSION)

    def install_executor(self, allocations: AllocationTracker | None = None) -> None:
        """Install vqaflow's job tracking if the executor is Slurm."""
        if self.workflow.executor_plugin.name == "slurm":
            from vqaflow.scheduler import executor  # imported late, because importing the plugin queries Slurm

            executor.install_slurm_executor(self.workflow, allocations)

    def list_errors(self) -> list[str]:
        """Return a message for each problem that would make a job fail."""
        errors: list[str | None] = [*list_blocking_errors(self.plan, self.pending_results, self.is_conda_enabled)]
        errors.append(find_file_locking_error(self.plan.store.directory))
        # The executor and the conda environments are unknown until the workflow starts.
        if self.workflow.executor_plugin is not None:
            errors += [self._find_conda_build_error(), self._find_local_gpu_error()]
        return list(filter(None, errors))

    def _has_gpu_resource(self) -> bool:
        """Return whether the profile gives detectron2's jobs a GPU. The executor is unknown at parse time."""
        settings = self.workflow.resource_settings
        names = {*settings.overwrite_resources.get(DETECT_RULE, ()), *(settings.default_resources or ())}
        return bool(names & {"gpu", "gres"})

    def _find_conda_build_error(self) -> str | None:
        """Return an error message if Snakemake would reuse a conda environment with CPU-only torch for GPU jobs."""
        for environment in self.workflow.dag.conda_envs.values() if self._needs_cuda_build else ():
            is_detectron2 = environment.file and environment.file.get_filename() == CONDA_ENVIRONMENT_FILE
            if is_detectron2 and any(Path(environment.address).glob("conda-meta/pytorch-*-cpu_*.json")):
                return (
                    "detectron2's environment has a CPU build of torch, but its jobs get a GPU. "
                    f"{format_conda_cuda_fix(str(Path(environment.address).absolute()))}, or set `device: cpu`."
                )
        return None

    def _find_local_gpu_error(self) -> str | None:
        """Return an error message if torch does not support the local driver or GPUs. Cluster GPUs are not visible."""
        device = self.plan.study.device
        stages = (result.stage for result in self.pending_results if result.rule != DETECT_RULE)
        if device == "cpu" or not self.workflow.local_exec or not any(hasattr(stage, "device") for stage in stages):
            return None
        if not ((driver := CudaDriver.find()) and (gpus := driver.list_gpus()) and (cuda := get_torch_cuda_major())):
            return None
        if (driver_error := driver.describe_incompatibility(cuda)) and device == "auto":
            print(f"This study runs on the CPU. {driver_error}", file=sys.stderr)
            return None
        gpu_errors = [gpu.describe_incompatibility(cuda) for gpu in gpus]
        return driver_error or (gpu_errors[0] if all(gpu_errors) else None)


def list_startup_notices(plan: Plan) -> list[str]:
    """Return the planner's notices and those about pending downloads, followed by `list_store_notices`."""
    stages = [result.stage for result in plan.list_pending_results()]
    notices = list(plan.context.notices) if stages else []
    if size_by_name := {stage.path.name: stage.size for stage in stages if isinstance(stage, DownloadStage)}:
        megabytes = sum(size_by_name.values()) / 1e6
        notices.append(f"{megabytes:,.0f} MB will be downloaded to {plan.study.data_dir}: {', '.join(size_by_name)}.")
    for stage in stages:
        if isinstance(stage, FetchImagesStage) and not (stage.images or stage.official):
            notices.append(f"The subset's images, about 0.16 MB each, will be downloaded to {stage.cache}.")
    return notices + list_store_notices(plan)


def list_store_notices(plan: Plan) -> list[str]:
    """Return notices about corrupt results, and about expensive results that `vqaflow keep` could reuse."""
    pending, state = plan.list_pending_results(), plan.store_state
    notices = [_describe_corruption(plan, result, result in pending) for result in state.corrupt_results]
    expensive = {result for result in pending if result.stage.is_expensive} - state.forced_results
    if expensive and (reusable := expensive & {match.result for match in find_reusable_results(plan)}):
        notices.append(
            f"{format_count(len(reusable), 'expensive result')} would be recomputed, although finished results differ "
            "from them only in code. If the code change does not affect them, `vqaflow keep` takes those over."
        )
    return notices


def describe_overruns(results: list[Result]) -> list[str]:
    """Return one notice that `results`, which save no checkpoint, may exceed the time limit. [] if there are none."""
    if not results:
        return []
    minutes = max(result.estimate.total_seconds for result in results) / 60
    return [
        f"{format_count(len(results), 'step')} that cannot resume may exceed the time limit, with an estimate of up to "
        f"{minutes:,.0f} minutes: {format_list([result.address for result in results], 2)}. "
        "If one ends as TIMEOUT, raise job_hours or choose a partition with a longer limit."
    ]


def list_blocking_errors(plan: Plan, pending_results: list[Result], is_conda_enabled: bool) -> list[str]:
    """Return a message for each problem with the store, the data or detectron2 that blocks `pending_results`."""
    rules = {result.rule for result in pending_results}
    corrupt_results = (result for result in pending_results if result in plan.store_state.corrupt_results)
    errors = [_describe_corruption(plan, result, True) for result in corrupt_results if result.stage.is_expensive]
    has_conda = is_conda_enabled and (shutil.which("conda") or "CONDA_EXE" in os.environ)
    if rules & set(CONDA_RULE_BY_RULE.values()) and not has_conda:
        errors.append(
            "This study needs detectron2, which is not installed and not on PyPI. Either install conda "
            "(Miniforge) and add `--sdm conda`, or install detectron2 into this environment, or set "
            "`features: detr`, which needs no further package."
        )
    if "download" in rules and not os.access(find_existing_ancestor(plan.study.data_dir), os.W_OK):
        errors.append(f"{plan.study.data_dir} lacks files and is read-only. Set data_dir to a directory that has them.")
    sources = (source for result in pending_results for source in list_external_sources(result.stage))
    if missing_paths := dict.fromkeys(source.path for source in sources if source.is_missing and not source.optional):
        errors.append(
            f"{format_list(missing_paths)} must be read again, but no longer exists. "
            "Restore it, configure other files, or set another data_dir."
        )
    extractors = [(run.features, run.config.extractor) for run in plan.run_planner.run_by_scores.values()]
    releases = {features: extractor.settings.get("visual_genome") for features, extractor in extractors if extractor}
    hint_stages = (result.stage for result in pending_results if isinstance(result.stage, ScoreHintsStage))
    hint_errors = (_find_hint_error(stage, releases.get(stage.features)) for stage in hint_stages)
    return errors + list(dict.fromkeys(filter(None, hint_errors)))


def _describe_corruption(plan: Plan, result: Result, is_needed: bool) -> str:
    corruption = plan.store_state.corrupt_results[result]
    message = f"{plan.store.to_display_path(corruption.path)} {corruption.message}."
    if not result.stage.is_expensive:
        return f"{message} It will be recomputed{'' if is_needed else ' when it is next needed'}."
    if corruption.message == UNREADABLE_MESSAGE:
        message += " If the result's other files are intact, `vqaflow keep` writes it anew."
    directory, rule = plan.store.to_display_path(result.directory.path), result.stage.rule
    return f"{message} Restore it from a copy, or delete {directory} and run `snakemake {rule}` to recompute it."


def _find_hint_error(stage: ScoreHintsStage, release: str | None) -> str | None:
    """Return an error message if pickled hints do not fit the features, whose `release` is "fixed" or "adaptive"."""
    hints = stage.hints
    if not isinstance(hints, ExternalSource) or hints.is_missing or hints.path.suffix.lower() != ".pkl":
        return None
    fix = "Import the features that it was made for"
    if not stage.imported:
        cause = "this study extracts regions of its own"
    elif release == "adaptive" and _read_score_counts(hints.path, hints.identity) == {FIXED_REGION_COUNT}:
        cause = f"it has {FIXED_REGION_COUNT} scores a question where the adaptive features have 10 to 100"
        fix = "Put trainval_36.zip in data_dir and set `extractors.bottom_up.prefer: fixed`"
    elif release == "fixed" and _read_score_counts(hints.path, hints.identity) - {FIXED_REGION_COUNT}:
        cause = f"it was not made for the features with {FIXED_REGION_COUNT} an image"
    else:
        return None
    return f"{hints.configured_path} scores regions by their index, and {cause}. {fix}, or give the hints as boxes."


@cache
def _read_score_counts(hints_path: Path, identity: str) -> set[int]:
    """Return the distinct numbers of scores per question. `identity` invalidates the cache if the file changes."""
    import numpy as np

    from vqaflow.io.archives import load_pickled_dict

    return {np.size(scores) for scores in load_pickled_dict(hints_path).values()}
