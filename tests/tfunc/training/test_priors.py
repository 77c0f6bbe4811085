import keras
import numpy as np
import pytest
from keras import ops

from tfunc.data.synthetic_anomalies import insert_anomaly
from tfunc.training import lesion_response, structure_prior

TISSUE = np.full((8, 32, 32, 3), 0.6, "float32")


def sample_spots(images):
    return np.asarray(
        lesion_response.sample_spots(images, 0.6, 1, 3.0, keras.random.SeedGenerator(0))
    )


def test_spots_are_dark_and_bright_spheres_that_avoid_air():
    images = TISSUE.copy()
    images[:, :, 16:] = 0
    spots = sample_spots(images)
    assert spots.min() < -0.1 and spots.max() > 0.1 and np.abs(spots[:, :, 18:]).max() < 1e-4
    np.testing.assert_allclose(spots[..., 0], spots[..., 2])
    assert np.abs(spots[..., 1]).sum() > np.abs(spots[..., 0]).sum()


@pytest.mark.parametrize(
    ("slope", "polarity", "is_penalized"),
    [
        (-1.2, -1, False),
        (1.2, 0, False),
        (-1.2, 0, False),
        (0, -1, True),
        (1.2, -1, True),
        (0.3, 0, True),
    ],
)
def test_only_a_weak_or_opposite_response_is_penalized(slope, polarity, is_penalized):
    spots = sample_spots(TISSUE)
    penalty = lesion_response.compute_penalty(
        spots, TISSUE, TISSUE + slope * spots, ops.array(polarity, "float32"), 0.8
    )
    assert float(penalty) > 0.1 if is_penalized else float(penalty) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("step", "shares_air", "outputs", "is_penalized"),
    [
        (0, 1, [0, 0.4, 0.2], False),
        (0, 1, [0, 0.2, 0.4], True),
        (1000, 1, [0, 0.2, 0.4], False),
        (1000, 1, [0.3, 0.4, 0.2], True),
        (1000, 0, [0.3, 0.4, 0.2], False),
        (1000, 0, [0.4, 0.5, 0.3], True),
    ],
)
def test_the_wrong_contrast_is_penalized_at_first_and_signal_in_air_always(
    step, shares_air, outputs, is_penalized
):
    images = [
        np.repeat(x, 4).reshape(1, 1, 12, 1) for x in ([0, 0.5, 0.7], outputs, [0.3, 0.2, 0.4])
    ]
    values = -1, [[0.6, 1 / 6], [0.3, 1 / 3]], shares_air, step
    relation = structure_prior.DomainRelation(*(ops.array(x, "float32") for x in values))
    penalty = structure_prior.compute_penalty(
        *(ops.array(x, "float32") for x in images), relation, 0
    )
    assert (float(penalty[0]) > 1e-3) == is_penalized


def test_an_anomaly_changes_only_the_foreground_inside_its_mask(rng):
    image = rng.uniform(0.4, 0.8, (48, 48, 3)).astype("float32")
    image[:, :12] = 0
    results = [insert_anomaly(image, 0.6, rng) for _ in range(20)]
    for changed, mask in results:
        assert not mask[:, :12].any() and (np.abs(changed - image) <= mask + 1e-6).all()
    assert 8 < sum(np.abs(changed - image).max() > 0.1 for changed, _ in results) < 20
