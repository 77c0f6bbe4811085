"""The statistics of the `learned` signal: how well a density model of patches fits an image."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from tfcommon.types import Array, Tensor
from tfunc.ood import signals
from tfunc.ood.mixture import COMPONENT_COUNT, Mixture, assign_components, estimate_mixture

_PATCH_SIDE = 5
_PATCH_SIZE = _PATCH_SIDE**2
_MAX_DENSE_SIDE = 64
_MIN_MULTISCALE_SIDE = 48
_MAX_FIT_PATCHES = 20_000
_WINDOW_SIDES = (3, 7)
_BAND_COUNT = 2
# Each group has its own distance, so that many statistics do not dilute the outliers among a few.
GROUP_SIZES = {
    "components": (_BAND_COUNT + 1) * COMPONENT_COUNT,
    "extremes": 3 * len(_WINDOW_SIDES) + 5,
    "regions": _BAND_COUNT * signals.BLOCK_COUNT**2,
}


class PatchModel(keras.layers.Layer):
    """A Gaussian mixture of grayscale patches at one scale.

    It maps images to (n, statistics) for each of `GROUP_SIZES`.
    The weights are moments of many patches, without their positions, and contain no image.

    Attributes:
        factor: The factor by which images are downsampled.
        strides: The distance between patches along each axis. The patches cover the image.
    """

    def __init__(self, shape: tuple[int, ...], factor: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.factor = factor
        self.strides = tuple(
            min(-(-(side // factor) // _MAX_DENSE_SIDE), _PATCH_SIDE) for side in shape[:2]
        )
        self.whitening, self.offsets, self.log_weights = (
            self.add_weight(name=name, shape=weight_shape, initializer="zeros", trainable=False)
            for name, weight_shape in [
                ("whitening", (_PATCH_SIZE, COMPONENT_COUNT, _PATCH_SIZE)),
                ("offsets", (COMPONENT_COUNT, _PATCH_SIZE)),
                ("log_weights", (COMPONENT_COUNT,)),
            ]
        )
        self.built = True

    def call(self, images: Tensor) -> dict[str, Tensor]:
        mixture = Mixture(self.whitening, self.offsets, self.log_weights)
        return _measure_fit(self._downsample_images(images), mixture, self.strides)

    def adapt(self, images: Array, folds: Array) -> dict[str, Array]:
        """Fits the mixture to in-distribution `images`, whose fold indices are `folds`.

        Returns:
            The statistics of `images`, each under means and covariances of the other folds.
            Only the assignment of patches to components is shared, so that the components of
            all folds correspond.
        """
        gray = signals.map_images(self._downsample_images, images)
        patches, image_indices = _sample_patches(gray[..., 0])
        responsibilities = assign_components(patches)
        for name, value in vars(estimate_mixture(patches, responsibilities)).items():
            getattr(self, name).assign(value)
        statistics = {
            name: np.zeros((len(images), size), np.float32) for name, size in GROUP_SIZES.items()
        }
        for fold in np.unique(folds):
            rows = folds[image_indices] != fold
            mixture = estimate_mixture(patches[rows], responsibilities[rows])
            measure = partial(_measure_fit, mixture=mixture, strides=self.strides)
            for name, values in signals.map_images(measure, gray[folds == fold]).items():
                statistics[name][folds == fold] = values
        return statistics

    def _downsample_images(self, images: Tensor) -> Tensor:
        gray = ops.mean(images, axis=-1, keepdims=True)
        return gray if self.factor == 1 else ops.average_pool(gray, self.factor)


def build_patch_models(shape: tuple[int, ...]) -> list[PatchModel]:
    """A model at full resolution and, unless images of `shape` are too small, a coarse one."""
    coarse_factor = max(2, min(shape[:2]) // _MAX_DENSE_SIDE)
    factors = (1, coarse_factor) if min(shape[:2]) >= _MIN_MULTISCALE_SIDE else (1,)
    return [PatchModel(shape, factor) for factor in factors]


def _sample_patches(gray: Array) -> tuple[Array, Array]:
    """Returns patches of shape (count, `_PATCH_SIZE`), and the index of each one's image."""
    rng = np.random.default_rng(0)
    windows = sliding_window_view(gray, (_PATCH_SIDE, _PATCH_SIDE), axis=(1, 2))
    image_count, height, width = windows.shape[:3]
    count = min(height * width, -(-_MAX_FIT_PATCHES // image_count))
    positions = np.concatenate([rng.choice(height * width, count, replace=False) for _ in gray])
    image_indices = np.arange(image_count).repeat(count)
    patches = windows[image_indices, *np.divmod(positions, width)].reshape(-1, _PATCH_SIZE)
    # A constant background would otherwise occupy several components.
    is_kept = (patches.std(axis=1) > 1e-3) | (np.arange(len(patches)) % count % 10 == 0)
    return patches[is_kept], image_indices[is_kept]


def _measure_fit(gray: Tensor, mixture: Mixture, strides: tuple[int, ...]) -> dict[str, Tensor]:
    """Summarizes the whitened patches' energies, whose expected value under `mixture` is 1."""
    kernel = ops.reshape(mixture.whitening, (_PATCH_SIDE, _PATCH_SIDE, 1, -1))
    whitened = ops.conv(gray, kernel, strides) - ops.reshape(mixture.offsets, (-1,))
    _, height, width, _ = whitened.shape
    squares = ops.reshape(ops.square(whitened), (-1, COMPONENT_COUNT * _PATCH_SIZE))
    # The fine detail is in each component's low-variance directions.
    is_fine = np.arange(_PATCH_SIZE)[:, None] < _PATCH_SIZE // 2
    fine, coarse = (
        ops.reshape(
            ops.matmul(squares, np.kron(np.eye(COMPONENT_COUNT), mask).astype(np.float32)),
            (-1, height, width, COMPONENT_COUNT),
        )
        for mask in (is_fine, ~is_fine)
    )
    responsibilities = ops.softmax(-0.5 * (fine + coarse) + mixture.log_weights)
    energies = [responsibilities * band / (_PATCH_SIZE / 2) for band in (fine, coarse)]
    counts = ops.sum(responsibilities, axis=(1, 2))
    # The prior of 5 patches stabilizes the mean energy of a component that an image lacks.
    components = [ops.log((ops.sum(band, axis=(1, 2)) + 5) / (counts + 5)) for band in energies]
    maps = [ops.sum(band, axis=-1) for band in energies]
    log_maps = [ops.log(band + 0.1) for band in maps]
    return {
        "components": ops.concatenate([*components, ops.sqrt(counts / (height * width))], axis=1),
        "extremes": _measure_extremes(maps[0] + maps[1], log_maps[0] - log_maps[1]),
        "regions": ops.concatenate([signals.compute_block_means(x) for x in log_maps], axis=1),
    }


def _measure_extremes(energy: Tensor, log_ratio: Tensor) -> Tensor:
    """The extremes of maps of the energy, and of the log of its fine band over its coarse band."""
    _, height, width = energy.shape
    planes = ops.stack([energy, log_ratio, -log_ratio], axis=-1)
    statistics = [ops.max(energy, axis=(1, 2))[:, None]]
    for side in _WINDOW_SIDES:
        means = ops.average_pool(planes, (min(side, height), min(side, width)), (side + 1) // 2)
        statistics.append(ops.max(means, axis=(1, 2)))
    for axis in (1, 2):
        # A fault in one row or column is a step in the profile along the other axis.
        steps = ops.diff(ops.mean(energy, axis=axis))
        statistics.append(ops.max(ops.stack([steps, -steps], axis=-1), axis=1))
    # This is logarithmic for large values, since the energies have a heavy tail.
    return ops.arcsinh(ops.concatenate(statistics, axis=1))
