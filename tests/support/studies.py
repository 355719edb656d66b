"""A tiny study, and two ways to run one: in this process, which is quick, and through Snakemake."""

import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from vqaflow.config.settings import expand_dotted_keys, merge_layers
from vqaflow.engine import job
from vqaflow.engine.stage import ExternalSource
from vqaflow.implementations import get_implementation
from vqaflow.planning.plan import Plan

REPOSITORY_ROOT = Path(__file__).parents[2]
TINY_CONFIG = {
    "name": "tiny",
    "device": "cpu",
    "split": {"holdout": 0.1},
    "text": {"word_width": 8},
    "answers": {"min_count": 1},
    "extractors": {"grid": {"backbone": "timm/test_convnext", "pretrained": False, "image_size": 128}},
    "shards": 1,
    "gamma": 2,
    "branch_hidden": 8,
    "models": {
        "updn": {"hidden": 16},
        "updn_wide": {"hidden": 16},
        "ban": {"hidden": 16, "glimpses": 2},
        "mcan": {"hidden": 16, "layers": 1, "heads": 2, "pooling_hidden": 8},
        "guided_attention": {"hidden": 16, "mfb_output": 8},
        "lstm_vgg": {"lstm_hidden": 8, "hidden": 16, "classifier_hidden": 16},
    },
    "training": {"epochs": 2, "batch_size": 64},
    "controls": {"enabled": False},
    "tables": {"main": {"rows": {"gamma": [0, 2]}}},
}


def create_config(data_dir, results_dir, overrides=None):
    """Return `TINY_CONFIG` merged with `overrides`, whose `tables`, `figures` and `shrink` replace instead of merge."""
    overrides = dict(overrides or {})
    replacements = {key: overrides.pop(key) for key in ("tables", "figures", "shrink") if key in overrides}
    directories = {"data_dir": str(data_dir), "results_dir": str(results_dir)}
    return merge_layers([TINY_CONFIG, directories, expand_dotted_keys(overrides)]) | replacements


def compute_results(plan, results):
    """Compute `results` in this process, in the given order."""
    for result in results:
        job.build_result(plan.store, plan.build_spec(result))


def run_stage(stage, output):
    """Compute one stage into the directory `output`, without a plan or a store."""
    pkgutil.resolve_name(get_implementation(type(stage)))(stage, output)


def run_study(config, search_directories=()):
    """Compute all results and products of the study `config` in this process, and return its plan."""
    plan = Plan(config, search_directories)
    compute_results(plan, plan.list_pending_results())
    for output in plan.products.outputs:
        job.build_result(plan.store, plan.build_spec(output.result, output))
    plan.refresh_store_state()
    return plan


def list_pending_rules(config, search_directories=()):
    """Return the sorted rule of each pending result, except for question-only branches."""
    pending = Plan(config, search_directories).list_pending_results()
    return sorted(result.rule for result in pending if result.stage.rule != "branch")


def list_pending_phases(config, search_directories=()):
    """Return the sorted labels of the pending training phases."""
    pending = Plan(config, search_directories).list_pending_results()
    return sorted(result.label for result in pending if result.stage.rule == "train")


def create_source(path):
    """Return `path` as the `ExternalSource` that a stage takes as an input."""
    return ExternalSource(path=path, configured_path=path, identity="")


def get_only_run(plan):
    (run,) = plan.run_planner.run_by_scores.values()
    return run


def read_scores(study_directory):
    return pd.read_csv(Path(study_directory) / "scores.csv")


def write_config(directory, config):
    (directory / "config").mkdir(parents=True, exist_ok=True)
    (directory / "config/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def build_environment(**variables):
    return os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | variables


def run_command(*arguments, cwd, check=True, env=None, **options):
    """Run a command, and return the completed process, whose `output` is its stdout followed by its stderr."""
    env = env or build_environment()
    process = subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, text=True, capture_output=True, **options)
    process.output = process.stdout + process.stderr
    assert not check or process.returncode == 0, process.output
    return process


def start_command(*arguments, cwd, env=None):
    """Start a command in a process group of its own, so that a test can signal it as a terminal would."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(arguments, cwd=cwd, env=env or build_environment(), start_new_session=True, **output)


def render_latex(tables, directory):
    """Compile the LaTeX source `tables` in `directory`, and return the text of the PDF."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("there is no LaTeX")
    preamble = r"\documentclass{article}\usepackage{booktabs,adjustbox}\begin{document}"
    (directory / "t.tex").write_text(f"{preamble}\n{tables}\\end{{document}}")
    run_command("pdflatex", "-halt-on-error", "t.tex", cwd=directory)
    return run_command("pdftotext", "t.pdf", "-", cwd=directory).stdout
