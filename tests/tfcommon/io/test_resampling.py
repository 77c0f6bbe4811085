"""Resampling by the affine, against functions of the patient coordinates."""

import nibabel
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from tfcommon.io.grid import PLANES, Grid
from tfcommon.io.resampling import resample_scan
from tfcommon.io.scan import Scan


def make_ramp_scan(shape, spacing, rotation=None, centre=(0, 0, 0), plane="axial"):
    """A volume whose values are linear in the patient coordinates, so interpolation is exact."""
    matrix = (np.eye(3) if rotation is None else rotation) * spacing
    affine = nibabel.affines.from_matvec(matrix, centre - matrix @ (np.array(shape) - 1) / 2)
    coordinates = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    grid = Grid(affine, shape, plane)
    pixels = grid.to_slices(0.5 + coordinates @ [[0.001], [0.002], [0.004]]).astype(np.float32)
    return Scan(pixels, grid.spacing, grid=grid, filled=np.ones(len(pixels), bool))


@given(st.integers(0, 1000), st.sampled_from(list(PLANES)))
def test_each_voxel_gets_the_value_at_its_patient_coordinates(seed, plane):
    first, second = Rotation.random(2, rng=seed).as_matrix()
    reference = make_ramp_scan((5, 6, 7), (1.0, 1.5, -2.0), first, (1, 2, -1), plane)
    resampled = resample_scan(make_ramp_scan((24, 20, 14), (1.5, 2, 3), second), reference)
    np.testing.assert_allclose(resampled.pixels, reference.pixels, atol=1e-5)
    assert resampled.evaluation_mask.all()


def test_slices_outside_the_field_of_view_are_not_evaluated():
    reference = make_ramp_scan((8, 8, 10), (1, 1, 1))
    # It spans z from -1 to 5, and the reference has slices at -4.5, -3.5, ..., 4.5.
    slab = make_ramp_scan((8, 8, 3), (1, 1, 2), centre=(0, 0, 2))
    assert resample_scan(slab, reference).evaluation_mask.tolist() == [False] * 4 + [True] * 6
    assert not resample_scan(make_ramp_scan((6, 8, 10), (1, 1, 1)), reference).covered.any()


def test_a_volume_on_the_same_grid_is_not_interpolated_and_zero_filled_slices_are_uncovered():
    reference, scan = (make_ramp_scan((4, 4, 3), (1, 1, 1), centre=(x, 0, 0)) for x in (0, 0.001))
    scan.pixels[0] = 0
    resampled = resample_scan(scan, reference)
    assert resampled.pixels is scan.pixels and resampled.covered.tolist() == [False, True, True]


def test_images_of_different_sizes_cannot_be_resampled():
    assert resample_scan(Scan(np.ones((1, 4, 4, 1))), Scan(np.ones((1, 4, 5, 1)))) is None
