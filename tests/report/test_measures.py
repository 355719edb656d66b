"""A measure is declared once, and every product reports it without training, predicting or scoring again."""

import json
import sys

import pandas as pd
import pytest
from vqaflow import api, cli
from vqaflow.errors import UserError
from vqaflow.evaluation.measures import MEASURES, Measure
from vqaflow.implementations import FUNCTION_BY_STAGE_TYPE
from vqaflow.planning.plan import Plan
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.stages.products import ProductStage

from tests.support import studies
from tests.support.vqa_files import create_annotation, save_json

DECLARATIONS = """
    def compute_no_share(answers):
        return 100 * answers["answer"].to_pylist().count("no") / len(answers)

    def compute_exact_match(answers):
        return 100 * sum(row["answer"] == row["truth"] for row in answers.to_pylist()) / len(answers)

    MEASURES += [
        Measure(
            key="no_share", title="Says no", note="how often the prediction is no.",
            compute=compute_no_share, columns=("answer",), answer_type="yes/no",
        ),
        Measure(
            key="exact", title="Exact match", note="predictions that equal the main reference.",
            compute=compute_exact_match, columns=("answer", "truth"), is_default=True,
        ),
    ]
"""


def compute_error_rate(answers):
    return 100 * sum(row["answer"] != row["truth"] for row in answers.to_pylist()) / len(answers)


TEST_MEASURES = [
    Measure(
        key="errors",
        title="Errors",
        note="lower is better.",
        compute=compute_error_rate,
        columns=("answer", "truth"),
        is_higher_better=False,
        is_default=True,
    ),
    Measure(key="undefined", title="Undefined", compute=lambda answers: None, is_default=True),
    Measure(key="unrequested", title="Unrequested", compute=lambda answers: 1),
]


def write_evaluation_files(directory):
    """Write annotations and two prediction files, with 3 and 1 exact matches out of 4, and return their paths."""
    annotations = [create_annotation(key, ["red"] * 10) for key in range(4)]
    first, second = ({key: "red" if key < count else "blue" for key in range(4)} for count in (3, 1))
    files = {"annotations": annotations, "first": first, "second": second}
    return [save_json(directory / f"{name}.json", content) for name, content in files.items()]


def compute_expected_error_rates(study_path, split):
    """Return the error rate of the trained runs on `split`, by γ."""
    answers = api.load_answers(study_path, split)
    return 100 * (answers.answer != answers.truth).groupby(answers.gamma).mean()


@pytest.fixture(scope="module")
def declared_measures():
    MEASURES.extend(TEST_MEASURES)
    yield
    del MEASURES[-len(TEST_MEASURES) :]


@pytest.fixture(scope="module")
def study_path(declared_measures, scene_files, tmp_path_factory):
    """A study that reports `TEST_MEASURES` for runs, a sweep, a prediction file, a named test set and the controls."""
    directory = tmp_path_factory.mktemp("measures")
    test_ids = [image * 1000 + index for image in range(61, 91) for index in range(3)]
    predictions = save_json(directory / "no.json", dict.fromkeys(test_ids, "no"))
    questions = pd.DataFrame({"image": [61, 62, 63], "question": "Is it red?", "answer": ["no", "yes", "purple"]})
    questions.to_csv(directory / "extra.csv", index=False)
    gammas, sweep = {"gamma": [0, 2]}, {"label": "sweep", "select": {"gamma": [0, 2]}}
    overrides = {
        "seeds": [0, 1],
        "split.validation": 0.1,
        "training.learning_rate": 0.01,
        "controls": {"enabled": True, "tables": ["main"], "twin_models": []},
        "tests.extra.questions": str(directory / "extra.csv"),
        "tables": {
            "main": {"rows": gammas, "metrics": ["errors", "undefined", "shuffled"]},
            "defaults": {"rows": [{"label": "file", "predictions": str(predictions)}, sweep]},
            "extra": {"rows": [{"label": "plain", "gamma": 0}, sweep], "scored_on": "extra", "metrics": "errors"},
            "types": {"kind": "question_types", "rows": {"gamma": [2]}},
        },
        "figures": {"lines": {"kind": "lines", "rows": gammas, "metrics": ["errors", "undefined"]}},
    }
    return studies.run_study(studies.create_config(scene_files, directory, overrides)).study_directory.path


def test_appended_declarations_reach_every_product_and_rebuild_nothing_else(checkout):
    checkout.write_config({"tables": {"main": {"rows": {"gamma": [0, 2]}, "metrics": ["overall", "no_share"]}}})
    assert "no_share is not a metric" in checkout.run_command("snakemake", "-n", check=False).output
    addresses = checkout.list_stored_addresses()

    checkout.append_to_module("evaluation.measures", DECLARATIONS)
    assert checkout.run_snakemake() == ["all", "page", "tabulate"]
    new_rules = {address.partition("/")[0] for address in checkout.list_stored_addresses() - addresses}
    assert new_rules == {"page", "tabulate"}

    answers = api.load_answers(checkout.study_directory, "test")
    yes_no = answers[answers.answer_type == "yes/no"]
    no_share = (100 * (yes_no.answer == "no").groupby(yes_no.gamma).mean()).tolist()
    exact = (100 * (answers.answer == answers.truth).groupby(answers.gamma).mean()).tolist()
    for name in ("tables/main.md", "tables/main.tex", "report.html"):
        text = (checkout.study_directory / name).read_text()
        assert "Says no: how often the prediction is no." in text
        assert text.count("Says no") > 1  # in the header too
        assert f"{no_share[0]:.2f}" in text
    assert 'data-title="Says no"' in (checkout.study_directory / "report.html").read_text()
    table = pd.read_csv(checkout.study_directory / "tables/main.csv")
    assert table.no_share.tolist() == pytest.approx(no_share, abs=1e-4)
    assert "exact" not in table
    scores = studies.read_scores(checkout.study_directory).query("split == 'test'")
    assert scores.no_share.tolist() == pytest.approx(no_share, abs=1e-4)
    assert scores.exact.tolist() == pytest.approx(exact, abs=1e-4)

    annotations, predictions, _ = write_evaluation_files(checkout.directory)
    command = ["vqaflow", "evaluate", predictions, "--annotations", annotations]
    report = json.loads(checkout.run_command(*command, "--json").stdout)
    assert (report["exact"], report["normalised"]["exact"], "no_share" in report) == (75, 75, False)
    text = checkout.run_command(*command).stdout
    assert "75.00  Exact match\n" in text
    assert "Exact match: predictions that equal the main reference." in text


def test_only_product_stages_import_measures():
    registry = ComponentRegistry()
    importers = [
        stage_type
        for stage_type in FUNCTION_BY_STAGE_TYPE
        if "vqaflow.evaluation.measures" in registry.compute_stage_digests(stage_type)
    ]
    assert importers
    assert all(issubclass(stage_type, ProductStage) for stage_type in importers)


def test_importing_measures_loads_neither_numpy_nor_pyarrow(tmp_path):
    code = "import sys, vqaflow.evaluation.measures; print({'numpy', 'pyarrow'} & sys.modules.keys())"
    assert studies.run_command(sys.executable, "-c", code, cwd=tmp_path).stdout == "set()\n"


def test_misspelled_measure_key_gets_a_suggestion(declared_measures, scene_files, tmp_path):
    with pytest.raises(UserError, match="Did you mean errors"):
        Plan(studies.create_config(scene_files, tmp_path, {"tables": {"main": {"metrics": "erors"}}}))


def test_gain_in_computed_measure_has_no_interval_and_no_shuffled_part(study_path):
    table, text = pd.read_csv(study_path / "tables/main.csv"), (study_path / "tables/main.md").read_text()
    expected = compute_expected_error_rates(study_path, "test")
    assert table.errors.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert table["errors gain"][1] == pytest.approx(expected[2] - expected[0], abs=1e-4)
    assert table["errors gain low"].isna().all()
    assert "errors gain beyond shuffled" not in table
    assert "Only a gain in accuracy has an interval." in text


def test_lowest_value_is_bold_if_lower_is_better(study_path):
    errors = pd.read_csv(study_path / "tables/defaults.csv").errors
    text = (study_path / "tables/defaults.md").read_text()
    cells = [line.split("|")[-2].strip() for line in text.splitlines()[2:4]]
    assert [cell.startswith("**") for cell in cells] == (errors == errors.min()).tolist() != [True, True]


def test_undefined_measure_is_empty_where_requested_and_omitted_by_default(study_path):
    assert pd.read_csv(study_path / "tables/main.csv").undefined.isna().all()
    assert "undefined" not in pd.read_csv(study_path / "tables/defaults.csv")
    scores = studies.read_scores(study_path)
    assert scores.undefined.isna().all()
    assert "unrequested" not in scores


def test_shuffled_measure_equals_the_controls_column(study_path):
    controls = pd.read_csv(study_path / "tables/controls.csv").query("answer_type == 'Overall'")
    assert pd.read_csv(study_path / "tables/main.csv").shuffled.tolist() == controls.shuffled[:2].tolist()


def test_measure_uses_the_questions_of_prediction_file_sweep_and_named_test_set(study_path):
    answers = api.load_answers(study_path, "test")
    truths = answers[answers.gamma.isna()].truth
    defaults, extra = (pd.read_csv(study_path / f"tables/{name}.csv") for name in ("defaults", "extra"))
    assert defaults.errors[0] == pytest.approx(100 * (truths != "no").mean(), abs=1e-4)
    gamma = int(defaults.chosen[1].removeprefix("γ = "))
    assert defaults.errors[1] == pytest.approx(compute_expected_error_rates(study_path, "test")[gamma], abs=1e-4)
    expected = compute_expected_error_rates(study_path, "extra")
    assert extra.errors.tolist() == pytest.approx([expected[0], expected[gamma]], abs=1e-4)


def test_default_measure_is_in_controls_and_question_type_tables(study_path):
    controls = pd.read_csv(study_path / "tables/controls.csv").query("answer_type == 'Errors'")
    assert controls.test[:2].tolist() == pd.read_csv(study_path / "tables/main.csv").errors.tolist()
    assert controls.test.notna().tolist() == [True] * 5  # two methods and three priors
    answers = api.load_answers(study_path, "test").query("gamma == 2")
    expected = 100 * (answers.answer != answers.truth).groupby(answers.question_type).mean()
    by_type = pd.read_csv(study_path / "tables/types.csv", index_col="question_type")["Errors γ = 2"]
    assert dict(by_type.drop("All")) == pytest.approx(dict(expected), abs=1e-4)


def test_evaluate_compares_default_measures_of_two_files(declared_measures, tmp_path, capsys):
    annotations, first, second = map(str, write_evaluation_files(tmp_path))
    arguments = ["evaluate", first, "--against", second, "--annotations", annotations]
    cli.main([*arguments, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["gain"]["errors"] == {"mean": -50, "low": None, "high": None}
    assert (report["undefined"], "undefined" in report["gain"]) == (None, False)
    cli.main(arguments)
    assert "25.00   75.00  -50.00  Errors\n" in capsys.readouterr().out
