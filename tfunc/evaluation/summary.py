"""Aggregates per-scan measurements into the result of an evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfcommon.types import Array
from tfunc.evaluation import statistics
from tfunc.evaluation.baselines import score_rank_baselines
from tfunc.evaluation.lesions import LesionMetrics, summarize_lesions
from tfunc.evaluation.measurement import Measurements
from tfunc.evaluation.spot_survival import SpotSurvival, summarize_spots
from tfunc.evaluation.statistics import MetricEstimate, to_fields
from tfunc.metrics import ERRORS
from tfunc.recipes import LEVELS, SIGNALS

SCORES = ("aleatoric", "epistemic", "ood_score", "distance")
BASELINES = ("copy", "mean_target")
SCAN_BASELINES = (*BASELINES, "constant", "same_quantile", "opposite_quantile")
SCAN_METRICS = ("scan_psnr", "correlation")


@dataclass(frozen=True)
class Detection:
    """The AUROC of each score on one OOD set, against the source images.

    Attributes:
        distance: The AUROC of a baseline with no network: the distance to the mean training input.
        flagged: The fraction of the set that the OOD detector flags.
        fpr95: For each score, the false-positive rate at a true-positive rate of 95%.
        signals: For each signal of the OOD detector, the fraction of the set that triggers it.
        intervals: 95% confidence intervals, by metric name.
    """

    images: int
    aleatoric: float
    epistemic: float
    ood_score: float
    distance: float
    flagged: float
    fpr95: dict[str, float]
    signals: dict[str, float]
    intervals: dict[str, list[float]]


@dataclass(frozen=True)
class Coverage:
    """The coverage and mean width of the intervals at `level`, in the foreground.

    `constant_width` is the mean width of intervals of one fixed half-width with the same coverage.
    """

    level: float
    coverage: float
    width: float
    constant_width: float
    intervals: dict[str, list[float]]


@dataclass(frozen=True)
class EvaluationResult:
    """Means over images, in grey levels (0 to 255) or their squares. Errors need targets.

    A volume or clip counts as one image, with the mean over its non-empty slices. The masked
    metrics, and all from `nll` on, are computed on the foreground. `intervals` holds 95% confidence
    intervals from a bootstrap over subjects.

    `scan_psnr` and `correlation` are computed on all frames of a scan together. `scan_baselines`
    has both, and with masks `lesion_retention`, for five baselines without a network. `lesions`
    needs `Trial.masks`, and `spots` needs `Trial.insert_lesions`.
    """

    images: int
    subjects: int
    calibrated: bool
    aleatoric: float
    epistemic: float
    flagged: float
    ood: dict[str, Detection]
    intervals: dict[str, list[float]]
    psnr: float | None = None
    ssim: float | None = None
    mae: float | None = None
    masked_psnr: float | None = None
    masked_ssim: float | None = None
    masked_mae: float | None = None
    nll: float | None = None
    rank_correlation: float | None = None
    sparsification_error: float | None = None
    coverage: list[Coverage] = field(default_factory=list)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    scan_psnr: float | None = None
    correlation: float | None = None
    scan_baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    lesions: LesionMetrics | None = None
    spots: list[SpotSurvival] = field(default_factory=list)


@dataclass(frozen=True)
class EvaluationMetrics:
    """An `EvaluationResult`, with the per-scan measurements that its charts need."""

    result: EvaluationResult
    in_distribution: Measurements
    ood_sets: Mapping[str, Measurements]


def summarize_measurements(
    in_distribution: Measurements,
    ood_sets: Mapping[str, Measurements],
    corrupted_sets: Mapping[str, Measurements],
    calibrated: bool,
) -> EvaluationMetrics:
    """`ood_sets` are of other subjects, and `corrupted_sets` of those in `in_distribution`."""
    subject_ids = in_distribution.subjects
    means = _estimate_averages(in_distribution, subject_ids)
    names = ("aleatoric", "epistemic", "nll", *ERRORS, *SCAN_METRICS)
    estimates = {name: means[name] for name in names if name in means}
    estimates |= statistics.estimate_means(
        {"flagged": in_distribution["flagged"]}, subject_ids, are_proportions=True
    )
    optional_fields: dict[str, Any] = {
        "spots": summarize_spots(in_distribution.values, subject_ids)
    }
    if "psnr" in means:
        optional_fields["baselines"] = {
            baseline: {k: means[f"{baseline} {k}"].value for k in ERRORS} for baseline in BASELINES
        }
        scan_metrics = [name for name in (*SCAN_METRICS, "lesion_retention") if name in means]
        optional_fields["scan_baselines"] = {
            baseline: {name: means[f"{baseline} {name}"].value for name in scan_metrics}
            for baseline in SCAN_BASELINES
        }
    pixel_samples = np.hstack([np.empty((3, 0), np.float32), *in_distribution.pixel_samples])
    if "lesion_fraction" in means:
        lesion_count = int(in_distribution["has_lesion"].sum())
        optional_fields["lesions"] = summarize_lesions(
            means, lesion_count, in_distribution.lesion_samples, pixel_samples[2]
        )
    if pixel_errors := in_distribution.pixel_errors:
        estimates |= pixel_errors.estimate_metrics(subject_ids)
        optional_fields["coverage"] = [
            _summarize_coverage(level, means, pixel_samples) for level in LEVELS
        ]
    ood = {
        name: _summarize_detection(
            in_distribution, ood_set, subject_ids, ood_set.subjects + len(subject_ids)
        )
        for name, ood_set in ood_sets.items()
    }
    ood |= {
        name: _summarize_detection(in_distribution, ood_set, subject_ids, subject_ids)
        for name, ood_set in corrupted_sets.items()
    }
    result = EvaluationResult(
        len(subject_ids),
        len(set(subject_ids)),
        calibrated,
        ood=ood,
        **to_fields(estimates),
        **optional_fields,
    )
    return EvaluationMetrics(result, in_distribution, {**ood_sets, **corrupted_sets})


def _estimate_averages(measurements: Measurements, subject_ids: Array) -> dict[str, MetricEstimate]:
    """The median over scans of each retention, which is a ratio, and the mean of other values."""
    values = {
        name: measurements[name] for name in measurements.values if not name.startswith("signal")
    }
    if measurements.rank_profiles:
        values |= score_rank_baselines(measurements.rank_profiles, subject_ids)
    medians = {
        name: statistics.estimate_median(column, subject_ids)
        for name, column in values.items()
        if name.endswith("lesion_retention")
    }
    return statistics.estimate_means(values, subject_ids) | medians


def _summarize_coverage(
    level: float, means: Mapping[str, MetricEstimate], pixel_samples: Array
) -> Coverage:
    estimates = {name: means[f"{name} {level}"] for name in ("coverage", "width")}
    errors, _, mean = pixel_samples
    half_width = np.quantile(errors, min(estimates["coverage"].value, 1))
    constant_width = statistics.compute_constant_width(half_width, mean)
    return Coverage(level, constant_width=constant_width, **to_fields(estimates))


def _summarize_detection(
    in_distribution: Measurements, ood_set: Measurements, subject_ids: Array, ood_subject_ids: Array
) -> Detection:
    detections = {
        name: statistics.estimate_detection(
            in_distribution[name], ood_set[name], (subject_ids, ood_subject_ids)
        )
        for name in SCORES
    }
    estimates = {name: detection["auroc"] for name, detection in detections.items()}
    fields = to_fields(
        estimates
        | statistics.estimate_means(
            {"flagged": ood_set["flagged"]}, ood_subject_ids, are_proportions=True
        )
    )
    fields["intervals"] |= {
        f"fpr95 {name}": detection["fpr"].interval for name, detection in detections.items()
    }
    return Detection(
        len(ood_subject_ids),
        fpr95={name: detection["fpr"].value for name, detection in detections.items()},
        signals={
            name: float(ood_set[f"signal {name}"].mean())
            for name in SIGNALS
            if f"signal {name}" in ood_set.values
        },
        **fields,
    )
