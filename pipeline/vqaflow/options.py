"""Base classes and field types for the settings of components. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from vqaflow.errors import suggest_choice

WIDTH_MARKER = "width"
Width = Annotated[int, Field(gt=0), WIDTH_MARKER]
"""The width of a layer. A study's `shrink` block scales every setting of this type."""

MODEL_ZOO_PREFIX = "detectron2://"
"""The prefix of an entry of `ExtractorSettings.files` that names a model in detectron2's model zoo."""

Rate = Annotated[float, Field(ge=0, lt=1)]

DATA_FILE_MARKER = "data_file"
DataFile = Annotated[Path, DATA_FILE_MARKER]
"""A file that user-defined code reads. Its content is part of the identity, and the job gets the path of a copy."""


@dataclass(frozen=True)
class Formerly:
    """Marks a newly added setting, which is excluded from the identity while it equals `value`."""

    value: object


class Options(BaseModel):
    # Defaults are validated too, so that a default of 4 and an explicit 4.0 give the same identity.
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key} is not a setting. {suggest_choice(key, cls.model_fields)}")
        return values


class ModelSettings(Options):
    recipe: ClassVar[dict[str, Any]] = {}
    """The model's default `training` settings, which a study can override."""
    cost: ClassVar[float] = 1
    """The duration of a training step relative to UpDn's, used to estimate Slurm time limits."""
    has_attention: ClassVar[bool] = True
    """Whether the model's output has an `attention`. If not, planning rejects the objectives that need one."""

    def sentence_encoder(self) -> str | None:
        """Return the name of a pretrained text model, if the batches should have its pooled vector of each question."""
        return None


class ObjectiveSettings(Options):
    recipe: ClassVar[dict[str, Any]] = {}
    """The objective's default `training` settings, which a study can override."""
    baseline: ClassVar[str | None] = "cross_entropy"
    """The objective against which gains are measured, or None if this objective is itself a baseline."""
    needs_attention: ClassVar[bool] = False
    """Whether the objective requires a model whose output has an `attention`."""
    needs_model: ClassVar[str | None] = None
    """The name of the only model that the objective supports, or None if it supports all models."""
    has_own_logits: ClassVar[bool] = False
    """Whether a run predicts with the objective's `answer_logits` instead of the model's logits."""
    passes: ClassVar[float] = 1
    """The number of passes through the model per training step, used to estimate Slurm time limits."""

    after: str | None = None
    """The objective of the preceding phase."""
    keep_optimizer: bool = False
    """Whether to save the optimiser's state, so that the next phase can continue from it."""
    continue_optimizer: bool = True
    """Whether to load the optimiser's state, if the preceding phase saved it."""

    def needs_hints(self) -> bool:
        """Return whether the objective needs hints. If so, it trains only on the questions that have hints."""
        return False


class HintedSettings(ObjectiveSettings):
    """The settings of an objective that fine-tunes on the questions that have hints."""

    baseline = "bce"

    after: str | None = "bce"
    continue_optimizer: bool = False

    def needs_hints(self) -> bool:
        return True


class InferenceSettings(Options):
    transductive: ClassVar[bool] = False
    """Whether the rule sees all unlabelled questions before it answers any. Tables mark such rules."""
    needs_objective: ClassVar[bool] = False
    """Whether the rule receives the run's trained objective."""
    needs_types: ClassVar[bool] = True
    """Whether the rule reads the question types."""
    passes: ClassVar[float] = 1
    """The number of passes through the model per question, used to estimate Slurm time limits."""


class ExtractorSettings(Options):
    def files(self) -> list[str]:
        """Return the weights that the extractor loads: local paths, or Hugging Face repositories to download first."""
        return []
