"""A run's run.json: the configuration that rebuilds its networks, and the loss history accumulated in training."""

import math
import shutil
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from vqaflow.config.components import ComponentConfig
from vqaflow.engine.stage import ResultFile
from vqaflow.errors import UserError
from vqaflow.io.files import read_json, write_json, write_text
from vqaflow.models.batch import Sizes
from vqaflow.stages.directories import RunDirectory, RunMetadataDirectory
from vqaflow.stages.runs import TrainingConfig, TrainStage

FLUSH_INTERVAL_STEPS = 50  # reading a loss synchronises the host with the GPU


class EpochSummary(TypedDict):
    epoch: int
    rate: float  # the learning rate
    losses: dict[str, float]
    seconds: float
    holdout: NotRequired[float]  # the holdout accuracy after the epoch


class PhaseEpochSummary(EpochSummary):
    objective: str


class StoredComponentConfig(TypedDict):
    name: str
    settings: dict[str, Any]
    files: NotRequired[dict[str, str]]  # paths relative to the run directory, by setting name


class RunMetadata(TypedDict):
    model: StoredComponentConfig
    own_model: bool
    sizes: dict[str, int]
    precision: str
    extractor: StoredComponentConfig | None
    own_extractor: NotRequired[bool]
    normalise_features: bool
    sentence_encoder: str | None
    revisions: NotRequired[dict[str, str | None]]
    features: str | None
    device: str
    history: list[PhaseEpochSummary]
    # Only in a run with an inference rule:
    inference: NotRequired[StoredComponentConfig]
    objective: NotRequired[StoredComponentConfig]


@dataclass
class TrainingPosition:
    epoch: int = 0  # within the phase
    step: int = 0  # within the epoch, like `loss_sums` and `seconds`
    loss_sums: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    history: list[EpochSummary] = field(default_factory=list)


class LossMeter:
    """Advances `position` with each step of a phase, and accumulates the losses in it."""

    def __init__(self, position: TrainingPosition, config: TrainingConfig, question_count: int) -> None:
        self.position, self.config, self.total_step_count = position, config, count_steps(config, question_count)
        self.initial_step_count = count_steps(config, question_count, position.epoch) + position.step
        self.completed_step_count = self.initial_step_count
        self.pending_losses: list[dict[str, Tensor]] = []
        self.last_flush_time = time.monotonic()

    @property
    def remaining_step_count(self) -> int:
        """The number of steps until the end of the phase."""
        return self.total_step_count - self.completed_step_count

    @property
    def epoch_number(self) -> int:
        """The current epoch as displayed: 1-based, and counted over all phases of the run."""
        return self.config.first_epoch + self.position.epoch + 1

    def record_step(self, losses: dict[str, Tensor]) -> None:
        self.pending_losses.append(losses)
        self.position.step += 1
        self.completed_step_count += 1
        if len(self.pending_losses) == FLUSH_INTERVAL_STEPS or self.completed_step_count == self.initial_step_count + 1:
            self.flush_losses()

    def flush_losses(self) -> None:
        """Add the pending losses to the epoch's sums. Raise `UserError` if a loss is not finite."""
        for name in dict.fromkeys(name for losses in self.pending_losses for name in losses):  # a step may lack a term
            for loss in torch.stack([losses[name] for losses in self.pending_losses if name in losses]).tolist():
                if not math.isfinite(loss):
                    raise UserError(
                        f"The {name} loss became {loss} in epoch {self.epoch_number}, by step {self.position.step}. "
                        "Lower training.learning_rate, set training.clip or try training.precision: float32."
                    )
                self.position.loss_sums[name] = self.position.loss_sums.get(name, 0) + loss
        self.pending_losses.clear()
        now = time.monotonic()
        self.position.seconds += now - self.last_flush_time
        self.last_flush_time = now

    def finish_epoch(self) -> EpochSummary:
        """Append the current epoch's summary to the history, advance to the next epoch, and return the summary."""
        self.flush_losses()
        position, learning_rate = self.position, self.config.rates[self.position.epoch]
        losses = {name: total / position.step for name, total in position.loss_sums.items()}
        summary = EpochSummary(epoch=self.epoch_number, rate=learning_rate, losses=losses, seconds=position.seconds)
        position.history.append(summary)
        position.epoch += 1
        position.step, position.loss_sums, position.seconds = 0, {}, 0
        return summary


def count_steps(config: TrainingConfig, question_count: int, epoch_count: int | None = None) -> int:
    """Return the step count of the first `epoch_count` epochs (default: all), capped at `config.max_steps`."""
    steps = math.ceil(question_count / config.batch_size) * (len(config.rates) if epoch_count is None else epoch_count)
    return min(steps, config.max_steps or steps)


def read_run_metadata(directory: RunMetadataDirectory) -> RunMetadata:
    return read_json(directory.run_metadata)


def write_run_metadata(
    output: RunDirectory, stage: TrainStage, sizes: Sizes, device_description: str, epochs: list[EpochSummary]
) -> None:
    """Write run.json to `output`, with copies of the user code and data files that the components of `stage` need."""
    assets = stage.usage
    write_user_code(output, assets.user_code)
    previous_epochs = read_run_metadata(stage.earlier)["history"] if stage.earlier else []
    metadata = RunMetadata(
        model=store_component_config(output, "model", stage.model),
        own_model=stage.model.is_user_defined,
        sizes=asdict(sizes),
        precision=stage.training.precision,
        extractor=store_component_config(output, "extractor", assets.extractor) if assets.extractor else None,
        own_extractor=bool(assets.extractor and assets.extractor.is_user_defined),
        normalise_features=assets.normalise_features,
        sentence_encoder=assets.sentence_encoder,
        revisions=assets.revisions,
        features=str(stage.features.store) if stage.features else None,
        device=device_description,
        history=previous_epochs + [PhaseEpochSummary(objective=stage.objective.name, **epoch) for epoch in epochs],
    )
    write_json(output.run_metadata, metadata)


def write_user_code(output: RunDirectory, source_by_path: dict[Path, str]) -> None:
    for relative_path, source in source_by_path.items():
        write_text(output.path / relative_path, source)


def load_component_config(run: RunDirectory, stored: StoredComponentConfig, is_user_defined: bool) -> ComponentConfig:
    """Convert `stored`, an entry of run.json, to a config whose data files are the copies in `run`."""
    files = {setting: ResultFile(run, file_name) for setting, file_name in stored.get("files", {}).items()}
    return ComponentConfig(stored["name"], stored["settings"], files, is_user_defined=is_user_defined)


def store_component_config(output: RunDirectory, component_type: str, config: ComponentConfig) -> StoredComponentConfig:
    """Copy the data files of `config` into `output`, and return the config's entry for run.json."""
    files = {}
    for setting, file in config.files.items():
        copy_path = output.data_files / component_type / setting / file.path.name
        copy_path.parent.mkdir(parents=True)
        shutil.copyfile(file.path, copy_path)
        files[setting] = output.get_result_file(copy_path).name
    return StoredComponentConfig(name=config.name, settings=config.settings | config.unhashed_settings, files=files)
