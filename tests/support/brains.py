"""Small aligned brain phantoms, and a CycleGAN recipe that is quick to build."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfunc.data.phantoms import draw_brain
from tfunc.recipes import DEFAULT

TINY = replace(DEFAULT, width=4, critic_width=4, members=2)
_rng = np.random.default_rng(0)
_brains = [draw_brain(_rng, 16) for _ in range(16)]
T1, T2 = (np.array([brain[name] for brain in _brains], "float32") for name in ("t1", "t2"))


@contextmanager
def run_functions_eagerly():
    """Skips tracing, which costs more than a few calls of a small network."""
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(False)
