"""Validates and converts the image arrays that the Python API receives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfcommon.data.frames import Frames
from tfcommon.errors import InputError
from tfcommon.types import Array
from tfcommon.validation import has_shape, require_finite, to_numeric_array

# Greyscale and RGB. Each can be converted to the other.
CHANNEL_COUNTS = (1, 3)
# Wide enough for the overshoot of resampling and added noise, but rejects [0, 255] and [-1, 1].
MIN_PIXEL, MAX_PIXEL = -0.5, 1.5


def to_image_batch(images: ArrayLike) -> Array:
    """Returns float32 of shape (n, height, width, channels). Requires values in [0, 1]."""
    batch = to_numeric_array("Images", images).astype(np.float32, copy=False)
    require_image_shape(batch.shape)
    require_unit_range(batch)
    return batch


def to_indexable(images: ArrayLike) -> Array | Frames:
    """Converts `images` to an array, but returns `Frames` as is, without loading it."""
    if isinstance(images, Frames):
        return images
    array = to_numeric_array("Images", images)
    if not (array.ndim and array.size):
        raise InputError(f"Expected at least one image, but the shape is {array.shape}.")
    return array


def require_image_shape(shape: Sequence[int]) -> None:
    """Requires a non-empty batch of greyscale or RGB images of any size."""
    if len(shape) != 4 or 0 in shape or shape[3] not in CHANNEL_COUNTS:
        raise InputError(
            "Images must have the shape (n, height, width, channels) with 1 or 3 channels, not "
            f"{tuple(shape)}. {_suggest_reshaping(shape, 4)}"
        )


def require_input_shape(shape: Sequence[int | None], image_shape: Sequence[int | None]) -> None:
    """Requires a batch of images of `image_shape`, in which None matches any size."""
    if not has_shape(shape[1:], image_shape):
        expected = ", ".join("any" if size is None else str(size) for size in image_shape)
        raise InputError(
            f"The model takes images of the shape (n, {expected}), not {tuple(shape)}. "
            f"{_suggest_reshaping(shape, 1 + len(image_shape))}"
        )


def require_pixel_values(images: Any, any_scale: bool = False) -> None:
    """Requires pixels in [0, 1] or, with `any_scale`, finite pixels."""
    if isinstance(images, Frames):
        return
    if any_scale:
        require_finite("Images", images)
    else:
        require_unit_range(to_numeric_array("Images", images))


def require_unit_range(images: Array) -> None:
    if not images.size:
        return
    low, high = float(images.min()), float(images.max())
    if not (low >= MIN_PIXEL and high <= MAX_PIXEL):
        raise InputError(
            f"Images must be floats in [0, 1], but these run from {low:g} to {high:g}. "
            "Divide 8-bit images by 255, and replace any NaN."
        )


def _suggest_reshaping(shape: Sequence[int | None], expected_rank: int) -> str:
    if len(shape) < expected_rank:
        return "Add a missing axis with `images[..., None]` or `image[None]`."
    if len(shape) == expected_rank and shape[1] in CHANNEL_COUNTS:
        return "Convert channels-first images with `np.moveaxis(images, 1, -1)`."
    return "Resize or reshape them."
