"""Measures OOD detection of synthetic faults, with and without the learned signal.

    python benchmarks/ood_faults.py --data DATA [--dataset brats] [--held-out]

By default the detector is fitted to the training T1 images, and scores the development faults on
the validation images. With --held-out it is fitted to both, as in `tfunc train`, and scores the
held-out faults on the test images. Tune only on the default. No generator is needed.
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from tfcommon.data.preprocessing import Preprocessing
from tfcommon.inference.batching import run_in_batches
from tfcommon.runtime import configure
from tfcommon.types import Array
from tfunc.data.corruptions import CORRUPTIONS, apply_corruption
from tfunc.ood.detector import OODDetector
from tfunc.recipes import FALSE_POSITIVE_RATE

Rng = np.random.Generator
# A fault maps one (side, side) image in [0, 1] to another.
Fault = Callable[[Array, Rng], Array]


def draw_window(image: Array, rng: Rng, radius: float = 0.12) -> Array:
    """A soft disc in the middle of the image, whose `radius` is a fraction of the side."""
    center = rng.uniform(0.35, 0.65, (2, 1, 1))
    distance = np.hypot(*(np.indices(image.shape) / len(image) - center))
    return np.exp(-((distance / radius) ** 4))


def blend_locally(image: Array, replacement: Array, rng: Rng) -> Array:
    return image + draw_window(image, rng) * (replacement - image)


def transform_affinely(image: Array, matrix: Array) -> Array:
    center = (np.array(image.shape) - 1) / 2
    return ndimage.affine_transform(image, matrix, center - matrix @ center)


def jitter_rows(image: Array, rng: Rng) -> Array:
    shifts = rng.choice([-1, 0, 1], len(image), p=[0.05, 0.9, 0.05])
    return np.array([np.roll(row, shift) for row, shift in zip(image, shifts, strict=True)])


def add_seam(image: Array, rng: Rng) -> Array:
    row = int(len(image) * rng.uniform(0.35, 0.65))
    return np.concatenate([image[:row], np.roll(image[row:], len(image) // 32, axis=1)])


def add_gain_step(image: Array, rng: Rng) -> Array:
    return image * np.where(np.arange(len(image)) < len(image) * rng.uniform(0.35, 0.65), 1, 0.85)


def add_motion(image: Array, rng: Rng) -> Array:
    phases = rng.normal(0, 0.15, (len(image), 1))
    phases[np.abs(np.fft.fftfreq(len(image))) < 0.06] = 0
    return np.abs(np.fft.ifft2(np.fft.fft2(image) * np.exp(1j * phases)))


def pixelate_locally(image: Array, rng: Rng) -> Array:
    indices = np.arange(len(image)) // 2 * 2
    return blend_locally(image, image[np.ix_(indices, indices)], rng)


def invert_locally(image: Array, rng: Rng) -> Array:
    return blend_locally(image, 2 * ndimage.gaussian_filter(image, len(image) / 24) - image, rng)


def warp_locally(image: Array, rng: Rng) -> Array:
    field = ndimage.gaussian_filter(rng.normal(size=(2, *image.shape)), (0, *[len(image) / 24] * 2))
    field *= len(image) / 32 / field.std() * draw_window(image, rng, 0.2)
    return ndimage.map_coordinates(image, np.indices(image.shape) + field)


def copy_block(image: Array, rng: Rng) -> Array:
    size, result = len(image) // 5, image.copy()
    source, target = (
        tuple(slice(start, start + size) for start in starts)
        for starts in (len(image) * rng.uniform(0.2, 0.6, (2, 2))).astype(int)
    )
    result[target] = image[source]
    return result


def compress_jpeg(image: Array, rng: Rng) -> Array:
    file = io.BytesIO()
    Image.fromarray(np.round(255 * image).astype(np.uint8)).save(file, "JPEG", quality=50)
    return np.asarray(Image.open(file)) / 255


def truncate_spectrum(image: Array, rng: Rng) -> Array:
    is_kept = np.abs(np.fft.fftfreq(len(image)))[:, None] < 0.35
    return np.abs(np.fft.ifft2(np.fft.fft2(image) * is_kept))


def drop_line(image: Array, rng: Rng) -> Array:
    result = image.copy()
    result[int(len(image) * rng.uniform(0.25, 0.75))] *= 0.5
    return result


def wrap_around(image: Array, rng: Rng) -> Array:
    """Adds the first fifth of the rows, at half intensity, to the last fifth."""
    row_count, result = len(image) // 5, image.copy()
    result[-row_count:] += 0.5 * image[:row_count]
    return result


def add_salt_and_pepper(image: Array, rng: Rng) -> Array:
    return np.where(rng.random(image.shape) < 0.001, rng.integers(2, size=image.shape), image)


def insert_texture(image: Array, rng: Rng) -> Array:
    angle = rng.uniform(0, np.pi)
    phase = np.tensordot([np.cos(angle), np.sin(angle)], np.indices(image.shape), 1)
    return blend_locally(image, image + 0.06 * np.sin(1.5 * phase), rng)


DEVELOPMENT_FAULTS: dict[str, Fault] = {
    "local noise": lambda x, rng: blend_locally(x, rng.normal(x, 0.04), rng),
    "row jitter": jitter_rows,
    "sharpening": lambda x, _: x + 0.5 * (x - ndimage.gaussian_filter(x, 1)),
    "median filter": lambda x, _: (x + ndimage.median_filter(x, 3)) / 2,
    "local pixelation": pixelate_locally,
    "dark region": lambda x, rng: blend_locally(x, 0.7 * x, rng),
    "local inversion": invert_locally,
    "shear": lambda x, _: transform_affinely(x, np.array([[1, 0], [0.08, 1]])),
    "seam": add_seam,
    "gain step": add_gain_step,
    "motion": add_motion,
}
HELD_OUT_FAULTS: dict[str, Fault] = {
    "local elastic warp": warp_locally,
    "copied block": copy_block,
    "JPEG, quality 50": compress_jpeg,
    "posterisation": lambda x, _: np.round(15 * x) / 15,
    "Gibbs ringing": truncate_spectrum,
    "attenuated line": drop_line,
    "wrap-around": wrap_around,
    "rotation by 5°": lambda x, rng: ndimage.rotate(x, rng.choice([-5, 5]), reshape=False),
    "zoom by 5%": lambda x, _: transform_affinely(x, np.eye(2) / 1.05),
    "salt and pepper": add_salt_and_pepper,
    "inserted texture": insert_texture,
    "local blur": lambda x, rng: blend_locally(x, ndimage.gaussian_filter(x, 1.5), rng),
}


def read_scans(directory: Path) -> Iterator[Array]:
    """Yields each file's (slices, height, width, 1) pixels, in [0, 1]."""
    for path in sorted(directory.iterdir()):
        if path.name.endswith(".nii.gz"):
            pixels = np.asarray(nibabel.Nifti1Image.from_filename(path).dataobj).T
        else:
            pixels = np.asarray(Image.open(path).convert("L"))[None]
        yield pixels[..., None].astype(np.float32) / 255


def apply_fault(fault: Fault, images: Array, rng: Rng) -> Array:
    """Rounds to 8 bits like the clean images, so that the bit depth does not reveal the fault."""
    faulty = np.array([fault(image[..., 0], rng) for image in images]).clip(0, 1)
    return np.round(255 * faulty[..., None]).astype(np.float32) / 255


def iterate_ood_sets(data: Path, clean: Array, is_held_out: bool) -> Iterator[tuple[str, Array]]:
    rng = np.random.default_rng(0)
    for name, fault in (HELD_OUT_FAULTS if is_held_out else DEVELOPMENT_FAULTS).items():
        yield name, apply_fault(fault, clean, rng)
    for name in CORRUPTIONS:
        corrupt = partial(apply_corruption, name, rng=rng)
        yield f"built-in {name}", np.concatenate([corrupt(image[None]) for image in clean])
    if is_held_out:
        preprocess = Preprocessing(*clean.shape[1:])
        for name in ("ct", "flair", "photos"):
            yield name, np.concatenate([preprocess(x) for x in read_scans(data / "ood" / name)])


@click.command(help=__doc__)
@click.option("--data", type=click.Path(path_type=Path), required=True)
@click.option("--dataset", type=click.Choice(["ixi", "brats"]), default="ixi", show_default=True)
@click.option("--held-out", is_flag=True)
def main(data: Path, dataset: str, held_out: bool) -> None:
    configure()
    *fit_splits, scored_split = ("train", "val", "test") if held_out else ("train", "val")
    scans = [scan for split in fit_splits for scan in read_scans(data / dataset / f"{split}_t1")]
    subjects = np.arange(len(scans)).repeat([len(scan) for scan in scans])
    # Every fourth slice, since neighbouring slices are near duplicates.
    clean = np.concatenate([x[::4] for x in read_scans(data / dataset / f"{scored_split}_t1")])
    detectors = [OODDetector(clean.shape[1:], is_learned) for is_learned in (False, True)]
    for detector in detectors:
        detector.adapt(np.concatenate(scans), subjects, FALSE_POSITIVE_RATE)

    def compute_scores(images: Array) -> list[Array]:
        batches = np.array_split(images, -(-len(images) // 64))
        return [run_in_batches(detector, batches).max(axis=1) for detector in detectors]

    def format_rates(scores: list[Array]) -> str:
        return " | ".join(f"{np.mean(values > 1):.1%}" for values in scores)

    clean_scores = compute_scores(clean)
    click.echo("| Set | AUROC, 8 signals | AUROC, 9 | Flagged, 8 | Flagged, 9 |")
    click.echo("| --- " * 5 + "|")
    click.echo(f"| in-distribution | | | {format_rates(clean_scores)} |")
    for name, images in iterate_ood_sets(data, clean, held_out):
        scores, labels = compute_scores(images), np.repeat([0, 1], [len(clean), len(images)])
        areas = " | ".join(
            f"{roc_auc_score(labels, np.concatenate(pair)):.3f}"
            for pair in zip(clean_scores, scores, strict=True)
        )
        click.echo(f"| {name} | {areas} | {format_rates(scores)} |")


if __name__ == "__main__":
    main()
