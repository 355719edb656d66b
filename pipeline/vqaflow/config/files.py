"""Locating the workflow's files, and checking a study's YAML file for errors that loading it would hide."""

import contextlib
from pathlib import Path

import yaml

from vqaflow.errors import UserError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the workflow inside the package. A checkout has the package inside the workflow.
_PACKAGED_WORKFLOW = PACKAGE_DIRECTORY / "_workflow"
WORKFLOW_DIRECTORY = _PACKAGED_WORKFLOW if _PACKAGED_WORKFLOW.is_dir() else PACKAGE_DIRECTORY.parents[1]
SNAKEFILE = WORKFLOW_DIRECTORY / "Snakefile"

MAX_YAML_BYTES = 2**22
MAX_YAML_VALUES = 200_000  # the values of an alias count once per use
MAX_YAML_DEPTH = 20


def find_config_file(name: str) -> Path:
    """Return `config/{name}` in the working directory if that exists, and otherwise the workflow's copy."""
    local_path = Path("config") / name
    return local_path if local_path.exists() else WORKFLOW_DIRECTORY / local_path


def get_results_directory(config: dict[str, object]) -> Path:
    """Return the `results_dir` of `config`, without validating the other settings."""
    return Path(str(config.get("results_dir", "results"))).expanduser()


def validate_yaml_file(path: Path) -> None:
    """Raise `UserError` if `path` is invalid YAML, repeats a key, or is too large once its aliases are expanded."""
    check_yaml_depth(path)
    try:
        queue = [(yaml.compose(path.read_bytes(), yaml.SafeLoader), 0)]
    except yaml.YAMLError as error:
        if path.suffix == ".json":  # JSON that is indented with tabs is not valid YAML
            return
        raise UserError(f"{path} is not valid YAML: {error}") from None
    for node, depth in queue:
        if len(queue) > MAX_YAML_VALUES or depth > MAX_YAML_DEPTH:
            raise _build_yaml_size_error(path)
        if isinstance(node, yaml.SequenceNode):
            queue += ((item, depth + 1) for item in node.value)
        elif isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, value in node.value:
                if str(key.value) in seen_keys:  # the loader would silently keep the last value
                    raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice. Keep one.")
                seen_keys.add(str(key.value))
                queue.append((value, depth + 1))


def check_yaml_depth(path: Path) -> None:
    """Raise `UserError` if `path` exceeds `MAX_YAML_BYTES` or `MAX_YAML_DEPTH`."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than {MAX_YAML_BYTES >> 20} MB. Check that it is a study.")
    depth = 0
    with contextlib.suppress(yaml.YAMLError):  # `validate_yaml_file` or Snakemake reports syntax errors
        # Parsing by events can stop early. Loading would continue to the recursion limit, in quadratic time.
        for event in yaml.parse(path.read_bytes(), yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH + 1:
                raise _build_yaml_size_error(path)


def _build_yaml_size_error(path: Path) -> UserError:
    return UserError(
        f"{path} has over {MAX_YAML_VALUES:,} values or {MAX_YAML_DEPTH} levels. Check that it is a study."
    )
