"""The part of `vqaflow check` that runs in the main Snakemake process. It plans the study exactly as a run does."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock
from snakemake_interface_common.exceptions import WorkflowError

from vqaflow.check import job
from vqaflow.check.job import CheckFinding, SharedDirectoryProbe
from vqaflow.engine.stage import list_external_sources
from vqaflow.errors import UserError
from vqaflow.io.files import write_text
from vqaflow.io.filesystem import find_existing_ancestor, find_file_locking_error
from vqaflow.maintenance.invocations import Invocation
from vqaflow.planning.feature_stages import needs_detectron2
from vqaflow.scheduler.preflight import DETECT_RULE, ExecutionEnvironment, list_blocking_errors
from vqaflow.scheduler.study_loading import build_plan
from vqaflow.stages.data import DownloadStage
from vqaflow.stages.features import ExtractShardStage, FetchImagesStage

SHARED_FILE_SYSTEM_FIX = "Put it on a file system that the compute nodes share, and may write to."


class CheckCoordinator:
    """Plans the study for `vqaflow check`, prepares the check job, and prints the findings."""

    def __init__(self, workflow: Any) -> None:
        self.workflow = workflow
        self.directory = job.CheckDirectory(Path(os.environ[job.CHECK_DIRECTORY_ENV_VAR]))
        self.has_passed = True
        try:
            invocation = Invocation.from_working_directory(workflow.configfiles, workflow.config_settings.config)
            self.plan = build_plan(invocation, workflow.config)
            self.pending_results = self.plan.list_pending_results()
            self.environment = ExecutionEnvironment(workflow, self.plan, self.pending_results)
            errors = list_blocking_errors(self.plan, self.pending_results, self.environment.is_conda_enabled)
        except (UserError, OSError) as error:
            self._fail_with_error("study", str(error))
        for message in errors:
            self._report_finding(CheckFinding("study", message, is_error=True))
        if not errors:
            self._report_finding(CheckFinding("study", f"{self.plan.study.title} is planned without errors."))
        self.environment.select_conda_build()
        if self.environment.uses_conda_detector and not errors:
            print("Creating detectron2's conda environment, unless it exists. This takes minutes.", flush=True)
            self.directory.needs_conda_marker.touch()
        self.plan.code.write_snapshot(self.directory.path)

    def prepare_job(self) -> None:
        """Write the job's request, and acquire the lock that the job must see as held."""
        if error := find_file_locking_error(self.plan.store.directory):  # the job could not finish, so submit none
            self._fail_with_error("locks", error)
        self.environment.install_executor()
        self.request = self._build_request()
        probe = SharedDirectoryProbe(self.request.probe_path_by_setting["results_dir"])
        self._lock = FileLock(probe.lock_path, thread_local=False)
        self._lock.acquire()
        write_text(self.directory.request_path, self.request.model_dump_json())
        if not self.workflow.local_exec:
            print("Waiting for one short job, submitted with the resources of a training job.", flush=True)

    def report_findings(self) -> None:
        """Print the findings of the finished job, and raise if any finding of the check is an error."""
        response = job.CheckResponse.model_validate_json(self.directory.response_path.read_bytes())
        self._report_finding(CheckFinding("job", f"It ran on {response.hostname}."))
        for setting, probe_path in self.request.probe_path_by_setting.items():
            directory, probe = getattr(self.plan.study, setting).absolute(), SharedDirectoryProbe(probe_path)
            error = response.error_by_setting.get(setting)
            if not error and not job.wait_for_file(probe.response_path, self.request.timeout_seconds):
                error = "writes files there that this machine does not see"
            if error:
                message = f"{directory}: the job {error}. {SHARED_FILE_SYSTEM_FIX}"
            else:
                message = f"This machine and the job see each other's files in {directory}."
            self._report_finding(CheckFinding(setting, message, is_error=bool(error)))
        for finding in response.findings:
            self._report_finding(finding)
        if not self.has_passed:
            self._fail_check()

    def _build_request(self) -> job.CheckRequest:
        stages, device = [result.stage for result in self.pending_results], self.plan.study.device
        # Only downloads write to data_dir.
        has_downloads = any(isinstance(stage, DownloadStage | FetchImagesStage) for stage in stages)
        settings = ["results_dir", "data_dir"] if has_downloads else ["results_dir"]
        sources = {source.path for stage in stages for source in list_external_sources(stage) if source.digest}
        return job.CheckRequest(
            probe_path_by_setting={setting: self._create_probe(setting).path for setting in settings},
            sources=sorted(sources),
            # On a cluster, a training job without a GPU indicates an error in the profile.
            device="cuda" if device == "auto" and not self.workflow.local_exec else device,
            detectron2_python=self._find_detectron2_python(),
            timeout_seconds=self.workflow.execution_settings.latency_wait,
        )

    def _create_probe(self, setting: str) -> SharedDirectoryProbe:
        """Create a probe in the directory that `setting` names, or in its nearest existing ancestor."""
        parent = find_existing_ancestor(getattr(self.plan.study, setting))
        try:
            probe = SharedDirectoryProbe(Path(tempfile.mkdtemp(prefix=".vqaflow-check-", dir=parent)))
            atexit.register(shutil.rmtree, probe.path, ignore_errors=True)
            probe.request_path.write_text(self.directory.path.name)
        except OSError as error:
            self._fail_with_error(setting, f"Cannot write to {parent} ({error.strerror}). Set another {setting}.")
        return probe

    def _find_detectron2_python(self) -> str | None:
        """Return the Python executable that must provide detectron2, or None if the study does not need it."""
        if self.directory.needs_conda_marker.exists():
            return "python"  # the rule's conda environment is first on PATH
        stages = (result.stage for result in self.pending_results if result.rule != DETECT_RULE)
        extractors = (stage.extractor for stage in stages if isinstance(stage, ExtractShardStage))
        return sys.executable if any(map(needs_detectron2, extractors)) else None

    def _report_finding(self, finding: CheckFinding) -> None:
        self.has_passed &= not finding.is_error
        finding.print_line()

    def _fail_with_error(self, topic: str, message: str) -> NoReturn:
        self._report_finding(CheckFinding(topic, message, is_error=True))
        self._fail_check()

    def _fail_check(self) -> NoReturn:
        self.directory.error_reported_marker.touch()
        raise WorkflowError("The check found errors.")
