"""Fits the OOD detector, anomaly network, student and intervals of a trained `UncertainCycleGAN`.

The model's methods document the arguments. No function here changes the generators.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from tfcommon.data.arrays import require_pixel_values, to_indexable
from tfcommon.data.preprocessing import convert_channels, resize_images
from tfcommon.errors import InputError
from tfcommon.inference.batching import run_in_batches
from tfcommon.io.scan import select_even_indices
from tfcommon.progress import Progress
from tfcommon.types import Array, Tensor
from tfunc.data.patches import PatchSampler
from tfunc.data.volumes import Volumes, to_volumes
from tfunc.inference import anomaly_map, sampling
from tfunc.inference.image_spec import Stacks
from tfunc.inference.results import get_component_name
from tfunc.models.state import (
    CycleGANState,
    get_image_spec,
    get_patch_sampler,
    make_pipeline,
    standardize_stacks,
)
from tfunc.networks import architectures
from tfunc.recipes import MAPS, SAMPLES
from tfunc.training import anomaly, distillation
from tfunc.uncertainty import features
from tfunc.uncertainty.calibration import CalibrationSummary
from tfunc.uncertainty.calibration_data import CALIBRATION_PIXEL_COUNT, CalibrationData

_MAX_DETECTOR_PIXELS = 1 << 26
_MAX_DETECTOR_IMAGES = 2048


def get_detector_image_limit(size: Sequence[int]) -> int:
    return int(np.clip(_MAX_DETECTOR_PIXELS // np.prod(size), 64, _MAX_DETECTOR_IMAGES))


def adapt_ood_detector(
    model: CycleGANState,
    images: ArrayLike,
    subjects: ArrayLike | None,
    reverse: bool,
    false_positive_rate: float,
) -> None:
    model.get_generators()  # Raises if the model is not built.
    images, direction, spec = to_indexable(images), model.directions[reverse], get_image_spec(model)
    require_pixel_values(images)
    indices = select_even_indices(len(images), get_detector_image_limit(model.size))
    subject_ids = _number_subjects(subjects, len(images))
    resized = run_in_batches(spec.preprocessing, spec.iterate_batches(images[indices]))
    direction.ood_detector.adapt(resized, subject_ids[indices], false_positive_rate)
    name = get_component_name("guard", reverse)
    if name not in model.fitted:
        direction.mean_image.assign(resized.mean(axis=0))
    model.fitted |= {name}


def adapt_anomaly_network(
    model: CycleGANState, images: ArrayLike, steps: int | None, reverse: bool, progress: Progress
) -> None:
    model.get_generators()  # Raises if the model is not built.
    if not model.recipe.is_local:
        raise InputError('An anomaly map needs a recipe with `network="patch_unet"`.')
    steps, spec = model.recipe.anomaly_steps if steps is None else steps, get_image_spec(model)
    volumes = _require_training_images("The anomaly network", images, spec.shape, steps)
    factor = anomaly_map.get_reduction_factor(max(model.size))
    sampler = PatchSampler(factor * anomaly.PATCH_SIZE, model.context_slices)

    def reduce_stacks(stacks: Stacks) -> Tensor:
        return anomaly_map.reduce_stacks(
            standardize_stacks(model, reverse, *stacks), max(model.size)
        )

    def read_patches(count: int) -> Array:
        return run_in_batches(reduce_stacks, sampler.iterate_random_stacks(volumes, count, 64))

    network = architectures.build_anomaly_network(spec.slice_count * spec.channels)
    level = float(model.standardizer.references.numpy()[int(reverse), 0])
    anomaly.train_anomaly_network(network, read_patches, level, steps, progress)
    model.directions[reverse].anomaly_network.set_weights(network.get_weights())
    model.fitted -= {get_component_name("intervals", reverse, fast) for fast in (False, True)}
    model.fitted |= {get_component_name("anomaly", reverse)}


def _require_training_images(
    purpose: str, images: ArrayLike, shape: tuple[int, ...], steps: int
) -> Volumes:
    volumes = to_volumes(images)
    if volumes.shape[1:] != shape or len(volumes) < 2 or steps < 1:
        raise InputError(
            f"{purpose} needs `steps` of at least 1, and two or more images of the training "
            f"shape {shape}, not {volumes.shape}."
        )
    return volumes


def distil_student(
    model: CycleGANState, images: ArrayLike, steps: int, reverse: bool, progress: Progress
) -> distillation.StudentAgreement:
    sampling.check_sampling(model.get_generators(), SAMPLES, 0)
    spec = get_image_spec(model)
    volumes = _require_training_images("Distillation", images, spec.shape, steps)
    teacher = make_pipeline(model, reverse)
    teacher.require_valid_networks()

    # With one seed, all images would get the same few samples, and the student would fit their
    # Monte Carlo error.
    seeds = (np.array(seed, np.uint32) for seed in itertools.count(1))

    def compute_maps(fast: bool, stacks: Stacks, samples: int) -> Array:
        graph = make_pipeline(model, reverse, fast).get_map_function()
        sample_count = np.array(samples, np.int32)
        step = spec.get_batch_size(stacks[0].shape)
        batches = ([x[i : i + step] for x in stacks] for i in range(0, len(stacks[0]), step))
        maps = run_in_batches(lambda batch: graph(*batch, sample_count, next(seeds)), batches)
        return np.concatenate([maps[name] for name in MAPS], axis=-1)

    student = architectures.build_student(
        model.recipe, model.channels, max(model.size), model.context_slices
    )
    training_images, test_images = distillation.split_images(
        volumes, get_patch_sampler(model), steps
    )
    inputs = spec.normalize_and_pad(teacher.standardize(*training_images))
    architectures.copy_trunk(teacher.networks[0], student)
    compute_targets = partial(compute_maps, False, training_images)
    distillation.train_student(student, inputs, compute_targets, steps, model.recipe, progress)
    model.directions[reverse].student.set_weights(student.get_weights())
    model.fitted -= {get_component_name("intervals", reverse, True)}
    model.fitted |= {get_component_name("student", reverse)}
    return distillation.measure_agreement(
        partial(compute_maps, False, test_images), compute_maps(True, test_images, 1), steps
    )


def calibrate_direction(
    model: CycleGANState,
    inputs: ArrayLike,
    targets: ArrayLike,
    subjects: ArrayLike | None,
    reverse: bool,
) -> CalibrationSummary:
    inputs, targets = to_volumes(inputs), to_volumes(targets)
    subject_ids = _number_subjects(subjects, len(inputs))
    summaries = []
    for fast in model.list_fast_values(reverse):
        data = collect_calibration_data(model, inputs, targets, subject_ids, reverse, fast)
        summaries.append(fit_intervals(model, [data], reverse, fast))
    return summaries[0]


def collect_calibration_data(
    model: CycleGANState,
    inputs: ArrayLike,
    targets: ArrayLike,
    subjects: Array,
    reverse: bool,
    fast: bool,
    scaled_size: Sequence[int] | None = None,
    pixel_count: int = CALIBRATION_PIXEL_COUNT,
) -> CalibrationData:
    volumes, targets = to_volumes(inputs), to_volumes(targets)
    if volumes.shape[:3] != targets.shape[:3]:
        raise InputError(f"Pairs need one shape, not {volumes.shape} and {targets.shape}.")
    pipeline, spec = make_pipeline(model, reverse, fast), get_image_spec(model)
    pipeline.require_valid_networks()
    sampling_arguments = np.array(SAMPLES, np.int32), np.array(0, np.uint32)
    size = spec.resolve_scaled_size(targets[:1], scaled_size)

    def compute_outputs(batch: Stacks) -> dict[str, Tensor]:
        stacks, statistics = batch
        scaled = resize_images(stacks, *size) if size else stacks
        maps = pipeline.compute_raw_maps(scaled, statistics, *sampling_arguments)
        resized = {k: resize_images(v, stacks.shape[1:3]) if size else v for k, v in maps.items()}
        planes = features.stack_planes(spec.select_center(scaled), maps, model.recipe.is_local)
        brightness = features.measure_brightness(planes, model.channels)
        return {
            **resized,
            "features": features.compute_features(planes, brightness, model.channels),
        }

    batch_size, parts = spec.get_batch_size(volumes.shape), []
    for start in range(0, len(volumes), batch_size):
        rows = slice(start, start + batch_size)
        batch, target_batch = (
            convert_channels(x[rows], model.channels) for x in (volumes, targets)
        )
        batch_pixels = -(-pixel_count * len(batch) // len(volumes))
        outputs = run_in_batches(compute_outputs, [spec.read_stacks(volumes.select_subset(rows))])
        parts.append(
            CalibrationData.from_pairs(
                batch,
                target_batch,
                targets.read_statistics(rows),
                subjects[rows],
                outputs,
                batch_pixels,
            )
        )
    return CalibrationData.from_parts(parts)


def fit_intervals(
    model: CycleGANState, parts: Sequence[CalibrationData], reverse: bool, fast: bool
) -> CalibrationSummary:
    data = CalibrationData.from_parts(parts)
    if model.recipe.is_local and model.standardizer.is_enabled.numpy():
        data = data.resample_protocols(model.standardizer.protocols.numpy()[int(not reverse)])
    summary = model.directions[reverse].calibrations[fast].adapt(data)
    model.fitted |= {get_component_name("intervals", reverse, fast)}
    return summary


def _number_subjects(subjects: ArrayLike | None, image_count: int) -> Array:
    ids = np.arange(image_count) if subjects is None else np.asarray(subjects)
    if ids.shape != (image_count,):
        raise InputError(f"Need a subject for each of {image_count} images, not {ids.shape}.")
    return np.unique(ids, return_inverse=True)[1]
