"""Writes `UncertainCycleGAN.translate` as the endpoints of a SavedModel."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import ops

from tfcommon.data.preprocessing import compute_fitting_size, convert_channels
from tfcommon.errors import InputError
from tfcommon.inference.sliding_window import map_indices
from tfcommon.types import Tensor
from tfunc.data.intensity import measure_intensity
from tfunc.inference import sampling
from tfunc.inference.pipeline import TranslationPipeline
from tfunc.models.state import CycleGANState, make_pipeline
from tfunc.recipes import SAMPLES

_SLICE_BATCH_SIZE = 4
# Keyed by (reverse, fast).
_ENDPOINT_NAMES = {
    (False, False): "serve",
    (True, False): "reverse",
    (False, True): "fast",
    (True, True): "reverse_fast",
}


def export_model(
    model: CycleGANState,
    filepath: str | Path,
    format: str,
    verbose: bool | None,
    input_signature: Sequence[Any] | None,
    options: Mapping[str, Any],
) -> None:
    if format != "tf_saved_model" or keras.config.backend() != "tensorflow" or options:
        raise InputError(
            '`export` supports only `format="tf_saved_model"` on the TensorFlow backend, '
            "without further options."
        )
    from tfcommon.serving.endpoints import write_endpoints

    sampling.check_sampling(model.get_generators(), SAMPLES, 0)
    endpoints = {}
    for (reverse, fast), name in _ENDPOINT_NAMES.items():
        if fast in model.list_fast_values(reverse):
            pipeline = make_pipeline(model, reverse, fast)
            pipeline.require_valid_networks()
            endpoints[name] = make_endpoint(pipeline)
    image = keras.InputSpec("float32", (None, None, None, model.channels), name="image")
    write_endpoints(filepath, endpoints, input_signature or [image], verbose)


def make_endpoint(pipeline: TranslationPipeline) -> Callable[[Tensor], dict[str, Tensor]]:
    """`translate` with its default arguments, as a function that a SavedModel can hold."""
    from tfcommon.serving.signature import assert_unit_range

    graph = pipeline.get_inference_function(resizes=True)

    def translate_images(image: Tensor) -> dict[str, Tensor]:
        samples, seed = ops.array(SAMPLES, "int32"), ops.array(0, "uint32")
        size = pipeline.image_spec.size
        stacks = pipeline.image_spec.make_stacks(assert_unit_range(image))
        return graph(*stacks, samples, seed, compute_fitting_size(image, *size))

    return translate_images


def make_volume_endpoint(pipeline: TranslationPipeline) -> Callable[[Tensor], dict[str, Tensor]]:
    """`translate` of one `Volumes` of shape (slices, height, width, channels), in small batches."""
    import tensorflow as tf

    from tfcommon.serving.signature import assert_unit_range

    graph, spec = pipeline.get_inference_function(resizes=True), pipeline.image_spec

    def translate_volume(volume: Tensor) -> dict[str, Tensor]:
        volume, count = assert_unit_range(volume), ops.shape(volume)[0]
        statistics = measure_intensity(lambda: [convert_channels(volume, 1)], (0, 1, 2, 3), ops)
        arguments = (
            ops.repeat(statistics, _SLICE_BATCH_SIZE, axis=0),
            *(ops.array(SAMPLES, "int32"), ops.array(0, "uint32")),
            compute_fitting_size(volume, *spec.size),
        )

        def translate_slices(index: Tensor) -> dict[str, Tensor]:
            rows = _SLICE_BATCH_SIZE * index + ops.arange(_SLICE_BATCH_SIZE, dtype="int32")
            neighbors = [
                ops.take(volume, ops.clip(rows + offset, 0, count - 1), axis=0)
                for offset in range(-spec.context_slices, spec.context_slices + 1)
            ]
            return dict(graph(ops.concatenate(neighbors, axis=-1), *arguments))

        batches = map_indices(
            translate_slices, -(-count // _SLICE_BATCH_SIZE), pipeline.output_dtypes
        )
        return {
            name: tf.reshape(values, tf.concat([[-1], tf.shape(values)[2:]], 0))[:count]
            for name, values in batches.items()
        }

    return translate_volume
