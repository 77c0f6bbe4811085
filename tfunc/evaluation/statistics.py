"""Evaluation metrics, with 95% confidence intervals from a bootstrap over subjects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfcommon.metrics import roc
from tfcommon.metrics.bootstrap import bootstrap_metric
from tfcommon.types import Array

_TRUE_POSITIVE_RATE = 0.95
SPARSIFICATION_BINS = 20


@dataclass(frozen=True)
class MetricEstimate:
    value: float
    interval: list[float]


def to_fields(estimates: Mapping[str, MetricEstimate]) -> dict[str, Any]:
    """The fields of a result: each metric's value, and `intervals` with those of all metrics."""
    intervals = {name: estimate.interval for name, estimate in estimates.items()}
    return {name: estimate.value for name, estimate in estimates.items()} | {"intervals": intervals}


def estimate_means(
    values: Mapping[str, Array], subjects: Array, are_proportions: bool = False
) -> dict[str, MetricEstimate]:
    """The mean of each array of per-scan `values`, without its non-finite entries."""
    table = np.array(list(values.values()), float).T
    is_finite = np.isfinite(table)

    def compute_metrics(weights: Array) -> dict[str, Array]:
        return {
            "means": roc.divide_or_nan(weights @ np.where(is_finite, table, 0), weights @ is_finite)
        }

    bootstrap = bootstrap_metric(compute_metrics, subjects)["means"]
    intervals = (
        bootstrap.compute_proportion_interval(bootstrap.groups)
        if are_proportions
        else bootstrap.compute_interval()
    )
    return dict(
        zip(
            values,
            map(MetricEstimate, bootstrap.value.tolist(), intervals.tolist(), strict=True),
            strict=True,
        )
    )


def estimate_median(values: Array, subjects: Array) -> MetricEstimate:
    """The median of the finite per-scan `values`."""
    if not (is_finite := np.isfinite(values)).any():
        return MetricEstimate(np.nan, [np.nan, np.nan])
    finite_values = values[is_finite]

    def compute_metrics(weights: Array) -> dict[str, Array]:
        resamples = (finite_values.repeat(counts) for counts in weights.astype(int))
        return {"median": np.array([np.median(resample) for resample in resamples])}

    bootstrap = bootstrap_metric(compute_metrics, subjects[is_finite])["median"]
    return MetricEstimate(float(bootstrap.value), bootstrap.compute_interval().tolist())


def estimate_proportion(successes: Array, trials: Array, subjects: Array) -> MetricEstimate:
    """The sum of the per-scan counts of `successes`, divided by that of `trials`."""
    if not (has_trials := trials > 0).any():
        return MetricEstimate(np.nan, [np.nan, np.nan])

    def compute_metrics(weights: Array) -> dict[str, Array]:
        return {"proportion": (weights @ successes[has_trials]) / (weights @ trials[has_trials])}

    bootstrap = bootstrap_metric(compute_metrics, subjects[has_trials])["proportion"]
    interval = bootstrap.compute_proportion_interval(bootstrap.groups)
    return MetricEstimate(float(bootstrap.value), interval.tolist())


def compute_constant_width(half_width: float, means: Array, weights: Array | None = None) -> float:
    """The mean width in grey levels of `means` ± `half_width`, clipped to [0, 1]."""
    widths = np.minimum(half_width, means) + np.minimum(half_width, 1 - means)
    return 255 * float(np.average(widths, weights=weights))


def estimate_detection(
    in_distribution_scores: Array, ood_scores: Array, subjects: tuple[Array, Array]
) -> dict[str, MetricEstimate]:
    """Returns `auroc`, and `fpr`: the false-positive rate at a true-positive rate of 95%."""
    classes, scores = (
        np.repeat([0, 1], [len(in_distribution_scores), len(ood_scores)]),
        np.r_[in_distribution_scores, ood_scores],
    )

    def compute_metrics(weights: Array) -> dict[str, Array]:
        negatives, positives = roc.compute_histograms(classes, scores, weights)[1].swapaxes(0, 1)
        return {
            "auroc": roc.compute_area(negatives, positives),
            "fpr": roc.compute_false_positive_rate(negatives, positives, _TRUE_POSITIVE_RATE),
        }

    min_subject_count = min(len(set(ids)) for ids in subjects)
    return {
        name: MetricEstimate(
            float(bootstrap.value),
            bootstrap.compute_proportion_interval(min_subject_count).tolist(),
        )
        for name, bootstrap in bootstrap_metric(compute_metrics, np.concatenate(subjects)).items()
    }


@dataclass(frozen=True)
class PixelErrors:
    """Each pixel's absolute error, total standard deviation and scan index."""

    errors: Array
    deviations: Array
    scans: Array

    def estimate_metrics(self, subjects: Array) -> dict[str, MetricEstimate]:
        """`rank_correlation` and `sparsification_error`. Resamples keep the whole set's ranks."""
        from scipy.stats import rankdata

        a, b = (rankdata(v) / len(v) - 0.5 for v in (self.errors, self.deviations))
        terms = (np.ones(len(a)), a, b, a * a, b * b, a * b)
        sums = np.array([np.bincount(self.scans, term, len(subjects)) for term in terms])
        bin_totals = [
            self._bin_errors(sort_keys, len(subjects))
            for sort_keys in (self.deviations, self.errors)
        ]

        def compute_metrics(weights: Array) -> dict[str, Array]:
            count, *moments = sums @ weights.T
            a, b, aa, bb, ab = (roc.divide_or_nan(moment, count) for moment in moments)
            by_uncertainty, oracle = (
                _compute_remaining_error(weights @ totals) for totals in bin_totals
            )
            stddev_product = np.sqrt(np.maximum((aa - a * a) * (bb - b * b), 0))
            return {
                "rank_correlation": roc.divide_or_nan(ab - a * b, stddev_product),
                "sparsification_error": (by_uncertainty - oracle).mean(axis=1),
            }

        bootstraps = bootstrap_metric(compute_metrics, subjects).items()
        return {
            name: MetricEstimate(float(bootstrap.value), bootstrap.compute_interval().tolist())
            for name, bootstrap in bootstraps
        }

    def compute_sparsification(self) -> list[Array]:
        """The relative MAE as pixels are removed by uncertainty, and by error (the oracle)."""
        scan_count = self.scans.max() + 1
        bin_totals = (
            self._bin_errors(sort_keys, scan_count) for sort_keys in (self.deviations, self.errors)
        )
        return [
            _compute_remaining_error(totals.sum(axis=1, keepdims=True))[0] for totals in bin_totals
        ]

    def compute_reliability(self) -> tuple[Array, Array]:
        """The root mean square of `deviations` and of `errors` in each decile of `deviations`."""
        deciles = np.array_split(np.argsort(self.deviations), min(10, len(self.errors)))
        predicted, observed = (
            np.sqrt([np.square(values[indices]).mean() for indices in deciles])
            for values in (self.deviations, self.errors)
        )
        return predicted, observed

    def _bin_errors(self, sort_keys: Array, scan_count: int) -> Array:
        """Error sums and pixel counts, of shape (2, scan_count, bins), by ascending `sort_keys`."""
        cells = self.scans * SPARSIFICATION_BINS + np.argsort(
            np.argsort(sort_keys)
        ) * SPARSIFICATION_BINS // len(sort_keys)
        sums = [
            np.bincount(cells, weights, scan_count * SPARSIFICATION_BINS)
            for weights in (self.errors, None)
        ]
        return np.reshape(sums, (2, scan_count, SPARSIFICATION_BINS))


def _compute_remaining_error(bin_totals: Array) -> Array:
    errors = roc.divide_or_nan(*bin_totals.cumsum(axis=-1))[:, ::-1]
    return roc.divide_or_nan(errors, errors[:, :1])
