"""Reorients a volume between its stored voxel order and slices of an anatomical plane."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfcommon.types import Array

# Axis codes of (slice, row, column) in radiological convention: the patient's left is on the right.
PLANES = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}


@dataclass(frozen=True)
class Grid:
    """The geometry of a volume, and the plane in which it is sliced.

    Slicing only flips and transposes axes, so an oblique volume is not resampled.

    Attributes:
        affine: Shape (4, 4). Maps the file's voxel indices to RAS coordinates in millimetres.
        shape: The voxel counts along the file's axes (i, j, k).
        plane: A key of `PLANES`.
    """

    affine: Array
    shape: tuple[int, ...]
    plane: str

    def __post_init__(self) -> None:
        if not np.isfinite(self.affine).all() or np.linalg.matrix_rank(self.affine[:3, :3]) < 3:
            raise ValueError("the affine matrix in its header is singular or not finite")

    @cached_property
    def _reorientation(self) -> tuple[Array, tuple[int, ...]]:
        """The file's axis for each of (slice, row, column), and which of the three are flipped."""
        from nibabel import orientations

        transform = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.axcodes2ornt(PLANES[self.plane])
        )
        axes = np.argsort(transform[:, 0])
        return axes, tuple(np.flatnonzero(transform[axes, 1] < 0).tolist())

    @property
    def slice_axis(self) -> int:
        return int(self._reorientation[0][0])

    @property
    def slice_indices(self) -> Array:
        """The index of each slice along `slice_axis` in the file."""
        _, flipped = self._reorientation
        return np.arange(self.shape[self.slice_axis])[:: -1 if 0 in flipped else 1]

    @property
    def spacing(self) -> tuple[float, float]:
        """The row spacing and the column spacing of a slice, in millimetres."""
        axes, _ = self._reorientation
        _, row_spacing, column_spacing = np.linalg.norm(self.affine[:3, axes], axis=0).tolist()
        return row_spacing, column_spacing

    @property
    def corners(self) -> Array:
        """Shape (4, 3): RAS positions of the first voxel, and of the last along each slice axis."""
        axes, flipped = self._reorientation
        is_last = np.abs(np.isin(range(3), flipped) - np.eye(4, 3, -1))
        indices = is_last * (np.take(self.shape, axes) - 1)
        return indices @ self.affine[:3, axes].T + self.affine[:3, 3]

    @property
    def slice_affine(self) -> Array:
        """Shape (4, 4). Maps (slice, row, column) indices to RAS coordinates in millimetres."""
        axes, flipped = self._reorientation
        affine = self.affine[:, [*axes, 3]].astype(float)
        affine[:, list(flipped)] *= -1
        affine[:3, 3] = self.corners[0]
        return affine

    def to_slices(self, voxels: Array) -> Array:
        """Reorients (i, j, k, channels) to (slices, rows, columns, channels)."""
        axes, flipped = self._reorientation
        return np.flip(voxels.transpose(*axes, 3), flipped)

    def to_voxels(self, slices: Array) -> Array:
        """The inverse of `to_slices`."""
        axes, flipped = self._reorientation
        return np.flip(slices, flipped).transpose(*np.argsort(axes), 3)

    @property
    def acquired_plane(self) -> str:
        """The plane of the finest spacing if axial is at least 1.5 times coarser, else axial."""
        max_spacings = {
            plane: max(Grid(self.affine, self.shape, plane).spacing) for plane in PLANES
        }
        finest_plane = min(max_spacings, key=max_spacings.__getitem__)
        return (
            finest_plane if max_spacings["axial"] >= 1.5 * max_spacings[finest_plane] else "axial"
        )
