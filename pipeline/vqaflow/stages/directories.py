"""One class per type of result directory. The names of the files in a result are defined only here."""

from pathlib import Path

from vqaflow.engine.stage import FileName, ResultDirectory

__identity__ = False


class SceneDirectory(ResultDirectory):
    """Generated scenes, as the six archives of VQA v2 under their official file names, and their hints."""

    hints = FileName("hints.json")


class QuestionDirectory(ResultDirectory):
    table = FileName("questions.parquet")


class IdDirectory(ResultDirectory):
    table = FileName("ids.parquet")  # each question's id exactly as the user's file spells it
    columns = FileName("columns.json")  # the names of the id columns that were not used


class TokenDirectory(ResultDirectory):
    table = FileName("tokens.parquet")


class SplitAssignmentDirectory(ResultDirectory):
    table = FileName("split.parquet")  # the assignment of each question to a split


class VocabularyDirectory(ResultDirectory):
    words = FileName("words.parquet")
    answers = FileName("answers.parquet")


class ExampleDirectory(VocabularyDirectory):
    table = FileName("examples.parquet")


class ImageDirectory(ResultDirectory):
    archive = FileName("photos.zip")


class ZooModelDirectory(ResultDirectory):
    weights = FileName("model.pkl")


class FeatureDirectory(ResultDirectory):
    store = FileName("features.h5")


class ExtractionDirectory(FeatureDirectory):
    image_signatures = FileName("signatures.json")  # one per image in `store`; missing before vqaflow 0.3

    @property
    def metadata_paths(self) -> list[Path]:
        return [self.image_signatures]


class ShardDirectory(ExtractionDirectory):
    """One shard of an extraction. It has no `store` if it is empty, because there are more shards than images."""

    image_count_file = FileName("images.txt")  # the total over all shards


class SentenceDirectory(ResultDirectory):
    store = FileName("sentences.h5")


class HintDirectory(ResultDirectory):
    table = FileName("hints.parquet")


class RunMetadataDirectory(ResultDirectory):
    run_metadata = FileName("run.json")
    training_record = FileName("training.json")  # a copy of the last phase's record, in results derived from it

    @property
    def metadata_paths(self) -> list[Path]:
        return [self.run_metadata, self.training_record]


class TrainingStateDirectory(ResultDirectory):
    objective = FileName("objective.safetensors")
    optimizer = FileName("optimizer.safetensors")


class BranchDirectory(TrainingStateDirectory):
    log_priors_file = FileName("recording.safetensors")  # of a question-only branch: steps × questions × labels


class RunDirectory(RunMetadataDirectory, VocabularyDirectory, TrainingStateDirectory):
    model = FileName("model.safetensors")
    # The training data that an inference rule reads:
    question_types = FileName("types.safetensors")
    training_images = FileName("images.parquet")  # each training question's image id, words and type
    # Copies of user-defined code and its data, so that the directory is self-contained:
    user_model = FileName("model.py")
    user_extractor = FileName("extractor.py")
    user_objective = FileName("objective.py")
    user_inference = FileName("inference.py")
    helper_modules = FileName("helpers")
    data_files = FileName("files")


class PredictionDirectory(RunMetadataDirectory):
    table = FileName("predictions.parquet")
    explanations = FileName("explained.parquet")


class SubmissionDirectory(ResultDirectory):
    answers = FileName("submission.json")


class ScoreDirectory(ResultDirectory):
    table = FileName("scores.parquet")
    summary = FileName("summary.json")


class TableDirectory(ResultDirectory):
    markdown = FileName("table.md")
    csv = FileName("table.csv")
    latex = FileName("table.tex")
    rendered_table = FileName("sheet.json")


class FigureDirectory(ResultDirectory):
    png = FileName("figure.png")
    pdf = FileName("figure.pdf")


class PageDirectory(ResultDirectory):
    scores = FileName("scores.csv")
    page = FileName("report.html")
    scores_index = FileName("scores.json")  # the paths of the questions and answers of each row of scores.csv
