"""Times training steps of both models at 256×256 against PyTorch. It does not need TensorFlow.

Without a GPU it runs on the CPU at 32×32, which is only a smoke test.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, gaussian_nll_loss

import tfaddle
import tfunc
from speed import torch_models
from speed.timing import print_row, time_interleaved
from tfunc.data.phantoms import draw_brain
from tfunc.recipes import DEFAULT

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, STEPS, LONG_RUN_EPOCHS = (256, 100, 300) if DEVICE == "cuda" else (32, 2, 1)
# Disables the features that the PyTorch loop does not implement.
MINIMAL_RECIPE = replace(
    DEFAULT,
    hop_noise=0,
    gain_noise=0,
    free_gain=0,
    contrast_prior=0,
    beta=0,
    average=0,
    lesion_weight=0,
    max_gradient_norm=None,
)


class TorchAddle(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.codes = torch_models.Backbone(weights=False), nn.Embedding(65, 10)
        self.head, self.shift = nn.Linear(256, 1), nn.Linear(10, 3)

    def forward(self, images: Tensor, raters: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.backbone(images)) + self.shift(self.codes(raters))
        is_above_cut_off = labels[:, None] > torch.arange(3, device=labels.device)
        return binary_cross_entropy_with_logits(logits.float(), is_above_cut_off.float())


class TorchCycleGAN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generators = nn.ModuleList(torch_models.Generator(SIZE) for _ in range(2))
        self.discriminators = nn.ModuleList(torch_models.build_discriminator() for _ in range(2))

    def forward(self, *images: Tensor) -> Tensor:
        reals, loss = [2 * x.permute(0, 3, 1, 2) - 1 for x in images], 0
        for direction, discriminator in enumerate(self.discriminators):
            fake = self.generators[direction](reals[direction])[0]
            mean, variance = self.generators[1 - direction](fake.detach())
            detached_weights = {
                name: weight.detach() for name, weight in discriminator.named_parameters()
            }
            generator_scores = torch.func.functional_call(discriminator, detached_weights, fake)
            real_scores, fake_scores = discriminator(
                torch.cat([reals[1 - direction], fake.detach()])
            ).chunk(2)
            generator_loss = (generator_scores - 1) ** 2
            discriminator_loss = ((real_scores - 1) ** 2 + fake_scores**2) / 2
            cycle_loss = gaussian_nll_loss(mean, reals[direction], variance)
            loss += 5 * cycle_loss + (generator_loss + discriminator_loss).float().mean()
        return loss


def make_torch_loop(
    model: nn.Module, batch: list[np.ndarray], compiled: bool
) -> Callable[[], float]:
    model = model.to(DEVICE).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
    forward = torch.compile(model) if compiled else model

    def run_steps() -> float:
        for _ in range(STEPS):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = forward(*(torch.from_numpy(x).to(DEVICE, non_blocking=True) for x in batch))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return run_steps


def make_keras_loop(model: keras.Model, *batch: object, **options: int) -> Callable[[], object]:
    return lambda: model.fit(
        (batch for _ in itertools.count()),
        steps_per_epoch=STEPS,
        shuffle=False,
        verbose=0,
        **options,
    )


def benchmark_training(data: Path, work: Path) -> None:
    torch.backends.cudnn.benchmark = True
    keras.config.set_dtype_policy("mixed_bfloat16" if DEVICE == "cuda" else "float32")
    rng = np.random.default_rng(0)
    brains = [draw_brain(rng, SIZE) for _ in range(64)]
    t1, t2 = (np.array([brain[name] for brain in brains], "float32") for name in ("t1", "t2"))
    raters, labels = rng.integers(65, size=32), rng.integers(4, size=32)
    addle = tfaddle.Addle(65, 4, (SIZE, SIZE, 1), None)
    gan = tfunc.UncertainCycleGAN(size=SIZE, recipe=MINIMAL_RECIPE)
    for model in (addle, gan):
        model.compile("adam", jit_compile=DEVICE == "cuda")
    cases = {
        "Addle": (
            make_keras_loop(addle, {"image": t1[:32], "rater": raters}, labels, num_examples=2000),
            TorchAddle,
            [t1[:32], raters, labels],
        ),
        "CycleGAN": (
            make_keras_loop(gan, {"source": t1[:4], "target": t2[4:8]}),
            TorchCycleGAN,
            [t1[:4], t2[4:8]],
        ),
    }
    for name, (keras_loop, torch_class, batch) in cases.items():
        functions = {
            f"Keras on {keras.config.backend()}": keras_loop,
            "eager": make_torch_loop(torch_class(), batch, False),
        }
        if DEVICE == "cuda":
            functions["torch.compile"] = make_torch_loop(torch_class(), batch, True)
        print_row(
            f"{STEPS} steps of {name} at {SIZE} px on {DEVICE}", **time_interleaved(functions, 3)
        )

    gan = tfunc.UncertainCycleGAN(size=SIZE)
    gan.compile()
    dataset = tfunc.unpaired(t1[:24], t2[24:48])
    losses = gan.fit(dataset, epochs=LONG_RUN_EPOCHS, verbose=0).history["loss"]
    psnr = tfunc.metrics.psnr(t2[48:], gan.translate(t1[48:]).mean).mean()
    print_row(
        "the default CycleGAN, in that precision",
        finite=bool(np.isfinite(losses).all()),
        psnr=float(psnr),
    )
