"""Prepares input images for networks that were trained at one image size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from tfcommon.data.arrays import require_image_shape, require_unit_range
from tfcommon.data.preprocessing import Preprocessing, convert_channels
from tfcommon.inference.batching import compute_batch_size
from tfcommon.inference.inputs import iterate_batches, require_positive_batch_size
from tfcommon.types import Array, Tensor
from tfunc.data.intensity import measure_intensity
from tfunc.data.volumes import Volumes, to_volumes

MAX_BATCH_SIZE = 16

# Slices with their neighbours on the channel axis, and their `measure_intensity`.
type Stacks = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class ImageSpec:
    """The shape of a model's training images.

    Attributes:
        size: Height and width.
        channels: 1 or 3.
        size_multiple: The generators' total stride, which must divide their input's sides.
        context_slices: The neighbours on either side of a slice that the generators see.
        halo: The radius of the generators' receptive field, or None if it is the whole image.
    """

    size: tuple[int, int]
    channels: int
    size_multiple: int
    context_slices: int = 0
    halo: int | None = None

    @property
    def slice_count(self) -> int:
        return 2 * self.context_slices + 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, self.channels)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(*self.shape)

    def resolve_scaled_size(self, images: Array, scaled_size: Sequence[int] | None) -> list[Array]:
        """The size to resize `images` to, as a list of graph arguments: empty if they have it."""
        image_size = images.shape[1:3]
        size = scaled_size or self.preprocessing.compute_scaled_size(image_size)
        if tuple(size) == image_size:
            return []
        return [np.array(size, np.int32)]

    def iterate_batches(
        self, images: ArrayLike, max_batch_size: int = MAX_BATCH_SIZE, key: str = "source"
    ) -> Iterator[Array]:
        """Yields validated batches with the model's channels. `key` selects from a mapping."""

        def get_batch_size(shape: Sequence[int]) -> int:
            require_image_shape(shape)
            return self.get_batch_size(shape, max_batch_size)

        for batch in iterate_batches(images, key, 3, get_batch_size):
            require_unit_range(batch)
            yield convert_channels(batch, self.channels)

    def iterate_stacks(
        self, images: ArrayLike, max_batch_size: int = MAX_BATCH_SIZE, key: str = "source"
    ) -> Iterator[Stacks]:
        """Like `iterate_batches`, with the neighbours and statistics of `Volumes`."""
        if not isinstance(images, Volumes):
            for batch in self.iterate_batches(images, max_batch_size, key):
                yield self.read_stacks(to_volumes(batch))
            return
        require_positive_batch_size(max_batch_size)
        step = self.get_batch_size(images.shape, max_batch_size)
        for start in range(0, len(images), step):
            yield self.read_stacks(images.select_subset(slice(start, start + step)))

    def read_stacks(self, images: Volumes) -> Stacks:
        rows = slice(None)
        return (
            images.read_stacks(rows, self.context_slices, self.channels),
            images.read_statistics(rows),
        )

    def make_stacks(self, images: Tensor) -> Stacks:
        """`read_stacks` of independent 2D images, in tensor operations."""
        images = ops.cast(images, "float32")
        statistics = measure_intensity(lambda: [convert_channels(images, 1)], (1, 2, 3), ops)
        return ops.concatenate([images] * self.slice_count, axis=-1), statistics

    def select_center(self, stacks: Tensor) -> Tensor:
        """The channels of the slice that is translated, without those of its neighbours."""
        start = self.context_slices * self.channels
        return stacks[..., start : start + self.channels] if start else stacks

    def get_batch_size(self, shape: Sequence[int], max_batch_size: int = MAX_BATCH_SIZE) -> int:
        # A generator keeps several feature maps of the image's full size.
        pixel_count = max(math.prod(shape[1:3]), math.prod(self.size))
        return compute_batch_size(4 * pixel_count, max_batch_size)

    def normalize_and_pad(self, images: Tensor) -> Tensor:
        """Scales from [0, 1] to [−1, 1], and edge-pads both sides to `size_multiple`."""
        for axis in (1, 2):
            if images.shape[axis] is None or images.shape[axis] % self.size_multiple:
                side = ops.shape(images)[axis]
                indices = ops.arange(side + -side % self.size_multiple, dtype="int32")
                images = ops.take(images, ops.minimum(indices, side - 1), axis=axis)
        return 2 * ops.cast(images, "float32") - 1
