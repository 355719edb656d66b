"""The components (models, objectives, extractors, inference rules) that a study can name, and each stage's code."""

import ast
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from vqaflow import options
from vqaflow.config import files
from vqaflow.config.components import COMPONENT_PACKAGES, ComponentConfig, ComponentType, get_module_name
from vqaflow.engine import syntax
from vqaflow.engine.codebase import Codebase, SourceModule
from vqaflow.engine.keep import UserCodeFile
from vqaflow.engine.stage import Stage
from vqaflow.engine.user_code import collect_user_modules, install_user_modules
from vqaflow.engine.version_lock import LIBRARY_UNIT, VERSION_KEY, DigestsByUnit, VersionLock, merge_units
from vqaflow.errors import UserError, suggest_choice
from vqaflow.implementations import get_implementation
from vqaflow.io.fingerprints import hash_json

ComponentKey = tuple[ComponentType, str]


class ComponentRegistry:
    """Looks up components by type and name. A user-defined component shadows the built-in one of the same name."""

    def __init__(self) -> None:
        self.code = Codebase(files.PACKAGE_DIRECTORY, user_cache_path("vqaflow") / "digests")
        self.lock = VersionLock.read(files.PACKAGE_DIRECTORY)
        self.user_components: dict[ComponentKey, dict[str, SourceModule]] = {}  # each file, with its helper modules
        self.get_settings_class = cache(self._load_settings_class)
        self._get_stage_unit_identity = cache(self._compute_stage_unit_identity)
        self._get_component_units = cache(self._compute_component_units)

    def find_built_in_modules(self, component_type: ComponentType) -> dict[str, SourceModule]:
        """Return the module of each built-in component of `component_type`, by name, even if it is shadowed."""
        package = COMPONENT_PACKAGES[component_type]
        modules = (module for module in self.code.modules.values() if module.package == package)
        return {module.path.stem: module for module in modules if "class Settings(" in module.source}

    def list_shadowed_components(self) -> list[ComponentKey]:
        """Return the type and name of each built-in component that a user-defined one shadows."""
        return [(type_, name) for type_, name in self.user_components if name in self.find_built_in_modules(type_)]

    def get_module(self, component_type: ComponentType, name: str) -> SourceModule:
        return self.code.modules[get_module_name(component_type, name, (component_type, name) in self.user_components)]

    def is_component_edited(self, component_type: ComponentType, name: str) -> bool:
        """Return whether the module of the component `name` differs from its digest in the lock."""
        edited_modules = self._get_component_units(component_type, name)[f"{component_type.lower()} {name}"]
        return self.get_module(component_type, name).name in edited_modules

    def register_user_component(self, component_type: ComponentType, name: str, path: Path) -> None:
        """Register the file `path` as the component `name`, and add it and its helper modules to the code snapshot."""
        user_modules = collect_user_modules(path, get_module_name(component_type, name, is_user_defined=True))
        self.user_components[component_type, name] = user_modules
        for module in user_modules.values():
            if (other := self.code.modules.setdefault(module.name, module)).source != module.source:
                raise UserError(f"{other.path} and {module.path} are both imported as {module.name}. Rename one.")
        statements = self.get_module(component_type, name).parse().body
        if missing := {"Settings", component_type}.difference(*map(syntax.find_bound_names, statements)):
            raise UserError(f"{path} should define a class named {' and one named '.join(sorted(missing))}.")
        install_user_modules(module for modules in self.user_components.values() for module in modules.values())
        base_class = getattr(options, f"{component_type}Settings")
        if not issubclass(self.get_settings_class(component_type, name), base_class):
            raise UserError(f"{path}: Settings should derive from vqaflow.options.{base_class.__name__}.")

    def get_user_files(self) -> dict[str, UserCodeFile]:
        """Return the path and digest of each user-defined component, by unit name."""
        user_files = {}
        for (component_type, name), modules in self.user_components.items():
            # `SourceModule.parse` would write the component's name into relative imports, and so into the digest.
            trees = (ast.parse(module.source) for module in modules.values())
            stripped_trees = (syntax.strip_nonfunctional_code(tree, lambda _: False) for tree in trees)
            digest = hash_json(list(map(syntax.serialize_syntax_tree, stripped_trees)))[:16]
            path = self.get_module(component_type, name).path.resolve()
            user_files[f"{component_type.lower()} {name}"] = UserCodeFile(path, digest)
        return user_files

    def collect_code_units(self, stage: Stage) -> DigestsByUnit:
        """Return the code in the identity of `stage`: its own unit, and those of the components in its fields."""
        stage_type: type = type(stage)
        units = [self._get_stage_unit_identity(stage_type)]
        for component_type in COMPONENT_PACKAGES:
            if isinstance(component := getattr(stage, component_type.lower(), None), ComponentConfig):
                units.append(self._get_component_units(component_type, component.name))
        return merge_units(units)  # several components may have a LIBRARY_UNIT

    def compute_stage_digests(self, stage_type: type[Stage]) -> dict[str, str]:
        """Return the digests of the modules that compute `stage_type`, and of the name of its function."""
        module_name, function_name = get_implementation(stage_type).split(":")
        name_digest = {f"{stage_type.__module__}.{stage_type.__name__}": hash_json(function_name)[:16]}
        return name_digest | self.code.compute_module_digests([module_name])

    def _load_settings_class(self, component_type: ComponentType, name: str) -> Any:
        names = set(self.find_built_in_modules(component_type))
        names.update(user_name for user_type, user_name in self.user_components if user_type == component_type)
        if name not in names:
            raise UserError(f"There is no {component_type.lower()} named {name}. {suggest_choice(name, names)}")
        user_modules = self.user_components.get((component_type, name), {})
        return self.get_module(component_type, name).load_definition("Settings", user_modules.keys())

    def _compute_stage_unit_identity(self, stage_type: type[Stage]) -> DigestsByUnit:
        if stage_type.unit is None:
            return {}
        return self.lock.compute_unit_identity(f"stage {stage_type.unit}", self.compute_stage_digests(stage_type))

    def _compute_component_units(self, component_type: ComponentType, name: str) -> DigestsByUnit:
        """Return the unit of the component `name`. For a user's file, add the library and the built-ins it imports."""
        unit = f"{component_type.lower()} {name}"
        digests = self.code.compute_module_digests([self.get_module(component_type, name).name])
        if not (user_modules := self.user_components.get((component_type, name))):
            return self.lock.compute_unit_identity(unit, digests)
        library_digests = {module: digest for module, digest in digests.items() if module not in user_modules}
        units = {unit: {module: digest for module, digest in digests.items() if module in user_modules}}
        for built_in_type in COMPONENT_PACKAGES:
            for built_in_name, module in self.find_built_in_modules(built_in_type).items():
                if module.name in library_digests:
                    units |= self._compute_imported_units(built_in_type, built_in_name)
        return units | self.lock.compute_unit_identity(LIBRARY_UNIT, library_digests)

    def _compute_imported_units(self, component_type: ComponentType, name: str) -> DigestsByUnit:
        """Return what the built-in component `name` adds to the identity of a user's file that imports it."""
        if (component_type, name) not in self.user_components:
            return self._get_component_units(component_type, name)
        # The shadowing file has taken the unit's name. Addresses stored by vqaflow 0.2 omit version 1.
        unit = f"{component_type.lower()} {name}"
        version = self.lock.versions.get(unit, 1)
        return {f"built-in {unit}": {VERSION_KEY: str(version)}} if version > 1 else {}
