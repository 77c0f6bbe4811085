"""Trains a run from two directories of images or from aligned pairs, and exports it."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from tfcommon.data.loader import DEFAULT_FILES, FileOptions, ImageLoader
from tfcommon.distribute.context import create_context
from tfcommon.errors import InputError, TrainingError, format_count
from tfcommon.progress import SILENT, Progress
from tfcommon.runs.directory import RunDirectory
from tfcommon.runs.job import Job
from tfcommon.runs.migrations import FORMAT_1_CYCLEGAN_DEFAULTS, has_format_1_cyclegan_settings
from tfcommon.runs.publishing import publish_commit
from tfcommon.training.checkpoint import Checkpoint
from tfcommon.training.preflight import require_safe_outputs
from tfcommon.training.session import open_session
from tfunc.data.patches import PatchSampler
from tfunc.io.domains import load_domains
from tfunc.io.scan_lists import PairLocations, ScanLocation
from tfunc.models.record import CycleGanSetup, read_record
from tfunc.models.run import Run
from tfunc.recipes import (
    DEFAULT,
    FALSE_POSITIVE_RATE,
    PAIRED,
    Recipe,
    replace_defaults,
    validate_false_positive_rate,
)
from tfunc.reports.run_report import PROGRESS_IMAGE_NAME
from tfunc.workflow.evaluation import write_initial_report
from tfunc.workflow.refitting import calibrate_run


@dataclass(frozen=True)
class TrainingResult:
    run: str
    saved_model: str | None
    counts: dict[str, int]
    epochs: int
    best_epoch: int
    validation_psnr: float | None
    fitted: dict[str, Any]
    member: int | None = None


def train(
    source: ScanLocation | None,
    target: ScanLocation | None,
    job: Job,
    recipe: Recipe = DEFAULT,
    method: str = "dropout",
    validation: PairLocations | None = None,
    files: FileOptions = DEFAULT_FILES,
    progress: Progress = SILENT,
    member: int | None = None,
    paired: PairLocations | None = None,
    false_alarms: float = FALSE_POSITIVE_RATE,
    show_images: bool = False,
) -> TrainingResult | None:
    """Trains a CycleGAN, fits its OOD detectors and students, writes the report and exports.

    Args:
        source: A directory of source-domain images, volumes or DICOM series. For fully paired
            data it and `target` are None, and the two sides of `paired` are the domains.
        target: A directory of the target domain. It need not be paired with `source`.
        job: The output paths, budget and devices.
        recipe: The hyperparameters. `job` overrides some of them. For fully paired data, those that
            have their default value take that of `recipes.PAIRED`.
        method: `"dropout"`, `"dropconnect"`, `"flipout"` or `"ensemble"`.
        validation: Aligned pairs, which select the epoch to keep and calibrate the intervals: two
            directories, or the result of `find_pairs`. For fully paired data, it defaults to about
            15% of the subjects.
        files: The options for reading files.
        progress: Receives progress updates and notes.
        member: Trains only this member of an ensemble, counted from 1, for `join`.
        paired: Aligned pairs to train on, in either form of `validation`.
        false_alarms: The false-positive rate of the OOD detectors.
        show_images: Whether to write `progress.png`, and to show patients' images in the report.

    Returns:
        The run's paths, image counts and fit summaries, or None on every worker but the chief.

    Raises:
        TrainingError: If no epoch passes the self-check. The run is saved, but not exported.
    """
    if member is not None:
        if method != "ensemble" or member < 1:
            raise InputError("--member counts from 1, and needs --method ensemble.")
        recipe = replace(recipe, members=1)
    validate_false_positive_rate(false_alarms)
    directory = RunDirectory(job.out)
    require_safe_outputs(job)
    if job.resume and _is_format_1_run(directory):
        recipe = replace_defaults(recipe, FORMAT_1_CYCLEGAN_DEFAULTS)
    loader = ImageLoader(files, progress, use_cache=True)
    data = load_domains(source, target, validation, paired, job.override_recipe(recipe), loader)
    if data.is_fully_paired and recipe.is_local:
        recipe = replace_defaults(recipe, asdict(PAIRED))
    recipe = job.override_recipe(recipe)
    counts, preprocessing = data.counts, data.preprocessing
    hint = f" Watch {job.out / PROGRESS_IMAGE_NAME}." if show_images else ""
    progress.note(
        f"Training on {counts['source']:,} source and "
        f"{format_count(counts['target'], 'target image')} of "
        f"{preprocessing.height}×{preprocessing.width}.{hint}"
    )

    context = create_context(job, recipe.batch_size, progress)
    from tfunc.workflow.fitting import fit_model

    recipe = replace(recipe, batch_size=context.batch_size)
    setup: CycleGanSetup = {
        "kind": Run.kind,
        "method": method,
        "member": member,
        "seed": job.seed,
        "settings": {**asdict(recipe), **job.budget, "false_alarms": false_alarms},
        "data_fingerprint": data.fingerprint,
        "preprocessing": asdict(preprocessing),
        "counts": counts,
    }
    if context_slices := data.get_context_slices(recipe):
        setup["context_slices"] = context_slices
    with open_session(job, context, setup, progress) as session:
        model = None
        if not session.is_done:
            model = fit_model(data, method, recipe, member, false_alarms, session, show_images)
        if not context.cluster.is_chief:
            return None
        saved_model = None
        if not member:
            run = Run(job.out)
            if model:
                # Reuses the in-memory model, whose graphs are already traced.
                run.model = model
            # A finished run keeps its calibration, even one that `calibrate` has since dropped.
            if data.held_out_scans and "calibrated_on" not in run.record:
                calibrate_run(run, *data.held_out_scans, files, progress)

            def write_missing_report() -> None:
                if not (session.is_done and (job.out / "report.html").exists()):
                    inputs, targets = data.held_out_scans or (data.source_scans, None)
                    write_initial_report(
                        run, inputs, targets, files, progress, show_images=show_images
                    )

            saved_model = publish_commit(run, write_missing_report, job.export_to, progress)
        record = read_record(directory)
    if failure := record.get("self_check_failure"):
        patch_count = PatchSampler(recipe.training_patch_size).count_patches(preprocessing.shape)
        advice = _suggest_retraining(
            job, recipe, patch_count * max(counts["source"], counts["target"])
        )
        if not member:
            advice += f" To export it regardless, run `tfunc export {job.out}`."
        raise TrainingError(f"{failure} {job.out} is saved, but not exported. {advice}")
    return TrainingResult(
        str(job.out),
        saved_model,
        counts,
        epochs=record["epochs"],
        best_epoch=record["best_epoch"],
        validation_psnr=record["validation_psnr"],
        fitted=record["fitted"],
        member=member,
    )


def _is_format_1_run(directory: RunDirectory) -> bool:
    """Whether the run that `directory` holds, finished or not, was started with format 1."""
    if (path := directory.checkpoint_file).exists():
        setup = Checkpoint.from_bytes(path.read_bytes(), path).metadata["setup"]
    elif directory.find_record_file():
        setup = read_record(directory)
    else:
        return False
    return has_format_1_cyclegan_settings(setup["settings"])


def _suggest_retraining(job: Job, recipe: Recipe, example_count: int) -> str:
    directory = RunDirectory(job.out)
    if not directory.checkpoint_file.exists():
        return "Train again with --overwrite, and a lower --learning-rate or another --seed."
    history, budget_options = directory.read_history(), []
    if job.epochs or not job.minutes:
        default_epochs = math.ceil(recipe.steps * recipe.batch_size / example_count)
        epochs = max(2 * (job.epochs or len(history["epoch"])), default_epochs)
        budget_options.append(f"--epochs {epochs}")
    if job.minutes:
        # The first step traces the graph, which may alone have exceeded `job.minutes`.
        minutes = math.ceil(4 * max(job.minutes, history["seconds"][-1] / 60))
        budget_options.append(f"--minutes {minutes}")
    return (
        "To train for longer from its checkpoint, repeat the command with "
        f"`--resume {' '.join(budget_options)}`."
    )
