"""Run `snakemake --lint`, ignoring the conda lint: all rules except detectron2's use the project's environment."""

import re
import subprocess
import sys

IGNORED_LINT = "Specify a conda environment or container for each rule."

process = subprocess.run([sys.executable, "-m", "snakemake", "--lint"], capture_output=True, text=True)
output = process.stdout + process.stderr
lints = set(re.findall(r"^ +\* (.*):$", output, re.MULTILINE))
if process.returncode and lints != {IGNORED_LINT}:
    sys.exit(output)
