"""The encode stage: builds the word and answer vocabularies, and encodes each question as word ids and targets."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa

from vqaflow.data import vocabularies
from vqaflow.data.answers import AnnotatorVotes
from vqaflow.data.questions import read_question_table
from vqaflow.data.splits import select_training_fraction
from vqaflow.errors import UserError
from vqaflow.io.archives import open_text
from vqaflow.io.parquet import read_table, write_table
from vqaflow.stages.data import EncodeStage
from vqaflow.stages.directories import ExampleDirectory


def encode_examples(stage: EncodeStage, output: ExampleDirectory) -> None:
    """Write the vocabularies and the encoded questions to `output`, with only `stage.fraction` of train."""
    questions = read_question_table(stage.questions, "question_id", "image_id", "question_type", "answer", "answers")
    tokens = read_table(stage.tokens.table)["tokens"]
    splits, config = read_table(stage.split.table), stage.answers
    ranks = splits["rank"].to_numpy()
    is_train = ranks >= 0

    # The answer vocabulary ignores `stage.fraction`, so that every fraction has the same task.
    votes = AnnotatorVotes.from_answers(questions["answers"])
    (main_codes,) = votes.codebook.encode_column(questions["answer"], votes.answer_normaliser)
    is_counted = np.ones(len(questions), bool) if config.kind == "customary" else is_train
    vocabulary_codes = vocabularies.select_answer_codes(votes, main_codes, is_counted, config)
    answers = vocabularies.build_answer_vocabulary(votes, vocabulary_codes, main_codes, is_train)
    is_included = np.isin(main_codes, vocabulary_codes) | (config.kind not in ("top", "yes_no"))
    is_in_fraction = select_training_fraction(ranks, stage.fraction) & is_included

    word_counts = vocabularies.count_training_words(tokens, is_in_fraction)
    vectors = {}
    if stage.glove:
        vectors = read_glove_vectors(stage.glove.path, {*word_counts, *answers["answer"].to_pylist()}, stage.word_width)
    words = vocabularies.build_word_vocabulary(word_counts, vectors)
    if stage.glove:
        words = _append_vector_column(words, "word", vectors)
        answers = _append_vector_column(answers, "answer", vectors)

    columns = {name: questions[name] for name in ("question_id", "image_id", "question_type")}
    columns |= {"split": splits["split"], "words": vocabularies.convert_tokens_to_ids(tokens, words)}
    columns |= vocabularies.build_soft_targets(votes, vocabulary_codes, main_codes if config.single_label else None)
    write_table(output.table, pa.table(columns).take(np.flatnonzero(is_in_fraction | (is_included & ~is_train))))
    write_table(output.words, words)
    write_table(output.answers, answers)


def read_glove_vectors(path: Path, words: Collection[str], width: int) -> dict[str, np.ndarray]:
    """Return the vector, of length `width`, of each of `words` that occurs in the GloVe text file at `path`."""
    vectors: dict[str, np.ndarray] = {}
    with open_text(path, f"*{width}d*.txt") as file:
        for line_number, line in enumerate(file, 1):
            word = "".join(line.split(maxsplit=1)[:1])
            if word not in words or word in vectors:
                continue
            fields = line.split()[1:]
            if line_number == 1 and fields == [str(width)]:
                continue  # word2vec's header: the word count and the width
            if len(fields) > width and _parse_finite_floats(fields[:1]) is None:
                continue  # a token that contains a space, such as "at name@domain.com"
            if (vector := _parse_finite_floats(fields)) is None or len(vector) != width:
                raise UserError(
                    f"{path}, line {line_number}: {word!r} should be followed by {width} numbers, not by {len(fields)} "
                    f"values starting with {' '.join(fields[:2])!r}. Check the file and text.word_width."
                )
            vectors[word] = vector
    if not vectors:
        raise UserError(f"{path} has none of the questions' words. Each line should be a word and its vector.")
    return vectors


def _append_vector_column(vocabulary: pa.Table, key_column: str, vectors: dict[str, np.ndarray]) -> pa.Table:
    """Add a column with the entry of `vectors` for each value in `key_column`, or zeros if there is none."""
    zeros = np.zeros_like(next(iter(vectors.values())))
    values = np.concatenate([vectors.get(word, zeros) for word in vocabulary[key_column].to_pylist()])
    return vocabulary.append_column("vector", pa.FixedSizeListArray.from_arrays(values, len(zeros)))


def _parse_finite_floats(fields: list[str]) -> np.ndarray | None:
    try:
        values = np.array(fields, np.float32)
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None
