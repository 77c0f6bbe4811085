"""Image translation that separates aleatoric from epistemic uncertainty.

Names are imported on first use, so that the metrics and `--help` do not load TensorFlow.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from tfunc import layers, losses, metrics, workflow
    from tfunc.data.batches import unpaired
    from tfunc.data.readers import load_images, read_scan
    from tfunc.data.volumes import Volumes
    from tfunc.inference.results import Prediction, Translation
    from tfunc.inference.sampling import sample
    from tfunc.models.cyclegan import UncertainCycleGAN
    from tfunc.models.run import Run
    from tfunc.training.monitor import Watch

__all__ = [
    "Prediction",
    "Run",
    "Translation",
    "UncertainCycleGAN",
    "Volumes",
    "Watch",
    "layers",
    "load_images",
    "losses",
    "metrics",
    "read_scan",
    "sample",
    "unpaired",
    "workflow",
]

__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submodules=["layers", "losses", "metrics", "recipes", "workflow"],
    submod_attrs={
        "data.batches": ["unpaired"],
        "data.readers": ["load_images", "read_scan"],
        "data.volumes": ["Volumes"],
        "inference.results": ["Prediction", "Translation"],
        "inference.sampling": ["sample"],
        "models.cyclegan": ["UncertainCycleGAN"],
        "models.run": ["Run"],
        "training.monitor": ["Watch"],
    },
)

# Keras loads a saved class only if its module has been imported, which is cheap once Keras is.
if "keras" in sys.modules:
    import_module("tfunc.models.cyclegan")
