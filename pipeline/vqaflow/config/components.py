"""Building models, objectives, extractors and inference rules by name. Each is a module with a `Settings` class."""

import importlib
from dataclasses import dataclass, field
from typing import Any, Literal

from vqaflow.engine.stage import ResultFile

ComponentType = Literal["Model", "Objective", "Extractor", "Inference"]
COMPONENT_PACKAGES: dict[ComponentType, str] = {
    "Model": "vqaflow.models",
    "Objective": "vqaflow.objectives",
    "Extractor": "vqaflow.features.extractors",
    "Inference": "vqaflow.inferences",
}


@dataclass(frozen=True)
class ComponentConfig:
    name: str
    settings: dict[str, Any]
    files: dict[str, ResultFile] = field(default_factory=dict)  # the settings that name a data file
    unhashed_settings: dict[str, Any] = field(default_factory=dict, compare=False)  # excluded from identities
    is_user_defined: bool = field(default=False, compare=False)

    @property
    def all_settings(self) -> dict[str, Any]:
        return self.settings | self.unhashed_settings | {key: file.path for key, file in self.files.items()}


def get_module_name(component_type: ComponentType, name: str, is_user_defined: bool) -> str:
    if is_user_defined:
        return f"own_{component_type.lower()}_{name}.__own__"
    return f"{COMPONENT_PACKAGES[component_type]}.{name}"


def build_component(component_type: ComponentType, config: ComponentConfig, *arguments: object) -> Any:
    """Import the component that `config` names, and construct it from its settings and `arguments`."""
    module = importlib.import_module(get_module_name(component_type, config.name, config.is_user_defined))
    return getattr(module, component_type)(module.Settings(**config.all_settings), *arguments)
