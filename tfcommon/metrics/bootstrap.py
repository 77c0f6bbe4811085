"""95% confidence intervals from a cluster bootstrap, which resamples groups such as patients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tfcommon.types import Array

RESAMPLES = 2000
_MAX_WEIGHTS_PER_CHUNK = 1 << 17


def sample_bootstrap_weights(groups: Array, resample_count: int, rng: np.random.Generator) -> Array:
    """Returns how many times each row's group is sampled, of shape (resample_count, rows)."""
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(distinct_groups)
    shape = (resample_count, group_count)
    samples = rng.integers(group_count, size=shape)
    flat_indices = samples + group_count * np.arange(resample_count)[:, None]
    counts = np.bincount(flat_indices.ravel(), minlength=resample_count * group_count)
    return counts.reshape(shape)[:, group_indices]


@dataclass(frozen=True)
class Estimate:
    """A scalar or vector metric with its bootstrap distribution.

    Attributes:
        value: The metric on the original data.
        resampled: The metric on each resample, of shape (resamples, *value.shape). NaN where it is
            undefined.
        groups: The number of distinct groups.
    """

    value: Array
    resampled: Array
    groups: int

    def __sub__(self, other: Estimate) -> Estimate:
        """Returns the paired difference, since the same groups always give the same resamples."""
        return Estimate(self.value - other.value, self.resampled - other.resampled, self.groups)

    @property
    def _critical_value(self) -> float:
        """Student's t quantile, corrected for the bootstrap's low variance with few groups."""
        from scipy.special import stdtrit

        degrees_of_freedom = self.groups - 1
        if not degrees_of_freedom:
            return np.nan
        return float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(self.groups / degrees_of_freedom))

    @property
    def _standard_error(self) -> Array:
        return np.ma.filled(np.ma.masked_invalid(self.resampled).std(axis=0), np.nan)

    def compute_interval(self) -> Array:
        """Returns Student's t interval around `value`, of shape (*value.shape, 2)."""
        half_width = self._critical_value * self._standard_error
        return np.stack([self.value - half_width, self.value + half_width], axis=-1)

    def compute_proportion_interval(self, fallback_sample_size: Array | int) -> Array:
        """Returns Wilson's interval for a metric in [0, 1], of shape (*value.shape, 2).

        The effective sample size is the one that the bootstrap variance implies.

        Args:
            fallback_sample_size: The sample size where that variance is zero, as for an AUC of 1.
        """
        proportion, variance = np.clip(self.value, 0, 1), self._standard_error**2
        with np.errstate(all="ignore"):
            sample_size = np.where(
                variance > 1e-12, proportion * (1 - proportion) / variance, fallback_sample_size
            )
            shrinkage = self._critical_value**2 / sample_size
            half_width = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
            return np.stack(
                [
                    (proportion + shrinkage / 2 + sign * half_width) / (1 + shrinkage)
                    for sign in (-1, 1)
                ],
                axis=-1,
            )


def bootstrap_metric(
    compute_metrics: Callable[[Array], Mapping[str, Array]], groups: Array
) -> dict[str, Estimate]:
    """Evaluates metrics on the original data and on each resample, with a fixed seed.

    Args:
        compute_metrics: Maps row weights of shape (resamples, rows) to metrics by name, each of
            shape (resamples, ...).
        groups: The group of each row, of shape (rows,).

    Returns:
        An `Estimate` for each metric name.
    """
    rng, max_chunk_size = np.random.default_rng(0), max(1, _MAX_WEIGHTS_PER_CHUNK // len(groups))
    chunk_sizes = np.diff([*range(0, RESAMPLES, max_chunk_size), RESAMPLES])
    chunks = [compute_metrics(sample_bootstrap_weights(groups, size, rng)) for size in chunk_sizes]
    return {
        name: Estimate(
            values[0], np.concatenate([chunk[name] for chunk in chunks]), len(np.unique(groups))
        )
        for name, values in compute_metrics(np.ones((1, len(groups)))).items()
    }
