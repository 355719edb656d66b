"""The interface between vqaflow and Snakemake: the callbacks of the job rules, and access to Snakemake's internals."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import psutil
from snakemake.api import DAGApi
from snakemake.scheduling.job_scheduler import JobScheduler
from snakemake.settings.types import DAGSettings
from snakemake_interface_common.exceptions import WorkflowError

from vqaflow.engine.launch import Job, Launch
from vqaflow.engine.store import ResultStore
from vqaflow.errors import UserError

Wildcards = Any
InputFunction = Callable[[Wildcards], list[str]]

SNAKEMAKE_PACKAGES = ("snakemake", "snakemake-executor-plugin-slurm")


class SnakemakeBridge:
    """The rules' callbacks inside a cluster job, where Snakemake parses the Snakefile again and there is no plan.

    All values come from the job's stored spec. No rule has inputs, because Snakemake would run their jobs again.
    """

    def __init__(self, store: ResultStore) -> None:
        self.store = store
        self.product_files: list[str] = []
        self.study_page_files: list[str] = []
        launch = Launch(store, "{launch}")  # Snakemake fills in the wildcards, and each rule's <rule> path variable
        self.marker_pattern = str(store.to_display_path(launch.get_done_marker_path("<rule>", "{job}")))
        self.log_pattern = str(store.to_display_path(launch.get_log_link_path("<rule>", "{job}")))

    def get_job(self, wildcards: Wildcards) -> Job:
        return Launch(self.store, wildcards.launch).read_job(wildcards.job)

    def build_job_command(self, wildcards: Wildcards, python: str = sys.executable) -> list[str]:
        return [python, *Launch(self.store, wildcards.launch).build_job_arguments(self.get_job(wildcards))]

    def build_conda_job_command(self, wildcards: Wildcards) -> list[str]:
        return self.build_job_command(wildcards, "python")  # the rule's conda environment is first on PATH

    def get_thread_count(self, wildcards: Wildcards) -> int:
        return self.get_job(wildcards).resource_request.thread_count

    def get_memory_mb(self, wildcards: Wildcards, attempt: int) -> int:
        """Return the job's memory request, which grows by half of the estimate with each retry."""
        return self.get_job(wildcards).resource_request.memory_mb * (attempt + 1) // 2

    def get_runtime_minutes(self, wildcards: Wildcards, attempt: int) -> int:
        return self.get_job(wildcards).compute_time_limit_minutes(attempt)

    def should_run_on_login_node(self, rule: str) -> bool:
        """Return False: a cluster job runs only its own rule, which the main process has decided to submit."""
        return False

    def select_inputs(self, *input_names: str) -> InputFunction:
        """Return a Snakemake input function that lists no files. `MainProcessBridge` lists those of `input_names`."""
        return lambda _: []

    def list_products_by_suffix(self, suffix: str) -> list[str]:
        return [file for file in self.product_files if file.endswith(suffix)]

    def list_repair_targets(self, _: Wildcards) -> list[str]:
        """Return no files. `MainProcessBridge` returns those of the corrupt results that are cheap to rebuild."""
        return []


def find_dag_settings() -> DAGSettings:
    """Return the command line's targets and force options from the call stack, or defaults without a DAG (--lint)."""
    # Snakemake passes them to the workflow only after it has parsed the Snakefile, when the rules are already defined.
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), DAGApi):
        frame = frame.f_back
    return frame.f_locals["self"].dag_settings if frame else DAGSettings()


def verify_dag_settings(workflow: Any, dag_settings: DAGSettings) -> None:
    """Raise unless `dag_settings`, the result of `find_dag_settings`, is the object that `workflow` uses."""
    if workflow.dag_settings is not dag_settings:
        raise _create_version_error("the targets and --forcerun could not be read from DAGApi")


def forward_stop_signal() -> None:
    """Patch Snakemake to forward SIGTERM to the job's runner, which saves a checkpoint on preemption or scancel."""
    # Under proctrack/cgroup, Slurm signals only a step's first process. That is Snakemake, which waits for its job.
    require_attributes(JobScheduler, "exit_gracefully")
    exit_gracefully = JobScheduler.exit_gracefully

    def handle_sigterm(scheduler: JobScheduler, *arguments: object) -> None:
        for process in psutil.Process().children(recursive=True):
            # Skip the runner's parent shell: if it exits, the step ends and Slurm kills the remaining processes.
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(argument.endswith(".pyz") for argument in process.cmdline()[1:2]):
                    process.terminate()
        exit_gracefully(scheduler, *arguments)

    JobScheduler.exit_gracefully = handle_sigterm


def require_attributes(snakemake_object: object, *names: str) -> None:
    for name in names:
        if not hasattr(snakemake_object, name):
            raise _create_version_error(f"{type(snakemake_object).__name__} has no attribute {name}")


@contextlib.contextmanager
def convert_user_errors() -> Iterator[None]:
    """Re-raise a `UserError` or an `OSError` as a `WorkflowError`, which Snakemake prints without a traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        raise WorkflowError(str(error)) from None


def _create_version_error(cause: str) -> WorkflowError:
    installed = " and ".join(f"{package} {metadata.version(package)}" for package in SNAKEMAKE_PACKAGES)
    required = [repr(spec) for spec in metadata.requires("vqaflow") or [] if spec.startswith(SNAKEMAKE_PACKAGES)]
    return WorkflowError(f"vqaflow cannot use {installed}: {cause}. Run: pip install {' '.join(required)}")
