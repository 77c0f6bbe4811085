"""Standardizes the intensities of scans whose gain and contrast depend on the protocol."""

from typing import Any

import keras
import numpy as np
from keras import ops

from tfcommon.types import Array, Tensor
from tfunc.data import intensity
from tfunc.data.volumes import Volumes

_MAX_IMAGES = 256
_MAX_SAMPLE_IMAGES = 32
_MIN_AIR_FRACTION = 0.1
_PROTOCOL_COUNT = 32


class IntensityStandardizer(keras.layers.Layer):
    """Maps a scan to its domain's typical level and spread, by a gain and an exponent.

    Its weights are fitted by `adapt`. Until then it changes nothing.

    Attributes:
        references: Each domain's median level and spread, of shape (2, 2).
        protocols: For each domain, the level and spread of 32 scans, evenly spaced by level.
        polarity: −1 if the domains' contrasts are opposite, 1 if they are alike, 0 if unknown.
        shares_air: 1 if both domains have a black background, and otherwise 0.
        is_enabled: 1 if scans are standardized, and 0 if their own intensities are meaningful.
        step_count: The training batches since the layer was built. Unlike the optimizer's count,
            it survives `compile`, so the priors of the first steps do not return.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})

        def add_constant(name: str, value: float, *shape: int) -> keras.Variable:
            initializer = keras.initializers.Constant(value)
            return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=False)

        self.references = add_constant("references", 0.5, 2, 2)
        self.protocols = add_constant("protocols", 0.0, 2, _PROTOCOL_COUNT, 2)
        self.polarity = add_constant("polarity", 0.0)
        self.shares_air = add_constant("shares_air", 0.0)
        self.is_enabled = add_constant("is_enabled", 0.0)
        self.step_count = self.add_weight(
            name="step_count",
            shape=(),
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
        )
        self.built = True

    @property
    def is_adapted(self) -> bool:
        return bool(self.protocols.numpy().any())

    def call(self, images: Tensor, statistics: Tensor, domain: int = 0) -> Tensor:
        """Standardizes `images` in [0, 1], whose `measure_intensity` is `statistics`."""
        standardized = intensity.transfer_intensity(
            images, statistics, self.references[domain], ops
        )
        return ops.where(self.is_enabled > 0, standardized, images)

    def adapt(self, domains: list[Volumes], may_standardize: bool) -> None:
        """Fits the weights to the source and target images, followed by any aligned pairs.

        Scans are standardized only if the source's gain says nothing about the target's: with
        pairs, if their levels are unrelated, and otherwise if the contrasts are opposite.
        """
        statistics = [_read_sample_statistics(images) for images in domains]
        if pairs := domains[2:]:
            polarity = intensity.measure_paired_polarity(
                *(side.select_evenly(_MAX_SAMPLE_IMAGES)[:] for side in pairs)
            )
            is_unrelated = intensity.are_levels_unrelated(statistics[2][:, 0], statistics[3][:, 0])
        else:
            polarity = intensity.estimate_polarity(*domains)
            is_unrelated = polarity < 0
        fitted = {
            "references": [np.median(values, axis=0) for values in statistics[:2]],
            "protocols": [_select_protocols(values) for values in statistics[:2]],
            "polarity": polarity,
            "shares_air": all(_measure_air_fraction(x) > _MIN_AIR_FRACTION for x in domains[:2]),
            "is_enabled": may_standardize and is_unrelated,
        }
        for name, value in fitted.items():
            getattr(self, name).assign(np.asarray(value, np.float32))


def _select_protocols(statistics: Array) -> Array:
    ranks = (2 * np.arange(_PROTOCOL_COUNT) + 1) * len(statistics) // (2 * _PROTOCOL_COUNT)
    return statistics[np.argsort(statistics[:, 0])[ranks]]


def _measure_air_fraction(images: Volumes) -> float:
    sample = images.select_evenly(_MAX_SAMPLE_IMAGES)
    levels = sample.read_statistics(slice(None))[..., :1]
    return float(np.mean(sample[:] < intensity.AIR_INTENSITY * levels))


def _read_sample_statistics(images: Volumes) -> Array:
    return images.select_evenly(_MAX_IMAGES).read_statistics(slice(None))[:, 0, 0]
