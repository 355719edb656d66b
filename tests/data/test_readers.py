"""Tests that variants of a file parse identically, and that an invalid file gives an error that names the cause."""

import csv
import gzip
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vqaflow.data.examples import read_glove_vectors
from vqaflow.data.ids import ImageIdIndex, parse_image_id
from vqaflow.data.questions import read_question_table
from vqaflow.data.sources import table_files
from vqaflow.data.sources.importing import read_user_questions
from vqaflow.data.sources.question_files import QuestionFileReader
from vqaflow.errors import UserError
from vqaflow.features.hints import read_hints
from vqaflow.io.archives import load_pickled_dict
from vqaflow.stages.data import ReadUnansweredStage, ReadVqaStage
from vqaflow.stages.directories import QuestionDirectory

from tests.support import studies
from tests.support.vqa_files import create_annotation, save_file, save_json, save_zip

VQA_QUESTIONS = [
    {"question_id": 10, "image_id": 1, "question": "Où est le café?"},
    {"question_id": 9, "image_id": 2, "question": "Why?"},
]
CSV_TEXT = 'image,question,answer\na.png,"Is it red, or not?",None\nb,Où?,007\n3.jpg,什么,NA\nb,How many?,2\n'
GLOVE_TEXT = "the 1 2\nat home 9 9\nat 3 4\n2 5 6\n"
CELL_CHARACTERS = st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('",;\t\n')
CELL_TEXTS = st.text(CELL_CHARACTERS, min_size=1).map(str.strip).filter(bool)


def read_vqa_rows(path):
    output = QuestionDirectory(path.parent)
    studies.run_stage(ReadUnansweredStage(part="test", member="", questions=studies.create_source(path)), output)
    return read_question_table(output, "question_id", "image_id", "question").to_pylist()


def read_user_rows(path, **column_by_role):
    return read_user_questions({"": [path]}, QuestionFileReader(column_by_role)).to_pylist()


def test_vqa_question_file_variants_give_same_table(tmp_path):
    expected = read_vqa_rows(save_json(tmp_path / "q.json", VQA_QUESTIONS))
    text = json.dumps(VQA_QUESTIONS, ensure_ascii=False)
    with_string_ids = [
        record | {"question_id": str(record["question_id"]), "image_id": f"{record['image_id']:012}"}
        for record in VQA_QUESTIONS
    ]
    with_float_ids = [record | {"question_id": float(record["question_id"])} for record in VQA_QUESTIONS]
    zip_members = {"d/x_questions.json": text, "__MACOSX/d/._x_questions.json": "?", "LICENSE": "?"}
    for path in [
        save_json(tmp_path / "wrapped.json", {"info": {}, "questions": VQA_QUESTIONS}),
        save_json(tmp_path / "strings.json", with_string_ids),
        save_json(tmp_path / "floats.json", with_float_ids),
        save_file(tmp_path / "bom.json", "\ufeff" + text.replace(", ", ",\r\n")),
        save_file(tmp_path / "q.json.gz", gzip.compress(text.encode())),
        save_zip(tmp_path / "q.zip", zip_members),
    ]:
        assert read_vqa_rows(path) == expected, path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(VQA_QUESTIONS * 2), "repeated question ids: 10, 9"),
        (json.dumps([VQA_QUESTIONS[0] | {"question": " "}]), "record 1: the question is empty"),
        (json.dumps([VQA_QUESTIONS[0], {"question_id": 3}]), "record 2: the image is empty"),
        (json.dumps({"annotations": []}), "has no records"),
        (json.dumps(VQA_QUESTIONS)[:-9], "cannot be read as JSON.*column 124"),
        ("[]", "has no records"),
        ('{"info": ' + "[" * 100_000, "cannot be read"),
        (json.dumps(VQA_QUESTIONS).encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_vqa_question_file_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"q\.json.*{message}"):
        read_vqa_rows(save_file(tmp_path / "q.json", content))


def test_file_over_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_TABLE_FILE_BYTES", 20)
    with pytest.raises(UserError, match="is larger than"):
        read_vqa_rows(save_json(tmp_path / "q.json", VQA_QUESTIONS))


def test_annotations_are_joined_by_id_and_must_have_same_ids(tmp_path):
    questions = studies.create_source(save_json(tmp_path / "q.json", VQA_QUESTIONS))
    records = [create_annotation(9, ["nine"] * 10), create_annotation(10, ["ten"] * 10)]
    annotations = studies.create_source(save_json(tmp_path / "a.json", records))
    stage = ReadVqaStage(parts=["train"], questions=[questions], annotations=[annotations])
    studies.run_stage(stage, output := QuestionDirectory(tmp_path))
    expected = {"question": ["Why?", "Où est le café?"], "answer": ["nine", "ten"]}
    assert read_question_table(output, "question", "answer").to_pydict() == expected
    save_json(annotations.path, [create_annotation(1, ["x"] * 10)])
    with pytest.raises(UserError, match=r"a\.json does not answer.*Missing question ids: 10, 9.*same split"):
        studies.run_stage(stage, output)


def test_user_answers_stay_strings_and_types_are_inferred(tmp_path):
    rows = read_user_rows(save_file(tmp_path / "t.csv", CSV_TEXT))
    assert [row["answers"] for row in rows] == [["None"], ["007"], ["NA"], ["2"]]
    assert [row["image_id"] for row in rows] == ["a", "b", "3", "b"]
    assert (rows[3]["question_type"], rows[3]["answer_type"]) == ("how many?", "number")
    assert rows[0]["answer_type"] == "other"


def test_user_table_variants_give_same_table(tmp_path):
    def replace_delimiter(delimiter):
        return "\n".join(delimiter.join(row) for row in csv.reader(io.StringIO(CSV_TEXT)))

    expected = read_user_rows(save_file(tmp_path / "t.csv", CSV_TEXT))
    records = list(csv.DictReader(io.StringIO(CSV_TEXT)))
    for content in [
        "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
        replace_delimiter(";"),
        replace_delimiter("\t"),
        "sep=;\n" + replace_delimiter(";"),
        CSV_TEXT.replace("image,question,answer", ' Image , "QUESTION",Answer '),
        "My study, exported today\n\n" + CSV_TEXT.replace("\nb,O", "\n,,\n\nb,O") + ",,\n",
        CSV_TEXT.replace("\n", ",\n"),
        json.dumps(records),
        json.dumps({"name": "x", "data": records}),
        json.dumps(records).replace('"2"', "2"),
        "\n\n".join(map(json.dumps, records)),
    ]:
        assert read_user_rows(save_file(tmp_path / "v.txt", content)) == expected, content
    path = save_file(tmp_path / "v.csv", CSV_TEXT.replace("image,", "Scan No,"))
    assert read_user_rows(path, image="scan no") == expected


@pytest.mark.parametrize("cell", ["red|dark red", "['red', 'dark red']", '["red", "dark red"]'])
def test_cell_with_several_answers_is_split(tmp_path, cell):
    (row,) = read_user_rows(save_file(tmp_path / "t.tsv", f"image\tquestion\tanswers\na\tWhat?\t{cell}"))
    assert row["answers"] == ["red", "dark red"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("photo,question,answer\na,b,c", "no image or image_name column, only photo, question, answer.*data.columns"),
        ("image,question,answer\na,,c", "line 2: the question is empty"),
        ("image,question,answer\na,Red, or not?,c", "line 2 has more cells than the header"),
        ('image,question,answer\na,b,"c\nd,e,f\n', "unclosed quote"),
        ("id,image,question,answer\n1,a,b,c\n1,a,b,d", "repeated question ids: 1"),
        ("image,question,answer,split\na,b,c,trian", "line 2: the split is 'trian'"),
        ("image,question,answer,split\na,b,c,train\na,b,c,", "line 3: the split is ''"),
        ("image,question,answer\n", "has no records"),
        ('[{"image": "a", "question": "b", "answer": "c"}, 4]', "record 2 should be an object"),
        ("[" * 100_000, "cannot be read as JSON"),
        ("image,question,answer\na,Où?,c".encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_user_table_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"t\.csv.*{message}"):
        read_user_rows(save_file(tmp_path / "t.csv", content))


@given(rows=st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_csv_round_trip_preserves_any_text(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([("image", "question", "answer"), *(("a", *row) for row in rows)])
    assert [(row["question"], row["answer"]) for row in read_user_rows(path)] == rows


def test_image_lookup_ignores_leading_directories_unless_ambiguous():
    assert parse_image_id("val2014/COCO_val2014_000000000042.jpg") == parse_image_id(42) == "42"
    assert parse_image_id("scan.v2") == "scan.v2"
    assert ImageIdIndex(["1", "2"]).find_indices(["train/1", "test/1", "train/2", "train/2"]) == [-1, -1, 1, 1]
    index = ImageIdIndex(["a/x", "a/y", "b/y", "z"])
    assert index.find_indices(["x", "a/y", "y", "images/z", "b/y", "c/y"]) == [0, 1, -1, 3, 2, -1]


@pytest.mark.parametrize(
    "content",
    [GLOVE_TEXT, "\ufeff" + GLOVE_TEXT.replace("\n", " \r\n\r\n"), "2 2\n" + GLOVE_TEXT, GLOVE_TEXT.replace(" ", "\t")],
)
def test_glove_file_variants_give_same_vectors(tmp_path, content):
    text_path = save_file(tmp_path / "g.txt", content)
    zip_path = save_zip(tmp_path / "g.zip", {"g.2d.txt": content, "g.50d.txt": "the 0"})
    for path in (text_path, zip_path):
        vectors = read_glove_vectors(path, {"the", "at", "2", "absent"}, 2)
        assert {word: vector.tolist() for word, vector in vectors.items()} == {"the": [1, 2], "at": [3, 4], "2": [5, 6]}


def test_glove_file_with_wrong_width_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"g\.txt, line 1.*3 numbers.*word_width"):
        read_glove_vectors(save_file(tmp_path / "g.txt", GLOVE_TEXT), {"the"}, 3)


def test_published_glove_file_is_parsed(real_data):
    vectors = read_glove_vectors(real_data / "formats/glove.6B.300d.sample.txt.gz", {"the"}, 300)
    assert vectors["the"][0] == pytest.approx(0.04656)


def test_hints_are_read_from_json_csv_and_pickle(tmp_path):
    record = {"question_id": 7, "boxes": [[0, 0, 0.5, 0.5]], "weights": [2]}
    json_path = save_json(tmp_path / "h.json", [record])
    csv_path = save_file(tmp_path / "h.csv", "Hints\nQuestion ID;Boxes;Weights\n007;[[0, 0, 0.5, 0.5]];2\n")
    for hint in (read_hints(json_path)["7"], read_hints(csv_path)["007"]):
        assert (hint.boxes.tolist(), hint.weights.tolist()) == (record["boxes"], [2])
    assert read_hints(save_file(tmp_path / "h.pkl", pickle.dumps({7: np.ones(36)}, 2)))["7"].shape == (36,)
    with pytest.raises(UserError, match=r"record 1: boxes.*from 0 to 1"):
        read_hints(save_json(json_path, [record | {"boxes": [[0, 0, 320, 240]]}]))


def test_pickle_that_calls_function_is_rejected_without_executing_it(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    with pytest.raises(UserError, match="would run"):
        load_pickled_dict(save_file(tmp_path / "p.pkl", pickle.dumps({1: FileCreator()})))
    assert not (tmp_path / "created").exists()
