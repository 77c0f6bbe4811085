"""Generators with a mean and a variance, and patch discriminators. Images are in [−1, 1]."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import keras
import numpy as np
from keras import layers, ops

from tfcommon.types import Tensor
from tfunc.layers import Conv2DDropConnect, Conv2DFlipout, GaussianHead, InstanceNorm, MCDropout
from tfunc.layers.upsampling import ProjectedUpsampling
from tfunc.recipes import Recipe

_MAX_WIDTH = 256
_INTENSITY_FREQUENCY = 4.0
_ANOMALY_WIDTHS = (8, 16, 32, 32)
ANOMALY_SIZE_MULTIPLE = 2 ** (len(_ANOMALY_WIDTHS) - 1)


def count_downsamplings(recipe: Recipe, size: int) -> int:
    """The number of a generator's stride-2 stages. The bottleneck of "unet" is about 16 px wide."""
    if recipe.is_local:
        return int(np.clip(round(math.log2(size / 24)), 2, 3))
    return 2 if recipe.network == "resnet" else max(2, round(math.log2(size / 16)))


def get_receptive_radius(downsampling_count: int) -> int:
    """A bound on the radius of the receptive field of `apply_patch_unet`, in whole strides."""
    return int(4 * 2**downsampling_count)


@keras.saving.register_keras_serializable(package="tfunc")
def saturating_tanh(x: Tensor) -> Tensor:
    """Reaches −1 and 1, so that the background can be black. The gradient ignores the clipping."""
    stretched = 1.01 * ops.tanh(x)
    return stretched + ops.stop_gradient(ops.clip(stretched, -1, 1) - stretched)


def build_generator(
    method: str, recipe: Recipe, channels: int, size: int, name: str
) -> keras.Model:
    """Maps images whose sides divide by `2 ** count_downsamplings(...)` to `(mean, variance)`."""
    conv, dropout = _get_stochastic_layers(method, recipe)
    image = keras.Input((None, None, channels))
    bodies = {"patch_unet": _apply_patch_generator, "unet": _apply_unet, "resnet": _apply_resnet}
    body = bodies[recipe.network]
    activation = "tanh" if recipe.network == "resnet" else saturating_tanh
    head = GaussianHead(channels, activation, min_variance=1e-4, max_variance=4.0)
    return keras.Model(image, head(body(image, recipe, size, conv, dropout)), name=name)


def build_discriminator(recipe: Recipe, channels: int, size: int, name: str) -> keras.Model:
    """Scores overlapping patches: 1 for real, 0 for generated."""
    is_standard = recipe.network == "resnet"
    level_count = 3 if recipe.is_local else count_downsamplings(recipe, size) + 1
    strides = [2, 2, 2, 1] if is_standard else [2] * level_count
    image = x = keras.Input((None, None, channels))
    for level, stride in enumerate(strides):
        width = min(recipe.critic_width * 2**level, 2 * _MAX_WIDTH)
        # Normalization would hide a patch's brightness.
        has_norm = level > 0 and not recipe.is_local
        x = layers.Conv2D(width, 4, stride, "same", use_bias=not has_norm)(x)
        x = layers.LeakyReLU(0.2)(InstanceNorm()(x) if has_norm else x)
    return keras.Model(
        image, layers.Conv2D(1, 4 if is_standard else 3, padding="same")(x), name=name
    )


def _get_stochastic_layers(method: str, recipe: Recipe) -> tuple[Callable, Callable]:
    """The inner convolution and the dropout function. Nothing else depends on `method`."""
    conv = {
        "dropconnect": partial(Conv2DDropConnect, rate=recipe.dropconnect),
        "flipout": partial(
            Conv2DFlipout,
            initial_stddev=recipe.flipout_stddev,
            min_stddev=recipe.flipout_stddev * recipe.flipout_floor,
            prior_stddev=recipe.flipout_prior,
        ),
    }.get(method, layers.Conv2D)
    # A mask of whole channels does not depend on the position, so it is the same in every tile, and
    # leaves no pattern that all slices of a volume would share.
    dropout = partial(MCDropout, recipe.dropout, whole_channels=recipe.is_local)
    return conv, lambda x: dropout()(x) if method == "dropout" else x


def _apply_conv_block(
    x: Tensor, width: int, stride: int = 1, conv: Callable = layers.Conv2D
) -> Tensor:
    x = conv(width, 3, stride, "same", use_bias=False)(x)
    return layers.ReLU()(InstanceNorm()(x))


def apply_patch_unet(
    image: Tensor,
    widths: Sequence[int],
    bottleneck_conv: Callable = layers.Conv2D,
    dropout: Callable = lambda x: x,
    negative_slope: float = 0.0,
) -> Tensor:
    """A U-Net without normalization, with one level for each of `widths`."""

    def apply_conv(
        x: Tensor, width: int, stride: int = 1, conv: Callable = layers.Conv2D
    ) -> Tensor:
        x = conv(width, 3, stride, "same", kernel_initializer="he_uniform")(x)
        return layers.ReLU(negative_slope=negative_slope)(x)

    skips = [apply_conv(image, widths[0])]
    for width in widths[1:]:
        skips.append(apply_conv(skips[-1], width, stride=2))
    x = apply_conv(dropout(skips.pop()), widths[-1], conv=bottleneck_conv)
    for skip in reversed(skips):
        x = ProjectedUpsampling(skip.shape[-1])(x)
        x = apply_conv(layers.Add()([x, skip]), skip.shape[-1])
    return x


def _apply_patch_generator(
    image: Tensor, recipe: Recipe, size: int, conv: Callable, dropout: Callable
) -> Tensor:
    levels = range(count_downsamplings(recipe, size) + 1)
    widths = [recipe.width * min(2**level, 4) for level in levels]
    # Tissues differ far less than tissue and air do. Without normalization, a network learns those
    # small differences much sooner from Fourier features of the intensity.
    phase = _INTENSITY_FREQUENCY * image
    features = ops.concatenate([image, ops.sin(phase), ops.cos(phase)], axis=-1)
    # With plain ReLUs, training evades the bottleneck's noise by switching its units off for good,
    # which leaves no epistemic variance.
    return apply_patch_unet(features, widths, conv, dropout, negative_slope=0.2)


def _apply_unet(
    image: Tensor, recipe: Recipe, size: int, conv: Callable, dropout: Callable
) -> Tensor:
    # The first layer has no normalization, so the network can see absolute intensity.
    x = layers.Conv2D(recipe.width, 3, padding="same", activation="relu")(image)
    skips = []
    for _ in range(count_downsamplings(recipe, size)):
        skips.append(x)
        x = _apply_conv_block(x, min(2 * x.shape[-1], _MAX_WIDTH), stride=2)
    # Only the bottleneck is random: noise in the decoder adds the same variance to any input.
    x = _apply_conv_block(dropout(x), x.shape[-1], conv=conv)
    for skip in reversed(skips):
        # Narrowing before upsampling, and adding rather than concatenating, saves most arithmetic.
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2, use_bias=False)(x)
        x = _apply_conv_block(layers.Add()([x, skip]), skip.shape[-1])
    return x


def _apply_resnet(
    image: Tensor, recipe: Recipe, size: int, conv: Callable, dropout: Callable
) -> Tensor:
    """The original CycleGAN's generator: six residual blocks, or nine from 256 px."""

    def apply_reflected_conv(x: Tensor, width: int, kernel: int, conv: Callable) -> Tensor:
        margin = (kernel // 2, kernel // 2)
        return conv(width, kernel)(ops.pad(x, [(0, 0), margin, margin, (0, 0)], mode="reflect"))

    x = layers.ReLU()(InstanceNorm()(apply_reflected_conv(image, recipe.width, 7, layers.Conv2D)))
    for _ in range(2):
        x = _apply_conv_block(x, 2 * x.shape[-1], stride=2)
    for _ in range(9 if size >= 256 else 6):
        y = dropout(layers.ReLU()(InstanceNorm()(apply_reflected_conv(x, x.shape[-1], 3, conv))))
        x = layers.Add()([x, InstanceNorm()(apply_reflected_conv(y, x.shape[-1], 3, conv))])
    for _ in range(2):
        x = _apply_conv_block(x, x.shape[-1] // 2, stride=2, conv=layers.Conv2DTranspose)
    # With the head's linear map, this makes the standard 7×7 output layer for mean and variance.
    return apply_reflected_conv(x, 2 * image.shape[-1], 7, layers.Conv2D)


def build_anomaly_network(depth: int) -> keras.Model:
    """Maps stacks with `depth` channels to the logit of an anomaly in their centre slice."""
    stacks = keras.Input((None, None, depth))
    logits = layers.Conv2D(1, 1)(apply_patch_unet(stacks, _ANOMALY_WIDTHS))
    return keras.Model(stacks, logits, name="anomaly")


def build_student(recipe: Recipe, channels: int, size: int, context_slices: int = 0) -> keras.Model:
    """A generator of the centre slice without noise, with a third output: epistemic variance."""
    trunk = build_generator("ensemble", recipe, (2 * context_slices + 1) * channels, size, "trunk")
    relus = [layer.output for layer in trunk.layers if isinstance(layer, layers.ReLU)]
    (coarse, fine), (mean, aleatoric) = relus[-2:], trunk.outputs
    if start := context_slices * channels:
        mean, aleatoric = (x[..., start : start + channels] for x in (mean, aleatoric))
    options = {"kernel_initializer": keras.initializers.GlorotUniform(seed=0), "use_bias": False}
    # The noise that reaches the output depends on which ReLUs are active, and on the tanh's slope.
    hidden = layers.Conv2D(16, 1, **options, name="uncertainty_gates")(ops.minimum(4 * fine, 1))
    hidden += layers.Conv2DTranspose(16, 2, 2, **options, name="uncertainty_up")(coarse)
    log_variance = layers.Conv2D(channels, 1, kernel_initializer="zeros", name="uncertainty")(
        ops.relu(hidden)
    )
    epistemic = ops.exp(ops.minimum(ops.cast(log_variance, "float32"), 1)) * ops.square(
        1.05 - mean * mean
    )
    return keras.Model(trunk.input, [mean, aleatoric, epistemic], name="student")


def copy_trunk(teacher: keras.Model, student: keras.Model) -> None:
    """Copies the shared layers' weights, without Flipout's deviations, which come last."""
    sources, targets = (
        [x for x in model.layers if x.weights and not x.name.startswith("uncertainty")]
        for model in (teacher, student)
    )
    for source, target in zip(sources, targets, strict=True):
        target.set_weights(source.get_weights()[: len(target.weights)])
