"""A user's file may have the name of a built-in component, but gets none of that component's special treatment."""

import shutil

import pytest
import yaml
from vqaflow.config import files
from vqaflow.config.components import COMPONENT_PACKAGES
from vqaflow.errors import UserError
from vqaflow.maintenance.invocations import Invocation, record_invocation
from vqaflow.maintenance.reuse import find_reusable_results
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.runs import BASELINE_OBJECTIVE, DEFAULT_INFERENCE, IMPORTED_EXTRACTOR

from tests.support import checkouts, studies

# These define none of the settings of the built-in components that they shadow.
OBJECTIVE_SOURCE = """
from vqaflow.objectives import base
from vqaflow.options import ObjectiveSettings

class Settings(ObjectiveSettings):
    baseline = None

class Objective(base.BaseObjective):
    def forward(self, model, batch):
        return {"answer": base.binary_cross_entropy(model(batch).logits, batch.targets)}
"""
EXTRACTOR_SOURCE = """
import torch
from vqaflow.options import ExtractorSettings

class Settings(ExtractorSettings):
    pass

class Extractor:
    batch_size, pads_batches = 16, False

    def __init__(self, settings, files, device):
        pass

    def prepare(self, image):
        return torch.tensor([image.getpixel((0, 0))]) / 255

    def __call__(self, prepared):
        return [(features, torch.tensor([[0.0, 0, 1, 1]])) for features in prepared]
"""
SOURCE_BY_TYPE = {
    "Model": (studies.REPOSITORY_ROOT / "examples/bag_of_words.py").read_text(),
    "Objective": OBJECTIVE_SOURCE,
    "Extractor": EXTRACTOR_SOURCE,
    "Inference": (studies.REPOSITORY_ROOT / "examples/rare_first.py").read_text(),
}
SELECTING_KEY_BY_TYPE = {"Model": "model", "Objective": "objective", "Extractor": "features", "Inference": "inference"}
REASON_BY_RESERVED_COMPONENT = {
    ("Objective", BASELINE_OBJECTIVE): "default baseline",
    ("Inference", DEFAULT_INFERENCE.name): "without an inference rule",
    ("Extractor", IMPORTED_EXTRACTOR): "read feature files",
}
SHADOWABLE_COMPONENTS = [
    (component_type, name)
    for component_type in COMPONENT_PACKAGES
    for name in ComponentRegistry().find_built_in_modules(component_type)
    if (component_type, name) not in REASON_BY_RESERVED_COMPONENT
]


@pytest.fixture
def create_config(scene_files, tmp_path):
    """Return a function that creates a one-table config, in which a user's file defines the component `name`."""

    def create(component_type, name, rows, overrides=None, source=None):
        path = tmp_path / "user_component.py"
        path.write_text(source or SOURCE_BY_TYPE[component_type])
        config = studies.create_config(scene_files, tmp_path, {"tables": {"main": {"rows": rows}}} | (overrides or {}))
        section = f"{component_type.lower()}s"
        return config | {section: config.get(section, {}) | {name: {"file": str(path)}}}

    return create


@pytest.fixture
def write_published_file(tmp_path):
    """Return a function that writes a paper's scores for one run, and returns the overrides that cite them."""

    def write(where, **settings):
        settings = {key: studies.TINY_CONFIG[key] for key in ("split", "text", "answers", "training")} | settings
        paper = {"source": "A paper", "questions": 1, "settings": settings, "numbers": [{"where": where, "overall": 1}]}
        (tmp_path / "paper.yaml").write_text(yaml.safe_dump(paper))
        return {"published": str(tmp_path / "paper.yaml")}

    return write


def build_subclass_source(component_type, name):
    """Return the source of a user's file that behaves exactly like the built-in component `name`."""
    return (
        f"from {COMPONENT_PACKAGES[component_type]} import {name} as built_in\n"
        f"class Settings(built_in.Settings): pass\n{component_type} = built_in.{component_type}\n"
    )


def plan_cells(config):
    return [cell for row in studies.Plan(config).layouts.tables["main"].cells for cell in row]


@pytest.mark.parametrize(("component_type", "name"), SHADOWABLE_COMPONENTS)
def test_user_file_shadows_built_in_component(create_config, component_type, name):
    rows = [{SELECTING_KEY_BY_TYPE[component_type]: name}]
    plan = studies.Plan(create_config(component_type, name, rows))
    run = studies.get_only_run(plan).config
    component = run.phases[-1].objective if component_type == "Objective" else getattr(run, component_type.lower())
    assert (component.name, component.is_user_defined) == (name, True)
    assert "detect" not in {result.rule for result in plan.graph.results}


@pytest.mark.parametrize(("component", "reason"), REASON_BY_RESERVED_COMPONENT.items(), ids=str)
def test_structural_name_is_rejected_with_reason(create_config, component, reason):
    with pytest.raises(UserError, match=f"{component[1]} cannot name a user-defined .*{reason}"):
        studies.Plan(create_config(*component, [{}]))


def test_structural_name_is_accepted_for_another_component_type(create_config):
    plan = studies.Plan(create_config("Model", BASELINE_OBJECTIVE, [{"model": BASELINE_OBJECTIVE}]))
    assert studies.get_only_run(plan).config.model.is_user_defined


def test_name_that_is_not_an_identifier_is_rejected(create_config):
    with pytest.raises(UserError, match="not a Python identifier"):
        studies.Plan(create_config("Model", "my-model", [{}]))


@pytest.mark.parametrize(("name", "expected"), [("warm_up", []), ("lp_focal", ["warm_up-s0"])])
def test_shadowing_objective_gets_no_shared_branch(create_config, name, expected):
    plan = studies.Plan(create_config("Objective", name, [{}], source=build_subclass_source("Objective", name)))
    assert [result.label for result in plan.graph.results if result.stage.rule == "branch"] == expected


def test_built_in_objective_trains_after_shadowing_warm_up(create_config):
    plan = studies.run_study(create_config("Objective", "warm_up", [{"gamma": 0}, {}], {"blind": True}))
    assert plan.count_finished_runs() == 2
    assert all(run.config.phases[0].objective.is_user_defined for run in plan.run_planner.run_by_scores.values())
    for product in ("tables/main.md", "report.html"):
        assert "warm_up is the code in user_component.py" in (plan.study_directory.path / product).read_text()


def test_component_file_with_two_different_candidates_is_rejected(create_config, tmp_path):
    config = create_config("Objective", "mine", [{"objective": "mine"}])
    config["objectives"]["mine"]["file"] = "user_component.py"
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    (other_directory / "user_component.py").write_text(OBJECTIVE_SOURCE)
    assert studies.Plan(config, [tmp_path, other_directory]).list_pending_results()
    (other_directory / "user_component.py").write_text(OBJECTIVE_SOURCE + "EDITED = True")
    with pytest.raises(UserError, match=r"objectives\.mine\.file could be .* or .*other/user_component\.py"):
        studies.Plan(config, [tmp_path, other_directory])


def test_shadowing_objective_is_not_the_matched_baseline_of_a_built_in(create_config):
    rows = [{"objective": "bce"}, {"objective": "lm"}]
    assert plan_cells(create_config("Objective", "unused", rows))[1].baseline
    config = create_config("Objective", "bce", rows)
    assert not plan_cells(config)[1].baseline
    assert any("lm has no matched baseline" in notice for notice in studies.Plan(config).context.notices)


def test_shadowing_model_satisfies_needs_model_only_of_user_objective(create_config, tmp_path):
    rows = [{"model": "lang_att", "objective": "lang_att"}]
    with pytest.raises(UserError, match="works only with the built-in model lang_att"):
        studies.Plan(create_config("Model", "lang_att", rows))
    (tmp_path / "loss.py").write_text(build_subclass_source("Objective", "lang_att"))
    assert plan_cells(create_config("Model", "lang_att", rows, {"objectives.lang_att.file": str(tmp_path / "loss.py")}))


@pytest.mark.parametrize(("controls", "expected"), [({}, False), ({"controls.twin_models": ["updn"]}, True)])
def test_shadowing_model_gets_blind_runs_only_if_listed_explicitly(create_config, controls, expected):
    plan = studies.Plan(create_config("Model", "updn", [{}], {"controls.enabled": True} | controls))
    assert [bool(row.twin) for row in plan.layouts.tables["controls"].rows] == [expected]


@pytest.mark.parametrize("name", ["grid", "visual_genome"])
def test_report_does_not_describe_shadowing_extractor_as_built_in(create_config, name):
    plan = studies.run_study(create_config("Extractor", name, [{"features": name, "objective": "bce"}]))
    assert f"regions from {name} (user-defined)" in (plan.study_directory.path / "tables/main.md").read_text()


def test_bottom_up_does_not_fall_back_to_shadowing_detector(create_config):
    with pytest.raises(UserError, match="needs the built-in extractor detectron2"):
        studies.Plan(create_config("Extractor", "detectron2", [{"features": "bottom_up"}]))


@pytest.mark.parametrize(
    ("component_type", "name"),
    [("Model", "updn"), ("Objective", "lp_focal"), ("Objective", "warm_up"), ("Extractor", "grid")],
)
def test_published_scores_are_not_quoted_for_shadowing_run_with_matching_label(
    create_config, write_published_file, component_type, name
):
    overrides = write_published_file({"label": "A"}, gamma=2)
    source = build_subclass_source(component_type, name)
    (built_in_cell,) = plan_cells(create_config(component_type, "unused", [{"label": "A"}], overrides, source))
    (cell,) = plan_cells(create_config(component_type, name, [{"label": "A"}], overrides, source))
    assert built_in_cell.quote
    assert cell.quote is None


def test_published_scores_of_built_in_are_not_quoted_for_shadowing_run(create_config, write_published_file):
    rows = [{"model": "updn"}, {"model": "updn", "quoted": True}]
    cells = plan_cells(create_config("Model", "updn", rows, write_published_file({"model": "updn"})))
    assert [bool(cell.quote) for cell in cells] == [False, True]


def test_paper_may_have_settings_that_shadowing_model_lacks(create_config, write_published_file):
    overrides = write_published_file({"label": "A"}, model="ban", models={"ban": {"glimpses": 4}})
    (cell,) = plan_cells(create_config("Model", "ban", [{"label": "A", "model": "updn"}], overrides))
    assert "model" in cell.quote.departures


def test_new_version_of_shadowed_built_in_retrains_file_that_imports_it(create_config, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PACKAGE_DIRECTORY", shutil.copytree(files.PACKAGE_DIRECTORY, tmp_path / "code"))
    config = create_config("Model", "updn", [{}], source=build_subclass_source("Model", "updn"))
    directory = studies.get_only_run(studies.Plan(config)).training_directory
    checkouts.raise_unit_version(files.PACKAGE_DIRECTORY, "model updn")
    assert studies.get_only_run(studies.Plan(config)).training_directory != directory


def test_keep_does_not_reuse_built_in_results_for_shadowing_file(create_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"objective": "bce", "blind": True}]
    record_invocation(studies.run_study(create_config("Objective", "unused", rows)), Invocation([], {}))
    plan = studies.Plan(create_config("Objective", "bce", rows, source=build_subclass_source("Objective", "bce")))
    assert "train" in {result.rule for result in plan.list_pending_results()}
    assert find_reusable_results(plan) == []
