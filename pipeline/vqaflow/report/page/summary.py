"""The page's description of a study: its methods, its data, and its answer distributions in train and test."""

from collections import Counter
from dataclasses import dataclass

from vqaflow.errors import format_count
from vqaflow.report.names import format_setting_value, join_with_and, shorten_paths
from vqaflow.report.provenance import DATA_SOURCE_DESCRIPTIONS, describe_run_data, describe_split
from vqaflow.report.result_set import ReportRun
from vqaflow.report.scores_csv import ScoreEntry

MAX_NAMES_IN_TITLE = 3
MAX_QUESTION_TYPES = 80  # the most frequent ones are kept. VQA has 65
TOP_ANSWERS_PER_SPLIT = 3


@dataclass(frozen=True)
class StudySummary:
    title: str
    sentences: list[str]
    data_descriptions: dict[str, str]
    run_count: int
    unfinished_run_names: list[str]
    reused_run_count: int  # the runs that depend on a result that `vqaflow keep` reused


@dataclass(frozen=True)
class QuestionTypeAnswerDistribution:
    question_type: str
    question_counts: list[int]  # in train and in test
    percentages: dict[str, list[float]]  # by answer, in train and in test


@dataclass(frozen=True)
class DistributionShift:
    split_description: str
    distributions: list[QuestionTypeAnswerDistribution]
    omitted_type_count: int


def summarise_study(runs: list[ReportRun], entries: list[ScoreEntry]) -> StudySummary:
    sentences = _describe_study_design(runs) if runs else []
    if external_names := [shorten_paths(entry.run_path) for entry in entries if not entry.settings]:
        sentences.append(f"It scores the answers of {join_with_and(external_names)}, not trained here.")
    return StudySummary(
        title=_format_study_title(runs) if runs else "Visual question answering",
        sentences=sentences,
        data_descriptions=describe_run_data([run for run in runs if run.entry.test] or runs),
        run_count=len(runs),
        unfinished_run_names=[f"{run.entry.name}, seed {run.settings['seed']}" for run in runs if not run.is_complete],
        reused_run_count=sum(any(entry.kept for entry in run.scores.lineage) for run in runs),
    )


def build_distribution_shifts(runs: list[ReportRun]) -> list[DistributionShift]:
    """Return the answer distributions of each data split among the finished `runs` with the largest `fraction`."""
    finished_runs = [run for run in runs if run.is_complete]
    max_fraction = max((run.settings["fraction"] for run in finished_runs), default=1)
    run_by_examples = {run.examples: run for run in finished_runs if run.settings["fraction"] == max_fraction}
    return list(map(_build_distribution_shift, run_by_examples.values()))


def _build_distribution_shift(run: ReportRun) -> DistributionShift:
    train, test = run.count_answers("train"), run.count_answers("test")
    question_types, distributions = list(train | test), []
    for name in question_types[:MAX_QUESTION_TYPES]:
        splits = train.get(name, Counter()), test.get(name, Counter())
        answers = [answer for counts in splits for answer, _ in counts.most_common(TOP_ANSWERS_PER_SPLIT)]
        shares = {answer: [100 * counts[answer] / max(1, counts.total()) for counts in splits] for answer in answers}
        distributions.append(QuestionTypeAnswerDistribution(name, [counts.total() for counts in splits], shares))
    split = f"{describe_split(run.settings, run.result_set, run.questions)}, split seed {run.settings['split.seed']}"
    return DistributionShift(split, distributions, len(question_types) - len(distributions))


def _list_setting_values(runs: list[ReportRun], key: str) -> list[str]:
    """Return the distinct display names of the setting `key` in `runs`, without the default inference rule."""
    values = (run.settings[key] for run in runs)
    return list(dict.fromkeys(format_setting_value(key, value) for value in values if value != "argmax"))


def _format_study_title(runs: list[ReportRun]) -> str:
    """Return "<methods> on <datasets>", naming the models instead if `runs` have only one method."""
    methods = _list_setting_values(runs, "objective") + _list_setting_values(runs, "inference")
    compared = methods if len(methods) > 1 else _list_setting_values(runs, "model")
    subject = join_with_and(compared) if len(compared) <= MAX_NAMES_IN_TITLE else f"{len(compared)} methods"
    datasets = (DATA_SOURCE_DESCRIPTIONS[run.settings["data.source"]].partition(",")[0] for run in runs)
    return f"{subject} on {join_with_and(datasets)}"


def _describe_study_design(runs: list[ReportRun]) -> list[str]:
    models, objectives, rules = (_list_setting_values(runs, key) for key in ("model", "objective", "inference"))
    sentences = [
        f"This study trains the {'model' if len(models) == 1 else 'models'} {join_with_and(models)} to answer "
        f"questions about images, with the {'loss' if len(objectives) == 1 else 'losses'} {join_with_and(objectives)}."
    ]
    if rules:
        sentences.append(f"It also answers by {join_with_and(rules)}, with no more training.")
    variants = format_count(len({run.entry.name for run in runs}), "variant")
    seeds = format_count(len({run.settings["seed"] for run in runs}), "seed")
    return [*sentences, f"It has {variants}, {seeds} and {format_count(len(runs), 'run')} in all."]
