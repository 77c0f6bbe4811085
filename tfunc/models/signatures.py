"""The serving signatures of a tfunc run's SavedModel."""

from functools import partial

import numpy as np
import tensorflow as tf

from tfcommon.serving.encoded import decode_image, encode_examples
from tfcommon.serving.signature import (
    Outputs,
    Signature,
    assert_in_graph,
    make_stacks_signature,
    map_rows,
    serialize_floats,
)
from tfcommon.types import Array, Tensor
from tfunc.data.volumes import Volumes
from tfunc.models.endpoints import make_endpoint, make_volume_endpoint
from tfunc.models.run import Run
from tfunc.models.state import make_pipeline
from tfunc.recipes import MAX_SAMPLES, SAMPLES


def build_signatures(run: Run, probe: Array) -> dict[str, Signature]:
    model, preprocessing = run.model, run.preprocessing
    # Keyed by (reverse, fast). Their graphs are cached, so each network is traced and stored once.
    pipelines = {
        (reverse, fast): make_pipeline(model, reverse, fast)
        for reverse in (False, True)
        for fast in model.list_fast_values(reverse)
    }
    expected = {key: model.translate(probe, SAMPLES, 0, *key).arrays for key in pipelines}
    default_outputs, spec = expected[False, False], pipelines[False, False].image_spec

    def add_default_maps(outputs: Outputs) -> Outputs:
        """All branches of `stacks` need the same outputs, so unfitted maps are constant."""
        zeros = 0 * outputs["mean"]
        defaults = {"lower": zeros, "upper": zeros + 1}
        if model.recipe.is_local:
            defaults["anomaly"] = zeros
        return {**defaults, **outputs}

    def build_image_signature(key: tuple[bool, bool]) -> Signature:
        return Signature(make_endpoint(pipelines[key]), {"image": probe}, expected[key])

    encoded_names = {
        name: f"{name}_bytes" if value.ndim == 4 else name
        for name, value in default_outputs.items()
    }

    def translate_encoded_image(data: Tensor) -> Outputs:
        images = decode_image(data, model.channels)[None]
        outputs = {k: v[0] for k, v in make_endpoint(pipelines[False, False])(images).items()}
        gray_levels = tf.saturate_cast(tf.round(255 * outputs["mean"]), tf.uint8)
        encoded = {
            encoded_name: outputs[name] if encoded_name == name else serialize_floats(outputs[name])
            for name, encoded_name in encoded_names.items()
        }
        return {**encoded, "png_bytes": tf.io.encode_png(gray_levels)}

    def translate_bytes(image_bytes: Tensor) -> Outputs:
        dtypes = {
            encoded_name: default_outputs[name].dtype if encoded_name == name else tf.string
            for name, encoded_name in encoded_names.items()
        }
        return map_rows(translate_encoded_image, {**dtypes, "png_bytes": tf.string}, image_bytes)

    def translate_stack(
        stacks: Tensor,
        samples: Tensor,
        seed: Tensor,
        reverse: Tensor,
        fast: Tensor,
        size: Tensor,
        *volume_statistics: Tensor,
    ) -> Outputs:
        _, statistics = spec.make_stacks(spec.select_center(stacks))
        for values in volume_statistics:
            statistics = tf.where(values > 0, values, statistics)
        message = f"`samples` must be from 2 to {MAX_SAMPLES}."
        samples = assert_in_graph((samples >= 2) & (samples <= MAX_SAMPLES), message, samples)
        matches = tf.reduce_all(tf.constant(list(pipelines)) == [reverse, fast], axis=1)
        matches = assert_in_graph(
            tf.reduce_any(matches), "There is no student for `fast`.", matches
        )

        def run_pipeline(key: tuple[bool, bool]) -> Outputs:
            graph = pipelines[key].get_inference_function(resizes=True)
            outputs = graph(stacks, statistics, samples, tf.cast(seed, tf.uint32), size)
            return add_default_maps(outputs)

        index = tf.argmax(matches, output_type=tf.int32)
        return tf.switch_case(index, [partial(run_pipeline, key) for key in pipelines])

    last = list(pipelines)[-1]
    options: dict[str, Array] = {
        "samples": np.array(SAMPLES, np.int32),
        "seed": np.array(0, np.int64),
        "reverse": np.array(last[0]),
        "fast": np.array(last[1]),
        "scaled_size": np.array(preprocessing.compute_scaled_size(probe.shape[1:3]), np.int32),
    }
    if model.recipe.is_local:
        options["statistics"] = np.zeros(2, np.float32)
    stacks = np.tile(probe, spec.slice_count)
    names = {(False, False): "serving_default", (True, False): "reverse", (False, True): "fast"}
    signatures = {
        **{name: build_image_signature(key) for key, name in names.items() if key in pipelines},
        "from_bytes": Signature(
            translate_bytes,
            {"image_bytes": encode_examples(probe)},
            {encoded_names[name]: value for name, value in default_outputs.items()},
        ),
        "stacks": make_stacks_signature(
            translate_stack, run.model_id, stacks, options, add_default_maps(expected[last])
        ),
    }
    if model.recipe.is_local:
        translate_volume = make_volume_endpoint(pipelines[False, False])
        outputs = model.translate(Volumes(probe)).arrays
        dtypes = {name: value.dtype for name, value in outputs.items()}
        signatures["volume"] = Signature(
            lambda volume: map_rows(translate_volume, dtypes, volume),
            {"volume": probe[None]},
            {name: value[None] for name, value in outputs.items()},
        )
    return signatures
