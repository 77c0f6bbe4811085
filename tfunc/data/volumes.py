"""Slices that know their volume: their neighbours, and its intensity statistics."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tfcommon.data.arrays import require_image_shape, require_pixel_values, to_indexable
from tfcommon.data.preprocessing import convert_channels
from tfcommon.errors import InputError
from tfcommon.io.scan import select_even_indices
from tfcommon.types import Array
from tfunc.data.intensity import measure_intensity

_CHUNK_VALUES = 1 << 20
_WHOLE_IMAGE = (slice(None), slice(None))


class Volumes:
    """Marks images as the consecutive slices of one or more volumes.

    Pass it wherever `tfunc` takes images. A model then sees each slice with its neighbours, and
    standardizes the intensities of a volume as a whole. Plain arrays are independent 2D images.

    Args:
        slices: Floats in [0, 1] of shape (n, height, width, channels), in slice order.
        volume_ids: Shape (n,). A new volume starts wherever the id changes. By default all slices
            are of one volume.

    Example:
        >>> volumes = Volumes(np.zeros((5, 8, 8, 1)), volume_ids=[0, 0, 0, 1, 1])
        >>> volumes.read_stacks(np.array([2]), context_slices=1).shape
        (1, 8, 8, 3)
    """

    def __init__(self, slices: ArrayLike, volume_ids: ArrayLike | None = None) -> None:
        self._slices = to_indexable(slices)
        require_image_shape(self._slices.shape)
        require_pixel_values(self._slices)
        count = len(self._slices)
        ids = np.zeros(count) if volume_ids is None else np.asarray(volume_ids)
        if ids.shape != (count,):
            raise InputError(f"Need `volume_ids` for each of {count} slices, not {ids.shape}.")
        self._bounds = np.flatnonzero([True, *(ids[1:] != ids[:-1]), True])
        self._statistics = np.zeros((len(self._bounds) - 1, 1, 1, 2), np.float32)
        self._rows = np.arange(count)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._slices.shape[1:]

    @property
    def has_neighbors(self) -> bool:
        """Whether most of the slices are of volumes with more than one slice."""
        return bool(np.median(np.diff(self._bounds)[self.get_volume_indices(slice(None))]) > 1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Array:
        return self._slices[self._rows[index]].astype(np.float32, copy=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or np.float32, copy=False)

    def select_subset(self, index: slice | Array) -> Self:
        """The slices at `index`, which keep their neighbours and their volume's statistics."""
        subset = copy.copy(self)
        subset._rows = self._rows[index]
        return subset

    def select_evenly(self, max_count: int) -> Self:
        return self.select_subset(select_even_indices(len(self), max_count))

    def get_volume_indices(self, index: slice | Array) -> Array:
        return np.searchsorted(self._bounds, self._rows[index], side="right") - 1

    def read_stacks(
        self,
        index: slice | Array,
        context_slices: int,
        channels: int | None = None,
        window: tuple[slice, slice] = _WHOLE_IMAGE,
    ) -> Array:
        """Reads each slice between `context_slices` neighbours on either side.

        The first and the last slice of a volume stand in for the neighbours that they lack.

        Args:
            channels: Converts each slice to this number of channels.
            window: The rows and columns to read.

        Returns:
            Shape (n, height, width, (2 * context_slices + 1) * channels).
        """
        volumes = self.get_volume_indices(index)
        first, last = self._bounds[volumes], self._bounds[volumes + 1] - 1
        parts = [
            self._slices[np.clip(self._rows[index] + offset, first, last), *window]
            for offset in range(-context_slices, context_slices + 1)
        ]
        parts = [convert_channels(part, channels or part.shape[-1]) for part in parts]
        return np.concatenate(parts, axis=-1, dtype=np.float32)

    def read_statistics(self, index: slice | Array) -> Array:
        """`measure_intensity` of each slice's volume, of shape (n, 1, 1, 2)."""
        volumes = self.get_volume_indices(index)
        for volume in np.unique(volumes):
            if not self._statistics[volume].all():
                self._statistics[volume] = self._measure_volume(*self._bounds[volume : volume + 2])
        return self._statistics[volumes]

    def _measure_volume(self, start: int, stop: int) -> Array:
        step = max(1, _CHUNK_VALUES // int(np.prod(self.shape[1:])))

        def read_chunks() -> Any:
            for offset in range(start, stop, step):
                chunk = self._slices[offset : min(offset + step, stop)]
                yield convert_channels(chunk.astype(np.float32, copy=False), 1)

        return np.asarray(measure_intensity(read_chunks, (0, 1, 2, 3))[0])


def to_volumes(images: ArrayLike) -> Volumes:
    """Returns `Volumes` as is, and makes each other image a volume of one slice."""
    if isinstance(images, Volumes):
        return images
    images = to_indexable(images)
    return Volumes(images, np.arange(len(images)))
