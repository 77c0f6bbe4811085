"""Upsampling without checkerboard artefacts."""

from typing import Any

import keras
from keras import ops

from tfcommon.types import Shape, Tensor


@keras.saving.register_keras_serializable(package="tfunc")
class ProjectedUpsampling(keras.layers.Layer):
    """A 1×1 convolution to `filters` channels, then nearest-neighbour upsampling by 2.

    Both are one transposed convolution whose four taps share a kernel. With separate taps, a
    generator draws a checkerboard ("Deconvolution and Checkerboard Artifacts").
    """

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters

    def build(self, input_shape: Shape) -> None:
        shape = (1, 1, self.filters, input_shape[-1])
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer="glorot_uniform")

    def call(self, inputs: Tensor) -> Tensor:
        return ops.conv_transpose(inputs, ops.tile(self.kernel, (2, 2, 1, 1)), strides=2)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, *sides, _ = input_shape
        return (batch, *(None if side is None else 2 * side for side in sides), self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters}
