"""The sample of pixels that calibration is fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tfcommon.types import Array, Tensor
from tfunc.data.intensity import transfer_intensity
from tfunc.recipes import FOREGROUND, MAPS

CALIBRATION_PIXEL_COUNT = 120_000
_MAX_RESAMPLED_SUBJECTS = 24
_MAX_STANDARDIZED_MSE_FRACTION = 0.95


@dataclass(frozen=True)
class CalibrationData:
    """A sample of pixels of aligned pairs, with their uncalibrated maps.

    Attributes:
        errors: The target minus the mean.
        foreground: Whether each pixel is above `FOREGROUND` in the input.
        target_statistics: The `measure_intensity` of each pixel's target, of shape (n, 2).
    """

    features: Array
    mean: Array
    aleatoric: Array
    epistemic: Array
    errors: Array
    foreground: Array
    subjects: Array
    target_statistics: Array

    @classmethod
    def from_pairs(
        cls,
        inputs: Array,
        targets: Array,
        target_statistics: Array,
        subjects: Array,
        outputs: Mapping[str, Array],
        pixel_count: int,
    ) -> Self:
        """`outputs` has the maps on the pairs' grid, and `features` at the training scale."""
        rng = np.random.default_rng(0)
        foreground = np.broadcast_to(inputs.mean(axis=-1, keepdims=True) > FOREGROUND, inputs.shape)
        strata = ((foreground, 0.8), (~foreground, 0.2))
        sampled = [
            _subsample_items(np.flatnonzero(mask), int(fraction * pixel_count) + 1, rng)
            for mask, fraction in strata
        ]
        indices = image, row, column, channel = np.unravel_index(
            np.concatenate(sampled), inputs.shape
        )
        height, width = outputs["features"].shape[-2:]
        scaled_indices = (
            find_nearest_indices(row, inputs.shape[1], height),
            find_nearest_indices(column, inputs.shape[2], width),
        )
        features = outputs["features"][image, channel, :, *scaled_indices]
        mean, aleatoric, epistemic = (outputs[name][indices] for name in MAPS)
        errors = targets[indices] - mean
        labels = foreground[indices], subjects[image], target_statistics[image, 0, 0]
        return cls(features, mean, aleatoric, epistemic, errors, *labels)

    def resample_protocols(self, protocols: Array) -> Self:
        """Gives each pixel's target the level and spread of a random one of `protocols`, (n, 2).

        A standardized translation cannot predict its target's gain, which is most of its error. A
        few subjects show that error poorly, whereas the training targets show all of its range.
        Nothing changes for many subjects, for subjects whose levels differ from `protocols`, or if
        one protocol for all would barely lower the error: then the levels vary with the anatomy.
        """
        from scipy import stats

        first_pixels = np.unique(self.subjects, return_index=True)[1]
        levels = self.target_statistics[first_pixels, 0]
        if len(levels) > _MAX_RESAMPLED_SUBJECTS:
            return self
        if stats.mannwhitneyu(levels, protocols[:, 0]).pvalue < 0.05:
            return self

        def compute_errors(statistics: Array) -> Array:
            targets = (self.mean + self.errors)[:, None]
            transferred = transfer_intensity(targets, self.target_statistics, statistics)
            return np.minimum(transferred[:, 0], 1) - self.mean

        mse, standardized_mse = (
            np.square(errors[self.foreground]).mean()
            for errors in (self.errors, compute_errors(np.median(protocols, axis=0)))
        )
        if standardized_mse > _MAX_STANDARDIZED_MSE_FRACTION * mse:
            return self
        sampled = np.random.default_rng(0).choice(protocols, len(self.errors))
        return replace(self, errors=compute_errors(sampled))

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def find_nearest_indices(indices: Tensor, length: Tensor, scaled_length: Tensor) -> Tensor:
    """Maps `indices` on an axis of `length` to their nearest neighbors on one of `scaled_length`.

    Interpolation would give intervals that were not calibrated, and that have lower coverage.
    """
    return (2 * indices + 1) * scaled_length // (2 * length)


def _subsample_items(items: Array, max_count: int, rng: np.random.Generator) -> Array:
    return rng.choice(items, min(max_count, len(items)), replace=False)
