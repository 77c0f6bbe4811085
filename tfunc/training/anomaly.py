"""Trains a network to segment synthetic anomalies in the user's scans, which need no masks.

It learns what typical tissue looks like, as in "DRAEM: A Discriminatively Trained Reconstruction
Embedding for Surface Anomaly Detection". Real lesions in the training scans are labelled typical,
but are too rare to outweigh the synthetic ones.
"""

from collections.abc import Callable

import keras
import numpy as np

from tfcommon.compiling import build_optimizer
from tfcommon.progress import Progress
from tfcommon.types import Array
from tfunc.data.synthetic_anomalies import insert_anomaly

PATCH_SIZE = 48
_BATCH_SIZE = 8
_LEARNING_RATE = 3e-3


def train_anomaly_network(
    network: keras.Model,
    read_patches: Callable[[int], Array],
    level: float,
    steps: int,
    progress: Progress,
) -> None:
    """Fits `network`, which maps images in [−1, 1] to the logit of an anomaly at each pixel.

    Args:
        read_patches: From a count to that many random patches in [0, 1], at the network's scale.
        level: The typical intensity of their foreground.
    """
    patches, rng = read_patches(min(steps * _BATCH_SIZE, 4096)), np.random.default_rng(0)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps, warmup_target=_LEARNING_RATE, warmup_steps=20
    )
    network.compile(
        keras.optimizers.Adam(schedule), keras.losses.BinaryCrossentropy(from_logits=True)
    )
    build_optimizer(network)
    for step in range(1, steps + 1):
        rows = rng.integers(len(patches), size=_BATCH_SIZE)
        images, masks = zip(
            *(insert_anomaly(patches[row], level, rng) for row in rows), strict=True
        )
        network.train_on_batch(2 * np.array(images) - 1, np.array(masks))
        progress.update("Learning anomalies", step / steps)
