"""Generates scenes of coloured shapes with questions, in the format of the official VQA v2 files.

Each question type has a different majority answer in train and in test, so a model that ignores the image scores
poorly. The answers are sampled first, and the scene is then built to match them.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vqaflow.data.file_names import get_annotation_file_names, get_image_archive_names, get_question_file_names
from vqaflow.io.files import write_text
from vqaflow.seeds import create_rng
from vqaflow.stages.data import GenerateScenesStage
from vqaflow.stages.directories import SceneDirectory

RGB_BY_COLOUR = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 220, 50),
    "purple": (160, 50, 200),
    "white": (240, 240, 240),
}
SHAPES = ["ball", "box", "cone", "cross"]
GRID_SIZE, CELL_PIXELS = 4, 24  # a scene is a square grid with at most one object per cell
IMAGE_PIXELS = GRID_SIZE * CELL_PIXELS
MAJORITY_PROBABILITY = {"yes/no": 0.8, "number": 0.7, "other": 0.5}  # of the most frequent answer, by answer type
NOISE_PROBABILITY = 0.08  # that an annotator answers randomly


@dataclass(frozen=True)
class SceneObject:
    colour: str
    shape: str
    cell_index: int

    @property
    def bounding_box(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of the object's grid cell, as fractions of the image size."""
        row, column = divmod(self.cell_index, GRID_SIZE)
        return column / GRID_SIZE, row / GRID_SIZE, (column + 1) / GRID_SIZE, (row + 1) / GRID_SIZE


@dataclass(frozen=True)
class SceneQuestion:
    text: str
    question_type: str
    answer_type: str
    answer: str
    choices: list[str]
    objects: list[SceneObject]  # the objects that determine the answer


def generate_scenes(stage: GenerateScenesStage, output: SceneDirectory) -> None:
    write_scene_dataset(output, stage.images, stage.seed)


def write_scene_dataset(output: SceneDirectory, image_count: int, seed: int) -> None:
    """Write `image_count` scenes to `output`, two thirds as train, with hints: the boxes of each question's objects."""
    first_val_id, hints = image_count * 2 // 3 + 1, []
    for split, image_ids in {"train": range(1, first_val_id), "val": range(first_val_id, image_count + 1)}.items():
        questions, annotations = [], []
        archive_name, prefix = get_image_archive_names(split)
        with zipfile.ZipFile(output.path / archive_name, "w") as archive:
            for image_id in image_ids:
                rng = create_rng("scene", seed, image_id)
                objects, scene_questions = generate_scene(rng, has_shifted_priors=split == "val")
                _render_scene(objects, rng).save(jpeg := io.BytesIO(), "JPEG", quality=95)
                archive.writestr(zipfile.ZipInfo(f"{prefix}/COCO_{prefix}_{image_id:012}.jpg"), jpeg.getvalue())
                for question_id, question in enumerate(scene_questions, image_id * 1000):
                    ids = {"question_id": question_id, "image_id": image_id}
                    questions.append({**ids, "question": question.text})
                    annotations.append(ids | _generate_annotation(question, rng))
                    boxes = [scene_object.bounding_box for scene_object in question.objects]
                    hints.append({"question_id": question_id, "boxes": boxes, "weights": [1] * len(boxes)})
        _write_json_archive(output.path, get_question_file_names(split), split, questions=questions)
        _write_json_archive(output.path, get_annotation_file_names(split), split, annotations=annotations)
    write_text(output.hints, json.dumps(hints))


def generate_scene(rng: np.random.Generator, has_shifted_priors: bool) -> tuple[list[SceneObject], list[SceneQuestion]]:
    """Return a random scene's objects and questions. Each question uses its own shape, so answers are independent."""

    def sample_answer(choices: list[str], answer_type: str) -> str:
        majority = choices[1 if has_shifted_priors else 0]
        others = [choice for choice in choices if choice != majority]
        return majority if rng.random() < MAJORITY_PROBABILITY[answer_type] else others[rng.integers(len(others))]

    def create_objects(shape: str, colours: list[str]) -> list[SceneObject]:
        return [SceneObject(colour, shape, free_cells.pop()) for colour in colours]

    free_cells = rng.permutation(GRID_SIZE**2).tolist()
    palette, counts = list(RGB_BY_COLOUR), ["1", "2", "3", "4"]
    colour_shape, count_shape, presence_shape, distractor_shape = (SHAPES[i] for i in rng.permutation(len(SHAPES)))

    answer = sample_answer(palette, "other")
    objects = create_objects(colour_shape, [answer])
    text = f"What color is the {colour_shape}?"
    questions = [SceneQuestion(text, "what color is the", "other", answer, palette, objects)]

    answer = sample_answer(counts, "number")
    objects = create_objects(count_shape, rng.choice(palette, int(answer)).tolist())
    text = f"How many {count_shape}{'es' if count_shape[-1] in 'sx' else 's'} are there?"
    questions.append(SceneQuestion(text, "how many", "number", answer, counts, objects))

    colour, other_colour = rng.choice(palette, 2, replace=False).tolist()
    answer = sample_answer(["yes", "no"], "yes/no")
    objects = create_objects(presence_shape, [colour if answer == "yes" else other_colour])
    text = f"Is there a {colour} {presence_shape}?"
    questions.append(SceneQuestion(text, "is there a", "yes/no", answer, ["yes", "no"], objects))

    distractors = create_objects(distractor_shape, rng.choice(palette, rng.integers(3)).tolist())
    return [scene_object for question in questions for scene_object in question.objects] + distractors, questions


def _render_scene(objects: list[SceneObject], rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (IMAGE_PIXELS, IMAGE_PIXELS), (int(rng.integers(30, 70)),) * 3)
    draw = ImageDraw.Draw(image)
    for scene_object in objects:
        radius, fill = int(rng.integers(8, 11)), RGB_BY_COLOUR[scene_object.colour]
        corner = scene_object.bounding_box[:2]
        x, y = (round(edge * IMAGE_PIXELS) + CELL_PIXELS // 2 + int(rng.integers(-1, 2)) for edge in corner)
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        if scene_object.shape == "ball":
            draw.ellipse((left, top, right, bottom), fill)
        elif scene_object.shape == "box":
            draw.rectangle((left, top, right, bottom), fill)
        elif scene_object.shape == "cone":
            draw.polygon([(x, top), (right, bottom), (left, bottom)], fill)
        else:
            draw.line((left, y, right, y), fill, 4)
            draw.line((x, top, x, bottom), fill, 4)
    return image


def _generate_annotation(question: SceneQuestion, rng: np.random.Generator) -> dict[str, Any]:
    votes = np.where(rng.random(10) < NOISE_PROBABILITY, rng.choice(question.choices, 10), question.answer).tolist()
    answers = [{"answer": vote, "answer_confidence": "yes", "answer_id": id_} for id_, vote in enumerate(votes, 1)]
    return {
        "question_type": question.question_type,
        "answer_type": question.answer_type,
        "multiple_choice_answer": max(question.choices, key=votes.count),
        "answers": answers,
    }


def _write_json_archive(directory: Path, file_names: tuple[str, str], split: str, **content: object) -> None:
    """Write VQA's header and `content` as zipped JSON. `file_names` has the names of the archive and its member."""
    header = {
        "info": {"description": "Scenes generated by vqaflow. These are not VQA data."},
        "license": {"name": "CC0"},
        "task_type": "Open-Ended",
        "data_type": "mscoco",
        "data_subtype": f"{split}2014",
    }
    archive_name, member_name = file_names
    with zipfile.ZipFile(directory / archive_name, "w") as archive:
        archive.writestr(zipfile.ZipInfo(member_name), json.dumps(header | content), zipfile.ZIP_DEFLATED)
