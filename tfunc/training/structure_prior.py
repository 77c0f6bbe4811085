"""What a local generator needs, beside the CycleGAN's losses, to learn from unpaired patches.

Images are of shape (n, height, width, slices * channels).
"""

from typing import NamedTuple

import keras
from keras import ops

from tfcommon.distribute.replicas import sum_over_replicas
from tfcommon.types import Tensor
from tfunc.data import filters
from tfunc.data.intensity import AIR_INTENSITY

_WARM_START_STEPS = 150
_ADVERSARIAL_DECAY_STEPS, _MIN_ADVERSARIAL_FACTOR = 2000, 0.25
_WEIGHT = 10.0
_MIN_LARGE_SIDE = 128
# As a fraction of a domain's level.
_FOREGROUND_INTENSITY = 1 / 4


class DomainRelation(NamedTuple):
    """Weights of an `IntensityStandardizer`, and the training step."""

    polarity: Tensor
    references: Tensor
    shares_air: Tensor
    step: Tensor


def compute_penalty(
    inputs: Tensor, outputs: Tensor, real: Tensor, relation: DomainRelation, direction: int
) -> Tensor:
    """Penalizes, for each image in [0, 1], a wrong initial contrast, signal in air, and drift.

    A patch does not show which of two opposite contrasts is right, so the first steps regress on
    the linear map that gives the foreground the other domain's level, spread and polarity. `real`
    are unpaired images of that domain.
    """
    (level, spread), (target_level, target_spread) = (
        ops.unstack(relation.references[domain], 2) for domain in (direction, 1 - direction)
    )
    slope = relation.polarity * target_spread / spread
    linear_map = ops.clip(target_level * (1 + slope * (inputs / level - 1)), 0, 1)
    linear_map *= 1 - relation.shares_air * ops.cast(
        inputs < _FOREGROUND_INTENSITY * level, "float32"
    )
    is_warming_up = ops.cast(relation.step < _WARM_START_STEPS, "float32")
    penalty = is_warming_up * ops.abs(relation.polarity * (outputs - linear_map))

    local_mean = filters.apply_box_filter(ops.mean(inputs, axis=-1), 3)[..., None]
    is_air = relation.shares_air * ops.cast(local_mean < AIR_INTENSITY * level, "float32")
    penalty += is_air * ops.relu(outputs - AIR_INTENSITY * target_level)

    # The discriminator barely constrains the brightness, which would drift by a tenth.
    def measure_level(images: Tensor) -> Tensor:
        is_tissue = ops.cast(images > _FOREGROUND_INTENSITY * target_level, "float32")
        sums = ops.stack([ops.sum(is_tissue * ops.minimum(images, 1)), ops.sum(is_tissue)])
        total, count = ops.unstack(sum_over_replicas(sums), 2)
        return total / (count + 1e-3)

    level_error = measure_level(outputs) - measure_level(real)
    return _WEIGHT * (ops.mean(penalty, axis=(1, 2, 3)) + 3 * ops.square(level_error))


def get_adversarial_factor(relation: DomainRelation, image_side: int) -> Tensor:
    """Lowers the adversarial loss, which finds the mapping, and later only invents texture.

    A small image has no texture to invent, and its PSNR falls if the loss is lowered.
    """
    if image_side < _MIN_LARGE_SIDE:
        return 1.0
    return ops.maximum(1 - relation.step / _ADVERSARIAL_DECAY_STEPS, _MIN_ADVERSARIAL_FACTOR)


def degrade_translation(
    images: Tensor, noise_stddev: float, image_side: int, seed: keras.random.SeedGenerator
) -> Tensor:
    """Blurs and adds noise to a translation in [−1, 1], by random amounts.

    The opposite generator then learns to predict a real image from an imperfect counterpart, as in
    back-translation. No gradient flows back, so a generator gains nothing by hiding its input in
    its output, and each learns a conditional mean instead of the inverse of the other.
    """
    images = ops.stop_gradient(images)
    count = ops.shape(images)[0]
    blur, noise = ops.unstack(keras.random.uniform((2, count, 1, 1, 1), 0, 1, "float32", seed), 2)
    # Three pixels of a small image are anatomy, whereas in a large one they are resolution.
    if image_side >= _MIN_LARGE_SIDE:
        images += blur * (ops.average_pool(images, 3, 1, "same") - images)
    else:
        noise_stddev /= 2
    stddev = 2 * noise_stddev * noise
    return images + stddev * keras.random.normal(ops.shape(images), 0, 1, "float32", seed)
