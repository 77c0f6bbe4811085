"""Joins separately trained ensemble members into one model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import keras
from keras import ops

from tfcommon.errors import InputError
from tfunc.models.state import INPUT_COMPONENT_NAMES, CycleGANState


def join_ensembles[M: CycleGANState](model_class: Callable[..., M], models: Sequence[M]) -> M:
    configs = {
        (m.method, m.channels, m.size, m.context_slices, replace(m.recipe, members=0))
        for m in models
    }
    if len(configs) != 1 or models[0].method != "ensemble" or not models[0].size:
        raise InputError("Only trained ensembles of one recipe and image shape can be joined.")
    first, members = models[0], [member for model in models for member in model.members]
    if len({ops.convert_to_numpy(m.weights[0]).tobytes() for m in members}) < len(members):
        raise InputError("Two members are the same. Train each with its own random seed.")
    recipe = replace(first.recipe, members=len(members))
    joined = model_class("ensemble", first.channels, first.size, recipe, first.context_slices)
    destinations: list[keras.Layer] = [*joined.members, *joined.directions]
    sources: list[keras.Layer] = [*members, *first.directions]
    if recipe.is_local:
        destinations.append(joined.standardizer)
        sources.append(first.standardizer)
    for destination, source in zip(destinations, sources, strict=True):
        destination.set_weights(source.get_weights())
    offsets = accumulate((len(model.members) for model in models), initial=0)
    pairs = zip(offsets, models, strict=False)
    joined.left_out = tuple(offset + index for offset, model in pairs for index in model.left_out)
    joined.fitted = first.fitted & INPUT_COMPONENT_NAMES
    return joined
