"""The training stages: one phase of a run, and the question-only branch that several phases share.

The branch shares only the batches with the model. It is therefore trained once, alone, and its output at each step is
recorded. Each phase that would train the same branch reads the recording instead.
"""

import shutil

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.engine.stage import ScratchDirectory
from vqaflow.gpu import devices
from vqaflow.io.tensors import load_tensors, save_tensors
from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, compute_log_priors, cross_entropy
from vqaflow.stages.directories import BranchDirectory, RunDirectory
from vqaflow.stages.runs import TrainBranchStage, TrainingConfig, TrainStage
from vqaflow.training import loop
from vqaflow.training.run_metadata import count_steps, write_run_metadata
from vqaflow.training.trainer import Trainer, build_objective, build_trainer, restore_previous_phase
from vqaflow.training.training_data import TrainingData, open_training_data


def train_phase(stage: TrainStage, output: RunDirectory) -> None:
    """Train one phase into a self-contained run directory, whose files are the same with or without `stage.branch`."""
    scratch = ScratchDirectory.from_output(output)
    with open_training_data(stage, scratch) as data:
        trainer = build_trainer(stage, data)
        if stage.branch:
            data.recorded_log_priors = load_tensors(stage.branch.log_priors_file)[0]["log_priors"].numpy()
        epochs = loop.train_stage(stage, trainer, data, scratch)
        save_tensors(output.model, trainer.model.state_dict())
        if stage.branch:
            shutil.copyfile(stage.branch.objective, output.objective)
        else:
            save_tensors(output.objective, trainer.objective.state_dict())
        if stage.objective.all_settings["keep_optimizer"]:
            branch_state = load_tensors(stage.branch.optimizer)[0] if stage.branch else {}
            save_tensors(output.optimizer, trainer.get_optimizer_state() | branch_state, stage.training.optimizer)
    shutil.copyfile(stage.examples.words, output.words)
    shutil.copyfile(stage.examples.answers, output.answers)
    device_description = devices.describe_device(data.dataset.device, data.dataset.dtype)
    write_run_metadata(output, stage, data.sizes, device_description, epochs)


def train_branch(stage: TrainBranchStage, output: BranchDirectory) -> None:
    """Train the objective's question-only branch without a model, and record its log-priors at each step."""
    scratch = ScratchDirectory.from_output(output)
    with open_training_data(stage, scratch) as data:
        objective = build_objective(stage, data, question_width=0, joint_width=0)
        recorder = LogPriorRecorder(objective, stage.training, data)
        trainer = Trainer(nn.Module(), recorder, stage.training, data.dataset)
        if stage.earlier:
            restore_previous_phase(stage.earlier, objective, trainer)
        loop.train_stage(stage, trainer, data, scratch)
        save_tensors(output.objective, objective.state_dict())
        save_tensors(output.log_priors_file, {"log_priors": recorder.recorded})
        if objective.settings.keep_optimizer:
            save_tensors(output.optimizer, trainer.get_optimizer_state(), stage.training.optimizer)


class LogPriorRecorder(BaseObjective):
    """Trains the branch of `objective`, and records its log-priors in buffers, so that checkpoints include them."""

    recorded: Tensor  # steps × batch size × labels
    step: Tensor

    def __init__(self, objective: BaseObjective, config: TrainingConfig, data: TrainingData) -> None:
        nn.Module.__init__(self)
        self.branch = objective.get_submodule("branch")
        question_count, label_count = len(data.train_rows), data.dataset.labels.shape[1]
        batch_size = min(config.batch_size, question_count)
        self.register_buffer("recorded", torch.zeros(count_steps(config, question_count), batch_size, label_count))
        self.register_buffer("step", torch.zeros(1, dtype=torch.int64))

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        log_priors = compute_log_priors(self.branch, batch)
        padding = self.recorded.shape[1] - len(log_priors)  # an epoch's last batch may be smaller
        self.recorded.index_copy_(0, self.step, F.pad(log_priors.detach(), (0, 0, 0, padding))[None])
        self.step += 1
        return {"question_only": cross_entropy(log_priors, batch.targets)}
