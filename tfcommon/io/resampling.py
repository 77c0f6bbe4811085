"""Resamples a volume onto another volume's grid, by the affine matrices in their headers."""

from dataclasses import dataclass, replace

import numpy as np

from tfcommon.io import intensity
from tfcommon.io.scan import Scan, Source
from tfcommon.types import Array

# In voxels. Headers round their coordinates.
_GRID_TOLERANCE = 0.05
_MAX_UNCOVERED_FRACTION = 0.02


@dataclass(frozen=True, slots=True, kw_only=True)
class ResampledSource(Source):
    """`original`, to be decoded onto the grid of `reference`.

    `files` and `frames` list those of both, so that a change to either invalidates the cache.
    """

    original: Source
    reference: Source

    @classmethod
    def from_sources(cls, original: Source, reference: Source) -> ResampledSource:
        return cls(
            files=original.files + reference.files,
            frames=original.frames + reference.frames,
            name=original.name,
            display_path=str(original),
            required=original.required,
            original=original,
            reference=reference,
        )


def resample_scan(scan: Scan, reference: Scan) -> Scan | None:
    """Returns `scan` with the geometry of `reference`.

    Volumes are interpolated linearly. Images, clips and volumes without geometry are taken to be
    on one grid if they have the same size.

    Returns:
        For a volume, `covered` marks the slices in which `scan` has data for the foreground of
        `reference`. None if the sizes differ and there is no geometry to resample by.
    """
    shape = reference.pixels.shape[:3]
    pixels, covered = scan.pixels, np.ones(shape[0], bool)
    transform = _compute_index_transform(scan, reference)
    if transform is not None and not (pixels.shape[:3] == shape and _is_identity(transform, shape)):
        pixels, covered = _interpolate_volume(scan.pixels, transform, reference.pixels)
    elif pixels.shape[:3] != shape:
        return None
    # Registration programs fill the slices outside the field of view with a constant.
    covered &= np.ptp(pixels, axis=(1, 2, 3)) > 0
    return replace(
        reference,
        pixels=pixels,
        identifiers=scan.identifiers,
        covered=None if reference.filled is None else covered,
    )


def _compute_index_transform(scan: Scan, reference: Scan) -> Array | None:
    """The (4, 4) map from (slice, row, column) of `reference` to those of `scan`, if known."""
    affines = [
        volume.grid.slice_affine
        for volume in (scan, reference)
        if volume.grid and volume.spacing and volume.filled is not None
    ]
    return np.linalg.solve(affines[0], affines[1]) if len(affines) == 2 else None


def _is_identity(transform: Array, shape: tuple[int, ...]) -> bool:
    max_displacements = np.abs(transform - np.eye(4)) @ [*shape, 1]
    return bool(max_displacements.max() < _GRID_TOLERANCE)


def _interpolate_volume(pixels: Array, transform: Array, reference: Array) -> tuple[Array, Array]:
    from scipy import ndimage

    shape = reference.shape[:3]
    # Smoothing prevents aliasing where the grid of `reference` is coarser.
    sigmas = (np.linalg.norm(transform[:3, :3], axis=1) - 1).clip(0) / 2
    smoothed = ndimage.gaussian_filter(pixels, (*sigmas, 0), mode="nearest")
    resampled = np.stack(
        [
            ndimage.affine_transform(channel, transform, 0, shape, order=1, mode="nearest")
            for channel in np.moveaxis(smoothed, -1, 0)
        ],
        axis=-1,
    )
    # The field of view extends half a voxel beyond the outer voxels' centres.
    is_outside = ndimage.affine_transform(
        np.zeros(pixels.shape[:3], bool), transform, 0, shape, order=0, mode="grid-constant", cval=1
    )
    foreground = intensity.find_foreground(reference)
    resampled[is_outside & ~foreground] = 0
    uncovered_areas, areas = (
        np.count_nonzero(mask, axis=(1, 2)) for mask in (is_outside & foreground, foreground)
    )
    return resampled.clip(0, 1, out=resampled), uncovered_areas <= _MAX_UNCOVERED_FRACTION * areas
