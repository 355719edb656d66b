"""After a change, exactly the results that it affects are pending."""

import ast
import json
import os
import re
import shutil
import zipfile
from collections import Counter

import pytest
from vqaflow.cli.status import format_status_report
from vqaflow.config import files
from vqaflow.data.file_names import get_question_file_names
from vqaflow.engine import job
from vqaflow.errors import UserError
from vqaflow.maintenance.invocations import Invocation, record_invocation
from vqaflow.planning import grids
from vqaflow.planning.registry import ComponentRegistry

from tests.stored import lock
from tests.support import checkouts, studies

TABLES = {"main": {"rows": {"model": ["updn", "mcan"], "gamma": [0, 2]}}}
PRODUCT_COUNTS = {"tabulate": 1, "page": 1}
PROSE_PATTERN = re.compile(r"[a-z]{2}[,.:]? | [a-z]{2}")
# Strings that look like prose but affect results: names of random streams, the separator in the key that detects
# duplicate questions, and the evaluator's contractions.
NON_MESSAGE_PATTERN = re.compile(
    r"^(changing priors|test images|inverted prior|shuffled images|training images| on )$|y'all"
)
COUNTS_FROM_ENCODING = {"encode": 1, "train": 6, "predict": 4, "score": 4, **PRODUCT_COUNTS}


@pytest.fixture(scope="module")
def finished_study(scene_files, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    shutil.copytree(scene_files, directory / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        record_invocation(studies.run_study(create_config()), Invocation([], {}))
    return directory


@pytest.fixture(autouse=True)
def copy_study_and_package(finished_study, tmp_path, monkeypatch):
    """Give each test a copy of the data, results and code, which also tests that a checkout can be moved."""
    shutil.copytree(finished_study, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(files, "PACKAGE_DIRECTORY", shutil.copytree(files.PACKAGE_DIRECTORY, tmp_path / "code"))
    monkeypatch.chdir(tmp_path)


def create_config(overrides=None):
    return studies.create_config("data", "results", {"tables": TABLES} | (overrides or {}))


def count_pending_rules(overrides=None):
    return dict(Counter(studies.list_pending_rules(create_config(overrides))))


def list_pending_phases(overrides=None):
    return studies.list_pending_phases(create_config(overrides))


def format_status(overrides=None):
    return "\n".join(format_status_report(studies.Plan(create_config(overrides))))


def append_code(module_name, code="CHANGED = 1\n"):
    checkouts.append_to_module(files.PACKAGE_DIRECTORY, module_name, code)


def renew_lock():
    lock.build_current_lock(ComponentRegistry()).write(files.PACKAGE_DIRECTORY)


def test_touching_files_reruns_nothing(tmp_path):
    for path in tmp_path.rglob("*"):
        os.utime(path)
    assert count_pending_rules() == {}


def test_comments_docstrings_and_formatting_rerun_nothing():
    for path in files.PACKAGE_DIRECTORY.rglob("*.py"):
        path.write_text(f'"""Another docstring."""\n# a comment\n\n{path.read_text()}\n\n# another\n')
    model_path = files.PACKAGE_DIRECTORY / "models/updn.py"
    model_path.write_text(ast.unparse(ast.parse(model_path.read_text())))  # changes quotes and line breaks
    assert count_pending_rules() == {}


@pytest.mark.parametrize(
    "overrides",
    [
        {"device": "auto", "shards": 5, "checkpoint_minutes": 1},
        {"models.updn.training.learning_rate": "1e-3", "fraction": 1.0, "text.max_tokens": 14.0},
        {"models.ban.hidden": 24, "objectives.ssl.alpha": 1},
    ],
    ids=str,
)
def test_resources_equivalent_values_and_unused_settings_rerun_nothing(overrides):
    assert count_pending_rules(overrides) == {}


def test_gamma_as_float_trains_nothing():
    assert list_pending_phases({"tables": {"main": {"rows": {"model": ["updn", "mcan"], "gamma": [0.0, "2.0"]}}}}) == []


def test_new_cells_train_only_their_own_phases():
    def list_added_phases(**settings):
        return list_pending_phases({"tables": TABLES | {"more": {"set": settings}}})

    assert list_added_phases(gamma=3) == ["updn-lp_focal-g3-s0"]
    assert list_added_phases(objective="focal") == ["updn-focal-g2-s0"]
    assert list_added_phases(objective="focal", gamma=0) == []
    assert list_added_phases(**{"objectives.lp_focal.question_loss": False}) == ["updn-lp_focal-g2-s0"]
    assert list_added_phases(fraction=0.5) == ["updn-lp_focal-g2-f0.5-s0", "updn-warm_up-f0.5-s0"]
    assert list_added_phases(seed=1) == ["updn-lp_focal-g2-s1", "updn-warm_up-s1"]


def test_new_gamma_adds_no_blind_run():
    def list_phases(gammas):
        return list_pending_phases({"controls.enabled": True, "tables": {"main": {"rows": {"gamma": gammas}}}})

    assert set(list_phases([0, 2, 3])) - set(list_phases([0, 2])) == {"updn-lp_focal-g3-s0"}


def test_later_schedule_change_does_not_retrain_warm_up():
    labels = list_pending_phases({"training.schedule": [{"after": 3, "times": 0.1}]})
    assert not any("warm_up" in label for label in labels)


def test_caption_layout_and_report_code_changes_rebuild_only_products():
    assert count_pending_rules({"tables": {"main": TABLES["main"] | {"caption": "New"}}}) == PRODUCT_COUNTS
    reordered_rows = {"gamma": [0, 2], "model": ["updn", "mcan"]}
    assert count_pending_rules({"tables": {"main": {"rows": reordered_rows}}}) == PRODUCT_COUNTS
    with (files.PACKAGE_DIRECTORY / "report/page/style.css").open("a") as file:
        file.write("body { color: #eee; }\n")
    assert count_pending_rules() == {"page": 1}
    append_code("report.tables.rendering")
    assert count_pending_rules() == PRODUCT_COUNTS


def test_scoring_code_change_trains_nothing():
    append_code("evaluation.accuracy")
    assert count_pending_rules() == {"score": 4, **PRODUCT_COUNTS}
    assert "the code of vqaflow.evaluation.accuracy" in format_status()


def test_model_change_retrains_only_that_model():
    expected = ["mcan-cross_entropy-s0", "mcan-lp_focal-g2-s0", "mcan-warm_up-s0"]
    assert list_pending_phases({"models.mcan.layers": 2}) == expected
    assert "model.layers (1 → 2)" in format_status({"models.mcan.layers": 2})
    append_code("models.mcan")
    assert list_pending_phases() == expected


def test_objective_change_retrains_only_that_objective():
    expected = ["mcan-lp_focal-g2-s0", "updn-lp_focal-g2-s0"]
    assert list_pending_phases({"objectives.lp_focal.detach": False}) == expected
    append_code("objectives.lp_focal")
    assert list_pending_phases() == expected


def edit_first_question(directory):
    archive, member = get_question_file_names("train")
    with zipfile.ZipFile(directory / archive) as file:
        content = json.loads(file.read(member))
    content["questions"][0]["question"] += " Really?"
    with zipfile.ZipFile(directory / archive, "w") as file:
        file.writestr(member, json.dumps(content))


def test_question_and_token_limit_changes_extract_no_features(tmp_path):
    assert count_pending_rules({"text.max_tokens": 5}) == {"tokenize": 1, **COUNTS_FROM_ENCODING}
    edit_first_question(tmp_path / "data")
    assert count_pending_rules() == {"read": 1, "tokenize": 1, "split": 1, **COUNTS_FROM_ENCODING}
    assert "the content of the questions input" in format_status()


def test_deleted_features_and_warm_ups_are_rebuilt_only_when_needed(tmp_path):
    next(tmp_path.glob("results/store/features/*/features.h5")).unlink()
    for directory in tmp_path.glob("results/store/train/*warm_up*"):
        shutil.rmtree(directory)
    assert count_pending_rules() == {}
    assert count_pending_rules({"tables": {"main": TABLES["main"] | {"caption": "New"}}}) == PRODUCT_COUNTS
    extended = {"tables": TABLES | {"more": {"set": {"gamma": 3}}}}
    expected = {"extract": 1, "features": 1, "train": 2, "predict": 1, "score": 1, **PRODUCT_COUNTS}
    assert count_pending_rules(extended) == expected
    studies.run_study(create_config(extended))
    assert count_pending_rules(extended) == {}


def test_job_fails_if_source_changed_after_planning(tmp_path, scene_files):
    edit_first_question(tmp_path / "data")
    plan = studies.Plan(create_config())
    spec = plan.build_spec(plan.list_pending_results()[0])
    shutil.copytree(scene_files, tmp_path / "data", dirs_exist_ok=True)
    with pytest.raises(UserError, match="changed after this job was planned"):
        job.build_result(plan.store, spec)


def test_two_studies_share_features_and_common_runs():
    other_study = {"name": "other", "tables": {"theirs": {"columns": {"gamma": [2, 5]}}}}
    assert count_pending_rules(other_study) == {"train": 1, "predict": 1, "score": 1, **PRODUCT_COUNTS}


def test_label_is_not_part_of_identity(monkeypatch):
    monkeypatch.setattr(grids, "format_phase_label", lambda run, phase, *_: f"another-{phase.objective.name}")
    assert "another-warm_up" in {result.label for result in studies.Plan(create_config()).graph.results}
    assert count_pending_rules() == {}


def test_edits_to_modules_excluded_from_digest_rerun_nothing():
    append_code("io.progress")
    append_code("training.monitor")
    assert count_pending_rules() == {}


def test_annotations_and_print_calls_change_no_address():
    def plan_addresses(code):
        for module_name in ("io.files", "training.loop"):
            append_code(module_name, code)
        return studies.Plan(create_config()).result_addresses

    addresses = plan_addresses("def get_step(position: dict):\n return position.step")
    assert plan_addresses("def get_step(position: object):\n print(position.step)\n return position.step") == addresses
    assert plan_addresses("def get_step(position: dict):\n return position.epoch") != addresses


def test_rewording_all_messages_rebuilds_only_products():
    reworded_count = 0
    for path in files.PACKAGE_DIRECTORY.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree) if path.name != "scenes.py" else ():  # its strings are the generated questions
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and PROSE_PATTERN.search(node.value) and not NON_MESSAGE_PATTERN.search(node.value):
                node.value, reworded_count = f"Well, {node.value}", reworded_count + 1
        path.write_text(ast.unparse(tree))
    assert reworded_count > 500
    assert count_pending_rules() == PRODUCT_COUNTS


def test_setting_added_with_former_value_trains_nothing():
    code = """
        from typing import Annotated
        from vqaflow.options import Formerly

        class Settings(Settings):
            heads: Annotated[int, Formerly(1)] = 1
    """
    append_code("models.updn", code)
    renew_lock()
    assert list_pending_phases() == []
    assert len(list_pending_phases({"models.updn.heads": 2})) == 3


def test_raised_unit_version_retrains_that_unit():
    checkouts.raise_unit_version(files.PACKAGE_DIRECTORY, "model mcan")
    assert list_pending_phases() == ["mcan-cross_entropy-s0", "mcan-lp_focal-g2-s0", "mcan-warm_up-s0"]
    assert "model mcan (version 1 → 2)" in format_status()


def test_relatively_imported_module_is_part_of_identity():
    (files.PACKAGE_DIRECTORY / "models/parts/extra.py").write_text("SCALE = 1\n")
    append_code("models.mcan", "from .parts.extra import SCALE\n")
    renew_lock()
    assert list_pending_phases() == []
    append_code("models.parts.extra")
    assert len(list_pending_phases()) == 3


def test_identity_does_not_depend_on_store(tmp_path):
    addresses = studies.Plan(create_config()).result_addresses
    shutil.rmtree(tmp_path / "results")
    assert studies.Plan(create_config()).result_addresses == addresses


def test_unpacking_archives_rebuilds_only_products(tmp_path):
    for archive in tmp_path.glob("data/*.zip"):
        shutil.unpack_archive(archive, archive.parent)
        archive.unlink()
    assert count_pending_rules().keys() <= {"tabulate", "page"}
    next(tmp_path.glob("data/val2014/*.jpg")).write_bytes(next(tmp_path.glob("data/train2014/*.jpg")).read_bytes())
    assert "extract" in count_pending_rules()


def test_deleted_user_sources_are_neither_required_nor_downloaded(tmp_path):
    shutil.unpack_archive(tmp_path / "data/val2014.zip", tmp_path / "data")
    (tmp_path / "data/val2014.zip").unlink()
    plan = studies.Plan(create_config())
    for result in plan.store_state.finished:
        plan.store.pins.pin_sources(result.stage)
    for path in [*tmp_path.glob("data/val2014/*"), tmp_path / "data/train2014.zip"]:
        path.unlink()
    assert count_pending_rules().keys() <= {"tabulate", "page"}


def test_unpacked_file_that_differs_from_its_archive_is_rejected(tmp_path):
    archive, member = get_question_file_names("train")
    shutil.unpack_archive(tmp_path / "data" / archive, tmp_path / "data")
    assert count_pending_rules() == {}
    (tmp_path / "data" / member).write_text("[]")
    with pytest.raises(UserError, match=f"differs from its copy in {archive}"):
        count_pending_rules()
