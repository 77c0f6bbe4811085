"""Formats the results of `tfaddle` commands for the terminal."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from tfcommon.errors import format_count, format_list
from tfcommon.reports.elements import format_value

from ..console import describe_export, describe_report, format_table

if TYPE_CHECKING:
    from tfaddle.data.audit import Audit
    from tfaddle.demo import DemoResult
    from tfaddle.workflow.comparison import ComparisonResult
    from tfaddle.workflow.enrolment import EnrolmentResult
    from tfaddle.workflow.evaluation import GoldEvaluation, RaterEvaluation
    from tfaddle.workflow.prediction import PredictionResult
    from tfaddle.workflow.rater_analysis import RaterAnalysis
    from tfaddle.workflow.selection import SelectionResult
    from tfaddle.workflow.training import TrainingResult


def format_audit(result: Audit) -> str:
    def format_counts(counts: dict[str, int], max_count: int) -> str:
        return format_list((f"{name}: {count:,}" for name, count in counts.items()), max_count)

    lines = [
        f"{format_count(result.ratings, 'rating')} of {format_count(result.images, 'image')}",
        f"By grade: {format_counts(result.grades, len(result.grades))}",
    ]
    if result.raters:
        lines.append(f"By rater ({result.raters:,}): {format_counts(result.by_rater, 100)}")
    for noun, counts in (("study", result.by_study), ("patient", result.by_patient)):
        if counts:
            span = f"{min(counts.values()):,} to {max(counts.values()):,}"
            lines.append(f"By {noun} ({len(counts):,}): {span} ratings each")
    for reason, row_numbers in result.left_out.items():
        lines.append(f"Rows left out ({reason}): {format_list(row_numbers, 100)}")
    for title, names in [
        ("In the gold table too", result.in_both_sets),
        ("The same pixels", [" = ".join(files) for files in result.duplicates]),
        ("Images that no row names", result.unnamed_images),
    ]:
        if names:
            lines.append(f"{title}: {format_list(names)}")
    return "\n".join([*lines, "Training can go ahead. --json lists everything in full."])


def format_training(result: TrainingResult) -> str:
    if result.stopping_loss is None:
        lines = ["Trained a network for each rater."]
    else:
        lines = [
            f"Kept epoch {result.best_epoch} of {result.epochs}, with a loss of "
            f"{format_value(result.stopping_loss)} on the validation set."
        ]
    if result.greedy_raters:
        lines.append(f"Greedy rater: {format_list(result.greedy_raters)}")
    lines += [f"Run: {result.run}", describe_report(result.run)]
    return "\n".join([*lines, *describe_export(result.saved_model)])


def format_prediction(result: PredictionResult) -> str:
    images = format_count(result.images, "image")
    return f"Graded {images} (rater: {result.rater}): {format_list(result.files)}"


def format_evaluation(result: GoldEvaluation | RaterEvaluation) -> str:
    from tfaddle.data.leakage import describe_sample
    from tfaddle.reports.figures import build_evaluation_tables

    sample_size = describe_sample(format_count(result.images, "image"), asdict(result))
    tables = map(format_table, build_evaluation_tables(asdict(result)))
    return "\n\n".join([f"{sample_size} (rater: {result.rater}), with 95% intervals", *tables])


def format_selection(result: SelectionResult) -> str:
    from tfaddle.reports.run_report import describe_stability

    thresholds = format_list(map(format_value, result.operating_points), 99)
    lines = [f"Operating points on the score: {thresholds}"]
    if result.picked:
        picked = format_list(
            f"{name} ({fraction:.0%} of resamples)" for name, fraction in result.picked.items()
        )
        lines += [
            f"Picked: {picked}",
            describe_stability({**asdict(result), "raters": result.greedy_raters}),
            f"Loss on those cases: {format_value(result.loss)} "
            f"(mean: {format_value(result.mean_rater_loss)})",
        ]
    return "\n".join([*lines, *describe_export(result.saved_model)])


def format_comparison(result: ComparisonResult) -> str:
    from tfaddle.workflow.comparison import build_tables

    # Side by side, a table's intervals would be wider than a terminal.
    parts = [
        format_table(part) for table in build_tables(result) for part in table.split_columns(3)
    ]
    return "\n\n".join([*parts, f"Tables and partial ROC curves: {result.page}"])


def format_rater_analysis(result: RaterAnalysis) -> str:
    from tfaddle.reports.figures import build_rater_table

    lines = [format_table(build_rater_table(result.raters)), ""]
    if result.mistakes is None:
        lines.append("Give a table of ratings to list likely mistakes.")
    else:
        rows = format_list(mistake["row"] for mistake in result.mistakes) or "none"
        lines.append(f"Likely mistakes, by row, the most surprising first: {rows}")
    return "\n".join([*lines, f"Page: {result.page}"])


def format_enrolment(result: EnrolmentResult) -> str:
    lines = [
        f"{name}: {format_count(statistics.ratings, 'rating')}; "
        f"strictness {statistics.strictness:+.2f} grades"
        for name, statistics in result.raters.items()
    ]
    effect = (
        "They count in the mean rater." if result.in_mean else "No other prediction has changed."
    )
    return "\n".join([*lines, effect, *describe_export(result.saved_model)])


def format_demo(result: DemoResult) -> str:
    return (
        f"{format_evaluation(result.test)}\n\nRun: {result.run}\nSavedModel: {result.saved_model}\n"
        f"{describe_report(result.run)}\nPredictions: {result.predictions}\n{result.data}"
    )
