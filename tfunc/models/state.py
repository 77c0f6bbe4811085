"""The state of an `UncertainCycleGAN`, as the modules that implement its methods see it."""

from functools import partial
from typing import Protocol

import keras

from tfcommon.types import Tensor
from tfunc.data.patches import PatchSampler
from tfunc.inference.image_spec import ImageSpec
from tfunc.inference.pipeline import TranslationPipeline
from tfunc.inference.results import get_component_name
from tfunc.layers.standardization import IntensityStandardizer
from tfunc.networks import architectures
from tfunc.ood.detector import OODDetector
from tfunc.recipes import Recipe
from tfunc.training.cycle import Cycle
from tfunc.uncertainty.calibration import Calibration

# These components read only the input, so they stay valid when the generators change.
INPUT_COMPONENT_NAMES = frozenset(
    get_component_name(kind, reverse) for kind in ("guard", "anomaly") for reverse in (False, True)
)


class Direction(keras.layers.Layer):
    """The components of one direction that are fitted after training.

    Attributes:
        mean_image: The mean training input, for baselines that need no network.
        ood_detector: The OOD detector.
        student: The one-pass network that `fast` uses.
        calibrations: That of the sampled model, then that of the student.
        anomaly_network: The network that segments anomalies, if the recipe is local.
    """

    def __init__(self, recipe: Recipe, spec: ImageSpec, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.mean_image = self.add_weight(spec.shape, "zeros", trainable=False, name="mean_image")
        self.ood_detector = OODDetector(spec.shape, uses_learned_signal=recipe.is_local)
        self.student = architectures.build_student(
            recipe, spec.channels, max(spec.size), spec.context_slices
        )
        self.student.trainable = False
        self.calibrations = [Calibration(uses_anomaly=recipe.is_local) for _ in range(2)]
        if recipe.is_local:
            depth = spec.slice_count * spec.channels
            self.anomaly_network = architectures.build_anomaly_network(depth)
            self.anomaly_network.trainable = False
        self.built = True


class CycleGANState(Protocol):
    """What the sibling modules use of `UncertainCycleGAN`, which imports them.

    Attributes:
        directions: The forward direction's components, then the reverse direction's.
        left_out: The indices of the `members` that inference excludes.
        fitted: The `get_component_name` names of the detectors, students and intervals in use.
        standardizer: Only a model with a local recipe has it.
    """

    method: str
    channels: int
    size: tuple[int, ...]
    recipe: Recipe
    context_slices: int
    standardizer: IntensityStandardizer
    members: list[Cycle]
    directions: list[Direction]
    left_out: tuple[int, ...]
    fitted: frozenset[str]

    def get_generators(self, reverse: bool = False) -> list[keras.Model]: ...

    def list_fast_values(self, reverse: bool) -> list[bool]: ...


def get_image_spec(model: CycleGANState) -> ImageSpec:
    height, width = model.size
    level_count = architectures.count_downsamplings(model.recipe, max(height, width))
    halo = architectures.get_receptive_radius(level_count) if model.recipe.is_local else None
    return ImageSpec((height, width), model.channels, 2**level_count, model.context_slices, halo)


def get_patch_sampler(model: CycleGANState) -> PatchSampler:
    return PatchSampler(model.recipe.training_patch_size, model.context_slices)


def standardize_stacks(
    model: CycleGANState, domain: int, stacks: Tensor, statistics: Tensor
) -> Tensor:
    """Standardizes images of the source (0) or the target (1) `domain`."""
    if not model.recipe.is_local:
        return stacks
    return model.standardizer(stacks, statistics, domain=int(domain))


def make_pipeline(model: CycleGANState, reverse: bool, fast: bool = False) -> TranslationPipeline:
    """The pipeline of one direction, with the components that are currently fitted."""
    generators = model.get_generators(reverse)
    direction = model.directions[reverse]
    is_calibrated = get_component_name("intervals", reverse, fast) in model.fitted
    has_detector = get_component_name("guard", reverse) in model.fitted
    has_anomaly = get_component_name("anomaly", reverse) in model.fitted
    return TranslationPipeline(
        model,
        get_image_spec(model),
        networks=(direction.student,) if fast else tuple(generators),
        fast=fast,
        standardize=partial(standardize_stacks, model, int(reverse)),
        calibration=direction.calibrations[fast] if is_calibrated else None,
        ood_detector=direction.ood_detector if has_detector else None,
        anomaly_network=direction.anomaly_network if has_anomaly else None,
    )
