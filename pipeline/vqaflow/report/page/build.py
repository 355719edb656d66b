"""The page stage, which writes report.html, scores.csv and scores.json."""

import base64
import gzip
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from vqaflow.io.files import write_text
from vqaflow.report import scores_csv
from vqaflow.report.page import comparison, methods, summary
from vqaflow.report.result_set import ResultSet
from vqaflow.report.tables.rendering import RenderedTable
from vqaflow.stages.directories import PageDirectory, TableDirectory
from vqaflow.stages.products import PageStage


def build_report_page(stage: PageStage, output: PageDirectory) -> None:
    """Write report.html, scores.csv and scores.json to `output`."""
    result_set = ResultSet(stage.runs, stage)
    tables = {name: RenderedTable.read(directory) for name, directory in stage.tables}
    entries = scores_csv.list_score_entries(stage, result_set)
    varied_keys = scores_csv.list_varied_keys(result_set.all_runs)
    measure_keys = {key for table in tables.values() for key in table.measure_keys}
    scores_csv.write_scores_csv(output, entries, varied_keys, measure_keys)
    scores_csv.write_scores_json(output, entries, varied_keys, stage)

    runs = [run for run in result_set.all_runs if not run.entry.tested_on]
    trained_methods = methods.group_finished_runs_by_method(runs)
    loader = jinja2.FunctionLoader(_read_asset)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template("page.html").render(
        include_asset=lambda name: Markup(_read_asset(name)),
        study_name=stage.name,
        summary=summary.summarise_study(runs, entries),
        tables=tables,
        figures=[(figure, comparison.make_data_url(figure.folder.png.read_bytes(), "png")) for figure in stage.figures],
        shifts=summary.build_distribution_shifts(runs),
        methods=trained_methods,
        majority_settings=methods.find_majority_settings(trained_methods),
        data={
            "exports": {name: _read_table_exports(directory) for name, directory in stage.tables},
            "comparisons": comparison.build_comparisons(entries, result_set),
            "curves": list(map(methods.build_training_curves, trained_methods)),
        },
        plotly=_compress_plotly_script(),
    )
    write_text(output.page, page)


def _read_asset(name: str) -> str:
    return (files("vqaflow.report.page") / name).read_text("utf-8")


def _read_table_exports(directory: TableDirectory) -> dict[str, str]:
    return {file.suffix[1:]: file.read_text("utf-8") for file in (directory.latex, directory.csv, directory.markdown)}


@cache
def _compress_plotly_script() -> str:
    """Return Plotly's script as base64 of gzip, a third of its size. The page unpacks it to show the curves."""
    script = (files("plotly") / "package_data/plotly.min.js").read_bytes()
    return base64.b64encode(gzip.compress(script, 6, mtime=0)).decode()
