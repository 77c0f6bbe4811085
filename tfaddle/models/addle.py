"""ADDLE: one shared network, and a latent code for each rater."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfaddle.backbones import RESNET18, pool_features
from tfaddle.inference import forward, prediction, serving, validation
from tfaddle.inference.protocol import FeatureBatches
from tfaddle.layers import FrankHallHead, RaterCodes, RaterHeads
from tfaddle.losses import FrankHall
from tfaddle.models import construction
from tfaddle.models.config import deserialize_model, serialize_model
from tfaddle.networks.injection import inject_codes
from tfaddle.raters.aggregation import Rated
from tfaddle.raters.masks import Rater, build_rater_mask
from tfaddle.recipes import DEFAULT
from tfaddle.training import enrolment, fine_tuning, ood_fitting, selection
from tfcommon.distribute.replicas import weight_replica_loss
from tfcommon.errors import InputError
from tfcommon.inference.inputs import require_valid_weights
from tfcommon.inference.ood_detector import MahalanobisDetector
from tfcommon.keras_internals import aggregate_additional_loss
from tfcommon.training.examples import count_examples, scale_priors
from tfcommon.training.validated_model import ValidatedModel
from tfcommon.types import Array, Tensor


@keras.saving.register_keras_serializable(package="tfaddle")
class Addle(ValidatedModel):
    """Predicts the grade that a given rater would assign to an image.

    Inputs are `{"image": floats in [0, 1], "rater": indices}`, labels are grade indices, and the
    output is (n, K) probabilities. Indices start at 0. Each rating of an image is one example.

    Args:
        num_raters: The number of latent codes.
        num_grades: K. If None, the output is the backbone's, for any loss; `inject_at` is required.
        image_shape: (height, width, channels). Defaults to the input shape of `backbone`.
        weights: For the built-in ResNet-18: `"imagenet"`, a safetensors file, or None.
        backbone: A functional or sequential model that outputs a feature map or vector, or a list
            of them for an ensemble. It is trained in place, and receives images without rescaling.
        inject_at: Names of the backbone layers to whose output the code is added (Eq. 1).
        inject_head: Whether the code also shifts the head's cut-offs.
        code_size: The length of a code.
        prior_variance: The variance of the codes' Gaussian prior.
        code_stddev: The standard deviation of the initial codes.
        code_pace: The learning rate multiplier of the codes.
        head_pace: The learning rate multiplier of the head.
        shared_head: Whether all cut-offs share one weight vector.
        views: Test-time augmentation: 1 (none), 2 (horizontal flip) or 4 (vertical flips too).
            The views' features are averaged. Must be 1 with `inject_at`.
        rater_names: One name per rater, which `rate` then accepts.
        multi_head: Whether each rater has a head instead of a short code; see `RaterHeads`.
        uncertainty: `"dropout"`, `"dropconnect"`, `"flipout"` or `"ensemble"`, for `rate` to return
            epistemic uncertainty. Ensemble members split each batch, so scale the batch size up.

    Example:
        >>> model = Addle(num_raters=3, num_grades=4, image_shape=(32, 32, 1), weights=None)
        >>> model.rate(np.zeros((2, 32, 32, 1)), rater="mean").probabilities.shape
        (2, 4)
    """

    greedy_raters: tuple[int, ...] = ()
    outsiders: tuple[int, ...] = ()
    operating_points: tuple[float, ...] = ()
    is_ood_detector_fitted = False

    def __init__(
        self,
        num_raters: int,
        num_grades: int | None = None,
        image_shape: Sequence[int | None] | None = None,
        weights: str | Path | None = "imagenet",
        backbone: keras.Model | Sequence[keras.Model] | None = None,
        inject_at: Sequence[str] = (),
        inject_head: bool = True,
        code_size: int = DEFAULT.code_size,
        prior_variance: float = DEFAULT.prior_variance,
        code_stddev: float = DEFAULT.code_stddev,
        code_pace: float = 30.0,
        head_pace: float = 3.0,
        shared_head: bool = DEFAULT.shared_head,
        views: int = 1,
        rater_names: Sequence[str] | None = None,
        multi_head: bool = False,
        uncertainty: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        construction.validate_options(num_grades, inject_at, multi_head, uncertainty, views)
        construction.validate_rater_names(rater_names, num_raters)
        network = construction.resolve_backbone(backbone, image_shape, weights, uncertainty)
        self.num_raters, self.uncertainty, self.views = num_raters, uncertainty, views
        self.num_grades: Any = num_grades
        self.inject_head = num_grades is not None and (inject_head or multi_head)
        self.image_shape: tuple[Any, ...] = tuple(image_shape or network.inputs[0].shape[1:])
        self.inject_at = (inject_at,) if isinstance(inject_at, str) else tuple(inject_at)
        self.rater_names = None if rater_names is None else tuple(rater_names)

        split = inject_codes(network, self.inject_at, self.image_shape, code_size)
        self.backbone, self.trunk, self.tail = network, split.trunk, split.tail
        head: Any = None
        if num_grades is not None:
            head_class = RaterHeads if multi_head else FrankHallHead
            head = head_class(num_grades, shared_head, head_pace, name="frank_hall_head")
        shape = pool_features((self.trunk if self.tail is None else self.tail).outputs[0]).shape
        code_size = head.code_size(shape[-1]) if multi_head else code_size
        self.codes = RaterCodes(
            num_raters, code_size, prior_variance, None, code_stddev, code_pace, name="rater_codes"
        )
        self.head, self.ood_detector = head, MahalanobisDetector(name="ood_detector")
        self.uncertainty_layer = (
            construction.build_uncertainty_layer(self, shape) if uncertainty else None
        )
        construction.create_weights(self, shape)
        self.built = True

    @property
    def network_size(self) -> int:
        """The number of parameters, without the OOD detector's statistics."""
        return int(self.count_params() - self.ood_detector.count_params())

    @property
    def accepts_any_scale(self) -> bool:
        """True for a custom backbone, whose inputs need not be images in [0, 1]."""
        return bool(self.backbone.name != RESNET18)

    def call(self, inputs: Mapping[str, Tensor], training: bool = False) -> Tensor:
        code = self.codes(inputs["rater"], training=False)
        shared = forward.encode_batch(self, inputs["image"], training)
        outputs = forward.decode_batch(self, shared, code, training)
        # Added last: replicas share a layer's losses, and interleave at each synchronised norm.
        if training:
            self.codes.add_prior()
        return outputs

    def compile(self, optimizer: Any = "adam", loss: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. `loss` defaults to `FrankHall`."""
        if loss is None and not self.head:
            raise InputError(
                "Without `num_grades`, `compile` needs a loss for the backbone's output."
            )
        super().compile(optimizer, FrankHall() if loss is None else loss, **kwargs)

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        y, y_pred = forward.prepare_loss_inputs(self, self.loss, y, y_pred)
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if self.uncertainty_layer and not training:
            # A validation loss excludes Flipout's prior, as it does the codes' prior.
            for prior in self.uncertainty_layer.losses:
                loss -= aggregate_additional_loss(self, prior)
        return weight_replica_loss(loss, is_mean=getattr(self.loss, "reduction", None) != "sum")

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        *args: Any,
        num_examples: int | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`, with the priors scaled by `num_examples` (default: counted from `x`).

        Training discards the OOD detector, the greedy rater and the operating points, which were
        fitted to the old weights. Call `adapt_guard` and `select_raters` again afterwards.
        """
        if isinstance(x, Mapping):
            self._validate_shapes(x)
        scale_priors(self, num_examples or count_examples(x, kwargs.get("validation_split", 0.0)))
        return super().fit(x, y, *args, **kwargs)

    def fine_tune_raters(
        self,
        x: Mapping[str, Array],
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        passes: int = DEFAULT.fine_tuning_passes,
    ) -> None:
        """Fits each rater's code to their ratings, with all other weights frozen (Eq. 5).

        If one of them is part of the greedy rater, that and its operating points are discarded.

        Args:
            x: `{"image": (n, height, width, channels), "rater": (n,)}`.
            y: Labels, as for `fit`.
            sample_weight: Shape (n,).
            passes: The maximum number of passes over the ratings.
        """
        self._validate_batch(x, np.asarray(y), sample_weight)
        fine_tuning.fine_tune_raters(self, x, np.asarray(y), sample_weight, passes)

    def rate(self, images: ArrayLike, rater: Rater | None = None, batch_size: int = 64) -> Rated:
        """Grades images as a virtual rater. Other image sizes are resized as in training.

        Args:
            images: (n, height, width, channels), or a finite dataset of images or `fit` elements.
            rater: `"mean"`, `"greedy"`, `"majority"`, a rater's name or index, or a list of raters
                to average. Defaults to greedy after `select_raters`, and otherwise to mean.
            batch_size: The maximum batch size.

        Returns:
            A `Rated` with one entry per image.
        """
        return prediction.rate_images(self, images, rater, batch_size)

    def rate_by_each(
        self, images: ArrayLike, batch_size: int = 64, codes: Array | None = None
    ) -> Array:
        """Predicts every rater's output. `images` and `batch_size` are as for `rate`.

        Args:
            codes: Shape (raters, code_size). Replaces the model's own codes.

        Returns:
            Shape (n, raters, K), or (n, raters, ...) without `num_grades`.
        """
        return prediction.rate_by_each(self, images, batch_size, codes)

    def rate_as(self, images: Array, image: Array, rater: Array) -> Array:
        """Returns (pairs, K) probabilities for the index pairs (`image[i]`, `rater[i]`)."""
        return prediction.rate_pairs(self, images, image, rater)

    def predict_by_rater(self, encoded: FeatureBatches, codes: Array | None = None) -> Array:
        """As `rate_by_each`, from batches of shared features."""
        return prediction.predict_by_rater(self, encoded, codes)

    def get_rater_mask(self, rater: Rater | None = None) -> Array:
        """Returns shape (num_raters,): 1 for each member of the virtual `rater`, else 0."""
        return build_rater_mask(
            rater, self.num_raters, self.rater_names, self.greedy_raters, self.outsiders
        )

    def select_raters(
        self,
        images: ArrayLike,
        gold: ArrayLike,
        studies: Sequence[object] | None = None,
        criterion: str = DEFAULT.selection_criterion,
    ) -> tuple[int, ...]:
        """Selects the greedy rater (Eq. 6) and its operating points.

        Args:
            images: As for `rate`.
            gold: Gold grade indices, of shape (n,).
            studies: A study id per image. The images of a study are averaged.
            criterion: `"loss"` (Frank–Hall) or `"jt"`.

        Returns:
            The selected raters' indices: all raters, unless a subset is reliably better.
        """
        return selection.select_raters(self, images, gold, studies, criterion)

    def reset_selection(self) -> None:
        """Discards the greedy rater and its operating points."""
        self.greedy_raters, self.operating_points = (), ()

    def with_raters(self, names: Sequence[str], in_mean: bool = False) -> Self:
        """Returns a copy with more raters, each with the mean code, for `fine_tune_raters` to fit.

        Args:
            names: The new raters' names.
            in_mean: Whether they count in the mean rater, the majority and the disagreement.
        """
        return enrolment.copy_with_raters(self, names, in_mean)

    def adapt_guard(self, training_images: ArrayLike, held_out: ArrayLike) -> None:
        """Fits the OOD detector, which enables `Rated.ood`.

        Args:
            training_images: In-distribution images, of shape (n, height, width, channels).
            held_out: Other in-distribution images. At most 5% of each grade will be flagged.
        """
        ood_fitting.fit_to_images(self, training_images, held_out)

    def fit_ood_detector(
        self,
        encoded: FeatureBatches,
        is_held_out: Array,
        labels: Array | None = None,
        patients: Array | None = None,
    ) -> None:
        """As `adapt_guard`, from batches of shared features."""
        ood_fitting.fit_to_features(self, encoded, is_held_out, labels, patients)

    def export(
        self,
        filepath: str | Path,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `export`. `serve` maps float32 `"image"` and int32 `"rater"` to the output."""
        if input_signature is None:
            input_signature = serving.build_input_signature(self)
        require_valid_weights(self, [self])
        if format == "tf_saved_model" and keras.config.backend() == "tensorflow":
            serving.write_saved_model(self, filepath, input_signature, verbose)
        else:
            super().export(filepath, format, verbose, input_signature, **kwargs)

    def _validate_shapes(self, x: Any) -> None:
        validation.validate_shapes(self, x)

    def _validate_values(self, x: Mapping[str, Any], y: Any) -> None:
        validation.validate_values(self, x, y)

    def _reset_fitted_state(self) -> None:
        if self.is_ood_detector_fitted or self.greedy_raters or self.operating_points:
            self.is_ood_detector_fitted = False
            self.reset_selection()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **serialize_model(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return deserialize_model(cls, config)
