"""`vqaflow keep`, after a code edit and after an upgrade."""

import base64
import contextlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from vqaflow import api
from vqaflow.maintenance.invocations import Invocation, record_invocation
from vqaflow.maintenance.reuse import find_reusable_results
from vqaflow.scheduler.study_loading import build_plan

from tests.support import checkouts, studies
from tests.support.vqa_files import save_json

RELEASE_0_1_COMMIT = "f5ac0f4"
PRODUCT_RULES = {"all", "tabulate", "draw", "publish", "page"}
TRAINER_MODULE = "training.trainer"

# Code that the tests append to a module:
HARMLESS_EDIT = "UNUSED = 1\n"
DOUBLE_LEARNING_RATE = """
from torch.optim.optimizer import register_optimizer_step_pre_hook

@register_optimizer_step_pre_hook
def double_learning_rate(optimizer, arguments, keywords):
    optimizer.param_groups[0]["lr"] *= 2
"""
SCALE_HOLDOUT = """
import dataclasses

original_split_questions = split_questions

def split_questions(stage, output):
    original_split_questions(dataclasses.replace(stage, holdout={factor} * stage.holdout), output)
"""


def read_accuracies(checkout):
    return studies.read_scores(checkout.study_directory).drop(columns="run")


def read_reuse_notes(checkout):
    """Return the concatenated notes in which the training results record the addresses that they were reused from."""
    records = (json.loads(path.read_text()) for path in checkout.directory.glob("results/store/train/*/result.json"))
    return " ".join(note for record in records for note in record["kept"])


def test_trainer_edit_retrains_unless_keep_is_confirmed(checkout):
    accuracies, addresses = read_accuracies(checkout), checkout.list_stored_addresses()
    checkout.append_to_module(TRAINER_MODULE, HARMLESS_EDIT)
    dry_run = checkout.run_command("snakemake", "--dry-run").output
    assert checkout.run_snakemake("--dry-run").count("train") == 3
    assert "`vqaflow keep` takes those over" in dry_run
    assert f"the code of vqaflow.{TRAINER_MODULE}" in checkout.run_command("vqaflow", "keep", input="n\n").output
    assert checkout.list_stored_addresses() == addresses

    checkout.run_command("vqaflow", "keep", input="y\n")
    assert set(checkout.run_snakemake()) <= PRODUCT_RULES
    assert read_accuracies(checkout).equals(accuracies)
    page = (checkout.study_directory / "report.html").read_text()
    assert "2 of 2 runs rest on results that were taken over" in page
    assert f"the code of vqaflow.{TRAINER_MODULE}" in page

    checkout.append_to_module(TRAINER_MODULE, "")
    assert set(checkout.run_snakemake()) <= PRODUCT_RULES


@pytest.mark.slow
def test_keep_reuses_only_one_code_state_and_identical_settings(checkout):
    """The original code trained both runs, and the edited code only the baseline. A harmless edit follows each."""
    original_accuracies = read_accuracies(checkout)[:2]
    checkout.append_to_module(TRAINER_MODULE, DOUBLE_LEARNING_RATE)
    checkout.write_config({"tables": {"main": {"rows": {"gamma": [0]}}}})
    checkout.run_snakemake()
    edited_address = studies.read_scores(checkout.study_directory).run[0].removeprefix("results/store/")
    checkout.append_to_module(TRAINER_MODULE, "")
    checkout.run_command("vqaflow", "tables")
    checkout.append_to_module(TRAINER_MODULE, HARMLESS_EDIT)
    assert "train/updn-cross_entropy" in checkout.run_command("vqaflow", "keep", "--yes").output
    checkout.run_command("vqaflow", "tables")
    assert read_accuracies(checkout).equals(original_accuracies)
    assert edited_address not in read_reuse_notes(checkout)

    checkout.append_to_module(TRAINER_MODULE, DOUBLE_LEARNING_RATE)
    checkout.run_command("vqaflow", "tables")
    checkout.append_to_module(TRAINER_MODULE, DOUBLE_LEARNING_RATE + HARMLESS_EDIT)
    tables = {"main": {"rows": {"gamma": [0, 2]}}, "slow": {"set": {"gamma": 0, "training.epochs": 3}}}
    checkout.write_config({"tables": tables})
    checkout.run_command("vqaflow", "prune", "--yes")
    checkout.run_command("vqaflow", "keep", "--yes")
    assert checkout.run_snakemake("--dry-run").count("train") == 3
    assert edited_address in read_reuse_notes(checkout)
    assert "lp_focal" not in read_reuse_notes(checkout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "holdout_factor", "is_reused"), [("split", 1, True), ("split", 2, False), ("train", None, False)]
)
def test_keep_after_new_version_requires_equal_recomputed_inputs(checkout, unit, holdout_factor, is_reused):
    checkout.raise_unit_version(f"stage {unit}")
    if holdout_factor:
        checkout.append_to_module("data.splits", SCALE_HOLDOUT.format(factor=holdout_factor))
    output = checkout.run_command("vqaflow", "keep", "--yes").output
    assert ("not kept, since split/" in output) == (holdout_factor == 2)
    assert "`vqaflow keep`" not in checkout.run_command("vqaflow", "status").output
    assert checkout.run_snakemake("--dry-run").count("train") == (0 if is_reused else 3)


def write_random_features(path, image_ids):
    """Write a bottom-up attention TSV file with 10 regions for each of `image_ids`."""
    generator, lines = np.random.default_rng(0), []
    for image_id in image_ids:
        boxes = np.sort(generator.random((10, 2, 2), np.float32) * 400, axis=1)
        features = generator.random((10, 64), np.float32)
        encoded = [base64.b64encode(array.tobytes()).decode() for array in (boxes, features)]
        lines.append("\t".join([str(image_id), "640", "480", "10", *encoded]) + "\n")
    path.write_text("".join(lines))


@pytest.fixture
def upgraded_checkout(scene_files, tmp_path):
    """A study with nearly every stage, which vqaflow 0.1 ran before the checkout was upgraded and moved."""
    old = checkouts.extract_release(RELEASE_0_1_COMMIT, tmp_path / "old")
    data_directory = shutil.copytree(scene_files, old.directory / "data")
    write_random_features(data_directory / "features.tsv", range(1, 91))
    imported_row = {"model": "bag_of_words", "objective": "hint", "features": "imported", "normalise_features": True}
    overrides = {
        "models.bag_of_words.file": "examples/bag_of_words.py",
        "extractors.imported.sources": ["features.tsv"],
        "data.images": 80,
        "controls": {"enabled": True, "twin_models": []},
        "tables": {"main": {"rows": [{"gamma": 0}, {}, imported_row]}},
    }
    studies.write_config(old.directory, studies.create_config("data", "results", overrides))
    old.run_snakemake()
    shutil.rmtree(*old.directory.glob("results/store/train/*warm_up*"))
    old.upgrade()
    return old.move_to(tmp_path / "upgraded")


def ask_each_run(checkout):
    paths = api.load_scores(checkout.study_directory).drop_duplicates("run").run
    pairs = zip(paths, [Image.new("RGB", (9, 9)), Image.new("RGB", (9, 9)), "5"], strict=True)
    return [api.Run(path, trust_code=True).ask(image, "How many?").answers for path, image in pairs]


@pytest.mark.slow
def test_format_1_results_are_readable_and_migrated_by_keep(upgraded_checkout, monkeypatch):
    checkout = upgraded_checkout
    monkeypatch.chdir(checkout.directory)
    accuracies, answers = read_accuracies(checkout), ask_each_run(checkout)
    old_addresses = checkout.list_stored_addresses()
    status = checkout.run_command("vqaflow", "status").output
    assert status.count("made by vqaflow 0.1") == 3
    assert "`vqaflow keep` takes those over" in status
    checkout.run_command("vqaflow", "prune", "--yes")
    assert checkout.list_stored_addresses() == old_addresses

    model_path = checkout.directory / "examples/bag_of_words.py"
    original_source = model_path.read_text()
    model_path.write_text(original_source.replace("nn.ReLU()", "nn.Tanh()"))
    output = checkout.run_command("vqaflow", "keep", input="n\n").output
    assert "train/bag_of_words" not in output
    assert "add --edited" in output
    assert "bag_of_words.py was edited" in checkout.run_command("vqaflow", "keep", "--edited", input="n\n").output
    model_path.write_text(original_source)

    checkout.run_command("vqaflow", "keep", "--yes")
    # The user-defined model predicts again, because vqaflow 0.1 passed it the test labels.
    assert [rule for rule in checkout.run_snakemake() if rule not in PRODUCT_RULES | {"score"}] == ["predict"]
    checkout.run_command("vqaflow", "prune", "--yes")
    remaining_addresses = checkout.list_stored_addresses() & old_addresses
    assert [address.partition("-")[0] for address in remaining_addresses] == ["predict/bag_of_words"]
    checkout.run_command("vqaflow", "prune", "--yes", "--old")
    assert not checkout.list_stored_addresses() & old_addresses
    assert checkout.run_snakemake() == []
    assert read_accuracies(checkout).equals(accuracies)
    assert ask_each_run(checkout) == answers
    assert "3 of 3 runs done" in checkout.run_command("vqaflow", "status").output


SCALED_LOSS = """
{imports}
from vqaflow.objectives import bce

class Settings(bce.Settings):
    pass

class Objective(bce.Objective):
    def forward(self, model, batch):
        return {{name: {scale} * loss for name, loss in super().forward(model, batch).items()}}
{harmless_line}
"""


class UserStudy:
    """A blind study with a user-defined loss, which is planned and trained in this process."""

    def __init__(self, directory, scene_files, file="loss.py", name="tiny", loss_name="mine"):
        self.directory, self.loss_file = directory, directory / file
        overrides = {"name": name, "objective": loss_name, f"objectives.{loss_name}.file": file, "blind": True}
        results_directory = directory.parent / "results"
        config = studies.create_config(scene_files, results_directory, overrides | {"tables": {"main": {}}})
        directory.mkdir(exist_ok=True)
        self.invocation = Invocation([save_json(directory / f"{name}.json", config).name], {})

    def write_loss(self, scale, harmless_line="", imports=""):
        self.loss_file.write_text(SCALED_LOSS.format(scale=scale, harmless_line=harmless_line, imports=imports))

    def record_plan(self):
        """Plan the study and record that plan without computing anything, as `vqaflow tables` does."""
        with contextlib.chdir(self.directory):
            plan = build_plan(self.invocation)
            record_invocation(plan, self.invocation)
        return plan

    def train(self):
        plan = self.record_plan()
        last_phase = plan.graph[studies.get_only_run(plan).training_directory]
        studies.compute_results(plan, plan.store_state.list_pending_results([last_phase]))

    def count_reusable_phases(self):
        with contextlib.chdir(self.directory):
            plan = build_plan(self.invocation)
        return count_reusable_phases(plan)


def count_reusable_phases(plan):
    return sum(reusable.result.rule == "train" for reusable in find_reusable_results(plan))


@pytest.mark.parametrize(
    ("directory", "file", "name"), [("b", "loss.py", "tiny"), ("a", "other.py", "other"), ("a", "other.py", "tiny")]
)
def test_keep_ignores_run_of_another_file_with_same_loss_name(scene_files, tmp_path, directory, file, name):
    first = UserStudy(tmp_path / "a", scene_files)
    first.write_loss(1)
    first.train()
    second = UserStudy(tmp_path / directory, scene_files, file, name)
    second.write_loss(-1)
    assert second.count_reusable_phases() == 0
    second.record_plan()
    assert second.count_reusable_phases() == 0


def test_keep_ignores_results_from_before_previous_edit(scene_files, tmp_path):
    study = UserStudy(tmp_path / "a", scene_files)
    study.write_loss(1)
    study.train()
    study.write_loss(1, HARMLESS_EDIT)
    study.record_plan()
    assert study.count_reusable_phases() == 1
    study.write_loss(-1)
    study.record_plan()
    study.write_loss(-1, HARMLESS_EDIT)
    assert study.count_reusable_phases() == 0
    study.record_plan()
    assert study.count_reusable_phases() == 0


def test_keep_counts_edit_recorded_under_another_loss_name(scene_files, tmp_path):
    first, second = (UserStudy(tmp_path / "a", scene_files, name=name, loss_name=name) for name in ("one", "two"))
    first.write_loss(1)
    first.train()
    first.write_loss(1, HARMLESS_EDIT)
    second.record_plan()
    assert first.count_reusable_phases() == 1
    first.write_loss(-1)
    second.record_plan()
    first.write_loss(-1, HARMLESS_EDIT)
    assert first.count_reusable_phases() == 0


def test_keep_reuses_losses_that_import_different_unlocked_modules(scene_files, tmp_path):
    def write_losses(harmless_line):
        for name, imports in {"one": "import vqaflow.report.names", "two": ""}.items():
            source = SCALED_LOSS.format(scale=1, harmless_line=harmless_line, imports=imports)
            (tmp_path / f"{name}.py").write_text(source)

    overrides = {f"objectives.{name}.file": f"{name}.py" for name in ("one", "two")}
    table = {"rows": {"objective": ["one", "two"]}}
    config = studies.create_config(scene_files, tmp_path, overrides | {"blind": True, "tables": {"main": table}})
    write_losses("")
    record_invocation(studies.run_study(config, [tmp_path]), Invocation([], {}))
    write_losses(HARMLESS_EDIT)
    assert count_reusable_phases(studies.Plan(config, [tmp_path])) == 2
