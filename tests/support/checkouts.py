"""A copy of the repository with a tiny study, which tests use only through the command line."""

import hashlib
import io
import re
import shutil
import subprocess
import tarfile
import textwrap
from collections import Counter

import pytest
from vqaflow.engine.version_lock import VersionLock
from vqaflow.planning.jobs import DISPLAY_NOUN_BY_RULE, SHARED_JOB_RULES

from tests.support import studies

WORKFLOW_PATHS = ["Snakefile", "config", "pipeline", "profiles", "rules", "slurm", "workflow"]
APPENDED_CODE_MARKER = "\n# Appended by a test.\n"


class Checkout:
    def __init__(self, directory):
        self.directory, self.study_directory = directory, directory / "results/tiny"
        self.env = studies.build_environment(PYTHONPATH=str(directory / "pipeline"))

    def write_config(self, overrides=None):
        scenes = {"data": {"source": "scenes", "images": 90}}
        studies.write_config(self.directory, studies.create_config("data", "results", scenes | (overrides or {})))

    def run_command(self, *arguments, **options):
        return studies.run_command(*arguments, cwd=self.directory, env=self.env, **options)

    def run_snakemake(self, *options):
        """Run Snakemake, and return the sorted rule of each job or, for `SHARED_JOB_RULES`, of each result.

        Question-only branches are not listed, because they are trained in the jobs of their phases.
        """
        previous_attempts = self._count_attempts()
        output = self.run_command("snakemake", "-c2", *options).output
        rules = re.findall(r"^(?:local)?rule (\w+):", output, re.M)
        if "--dry-run" not in options:
            result_rules = (self._count_attempts() - previous_attempts).elements()
        elif summary := re.search("^To do, .*", output, re.M):
            matches = {rule: re.search(rf"(\d+) {DISPLAY_NOUN_BY_RULE[rule]}", summary[0]) for rule in SHARED_JOB_RULES}
            result_rules = [rule for rule, match in matches.items() if match for _ in range(int(match[1]))]
        else:
            return sorted(rules)
        return sorted([*(rule for rule in rules if rule not in SHARED_JOB_RULES), *result_rules])

    def _count_attempts(self):
        logs = (log for rule in SHARED_JOB_RULES for log in self.directory.glob(f"results/store/_logs/{rule}/*.log"))
        return Counter(log.parent.name for log in logs for _ in range(log.read_text().count("--- Attempt")))

    def start_snakemake(self, core_count, *options):
        return studies.start_command("snakemake", f"-c{core_count}", *options, cwd=self.directory, env=self.env)

    def append_to_module(self, module_name, code):
        """Append `code` to a module of the package, replacing what an earlier call appended. "" restores the module."""
        append_to_module(self.directory / "pipeline/vqaflow", module_name, code)

    def raise_unit_version(self, unit):
        raise_unit_version(self.directory / "pipeline/vqaflow", unit)

    def upgrade(self):
        """Replace the workflow with the repository's current one, and keep the study and its results."""
        for name in set(WORKFLOW_PATHS) - {"config"}:
            studies.run_command("rm", "-r", name, cwd=self.directory)
            studies.run_command("cp", "-rL", studies.REPOSITORY_ROOT / name, name, cwd=self.directory)

    def move_to(self, directory):
        return Checkout(self.directory.rename(directory))

    def list_stored_addresses(self, pattern="*/*"):
        """Return the addresses of the finished results that match the glob `pattern`."""
        records = self.directory.glob(f"results/store/{pattern}/result.json")
        return {f"{path.parents[1].name}/{path.parent.name}" for path in records}

    def read_main_table(self):
        return (self.study_directory / "tables/main.md").read_text()

    def hash_outputs(self):
        files = [*self.directory.glob("results/store/train/*/*.safetensors"), self.study_directory / "scores.csv"]
        return {path.relative_to(self.directory): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def append_to_module(package_directory, module_name, code):
    """Change a copy of the package without depending on its source text. `module_name` is such as "models.mcan"."""
    path = package_directory / f"{module_name.replace('.', '/')}.py"
    original_source = path.read_text().partition(APPENDED_CODE_MARKER)[0]
    path.write_text(original_source + (APPENDED_CODE_MARKER + textwrap.dedent(code) if code else ""))


def raise_unit_version(package_directory, unit):
    lock = VersionLock.read(package_directory)
    lock.versions[unit] += 1
    lock.write(package_directory)


def copy_checkout(directory):
    directory.mkdir(exist_ok=True)
    for name in WORKFLOW_PATHS:
        (shutil.copy if name == "Snakefile" else shutil.copytree)(studies.REPOSITORY_ROOT / name, directory / name)
    return Checkout(directory)


def extract_release(commit, directory):
    """Extract the repository at `commit` into `directory`, or skip the test if the Git history lacks `commit`."""
    archive = subprocess.run(["git", "archive", commit], cwd=studies.REPOSITORY_ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the Git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    return Checkout(directory)
