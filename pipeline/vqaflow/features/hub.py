"""The stage that copies a Hugging Face Hub model into the results, so that compute nodes can work offline."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils.tqdm import disable_progress_bars

from vqaflow.engine.stage import ResultDirectory
from vqaflow.errors import UserError, mark_as_message
from vqaflow.stages.features import FetchHubModelStage

SAFETENSORS_FILE_NAME = "model.safetensors"
SHARD_INDEX_FILE_NAME = f"{SAFETENSORS_FILE_NAME}.index.json"
PICKLED_WEIGHTS_FILE_NAME = "pytorch_model.bin"
HUB_TIMEOUT_SECONDS = 10
HUB_SUGGESTED_FIX = mark_as_message("Check the name and the network, or name a directory with a copy of its files.")


def fetch_hub_weights(stage: FetchHubModelStage, output: ResultDirectory) -> None:
    if stage.revision is None:
        raise UserError(f"The weights {stage.name} were not found on huggingface.co. {HUB_SUGGESTED_FIX}")
    shutil.copytree(download_hub_snapshot(stage.name, stage.revision), output.path, dirs_exist_ok=True)


def resolve_hub_revision(repository_id: str) -> str | None:
    """Return the locally cached revision of `repository_id`, or else the latest on the Hub, or None on any error."""
    try:
        for file_name in (SAFETENSORS_FILE_NAME, SHARD_INDEX_FILE_NAME, PICKLED_WEIGHTS_FILE_NAME):
            if isinstance(cached_path := try_to_load_from_cache(repository_id, file_name), str):
                return Path(cached_path).parent.name
        return model_info(repository_id, timeout=HUB_TIMEOUT_SECONDS).sha
    except Exception:  # the Hub's client raises its own exceptions, its HTTP library's and OSError
        return None


def download_hub_snapshot(repository_id: str, revision: str | None = None) -> Path:
    """Download the config, tokenizer and one set of weights of `repository_id`, and return their cache directory."""
    if not sys.stderr.isatty():
        disable_progress_bars()
    download = partial(snapshot_download, repository_id, revision=revision, ignore_patterns="*/*")
    try:
        directory = Path(download(allow_patterns=["*.json", "*.txt", "*.jinja", "*.model", SAFETENSORS_FILE_NAME]))
        if not (directory / SAFETENSORS_FILE_NAME).exists():
            file_names = [PICKLED_WEIGHTS_FILE_NAME]  # the only weights of an old model
            if (index_path := directory / SHARD_INDEX_FILE_NAME).exists():  # a large model has several shards
                file_names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
            download(allow_patterns=file_names)
            if missing := [file_name for file_name in file_names if not (directory / file_name).exists()]:
                raise FileNotFoundError(f"it has neither {SAFETENSORS_FILE_NAME} nor {missing[0]}")
    except GatedRepoError:
        raise UserError(
            f"https://huggingface.co/{repository_id} is a gated model. Accept its terms, and run `hf auth login`."
        ) from None
    except Exception as error:  # see `resolve_hub_revision`
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The weights {repository_id} could not be fetched from huggingface.co ({cause}). {HUB_SUGGESTED_FIX}"
        ) from None
    return directory
