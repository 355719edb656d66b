"""User-defined components that span several modules and read data files."""

import shutil
import sys

import pytest
from PIL import Image
from vqaflow import api
from vqaflow.errors import UserError
from vqaflow.io import tensors

from tests.support import studies

FILES = {
    "method/model.py": """
import json, torch
from vqaflow.models import updn
from vqaflow.options import DataFile
from .sizes import Sizes

class Settings(updn.Settings, Sizes):
    scale: DataFile | None = "scale.json"

class Model(updn.Model):
    def __init__(self, settings, sizes):
        from lab.maths import rescale
        super().__init__(settings, sizes)
        scale = json.loads(settings.scale.read_text())
        self.register_buffer("scale", torch.tensor(rescale(scale)))
""",
    "method/sizes.py": "from vqaflow.options import ModelSettings\nclass Sizes(ModelSettings):\n    unused: int = 1\n",
    "method/scale.json": "2",
    "on-the-path/lab/__init__.py": "",
    "on-the-path/lab/maths.py": "from .constants import FACTOR\ndef rescale(x):\n    return FACTOR * x\n",
    "on-the-path/lab/constants.py": "FACTOR = 3\n",
    "on-the-path/lab/unused.py": "",
}


@pytest.fixture
def config(scene_files, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("on-the-path")
    overrides = {"model": "custom", "models.custom": {"file": "method/model.py", "hidden": 8}, "objective": "bce"}
    return studies.create_config(scene_files, "results", overrides | {"blind": True, "tables": {"main": {}}})


def plan_training_directory(config):
    return studies.get_only_run(studies.Plan(config)).training_directory


@pytest.mark.slow
def test_helper_modules_and_data_files_are_snapshotted_and_stored_with_the_run(config, tmp_path):
    plan = studies.Plan(config)
    target = plan.graph[studies.get_only_run(plan).training_directory]
    *dependencies, train = plan.store_state.list_pending_results([target])
    studies.compute_results(plan, dependencies)
    shutil.rmtree("method")
    shutil.rmtree("on-the-path")
    plan.execute_spec(plan.build_spec(train))
    assert tensors.load_tensors(train.directory.model)[0]["scale"] == 6

    shutil.copytree(train.directory.path, "copy")
    shutil.rmtree("results")
    studies.run_command(sys.executable, "-m", "vqaflow", "ask", "copy", "-", "How many?", "--trust-code", cwd=tmp_path)


@pytest.mark.parametrize("name", ["method/sizes.py", "method/scale.json", "on-the-path/lab/constants.py"])
def test_editing_an_imported_module_or_a_data_file_changes_the_address(config, tmp_path, name):
    original_directory = plan_training_directory(config)
    (tmp_path / "on-the-path/lab/unused.py").write_text("X = 1")
    shutil.copy("method/scale.json", "renamed.json")
    renamed_config = studies.merge_layers([config, {"models": {"custom": {"scale": "renamed.json"}}}])
    assert plan_training_directory(renamed_config) == original_directory
    assert plan_training_directory(config) == original_directory
    (tmp_path / name).write_text(f"{FILES[name]}X = 1" if name.endswith(".py") else "4")
    assert plan_training_directory(config) != original_directory


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("method/sizes.py", "import sys\nsys.path.append('x')", "sizes.py changes sys.path"),
        ("method/sizes.py", "from ..above import x", "sizes.py, line 1 imports from above"),
        ("on-the-path/lab/constants.py", "def (", "constants.py, line 1"),
        ("method/model.py", FILES["method/model.py"].replace("scale.json", "absent.json"), "there is no absent.json"),
    ],
    ids=range(4),
)
def test_planning_rejects_files_that_cannot_be_snapshotted(config, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        studies.Plan(config)


def test_run_with_a_user_defined_extractor_answers_on_a_new_image(scene_files, tmp_path):
    (tmp_path / "custom.py").write_text(
        "from vqaflow.features.extractors import grid\n"
        "class Settings(grid.Settings): pass\nExtractor = grid.Extractor\n"
    )
    settings = {"file": str(tmp_path / "custom.py"), **studies.TINY_CONFIG["extractors"]["grid"]}
    overrides = {"features": "custom", "extractors.custom": settings, "tables": {"main": {}}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    run_path = studies.get_only_run(plan).training_directory.path
    with pytest.raises(UserError, match=r"extractor\.py.*--trust-code"):
        api.Run(run_path)
    assert len(api.Run(run_path, trust_code=True).ask(Image.new("RGB", (9, 9)), "How many?").regions["boxes"]) == 16
