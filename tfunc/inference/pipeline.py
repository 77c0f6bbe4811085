"""Inference in one direction: resizing, sampling, calibration and OOD detection."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tfcommon.data.preprocessing import convert_channels, crop_or_pad, resize_images
from tfcommon.errors import InputError, format_list
from tfcommon.inference.batching import compile_function, run_in_batches
from tfcommon.inference.inputs import require_valid_weights
from tfcommon.inference.sliding_window import sliding_window_inference
from tfcommon.types import Tensor
from tfcommon.validation import require_not_diverged
from tfunc.inference import anomaly_map, sampling
from tfunc.inference.image_spec import ImageSpec, Stacks
from tfunc.inference.results import Translation
from tfunc.recipes import BOUNDS, MAPS


@dataclass(frozen=True)
class TranslationPipeline:
    """The networks and fitted layers that translate in one direction. It has no state of its own.

    Attributes:
        model: The owner of the layers. Traced functions are cached on it, keyed by the layers.
        networks: The generators to sample or, with `fast`, the student alone.
        standardize: Maps stacks and their statistics to the intensities that the networks take.
        calibration: The `Calibration` layer, or None if it is not fitted.
        ood_detector: The `OODDetector` layer, or None if it is not fitted.
        anomaly_network: The network that segments anomalies, or None if it is not fitted.
    """

    model: keras.Model
    image_spec: ImageSpec
    networks: tuple[keras.Model, ...]
    fast: bool
    standardize: Callable[[Tensor, Tensor], Tensor]
    calibration: keras.Layer | None
    ood_detector: keras.Layer | None
    anomaly_network: keras.Model | None

    @property
    def output_dtypes(self) -> dict[str, str]:
        """The outputs of `get_inference_function`, with their types."""
        dtypes = dict.fromkeys(MAPS, "float32")
        if self.anomaly_network is not None:
            dtypes["anomaly"] = "float32"
        if self.calibration is not None:
            dtypes |= dict.fromkeys(BOUNDS, "float32")
        if self.ood_detector is not None:
            dtypes |= {"ood_signals": "float32", "ood_score": "float32", "ood": "bool"}
        return dtypes

    def translate_batches(
        self, batches: Iterable[Stacks], samples: int, seed: int, scaled_size: Sequence[int] | None
    ) -> Translation:
        self.require_valid_networks()
        sampling_arguments = np.array(samples, np.int32), np.array(seed, np.uint32)
        image_sizes = set()

        def translate_batch(batch: Stacks) -> Tensor:
            image_sizes.add(batch[0].shape[1:3])
            if len(image_sizes) > 1:
                raise InputError(
                    f"`translate` needs images of one size, not {format_list(image_sizes)}."
                )
            size = self.image_spec.resolve_scaled_size(batch[0], scaled_size)
            return self.get_inference_function(bool(size))(*batch, *sampling_arguments, *size)

        translation = Translation(
            **run_in_batches(translate_batch, batches, pad_single_image=False)
        )
        for name in MAPS:
            require_not_diverged(getattr(translation, name))
        return translation

    def require_valid_networks(self) -> None:
        """Checks only `networks`: an excluded ensemble member may have NaN weights."""
        require_valid_weights(self.model, list(self.networks))

    def get_inference_function(self, resizes: bool) -> Callable[..., Any]:
        """A graph of `(stacks, statistics, samples, seed)` and, if `resizes`, `scaled_size`."""
        key = (self.networks, self.calibration, self.ood_detector, self.anomaly_network, resizes)
        return compile_function(self.model, self._compute_outputs, key, dynamic_shape=True)

    def get_map_function(self) -> Callable[..., Any]:
        """A graph from `(stacks, statistics, samples, seed)` to uncalibrated `MAPS`."""
        return compile_function(self.model, self._compute_maps, self.networks, dynamic_shape=True)

    def compute_raw_maps(
        self, scaled: Tensor, statistics: Tensor, samples: Tensor, seed: Tensor
    ) -> dict[str, Tensor]:
        """The uncalibrated `MAPS` and any anomaly map, of stacks at the training scale."""
        maps = dict(self.get_map_function()(scaled, statistics, samples, seed))
        if self.anomaly_network is not None:
            maps["anomaly"] = compile_function(
                self.model, self._compute_anomaly_map, self.anomaly_network, dynamic_shape=True
            )(scaled, statistics)
        return maps

    def _compute_outputs(
        self, stacks: Tensor, statistics: Tensor, samples: Tensor, seed: Tensor, *size: Tensor
    ) -> dict[str, Tensor]:
        select_center = self.image_spec.select_center
        scaled = resize_images(stacks, *size) if size else stacks
        # A single image is duplicated (see `run_in_batches`) at the training scale, which is cheap.
        count = ops.shape(scaled)[0]
        rows = ops.arange(ops.maximum(count, 2), dtype="int32") % count
        padded, statistics = (ops.take(x, rows, axis=0) for x in (scaled, statistics))
        padded_maps = self.compute_raw_maps(padded, statistics, samples, seed)
        raw_maps = {name: value[:count] for name, value in padded_maps.items()}
        outputs = {
            name: resize_images(value, ops.shape(stacks)[1:3]) if size else value
            for name, value in raw_maps.items()
        }
        if self.calibration is not None:
            log_spreads = self.calibration(select_center(scaled), raw_maps)
            outputs |= self.calibration.compute_spreads(
                select_center(stacks), log_spreads, outputs, bool(size)
            )
        if self.ood_detector is not None:
            score_ood = compile_function(
                self.model, self._score_ood, self.ood_detector, dynamic_shape=True
            )
            signals = score_ood(select_center(padded))[:count]
            score = ops.max(signals, axis=1)
            outputs.update(ood_signals=signals, ood_score=score, ood=score > 1)
        return outputs

    def _compute_maps(
        self, scaled: Tensor, statistics: Tensor, samples: Tensor, seed: Tensor
    ) -> dict[str, Tensor]:
        spec = self.image_spec

        def compute_moments(window: Tensor) -> dict[str, Tensor]:
            if self.fast:
                return dict(zip(MAPS, self.networks[0](window), strict=True))
            # A sample is one set of weights, so each tile's moments are those of stitched samples.
            moments = sampling.compute_moments(self.networks, window, samples, seed)
            return {name: spec.select_center(moments[name]) for name in MAPS}

        sides = height, width = ops.shape(scaled)[1:3]
        if spec.halo is None:
            # A small field of view is zero-padded, as in training. A large one is not cropped.
            height, width = (
                (side + training_side + abs(side - training_side)) // 2
                for side, training_side in zip(sides, spec.size, strict=True)
            )
            moments = compute_moments(spec.normalize_and_pad(crop_or_pad(scaled, (height, width))))
        else:
            moments = sliding_window_inference(
                compute_moments,
                spec.normalize_and_pad(self.standardize(scaled, statistics)),
                dict.fromkeys(MAPS, spec.channels),
                spec.halo,
                spec.size_multiple,
            )
        maps = {name: crop_or_pad(moments[name][:, :height, :width], sides) for name in MAPS}
        return {name: (x + 1) / 2 if name == "mean" else x / 4 for name, x in maps.items()}

    def _compute_anomaly_map(self, scaled: Tensor, statistics: Tensor) -> Tensor:
        assert self.anomaly_network is not None
        spec = self.image_spec
        probabilities = anomaly_map.compute_anomaly_map(
            self.anomaly_network, self.standardize(scaled, statistics), max(spec.size)
        )
        # Air is not tissue, so it cannot be anomalous tissue.
        grey = convert_channels(spec.select_center(scaled), 1)
        foreground = ops.clip(8 * grey / statistics[..., :1] - 0.5, 0, 1)
        return convert_channels(probabilities * foreground, spec.channels)

    def _score_ood(self, scaled: Tensor) -> Tensor:
        """Scores the center crop of the training size, which is what training would have seen."""
        assert self.ood_detector is not None
        cropped = crop_or_pad(scaled, self.image_spec.size)
        return self.ood_detector(ops.reshape(cropped, (-1, *self.image_spec.shape)))
