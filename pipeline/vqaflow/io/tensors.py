"""Versioned safetensors files."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vqaflow.errors import build_corruption_error
from vqaflow.io.files import FORMAT_VERSION, FORMAT_VERSION_KEY, check_format_version, flush_to_disk, replace_atomically


def save_tensors(path: Path, tensors: dict[str, Tensor], extra_metadata: Any = None) -> None:
    # Use one metadata entry: safetensors writes several in arbitrary order, so equal weights would give unequal files.
    metadata = {"vqaflow": json.dumps({FORMAT_VERSION_KEY: FORMAT_VERSION, "notes": extra_metadata})}
    cpu_tensors, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        cpu_tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors rejects tied weights
        storages.add(storage)
    with replace_atomically(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # follows the umask; safetensors replaces the file with one of mode 0600
        save_file(cpu_tensors, temporary, metadata)
        temporary.chmod(mode)
        flush_to_disk(temporary)  # a node crash could otherwise replace the previous checkpoint with an empty file


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors in `path` by name, and the `extra_metadata` that `save_tensors` stored."""
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {}).get("vqaflow", "{}"))
            check_format_version(path, metadata.get(FORMAT_VERSION_KEY))
            return {name: file.get_tensor(name) for name in file.offset_keys()}, metadata["notes"]
    except SafetensorError:
        raise build_corruption_error(path) from None


def select_tensors_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the `tensors` whose names start with `prefix`, with `prefix` removed from the names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
