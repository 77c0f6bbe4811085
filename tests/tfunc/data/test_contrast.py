"""Contrast statistics, and the training self-check that uses them."""

import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tfunc
from tfcommon.errors import ModelCollapseError, TrainingError
from tfunc.data import contrast
from tfunc.data.phantoms import draw_brain
from tfunc.training import collapse_detection

_rng = np.random.default_rng(0)
_brains = [draw_brain(_rng, 32) for _ in range(16)]
T1, T2 = (np.array([brain[name] for brain in _brains], "float32") for name in ("t1", "t2"))
CHECKERBOARD = (np.indices((32, 32)).sum(axis=0) % 2 - 0.5)[..., None].astype("float32")
# It has the brightness of T2, so that only its contrast is wrong.
DIMMED_T1 = T1 * T2.mean() / T1.mean() * (1 + 0.4 * CHECKERBOARD)


@given(st.floats(0.1, 2), st.integers(0, 3))
def test_contrast_is_invariant_to_gain_and_rotation(gain, turn_count):
    transformed = gain * np.rot90(T1[:2], turn_count, axes=(1, 2))
    expected = contrast.measure_contrast(T1[:2]).mean
    assert contrast.measure_contrast(transformed).mean == pytest.approx(expected, abs=1e-3)


def test_polarity_has_the_sign_of_thin_structures_and_highlights_are_relative_to_the_median():
    image = np.full((1, 64, 64, 1), 0.4)
    image[:, :, ::8] = 0.8
    bright, dark = (contrast.measure_contrast(x).mean for x in (image, 1.2 - image))
    assert bright[0] > 0.5 and dark[0] == pytest.approx(-bright[0])
    assert [bright[1], dark[1]] == pytest.approx([math.log(2), 0], abs=1e-4)


def test_blank_images_are_ignored():
    assert contrast.measure_contrast(np.vstack([T1, 0 * T1])) == contrast.measure_contrast(T1)
    assert np.isfinite(contrast.measure_contrast(0 * T1).mean).all()


def test_two_samples_of_one_contrast_have_no_discriminant():
    first, second = (contrast.measure_contrast(x) for x in (T1[:8], T1[8:] / 2))
    assert math.isnan(contrast.locate_between_domains(first, first, second))


def find_failure(outputs, is_paired, targets=T2):
    validation = collapse_detection.PairedOutputs(T1, outputs, targets) if is_paired else None
    return collapse_detection.find_collapse(
        collapse_detection.DirectionOutputs(T1, outputs, targets[::-1], validation)
    )


@pytest.mark.parametrize("is_paired", [False, True])
def test_the_source_contrast_fails_and_a_blurred_target_contrast_passes(is_paired):
    assert "contrast" in find_failure(DIMMED_T1, is_paired)
    assert find_failure(ndimage.gaussian_filter(T2, (0, 0.7, 0.7, 0)), is_paired) is None


def test_exceeding_the_negative_correlation_of_the_input_does_not_suffice(rng):
    unrelated = (T1 > 0.1) * rng.uniform(0.2, 0.8, T1.shape)
    mixture = 0.65 * T1 + 0.5 * T2
    for outputs in (unrelated, mixture):
        baseline, correlation = (
            np.corrcoef(images[T1 > 0.1], T2[T1 > 0.1])[0, 1] for images in (T1, outputs)
        )
        assert correlation > baseline
        assert "does not give the target's contrast" in find_failure(outputs, True)


@pytest.mark.parametrize("is_paired", [False, True])
def test_a_mapping_within_one_contrast_passes(is_paired, rng):
    assert find_failure(T1 / 2 + rng.normal(0, 0.01, T1.shape), is_paired, T1 / 2) is None


class BlendingModel(keras.Model):
    """Translates correctly at a `blend` of 0, and keeps the source contrast at 1."""

    context_slices = 0

    def __init__(self):
        super().__init__()
        self.blend = self.add_weight(shape=(), initializer="zeros")

    def translate_deterministic(self, images, reverse, statistics):
        if reverse:
            return keras.ops.convert_to_tensor(T1[:, None])
        return (self.blend * DIMMED_T1 + (1 - self.blend) * T2)[:, None]


def run_epochs(monitor, blends):
    monitor.set_model(BlendingModel())
    for epoch, blend in enumerate(blends):
        monitor.model.blend.assign(blend)
        monitor.on_epoch_end(epoch, {"loss": blend})
    monitor.on_train_end()
    return monitor


def test_a_passing_epoch_is_preferred_and_otherwise_the_last_finite_one_is_kept():
    monitor = run_epochs(tfunc.Watch(T1, T2), [1.0, 0.0, 1.0])
    assert (monitor.epoch, monitor.failure, float(monitor.model.blend)) == (2, None, 0)
    monitor = run_epochs(tfunc.Watch(T1, T2, raise_on_failure=False), [0.9, 1.0, np.nan])
    assert (monitor.epoch, float(monitor.model.blend), monitor.is_extendable) == (2, 1, False)
    assert "keeps its input's contrast" in monitor.failure


def test_only_nan_from_the_first_epoch_raises_model_collapse_error():
    with pytest.raises(TrainingError, match="contrast") as error:
        run_epochs(tfunc.Watch(T1, T2), [1.0])
    assert not isinstance(error.value, ModelCollapseError)
    with pytest.raises(ModelCollapseError):
        run_epochs(tfunc.Watch(T1, T2, raise_on_failure=False), [np.nan])


def test_the_epoch_of_a_format_1_checkpoint_is_checked_again():
    monitor = tfunc.Watch(T1, T2, raise_on_failure=False)
    monitor.epoch, monitor.weights = 3, [np.float32(1)]
    assert "contrast" in run_epochs(monitor, []).failure
