"""Trains `tfunc` on the BraTS volumes, and measures what its translations keep of lesions.

    python benchmarks/lesions.py --data DATA --work WORK --seed 0 --minutes 20

Prints one JSON object for each seed, with the baselines that need no network. An existing run is
evaluated without training. Unlike in `tfunc evaluate`, the brain is where the T1 is above 0, and
the true T2 is its stored values divided by 255, without the reader's intensity window.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import nibabel
import numpy as np

from tfaddle_cli.console import open_progress, print_result
from tfcommon.data.loader import ImageLoader
from tfcommon.progress import Progress
from tfcommon.runtime import configure
from tfunc import Run, workflow
from tfunc.data.masks import match_masks
from tfunc.evaluation.measurement import MeasurementOptions, measure_cases
from tfunc.evaluation.summary import summarize_measurements
from tfunc.io.pairs import Case, CaseReader
from tfunc.recipes import LEVEL, SAMPLES


def train_run(brats: Path, job: workflow.Job, paired: bool, progress: Progress) -> None:
    domains = brats / "train_t1", brats / ("train_t1_pairs" if paired else "train_t2")
    workflow.train(
        *domains,
        job,
        validation=(brats / "val_t1", brats / "val_t2"),
        paired=domains if paired else None,
        progress=progress,
    )


def iterate_cases(reader: CaseReader, target_directory: Path) -> Iterator[Case]:
    for case in reader.iterate_cases("Translating"):
        voxels = nibabel.load(target_directory / f"{case.loaded.source.name}.nii.gz").get_fdata()
        target = case.loaded.scan.grid.to_slices(voxels[..., None] / 255)
        yield replace(case, target=target.astype(np.float32))


def evaluate_run(
    run: Run, brats: Path, split: str, sampling: workflow.Draws, progress: Progress
) -> dict[str, Any]:
    t1, t2, masks = (brats / f"{split}_{name}" for name in ("t1", "t2", "mask"))
    run.validate_sampling(sampling, progress)
    reader = CaseReader(run, t1, t2, loader := ImageLoader(progress=progress))
    options = MeasurementOptions(
        match_masks(reader.sources, masks), insert_spots=True, foreground_threshold=0
    )
    measurements = measure_cases(run, iterate_cases(reader, t2), len(reader), sampling, options)
    loader.report_failures()
    is_calibrated = bool(run.get_fit_summary("intervals"))
    result = summarize_measurements(measurements, {}, {}, is_calibrated).result
    (brain,) = (coverage for coverage in result.coverage if coverage.level == LEVEL)
    return {
        "volumes": result.images,
        "scan_psnr": result.scan_psnr,
        "correlation": result.correlation,
        "lesion_retention": result.lesions.retention,
        "baselines": result.scan_baselines,
        "spots": [asdict(spots) for spots in result.spots],
        "calibrated": is_calibrated,
        "brain": asdict(brain),
        "tumours": asdict(result.lesions),
        "flagged": result.flagged,
        "intervals": {name: result.intervals[name] for name in ("scan_psnr", "correlation")},
    }


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--seed", "seeds", type=int, multiple=True, default=[0])
@click.option("--minutes", type=float, default=20, show_default=True, help="The time budget.")
@click.option("--paired", is_flag=True)
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@click.option("--samples", type=int, default=SAMPLES)
def main(
    data: Path, work: Path, seeds: list[int], minutes: float, paired: bool, split: str, samples: int
) -> None:
    configure()
    brats, mode = data / "brats", "paired" if paired else "unpaired"
    for seed in seeds:
        path = work / f"brats-{mode}-{minutes:g}min-{seed}"
        with open_progress() as progress:
            if not (path / "run.json").exists():
                job = workflow.Job(path, export_to=None, overwrite=True, seed=seed, minutes=minutes)
                train_run(brats, job, paired, progress)
            result = evaluate_run(Run(path), brats, split, workflow.Draws(samples), progress)
        print_result({"run": str(path), "split": split, **result}, True, json.dumps)


if __name__ == "__main__":
    main()
