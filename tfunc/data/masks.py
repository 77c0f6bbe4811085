"""Matches lesion masks to scans by name, and reads them as labels on the scans' grids."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from tfcommon.data.listing import list_sources
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError, format_list
from tfcommon.io.formats import get_format_by_name, get_stem
from tfcommon.io.reader import ReadFailure, decode_scan, try_read
from tfcommon.io.scan import ReadOptions, Scan, Source
from tfcommon.types import Array

_MASK_SUFFIX = re.compile(r"(?:[-_./](?:d?seg|segmentation|mask|label|lesion|roi|gt)s?)+$")
# It starts with a letter, since a trailing number identifies a slice or a visit.
_CONTRAST_SUFFIX = re.compile(r"[-_./][a-z][a-z0-9]*$")
# A NIfTI scale factor can leave a label slightly off its integer.
_LABEL_TOLERANCE = 0.01


def match_masks(sources: Sequence[Source], path: Path) -> dict[Source, Source]:
    """Finds the mask of each source in the directory `path`. Other masks are ignored.

    The mask of `a_t1` is named `a_t1`, `a_t1_seg` or `a_seg`. If `path` is a file, it is the mask
    of a single source of any name.
    """
    # `find_scans` would skip the files with a label intent if any other file lacks that intent.
    files = [file for file in list_sources(path, ImageLoader()) if get_format_by_name(file.name)]
    if path.is_file() and len(files) == len(sources) == 1:
        return {sources[0]: files[0]}
    by_name, by_prefix = defaultdict(list), defaultdict(list)
    for file in files:
        name = get_stem(file.name).casefold()
        by_name[name].append(file)
        if _MASK_SUFFIX.search(name):
            by_prefix[_MASK_SUFFIX.sub("", name)].append(file)
    source_by_mask: dict[Source, Source] = {}
    unmatched_sources = []
    for source in sources:
        name = source.name.casefold()
        matches = by_name[name] + by_prefix[name]
        if not matches:
            matches = by_prefix[_CONTRAST_SUFFIX.sub("", name)]
        if not matches:
            unmatched_sources.append(source)
        elif len(matches) > 1:
            raise InputError(f"{source} has several masks: {format_list(matches)}. Keep one.")
        elif Path(matches[0].files[0]).resolve() == Path(source.files[0]).resolve():
            raise InputError(f"{source} would be its own mask. Give --masks a directory of labels.")
        elif (other := source_by_mask.setdefault(matches[0], source)) is not source:
            raise InputError(
                f"{matches[0]} matches both {other} and {source}. Give each scan its own mask."
            )
    if unmatched_sources:
        raise InputError(
            f"--masks {path} has no mask for {format_list(unmatched_sources)}. Add a NIfTI, PNG, "
            "TIFF or BMP file with the scan's name, optionally followed by _seg or _mask. A scan "
            "without lesions needs a mask of zeros."
        )
    return {source: mask for mask, source in source_by_mask.items()}


def read_mask(mask: Source, source: Source, scan: Scan) -> Array:
    """Reads the stored labels, without the intensity scaling that images get.

    Returns:
        Booleans with the first three sizes of `scan.pixels`: whether the label is above 0.

    Raises:
        InputError: If `mask` is unreadable, is not a label map, or is not on the grid of `scan`.
    """
    is_nifti = get_format_by_name(mask.files[0]) == "nifti"
    lesion = try_read(partial(_read_nifti_mask if is_nifti else _read_raster_mask, scan), mask)
    if isinstance(lesion, ReadFailure):
        raise InputError(f"Cannot use {mask} as the mask of {source}: {lesion.reason}.")
    return lesion


def _read_nifti_mask(scan: Scan, mask: Source) -> Array:
    import nibabel

    if scan.grid is None:
        raise ValueError("the scan has no affine to orient it by. Save the mask as PNG or TIFF")
    image: Any = nibabel.load(mask.files[0], mmap=False)
    if math.prod(image.shape[3:]) > 1:
        raise ValueError(f"it has the 4-D shape {image.shape}. Merge its volumes into one")
    grid = decode_scan(mask, ReadOptions(scan.grid.plane)).grid
    assert grid
    grid = replace(grid, plane=scan.grid.plane)
    labels = grid.to_slices(np.asarray(image.dataobj).reshape(*grid.shape, 1))[..., 0]
    _require_shape(labels.shape, scan.pixels.shape[:3])
    distance = np.linalg.norm(grid.corners - scan.grid.corners, axis=1).max()
    if distance > min(scan.grid.spacing) / 2:
        raise ValueError(
            f"its voxels lie up to {distance:.3g} mm from the scan's. Resample it on the scan's "
            "grid, with nearest-neighbour interpolation"
        )
    return _binarize_labels(labels)


def _read_raster_mask(scan: Scan, mask: Source) -> Array:
    if scan.grid:
        raise ValueError("it has no affine to orient it by. Save the mask as NIfTI")
    with Image.open(mask.files[0]) as image:
        if image.format not in ("PNG", "TIFF", "BMP"):
            raise ValueError(f"{image.format} does not preserve labels. Export the mask as PNG")
        lesion = np.stack([_read_page(page) for page in ImageSequence.Iterator(image)])
    if scan.region:
        _require_shape(lesion.shape, (len(scan.pixels), *scan.region.shape))
        return lesion[:, scan.region.rows, scan.region.columns]
    _require_shape(lesion.shape, scan.pixels.shape[:3])
    return lesion


def _read_page(page: Any) -> Array:
    """The labels of a palette image are its indices, whatever their colours."""
    if page.mode.startswith("RGB") and ";16" in str(page.tile):
        raise ValueError("it is a 16-bit colour image. Save the mask with one channel")
    bands = _binarize_labels(np.atleast_3d(np.asarray(ImageOps.exif_transpose(page))))
    if page.mode.endswith("A"):
        return np.asarray(bands[..., :-1].any(axis=-1) & bands[..., -1])
    return np.asarray(bands.any(axis=-1))


def _binarize_labels(labels: Array) -> Array:
    if labels.dtype.kind != "f":
        return labels > 0
    if (is_fractional := np.abs(labels - np.rint(labels)) > _LABEL_TOLERANCE).any():
        raise ValueError(
            f"it has the value {labels[is_fractional][0]:g}, but labels are integers. Threshold it"
        )
    return labels > _LABEL_TOLERANCE


def _require_shape(shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    if shape != expected_shape:
        raise ValueError(
            f"its frames, rows and columns are {shape}, but the scan's are {expected_shape}. "
            "Resample it on the scan's grid, with nearest-neighbour interpolation"
        )
