"""A real one-node Slurm with a production site's restrictions, whose GPU is a stub device."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import studies

CLUSTER_SCRIPT = Path(__file__).with_name("slurm-up.sh")
TIMEOUT_SECONDS = 900
CLUSTER_TEST_MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmdbd", "mariadbd", "munged", "ip"])),
        reason="the test cluster needs root and Debian's slurm-wlm, slurmdbd, mariadb-server-core, munge and iproute2",
    ),
]


class SlurmCluster:
    """Runs commands on the cluster, by default in a directory that `vqaflow init` created."""

    def __init__(self, directory, base_directory, environment):
        self.directory, self.base_directory, self.environment = directory, base_directory, environment

    def __call__(self, *arguments, cwd=None, check=True):
        """Run a command as an ordinary user, and return its output."""
        self._grant_user_access()
        return self._run_command("run", arguments, cwd or self.directory, check)

    def run_as_root(self, *arguments):
        return self._run_command("admin", arguments, self.directory, check=True)

    @contextmanager
    def start_command(self, *arguments):
        """Start a command as the user. Its output goes to `output.txt`."""
        self._grant_user_access()
        with (self.directory / "output.txt").open("w") as output:
            options = {"cwd": self.directory, "env": self.environment, "stdout": output, "stderr": output}
            process = subprocess.Popen([CLUSTER_SCRIPT, "run", *arguments], **options)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def _run_command(self, mode, arguments, cwd, check):
        environment = self.environment | {"PYTHONPATH": str(cwd / "pipeline")}
        options = {"cwd": cwd, "env": environment, "check": check, "timeout": TIMEOUT_SECONDS}
        return studies.run_command(CLUSTER_SCRIPT, mode, *arguments, **options).output

    def _grant_user_access(self):
        """Give the user access to pytest's temporary directories, which are private to root."""
        parents = [parent for parent in self.base_directory.parents if parent.name.startswith("pytest-")]
        for directory in (*parents, self.base_directory, *self.base_directory.iterdir()):
            directory.chmod(directory.stat().st_mode | 0o055)
        subprocess.run(["chown", "--recursive", "--quiet", "nobody", self.directory])


@contextmanager
def start_cluster(tmp_path, base_directory):
    studies.run_command("vqaflow", "init", ".", cwd=tmp_path)
    with tempfile.TemporaryDirectory() as state:
        Path(state).chmod(0o755)  # munge requires that all users can reach its socket
        readable = ":".join(map(str, [studies.REPOSITORY_ROOT, sys.prefix, sys.base_prefix]))
        environment = studies.build_environment(SLURM_TEST_DIR=f"{state}/slurm", SLURM_TEST_READABLE=readable)
        studies.run_command(CLUSTER_SCRIPT, "start", cwd=tmp_path, env=environment)
        try:
            yield SlurmCluster(tmp_path, base_directory, environment)
        finally:
            studies.run_command(CLUSTER_SCRIPT, "stop", cwd=tmp_path, env=environment)


def list_submitted_jobs(cluster):
    """Return the fields of `scontrol show job` for each job."""
    lines = cluster.run_as_root("scontrol", "-o", "show", "job").splitlines()
    return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]


def wait_until(condition, process):
    """Poll until `condition()` is true. Fail if `process` exits first, or after TIMEOUT_SECONDS."""
    timeout_at = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < timeout_at
        time.sleep(0.5)
