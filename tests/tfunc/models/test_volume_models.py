from dataclasses import replace

import keras
import numpy as np
import pytest
from brains import T1, T2, TINY, run_functions_eagerly
from sklearn.metrics import roc_auc_score

import tfunc
from tfcommon.errors import InputError
from tfunc.models.endpoints import make_volume_endpoint
from tfunc.models.state import make_pipeline
from tfunc.recipes import PAIRED, PAPER, replace_defaults


@pytest.fixture(scope="module")
def gan():
    recipe = replace(PAIRED, width=4, critic_width=4, patch_size=8, batch_size=4)
    model = tfunc.UncertainCycleGAN(recipe=recipe, context_slices=1)
    model.compile(run_eagerly=True)
    volumes = [tfunc.Volumes(x, np.arange(16) // 4) for x in (T1, T2)]
    model.fit(tfunc.unpaired(*volumes, pairs=volumes), steps_per_epoch=1, verbose=0)
    return model


def test_a_slice_depends_on_its_neighbors_only_in_a_volume(gan):
    # Swapping two slices keeps the volume's statistics.
    swapped = T1[[0, 1, 2, 4, 3]]
    means = [gan.translate(tfunc.Volumes(x), samples=2).mean for x in (T1[:5], swapped)]
    np.testing.assert_allclose(means[0][:2], means[1][:2], atol=1e-6)
    assert np.abs(means[0][2] - means[1][2]).max() > 1e-4
    means = [gan.translate(x, samples=2).mean for x in (T1[:5], swapped)]
    np.testing.assert_allclose(means[0][:3], means[1][:3], atol=1e-6)


def test_a_volume_has_one_output_in_any_batches_served_and_reloaded(gan, tmp_path):
    volume = tfunc.Volumes(T1[:5])
    expected = gan.translate(volume)
    np.testing.assert_allclose(gan.translate(volume, batch_size=2).mean, expected.mean, atol=1e-6)
    served = make_volume_endpoint(make_pipeline(gan, False))(keras.ops.array(T1[:5]))
    for name, values in expected.arrays.items():
        np.testing.assert_allclose(served[name], values, atol=1e-5)
    gan.save(tmp_path / "gan.keras")
    reloaded = keras.saving.load_model(tmp_path / "gan.keras", compile=False)
    np.testing.assert_equal(reloaded.get_weights(), gan.get_weights())
    assert reloaded.context_slices == 1 and reloaded.standardizer.is_adapted


def test_the_anomaly_map_finds_a_region_without_texture():
    stripes = np.tile([0.4, 0.4, 0.8, 0.8], (4, 32, 8)).astype("float32")[..., None]
    model = tfunc.UncertainCycleGAN(size=32, recipe=TINY)
    model.adapt_anomaly(stripes, steps=100)
    image, mask = stripes[:1].copy(), np.zeros((1, 32, 32, 1), bool)
    mask[:, 4:18, 12:26] = True
    image[mask], image[:, -1] = 0.5, 0
    with run_functions_eagerly():
        anomaly = model.translate(image, samples=2).anomaly
    assert roc_auc_score(mask.ravel(), anomaly.ravel()) > 0.9
    assert not anomaly[:, -1].any() and anomaly.max() <= 1
    with pytest.raises(InputError, match="patch_unet"):
        tfunc.UncertainCycleGAN(size=32, recipe=replace(PAPER, width=2)).adapt_anomaly(stripes)


def test_the_paired_recipe_keeps_the_users_own_settings():
    recipe = replace_defaults(replace(TINY, learning_rate=0.5), vars(PAIRED))
    assert (recipe.width, recipe.learning_rate, recipe.cycle_weight) == (4, 0.5, 0)
