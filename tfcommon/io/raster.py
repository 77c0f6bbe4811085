"""Decodes PNG, JPEG, TIFF and BMP files, applying palettes, alpha and EXIF orientation."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from tfcommon.io import intensity
from tfcommon.io.scan import ReadOptions, Scan, Source, require_within_limits
from tfcommon.types import Array

_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262
_PLANAR_CONFIGURATION_TAG = 284


def read_raster(source: Source, options: ReadOptions) -> Scan:
    with Image.open(source.files[0], formats=_PILLOW_FORMATS) as image:
        # A JPEG from a phone camera can store a preview as a second frame (MPO).
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        require_within_limits(frame_count, image.height, image.width)
        pages = ImageSequence.Iterator(image)
        values = [_read_values(pages[index]) for index in range(frame_count)]
        # Pillow inverts a WhiteIsZero TIFF (photometric interpretation 0) only at 8 bits.
        is_inverted = values[0].itemsize > 1 and _get_tag(image, _PHOTOMETRIC_TAG) == 0
    if len({page.shape for page in values}) > 1:
        raise ValueError("its pages differ in size or colour")
    pixels = intensity.scale_image(intensity.drop_redundant_channels(np.stack(values)))
    return Scan(
        1 - pixels if is_inverted else pixels, bit_depth=16 if values[0].itemsize > 1 else 8
    )


def _get_tag(image: Image.Image, tag: int, default: Any = None) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _read_values(image: Any) -> Array:
    require_within_limits(1, image.height, image.width)
    is_16_bit = (
        ";16" in str(image.tile)
        if image.format == "PNG"
        else 16 in _get_tag(image, _BITS_PER_SAMPLE_TAG, ())
    )
    if is_16_bit and image.mode.startswith("RGB"):
        return _read_16_bit_colour(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image if image.mode == "L" else image.convert("RGB")))


def _read_16_bit_colour(image: Any) -> Array:
    """Decodes with imagecodecs: Pillow keeps only the high byte, which is 4 bits of 12-bit data."""
    import imagecodecs

    data = Path(image.filename).read_bytes()
    if image.format == "PNG":
        values = imagecodecs.png_decode(data)
    else:
        values = imagecodecs.tiff_decode(data, image.tell())
        values = (
            np.moveaxis(values, 0, -1)
            if _get_tag(image, _PLANAR_CONFIGURATION_TAG) == 2
            else values
        )
    if values.shape[-1] in (2, 4):
        return values[..., :-1] * (values[..., -1:] / np.float32(values[..., -1].max() or 1))
    return values
