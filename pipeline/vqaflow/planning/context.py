"""The state that all planners of one study share."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from vqaflow.config.components import ComponentConfig, ComponentType
from vqaflow.config.study import Study
from vqaflow.engine.graph import ResultGraph
from vqaflow.engine.stage import ResultFile
from vqaflow.engine.store import ResultStore
from vqaflow.errors import UserError
from vqaflow.options import DATA_FILE_MARKER, Formerly
from vqaflow.planning import resources
from vqaflow.planning.registry import ComponentRegistry
from vqaflow.planning.source_catalog import SourceCatalog
from vqaflow.stages.data import FreezeFileStage


class PlanningContext:
    def __init__(self, study: Study) -> None:
        self.study, self.registry = study, ComponentRegistry()
        self.graph = ResultGraph(ResultStore(study.results_dir), self.registry.collect_code_units)
        self.catalog = SourceCatalog(self.graph, study.data_dir)
        self.notices: dict[str, None] = {}  # an ordered set of messages to print before any job starts
        self._get_file_copy = cache(self._plan_file_copy)

    def build_component_settings(self, component_type: ComponentType, component: ComponentConfig) -> Any:
        return self.registry.get_settings_class(component_type, component.name)(**component.all_settings)

    def to_stage_component(
        self, component_type: ComponentType, component: ComponentConfig, input_files: list[str]
    ) -> ComponentConfig:
        """Return `component` with its settings divided into hashed values, data files and unhashed values.

        Unhashed are the settings at their `Formerly` value, and paths in `input_files`, which are hashed by content.
        """
        settings, files, unhashed_settings = {}, {}, {}
        local_files = [name for name in input_files if Path(name).exists()]
        for key, field in self.registry.get_settings_class(component_type, component.name).model_fields.items():
            value, metadata = component.settings[key], _list_field_metadata(field)
            if value is not None and DATA_FILE_MARKER in metadata:
                if not isinstance(value, str):
                    dotted_key = f"{component_type.lower()}s.{component.name}.{key}"
                    raise UserError(f"{dotted_key} holds several files. Give each its own setting.")
                files[key] = self._get_file_copy(component_type, component.name, key, value)
            elif value in local_files or Formerly(tuple(value) if isinstance(value, list) else value) in metadata:
                unhashed_settings[key] = value
            else:
                settings[key] = value
        return replace(component, settings=settings, files=files, unhashed_settings=unhashed_settings)

    def _plan_file_copy(self, component_type: ComponentType, name: str, key: str, file_name: str) -> ResultFile:
        """Plan a snapshot of `file_name`, the value of the `DataFile` setting `key` of the component `name`."""
        module_directory = self.registry.get_module(component_type, name).path.parent
        paths = [directory / Path(file_name).expanduser() for directory in (Path(), module_directory)]
        if not (path := next(filter(Path.is_file, paths), None)):
            raise UserError(
                f"{component_type.lower()}s.{name}.{key} should name one file, "
                f"but there is no {file_name} here or in {module_directory}."
            )
        # The copy is named after `key`, so that renaming the original changes no identity.
        stage = FreezeFileStage(file=self.catalog.get_source(path), name=key + path.suffix)
        directory = self.graph.add_stage(stage, path.name, resources.estimate_copy_resources(stage.file.size / 1e6))
        return directory.get_result_file(directory.path / stage.name)


def _list_field_metadata(field: FieldInfo) -> list[object]:
    """Return the `Annotated` metadata of `field`, including that of the members of a union such as `X | None`."""
    nested = (item for member in get_args(field.annotation) for item in getattr(member, "__metadata__", ()))
    return [*field.metadata, *nested]
