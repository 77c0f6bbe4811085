"""The placement and shape of synthetic spots."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfunc.data.spots import SPOT_KINDS, SpotKind, find_spot_sites, insert_spots


def test_sites_are_in_homogeneous_bright_interior_tissue_and_avoid_lesions(rng):
    radii = np.hypot(*(np.mgrid[:96, :96] - 47.5))
    image = np.select([radii < 24, radii < 38, radii < 44], [0.7, 0.4, 1.0])[None]
    image[:, 30:46, 36:60] = rng.choice([0.5, 1.0], (16, 24))
    lesion = np.zeros(image.shape, bool)
    lesion[0, 62, 48] = True
    _, rows, columns = find_spot_sites(image[..., None], image > 0.1, lesion).T
    assert set(image[0, rows, columns]) == {0.7}
    assert np.hypot(rows - 62, columns - 48).min() > 6


@pytest.mark.parametrize(("slice_spacing", "expected"), [(1, np.exp(-1 / 8)), (4, np.exp(-2))])
def test_a_spot_is_a_sphere_in_millimetres(rng, slice_spacing, expected):
    pixels, sites = np.full((9, 20, 20, 1), 0.6), np.array([[4, 10, 10]])
    spotted, _ = insert_spots(pixels, sites, [SpotKind(-0.2, 2)], rng, slice_spacing)
    change = (spotted - pixels)[..., 0] / -0.2
    assert change[[4, 4, 5], 10, [10, 12, 10]] == pytest.approx([1, np.exp(-0.5), expected])


@given(st.integers(0, 99), st.integers(1, 6), st.sampled_from([1, 3]), st.floats(0, 1))
def test_spots_are_disjoint_and_record_the_actual_change(seed, frame_count, channels, intensity):
    pixels = np.full((frame_count, 30, 30, channels), intensity, np.float32)
    sites = np.argwhere(np.ones(pixels.shape[:3]))
    spotted, spots = insert_spots(pixels, sites, SPOT_KINDS * 2, np.random.default_rng(seed), 1)
    assert spots and 0 <= spotted.min() <= spotted.max() <= 1
    for spot in spots:
        support = spot.delta != 0
        change = (spotted - pixels)[spot.region]
        np.testing.assert_allclose(change[support], spot.delta[support], atol=1e-6)
        assert np.abs(spot.delta).max() > abs(spot.kind.amplitude) / 4
