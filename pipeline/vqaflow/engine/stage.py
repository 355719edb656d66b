"""Stages: frozen dataclasses of settings and named inputs, each of which describes one result directory."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from types import get_original_bases
from typing import ClassVar, get_args

__identity__ = False  # an identity contains a stage's field values instead


class FileName:
    """A descriptor that declares a file of a `ResultDirectory`, and evaluates to that file's path."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, directory: "ResultDirectory", owner: object = None) -> Path:
        return directory.path / self.name


@dataclass(frozen=True)
class ResultDirectory:
    """A result's directory. Each type of result has a subclass that declares its files."""

    path: Path

    record_path = FileName("result.json")

    @property
    def address(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def metadata_paths(self) -> list[Path]:
        """The files that describe how the result was built, and may therefore differ between equivalent builds."""
        return []

    def get_result_file(self, path: Path) -> "ResultFile":
        return ResultFile(ResultDirectory(self.path), path.relative_to(self.path).as_posix())


class ScratchDirectory(ResultDirectory):
    """A job's working directory. It is retained after a failure, so that the next attempt can resume."""

    output_path = FileName("out")
    checkpoint_path = FileName("checkpoint.safetensors")
    parts_directory = FileName("parts")  # the checkpoint of a stage that does not train
    progress_path = FileName("progress.json")
    hardware_path = FileName("hardware.txt")
    stopped_marker = FileName("stopped")  # exists if a signal, not an error, ended the last attempt

    @classmethod
    def from_output(cls, output: ResultDirectory) -> "ScratchDirectory":
        return cls(output.path.parent)

    def list_parts(self) -> list[Path]:
        """Return the files of partial output from which a stage that does not train resumes."""
        return sorted(self.parts_directory.glob("*.part"))

    def discard_progress(self) -> None:
        for path in (self.checkpoint_path, *self.list_parts()):
            path.unlink(missing_ok=True)

    def record_hardware(self, description: str) -> None:
        """Append `description` to those of previous attempts, because a job may resume on different hardware."""
        with self.hardware_path.open("a", encoding="utf-8") as file:
            print(description, file=file)


@dataclass(frozen=True)
class ResultFile:
    """One file of a result, for a stage input that also accepts an `ExternalSource`."""

    directory: ResultDirectory
    name: str

    @property
    def path(self) -> Path:
        return self.directory.path / self.name


@dataclass(frozen=True, kw_only=True)
class ExternalSource:
    """A file or directory outside the store, which the user provides or a job downloads."""

    path: Path
    configured_path: Path  # before symlinks are resolved
    identity: str
    size: int = 0  # in bytes, unpacked
    files: int = 1
    digest: str | None = None  # of the content at planning time, which the job verifies; None if the path is missing
    download: ResultDirectory | None = None
    optional: bool = False  # whether the job can run without it

    @property
    def is_missing(self) -> bool:
        """Whether the path was absent at planning time and no job downloads it."""
        return not (self.digest or self.download)


InputFile = ExternalSource | ResultFile
StageInput = ResultDirectory | InputFile


@dataclass(frozen=True, kw_only=True)
class Stage[Out: ResultDirectory]:
    """The settings and inputs of one computation. The fields form its result's identity, with two exceptions.

    A field with `compare=False` affects how the work is done, not its output. A field that equals its default is
    omitted too, so a new field whose default is the previously implicit value invalidates no result.
    """

    rule: ClassVar[str]
    unit: ClassVar[str | None]  # its name in lock.json; None if its code cannot change the files that it fetches
    is_expensive: ClassVar[bool] = False  # if so, a corrupt result is reported and never rebuilt automatically
    is_resumable: ClassVar[bool] = False  # whether it saves progress, from which another allocation continues
    is_reusable: ClassVar[bool] = True  # whether `vqaflow keep` may reuse its result

    def to_output_directory(self, path: Path) -> Out:
        (directory_type,) = get_args(get_original_bases(type(self))[0])
        return directory_type(path)

    def get_inputs_by_name(self) -> dict[str, list[StageInput]]:
        """Return the inputs that the stage's job reads, by the names of its Snakemake rule's inputs."""
        names = (field.name for field in fields(self) if field.compare)
        return {name: inputs for name in names if (inputs := list(iter_stage_inputs(getattr(self, name))))}

    def list_content_dependencies(self) -> list[ResultDirectory]:
        """Return the inputs that make this result outdated if they are rebuilt with different content."""
        return []

    def list_consumed_inputs(self) -> list[ResultDirectory]:
        """Return the parts of this result that other jobs build, and that are deleted once it is complete."""
        return []


def iter_stage_types(base: type[Stage] = Stage) -> Iterator[type[Stage]]:
    """Yield the concrete subclasses of `base` that have been imported."""
    for subclass in base.__subclasses__():
        yield from [subclass] if hasattr(subclass, "rule") else iter_stage_types(subclass)


def iter_stage_inputs(value: object) -> Iterator[StageInput]:
    """Yield the inputs that are nested in `value`, skipping dataclass fields with `compare=False`."""
    if isinstance(value, StageInput):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_stage_inputs(item)
    elif is_dataclass(value):
        yield from iter_stage_inputs([getattr(value, field.name) for field in fields(value) if field.compare])


def get_input_directory(stage_input: StageInput) -> ResultDirectory | None:
    """Return the result that must be complete before `stage_input` can be read, if there is one."""
    if isinstance(stage_input, ExternalSource):
        return stage_input.download
    return stage_input.directory if isinstance(stage_input, ResultFile) else stage_input


def list_input_directories(stage: Stage) -> list[ResultDirectory]:
    directories = map(get_input_directory, iter_stage_inputs(stage.get_inputs_by_name()))
    return list({directory.path: directory for directory in directories if directory}.values())


def list_external_sources(stage: Stage) -> list[ExternalSource]:
    inputs = iter_stage_inputs(stage.get_inputs_by_name())
    return list(dict.fromkeys(source for source in inputs if isinstance(source, ExternalSource)))
