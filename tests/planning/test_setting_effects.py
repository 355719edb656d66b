"""Every setting that a user writes has an effect, or is rejected."""

import shutil

import pytest
from vqaflow.config.settings import RunSettings, to_dotted_keys
from vqaflow.errors import UserError

from tests.features.test_importing import create_random_images, write_tsv
from tests.support import studies
from tests.support.vqa_files import save_json

# For every setting, a value that differs from both the default and the tiny study's.
NON_DEFAULT_VALUES = {
    "data.source": "scenes",
    "data.images": 50,
    "data.seed": 1,
    "data.questions": "other.json",
    "data.annotations": "other.json",
    "data.photos": "other.zip",
    "data.columns": {"answer": "label"},
    "split.kind": "changing_priors",
    "split.test_ids": "ids.json",
    "split.seed": 1,
    "split.holdout": 0.2,
    "split.validation": 0.1,
    "text.max_tokens": 5,
    "text.glove": "glove.txt",
    "text.word_width": 16,
    "answers.kind": "yes_no",
    "answers.min_count": 2,
    "answers.top": 5,
    "answers.single_label": True,
    "training.epochs": 3,
    "training.batch_size": 7,
    "training.learning_rate": 0.5,
    "training.schedule": [{"after": 1, "times": 0.1}],
    "training.optimizer": "adamax",
    "training.betas": [0.5, 0.6],
    "training.epsilon": 0.1,
    "training.clip": 3.0,
    "training.precision": "float32",
    "training.balanced": True,
    "training.start_at_prior": True,
    "training.max_steps": 1,
    "features": "pooled",
    "model": "mcan",
    "objective": "rubi",
    "inference": "logit_adjustment",
    "gamma": 3,
    "branch_hidden": 24,
    "fraction": 0.5,
    "blind": True,
    "normalise_features": True,
    "hints": "hints.json",
    "max_predictions": 5,
    "seed": 4,
    "extractors.grid.cells": 3,
    "extractors.detr.short_side": 64,
    "models.updn.hidden": 24,
    "models.ban.hidden": 24,
    "models.updn.training.epochs": 5,
    "models.ban.training.epochs": 5,
    "objectives.lp_focal.detach": False,
    "objectives.lp_focal.gamma": 5,
    "objectives.ssl.alpha": 7,
    "objectives.warm_up.training.epochs": 5,
    "inferences.logit_adjustment.strength": 3,
}
ROWS = {
    "trained": {},
    "blind": {"blind": True, "objective": "bce"},
    "imported": {"features": "imported", "gamma": 0},
    "predictions": {"predictions": "other.json"},
    "pretrained": {"pretrained": "model"},
    "predictions on other questions": {"predictions": "other.json", "scored_on": "other"},
    "pretrained on other questions": {"pretrained": "model", "scored_on": "other"},
}
OTHER_QUESTIONS = [{"question_id": 1, "image": "1", "question": "Wet?", "answer": "no"}]


@pytest.fixture(scope="module")
def data_directory(scene_files, tmp_path_factory):
    directory = shutil.copytree(scene_files, tmp_path_factory.mktemp("effects") / "data")
    save_json(directory / "other.json", OTHER_QUESTIONS)
    save_json(directory / "ids.json", [1000])
    shutil.copy(directory / "val2014.zip", directory / "other.zip")
    (directory / "glove.txt").write_text("a 1")
    (directory / "model").mkdir()
    save_json(directory / "model/config.json", {})
    for name in ("features.tsv", "other.tsv"):
        write_tsv(directory / name, create_random_images([1, 2], [2, 2 + len(name)]))
    return directory


@pytest.fixture
def plan_cells(data_directory, monkeypatch):
    """Return a function that plans a table and returns the addresses of its cells' scores."""
    monkeypatch.chdir(data_directory)

    def plan_addresses(table, **test_set):
        overrides = {
            "extractors.imported.sources": ["features.tsv"],
            "extractors.pooled": {"backbone": "timm/test_resnet", "pretrained": False},
            "tests": {"other": {"questions": "other.json", **test_set}},
            "tables": {"main": table},
        }
        layout = studies.Plan(studies.create_config(".", data_directory.parent, overrides)).layouts.tables["main"]
        return [scores.address for row in layout.cells for cell in row for scores in cell.runs]

    return plan_addresses


def test_non_default_values_cover_every_setting():
    for key in to_dotted_keys(RunSettings().model_dump()):
        assert key in NON_DEFAULT_VALUES
    for key in RunSettings.model_fields:
        assert any(name.partition(".")[0] == key for name in NON_DEFAULT_VALUES)


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_every_row_setting_changes_scores_address_or_is_rejected(plan_cells, row):
    base_addresses, accepted_keys = plan_cells({"rows": [row]}), []
    for key in NON_DEFAULT_VALUES.keys() - row.keys():
        try:
            addresses = plan_cells({"rows": [row | {key: NON_DEFAULT_VALUES[key]}]})
        except UserError:
            continue
        assert addresses != base_addresses, f"{key} is ignored"
        accepted_keys.append(key)
    assert "max_predictions" in accepted_keys
    assert ("model" in accepted_keys) == row.keys().isdisjoint({"predictions", "pretrained"})


@pytest.mark.parametrize(
    "row", [ROWS[name] for name in ("trained", "blind", "imported", "predictions", "pretrained")], ids=str
)
@pytest.mark.parametrize("images", [{"photos": "other.zip"}, {"features": "other.tsv"}], ids=str)
def test_test_set_images_change_scores_address_or_are_rejected(plan_cells, row, images):
    table = {"rows": [row], "scored_on": "other"}
    used_key = "features" if row is ROWS["imported"] else "photos" if row in ({}, ROWS["pretrained"]) else None
    if used_key in images:
        assert plan_cells(table, **images) != plan_cells(table)
    else:
        with pytest.raises(UserError, match=rf"tests\.other\.{used_key or next(iter(images))}"):
            plan_cells(table, **images)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"rows": [{"pretrained": "model", "blind": True}]}, "`blind: True` has no effect on any cell of its row"),
        ({"rows": [{"predictions": "other.json"}], "set": {"fraction": 0.5}}, "of its table"),
        ({"rows": [{"predictions": "other.json"}], "columns": [{"model": "ban"}]}, "of its column"),
        ({"rows": [{"model": "ban"}], "columns": [{"model": "mcan"}]}, "overrides it in each"),
        ({"rows": [{"select": {"gamma": [1, 2]}}], "columns": {"gamma": [0, 4]}}, "select varies gamma, which"),
        ({"rows": [{"metrics": "other"}]}, "row's `metrics`"),
        ({"rows": [{"label": "A"}], "columns": [{"baseline": "A"}]}, "column's `baseline`"),
    ],
)
def test_error_names_ineffective_setting_and_its_layer(plan_cells, table, message):
    with pytest.raises(UserError, match=message):
        plan_cells(table)


@pytest.mark.parametrize(
    "table",
    [
        {"rows": [{"predictions": "other.json", "model": "updn", "blind": False, "seed": 0}]},
        {"rows": [{"gamma": 2, "model": "mcan", "training.batch_size": 64, "objectives.lp_focal.gamma": 2}]},
        {"rows": [{"objective": "focal", "gamma": 0}]},
        {"rows": {"model": ["updn", "ban"], "models.ban.hidden": [8, 24]}},
        {"rows": [{"predictions": "other.json"}, {}], "columns": {"fraction": [0.5, 1]}},
    ],
    ids=range(5),
)
def test_defaults_and_settings_that_affect_some_cells_are_accepted(plan_cells, table):
    assert plan_cells(table)


MUTATIONS = {
    "item": "WEIGHTS['a'] = 5",
    "method": "WEIGHTS.update(a=5)",
    "alias": "alias = WEIGHTS\nalias['a'] = 5",
    "function": "def configure():\n    WEIGHTS['a'] = 5\nconfigure()",
    "loop": "for key in 'a':\n    WEIGHTS[key] += 4",
    "globals": "globals()['WEIGHTS']['a'] = 5",
    "import": "import table, override\nWEIGHTS = table.WEIGHTS",
    "decorator": "def register(f):\n    WEIGHTS['a'] = 5\n@register\ndef unused(): pass",
}
MUTATING_LOSS = """
from vqaflow.objectives.bce import Objective
from vqaflow.options import ObjectiveSettings
WEIGHTS = {{"a": 1}}
{mutation}
class Settings(ObjectiveSettings):
    weight: float = WEIGHTS["a"]
    recipe = {{}}
Settings.recipe["epsilon"] = 0.25
"""


@pytest.mark.parametrize("mutation", MUTATIONS.values(), ids=MUTATIONS)
def test_planned_settings_reflect_module_level_mutations_in_user_file(scene_files, tmp_path, mutation):
    (tmp_path / "table.py").write_text("WEIGHTS = {'a': 1}")
    (tmp_path / "override.py").write_text("import table\ntable.WEIGHTS['a'] = 5")
    (tmp_path / "loss.py").write_text(MUTATING_LOSS.format(mutation=mutation))
    overrides = {"objective": "mine", "objectives.mine.file": "loss.py", "tables": {"main": {}}}
    plan = studies.Plan(studies.create_config(scene_files, tmp_path, overrides), [tmp_path])
    (phase,) = studies.get_only_run(plan).config.phases
    assert (phase.objective.settings["weight"], phase.training_settings.epsilon) == (5, 0.25)
