"""Snakemake's targets and force options, and user-defined rules."""

import json
import re
import shutil
from collections import Counter

import pytest
from vqaflow.engine.stage import get_input_directory
from vqaflow.maintenance.invocations import Invocation
from vqaflow.planning.jobs import SHARED_JOB_RULES
from vqaflow.scheduler.study_loading import build_plan

from tests.support import studies

TEMPLATE_RULES = ("base_job", "job_with_resources")
USER_RULE = """
rule size:
    input:
        "results/tiny/runs/updn-lp_focal-g2-s0",
    output:
        "epochs.json",
    shell:
        "cp {input:q}/run.json {output:q}"
"""


def read_record_mtimes(checkout, rule):
    return {path: path.stat().st_mtime_ns for path in checkout.directory.glob(f"results/store/{rule}/*/result.json")}


@pytest.mark.slow
def test_forcerun_recomputes_dependents_and_backs_up_previous_results(checkout):
    previous_mtimes, expected_hashes = read_record_mtimes(checkout, "*"), checkout.hash_outputs()
    executed_rules = Counter(checkout.run_snakemake("--forcerun", "train"))
    assert executed_rules == {"train": 3, "predict": 2, "score": 2, "tabulate": 1, "page": 1, "all": 1}
    recomputed_rules = {
        path.parents[1].name
        for path, mtime in read_record_mtimes(checkout, "*").items()
        if mtime != previous_mtimes[path]
    }
    assert recomputed_rules == {"branch", "train", "predict", "score", "tabulate", "page"}
    assert checkout.hash_outputs() == expected_hashes
    assert checkout.run_snakemake() == []
    assert len(list(checkout.directory.glob("results/store/_earlier/*/train/*/model.safetensors"))) == 3
    checkout.run_command("vqaflow", "prune", "--yes")
    assert not list(checkout.directory.glob("results/store/_earlier/*"))
    assert checkout.hash_outputs() == expected_hashes


@pytest.mark.slow
def test_interrupted_forceall_can_be_resumed_or_reverted(checkout):
    previous_mtimes = read_record_mtimes(checkout, "train")
    assert {"generate", "extract", "train"} < set(checkout.run_snakemake("--forceall", "--dry-run"))
    assert "vqaflow keep" in checkout.run_command("snakemake", "-c1", "--forceall", "--touch", check=False).output
    assert read_record_mtimes(checkout, "train") == previous_mtimes
    with checkout.start_snakemake(1, "--forceall") as process:
        assert any("rule read" in line or "rule extract" in line for line in process.stdout)
        process.terminate()
        process.communicate()
    assert checkout.run_snakemake("--dry-run").count("train") == 3
    checkout.run_command("vqaflow", "prune", "--yes")
    checkout.run_command("vqaflow", "keep", "--yes")
    assert not {"extract", "train", "predict"} & set(checkout.run_snakemake())


@pytest.mark.slow
def test_stage_or_table_target_computes_only_its_dependencies(checkout):
    def create_table(gamma):
        return {"rows": {"gamma": [0, gamma]}}

    checkout.write_config({"tables": {"main": create_table(3), "other": create_table(4)}})
    target = "results/tiny/tables/other.tex"
    for rule in ("train", "train_all"):
        assert checkout.run_snakemake("--dry-run", rule) == ["train", "train", "train_all"]
    assert checkout.run_snakemake(target) == ["predict", "score", "tabulate", "train"]
    assert [address for address in checkout.list_stored_addresses("train/*") if "g3" in address] == []
    assert checkout.run_snakemake(target, "encode") == []
    assert checkout.run_snakemake("--dry-run", "--force", target) == ["tabulate"]


@pytest.mark.slow
def test_user_rule_reruns_when_its_input_run_changes(checkout, tmp_path):
    project = type(checkout)(tmp_path / "project")
    project.env = checkout.env
    checkout.run_command("vqaflow", "init", project.directory)
    (checkout.directory / "results").rename(project.directory / "results")
    with (project.directory / "Snakefile").open("a") as file:
        file.write(USER_RULE)

    def train_for_epochs(epoch_count):
        """Return the epoch count in the user rule's output, and the rules that ran."""
        project.write_config({"objectives.lp_focal.training.epochs": epoch_count})
        executed_rules = project.run_snakemake("epochs.json")
        return len(json.loads((project.directory / "epochs.json").read_text())["history"]) - 2, executed_rules

    assert train_for_epochs(2) == (2, ["size"])
    assert train_for_epochs(3) == (3, ["link", "size", "train"])
    assert train_for_epochs(3) == (3, [])
    project.write_config()
    project.run_snakemake()
    assert train_for_epochs(2) == (2, ["size"])
    assert len(project.list_stored_addresses("train/*")) == 4

    link = project.study_directory / "runs/updn-lp_focal-g2-s0"
    force_link = ["--forcerun", "results/tiny/runs/updn-lp_focal-g2-s0"]
    executed_rules = project.run_snakemake("--dry-run", "epochs.json", *force_link)
    assert executed_rules.count("train") == 1
    run_directory = link.resolve()
    run_directory.rename(tmp_path / "copy")
    assert project.run_snakemake("--dry-run", "epochs.json") == ["link", "size", "train"]
    shutil.copytree((tmp_path / "copy").rename(run_directory), link)  # as after a copy that follows links
    project.run_snakemake()
    assert (link.resolve(), link.with_name(f"{link.name}.copied").is_dir()) == (run_directory, True)


def test_run_link_name_includes_settings_of_its_row(scene_files, tmp_path):
    rows = [{}, {"objectives.lp_focal.detach": False}, {"training.schedule": [{"after": 1, "times": 2}], "seed": 3}]
    plan = studies.Plan(studies.create_config(scene_files, tmp_path, {"tables": {"t": {"rows": rows}}}))
    first, second, third = plan.study_directory.run_links
    assert (first, second) == ("updn-lp_focal-g2-s0", "updn-lp_focal-g2-s0-objectives.lp_focal.detach=false")
    assert re.fullmatch(r"updn-lp_focal-g2-s3-[0-9a-f]{6}", third)


def read_rule_bodies():
    """Return the source text of each named rule in rules/, by the rule's name."""
    source = "".join(path.read_text() for path in sorted(studies.REPOSITORY_ROOT.glob("rules/*.smk")))
    return dict(re.findall(r"^(?:rule|use rule \w+ as) (\w+)(?: with)?:\n((?:    .*\n)+)", source, re.MULTILINE))


def test_each_rule_names_every_input_of_its_stages(tmp_path):
    input_names_by_rule = {
        rule: set(re.findall(r'"(\w+)"', "".join(re.findall(r"_inputs\((.*)\)", body))))
        for rule, body in read_rule_bodies().items()
    }
    overrides = {"data_dir": tmp_path, "results_dir": tmp_path}
    for study in ("config", "sample", "lp-focal", "attention-fusion"):
        plan = build_plan(Invocation([studies.REPOSITORY_ROOT / f"config/{study}.yaml"], overrides))
        for result in plan.graph.results:
            inputs = result.stage.get_inputs_by_name()
            input_names = {name for name, values in inputs.items() if any(map(get_input_directory, values))}
            rules = [result.rule]
            if result.rule in SHARED_JOB_RULES:  # a training job also predicts and scores
                rules = SHARED_JOB_RULES[: SHARED_JOB_RULES.index(result.rule) + 1]
            for rule in rules:
                computed_in_job = {"predictions", "scores", "file"} if rule != "score" else set()
                assert input_names - computed_in_job <= input_names_by_rule[rule]


def test_each_job_rule_passes_its_own_name_to_pathvars_and_localrule():
    bodies = {rule: body for rule, body in read_rule_bodies().items() if "pathvars:" in body}
    assert len(bodies) > 20
    for rule, body in bodies.items():
        assert f'rule="{rule}",' in body
        assert rule in TEMPLATE_RULES or f'localrule: bridge.should_run_on_login_node("{rule}")' in body


def test_template_rules_are_not_targets(checkout):
    targets = checkout.run_command("snakemake", "--list-target-rules").stdout
    assert "train_all" in targets
    for rule in TEMPLATE_RULES:
        assert rule not in targets
        assert "may not contain wildcards" in checkout.run_command("snakemake", "-n", rule, check=False).output
