"""A result's identity: its stage's settings, its inputs' identities and its code."""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from vqaflow.engine.stage import ExternalSource, ResultDirectory, ResultFile, Stage, iter_stage_inputs
from vqaflow.engine.version_lock import DigestsByUnit
from vqaflow.io.fingerprints import hash_json

DIGEST_LENGTH = 12
SOURCE_DIGEST_PREFIX = "sha256:"


@dataclass(frozen=True)
class Identity:
    digest: str
    config_digest: str  # omits all code, including that of the inputs: results that share it differ only by code
    settings: dict[str, Any]
    inputs: dict[str, Any]
    code: DigestsByUnit

    def to_record_fields(self) -> dict[str, Any]:
        return {"settings": self.settings, "inputs": self.inputs, "code": self.code, "recipe": self.config_digest}


def compute_identity(stage: Stage, code: DigestsByUnit, identify: Callable[[ResultDirectory], Identity]) -> Identity:
    """Return the identity of the result of `stage`. `identify` returns the identity of an input."""
    values = {name: value for name, value in _iter_nondefault_fields(stage) if value is not None}
    input_fields = {name: value for name, value in values.items() if any(iter_stage_inputs(value))}
    settings = {name: _to_json_value(value, str) for name, value in values.items() if name not in input_fields}
    inputs = _to_json_value(input_fields, lambda directory: identify(directory).digest)
    input_configs = _to_json_value(input_fields, lambda directory: identify(directory).config_digest)
    digest = hash_json([stage.rule, settings | inputs, code])[:DIGEST_LENGTH]
    return Identity(digest, compute_config_digest(stage.rule, settings | input_configs), settings, inputs, code)


def compute_config_digest(rule: str, config: dict[str, Any]) -> str:
    return hash_json([rule, config])[:16]


def _iter_nondefault_fields(instance: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(instance):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.compare and getattr(instance, field.name) != default:
            yield field.name, getattr(instance, field.name)


def _to_json_value(value: Any, get_digest: Callable[[ResultDirectory], str]) -> Any:
    match value:
        case str() | int() | float() | None:
            return value
        case dict():
            return {key: _to_json_value(item, get_digest) for key, item in value.items()}
        case list() | tuple():
            return [_to_json_value(item, get_digest) for item in value]
        case ResultDirectory():
            return get_digest(value)
        case ResultFile():
            return Path(get_digest(value.directory), value.name).as_posix()
        case ExternalSource():
            return SOURCE_DIGEST_PREFIX + value.identity
    return _to_json_value(dict(_iter_nondefault_fields(value)), get_digest) if is_dataclass(value) else str(value)
