"""Writes a translation on its input's grid, in its input's format."""

import warnings
from pathlib import Path

import numpy as np

from tfcommon.io.formats import detect_format
from tfcommon.io.scan import NotAnImageError, Source
from tfcommon.io.writer import encode_png, write_floats
from tfunc.models.run import TranslatedScan

SQUARED_GREY = 255**2
_UNITS = "1 is the target's white"
_TITLES = {
    "mean": "translation",
    "aleatoric": "aleatoric variance",
    "epistemic": "epistemic variance",
    "lower": "lower bound of 90% interval",
    "upper": "upper bound of 90% interval",
    "anomaly": "anomaly score",
}


def list_map_names(directory: Path, source: Source) -> list[str]:
    """The paths, relative to `directory`, that any run's maps of `source` could collide with."""
    stems = [f"{source.name}_{name}" for name in _TITLES]
    try:
        file_format = detect_format(source.files[0])
    except OSError, ValueError, NotAnImageError:
        # Reading reports it, together with the other unreadable files.
        return []
    if file_format == "nifti":
        return [f"{stem}.nii.gz" for stem in stems]
    if file_format == "raster":
        return [f"{source.name}_mean.png", *(f"{stem}.tif" for stem in stems)]
    names = [f"{stem}/{file.name}" for stem in stems for file in (directory / stem).glob("*.dcm")]
    return [*names, *(f"{stem}/00001.dcm" for stem in stems)]


def write_maps(
    directory: Path, result: TranslatedScan, bit_depth: int | None = None
) -> tuple[list[Path], int]:
    """Writes each map of `result` under `directory`.

    Raster images get a mean in the grey levels of `bit_depth`, which defaults to the input's. NIfTI
    and DICOM get a mean in [0, 1]. Interval bounds have the mean's units, and variances their
    square. The anomaly map is always in [0, 1].

    Returns:
        The files or series directories written, and the factor applied to the variances.
    """
    source, file_format = result.source, detect_format(result.source.files[0])
    bit_depth = bit_depth or result.scan.bit_depth
    white_level, paths = 2**bit_depth - 1 if file_format == "raster" else 1, []
    (directory / source.name).parent.mkdir(parents=True, exist_ok=True)
    for name, frames in result.frames.maps.items():
        values, title = result.scan.on_own_grid(frames), _TITLES[name]
        is_variance, is_score = title.endswith("variance"), name == "anomaly"
        if is_variance and result.frames.lower is None:
            title = f"uncalibrated {title}"
        if is_score:
            units, scale = "no units, from 0 to 1", 1
        elif is_variance:
            units, scale = f"squared; {_UNITS}", white_level**2
        else:
            units, scale = _UNITS, white_level
        stem = f"{source.name}_{name}"
        if file_format == "nifti":
            from tfcommon.io import nifti

            paths.append(directory / f"{stem}.nii.gz")
            nifti.write_nifti(paths[-1], values, source, f"SYNTHETIC {title}, {units}")
        elif file_format == "dicom":
            from tfcommon.io.dicom import derived

            paths.append(directory / stem)
            # Colour DICOM has only 8 bits, so these maps are averaged over the channels.
            values = values.mean(axis=-1, keepdims=True) if is_variance or is_score else values
            series_offset = 10_000 * (1 + list(_TITLES).index(name))
            # pydicom warns of harmless violations of the standard, which are common in sources.
            with warnings.catch_warnings(action="ignore"):
                derived.write_derived_series(
                    paths[-1],
                    values,
                    source,
                    title,
                    units,
                    series_offset,
                    1.0 if is_score else None,
                )
        elif name == "mean" and len(values) == 1:
            paths.append(directory / f"{stem}.png")
            paths[-1].write_bytes(encode_png(values[0], bit_depth))
        else:
            paths.append(directory / f"{stem}.tif")
            values = values * np.float32(scale)
            write_floats(paths[-1], values[0] if len(values) == 1 else values)
    return paths, white_level**2
