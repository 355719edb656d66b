"""Time the demo study and a sweep of γ through Snakemake, in this checkout and in that of a previous release."""

import argparse
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks import rehearsal, synthetic

REPOSITORY_ROOT = Path(__file__).parents[1]
DATASET_FRACTION = 0.005  # of VQA v2's questions and images
SWEEP_CONFIG = {
    "name": "sweep",
    "features": "imported",
    "extractors": {"imported": {"sources": ["train36.hdf5", "val36.hdf5"]}},
    "answers": {"kind": "customary", "min_count": 1},
    "controls": {"enabled": False},
    "tables": {"main": {"rows": {"gamma": [0, 1, 2, 3, 4, 5]}}},
}
STUDY_NAMES = ["demo", "sweep"]


@dataclass(frozen=True)
class BenchmarkStudy:
    config_path: Path
    setup_options: list[str]  # if not empty, the Snakemake options of an untimed run before the timed one


def prepare_study(name: str, directory: Path, previous_checkout: Path, seed: int) -> BenchmarkStudy:
    """Write the inputs of the study `name` to `directory`.

    The sweep trains UpDn at the paper's widths for 10 + 10 epochs. Its feature import is not timed.
    """
    if name == "demo":
        return BenchmarkStudy(previous_checkout / "config/config.yaml", [])
    rng = np.random.default_rng(seed)
    synthetic.write_vqa_archives(directory, rng, DATASET_FRACTION)
    rehearsal.write_features(directory, rng, DATASET_FRACTION)
    (directory / "sweep.yaml").write_text(yaml.safe_dump(SWEEP_CONFIG))
    return BenchmarkStudy(directory / "sweep.yaml", ["--until", "features"])


def time_study(
    study: BenchmarkStudy, checkout: Path, data_directory: Path, core_count: int
) -> tuple[float, list[float]]:
    """Run `study` with the code in `checkout`, and return the elapsed seconds and each run's accuracy."""
    with tempfile.TemporaryDirectory(dir=data_directory) as working_directory:
        command = [sys.executable, "-m", "snakemake", "-s", checkout / "Snakefile", "--cores", str(core_count)]
        command += ["--configfile", study.config_path, "--config", f"data_dir={data_directory}"]
        options = {"cwd": working_directory, "env": os.environ | {"PYTHONPATH": str(checkout / "pipeline")}}
        if study.setup_options:
            subprocess.run([*command, *study.setup_options], check=True, capture_output=True, **options)
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, **options)
        seconds = time.perf_counter() - start_time
        (scores_path,) = Path(working_directory).glob("results/*/scores.csv")
        return seconds, list(pd.read_csv(scores_path).overall)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.studies", description=__doc__)
    parser.add_argument("previous", type=lambda name: Path(name).absolute(), help="a checkout of a previous release")
    parser.add_argument("only", nargs="*", choices=STUDY_NAMES, help="the studies to time (default: all)")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="the inputs' seed (default: random)")
    args = parser.parse_args()
    print(f"Seed {args.seed}")
    for name in args.only or STUDY_NAMES:
        with tempfile.TemporaryDirectory(dir=REPOSITORY_ROOT / "results") as directory:
            study = prepare_study(name, Path(directory), args.previous, args.seed)
            checkouts = [args.previous, REPOSITORY_ROOT] * args.rounds
            measurements = [time_study(study, checkout, Path(directory), args.cores) for checkout in checkouts]
        durations, scores = zip(*measurements, strict=True)
        previous, current = statistics.median(durations[::2]), statistics.median(durations[1::2])
        equal_count = sum(old == new for old, new in zip(*scores[:2], strict=True))
        print(
            f"{name}: {current:.1f} s against {previous:.1f} s, or {current / previous:.2f} of the time.",
            f"{equal_count} of {len(scores[0])} scores are equal. All durations:",
            *(f"{seconds:.1f}" for seconds in durations),
            flush=True,
        )


if __name__ == "__main__":
    main()
