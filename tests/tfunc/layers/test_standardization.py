import numpy as np
import pytest
from brains import T1, T2

from tfunc.data.volumes import to_volumes
from tfunc.layers.standardization import IntensityStandardizer


def standardize_images(layer, images):
    return np.asarray(layer(images, to_volumes(images).read_statistics(slice(None)), domain=0))


def adapt_layer(*domains, may_standardize=True):
    layer = IntensityStandardizer()
    layer.adapt([to_volumes(x.astype("float32")) for x in domains], may_standardize)
    return layer


def test_opposite_contrasts_are_standardized_whatever_their_gain():
    layer = adapt_layer(T1, T2)
    expected = standardize_images(layer, T1)
    np.testing.assert_allclose(standardize_images(layer, T1 / 2), expected, atol=2e-3)
    assert not standardize_images(layer, 0 * T1).any()


@pytest.mark.parametrize("case", ["same contrast", "related gains", "calibrated"])
def test_meaningful_intensities_are_left_unchanged(case, rng):
    gains = rng.uniform(0.5, 1, (len(T1), 1, 1, 1))
    domains = {
        "same contrast": (T1, T1 / 2),
        "related gains": (gains * T1, gains * T2) * 2,
        "calibrated": (T1, T2),
    }[case]
    layer = adapt_layer(*domains, may_standardize=case != "calibrated")
    np.testing.assert_array_equal(standardize_images(layer, T1 / 2), T1 / 2)


def test_air_is_shared_only_if_both_backgrounds_are_black():
    assert [float(adapt_layer(T1, x).shares_air.numpy()) for x in (T2, 1 - T2 / 2)] == [1, 0]
