import keras
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from tfcommon.errors import InputError
from tfunc.data.corruptions import apply_corruption
from tfunc.data.phantoms import draw_brain
from tfunc.inference.results import list_ood_reasons
from tfunc.ood.detector import OODDetector

_rng = np.random.default_rng(0)
_brains = [draw_brain(_rng, 48) for _ in range(500)]
T1, T2 = (np.array([brain[name] for brain in _brains], "float32") for name in ("t1", "t2"))


def fit_detector(images, subjects=None, false_positive_rate=0.05, uses_learned_signal=False):
    if subjects is None:
        subjects = np.arange(len(images))
    layer = OODDetector(images.shape[1:], uses_learned_signal)
    layer.adapt(images, subjects, false_positive_rate)
    return lambda test_images: np.array(layer(test_images))


@pytest.fixture(scope="module")
def detector():
    return fit_detector(T1[:200], uses_learned_signal=True)


def test_in_distribution_images_are_flagged_at_the_false_positive_rate(detector):
    assert 0.01 < np.mean(detector(T1[200:]).max(axis=1) > 1) < 0.09
    assert (
        0.13
        < np.mean(fit_detector(T1[:200], false_positive_rate=0.2)(T1[200:]).max(axis=1) > 1)
        < 0.27
    )
    with pytest.raises(InputError, match="false positive rate"):
        fit_detector(T1[:9], false_positive_rate=5)


@pytest.mark.parametrize(
    ("corruption", "signal"),
    [
        ("noise", "noise"),
        ("blur", "blur"),
        ("ghost", "layout"),
        ("patch", "local"),
        ("contrast", "contrast"),
    ],
)
def test_each_corruption_is_flagged_and_named(detector, corruption, signal, rng):
    corrupted = np.concatenate(
        [apply_corruption(corruption, image[None], rng) for image in T1[200:240]]
    )
    assert (
        np.mean(
            [
                signal in list_ood_reasons(image_scores).split()
                for image_scores in detector(corrupted)
            ]
        )
        >= 0.9
    )


def test_a_ghost_is_named_in_textured_images_without_background(rng):
    textures = gaussian_filter(rng.uniform(0.1, 0.7, (70, 64, 64, 1)), (0, 0.5, 0.5, 0)).astype(
        "float32"
    )
    scores = fit_detector(textures[:60])(apply_corruption("ghost", textures[60:], rng) / 1.15)
    assert all("ghosting" in list_ood_reasons(image_scores) for image_scores in scores)


def test_corruptions_that_are_not_built_in_are_flagged(detector):
    clean, waves = T1[200:240], 0.03 * np.sin(1.1 * np.arange(48), dtype="float32")[:, None]
    hole = clean.copy()
    hole[:, 10:16, 14:20] = 0
    for images in (T2[:40], hole, clean + waves, clean.swapaxes(1, 2), 0 * clean):
        assert np.mean(detector(images).max(axis=1) > 1) >= 0.9


def test_near_copies_of_a_few_subjects_do_not_tighten_the_threshold(rng):
    copies = T1[:20].repeat(8, axis=0) * rng.uniform(0.99, 1.01, (160, 1, 1, 1)).astype("float32")
    assert np.mean(fit_detector(copies, np.arange(20).repeat(8))(T1[200:]).max(axis=1) > 1) < 0.25
    assert np.mean(fit_detector(copies)(T1[200:]).max(axis=1) > 1) > 0.9


def test_color_large_and_tiny_images_give_finite_signals(rng):
    for shape in [(100, 131, 3), (8, 8, 1), (16, 200, 1)]:
        images = rng.random((5, *shape), np.float32)
        detector = fit_detector(images, uses_learned_signal=True)
        assert np.isfinite(detector(np.concatenate([images, 0 * images]))).all()


def test_constant_images_give_finite_signals():
    detector = fit_detector(0 * T1[:4, :16, :16], uses_learned_signal=True)
    assert np.isfinite(detector(T1[:4, 16:32, 16:32])).all()


@pytest.mark.parametrize(
    ("uses_learned_signal", "last_name"), [(False, "local"), (True, "learned")]
)
def test_signal_names_match_the_output_columns(uses_learned_signal, last_name):
    layer = OODDetector((48, 48, 1), uses_learned_signal)
    assert layer.signal_names[-1] == last_name
    assert layer(T1[:2]).shape[1] == len(layer.signal_names) == 8 + uses_learned_signal


def test_the_learned_signal_names_a_shifted_row(detector):
    images = T1[200:240].copy()
    images[:, 24] = np.roll(images[:, 24], 2, axis=1)
    assert np.mean(["learned" in list_ood_reasons(x) for x in detector(images)]) >= 0.9


def test_saved_weights_and_a_traced_graph_give_the_same_signals(tmp_path):
    saved, loaded = (
        keras.Sequential([keras.Input((48, 48, 1)), OODDetector((48, 48, 1), True)])
        for _ in range(2)
    )
    saved.layers[0].adapt(T1[:20], np.arange(20), 0.05)
    saved.save_weights(tmp_path / "detector.weights.h5")
    loaded.load_weights(tmp_path / "detector.weights.h5")
    actual = loaded.predict(T2[:5], batch_size=3, verbose=0)
    np.testing.assert_allclose(actual, saved(T2[:5]), rtol=1e-3, atol=1e-3)
