"""Splits questions so that each question type has different answer distributions in train and test.

The method follows VQA-CP (Agrawal et al. 2018), but the result is not the official split. A group is the set of
questions with the same question type and main answer.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from vqaflow.data.answers import StringCodebook, normalise_text, normalise_vqa_answer
from vqaflow.io.parquet import factorize_column
from vqaflow.seeds import create_rng

TEST_QUESTION_FRACTION = 1 / 3
TEST_SIZE_TOLERANCE = 0.01  # as a fraction of an answer type's questions
MIN_TEST_FRACTION, MAX_TEST_FRACTION = 0.1, 0.8  # of one group's questions, in `select_test_rows_by_frequency`


def select_test_rows(questions: pa.Table, seed: int) -> np.ndarray:
    """Return a mask of the test rows of `questions`, assigning each group entirely to train or to test."""
    group_indices, groups = _group_by_type_and_answer(questions, seed)
    GreedyGroupSplitter(sorted(groups, key=lambda group: group.shuffle_rank)).assign_groups()
    return np.array([bool(group.is_in_test) for group in groups])[group_indices]


def select_test_rows_by_frequency(questions: pa.Table, seed: int) -> np.ndarray:
    """Return a mask of the test rows of `questions`, dividing each group unevenly between train and test.

    This is for data with few answers per question. With ten annotators, the answer of a test group still occurs in
    train as a minority vote. With one annotator it would not, so no model could predict it.
    """
    type_codes, _ = factorize_column(questions["question_type"])
    codebook, rng = StringCodebook(), create_rng("shifted_shares", seed)
    (answer_codes,) = codebook.encode_column(questions["answer"], normalise_text)
    row_keys = type_codes * len(codebook) + answer_codes
    keys, group_indices, sizes = np.unique(row_keys, return_inverse=True, return_counts=True)
    sizes_by_type = np.split(sizes, np.flatnonzero(np.diff(keys // len(codebook))) + 1)
    test_counts = np.concatenate([_compute_test_counts(counts, rng) for counts in sizes_by_type])

    shuffled_rows = np.lexsort((rng.random(len(questions)), group_indices))
    ranks_in_group = np.empty(len(questions), np.int64)
    ranks_in_group[shuffled_rows] = np.arange(len(questions)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks_in_group < test_counts[group_indices]


@dataclass(eq=False)
class TypeAnswerGroup:
    question_type: int
    answer_type: int
    words: frozenset[str]  # the words of the question type and of the answer
    question_count: int
    shuffle_rank: int
    is_in_test: bool | None = None  # None until the group is assigned


class GreedyGroupSplitter:
    """Assigns groups alternately to test and to train, so that train covers the words that occur in test."""

    def __init__(self, groups: list[TypeAnswerGroup]) -> None:
        self.groups = groups
        self.train_words: set[str] = set()
        self.test_only_words: set[str] = set()
        self.groups_by_word: dict[str, list[TypeAnswerGroup]] = defaultdict(list)
        self.groups_by_question_type: dict[int, list[TypeAnswerGroup]] = defaultdict(list)
        self.count_by_answer_type: Counter[int] = Counter()
        for group in reversed(groups):  # so that pop() yields the groups in rank order
            self.count_by_answer_type[group.answer_type] += group.question_count
            self.groups_by_question_type[group.question_type].append(group)
            for word in group.words:
                self.groups_by_word[word].append(group)

    def assign_groups(self) -> None:
        """Set `is_in_test` on groups until test has a third of the questions of each answer type."""
        totals = self.count_by_answer_type
        deficits = {answer_type: total * TEST_QUESTION_FRACTION for answer_type, total in totals.items()}
        # The first pass takes the groups that fit. The second takes larger groups that reduce the deviation.
        for allowed_excess in (0.0, 0.5):
            for group in self.groups:
                deficit = deficits[group.answer_type]
                tolerance = max(TEST_SIZE_TOLERANCE * totals[group.answer_type], allowed_excess * group.question_count)
                if group.is_in_test is None and deficit > 0 and group.question_count <= deficit + tolerance:
                    group.is_in_test = True
                    deficits[group.answer_type] -= group.question_count
                    self.test_only_words |= group.words - self.train_words
                    self._assign_train_group(group.question_type)

    def _assign_train_group(self, preferred_type: int) -> None:
        """Assign to train the group with the most test-only words. Ties go to the question type `preferred_type`."""
        words = self.test_only_words
        candidates = [group for word in words for group in self.groups_by_word[word] if group.is_in_test is None]
        same_type_groups = self.groups_by_question_type[preferred_type]
        while same_type_groups and same_type_groups[-1].is_in_test is not None:
            same_type_groups.pop()
        if not (candidates := candidates or same_type_groups[-1:]):
            return
        best = max(
            candidates,
            key=lambda group: (len(group.words & words), group.question_type == preferred_type, -group.shuffle_rank),
        )
        best.is_in_test = False
        self.train_words |= best.words
        # A word that no unassigned group has can never be covered, and would only slow the search.
        self.test_only_words = {
            word for word in words - best.words if any(group.is_in_test is None for group in self.groups_by_word[word])
        }


def _group_by_type_and_answer(questions: pa.Table, seed: int) -> tuple[np.ndarray, list[TypeAnswerGroup]]:
    """Return the group index of each row of `questions`, and the groups, which `seed` ranks randomly."""
    type_codes, type_names = factorize_column(questions["question_type"])
    answer_type_codes, answer_types = factorize_column(questions["answer_type"])
    codebook = StringCodebook()
    (answer_codes,) = codebook.encode_column(questions["answer"], normalise_vqa_answer)
    answers = list(codebook)
    keys, group_indices = np.unique(type_codes * len(answers) + answer_codes, return_inverse=True)
    # A few groups in real data mix answer types. Such a group gets its most frequent one.
    counts = np.zeros((len(keys), len(answer_types)), np.int64)
    np.add.at(counts, (group_indices, answer_type_codes), 1)
    ranks = create_rng("changing priors", seed).permutation(len(keys))
    groups = []
    for key, group_counts, rank in zip(keys.tolist(), counts.tolist(), ranks.tolist(), strict=True):
        type_code, answer_code = divmod(key, len(answers))
        words = frozenset(f"{type_names[type_code]} {answers[answer_code]}".split())
        groups.append(TypeAnswerGroup(type_code, group_counts.index(max(group_counts)), words, sum(group_counts), rank))
    return group_indices, groups


def _compute_test_counts(answer_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return how many of one question type's `answer_counts` go to test. At least one of each stays in train."""
    frequencies = answer_counts / answer_counts.sum()
    is_boosted, boosted_mass = np.zeros(len(answer_counts), bool), 0.0  # boosted answers are more frequent in test
    for index in rng.permutation(np.flatnonzero(answer_counts > 1)):
        if boosted_mass + frequencies[index] / 2 <= TEST_QUESTION_FRACTION:
            is_boosted[index] = True
            boosted_mass += frequencies[index]
    if boosted_mass:
        boosted_fraction = (TEST_QUESTION_FRACTION - MIN_TEST_FRACTION * (1 - boosted_mass)) / boosted_mass
        fractions = np.where(is_boosted, min(MAX_TEST_FRACTION, boosted_fraction), MIN_TEST_FRACTION)
    else:  # the question type has one answer, so there is no prior to change
        fractions = np.full(len(answer_counts), TEST_QUESTION_FRACTION)
    return np.minimum(np.maximum(1, np.round(fractions * answer_counts)), answer_counts - 1).astype(np.int64)
