"""Measures errors, intervals and the anomaly map inside lesion masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfcommon.metrics import roc
from tfcommon.types import Array
from tfunc import metrics
from tfunc.evaluation.statistics import MetricEstimate, compute_constant_width, to_fields
from tfunc.recipes import LEVEL


@dataclass(frozen=True)
class LesionRegions:
    """A lesion and the tissue around it, as booleans of shape (frames, height, width)."""

    lesion: Array
    shell: Array


@dataclass(frozen=True)
class LesionMetrics:
    """Means over the scans that have a lesion, in grey levels. Errors and intervals need targets.

    Attributes:
        images: The number of scans whose mask is not empty.
        foreground_fraction: The fraction of the foreground in the mask; the mean over all scans.
        retention: The median over scans of `metrics.lesion_retention`.
        mae, coverage, width: The error and the 90% interval, inside the masks.
        constant_width: The width inside the masks of intervals of one fixed half-width that have
            the same `coverage`.
        foreground_width, foreground_constant_width: The widths of both intervals over the whole
            foreground of all scans.
        anomaly_auroc: The voxel AUROC of the anomaly map, for lesion against other foreground.
        pooled_anomaly_auroc: The same over the voxels of all scans together, including those
            without a lesion.
        intervals: 95% confidence intervals, by metric name.
    """

    images: int
    foreground_fraction: float
    retention: float | None = None
    mae: float | None = None
    coverage: float | None = None
    width: float | None = None
    constant_width: float | None = None
    foreground_width: float | None = None
    foreground_constant_width: float | None = None
    anomaly_auroc: float | None = None
    pooled_anomaly_auroc: float | None = None
    intervals: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class LesionSamples:
    """Random voxels of each scan, for the metrics that pool scans in bounded memory.

    Attributes:
        errors: For each scan, a (3, voxels) array with the absolute error and predicted mean of
            lesion voxels, and weights that sum to 1.
        anomalies: Arrays of shape (3, voxels) with the class (1 for lesion), the anomaly score,
            and the number of voxels that each one represents.
    """

    errors: list[Array] = field(default_factory=list)
    anomalies: list[Array] = field(default_factory=list)

    def add_errors(
        self, target: Array, mean: Array, max_count: int, rng: np.random.Generator
    ) -> None:
        """`target` and `mean` are the values in one scan's lesion, of shape (values,)."""
        indices = rng.choice(len(mean), min(len(mean), max_count), replace=False)
        weights = np.full(len(indices), 1 / len(indices))
        self.errors.append(np.array([np.abs(target - mean)[indices], mean[indices], weights]))

    def add_anomalies(
        self, scores_by_class: Sequence[Array], max_count: int, rng: np.random.Generator
    ) -> None:
        for label, scores in enumerate(scores_by_class):
            if count := min(len(scores), max_count):
                sample = rng.choice(scores, count, replace=False)
                self.anomalies.append(
                    np.array(np.broadcast_arrays(label, sample, len(scores) / count))
                )


def find_lesion_regions(lesion: Array, foreground: Array, is_volume: bool) -> LesionRegions | None:
    if not lesion.any():
        return None
    return LesionRegions(lesion, metrics.find_lesion_shell(lesion, foreground, is_volume))


def summarize_lesions(
    estimates: Mapping[str, MetricEstimate],
    lesion_count: int,
    samples: LesionSamples,
    foreground_means: Array,
) -> LesionMetrics:
    """Adds the pooled metrics to the `estimates` from per-scan values.

    Args:
        foreground_means: The predicted means of a sample of foreground pixels.
    """
    fields = to_fields(
        {
            name: estimates[f"lesion_{name}"]
            for name in ("retention", "mae", "coverage", "width", "anomaly_auroc")
            if f"lesion_{name}" in estimates
        }
    )
    if samples.errors:
        errors, means, weights = np.hstack(samples.errors)
        coverage = min(fields["coverage"], 1)
        half_width = np.quantile(errors, coverage, weights=weights, method="inverted_cdf")
        fields["constant_width"] = compute_constant_width(half_width, means, weights)
        if len(foreground_means):
            fields["foreground_width"] = estimates[f"width {LEVEL}"].value
            fields["foreground_constant_width"] = compute_constant_width(
                half_width, foreground_means
            )
    if "anomaly_auroc" in fields:
        classes, scores, weights = np.hstack(samples.anomalies)
        _, counts = roc.compute_histograms(classes, scores, weights[None])
        fields["pooled_anomaly_auroc"] = float(roc.compute_area(counts[:, 0], counts[:, 1])[0])
    return LesionMetrics(lesion_count, estimates["lesion_fraction"].value, **fields)
