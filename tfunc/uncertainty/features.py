"""The local statistics of an input and its translation, from which calibration predicts errors."""

from collections.abc import Mapping

from keras import ops

from tfcommon.types import Tensor
from tfunc.data import filters
from tfunc.recipes import FOREGROUND

# No feature depends on a pixel that is further away.
FEATURE_RADIUS = 7


def count_features(uses_anomaly: bool) -> int:
    return 15 if uses_anomaly else 14


def stack_planes(images: Tensor, maps: Mapping[str, Tensor], uses_anomaly: bool) -> Tensor:
    """Concatenates `images` and their uncalibrated `maps` on the channel axis."""
    planes = [images, maps["mean"], maps["aleatoric"], maps["epistemic"]]
    if uses_anomaly:
        planes.append(maps["anomaly"] if "anomaly" in maps else ops.zeros_like(images))
    return ops.concatenate(planes, axis=-1)


def measure_brightness(planes: Tensor, channels: int) -> Tensor:
    """The brightness of the input and of the translation, of shape (n, channels, 2)."""
    return filters.compute_brightness(ops.stack(_split_planes(planes, channels)[:2], axis=2))


def compute_features(planes: Tensor, brightness: Tensor, channels: int) -> Tensor:
    """Returns the features of `stack_planes`, or of a window of it.

    The shape is (n, channels, features, height, width). The last two features are `brightness`.
    """
    inputs, generated, aleatoric, epistemic, *anomaly = _split_planes(planes, channels)
    foreground = ops.cast(inputs > FOREGROUND, "float32")
    stacked = ops.stack([inputs, generated], axis=2)
    local_mean, local_square = (filters.apply_box_filter(x, 3) for x in (stacked, stacked**2))
    foreground_fractions = [
        filters.apply_box_filter(foreground, size) for size in (5, 2 * FEATURE_RADIUS + 1)
    ]
    parts = [
        ops.log(ops.stack([aleatoric, filters.apply_box_filter(epistemic, 3)], axis=2) + 1e-7),
        stacked,
        local_mean,
        ops.log(ops.relu(local_square - local_mean * local_mean) + 1e-4),
        filters.apply_box_filter(stacked, 9),
        ops.stack([*foreground_fractions, *anomaly], axis=2),
        brightness[..., None, None] + ops.zeros_like(stacked),
    ]
    return ops.concatenate(parts, axis=2)


def _split_planes(planes: Tensor, channels: int) -> list[Tensor]:
    return list(ops.split(ops.transpose(planes, (0, 3, 1, 2)), planes.shape[-1] // channels, 1))
