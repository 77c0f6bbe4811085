"""Formats the results of `tfunc` commands as text."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tfcommon.errors import format_count

from ..console import describe_export, describe_report, format_table

if TYPE_CHECKING:
    from tfunc.demo import DemoResult
    from tfunc.evaluation.summary import EvaluationResult
    from tfunc.workflow.evaluation import ComparisonResult
    from tfunc.workflow.joining import JoinResult
    from tfunc.workflow.refitting import RefitResult
    from tfunc.workflow.training import TrainingResult
    from tfunc.workflow.translation import TranslationResult

_COMPONENT_TEMPLATES = {
    "anomaly": "its network was trained for {steps:,} steps",
    "guard": "fitted to {images:,} images, for a false-positive rate of up to {false_alarms:.0%}",
    "student": "its epistemic map correlates {epistemic:.2f} with that of 200 samples",
    "intervals": "{width:.0f} grey levels wide; {coverage:.0%} coverage on {subjects:,} subjects",
}


def _format_components(fitted: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, summary in fitted.items():
        title = name.replace("_", " ").capitalize().replace("guard", "OOD detector")
        template = _COMPONENT_TEMPLATES[name.rpartition("_")[2]]
        lines.append(f"{title}: {template.format(**summary)}.")
    return lines


def format_training(result: TrainingResult) -> str:
    psnr = result.validation_psnr
    quality = "" if psnr is None else f", with {psnr:.2f} dB on the validation pairs"
    lines = [f"Kept epoch {result.best_epoch} of {result.epochs}{quality}."]
    if result.member:
        return "\n".join([*lines, f"Run: {result.run}", "Next: tfunc join"])
    lines += _format_components(
        {k: summary for k, summary in result.fitted.items() if k.startswith("forward")}
    )
    if "forward_intervals" not in result.fitted:
        lines.append("The variances are not calibrated. With aligned pairs, run tfunc calibrate.")
    return "\n".join([*lines, _format_paths(result.run, result.saved_model)])


def format_refit(result: RefitResult) -> str:
    return "\n".join([*_format_components(result.fitted), *describe_export(result.saved_model)])


def format_join(result: JoinResult) -> str:
    return f"Joined {result.members} members.\n{_format_paths(result.run, result.saved_model)}"


def format_translation(result: TranslationResult) -> str:
    image_count = format_count(result.images, "image")
    lines = [f"Translated {image_count} into {result.folder}; {result.ood} flagged."]
    if not result.calibrated:
        lines.append("The variances are not calibrated, so there is no interval.")
    return "\n".join(lines)


def format_evaluation(result: EvaluationResult) -> str:
    size = f"{format_count(result.images, 'image')} of {format_count(result.subjects, 'subject')}"
    tables = _format_tables({"run": asdict(result)})
    return f"{size}. Brackets hold 95% intervals by subject.\n\n{tables}"


def format_comparison(result: ComparisonResult) -> str:
    tables = _format_tables({system["system"]: system for system in result.systems})
    return f"{tables}\n\nPage: {result.page}"


def format_demo(result: DemoResult) -> str:
    return (
        f"{format_evaluation(result.test)}\n\n{_format_paths(result.run, result.saved_model)}\n"
        f"Translations: {result.translations}\n{result.data}"
    )


def _format_tables(results: Mapping[str, Any]) -> str:
    from tfunc.reports.tables import build_tables

    narrow_tables = (
        part
        for table in build_tables(results).values()
        for part in (
            table.split_columns(3) if table.name in ("quality", "uncertainty") else [table]
        )
    )
    return "\n\n".join(map(format_table, narrow_tables))


def _format_paths(run: str, saved_model: str | None) -> str:
    lines = [f"Run: {run}", describe_report(run)]
    return "\n".join([*lines, *describe_export(saved_model)])
