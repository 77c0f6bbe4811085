"""One CycleGAN: two generators, two discriminators, and their loss."""

import math
from typing import Any

import keras
from keras import ops

from tfcommon.distribute.replicas import ReplicaSeedGenerator, weight_replica_loss
from tfcommon.types import Tensor
from tfunc.inference.sampling import is_stochastic
from tfunc.losses import gaussian_nll
from tfunc.networks import architectures
from tfunc.recipes import DIRECTIONS, Recipe
from tfunc.training import contrast_prior, lesion_response, structure_prior
from tfunc.training.structure_prior import DomainRelation

LOSS_TERMS = ("cycle", "generator", "discriminator")


class Cycle(keras.layers.Layer):
    """Index 0 of `generators` and `discriminators` is source-to-target."""

    def __init__(
        self,
        method: str,
        recipe: Recipe,
        channels: int,
        size: int,
        slice_count: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.recipe, self.channels, self.size = recipe, channels, size
        depth = slice_count * channels
        self.generators = [
            architectures.build_generator(method, recipe, depth, size, name) for name in DIRECTIONS
        ]
        self.discriminators = [
            architectures.build_discriminator(recipe, depth, size, f"{name}_discriminator")
            for name in DIRECTIONS
        ]
        for discriminator in self.discriminators:
            discriminator.trainable = not recipe.is_supervised
        self.has_prior = recipe.contrast_prior > 0 and is_stochastic(self.generators[0])
        self.seed_generator = ReplicaSeedGenerator(name="disturbances")
        self.built = True

    def call(
        self,
        source: Tensor,
        target: Tensor,
        *pairs: Tensor,
        relation: DomainRelation | None = None,
        training: bool = False,
    ) -> Tensor:
        """Returns the `LOSS_TERMS`, of shape (n, 3), for images in [−1, 1].

        Their sum trains all networks with one optimizer, because gradients are stopped at the
        discriminators' weights in the generator term, and at the generated images in the
        discriminator term. The NLL of aligned `pairs`, (source, target), is in the generator term,
        as are the priors, which only training has. `relation` is that of a local recipe.
        """
        recipe, seed = self.recipe, self.seed_generator
        domains, paired = ([ops.cast(x, "float32") for x in xs] for xs in ((source, target), pairs))
        if relation:
            # Under mixed precision, Keras has cast these to half precision.
            relation = DomainRelation(*(ops.cast(value, "float32") for value in relation))
        # Each generator runs twice. One OOD image joins both batches, to be sampled twice.
        ood_images = []
        if training and self.has_prior:
            ood_images = [contrast_prior.randomize_contrast(x[:1], seed) for x in domains]
        ood_samples: list[list[Tensor]] = [[], []]

        def apply_generator(direction: int, **parts: Tensor) -> dict[str, list[Tensor]]:
            """The mean and the variance of each of `parts`, from one pass."""
            if ood_images:
                parts = {"ood": ood_images[direction], **parts}
            outputs = self.generators[direction](
                ops.concatenate(list(parts.values())), training=training
            )
            results, start = {}, 0
            for name, part in parts.items():
                stop = start + ops.shape(part)[0]
                results[name], start = [output[start:stop] for output in outputs], stop
            if ood_images:
                ood_samples[direction].append(results["ood"][0])
            return results

        losses, uses_cycle = 0.0, not recipe.is_supervised
        for direction, (inputs, real) in enumerate([domains, domains[::-1]]):
            parts = {"unpaired": inputs} if uses_cycle else {}
            if paired:
                parts["paired"] = paired[direction]
            if training:
                disturbed = self._vary_gain(ops.concatenate(list(parts.values())))
                parts = dict(zip(parts, ops.split(disturbed, len(parts)), strict=True))
            # Pairs show how large lesions translate. Without them, spots are of all sizes.
            max_sigma = max(lesion_response.SPOT_SIGMA, 0 if paired else min(self.size / 24, 10))
            # Spots go into a copy of half of the last part.
            clean_name, spotted = list(parts)[-1], {}
            if training and relation and recipe.lesion_weight:
                clean = parts[clean_name][: (ops.shape(inputs)[0] + 1) // 2]
                level = relation.references[direction, 0]
                spots = lesion_response.sample_spots(
                    (clean + 1) / 2, level, self.channels, max_sigma, seed
                )
                spotted["spotted"] = clean + 2 * spots
            if uses_cycle or not ood_images:
                outputs = apply_generator(direction, **parts, **spotted)
            else:
                outputs = apply_generator(direction, **parts) | apply_generator(
                    direction, **spotted
                )

            cycle_loss = generator_loss = discriminator_loss = ops.zeros(ops.shape(inputs)[:1])
            if uses_cycle:
                fake = outputs["unpaired"][0]
                hop = self._disturb_translation(fake) if training else fake
                mean, variance = apply_generator(1 - direction, hop=hop)["hop"]
                if recipe.free_gain and not relation:
                    mean = _match_brightness(inputs, mean, recipe.free_gain)
                cycle_loss = recipe.cycle_weight * self._compute_nll(inputs, mean, variance)
                generator_loss, discriminator_loss = self._compute_gan_losses(direction, real, fake)
                if training and relation:
                    generator_loss *= structure_prior.get_adversarial_factor(relation, self.size)
                    generator_loss += structure_prior.compute_penalty(
                        (inputs + 1) / 2, (fake + 1) / 2, (real + 1) / 2, relation, direction
                    )
            if paired:
                paired_nll = self._compute_nll(paired[1 - direction], *outputs["paired"])
                generator_loss += recipe.paired_weight * paired_nll
            if spotted and relation:
                without_spots = (outputs[clean_name][0][: ops.shape(spots)[0]] + 1) / 2
                with_spots = (outputs["spotted"][0] + 1) / 2
                response = lesion_response.get_required_response(relation.references, direction)
                response = ops.minimum(response, 1) if paired else response
                weight = recipe.lesion_weight * lesion_response.SPOT_SIGMA / max_sigma
                generator_loss += weight * lesion_response.compute_penalty(
                    spots, without_spots, with_spots, relation.polarity, response
                )
            losses += ops.stack([cycle_loss, generator_loss, discriminator_loss], axis=1)
        for first, second in filter(None, ood_samples):
            penalty = contrast_prior.compute_penalty(first, second, recipe.contrast_prior)
            losses += penalty * ops.one_hot(1, 3)
        return losses

    def _compute_nll(self, target: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        if self.recipe.is_local:
            # Standardization can lift a highlight above white, which no output reaches.
            target = ops.minimum(target, 1)
        return _average_per_image(gaussian_nll(target, mean, variance, self.recipe.beta))

    def _compute_gan_losses(self, direction: int, real: Tensor, fake: Tensor) -> list[Tensor]:
        """The generator's and the discriminator's loss."""
        discriminator = self.discriminators[direction]
        if self.recipe.is_local:
            real = ops.minimum(real, 1)
        frozen_weights = [ops.stop_gradient(v.value) for v in discriminator.trainable_variables]
        generator_scores, _ = discriminator.stateless_call(
            frozen_weights, discriminator.non_trainable_variables, fake
        )
        real_scores, fake_scores = ops.split(
            discriminator(ops.concatenate([real, ops.stop_gradient(fake)])), 2
        )
        return [
            self.recipe.adversarial_weight * _compute_lsgan_loss(generator_scores, 1),
            (_compute_lsgan_loss(real_scores, 1) + _compute_lsgan_loss(fake_scores, 0)) / 2,
        ]

    def _vary_gain(self, images: Tensor) -> Tensor:
        if not (max_log_gain := self.recipe.gain_noise):
            return images
        shape = (ops.shape(images)[0], 1, 1, 1)
        log_gain = keras.random.uniform(
            shape, -max_log_gain, max_log_gain, "float32", self.seed_generator
        )
        return (images + 1) * ops.exp(log_gain) - 1

    def _disturb_translation(self, images: Tensor) -> Tensor:
        """Changes a translation before the opposite generator reconstructs its input from it."""
        images, stddev = self._vary_gain(images), self.recipe.hop_noise
        if self.recipe.is_local:
            return structure_prior.degrade_translation(
                images, stddev, self.size, self.seed_generator
            )
        if stddev:
            images += keras.random.normal(
                ops.shape(images), 0, stddev, "float32", self.seed_generator
            )
        return images


def reduce_losses(losses: Tensor, sample_weight: Tensor) -> Tensor:
    """Reduces per-example `losses` of shape (n,) to this replica's scalar loss."""
    # A `Loss` divides by the number of replicas under tf.distribute; a bare mean would not.
    return weight_replica_loss(_IdentityLoss()(losses, losses, sample_weight))


class _IdentityLoss(keras.losses.Loss):
    def __init__(self) -> None:
        super().__init__(name="total", dtype="float32")

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def _match_brightness(reference: Tensor, images: Tensor, max_log_gain: float) -> Tensor:
    """Scales each image about black to its `reference`'s mean, within `exp(±max_log_gain)`."""
    ratio = _average_per_image(reference + 1) / ops.maximum(_average_per_image(images + 1), 0.01)
    gain = ops.clip(ratio, math.exp(-max_log_gain), math.exp(max_log_gain))
    return (images + 1) * gain[:, None, None, None] - 1


def _average_per_image(values: Tensor) -> Tensor:
    return ops.mean(values, axis=(1, 2, 3))


def _compute_lsgan_loss(scores: Tensor, label: int) -> Tensor:
    """The least-squares GAN loss."""
    return _average_per_image(ops.square(ops.cast(scores, "float32") - label))
