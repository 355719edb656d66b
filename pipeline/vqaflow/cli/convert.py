"""`vqaflow export` and `vqaflow features import`: conversion between vqaflow's file formats and other tools'."""

import argparse
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.config.study import GridSettings
from vqaflow.data.questions import read_question_table, restore_original_ids
from vqaflow.engine.stage import ResultDirectory
from vqaflow.errors import UserError, reject_existing_paths
from vqaflow.evaluation.answer_files import convert_numeric_ids, join_scores_with_questions, write_submission_json
from vqaflow.features.importing import import_features
from vqaflow.io.files import write_text
from vqaflow.io.parquet import read_table
from vqaflow.planning.grids import expand_grid
from vqaflow.planning.plan import Plan
from vqaflow.planning.run_stages import PlannedRun
from vqaflow.planning.runs import RunConfig
from vqaflow.report.tables.rendering import write_csv
from vqaflow.scheduler.study_loading import StudySelection


def export_study_files(arguments: argparse.Namespace) -> None:
    """Run `vqaflow export`: write a study's split, its answer list or a run's answers."""
    selection = StudySelection(arguments.configfile, arguments.config)
    if (arguments.content == "answers") != bool(arguments.run):
        raise UserError("`export answers` requires RUN. `export split` and `export answer-list` do not accept it.")
    paths = [arguments.out]
    if arguments.content == "answers":
        plans = [study.plan for study in selection.plan_studies(only_latest=False)]
        export_run_answers(plans, arguments.run, arguments.out)
    elif arguments.content == "split":
        paths = export_split(selection.plan_requested_study().plan, arguments.out)
    else:
        export_answer_list(selection.plan_requested_study().plan, arguments.out)
    print("Wrote", *paths)


def import_feature_files(arguments: argparse.Namespace) -> None:
    reject_existing_paths(arguments.out)
    print(f"Wrote {import_features(arguments.sources, arguments.out):,} images to {arguments.out}")


def export_split(plan: Plan, output_directory: Path) -> list[Path]:
    """Write the study's split as VQA-CP's four files, and return their paths. Held-out questions count as train."""
    run = _get_default_run(plan)
    dataset = plan.run_planner.get_run_dataset(run)
    split_directory = dataset.plan_split(run.settings)
    _build_missing_results_and_inputs(plan, dataset.questions, split_directory, dataset.zero_padded_ids)
    table = restore_original_ids(read_question_table(dataset.questions), dataset.zero_padded_ids)
    for name in ("question_id", "image_id"):
        table = table.set_column(table.column_names.index(name), name, [convert_numeric_ids(table[name].to_pylist())])
    is_test = pc.equal(read_table(split_directory.table)["split"], "test")
    records_by_path = {}
    for split, rows in {"train": table.filter(pc.invert(is_test)), "test": table.filter(is_test)}.items():
        questions = rows.select(["image_id", "question", "question_id"])
        records_by_path[output_directory / f"{split}_questions.json"] = questions.to_pylist()
        records_by_path[output_directory / f"{split}_annotations.json"] = _build_vqa_annotations(rows)
    reject_existing_paths(*records_by_path)
    for path, records in records_by_path.items():
        write_text(path, json.dumps(records))
    return list(records_by_path)


def export_answer_list(plan: Plan, path: Path) -> None:
    """Write the study's answer vocabulary to `path` as a JSON list, in the order of a model's logits."""
    reject_existing_paths(path)
    run = _get_default_run(plan)
    examples = plan.run_planner.get_run_dataset(run).plan_examples(run.settings)
    _build_missing_results_and_inputs(plan, examples)
    write_text(path, json.dumps(read_table(examples.answers)["spelling"].to_pylist()))


def export_run_answers(plans: list[Plan], run_directory: Path, path: Path) -> None:
    """Write a run's test answers to `path`: as CSV with questions, ground truth and scores, or as a VQA result file."""
    reject_existing_paths(path)
    plan, run = _find_finished_run(plans, run_directory)
    scores = read_table(run.scores.table).filter(pc.field("split") == "test")
    original_ids = run.dataset.zero_padded_ids
    if path.suffix.lower() == ".csv":
        _build_missing_results_and_inputs(plan, run.dataset.questions, original_ids)
        table = pa.table(join_scores_with_questions(scores, read_question_table(run.dataset.questions)))
        rows = restore_original_ids(table, original_ids).to_pylist()
        write_csv(path, table.column_names, (row.values() for row in rows))
    else:
        _build_missing_results_and_inputs(plan, original_ids)
        scores = restore_original_ids(scores, original_ids)
        write_submission_json(path, scores["question_id"].to_pylist(), scores["answer"].to_pylist())


def _find_finished_run(plans: list[Plan], run_directory: Path) -> tuple[Plan, PlannedRun]:
    runs = ((plan, run) for plan in plans for run in plan.run_planner.run_by_scores.values())
    matches = ((plan, run) for plan, run in runs if run.inference_directory.path.resolve() == run_directory.resolve())
    plan, run = next(matches, (None, None))
    if not (plan and run and plan.graph[run.scores] in plan.store_state.finished):
        raise UserError(f"{run_directory} is not a finished run of these studies. See the `run` column of scores.csv.")
    return plan, run


def _build_vqa_annotations(questions: pa.Table) -> list[dict[str, object]]:
    return [
        {
            **{name: row[name] for name in ("question_id", "image_id", "question_type", "answer_type")},
            "multiple_choice_answer": row["answer"],
            # The official evaluator distinguishes annotators by `answer_id`.
            "answers": [{"answer": text, "answer_id": number} for number, text in enumerate(row["answers"], 1)],
        }
        for row in questions.to_pylist()
    ]


def _get_default_run(plan: Plan) -> RunConfig:
    """Return the run that has the study's top-level settings, without the overrides of any table."""
    ((cell,),) = expand_grid(plan.context, GridSettings())
    return cell.runs[0]


def _build_missing_results_and_inputs(plan: Plan, *directories: ResultDirectory | None) -> None:
    plan.refresh_store_state()
    targets = [plan.graph[directory] for directory in directories if directory]
    for result in plan.store_state.list_pending_results(targets):
        plan.execute_spec(plan.build_spec(result))
