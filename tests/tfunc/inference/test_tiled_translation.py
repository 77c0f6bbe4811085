import numpy as np
import pytest
import tensorflow as tf
from brains import TINY, run_functions_eagerly
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import tfunc
from tfcommon.inference import sliding_window
from tfunc.networks import architectures


@pytest.fixture(autouse=True, scope="module")
def use_small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding_window, "TILE_SIZE", 24)
        yield


@settings(max_examples=15)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 5))
def test_tiles_equal_the_whole_image(height, width, halo):
    def filter_images(images):
        return {"mean": ndimage.uniform_filter(images, (1, 2 * halo + 1, 2 * halo + 1, 1))}

    images = np.random.default_rng(0).random((2, height, width, 3), "float32")
    tiled = sliding_window.sliding_window_inference(filter_images, images, {"mean": 3}, halo)
    np.testing.assert_allclose(tiled["mean"], filter_images(images)["mean"], atol=1e-6)


def test_the_halo_covers_the_generators_receptive_field(rng):
    generator = architectures.build_generator("dropout", TINY, 1, 64, "generator")
    generator.set_weights([np.abs(weight) / 20 for weight in generator.get_weights()])
    halo = architectures.get_receptive_radius(architectures.count_downsamplings(TINY, 64))
    images = tf.constant(rng.random((2, 128, 128, 1), "float32"))
    for position in range(60, 68):
        with tf.GradientTape() as tape:
            tape.watch(images)
            output = generator(images)[0][0, position, position]
        rows = np.flatnonzero(tape.gradient(output, images).numpy()[0].any(axis=(1, 2)))
        assert halo / 2 < np.abs(rows - position).max() <= halo


@pytest.mark.parametrize("method", ["dropout", "dropconnect"])
def test_a_translation_has_no_seams_and_does_not_depend_on_the_position(method, rng, monkeypatch):
    gan = tfunc.UncertainCycleGAN(method, size=16, recipe=TINY)
    images = rng.random((1, 16, 16, 1), "float32")
    images = np.tile(images, (1, 1, 8, 1))[:, :13, :125]
    with run_functions_eagerly():
        tiled = gan.translate(images, samples=2, scaled_size=(13, 125))
        monkeypatch.setattr(sliding_window, "TILE_SIZE", 512)
        whole = gan.translate(images, samples=2, scaled_size=(13, 125))
    for name, values in whole.maps.items():
        np.testing.assert_allclose(tiled.maps[name], values, atol=1e-6)
    # The input is periodic, so a pattern in the dropout mask would be the only aperiodic part.
    assert whole.epistemic.max() > 1e-6
    np.testing.assert_allclose(
        whole.epistemic[:, :, 48:64], whole.epistemic[:, :, 64:80], atol=1e-7
    )
