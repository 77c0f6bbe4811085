"""The constructor arguments of `UncertainCycleGAN`, and its Keras config."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import keras

from tfcommon.errors import InputError
from tfcommon.keras_internals import flatten_layers
from tfcommon.runs.migrations import FORMAT_1_CYCLEGAN_DEFAULTS
from tfunc.layers import Stochastic
from tfunc.models.state import CycleGANState
from tfunc.recipes import METHODS, RECIPES, Recipe


def validate_arguments(
    method: str, channels: int, recipe: str | Recipe, context_slices: int
) -> None:
    if method not in METHODS:
        raise InputError(f'The method must be one of {", ".join(METHODS)}, not "{method}".')
    if isinstance(recipe, str) and recipe not in RECIPES:
        raise InputError(f'The recipe must be one of {", ".join(RECIPES)}, not "{recipe}".')
    if channels not in (1, 3):
        raise InputError(f"`channels` must be 1 or 3, not {channels}.")
    if context_slices < 0:
        raise InputError(f"`context_slices` must be 0 or more, not {context_slices}.")


def serialize_model(model: CycleGANState) -> dict[str, Any]:
    return {
        **{name: getattr(model, name) for name in ("method", "channels", "size", "left_out")},
        "context_slices": model.context_slices,
        "fitted": sorted(model.fitted),
        "recipe": asdict(model.recipe),
        "seeds": [layer.seed for layer in _list_stochastic_layers(model)],
    }


def deserialize_model[M: CycleGANState](model_class: Callable[..., M], config: dict[str, Any]) -> M:
    config = keras.saving.deserialize_keras_object(config)
    left_out, fitted, seeds = (config.pop(name) for name in ("left_out", "fitted", "seeds"))
    # A format-1 recipe lacks the later fields.
    recipe = Recipe(**{**FORMAT_1_CYCLEGAN_DEFAULTS, **config["recipe"]})
    model = model_class(**{**config, "recipe": recipe})
    model.left_out, model.fitted = tuple(left_out), frozenset(fitted)
    for layer, seed in zip(_list_stochastic_layers(model), seeds, strict=True):
        layer.seed = seed
    return model


def _list_stochastic_layers(model: keras.Model) -> list[Stochastic]:
    return [layer for layer in flatten_layers(model) if isinstance(layer, Stochastic)]
