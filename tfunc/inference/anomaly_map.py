"""Runs the anomaly network, at a reduced scale that shows a lesion with its surroundings."""

from collections.abc import Callable

from keras import ops

from tfcommon.data.preprocessing import resize_images
from tfcommon.types import Tensor
from tfunc.data import filters
from tfunc.networks.architectures import ANOMALY_SIZE_MULTIPLE

_NETWORK_SIDE = 112
_SMOOTHING_WINDOW = 5


def get_reduction_factor(training_side: int) -> int:
    """The factor by which images are reduced, for training images with that longer side."""
    return max(1, round(training_side / _NETWORK_SIDE))


def reduce_stacks(stacks: Tensor, training_side: int) -> Tensor:
    """Resizes `stacks` to about the network's scale, with sides that its stride divides."""
    stride = ANOMALY_SIZE_MULTIPLE * get_reduction_factor(training_side)
    sides = [-(-side // stride) * ANOMALY_SIZE_MULTIPLE for side in ops.shape(stacks)[1:3]]
    return resize_images(stacks, sides)


def compute_anomaly_map(
    network: Callable[[Tensor], Tensor], stacks: Tensor, training_side: int
) -> Tensor:
    """Maps standardized `stacks` in [0, 1] to probabilities of shape (n, height, width, 1)."""
    reduced = reduce_stacks(stacks, training_side)
    logits = ops.cast(network(2 * reduced - 1)[..., 0], "float32")
    smoothed = filters.apply_box_filter(logits, _SMOOTHING_WINDOW)[..., None]
    return resize_images(ops.sigmoid(smoothed), ops.shape(stacks)[1:3])
