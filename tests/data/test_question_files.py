"""Tests that read the same three questions in each format that datasets are published in."""

import base64
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image
from vqaflow import cli
from vqaflow.data.sources.importing import read_user_questions
from vqaflow.data.sources.question_files import QuestionFileReader
from vqaflow.errors import UserError

from tests.support import studies
from tests.support.vqa_files import save_file, save_json, save_zip

ANSWER_LISTS = [["red"] * 8 + ["dark, red"] * 2, ["no"] * 10, ["0"] * 7 + ["it's 1"] * 3]
QUESTIONS = pd.DataFrame(
    {"question_id": [7, 8, 9], "image": ["a", "b", "c"], "question": ["What color?", "Is it?", "How many?"]}
).assign(answers=ANSWER_LISTS)


def read_rows(*paths):
    return read_user_questions({"": list(paths)}, QuestionFileReader()).to_pylist()


def build_records(table=QUESTIONS, **column_overrides):
    return table.assign(**column_overrides).to_dict("records")


def build_png(grey_level):
    Image.new("L", (40, 40), grey_level).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_each_format(directory):
    """Write QUESTIONS to `directory` in each format, and yield the list of paths for that format."""
    QUESTIONS.to_parquet(directory / "q.parquet")
    yield [directory / "q.parquet"]
    pd.read_parquet(directory / "q.parquet").to_csv(directory / "numpy.csv")  # ['red' 'red' ...]
    yield [directory / "numpy.csv"]
    QUESTIONS.rename(columns={"answers": "answer"}).to_csv(directory / "singular.tsv", sep="\t", index=False)
    yield [directory / "singular.tsv"]
    QUESTIONS.to_excel(directory / "q.xlsx", startrow=2)
    yield [directory / "q.xlsx"]
    yield [save_json(directory / "lists.json", build_records(question=[[text] for text in QUESTIONS.question]))]
    record_by_id = QUESTIONS.rename(columns={"image": "imageId"}).set_index("question_id").to_dict("index")
    yield [save_json(directory / "keyed.json", record_by_id)]

    scores = [{"red": 1, "dark, red": 0.6}, {"no": 1}, {"0": 1, "it's 1": 0.9}]
    lxmert_table = QUESTIONS.drop(columns="answers").rename(columns={"image": "img_id", "question": "sent"})
    yield [save_json(directory / "lxmert.json", build_records(lxmert_table, label=scores))]
    albef_records = build_records(answers=list(map(list, scores)), weight=[[0.8, 0.2], [1], [0.7, 0.3]])
    yield [save_json(directory / "albef.json", albef_records)]
    numpy_reprs = [repr(list(np.array(answers))) for answers in ANSWER_LISTS]
    yield [save_json(directory / "numpy2.json", build_records(answers=numpy_reprs))]
    yield [save_json(directory / "semicolons.json", build_records(answers=list(map(";".join, ANSWER_LISTS))))]

    answer_objects = [[{"answer": answer} for answer in answers] for answers in ANSWER_LISTS]
    annotation_records = build_records(QUESTIONS[["question_id"]], answers=answer_objects)[::-1]
    questions = save_json(directory / "one.json", {"questions": build_records(QUESTIONS.drop(columns="answers"))})
    annotations = save_json(directory / "other.json", {"annotations": annotation_records})
    yield [questions, annotations]
    yield [save_zip(directory / "both.zip", {"Ques.json": questions.read_text(), "Ans.json": annotations.read_text()})]
    records = build_records()
    yield [save_json(directory / "first.json", records[:1]), save_json(directory / "rest.json", records[1:])]


def test_all_formats_give_same_table(tmp_path):
    expected = read_rows(save_json(tmp_path / "expected.json", build_records()))
    assert [row["answers"] for row in expected] == ANSWER_LISTS
    for paths in write_each_format(tmp_path):
        assert read_rows(*paths) == expected, paths


@pytest.mark.parametrize(
    ("column_overrides", "message"),
    [
        ({"question": [["A?", "B?"]] * 3}, "record 1: question should be one string"),
        ({"answers": "['a' 'b' ... 'j']"}, "record 1: answers looks like a list"),
        ({"answers": [{"red": 0.15}] * 3}, "scores that no ten answers give"),
        ({"answers": None}, "the answer is empty, as in 3 of 3"),
        ({"answers": [1, 2, 1], "choices": [["a", "b"]] * 3}, "not counted from 0"),
        ({"Question": "Another?"}, "two fields named question"),
    ],
)
def test_ambiguous_records_are_rejected(tmp_path, column_overrides, message):
    with pytest.raises(UserError, match=rf"q\.json.*{message}"):
        read_rows(save_json(tmp_path / "q.json", build_records(**column_overrides)))


def test_null_answer_is_skipped_with_warning_and_zero_is_retained(tmp_path, caplog):
    content = "\n".join(map(json.dumps, build_records(answers=["red", None, 0])))
    assert [row["answer"] for row in read_rows(save_file(tmp_path / "q.jsonl", content))] == ["red", "0"]
    assert "q.jsonl, record 2" in caplog.text


def test_class_or_choice_index_is_resolved_to_its_text(tmp_path):
    metadata = {"info": {"features": {"answers": {"_type": "ClassLabel", "names": ["no", "yes"]}}}}
    table = pa.Table.from_pylist(build_records(answers=[1, 0, 1]), metadata={"huggingface": json.dumps(metadata)})
    pq.write_table(table, tmp_path / "q.parquet")
    save_json(tmp_path / "q.json", build_records(answers=[1, 0, 1], choices=[["no", "yes"]] * 3))
    for name in ("q.parquet", "q.json"):
        assert [row["answer"] for row in read_rows(tmp_path / name)] == ["yes", "no", "yes"]


def test_rows_merged_by_stray_quotes_are_rejected(tmp_path):
    content = 'image\tquestion\tanswer\na\t"Stop is where?\tleft\nb\tWhy?\tso\nc\tIs it 12"\tno\n'
    with pytest.raises(UserError, match=r"q\.tsv, line 4.*3 rows.*unclosed quote"):
        read_rows(save_file(tmp_path / "q.tsv", content))


def test_imageclef_format_requires_header(tmp_path):
    line = "a|What color?|red#green\n"
    with pytest.raises(UserError, match="no header line, add one"):
        read_rows(save_file(tmp_path / "q.txt", line))
    assert read_rows(save_file(tmp_path / "q.txt", f"image|question|answer\n{line}"))[0]["answers"] == ["red", "green"]


def test_question_type_of_unspaced_script_is_first_two_characters(tmp_path):
    rows = read_rows(save_json(tmp_path / "q.json", build_records(question=["有几只猫", "有几个人", "有几辆车"])))
    assert {row["question_type"] for row in rows} == {"有 几"}


def run_init(directory, *options):
    """Run `vqaflow init` with `options` in `directory`, and return the `data` block of the config that it writes."""
    cli.main(["init", str(directory / "s"), *map(str, options)])
    return yaml.safe_load((directory / "s/config/config.yaml").read_text())["data"]


def test_init_detects_splits_annotation_files_and_image_column(tmp_path):
    images = save_zip(tmp_path / "images.zip", {f"{name}.png": build_png(0) for name in "abc"})
    questions = QUESTIONS.drop(columns="answers").rename(columns={"image": "image_id"}).assign(img_name="absent")
    annotations = QUESTIONS[["question_id", "answers"]]
    for split, rows in {"train": slice(2), "test": slice(2, 3)}.items():
        save_json(tmp_path / f"my_{split}_questions.json", build_records(questions[rows]))
        save_json(tmp_path / f"my_{split}_annotations.json", build_records(annotations[rows]))
    data = run_init(tmp_path, "--questions", *tmp_path.glob("*_questions.json"), "--images", images)
    assert data["columns"] == {"image": "image_id"}
    plan = studies.run_study(studies.create_config(tmp_path, tmp_path, {"data": data, "split.holdout": 0}))
    assert "2 trained on and 1 scored" in plan.format_summary()


@pytest.mark.parametrize("file_name", ["q.parquet", "q.tsv"])
def test_study_runs_on_images_embedded_in_table(tmp_path, file_name):
    path, images = tmp_path / file_name, [build_png(grey_level) for grey_level in (0, 100, 200)]
    if file_name == "q.tsv":
        QUESTIONS.assign(image=[base64.b64encode(image).decode() for image in images]).to_csv(path, sep="\t")
    else:  # as in some datasets, all images have the same path
        records = build_records(image=[{"bytes": image, "path": "image.png"} for image in images])
        pq.write_table(pa.Table.from_pylist(records), path)
    data = run_init(tmp_path, "--questions", path)
    plan = studies.run_study(studies.create_config(tmp_path, tmp_path, {"data": data, "split.holdout": 0}))
    assert "2 trained on and 1 scored" in plan.format_summary()
    assert len({row["image_id"] for row in read_rows(path)}) == 3


def test_published_slake_files_give_expected_split_sizes(real_data):
    stem_by_split = {"train": "train", "val": "validate", "test": "test"}
    paths_by_split = {split: [real_data / f"slake/{stem}.json.gz"] for split, stem in stem_by_split.items()}
    table = read_user_questions(paths_by_split, QuestionFileReader()).to_pandas()
    assert table.part.value_counts().to_dict() == {"train": 9834, "holdout": 2099, "test": 2094}
    assert table.question_type.nunique() < 150
