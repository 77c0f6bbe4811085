"""Trains the CycleGAN that a recipe describes, with the public `fit` method."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

import keras
import numpy as np

from tfcommon.training.resuming import TrainingPlan, fit_resumably
from tfcommon.training.session import TrainingSession
from tfunc.data import contrast
from tfunc.data.batches import unpaired
from tfunc.data.patches import PatchSampler
from tfunc.io.domain_checks import DOMAIN_NAMES
from tfunc.io.domains import Domains
from tfunc.models import objective
from tfunc.models.cyclegan import UncertainCycleGAN
from tfunc.models.record import CycleGanResults
from tfunc.recipes import STUDENT_STEPS, Recipe
from tfunc.reports.run_report import PROGRESS_IMAGE_NAME, remove_patient_images
from tfunc.training import collapse_detection, distillation
from tfunc.training.monitor import Watch
from tfunc.workflow.refitting import fit_anomaly_network, fit_ood_detector, fit_student

# The time to distil both students, relative to the CycleGAN's, at a `student_share` of 1.
_DISTILLATION_TIME_FRACTION = 0.5


def compute_linear_decay(fraction: float) -> float:
    """The original CycleGAN's schedule: the full rate for half of training, then down to zero."""
    return min(1.0, 2 * (1 - fraction))


def compute_warmup_decay(fraction: float) -> float:
    """`compute_linear_decay` after a warm-up, which a network without normalization needs."""
    return min(compute_linear_decay(fraction), 0.1 + 50 * fraction)


def fit_model(
    data: Domains,
    method: str,
    recipe: Recipe,
    member: int | None,
    false_positive_rate: float,
    session: TrainingSession,
    show_images: bool = False,
) -> UncertainCycleGAN:
    """Trains the model. The chief then fits the OOD detectors and students, and saves the run."""
    job, is_chief = session.job, session.context.cluster.is_chief
    # Each ensemble member has different initial weights and a different data order.
    seed = job.seed if member is None else _derive_member_seed(job.seed, member)
    height, width, channels = data.preprocessing.shape
    domains = (data.source, data.target)
    pairs = (data.paired[0].volumes, data.paired[1].volumes) if data.paired else None
    context_slices = data.get_context_slices(recipe)
    dataset = unpaired(
        data.source.volumes, data.target.volumes, recipe.batch_size, seed, pairs=pairs
    ).sample_patches(PatchSampler(recipe.training_patch_size, context_slices))
    epochs = job.resolve_epochs(math.ceil(recipe.steps / len(dataset)))

    def build_model() -> UncertainCycleGAN:
        keras.utils.set_random_seed(seed)
        model = UncertainCycleGAN(method, channels, (height, width), recipe, context_slices)
        if recipe.is_local:
            objective.adapt_standardizer(model, dataset.domains)
        model.compile()
        return model

    # Evenly spaced, since neighbouring files may be near duplicates of one slice.
    source, target = (domain.volumes.select_evenly(16) for domain in domains)
    progress_image_path = job.out / PROGRESS_IMAGE_NAME if is_chief and show_images else None
    monitor = Watch(
        source,
        target,
        data.validation,
        progress_image_path,
        session.progress,
        raise_on_failure=False,
    )
    if is_chief and not show_images:
        remove_patient_images(job.out)
    make_batches = partial(dataset.make_sharded_dataset, session.context.strategy)
    student_fraction = recipe.student_share if member is None else 0.0
    minutes = (
        job.minutes / (1 + _DISTILLATION_TIME_FRACTION * student_fraction) if job.minutes else None
    )
    image_count = max(len(domain.frames) for domain in domains)
    plan = TrainingPlan(
        make_batches,
        len(dataset),
        epochs,
        recipe.learning_rate,
        recipe.average,
        compute_warmup_decay if recipe.is_local else compute_linear_decay,
        minutes,
    )
    model, history = fit_resumably(build_model, plan, monitor, session, num_examples=image_count)
    if not is_chief:
        return model
    model.left_out = monitor.left_out
    monitor.set_model(model)
    # The last epoch counts as half where the time limit may have truncated it.
    epoch_count = len(history["loss"]) - (0.5 if minutes else 0.0)
    student_steps = epoch_count * len(dataset) * len(model.members)
    student_steps *= student_fraction * recipe.batch_size / distillation.BATCH_SIZE
    # A short run is a trial, so the anomaly networks get no more steps than it had.
    anomaly_steps = min(recipe.anomaly_steps, math.ceil(epoch_count * len(dataset)))
    if not recipe.is_local:
        anomaly_steps = 0
    fitted: dict[str, Any] = {}
    for reverse, domain in zip((False, True), domains, strict=True):
        in_distribution = [domain, data.held_out[reverse]] if data.held_out else [domain]
        fitted |= fit_ood_detector(
            model, in_distribution, reverse, false_positive_rate, session.progress
        )
        if anomaly_steps:
            fitted |= fit_anomaly_network(model, domain, reverse, anomaly_steps, session.progress)
        if direction_steps := min(math.ceil(student_steps / (1 + reverse)), STUDENT_STEPS):
            fitted |= fit_student(model, domain, reverse, direction_steps, session.progress)
    results: CycleGanResults = {
        "best_epoch": monitor.epoch,
        "validation_psnr": monitor.merit if data.validation else None,
        "members_left_out": list(model.left_out),
        "ood_threshold": 1.0,
        "ood_signals": list(model.directions[0].ood_detector.signal_names),
        "fitted": fitted,
        "trained_on": data.training_identities.to_json(),
        "contrast_statistics": {
            name: asdict(contrast.measure_contrast(domain.frames))
            for name, domain in zip(DOMAIN_NAMES, domains, strict=True)
        },
        "self_check_failure": None,
    }
    if monitor.failure:
        step_count = len(history["loss"]) * len(dataset)
        results["self_check_failure"] = _describe_failure(
            monitor.failure, step_count < recipe.steps
        )
    if member is not None:
        results["mapping"] = [
            collapse_detection.subsample_pixels(
                monitor.translate_images(inputs, bool(direction))[:, 0]
            )
            .round(3)
            .tolist()
            for direction, inputs in enumerate(monitor.inputs)
        ]
    keep_checkpoint = bool(monitor.failure) and monitor.is_extendable
    session.save_run(model, history, results, keep_checkpoint)
    return model


def _describe_failure(failure: str, is_short_run: bool) -> str:
    # Nearly untrained generators look inverted or collapsed, and recover with more steps.
    if is_short_run and failure in (collapse_detection.INVERTED, collapse_detection.COLLAPSED):
        return "Training ended before the model had learned to translate."
    return f"The model {failure}."


def _derive_member_seed(seed: int, member: int) -> int:
    return int(np.random.default_rng([seed, member]).integers(2**31 - 1))
