"""Structural rules that import-linter and mypy do not check."""

import ast
import importlib
import itertools
import pkgutil
import re
import sys
import tomllib
from collections import Counter
from types import get_original_bases
from typing import get_args

import pytest
from vqaflow.engine.stage import FileName, ResultDirectory, iter_stage_types
from vqaflow.engine.syntax import find_imported_names
from vqaflow.implementations import FUNCTION_BY_STAGE_TYPE, get_implementation
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.stages import directories

from tests.support import studies

DETECTOR_ENTRY_POINTS = [
    "scheduler.runner",
    "stages.features",
    "features.extract",
    "features.extractors.detectron2",
    "features.extractors.faster_rcnn",
    "features.extractors.visual_genome",
    "check.detector",
]
DETECTOR_LIBRARIES = {
    "detectron2",
    "filelock",
    "h5py",
    "numpy",
    "PIL",
    "pydantic",
    "requests",
    "safetensors",
    "torch",
    "torchvision",
    "tqdm",
}
MODULES = ComponentRegistry().code.modules


def collect_detector_imports():
    """Return every name that is imported in detectron2's environment, transitively and with its parent packages."""
    imported, pending = set(), [f"vqaflow.{name}" for name in DETECTOR_ENTRY_POINTS]
    assert set(pending) <= MODULES.keys()
    while pending:
        if (name := pending.pop()) not in imported:
            imported.add(name)
            if name in MODULES:
                pending += [*find_imported_names(MODULES[name].parse()), name.rpartition(".")[0] or name]
    return imported


def list_detector_modules():
    return [MODULES[name] for name in sorted(collect_detector_imports() & MODULES.keys())]


def read_detector_python_version():
    """Return the Python version of detectron2's environment as a ruff target, such as "py312"."""
    environment = (studies.REPOSITORY_ROOT / "workflow/envs/detectron2.yaml").read_text()
    return "py3" + re.search(r"- python=3\.(\d+)", environment)[1]


def expand_braces(pattern):
    """Return ["a.py", "b.py"] for "{a,b}.py"."""
    alternatives = [part.split(",") for part in re.split("[{}]", pattern)]
    return ["".join(parts) for parts in itertools.product(*alternatives)]


def test_detector_modules_are_valid_for_its_python_version():
    """ruff reports newer syntax, and reports an unquoted forward reference as an undefined name."""
    paths = [module.path for module in list_detector_modules()]
    assert len(paths) > 40
    options = ["--isolated", "--no-cache", "--target-version", read_detector_python_version(), "--select", "F821"]
    studies.run_command("ruff", "check", *options, *paths, cwd=studies.REPOSITORY_ROOT)


def test_ruff_target_versions_list_exactly_the_detector_modules():
    project = tomllib.loads((studies.REPOSITORY_ROOT / "pyproject.toml").read_text())
    version_by_pattern = project["tool"]["ruff"]["per-file-target-version"]
    assert set(version_by_pattern.values()) == {read_detector_python_version()}
    paths = {path for pattern in version_by_pattern for path in expand_braces(pattern) if path.startswith("pipeline/")}
    assert paths == {f"pipeline/{module.relative_path}" for module in list_detector_modules()}


def test_detector_imports_only_libraries_in_its_environment():
    top_level_names = {name.partition(".")[0] for name in collect_detector_imports()}
    assert top_level_names - sys.stdlib_module_names == {"vqaflow", *DETECTOR_LIBRARIES}


def resolve_annotation(module_tree, annotation):
    """Return the class that `annotation` names, importing only the module from which `module_tree` imports it."""
    name, *attributes = ast.unparse(annotation).split(".")
    (qualified_name,) = (
        f"{node.module}.{alias.name}"
        for node in ast.walk(module_tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if (alias.asname or alias.name) == name
    )
    return pkgutil.resolve_name(".".join([qualified_name, *attributes]))


def list_stage_types():
    """Return the concrete stage types of every module in `vqaflow.stages`."""
    for name, module in MODULES.items():
        if module.package == "vqaflow.stages":
            importlib.import_module(name)
    return [stage_type for stage_type in iter_stage_types() if stage_type.__module__ in MODULES]


def test_every_stage_type_has_an_implementation():
    assert set(list_stage_types()) == FUNCTION_BY_STAGE_TYPE.keys()


@pytest.mark.parametrize("stage_type", list_stage_types(), ids=lambda stage_type: stage_type.__name__)
def test_implementation_is_annotated_with_its_stage_type_and_output_type(stage_type):
    """mypy cannot check this call, because implementations.py names each function in a string."""
    module_name, function_name = get_implementation(stage_type).split(":")
    tree = MODULES[module_name].parse()
    (function,) = (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == function_name)
    stage_annotation, output_annotation = (resolve_annotation(tree, arg.annotation) for arg in function.args.args)
    assert issubclass(stage_type, stage_annotation)
    assert (output_annotation,) == get_args(get_original_bases(stage_type)[0])


def test_no_package_except_objectives_has_more_than_20_modules():
    module_counts = Counter(module.package for module in MODULES.values())
    del module_counts["vqaflow.objectives"]  # it has one file per loss
    assert {package: count for package, count in module_counts.items() if count > 20} == {}


def test_each_result_file_name_is_declared_once():
    classes = [ResultDirectory, *(value for value in vars(directories).values() if isinstance(value, type))]
    file_names = {value.name for cls in classes for value in vars(cls).values() if isinstance(value, FileName)}
    literal_counts = Counter(
        node.value
        for module in MODULES.values()
        for node in ast.walk(module.parse())
        if isinstance(node, ast.Constant) and node.value in file_names and "." in node.value
    )
    literal_counts.subtract(["hints.json", "model.safetensors"])  # also the names of a user's file and of a hub file
    assert len(literal_counts) > 25
    assert set(literal_counts.values()) == {1}
    rule_paths = [studies.REPOSITORY_ROOT / "Snakefile", *studies.REPOSITORY_ROOT.glob("rules/*")]
    rule_source = "".join(path.read_text() for path in rule_paths)
    assert [name for name in literal_counts if name in rule_source] == []


def test_every_rule_has_a_docstring():
    for path in studies.REPOSITORY_ROOT.glob("rules/*.smk"):
        assert not re.findall(r'^ *(?:use )?rule[ \w]*:\n(?! +""")', path.read_text(), re.MULTILINE)


@pytest.mark.slow
def test_mypy_rejects_wrong_stage_fields_and_file_names(tmp_path):
    (tmp_path / "usage.py").write_text(
        "from vqaflow.data.vocabularies import tokenize_questions\n"
        "from vqaflow.stages.data import TokenizeStage\n"
        "from vqaflow.stages.directories import QuestionDirectory, TokenDirectory\n"
        "def plan(questions: QuestionDirectory, tokens: TokenDirectory) -> None:\n"
        "    tokenize_questions(TokenizeStage(questions=questions, max_tokens=14), tokens)\n"
        "    TokenizeStage(questions=questions, max_tokens=14, limit=14)\n"
        "    TokenizeStage(questions=tokens, max_tokens=14)\n"
        "    TokenizeStage(questions=questions, max_tokens=14).max_token\n"
        "    tokens.words\n"
    )
    process = studies.run_command("mypy", "pipeline", tmp_path / "usage.py", cwd=studies.REPOSITORY_ROOT, check=False)
    assert re.findall(r"usage.py:(\d+): error", process.output) == ["6", "7", "8", "9"]
