"""Validation of settings, and the plans of the shipped studies."""

import pickle
import re
import sys

import pytest
from vqaflow.errors import UserError
from vqaflow.maintenance.invocations import Invocation
from vqaflow.scheduler.preflight import list_blocking_errors, list_startup_notices
from vqaflow.scheduler.study_loading import build_plan
from vqaflow.stages.products import GridLayout

from tests.support import studies

CONFIG_DIRECTORY = studies.REPOSITORY_ROOT / "config"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gama": 1}, "gama is not a setting. Did you mean gamma"),
        ({"training.epoch": 1}, "training: epoch is not a setting. Did you mean epochs"),
        ({"models.ban.hiden": 8}, "models.ban: hiden is not a setting. Did you mean hidden"),
        ({"models.ban.training.clipp": 8}, "models.ban.training: clipp is not a setting"),
        ({"model": "UpDown"}, "no model named UpDown. Did you mean updn"),
        ({"objective": "lp-focal"}, "Did you mean lp_focal"),
        ({"gamma": -1}, "gamma: .*greater than or equal to 0, not -1"),
        ({"fraction": 0}, "fraction: .*greater than 0, not 0"),
        ({"tables": {"t": {"rows": {"gamma": [1, -1]}}}}, "In tables.t: gamma: .*not -1"),
        ({"tables": {"t": {"rows": {"split.sed": [1]}}}}, "In tables.t: split: sed is not a setting"),
        ({"tables": {"t": {"rows": {"gamma": []}}}}, "is empty"),
        ({"tables": {"t": {"metrics": ["overal"]}}}, "Did you mean overall"),
        ({"tables": {"t": {"rows": {"gamma": list(range(200)), "seed": list(range(200))}}}}, "more than 10,000 runs"),
        ({"tables": {"../t": {}}}, "should match pattern"),
        ({"tables": {}}, "has no tables"),
        ({"split.kind": "train_val"}, "has seen val, and cannot be scored on it"),
        ({"objectives.warm_up.after": "lp_focal"}, "forms a cycle"),
        ({"objective": "hint", "blind": True, "tables": {"t": {}}}, "hint needs images and hints"),
        ({"models.mcan.heads": 5}, "multiple of heads"),
        ({"models.mine.file": "absent.py"}, "there is no absent.py"),
        ({"text.glove": "absent.txt"}, "no absent.txt"),
        ({"objective": "rubi", "tables": {"t": {"rows": {"gamma": [0, 4]}}}}, "rubi has no γ"),
        ({"tables": {"t": {"rows": {"models.ban.hidden": [8, 16]}}}}, "none of these runs uses it"),
        ({"objectives.lp_focal.branch_hidden": 4}, "branch_hidden are 4 and 8"),
        ({"tables": {"t": {"rows": [{"label": "Ours"}], "baseline": "Our"}}}, "Our is no row's label.*Ours"),
        ({"tables": {"t": {"kind": "counts", "rows": {"split.seed": [0, 1]}}}}, "has no rows or columns"),
        ({"results_dir": "a{b}"}, "braces"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_config_is_rejected_at_planning(scene_files, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        studies.Plan(studies.create_config(scene_files, tmp_path, overrides))


def test_learning_rate_precedence_is_cell_then_model_then_study_then_recipe(scene_files, tmp_path):
    def plan_learning_rate(overrides, cell):
        overrides = {"model": "mcan", "tables": {"t": {"set": cell}}, **overrides}
        plan = studies.Plan(studies.create_config(scene_files, tmp_path, overrides))
        return studies.get_only_run(plan).config.phases[-1].training_settings.learning_rate

    general, for_model = {"training.learning_rate": 2}, {"models.mcan.training.learning_rate": 3}
    assert plan_learning_rate({}, {}) == 1e-4
    assert plan_learning_rate(general, {}) == 2
    assert plan_learning_rate(general | for_model, {}) == 3
    assert plan_learning_rate(for_model, general) == 2


def plan_shipped_study(tmp_path, *names, **overrides):
    directories = {"data_dir": str(tmp_path / "data"), "results_dir": str(tmp_path / "results")}
    return build_plan(Invocation([str(CONFIG_DIRECTORY / f"{name}.yaml") for name in names], directories | overrides))


@pytest.mark.parametrize("name", ["config", "sample", "blind", "lp-focal", "attention-fusion"])
def test_shipped_study_plans_at_full_and_small_size(tmp_path, name):
    small_plan, full_plan = plan_shipped_study(tmp_path, name, "small"), plan_shipped_study(tmp_path, name)
    assert small_plan.study_directory.path.name == f"{full_plan.study_directory.path.name}-small"


def test_lp_focal_study_shares_phases_between_tables(tmp_path):
    only_lp_focal = {"table-4.4": {"rows": [{"label": "LP-Focal"}]}}
    plan = plan_shipped_study(tmp_path, "lp-focal", seeds=[0], tables=only_lp_focal, controls={"enabled": False})
    phases = [result.stage for result in plan.list_pending_results() if result.stage.rule == "train"]
    warm_ups = [phase for phase in phases if phase.objective.name == "warm_up"]
    assert (len(warm_ups), len(phases) - len(warm_ups)) == (16, 47)
    assert sum(len(phase.training.rates) for phase in phases) == 630
    assert phases[1].training.rates == [5e-4] * 5 + [2.5e-4] * 5


def list_grid_layouts(plan):
    return [table for table in plan.layouts.tables.values() if isinstance(table, GridLayout)]


def list_departures(tables):
    cells = (cell for table in tables for row in table.cells for cell in row)
    return [cell.quote.departures for cell in cells if cell.quote and cell.runs]


@pytest.mark.parametrize(("name", "expected_count"), [("lp-focal", 12 + 6 + 30 + 23), ("attention-fusion", 14)])
def test_every_published_score_matches_a_cell(tmp_path, name, expected_count):
    for names in ([name], [name, "small"]):
        tables = list_grid_layouts(plan_shipped_study(tmp_path, *names))
        assert sum(bool(cell.quote) for table in tables for row in table.cells for cell in row) == expected_count
        assert any("features" in keys for keys in list_departures(tables))
        assert all((set(keys) <= {"features"}) == ("small" not in names) for keys in list_departures(tables))


def test_published_features_remove_all_differences_from_paper(tmp_path):
    (tmp_path / "data/trainval").mkdir(parents=True)
    plan = plan_shipped_study(tmp_path, "lp-focal")
    assert "published adaptive" in list_startup_notices(plan)[0]
    assert not any(list_departures(list_grid_layouts(plan)))


def test_missing_conda_and_read_only_directory_are_reported_before_any_job(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)
    plan = plan_shipped_study(tmp_path, "lp-focal")
    detectron2, read_only = list_blocking_errors(plan, plan.list_pending_results(), is_conda_enabled=False)
    assert "--sdm conda" in detectron2
    assert "read-only" in read_only


@pytest.mark.parametrize(
    ("features", "counts", "message"),
    [
        ("trainval", [36, 36], "36 scores a question where the adaptive features have 10 to 100.*prefer: fixed"),
        ("trainval", [36, 21], None),
        ("trainval_36", [36, 36], None),
        ("trainval_36", [36, 21], "not made for the features with 36 an image"),
        ("none", [36, 36], "extracts regions of its own"),
    ],
)
def test_published_hints_are_validated_against_features_before_any_download(tmp_path, features, counts, message):
    (tmp_path / "data" / features).mkdir(parents=True)
    (tmp_path / "data/hints.pkl").write_bytes(pickle.dumps({key: [0.5] * count for key, count in enumerate(counts)}))
    plan = plan_shipped_study(tmp_path, "lp-focal", seeds=[0])
    errors = list_blocking_errors(plan, plan.list_pending_results(), is_conda_enabled=True)
    matches = [bool(re.search(message, error)) for error in errors if "hints.pkl" in error]
    assert matches == ([True] if message else [])


@pytest.mark.parametrize(
    ("trainval", "test"),
    [
        ("trainval_36", "test2015_36/test2015_resnet101_faster_rcnn_genome_36.tsv"),
        ("trainval", "test2015/test2015_resnet101_faster_rcnn_genome.tsv"),
    ],
)
def test_missing_test_features_skip_only_the_submission(tmp_path, trainval, test):
    (tmp_path / "data" / trainval).mkdir(parents=True)
    partial = plan_shipped_study(tmp_path, "attention-fusion", seeds=[0])
    assert "tables/table-4.md" in partial.products.output_file_names
    assert any("submission test2015 is skipped" in line for line in list_startup_notices(partial))

    (tmp_path / "data" / test).parent.mkdir()
    (tmp_path / "data" / test).write_text("features")
    complete = plan_shipped_study(tmp_path, "attention-fusion", seeds=[0])
    added_files = set(complete.products.output_file_names) - set(partial.products.output_file_names)
    assert added_files == {"submissions/test2015.json"}
    assert not any("skipped" in line for line in list_startup_notices(complete))
    assert complete.run_planner.run_by_scores.keys() == partial.run_planner.run_by_scores.keys()  # no retraining


def test_planning_imports_no_torch_and_training_imports_no_snakemake(tmp_path):
    config_files = [str(CONFIG_DIRECTORY / name) for name in ("lp-focal.yaml", "small.yaml")]
    planning_statements = (
        "import vqaflow.cli.cleanup, vqaflow.cli.plan, vqaflow.cli.status; "
        "from vqaflow.maintenance.invocations import Invocation; "
        "from vqaflow.scheduler.study_loading import build_plan; "
        f"build_plan(Invocation({config_files!r}, {{}}))"
    )
    for statements, forbidden_modules in [
        (planning_statements, {"torch", "pyarrow", "spacy"}),
        ("import vqaflow.training.phases, vqaflow.evaluation.predict, benchmarks.networks", {"snakemake", "spacy"}),
    ]:
        script = f"import sys; sys.path.append({str(studies.REPOSITORY_ROOT)!r}); {statements}; print(*sys.modules)"
        assert not forbidden_modules & set(
            studies.run_command(sys.executable, "-c", script, cwd=tmp_path).stdout.split()
        )


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(15))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\ntraining:\n  epochs: 1\n  epochs: 2\n", "line 4: epochs is given twice"),
        ("name: a\ntraining:\n\tepochs: 1\n", "not valid YAML"),
        (ALIAS_BOMB, "over 200,000 values"),
        ("a: " + "[" * 5000 + "]" * 5000, "20 levels"),
    ],
    ids=range(4),
)
def test_ambiguous_invalid_or_oversized_yaml_is_rejected(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"s\.yaml.*{message}"):
        build_plan(Invocation([str(tmp_path / "s.yaml")], {}))


def test_bom_and_crlf_in_study_file_change_no_address(tmp_path):
    text = (CONFIG_DIRECTORY / "config.yaml").read_text("utf-8")
    (tmp_path / "s.yaml").write_bytes(f"\ufeff{text}".replace("\n", "\r\n").encode())
    plan = build_plan(Invocation([str(tmp_path / "s.yaml")], {"results_dir": tmp_path / "results"}))
    assert plan.result_addresses == plan_shipped_study(tmp_path, "config").result_addresses


def test_settings_documentation_is_up_to_date():
    generated = studies.run_command(sys.executable, "docs/describe_settings.py", cwd=studies.REPOSITORY_ROOT).stdout
    assert generated == (studies.REPOSITORY_ROOT / "docs/settings.md").read_text("utf-8"), "run `make docs`"
