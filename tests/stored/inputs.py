"""The files that the stored cases read. Their bytes are the same on every machine."""

import base64
import itertools
import json
import zipfile

import numpy as np
import torch
import transformers
from PIL import Image
from vqaflow.data.file_names import get_annotation_file_names, get_question_file_names
from vqaflow.data.sources import scenes
from vqaflow.stages.directories import SceneDirectory

IMAGE_COUNT, FEATURE_WIDTH = 30, 12
PREDICTED_ANSWERS = ["Yes.", "Two", "the red"]  # to the three questions on each image
QUESTION_TABLE_CSV = """A title above the header
Image;Question;Answers;Split
1;What\u2019s the man's T-shirt,  red/blue?;Red|red|blue;train
2;猫在哪里。;桌子上;train
3;HOW many e.g. cats can't jump?;2|two;train
4;Is it 3.5 m (or more)?;Yes;validation
5;?;No;test
6;Is it a cat?;yes;test
"""
# Uses each part of the package that user-defined code is likely to import.
USER_CODE_TEMPLATE = """
from torch import nn
from vqaflow.models.batch import Output
from vqaflow.models.layers import WordEmbedding, build_classifier
from vqaflow.models.parts.recurrent import GRU, LSTM
from vqaflow.objectives import base
from vqaflow.options import {component_type}Settings

class Settings({component_type}Settings):
    pass

class Model(nn.Module):
    question_width = joint_width = 12

    def __init__(self, settings, sizes):
        super().__init__()
        self.words, self.readers = WordEmbedding(sizes), nn.ModuleList([GRU(8, 12), LSTM(12, 12)])
        self.classifier = build_classifier(12, 12, sizes.answers, 0.1)

    def forward(self, batch):
        words, regions = self.words(batch.questions.words), batch.regions
        for reader in self.readers:
            words = reader(words, batch.questions.layout)
        question, features = batch.questions.layout.select_last_rows(words), regions.per_question(regions.features)
        joint = regions.layout.weighted_sum(regions.layout.softmax(regions.layout.dot(features, question)), features)
        return Output(self.classifier(joint), question, joint)

class Objective(base.BaseObjective):
    def forward(self, model, batch):
        logits, targets = model(batch).logits, batch.targets
        log_p = base.log_probabilities(logits, targets)
        focal = base.cross_entropy(log_p, targets, base.compute_focal_weights(log_p, 2))
        return {{"focal": focal, "binary": base.binary_cross_entropy(logits, targets)}}
"""


def write_case_inputs(directory):
    rng, data_directory = np.random.default_rng(0), directory / "data"
    data_directory.mkdir()
    _write_vqa_files(directory, data_directory)
    _write_images_and_features(data_directory, rng)
    vectors = {word: rng.integers(-9, 9, 8) / 10 for word in ("color", "red", "yes", "ball")}
    glove_lines = (f"{word} {' '.join(map(str, vector))}\n" for word, vector in vectors.items())
    (data_directory / "glove.txt").write_text("".join(glove_lines))
    _write_question_tables(data_directory)
    _write_ids_and_predictions(data_directory)
    (directory / "config").mkdir()
    (directory / "config/sources.yaml").write_text("{files: {}, photos: [], vqa_cp_v2: {train: 80, test: 10}}")
    for component_type in ("Model", "Objective"):
        source = USER_CODE_TEMPLATE.format(component_type=component_type)
        (directory / f"{component_type.lower()}.py").write_text(source)
    _write_networks(directory, rng)


def _write_images_and_features(directory, rng):
    for part, image_ids in {"train2014": range(1, 21), "val2014": range(21, IMAGE_COUNT + 1)}.items():
        (directory / part).mkdir()
        for image_id in image_ids:
            pixels = rng.integers(256, size=(20, 30, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / part / f"{image_id}.bmp")
    with (directory / "features.tsv").open("wb") as file:
        for image_id in range(1, IMAGE_COUNT + 1):
            region_count = 10 + image_id % 4
            boxes = np.sort(rng.integers(100, size=(region_count, 2, 2)), 1)
            features = rng.integers(64, size=(region_count, FEATURE_WIDTH)) / 32
            encoded_arrays = (base64.b64encode(array.astype("<f4")) for array in (boxes, features))
            file.write(b"%d\t100\t100\t%d\t%b\t%b\n" % (image_id, region_count, *encoded_arrays))


def _write_question_tables(directory):
    (directory / "table.csv").write_text(QUESTION_TABLE_CSV, encoding="utf-8")
    with (directory / "pictured.tsv").open("w") as file:
        print("index", "image", "question", "answer", sep="\t", file=file)
        for index in range(1, 21):
            encoded_image = "R0lGOD" + base64.b64encode(bytes(range(index, index + 48))).decode()[6:]
            print(index, encoded_image, "What color?", "red" if index % 3 else "blue", sep="\t", file=file)


def _write_ids_and_predictions(directory):
    """Write files that list question ids. The ids of an image's questions start at 1000 times the image id."""
    first_ids = [image_id * 1000 for image_id in range(1, IMAGE_COUNT + 1)]
    (directory / "qid2type_cpv2.json").write_text(json.dumps(first_ids[:10]))
    (directory / "ids.txt").write_text("".join(f"{question_id}\n" for question_id in first_ids[20:]))
    rows = (f"{start + offset},{answer}\n" for start in first_ids for offset, answer in enumerate(PREDICTED_ANSWERS))
    (directory / "given.csv").write_text("question_id,answer\n" + "".join(rows))


def _write_vqa_files(directory, data_directory):
    scenes.write_scene_dataset(SceneDirectory(directory), IMAGE_COUNT, seed=0)
    (directory / "hints.json").rename(data_directory / "hints.json")
    for get_names, part in itertools.product((get_question_file_names, get_annotation_file_names), ("train", "val")):
        archive_name, member_name = get_names(part)
        with zipfile.ZipFile(directory / archive_name) as archive:
            content = json.loads(archive.read(member_name))
        # Add articles and punctuation, as annotators do, so that answer normalisation affects the outputs.
        for annotation in content.get("annotations", []):
            for vote, template in zip(annotation["answers"], ["{}.", "The {}", "{}!"], strict=False):
                vote["answer"] = template.format({"2": "Two"}.get(vote["answer"], vote["answer"]))
        (data_directory / member_name).write_text(json.dumps(content))
    validation_questions = (data_directory / get_question_file_names("val")[1]).read_bytes()
    (data_directory / get_question_file_names("test")[1]).write_bytes(validation_questions)


def _write_networks(directory, rng):
    transformers.logging.disable_progress_bar()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "color", "is", "the", "ball", "box", "##es", "##s"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(directory / "bert")
    bert = transformers.BertConfig(
        vocab_size=len(words), hidden_size=8, num_hidden_layers=4, num_attention_heads=2, intermediate_size=8
    )
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
    widths = {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    detr = transformers.DetrConfig(backbone_config=backbone, num_queries=6, num_labels=3, **widths)
    layer_sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    token_ids = {"bos_token_id": 2, "sep_token_id": 3}
    text_config = layer_sizes | token_ids | {"vocab_size": len(words), "encoder_hidden_size": 8}
    vision_config = layer_sizes | {"image_size": 16, "patch_size": 8}
    blip = transformers.BlipConfig(text_config=text_config, vision_config=vision_config)
    image_processor = transformers.BlipImageProcessor(size={"height": 16, "width": 16})
    transformers.BlipProcessor(image_processor, tokenizer).save_pretrained(directory / "blip")
    for name, network in {
        "bert": transformers.BertModel(bert),
        "detr": transformers.DetrForObjectDetection(detr),
        "blip": transformers.BlipForQuestionAnswering(blip),
    }.items():
        for weight in network.parameters():
            weight.data = torch.tensor(rng.normal(0, 0.3, weight.shape), dtype=torch.float32)
        network.save_pretrained(directory / name)
