"""A loss that makes a generator respond to small lesions, although training may contain none.

Gaussian spots are added to homogeneous tissue in an input, and the generator is penalized unless
its output changes there by nearly as much. Images are in [0, 1], of shape (n, height, width,
slices * channels).
"""

import math

import keras
from keras import ops

from tfcommon.types import Tensor
from tfunc.data import filters

_SPOT_COUNT = 4
_MIN_SIGMA, SPOT_SIGMA = 0.8, 3.0
_AMPLITUDE_RANGE = 0.1, 0.3
# Both are relative to the domain's level.
_MIN_TISSUE_INTENSITY, _TEXTURE_SCALE = 0.6, 0.2
_TYPICAL_LEVEL = 0.6
_RESPONSE_RANGE = 0.8, 1.3


def sample_spots(
    images: Tensor, level: Tensor, channels: int, max_sigma: float, seed: keras.random.SeedGenerator
) -> Tensor:
    """Returns the change that random dark and bright spheres make to `images`."""
    count, height, width, depth = ops.shape(images)
    uniform = keras.random.uniform((5, count, _SPOT_COUNT, 1), dtype="float32", seed=seed)
    row, column, size, strength, sign = ops.unstack(uniform, 5)
    sigma = _MIN_SIGMA * (max_sigma / _MIN_SIGMA) ** size
    low, high = _AMPLITUDE_RANGE
    amplitude = (low + (high - low) * strength) * ops.sign(sign - 0.5) * level / _TYPICAL_LEVEL

    def compute_profile(offsets: Tensor) -> Tensor:
        return ops.exp(-ops.square(offsets / sigma) / 2)

    rows, columns = (
        compute_profile(ops.arange(side, dtype="float32") - center * ops.cast(side, "float32"))
        for side, center in [(height, row), (width, column)]
    )
    slice_offsets = [index // channels - depth // channels // 2 for index in range(depth)]
    slices = amplitude * compute_profile(ops.array(slice_offsets, "float32"))
    spots = ops.matmul(
        ops.transpose(rows, (0, 2, 1)),
        ops.reshape(columns[..., None] * slices[:, :, None], (count, _SPOT_COUNT, -1)),
    )
    # On an edge or in air, a change of intensity is anatomy, whose translation may have any sign.
    grey = ops.mean(images, axis=-1) / level
    mean = filters.apply_box_filter(grey, 5)
    variance = filters.apply_box_filter(grey * grey, 5) - mean * mean
    gate = ops.sigmoid(20 * (mean - _MIN_TISSUE_INTENSITY)) * ops.exp(-variance / _TEXTURE_SCALE**2)
    return ops.maximum(ops.reshape(spots, ops.shape(images)) * gate[..., None], -ops.relu(images))


def get_required_response(references: Tensor, direction: int) -> Tensor:
    """The change of the output for each unit of a spot, from both domains' level and spread.

    It grows with the ratio of the domains' tissue contrasts, so that a lesion stays conspicuous.
    The exponent, between absolute and relative contrast, was chosen on BraTS and IXI.
    """
    contrasts = ops.sqrt(references[:, 0]) * references[:, 1]
    return ops.clip(contrasts[1 - direction] / contrasts[direction], *_RESPONSE_RANGE)


def compute_penalty(
    spots: Tensor, clean: Tensor, spotted: Tensor, polarity: Tensor, required_response: Tensor
) -> Tensor:
    """The mean shortfall of the outputs' response to `spots`, as a fraction of typical spots.

    Args:
        clean: The outputs without the spots.
        spotted: The outputs with them.
        polarity: The sign of the response or, if 0, whichever sign each example's response has.
    """
    clean = ops.stop_gradient(clean)
    response = spotted - clean
    current_sign = ops.sign(ops.sum(response * spots, axis=(1, 2), keepdims=True))
    change = spots * ops.stop_gradient(ops.where(polarity == 0, current_sign, polarity))
    required = ops.clip(clean + required_response * change, 0.02, 1.0) - clean
    shortfall = ops.relu(change * (required - response))
    # The typical energy of the spots, not each example's own, so that faint ones count for less.
    energy = _SPOT_COUNT * math.pi * 3 * 0.2**2 * spots.shape[-1] / 2
    return ops.mean(ops.sum(shortfall, axis=(1, 2, 3))) / energy
