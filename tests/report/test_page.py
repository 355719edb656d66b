"""report.html in a browser, for a study with a detector's boxes, 65 question types, two seeds and an unfinished run."""

import itertools
import json
import re
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from vqaflow import api
from vqaflow.data import questions
from vqaflow.data.file_names import get_annotation_file_names
from vqaflow.data.sources import scenes
from vqaflow.io.parquet import read_table
from vqaflow.planning.plan import Plan
from vqaflow.report import names
from vqaflow.report.figures import charts
from vqaflow.report.page.comparison import _build_heatmap
from vqaflow.report.result_set import ResultSet
from vqaflow.stages.directories import SceneDirectory

from tests.stored import inputs
from tests.support import browsers, studies

PLAIN, FOCAL = "UpDn, Cross-entropy", "UpDn, LP-Focal, γ = 2"
WITH_LOSS, WITHOUT_LOSS = f"{FOCAL}, L_q = yes", f"{FOCAL}, L_q = no"
HALF = "UpDn, Cross-entropy, 50% of train"


def write_scenes_like_vqa(directory):
    """Write scenes with 65 question types, each with a name as long as VQA's longest, and with split votes."""
    directory.mkdir()
    scenes.write_scene_dataset(SceneDirectory(directory), image_count=240, seed=0)
    for archive_name, member in map(get_annotation_file_names, ("train", "val")):
        with zipfile.ZipFile(directory / archive_name) as archive:
            content = json.loads(archive.read(member))
        for index, annotation in enumerate(content["annotations"]):
            annotation["question_type"] = f"what is the variant {index % 65}"
            for vote in annotation["answers"][: 8 * (index % 2)]:
                vote["answer"] = f"answer {vote['answer_id'] % 4}"
        with zipfile.ZipFile(directory / archive_name, "w") as archive:
            archive.writestr(member, json.dumps(content))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    inputs.write_case_inputs(directory)
    write_scenes_like_vqa(data := directory / "scenes")
    overrides = {
        "seeds": [0, 1],
        "features": "detr",
        "extractors.detr": {
            "checkpoint": str(directory / "detr"),
            "short_side": 32,
            "min_regions": 6,
            "max_regions": 6,
        },
        "answers.min_count": 9,
        "training.learning_rate": 0.01,
        "controls": {"enabled": True, "tables": ["main"], "twin_models": []},
        "tables": {
            "main": {"rows": {"gamma": [0, 1, 2, 3]}},
            "branch": {"rows": {"objectives.lp_focal.question_loss": [True, False]}},
            "half": {"rows": {"fraction": [0.5]}, "columns": {"gamma": [0]}},
            "sweep": {"rows": {"gamma": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]}, "seeds": [0]},
        },
    }
    plan = Plan(studies.create_config(data, directory / "results", overrides))
    runs = list(plan.run_planner.run_by_scores.values())
    unfinished_run = [run for run in runs if run.config.settings.fraction < 1][-1]
    scores = (plan.graph[run.scores] for run in runs if run is not unfinished_run)
    studies.compute_results(plan, plan.store_state.list_pending_results(scores))
    plan.write_partial_products()
    return plan


@pytest.fixture
def page(plan, browser):
    permissions = ["clipboard-read", "clipboard-write"]
    with browsers.open_report_page(browser, plan.study_directory.path, permissions=permissions) as page:
        yield page


def find_run(plan, name, seed=0):
    display_names, runs = plan.run_planner.format_display_names(), plan.run_planner.run_by_scores.values()
    (run,) = (run for run in runs if (display_names[run.scores], run.config.seed) == (name, seed))
    return run


def parse_number(text):
    return float(text.replace("−", "-").replace(",", ""))


def read_card_scores(page, position):
    """Return the scores on the visible cards of method A (`position` 1) or B (2)."""
    texts = page.locator(f".prediction:nth-child({position}) p").all_inner_texts()
    return [parse_number(text.split()[-1]) for text in texts]


def test_findings_quote_the_numbers_of_the_first_table(plan, page):
    table, text = pd.read_csv(plan.study_directory.path / "tables/main.csv"), page.inner_text("#findings")
    top = table.loc[table["overall gain"].idxmax()]
    assert page.inner_text("h1") == "Cross-entropy and LP-Focal on VQA v2"
    assert f"scores highest, with {table.overall.max():.1f}%" in text
    gain = round(top["overall gain"], 1)
    change = f"{'gains' if gain > 0 else 'loses'} {abs(gain):.1f} points" if gain else "gains nothing"
    assert re.search(rf"γ = {top.gamma:g}[^”]*” {change} \(95% interval", text)
    key_numbers = [parse_number(text.split()[0]) for text in page.locator(".key-numbers dd").all_inner_texts()]
    columns = ["overall gain", "overall gain beyond shuffled", "overall gain in-domain"]
    assert key_numbers == pytest.approx(top[columns].tolist(), abs=0.051)
    assert "In-domain, on new questions" in text


def test_unfinished_run_is_listed(page):
    page.click(".warning summary")
    assert page.locator(".warning li").all_inner_texts() == [f"{HALF}, seed 1"]
    assert page.inner_text("#table-half .table-finding").startswith("So far")
    page.select_option("[name=b]", HALF)
    assert "A is the mean of 2 finished runs, and B of 1." in page.inner_text("#by-type-note")


def test_saved_and_copied_tables_equal_their_files_and_latex_compiles(plan, page, tmp_path):
    latex = ""
    for name, extension in itertools.product(("main", "controls"), ("tex", "csv", "md")):
        expected = (plan.study_directory.path / f"tables/{name}.{extension}").read_text()
        with page.expect_download() as download:
            page.click(f"#table-{name} [data-save={extension}]")
        assert download.value.suggested_filename == f"{name}.{extension}"
        assert download.value.path().read_text() == expected
        page.click(f"#table-{name} [data-copy={extension}]")
        page.wait_for_selector(f"#table-{name} >> text=Copied.")
        assert page.evaluate("navigator.clipboard.readText()") == expected
        if extension == "tex":
            latex += expected
    assert "Needs the image" in studies.render_latex(latex, tmp_path)


def test_selected_table_text_has_one_header_cell_per_column(page):
    select = "table => { getSelection().selectAllChildren(table); return String(getSelection()) }"
    selected_text = page.locator("#table-half table").evaluate(select)
    header, *rows = (line.split("\t") for line in selected_text.strip().splitlines())
    assert header[:3] == ["Fraction", "γ = 0: Overall", "Yes/No"]
    assert [len(row) for row in rows] == [len(header)]


def test_comparison_shows_accuracy_and_count_of_every_question_type(plan, page):
    page.select_option("[name=b]", WITH_LOSS)
    page.select_option("[name=order]", "b")
    page.click("#all-types")
    answers, rows = api.load_answers(plan.study_directory.path, "test"), browsers.read_table_rows(page, "#by-type")
    types = {row[0]: [parse_number(cell) for cell in row[1:5]] for row in rows[4:]}
    assert len(types) == 65
    for column, name in ((1, PLAIN), (2, WITH_LOSS)):
        run_paths = [str(find_run(plan, name, seed).inference_directory.path) for seed in (0, 1)]
        scores = answers[answers.run.isin(run_paths)].groupby("question_type").score
        assert {key: row[column] for key, row in types.items()} == pytest.approx(dict(100 * scores.mean()), abs=0.06)
        assert {key: row[0] for key, row in types.items()} == dict(scores.size() / 2)
    differences = [row[3] for row in types.values()]
    assert differences == sorted(differences, reverse=True)
    page.select_option("[name=questions]", index=1)
    holdout_count = api.load_answers(plan.study_directory.path, "holdout").question_id.nunique()
    assert parse_number(browsers.read_table_rows(page, "#by-type")[0][1]) == holdout_count
    assert page.is_hidden("#examples")


@pytest.mark.parametrize("other_url", ["about:blank", None], ids=["back", "reload"])
def test_selections_and_cards_are_restored_after_navigation(page, other_url):
    def read_state():
        values = page.locator("#compare select").evaluate_all("selects => selects.map(select => select.value)")
        return values, page.inner_text("#examples")

    initial_state = read_state()
    page.select_option("[name=b]", WITHOUT_LOSS)
    page.select_option("[name=outcome]", "incorrect")
    page.click("nav >> text=Runs")
    selected_state = read_state()
    assert set(read_card_scores(page, 1) + read_card_scores(page, 2)) == {0}
    if other_url:
        page.goto(other_url)
        page.go_back()
    else:
        page.reload()
    assert read_state() == selected_state != initial_state


def test_outline_marks_region_with_largest_weight(plan, page):
    page.click("#all-cases")
    explanations = read_table(find_run(plan, PLAIN).predictions.explanations).to_pylist()
    for heatmap in ("attention", "grad_cam"):
        page.select_option("[name=heatmap]", heatmap)
        outlines = page.locator(".prediction:first-child .max-weight-outline")
        corners = outlines.evaluate_all("boxes => boxes.map(({style}) => [style.left, style.top].map(parseFloat))")
        expected = [
            explanation["boxes"][np.argmax(explanation[heatmap])][:2]
            for explanation in explanations
            if max(explanation[heatmap]) > 0
        ]
        assert np.array(corners) == pytest.approx(100 * np.array(expected), abs=0.06)


def test_outline_index_is_computed_before_rounding():
    assert _build_heatmap([0.3, 0.30001, 0.30001, 0.3]) == {"weights": [100] * 4, "maxIndex": 1}


def test_card_shows_score_outcome_and_annotator_answers(plan, page):
    page.click("#all-cases")
    run = find_run(plan, PLAIN)
    ids = read_table(run.predictions.explanations)["question_id"].to_pylist()
    question_rows = questions.read_question_table(run.dataset.questions).to_pandas().set_index("question_id").loc[ids]
    score_rows = pd.read_parquet(run.scores.table).set_index("question_id").loc[ids]
    assert read_card_scores(page, 1) == pytest.approx(score_rows.accuracy.tolist(), abs=0.005)
    outcomes = ["✓ Right" if score == 1 else "◐ Partly right" if score else "✗ Wrong" for score in score_rows.accuracy]
    assert page.locator(".prediction:first-child b").all_inner_texts() == outcomes
    assert len(set(outcomes)) == 3
    assert page.locator(".prediction:first-child dt:first-child").all_inner_texts() == score_rows.answer.tolist()
    for votes, answers in zip(page.locator(".votes").all_inner_texts(), question_rows.answers, strict=True):
        assert {text: int(count) for text, count in re.findall("“(.*?)” × (\\d+)", votes)} == Counter(answers)
    page.select_option("[name=outcome]", "correct")
    assert set(read_card_scores(page, 1) + read_card_scores(page, 2)) == {1}


@pytest.mark.parametrize("width", [400, 1280])
def test_no_element_is_clipped_and_row_labels_stay_visible(plan, browser, width):
    with browsers.open_report_page(browser, plan.study_directory.path, width) as page:
        page.locator("details").evaluate_all("elements => elements.forEach(element => element.open = true)")
        browsers.show_curves(page)
        find_clipped = """elements => elements.filter(element => {
            const box = element.getBoundingClientRect();
            return box.right > innerWidth || element.scrollWidth > Math.ceil(box.width) + 1
        }).map(element => element.outerHTML)"""
        selector = ".result-table :is(th, td), #by-type :is(th, td), .key-numbers dd, .distribution td, select"
        assert page.locator(selector).count() > 100
        assert page.locator(selector).evaluate_all(find_clipped) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#table-main tbody th:visible").count() == 4
        read_bars = """elements => elements.map(({firstChild: bar, textContent}) =>
            [bar.firstChild.offsetWidth / bar.offsetWidth, parseInt(textContent)])"""
        bar_fractions, percentages = np.array(page.locator(".distribution tbody td").evaluate_all(read_bars)).T
        assert 100 * bar_fractions == pytest.approx(percentages, abs=2.5)


def test_wide_table_scrolls_with_sticky_row_labels(plan, browser):
    with browsers.open_report_page(browser, plan.study_directory.path, 820) as page:
        page.add_style_tag(content="#table-controls td { min-width: 10rem }")
        page.set_viewport_size({"width": 830, "height": 800})
        page.wait_for_selector("#table-controls .scroll-hint")
        container = page.locator("#table-controls .scroll")
        labels = page.locator("#table-controls tbody tr:first-child th").all()
        offsets = [label.bounding_box()["x"] for label in labels]
        assert offsets[0] == container.bounding_box()["x"]
        assert container.evaluate("element => (element.scrollLeft = 300, element.scrollLeft)") == 300
        assert [label.bounding_box()["x"] for label in labels] == pytest.approx(offsets, abs=1)


def test_every_method_is_listed_with_unique_name(plan, page):
    options = page.locator("[name=a] option").all_inner_texts()
    assert len(options) == len(set(options)) == 13
    assert {PLAIN, WITH_LOSS, WITHOUT_LOSS, HALF} < set(options)
    assert page.locator(".method summary").all_inner_texts() == options
    assert not any(name.endswith("%") for name in options)
    page.select_option("[name=b]", options[-1])
    assert f"B is {options[-1]}," in page.inner_text("#cases-note")


def test_duplicate_names_are_disambiguated_by_fewest_settings():
    runs = [{"seed": 0, "a": 1, "b": 1}, {"seed": 1, "a": 1, "b": 1}, {"seed": 0, "a": 2, "b": 2}, {"seed": 0, "a": 3}]
    assert names.disambiguate_names(["X", "Z", "X", "Y"], runs) == ["X, A = 1", "X, A = 1", "X, A = 2", "Y"]


def test_method_shows_only_differing_settings(page):
    method = page.locator(".method", has_text=WITHOUT_LOSS)
    method.locator("summary").click()
    settings = dict(zip(*(method.locator(f".settings {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert settings["objectives.lp_focal.question_loss"] == "false"
    assert len(settings) <= 3


def test_curves_are_overlaid_and_loss_term_has_one_line_across_phases(plan, page):
    browsers.show_curves(page)
    page.check(f"#curves input[value='{WITH_LOSS}']")
    accuracy, losses = (
        {line["name"]: line for line in page.evaluate(f"document.getElementById('{name}-chart').data")}
        for name in ("accuracy", "loss")
    )
    paths = [find_run(plan, WITH_LOSS, seed).training_directory.run_metadata for seed in (0, 1)]
    holdout_accuracies = [[epoch["holdout"] for epoch in json.loads(path.read_text())["history"]] for path in paths]
    assert len({line["line"]["color"] for line in accuracy.values()}) == 3
    assert accuracy[WITH_LOSS]["y"] == pytest.approx(np.mean(holdout_accuracies, 0), abs=0.01)
    answer = losses[f"{WITH_LOSS}: answer"]
    assert (answer["x"], len(set(answer["text"]))) == ([1, 2, 3, 4], 2)
    page.select_option("#curves select", "answer")
    assert page.locator("#loss-chart .legendtext").count() == 3
    assert [parse_number(cell) for cell in browsers.read_table_rows(page, "#curve-values")[-1][1:]] == answer["y"]


def test_answer_distribution_bars_share_one_colour(page):
    script = "bars => bars.map(bar => getComputedStyle(bar).backgroundColor)"
    colours = page.locator(".distribution .bar span").evaluate_all(script)
    assert len(colours) > 65
    assert len(set(colours)) == 1


def test_trade_off_figure_labels_do_not_overlap(plan):
    (stage,) = (output.result.stage for output in plan.products.outputs if output.name == "trade-off")
    figure = charts.plot_accuracy_trade_off(stage.layout, ResultSet(stage.runs, stage))
    figure.draw_without_rendering()
    for axis in figure.axes:
        boxes = [label.get_window_extent() for label in axis.texts]
        assert len(boxes) >= 3
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_comparison_is_operable_by_keyboard(page):
    page.focus("[name=a]")
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    assert {row[4] for row in browsers.read_table_rows(page, "#by-type")} == {"+0.0"}
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert len(browsers.read_table_rows(page, "#by-type")) == 4 + 65


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_contrast_meets_wcag_aa(plan, browser, scheme):
    def compute_luminance(colour):
        channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
        return ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    with browsers.open_report_page(browser, plan.study_directory.path, color_scheme=scheme) as page:
        page.click("#all-cases")
        browsers.show_curves(page)
        text_colours = page.locator("main :is(p, b, a, td, dt)").evaluate_all(
            "elements => elements.map(element => getComputedStyle(element).color)"
        )
        text_colours.append(page.locator(".legendtext").first.evaluate("text => getComputedStyle(text).fill"))
        backgrounds = [
            page.locator(selector).first.evaluate("element => getComputedStyle(element).backgroundColor")
            for selector in ("body", ".card")
        ]
    assert (compute_luminance(backgrounds[0]) < 0.2) == (scheme == "dark")
    for pair in itertools.product(map(compute_luminance, set(text_colours)), map(compute_luminance, backgrounds)):
        assert max(pair) / min(pair) >= 4.5
