from contextlib import nullcontext
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from brains import T1, T2, TINY, run_functions_eagerly

import tfunc
from tfcommon.keras_internals import flatten_layers
from tfunc.models.state import get_image_spec
from tfunc.networks import architectures
from tfunc.recipes import DEFAULT, METHODS, PAPER
from tfunc.training import contrast_prior, distillation
from tfunc.training.cycle import Cycle


@pytest.fixture(scope="module")
def untrained_gan():
    return tfunc.UncertainCycleGAN(size=16, recipe=TINY)


@pytest.mark.parametrize(
    ("method", "recipe"),
    [*((method, TINY) for method in METHODS), ("dropout", replace(PAPER, width=2, critic_width=2))],
)
def test_each_method_trains_and_gives_the_same_output_in_any_batch_and_reloaded(
    method, recipe, tmp_path
):
    def compute_cycle_loss():
        # Without training noise, which changes the logged loss by more than a few steps do.
        return float(tf.reduce_mean(gan({"source": T1, "target": T2})[..., 0]))

    # Tracing the training step costs more than a few eager steps. Flipout is traced because it
    # creates TensorFlow Probability layers inside the graph.
    is_traced = method == "flipout"
    gan = tfunc.UncertainCycleGAN(method, size=16, recipe=recipe)
    gan.compile(run_eagerly=not is_traced)
    initial_loss = compute_cycle_loss()
    dataset = tfunc.unpaired(T1[:4], T2[8:11], batch_size=4)
    logs = gan.fit(dataset, epochs=10 if is_traced else 1, verbose=0).history
    assert np.isfinite(logs["loss"]).all() and compute_cycle_loss() < initial_loss
    with nullcontext() if is_traced else run_functions_eagerly():
        translation = gan.translate(T1[:3], samples=4)
    assert (
        translation.aleatoric.min() > 0
        and translation.epistemic.min() >= 0
        and translation.epistemic.mean() > 1e-7
    )
    gan.save(tmp_path / "gan.keras")
    reloaded_gan = keras.saving.load_model(tmp_path / "gan.keras", compile=is_traced)
    with run_functions_eagerly():
        reloaded = reloaded_gan.translate(T1[2:3], samples=4)
    np.testing.assert_allclose(reloaded.mean[0], translation.mean[2], atol=1e-5)
    np.testing.assert_allclose(reloaded.epistemic[0], translation.epistemic[2], atol=1e-6)


def test_one_loss_gives_each_network_only_its_own_gradients():
    noiseless = replace(TINY, network="unet", members=1, hop_noise=0, gain_noise=0, free_gain=0)
    gan = tfunc.UncertainCycleGAN("ensemble", size=16, recipe=noiseless)
    (forward, reverse), (discriminator, _) = (
        gan.members[0].generators,
        gan.members[0].discriminators,
    )
    x, y = 2 * T1[:2] - 1, 2 * T2[:2] - 1
    with tf.GradientTape(persistent=True) as tape:
        joint = gan.compute_loss(y_pred=gan({"source": T1[:2], "target": T2[:2]}, training=True))
        fake = forward(x)[0]
        cycles = [(x, *reverse(fake)), (y, *forward(reverse(y)[0]))]
        cycle = sum(tf.reduce_mean(tfunc.losses.gaussian_nll(*c, TINY.beta)) for c in cycles)
        generator_loss = TINY.cycle_weight * cycle + TINY.adversarial_weight * tf.reduce_mean(
            (discriminator(fake) - 1) ** 2
        )
        discriminator_loss = (
            tf.reduce_mean((discriminator(y) - 1) ** 2) + tf.reduce_mean(discriminator(fake) ** 2)
        ) / 2
    for network, network_loss in [(forward, generator_loss), (discriminator, discriminator_loss)]:
        weight = network.trainable_weights[0].value
        np.testing.assert_allclose(
            tape.gradient(joint, weight), tape.gradient(network_loss, weight), atol=1e-4
        )


def test_fit_weights_the_kl_as_a_likelihood_over_all_training_pixels_does():
    gan = tfunc.UncertainCycleGAN("flipout", recipe=replace(TINY, flipout_prior=1.0))
    gan.compile()
    gan.fit(tfunc.unpaired(T1[:8], T2[:8]), epochs=0, verbose=0)
    flipout_layers = [x for x in flatten_layers(gan) if isinstance(x, tfunc.layers.Conv2DFlipout)]
    weights, stddev = (
        np.concatenate([np.ravel(x.kernel) for x in flipout_layers]),
        TINY.flipout_stddev,
    )
    kl = np.sum((stddev**2 + weights**2 - 1) / 2 - np.log(stddev))
    expected = TINY.cycle_weight * kl / T1[:8].size
    assert float(gan.compute_loss(y_pred=tf.zeros((4, 1, 3)))) == pytest.approx(expected, rel=1e-3)


def test_the_cycle_loss_ignores_only_a_small_gain_error():
    cycle = Cycle("dropout", replace(TINY, network="unet"), 1, 16)

    def compute_cycle_loss(change):
        cycle.generators = [lambda x, training: (change(x + 1) - 1, 0 * x + 1)] * 2
        return float(cycle(T1[:2] - 1, T2[:2] - 1)[0, 0])

    assert compute_cycle_loss(lambda x: 1.1 * x) == pytest.approx(0, abs=1e-8)
    assert (
        compute_cycle_loss(lambda x: 1.5 * x) > 1e-3
        and compute_cycle_loss(lambda x: x + 0.05) > 1e-3
    )


def test_a_random_contrast_is_one_tone_curve_and_only_similar_samples_are_penalized():
    ramp = np.linspace(-1, 1, 9, dtype="float32").reshape(1, 1, 9, 1)
    seed = keras.random.SeedGenerator(0)
    curves = np.array([np.ravel(contrast_prior.randomize_contrast(ramp, seed)) for _ in range(60)])
    np.testing.assert_allclose(curves[:, 1::2], (curves[:, :-1:2] + curves[:, 2::2]) / 2, atol=1e-6)
    assert np.abs(curves).max() <= 1 and 0.5 < np.mean(curves[:, 0] == -1) < 0.9
    penalties = [
        float(contrast_prior.compute_penalty(ramp, ramp + gap, 0.2)) for gap in (0.05, 0.3)
    ]
    assert penalties == pytest.approx([0.15, 0], abs=1e-4)


def test_members_have_their_own_weights_and_discriminators():
    first, second = tfunc.UncertainCycleGAN("ensemble", size=16, recipe=TINY).members
    for a, b in zip(
        [*first.generators, *first.discriminators],
        [*second.generators, *second.discriminators],
        strict=True,
    ):
        assert not np.array_equal(a.get_weights()[0], b.get_weights()[0])


def test_color_odd_sizes_other_resolutions_and_both_directions(rng):
    gan = tfunc.UncertainCycleGAN(channels=3, size=18, recipe=TINY)
    for shape in [(1, 18, 13, 3), (1, 41, 30, 1)]:
        images = rng.random(shape)
        translation = gan.translate(images, samples=2)
        assert (
            translation.mean.shape == translation.epistemic.shape == (*shape[:3], 3)
            and translation.epistemic.min() >= 0
        )
    assert not np.allclose(gan.translate(images, samples=2, reverse=True).mean, translation.mean)


def test_distillation_targets_use_different_samples_in_each_batch(monkeypatch):
    teacher_maps = []
    stacks = T1[:1].repeat(32, axis=0), np.ones((32, 1, 1, 2), "float32")
    monkeypatch.setattr(distillation, "split_images", lambda *_: (stacks, [x[:2] for x in stacks]))
    monkeypatch.setattr(
        distillation, "train_student", lambda _, __, maps, *___: teacher_maps.append(maps(4))
    )
    tfunc.UncertainCycleGAN(size=16, recipe=TINY).distil(T1[:1].repeat(32, axis=0))
    np.testing.assert_allclose(teacher_maps[0][0], teacher_maps[0][15], atol=1e-6)
    assert np.abs(teacher_maps[0][0] - teacher_maps[0][16]).max() > 1e-3


def test_large_images_are_translated_in_smaller_batches(untrained_gan, rng):
    spec = get_image_spec(untrained_gan)
    for side, lengths in [(16, [5]), (512, [2, 2, 1])]:
        assert list(map(len, spec.iterate_batches(rng.random((5, side, side, 1))))) == lengths


def test_the_networks_grow_with_the_image_and_the_papers_are_the_standard_ones():
    counts = [
        architectures.count_downsamplings(replace(DEFAULT, network="unet"), size)
        for size in (32, 64, 128, 256)
    ]
    assert counts == [2, 2, 3, 4]
    # The original CycleGAN's generator and discriminator have 11.4 and 2.8 million weights.
    generator = architectures.build_generator("dropout", PAPER, 3, 256, "generator")
    discriminator = architectures.build_discriminator(PAPER, 3, 256, "discriminator")
    assert round(generator.count_params() / 1e6, 1) == 11.4
    assert round(discriminator.count_params() / 1e6, 1) == 2.8


def test_pairs_stay_aligned_and_add_their_likelihood_to_the_generators_loss(untrained_gan):
    batch = tfunc.unpaired(T1, T2, pairs=(T1[:5], T1[:5] / 2))[1]
    np.testing.assert_allclose(batch["paired_source"] / 2, batch["paired_target"])
    gan = untrained_gan
    x, y = 2 * batch["paired_source"] - 1, 2 * batch["paired_target"] - 1
    forward, reverse = gan.members[0].generators
    nll = sum(
        tfunc.losses.gaussian_nll(*c, TINY.beta) for c in [(y, *forward(x)), (x, *reverse(y))]
    )
    added = gan(batch) - gan({name: batch[name] for name in ("source", "target")})
    expected = np.outer(TINY.paired_weight * np.mean(nll, axis=(1, 2, 3)), [0, 1, 0])
    np.testing.assert_allclose(added[:, 0], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("recipe", [TINY, replace(PAPER, width=2)], ids=["default", "paper"])
def test_a_student_starts_as_its_teacher_without_noise(recipe):
    teacher, student = (
        architectures.build_generator("flipout", recipe, 1, 16, "t"),
        architectures.build_student(recipe, 1, 16),
    )
    architectures.copy_trunk(teacher, student)
    np.testing.assert_allclose(student(T1[:2])[:2], teacher(T1[:2]), atol=1e-5)
