import numpy as np
import pytest
from brains import T1, T2
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from tfcommon.errors import InputError
from tfunc.data import intensity, volumes
from tfunc.data.volumes import Volumes, to_volumes


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(0, 2))
def test_neighbors_never_come_from_another_volume(lengths, context_slices):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    rows = np.arange(len(ids))
    subset = Volumes(rows.reshape(-1, 1, 1, 1) / 32, ids).select_subset(slice(None, None, -2))
    stacks = 32 * subset.read_stacks(slice(None), context_slices)[:, 0, 0]
    for row, stack in zip(rows[::-2], stacks, strict=True):
        padded = np.pad(rows[ids == ids[row]], context_slices, "edge")
        start = row - np.argmax(ids == ids[row])
        assert list(stack) == list(padded[start : start + 2 * context_slices + 1])


def test_statistics_are_those_of_the_whole_volumes_foreground(monkeypatch):
    monkeypatch.setattr(volumes, "_CHUNK_VALUES", 16)
    slices = np.zeros((4, 4, 4, 1), "float32")
    slices[:2, 0], slices[2:, 0] = 0.4, 0.6
    statistics = Volumes(slices).select_subset(slice(1)).read_statistics(slice(None))
    np.testing.assert_allclose(statistics.ravel(), [0.5, 0.2], atol=1e-3)
    levels = to_volumes(slices).read_statistics(slice(None))[:, 0, 0, 0]
    np.testing.assert_allclose(levels, [0.4, 0.4, 0.6, 0.6], atol=1e-3)


def test_tensors_and_arrays_give_the_same_positive_statistics():
    images = np.concatenate([T1[:2], 0 * T1[:1]])
    expected = to_volumes(images).read_statistics(slice(None))
    statistics = intensity.measure_intensity(lambda: [ops.array(images)], (1, 2, 3), ops)
    np.testing.assert_allclose(statistics, expected, rtol=1e-4)
    assert expected.min() > 0


def test_polarity_is_negative_only_between_opposite_contrasts(rng):
    noise = rng.random(T1.shape)
    assert [intensity.estimate_polarity(T1, x) for x in (T2, T1 / 2, noise)] == [-1, 1, 0]
    large = T1.repeat(3, axis=1).repeat(3, axis=2)
    targets = (1 - large, large / 2, rng.random(large.shape))
    assert [intensity.measure_paired_polarity(large, x) for x in targets] == [-1, 1, 0]


def test_volume_ids_must_match_the_slices():
    with pytest.raises(InputError, match="volume_ids"):
        Volumes(T1, [0, 1])
