"""The tables of a study: their numbers, intervals, published values and escaping."""

import csv
import json
import re
import shutil
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from vqaflow.data.file_names import get_question_file_names
from vqaflow.evaluation.accuracy import estimate_paired_difference
from vqaflow.io.parquet import read_table, write_table
from vqaflow.stages.directories import TableDirectory

from tests.features.test_importing import create_random_images, write_tsv
from tests.support import browsers, studies
from tests.support.vqa_files import save_json

SPECIAL_TEXT = "=cmd() <script>window.ran=1</script> 100% a_b _c_ $x$ \\input{x} | &"


@pytest.fixture(scope="module")
def plan(scene_files, tmp_path_factory):
    """A study whose captions, labels, questions, answers and types all contain special characters."""
    directory = tmp_path_factory.mktemp("report")
    rows = [
        (key, f"{SPECIAL_TEXT} {key % 3}?", [SPECIAL_TEXT, "yes"][key % 2], SPECIAL_TEXT)
        for key in range(1, 61)
        for _ in range(2)
    ]
    pd.DataFrame(rows, columns=["image", "question", "answer", "answer_type"]).to_csv(directory / "q.csv", index=False)
    table_rows = [{"label": SPECIAL_TEXT, "gamma": 0}, {"label": "[ours]"}]
    figures = {name: {"rows": table_rows} for name in ["lines", "cases", "grad_cam"]}
    figures |= {name: {} for name in ["weights", "question_lengths", "top_answers"]}
    overrides = {
        "data": {"source": "table", "questions": "q.csv", "photos": str(scene_files / "train2014.zip")},
        "seeds": [0, 1],
        "controls.enabled": True,
        "tables": {"main": {"caption": SPECIAL_TEXT, "rows": table_rows}, "sizes": {"kind": "counts"}},
        "figures": {name: {"kind": name, "caption": SPECIAL_TEXT, **settings} for name, settings in figures.items()},
    }
    plan = studies.run_study(studies.create_config(directory, directory / "results", overrides))
    assert all((plan.study_directory.path / name).stat().st_size for name in plan.products.output_file_names)
    return plan


@pytest.fixture(scope="module")
def study_path(plan):
    return plan.study_directory.path


def test_cell_shows_mean_and_deviation_over_seeds(study_path):
    runs = studies.read_scores(study_path).query("split == 'test' and not blind").groupby("gamma").overall
    table = pd.read_csv(study_path / "tables/main.csv")
    assert table["overall"].tolist() == pytest.approx(runs.mean().tolist(), abs=1e-3)
    assert table["overall sd"].tolist() == pytest.approx(runs.std().tolist(), abs=1e-3)
    assert table["overall gain"][1] == pytest.approx(runs.mean().diff()[2], abs=1e-3)
    assert f"{table.overall[0]:.2f} ± {table['overall sd'][0]:.2f} (2)" in (study_path / "tables/main.md").read_text()


def test_gain_beyond_shuffled_is_difference_of_differences(study_path):
    controls = pd.read_csv(study_path / "tables/controls.csv").query("answer_type == 'Overall'").set_index("method")
    assert list(controls.index[2:]) == ["Prior", "Inverted prior", "Test prior (uses test labels)"]
    gain = controls.iloc[1][["test", "shuffled", "blind"]] - controls.iloc[0][["test", "shuffled", "blind"]]
    assert controls.iloc[1]["gain beyond shuffled"] == pytest.approx(gain.test - gain.shuffled, abs=1e-3)
    assert controls.iloc[1]["gain beyond blind"] == pytest.approx(gain.test - gain.blind, abs=1e-3)
    blind_scores = studies.read_scores(study_path).query("split == 'test' and blind and gamma")
    assert controls.iloc[1].blind == pytest.approx(blind_scores.overall.mean(), abs=1e-3)


def test_table_reads_each_score_file_once(plan, monkeypatch, tmp_path):
    open_counts, open_file = Counter(), pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda path: open_counts.update([path]) or open_file(path))
    (controls,) = (output.result.stage for output in plan.products.outputs if output.name == "controls")
    studies.run_stage(controls, TableDirectory(tmp_path))
    assert (tmp_path / "table.csv").read_text() == (plan.study_directory.path / "tables/controls.csv").read_text()
    assert [open_counts[run.scores.table] for run in controls.runs] == [1] * 8  # 2 methods, 2 blind twins, 2 seeds


def test_interval_uses_the_questions_of_its_column(scene_files, tmp_path):
    """The table has two splits and a subsample of one. Random scores make any two runs differ."""
    columns = [{"label": "A"}, {"label": "B", "split.kind": "changing_priors"}, {"label": "C", "max_predictions": 40}]
    table = {"rows": {"gamma": [0, 2]}, "columns": columns, "metrics": "other", "accuracy": "simple"}
    overrides = {"blind": True, "seeds": [0, 1], "tables": {"t": table}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    rng, frames = np.random.default_rng(0), {}
    for scores in plan.run_planner.run_by_scores:
        frame = pd.read_parquet(scores.table).assign(simple=lambda rows: rng.random(len(rows)))
        write_table(scores.table, pa.Table.from_pandas(frame))
        frames[scores] = frame.query("split == 'test' and answer_type == 'other'")
    stage = plan.products.outputs[0].result.stage
    studies.run_stage(stage, TableDirectory(tmp_path))
    row = pd.read_csv(tmp_path / "table.csv").iloc[1]
    for label, cell in zip("ABC", stage.layout.cells[1], strict=True):
        method, baseline = (np.array([frames[run].simple for run in runs]) for runs in (cell.runs, cell.baseline.runs))
        gain = estimate_paired_difference(100 * (method - baseline), pd.factorize(frames[cell.runs[0]].image_id)[0])
        assert row[f"{label} other gain high"] == pytest.approx(gain.mean + gain.margin_of_error, abs=1e-4)


def test_prior_predicts_frequent_and_inverted_prior_rare_training_answer(tmp_path):
    overrides = {"data": {"source": "scenes", "images": 900}, "blind": True, "controls.enabled": True}
    study_path = studies.run_study(studies.create_config(tmp_path, tmp_path, overrides)).study_directory.path
    yes_no = pd.read_csv(study_path / "tables/controls.csv").query("answer_type == 'Yes/No'").set_index("method").test
    # The answer is yes in 80% of train and no in 80% of test. A minority vote earns a partial score.
    assert yes_no["Prior"] == pytest.approx(30, abs=6)
    assert yes_no["Inverted prior"] == pytest.approx(68, abs=7)


def test_csv_escapes_formulas(study_path):
    rows = [row for path in study_path.rglob("*.csv") for row in csv.reader(path.read_text().splitlines())]
    cells = [cell for row in rows for cell in row]
    assert f"'{SPECIAL_TEXT}" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_latex_compiles_and_escapes_special_characters(study_path, tmp_path):
    text = studies.render_latex("".join(path.read_text() for path in study_path.glob("tables/*.tex")), tmp_path)
    assert all(part in text for part in ("=cmd() <script>window.ran=1</script> 100%", "$x$ \\input{x}", "[ours]"))


def test_page_escapes_markup(study_path, browser):
    with browsers.open_report_page(browser, study_path) as page:
        page.click("#all-cases")
        assert page.locator("#cases .card").count() == 24
        assert page.locator("#cases h4").first.inner_text().startswith(SPECIAL_TEXT)
        assert page.locator(".result-table th", has_text=SPECIAL_TEXT).count() > 0
        assert SPECIAL_TEXT in page.inner_text(".finding")
        browsers.show_curves(page)
        assert page.locator("#accuracy-chart .legendtext").first.text_content() == SPECIAL_TEXT
        assert page.evaluate("window.ran") is None
        assert page.evaluate("[...document.images].filter((image) => image.naturalWidth).length") == 7


@pytest.mark.parametrize("seed_count", [2, 3, 10])
@pytest.mark.parametrize(("seed_sd", "image_sd", "noise_sd"), [(0, 0, 30), (2, 0, 5), (0, 15, 5), (1, 15, 30)])
def test_interval_covers_true_difference(seed_count, seed_sd, image_sd, noise_sd):
    rng, images, covered = np.random.default_rng(0), np.repeat(np.arange(100), 5), []
    for _ in range(1000):
        effects = rng.normal(0, seed_sd, (seed_count, 1)) + rng.normal(0, image_sd, 100)[images]
        estimate = estimate_paired_difference(3 + effects + rng.normal(0, noise_sd, (seed_count, 500)), images)
        covered.append(abs(estimate.mean - 3) <= estimate.margin_of_error)
    print(f"coverage {np.mean(covered):.1%}")
    assert np.mean(covered) >= 0.92
    if seed_count == 10 and noise_sd == 5:  # with one dominant source of variance, the interval must be tight
        assert np.mean(covered) <= 0.98


@pytest.mark.parametrize(
    ("paper_overrides", "study_overrides", "column_count"),
    [
        ({}, {}, 3),
        ({"accuracy": "simple"}, {}, 3),
        ({"questions": 5}, {}, 2),
        ({"conditions": {"sizes": {"models.updn.hidden": 9}}}, {}, 2),
        ({}, {"training.epochs": 1}, 2),
        ({}, {"answers": {"kind": "top", "top": 10}}, 2),
        ({}, {"split.holdout": 0.9}, 2),
    ],
)
def test_difference_from_paper_is_shown_only_for_comparable_runs(
    scene_files, tmp_path, paper_overrides, study_overrides, column_count
):
    numbers = [{"where": {"gamma": 2}, "overall": 50}, {"where": {"label": "Theirs"}, "overall": 60}]
    settings = {
        key: studies.TINY_CONFIG[key] for key in ("split", "text", "answers", "branch_hidden", "models", "training")
    }
    paper = {"source": "A paper", "questions": 270, "settings": settings | {"blind": True}, "numbers": numbers}
    (tmp_path / "paper.yaml").write_text(yaml.safe_dump(paper | paper_overrides))
    rows = [{"label": "Ours"}, {"label": "Theirs", "quoted": True}]
    overrides = {
        "blind": True,
        "published": str(tmp_path / "paper.yaml"),
        "tables": {"t": {"rows": rows, "metrics": "overall"}},
    }
    config = studies.create_config(scene_files, tmp_path, overrides | study_overrides)
    study_path = studies.run_study(config).study_directory.path
    table, text = pd.read_csv(study_path / "tables/t.csv"), (study_path / "tables/t.md").read_text()
    assert list(table.columns[1:]) == ["overall", "overall quoted", "overall difference"][:column_count]
    assert (table["overall quoted"].tolist(), table.overall.isna().tolist()) == ([50, 60], [False, True])
    assert "Quoted from A paper" in text
    assert ("do not compare" in text) == (column_count == 2)
    if column_count == 3:
        scores = read_table(next(tmp_path.glob("store/score/*/scores.parquet"))).to_pandas().query("split == 'test'")
        assert scores.simple.mean() != scores.accuracy.mean()
        measured = 100 * scores[paper_overrides.get("accuracy", "accuracy")].mean()
        assert table["overall difference"][0] == pytest.approx(measured - 50, abs=1e-3)


def test_submission_covers_exactly_the_unannotated_questions(scene_files, tmp_path):
    data = shutil.copytree(scene_files, tmp_path / "data")
    shutil.copy(data / "val2014.zip", data / "test2015.zip")
    with zipfile.ZipFile(data / get_question_file_names("val")[0]) as archive:
        questions = json.loads(archive.read(get_question_file_names("val")[1]))["questions"]
    save_json(data / get_question_file_names("test-dev")[1], questions)
    submissions = {"train": {"part": "test-dev"}, "both": {"part": "test-dev", "set": {"split.kind": "train_val"}}}
    config = studies.create_config(data, tmp_path, {"tables": {"main": {}}}) | {"submissions": submissions}
    plan = studies.run_study(config)
    paths = (plan.study_directory.path / f"submissions/{name}.json" for name in submissions)
    train, train_val = (json.loads(path.read_text()) for path in paths)
    assert [entry["question_id"] for entry in train_val] == [question["question_id"] for question in questions]
    predicted = read_table(studies.get_only_run(plan).predictions.path / "predictions.parquet").to_pylist()
    assert train == [{"question_id": int(row["question_id"]), "answer": row["answer"]} for row in predicted[:90]]


def test_every_objective_runs_from_a_study(scene_files, tmp_path):
    names = ["focal", "advreg", "rubi", "lm", "ssl", "att_align", "hint", "scr"]
    overrides = {"tables": {"all": {"rows": {"objective": names}}}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    assert list(studies.read_scores(plan.study_directory.path).objective.unique()) == names
    assert len(list(tmp_path.glob("store/train/updn-bce-*"))) == 1
    assert list(tmp_path.glob("store/_tensorboard/train/updn-scr-*/events.*"))


def test_page_compares_prediction_file_and_omits_accuracy_curve_of_inference_rule(scene_files, tmp_path, browser):
    with zipfile.ZipFile(scene_files / get_question_file_names("val")[0]) as archive:
        questions = json.loads(archive.read(get_question_file_names("val")[1]))["questions"]
    predictions = [{"question_id": question["question_id"], "answer": "no"} for question in reversed(questions)]
    save_json(tmp_path / "p.json", predictions)
    rows = [
        {"label": "Plain"},
        {"label": "Ruled", "inference": "logit_adjustment"},
        {"label": "Big", "predictions": str(tmp_path / "p.json")},
    ]
    overrides = {"blind": True, "gamma": 0, "tables": {"t": {"rows": rows}}}
    study_path = studies.run_study(studies.create_config(scene_files, tmp_path, overrides)).study_directory.path
    with browsers.open_report_page(browser, study_path) as page:
        assert page.locator("[name=b] option").last.inner_text().startswith("Big (")
        page.select_option("[name=b]", index=2)
        expected = pd.read_csv(study_path / "tables/t.csv").overall[2]
        assert float(browsers.read_table_rows(page, "#by-type")[0][3]) == pytest.approx(expected, abs=0.05)
        curve_names = [row[0] for row in browsers.read_table_rows(page, "#curve-values")]
        assert [name for name in curve_names if "accuracy" in name] == ["Plain: hold-out accuracy"]


def test_tables_and_page_omit_absolute_input_paths(scene_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    private_directory = tmp_path / "confidential"
    sources = [private_directory / name / "features.tsv" for name in "ab"]
    for count, source in enumerate(sources, 2):
        source.parent.mkdir(parents=True)
        write_tsv(source, create_random_images(range(1, 91), [count] * 90))
    predictions = {image * 1000 + index: "yes" for image in range(61, 91) for index in range(3)}
    save_json(private_directory / "answers.json", predictions)
    rows = [{"extractors.imported.sources": [str(source)]} for source in sources]
    rows.append({"predictions": str(private_directory / "answers.json")})
    overrides = {"features": "imported", "objective": "bce", "tables": {"main": {"rows": rows}}}
    plan = studies.run_study(studies.create_config(scene_files, "results", overrides))
    for name in ("tables/main.tex", "tables/main.md", "tables/main.csv", "report.html"):
        text = (plan.study_directory.path / name).read_text()
        assert "answers.json" in text
        assert re.findall(".{0,80}confidential", text) == [], name
    assert len(set(plan.run_planner.format_display_names().values())) == 2
