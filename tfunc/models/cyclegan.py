"""A CycleGAN that estimates aleatoric and epistemic uncertainty."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import ops
from numpy.typing import ArrayLike

from tfcommon.errors import InputError
from tfcommon.progress import SILENT, Progress
from tfcommon.training.validated_model import ValidatedModel
from tfcommon.types import Array, Shape, Tensor
from tfunc.data.batches import PAIRED_KEYS, UnpairedDataset
from tfunc.inference.image_spec import MAX_BATCH_SIZE
from tfunc.inference.results import Translation, get_component_name
from tfunc.layers.standardization import IntensityStandardizer
from tfunc.models import adaptation, endpoints, ensembles, objective, state, translation
from tfunc.models.config import deserialize_model, serialize_model, validate_arguments
from tfunc.recipes import (
    DEFAULT,
    DIRECTIONS,
    FALSE_POSITIVE_RATE,
    RECIPES,
    SAMPLES,
    STUDENT_STEPS,
    Recipe,
)
from tfunc.training.cycle import LOSS_TERMS, Cycle, reduce_losses
from tfunc.training.distillation import StudentAgreement
from tfunc.training.inputs import validate_shapes, validate_values
from tfunc.uncertainty.calibration import CalibrationSummary
from tfunc.uncertainty.calibration_data import CALIBRATION_PIXEL_COUNT, CalibrationData


@keras.saving.register_keras_serializable(package="tfunc")
class UncertainCycleGAN(ValidatedModel):
    """Learns to translate between two image domains from unpaired examples of each.

    Train it on `tfunc.unpaired(source, target)`, or on any dataset of `{"source": ..., "target":
    ...}` batches, optionally with aligned `paired_source` and `paired_target`. Images have shape
    (n, height, width, channels) and values in [0, 1]. `reverse=True` selects target-to-source.

    Args:
        method: The source of epistemic variance: `"dropout"`, `"dropconnect"`, `"flipout"`, or an
            `"ensemble"` of CycleGANs that each have their own weights and discriminators.
        channels: 1 for grayscale, 3 for color.
        size: The side, or the height and width, of the training images. Inputs are resized to
            that scale. By default it is taken from the first batch.
        recipe: `"default"`, `"paired"`, `"paper"`, or a `tfunc.recipes.Recipe`.
        context_slices: The neighbours on either side of a slice that the generators see. Use 1 to
            train on `tfunc.Volumes`.
    """

    left_out: tuple[int, ...] = ()
    fitted: frozenset[str] = frozenset()

    def __init__(
        self,
        method: str = "dropout",
        channels: int = 1,
        size: int | Sequence[int] | None = None,
        recipe: str | Recipe = DEFAULT,
        context_slices: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        validate_arguments(method, channels, recipe, context_slices)
        self.method, self.channels, self.context_slices = method, channels, context_slices
        self.size = (size, size) if isinstance(size, int) else tuple(size or ())
        self.recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
        self.terms = [keras.metrics.Mean(name=name) for name in LOSS_TERMS]
        if size:
            self.build({"source": (None, *self.size, channels)})

    def build(self, input_shape: Mapping[str, Shape]) -> None:
        if hasattr(self, "members"):
            return
        _, height, width, channels = input_shape["source"]
        if channels != self.channels or not (height and width):
            raise InputError(
                f"The model has {self.channels} channels and needs a known image size, but the "
                f"images are {input_shape['source'][1:]}. Pass `channels=` and `size=`."
            )
        self.size = (height, width)
        member_count = self.recipe.members if self.method == "ensemble" else 1
        spec = state.get_image_spec(self)
        arguments = (self.method, self.recipe, channels, max(self.size), spec.slice_count)
        self.members = [Cycle(*arguments, name=f"member_{index}") for index in range(member_count)]
        self.directions = [
            state.Direction(self.recipe, spec, f"{name}_direction") for name in DIRECTIONS
        ]
        if self.recipe.is_local:
            self.standardizer = IntensityStandardizer(name="standardizer")

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        """Returns the losses of `Cycle`, of shape (n, members, 3). For images, use `translate`."""
        images, relation = (
            objective.prepare_batch(self, inputs),
            objective.advance_relation(self, training),
        )
        losses = [member(*images, relation=relation, training=training) for member in self.members]
        return ops.stack(losses, axis=1)

    def compile(self, optimizer: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. The loss is built in, and the default optimizer is the recipe's."""
        if kwargs.pop("loss", None) is not None:
            raise InputError("The CycleGAN has its own loss. Change it through `recipe=`.")
        recipe = self.recipe
        optimizer = optimizer or keras.optimizers.Adam(
            recipe.learning_rate,
            0.9 if recipe.is_supervised else 0.5,
            global_clipnorm=recipe.max_gradient_norm,
            use_ema=recipe.average > 0,
            ema_momentum=recipe.average,
        )
        super().compile(optimizer, **kwargs)

    def fit(self, x: Any = None, *args: Any, num_examples: int | None = None, **kwargs: Any) -> Any:
        """Keras's `fit`. It discards the students and intervals, but keeps the other components.

        Args:
            x: `tfunc.unpaired(...)`, or batches as the class describes them.
            num_examples: The training set's size, for a Flipout prior. By default it is counted.
        """
        if isinstance(x, Mapping):
            self._validate_shapes(x)
        elif isinstance(x, UnpairedDataset):
            self._validate_shapes(x.domains)  # `unpaired` has validated the pixel values.
            self._reset_fitted_state()
        x, kwargs = objective.prepare_fit(self, x, num_examples, kwargs)
        return super().fit(x, *args, **kwargs)

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        for index, term in enumerate(self.terms):
            term.update_state(y_pred[..., index])
        return reduce_losses(ops.sum(y_pred, axis=(1, 2)) + sum(self.losses), sample_weight)

    def translate(
        self,
        images: ArrayLike,
        samples: int = SAMPLES,
        seed: int = 0,
        reverse: bool = False,
        fast: bool = False,
        batch_size: int = MAX_BATCH_SIZE,
        scaled_size: Sequence[int] | None = None,
    ) -> Translation:
        """Translates source images or, with `reverse`, target images.

        Args:
            images: An array, `tfunc.Volumes`, or a finite dataset of images of one size or of
                `fit`'s elements.
            samples: The number of posterior samples. An ensemble's samples are its members.
            seed: The same image and seed give the same output in any batch.
            fast: Whether to run the student from `distil` once instead of sampling.
            batch_size: The maximum. Large images run in smaller batches.
            scaled_size: The images' height and width at the training scale, if their pixel
                spacing gives it. By default they are resized to fit the training size.

        Returns:
            The mean, the variances and any intervals and OOD scores, at the size of `images`.
        """
        options = (samples, seed, reverse, fast, batch_size, scaled_size)
        return translation.translate_images(self, images, *options)

    def translate_deterministic(
        self, images: Tensor, reverse: bool = False, statistics: Tensor | None = None
    ) -> Tensor:
        """Returns each member's noise-free mean, of shape (n, members, height, width, channels).

        With `statistics`, `images` are stacks: see `Volumes.read_stacks` and `read_statistics`.
        """
        return translation.compute_member_means(self, images, reverse, statistics)

    def interval(
        self, made: Translation, level: float, reverse: bool = False, fast: bool = False
    ) -> tuple[Array, Array]:
        """Rescales the 90% prediction interval to another level.

        Args:
            made: A calibrated `translate` output, for the same `reverse` and `fast`.
            level: 0.5, 0.6, 0.7, 0.8, 0.9, 0.95 or 0.99.

        Returns:
            The lower and upper bounds, each with the shape of `made.mean`.
        """
        return translation.compute_interval(self, made, level, reverse, fast)

    def adapt_guard(
        self,
        normal: ArrayLike,
        subjects: ArrayLike | None = None,
        reverse: bool = False,
        false_alarms: float = FALSE_POSITIVE_RATE,
    ) -> None:
        """Fits the OOD detector that sets `Translation.ood`.

        Args:
            normal: In-distribution images. At most `max_ood_detector_images` are used.
            subjects: Subject ids, of shape (n,). By default each image has its own subject.
            false_alarms: The maximum false positive rate on other subjects' images.
        """
        adaptation.adapt_ood_detector(self, normal, subjects, reverse, false_alarms)

    def adapt_anomaly(
        self,
        images: ArrayLike,
        steps: int | None = None,
        reverse: bool = False,
        progress: Progress = SILENT,
    ) -> None:
        """Trains the network of `Translation.anomaly`, and discards the intervals, which use it.

        Args:
            images: Inputs of the training size. They need no masks, and may contain lesions.
            steps: The number of training batches. By default it is the recipe's `anomaly_steps`.
        """
        adaptation.adapt_anomaly_network(self, images, steps, reverse, progress)

    def distil(
        self,
        images: ArrayLike,
        steps: int = STUDENT_STEPS,
        reverse: bool = False,
        progress: Progress = SILENT,
    ) -> StudentAgreement:
        """Trains the student that `fast` uses, and discards its intervals: `calibrate` after it.

        Args:
            images: At least two inputs of the training size.
            steps: The number of training batches.

        Returns:
            The student's agreement with the sampled model on held-out images.
        """
        return adaptation.distil_student(self, images, steps, reverse, progress)

    def calibrate(
        self,
        inputs: ArrayLike,
        truths: ArrayLike,
        subjects: ArrayLike | None = None,
        reverse: bool = False,
    ) -> CalibrationSummary:
        """Fits the variances and intervals of the sampled model, and of its student if any.

        Args:
            inputs: Images that were not trained on.
            truths: Their aligned targets, of the same size.
            subjects: Subject ids, of shape (n,). By default each pair has its own subject.

        Returns:
            The sampled model's cross-validated coverage, interval width and error.
        """
        return adaptation.calibrate_direction(self, inputs, truths, subjects, reverse)

    def collect_calibration_data(
        self,
        inputs: ArrayLike,
        truths: ArrayLike,
        subjects: Array,
        reverse: bool,
        fast: bool,
        scaled_size: Sequence[int] | None = None,
        pixels: int = CALIBRATION_PIXEL_COUNT,
    ) -> CalibrationData:
        """Samples about `pixels` errors on the pairs' own grid, where the intervals must hold."""
        options = (reverse, fast, scaled_size, pixels)
        return adaptation.collect_calibration_data(self, inputs, truths, subjects, *options)

    def fit_intervals(
        self, parts: Sequence[CalibrationData], reverse: bool, fast: bool
    ) -> CalibrationSummary:
        """Fits the variances and intervals to outputs of `collect_calibration_data`."""
        return adaptation.fit_intervals(self, parts, reverse, fast)

    def export(
        self,
        filepath: str | Path,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Writes a SavedModel that maps float32 images of any size to the arrays of `translate`.

        Its endpoints are `serve` and `reverse`, with the default `samples` and `seed`, and `fast`
        and `reverse_fast` for a direction that has a student.

        Args:
            filepath: The output directory.
            format: Only `"tf_saved_model"` is supported.
            input_signature: The spec of the image input. By default only its channels are fixed.
        """
        endpoints.export_model(self, filepath, format, verbose, input_signature, kwargs)

    @classmethod
    def join(cls, models: Sequence[UncertainCycleGAN]) -> UncertainCycleGAN:
        """Joins separately trained members into one ensemble.

        Args:
            models: Each trained with `method="ensemble"`, `Recipe(members=1)` and its own seed.

        Returns:
            A new model with all their members, and the first model's OOD detectors.
        """
        return ensembles.join_ensembles(cls, models)

    @property
    def max_ood_detector_images(self) -> int:
        """The maximum number of images that `adapt_guard` uses."""
        return adaptation.get_detector_image_limit(self.size)

    def get_generators(self, reverse: bool = False) -> list[keras.Model]:
        """Returns each included member's generator, from images in [−1, 1] to (mean, variance)."""
        if not hasattr(self, "members"):
            raise InputError("The model has no networks yet. Call `fit` first, or pass `size=`.")
        return [m.generators[reverse] for i, m in enumerate(self.members) if i not in self.left_out]

    def list_fast_values(self, reverse: bool) -> list[bool]:
        """Returns the valid values of `fast`: True needs a student."""
        return [False, True] if get_component_name("student", reverse) in self.fitted else [False]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **serialize_model(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> UncertainCycleGAN:
        return deserialize_model(cls, config)

    def _reset_fitted_state(self) -> None:
        if self.fitted - state.INPUT_COMPONENT_NAMES:
            self.fitted &= state.INPUT_COMPONENT_NAMES

    def _validate_shapes(self, x: Any) -> None:
        validate_shapes(x, self.channels, 2 * self.context_slices + 1)
        if self.recipe.is_supervised and PAIRED_KEYS[0] not in x:
            raise InputError("The paired recipe needs pairs. Pass `pairs=` to `tfunc.unpaired`.")

    def _validate_values(self, x: Mapping[str, Any], y: Any) -> None:
        validate_values(x)
