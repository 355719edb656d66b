"""Default estimates of each result's memory, time and disk space, in proportion to its workload."""

import json
import math
from dataclasses import dataclass, replace

from vqaflow.config.components import ComponentConfig
from vqaflow.engine.graph import ResourceRequest

# The speeds assume a slow GPU, because a job that exceeds its time limit must queue again before it resumes.
TRAINING_QUESTIONS_PER_SECOND = 3000  # for UpDn
EXTRACTION_IMAGES_PER_SECOND = 3  # for a detector
PRETRAINED_QUESTIONS_PER_SECOND, PRETRAINED_MEMORY_MB = 10, 16_000  # for a pretrained model that generates text
CPU_SLOWDOWN_FACTOR = 10
READ_MB_PER_SECOND = 50  # from a busy network file system
MB_PER_QUESTION = 50e-6  # in a table with one row per question
PHASE_WEIGHTS_MB = 200
MB_PER_REGION, MB_PER_SENTENCE_EMBEDDING, MB_PER_IMAGE = 2048 * 2 / 1e6, 768 * 2 / 1e6, 0.16
# Small jobs get one thread, because they finish sooner in parallel than in sequence on several threads.
LARGE_JOB_THREAD_COUNT, MAX_SINGLE_THREAD_QUESTIONS, MAX_SINGLE_THREAD_IMAGES = 4, 100_000, 5000


@dataclass(frozen=True)
class Workload:
    question_count: int
    image_count: int
    test_fraction: float = 1 / 3  # of the questions, as in VQA v2 and VQA-CP


def estimate_text_resources(workload: Workload) -> ResourceRequest:
    """Estimate a stage that processes question text: 3× the time and 2× the memory measured on full-size data."""
    count = workload.question_count
    return ResourceRequest(1000 + count // 400, count / 25_000, disk_mb=count * MB_PER_QUESTION)


def estimate_scoring_resources(workload: Workload) -> ResourceRequest:
    request = estimate_text_resources(workload)
    return replace(request, working_seconds=workload.question_count / 200_000, disk_mb=request.disk_mb / 10)


def estimate_copy_resources(size_mb: float) -> ResourceRequest:
    return ResourceRequest(2000, size_mb / 20, disk_mb=size_mb)


def estimate_image_fetch_resources(image_count: int) -> ResourceRequest:
    # Each image is stored twice: in data_dir and in the result.
    return replace(estimate_copy_resources(image_count), disk_mb=2 * image_count * MB_PER_IMAGE)


def estimate_extraction_resources(extractor: ComponentConfig, image_count: float, device: str) -> ResourceRequest:
    seconds = image_count / EXTRACTION_IMAGES_PER_SECOND * _get_slowdown_factor(device)
    thread_count = LARGE_JOB_THREAD_COUNT if image_count > MAX_SINGLE_THREAD_IMAGES else 1
    disk_mb, keys = estimate_extracted_features_mb(extractor, image_count), (format_speed_key(device, extractor),)
    return ResourceRequest(6000, seconds, thread_count, disk_mb=disk_mb, timing_keys=keys)


def reduce_extraction_resources(request: ResourceRequest, reused_fraction: float, shard_count: int) -> ResourceRequest:
    """Return `request` adjusted for a shard that copies `reused_fraction` of its rows from a previous store."""
    # The shards share a job, which counts the loading time once, so it must cover the copying of all shards.
    copying_seconds = shard_count * request.disk_mb * reused_fraction / READ_MB_PER_SECOND
    working_seconds = request.working_seconds * (1 - reused_fraction)
    return replace(request, working_seconds=working_seconds, loading_seconds=copying_seconds)


def estimate_shard_merge_resources(extractor: ComponentConfig, image_count: int) -> ResourceRequest:
    request = estimate_copy_resources(estimate_extracted_features_mb(extractor, image_count))
    return replace(request, timing_keys=(format_speed_key(extractor),))


def estimate_embedding_resources(workload: Workload, device: str, encoder_name: str) -> ResourceRequest:
    request = estimate_network_resources(workload, 2, device, (format_speed_key(device, encoder_name),))
    return replace(request, disk_mb=workload.question_count * MB_PER_SENTENCE_EMBEDDING)


def estimate_network_resources(
    workload: Workload, epoch_count: float, device: str, speed_keys: tuple[str, ...], store_mb: float = 0
) -> ResourceRequest:
    """Estimate a neural network job as costly as `epoch_count` UpDn epochs, on a feature store of `store_mb`."""
    count = workload.question_count
    return ResourceRequest(
        memory_mb=math.ceil(5000 + count / 500 + store_mb),  # Slurm counts the store's cached pages as job memory
        working_seconds=count * epoch_count / TRAINING_QUESTIONS_PER_SECOND * _get_slowdown_factor(device),
        thread_count=LARGE_JOB_THREAD_COUNT if count > MAX_SINGLE_THREAD_QUESTIONS else 1,
        loading_seconds=store_mb / READ_MB_PER_SECOND,
        disk_mb=count * MB_PER_QUESTION,
        timing_keys=speed_keys,
    )


def estimate_pretrained_resources(question_count: int, device: str, model_name: str) -> ResourceRequest:
    """Estimate a pretrained model answering each question twice: with its own image and with a shuffled one."""
    seconds = 2 * question_count / PRETRAINED_QUESTIONS_PER_SECOND * _get_slowdown_factor(device)
    disk_mb, keys = question_count * MB_PER_QUESTION, (format_speed_key(device, model_name),)
    return ResourceRequest(PRETRAINED_MEMORY_MB, seconds, LARGE_JOB_THREAD_COUNT, disk_mb=disk_mb, timing_keys=keys)


def estimate_extracted_features_mb(extractor: ComponentConfig, image_count: float) -> float:
    """Estimate the size of a feature store for `image_count` images, assuming 2048 values per region."""
    settings = extractor.settings
    if extractor.name == "grid" and not extractor.is_user_defined:
        region_count = (settings["cells"] or math.ceil(settings["image_size"] / 32)) ** 2
    elif extractor.name == "pooled" and not extractor.is_user_defined:
        region_count = 2  # there is one region, but VGG's is twice as wide
    else:
        region_count = (settings.get("min_regions", 36) + settings.get("max_regions", 36)) / 2
    return image_count * region_count * MB_PER_REGION


def format_speed_key(*settings: object) -> str:
    """Return the key of a stage's measured speed. `settings` are all that determines it, except the workload."""
    values = [[value.name, value.settings] if isinstance(value, ComponentConfig) else value for value in settings]
    return json.dumps(values, default=str)


def _get_slowdown_factor(device: str) -> int:
    return CPU_SLOWDOWN_FACTOR if device == "cpu" else 1
