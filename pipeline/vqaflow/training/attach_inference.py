"""The stage that attaches an inference rule to a trained run."""

import shutil

import torch

from vqaflow.batches.dataset import TARGET_COLUMNS, Dataset
from vqaflow.batches.regions import RegionSource
from vqaflow.engine.record import Record
from vqaflow.io.files import write_json
from vqaflow.io.filesystem import link_or_copy_file
from vqaflow.io.parquet import read_table, write_table
from vqaflow.stages.directories import RunDirectory
from vqaflow.stages.runs import AttachInferenceStage
from vqaflow.training import run_metadata
from vqaflow.training.training_data import summarize_question_types


def attach_inference_rule(stage: AttachInferenceStage, output: RunDirectory) -> None:
    """Write a complete run directory: links to the files of `stage.trained`, plus the rule and the data it needs."""
    source, metadata = stage.trained, run_metadata.read_run_metadata(stage.trained)
    for file_name in Record.read(source.record_path).files:
        if source.path / file_name not in (source.run_metadata, source.optimizer):
            link_or_copy_file(source.path / file_name, output.path / file_name)
    shutil.copyfile(source.record_path, output.training_record)

    blind_regions = RegionSource.from_directory(None, torch.device("cpu"))
    dataset = Dataset(read_table(stage.examples.table), blind_regions, torch.float32, None)
    rows = dataset.find_split_rows("train")
    summarize_question_types(dataset, rows, metadata["sizes"]["answers"]).save(output.question_types)
    examples = dataset.table.select(["image_id", "words", *TARGET_COLUMNS])
    write_table(output.training_images, examples.append_column("question_type", [dataset.question_types]).take(rows))

    run_metadata.write_user_code(output, stage.own_code)
    metadata["inference"] = run_metadata.store_component_config(output, "inference", stage.inference)
    if stage.objective:
        metadata["objective"] = run_metadata.store_component_config(output, "objective", stage.objective)
    write_json(output.run_metadata, metadata)
