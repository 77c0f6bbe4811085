"""Named sets of training settings. Every recipe runs through the same code."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfcommon.errors import InputError

METHODS = ("dropout", "dropconnect", "flipout", "ensemble")
SAMPLES = 20
MAX_SAMPLES = 100_000
STUDENT_STEPS = 4000
MAPS = ("mean", "aleatoric", "epistemic")
BOUNDS = ("lower", "upper")
DIRECTIONS = ("forward", "reverse")
SIGNALS = (
    "contrast",
    "noise",
    "blur",
    "ghosting",
    "stripes",
    "texture",
    "layout",
    "local",
    "learned",
)
FALSE_POSITIVE_RATE = 0.05
LEVEL = 0.9
LEVELS = (0.5, 0.6, 0.7, 0.8, LEVEL, 0.95, 0.99)
# An input's foreground is its pixels above gray level 25: the head, without the background.
FOREGROUND = 25.5 / 255


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters. The defaults are the default recipe.

    Attributes:
        network: `"patch_unet"` has no normalization and a bounded receptive field, so it trains on
            patches and translates in tiles. `"unet"`, whose depth grows with the image size, and
            the standard `"resnet"` have instance normalization, and see whole images.
        width: The first layer's channels in a generator.
        critic_width: The same in a discriminator.
        cycle_weight: The weight of the cycle-consistency NLL.
        beta: 0 gives the Gaussian NLL of Eq. 3, and a positive value gives β-NLL.
        hop_noise: The standard deviation of the noise added between the two generators of a cycle,
            on the scale of [−1, 1]. It stops them from encoding the input in faint patterns.
        gain_noise: The natural logarithm of the largest random gain on a generator's input.
        free_gain: 0 if the intensities are calibrated, as in CT. Otherwise a scan's overall gain
            need not be preserved: `"patch_unet"` may standardize each scan, and the other networks'
            cycle loss ignores a gain error up to this natural logarithm.
        contrast_prior: The target RMS difference between two posterior samples on an unseen
            contrast; 0 disables that prior.
        dropout: The drop rate of that method. `"patch_unet"` drops whole channels.
        dropconnect: The drop rate of that method.
        flipout_stddev: The weights' initial standard deviation.
        flipout_floor: Its lower bound, as a fraction of `flipout_stddev`.
        flipout_prior: The standard deviation of a Gaussian prior on those weights; None, as in
            the paper, for no prior.
        members: The size of an ensemble.
        average: The momentum of the moving average of weights that inference uses; 0 for none.
        steps: The approximate number of training batches, unless epochs or minutes are given.
        paired_weight: The weight of the β-NLL between an aligned pair's translation and target.
        student_share: The student's training images for each one that a member saw. The reverse
            student gets half as many; 0 trains no students.
        patch_size: The side of the training patches. It and the next three settings apply only to
            `"patch_unet"`.
        context_slices: The neighbours on either side of a slice that `tfunc train` gives the
            generators, if both domains are volumes.
        lesion_weight: The weight of the penalty for erasing synthetic spots.
        anomaly_steps: The training batches of each anomaly network; 0 for no anomaly map.
        adversarial_weight: The weight of the generators' adversarial loss. If it and
            `cycle_weight` are 0, training needs pairs and uses only them.
        max_gradient_norm: The global norm to which gradients are clipped, or None.
    """

    network: str = "patch_unet"
    width: int = 16
    critic_width: int = 16
    cycle_weight: float = 5.0
    beta: float = 0.5
    hop_noise: float = 0.2
    gain_noise: float = 0.08
    free_gain: float = 0.35
    contrast_prior: float = 0.2
    dropout: float = 0.1
    dropconnect: float = 0.1
    flipout_stddev: float = 0.02
    flipout_floor: float = 0.5
    flipout_prior: float | None = None
    members: int = 5
    size: int | None = None
    batch_size: int = 4
    steps: int = 6000
    learning_rate: float = 2.5e-3
    average: float = 0.99
    paired_weight: float = 40.0
    student_share: float = 0.6
    patch_size: int = 64
    context_slices: int = 1
    adversarial_weight: float = 0.3
    lesion_weight: float = 1.0
    anomaly_steps: int = 1500
    max_gradient_norm: float | None = 3.0

    @property
    def is_local(self) -> bool:
        """Whether a generator's output depends only on nearby pixels."""
        return self.network == "patch_unet"

    @property
    def training_patch_size(self) -> int | None:
        """None if the generators train on whole images."""
        return self.patch_size if self.is_local else None

    @property
    def is_supervised(self) -> bool:
        """Whether the generators learn from aligned pairs alone."""
        return not (self.cycle_weight or self.adversarial_weight)

    @property
    def likelihood_weight(self) -> float:
        return self.paired_weight if self.is_supervised else self.cycle_weight


DEFAULT = Recipe()

# Where the paper is silent, these are the settings of the original CycleGAN, and TFP's own.
PAPER = Recipe(
    network="resnet",
    width=64,
    critic_width=64,
    cycle_weight=10.0,
    beta=0.0,
    hop_noise=0.0,
    gain_noise=0.0,
    contrast_prior=0.0,
    free_gain=0.0,
    dropout=0.5,
    dropconnect=0.05,
    flipout_stddev=0.05,
    flipout_floor=0.0,
    batch_size=1,
    steps=40_000,
    learning_rate=2e-4,
    average=0.0,
    adversarial_weight=1.0,
    max_gradient_norm=None,
    lesion_weight=0.0,
    anomaly_steps=0,
)

# For fully paired data: regression, with neither a cycle nor a discriminator.
PAIRED = Recipe(
    cycle_weight=0.0,
    adversarial_weight=0.0,
    paired_weight=5.0,
    patch_size=48,
    batch_size=8,
    max_gradient_norm=1.0,
    steps=15_000,
)

RECIPES = {"default": DEFAULT, "paired": PAIRED, "paper": PAPER}


def replace_defaults(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """Gives `values` to those fields of `recipe` that have their default value."""
    is_default = {name: getattr(recipe, name) == getattr(DEFAULT, name) for name in values}
    return replace(recipe, **{name: value for name, value in values.items() if is_default[name]})


def validate_false_positive_rate(rate: float) -> None:
    if not 0 < rate < 0.5:
        raise InputError(
            f"The false positive rate (--false-alarms) must be above 0 and under 0.5, not {rate}."
        )
