"""The level and spread of a scan's foreground, and how the intensities of two domains relate."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfcommon.types import Array, Tensor
from tfunc.data import contrast

# As a fraction of the level.
AIR_INTENSITY = 1 / 16
_MAX_EXPONENT = 2.0
# A nearly blank scan is not amplified into tissue.
_MAX_GAIN = 4.0
_MIN_POLARITY = 0.2
_MIN_PAIRED_CORRELATION = 0.2
_MAX_UNRELATED_CORRELATION = 0.5
# The standard deviation of the log level, under which a domain's scans share one gain.
_MIN_LEVEL_VARIATION = 0.02


def measure_intensity(
    get_chunks: Callable[[], Iterable[Tensor]], axis: tuple[int, ...], xp: Any = np
) -> Tensor:
    """The foreground's mean (level), and its mean absolute deviation over that mean (spread).

    Args:
        get_chunks: Returns the parts of the images, of shape (n, height, width, channels). It is
            called once for each of three passes, so that a volume is never held whole.
        axis: (1, 2, 3) for each image's statistics, or (0, 1, 2, 3) for those of a volume.
        xp: `numpy` or `keras.ops`.

    Returns:
        Shape (n, 1, 1, 2), or (1, 1, 1, 2) for a volume. Both values are positive.
    """

    def compute_weighted_mean(compute: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        total = weight = 0.0
        for chunk in get_chunks():
            values, weights = compute(xp.maximum(chunk, 0.0))
            total += xp.sum(values * weights, axis=axis, keepdims=True)
            weight += xp.sum(weights, axis=axis, keepdims=True)
        return total / (weight + 1e-6) + 1e-4

    brightness = compute_weighted_mean(lambda x: (x, x))

    def weigh_foreground(x: Tensor) -> Tensor:
        # A ramp, since a threshold would turn a rounding error into a different foreground.
        return xp.clip(8 * x / brightness - 1.5, 0.0, 1.0)

    level = compute_weighted_mean(lambda x: (x, weigh_foreground(x)))
    spread = compute_weighted_mean(lambda x: (xp.abs(x / level - 1), weigh_foreground(x)))
    return xp.concatenate([level, spread], axis=-1)


def transfer_intensity(
    values: Tensor, statistics: Tensor, new_statistics: Tensor, xp: Any = np
) -> Tensor:
    """Changes `values` by a gain and an exponent, from one `measure_intensity` to about another."""
    new_level, new_spread = new_statistics[..., :1], new_statistics[..., 1:]
    level = xp.maximum(statistics[..., :1], new_level / _MAX_GAIN)
    exponent = xp.clip(new_spread / statistics[..., 1:], 1 / _MAX_EXPONENT, _MAX_EXPONENT)
    return new_level * xp.power(xp.maximum(values, 0.0) / level, exponent)


def estimate_polarity(source: Any, target: Any) -> int:
    """−1 if structures that are dark in one domain are bright in the other, 1 if not, 0 if unclear.

    It compares the skewness of fine detail, so the images need not be paired.
    """
    signs = []
    for images in (source, target):
        statistics = contrast.measure_contrast(images)
        standard_error = statistics.stddev[0] / statistics.image_count**0.5
        is_clear = abs(statistics.mean[0]) > max(_MIN_POLARITY, 3 * standard_error)
        signs.append(np.sign(statistics.mean[0]) if is_clear else 0)
    return int(signs[0] * signs[1])


def measure_paired_polarity(source: Array, target: Array) -> int:
    """Like `estimate_polarity`, from the correlation of aligned images' fine detail."""
    from scipy import ndimage

    details = [
        ndimage.gaussian_filter(grey, (0, 0.7, 0.7)) - ndimage.gaussian_filter(grey, (0, 2, 2))
        for grey in (source.mean(axis=-1), target.mean(axis=-1))
    ]
    # The foreground's boundary has the same polarity in every contrast.
    smoothed = ndimage.uniform_filter(source.mean(axis=-1), (1, 3, 3))
    is_tissue = smoothed > np.average(smoothed, weights=np.abs(smoothed) + 1e-6) / 2
    interior = ndimage.minimum_filter(is_tissue, (1, 7, 7))
    agreement = np.sign(details[0] * details[1])[interior]
    weights = np.abs(details[0])[interior]
    correlation = np.sum(agreement * weights) / (weights.sum() + 1e-6)
    return int(np.sign(correlation)) if abs(correlation) > _MIN_PAIRED_CORRELATION else 0


def are_levels_unrelated(source_levels: Array, target_levels: Array) -> bool:
    """Whether the levels of aligned pairs vary independently, as the gains of two MRI scans do."""
    source, target = np.log(source_levels), np.log(target_levels)
    if min(source.std(), target.std()) < _MIN_LEVEL_VARIATION:
        return False
    return bool(np.corrcoef(source, target)[0, 1] < _MAX_UNRELATED_CORRELATION)
