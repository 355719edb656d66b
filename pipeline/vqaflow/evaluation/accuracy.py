"""The VQA accuracy: per question, averaged by type, and as a paired difference between two methods."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from vqaflow.data import answers
from vqaflow.data.answers import AnnotatorVotes
from vqaflow.io.parquet import factorize_column


@dataclass(frozen=True)
class PairedDifference:
    mean: float
    margin_of_error: float | None  # None with a single seed or image

    @property
    def confidence_interval(self) -> tuple[float, float] | tuple[None, None]:
        margin = self.margin_of_error
        return (None, None) if margin is None else (self.mean - margin, self.mean + margin)


def compute_vqa_accuracy(predicted_answers: pa.ChunkedArray, votes: AnnotatorVotes) -> np.ndarray:
    """Return each question's official accuracy: the mean of min(1, matches / 3), leaving out each annotator in turn.

    That needs about ten annotators. Other questions get the simple accuracy, under which one match out of one scores 1.
    """
    matches, indices = _match_annotator_answers(predicted_answers, votes), votes.question_indices
    match_counts = np.bincount(indices, matches)
    leave_one_out = _average_by_group(indices, np.minimum(1, (match_counts[indices] - matches) / 3))
    return np.where(votes.uses_leave_one_out, leave_one_out, np.minimum(1, match_counts / votes.full_score_vote_counts))


def compute_simple_accuracy(predicted_answers: pa.ChunkedArray, votes: AnnotatorVotes) -> np.ndarray:
    """Return min(1, matches / needed) for each question. With ten annotators, three matches are needed."""
    match_counts = np.bincount(votes.question_indices, _match_annotator_answers(predicted_answers, votes))
    return np.minimum(1, match_counts / votes.full_score_vote_counts)


def compute_normalised_accuracy(predicted_answers: pa.ChunkedArray, references: pa.ChunkedArray) -> np.ndarray:
    """Return each question's VQA accuracy, normalising even unanimous answers, as is usual for large models."""
    return compute_vqa_accuracy(predicted_answers, build_normalised_votes(references))


def build_normalised_votes(references: pa.ChunkedArray) -> AnnotatorVotes:
    """Return the votes of `references` with no question marked as unanimous, so that all answers are normalised."""
    is_vqa = answers.has_ten_answers(references)
    normaliser = answers.normalise_vqa_free_text if is_vqa else answers.normalise_generic_free_text
    return replace(AnnotatorVotes.from_answers(references, normaliser), is_unanimous=np.zeros(len(references), bool))


def summarise_accuracy(scores: np.ndarray, questions: pa.Table) -> dict[str, Any]:
    """Return the mean of `scores` in percent, under `overall`, `per_answer_type` and `per_question_type`."""
    summary: dict[str, Any] = {"overall": _average_by_group(np.zeros(len(scores), int), scores, 100).item()}
    for column in ("answer_type", "question_type"):
        codes, types = factorize_column(questions[column])
        summary[f"per_{column}"] = dict(sorted(zip(types, _average_by_group(codes, scores, 100).tolist(), strict=True)))
    return summary


def estimate_paired_difference(
    differences: np.ndarray, image_codes: np.ndarray, has_seeds: bool = True
) -> PairedDifference:
    """Return the mean of `differences` (seeds × questions, method minus baseline) with its 95% margin of error.

    `image_codes` has a non-negative integer for each question's image. Seeds and images each give a Student's t margin,
    and the two add in quadrature (Banerjee 1960), which is conservative. Without `has_seeds`, only images are random.
    """
    seed_count, question_count = differences.shape
    mean = float(differences.mean())
    image_count = np.count_nonzero(np.bincount(image_codes))
    if image_count < 2 or (has_seeds and seed_count < 2):
        return PairedDifference(mean, None)
    from scipy.special import stdtrit  # here, because it is slow to import and many products have no interval

    residuals = np.bincount(image_codes, differences.mean(0) - mean)  # zero for a code that no question has
    variance = (residuals**2).sum() / question_count**2 * image_count / (image_count - 1)
    squared_margin = stdtrit(image_count - 1, 0.975) ** 2 * variance
    if has_seeds:
        squared_margin += stdtrit(seed_count - 1, 0.975) ** 2 * differences.mean(1).var(ddof=1) / seed_count
    return PairedDifference(mean, float(np.sqrt(squared_margin)))


def _match_annotator_answers(predicted_answers: pa.ChunkedArray, votes: AnnotatorVotes) -> np.ndarray:
    """Return for each vote whether it equals the prediction for its question."""
    normalisers = answers.strip_answer_whitespace, votes.answer_normaliser
    raw_codes, normalised_codes = votes.codebook.encode_column(predicted_answers, *normalisers)
    # The official evaluator normalises nothing when the annotators are unanimous: "Yes" then does not match "yes".
    return np.where(
        (votes.is_unanimous & votes.uses_leave_one_out)[votes.question_indices],
        votes.raw_answer_codes == raw_codes[votes.question_indices],
        votes.normalised_answer_codes == normalised_codes[votes.question_indices],
    )


def _average_by_group(group_codes: np.ndarray, values: np.ndarray, scale: int = 1) -> np.ndarray:
    # bincount sums in order, as the official evaluator does, so a mean on a rounding boundary rounds the same way.
    return scale * np.bincount(group_codes, values) / np.bincount(group_codes)
