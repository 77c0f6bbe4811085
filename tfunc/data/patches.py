"""Samples augmented training patches, which are centred on the foreground."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfcommon.types import Array
from tfunc.data.volumes import Volumes

# A model that has trained on volumes should also translate a single slice.
_SINGLE_SLICE_PROBABILITY = 0.1
_CENTERS_PER_PATCH_SIDE = 8
_MAX_SHIFT = 4


def sample_shifts(rng: np.random.Generator, *shape: int) -> Array:
    return rng.integers(-_MAX_SHIFT, _MAX_SHIFT + 1, (*shape, 2))


@dataclass(frozen=True)
class PatchSampler:
    """Reads patches of slices with their neighbours.

    Attributes:
        size: The side of a patch. Smaller images, or all images if it is None, are read whole.
        context_slices: The number of neighbours on either side of a slice.
    """

    size: int | None = None
    context_slices: int = 0

    def get_patch_shape(self, image_shape: Sequence[int]) -> tuple[int, int, int]:
        height, width, channels = image_shape
        if self.size:
            height, width = min(height, self.size), min(width, self.size)
        return height, width, (2 * self.context_slices + 1) * channels

    def count_patches(self, image_shape: Sequence[int]) -> int:
        """The patches of one image in an epoch: a quarter of its area, since most is redundant."""
        patch_area = math.prod(self.get_patch_shape(image_shape)[:2])
        return max(1, math.prod(image_shape[:2]) // (4 * patch_area))

    def read_patches(
        self, sides: Sequence[Volumes], row: int, seed: Sequence[int], flip: bool, shift: Any
    ) -> Array:
        """Reads one random patch from image `row`, at the same position in each of `sides`.

        Args:
            flip: Whether to mirror it left to right.
            shift: The rows and columns to roll it by, if it is the whole image.

        Returns:
            Shape (sides, *get_patch_shape(...)).
        """
        rng, rows = np.random.default_rng(seed), np.array([row])
        window = self._sample_window(sides[0], rows, rng)
        context_slices = self.context_slices if rng.random() >= _SINGLE_SLICE_PROBABILITY else 0
        patches = np.concatenate(
            [x.read_stacks(rows, context_slices, window=window) for x in sides]
        )
        patches = np.tile(patches, (2 * self.context_slices + 1) // (2 * context_slices + 1))
        patches = patches[:, :, ::-1] if flip else patches
        is_whole = patches.shape[1:3] == sides[0].shape[1:3]
        return np.roll(patches, shift, (1, 2)) if is_whole else patches

    def iterate_random_stacks(
        self, images: Volumes, count: int, batch_size: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yields `count` mirrored and shifted patches, with their statistics, in batches."""
        rng = np.random.default_rng(0)
        order = np.resize(rng.permutation(len(images)), count)
        for start in range(0, count, batch_size):
            rows = order[start : start + batch_size]
            patches = [
                self.read_patches(
                    [images], row, [start, index], rng.random() < 0.5, sample_shifts(rng)
                )
                for index, row in enumerate(rows)
            ]
            yield np.concatenate(patches), images.read_statistics(rows)

    def _sample_window(
        self, images: Volumes, rows: Array, rng: np.random.Generator
    ) -> tuple[slice, slice]:
        sides, patch_sides = images.shape[1:3], self.get_patch_shape(images.shape[1:])[:2]
        if patch_sides == sides:
            return slice(None), slice(None)
        stride = max(1, min(patch_sides) // _CENTERS_PER_PATCH_SIDE)
        grid = (slice(None, None, stride), slice(None, None, stride))
        level = images.read_statistics(rows)[0, 0, 0, 0]
        is_foreground = images.read_stacks(rows, 0, window=grid)[0].mean(axis=-1) > level / 4
        # The background is sampled too, since it must be translated as well.
        weights = is_foreground.ravel() + 0.02
        cell = np.unravel_index(
            rng.choice(len(weights), p=weights / weights.sum()), is_foreground.shape
        )
        centers = stride * np.array(cell) + rng.integers(stride, size=2)
        starts = np.clip(centers - np.array(patch_sides) // 2, 0, np.subtract(sides, patch_sides))
        top, left = starts.tolist()
        return slice(top, top + patch_sides[0]), slice(left, left + patch_sides[1])
