"""Repeats the paper's Table 1 with crowd-kit's layers, and checks OOD flags and rater biases.

    python benchmarks/study.py --data DATA --work WORK [knee] [skin] [liver] [ood] [bias]

Runs and predictions that already exist in WORK are reused.
"""

import json
import pickle
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np
from scipy.stats import spearmanr

from tfaddle import Run, demo, workflow
from tfaddle.data.phantoms import write_phantoms
from tfaddle.evaluation.scoring import ROW_RATER, ScoredPredictions
from tfaddle.recipes import METHODS, MIN_RATING_COUNT
from tfaddle.workflow import comparison
from tfaddle.workflow.comparison import System
from tfaddle_cli.addle.formatting import format_comparison
from tfcommon.runtime import configure

TEST_TABLES = {"knee": "gold_test.csv", "skin": "ratings_test.csv"}
PARTS = (*TEST_TABLES, "liver", "ood", "bias")


def load_or_train_run(directory: Path, work: Path, method: str) -> Run:
    job = workflow.Job(work / f"{directory.name}-{method}-0", work / "savedmodels", resume=True)
    if not (job.out / "run.json").exists():
        gold = directory / "gold_select.csv" if directory.name == "knee" else None
        workflow.train(
            directory / "ratings.csv", directory / "images", job, method=method, gold=gold
        )
    return Run(job.out)


def score_crowd_kit(
    directory: Path, work: Path, layer: str, reference: ScoredPredictions
) -> list[System]:
    if not (file := work / f"{directory.name}-{layer}.npz").exists():
        options = ["--data", directory, "--test", TEST_TABLES[directory.name], "--layer", layer]
        script = Path(__file__).with_name("crowd.py")
        subprocess.run([sys.executable, script, *options, "--out", file], check=True)
    saved, ratings = dict(np.load(file)), reference.predictions.ratings
    image_indices = np.searchsorted(saved["files"], [rating.file for rating in ratings])
    by_rater = saved["by_rater"][image_indices]
    if reference.is_gold:
        predictions = {"classifier": saved["latent"][image_indices], "mean": by_rater.mean(axis=1)}
    else:
        rater_indices = [saved["raters"].tolist().index(rating.rater) for rating in ratings]
        predictions = {ROW_RATER: by_rater[np.arange(len(by_rater)), rater_indices]}
    return [
        System(
            layer,
            int(saved["size"]),
            ScoredPredictions(name, replace(reference.predictions, outputs=probabilities)),
        )
        for name, probabilities in predictions.items()
    ]


def score_method(directory: Path, work: Path, method: str) -> list[System]:
    """Caches the predictions, which are slow with a network per rater or with five folds."""
    if not (file := work / f"{directory.name}-{method}.pickle").exists():
        runs = [load_or_train_run(directory, work, method)] if method in METHODS else []
        test_paths = directory / TEST_TABLES[directory.name], directory / "images"
        systems, _ = comparison.score_systems(
            runs, *test_paths, None if runs else workflow.Job(work)
        )
        file.write_bytes(pickle.dumps(systems))
    return pickle.loads(file.read_bytes())


def compare_systems(directory: Path, work: Path) -> comparison.ComparisonResult:
    methods = [*METHODS, "gold-only"] if directory.name == "knee" else METHODS
    systems = [system for method in methods for system in score_method(directory, work, method)]
    for layer in ("crowd-layer", "conal"):
        systems += score_crowd_kit(directory, work, layer, systems[0].scored)
    return comparison.write_comparison(
        systems, load_or_train_run(directory, work, "addle").grades, work / directory.name
    )


def measure_ood_rates(data: Path, work: Path) -> dict[str, float]:
    run, knee = load_or_train_run(data / "knee", work, "addle"), data / "knee"
    sets = {
        "knee": knee / TEST_TABLES["knee"],
        "skin": data / "skin/images",
        "photos": data / "ood/photos",
    }
    results = {
        name: workflow.predict(run, [path], work / f"ood-{name}.csv", images=knee / "images")
        for name, path in sets.items()
    }
    return {name: result.ood / result.images for name, result in results.items()}


def measure_bias_correlation(work: Path) -> dict[str, float]:
    run = Run(demo.run_demo(work / "demo").run)
    true_biases = write_phantoms(work / "demo/data").rater_bias
    raters = workflow.study_raters(run, out=work / "demo/raters").raters
    eligible_raters = [row for row in raters if row["ratings"] >= MIN_RATING_COUNT]
    correlation = spearmanr(
        [(row["strictness"], true_biases[row["rater"]]) for row in eligible_raters]
    )
    return {"readers": len(eligible_raters), "rank correlation": correlation.statistic}


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
def main(data: Path, work: Path, parts: tuple[str, ...]) -> None:
    configure()
    for part in parts or PARTS:
        directory = data / part
        if part == "ood":
            click.echo(json.dumps(measure_ood_rates(data, work)))
            continue
        if part == "bias":
            click.echo(json.dumps(measure_bias_correlation(work)))
            continue
        if part == "liver":
            # The patches are 28 pixels wide.
            job = workflow.Job(work / part, size=64)
            result = workflow.compare(
                [], directory / "gold.csv", directory / "images", job.out, job
            )
        else:
            result = compare_systems(directory, work)
        (work / f"{part}.json").write_text(json.dumps(asdict(result)))
        click.echo(format_comparison(result))


if __name__ == "__main__":
    main()
