"""What `vqaflow run` and `vqaflow status` print."""

import os
import pty
import re
import signal
import subprocess
import time

import pytest
from vqaflow.engine.launch import Launch
from vqaflow.engine.record import Record
from vqaflow.scheduler.progress import ProgressMonitor

from tests.support import studies

USER_LOSS = """
import time, warnings
from vqaflow.objectives import bce

class Settings(bce.Settings):
    pause: float = 0

class Objective(bce.Objective):
    def forward(self, model, batch):
        time.sleep(self.settings.pause)
        assert self.settings.pause, "the injected error"
        warnings.warn("a user warning")
        return super().forward(model, batch)
"""
SNAKEMAKE_OUTPUT_PATTERN = re.compile("jobid|wildcards|Epoch|Exception|pipefail|Select jobs")


def configure_user_loss(checkout, **settings):
    (checkout.directory / "custom.py").write_text(USER_LOSS)
    rows = [{"gamma": 0}, {"label": "Mine", "objective": "custom"}]
    checkout.write_config({"objectives.custom": {"file": "custom.py", **settings}, "tables": {"main": {"rows": rows}}})


def test_run_prints_overview_and_results_and_snakemake_output_only_on_request(checkout):
    checkout.write_config({"tables": {"main": {"rows": {"gamma": [0, 3]}}}})
    output = checkout.run_command("vqaflow", "run", "-c2").output
    assert "tiny: 2 runs (1 done), for 1 table and 0 figures in results/tiny." in output
    assert re.findall("Done: (.*)", output) == ["UpDn, LP-Focal, γ = 3, seed 0"]
    assert "On the test split," in output
    assert not SNAKEMAKE_OUTPUT_PATTERN.search(output)
    assert "rule train" in max(checkout.directory.glob(".snakemake/log/*")).read_text()
    assert "Nothing to be done" in checkout.run_command("vqaflow", "run", "-c2").output

    checkout.write_config({"tables": {"main": {"rows": {"gamma": [4]}}}})
    assert "rule train" in checkout.run_command("vqaflow", "run", "-n").output
    output = checkout.run_command("vqaflow", "run", "--snakemake-output", "train", "-c2").output
    assert "rule train" in output
    assert "Epoch 3" in output


@pytest.mark.slow
def test_failure_is_reported_once_with_its_cause(checkout):
    configure_user_loss(checkout)
    process = checkout.run_command("vqaflow", "run", "-c2", check=False)
    assert process.returncode
    assert process.output.count("AssertionError") == 1
    assert "Mine, seed 0: AssertionError: the injected error\n  In forward, line 11: assert" in process.output
    assert "the injected error" in (checkout.directory / re.search("Its log is (.*)", process.output)[1]).read_text()
    assert not SNAKEMAKE_OUTPUT_PATTERN.search(process.output)


def test_config_error_and_failed_user_rule_are_reported(checkout):
    output = checkout.run_command("vqaflow", "run", "-c2", "--config", "gama=2", check=False).output
    assert output.splitlines()[1:] == ["gama is not a setting. Did you mean gamma?"]
    with (checkout.directory / "Snakefile").open("a") as file:
        file.write('\nrule mine:\n    output: "mine.txt"\n    shell: "exit 3"\n')
    assert "Error in rule mine" in checkout.run_command("vqaflow", "run", "mine", "-c2", check=False).output


def test_error_in_onstart_hook_is_printed_without_traceback(checkout):
    output = checkout.run_command("vqaflow", "run", "-c1", "--forceall", "--touch", check=False).output
    assert re.search("^--touch is not supported", output, re.MULTILINE)
    assert "WorkflowError" not in output


@pytest.mark.slow
def test_terminal_shows_live_progress_and_ctrl_c_reports_no_error(checkout):
    configure_user_loss(checkout, pause=0.3, training={"epochs": 50})
    master_fd, slave_fd = pty.openpty()
    options = {"cwd": checkout.directory, "env": checkout.env | {"COLUMNS": "200"}, "start_new_session": True}
    process = subprocess.Popen(["vqaflow", "run", "-c2"], stdout=slave_fd, stderr=slave_fd, **options)
    os.set_blocking(master_fd, False)
    chunks, deadline = [], time.monotonic() + 90

    def read_terminal():
        """Return all output so far."""
        time.sleep(0.2)
        assert time.monotonic() < deadline, chunks
        with open(master_fd, "rb", buffering=0, closefd=False) as terminal:
            chunks.append(terminal.read(2**16) or b"")
        return b"".join(chunks).decode(errors="replace")

    while not re.search(r"steps done\.  \d+% of its steps, [\d:]+ left  Mine, seed 0", read_terminal()):
        pass
    os.killpg(process.pid, signal.SIGINT)
    while process.poll() is None:
        read_terminal()
    assert "and saved" in read_terminal()
    assert read_terminal().rstrip().endswith("a phase resumes at its last step.")
    assert not re.search(f"{SNAKEMAKE_OUTPUT_PATTERN.pattern}|rror|failed", read_terminal())


@pytest.mark.slow
def test_study_resumes_from_checkpoint_after_terminal_closes(checkout):
    configure_user_loss(checkout, pause=0.3, training={"epochs": 5})
    master_fd, slave_fd = pty.openpty()
    options = {"cwd": checkout.directory, "env": checkout.env, "start_new_session": True}
    command = ["env", "--default-signal", "vqaflow", "run", "-c2"]
    process = subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, **options)
    while not list(checkout.directory.glob("results/store/_work/train/*/progress*")):
        assert process.poll() is None
        time.sleep(0.05)
    os.close(master_fd)
    os.killpg(process.pid, signal.SIGHUP)
    process.wait(60)
    assert "Done: Mine" in checkout.run_command("vqaflow", "run", "-c2").output
    log = next(checkout.directory.glob("results/store/_logs/train/updn-custom-*")).read_text()
    assert "Resuming at" in log
    assert "a user warning" in log


def test_run_help_is_shorter_than_30_lines(tmp_path):
    assert len(studies.run_command("vqaflow", "run", "--help", cwd=tmp_path).output.splitlines()) < 30


def test_status_reports_study_in_another_directory(checkout, tmp_path):
    def run_status(*options):
        return studies.run_command("vqaflow", "status", *options, cwd=tmp_path, env=checkout.env, check=False).output

    assert "No study has run in results" in run_status()
    lines = run_status("--config", f"results_dir={checkout.directory / 'results'}").splitlines()
    assert lines[0] == "tiny: 2 of 2 runs done"
    assert lines[2].split("  ")[1] == "UpDn, LP-Focal, γ = 2, seed 0"
    assert lines[3:] == [
        "  The products in results/tiny are up to date.",
        f"  Its paths start from {checkout.directory}.",
    ]


def test_outdated_result_is_not_done_until_its_record_is_replaced(scene_files, tmp_path, capsys):
    overrides = {"blind": True, "objective": "bce", "tables": {"main": {}}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    scores = plan.graph[studies.get_only_run(plan).scores]

    def capture_monitor_output(action):
        launch = Launch(plan.store)
        launch.directory.mkdir(parents=True)
        monitor = ProgressMonitor(launch, [scores], {}, {scores: "Done: the run"})
        monitor.start()
        action()
        monitor.stop()
        return "".join(capsys.readouterr())

    assert "Done" not in capture_monitor_output(lambda: None)
    assert "Done" in capture_monitor_output(lambda: Record.read(scores.directory.record_path).write(scores.directory))


@pytest.mark.parametrize("arguments", [["status"], ["run", "-n"], ["run", "-n", "--configfile", "config/config.yaml"]])
def test_deeply_nested_yaml_is_rejected_without_traceback(tmp_path, arguments):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("a: " + "[" * 1000 + "]" * 1000)
    output = studies.run_command("vqaflow", *arguments, cwd=tmp_path, check=False).output
    assert "20 levels" in output
    assert "Traceback" not in output
