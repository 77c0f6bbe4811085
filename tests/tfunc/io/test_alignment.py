"""The check of a pair's alignment by its content."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from tfcommon.io.scan import Scan
from tfunc.data.phantoms import draw_brain
from tfunc.io.alignment import align_pair


def diagnose_images(source, target):
    scans = (Scan(image[None].astype(np.float32), (3.0, 3.0)) for image in (source, target))
    return align_pair(*scans)[1]


def draw_pair(seed):
    return draw_brain(np.random.default_rng(seed), 64).values()


@given(st.integers(0, 1000), st.floats(0, 0.1), st.booleans())
def test_an_aligned_pair_is_accepted_in_any_contrast(seed, noise, is_inverted):
    t1, t2 = draw_pair(seed)
    target = (1 - t2 if is_inverted else t2) + np.random.default_rng(0).normal(0, noise, t2.shape)
    diagnosis = diagnose_images(t1, target)
    assert not diagnosis.misalignment and not diagnosis.warning


@given(st.integers(0, 1000), st.integers(2, 6), st.sampled_from([0, 1]))
def test_a_shift_is_refused_and_measured(seed, shift, axis):
    t1, t2 = draw_pair(seed)
    assert f"by {3 * shift}.0 mm" in diagnose_images(t1, np.roll(t2, shift, axis)).misalignment


@pytest.mark.parametrize(
    ("transform", "message"),
    [(np.fliplr, "left to right"), (np.flipud, "upside down"), (np.rot90, "shares no edges")],
)
def test_a_flip_or_an_unrelated_image_is_refused(transform, message, rng):
    texture = ndimage.gaussian_filter(rng.normal(0.5, 1, (64, 64, 1)), 1.5)
    assert message in diagnose_images(texture, transform(1 - texture)).misalignment


def test_noise_and_blank_images_are_not_judged(rng):
    for source, target in (rng.random((2, 64, 64, 1)), np.zeros((2, 64, 64, 1))):
        assert not diagnose_images(source, target).misalignment
