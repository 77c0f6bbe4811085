"""Statistics of each rater and each rating, computed from a model's predictions."""

import math
from dataclasses import dataclass

import numpy as np

from tfaddle import metrics
from tfcommon.types import Array

REFERENCE_IMAGE_COUNT = 256
_MISTAKE_THRESHOLD = 0.05


@dataclass(frozen=True)
class RaterStatistics:
    """One rater's statistics. An undefined value is None.

    Attributes:
        ratings: The number of their ratings.
        strictness: The rater bias: their mean score minus the mean rater's, on the same images.
        consistency: The quadratic kappa between their ratings and the grades predicted for them.
    """

    ratings: int
    strictness: float | None
    consistency: float | None


def compute_rater_statistics(
    raters: Array,
    labels: Array,
    probabilities: Array,
    reference_probabilities: Array,
    population: Array | slice = slice(None),
) -> list[RaterStatistics]:
    """Returns the statistics of each rater.

    Args:
        raters: Rater indices of shape (ratings,).
        labels: Grade indices of shape (ratings,).
        probabilities: Shape (ratings, K), each predicted for the rater of that rating.
        reference_probabilities: Shape (images, raters, K), on the same images for every rater.
        population: Indexes the raters who make up the mean rater.
    """
    mean_scores = metrics.compute_scores(reference_probabilities).mean(axis=0)
    biases = mean_scores - mean_scores[population].mean()
    grades = metrics.compute_median_grades(probabilities)
    statistics = []
    for bias, rows in zip(biases, group_rows_by_rater(raters, len(biases)), strict=True):
        kappa = metrics.quadratic_kappa(labels[rows], grades[rows]) if len(rows) > 1 else math.nan
        statistics.append(
            RaterStatistics(len(rows), float(bias), None if math.isnan(kappa) else kappa)
        )
    return statistics


def group_rows_by_rater(raters: Array, rater_count: int) -> list[Array]:
    order = np.argsort(raters, kind="stable")
    return np.split(order, np.bincount(raters, minlength=rater_count).cumsum()[:-1])


def find_likely_mistakes(labels: Array, probabilities: Array) -> tuple[Array, Array]:
    """Returns the rows of improbable ratings, least probable first, and their tail probabilities.

    The tail includes the label and all more extreme grades, so a rare middle grade is not flagged.
    """
    rows = np.arange(len(labels))
    at_most = probabilities.cumsum(axis=1)[rows, labels]
    at_least = probabilities[:, ::-1].cumsum(axis=1)[:, ::-1][rows, labels]
    tail_probability = np.minimum(at_most, at_least)
    unlikely_rows = np.argsort(tail_probability, kind="stable")[
        : np.count_nonzero(tail_probability < _MISTAKE_THRESHOLD)
    ]
    return unlikely_rows, tail_probability[unlikely_rows]
