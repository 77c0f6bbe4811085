"""Baselines without a network: a constant in the foreground, and the quantile mappings.

Each maps the rank of a foreground pixel's intensity to an output, and the background to 0. Their
metrics follow from a few sums per rank, so they can be fitted to the other subjects' targets
without reading any scan twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfcommon.io.scan import to_uint16
from tfcommon.types import Array
from tfunc import metrics
from tfunc.evaluation.lesions import LesionRegions

_BIN_COUNT = 64
_BIN_CENTRES = (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT
_LEVEL_EDGES = (np.arange(257) - 0.5) / 255


@dataclass(frozen=True)
class RankProfile:
    """One pair's foreground, binned by the rank of the input's intensity.

    Attributes:
        fractions: The fraction of the scan's pixels in each bin.
        target_means: The mean of the target in each bin.
        target_histogram: The fraction of the target's foreground at each of 256 grey levels.
        target_variance: The variance of the target's foreground.
        target_power: The mean square of the whole target.
        lesion_ranks: The input's median rank in the lesion and in its shell, from 0 to 1.
        lesion_contrast: The target's `metrics.lesion_contrast`. NaN without a lesion.
    """

    fractions: Array
    target_means: Array
    target_histogram: Array
    target_variance: float
    target_power: float
    lesion_ranks: Array
    lesion_contrast: float


def measure_rank_profile(
    inputs: Array, target: Array, foreground: Array, regions: LesionRegions | None
) -> RankProfile:
    """The images have shape (frames, height, width, channels), and `foreground` has no channels."""
    target_power = float(np.square(target).mean(dtype=float))
    lesion_ranks, lesion_contrast = np.full(2, np.nan), np.nan
    if not foreground.any():
        zeros, empty_histogram = np.zeros(_BIN_COUNT), np.zeros(len(_LEVEL_EDGES) - 1)
        return RankProfile(
            zeros, zeros, empty_histogram, 0, target_power, lesion_ranks, lesion_contrast
        )
    levels, target_values = to_uint16(inputs.mean(axis=-1)), target[foreground].mean(axis=-1)
    histogram = np.bincount(levels[foreground], minlength=1 << 16)
    # Equal intensities share their mean rank.
    rank_by_level = (histogram.cumsum() - histogram / 2) / histogram.sum()
    bins = (rank_by_level[levels[foreground]] * _BIN_COUNT).astype(int)
    counts = np.bincount(bins, minlength=_BIN_COUNT)
    if regions and regions.shell.any():
        masks = regions.lesion, regions.shell
        lesion_ranks = np.array([np.median(rank_by_level[levels[mask]]) for mask in masks])
        lesion_contrast = metrics.lesion_contrast(target, *masks)
    return RankProfile(
        counts / foreground.size,
        np.bincount(bins, target_values, _BIN_COUNT) / np.maximum(counts, 1),
        np.histogram(target_values, _LEVEL_EDGES)[0] / len(target_values),
        float(target_values.var(dtype=float)),
        target_power,
        lesion_ranks,
        lesion_contrast,
    )


def score_rank_baselines(profiles: Sequence[RankProfile], subjects: Array) -> dict[str, Array]:
    """Scores each scan with the quantiles of the other subjects' pooled targets.

    A single subject is scored with its own quantiles.

    Returns:
        The per-scan values of each `"<baseline> <metric>"`.
    """
    subject_indices = np.unique(subjects, return_inverse=True)[1]
    histograms = np.zeros((subject_indices.max() + 1, len(_LEVEL_EDGES) - 1))
    for index, profile in zip(subject_indices, profiles, strict=True):
        histograms[index] += profile.target_histogram
    total_histogram = histograms.sum(axis=0)
    values: dict[str, Array] = {}
    for row, (index, profile) in enumerate(zip(subject_indices, profiles, strict=True)):
        other_histogram = total_histogram - histograms[index]
        cumulative = np.cumulative_sum(
            other_histogram if other_histogram.any() else total_histogram, include_initial=True
        )
        quantiles = np.interp(_BIN_CENTRES * cumulative[-1], cumulative, _LEVEL_EDGES).clip(0, 1)
        lookup_tables = {
            "constant": np.full(_BIN_COUNT, quantiles.mean()),
            "same_quantile": quantiles,
            "opposite_quantile": quantiles[::-1],
        }
        for baseline, outputs in lookup_tables.items():
            for metric, value in _score_outputs(profile, outputs).items():
                if (name := f"{baseline} {metric}") not in values:
                    values[name] = np.empty(len(profiles))
                values[name][row] = value
    return values


def _score_outputs(profile: RankProfile, outputs: Array) -> dict[str, float]:
    fractions, target_means = profile.fractions, profile.target_means
    squared_error = profile.target_power + fractions @ (outputs * (outputs - 2 * target_means))
    correlation = np.nan
    if profile.target_variance > 0:
        covariance = np.cov(outputs, target_means, ddof=0, aweights=fractions)
        correlation = metrics.normalize_covariance(
            covariance[0, 1], profile.target_variance, covariance[0, 0]
        )
    # The mappings are monotonic, so the median output is the output at the median rank.
    inside, outside = np.interp(profile.lesion_ranks, _BIN_CENTRES, outputs)
    return {
        "scan_psnr": metrics.convert_to_psnr(squared_error),
        "correlation": correlation,
        "lesion_retention": metrics.divide_contrasts(inside - outside, profile.lesion_contrast),
    }
