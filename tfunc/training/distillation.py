"""Trains a student network to predict the mean and both variances of many samples in one pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from tfcommon.compiling import build_optimizer
from tfcommon.io.scan import select_even_indices
from tfcommon.progress import Progress
from tfcommon.types import Array, Tensor
from tfunc import metrics
from tfunc.data.patches import PatchSampler
from tfunc.data.volumes import Volumes
from tfunc.inference.image_spec import Stacks
from tfunc.recipes import Recipe

BATCH_SIZE = 4
_STEPS_PER_EXAMPLE = 2
_LOCAL_LEARNING_RATE = 2e-3
_MAX_PIXELS = 1 << 24
_TARGET_SAMPLES, _REFERENCE_SAMPLES = 16, 200
_LOSS_WEIGHTS = {"mean": 12.0, "epistemic": 3.0}


@dataclass(frozen=True)
class StudentAgreement:
    """The student's agreement with 200 teacher samples, on held-out images.

    Attributes:
        psnr: Between the two means, in dB.
        aleatoric, epistemic: The Pearson correlation of the two maps, over all pixels.
    """

    steps: int
    images: int
    psnr: float
    aleatoric: float
    epistemic: float


def split_images(images: Volumes, sampler: PatchSampler, steps: int) -> tuple[Stacks, Stacks]:
    """Returns augmented training patches, and held-out ones for `measure_agreement`."""
    test_indices = select_even_indices(
        len(images), int(np.clip(min(steps // 100, len(images) // 10), 1, 12))
    )
    max_count = max(_MAX_PIXELS // math.prod(sampler.get_patch_shape(images.shape[1:])), 32)
    count = int(np.clip(steps // _STEPS_PER_EXAMPLE, 2, max_count))
    training_images = images.select_subset(np.delete(np.arange(len(images)), test_indices))
    (patches, statistics), test_stacks = (
        next(sampler.iterate_random_stacks(subset, size, size))
        for subset, size in [
            (training_images, count),
            (images.select_subset(test_indices), len(test_indices)),
        ]
    )
    gains = np.random.default_rng(0).uniform(0.9, 1.05, (count, 1, 1, 1)).astype(np.float32)
    return (gains * patches, statistics), test_stacks


def train_student(
    student: keras.Model,
    images: Tensor,
    compute_teacher_maps: Callable[[int], Array],
    steps: int,
    recipe: Recipe,
    progress: Progress,
) -> None:
    """Fits `student` to the teacher's outputs.

    Args:
        images: The student's inputs, in [−1, 1] and padded.
        compute_teacher_maps: From a sample count to the `MAPS` of `images`, on the last axis.
    """
    mean, aleatoric, epistemic = np.split(compute_teacher_maps(_TARGET_SAMPLES), 3, axis=-1)
    targets = np.concatenate([2 * mean - 1, 4 * aleatoric, 4 * epistemic], axis=-1)
    mean_variances = [4 * float(variance.mean()) + 1e-9 for variance in (aleatoric, epistemic)]
    student.get_layer("uncertainty").bias.assign(
        np.full(mean.shape[-1], np.log(mean_variances[1]), np.float32)
    )

    def compute_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
        (mean, aleatoric, epistemic), predicted = (
            ops.split(x, 3, axis=-1) for x in (y_true, y_pred)
        )
        # The Poisson loss is minimal at the expected variance, however few samples gave the target.
        poisson = (predicted[2] - epistemic * ops.log(predicted[2] + 1e-12)) / mean_variances[1]
        return ops.mean(
            _LOSS_WEIGHTS["mean"] * ops.square(mean - predicted[0]) / mean_variances[0]
            + ops.square(ops.log(aleatoric / predicted[1]))
            + _LOSS_WEIGHTS["epistemic"] * poisson,
            axis=-1,
        )

    # Without normalization, a higher rate destroys the trunk that the student starts from.
    learning_rate = _LOCAL_LEARNING_RATE if recipe.is_local else 5 * recipe.learning_rate
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps, warmup_target=learning_rate, warmup_steps=20
    )
    model = keras.Model(student.input, ops.concatenate(student.outputs, axis=-1))
    model.compile(keras.optimizers.Adam(schedule, global_clipnorm=100.0), compute_loss)
    build_optimizer(model)
    inputs = ops.convert_to_numpy(images)
    margins = [(0, inputs.shape[axis] - targets.shape[axis]) for axis in range(3)]
    targets = np.pad(targets, [*margins, (0, 0)], "edge")
    batch_indices = np.random.default_rng(0).integers(len(inputs), size=(steps, BATCH_SIZE))
    for step, rows in enumerate(batch_indices, start=1):
        model.train_on_batch(inputs[rows], targets[rows])
        progress.update("Distilling", step / steps)


def measure_agreement(
    compute_teacher_maps: Callable[[int], Array], student_maps: Array, steps: int
) -> StudentAgreement:
    (mean, *variances), predicted = (
        np.split(x, 3, axis=-1) for x in (compute_teacher_maps(_REFERENCE_SAMPLES), student_maps)
    )
    pairs = zip(variances, predicted[1:], strict=True)
    correlations = [float(np.corrcoef(a.ravel(), b.ravel())[0, 1]) for a, b in pairs]
    return StudentAgreement(
        steps, len(mean), float(metrics.psnr(mean, predicted[0]).mean()), *correlations
    )
