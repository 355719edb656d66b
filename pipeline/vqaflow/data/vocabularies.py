"""Maps text to indices: questions to tokens and word ids, and answers to labels and soft targets."""

import re
import unicodedata
from collections.abc import Container, Iterable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.data.answers import UNKNOWN_ANSWER, AnnotatorVotes
from vqaflow.data.questions import read_question_table
from vqaflow.errors import UserError
from vqaflow.io.parquet import build_list_column, factorize_column, flatten_list_column, write_table
from vqaflow.stages.data import AnswerVocabularyConfig, TokenizeStage
from vqaflow.stages.directories import TokenDirectory

SCORE_PER_VOTE = 0.3  # with ten annotators: 0.3, 0.6, 0.9, and 1 for four or more votes
PAD_TOKEN_ID, UNKNOWN_TOKEN_ID = 0, 1
SPECIAL_TOKENS = ["<pad>", "<unknown>"]
CURLY_TO_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# Thai, Japanese and Chinese put no spaces between words, so each character is a token.
UNSPACED_SCRIPT_PATTERN = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
MAX_QUESTION_CHARACTERS = 10_000  # far more than the largest text.max_tokens can use


def tokenize_questions(stage: TokenizeStage, output: TokenDirectory) -> None:
    """Write the first `stage.max_tokens` tokens of each question as strings, not as vocabulary ids."""
    table = read_question_table(stage.questions, "question_id", "question")
    indices, texts = factorize_column(table["question"])
    tokens = pa.array(tokenize_texts(texts, stage.max_tokens), pa.list_(pa.string())).take(indices)
    write_table(output.table, pa.table({"question_id": table["question_id"], "tokens": tokens}))


def tokenize_texts(texts: Iterable[str], max_tokens: int) -> list[list[str]]:
    """Return the first `max_tokens` words of each of `texts`, in lower case and without punctuation."""
    token_lists = []
    for text in texts:
        text = unicodedata.normalize("NFC", text[:MAX_QUESTION_CHARACTERS]).lower().translate(CURLY_TO_STRAIGHT_QUOTES)
        tokens = _load_tokenizer()(UNSPACED_SCRIPT_PATTERN.sub(r" \g<0> ", text))
        token_lists.append([token.text for token in tokens if not (token.is_punct or token.is_space)][:max_tokens])
    return token_lists


def count_training_words(tokens: pa.ChunkedArray, train_mask: np.ndarray) -> dict[str, int]:
    """Return every word in `tokens` with its count, possibly 0, in the rows that `train_mask` selects."""
    rows, flat_tokens = flatten_list_column(tokens)
    codes, words = factorize_column(flat_tokens)
    return dict(zip(words, np.bincount(codes[train_mask[rows]], minlength=len(words)).tolist(), strict=True))


def build_word_vocabulary(count_by_word: dict[str, int], glove_words: Container[str]) -> pa.Table:
    """Return a table of the special tokens and the words in `count_by_word` that occur in train or in `glove_words`."""
    words = SPECIAL_TOKENS + sorted(word for word, count in count_by_word.items() if count or word in glove_words)
    return pa.table({"word": words, "count": [count_by_word.get(word, 0) for word in words]})


def convert_tokens_to_ids(tokens: pa.ChunkedArray, vocabulary: pa.Table) -> pa.Array:
    # A question with only punctuation becomes one unknown token, because the models need at least one.
    unknown_token = pa.scalar([SPECIAL_TOKENS[UNKNOWN_TOKEN_ID]], tokens.type)
    tokens = pc.if_else(pc.equal(pc.list_value_length(tokens), 0), unknown_token, tokens)
    rows, flat_tokens = flatten_list_column(tokens)
    ids = pc.index_in(flat_tokens, vocabulary["word"].combine_chunks()).fill_null(UNKNOWN_TOKEN_ID)
    return build_list_column(rows, ids.to_numpy(), len(tokens))


def select_answer_codes(
    votes: AnnotatorVotes, main_codes: np.ndarray, count_mask: np.ndarray, config: AnswerVocabularyConfig
) -> list[int]:
    """Return the codes of the answers that `config` selects by count in `main_codes[count_mask]`, sorted by text."""
    texts = list(votes.codebook)
    counts = np.bincount(main_codes[count_mask], minlength=len(texts))
    counts[[code for code, text in enumerate(texts) if text == UNKNOWN_ANSWER]] = 0
    codes = sorted(np.flatnonzero(counts).tolist(), key=lambda code: (-counts[code], texts[code]))
    if config.kind == "yes_no":
        codes = [code for code in codes if texts[code] in ("yes", "no")]
    elif config.kind == "top":
        codes = codes[: config.top]
    else:
        codes = [code for code in codes if counts[code] >= config.min_count]
    if len(codes) < 2:
        raise UserError(
            f"The {count_mask.sum():,} training questions give a vocabulary of fewer than two answers. "
            "Lower answers.min_count, or change answers.kind."
        )
    return sorted(codes, key=texts.__getitem__)


def build_answer_vocabulary(
    votes: AnnotatorVotes, vocabulary_codes: list[int], main_codes: np.ndarray, train_mask: np.ndarray
) -> pa.Table:
    """Return a table with the normalised text, output spelling and training count of each of `vocabulary_codes`."""
    texts, spelling_codes = list(votes.codebook), _select_answer_spellings(votes, train_mask)
    answers = [texts[code] for code in vocabulary_codes]
    spellings = [texts[spelling_codes.get(code, code)] for code in vocabulary_codes]
    counts = np.bincount(main_codes[train_mask], minlength=len(texts))[vocabulary_codes]
    return pa.table({"answer": answers, "spelling": spellings, "count": counts})


def build_soft_targets(
    votes: AnnotatorVotes, vocabulary_codes: list[int], main_codes: np.ndarray | None
) -> dict[str, pa.Array]:
    """Return each question's labels (indices into `vocabulary_codes`), scores and vote counts, most voted first.

    If `main_codes` is not None, a question's only label is its main answer.
    """
    question_count, label_count = len(votes.is_unanimous), len(vocabulary_codes)
    label_by_code = np.full(len(votes.codebook), -1)
    label_by_code[vocabulary_codes] = np.arange(label_count)
    if main_codes is None:
        rows, labels = votes.question_indices, label_by_code[votes.normalised_answer_codes]
        scores_per_vote = np.where(votes.uses_leave_one_out, SCORE_PER_VOTE, 1 / votes.full_score_vote_counts)
    else:
        rows, labels = np.arange(question_count), label_by_code[main_codes]
        scores_per_vote = np.ones(question_count)
    keys, counts = np.unique((rows * label_count + labels)[labels >= 0], return_counts=True)
    order = np.lexsort((-counts, keys // label_count))
    (rows, labels), counts = np.divmod(keys[order], label_count), counts[order]
    scores = np.minimum(1, scores_per_vote[rows] * counts)
    columns = {"labels": labels.astype("i"), "scores": scores.astype("f"), "votes": counts.astype("f")}
    return {name: build_list_column(rows, values, question_count) for name, values in columns.items()}


def check_finite_probabilities(probabilities: np.ndarray) -> None:
    """Raise a UserError if `probabilities` (questions × answers) is not finite. argmax would silently accept NaN."""
    if count := int((~np.isfinite(probabilities)).any(1).sum()):
        raise UserError(
            f"The model's outputs are NaN for {count:,} of {len(probabilities):,} questions, so it is not scored. "
            "Check what it does in eval mode, lower training.learning_rate or try training.precision: float32."
        )


def _select_answer_spellings(votes: AnnotatorVotes, train_mask: np.ndarray) -> dict[int, int]:
    """Map each normalised answer code to the raw code with the most unanimous votes, then the most votes, in train."""
    # If the annotators are unanimous, the evaluator accepts only their spelling ("t-shirt", not "t shirt").
    vote_mask = train_mask[votes.question_indices]
    raw_codes = votes.raw_answer_codes[vote_mask]
    unique_codes, first_indices, counts = np.unique(raw_codes, return_index=True, return_counts=True)
    unanimous_counts = np.bincount(raw_codes, votes.is_unanimous[votes.question_indices[vote_mask]])[unique_codes]
    order = np.lexsort((-first_indices, counts, unanimous_counts))  # ascending, so dict() keeps the best spelling
    normalised_codes = votes.normalised_answer_codes[vote_mask][first_indices]
    return dict(zip(normalised_codes[order].tolist(), unique_codes[order].tolist(), strict=True))


@cache
def _load_tokenizer() -> Any:
    import spacy  # imported lazily, because only tokenization needs it

    return spacy.blank("en").tokenizer
