"""The interface of `Addle` that `inference` and `training` use, since they cannot import it."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

from tfaddle.layers import RaterCodes
from tfaddle.raters.masks import Rater
from tfcommon.inference.ood_detector import MahalanobisDetector
from tfcommon.types import Array, Tensor

# Batches of the output of `encode`.
type FeatureBatches = Iterable[Sequence[Tensor]]


class RaterModel(Protocol):
    """A Keras model whose output depends on a rater's code. `Addle` documents the options.

    Attributes:
        trunk: The backbone's layers that are the same for every rater; see `SplitBackbone`.
        tail: The backbone's remaining layers, which take a code. None without injection.
        head: A `FrankHallHead`, or None without `num_grades`.
        uncertainty_layer: Samples features from the posterior. None without `uncertainty`.
        ood_detector: The OOD detector.
        is_ood_detector_fitted: Whether the OOD detector is fitted to the current weights.
        outsiders: Indices of enrolled raters that the mean and the majority exclude.
    """

    num_raters: int
    num_grades: Any
    image_shape: tuple[Any, ...]
    rater_names: tuple[str, ...] | None
    inject_at: tuple[str, ...]
    inject_head: bool
    uncertainty: str | None
    views: int

    backbone: Any
    trunk: Any
    tail: Any
    codes: RaterCodes
    head: Any
    uncertainty_layer: Any
    ood_detector: MahalanobisDetector
    loss: Any
    weights: list[Any]

    greedy_raters: tuple[int, ...]
    outsiders: tuple[int, ...]
    operating_points: tuple[float, ...]
    is_ood_detector_fitted: bool

    @property
    def accepts_any_scale(self) -> bool: ...

    def __call__(self, inputs: Any) -> Tensor: ...

    def get_rater_mask(self, rater: Rater | None = None) -> Array: ...

    def reset_selection(self) -> None: ...

    def get_config(self) -> dict[str, Any]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self: ...
