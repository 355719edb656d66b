"""Times the products of config/lp-focal.yaml at full size and with three seeds, on synthetic results.

    python -m benchmarks.tables [CHECKOUT]

CHECKOUT is a checkout of vqaflow 0.1, whose single job for all products is then timed on the same files.
Each job runs in its own process, and its time includes Python's startup.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from vqaflow.engine.graph import Result
from vqaflow.engine.record import LineageEntry, Record, compute_file_manifest
from vqaflow.engine.stage import ResultDirectory
from vqaflow.io.files import write_json
from vqaflow.maintenance.invocations import Invocation
from vqaflow.planning.plan import Plan
from vqaflow.scheduler.study_loading import build_plan
from vqaflow.stages.products import ProductStage

from benchmarks.synthetic_results import SyntheticResults, hardlink_files

CONFIG_FILE = "config/lp-focal.yaml"
# These two scripts run under vqaflow 0.1, so they use its names.
PREVIOUS_RELEASE_PLAN_SCRIPT = """
import json, sys
from vqaflow.study.records import Start
plan = Start([sys.argv[1]], {"data_dir": sys.argv[2], "results_dir": sys.argv[3]}).plan()
plan.freeze([plan.target])
runs = [
    [run.run.settings.split.kind, run.run.settings.fraction]
    + [result.address for result in (run.data.questions, run.examples, run.predictions, run.scores)]
    for run in plan.planner.runs.values()
]
spec = plan.spec(plan.target)
print(json.dumps([spec.program, spec.address, spec.needs, runs]))
"""
PREVIOUS_RELEASE_RUN_SCRIPT = """
import sys, time
sys.path.insert(0, sys.argv.pop(1))
from vqaflow import job
from vqaflow.report.sheet import Sheet
write = Sheet.write
def write_and_print_time(*arguments):
    write(*arguments)
    print(time.time(), time.process_time())
Sheet.write = write_and_print_time
job.main()
"""


@dataclass(frozen=True)
class ProcessTime:
    wall_seconds: float = 0
    cpu_seconds: float = 0

    def __add__(self, other: ProcessTime) -> ProcessTime:
        return ProcessTime(self.wall_seconds + other.wall_seconds, self.cpu_seconds + other.cpu_seconds)

    @classmethod
    def measure(cls, function: Callable[[], object]) -> ProcessTime:
        """Return the wall time of calling `function`, and the CPU time of the child processes that it waits for."""
        before = os.times()
        function()
        after = os.times()
        cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
        return cls(after.elapsed - before.elapsed, cpu_seconds)

    def print_row(self, name: str) -> None:
        print(f"{name:34}{self.wall_seconds:9.1f}{self.cpu_seconds:13.1f}", flush=True)


@dataclass(frozen=True)
class RunAddresses:
    """One run's split type and training fraction, and the addresses of its results that the products read."""

    split_type: str
    fraction: float
    questions: str
    examples: str
    predictions: str
    scores: str


def assign_synthetic_results(
    synthetic: SyntheticResults, runs: list[RunAddresses], addresses: list[str]
) -> dict[str, ResultDirectory]:
    """Return a synthetic result for each of `addresses`. An address that none of `runs` has is a prior's scores."""
    directories: dict[str, ResultDirectory] = {}
    for run in runs:
        directories[run.questions] = synthetic.questions
        directories[run.examples] = synthetic.get_examples(run.split_type, run.fraction)
        directories[run.predictions], directories[run.scores] = next(synthetic.get_run_iterator(run.split_type))
    prior_results = synthetic.get_run_iterator(runs[0].split_type)
    return {address: directories.get(address) or next(prior_results)[1] for address in addresses}


def store_product_inputs(plan: Plan, synthetic: SyntheticResults) -> None:
    """Add to the store of `plan` a finished synthetic result for every input of its products."""
    runs = []
    for run in plan.run_planner.run_by_scores.values():
        addresses = [output.address for output in (run.dataset.questions, run.examples, run.predictions, run.scores)]
        runs.append(RunAddresses(run.config.settings.split.kind, run.config.settings.fraction, *addresses))
    dependencies = (result for output in plan.products.outputs for result in output.result.dependencies)
    inputs = {result.address: result for result in dependencies if not isinstance(result.stage, ProductStage)}
    get_manifest = cache(compute_file_manifest)
    for address, source in assign_synthetic_results(synthetic, runs, list(inputs)).items():
        result, identity = inputs[address], inputs[address].identity
        hardlink_files(source.path, result.directory.path)
        Record(
            address=address,
            finished="",
            recipe=identity.config_digest,
            lineage=[_create_lineage_entry(ancestor) for ancestor in result.ancestors_and_self[:-1]],
            settings=identity.settings,
            inputs=identity.inputs,
            code=identity.code,
            **get_manifest(source),
        ).write(result.directory)


def _create_lineage_entry(result: Result) -> LineageEntry:
    return LineageEntry(result.address, result.identity.config_digest, "", result.identity.code, [], {}, [])


def measure_current_release(directory: Path, synthetic: SyntheticResults) -> tuple[ProcessTime, ProcessTime]:
    """Return the time that this checkout takes to build the tables, and to build all products, in `directory`."""
    overrides = {"data_dir": str(directory / "data"), "results_dir": str(directory / "current")}
    plan = build_plan(Invocation([CONFIG_FILE], overrides))
    store_product_inputs(plan, synthetic)
    times = {}
    for output in plan.products.outputs:
        times[output.result] = ProcessTime.measure(partial(plan.execute_spec, plan.build_spec(output.result, output)))
        times[output.result].print_row(f"{output.result.rule} {output.name}")
    print(f"The page has {plan.products.page_output.files['report.html'].stat().st_size / 1e6:.1f} MB, without images.")
    table_times = (times[result] for result in times if result.rule == "tabulate")
    return sum(table_times, ProcessTime()), sum(times.values(), ProcessTime())


def measure_previous_release(
    directory: Path, synthetic: SyntheticResults, checkout: Path
) -> tuple[ProcessTime, ProcessTime]:
    """Return the time that vqaflow 0.1 in `checkout` takes to build the tables, and to build all products.

    Its single job writes the tables first, so their time ends when the last table is written.
    """
    results_directory, output_lines = directory / "previous", []

    def run_script(script: str, *arguments: object) -> None:
        command = [sys.executable, "-c", script, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(checkout / "pipeline"), "PYTHONDONTWRITEBYTECODE": "1"}
        output_lines[:] = subprocess.check_output(command, cwd=checkout, env=environment, text=True).splitlines()

    run_script(PREVIOUS_RELEASE_PLAN_SCRIPT, CONFIG_FILE, directory / "data", results_directory)
    program, job_address, input_addresses, run_fields = json.loads(output_lines[-1])
    runs = [RunAddresses(*fields) for fields in run_fields]
    for address, source in assign_synthetic_results(synthetic, runs, input_addresses).items():
        target = ResultDirectory(results_directory / "store" / address)
        hardlink_files(source.path, target.path)
        write_json(target.record_path, {"files": []})
    run_job = partial(run_script, PREVIOUS_RELEASE_RUN_SCRIPT, program, results_directory, job_address)
    start_time = time.time()
    total_time = ProcessTime.measure(run_job)
    tables_end_time, cpu_seconds = map(float, output_lines[-1].split())
    return ProcessTime(tables_end_time - start_time, cpu_seconds), total_time


def main(checkout: str | None = None) -> None:
    with tempfile.TemporaryDirectory(dir="results") as temporary_directory:
        directory = Path(temporary_directory).absolute()
        # This directory selects the published features, so the tables include the comparison with published scores.
        (directory / "data/trainval").mkdir(parents=True)
        synthetic = SyntheticResults(directory / "synthetic")
        print(f"{'job':34}{'seconds':>9}{'CPU seconds':>13}")
        current_times, previous_times = measure_current_release(directory, synthetic), (None, None)
        if checkout:
            previous_times = measure_previous_release(directory, synthetic, Path(checkout).absolute())
    for name, current, previous in zip(("all tables", "all products"), current_times, previous_times, strict=True):
        current.print_row(name)
        if previous:
            previous.print_row("  in vqaflow 0.1")
            wall_speedup = previous.wall_seconds / current.wall_seconds
            print(f"{'  speedup':34}{wall_speedup:9.1f}{previous.cpu_seconds / current.cpu_seconds:13.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
