"""`vqaflow run`: start Snakemake on the workflow."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from vqaflow.cli import SNAKEMAKE_OUTPUT_FLAG
from vqaflow.config.files import SNAKEFILE, check_yaml_depth

# Prefixes of the options that request Snakemake's native output, which vqaflow's logger would hide.
NATIVE_OUTPUT_FLAGS = (
    SNAKEMAKE_OUTPUT_FLAG,
    *("-n", "--dry", "-p", "--print", "-q", "--quiet", "--verbose", "--debug", "--logger", "--show-failed"),
    *("-l", "--list", "--lint", "--report", "--unlock", "--dag", "--d3dag", "--rulegraph", "--filegraph"),
    *("-S", "--summary", "-D", "--detailed", "--cleanup", "--delete", "--conda-create", "--conda-cleanup"),
)


def run_study(arguments: argparse.Namespace) -> NoReturn:
    """Run `vqaflow run`: replace this process with Snakemake, and pass it `arguments.options`."""
    _check_config_files(arguments.options)
    snakefile = Path("Snakefile")  # preferred if it includes vqaflow's, because it may add user-defined rules
    if not (snakefile.is_file() and b"vqaflow.workflow" in snakefile.read_bytes()):
        snakefile = SNAKEFILE
    command = [sys.executable, "-m", "snakemake"]
    if not any(option.startswith(NATIVE_OUTPUT_FLAGS) for option in arguments.options):
        command += ["--logger", "vqaflow"]  # before --snakefile, because --logger would consume a following target
    options = [option for option in arguments.options if option != SNAKEMAKE_OUTPUT_FLAG]
    os.execv(sys.executable, [*command, "--snakefile", str(snakefile), *options])


def _check_config_files(options: list[str]) -> None:
    """Check the size and depth of each `--configfile` in `options`, which Snakemake loads before any Snakefile runs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", type=Path, default=[])
    for path in parser.parse_known_args(options)[0].configfile:
        check_yaml_depth(path)
