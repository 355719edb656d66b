"""The stage that collects the images of a question subset in one zip, and downloads missing ones from COCO."""

import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from vqaflow.data.file_names import get_image_archive_names
from vqaflow.data.ids import ImageIdIndex
from vqaflow.data.questions import read_question_table
from vqaflow.data.sources.download import DownloadError, RemoteFileNotFoundError, download_with_retries
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.features.images import IMAGE_DECODE_ERRORS, ImageCollection
from vqaflow.io.progress import create_progress_bar
from vqaflow.stages.directories import ImageDirectory
from vqaflow.stages.features import FetchImagesStage

DOWNLOAD_THREAD_COUNT = 8
MAX_DOWNLOAD_FAILURES = 8  # more failures indicate a network outage, in which trying every image would take hours


def build_image_archive(stage: FetchImagesStage, output: ImageDirectory) -> None:
    """Write a zip of the images that `stage.questions` refer to, downloading the missing ones from COCO."""
    table = read_question_table(stage.questions, "image_id", "part")
    split_by_id = dict(zip(table["image_id"].to_pylist(), table["part"].to_pylist(), strict=True))
    images = ImageCollection([source.path for source in stage.images + stage.official])
    indices = zip(split_by_id, ImageIdIndex(images.image_ids).find_indices(list(split_by_id)), strict=True)
    readers = {image_id: images.reader_by_id[images.image_ids[index]] for image_id, index in indices if index >= 0}
    missing_ids = [image_id for image_id in split_by_id if image_id not in readers]
    error_by_id: dict[str, str] = {}

    def try_download(image_id: str) -> None:
        if len(error_by_id) >= MAX_DOWNLOAD_FAILURES:
            return
        if error := _download_coco_image(image_id, split_by_id[image_id], stage.hosts, stage.cache):
            error_by_id[image_id] = error

    progress_bar = create_progress_bar("images", len(missing_ids), "image")
    with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool, progress_bar:
        for _ in pool.map(try_download, missing_ids):
            progress_bar.update()
    if error_by_id:
        raise UserError(
            "Some questions are about images that are not in the data and could not be downloaded: "
            f"{format_list(error_by_id, MAX_DOWNLOAD_FAILURES)} ({next(iter(error_by_id.values()))}). "
            "Add the images, or check the network."
        )
    with zipfile.ZipFile(output.archive, "w") as archive:
        for image_id in split_by_id:
            read_bytes = readers.get(image_id) or (stage.cache / f"{image_id}.jpg").read_bytes
            archive.writestr(zipfile.ZipInfo(f"{image_id}.jpg"), read_bytes())


def _download_coco_image(image_id: str, split: str, hosts: list[str], cache_directory: Path) -> str | None:
    """Download image `image_id` from one of `hosts` into `cache_directory`. Return an error message on failure."""
    if (image_path := cache_directory / f"{image_id}.jpg").exists():
        return None
    if not image_id.isdecimal():
        return mark_as_message("it is not a COCO image")
    cache_directory.mkdir(parents=True, exist_ok=True)
    partial_path = cache_directory / f".{image_id}.part"
    message = mark_as_message("no download URL is known")
    # Each split of VQA-CP has images from both COCO's train and val directories.
    directories = dict.fromkeys(get_image_archive_names(name)[1] for name in (split, "train", "val"))
    for host in hosts:
        for directory in directories:
            try:
                download_with_retries(f"{host}{directory}/COCO_{directory}_{int(image_id):012}.jpg", partial_path)
                Image.open(io.BytesIO(partial_path.read_bytes())).load()
                partial_path.replace(image_path)
                return None
            except (DownloadError, *IMAGE_DECODE_ERRORS) as error:
                partial_path.unlink(missing_ok=True)
                message = mark_as_message(f"{host}: {error}")
                if not isinstance(error, RemoteFileNotFoundError):
                    break
    return message
