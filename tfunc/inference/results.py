"""The results of sampling and of translation."""

from dataclasses import dataclass

import numpy as np

from tfcommon.types import Array
from tfunc.recipes import DIRECTIONS, SIGNALS


@dataclass(frozen=True)
class Prediction:
    """The moments of a predictive distribution. Variances are non-negative, in squared units.

    Attributes:
        mean: The mean of the samples' means, with the shape of the model's mean output.
        aleatoric: The mean of the samples' variances: noise that more data would not remove.
        epistemic: The variance of the samples' means: uncertainty about the weights.
    """

    mean: Array
    aleatoric: Array
    epistemic: Array

    @property
    def total(self) -> Array:
        return self.aleatoric + self.epistemic


@dataclass(frozen=True)
class Translation(Prediction):
    """A `Prediction` of shape (n, height, width, channels), on the input's grid and in [0, 1].

    Attributes:
        lower: The 90% interval's lower bound. None until `calibrate`, which rescales the variances.
        upper: Its upper bound.
        anomaly: In [0, 1]: how unlike typical training tissue the input is. Needs `adapt_anomaly`.
        ood_signals: Shape (n, signals), in the order of `recipes.SIGNALS`. Needs `adapt_guard`.
        ood_score: Shape (n,): each image's highest signal.
        ood: Shape (n,): whether `ood_score` is above 1.
    """

    lower: Array | None = None
    upper: Array | None = None
    ood_signals: Array | None = None
    ood_score: Array | None = None
    ood: Array | None = None
    anomaly: Array | None = None

    @property
    def arrays(self) -> dict[str, Array]:
        """The fields that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def maps(self) -> dict[str, Array]:
        return {name: value for name, value in self.arrays.items() if value.ndim == 4}

    @property
    def ood_reasons(self) -> list[str]:
        """`list_ood_reasons` for each image."""
        return [] if self.ood_signals is None else list(map(list_ood_reasons, self.ood_signals))


def list_ood_reasons(signals: Array) -> str:
    """The names of the `signals` above 1, highest first, separated by spaces."""
    return " ".join(SIGNALS[index] for index in np.argsort(-signals) if signals[index] > 1)


def get_component_name(kind: str, reverse: bool, fast: bool = False) -> str:
    """Names a `"guard"`, `"anomaly"`, `"student"` or `"intervals"` in a model and its record."""
    infix = "fast_" if fast else ""
    return f"{DIRECTIONS[reverse]}_{infix}{kind}"
