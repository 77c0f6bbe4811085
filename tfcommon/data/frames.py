"""A lazy array of preprocessed images, which are read from the disk cache when indexed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfcommon.types import Array


@dataclass(frozen=True, eq=False)
class Frames:
    """An array-like of float32 images in [0, 1], of shape (n, height, width, channels).

    Indexing reads just the selected images, or a window of them. `np.asarray` reads all.

    Attributes:
        uint16_pixels: All frames of a cache shard, memory-mapped.
        rows: The index in `uint16_pixels` of each image, of shape (n,).
    """

    uint16_pixels: Array
    rows: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.uint16_pixels.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Array:
        images, *window = index if isinstance(index, tuple) else (index,)
        return np.divide(self.uint16_pixels[self.rows[images], *window], 65535, dtype=np.float32)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or np.float32, copy=False)

    def select_subset(self, index: slice | Array) -> Frames:
        """Returns the images at `index` without reading them."""
        return Frames(self.uint16_pixels, self.rows[index])
