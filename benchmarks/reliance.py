"""Measures what `tfunc evaluate` does not, for a run that `translation.py` trained on IXI.

    python benchmarks/reliance.py --data DATA --run WORK/default-dropout-0

Prints one JSON object for each of: a fixed error map as a baseline, the student, synthetic spots,
another site's real lesions, and the interval coverage under random splits of the pairs.
"""

import json
from pathlib import Path
from typing import Any

import click
import ixi
import numpy as np
from scipy import ndimage
from scipy.stats import spearmanr

from tfcommon.runtime import configure
from tfunc import Run, metrics, read_scan
from tfunc.data.spots import SPOT_KINDS, find_spot_sites, insert_spots
from tfunc.evaluation.spot_survival import has_survived


def compute_coverage(translation: Any, t1: np.ndarray, t2: np.ndarray) -> float:
    return np.mean(((translation.lower <= t2) & (t2 <= translation.upper))[t1 > ixi.HEAD_THRESHOLD])


def compare_with_fixed_map(
    model: Any, validation: list[np.ndarray], t1: np.ndarray, t2: np.ndarray
) -> dict:
    fixed_map = np.abs(model.translate(validation[0]).mean - validation[1]).mean(axis=0)
    translation, head_mask = model.translate(t1), t1 > ixi.HEAD_THRESHOLD
    maps = {"total deviation": translation.total, "fixed map": np.broadcast_to(fixed_map, t1.shape)}
    return {
        k: spearmanr(v[head_mask], np.abs(translation.mean - t2)[head_mask])[0]
        for k, v in maps.items()
    }


def evaluate_student(model: Any, t1: np.ndarray, t2: np.ndarray) -> dict:
    sampled, fast = model.translate(t1), model.translate(t1, fast=True)
    reference = model.translate(t1, samples=200, seed=1).epistemic
    head_mask = t1 > ixi.HEAD_THRESHOLD
    return {
        name: {
            "psnr": metrics.psnr(t2, translation.mean).mean(),
            "correlation with 200 samples": np.corrcoef(
                translation.epistemic.ravel(), reference.ravel()
            )[0, 1],
            "the same in the head": np.corrcoef(
                translation.epistemic[head_mask], reference[head_mask]
            )[0, 1],
            "coverage": compute_coverage(translation, t1, t2),
            "flagged": translation.ood.mean(),
        }
        for name, translation in {"20 samples": sampled, "fast": fast}.items()
    }


def measure_spot_survival(model: Any, t1: np.ndarray) -> dict:
    """Inserts one spot per image, so that an OOD flag can be attributed to its kind."""
    rng, baseline, images = np.random.default_rng(0), model.translate(t1).mean, t1[:, None]
    sites = [find_spot_sites(image, image[..., 0] > ixi.HEAD_THRESHOLD) for image in images]
    results = {}
    for kind in SPOT_KINDS:
        copies, spots = zip(
            *(insert_spots(*pair, [kind], rng) for pair in zip(images, sites, strict=True)),
            strict=True,
        )
        translation = model.translate(np.concatenate(copies))
        changes = (translation.mean - baseline)[:, None]
        survives, flagged = np.array(
            [
                (has_survived(spot, changes[index]), translation.ood[index])
                for index, image_spots in enumerate(spots)
                for spot in image_spots
            ]
        ).T
        outcomes = {"survives": survives, "flagged": flagged, "either": survives | flagged}
        name = f"{kind.amplitude:+} over {kind.sigma} px"
        results[name] = {k: v.mean() for k, v in outcomes.items()}
    return results


def evaluate_other_site(model: Any, data: Path) -> dict:
    """Lesions are model-labelled: bright spots of the aligned FLAIR slices, deep in the head."""
    names = sorted(file.name for file in (data / "other_site/t1").iterdir())
    t1, t2, flair = (
        np.concatenate([read_scan(data / directory / name).pixels for name in names])
        for directory in ("other_site/t1", "other_site/t2", "ood/flair")
    )
    translation, head_mask, contrasts = model.translate(t1), t1 > ixi.HEAD_THRESHOLD, []
    for index, flair_slice in enumerate(
        ndimage.zoom(flair[..., 0], (1, 2, 2), order=1, mode="nearest", grid_mode=True)
    ):
        interior_mask = ndimage.binary_erosion(
            ndimage.binary_fill_holes(head_mask[index, ..., 0]), iterations=16
        )
        labels, label_count = ndimage.label(
            interior_mask & (flair_slice > 1.35 * np.median(flair_slice[interior_mask]))
        )
        for lesion in (labels == label for label in range(1, label_count + 1)):
            ring = ndimage.binary_dilation(lesion, iterations=3) & ~lesion
            t2_slices = (t2[index, ..., 0], translation.mean[index, ..., 0])
            if lesion.sum() > 3:
                contrasts.append([x[lesion].mean() - np.median(x[ring]) for x in t2_slices])
    real, translated = np.array([pair for pair in contrasts if pair[0] > 0.05]).T
    patients, refitted_flags = np.array([name.partition("_")[0] for name in names]), []
    for is_patient in (patients == patient for patient in np.unique(patients)):
        model.adapt_guard(t1[~is_patient], patients[~is_patient])
        refitted_flags += list(model.translate(t1[is_patient], fast=True).ood)
    return {
        "flagged": translation.ood.mean(),
        "coverage": compute_coverage(translation, t1, t2),
        "lesions": len(real),
        "with half of their contrast": np.mean(translated >= real / 2),
        "flagged after refitting to the other two patients": np.mean(refitted_flags),
    }


def measure_split_coverage(
    model: Any, validation: list[np.ndarray], test: list[np.ndarray]
) -> dict:
    """Splits all pairs 20 times, to separate one split's variance from the method's bias."""
    t1, t2 = (np.concatenate(splits) for splits in zip(validation, test, strict=True))
    rng, coverages = np.random.default_rng(0), []
    for _ in range(20):
        calibration_rows, test_rows = np.split(rng.permutation(len(t1)), [len(validation[0])])
        model.calibrate(t1[calibration_rows], t2[calibration_rows])
        coverages.append(
            compute_coverage(model.translate(t1[test_rows]), t1[test_rows], t2[test_rows])
        )
    return {"mean coverage": np.mean(coverages), "each": sorted(coverages)}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--run", type=click.Path(exists=True, path_type=Path), required=True)
def main(data: Path, run: Path) -> None:
    configure()
    model = Run(run).model
    validation, (t1, t2) = (
        [ixi.read_slices(data / f"ixi/{split}_{contrast}") for contrast in ("t1", "t2")]
        for split in ("val", "test")
    )
    for result in (
        compare_with_fixed_map(model, validation, t1, t2),
        evaluate_student(model, t1, t2),
        measure_spot_survival(model, t1),
        evaluate_other_site(model, data),
        measure_split_coverage(model, validation, [t1, t2]),
    ):
        click.echo(json.dumps(result, default=float))


if __name__ == "__main__":
    main()
