"""The source code that a plan reads once, digests, and writes to a snapshot for its jobs."""

import ast
import contextlib
import importlib.util
import sys
import types
import zipfile
from collections.abc import Iterable, Set
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from vqaflow.engine import syntax
from vqaflow.errors import UserError
from vqaflow.io.archives import list_files_recursively, translate_read_errors
from vqaflow.io.files import read_json, replace_atomically, write_json
from vqaflow.io.fingerprints import hash_file, hash_json

SNAPSHOT_MAIN_SOURCE = "from vqaflow.scheduler.runner import main\n\nmain()\n"
ASSET_SUFFIXES = (".html", ".css", ".js")
DIGEST_EXCLUSION_MARKER = "\n__identity__ = False"  # marks a module that cannot change a result


class SourceModule:
    def __init__(self, name: str, source: str, path: Path) -> None:
        self.name, self.source, self.path = name, source, path
        self.is_package = path.name == "__init__.py"
        self.package = name if self.is_package else name.rpartition(".")[0]
        self.is_excluded_from_digest = DIGEST_EXCLUSION_MARKER in source

    @classmethod
    def read(cls, name: str, path: Path) -> "SourceModule":
        with translate_read_errors(path):
            return cls(name, path.read_text("utf-8-sig"), path)

    @staticmethod
    def derive_module_name(relative_path: str) -> str:
        return relative_path.removesuffix(".py").replace("/", ".").removesuffix(".__init__")

    @property
    def relative_path(self) -> str:
        """The module's file path, relative to an entry of `sys.path`."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")

    def parse(self) -> ast.Module:
        """Return a new syntax tree of the module, with every relative import made absolute."""
        try:
            tree = ast.parse(self.source)
        except SyntaxError as error:
            raise UserError(f"{self.path}, line {error.lineno}: {error.msg}. Correct it and run again.") from None
        for node in ast.walk(tree) if "from ." in self.source else ():
            if isinstance(node, ast.ImportFrom) and node.level:
                node.module, node.level = self._resolve_relative_import(node), 0
        return tree

    def load_definition(self, name: str, user_modules: Set[str]) -> Any:
        """Return the value of `name`, executing only the statements that it depends on, to avoid importing torch."""
        statements = syntax.select_required_statements(self.parse().body, name, user_modules)
        module = types.ModuleType(self.path.stem)
        exec(compile(ast.Module(statements, []), self.path, "exec"), module.__dict__)
        return getattr(module, name, None)

    def _resolve_relative_import(self, node: ast.ImportFrom) -> str:
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), self.package)
        except ImportError:
            location = f"{self.path}, line {node.lineno}"
            raise UserError(f"{location} imports from above its directory. Use an absolute import.") from None


@dataclass(frozen=True)
class ModuleAnalysis:
    digest: str  # empty if the module has neither functional code nor assets
    imports: list[str]


class Codebase:
    """The package's modules and assets, and the user-defined modules that a caller adds to `modules`."""

    def __init__(self, package_directory: Path, cache_directory: Path) -> None:
        self._cache_directory = cache_directory  # for analyses, since parsing would take half of the planning time
        self.modules: dict[str, SourceModule] = {}
        self.assets: dict[str, str] = {}  # text by path; an asset is part of the digest of its package
        for file in list_files_recursively(package_directory):
            if file.endswith(".py") and not file.startswith("_workflow/"):
                name = SourceModule.derive_module_name(f"vqaflow/{file}")
                self.modules[name] = SourceModule.read(name, package_directory / file)
            elif file.endswith(ASSET_SUFFIXES):
                self.assets[f"vqaflow/{file}"] = (package_directory / file).read_text("utf-8")
        self._get_analysis = cache(self._load_or_run_analysis)

    def compute_module_digests(self, root_modules: Iterable[str]) -> dict[str, str]:
        """Return the digests of `root_modules` and their transitive imports, skipping excluded modules."""
        digests, pending = {}, set(root_modules)
        while pending:
            name = pending.pop()
            if name in self.modules and name not in digests and not self._is_excluded(name):
                analysis = self._get_analysis(name)
                digests[name] = analysis.digest
                pending |= {*analysis.imports, name.rpartition(".")[0]}
        return {name: digest for name, digest in sorted(digests.items()) if digest}

    @cached_property
    def snapshot_name(self) -> str:
        return f"{hash_json(self._snapshot_files)[:16]}.pyz"

    def write_snapshot(self, directory: Path) -> None:
        """Write the code to an executable zip file in `directory`, so that later edits do not affect the jobs."""
        if zipfile.is_zipfile(path := directory / self.snapshot_name):
            return
        with replace_atomically(path) as temporary, zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, source in self._snapshot_files.items():
                archive.writestr(name, source)

    @cached_property
    def _snapshot_files(self) -> dict[str, str]:
        sources = {module.relative_path: module.source for module in self.modules.values()}
        return {**sources, **self.assets, "__main__.py": SNAPSHOT_MAIN_SOURCE}

    def _is_excluded(self, name: str) -> bool:
        return name in self.modules and self.modules[name].is_excluded_from_digest

    def _load_or_run_analysis(self, name: str) -> ModuleAnalysis:
        module = self.modules[name]
        assets = {file: text for file, text in self.assets.items() if file.rpartition("/")[0].replace("/", ".") == name}
        excluded_names = sorted(other.name for other in self.modules.values() if other.is_excluded_from_digest)
        # The key covers every input of the analysis, so that no entry can be stale.
        key = hash_json([_hash_analyser_source(), module.package, module.source, assets, excluded_names])
        path = self._cache_directory / f"{key[:32]}.json"
        with contextlib.suppress(OSError, UserError):
            return ModuleAnalysis(**read_json(path))
        tree = syntax.strip_nonfunctional_code(module.parse(), self._is_excluded)
        digest = hash_json([syntax.serialize_syntax_tree(tree), assets or None])[:16] if tree.body or assets else ""
        analysis = ModuleAnalysis(digest, sorted(syntax.find_imported_names(tree)))
        with contextlib.suppress(OSError):  # a read-only home directory only costs the time to parse again
            write_json(path, asdict(analysis))
        return analysis


@cache
def _hash_analyser_source() -> str:
    """Return a digest of the Python version and the code that compute a `ModuleAnalysis`."""
    return hash_json([sys.version, hash_file(Path(syntax.__file__)), hash_file(Path(__file__))])
