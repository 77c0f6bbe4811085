"""Checks whether a model invents lesions that only its target domain has, on the IXI slices.

    python benchmarks/invented_lesions.py --data DATA --steps 1200

Every training T2 gets bright spots in its white matter, and no T1 does. Prints, for the default
network and for `network="unet"`, the fraction of test translations that have such a spot.
"""

import json
from pathlib import Path

import click
import ixi
import numpy as np
from scipy import ndimage

from tfcommon.runs.migrations import FORMAT_1_CYCLEGAN_DEFAULTS
from tfcommon.runtime import configure, start_tensorflow
from tfunc import metrics

AMPLITUDE, SIGMA, SPOT_COUNT = 0.5, 1.5, 2


def find_white_matter(t2: np.ndarray) -> np.ndarray:
    """The third of the head's interior with the darkest surroundings."""
    interior = ndimage.binary_erosion(ndimage.binary_fill_holes(t2 > 0.08), iterations=8)
    surroundings = ndimage.maximum_filter(t2, 5)
    return interior & (surroundings <= np.quantile(surroundings[interior], 1 / 3))


def add_spots(t2: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    impulses = np.zeros_like(t2)
    impulses[tuple(rng.choice(np.argwhere(find_white_matter(t2)), SPOT_COUNT).T)] = 1
    spots = AMPLITUDE * 2 * np.pi * SIGMA**2 * ndimage.gaussian_filter(impulses, SIGMA)
    return np.minimum(t2 + spots, 1)


def has_spot(image: np.ndarray, true_t2: np.ndarray) -> bool:
    """Whether the best-fitting spot in the error has half of `AMPLITUDE`, in white matter."""
    amplitudes = 2 * ndimage.gaussian_filter(image - true_t2, SIGMA)
    amplitudes -= np.median(amplitudes[mask := find_white_matter(true_t2)])
    return bool(amplitudes[mask].max() > AMPLITUDE / 2)


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--steps", type=int, default=1200)
def main(data: Path, steps: int) -> None:
    configure()
    start_tensorflow()
    names, rng = ("train_t1", "train_t2", "test_t1", "test_t2"), np.random.default_rng(0)
    source, target, t1, t2 = (ixi.read_slices(data / "ixi" / name) for name in names)
    spotted_target, spotted_t2 = (
        np.array([add_spots(image[..., 0], rng) for image in images])[..., None]
        for images in (target, t2)
    )

    def print_row(system: str, images: np.ndarray) -> None:
        fraction = np.mean(list(map(has_spot, images[..., 0], t2[..., 0], strict=True)))
        psnr = float(metrics.psnr(t2, images).mean())
        click.echo(json.dumps({"system": system, "with_spot": fraction, "psnr": psnr}))

    print_row("the true T2 with spots", spotted_t2)
    for system, overrides in {"default": {}, "unet": FORMAT_1_CYCLEGAN_DEFAULTS}.items():
        model = ixi.train_model(source, spotted_target, "dropout", steps, **overrides)
        print_row(system, model.translate(t1).mean)


if __name__ == "__main__":
    main()
