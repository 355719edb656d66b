"""Tiny studies that together run every built-in unit, and a numeric summary of each of their results."""

import contextlib
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from vqaflow.engine.identity import DIGEST_LENGTH
from vqaflow.engine.record import Record
from vqaflow.engine.version_lock import VERSION_KEY
from vqaflow.io import tensors
from vqaflow.io.files import read_json
from vqaflow.io.fingerprints import hash_json
from vqaflow.io.parquet import read_table

from tests.stored import inputs
from tests.support import batches, studies

COMMON_OVERRIDES = {
    "features": "imported",
    "extractors.imported": {"sources": ["features.tsv"], "test_sources": ["features.tsv"]},
    "training": {"batch_size": 20, "learning_rate": 0.01, "schedule": [{"after": 3, "times": 0.5}]},
    "models.guided_attention.fusion": "product",
    "objectives": {"advreg": {"hidden": 8}, "rubi": {"hidden": 8}, "lm": {"entropy_weight": 0.36}},
}
OBJECTIVES = ["cross_entropy", "focal", "advreg", "rubi", "lm", "ssl", "att_align", "hint", "scr"]
MODELS = ["updn_wide", "ban", "mcan", "guided_attention", "lstm_vgg"]
TEST_SETS = {"tail": {"kind": "tail"}, "listed": {"ids": "ids.txt"}, "other": {"questions": "table.csv"}}
SMALL_DETR_SETTINGS = {"checkpoint": "detr", "short_side": 32, "min_regions": 3, "max_regions": 3}


def create_table_config(*rows, **overrides):
    return {"tables": {"main": {"rows": list(rows) or [{}]}}, **overrides}


# By name: the overrides of the tiny study, and the rules whose results are stored. outputs.json's keys use these names.
CASES = {
    "usual": (
        create_table_config(controls={"enabled": True, "twin_models": []}, submissions={"test": {}}),
        "read tokenize split encode features train predict score",
    ),
    "objectives": (
        create_table_config(*({"objective": name} for name in OBJECTIVES)) | {"text.glove": "glove.txt"},
        "encode hints train",
    ),
    "models": (create_table_config(*({"model": name} for name in MODELS), objective="bce"), "train predict"),
    "recipes": (
        create_table_config(
            {"training": {"optimizer": "adamax", "balanced": True, "start_at_prior": True, "clip": None}},
            {"blind": True, "fraction": 0.5, "answers": {"kind": "top", "top": 4, "single_label": True}},
            {"model": "updn_wide", "models.updn_wide": {"batch_norm": True, "padding": "right"}},
            {"model": "guided_attention", "models.guided_attention": {"encoder": "lstm", "two_way": True}},
            objective="bce",
        ),
        "encode train",
    ),
    # MFB's signed square root is so steep near 0 that a higher learning rate would amplify rounding errors.
    "mfb": (
        create_table_config(model="guided_attention", objective="bce")
        | {"models.guided_attention.fusion": "mfb", "training.learning_rate": 1e-6},
        "train",
    ),
    "methods": (
        create_table_config(
            *({"objective": name, f"objectives.{name}": settings} for name, settings in batches.METHOD_CONFIGS),
            {"model": "lang_att", "objective": "lang_att", "models.lang_att.hidden": 16},
            **{"training.learning_rate": 0.001},
        ),
        "train equip predict",
    ),
    "rules": (
        create_table_config(
            *({"inference": name} for name in ("logit_adjustment", "prior_adaptation")), objective="bce"
        ),
        "equip predict",
    ),
    "attached": (create_table_config({"objectives.lp_focal": {"detach": False, "question_loss": False}}), "train"),
    "own": (
        create_table_config(
            model="own", objective="own", **{"models.own.file": "model.py", "objectives.own.file": "objective.py"}
        ),
        "train",
    ),
    "scenes": (
        create_table_config(features="grid", shards=2, data={"source": "scenes", "images": 6}),
        "generate features",
    ),
    "subset": (
        create_table_config(features="pooled", normalise_features=True, data={"images": 5})
        | {"extractors.pooled": {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32}},
        "subset photos features",
    ),
    "changing_priors": (
        create_table_config() | {"split.kind": "changing_priors", "answers.kind": "customary"},
        "split encode",
    ),
    "vqa_cp": (create_table_config() | {"split.kind": "vqa_cp_v2"}, "read"),
    "table": (create_table_config(data={"source": "table", "questions": "table.csv"}), "read tokenize split encode"),
    "one answer": (
        create_table_config(data={"source": "table", "questions": "pictured.tsv"}) | {"split.kind": "changing_priors"},
        "read split encode",
    ),
    "pictured": (create_table_config(features="grid", data={"source": "table", "questions": "pictured.tsv"}), "photos"),
    "detr": (create_table_config(features="detr") | {"extractors.detr": SMALL_DETR_SETTINGS}, "features"),
    "bert": (
        create_table_config(model="guided_attention")
        | {"models.guided_attention": {"encoder": "bert", "bert": "bert"}},
        "embed train",
    ),
    "test sets": (
        create_table_config(
            *({"scored_on": name} for name in TEST_SETS), {"predictions": "given.csv"}, objective="bce", tests=TEST_SETS
        ),
        "subset score",
    ),
    "selected": (
        create_table_config({"select": {"training.learning_rate": [1e-6, 0.01]}}, objective="bce")
        | {"split.validation": 0.3},
        "split choose",
    ),
    "original ids": (
        create_table_config({"predictions": "given.csv"}, data={"source": "table", "questions": "table.csv"}),
        "ids",
    ),
    "listed": (create_table_config(split={"kind": "listed", "test_ids": "ids.txt"}), "split"),
    "blip": (create_table_config({"pretrained": "blip"}, max_predictions=5), "score"),
}
# The version of transformers changes the bytes of these weights, and therefore the config digests.
LIBRARY_DEPENDENT_CASES = {"detr", "bert", "blip"}
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}


def compute_case_outputs():
    """Run every case. Return each result's unit versions, config digest and output summary, by case and label."""
    summaries = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        inputs.write_case_inputs(Path(directory))
        with mock.patch("vqaflow.gpu.devices.select_compute_dtype", return_value=torch.float32):
            for case, (overrides, rules) in CASES.items():
                base_config = studies.create_config("data", f"results/{case}", COMMON_OVERRIDES | {"tables": {}})
                plan = studies.Plan(studies.merge_layers([base_config, _expand_dotted_keys(overrides)]))
                targets = [result for result in plan.graph.results if result.stage.rule in rules.split()]
                studies.compute_results(plan, plan.store_state.list_pending_results(targets))
                for result in targets:
                    key = f"{case}: {result.address[: -DIGEST_LENGTH - 1]}"
                    summaries[key if key not in summaries else f"{key} again"] = _summarise_result(case, result)
    return summaries


def is_within_tolerance(expected, actual):
    if isinstance(expected, dict) and isinstance(actual, dict):
        has_same_keys = expected.keys() == actual.keys()
        return has_same_keys and all(is_within_tolerance(expected[key], actual[key]) for key in expected)
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and np.allclose(actual, expected, **TOLERANCE)
    return expected == actual


def _expand_dotted_keys(overrides):
    """Expand the dotted keys of `overrides`, except those within the tables' rows."""
    settings = {key: value for key, value in overrides.items() if key != "tables"}
    return studies.expand_dotted_keys(settings) | {"tables": overrides["tables"]}


def _summarise_result(case, result):
    record, outputs = Record.read(result.directory.record_path), {}
    for name in record.files:
        outputs |= _summarise_file(result.directory.path / name, result.rule)
    units = {unit: digests for entry in record.full_lineage for unit, digests in entry.code.items()}
    return {
        "versions": {unit: digests[VERSION_KEY] for unit, digests in units.items() if VERSION_KEY in digests},
        "recipe": None if case in LIBRARY_DEPENDENT_CASES else record.recipe,
        "outputs": outputs,
    }


def _summarise_file(path, rule):
    if path.name == "run.json":
        losses = [loss for epoch in read_json(path)["history"] for loss in epoch["losses"].values()]
        return {"losses": _round_values(losses)} if rule == "train" else {}
    if path.suffix == ".parquet" and rule != "train":
        table = read_table(path)
        # Another processor may break a near tie between answers differently. The scores verify one run's answers.
        names = [name for name in table.column_names if not (rule == "predict" and "answer" in name)]
        return _summarise_columns(path.stem, {name: table[name] for name in names})
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            columns = {name: pa.array(_convert_half_to_float32(data[:].ravel())) for name, data in file.items()}
        return _summarise_columns(path.stem, columns)
    if path.suffix == ".safetensors":
        # Stored weights load only while these keys and shapes stay the same.
        shapes = {name: list(tensor.shape) for name, tensor in tensors.load_tensors(path)[0].items()}
        return {f"{path.stem}.shapes": hash_json(shapes)[:16]}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return {path.name: hash_json([(entry.filename, entry.CRC) for entry in archive.infolist()])[:16]}
    if path.suffix == ".json" and path.name not in ("training.json", "signatures.json"):
        return {path.name: hash_json(path.read_text())[:16]}
    return {}


def _convert_half_to_float32(values):
    return values.astype(np.float32) if values.dtype == np.float16 else values


def _summarise_columns(stem, columns):
    """Return three numbers for each floating-point column in `columns`, and one digest of all other columns."""
    exact_columns, float_summaries = {}, {}
    for name, column in columns.items():
        flat = pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column
        if pa.types.is_floating(flat.type):
            values = np.asarray(flat, np.float64)
            # The root mean square, and the angles to two fixed directions, which change if the values are permuted.
            directions = np.cos(np.outer([1, 2**0.5], np.arange(len(values)) ** 1.5))
            angles = directions @ values / max(np.linalg.norm(values) * len(values) ** 0.5, 1e-12)
            float_summaries[f"{stem}.{name}"] = _round_values([np.sqrt(np.mean(values**2)), *angles])
        else:
            exact_columns[name] = repr(column.to_pylist())
    return {stem: hash_json(exact_columns)[:16]} | float_summaries


def _round_values(values):
    return [float(f"{value:.6g}") for value in values]
