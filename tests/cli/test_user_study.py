"""Studies with a user's data, loss and model, and querying a trained run afterwards."""

import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import yaml
from PIL import Image
from vqaflow import api, cli
from vqaflow.data.sources import scenes
from vqaflow.errors import UserError
from vqaflow.io import tensors
from vqaflow.io.parquet import read_table
from vqaflow.maintenance.invocations import Invocation
from vqaflow.scheduler.study_loading import load_config
from vqaflow.stages.directories import SceneDirectory

from tests.support import studies

EXAMPLES_DIRECTORY = studies.REPOSITORY_ROOT / "examples"


def test_init_writes_runnable_study(scene_files, tmp_path, monkeypatch):
    (tmp_path / "my images").mkdir()
    with zipfile.ZipFile(scene_files / "train2014.zip") as archive:
        for index, name in enumerate(archive.namelist()[:20]):
            (tmp_path / "my images" / f"scène-{index}").write_bytes(archive.read(name))
    lines = [f"scène-{index};Quelle couleur?;{['None', 'NA', '007', '2'][index % 4]}" for index in range(20)]
    (tmp_path / "q.csv").write_text("\n".join(["Scan;Question;Answer", *lines]))
    monkeypatch.chdir(tmp_path)
    arguments = ["init", "x", "--questions", "q.csv", "--images", "my images"]
    with pytest.raises(SystemExit, match="no image or image_name column"):
        cli.main(arguments)
    cli.main([*arguments, "--columns", "image=Scan"])
    monkeypatch.chdir("x")
    overrides = {"extractors": {"grid": {"pretrained": False, "image_size": 64}}, "training": {"epochs": 1}}
    study_directory = studies.run_study(load_config(Invocation(["config/config.yaml"], overrides))).study_directory.path
    run = api.Run(api.load_scores(study_directory).run[0])
    assert sorted(run.trained_model.answer_texts.to_pylist()) == ["007", "2", "NA", "None"]
    assert "0 of 4 test images occur in train" in (study_directory / "tables/main.md").read_text()


def test_user_code_appears_in_table_and_edit_retrains_only_its_runs(scene_files, tmp_path):
    code_directory = shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "code")
    overlay = yaml.safe_load((code_directory / "own-code.yaml").read_text())
    overrides = {key: overlay[key] for key in ("objectives", "models", "tables")}
    config = studies.create_config(scene_files, tmp_path, overrides)
    study_directory = studies.run_study(config, [code_directory]).study_directory.path
    labels = pd.read_csv(study_directory / "tables/main.csv").label
    assert list(labels) == ["Cross-entropy", "LP-Focal", "Logit adjustment"]
    scores = studies.read_scores(study_directory)
    assert set(scores["models.bag_of_words.hidden"].dropna()) == {32, 128}
    user_loss_run = Path(scores.run[scores.objective == "logit_adjustment"].iloc[0])
    assert tensors.load_tensors(user_loss_run / "objective.safetensors")[0]["strength"] != 1

    with (code_directory / "logit_adjustment.py").open("a") as file:
        file.write("CHANGED = 1\n")
    assert studies.list_pending_phases(config, [code_directory]) == ["updn-logit_adjustment-s0"]

    user_model_run = scores.query("model == 'bag_of_words'").run.iloc[0]
    with pytest.raises(UserError, match="--trust-code"):
        api.Run(user_model_run)
    assert len(api.Run(user_model_run, trust_code=True).ask(Image.new("RGB", (9, 9)), "What color?").answers) == 5


@pytest.fixture(scope="module")
def converged_plan(tmp_path_factory):
    """A finished study whose only run has learnt to locate the object that a question asks about."""
    directory = tmp_path_factory.mktemp("converged")
    scenes.write_scene_dataset(SceneDirectory(directory), image_count=1500, seed=0)
    overrides = {"objective": "bce", "models.updn.hidden": 64, "text.word_width": 32, "tables": {"main": {}}}
    overrides |= {"extractors.grid.backbone": "timm/convnext_atto"}
    overrides |= {"training": {"epochs": 20, "learning_rate": 0.004, "schedule": []}}
    return studies.run_study(studies.create_config(directory, directory, overrides))


@pytest.mark.slow
def test_model_uses_image_and_grad_cam_locates_object(converged_plan):
    assert studies.read_scores(converged_plan.study_directory.path).other.min() > 70
    hints = json.loads((converged_plan.study.data_dir / "hints.json").read_text())
    boxes_by_question = {str(hint["question_id"]): hint["boxes"] for hint in hints}
    hit_count, chance_hit_count = 0, 0
    for row in read_table(studies.get_only_run(converged_plan).predictions.explanations).to_pylist():
        object_boxes = boxes_by_question[row["question_id"]]
        hit_count += row["boxes"][row["grad_cam"].index(max(row["grad_cam"]))] in object_boxes
        chance_hit_count += len(object_boxes) / 16
    assert hit_count > 2 * chance_hit_count


@pytest.mark.slow
def test_copied_run_reproduces_workflow_predictions(converged_plan, tmp_path, capsys):
    planned_run = studies.get_only_run(converged_plan)
    run_copy = shutil.copytree(planned_run.training_directory.path, tmp_path / "copy")
    shutil.unpack_archive(converged_plan.study.data_dir / "val2014.zip", tmp_path)
    questions = read_table(planned_run.dataset.questions.table, ["question_id", "image_id", "question"]).to_pandas()
    expected = read_table(planned_run.predictions.table).to_pandas()[:30].merge(questions, on="question_id")
    images = [tmp_path / f"val2014/COCO_val2014_{int(image_id):012}.jpg" for image_id in expected.image_id]
    run = api.Run(run_copy)
    replies = [run.ask(image, question) for image, question in zip(images, expected.question, strict=True)]
    assert [reply.answers[0][0] for reply in replies] == list(expected.answer)
    cli.main(["ask", str(run_copy), str(images[0]), expected.question[0], "--picture", str(tmp_path / "heatmap.png")])
    assert capsys.readouterr().out.split()[1] == expected.answer[0]
    assert Image.open(tmp_path / "heatmap.png").size == (480, 480)
