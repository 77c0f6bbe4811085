"""Prepares an `UncertainCycleGAN` and its data for `fit`, and each batch for the loss."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras import ops

from tfcommon.training.examples import count_examples, peek_inputs, scale_priors
from tfcommon.types import Tensor
from tfunc.data.batches import IMAGE_KEYS, STATISTICS_SUFFIX, UnpairedDataset
from tfunc.data.volumes import to_volumes
from tfunc.models import state
from tfunc.training.structure_prior import DomainRelation

_SAMPLE_BATCH_COUNT = 16


def prepare_fit(
    model: Any, x: Any, num_examples: int | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Builds the model if its weights are needed early, and fits its standardizer and priors.

    Returns:
        The data and the keyword arguments to pass to `keras.Model.fit`.
    """
    recipe = model.recipe
    has_prior = model.method == "flipout" and bool(recipe.flipout_prior)
    is_built = hasattr(model, "members")
    needs_sample = recipe.is_local and not (is_built and model.standardizer.is_adapted)
    # The priors and the optimizer's variables need the weights before the first step.
    if needs_sample or (not is_built and (has_prior or isinstance(x, Mapping | UnpairedDataset))):
        images, x = _sample_images(model, x)
        is_tensorflow = keras.config.backend() == "tensorflow"
        with model.distribute_strategy.scope() if is_tensorflow else nullcontext():
            model.build({"source": images["source"].shape})
        if needs_sample:
            adapt_standardizer(model, images)
    if has_prior:
        example_count = num_examples or count_examples(x, options.get("validation_split", 0.0))
        # The loss is a weighted mean over pixels, whereas the likelihood is their sum.
        value_count = math.prod(model.size) * model.channels
        scale_priors(model, example_count * value_count / recipe.likelihood_weight)
    if isinstance(x, UnpairedDataset):
        x = x.sample_patches(state.get_patch_sampler(model))
        if model.compiled and keras.config.backend() == "tensorflow":
            # On one device too: Keras's own pipeline stalls at the end of each epoch.
            steps_per_epoch = options.get("steps_per_epoch") or len(x)
            options = {**options, "steps_per_epoch": steps_per_epoch, "shuffle": False}
            initial_step = int(model.optimizer.iterations.numpy())
            x = x.make_sharded_dataset(model.distribute_strategy, initial_step)
    return x, options


def adapt_standardizer(model: state.CycleGANState, images: Mapping[str, Any]) -> None:
    """Fits the standardizer to the training `images`, which have the keys of a batch."""
    domains = [to_volumes(images[name]) for name in IMAGE_KEYS if name in images]
    model.standardizer.adapt(domains, may_standardize=model.recipe.free_gain > 0)


def prepare_batch(model: state.CycleGANState, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """The generators' inputs, in [−1, 1]: source, target, and any aligned source and target."""
    spec, images = state.get_image_spec(model), []
    for index, name in enumerate(name for name in IMAGE_KEYS if name in inputs):
        if (statistics := inputs.get(name + STATISTICS_SUFFIX)) is None:
            stacks = spec.make_stacks(inputs[name])
        else:
            stacks = ops.cast(inputs[name], "float32"), statistics
        images.append(spec.normalize_and_pad(state.standardize_stacks(model, index % 2, *stacks)))
    return images


def advance_relation(model: state.CycleGANState, training: bool) -> DomainRelation | None:
    """What the priors need to know for this batch. In training, it counts the batch."""
    if not model.recipe.is_local:
        return None
    standardizer = model.standardizer
    step = ops.cast(standardizer.step_count, "float32")
    if training:
        standardizer.step_count.assign_add(1)
    values = (standardizer.polarity, standardizer.references, standardizer.shares_air, step)
    return DomainRelation(*(ops.cast(value, "float32") for value in values))


def _sample_images(model: Any, data: Any) -> tuple[Mapping[str, Any], Any]:
    """Images of each domain, and data that still starts with its first batch."""
    if isinstance(data, UnpairedDataset):
        return data.domains, data
    if isinstance(data, Mapping):
        model._validate_batch(data)
        return data, data
    first, data = peek_inputs(data)
    batches = [first]
    # Reading a data set of unknown length might consume it.
    if isinstance(data, keras.utils.PyDataset) or (
        hasattr(data, "take") and data.cardinality() >= 0
    ):
        rest = islice(data, 1, _SAMPLE_BATCH_COUNT)
        batches += [keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in rest]
    if keras.config.backend() == "tensorflow":
        split_by_replica = model.distribute_strategy.experimental_local_results
        batches = [part for batch in batches for part in split_by_replica(batch)]
    for batch in batches:
        model._validate_batch(batch)
    first = batches[0]
    # A batch of another shape is reported when it is trained on.
    shape = tuple(first["source"].shape[1:])
    return {
        name: np.concatenate([x[name] for x in batches if tuple(x[name].shape[1:]) == shape])
        for name in IMAGE_KEYS
        if name in first
    }, data
