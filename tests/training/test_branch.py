"""Phases share one trained question-only branch, without any effect on their results."""

import pytest
from vqaflow.objectives.warm_up import QuestionOnlyBranch
from vqaflow.planning import run_stages
from vqaflow.training.run_metadata import read_run_metadata

from tests.support import studies

ZEROED_BRANCH_LOSS = """
class Objective(Objective):
    def forward(self, model, batch):
        losses = super().forward(model, batch)
        return losses | {"question_only": 0 * losses["question_only"]}
"""


def read_phase_outputs(plan):
    """Return the content of each phase's tensor files and its epoch losses, by address."""
    directories = [result.directory for result in plan.graph.results if result.stage.rule == "train"]
    return {
        directory.address: (
            {path.name: path.read_bytes() for path in directory.path.glob("*.safetensors")},
            [epoch["losses"] for epoch in read_run_metadata(directory)["history"]],
        )
        for directory in directories
    }


def list_pending_branches(config):
    results = studies.Plan(config).list_pending_results()
    return sorted(result.label for result in results if result.stage.rule == "branch")


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"training": {"precision": "float32", "optimizer": "adamax", "balanced": True, "max_steps": 4}},
        {"objectives.lp_focal": {"continue_optimizer": False, "keep_optimizer": True, "training.batch_size": 10**9}},
        {"objectives.lp_focal.after": None, "training.start_at_prior": True},
    ],
    ids=["default", "other training settings", "new optimiser", "no warm-up"],
)
def test_shared_branch_gives_same_addresses_and_bytes(scene_files, tmp_path, monkeypatch, overrides):
    def train_runs(results_name):
        plan = studies.Plan(studies.create_config(scene_files, tmp_path / results_name, overrides | {"blind": True}))
        phases = [plan.graph[run.training_directory] for run in plan.run_planner.run_by_scores.values()]
        studies.compute_results(plan, plan.store_state.list_pending_results(phases))
        return plan

    shared = train_runs("shared")
    monkeypatch.setattr(run_stages, "OBJECTIVES_WITH_BRANCH", ())
    unshared = train_runs("unshared")
    assert (shared.store.directory / "branch").exists()
    assert not (unshared.store.directory / "branch").exists()
    assert read_phase_outputs(shared) == read_phase_outputs(unshared)


def test_branch_runs_once_per_step_for_all_gammas_and_models(scene_files, tmp_path, monkeypatch):
    calls, forward = [], QuestionOnlyBranch.forward
    monkeypatch.setattr(QuestionOnlyBranch, "forward", lambda *arguments: calls.append(1) or forward(*arguments))

    def create_config(rows):
        overrides = {"blind": True, "training.max_steps": 3, "tables": {"main": {"rows": rows}}}
        return studies.create_config(scene_files, tmp_path, overrides)

    studies.run_study(create_config({"model": ["updn", "ban"], "gamma": [0, 1, 2]}))
    assert len(calls) == 2 * 3  # phases × steps
    assert list_pending_branches(create_config({"gamma": [5]})) == []


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"seed": 1}, ["lp_focal-s1", "warm_up-s1"]),
        ({"objectives.lp_focal.detach": False}, ["warm_up-s0"]),
        ({"objectives.lp_focal.question_loss": False}, ["warm_up-s0"]),
        ({"objectives.lp_focal.after": "bce"}, []),
    ],
    ids=str,
)
def test_branch_is_shared_only_if_it_trains_independently_of_model(scene_files, tmp_path, row, expected):
    config = studies.create_config(scene_files, tmp_path, {"tables": {"main": {"rows": [row | {"baseline": None}]}}})
    assert list_pending_branches(config) == expected


@pytest.mark.slow
def test_edit_to_branch_loss_changes_branch_weights(checkout):
    def read_branch_weights(address):
        return (checkout.directory / "results/store" / address / "objective.safetensors").read_bytes()

    original_addresses = checkout.list_stored_addresses("train/*lp_focal*")
    checkout.append_to_module("objectives.lp_focal", ZEROED_BRANCH_LOSS)
    checkout.run_snakemake("train")
    (edited_address,) = checkout.list_stored_addresses("train/*lp_focal*") - original_addresses
    assert read_branch_weights(edited_address) != read_branch_weights(min(original_addresses))
