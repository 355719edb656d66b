"""Predicts the answer with the highest logit. If the objective defines `answer_logits`, as CF-VQA does, uses those."""

from vqaflow.inferences.base import BaseInference
from vqaflow.options import InferenceSettings


class Settings(InferenceSettings):
    needs_types = False


class Inference(BaseInference):
    pass
