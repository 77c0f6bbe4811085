"""Implements the inference methods of `UncertainCycleGAN`, which documents their arguments."""

from collections.abc import Sequence

from keras import ops
from numpy.typing import ArrayLike

from tfcommon.errors import InputError
from tfcommon.types import Array, Tensor
from tfunc.inference import sampling
from tfunc.inference.results import Translation
from tfunc.models.state import CycleGANState, get_image_spec, make_pipeline, standardize_stacks
from tfunc.recipes import LEVELS
from tfunc.uncertainty import conformal


def translate_images(
    model: CycleGANState,
    images: ArrayLike,
    samples: int,
    seed: int,
    reverse: bool,
    fast: bool,
    batch_size: int,
    scaled_size: Sequence[int] | None,
) -> Translation:
    sampling.check_sampling(model.get_generators(), samples, seed)
    if fast and True not in model.list_fast_values(reverse):
        raise InputError("`fast` needs a student for this direction. Call `distil` first.")
    pipeline = make_pipeline(model, reverse, fast)
    key = "target" if reverse else "source"
    batches = pipeline.image_spec.iterate_stacks(images, batch_size, key)
    return pipeline.translate_batches(batches, samples, seed, scaled_size)


def compute_member_means(
    model: CycleGANState, images: Tensor, reverse: bool, statistics: Tensor | None
) -> Tensor:
    spec = get_image_spec(model)
    stacks, statistics = spec.make_stacks(images) if statistics is None else (images, statistics)
    normalized = spec.normalize_and_pad(standardize_stacks(model, reverse, stacks, statistics))
    _, height, width, _ = ops.shape(images)
    means = [member.generators[reverse](normalized, training=False)[0] for member in model.members]
    return (spec.select_center(ops.stack(means, axis=1))[:, :, :height, :width] + 1) / 2


def compute_interval(
    model: CycleGANState, translation: Translation, level: float, reverse: bool, fast: bool
) -> tuple[Array, Array]:
    if translation.lower is None or translation.upper is None or level not in LEVELS:
        raise InputError(f"Intervals need `calibrate`, and a level among {LEVELS}.")
    factor = (
        model.directions[reverse].calibrations[fast].interval_factors.numpy()[LEVELS.index(level)]
    )
    return conformal.scale_interval(translation.mean, translation.lower, translation.upper, factor)
