"""`vqaflow init`: create a project directory, optionally with a small CPU study on the user's questions."""

import argparse
import json
import re
import shutil
from pathlib import Path

from vqaflow.config.files import WORKFLOW_DIRECTORY
from vqaflow.data.ids import ImageIdIndex
from vqaflow.data.sources.importing import parse_split_name, read_user_questions
from vqaflow.data.sources.question_files import QuestionFileReader
from vqaflow.data.sources.records import COLUMN_ALIASES, parse_column_assignments
from vqaflow.errors import UserError, format_list
from vqaflow.features.images import ImageCollection

STUDY_TEMPLATE = """\
name: study

data:
  source: table
  questions: {questions}
  annotations: {annotations}  # only if the answers are in separate files
  photos: {photos}  # empty if the images are embedded in the question files
  columns: {columns}  # your column names, such as {{image: photo, answer: label}}
split:
  holdout: 0.1
answers:
  min_count: 1

features: grid
extractors:
  grid: {{backbone: timm/resnet18.a1_in1k, cells: 4}}
shards: 1

branch_hidden: 128
models:
  updn: {{hidden: 256}}
training:
  batch_size: 64
gamma: 1

tables:
  main:
    caption: UpDn with cross-entropy (γ = 0) and with LP-Focal.
    rows:
      gamma: [0, 1]
"""
# Regular expression substitutions that derive an annotation file's name from a question file's name.
NAME_SUBSTITUTIONS = [("(OpenEnded_)?(.*)questions", r"\2annotations"), ("Questions", "Annotations"), ("Ques", "Ans")]
# These two map a path in the workflow to the path of its copy in the project directory.
COPIED_DIRECTORIES = {"config": "config", "workflow/profiles/slurm": "slurm"}
FILES_COPIED_IF_MISSING = {
    "workflow/project.smk": "Snakefile",
    "profiles/default/profile.yaml": "profiles/default/profile.yaml",
}

PathsByPart = dict[str, list[Path]]  # a part is "train", "val", "test", or "" if the data is not split


def init_project(arguments: argparse.Namespace) -> None:
    """Run `vqaflow init`: create the project directory, with a study on the `--questions` files if there are any."""
    study = None
    if arguments.questions:
        study = generate_study_yaml(arguments.questions, arguments.annotations, arguments.images, arguments.columns)
    elif arguments.images or arguments.annotations:
        raise UserError("--images and --annotations require --questions.")
    create_project_directory(arguments.directory, study)
    print(f"Created {arguments.directory}. In it, run: vqaflow run --cores 2")


def create_project_directory(directory: Path, study_yaml: str | None = None) -> None:
    """Copy the workflow's editable files to `directory`. `study_yaml` replaces the demo as the default study."""
    if existing_paths := [directory / name for name in COPIED_DIRECTORIES.values() if (directory / name).exists()]:
        raise UserError(f"{format_list(existing_paths)} would be overwritten. Choose another directory.")
    for source, name in COPIED_DIRECTORIES.items():
        shutil.copytree(WORKFLOW_DIRECTORY / source, directory / name, copy_function=shutil.copyfile)
    for source, name in FILES_COPIED_IF_MISSING.items():
        if not (directory / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(WORKFLOW_DIRECTORY / source, directory / name)
    if study_yaml:
        (directory / "config/config.yaml").write_text(study_yaml, encoding="utf-8")


def generate_study_yaml(
    questions: list[str], annotations: list[str], image_source: Path | None, column_assignments: list[str]
) -> str:
    """Return the YAML of a study on the user's files. All are read now, so that errors appear before the first run."""
    columns = parse_column_assignments(column_assignments, list(COLUMN_ALIASES))
    question_paths = _group_paths_by_part(questions)
    annotation_paths = _group_paths_by_part(annotations)
    if not annotations:
        annotation_paths = {part: _find_annotation_files(paths) for part, paths in question_paths.items()}
    if len(question_paths) == len(annotation_paths) == 1:  # a single part does not define a split
        question_paths = {"": question_paths.popitem()[1]}
        annotation_paths = {"": annotation_paths.popitem()[1]}
    if extra_parts := annotation_paths.keys() - question_paths.keys():
        raise UserError(f"{format_list(extra_parts)} has annotations but no questions. Give each file as PART=FILE.")
    files = {part: paths + annotation_paths.get(part, []) for part, paths in question_paths.items()}
    reader = QuestionFileReader(columns)
    required_ids = _read_image_ids(files, reader)
    if reader.digest_by_image_id:  # the images are embedded in the question files
        image_source, available_ids = None, list(reader.digest_by_image_id)
    elif image_source:
        available_ids = ImageCollection([image_source]).image_ids
    else:
        raise UserError("The question files contain no images. Give a directory or zip of images with --images.")
    if missing_ids := _find_missing_images(required_ids, available_ids):
        aliases = COLUMN_ALIASES["image"] if image_source else ()
        usable_columns = [name for name in aliases if _has_all_images(files, columns | {"image": name}, available_ids)]
        if "image" in columns or not usable_columns:
            raise UserError(
                f"{format_list(questions)} names images that {image_source or 'it'} lacks: "
                f"{format_list(image_id[:60] for image_id in missing_ids)}. "
                "Add them, remove their questions, or name the right column with --columns image=NAME."
            )
        columns["image"] = usable_columns[0]
    values = {
        "questions": _to_files_setting(question_paths),
        "annotations": _to_files_setting(annotation_paths),
        "photos": str(image_source.absolute()) if image_source else [],
        "columns": columns,
    }
    return STUDY_TEMPLATE.format(**{key: json.dumps(value, ensure_ascii=False) for key, value in values.items()})


def _group_paths_by_part(arguments: list[str]) -> PathsByPart:
    """Parse `arguments`, each of which is PART=FILE or a file whose name contains its part."""
    paths_by_part: PathsByPart = {}
    for argument in arguments:
        part, _, path = argument.partition("=")
        if not (part in ("train", "val", "test") and path):
            part, path = parse_split_name(Path(argument).name) or "", argument
        paths_by_part.setdefault(part, []).append(Path(path).expanduser())
    if "" in paths_by_part and len(paths_by_part) > 1:
        raise UserError(f"Cannot infer the part of {paths_by_part[''][0]}. Write train=FILE, val=FILE or test=FILE.")
    return paths_by_part


def _find_annotation_files(question_paths: list[Path]) -> list[Path]:
    candidates = (
        path.with_name(re.sub(pattern, replacement, path.name, count=1))
        for path in question_paths
        for pattern, replacement in NAME_SUBSTITUTIONS
    )
    return [path for path in dict.fromkeys(candidates) if path.is_file() and path not in question_paths]


def _read_image_ids(files: PathsByPart, reader: QuestionFileReader) -> list[str]:
    return read_user_questions(files, reader)["image_id"].unique().to_pylist()


def _find_missing_images(required_ids: list[str], available_ids: list[str]) -> list[str]:
    indices = ImageIdIndex(available_ids).find_indices(required_ids)
    return [image_id for image_id, index in zip(required_ids, indices, strict=True) if index < 0]


def _has_all_images(files: PathsByPart, columns: dict[str, str], available_ids: list[str]) -> bool:
    """Return whether `files` can be read with the column names `columns`, and refer only to `available_ids`."""
    try:
        return not _find_missing_images(_read_image_ids(files, QuestionFileReader(columns)), available_ids)
    except UserError:
        return False


def _to_files_setting(paths_by_part: PathsByPart) -> object:
    """Return `paths_by_part` in the shortest form that the setting `data.questions` accepts."""
    names_by_part = {part: [str(path.absolute()) for path in paths] for part, paths in paths_by_part.items() if paths}
    setting = {part: names[0] if len(names) == 1 else names for part, names in names_by_part.items()}
    return setting.get("", setting) or None
