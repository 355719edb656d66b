"""Reporting training progress to the terminal, the job's log, `vqaflow status` and TensorBoard."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from vqaflow.engine.stage import ScratchDirectory
from vqaflow.io.files import write_json
from vqaflow.io.progress import create_progress_bar
from vqaflow.training.run_metadata import EpochSummary, LossMeter

__identity__ = False

log = logging.getLogger(__name__)


class TrainingMonitor:
    def __init__(self, scratch: ScratchDirectory, tensorboard_directory: Path | None) -> None:
        self.scratch, self.tensorboard_directory = scratch, tensorboard_directory

    @contextmanager
    def track_progress(self, meter: LossMeter) -> Iterator[None]:
        """Open the progress bar and TensorBoard writer for the phase that `meter` measures."""
        if meter.completed_step_count:
            log.info("Resuming at epoch %d, step %d", meter.epoch_number, meter.position.step)
        self.meter, self.summary_writer = meter, None
        with ExitStack() as exit_stack:
            if self.tensorboard_directory:
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(self.tensorboard_directory / self.scratch.address, flush_secs=10)
                self.summary_writer = exit_stack.enter_context(closing(writer))
            name = self.scratch.path.name
            with create_progress_bar(name, meter.total_step_count, "step", meter.completed_step_count) as progress_bar:
                self.progress_bar, self.start_time = progress_bar, time.monotonic()
                yield

    def report_step(self) -> None:
        """Advance the progress bar, and also update the progress file if the meter has just flushed its losses."""
        self.progress_bar.update()
        if not self.meter.pending_losses:
            position = self.meter.position
            self._write_progress(self.meter.epoch_number, sum(position.loss_sums.values()) / position.step)

    def report_epoch(self, summary: EpochSummary) -> None:
        self._write_progress(summary["epoch"], sum(summary["losses"].values()))
        metrics = ", ".join(f"{name} loss {loss:.4f}" for name, loss in summary["losses"].items())
        scalars = {f"loss/{name}": loss for name, loss in summary["losses"].items()}
        if "holdout" in summary:
            metrics += f", hold-out {summary['holdout']:.2f}"
            scalars["accuracy/holdout"] = summary["holdout"]
        log.info("Epoch %d: %s, %.1f s", summary["epoch"], metrics, summary["seconds"])
        if self.summary_writer:
            for tag, value in (scalars | {"learning_rate": summary["rate"]}).items():
                self.summary_writer.add_scalar(tag, value, summary["epoch"])

    def _write_progress(self, epoch: int, loss: float) -> None:
        meter = self.meter
        timed_step_count = max(1, meter.completed_step_count - meter.initial_step_count)
        seconds_left = meter.remaining_step_count * (time.monotonic() - self.start_time) / timed_step_count
        last_epoch = meter.config.first_epoch + len(meter.config.rates)
        write_json(self.scratch.progress_path, {"epoch": epoch, "epochs": last_epoch, "seconds_left": seconds_left})
        self.progress_bar.set_postfix(epoch=epoch, loss=loss, refresh=False)
