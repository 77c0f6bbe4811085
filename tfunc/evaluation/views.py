"""Selects the sections of a scan that a report shows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tfcommon.io.grid import PLANES
from tfcommon.io.scan import Scan
from tfcommon.types import Array


@dataclass(frozen=True)
class View:
    """One section through a scan and its maps.

    Attributes:
        plane: The anatomical plane of a volume's section; otherwise empty.
        maps: Arrays of shape (height, width, channels), by name.
        aspect: The height of a pixel divided by its width.
    """

    plane: str
    maps: dict[str, Array]
    aspect: float


def select_views(scan: Scan, maps: Mapping[str, Array], region: Array) -> list[View]:
    """Returns three orthogonal views of a volume, or one frame of any other scan.

    Args:
        maps: Arrays that are aligned with `scan.pixels`.
        region: Booleans of shape (frames, height, width). Each view is its largest section.
    """

    def select_section(stacks: Mapping[str, Array], mask: Array) -> dict[str, Array]:
        areas = mask.reshape(len(mask), -1).sum(axis=1)
        largest_indices = (areas == areas.max()).nonzero()[0]
        index = largest_indices[len(largest_indices) // 2]
        return {name: stack[index].copy() for name, stack in stacks.items()}

    if scan.grid is None or len(scan.pixels) == 1:
        return [View("", select_section(maps, region), scan.aspect)]
    views = []
    for plane in PLANES:
        grid = replace(scan.grid, plane=plane)
        stacks = {name: grid.to_slices(scan.on_own_grid(values)) for name, values in maps.items()}
        section = select_section(stacks, grid.to_slices(scan.on_own_grid(region[..., None])))
        views.append(View(plane, section, grid.spacing[0] / grid.spacing[1]))
    return views
