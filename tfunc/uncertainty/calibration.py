"""Calibrates the variances to the observed translation error, and gives prediction intervals.

At each pixel, a small network reads the raw variances and local statistics of the input and output.
It predicts an aleatoric variance, and the interval's margins below and above the mean. Foreground
and background have separate outputs, since the background's small errors would shrink shared ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tfcommon.compiling import build_optimizer
from tfcommon.data.splits import assign_folds
from tfcommon.errors import InputError, format_count
from tfcommon.inference.sliding_window import sliding_window_inference
from tfcommon.types import Array, Tensor
from tfunc.recipes import FOREGROUND, LEVEL, LEVELS
from tfunc.uncertainty.calibration_data import CalibrationData, find_nearest_indices
from tfunc.uncertainty.conformal import compute_nonconformity, compute_subject_quantile
from tfunc.uncertainty.features import (
    FEATURE_RADIUS,
    compute_features,
    count_features,
    measure_brightness,
    stack_planes,
)

MIN_SUBJECTS = 3
_HIDDEN_UNITS = 32
_FOLD_COUNT, _STEPS, _BATCH_SIZE = 5, 800, 512


@dataclass(frozen=True)
class CalibrationSummary:
    """Cross-validated metrics of the 90% interval, over foreground pixels.

    Attributes:
        subjects: The number of subjects.
        coverage, worst_subject: The mean and the minimum of the subjects' coverage.
        width, mae: The mean interval width and absolute error, in gray levels.
    """

    subjects: int
    coverage: float
    worst_subject: float
    width: float
    mae: float


class Calibration(keras.layers.Layer):
    """The calibration network. Its weights are fitted by `adapt`, not trained with the CycleGAN.

    Attributes:
        feature_min, feature_max: The range to which each feature is clipped.
        hidden_kernel, hidden_bias: The hidden layer's kernel and bias.
        output_kernel, output_bias: The output layer's kernel and bias.
        gain: The factor on the epistemic variance.
        interval_factors: For each of `LEVELS`, the factor on the 90% interval.
    """

    def __init__(self, uses_anomaly: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.uses_anomaly = uses_anomaly
        feature_count = count_features(uses_anomaly)

        def add_zeros(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer="zeros", trainable=False)

        self.feature_min, self.feature_max = (
            add_zeros("feature_min", feature_count, 1),
            add_zeros("feature_max", feature_count, 1),
        )
        self.hidden_kernel, self.hidden_bias = (
            add_zeros("hidden_kernel", _HIDDEN_UNITS, feature_count),
            add_zeros("hidden_bias", _HIDDEN_UNITS, 1),
        )
        self.output_kernel, self.output_bias = (
            add_zeros("output_kernel", 6, _HIDDEN_UNITS),
            add_zeros("output_bias", 6, 1),
        )
        self.gain, self.interval_factors = (
            add_zeros("gain"),
            add_zeros("interval_factors", len(LEVELS)),
        )
        self.built = True

    def call(self, scaled: Tensor, maps: Mapping[str, Tensor]) -> Tensor:
        """Returns `log_spreads` at the training scale, for `Calibration.compute_spreads`."""
        planes, channels = stack_planes(scaled, maps, self.uses_anomaly), scaled.shape[-1]
        brightness = measure_brightness(planes, channels)

        def predict_window(window: Tensor) -> dict[str, Tensor]:
            batch_size, height, width, _ = ops.shape(window)
            features = ops.reshape(
                compute_features(window, brightness, channels),
                (-1, self.feature_min.shape[0], height * width),
            )
            features = ops.minimum(ops.maximum(features, self.feature_min), self.feature_max)
            # relu(x + b) is max(x, −b) + b, which saves a pass over the hidden layer.
            hidden = ops.maximum(ops.matmul(self.hidden_kernel, features), -self.hidden_bias)
            outputs = ops.matmul(self.output_kernel, hidden) + (
                ops.matmul(self.output_kernel, self.hidden_bias) + self.output_bias
            )
            outputs = ops.reshape(outputs, (batch_size, channels, 6, height, width))
            shape = (batch_size, height, width, 6 * channels)
            return {"log_spreads": ops.reshape(ops.transpose(outputs, (0, 3, 4, 2, 1)), shape)}

        output_channels = {"log_spreads": 6 * channels}
        outputs = sliding_window_inference(predict_window, planes, output_channels, FEATURE_RADIUS)
        return outputs["log_spreads"]

    def compute_spreads(
        self, images: Tensor, log_spreads: Tensor, maps: Mapping[str, Tensor], resizes: bool
    ) -> dict[str, Tensor]:
        """Both variances and the 90% interval. `maps` are on the images' own grid."""
        if resizes:
            for axis in (1, 2):
                side, scaled_side = ops.shape(images)[axis], ops.shape(log_spreads)[axis]
                indices = find_nearest_indices(ops.arange(side, dtype="int32"), side, scaled_side)
                log_spreads = ops.take(log_spreads, indices, axis=axis)
        foreground = ops.mean(images, axis=-1, keepdims=True) > FOREGROUND
        epistemic = self.gain * maps["epistemic"]
        aleatoric, below, above = _compute_spreads(
            ops.split(log_spreads, 6, -1), foreground, epistemic
        )
        return {
            "aleatoric": aleatoric,
            "epistemic": epistemic,
            "lower": ops.maximum(maps["mean"] - below, 0),
            "upper": ops.minimum(maps["mean"] + above, 1),
        }

    def adapt(self, data: CalibrationData) -> CalibrationSummary:
        """Fits the weights. All scale factors come from out-of-fold predictions, by subject."""
        foreground, errors, subjects = data.foreground, data.errors, data.subjects
        if (subject_count := len(set(subjects[foreground]))) < MIN_SUBJECTS:
            raise InputError(
                f"Intervals need aligned pairs of at least {MIN_SUBJECTS} subjects that are not "
                f"blank, and these are of {format_count(subject_count, 'subject')}."
            )
        # Features are clipped to the fitted range, since the regression cannot extrapolate.
        feature_min, feature_max = np.quantile(data.features, [0.001, 0.999], axis=0)
        features = data.features.clip(feature_min, feature_max)
        center, scale = (
            features[foreground].mean(axis=0),
            1 / (features[foreground].std(axis=0) + 1e-2),
        )
        mse = float(np.square(errors[foreground]).mean()) + 1e-8
        # One scalar gain: a free fit could remove the epistemic variance, or its rise on OOD input.
        gain = mse / (data.aleatoric + data.epistemic)[foreground].mean()
        columns = [errors / mse**0.5, foreground, gain * data.epistemic / mse]
        weights, (variance, *margins) = _fit_regressors(
            (features - center) * scale, columns, subjects
        )

        # Absolute errors gave the variances their shape, and squared errors give them their scale.
        rescale = float(np.mean(np.square(errors[foreground]) / variance[foreground])) + 1e-12
        factors = [
            compute_subject_quantile(
                compute_nonconformity(errors, *margins)[selection], subjects[selection], LEVEL
            )
            + 1e-9
            for selection in (foreground, foreground if foreground.all() else ~foreground)
        ]
        output_scales = [[rescale, *[factor / rescale**0.5] * 2] for factor in factors]
        mean = data.mean[foreground]
        clipped_margins = np.minimum(
            factors[0] * np.array(margins)[:, foreground], [mean, 1 - mean]
        )
        scores, subjects = (
            compute_nonconformity(errors[foreground], *clipped_margins),
            subjects[foreground],
        )
        hidden_kernel, hidden_bias, output_kernel, output_bias = weights
        fitted = {
            "feature_min": feature_min,
            "feature_max": feature_max,
            "hidden_kernel": hidden_kernel.T * scale,
            "hidden_bias": hidden_bias - (center * scale) @ hidden_kernel,
            "output_kernel": output_kernel.T,
            "output_bias": output_bias + np.log(output_scales).ravel(),
            "gain": gain * rescale / mse,
            "interval_factors": [
                1 if level == LEVEL else compute_subject_quantile(scores, subjects, level)
                for level in LEVELS
            ],
        }
        for name, value in fitted.items():
            getattr(self, name).assign(
                np.reshape(value, getattr(self, name).shape).astype("float32")
            )
        coverages = [np.mean(scores[subjects == subject] <= 1) for subject in np.unique(subjects)]
        gray_levels = (
            255 * clipped_margins.sum(axis=0).mean(),
            255 * np.abs(errors[foreground]).mean(),
        )
        return CalibrationSummary(
            subject_count, *map(float, (np.mean(coverages), min(coverages), *gray_levels))
        )


def _compute_spreads(
    log_spreads: list[Tensor], foreground: Tensor, epistemic: Tensor
) -> tuple[Tensor, ...]:
    """The aleatoric variance, and the lower and upper margins, which grow with either variance."""
    aleatoric, below, above = (
        ops.exp(ops.where(foreground, log_spreads[i], log_spreads[i + 3])) for i in range(3)
    )
    deviation = ops.stop_gradient(ops.sqrt(aleatoric + epistemic))
    return aleatoric, below * deviation, above * deviation


def _fit_regressors(
    features: Array, columns: list[Array], subjects: Array
) -> tuple[list[Array], list[Array]]:
    """Trains one network without each fold of subjects, and one on all, as a single model.

    Args:
        columns: The errors in units of their RMS, the foreground mask, and the epistemic variance.

    Returns:
        The last network's weights, and each pixel's out-of-fold total variance and two margins.
    """
    folds, rng, network_count = (
        assign_folds(subjects, _FOLD_COUNT),
        np.random.default_rng(0),
        _FOLD_COUNT + 1,
    )
    initializer = keras.initializers.RandomNormal(stddev=0.2, seed=0)
    dense = keras.layers.EinsumDense
    model = keras.Sequential(
        [
            keras.Input(features.shape[1:]),
            dense(
                "bf,nfh->bnh",
                (network_count, _HIDDEN_UNITS),
                "relu",
                "nh",
                initializer,
                initializer,
                dtype="float32",
            ),
            dense("bnh,nho->bno", (network_count, 6), None, "no", "zeros", dtype="float32"),
        ]
    )

    def predict_spreads(targets: Tensor, log_spreads: Tensor) -> tuple[Tensor, ...]:
        log_spreads, epistemic = (
            ops.unstack(ops.clip(log_spreads, -20, 20), 6, axis=-1),
            targets[:, 2:3],
        )
        aleatoric, below, above = _compute_spreads(log_spreads, targets[:, 1:2] > 0, epistemic)
        return aleatoric + epistemic, below, above

    def compute_loss(targets: Tensor, log_spreads: Tensor) -> Tensor:
        errors, (variance, below, above) = targets[:, :1], predict_spreads(targets, log_spreads)
        laplace = ops.log(variance) / 2 + ops.sqrt(2 * (ops.square(errors) + 1e-4) / variance)
        # The interval score, with log-damped misses, so that outlier subjects do not widen it.
        miss_penalty = ops.log1p((ops.relu(errors - above) + ops.relu(-below - errors)) / 0.35)
        losses = 3 * laplace + below + above + 11 * miss_penalty
        return ops.sum(
            losses * (1 - ops.one_hot(ops.cast(targets[:, 3], "int32"), network_count)), axis=1
        )

    targets = np.stack([*columns, folds], axis=1, dtype=np.float32)
    rows = rng.integers(len(features), size=_STEPS * _BATCH_SIZE)
    inputs = features[rows].astype(np.float32)
    # Whole-image features could identify subjects, so they get more noise with fewer subjects.
    inputs[:, -2:] += rng.normal(0, 3.2 / len(set(subjects)) ** 0.5, (len(rows), 2))
    schedule = keras.optimizers.schedules.CosineDecay(0.02, _STEPS)
    model.compile(
        keras.optimizers.Adam(schedule), compute_loss, jit_compile=False, steps_per_execution=100
    )
    build_optimizer(model)
    model.fit(inputs, targets[rows], batch_size=_BATCH_SIZE, shuffle=False, verbose=0)
    out_of_fold = ops.convert_to_numpy(model(features.astype(np.float32)))[
        np.arange(len(features)), folds
    ]
    spreads = [
        ops.convert_to_numpy(x)[:, 0] for x in predict_spreads(targets, out_of_fold[:, None])
    ]
    return [weight[-1] for weight in model.get_weights()], spreads
