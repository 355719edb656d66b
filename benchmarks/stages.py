"""Times the stages before and after training, and compares them with naive implementations."""

import base64
import csv
import io
import json
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import timm
import torch
from PIL import Image
from vqaflow.config.components import ComponentConfig
from vqaflow.data.file_names import get_annotation_file_names, get_question_file_names
from vqaflow.engine.record import Record
from vqaflow.engine.stage import ExternalSource, ScratchDirectory
from vqaflow.features.extract import extract_feature_shard
from vqaflow.features.importing import import_features
from vqaflow.planning.plan import Plan
from vqaflow.stages.directories import ShardDirectory
from vqaflow.stages.features import ExtractShardStage

from benchmarks import synthetic
from benchmarks.timing import BenchmarkRow, time_implementations

TSV_IMAGE_COUNT, EXTRACTION_IMAGE_COUNT = 2000, 320
VQAFLOW_COMMAND = [sys.executable, "-m", "vqaflow"]
EVALUATOR_SCRIPT = """
import sys
checkout, annotations, questions, predictions = sys.argv[1:]
sys.path[:0] = [f"{checkout}/PythonHelperTools/vqaTools", f"{checkout}/PythonEvaluationTools/vqaEvaluation"]
from vqa import VQA
from vqaEval import VQAEval
truth = VQA(annotations, questions)
VQAEval(truth, truth.loadRes(predictions, questions)).evaluate()
"""


def measure_stages(
    directory: Path, evaluator_checkout: Path | None, round_count: int, seed: int
) -> Iterator[BenchmarkRow]:
    rng = np.random.default_rng(seed)
    print_help = partial(_run_command, *VQAFLOW_COMMAND, "--help")
    yield from time_implementations("help", 1, {"vqaflow": print_help}, round_count)
    yield from _measure_extraction(directory, rng, round_count)
    yield from _measure_import(directory, rng, round_count)
    ids = synthetic.write_vqa_archives(directory, rng)
    yield _measure_text_stages(directory, len(ids))
    val_question_count, _ = synthetic.SIZES_BY_SPLIT["val"]
    yield from _measure_evaluation(directory, ids[-val_question_count:], evaluator_checkout)


def _run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def _measure_text_stages(directory: Path, question_count: int) -> BenchmarkRow:
    """Time the read, tokenize, split and encode jobs, run sequentially on the VQA archives in `directory`."""
    study = {"name": "text", "blind": True, "split": {"kind": "changing_priors"}, "tables": {"one": {}}}
    plan = Plan({**study, "data_dir": directory, "results_dir": directory / "results"})
    run = next(iter(plan.run_planner.run_by_scores.values()))
    results = plan.store_state.list_pending_results([plan.graph[run.examples]])
    start_time = time.perf_counter()
    for result in results:
        plan.execute_spec(plan.build_spec(result))
    seconds = time.perf_counter() - start_time
    records = {result.rule: Record.read(result.directory.record_path) for result in results}
    note = "; ".join(f"{rule} {record.seconds:.1f} s, {record.peak_memory_mb} MB" for rule, record in records.items())
    return BenchmarkRow("text", "", seconds, None, question_count, note)


def _measure_evaluation(directory: Path, question_ids: list[int], checkout: Path | None) -> list[BenchmarkRow]:
    """Time `vqaflow evaluate` on predictions for `question_ids`, against the official evaluator's `checkout` if any."""
    paths = []
    for archive_name, member_name in (get_annotation_file_names("val"), get_question_file_names("val")):
        with zipfile.ZipFile(directory / archive_name) as archive:
            paths.append(archive.extract(member_name, directory / "extracted"))
    annotations, questions = paths
    predictions = directory / "predictions.json"
    answers = ["yes", "no", "2", "wa", "we"]
    predictions.write_text(json.dumps([{"question_id": id_, "answer": answers[id_ % 5]} for id_ in question_ids]))
    commands = {"vqaflow": [*VQAFLOW_COMMAND, "evaluate", predictions, "--annotations", annotations]}
    if checkout:
        commands["official"] = [sys.executable, "-c", EVALUATOR_SCRIPT, checkout, annotations, questions, predictions]
    implementations = {name: partial(_run_command, *command) for name, command in commands.items()}
    return time_implementations("evaluate", len(question_ids), implementations, 1)


def _measure_import(directory: Path, rng: np.random.Generator, round_count: int) -> list[BenchmarkRow]:
    tsv_path = directory / "features.tsv"
    synthetic.write_feature_tsv(tsv_path, rng, TSV_IMAGE_COUNT)

    def run_baseline() -> None:
        csv.field_size_limit(sys.maxsize)
        with tsv_path.open(newline="") as file, h5py.File(directory / "baseline.h5", "w") as output:
            widths = {"boxes": 4, "features": synthetic.FEATURE_WIDTH}
            datasets = [output.create_dataset(name, (TSV_IMAGE_COUNT, 36, widths[name]), "f") for name in widths]
            for index, fields in enumerate(csv.reader(file, delimiter="\t")):
                for dataset, field in zip(datasets, fields[4:], strict=True):
                    dataset[index] = np.frombuffer(base64.b64decode(field), "f").reshape(36, -1)

    run_vqaflow = partial(import_features, [tsv_path], directory / "vqaflow.h5")
    implementations = {"vqaflow": run_vqaflow, "csv_base64_h5py": run_baseline}
    return time_implementations("import_tsv", TSV_IMAGE_COUNT, implementations, round_count)


def _measure_extraction(directory: Path, rng: np.random.Generator, round_count: int) -> list[BenchmarkRow]:
    image_directory = directory / "images"
    image_directory.mkdir()
    for index in range(EXTRACTION_IMAGE_COUNT):
        noise = Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8))
        noise.resize((640, 480)).save(image_directory / f"{index}.jpg", quality=90)
    stage = ExtractShardStage(
        extractor=ComponentConfig("grid", {"backbone": "timm/resnet50", "pretrained": False}),
        images=[ExternalSource(path=image_directory, configured_path=image_directory, identity="")],
        files=[],
        index=0,
        count=1,
        device="auto",
        checkpoint_seconds=np.inf,
        fingerprint_directory=directory / "fingerprints",
    )

    def run_vqaflow() -> None:
        # Each round needs a new scratch directory. Otherwise it would resume from the previous round's features.
        scratch = ScratchDirectory(Path(tempfile.mkdtemp(dir=directory)))
        extract_feature_shard(stage, ShardDirectory(scratch.output_path))

    def run_baseline() -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network = timm.create_model("resnet50").eval().to(device)
        with torch.no_grad(), h5py.File(directory / "baseline.h5", "w") as output:
            features = output.create_dataset("features", (EXTRACTION_IMAGE_COUNT, 49, 2048), "f")
            for index, path in enumerate(image_directory.iterdir()):
                image = Image.open(io.BytesIO(path.read_bytes())).convert("RGB").resize((224, 224), Image.BILINEAR)
                pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].to(device) / 255 - 0.5
                features[index] = network.forward_features(pixels)[0].flatten(1).T.cpu().numpy()

    implementations = {"vqaflow": run_vqaflow, "float32_singly": run_baseline}
    return time_implementations("extract_grid", EXTRACTION_IMAGE_COUNT, implementations, round_count)
