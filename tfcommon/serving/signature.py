"""Building blocks for the SavedModel signatures of both libraries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfcommon.types import Array, Tensor

type Outputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Signature:
    """One function of a SavedModel. All its inputs and outputs have the batch axis first.

    Attributes:
        example: Synthetic inputs, which define the dtypes, verify the export and warm up a server.
        expected: The Keras model's outputs for `example`. A `_bytes` output holds raw float32.
    """

    function: Callable[..., Outputs]
    example: Mapping[str, Array]
    expected: Mapping[str, Array]

    @property
    def specs(self) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec(
                (*[None] * (value.ndim - 1), value.shape[-1])
                if name in ("image", "volume")
                else (None, *value.shape[1:]),
                tf.string if value.dtype == object else value.dtype,
                name,
            )
            for name, value in self.example.items()
        ]


def assert_in_graph(condition: Tensor, message: str, value: Tensor) -> Tensor:
    """Returns `value`. If any element of `condition` is false, a server returns `message`."""
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])]
    ):
        return tf.identity(value)


def assert_unit_range(image: Tensor) -> Tensor:
    message = "`image` must hold floats in [0, 1]. Divide 8-bit images by 255."
    return assert_in_graph((image >= -0.5) & (image <= 1.5), message, image)


def map_rows(
    function: Callable[..., Outputs], output_dtypes: Mapping[str, Any], *inputs: Tensor
) -> Outputs:
    """Runs `function` on one row of `inputs` at a time."""
    return tf.map_fn(
        lambda row: dict(function(*row)), inputs, fn_output_signature=dict(output_dtypes)
    )


def serialize_floats(values: Tensor) -> Tensor:
    """Row-major little-endian float32 bytes, which are the last field of a serialized tensor."""
    serialized = tf.io.serialize_tensor(tf.cast(values, tf.float32))
    return tf.strings.substr(serialized, -4 * tf.size(values), 4 * tf.size(values))


def make_stacks_signature(
    predict: Callable[..., Outputs],
    model_id: str,
    frames: Array,
    options: Mapping[str, Array],
    expected: Mapping[str, Array],
) -> Signature:
    """The signature for `ServingClient`. Each row is a stack of frames as bytes, with options.

    Bytes are smaller and faster than JSON numbers, and let a server batch rows of any sizes.

    Args:
        predict: Maps a stack and its option values to outputs.
        frames: Example stack of shape (frames, height, width, channels).
        options: Example option values.
        expected: The outputs of `predict` for `frames` and `options`.
    """

    def predict_row(pixels: Tensor, shape: Tensor, *option_values: Tensor) -> Outputs:
        stack = tf.reshape(
            tf.io.decode_raw(pixels, tf.float32), [*tf.unstack(shape), frames.shape[3]]
        )
        return {
            f"{name}_bytes": serialize_floats(value)
            for name, value in predict(assert_unit_range(stack), *option_values).items()
        }

    def predict_rows(*inputs: Tensor) -> Outputs:
        outputs = map_rows(predict_row, {f"{name}_bytes": tf.string for name in expected}, *inputs)
        return {**outputs, "model": tf.fill(tf.shape(inputs[0]), model_id)}

    example = {
        "pixels_bytes": np.array([frames.astype("<f4").tobytes()], object),
        "shape": np.array([frames.shape[:3]], np.int32),
        **{name: value[None] for name, value in options.items()},
    }
    return Signature(
        predict_rows, example, {f"{name}_bytes": value[None] for name, value in expected.items()}
    )
