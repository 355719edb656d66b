"""Matches predictions to questions, for `vqaflow evaluate`, its `--against` option and the rows of a table.

The key is the image and the question text if those identify every record, and otherwise the question id. With either
key, every record's image and question must agree wherever both files have them. A prompt agrees with a question if it
contains the question, ignoring a shared instruction such as "Answer with one word."
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.data.answers import normalise_text
from vqaflow.data.ids import check_unique_ids, normalise_id
from vqaflow.data.questions import read_question_table, restore_original_ids
from vqaflow.data.sources.cells import read_id_column
from vqaflow.data.sources.prediction_files import ID_COLUMN_NAMES, NULL_ANSWER, ParsedPredictions, read_prediction_file
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.evaluation.accuracy import compute_normalised_accuracy
from vqaflow.evaluation.scoring import write_scores
from vqaflow.io.files import read_json
from vqaflow.io.parquet import factorize_column
from vqaflow.stages.directories import ScoreDirectory
from vqaflow.stages.runs import ScoreFileStage

log = logging.getLogger(__name__)

IMPLAUSIBLE_MATCH_RATE = 0.99  # the fraction of predictions that equal an annotator's answer
SAME_SPLIT_FIX = mark_as_message("Check that both are from the same split")
TOKEN_PATTERN = re.compile(r"[a-z0-9]+|\S")
SENTENCE_BREAK_PATTERN = re.compile(r"(?<=[?.!])\s+|\s*\n\s*")
BOOLEAN_STYLES = {"true": "true or false", "false": "true or false", "yes": "yes or no", "no": "yes or no"}

Candidates = list[list[int]]  # for each question, the indices of the predictions that have its key


@dataclass(frozen=True)
class ReferenceQuestions:
    """The questions to be scored. An id, image id or text is "" if the file has none."""

    source: str  # the file name for messages
    ids: list[str]  # as written in the file, never generated row numbers
    image_ids: list[str]
    texts: list[str]
    reference_answers: pa.ChunkedArray
    unused_id_columns: Collection[str]  # the file's other columns that could be mistaken for the id column

    @classmethod
    def from_table(cls, source: str, table: pa.Table, unused_id_columns: Collection[str]) -> ReferenceQuestions:
        ids, image_ids, texts = (table[name].to_pylist() for name in ("question_id", "image_id", "question"))
        return cls(source, ids, image_ids, texts, table["answers"], unused_id_columns)

    @cached_property
    def normalised_texts(self) -> list[str]:
        """The normalised `texts`, without the instruction: a last sentence that most distinct questions share."""
        normalised = {text: _normalise_prompt(text) for text in set(self.texts)}
        sentence_lists = (SENTENCE_BREAK_PATTERN.split(text.strip()) for text in normalised)
        endings = (sentences[-1] for sentences in sentence_lists if len(sentences) > 1 and "?" not in sentences[-1])
        for instruction, count in Counter(map(_normalise_prompt, endings)).most_common(1):
            if count > max(1, len(normalised) / 2):
                suffix = instruction[1:]
                normalised = {text: tokens.removesuffix(suffix).rstrip() + " " for text, tokens in normalised.items()}
        return [normalised[text] for text in self.texts]


def match_predictions_to_questions(predictions: ParsedPredictions, questions: ReferenceQuestions) -> pa.ChunkedArray:
    """Return the predicted answer to each of `questions`. Raise a UserError if one is missing or ambiguous."""
    candidates = _Matcher(predictions, questions).find_candidates()
    used_indices = {index for indices in candidates for index in indices}
    first_indices = [indices[0] for indices in candidates]
    if null_indices := [index for index in used_indices if predictions.answers[index] == NULL_ANSWER]:
        location = predictions.records.format_location(min(null_indices))
        raise UserError(f'{location}: {predictions.answer_column_name} is null or missing. Write "" for no answer.')
    if empty_count := sum(not predictions.answers[index] for index in first_indices):
        log.warning(f"{empty_count:,} of the predictions are empty, and count as wrong.")
    if duplicate_count := len(used_indices) - len(set(first_indices)):
        log.warning(f"{duplicate_count:,} of the predictions repeat another one, and are scored once.")
    answers = pa.chunked_array([pa.array(predictions.answers).take(first_indices)])
    if not predictions.records.is_written_by_vqaflow:
        if unused_count := len(predictions.answers) - len(used_indices):
            log.warning(
                f"{unused_count:,} of the predictions are for other questions than these {len(candidates):,}, "
                "and are not scored."
            )
        _check_boolean_style(answers, questions.reference_answers, predictions.records.source_name)
    return answers


def check_prediction_column(
    predictions: ParsedPredictions, answers: pa.ChunkedArray, references: pa.ChunkedArray, suggested_fix: str
) -> None:
    """Raise a UserError if the column of `answers`, inferred from its name, contains questions or the `references`."""
    if predictions.records.is_written_by_vqaflow or not predictions.alternative_answer_columns:
        return
    are_questions = np.mean([answer.endswith("?") for answer in predictions.answers]) > 0.5
    if are_questions or np.mean(compute_normalised_accuracy(answers, references) > 0) >= IMPLAUSIBLE_MATCH_RATE:
        content = mark_as_message("questions" if are_questions else "the references' own answers")
        raise UserError(
            f"In {predictions.records.source_name}, {predictions.answer_column_name} holds {content}, so the "
            f"predictions may be under {format_list(predictions.alternative_answer_columns)}. {suggested_fix}"
        )


class _Matcher:
    """Finds the predictions for each question, and raises a UserError if the two files are inconsistent."""

    def __init__(self, predictions: ParsedPredictions, questions: ReferenceQuestions) -> None:
        self.predictions, self.questions = predictions, questions
        self.prediction_source = predictions.records.source_name

    def find_candidates(self) -> Candidates:
        """Return for each question the indices of its predictions, matched by image and text, or else by id."""
        predictions, questions = self.predictions, self.questions
        have_ids = bool(predictions.question_ids) and all(questions.ids)
        have_images = all(predictions.image_ids or [""]) and all(questions.image_ids)
        have_texts = all(predictions.questions or [""]) and all(questions.texts)
        # Content takes precedence, because ids may be row numbers that were assigned after sorting.
        if have_images and (have_texts or not have_ids):
            try:
                return self._match_by_content(compare_texts=have_texts, allow_repeats=have_texts and not have_ids)
            except UserError:
                if not have_ids:
                    raise
        if not have_ids:
            raise UserError(
                f"{self.prediction_source} and {questions.source} share neither question ids nor images. Specify the "
                "ids with --columns id=NAME. For questions without ids, have `vqaflow predict` write a .csv."
            )
        return self._match_by_id()

    def _match_by_content(self, compare_texts: bool, allow_repeats: bool) -> Candidates:
        """Match by image, and by question text if `compare_texts`.

        If `allow_repeats`, a question may occur several times, provided that it has as many identical predictions.
        """
        predictions, questions = self.predictions, self.questions
        texts, labels, key_name = [""] * len(questions.image_ids), questions.image_ids, mark_as_message("images")
        if compare_texts:
            texts, key_name = questions.normalised_texts, mark_as_message("images and questions")
            labels = list(map(" ".join, zip(questions.image_ids, questions.texts, strict=True)))
        keys = list(zip(questions.image_ids, texts, strict=True))
        if not allow_repeats:
            check_unique_ids([image + text.rstrip() for image, text in keys], questions.source, key_name)

        indices_by_file_name = _group_indices_by_key(map(_normalise_basename, predictions.image_ids))
        prompts_by_file_name: dict[str, _PromptIndex] = {}
        candidates = []
        for image, text in keys:
            indices = indices_by_file_name.get(file_name := _normalise_basename(image), [])
            if compare_texts:
                if file_name not in prompts_by_file_name:
                    prompts_by_file_name[file_name] = _PromptIndex(predictions.questions, indices)
                indices = prompts_by_file_name[file_name].find_prompts(text)
            exact_indices = [index for index in indices if predictions.image_ids[index] == image]
            candidates.append(exact_indices or self._select_same_image(indices, image))

        key_counts = Counter(keys)
        rows = list(zip(labels, keys, candidates, strict=True))
        self._raise_if_missing([label for label, key, indices in rows if len(indices) < key_counts[key]], key_name)
        self._check_answers_agree(candidates, labels, key_name)
        key_by_index: dict[int, tuple[str, str]] = {}
        for label, key, indices in rows:
            if any(key_by_index.setdefault(index, key) != key for index in indices):
                raise UserError(
                    f"{predictions.records.format_location(indices[0])} matches several questions of "
                    f"{questions.source}, such as {label}. Add question ids to both files."
                )
        return candidates

    def _match_by_id(self) -> Candidates:
        predictions, questions = self.predictions, self.questions
        check_unique_ids(questions.ids, questions.source)
        key_name, indices_by_id = mark_as_message("question ids"), _group_indices_by_key(predictions.question_ids)
        if missing_ids := [id_ for id_ in questions.ids if id_ not in indices_by_id]:
            extra_ids = indices_by_id.keys() - set(questions.ids)
            if set(map(normalise_id, missing_ids)) <= set(map(normalise_id, extra_ids)):
                key_name = mark_as_message("question ids (an id is a string, so its leading zeros count)")
            self._raise_if_missing(missing_ids, key_name)
        candidates = [indices_by_id[id_] for id_ in questions.ids]

        if have_images := any(predictions.image_ids) and any(questions.image_ids):
            candidates = self._filter_by_image(candidates)
        if have_texts := any(predictions.questions) and any(questions.texts):
            candidates = self._filter_by_question(candidates)
        self._check_answers_agree(candidates, questions.ids, key_name)
        if predictions.inferred_id_column and not (have_images or have_texts):
            self._reject_ambiguous_id_column()
        return candidates

    def _select_same_image(self, indices: list[int], image_id: str) -> list[int]:
        return [index for index in indices if _is_same_image(self.predictions.image_ids[index], image_id)]

    def _filter_by_image(self, candidates: Candidates) -> Candidates:
        """Return the `candidates` that have their question's image. Raise a UserError if a question has none left."""
        questions = self.questions
        filtered = list(map(self._select_same_image, candidates, questions.image_ids, strict=True))
        if [] in filtered:
            row = filtered.index([])
            raise UserError(
                f"{self.prediction_source} gives the question {questions.ids[row]} the image "
                f"{self.predictions.image_ids[candidates[row][0]]}, and {questions.source} gives it "
                f"{questions.image_ids[row]}. {SAME_SPLIT_FIX}, and use the same image names."
            )
        return filtered

    def _filter_by_question(self, candidates: Candidates) -> Candidates:
        """Return the `candidates` whose prompt contains their question. Raise a UserError if a question has none."""
        questions, prompts = self.questions, self.predictions.questions
        filtered = [
            [index for index in indices if _is_question_in_prompt(text, prompts[index])]
            for indices, text in zip(candidates, questions.normalised_texts, strict=True)
        ]
        if rows := [row for row, indices in enumerate(filtered) if not indices]:
            raise UserError(
                f"{self.prediction_source} and {questions.source} have other questions under the same ids: "
                f"{format_list(questions.ids[row] for row in rows)}. The first is "
                f"{prompts[candidates[rows[0]][0]]!r:.80} in one and {questions.texts[rows[0]]!r:.80} in the other. "
                f"{SAME_SPLIT_FIX}, and use the same question ids."
            )
        return filtered

    def _raise_if_missing(self, missing_keys: list[str], key_name: str) -> None:
        if missing_keys:
            raise UserError(
                f"{self.prediction_source} does not match {self.questions.source}. "
                f"Missing {key_name}: {format_list(missing_keys)}. {SAME_SPLIT_FIX}."
            )

    def _check_answers_agree(self, candidates: Candidates, keys: list[str], key_name: str) -> None:
        """Raise a UserError if a question's `candidates` differ in answer. DistributedSampler can repeat a record."""
        answers = self.predictions.answers
        repeated = ((key, indices) for key, indices in zip(keys, candidates, strict=True) if len(indices) > 1)
        if conflicts := [key for key, indices in repeated if len({answers[index] for index in indices}) > 1]:
            raise UserError(
                f"{self.prediction_source}: repeated {key_name}: {format_list(conflicts)}, with different answers. "
                "Keep one record for each."
            )

    def _reject_ambiguous_id_column(self) -> None:
        """Raise a UserError if the inferred id column, which no image or question verifies, could be the wrong one."""
        predictions, questions = self.predictions, self.questions
        records, column, ids = predictions.records, predictions.inferred_id_column, predictions.question_ids
        other_ids = {name: read_id_column(records, name) for name in ID_COLUMN_NAMES if name != column}
        conflicts = [name for name, values in other_ids.items() if values != ids and set(values) >= set(questions.ids)]
        # pandas writes row numbers to the column `index`, whereas VLMEvalKit writes real ids to it.
        if column == "index" and len(ids) > len(questions.ids) and set(ids) == set(map(str, range(len(ids)))):
            cause = mark_as_message("it only numbers the rows")
        elif column in questions.unused_id_columns:
            cause = mark_as_message(f"{questions.source} has another column of that name")
        elif conflicts:
            cause = mark_as_message(f"{format_list(conflicts)} has the same ids in another order")
        else:
            return
        raise UserError(
            f"In {self.prediction_source}, {column} may not be the question id, because {cause}. "
            "Specify the id column, or add the images and the questions."
        )


class _PromptIndex:
    """Searches the `prompts` at `indices`, which are those about one image, for a question."""

    def __init__(self, prompts: list[str], indices: list[int]) -> None:
        normalise = cache(_normalise_prompt)
        self._text_by_index = {index: normalise(prompts[index]) for index in indices}
        self._indices_by_text: dict[str, list[int]] = {}
        self._indices_by_line: dict[str, list[int]] = {}
        self._indices_by_token: dict[str, list[int]] = {}  # built on first use
        for index, text in self._text_by_index.items():
            self._indices_by_text.setdefault(text, []).append(index)
            for line in set(map(normalise, prompts[index].splitlines())):
                self._indices_by_line.setdefault(line, []).append(index)

    def find_prompts(self, question: str) -> list[int]:
        """Return indices of prompts that equal the normalised `question`, else have it as a line, else contain it."""
        if indices := self._indices_by_text.get(question) or self._indices_by_line.get(question):
            return indices
        if not self._indices_by_token:
            for index, text in self._text_by_index.items():
                for token in set(text.split()):
                    self._indices_by_token.setdefault(token, []).append(index)
        indices = min((self._indices_by_token.get(token, []) for token in question.split()), key=len, default=[])
        return [index for index in indices if question in self._text_by_index[index]]


def _normalise_prompt(text: str) -> str:
    """Return the normalised tokens of `text` with a space around each, so that substrings match only whole words."""
    return f" {' '.join(TOKEN_PATTERN.findall(normalise_text(text)))} "


def _is_question_in_prompt(normalised_question: str, prompt: str) -> bool:
    """Return whether `prompt` contains `normalised_question` as whole words, or True if either is empty."""
    return not prompt or not normalised_question.strip() or normalised_question in _normalise_prompt(prompt)


def _group_indices_by_key(keys: Iterable[str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def _normalise_basename(image_id: str) -> str:
    return normalise_id(image_id.rpartition("/")[2])


def _is_same_image(first: str, second: str) -> bool:
    """Return whether `first` and `second` differ at most in extra leading directories. "" matches any id."""
    if first == second or not (first and second):
        return True
    parents = zip(reversed(first.split("/")[:-1]), reversed(second.split("/")[:-1]), strict=False)
    return _normalise_basename(first) == _normalise_basename(second) and all(left == right for left, right in parents)


def _check_boolean_style(answers: pa.ChunkedArray, references: pa.ChunkedArray, source: str) -> None:
    """Raise a UserError if most boolean `answers` use true/false where `references` use yes/no, or the reverse."""
    actual, expected = _get_boolean_styles(answers), _get_boolean_styles(pc.list_element(references, 0))
    is_boolean = (actual != "") & (expected != "")
    if 2 * (is_mismatch := is_boolean & (actual != expected)).sum() > is_boolean.sum():
        row = is_mismatch.argmax()
        raise UserError(
            f"{source} answers {actual[row]} where the references have {expected[row]}, which would count as wrong. "
            f"Write those predictions as {expected[row]}."
        )


def _get_boolean_styles(answers: pa.ChunkedArray) -> np.ndarray:
    """Return "true or false", "yes or no" or, for a non-boolean answer, "" for each of `answers`."""
    indices, texts = factorize_column(answers)
    return np.array([BOOLEAN_STYLES.get(normalise_text(text), "") for text in texts])[indices]


def score_prediction_file(stage: ScoreFileStage, output: ScoreDirectory) -> None:
    """Match the records of the user's `stage.file` to `stage.questions`, and score them as the split "test"."""
    questions = read_question_table(stage.questions)
    unused_id_names = read_json(stage.original_ids.columns)["unused_id_names"] if stage.original_ids else []
    reference = ReferenceQuestions.from_table(
        mark_as_message("the test set"), restore_original_ids(questions, stage.original_ids), unused_id_names
    )
    predictions = read_prediction_file(stage.file.path, stage.columns)
    answers = match_predictions_to_questions(predictions, reference)
    if "prediction" not in stage.columns:
        suggested_fix = mark_as_message("Name the column in the row: `predictions: {file: FILE, prediction: NAME}`.")
        check_prediction_column(predictions, answers, questions["answers"], suggested_fix)
    columns = {"question_id": questions["question_id"], "split": pa.repeat("test", len(questions)), "answer": answers}
    write_scores(output, pa.table(columns), stage.questions, None)
