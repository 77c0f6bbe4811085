"""Batches of unpaired source and target images, with optional aligned pairs."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfcommon.errors import InputError
from tfcommon.types import Array, Tensor
from tfunc.data.patches import PatchSampler, sample_shifts
from tfunc.data.volumes import Volumes, to_volumes

PAIRED_KEYS = ("paired_source", "paired_target")
IMAGE_KEYS = ("source", "target", *PAIRED_KEYS)
# A batch of patches has their volumes' `measure_intensity` under each image key with this suffix.
STATISTICS_SUFFIX = "_statistics"


class UnpairedDataset(keras.utils.PyDataset):
    """The dataset that `unpaired` returns. A batch is a function of (seed, epoch, index)."""

    def __init__(
        self,
        domains: Sequence[Volumes],
        batch_size: int,
        seed: int,
        mirror: bool,
        sampler: PatchSampler | None = None,
    ) -> None:
        super().__init__()
        self.domains = dict(zip(IMAGE_KEYS, domains, strict=False))
        self.batch_size, self.seed, self.mirror = batch_size, seed, mirror
        self.sampler, self.epoch = sampler or PatchSampler(), 0
        self._shapes = dict.fromkeys(
            self.domains, self.sampler.get_patch_shape(domains[0].shape[1:])
        )
        if sampler:
            self._shapes |= {name + STATISTICS_SUFFIX: (1, 1, 2) for name in self.domains}
        self._epoch_plans = 0, self._shuffle_epoch(0)

    def sample_patches(self, sampler: PatchSampler) -> UnpairedDataset:
        """The same images, as patches with their statistics."""
        domains = list(self.domains.values())
        return UnpairedDataset(domains, self.batch_size, self.seed, self.mirror, sampler)

    def __len__(self) -> int:
        patch_count = self.sampler.count_patches(self.domains["source"].shape[1:])
        return math.ceil(patch_count * max(map(len, self.domains.values())) / self.batch_size)

    def on_epoch_end(self) -> None:
        self.epoch += 1

    def __getitem__(self, index: int) -> dict[str, Array]:
        if not 0 <= index < len(self):
            raise IndexError(f"Batch index {index} is out of range for {len(self)} batches.")
        batch = self._gather_examples(self.epoch * len(self) + index, np.arange(self.batch_size))
        return dict(zip(self._shapes, batch, strict=True))

    def make_sharded_dataset(self, strategy: Any, first_step: int) -> Any:
        """Repeats the batches indefinitely from `first_step`. Each worker reads only its shard."""
        import tensorflow as tf

        from tfcommon.data.batches import make_sharded_dataset

        def read_examples(plan: tuple[Tensor], batch_indices: Tensor) -> dict[str, Tensor]:
            batch = tf.numpy_function(
                self._gather_examples, [*plan, batch_indices], [tf.float32] * len(self._shapes)
            )
            return {
                name: tf.ensure_shape(values, (batch_indices.shape[0], *shape))
                for (name, shape), values in zip(self._shapes.items(), batch, strict=True)
            }

        return make_sharded_dataset(
            lambda: tf.data.Dataset.counter(first_step), read_examples, self.batch_size, strategy
        )

    def _shuffle_epoch(self, epoch: int) -> list[tuple[Array, Array, Array]]:
        """The image indices, flip flags and shifts of every batch: source, target, and pairs."""
        rng, shape = np.random.default_rng([self.seed, epoch]), (len(self), self.batch_size)
        sizes = list(map(len, self.domains.values()))[:3]
        orders = [np.resize(rng.permutation(size), shape) for size in sizes]
        flips = [(rng.random(shape) < 0.5) & self.mirror for _ in orders]
        shifts = np.zeros((3, *shape, 2), int)
        # Pairs are few, and are memorized without random shifts.
        shifts[2] = sample_shifts(rng, *shape)
        return list(zip(orders, flips, shifts, strict=False))

    def _gather_examples(self, step: int, batch_indices: Array) -> list[Array]:
        epoch, index = divmod(int(step), len(self))
        if (plans := self._epoch_plans)[0] != epoch:
            plans = self._epoch_plans = epoch, self._shuffle_epoch(epoch)
        domains, images, statistics = list(self.domains.values()), [], []
        groups = [domains[:1], domains[1:2], domains[2:]]
        for group_index, (sides, plan) in enumerate(zip(groups, plans[1], strict=False)):
            rows, flips, shifts = (values[index, batch_indices] for values in plan)
            examples = []
            for position, row, flip, shift in zip(batch_indices, rows, flips, shifts, strict=True):
                seed = [self.seed, int(step), group_index, int(position)]
                examples.append(self.sampler.read_patches(sides, row, seed, flip, shift))
            images += list(np.stack(examples, axis=1))
            if len(self._shapes) > len(domains):
                statistics += [side.read_statistics(rows) for side in sides]
        return images + statistics


def unpaired(
    source: ArrayLike,
    target: ArrayLike,
    batch_size: int = 4,
    seed: int = 0,
    mirror: bool = True,
    pairs: tuple[ArrayLike, ArrayLike] | None = None,
) -> UnpairedDataset:
    """Builds the dataset for `UncertainCycleGAN.fit`.

    Each domain is shuffled independently in every epoch. An epoch is one pass over the larger
    domain, in full batches. `fit` crops large images to patches, several of each in an epoch.

    Args:
        source: Floats in [0, 1] of shape (n, height, width, channels), `Volumes`, or a result of
            `load_images`.
        target: Like `source`. Its n may differ.
        batch_size: The number of images of each domain in a batch.
        seed: Seeds the shuffling and the augmentation.
        mirror: Whether to flip each image left to right with probability 0.5.
        pairs: Aligned source and target images. Each batch gets `batch_size` of these pairs too.

    Returns:
        A `keras.utils.PyDataset` of dictionaries with the keys `source` and `target` and, with
        `pairs`, `paired_source` and `paired_target`. Each value has shape
        (batch_size, height, width, channels).
    """
    domains = [to_volumes(images) for images in (source, target, *(pairs or ()))]
    if len(shapes := {images.shape[1:] for images in domains}) > 1 or batch_size < 1:
        raise InputError(
            f"`batch_size` must be positive and all images must have one shape, but got "
            f"batch_size={batch_size} and shapes {shapes}."
        )
    if len(set(map(len, domains[2:]))) > 1:
        raise InputError("`pairs` needs as many source images as target images.")
    return UnpairedDataset(domains, batch_size, seed, mirror)
