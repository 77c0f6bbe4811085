"""Trains tiny models for a few steps with their noise held fixed, under any strategy.

As a script, it runs as one worker of `TF_CONFIG`, and saves the results to the given file.
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tracing import configure_fast_tracing

import tfaddle
import tfunc
from tfcommon.distribute.workarounds import build_from_local_batch, expand_multi_worker_logs
from tfunc.recipes import DEFAULT, METHODS

RNG = np.random.default_rng(0)
IMAGES, TARGET_IMAGES = RNG.random((2, 6, 8, 8, 1), np.float32)
RATERS, LABELS = np.array([0, 1, 2, 0, 1, 1]), np.array([0, 2, 1, 1, 0, 2])
# The contrast prior and the spots use each replica's first images, so they count as noise.
RECIPE = replace(
    DEFAULT,
    width=2,
    critic_width=2,
    members=2,
    contrast_prior=0,
    lesion_weight=0,
    flipout_prior=0.01,
    average=0,
)
# Batches of five, which split unevenly between two replicas, and of one, which leaves one empty.
FIT_KWARGS = {"batch_size": 5, "shuffle": False, "verbose": 0}
MODELS = ("addle", *METHODS)
MULTI_WORKER_MODELS = ("addle", "flipout")


def make_addle(*extra_layers):
    layers = [
        keras.layers.Conv2D(3, 3),
        keras.layers.BatchNormalization(synchronized=True),
        *extra_layers,
    ]
    backbone = keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.ReLU()])
    return tfaddle.Addle(3, 3, backbone=backbone, code_pace=1.0, code_stddev=1.0)


def _make_pattern(shape, *_, **__):
    return ops.broadcast_to(ops.cast(ops.arange(shape[-1]) % 3, "float32") / 3, shape)


def train_one_epoch(name, strategy, eagerly=True):
    """The change of each weight in one epoch, followed by the epoch's loss."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        if name == "addle":
            model, data = make_addle(), ({"image": IMAGES, "rater": RATERS}, LABELS)
        else:
            size = 6 if name == "dropout" else 5
            model = tfunc.UncertainCycleGAN(name, 1, 8, RECIPE)
            data = ({"source": IMAGES[:size], "target": TARGET_IMAGES[:size]},)
        model.compile(keras.optimizers.SGD(0.1 if name == "addle" else 1e-3), run_eagerly=eagerly)
    initial_weights = model.get_weights()
    zero_noise = patch("keras.random.normal", lambda shape, *_, **__: ops.zeros(shape))
    with patch("keras.random.uniform", _make_pattern), zero_noise:
        history = model.fit(*data, **FIT_KWARGS).history
    deltas = [
        np.ravel(new - old) for new, old in zip(model.get_weights(), initial_weights, strict=True)
    ]
    return np.concatenate([*deltas, history["loss"]])


def assert_same_steps(actual, expected):
    assert np.abs(expected[:-1]).max() > 1e-3
    np.testing.assert_allclose(actual[:-1], expected[:-1], atol=1e-3 * np.abs(expected[:-1]).max())
    np.testing.assert_allclose(actual[-1], expected[-1], rtol=1e-4)


class _DenseModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x)


class _WithBuildWorkaround(_DenseModel):
    def _maybe_symbolic_build(self, iterator=None, data_batch=None):
        build_from_local_batch(self, iterator, data_batch)


class _WithLogsWorkaround(_DenseModel):
    def compute_metrics(self, *args, **kwargs):
        return expand_multi_worker_logs(self, super().compute_metrics(*args, **kwargs))


def _does_fit_fail(strategy, model_class):
    with strategy.scope():
        model = model_class()
        model.compile("sgd", "mse")
    try:
        model.fit(np.ones((4, 2)), np.ones((4, 1)), verbose=0)
    except ValueError:
        return True
    return False


def _run_worker(output_file):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    results = {
        name: train_one_epoch(name, strategy, eagerly=name != "addle")
        for name in MULTI_WORKER_MODELS
    }
    with strategy.scope():
        dropout = tfunc.layers.MCDropout(0.5)
        gan = tfunc.UncertainCycleGAN("dropout", recipe=RECIPE)
        gan.compile(run_eagerly=True)
    results["noise"] = strategy.run(lambda: dropout(ops.ones((1, 64)), training=True))
    data, reads = tfunc.unpaired(IMAGES[:4], TARGET_IMAGES[:4]), []
    gather_examples = type(data)._gather_examples

    def record_indices(dataset, step, indices):
        reads.append(indices.tolist())
        return gather_examples(dataset, step, indices)

    with patch.object(type(data), "_gather_examples", record_indices):
        gan.fit(data, verbose=0)
    results["batch_indices"] = np.unique(np.concatenate(reads))
    model_classes = (_WithBuildWorkaround, _WithLogsWorkaround)
    results["fails_with_one_workaround"] = [_does_fit_fail(strategy, cls) for cls in model_classes]
    np.savez(output_file, **results)


if __name__ == "__main__":
    configure_fast_tracing()
    _run_worker(sys.argv[1])
