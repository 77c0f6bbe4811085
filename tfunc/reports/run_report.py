"""Writes a run's `report.html`, and the page that compares runs."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from tfcommon.errors import format_count
from tfcommon.reports.elements import Chart, Section, Series, Table
from tfunc.evaluation.summary import EvaluationMetrics
from tfunc.models.run import Run
from tfunc.reports import figures
from tfunc.reports.tables import build_tables

PROGRESS_IMAGE_NAME = "progress.png"
_COMPONENT_TITLES = {
    "guard": "OOD detector",
    "student": "The student of --fast, against 200 samples (PSNR, and the maps' correlations)",
    "intervals": "90% intervals, on the calibration subjects held out from each fit",
}
_HISTORY_CHARTS = {
    "Losses": ("cycle", "generator", "discriminator"),
    "PSNR on the validation pairs (dB)": ("val_psnr",),
}


def write_report(
    run: Run,
    evaluation: EvaluationMetrics | None = None,
    remark: str = "",
    show_images: bool = False,
) -> None:
    from tfcommon.reports.page import write_run_report

    results = [Section("Evaluation", "This model has not been evaluated yet.")]
    if evaluation:
        results = list(
            _build_result_sections({run.directory.name: evaluation}, remark, show_images)
        )
    sections = [*results, _build_components_section(run), _build_training_section(run)]
    write_run_report(run.directory.path, f"tfunc run {run.directory.name}", sections)


def write_comparison(
    path: Path, evaluations: Mapping[str, EvaluationMetrics], remark: str, show_images: bool = False
) -> None:
    from tfcommon.reports.page import write_page

    write_page(
        path, "tfunc runs compared", list(_build_result_sections(evaluations, remark, show_images))
    )


def remove_patient_images(run_directory: Path) -> None:
    """Deletes the files in which a run that is being replaced may show patients' images."""
    from tfcommon.reports.page import remove_run_reports

    (run_directory / PROGRESS_IMAGE_NAME).unlink(missing_ok=True)
    remove_run_reports(run_directory)


def _build_result_sections(
    evaluations: Mapping[str, EvaluationMetrics], remark: str, show_images: bool
) -> Iterator[Section]:
    tables = build_tables(
        {name: asdict(evaluation.result) for name, evaluation in evaluations.items()}
    )

    def select_tables(*names: str) -> list[Table]:
        return [tables[name] for name in names if name in tables]

    first_result = next(iter(evaluations.values())).result
    yield Section(
        "Evaluation",
        f"{format_count(first_result.images, 'image')} of "
        f"{format_count(first_result.subjects, 'subject')}. "
        f"{remark} Brackets hold 95% intervals by subject. Errors are in grey levels, and "
        "variances in their squares. The masked metrics, the NLL and the metrics after it are "
        "computed on the input's foreground. Scan PSNR is over all slices of a scan together. "
        "The constant and the quantile mappings are fitted to the other subjects' targets, or to "
        "the subject's own if there is only one.",
        select_tables("quality", "scans", "uncertainty"),
    )
    if lesion_tables := select_tables("lesions", "lesion_widths", "anomaly", "spots"):
        yield Section(
            "Lesions",
            "Lesion retention, in the table of whole scans, is a lesion's contrast with the tissue "
            "around it, as a fraction of that in the target. A synthetic spot survives if the "
            "translation changes by at least half as much as the input, in either direction.",
            lesion_tables,
        )
    if charts := figures.build_calibration_charts(evaluations):
        text = "An uncalibrated run outputs no interval, so Gaussian intervals are evaluated."
        yield Section("Calibration", text, [*charts, *select_tables("coverage")])
    yield Section(
        "Out-of-distribution inputs",
        "Each score as an OOD detector, with the source images as in-distribution. An ood_score "
        "above 1 (0 on the logarithmic axis) is flagged. The distance to the mean input needs no "
        "network.",
        select_tables("auroc", "fpr95", "flags"),
    )
    for number, (name, evaluation) in enumerate(evaluations.items(), start=1):
        prefix = f"{number}_" if len(evaluations) > 1 else ""
        charts = list(figures.build_detection_charts(name, evaluation, prefix))
        yield Section(f"Scores of {name}", "Inside and outside the distribution.", charts)
    if not show_images:
        yield Section("Examples", "Pass --show-images to see patients' images and their maps here.")
        return
    strips = [
        strip
        for name, evaluation in evaluations.items()
        for strip in figures.build_example_strips(name, evaluation)
    ]
    yield Section(
        "Examples", "This page shows patients' images. The files beside it do not.", strips
    )


def _build_components_section(run: Run) -> Section:
    tables = []
    for kind, title in _COMPONENT_TITLES.items():
        summaries = {
            name: summary for name, summary in run.record["fitted"].items() if name.endswith(kind)
        }
        if summaries:
            header = ["Part", *(key.replace("_", " ") for key in next(iter(summaries.values())))]
            rows = [
                [name.replace("_", " "), *summary.values()] for name, summary in summaries.items()
            ]
            tables.append(Table(kind, title, header, rows))
    text = (
        ""
        if run.get_fit_summary("intervals")
        else "The variances are not calibrated: see tfunc calibrate."
    )
    return Section("Fitted after training", text, tables)


def _build_training_section(run: Run) -> Section:
    counts = [(name.replace("_", " "), count) for name, count in run.record["counts"].items()]
    elements: list[Chart | Table] = [Table("counts", "Images", ["What", "Number"], counts)]
    history = run.directory.read_history()
    for title, keys in _HISTORY_CHARTS.items():
        if keys[0] in history:
            series = [Series(key, history["epoch"], history[key]) for key in keys]
            elements.append(Chart(f"history_{keys[0]}", title, "Epoch", "Value", series))
    text = f"Method: {run.record['method']}; seed {run.record['seed']}."
    if epoch := run.record.get("best_epoch"):
        text += f" Epoch {epoch} is kept."
    if failure := run.record.get("self_check_failure"):
        text += f" The self-check failed. {failure}"
    return Section("Training", text, elements)
