"""Validates a CycleGAN's training batches."""

from collections.abc import Mapping
from typing import Any

from tfcommon.data.arrays import require_input_shape, require_pixel_values
from tfcommon.errors import InputError, format_quoted
from tfcommon.validation import get_static_shape
from tfunc.data.batches import IMAGE_KEYS, PAIRED_KEYS, STATISTICS_SUFFIX


def validate_shapes(x: Any, channels: int, slice_count: int = 1) -> None:
    keys = set(x) if isinstance(x, Mapping) else set()
    if not keys >= {"source", "target"} or len(keys & set(PAIRED_KEYS)) == 1:
        raise InputError(
            'Inputs are {"source": images, "target": images}, optionally with both of '
            f"{format_quoted(PAIRED_KEYS)}. Use `tfunc.unpaired` or, for images alone, `translate`."
        )
    for name in keys & set(IMAGE_KEYS):
        if (shape := get_static_shape(x[name])) is not None:
            is_stack = name + STATISTICS_SUFFIX in keys
            require_input_shape(shape, (None, None, channels * (slice_count if is_stack else 1)))


def validate_values(x: Mapping[str, Any]) -> None:
    for name in x.keys() & set(IMAGE_KEYS):
        require_pixel_values(x[name])
    shapes = {name: tuple(x[name].shape) for name in sorted(x.keys() & set(IMAGE_KEYS))}
    if len(set(shapes.values())) > 1:
        raise InputError(
            f"All arrays of a batch must have one shape, not {shapes}. `tfunc.unpaired` makes "
            "batches from domains with different numbers of images."
        )
