"""Normalises answers as the official VQA evaluator does, bugs included, and encodes them as integers."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.io.parquet import factorize_column, flatten_list_column

PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
THOUSANDS_SEPARATOR_PATTERN = re.compile(r"\d,\d", re.ASCII)
PERIOD_PATTERN = re.compile(r"\.(?!\d)", re.ASCII)
NEGATIVE_NUMBER_PATTERN = re.compile(r"-\.?\d")
MAX_REMOVED_PERIODS = 32  # the official evaluator passes re.UNICODE (32) as the `count` of re.sub

NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
DIGITS_BY_NUMBER_WORD = {word: str(value) for value, word in enumerate(NUMBER_WORDS)} | {"none": "0"}
ARTICLES = {"a", "an", "the"}

CONTRACTIONS = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've
    hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't
    mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've should've shouldn't
    shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've who'd
    who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'd've
    y'all'll you'd you'd've you'll you're you've
"""
# The evaluator restores a contraction that is missing exactly one apostrophe. One entry of its table is reversed.
CONTRACTION_BY_MISSPELLING = {
    word[:index] + word[index + 1 :]: word
    for word in CONTRACTIONS.split()
    for index, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}

VQA_ANNOTATOR_COUNT = 10
MIN_LEAVE_ONE_OUT_ANSWERS = 4  # with fewer answers, leave-one-out scoring could never give a full score
UNKNOWN_ANSWER = "\u2205"  # the placeholder for an annotator's answer that the data omits


def strip_answer_whitespace(answer: str) -> str:
    """Return `answer` as the evaluator compares it if all annotators agree: with only its whitespace cleaned."""
    return answer.replace("\n", " ").replace("\t", " ").strip()


def normalise_vqa_answer(answer: str) -> str:
    """Apply the official evaluator's rules for punctuation, case, numbers, articles and contractions to `answer`."""
    original = text = strip_answer_whitespace(answer)
    has_thousands_separator = THOUSANDS_SEPARATOR_PATTERN.search(original)
    for symbol in PUNCTUATION:
        if symbol in original:
            is_removed = has_thousands_separator or f"{symbol} " in original or f" {symbol}" in original
            text = text.replace(symbol, "" if is_removed else " ")
    words = PERIOD_PATTERN.sub("", text, count=MAX_REMOVED_PERIODS).lower().split()
    words = [word for word in words if word not in ARTICLES]
    return " ".join(DIGITS_BY_NUMBER_WORD.get(word) or CONTRACTION_BY_MISSPELLING.get(word, word) for word in words)


def normalise_text(text: str) -> str:
    """Return `text` in Unicode NFC form, case-folded and with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def normalise_vqa_free_text(answer: str) -> str:
    """Apply `normalise_vqa_answer`, but keep a number's minus sign, and never reduce an `answer` such as "A" to ""."""
    sign = "-" if NEGATIVE_NUMBER_PATTERN.match(strip_answer_whitespace(answer)) else ""
    return sign + (normalise_vqa_answer(answer) or normalise_text(answer).removesuffix("."))


def normalise_generic_free_text(answer: str) -> str:
    """Apply `normalise_text` to `answer`, remove a final "." or "!" and a leading article, and write 0-10 as digits."""
    # Non-VQA data has answers such as "A-", ">5" and "none", which `normalise_vqa_answer` would merge with others.
    words = normalise_text(answer).rstrip(".!").split() or normalise_text(answer).split()
    if len(words) > 1 and words[0] in ARTICLES:
        del words[0]
    return " ".join(str(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else word for word in words)


def has_ten_answers(answers: pa.ChunkedArray) -> bool:
    """Return whether at least half of the lists in `answers` have ten items, so that outliers change no scoring."""
    return bool(np.mean(pc.list_value_length(answers).to_numpy() == VQA_ANNOTATOR_COUNT) >= 0.5)


class StringCodebook(dict[str, int]):
    """Maps strings to consecutive integer codes, which it assigns on first lookup."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))

    def encode_column(self, column: pa.ChunkedArray, *normalisers: Callable[[str], str]) -> list[np.ndarray]:
        """Return one array per function in `normalisers`, with the code of each normalised string in `column`."""
        indices, texts = factorize_column(column)
        return [np.array([self[normalise(text)] for text in texts], np.int32)[indices] for normalise in normalisers]


@dataclass(frozen=True)
class AnnotatorVotes:
    """The annotators' answers to a list of questions, as integer codes in `codebook`."""

    # One entry per annotator's answer, in question order:
    question_indices: np.ndarray
    raw_answer_codes: np.ndarray
    normalised_answer_codes: np.ndarray

    codebook: StringCodebook
    has_ten_annotators: bool
    answer_normaliser: Callable[[str], str]

    # One entry per question:
    is_unanimous: np.ndarray  # whether all raw answers are equal
    uses_leave_one_out: np.ndarray
    full_score_vote_counts: np.ndarray  # the votes needed for a score of 1: 30% of all, rounded up, and at most 3

    @classmethod
    def from_answers(cls, answers: pa.ChunkedArray, normaliser: Callable[[str], str] | None = None) -> AnnotatorVotes:
        """Encode `answers`, one list per question. By default, VQA's rules apply only to data with ten annotators."""
        question_indices, texts = flatten_list_column(answers)
        answer_counts = np.bincount(question_indices, minlength=len(answers))
        is_vqa = has_ten_answers(answers)
        normaliser = normaliser or (normalise_vqa_answer if is_vqa else normalise_text)
        codebook = StringCodebook()
        raw_codes, codes = codebook.encode_column(texts, strip_answer_whitespace, normaliser)
        differs = (raw_codes[1:] != raw_codes[:-1]) & (question_indices[1:] == question_indices[:-1])
        is_unanimous = np.bincount(question_indices[1:][differs], minlength=len(answers)) == 0
        leave_one_out = is_vqa & (answer_counts >= MIN_LEAVE_ONE_OUT_ANSWERS)
        thresholds = np.minimum(3, (3 * answer_counts + 9) // 10)
        return cls(
            question_indices, raw_codes, codes, codebook, is_vqa, normaliser, is_unanimous, leave_one_out, thresholds
        )
