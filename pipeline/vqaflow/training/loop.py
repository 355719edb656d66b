"""The training loop, which resumes from a checkpoint with bit-identical results.

The batch order, dropout and learning rate are functions of the seed, epoch and step. A checkpoint therefore needs no
random number generator state and no scheduler state.
"""

from dataclasses import asdict

import torch

from vqaflow import seeds
from vqaflow.batches.dataset import Dataset, iter_chunks
from vqaflow.engine.interruption import CheckpointSchedule
from vqaflow.engine.stage import ScratchDirectory
from vqaflow.errors import UserError
from vqaflow.gpu import devices
from vqaflow.io import tensors
from vqaflow.models.batch import to_device
from vqaflow.stages.runs import BaseTrainStage, TrainingConfig
from vqaflow.training.monitor import TrainingMonitor
from vqaflow.training.run_metadata import EpochSummary, LossMeter, TrainingPosition
from vqaflow.training.trainer import Trainer
from vqaflow.training.training_data import TrainingData


class Checkpointer(CheckpointSchedule):
    def __init__(self, scratch: ScratchDirectory, trainer: Trainer, interval_seconds: float) -> None:
        super().__init__(interval_seconds)
        self.path, self.trainer = scratch.checkpoint_path, trainer

    def restore(self) -> TrainingPosition:
        """Load the checkpoint, if there is one, into the trainer, and return the position at which to continue."""
        if not self.path.exists():
            return TrainingPosition()
        state, position = tensors.load_tensors(self.path)
        self.trainer.load_state_dict(tensors.select_tensors_by_prefix("weights/", state))
        self.trainer.load_optimizer_state(tensors.select_tensors_by_prefix("optimizer/", state))
        return TrainingPosition(**position)

    def save(self, position: TrainingPosition) -> None:
        state = {f"weights/{name}": tensor for name, tensor in self.trainer.state_dict().items()}
        state |= {f"optimizer/{name}": tensor for name, tensor in self.trainer.get_optimizer_state().items()}
        tensors.save_tensors(self.path, state, asdict(position))
        self.record_save()


def train_stage(
    stage: BaseTrainStage, trainer: Trainer, data: TrainingData, scratch: ScratchDirectory
) -> list[EpochSummary]:
    """Run the training loop with the settings of `stage`, writing checkpoints and progress to `scratch`."""
    checkpointer = Checkpointer(scratch, trainer, stage.checkpoint_seconds)
    monitor = TrainingMonitor(scratch, stage.tensorboard)
    return run_training_loop(trainer, data, stage.training, stage.seed, checkpointer, monitor)


def run_training_loop(
    trainer: Trainer,
    data: TrainingData,
    config: TrainingConfig,
    seed: int,
    checkpointer: Checkpointer,
    monitor: TrainingMonitor,
) -> list[EpochSummary]:
    """Train from the checkpoint, if there is one, to the end of the phase, and return a summary of each epoch."""
    position = checkpointer.restore()
    meter = LossMeter(position, config, len(data.train_rows))
    with monitor.track_progress(meter), checkpointer.catch_stop_signals():
        # A checkpoint from the phase's last step has no remaining steps, but its epoch still needs a summary.
        while meter.remaining_step_count > 0 or position.step:
            epoch = config.first_epoch + position.epoch
            trainer.objective.phase_progress = position.epoch / len(config.rates)
            batches = data.sample_epoch_batches(config.batch_size, seed, epoch, config.balanced)
            for rows in batches[position.step :][: meter.remaining_step_count]:
                devices.seed_device(data.dataset.device, seeds.derive_seed(seed, epoch, position.step))
                dropout_rng = seeds.create_rng("words", seed, epoch, position.step)
                batch = data.build_batch(rows, dropout_rng, meter.completed_step_count)
                meter.record_step(trainer.train_batch(batch, config.rates[position.epoch]))
                monitor.report_step()
                if checkpointer.is_save_due():
                    meter.flush_losses()
                    checkpointer.save(position)
                    if checkpointer.is_stopping:
                        raise UserError(f"Stopped in epoch {epoch + 1}, and saved. The next attempt resumes from here.")
            summary = meter.finish_epoch()
            needs_accuracy = trainer.has_model and not config.max_steps
            if needs_accuracy and (accuracy := compute_holdout_accuracy(trainer, data.dataset)) is not None:
                summary["holdout"] = accuracy
            monitor.report_epoch(summary)
    return position.history


def compute_holdout_accuracy(trainer: Trainer, dataset: Dataset) -> float | None:
    """Return the soft-target accuracy in percent on the holdout split of `dataset`, or None if that split is empty."""
    if not len(rows := dataset.find_split_rows("holdout")):
        return None
    # Training must be unaffected. Each step reseeds the generators, so only modes and buffers need restoring.
    modes = {module: module.training for module in trainer.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in trainer.model.buffers()]
    trainer.eval()
    score_sums = []
    with torch.no_grad(), trainer.autocast:
        for batch_rows in iter_chunks(rows, trainer.config.batch_size):
            batch = dataset.build_unlabelled_batch(batch_rows)
            predictions = trainer.objective.answer_logits(trainer.model(batch), batch).argmax(1, keepdim=True)
            labels = to_device(dataset.labels[batch_rows], dataset.device)
            scores = to_device(dataset.scores[batch_rows], dataset.device)
            score_sums.append(((labels == predictions) * scores).sum())
    for module, was_training in modes.items():
        module.training = was_training
    for buffer, previous_value in buffers:  # a user-defined model may update a buffer even in eval mode
        buffer.copy_(previous_value)
    return 100 * torch.stack(score_sums).sum().item() / len(rows)
