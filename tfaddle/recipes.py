"""Named sets of training settings. Every recipe runs through the same code."""

from dataclasses import dataclass, fields
from typing import Any

from tfcommon.data.augmentation import Augmentation

METHODS = ("addle", "plain", "multi-head", "per-rater")
VIRTUAL_RATERS = ("mean", "greedy", "majority")
UNCERTAINTIES = ("dropout", "dropconnect", "flipout", "ensemble")
ENSEMBLE_SIZE = 5
# With fewer ratings, the prior dominates a rater's code.
MIN_RATING_COUNT = 20


@dataclass(frozen=True)
class Recipe:
    """Training settings. The defaults are the default recipe, which the method page justifies.

    Attributes:
        stages: The number of ResNet-18 stages in the backbone; see `resnet18`.
        frozen_stages: How many of them keep their pretrained weights.
        inject_at: The backbone layers at which the rater's code is injected; see `Addle`.
        inject_head: Whether the code is also injected at the head.
        code_size: The dimension of a rater's latent code.
        prior_variance: The variance of the Gaussian prior on the codes.
        code_stddev: The standard deviation of the initial codes.
        code_pace: The learning rate multiplier of the codes.
        head_pace: The learning rate multiplier of the head.
        shared_head: Whether the head's cut-offs share one weight vector.
        steps: The target number of training steps, subject to `epoch_range`.
        average: The momentum of the exponential moving average of the weights; 0 disables it.
        average_views: Whether predictions average over the flips that `augmentation` applies.
        stopping_share: The fraction of patients in the validation set, which selects the epoch.
        selection_criterion: The metric that greedy rater selection optimises, `"loss"` or `"jt"`.
        cautious_selection: Whether to use all raters unless the greedy subset beats their mean on
            out-of-bag patients; see `select_with_stability`.
    """

    stages: int = 3
    frozen_stages: int = 1
    inject_at: tuple[str, ...] = ()
    inject_head: bool = True
    code_size: int = 10
    prior_variance: float = 1.0
    code_stddev: float = 0.1
    code_pace: float = 15.0
    head_pace: float = 1.5
    shared_head: bool = True
    size: int = 144
    batch_size: int = 32
    steps: int = 300
    epoch_range: tuple[int, int] = (7, 16)
    learning_rate: float = 3e-3
    weight_decay: float = 0.5
    average: float = 0.98
    average_views: bool = True
    augmentation: Augmentation = Augmentation(  # noqa: RUF009 - frozen, so safe to share
        tilt=15, shift=0.1, zoom=0.2, brightness=0.1, contrast=0.2, tint=0.1
    )
    stopping_share: float = 0.1
    fine_tuning_passes: int = 30
    selection_criterion: str = "loss"
    cautious_selection: bool = True

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Recipe:
        """The recipe of a run, from the `settings` of its record."""
        values = {
            field.name: settings[field.name] for field in fields(cls) if field.name in settings
        }
        values |= {name: tuple(values[name]) for name in ("inject_at", "epoch_range")}
        return cls(**{**values, "augmentation": Augmentation(**values["augmentation"])})

    def get_epoch_count(self, steps_per_epoch: int) -> int:
        min_epochs, max_epochs = self.epoch_range
        return min(max(round(self.steps / steps_per_epoch), min_epochs), max_epochs)

    @property
    def views(self) -> int:
        """The number of test-time views; see `Addle`."""
        view_count = {"fixed": 1, "mirror": 2, "any": 4}[self.augmentation.orientation]
        return view_count if self.average_views else 1


DEFAULT = Recipe()

# The paper names no optimiser, schedule or augmentation, so those are the default's. Nor does it
# name an image size: at 96 px, all four stages cost about as much as the default's three at 144.
PAPER = Recipe(
    stages=4,
    frozen_stages=0,
    inject_at=("stage2_block1_conv1",),
    inject_head=False,
    code_stddev=1.0,
    code_pace=1.0,
    head_pace=1.0,
    average=0.0,
    average_views=False,
    shared_head=False,
    size=96,
    fine_tuning_passes=3,
    selection_criterion="jt",
    cautious_selection=False,
)

RECIPES = {"default": DEFAULT, "paper": PAPER}
