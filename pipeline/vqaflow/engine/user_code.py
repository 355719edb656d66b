"""Collecting a user-defined module with the helper modules that it imports, and making them importable."""

import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

from vqaflow.engine import syntax
from vqaflow.engine.codebase import SourceModule
from vqaflow.errors import UserError

SYS_PATH_MUTATION_PATTERN = re.compile(r"^\s*sys\.path(\.(insert|append|extend)\(| *\+?=)", re.MULTILINE)
INSTALL_DIRECTORY_NAMES = ("site-packages", "dist-packages")


def collect_user_modules(path: Path, module_name: str) -> dict[str, SourceModule]:
    """Return the file `path` as `module_name`, its directory as that module's package, and its helpers, by name."""
    package, directory = module_name.rpartition(".")[0], path.parent.absolute()
    modules = {package: create_empty_package(package), module_name: SourceModule.read(module_name, path)}
    pending = [modules[module_name]]
    for module in pending:
        if SYS_PATH_MUTATION_PATTERN.search(module.source) and module.path.absolute().is_relative_to(directory):
            cause = f"{module.path} changes sys.path, so the files that it imports cannot be added to the snapshot."
            raise UserError(f"{cause} Put those files in the directory of {path.name}, or on PYTHONPATH.")
        for imported_name in sorted(syntax.find_imported_names(module.parse())):
            top_level, *submodules = imported_name.split(".")
            root = directory if top_level == package else _find_user_package_path(top_level, path)
            if root is None or not _find_module_file(root.joinpath(*submodules)):
                continue
            for depth in range(len(submodules) + 1):  # include the parent packages
                if (name := ".".join([top_level, *submodules[:depth]])) not in modules:
                    file = _find_module_file(root.joinpath(*submodules[:depth]))
                    modules[name] = SourceModule.read(name, file) if file else create_empty_package(name)
                    pending.append(modules[name])
    return modules


def create_empty_package(name: str) -> SourceModule:
    return SourceModule(name, "", Path(name, "__init__.py"))


def install_user_modules(modules: Iterable[SourceModule]) -> None:
    """Make `modules` importable in this process, replacing those of a previous call."""
    module_by_name = {module.name: module for module in modules}
    for name in _FINDER.modules | module_by_name:
        sys.modules.pop(name, None)
    _FINDER.modules = module_by_name
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def has_imported_user_code() -> bool:
    return any(name.endswith(".__own__") for name in list(sys.modules))


def _find_user_package_path(name: str, importer_path: Path) -> Path | None:
    """Return the path, without ".py", of the top-level module `name`, or None if it is a library or is missing."""
    if name == "vqaflow" or name in sys.stdlib_module_names or not name.isidentifier():
        return None
    importer_path = importer_path.absolute()
    sibling_path = importer_path.parent / name
    import_root = next(directory for directory in importer_path.parents if not (directory / "__init__.py").exists())
    for path in (sibling_path, import_root / name):
        if _find_module_file(path) not in (None, importer_path):
            return path
    if (location := _find_module_path_without_suffix(name)) is None:
        paths = (sibling_path, Path(name).absolute())
        return next((path for path in paths if path.is_dir() or _find_module_file(path)), None)
    is_installed = any(location.parent.glob("*.dist-info")) or location.parent.name in INSTALL_DIRECTORY_NAMES
    return None if is_installed or any(location.rglob("*.so")) else location


def _find_module_path_without_suffix(name: str) -> Path | None:
    for finder in sys.meta_path:
        if finder is not _FINDER and (spec := finder.find_spec(name, None)):
            locations = [*(spec.submodule_search_locations or ()), spec.origin or ""]
            return Path(locations[0].removesuffix(".py")).absolute()
    return None


def _find_module_file(path: Path) -> Path | None:
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()), None)


class _UserModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.InspectLoader):
    modules: dict[str, SourceModule] = {}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        module = self.modules.get(name)
        return importlib.util.spec_from_loader(name, self, is_package=module.is_package) if module else None

    def get_source(self, name: str) -> str:
        return self.modules[name].source

    def get_code(self, name: str) -> CodeType:
        """Compile the module `name` under its file's path, which tracebacks and debuggers display."""
        return compile(self.modules[name].source, self.modules[name].path.absolute(), "exec")


_FINDER = _UserModuleFinder()
