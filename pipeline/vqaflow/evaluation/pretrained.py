"""The stage in which a pretrained model from the Hugging Face Hub answers questions in free text."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
from PIL import Image

from vqaflow.batches.dataset import iter_chunks
from vqaflow.data.ids import ImageIdIndex
from vqaflow.data.questions import read_question_table
from vqaflow.engine.interruption import divide_into_resumable_parts
from vqaflow.engine.stage import ScratchDirectory
from vqaflow.errors import UserError, mark_as_message
from vqaflow.features.images import ImageCollection
from vqaflow.gpu import devices
from vqaflow.io.files import read_json, write_json
from vqaflow.io.parquet import write_table
from vqaflow.io.progress import create_progress_bar
from vqaflow.seeds import permute_images
from vqaflow.stages.directories import PredictionDirectory
from vqaflow.stages.runs import PredictPretrainedStage

BATCH_SIZE = 16
MAX_ANSWER_TOKENS = 16
CHAT_PROMPT_SUFFIX = "\nAnswer the question using a single word or phrase."  # LLaVA-1.5's VQA prompt


class PretrainedVqaModel:
    """Answers by greedy decoding with BLIP for VQA, or with any image-text model that has a chat template."""

    def __init__(self, weights_directory: Path, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.device, self.dtype = device, devices.select_compute_dtype(device)
        try:
            self.processor: Any = transformers.AutoProcessor.from_pretrained(weights_directory)
            self.has_chat_template = bool(getattr(self.processor, "chat_template", None))
            architectures = transformers.AutoConfig.from_pretrained(weights_directory).architectures or []
            if self.has_chat_template:
                model_class = transformers.AutoModelForImageTextToText
            elif "BlipForQuestionAnswering" in architectures:
                model_class = transformers.BlipForQuestionAnswering
            else:
                raise ValueError(f"it is a {' or '.join(architectures)}")
            self.model: Any = model_class.from_pretrained(weights_directory, dtype=self.dtype)
        except (OSError, ValueError) as error:
            raise UserError(
                f"The model in {weights_directory} cannot answer questions: {str(error).splitlines()[0]}. "
                "Name BLIP for VQA, or an image-text model with a chat template."
            ) from None
        self.model.eval().to(device)

    def count_tokens(self, questions: list[str]) -> list[int]:
        return list(map(len, self.processor.tokenizer(questions).input_ids))

    def __call__(self, images: list[Image.Image], questions: list[str]) -> list[str]:
        if self.has_chat_template:
            turns = [[{"type": "image"}, {"type": "text", "text": text + CHAT_PROMPT_SUFFIX}] for text in questions]
            chats = [[{"role": "user", "content": turn}] for turn in turns]
            prompts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
            arguments = {"images": [[image] for image in images], "text": prompts, "padding_side": "left"}
        else:
            arguments = {"images": images, "text": questions}
        inputs = self.processor(**arguments, padding=True, return_tensors="pt").to(self.device, self.dtype)
        with torch.inference_mode():
            tokens = self.model.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS, do_sample=False, num_beams=1)
        includes_prompt = self.has_chat_template and not self.model.config.is_encoder_decoder
        answer_tokens = tokens[:, inputs["input_ids"].shape[1] :] if includes_prompt else tokens
        return [text.strip() for text in self.processor.batch_decode(answer_tokens, skip_special_tokens=True)]


def predict_with_pretrained_model(stage: PredictPretrainedStage, output: PredictionDirectory) -> None:
    """Answer each question of `stage` with its own image and with a shuffled image, resuming from saved parts."""
    table = read_question_table(stage.questions, "question_id", "image_id", "question")
    images, questions = ImageCollection([file.path for file in stage.images]), table["question"].to_pylist()
    indices = np.array(ImageIdIndex(images.image_ids).require_indices(table["image_id"].to_pylist(), "image file"))
    image_indices = {"answer": indices, "shuffled_answer": permute_images(indices, np.arange(len(indices)))}
    answers = {column: np.empty(len(table), object) for column in image_indices}
    scratch = ScratchDirectory.from_output(output)
    for path in scratch.list_parts():
        for column, rows, texts in read_json(path)["batches"]:
            answers[column][rows] = texts
    with devices.acquire_device(stage.device, mark_as_message("Choose a smaller model")) as device:
        model = PretrainedVqaModel(stage.weights.path, device)
        scratch.record_hardware(devices.describe_device(device, model.dtype))
        # BLIP's decoder attends to a question's padding, so each batch has questions of equal length.
        lengths = np.array(model.count_tokens(questions))
        groups = (np.flatnonzero(lengths == length) for length in np.unique(lengths))
        batches = [rows for group in groups for rows in iter_chunks(group, BATCH_SIZE)]
        pending = [(rows, column) for rows in batches for column in answers if answers[column][rows[0]] is None]
        total_count = len(answers) * len(table)
        saved_count = total_count - sum(len(rows) for rows, _ in pending)
        with create_progress_bar("answers", total_count, "question", saved_count) as progress_bar:
            for path, part_batches in divide_into_resumable_parts(pending, scratch, stage.checkpoint_seconds):
                answered_batches = []
                for rows, column in part_batches:
                    batch_images = [images.load_image(images.image_ids[index]) for index in image_indices[column][rows]]
                    answers[column][rows] = texts = model(batch_images, [questions[row] for row in rows])
                    answered_batches.append([column, rows.tolist(), texts])
                    progress_bar.update(len(rows))
                write_json(path, {"batches": answered_batches})
    columns = {"question_id": table["question_id"], "split": ["test"] * len(table), **answers}
    write_table(output.table, pa.table(columns))
