"""Tests of tokenization, vocabularies, splits and generated scenes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vqaflow.data import changing_priors, splits, vocabularies
from vqaflow.data.file_names import get_annotation_file_names, get_question_file_names
from vqaflow.data.questions import read_question_table, write_question_table
from vqaflow.data.sources import scenes
from vqaflow.data.vocabularies import UNKNOWN_TOKEN_ID
from vqaflow.errors import UserError
from vqaflow.io.parquet import read_table
from vqaflow.stages.data import AnswerVocabularyConfig, ReadVqaStage, SplitStage
from vqaflow.stages.directories import QuestionDirectory, SceneDirectory, SplitAssignmentDirectory

from tests.support import studies
from tests.support.vqa_files import create_column, create_votes

# The question count by (answer type, question type, answer).
GROUP_SIZES = st.dictionaries(
    st.tuples(st.sampled_from("xy"), st.integers(0, 4), st.integers(0, 9)), st.integers(1, 40), min_size=1
)


def test_tokens_are_lower_case_words_without_punctuation():
    texts = ["What\u2019s the man's T-shirt,  red/blue?", "a b c d e f g h i j k", "?", "猫在哪里。"]
    assert vocabularies.tokenize_texts(texts, 9) == [
        ["what", "'s", "the", "man", "'s", "t", "shirt", "red", "blue"],
        list("abcdefghi"),
        [],
        list("猫在哪里"),
    ]


def test_word_vocabulary_has_training_words_and_other_words_with_glove_vector():
    tokens = create_column([["a", "cat"], ["a", "dog", "emu"], []])
    word_counts = vocabularies.count_training_words(tokens, np.array([True, False, False]))
    vocabulary = vocabularies.build_word_vocabulary(word_counts, {"dog", "fox"})
    assert vocabulary["word"].to_pylist() == ["<pad>", "<unknown>", "a", "cat", "dog"]
    word_ids = vocabularies.convert_tokens_to_ids(tokens, vocabulary)
    assert word_ids.to_pylist() == [[2, 3], [2, 4, UNKNOWN_TOKEN_ID], [UNKNOWN_TOKEN_ID]]


def test_soft_targets_follow_votes_and_vocabulary_prefers_unanimous_spelling():
    mixed_answers = ["2"] * 3 + ["Two"] + ["t shirt"] * 2 + ["hat"] * 4
    votes = create_votes(["t-shirt"] * 10, *[["t shirt"] * 9 + ["two"]] * 2, mixed_answers)
    main_answers = create_column(["t-shirt", "t shirt", "t shirt", "2"])
    (main_codes,) = votes.codebook.encode_column(main_answers, votes.answer_normaliser)
    train_mask = np.ones(4, bool)
    config = AnswerVocabularyConfig(kind="counted", min_count=1, top=0, single_label=False)
    codes = vocabularies.select_answer_codes(votes, main_codes, train_mask, config)
    assert vocabularies.build_answer_vocabulary(votes, codes, main_codes, train_mask).to_pydict() == {
        "answer": ["2", "t shirt"],
        "spelling": ["2", "t-shirt"],
        "count": [1, 3],
    }
    targets = vocabularies.build_soft_targets(votes, codes, None)
    assert targets["labels"].to_pylist() == [[1], [1, 0], [1, 0], [0, 1]]
    assert targets["scores"].flatten().to_pylist() == pytest.approx([1, 1, 0.3, 1, 0.3, 1, 0.6])
    assert vocabularies.build_soft_targets(votes, codes, main_codes)["labels"].to_pylist() == [[1], [1], [1], [0]]


def test_answer_settings_determine_vocabulary_and_examples(scene_files, tmp_path):
    def encode_examples(**settings):
        plan = studies.Plan(studies.create_config(scene_files, tmp_path, {"answers": settings, "tables": {"main": {}}}))
        directory = studies.get_only_run(plan).examples
        studies.compute_results(plan, plan.store_state.list_pending_results([plan.graph[directory]]))
        return read_table(directory.table).to_pandas(), read_table(directory.answers).to_pandas()

    examples, vocabulary = encode_examples(min_count=12)
    _, customary_vocabulary = encode_examples(kind="customary", min_count=12)
    assert set(vocabulary.answer) < set(customary_vocabulary.answer)
    assert len(examples) == 270
    examples, vocabulary = encode_examples(kind="yes_no")
    assert (list(vocabulary.answer), len(examples), set(examples.question_type)) == (["no", "yes"], 90, {"is there a"})
    examples, vocabulary = encode_examples(kind="top", top=3, single_label=True)
    assert list(vocabulary.answer) == ["1", "red", "yes"]
    assert {tuple(scores) for scores in examples.scores} == {(1,)}


def build_grouped_questions(group_sizes):
    rows = []
    for (answer_type, question_type, answer), size in group_sizes.items():
        row = {"question_type": f"what {answer_type} {question_type}", "answer": f"a{answer}"}
        rows += [row | {"answer_type": answer_type}] * size
    return pa.Table.from_pylist(rows)


@given(GROUP_SIZES, st.integers(0, 99))
def test_changing_priors_assigns_each_group_to_one_split(group_sizes, seed):
    table = build_grouped_questions(group_sizes)
    frame = table.to_pandas().assign(is_test=changing_priors.select_test_rows(table, seed))
    assert frame.groupby(["question_type", "answer"]).is_test.nunique().max() == 1
    for _, rows in frame.groupby("answer_type"):
        max_group_size = rows.groupby(["question_type", "answer"]).size().max()
        assert rows.is_test.sum() <= len(rows) / 3 + max(max_group_size / 2, 0.01 * len(rows))
    assert (frame.is_test == changing_priors.select_test_rows(table, seed)).all()


def test_changing_priors_on_vqa_v2_selects_a_third_and_train_covers_test_answers(real_data, tmp_path):
    split_names, directory = ["train", "val"], QuestionDirectory(tmp_path)
    questions, annotations = (
        [studies.create_source(real_data / "vqa2-text" / get_file_names(split)[0]) for split in split_names]
        for get_file_names in (get_question_file_names, get_annotation_file_names)
    )
    studies.run_stage(ReadVqaStage(parts=split_names, questions=questions, annotations=annotations), directory)
    table = read_question_table(directory, "question_type", "answer_type", "answer")
    test_masks = [changing_priors.select_test_rows(table, seed) for seed in range(3)]
    assert not np.array_equal(test_masks[0], test_masks[1])
    for test_mask in test_masks:
        frame = table.to_pandas().assign(is_test=test_mask)
        assert frame.groupby("answer_type").is_test.mean().tolist() == pytest.approx([1 / 3] * 3, abs=0.03)
        assert frame[frame.is_test].answer.isin(frame[~frame.is_test].answer).mean() > 0.85


@given(st.lists(st.booleans(), min_size=1), st.floats(0, 0.5), st.tuples(st.floats(0.01, 1), st.floats(0.01, 1)))
def test_training_fractions_are_nested_and_exclude_holdout(is_test, holdout_fraction, fractions):
    initial_splits = np.where(is_test, "test", "train").astype(object)
    split_names, ranks = splits.assign_holdout_and_ranks(initial_splits, holdout_fraction, seed=0)
    smaller_mask, larger_mask = (splits.select_training_fraction(ranks, fraction) for fraction in sorted(fractions))
    assert (smaller_mask <= larger_mask).all()
    assert (splits.select_training_fraction(ranks, 1) == (split_names == "train")).all()
    assert (split_names == "test").tolist() == is_test


def run_plain_split(directory, source_splits):
    """Split one question per item of `source_splits`, about ten images, and return each one's image and split."""
    ids = [str(index) for index in range(len(source_splits))]
    image_ids = [question_id[-1] for question_id in ids]
    columns = dict.fromkeys(["question_id", "question_type", "answer_type", "answer"], ids)
    questions, output = QuestionDirectory(directory), SplitAssignmentDirectory(directory)
    write_question_table(questions, pa.table(columns | {"image_id": image_ids, "part": source_splits}))
    studies.run_stage(SplitStage(questions=questions, kind="plain", seed=0, holdout=0.1), output)
    return pd.DataFrame({"image": image_ids, "split": read_table(output.table)["split"]})


def test_data_without_split_is_split_by_image(tmp_path):
    frame = run_plain_split(tmp_path, [""] * 100)
    assert frame.split.value_counts().to_dict() == {"train": 72, "test": 20, "holdout": 8}
    assert not set(frame.image[frame.split == "test"]) & set(frame.image[frame.split != "test"])


def test_empty_test_split_is_rejected(tmp_path):
    with pytest.raises(UserError, match="leaves no test question"):
        run_plain_split(tmp_path, ["train"] * 10)


def test_seed_determines_scene_files(scene_files, tmp_path):
    for seed, is_equal in ((0, True), (1, False)):
        scenes.write_scene_dataset(SceneDirectory(tmp_path), 90, seed)
        for path in tmp_path.iterdir():
            assert (path.read_bytes() == (scene_files / path.name).read_bytes()) == is_equal, path


@given(st.integers(0, 10**6), st.booleans())
def test_scene_answers_match_scene_objects(seed, has_shifted_priors):
    objects, (colour, count, presence) = scenes.generate_scene(np.random.default_rng(seed), has_shifted_priors)
    assert len({obj.cell_index for obj in objects}) == len(objects)
    assert [obj.colour for obj in objects if obj.shape in colour.text] == [colour.answer]
    assert sum(obj.shape in count.text for obj in objects) == int(count.answer)
    assert any(f"{obj.colour} {obj.shape}" in presence.text for obj in objects) == (presence.answer == "yes")
