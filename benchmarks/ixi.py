"""Reads the IXI slices and trains on them, for the benchmarks that use the Python API."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tfcommon.data.preprocessing import Preprocessing
from tfunc import read_scan
from tfunc.recipes import DEFAULT

SIZE = 64
HEAD_THRESHOLD = 25 / 255


def read_slices(directory: Path) -> np.ndarray:
    preprocessing = Preprocessing(SIZE, SIZE, 1)
    return np.concatenate(
        [preprocessing(read_scan(file).pixels) for file in sorted(directory.iterdir())]
    )


def train_model(
    source: np.ndarray, target: np.ndarray, method: str, steps: int, **recipe_overrides: Any
) -> Any:
    """Trains with the default recipe and schedule for `steps` steps, whatever the image count."""
    import keras

    import tfunc
    from tfcommon.training.callbacks import TimeBudgetScheduler
    from tfunc.workflow.fitting import compute_warmup_decay

    keras.utils.set_random_seed(0)
    recipe = replace(DEFAULT, **recipe_overrides)
    model = tfunc.UncertainCycleGAN(method, size=SIZE, recipe=recipe)
    model.compile()
    scheduler = TimeBudgetScheduler(
        recipe.learning_rate, steps, None, float, schedule=compute_warmup_decay
    )
    # Repeat the images, so that the epoch length does not depend on their number.
    domains = (np.resize(images, (200, *images.shape[1:])) for images in (source, target))
    dataset = tfunc.unpaired(*domains)
    model.fit(dataset, epochs=steps, callbacks=[scheduler], verbose=0, num_examples=len(source))
    return model
