"""An output layer for heteroscedastic Gaussian regression."""

import math
from typing import Any

import keras
from keras import ops

from tfcommon.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="tfunc")
class GaussianHead(keras.layers.Layer):
    """Maps (n, ..., features) to float32 `(mean, variance)`, each of shape (n, ..., units).

    The log-variance is a sigmoid between its bounds, so the likelihood can neither overflow nor
    diverge on pixels that have no error, such as the background.

    Args:
        units: The number of outputs at each position.
        activation: The activation of the mean.
        min_variance: The lower bound, in squared units of the target. The defaults suit targets of
            about unit size.
        max_variance: The upper bound. The variance starts at their geometric mean.

    Example:
        >>> mean, variance = GaussianHead(3)(ops.ones((2, 8, 8, 16)))
        >>> variance.shape
        TensorShape([2, 8, 8, 3])
    """

    def __init__(
        self,
        units: int = 1,
        activation: Any = None,
        min_variance: float = 1e-4,
        max_variance: float = 1e2,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        if units < 1 or not 0 < min_variance < max_variance:
            raise ValueError("Need `units` of at least 1, and 0 < `min_variance` < `max_variance`.")
        self.units, self.activation = units, keras.activations.get(activation)
        self.min_variance, self.max_variance = min_variance, max_variance

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight(
            name="kernel",
            shape=(input_shape[-1], 2 * self.units),
            initializer=keras.initializers.VarianceScaling(0.1),
        )
        self.bias = self.add_weight(name="bias", shape=(2 * self.units,), initializer="zeros")

    def call(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        # Two products are quicker than splitting a last axis as short as an image's channels.
        halves = slice(self.units), slice(self.units, None)
        mean, logits = (
            ops.matmul(inputs, self.kernel[:, half]) + self.bias[half] for half in halves
        )
        log_min, log_range = (
            math.log(self.min_variance),
            math.log(self.max_variance / self.min_variance),
        )
        # Scaled so that the log-variance has a slope of 1 at the start, whatever the bounds.
        return self.activation(mean), ops.exp(
            log_min + log_range * ops.sigmoid(logits * (4 / log_range))
        )

    def compute_output_spec(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        shape = (*inputs.shape[:-1], self.units)
        return keras.KerasTensor(shape, "float32"), keras.KerasTensor(shape, "float32")

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "min_variance": self.min_variance,
            "max_variance": self.max_variance,
        }
