"""The names that a Snakefile imports."""

import gc
from pathlib import Path
from typing import Any

from vqaflow.config.files import SNAKEFILE, check_yaml_depth, find_config_file, get_results_directory
from vqaflow.engine.store import ResultStore
from vqaflow.scheduler.bridge import SnakemakeBridge, convert_user_errors, forward_stop_signal

__all__ = ["SNAKEFILE", "create_snakemake_bridge", "get_validated_config_path"]


def get_validated_config_path(name: str) -> Path:
    """Return the path of the config file `name`, after checking that Snakemake can load it."""
    path = find_config_file(name)
    with convert_user_errors():
        check_yaml_depth(path)
    return path


def create_snakemake_bridge(workflow: Any) -> SnakemakeBridge:
    """Return the object whose methods the rules call: with a plan in the main process, without one in a cluster job."""
    gc.freeze()  # Snakemake's modules are never freed, and scanning them would take a fifth of a dry run
    if not workflow.is_main_process:
        forward_stop_signal()
        return SnakemakeBridge(ResultStore(get_results_directory(workflow.config)))
    from vqaflow.scheduler.main_bridge import MainProcessBridge  # imported late, so that a job loads no planner

    with convert_user_errors():
        return MainProcessBridge(workflow)
