"""`vqaflow ask` and `vqaflow predict`: answer one question, or a file of questions, with a trained model."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

from vqaflow.api import IMAGE_BATCH_SIZE, ImageInput, Run
from vqaflow.data.ids import ImageIdIndex, check_unique_ids
from vqaflow.data.sources.question_files import QuestionFileReader
from vqaflow.data.sources.records import parse_column_assignments
from vqaflow.errors import UserError, reject_existing_paths
from vqaflow.evaluation.answer_files import write_submission_json
from vqaflow.features.images import ImageCollection
from vqaflow.report.tables.rendering import write_csv

QuestionBatch = tuple[Sequence[int], Sequence[ImageInput]]  # row indices of questions, and the image of each row


def ask_question(arguments: argparse.Namespace) -> None:
    """Run `vqaflow ask`: print a run's top answers to one question, and optionally save a heatmap."""
    run = Run(arguments.run, arguments.features, arguments.trust_code)
    if arguments.picture and not Path(arguments.image).is_file():
        raise UserError(f"--picture needs an image file to draw on, and {arguments.image} is not one.")
    reply = run.ask(arguments.image, arguments.question, max(1, arguments.top))
    print(*(f"{probability:6.1%}  {answer}" for answer, probability in reply.answers), sep="\n")
    if arguments.picture:
        reply.picture(arguments.image, "grad_cam" if arguments.grad_cam else "attention").save(arguments.picture)


def predict_answers(arguments: argparse.Namespace) -> None:
    """Run `vqaflow predict`: answer the questions in `arguments.questions`, and write a new file `arguments.out`."""
    columns = parse_column_assignments(arguments.columns, ["image", "question", "id"])
    run = Run(arguments.run, arguments.features, arguments.trust_code)
    answer_count = predict_question_file(run, arguments.questions, arguments.images, columns, arguments.out)
    print(f"Wrote {answer_count:,} answers to {arguments.out}")


def predict_question_file(
    run: Run, questions_path: Path, image_sources: list[Path], columns: dict[str, str], output_path: Path
) -> int:
    """Write the answers of `run` to `output_path`, as CSV or else as a VQA result file. Return the answer count."""
    reject_existing_paths(output_path)
    extractor = run.run_metadata["extractor"]
    needs_images = bool(extractor and extractor["name"] != "imported")
    if needs_images and not image_sources:
        raise UserError("This run needs images. Give their directory or zip archive with --images.")
    reader = QuestionFileReader(columns, ["image", "question"] if extractor else ["question"])
    table = reader.read_files([questions_path])
    ids = [question_id or str(number) for number, question_id in enumerate(table["id"], 1)]
    check_unique_ids(ids, questions_path)
    batches: Iterable[QuestionBatch] = [(range(len(ids)), table["image"])]
    if needs_images:
        batches = _iter_image_batches(table["image"], ImageCollection(image_sources))
    answers, probabilities = [""] * len(ids), [0.0] * len(ids)
    for rows, images in batches:
        predictions = run.predict(images, [table["question"][row] for row in rows])
        for row, answer, probability in zip(rows, predictions.answer, predictions.probability, strict=True):
            answers[row], probabilities[row] = answer, round(probability, 4)
    if output_path.suffix.lower() == ".csv":
        records = zip(ids, table["image"], table["question"], answers, probabilities, strict=True)
        write_csv(output_path, ["question_id", "image_id", "question", "prediction", "probability"], records)
    else:
        write_submission_json(output_path, ids, answers)
    return len(ids)


def _iter_image_batches(image_names: list[str], collection: ImageCollection) -> Iterator[QuestionBatch]:
    """Load `IMAGE_BATCH_SIZE` images at a time, and yield the rows of `image_names` that name them, with the images."""
    rows_by_image: dict[int, list[int]] = defaultdict(list)
    for row, index in enumerate(ImageIdIndex(collection.image_ids).require_indices(image_names, "image file")):
        rows_by_image[index].append(row)
    for indices in batched(rows_by_image, IMAGE_BATCH_SIZE, strict=False):
        images = {index: collection.load_image(collection.image_ids[index]) for index in indices}
        rows = [row for index in indices for row in rows_by_image[index]]
        yield rows, [images[index] for index in indices for _ in rows_by_image[index]]
