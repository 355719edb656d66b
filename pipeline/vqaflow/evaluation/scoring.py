"""The stages that write a score directory: the accuracy of each prediction, and its means per split."""

import shutil
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.data.answers import AnnotatorVotes
from vqaflow.data.questions import read_question_table
from vqaflow.data.vocabularies import build_soft_targets, check_finite_probabilities
from vqaflow.evaluation import accuracy
from vqaflow.io.files import read_json, write_json
from vqaflow.io.parquet import factorize_column, pad_list_column, read_table, take_by_question_id, write_table
from vqaflow.seeds import create_rng
from vqaflow.stages import runs
from vqaflow.stages.directories import ExampleDirectory, QuestionDirectory, ScoreDirectory

METADATA_COLUMNS = ("question_id", "image_id", "question_type", "answer_type")  # copied from the question table
# The inverted prior excludes answers below either bound. Otherwise annotation errors would get most of its weight.
MIN_ANSWER_SHARE, MIN_ANSWER_TOTAL_SCORE = 0.01, 3


def score_predictions(stage: runs.ScoreStage, output: ScoreDirectory) -> None:
    """Check that the probabilities in `stage.predictions` are finite, and write every split's scores to `output`."""
    predictions = read_table(stage.predictions.table)
    probabilities = pc.list_flatten(predictions["top_probabilities"]).to_numpy()
    check_finite_probabilities(probabilities.reshape(len(predictions), -1))
    write_scores(output, predictions, stage.questions, stage.examples)


def score_test_set(stage: runs.ScoreAnswersStage, output: ScoreDirectory) -> None:
    write_scores(output, read_table(stage.predictions.table), stage.questions, stage.examples)


def score_test_subset(stage: runs.ScoreSubsetStage, output: ScoreDirectory) -> None:
    """Keep the rows of `stage.scores` for `stage.questions`, with their scores unchanged, and recompute the means."""
    question_ids = read_question_table(stage.questions, "question_id")["question_id"].combine_chunks()
    table = read_table(stage.scores.table)
    table = table.filter(pc.is_in(table["question_id"], question_ids))
    is_official = read_json(stage.scores.summary)["splits"]["test"]["official"]
    score_columns = [name for name in table.column_names if name not in (*METADATA_COLUMNS, "split", "answer")]
    summary = {"questions": len(table), "official": is_official}
    summary |= {name: accuracy.summarise_accuracy(table[name].to_numpy(), table) for name in score_columns}
    write_table(output.table, table)
    write_json(output.summary, {"official": is_official, "splits": {"test": summary}})


def score_prior_baseline(stage: runs.ScorePriorStage, output: ScoreDirectory) -> None:
    """Score a baseline that sees only the question type, and predicts its best training answer (Teney et al. 2020).

    With `stage.inverted`, answers are sampled by inverse frequency. With `stage.knows_test`, test answers are counted.
    """
    table = read_table(stage.examples.table)
    type_codes, _ = factorize_column(table["question_type"])
    is_train = table["split"].to_numpy() == "train"
    is_visible = table["split"].to_numpy() == "test" if stage.knows_test else is_train
    labels, scores = pad_list_column(table["labels"]), pad_list_column(table["scores"])
    predicted_labels, rng = np.zeros(len(table), np.int64), create_rng("inverted prior")
    for type_code in np.unique(type_codes[~is_train]):
        has_type = type_codes == type_code
        is_counted = is_visible & has_type if scores[is_visible & has_type].any() else is_visible
        # Sum the soft targets: under changing priors, a test answer occurs in train only as a minority vote.
        totals = np.bincount(labels[is_counted].ravel(), scores[is_counted].ravel())
        if stage.inverted:
            min_total = min(max(MIN_ANSWER_SHARE * totals.sum(), MIN_ANSWER_TOTAL_SCORE), totals.max())
            frequent_labels = np.flatnonzero(totals >= min_total)
            weights = 1 / totals[frequent_labels]
            predicted_labels[has_type] = rng.choice(frequent_labels, has_type.sum(), p=weights / weights.sum())
        else:
            predicted_labels[has_type] = totals.argmax()
    answers = read_table(stage.examples.answers, ["spelling"])["spelling"].take(predicted_labels)
    predictions = table.select(["question_id", "split"]).append_column("answer", answers)
    write_scores(output, predictions.filter(pa.array(~is_train)), stage.questions, stage.examples)


def select_best_candidate(stage: runs.SelectCandidateStage, output: ScoreDirectory) -> None:
    """Copy the scores of the sweep candidate with the highest mean validation accuracy. The first wins a tie."""
    best = max(stage.candidates, key=_compute_validation_accuracy)
    shutil.copyfile(best.shown.table, output.table)
    selection = {"chosen": best.settings, "place": stage.candidates.index(best)}
    write_json(output.summary, read_json(best.shown.summary) | selection)


def _compute_validation_accuracy(candidate: runs.SweepCandidate) -> float:
    summaries = (read_json(scores.summary)["splits"]["validation"] for scores in candidate.seeds)
    return statistics.fmean(summary["accuracy"]["overall"] for summary in summaries)


def write_scores(
    output: ScoreDirectory, predictions: pa.Table, questions: QuestionDirectory, examples: ExampleDirectory | None
) -> None:
    """Score each split of `predictions` by the accuracy formula that its annotations allow, and write to `output`.

    If `examples` is None, the predictions are free text, and both they and the references are always normalised.
    """
    question_table = read_question_table(questions, *METADATA_COLUMNS, "answers")
    vocabulary = read_table(examples.answers, ["spelling"])["spelling"] if examples else None
    build_votes = AnnotatorVotes.from_answers if examples else accuracy.build_normalised_votes
    tables, summaries = [], {}
    for split in predictions["split"].unique().to_pylist():
        rows = predictions.filter(pc.equal(predictions["split"], split))
        split_questions = take_by_question_id(question_table, rows["question_id"])
        votes = build_votes(split_questions["answers"])
        scores = _compute_accuracies(rows["answer"], votes, "accuracy", "simple")
        if "shuffled_answer" in rows.column_names:
            scores |= _compute_accuracies(rows["shuffled_answer"], votes, "shuffled", "shuffled_simple")
        metadata = {name: split_questions[name] for name in METADATA_COLUMNS}
        tables.append(pa.table({**metadata, "split": rows["split"], "answer": rows["answer"], **scores}))
        if vocabulary is not None:
            scores |= _compute_accuracies(_find_best_answers(votes, vocabulary), votes, "ceiling", "ceiling_simple")
        means = {name: accuracy.summarise_accuracy(values, split_questions) for name, values in scores.items()}
        summaries[split] = {"questions": len(rows), "official": votes.has_ten_annotators, **means}
    write_table(output.table, pa.concat_tables(tables))
    summary = {"official": all(split["official"] for split in summaries.values()), "splits": summaries}
    write_json(output.summary, summary if examples else summary | {"normalised": True})


def _compute_accuracies(
    answers: pa.ChunkedArray, votes: AnnotatorVotes, official_column: str, simple_column: str
) -> dict[str, np.ndarray]:
    return {
        official_column: accuracy.compute_vqa_accuracy(answers, votes),
        simple_column: accuracy.compute_simple_accuracy(answers, votes),
    }


def _find_best_answers(votes: AnnotatorVotes, vocabulary: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return for each question the answer in `vocabulary` that has the most `votes`."""
    (codes,) = votes.codebook.encode_column(vocabulary, votes.answer_normaliser)
    labels = build_soft_targets(votes, codes.tolist(), None)["labels"]
    return vocabulary.take(pad_list_column(pa.chunked_array([labels]))[:, 0])
