"""The `vqaflow` command line: its argument parser, and the dispatch to each command's handler."""

import argparse
import pkgutil
import sys
from argparse import ArgumentParser
from pathlib import Path

from vqaflow.errors import UserError

SNAKEMAKE_OUTPUT_FLAG = "--snakemake-output"
DEFAULT_CONFIG = "config/config.yaml"
# Each handler is `module:function` in this package. Only that module is imported, so that a command starts quickly.
HANDLER_BY_COMMAND = {
    "init": "init:init_project",
    "run": "run:run_study",
    "check": "check:check_environment",
    "plan": "plan:print_cost_estimate",
    "try": "trial:try_user_code",
    "status": "status:print_study_status",
    "tables": "status:write_partial_products",
    "keep": "cleanup:reuse_finished_results",
    "prune": "cleanup:prune_unused_results",
    "evaluate": "evaluate:evaluate_predictions",
    "features": "convert:import_feature_files",
    "ask": "predict:ask_question",
    "predict": "predict:predict_answers",
    "export": "convert:export_study_files",
}
HELP_BY_COMMAND = {
    "init": "Create a project directory with editable copies of the studies and the Slurm profile.",
    "run": "Run a study in the working directory: compute the missing and outdated results.",
    "check": "Test the GPU, the shared directories, file locks and detectron2 in one short job, and suggest fixes.",
    "plan": "Estimate a study's jobs, compute hours and disk space, without downloading or running anything.",
    "try": "Run a study's user-defined code on one batch of generated scenes, in this process.",
    "status": "Show each run as done, in progress, failed or pending, and what changed.",
    "tables": "Write the tables from the finished runs, and mark the missing cells.",
    "keep": "After a harmless edit or an upgrade, reuse the finished results that differ from the plan only in code.",
    "prune": "List the results that no study references, and delete them after confirmation.",
    "evaluate": "Print the official VQA accuracy of a result file.",
    "features": "Import published region features into a feature store.",
    "ask": "Print a trained model's top answers to a question about an image.",
    "predict": "Answer a file of questions with a trained model.",
    "export": "Write a study's split in the VQA-CP format, its answer list, or a run's answers.",
}


def main(argv: list[str] | None = None) -> None:
    if sys.version_info < (3, 14):  # noqa: UP036, since an editable install keeps its old Python after `git pull`
        sys.exit(f"vqaflow needs Python 3.14, but {sys.executable} is older. Reinstall it, such as with `make demo`.")
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"] and not {"-h", "--help"} & set(argv):
        arguments = argparse.Namespace(command="run", options=argv[1:])  # Snakemake parses these options
    else:
        arguments = build_parser().parse_args(argv)
    try:
        pkgutil.resolve_name(f"vqaflow.cli.{HANDLER_BY_COMMAND[arguments.command]}")(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        sys.exit(f"vqaflow: {error}")


def build_parser() -> ArgumentParser:
    description = "A workflow for Visual Question Answering research."
    root_parser = ArgumentParser(prog="vqaflow", description=description, suggest_on_error=True)
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str) -> ArgumentParser:
        return subparsers.add_parser(name, help=HELP_BY_COMMAND[name], description=HELP_BY_COMMAND[name])

    def add_study_command(name: str, default_study: str = "each study that has run") -> ArgumentParser:
        parser = add_command(name)
        parser.add_argument("--configfile", nargs="+", default=[], metavar="FILE", help=f"by default, {default_study}")
        parser.add_argument("--config", nargs="+", default=[], metavar="KEY=VALUE", help="overrides, as in Snakemake")
        return parser

    def add_model_command(name: str) -> ArgumentParser:
        parser = add_command(name)
        parser.add_argument("run", type=Path, metavar="RUN", help="a directory from the `run` column of scores.csv")
        parser.add_argument("--features", type=Path, metavar="FILE", help="the imported feature store, if it has moved")
        parser.add_argument("--trust-code", action="store_true", help="let the run execute the code in its directory")
        return parser

    add = add_command("init").add_argument
    add("directory", type=Path, metavar="DIR")
    add("--questions", nargs="+", default=[], metavar="[PART=]FILE", help="your questions: CSV, JSON, xlsx or Parquet")
    add("--annotations", nargs="+", default=[], metavar="[PART=]FILE", help="the answers, if in separate files")
    add("--images", type=Path, metavar="DIR", help="the images, as a directory or a zip archive")
    add("--columns", nargs="+", default=[], metavar="ROLE=NAME", help="your column names, such as image=photo")

    run_parser = add_study_command("run", DEFAULT_CONFIG)
    run_parser.epilog = "All other options are passed to Snakemake: see `snakemake --help`."
    add = run_parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help="a stage, such as train, or a file; by default, the whole study")
    add("-c", "--cores", metavar="N", help="the number of cores to use on this machine")
    add("--profile", metavar="NAME", help="slurm, to submit the jobs to a cluster")
    add("-n", "--dry-run", action="store_true", help="list the jobs without running them")
    add(SNAKEMAKE_OUTPUT_FLAG, action="store_true", help="show Snakemake's native output, and each epoch")

    add = add_study_command("check", DEFAULT_CONFIG).add_argument
    add("--profile", action="append", default=[], help="such as slurm; without a profile, this machine is checked")
    add("--sdm", nargs="+", default=[], metavar="METHOD", help="conda, for a study that needs detectron2")

    add = add_study_command("plan", DEFAULT_CONFIG).add_argument
    add("--profile", action="append", default=[], help="such as slurm, to apply the site's time limits")
    add("--json", action="store_true", help="print JSON")

    add_study_command("try", DEFAULT_CONFIG)
    add_study_command("status")
    add_study_command("tables")

    add = add_study_command("keep").add_argument
    add("--yes", action="store_true", help="do not ask for confirmation")
    add("--edited", action="store_true", help="include results of vqaflow 0.1 whose user-defined code has been edited")

    add = add_study_command("prune").add_argument
    add("--yes", action="store_true", help="do not ask for confirmation")
    add("--old", action="store_true", help="include the results of vqaflow 0.1 that `keep` has not migrated")

    add = add_command("evaluate").add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="a table with an id and an answer for each question")
    add("--annotations", type=Path, nargs="+", required=True, metavar="FILE", help="in any format that init reads")
    add("--columns", nargs="+", default=[], metavar="ROLE=NAME", help="such as prediction=text id=qid")
    add("--against", type=Path, metavar="PREDICTIONS", help="a second file, to compare the first with")
    add("--json", action="store_true", help="print JSON")

    add = add_command("features").add_argument
    add("action", choices=["import"])
    sources_help = "TSV, npz, npy, pth or HDF5 files, or directories or archives of such files"
    add("sources", type=Path, nargs="+", metavar="SOURCE", help=sources_help)
    add("--out", type=Path, required=True, metavar="FILE")

    add = add_model_command("ask").add_argument
    add("image", metavar="IMAGE", help="an image file; for a run on imported features, an image id")
    add("question", metavar="QUESTION")
    add("--top", type=int, default=5, help="the number of answers to print")
    add("--picture", type=Path, metavar="FILE", help="save the image with a heatmap of the model's attention")
    add("--grad-cam", action="store_true", help="draw the heatmap from Grad-CAM instead of the attention")

    add = add_model_command("predict").add_argument
    add("questions", type=Path, metavar="QUESTIONS", help="in any format that init reads; answers are not needed")
    add("--images", type=Path, nargs="+", default=[], metavar="DIR", help="directories or zip archives of the images")
    add("--columns", nargs="+", default=[], metavar="ROLE=NAME", help="such as image=photo")
    add("--out", type=Path, required=True, metavar="FILE", help=".json for a VQA result file, or .csv")

    add = add_study_command("export", f"{DEFAULT_CONFIG}; for answers, each study that has run").add_argument
    add("content", choices=["split", "answer-list", "answers"])
    add("run", type=Path, nargs="?", metavar="RUN", help="for answers: a directory from the `run` column of scores.csv")
    add("--out", type=Path, required=True, metavar="PATH", help="a directory for the split; .json, or .csv for answers")
    return root_parser
