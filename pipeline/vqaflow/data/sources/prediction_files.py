"""Reads predictions: VQA's result file, a table, or the output of LLaVA, lmms-eval, VLMEvalKit or vqaflow."""

from dataclasses import dataclass
from pathlib import Path

from vqaflow.data.ids import parse_image_id
from vqaflow.data.sources.cells import convert_column, parse_structured_cell, parse_text_cell, read_id_column
from vqaflow.data.sources.records import COLUMN_ALIASES, RecordTable, normalise_column_name
from vqaflow.data.sources.table_files import read_single_table
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.io.files import unescape_formula

ID_COLUMN_NAMES = ["question_id", "qid", "doc.question_id", "doc.id", "submission.question_id", "id", "index"]
# If a file has one of these columns, its `answer` column is the ground truth.
PREDICTION_COLUMN_NAMES = [
    "prediction",
    "pred",
    "predicted",
    "predicted_answer",
    "pred_answer",
    "model_answer",
    "filtered_resps",
]
AMBIGUOUS_COLUMN_NAMES = ["answer", "text", "response", "output"]  # these do not always contain the prediction
PROMPT_COLUMN_NAMES = [*COLUMN_ALIASES["question"], "doc.question", "prompt"]
NULL_ANSWER = "\0"  # the placeholder for a null answer, which is an error only if it would be scored
CANDIDATE_KEYS = {"score", "answer"}  # the fields of each candidate that transformers' VQA pipeline returns
COLUMN_FIX = mark_as_message("Specify it with --columns id=NAME prediction=NAME.")


@dataclass(frozen=True)
class ParsedPredictions:
    """The columns of a prediction file. `question_ids`, `image_ids` or `questions` is [] if its column is missing."""

    records: RecordTable
    answer_column_name: str
    answers: list[str]
    inferred_id_column: str  # "" if the user specified the id column
    question_ids: list[str]
    image_ids: list[str]
    questions: list[str]  # or prompts that contain them

    @property
    def alternative_answer_columns(self) -> list[str]:
        """The columns that could contain the predictions instead of `answer_column_name`."""
        if self.answer_column_name in PREDICTION_COLUMN_NAMES:
            return []
        excluded = {self.answer_column_name, *ID_COLUMN_NAMES, *PROMPT_COLUMN_NAMES}
        excluded |= {name for role, names in COLUMN_ALIASES.items() if role != "answer" for name in names}
        return [name for name in self.records.columns if name not in excluded]


def read_prediction_file(path: Path, column_by_role: dict[str, str]) -> ParsedPredictions:
    """Read the predictions at `path`, preferring the column names in `column_by_role`.

    Only the name for the role "prediction" must exist, because the others may refer to the annotation file.
    """
    overrides = {role: [normalise_column_name(name)] for role, name in column_by_role.items()}
    id_names = overrides.get("id", []) + ID_COLUMN_NAMES
    image_names = overrides.get("image", []) + COLUMN_ALIASES["image"]
    answer_names = overrides.get("prediction") or overrides.get("answer", [])
    fallback_names = [] if "prediction" in overrides else PREDICTION_COLUMN_NAMES + AMBIGUOUS_COLUMN_NAMES
    required = [id_names + image_names, answer_names + fallback_names]
    records = read_single_table(path, required, COLUMN_FIX)
    if "doc_id" in records.columns and not records.find_existing_columns(id_names):
        raise UserError(f"{path} has only doc_id, a row number, and no question id. Use lmms-eval's submission file.")
    records.require_columns(required, COLUMN_FIX)
    answer_column, *other_columns = (
        records.find_existing_columns(answer_names)
        or records.find_existing_columns(PREDICTION_COLUMN_NAMES)
        or records.find_existing_columns(AMBIGUOUS_COLUMN_NAMES)
    )
    if other_columns:
        raise UserError(
            f"{path} has {format_list([answer_column, *other_columns])}, of which any might be the prediction. "
            "Select one with --columns prediction=NAME."
        )
    prompt_names = [name for name in overrides.get("question", []) + PROMPT_COLUMN_NAMES if name != answer_column]
    # The column `text` contains the question in POPE's files, but the answer in LLaVA's.
    texts = records.get_column("text") or []
    if answer_column != "text" and 2 * sum(isinstance(text, str) and "?" in text for text in texts) > len(texts):
        prompt_names.append("text")
    id_column, image_column, prompt_column = map(records.find_first_column, (id_names, image_names, prompt_names))
    prompts = [cell if isinstance(cell, str) else "" for cell in records.get_column(prompt_column) or ()]
    is_csv = ".csv" in records.source_name.lower().rpartition("/")[2]

    def unescape_cells(cells: list[str]) -> list[str]:
        return list(map(unescape_formula, cells)) if is_csv else cells

    return ParsedPredictions(
        records=records,
        answer_column_name=answer_column,
        answers=unescape_cells(convert_column(records, answer_column, _parse_predicted_answer)),
        inferred_id_column="" if "id" in column_by_role else id_column,
        question_ids=unescape_cells(read_id_column(records, id_column)),
        image_ids=unescape_cells(convert_column(records, image_column, _parse_image_id_cell)),
        questions=unescape_cells(prompts),
    )


def _parse_image_id_cell(cell: object) -> str:
    return parse_image_id(parse_text_cell(cell).replace("\\", "/")) if isinstance(cell, str | int) else ""


def _parse_predicted_answer(cell: object) -> str:
    """Return the answer in `cell`: NULL_ANSWER for None or NaN, and the best one for a list of scored candidates."""
    if cell is None or cell != cell:
        return NULL_ANSWER
    value = parse_structured_cell(cell)
    items = value if isinstance(value, list) else []
    if items and all(isinstance(item, dict) and item.keys() == CANDIDATE_KEYS for item in items):
        value = max(items, key=lambda item: float(item["score"]))["answer"]
    return parse_text_cell(value)
