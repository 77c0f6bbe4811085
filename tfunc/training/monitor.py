"""A callback that checks a CycleGAN for collapse after each epoch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfcommon.errors import ModelCollapseError, TrainingError
from tfcommon.files import write_atomically
from tfcommon.inference.batching import compile_function, compute_batch_size, run_in_batches
from tfcommon.io.writer import encode_png
from tfcommon.progress import SILENT, Progress
from tfcommon.training.callbacks import ValidationCallback
from tfcommon.types import Array
from tfunc import metrics
from tfunc.data.volumes import to_volumes
from tfunc.training import collapse_detection

_MAX_IMAGES = 16
_MAX_VALIDATION_PIXELS = 1 << 21
_MAX_COLUMNS = 8


class Watch(ValidationCallback):
    """Checks both generators after each epoch, and restores the best weights that passed.

    Those are the last that passed or, with `pairs`, those with the highest PSNR. An epoch fails if
    a generator outputs NaN, has collapsed, inverts the contrast, only copies, keeps its input's
    contrast, or has lost most of its earlier cycle accuracy. Ensemble members that fail, or diverge
    from the others, are excluded while at least two remain. A NaN loss stops training. If no epoch
    passed, the model gets the best finite weights, and training ends with a `TrainingError`.

    Args:
        source: Images of shape (n, height, width, channels), or `Volumes`. The first 16 are used.
        target: The same of the target domain. They need not be paired with `source`.
        pairs: Aligned (source, target) validation images that are not trained on.
        picture: A PNG file to update with inputs, translations and reconstructions. Only its
            owner can read it.
        progress: Receives notes on the restored epoch and on excluded members.
        raise_on_failure: If False, finite weights that fail the checks only set `failure`.

    Attributes:
        failure: Why the restored weights fail the checks, or None.
    """

    # These attribute names are the keys of stored checkpoints.
    checkpoint_fields = (
        "epoch",
        "merit",
        "lowest_error",
        "problem",
        "faults",
        "failure",
        "is_extendable",
    )

    def __init__(
        self,
        source: ArrayLike,
        target: ArrayLike,
        pairs: tuple[ArrayLike, ArrayLike] | None = None,
        picture: Path | None = None,
        progress: Progress = SILENT,
        raise_on_failure: bool = True,
    ) -> None:
        super().__init__(progress)
        self.inputs = [to_volumes(x).select_subset(slice(_MAX_IMAGES)) for x in (source, target)]
        self.images = [x[:] for x in self.inputs]
        self.paired_inputs, self.pairs = None, None
        if pairs is not None:
            sides = [to_volumes(x) for x in pairs]
            max_count = max(_MAX_VALIDATION_PIXELS // math.prod(sides[0].shape[1:3]), _MAX_IMAGES)
            sides = [side.select_evenly(max_count) for side in sides]
            self.paired_inputs, self.pairs = sides[0], [side[:] for side in sides]
        self.image_path = picture
        self.merit, self.lowest_error = -math.inf, math.inf
        self.faults: list[tuple[int, str]] = []
        self.problem = "did not finish an epoch"
        self.failure: str | None = None
        self.raise_on_failure = raise_on_failure

    def on_train_batch_end(self, batch: int, logs: dict[str, Any]) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        generated, validation_outputs = self._translate_all()
        faults, failure = self._check_members(generated, validation_outputs)
        members = [member for member in range(generated[0].shape[1]) if member not in faults]
        fakes = [np.nan_to_num(outputs[:, members].mean(axis=1)) for outputs in generated]
        reconstructed = [
            self.translate_images(fakes[direction], not direction)[:, members].mean(axis=1)
            for direction in (0, 1)
        ]
        error = float(np.abs(np.concatenate(reconstructed) - np.concatenate(self.images)).mean())
        logs["cycle_error"], score = error, float(epoch)
        if self.pairs is not None:
            predictions = np.nan_to_num(validation_outputs[:, members].mean(axis=1))
            logs["val_psnr"] = score = float(metrics.psnr(self.pairs[1], predictions).mean())
        if self.image_path:
            _write_progress_image(
                self.image_path,
                [
                    x
                    for direction in (0, 1)
                    for x in (self.images[direction], fakes[direction], reconstructed[direction])
                ],
            )

        is_finite = math.isfinite(logs["loss"] + error)
        if not is_finite:
            failure = "reached a loss of NaN"
        elif not failure and error > 2 * self.lowest_error + 0.02:
            failure = "has collapsed: its cycles no longer reconstruct their input"
        elif not failure:
            self.lowest_error = min(error, self.lowest_error)
        is_better = not self.epoch or (not failure, score) > (not self.failure, self.merit)
        if is_finite and is_better:
            self.epoch, self.merit, self.faults = epoch + 1, score, sorted(faults.items())
            self.failure, self.weights = failure, self.model.get_weights()
        self.problem, self.is_extendable = failure or "", is_finite
        logs["sound"] = float(not failure)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        if not self.epoch:
            raise ModelCollapseError(
                f"Training failed: the model {self.problem}, and no epoch gave finite weights. "
                "Try --precision float32 or a lower --learning-rate."
            )
        self.model.set_weights(self.weights)
        if not self.failure:
            # A format-1 checkpoint chose its epoch without the contrast checks.
            faults, self.failure = self._check_members(*self._translate_all())
            self.faults = sorted(faults.items())
        self.model.left_out = self.left_out
        if self.failure and self.raise_on_failure:
            raise TrainingError(
                f"Training failed: the model {self.failure}. No epoch passed the self-check. "
                "Train for longer or with another seed, and check that the two domains differ."
            )
        if self.problem and not self.failure:
            self.progress.note(f"In the end the model {self.problem}. Epoch {self.epoch} is kept.")
        for member, problem in self.faults:
            self.progress.note(f"Member {member + 1} {problem}, and is left out of the ensemble.")

    @property
    def left_out(self) -> tuple[int, ...]:
        return tuple(member for member, _ in self.faults)

    def translate_images(self, images: ArrayLike, reverse: bool) -> Array:
        """Each member's noise-free mean, of shape (n, members, height, width, channels)."""
        graph = compile_function(self.model, self.model.translate_deterministic)
        volumes, context_slices = to_volumes(images), self.model.context_slices
        step = compute_batch_size(math.prod(volumes.shape[1:3]), _MAX_IMAGES)
        batches = (
            (volumes.read_stacks(rows, context_slices), volumes.read_statistics(rows))
            for rows in (slice(start, start + step) for start in range(0, len(volumes), step))
        )
        return run_in_batches(lambda batch: graph(batch[0], reverse, batch[1]), batches)

    def _translate_all(self) -> tuple[list[Array], Array]:
        """The outputs of both directions, and those for the validation inputs, if any."""
        outputs = [
            self.translate_images(self.inputs[reverse], reverse) for reverse in (False, True)
        ]
        if self.paired_inputs is None:
            return outputs, outputs[0][:0]
        return outputs, self.translate_images(self.paired_inputs, False)

    def _check_members(
        self, generated: Sequence[Array], validation_outputs: Array
    ) -> tuple[dict[int, str], str | None]:
        """The members to exclude, with their faults or, if too few would remain, the failure."""
        faults: dict[int, str] = {}
        for direction, outputs in enumerate(generated):
            for member in range(outputs.shape[1]):
                validation = None
                if self.pairs is not None and not direction:
                    inputs, targets = self.pairs
                    validation = collapse_detection.PairedOutputs(
                        inputs, validation_outputs[:, member], targets
                    )
                member_outputs = collapse_detection.DirectionOutputs(
                    self.images[direction],
                    outputs[:, member],
                    self.images[1 - direction],
                    validation,
                )
                if problem := collapse_detection.find_collapse(member_outputs):
                    faults.setdefault(member, problem)
            remaining = [member for member in range(outputs.shape[1]) if member not in faults]
            for index in collapse_detection.find_divergent_members(outputs[:, remaining]):
                faults[remaining[index]] = "learned another mapping than the others"
        member_count = generated[0].shape[1]
        if member_count - len(faults) < min(2, member_count):
            return {}, next(iter(faults.values()))
        return faults, None


def _write_progress_image(path: Path, rows: Sequence[Array]) -> None:
    columns = min(_MAX_COLUMNS, *map(len, rows))
    grid = np.vstack([np.hstack(list(row[:columns])) for row in rows])
    with write_atomically(path) as staged_path:
        staged_path.touch(mode=0o600)
        staged_path.write_bytes(encode_png(grid))
