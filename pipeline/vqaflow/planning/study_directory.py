"""A study's output directory, which holds copies of its products and symlinks to its runs under stable names."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from vqaflow.engine.graph import ResultGraph
from vqaflow.engine.status import StoreState
from vqaflow.errors import CorruptFileError
from vqaflow.io.files import read_json, write_json
from vqaflow.io.fingerprints import hash_file
from vqaflow.migrations import format_1
from vqaflow.planning.product_stages import ProductOutput
from vqaflow.stages.directories import RunDirectory

# Records the checksum of each product file as written, to distinguish it from a user's files and edits.
CHECKSUM_FILE_NAME = ".stamp-files"


class StudyDirectory:
    def __init__(self, graph: ResultGraph, title: str, run_links: dict[str, RunDirectory]) -> None:
        self.graph, self.run_links = graph, run_links
        self.display_path, self.path = graph.store.display_root / title, graph.store.directory.with_name(title)
        self.runs_directory = self.path / "runs"

    def list_outdated_files(self, product_output: ProductOutput, store_state: StoreState) -> list[str]:
        """Return the names of the files of `product_output` whose copies are missing or have another checksum."""
        files = product_output.files
        if (record := store_state.finished.get(product_output.result)) is None:
            return list(files)
        return [name for name, file in files.items() if self._compute_checksum(name) != record.checksums[file.name]]

    def map_copy_destinations(self, product_output: ProductOutput) -> dict[Path, Path]:
        """Map each file of `product_output` in the store to the path of its copy in this directory."""
        return {file: self.path / name for name, file in product_output.files.items()}

    def back_up_edited_files(self, file_names: Iterable[str]) -> None:
        """Rename each of `file_names` that the user has edited, so that replacing or deleting it loses nothing."""
        checksums = self._read_recorded_checksums()
        for name in file_names:
            path, expected = self.path / name, checksums.get(name)
            if expected and self._compute_checksum(name) not in (None, expected) and path.stat().st_size:
                self._move_to_backup(path, "edited")

    def record_checksums(self, outputs: list[ProductOutput], store_state: StoreState, delete_obsolete: bool) -> None:
        """Record the checksums of the up-to-date `outputs`. With `delete_obsolete`, delete all other products."""
        checksums = self._read_recorded_checksums()
        if delete_obsolete:
            obsolete_names = checksums.keys() - {name for output in outputs for name in output.files}
            self.back_up_edited_files(obsolete_names)
            for name in obsolete_names:
                (self.path / name).unlink(missing_ok=True)
                del checksums[name]
        for output in outputs:
            if not self.list_outdated_files(output, store_state):
                checksums |= {name: self._compute_checksum(name) for name in output.files}
        write_json(self.path / CHECKSUM_FILE_NAME, {"files": checksums})
        for legacy_path in set(self.path.glob(".stamp-*")) - {self.path / CHECKSUM_FILE_NAME}:
            legacy_path.unlink()

    def is_synchronized(self, product_files: list[str], store_state: StoreState) -> bool:
        """Return whether exactly the finished runs are linked, and exactly `product_files` have recorded checksums."""
        is_linked = all(self.is_run_linked(name, store_state) for name in self._list_finished_link_names(store_state))
        if not is_linked or self._list_stale_links(store_state):
            return False
        return self._read_recorded_checksums().keys() == set(product_files)

    def get_link_target(self, link_name: str) -> str:
        run_path = self.run_links[link_name].path
        return os.path.relpath(run_path.parent.resolve() / run_path.name, self.runs_directory.resolve())

    def is_run_linked(self, link_name: str, store_state: StoreState) -> bool:
        link = self.runs_directory / link_name
        is_finished = self.graph[self.run_links[link_name]] in store_state.finished
        return is_finished and link.is_symlink() and str(link.readlink()) == self.get_link_target(link_name)

    def remove_dangling_links(self) -> None:
        """Remove the run links whose target is missing, since Snakemake fails on one before a rule can repair it."""
        for link in (self.runs_directory / name for name in self.run_links):
            if link.is_symlink() and not link.exists():
                link.unlink()

    def remove_stale_links(self, store_state: StoreState) -> None:
        """Remove outdated links, so that no pending run resolves to an old one. Back up non-links at link paths."""
        for link in self._list_stale_links(store_state):
            link.unlink()
        for path in (self.runs_directory / name for name in self.run_links):
            if path.exists() and not path.is_symlink():  # a copy that dereferenced the link made it a directory
                self._move_to_backup(path, "copied")

    def link_finished_runs(self, store_state: StoreState) -> None:
        """Remove stale symlinks, and create the missing symlink to each finished run."""
        self.remove_stale_links(store_state)
        for name in self._list_finished_link_names(store_state):
            if not (link := self.runs_directory / name).exists():
                self.runs_directory.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.get_link_target(name))
                with contextlib.suppress(PermissionError):  # a user's Snakemake rules read this as the run's mtime
                    (link / ".snakemake_timestamp").touch()

    def _move_to_backup(self, path: Path, reason: str) -> None:
        paths = (path.with_name(f"{path.name}.{reason}{number if number > 1 else ''}") for number in itertools.count(1))
        backup_path = path.rename(next(candidate for candidate in paths if not candidate.exists()))
        display_path = self.graph.store.to_display_path(path)
        print(f"{display_path} was {reason}. That version is now {backup_path.name}.", file=sys.stderr)

    def _compute_checksum(self, file_name: str) -> str | None:
        return hash_file(self.path / file_name) if (self.path / file_name).is_file() else None

    def _list_finished_link_names(self, store_state: StoreState) -> list[str]:
        return [name for name, directory in self.run_links.items() if self.graph[directory] in store_state.finished]

    def _list_stale_links(self, store_state: StoreState) -> list[Path]:
        """Return the links to unplanned or outdated runs. A link that is not named like a run label is the user's."""
        return [
            link
            for link in self.runs_directory.glob("*-s[0-9]*")
            if link.is_symlink() and not (link.name in self.run_links and self.is_run_linked(link.name, store_state))
        ]

    def _read_recorded_checksums(self) -> dict[str, str | None]:
        checksums: dict[str, str | None] = {}
        for path in self.path.glob(".stamp-*"):
            with contextlib.suppress(CorruptFileError):
                checksums |= format_1.upgrade_product_checksums(read_json(path)["files"])
        return checksums
