"""Runs config/lp-focal.yaml through every stage on generated inputs of VQA v2's size, and prints each job's cost.

    python -m benchmarks.rehearsal [FRACTION [MODEL...]]

With FRACTION 1, it temporarily needs 40 GB of disk.
"""

import contextlib
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import yaml
from vqaflow.cli.init import create_project_directory
from vqaflow.maintenance.invocations import Invocation
from vqaflow.scheduler.study_loading import build_plan

from benchmarks import synthetic

DISTINCT_IMAGE_COUNT = 1000
OVERRIDES_FILE = "overrides.yaml"
CONFIG_FILES = ["config/lp-focal.yaml", OVERRIDES_FILE]
GLOVE_ROW_COUNT = 400_000
TEST_FRACTION = 219_928 / 658_111  # as in VQA-CP v2


def write_features(directory: Path, rng: np.random.Generator, fraction: float) -> None:
    """Write features for `fraction` of VQA v2's images to `directory`, in UpDn's HDF5 format.

    The files contain virtual datasets that repeat one block, so only the imported feature store uses much disk.
    """
    features, boxes = synthetic.sample_regions(rng, 36 * DISTINCT_IMAGE_COUNT)
    with h5py.File(directory / "block.h5", "w") as block:
        block["image_features"] = features.reshape(DISTINCT_IMAGE_COUNT, 36, -1)
        block["spatial_features"] = boxes.reshape(DISTINCT_IMAGE_COUNT, 36, -1)
        first_id = 0
        for split, (_, full_image_count) in synthetic.SIZES_BY_SPLIT.items():
            image_count = round(full_image_count * fraction)
            with h5py.File(directory / f"{split}36.hdf5", "w") as file:
                for name, values in block.items():
                    layout = h5py.VirtualLayout((image_count, *values.shape[1:]), values.dtype)
                    for start in range(0, image_count, DISTINCT_IMAGE_COUNT):
                        size = min(DISTINCT_IMAGE_COUNT, image_count - start)
                        layout[start : start + size] = h5py.VirtualSource(values)[:size]
                    file.create_virtual_dataset(name, layout)
            row_by_id = {first_id + row: row for row in range(image_count)}
            (directory / f"{split}36_imgid2idx.pkl").write_bytes(pickle.dumps(row_by_id))
            first_id += image_count


def write_study_inputs(directory: Path, fraction: float, models: list[str]) -> None:
    """Create a project in `directory` with `fraction` of VQA v2's size, and one 20-step run for each of `models`."""
    rng, data_directory = np.random.default_rng(0), directory / "data"
    create_project_directory(directory)
    data_directory.mkdir()
    ids = synthetic.write_vqa_archives(data_directory, rng, fraction)
    write_features(data_directory, rng, fraction)
    test_ids = rng.choice(ids, round(TEST_FRACTION * len(ids)), replace=False).tolist()
    (data_directory / "qid2type_cpv2.json").write_text(json.dumps(dict.fromkeys(test_ids, "other")))
    vectors = [" ".join(f"{value:.5f}" for value in row) for row in rng.normal(0, 0.4, (100, 300))]
    with (data_directory / "glove.6B.300d.txt").open("w") as file:
        file.writelines(f"{synthetic.create_word(row)} {vectors[row % 100]}\n" for row in range(GLOVE_ROW_COUNT))

    sources = yaml.safe_load((directory / "config/sources.yaml").read_text())
    sources["vqa_cp_v2"] = {"train": len(ids) - len(test_ids), "test": len(test_ids)}
    (directory / "config/sources.yaml").write_text(yaml.safe_dump(sources))
    rows = [{"model": model, "max_predictions": None if model == "updn" else 256} for model in models]
    overrides = {
        "seeds": [0],
        "training": {"max_steps": 20},
        "tables": {"table-4.1": {"rows": rows}} | dict.fromkeys(["table-4.2", "table-4.3", "table-4.4"]),
        "controls": {"twin_models": []},
        "figures": {"figure-4.3": None, "figure-4.4": {"rows": {"gamma": [4]}}},
    }
    (directory / OVERRIDES_FILE).write_text(yaml.safe_dump(overrides))


def measure_peak_memory(directory: Path) -> dict[str, int]:
    """Run the study in `directory` one job at a time, and return each result's peak anonymous memory in MB."""
    command = [sys.executable, "-m", "vqaflow", "run", "-c2", "-q", "all"]
    command += ["--default-resources", "slot=1", "--resources", "slot=1", "--configfile", *CONFIG_FILES]
    workflow = psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    peak_mb_by_name = {}
    while workflow.poll() is None:
        time.sleep(0.2)
        for process in workflow.children(recursive=True):
            try:
                # A worker has the log file of its current result open.
                names = [Path(file.path).stem for file in process.open_files() if "_logs" in Path(file.path).parts]
                memory = process.memory_info()
            except psutil.Error:
                continue
            for name in names:
                peak_mb_by_name[name] = max(peak_mb_by_name.get(name, 0), (memory.rss - memory.shared) >> 20)
    if workflow.returncode:
        sys.exit(f"The workflow failed with exit status {workflow.returncode}.")
    return peak_mb_by_name


def main(fraction: str = "1", *models: str) -> None:
    with tempfile.TemporaryDirectory(dir="results") as temporary_directory:
        directory = Path(temporary_directory).absolute()
        write_study_inputs(directory, float(fraction), list(models) or ["updn", "ban", "mcan"])
        anonymous_mb_by_name = measure_peak_memory(directory)
        print(f"{'job':60}{'seconds':>9}{'peak MB':>9}{'anon MB':>9}{'requested MB':>14}{'limit min':>11}")
        with contextlib.chdir(directory):
            plan = build_plan(Invocation(CONFIG_FILES, {}))
        for result, record in plan.store_state.finished.items():
            anonymous_mb, request = anonymous_mb_by_name.get(result.directory.path.name, 0), result.resource_request
            measured = f"{record.seconds:9.1f}{record.peak_memory_mb:9}{anonymous_mb:9}"
            print(f"{result.address[:-13]:60}{measured}{request.memory_mb:14}{request.time_limit_minutes:11}")


if __name__ == "__main__":
    main(*sys.argv[1:])
