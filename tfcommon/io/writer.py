"""Writes (height, width, channels) arrays as image files."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from tfcommon.files import write_atomically
from tfcommon.io.scan import to_uint16
from tfcommon.types import Array


def encode_png(pixels: Array, bit_depth: int = 8) -> bytes:
    """Encodes `pixels` in [0, 1] as a PNG with a `bit_depth` of 8 or 16."""
    pixels = np.nan_to_num(pixels).clip(0, 1)
    if bit_depth == 16:
        # Pillow has no 16-bit colour mode.
        import imagecodecs

        return bytes(imagecodecs.png_encode(to_uint16(_squeeze_channel(pixels))))
    levels = (255 * pixels).round().astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(_squeeze_channel(levels)).save(buffer, "PNG")
    return buffer.getvalue()


def write_image(path: Path, pixels: Array) -> None:
    """Writes `pixels` in [0, 1] atomically as an 8-bit PNG."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_png(pixels))


def write_floats(path: Path, values: Array) -> None:
    """Writes a float32 TIFF. A leading fourth axis of `values` becomes its pages."""
    # Pillow has no float32 colour mode.
    import tifffile

    photometric = "rgb" if values.shape[-1] == 3 else "minisblack"
    tifffile.imwrite(path, _squeeze_channel(values).astype(np.float32), photometric=photometric)


def _squeeze_channel(pixels: Array) -> Array:
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels
