"""Evaluates a run's translations against aligned targets, and its scores on OOD inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfcommon.data.loader import DEFAULT_FILES, FileOptions, ImageLoader
from tfcommon.errors import InputError, format_quoted
from tfcommon.progress import SILENT, Progress
from tfcommon.runs.fingerprint import DataFingerprint
from tfcommon.runs.stored_run import name_runs
from tfunc.data.corruptions import CORRUPTIONS
from tfunc.data.masks import match_masks
from tfunc.evaluation.measurement import MeasurementOptions, corrupt_cases, measure_cases
from tfunc.evaluation.summary import EvaluationMetrics, EvaluationResult, summarize_measurements
from tfunc.io.domain_checks import require_distinct_images
from tfunc.io.identities import collect_pair_identities
from tfunc.io.pairs import CaseReader
from tfunc.io.scan_lists import ScanLocation
from tfunc.models.run import DEFAULT_SAMPLING_OPTIONS, Draws, Run
from tfunc.reports.run_report import write_comparison, write_report

# Each frame is translated six times (clean, and with five corruptions), so the pixels are limited.
_INITIAL_REPORT_FRAME_RANGE = 4, 24
_INITIAL_REPORT_PIXELS = 1 << 19
_MAX_LESION_FRACTION = 0.9


@dataclass(frozen=True)
class Trial:
    """The data and the options of an evaluation.

    Attributes:
        source: A directory of in-distribution input images.
        target: A directory of aligned targets, matched by file name. Errors and coverage need it.
        strange: Directories of out-of-distribution images, by name.
        corruptions: Names of synthetic corruptions to apply to the source images, or `"all"`.
        draws: The sampling options.
        allow_seen: Whether to accept images and patients that the run was trained on.
        files: The options for reading files.
        show_images: Whether the report shows patients' images.
        masks: A directory of lesion masks on the source images' grids, matched by file name, with
            or without a suffix such as `_seg`. A label above 0 is lesion.
        insert_lesions: Whether to measure how many synthetic spots survive translation.
    """

    source: ScanLocation
    target: ScanLocation | None = None
    strange: Mapping[str, Path] = field(default_factory=dict)
    corruptions: Sequence[str] = ()
    draws: Draws = DEFAULT_SAMPLING_OPTIONS
    allow_seen: bool = False
    files: FileOptions = DEFAULT_FILES
    show_images: bool = False
    masks: Path | None = None
    insert_lesions: bool = False

    @property
    def corruption_names(self) -> list[str]:
        if unknown := set(self.corruptions) - {"all", *CORRUPTIONS}:
            raise InputError(
                f"Unknown corruption {format_quoted(unknown)}. Use {format_quoted(CORRUPTIONS)}."
            )
        names = [name for name in CORRUPTIONS if {name, "all"} & set(self.corruptions)]
        if duplicates := set(names) & set(self.strange):
            raise InputError(
                f"{format_quoted(duplicates)} is a corruption too. Give --ood another name."
            )
        return names


@dataclass(frozen=True)
class ComparisonResult:
    """Each of `systems` has a `system` name, and the fields of an `EvaluationResult`."""

    systems: list[dict[str, Any]]
    page: str


def evaluate(run: Run, trial: Trial, progress: Progress = SILENT) -> EvaluationResult:
    """Evaluates a run, and writes the results to its `report.html`.

    Args:
        run: The trained run.
        trial: The data and the options of the evaluation.
        progress: Receives progress updates and notes.

    Returns:
        The translation, uncertainty and OOD detection metrics.
    """
    evaluation = _evaluate_trial(run, trial, progress)
    calibration_fingerprint = DataFingerprint.from_json(
        run.record.get("calibrated_on") or {"salt": "", "hashes": []}
    )
    remark = ""
    identities = collect_pair_identities(
        evaluation.in_distribution.sources, evaluation.in_distribution.metadata
    )
    if trial.target and any(map(calibration_fingerprint.matches_any_spelling, identities)):
        remark = "The run was calibrated on some of these subjects, so its coverage is optimistic."
        progress.note(remark)
    if run.can_write_report(progress):
        write_report(
            run, evaluation, f"{_describe_sampling(trial.draws)} {remark}", trial.show_images
        )
    return evaluation.result


def compare(
    runs: Sequence[Run], trial: Trial, out: Path = Path("comparison"), progress: Progress = SILENT
) -> ComparisonResult:
    """Evaluates several runs on the same data, without modifying them.

    Args:
        runs: The trained runs.
        trial: The data and the options of the evaluation.
        out: The directory for `comparison.html`.
        progress: Receives progress updates and notes.

    Returns:
        The metrics of each run, and the path of the page.
    """
    from tfcommon.reports.page import require_replaceable_page

    require_replaceable_page(page := out / "comparison.html")
    for run in runs:
        run.validate_sampling(trial.draws, SILENT)
    evaluations = {name: _evaluate_trial(run, trial, progress) for name, run in name_runs(runs)}
    write_comparison(page, evaluations, _describe_sampling(trial.draws), trial.show_images)
    systems = [
        {"system": name, **asdict(evaluation.result)} for name, evaluation in evaluations.items()
    ]
    return ComparisonResult(systems, str(page))


def write_initial_report(
    run: Run,
    source: ScanLocation,
    target: ScanLocation | None,
    files: FileOptions,
    progress: Progress,
    reverse: bool = False,
    show_images: bool = False,
) -> None:
    """Writes the report from a small sample of the images that the run was just fitted to."""
    corruptions = [name for name in CORRUPTIONS if name != "bias"]
    trial = Trial(source, target, {}, corruptions, Draws(reverse=reverse), True, files)
    progress.update("Reporting", 0.0)
    remark = (
        "These are a few of the images that the run was fitted or calibrated on, so the metrics "
        "are optimistic. Run `tfunc evaluate` on held-out images to replace them."
    )
    height, width, _ = run.preprocessing.shape
    max_frames = int(
        np.clip(_INITIAL_REPORT_PIXELS // (height * width), *_INITIAL_REPORT_FRAME_RANGE)
    )
    evaluation = _measure_trial(run, trial, SILENT, max_frames)
    write_report(run, evaluation, f"{_describe_sampling(trial.draws)} {remark}", show_images)
    progress.update("Reporting", 1.0)


def _evaluate_trial(run: Run, trial: Trial, progress: Progress) -> EvaluationMetrics:
    evaluation = _measure_trial(run, trial, progress)
    if trial.target:
        source_digests, target_digests = (
            [pair[side].digest for pair in evaluation.in_distribution.metadata] for side in (0, 1)
        )
        require_distinct_images((trial.source, trial.target), source_digests, target_digests)
    if evaluation.result.flagged > 0.5:
        progress.note(
            f"{run.directory.path} flags {evaluation.result.flagged:.0%} of {trial.source} as "
            "out of distribution. If you did not expect that, check the order of the directories, "
            "and --reverse."
        )
    if not all(spots.inserted for spots in evaluation.result.spots):
        progress.note(
            f"--insert-lesions found no site for some kinds of spot: the foreground of "
            f"{trial.source} is too small, saturated or covered by masks."
        )
    if lesions := evaluation.result.lesions:
        if not lesions.images:
            progress.note(f"No mask in {trial.masks} has a label above 0, so there is no lesion.")
        elif lesions.foreground_fraction > _MAX_LESION_FRACTION:
            progress.note(
                f"Warning: the masks in {trial.masks} cover {lesions.foreground_fraction:.0%} of "
                "the foreground. Check that they are lesion masks, with 0 for other tissue."
            )
        elif not trial.target and lesions.anomaly_auroc is None:
            progress.note(
                f"{run.directory.path} has no anomaly map, so the metrics of --masks need a target."
            )
    return evaluation


def _measure_trial(
    run: Run, trial: Trial, progress: Progress, max_frames: int | None = None
) -> EvaluationMetrics:
    sampling, corruptions, loader = (
        trial.draws,
        trial.corruption_names,
        ImageLoader(trial.files, progress),
    )
    run.validate_sampling(sampling, progress)
    cases = CaseReader(run, trial.source, trial.target, loader, max_frames)
    ood_readers = {
        name: CaseReader(run, directory, None, loader) for name, directory in trial.strange.items()
    }
    masks = match_masks(cases.sources, trial.masks) if trial.masks else None
    in_distribution = measure_cases(
        run,
        cases.iterate_cases("Translating", trial.allow_seen),
        len(cases),
        sampling,
        MeasurementOptions(masks, trial.insert_lesions),
    )
    ood_sets = {
        name: measure_cases(run, reader.iterate_cases(f"Translating {name}"), len(reader), sampling)
        for name, reader in ood_readers.items()
    }
    loader.report_failures()
    if not all(measurements.sources for measurements in (in_distribution, *ood_sets.values())):
        raise InputError("The source or an --ood directory has no readable image. Check the paths.")
    cases.sources, cases.targets = in_distribution.sources, []
    corrupted_sets = {
        name: measure_cases(
            run,
            corrupt_cases(cases.iterate_cases(f"Adding {name}"), name, sampling.seed),
            1,
            sampling,
        )
        for name in corruptions
    }
    return summarize_measurements(
        in_distribution,
        ood_sets,
        corrupted_sets,
        bool(run.get_fit_summary("intervals", sampling.reverse, sampling.fast)),
    )


def _describe_sampling(sampling: Draws) -> str:
    direction = "Target to source" if sampling.reverse else "Source to target"
    method = "in one pass of the student" if sampling.fast else f"with {sampling.samples} samples"
    return f"{direction}, {method}."
