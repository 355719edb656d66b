"""Command sequences on two studies in one store end with the tables of a clean run, and delete no needed result."""

import os
import random
import shutil
import signal
import time

import pytest
import yaml

from tests.support import studies

LOSS_FILE_BY_STUDY = {"first": "a.py", "second": "b.py"}  # both studies name their loss `mine`
# `sign` changes the results and `harmless` does not. The pause ensures that an interrupt arrives during a phase.
LOSS_TEMPLATE = """
import os, time
from vqaflow.objectives import bce

class Settings(bce.Settings):
    pass

class Objective(bce.Objective):
    def forward(self, model, batch):
        time.sleep(float(os.environ.get("PAUSE_SECONDS", 0)))
        return {{name: {sign} * loss for name, loss in super().forward(model, batch).items()}}

HARMLESS = {harmless}
"""
ACTIONS = ["run", "edit", "edit_harmlessly", "revert", "force", "interrupt", "break_config", "keep", "prune"]


class Project:
    """A project directory with one method per entry of `ACTIONS`. `keep` is confirmed only after a harmless edit."""

    def __init__(self, directory, scene_files):
        self.directory = directory
        self.versions = {"first": [(1, 0)], "second": [(-1, 0)]}  # the history of (sign, harmless) of each loss
        self.has_real_edit = dict.fromkeys(LOSS_FILE_BY_STUDY, False)
        studies.run_command("vqaflow", "init", directory, cwd=directory.parent)
        self.configs = {}
        for name, file in LOSS_FILE_BY_STUDY.items():
            overrides = {"name": name, "objective": "mine", "objectives.mine.file": file, "blind": True}
            overrides |= {"training.learning_rate": 0.05, "tables": {"main": {}}}
            self.configs[name] = yaml.safe_dump(studies.create_config(scene_files, "results", overrides))
            (directory / f"{name}.yaml").write_text(self.configs[name])
            self._write_loss(name)

    def run_command(self, command, name, *options, **keywords):
        return studies.run_command(
            "vqaflow", command, *options, "--configfile", f"{name}.yaml", cwd=self.directory, **keywords
        )

    def run(self, name):
        return self.run_command("run", name, "-c1").output

    def edit(self, name):
        sign, harmless = self.versions[name][-1]
        self._set_versions(name, [*self.versions[name], (-sign, harmless)])

    def edit_harmlessly(self, name):
        sign, _ = self.versions[name][-1]
        self._set_versions(name, [*self.versions[name], (sign, len(self.versions[name]))])

    def revert(self, name):
        self._set_versions(name, self.versions[name][:-1] or self.versions[name])

    def force(self, name):
        self.run_command("run", name, "-c1", "--forcerun", "train")

    def interrupt(self, name):
        """Send SIGINT to a forced run during a training phase."""
        options = ["-c1", "--forcerun", "train", "--configfile", f"{name}.yaml"]
        start_time, env = time.time(), studies.build_environment(PAUSE_SECONDS="0.5")
        with studies.start_command("vqaflow", "run", *options, cwd=self.directory, env=env) as process:
            progress_pattern = "results/store/_work/train/*/progress.json"
            while not any(path.stat().st_mtime > start_time for path in self.directory.glob(progress_pattern)):
                assert process.poll() is None
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGINT)
            process.communicate()

    def break_config(self, name):
        """Run `vqaflow prune` while the study has an invalid setting."""
        (self.directory / f"{name}.yaml").write_text(self.configs[name] + "gama: 1\n")
        self.prune(name)
        (self.directory / f"{name}.yaml").write_text(self.configs[name])

    def keep(self, name):
        if not self.has_real_edit[name]:
            self.run_command("keep", name, "--yes")

    def prune(self, _):
        previous_addresses = self._list_trained_addresses()
        studies.run_command("vqaflow", "prune", "--yes", cwd=self.directory)
        assert self._list_trained_addresses() == previous_addresses

    def read_table(self, name):
        return (self.directory / f"results/{name}/tables/main.csv").read_text()

    def _set_versions(self, name, versions):
        if versions[-1] != self.versions[name][-1]:
            self.has_real_edit[name] = versions[-1][0] != self.versions[name][-1][0]
            self.versions[name] = versions
            self._write_loss(name)
            self.run_command("tables", name)

    def _write_loss(self, name):
        sign, harmless = self.versions[name][-1]
        (self.directory / LOSS_FILE_BY_STUDY[name]).write_text(LOSS_TEMPLATE.format(sign=sign, harmless=harmless))

    def _list_trained_addresses(self):
        """Return the addresses of the currently planned phases whose weights exist, including superseded results."""
        addresses = []
        for name in LOSS_FILE_BY_STUDY:
            config = yaml.safe_load(self.configs[name]) | {"results_dir": str(self.directory / "results")}
            addresses.append(studies.get_only_run(studies.Plan(config, [self.directory])).training_directory.address)
        store = self.directory / "results/store"
        return [address for address in addresses if any(store.glob(f"**/{address}/model.safetensors"))]


@pytest.fixture(scope="module")
def clean_project(scene_files, tmp_path_factory):
    """A finished project, whose `tables` maps each sign of the loss to the table of a clean run."""
    project = Project(tmp_path_factory.mktemp("sequences") / "clean", scene_files)
    for name in LOSS_FILE_BY_STUDY:
        project.run(name)
    project.tables = {1: project.read_table("first"), -1: project.read_table("second")}
    assert project.tables[1] != project.tables[-1]
    return project


def check_sequence(clean_project, scene_files, directory, sequence):
    project = Project(directory / "project", scene_files)
    shutil.copytree(clean_project.directory / "results", project.directory / "results", symlinks=True)
    for action, name in sequence:
        getattr(project, action)(name)
    for name in LOSS_FILE_BY_STUDY:
        project.keep(name)
        project.run(name)
        assert project.read_table(name) == clean_project.tables[project.versions[name][-1][0]], sequence


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_sequence_ends_with_clean_tables(clean_project, scene_files, tmp_path, seed):
    generator = random.Random(seed)
    actions = generator.sample([*ACTIONS, "edit", "edit_harmlessly", "keep"], len(ACTIONS) + 3)
    sequence = [(action, generator.choice(list(LOSS_FILE_BY_STUDY))) for action in actions]
    check_sequence(clean_project, scene_files, tmp_path, sequence)


@pytest.mark.slow
@pytest.mark.parametrize("actions", [["interrupt", "break_config"], ["edit", "edit_harmlessly"]], ids=" ".join)
def test_regression_sequence_ends_with_clean_tables(clean_project, scene_files, tmp_path, actions):
    check_sequence(clean_project, scene_files, tmp_path, [(action, "first") for action in actions])
