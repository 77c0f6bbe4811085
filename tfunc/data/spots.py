"""Inserts synthetic lesions, Gaussian spots, into homogeneous bright tissue."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfcommon.io.scan import Scan
from tfcommon.types import Array

# The slice spacing of frames that are not a volume: no spot reaches from one to the next.
UNRELATED_FRAME_SPACING = 1e3
_RADIUS_IN_SIGMAS = 3
# The gap between the supports of two spots, and the distance from a real lesion, in pixels.
_SPOT_GAP, _LESION_MARGIN = 2, 6
_WINDOW_RADIUS = 2
_MIN_RELATIVE_DEPTH = 0.3
_SITE_FRACTION = 0.25
_MAX_ATTEMPTS = 200
# Clipping to [0, 1] must leave this fraction of δ·δ, which is half of the amplitude.
_MIN_ENERGY_FRACTION = 0.25


@dataclass(frozen=True)
class SpotKind:
    """The intensity change at the centre, on the scale 0 to 1, and the Gaussian's σ in pixels."""

    amplitude: float
    sigma: float

    @property
    def radius(self) -> float:
        return _RADIUS_IN_SIGMAS * self.sigma


SPOT_KINDS = tuple(SpotKind(amplitude, sigma) for amplitude in (-0.2, 0.15) for sigma in (1.0, 2.0))


@dataclass(frozen=True)
class Spot:
    """`delta` is the change of the pixels at `region`, after clipping to [0, 1]."""

    kind: SpotKind
    centre: Array
    region: tuple[slice, ...]
    delta: Array


def get_slice_spacing(scan: Scan) -> float:
    """The distance between frames, in units of the pixel size."""
    if scan.grid is None:
        return UNRELATED_FRAME_SPACING
    distance = np.linalg.norm(scan.grid.affine[:3, scan.grid.slice_axis])
    return float(distance / np.mean(scan.grid.spacing))


def find_spot_sites(
    pixels: Array,
    foreground: Array,
    lesion: Array | None = None,
    slice_spacing: float = UNRELATED_FRAME_SPACING,
) -> Array:
    """Finds the quarter of the interior that is brightest and most homogeneous.

    On a T1-weighted image of the head, that is white matter.

    Args:
        pixels: One scan, of shape (frames, height, width, channels), in [0, 1].
        foreground: Booleans of shape (frames, height, width).
        lesion: Booleans of that shape, which mark the regions to avoid.
        slice_spacing: The distance between frames, in pixels.

    Returns:
        The frame, row and column of each site, of shape (sites, 3).
    """
    from scipy import ndimage

    def get_window(radius: int) -> tuple[int, int, int]:
        return 2 * int(radius / slice_spacing) + 1, 2 * radius + 1, 2 * radius + 1

    depth = np.stack(
        [
            ndimage.distance_transform_cdt(np.pad(ndimage.binary_fill_holes(frame), 1), "taxicab")
            for frame in foreground
        ]
    )[:, 1:-1, 1:-1]
    interior = foreground & (depth > _MIN_RELATIVE_DEPTH * depth.max())
    # A spot in the first or last slices would be a hemisphere.
    margin = min(int(2 * _WINDOW_RADIUS / slice_spacing), (len(pixels) - 1) // 2)
    interior[:margin] = interior[len(pixels) - margin :] = False
    if lesion is not None:
        interior &= ~ndimage.maximum_filter(lesion, get_window(_LESION_MARGIN))
    if not interior.any():
        return np.empty((0, 3), int)
    grey = pixels.mean(axis=-1)
    mean, mean_square = (
        ndimage.uniform_filter(values, get_window(_WINDOW_RADIUS))[interior]
        for values in (grey, np.square(grey))
    )
    scores = mean - 2 * np.sqrt(np.maximum(mean_square - np.square(mean), 0))
    return np.argwhere(interior)[scores >= np.quantile(scores, 1 - _SITE_FRACTION)]


def insert_spots(
    pixels: Array,
    sites: Array,
    kinds: Sequence[SpotKind],
    rng: np.random.Generator,
    slice_spacing: float = UNRELATED_FRAME_SPACING,
) -> tuple[Array, list[Spot]]:
    """Adds a spot for each of `kinds`, at random `sites`. The spots do not overlap.

    Returns:
        A copy of `pixels` with the spots, and the spots. One that fits at no site is omitted.
    """
    spotted, spacing = pixels.copy(), np.array([slice_spacing, 1, 1])
    spots: list[Spot] = []
    for kind in kinds:
        for centre in rng.choice(sites, min(len(sites), _MAX_ATTEMPTS), replace=False):
            is_separate = all(
                np.linalg.norm((centre - other.centre) * spacing)
                >= kind.radius + other.kind.radius + _SPOT_GAP
                for other in spots
            )
            if is_separate and (spot := _make_spot(pixels, centre, kind, spacing)):
                spotted[spot.region] += spot.delta
                spots.append(spot)
                break
    return spotted.clip(0, 1, out=spotted), spots


def _make_spot(pixels: Array, centre: Array, kind: SpotKind, spacing: Array) -> Spot | None:
    extents = (kind.radius / spacing).astype(int)
    region = tuple(
        slice(max(index - extent, 0), min(index + extent + 1, size))
        for index, extent, size in zip(centre, extents, pixels.shape, strict=False)
    )
    distances = np.linalg.norm((np.moveaxis(np.mgrid[region], 0, -1) - centre) * spacing, axis=-1)
    profile = np.where(distances <= kind.radius, np.exp(-0.5 * (distances / kind.sigma) ** 2), 0)
    nominal_delta = kind.amplitude * profile[..., None]
    delta = nominal_delta.clip(-pixels[region], 1 - pixels[region]).astype(pixels.dtype)
    if np.square(delta).mean() < _MIN_ENERGY_FRACTION * np.square(nominal_delta).mean():
        return None
    return Spot(kind, centre, region, delta)
