"""Image statistics for OOD detection. None depends on the network or on a known corruption."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from keras import ops

from tfcommon.inference.batching import compute_batch_size, run_in_batches
from tfcommon.types import Array, Tensor
from tfunc.data import filters

_KNOT_COUNT = 9
_BAND_EDGES = (0, 0.04, 0.12, 0.24, 0.37, 0.51)
BLOCK_COUNT = 8
_MIN_PYRAMID_SIDE = 48
_MAX_BATCH_SIZE = 64


def measure_signals(images: Tensor) -> dict[str, Tensor]:
    """(n, statistics) for each signal but `learned`, from images of a fixed size in [0, 1]."""
    gray = ops.mean(images, axis=-1)
    real, imaginary = ops.fft2((gray, ops.zeros_like(gray)))
    power = real * real + imaginary * imaginary
    # The floor is the power of rounding to 8 bits, roughly.
    log_power = ops.log(power + 2.5e-6 * gray.shape[1] * gray.shape[2])
    return {
        "contrast": _measure_histogram(images),
        "noise": _measure_noise(gray),
        "blur": _measure_blur(gray),
        "ghosting": _measure_ghosting(log_power),
        "stripes": _flatten_images(ops.log(power[:, :, : gray.shape[2] // 2 + 1] + 1)),
        "texture": _flatten_images(ops.log(_pool_values(power, _make_band_weights) + 1e-4)),
        "layout": compute_block_means(gray),
        "local": _measure_local_extremes(gray),
    }


@cache
def get_signal_sizes(shape: tuple[int, ...]) -> dict[str, int]:
    """The number of each signal's statistics, for images of that shape."""
    return {
        name: values.shape[1] for name, values in measure_signals(ops.zeros((1, *shape))).items()
    }


def map_images(function: Callable[[Array], Any], images: Array) -> Any:
    """Applies `function` to `images`, in batches that bound the memory."""
    size = compute_batch_size(images.shape[1] * images.shape[2], _MAX_BATCH_SIZE)
    return run_in_batches(function, np.split(images, range(size, len(images), size)))


def compute_block_means(planes: Tensor) -> Tensor:
    """Maps (n, height, width) `planes` to their means in `BLOCK_COUNT` ** 2 blocks."""
    return _flatten_images(_pool_values(planes, _make_block_weights))


def _measure_histogram(images: Tensor) -> Tensor:
    _, height, width, channels = images.shape
    values = ops.reshape(ops.transpose(images, (0, 3, 1, 2)), (-1, channels, 1, height * width))
    knots = ops.arange(_KNOT_COUNT, dtype="float32")[:, None]
    frequencies = ops.mean(ops.relu(1 - ops.abs(values * (_KNOT_COUNT - 1) - knots)), axis=-1)
    return _flatten_images(ops.sqrt(frequencies))


def _measure_noise(gray: Tensor) -> Tensor:
    """The finest detail overall and in tissue, as means of logarithms, which ignore edges."""
    fine = ops.log(ops.square(ops.diff(ops.diff(gray, 2, 1), 2, 2) / 6) + 1e-6)
    tissue = ops.square(gray[:, 1:-1, 1:-1]) + 1e-6
    return ops.stack(
        [
            filters.compute_mean(fine),
            filters.compute_mean(fine * tissue) / filters.compute_mean(tissue),
        ],
        1,
    )


def _measure_blur(gray: Tensor) -> Tensor:
    """Along each axis, the energy of coarse detail over that of fine detail."""
    ratios = []
    for axis in (1, 2):
        coarse = ops.diff(gray, 1, axis)
        energies = [
            filters.compute_mean(ops.square(x)) for x in (coarse, ops.diff(coarse, 2, axis))
        ]
        ratios.append(ops.log(energies[0] + 1e-8) - ops.log(energies[1] + 1e-8))
    return ops.stack(ratios, axis=1)


def _measure_ghosting(log_power: Tensor) -> Tensor:
    """The cepstrum, in which a faint copy of an image is one peak, at its shift."""
    _, height, width = log_power.shape
    cepstrum = ops.fft2((log_power, ops.zeros_like(log_power)))[0] / (height * width)
    rows, columns = (np.abs(np.fft.fftfreq(side, 1 / side)) for side in (height, width))
    # The shortest shifts describe sharpness.
    is_long_shift = np.hypot(rows[:, None], columns) > 3
    return _flatten_images((cepstrum * is_long_shift.astype(np.float32))[:, : height // 2 + 1])


def _measure_local_extremes(gray: Tensor) -> Tensor:
    """The brightest plateau, the darkest and brightest spots, and the flattest tissue, by size."""
    brightness, statistics = filters.compute_brightness(gray)[:, None], []
    while True:
        low = high = gray
        for radius in range(1, min(4, min(gray.shape[1:]) // 2)):
            low, high = (
                filters.apply_extremum_filter(low, ops.minimum),
                filters.apply_extremum_filter(high, ops.maximum),
            )
            local_mean = filters.apply_box_filter(gray, 4 * radius + 3)[
                :, radius:-radius, radius:-radius
            ]
            peaks = [ops.max(x, axis=(1, 2)) for x in (low, local_mean - high, low - local_mean)]
            flatness = ops.max((ops.abs(low) + 0.01) / (high - low + 0.01), axis=(1, 2))
            statistics += [
                ops.stack(peaks, axis=1) / brightness,
                peaks[0][:, None],
                ops.log(flatness)[:, None],
            ]
        if min(gray.shape[1:]) < 2 * _MIN_PYRAMID_SIDE:
            return ops.concatenate(statistics, axis=1)
        gray = ops.average_pool(gray[..., None], 2)[..., 0]


def _pool_values(values: Tensor, make_weights: Callable[[int], Array]) -> Tensor:
    masks = (make_weights(side).astype(np.float32) for side in values.shape[1:])
    rows, columns = (mask / np.maximum(mask.sum(axis=1, keepdims=True), 1) for mask in masks)
    return ops.matmul(rows, ops.matmul(values, columns.T))


def _make_band_weights(side: int) -> Array:
    frequencies = np.abs(np.fft.fftfreq(side))
    return np.array(
        [(low <= frequencies) & (frequencies < high) for low, high in pairwise(_BAND_EDGES)]
    )


def _make_block_weights(side: int) -> Array:
    return np.arange(side) * BLOCK_COUNT // side == np.arange(BLOCK_COUNT)[:, None]


def _flatten_images(values: Tensor) -> Tensor:
    return ops.reshape(values, (-1, int(np.prod(values.shape[1:]))))
