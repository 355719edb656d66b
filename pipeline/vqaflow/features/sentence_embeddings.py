"""The stage that computes a pooled BERT vector for each distinct question."""

from pathlib import Path

import numpy as np
import torch
import transformers

from vqaflow.data.questions import read_question_table
from vqaflow.engine.stage import ScratchDirectory
from vqaflow.errors import mark_as_message
from vqaflow.features.store import create_sentence_store
from vqaflow.gpu import devices
from vqaflow.io.parquet import factorize_column
from vqaflow.io.progress import create_progress_bar
from vqaflow.stages.directories import SentenceDirectory
from vqaflow.stages.features import EmbedQuestionsStage

POOLED_LAYERS = (-1, -2, -3, -4)
BATCH_SIZE = 128


class BertSentenceEncoder:
    """Concatenates BERT's last four layers at the first token of each word, and averages over the words."""

    def __init__(self, weights_directory: Path, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(weights_directory)
        self.model = transformers.AutoModel.from_pretrained(weights_directory).eval().to(device)
        self.device, self.dtype = device, devices.select_compute_dtype(device)
        self.embedding_width = len(POOLED_LAYERS) * self.model.config.hidden_size

    def __call__(self, texts: list[str]) -> np.ndarray:
        words = [text.split() for text in texts]
        tokens = self.tokenizer(words, is_split_into_words=True, padding=True, truncation=True, return_tensors="pt")
        word_id_lists = map(tokens.word_ids, range(len(texts)))
        word_indices = torch.tensor([[-1 if index is None else index for index in row] for row in word_id_lists])
        is_word_start = ((word_indices >= 0) & (word_indices != word_indices.roll(1, 1))).to(self.device)
        with torch.inference_mode(), devices.create_autocast(self.device, self.dtype):
            states = self.model(**tokens.to(self.device), output_hidden_states=True).hidden_states
            sums = torch.cat([(states[layer].float() * is_word_start[..., None]).sum(1) for layer in POOLED_LAYERS], 1)
            return (sums / is_word_start.sum(1, keepdim=True).clamp(min=1)).half().cpu().numpy()


def embed_questions(stage: EmbedQuestionsStage, output: SentenceDirectory) -> None:
    table = read_question_table(stage.questions, "question_id", "question")
    text_indices, texts = factorize_column(table["question"])
    length_order = np.argsort([len(text) for text in texts], kind="stable")  # minimises padding
    question_ids, vector_rows = table["question_id"].to_pylist(), np.argsort(length_order)[text_indices]
    with (
        devices.acquire_device(stage.device, mark_as_message("Choose a smaller sentence encoder")) as device,
        create_progress_bar("question vectors", len(texts), "question") as progress_bar,
    ):
        encoder = BertSentenceEncoder(stage.weights.path, device)
        ScratchDirectory.from_output(output).record_hardware(devices.describe_device(device, encoder.dtype))
        with create_sentence_store(output.store, question_ids, vector_rows, encoder.embedding_width) as vectors:
            for start in range(0, len(texts), BATCH_SIZE):
                batch = [texts[index] for index in length_order[start : start + BATCH_SIZE]]
                vectors[start : start + len(batch)] = encoder(batch)
                progress_bar.update(len(batch))
