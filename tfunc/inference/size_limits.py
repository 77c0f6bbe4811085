"""Size limits for translation, which holds the maps in memory on the scan's own grid."""

import math
from collections.abc import Sequence

from tfcommon.data.preprocessing import Preprocessing

# Pixels times the model's channels. The graph holds dozens of float32 copies of one frame.
MAX_FRAME_VALUES = 40_000_000
# Each value of a scan has up to six float32 maps.
MAX_SCAN_VALUES = 1 << 28
# Pixels at the training scale times the channels of the generator's first layer.
MAX_FEATURE_VALUES = 1 << 26
# Calibration has about this many features for each pixel, however narrow the generator is.
_MIN_FEATURE_CHANNELS = 16


def require_translatable_shape(shape: Sequence[int], channels: int) -> None:
    """Raises `ValueError` if maps of `shape`, (frames, height, width), are over a limit."""
    frame_count, height, width = shape
    if height * width * channels > MAX_FRAME_VALUES:
        raise ValueError(
            f"{width}×{height} is over the {MAX_FRAME_VALUES // channels:,} pixels a frame that "
            "this model translates; downsample or crop it"
        )
    if math.prod(shape) * channels > MAX_SCAN_VALUES:
        raise ValueError(
            f"{frame_count:,} frames of {width}×{height} are over the "
            f"{MAX_SCAN_VALUES // channels:,} voxels that this model translates; split or "
            "downsample it"
        )


def require_translatable_field(
    scaled_size: tuple[int, int], preprocessing: Preprocessing, generator_width: int
) -> None:
    """Raises `ValueError` if a frame is too large for the generator at the training scale.

    Args:
        generator_width: The channels of its first layer, or 0 if it runs in tiles.
    """
    max_pixels = max(
        MAX_FEATURE_VALUES // max(generator_width, _MIN_FEATURE_CHANNELS)
        if generator_width
        else MAX_FRAME_VALUES // preprocessing.channels,
        # Training held several images of its own size, and their gradients.
        4 * preprocessing.height * preprocessing.width,
    )
    if math.prod(scaled_size) > max_pixels:
        height, width = scaled_size
        raise ValueError(
            f"its field of view is {width}×{height} at the training images' pixel spacing, over "
            f"the {max_pixels:,} pixels that this model translates; crop it, or check the pixel "
            "spacing in its header"
        )
