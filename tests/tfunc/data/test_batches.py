import numpy as np
import pytest
from brains import T1, T2

import tfunc
from tfcommon.errors import InputError
from tfunc.data.batches import PAIRED_KEYS
from tfunc.data.patches import PatchSampler


def test_unpaired_batches_cover_both_domains_in_a_new_order_each_epoch():
    levels = np.arange(8).reshape(8, 1, 1, 1) / 8
    data = tfunc.unpaired(levels, levels[:3], batch_size=4)
    orders = []
    for _ in range(2):
        source, target = (
            np.ravel([data[i][name] for i in (0, 1)]) for name in ("source", "target")
        )
        assert sorted(source * 8) == list(range(8)) and set(target * 8) == {0, 1, 2}
        orders.append(list(source))
        data.on_epoch_end()
    assert orders[0] != orders[1]
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        tfunc.unpaired(255 * T1, T2)


def test_patches_of_a_pair_are_aligned_and_mostly_on_the_foreground(rng):
    source = np.zeros((6, 96, 96, 1), "float32")
    source[:, 50:, 50:] = rng.uniform(0.4, 0.8, (6, 46, 46, 1))
    volumes = [tfunc.Volumes(x) for x in (source, source / 2)]
    dataset = tfunc.unpaired(*volumes, pairs=volumes).sample_patches(PatchSampler(16, 1))
    assert len(dataset) == np.ceil(6 * 9 / 4)
    batches = [dataset[index] for index in range(len(dataset))]
    patches, targets = (np.concatenate([x[name] for x in batches]) for name in PAIRED_KEYS)
    assert patches.shape[1:] == (16, 16, 3)
    np.testing.assert_allclose(patches / 2, targets)
    assert 0.7 < np.mean(patches[:, 8, 8, 1] > 0) < 1
    assert batches[0]["paired_target_statistics"][0, 0, 0, 0] == pytest.approx(0.3, abs=0.01)
    np.testing.assert_equal(dataset[3], batches[3])
