"""Flags out-of-distribution images, and reports which signals exceed the threshold."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfcommon.data.splits import assign_folds
from tfcommon.errors import InputError
from tfcommon.inference.ood_detector import compute_ood_threshold, fit_whitening
from tfcommon.types import Array, Tensor
from tfunc.ood import patch_model, signals
from tfunc.recipes import SIGNALS, validate_false_positive_rate

# These artifacts increase some statistic. The other signals are distances in any direction.
_ONE_SIDED_SIGNALS = ("noise", "blur", "ghosting", "stripes")
# The background is nearly constant, so with a low floor any faint artifact would be "layout".
_FLOORS = {"layout": 0.5, "regions": 0.1, "components": 0.1}
_FOLD_COUNT = 10
# A divisor of `_FOLD_COUNT`, so that the patch models' folds are unions of the others.
_PATCH_FOLD_COUNT = 5
# Without a wider spread, the learned groups would raise the threshold of the other signals.
_LEARNED_SPREAD_FACTOR = 1.25
MIN_IMAGES = 4


class OODDetector(keras.layers.Layer):
    """The OOD detector. It maps images to scores of shape (n, signals), whose threshold is 1.

    Its weights are fitted by `adapt`, not by gradients.

    Attributes:
        patch_models: The density models of the `learned` signal, or None without it.
        means, scales: Each group of statistics' mean, and its inverse deviations or whitening
            matrix. `learned` is the maximum of the last groups; the other signals have one each.
        medians, limits: Each group's median distance, and the excess over it that scores 1.
    """

    def __init__(self, shape: tuple[int, ...], uses_learned_signal: bool, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

        def add_ones(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer="ones", trainable=False)

        sizes = dict(signals.get_signal_sizes(shape))
        # An empty list would add a group to the weights file of a format-1 model.
        self.patch_models = patch_model.build_patch_models(shape) if uses_learned_signal else None
        if self.patch_models:
            for name, size in patch_model.GROUP_SIZES.items():
                sizes[name] = size * len(self.patch_models)
        self.means = [add_ones(f"{name}_mean", sizes[name]) for name in sizes]
        self.scales = [
            add_ones(f"{name}_scale", sizes[name])
            if name in _ONE_SIDED_SIGNALS
            else add_ones(f"{name}_scale", sizes[name], sizes[name])
            for name in sizes
        ]
        self.medians, self.limits = (
            add_ones("medians", len(sizes)),
            add_ones("limits", len(sizes)),
        )
        self.built = True

    @property
    def signal_names(self) -> tuple[str, ...]:
        """The names of the output's columns: `recipes.SIGNALS`, with or without the last."""
        return SIGNALS if self.patch_models else SIGNALS[:-1]

    def call(self, images: Tensor) -> Tensor:
        statistics = signals.measure_signals(images)
        if self.patch_models:
            statistics |= _concatenate_scales([model(images) for model in self.patch_models])
        fits = zip(statistics.values(), self.means, self.scales, strict=True)
        distances = [_compute_distance(*fit) for fit in fits]
        scores = ops.relu((ops.stack(distances, axis=1) - self.medians) / self.limits)
        if not self.patch_models:
            return scores
        index = SIGNALS.index("learned")
        learned = ops.max(scores[:, index:], axis=1, keepdims=True)
        return ops.concatenate([scores[:, :index], learned], axis=1)

    def adapt(self, images: Array, subjects: Array, false_positive_rate: float) -> None:
        """Fits the weights to in-distribution `images`, which have the training shape.

        The threshold is cross-validated by subject, so every image serves both the fit and it.
        """
        validate_false_positive_rate(false_positive_rate)
        if len(subjects) < MIN_IMAGES:
            raise InputError(f"The `ood` flag needs at least {MIN_IMAGES} in-distribution images.")
        folds = assign_folds(
            subjects if len(set(subjects)) > 1 else np.arange(len(subjects)), _FOLD_COUNT
        )
        measured = signals.map_images(signals.measure_signals, images)
        # Batching does not preserve the order of keys.
        statistics = {name: measured[name] for name in SIGNALS[:-1]}
        if self.patch_models:
            by_scale = [
                model.adapt(images, folds % _PATCH_FOLD_COUNT) for model in self.patch_models
            ]
            statistics |= {name: np.array(x) for name, x in _concatenate_scales(by_scale).items()}
        out_of_fold = np.zeros((len(folds), len(statistics)))
        for index, (name, values) in enumerate(statistics.items()):
            for held_out in (folds == fold for fold in np.unique(folds)):
                out_of_fold[held_out, index] = _compute_distance(
                    values[held_out], *_fit_signal(name, values[~held_out])
                )
            center, scale = _fit_signal(name, values)
            self.means[index].assign(center)
            self.scales[index].assign(scale)
        median, upper_quantile = np.quantile(out_of_fold, [0.5, 0.95], axis=0)
        # The standard deviation covers a heavy tail that the quantile of few images misses.
        spread = np.maximum(upper_quantile - median, 1.645 * out_of_fold.std(axis=0)) + 1e-3
        spread[SIGNALS.index("learned") :] *= _LEARNED_SPREAD_FACTOR
        threshold = compute_ood_threshold(
            ((out_of_fold - median) / spread).max(axis=1), false_positive_rate
        )
        self.medians.assign(median.astype(np.float32))
        self.limits.assign((spread * max(threshold, 0.1)).astype(np.float32))


def _concatenate_scales(by_scale: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {
        name: ops.concatenate([statistics[name] for statistics in by_scale], axis=1)
        for name in patch_model.GROUP_SIZES
    }


def _fit_signal(name: str, values: Array) -> tuple[Array, Array]:
    if name in _ONE_SIDED_SIGNALS:
        spread = values.std(axis=0)
        return values.mean(axis=0), 1 / (spread + 0.1 * spread.mean() + 1e-4)
    center, whitening = fit_whitening(values, floor=_FLOORS.get(name, 0.01))
    return center.astype(np.float32), whitening.astype(np.float32)


def _compute_distance(values: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    deviation = ops.subtract(values, center)
    if len(scale.shape) == 1:
        return ops.max(deviation * scale, axis=1)
    return ops.log(ops.norm(ops.matmul(deviation, scale), axis=1) + 1e-3)
