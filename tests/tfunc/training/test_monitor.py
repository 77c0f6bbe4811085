import keras
import numpy as np
import pytest
import tensorflow as tf
from brains import T1, T2

import tfunc
from tfcommon.errors import TrainingError


class OffsetModel(keras.Model):
    """Outputs the correct translation plus an offset: one weight for each member."""

    context_slices = 0

    def __init__(self, members):
        super().__init__()
        self.offsets = self.add_weight(shape=(members,), initializer="zeros")

    def translate_deterministic(self, images, reverse, statistics):
        return tf.constant(T1 if reverse else T2)[:, None] + self.offsets[:, None, None, None]


def run_epochs(epochs, notes, pairs=None):
    model, watch = OffsetModel(len(epochs[0])), tfunc.Watch(T1, T2, pairs, progress=notes)
    watch.set_model(model)
    for epoch, offsets in enumerate(epochs):
        model.offsets.assign(offsets)
        watch.on_epoch_end(epoch, {"loss": sum(offsets)})
    watch.on_train_end()
    return model, watch.epoch


def test_watch_restores_the_last_passing_epoch_or_the_best_on_validation_pairs(notes):
    assert run_epochs([[0.02], [0.001], [0.01]], notes, pairs=(T1, T2))[1] == 2 and not notes.text
    model, epoch = run_epochs([[0.001], [0.01], [0.3], [np.nan]], notes)
    assert epoch == 2 and float(model.offsets[0]) == pytest.approx(0.01) and "NaN" in notes.text


def test_watch_excludes_a_divergent_member_and_raises_without_a_finite_epoch(notes):
    assert (
        run_epochs([[0.0, 0.2, 0.01, 0.0]], notes)[0].left_out == (1,) and "Member 2" in notes.text
    )
    with pytest.raises(TrainingError, match="NaN"):
        run_epochs([[np.nan]], notes)
