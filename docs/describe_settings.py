"""Print docs/settings.md from the types and docstrings of the settings. Run it with `make docs`."""

import ast
import itertools
import json
from typing import Literal, get_args, get_origin

from vqaflow.config import settings, study
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.runs import COMPONENT_SECTIONS

SETTINGS_CLASS_BY_TITLE = {
    "Top level": study.Study,
    "`data`": settings.DataSettings,
    "`split`": settings.SplitSettings,
    "`text`": settings.TextSettings,
    "`answers`": settings.AnswerSettings,
    "`training`": settings.TrainingSettings,
    "`tests.NAME`": study.TestSetSettings,
    "`tables.NAME`": study.TableSettings,
    "`figures.NAME`": study.FigureSettings,
    "`submissions.NAME`": study.SubmissionSettings,
    "`controls`": study.ControlSettings,
    "`shrink`": study.ShrinkSettings,
}
KEYS_WITH_SEPARATE_SECTION = {"data", "split", "text", "answers", "training", "controls", "shrink"}
KEYS_WITH_SEPARATE_SECTION |= set(COMPONENT_SECTIONS.values())
REGISTRY = ComponentRegistry()


def main():
    print("# Settings\n\nGenerated from the types by `make docs`. [Studies](studies.md) explains how they combine.\n")
    for title, settings_class in SETTINGS_CLASS_BY_TITLE.items():
        print(f"## {title}\n")
        excluded_fields = KEYS_WITH_SEPARATE_SECTION if settings_class is study.Study else ()
        print_settings_table(settings_class, excluded_fields=excluded_fields)
    for component_type, section in COMPONENT_SECTIONS.items():
        for name, module in REGISTRY.find_built_in_modules(component_type).items():
            print(f"## `{section}.{name}`\n\n{ast.get_docstring(module.parse())}\n")
            settings_class = REGISTRY.get_settings_class(component_type, name)
            if training_defaults := getattr(settings_class, "recipe", None):
                print(f"Default `training` settings: {format_value(training_defaults)}.\n")
            print_settings_table(settings_class, module)


def print_settings_table(settings_class, module=None, excluded_fields=()):
    """Print a Markdown row per field of `settings_class`. For a component, `module` is the source that defines it."""
    docstrings = read_field_docstrings(settings_class, module)
    print("| Setting | Default | Meaning |\n|---|---|---|")
    for name, field in settings_class.model_fields.items():
        if name in excluded_fields:
            continue
        description = docstrings.get(name, "")
        if get_origin(field.annotation) is Literal:
            description = f"One of {', '.join(f'`{value}`' for value in get_args(field.annotation))}. {description}"
        default = "required" if field.is_required() else format_value(field.default)
        print(f"| `{name}` | {default} | {description.strip()} |")
    print()


def read_field_docstrings(settings_class, module=None):
    """Return the docstring below each field of `settings_class` and of its base classes, by field name."""
    docstrings = {}
    for base in reversed(settings_class.__mro__):
        source = REGISTRY.code.modules.get(base.__module__, module if base is settings_class else None)
        for node in source.parse().body if source else ():
            if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                for statement, next_statement in itertools.pairwise(node.body):
                    if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr):
                        docstrings[statement.target.id] = next_statement.value.value
    return docstrings


def format_value(value):
    """Return `value` as inline code in YAML's flow style, which is JSON without the quotes."""
    text = json.dumps(value, default=lambda item: item.model_dump() if hasattr(item, "model_dump") else str(item))
    return f"`{text}`".replace('"', "")


if __name__ == "__main__":
    main()
