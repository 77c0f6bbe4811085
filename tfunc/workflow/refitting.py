"""Fits a trained model's auxiliary components: OOD detector, intervals and student."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfcommon.data.decoding import decode_into_cache
from tfcommon.data.loader import DEFAULT_FILES, FileOptions, ImageLoader
from tfcommon.data.splits import find_placeholders
from tfcommon.errors import InputError, format_count
from tfcommon.io.scan import Source, select_even_indices
from tfcommon.progress import SILENT, Progress
from tfcommon.runs.fingerprint import DataFingerprint
from tfcommon.runs.job import EXPORT_ROOT
from tfcommon.runs.publishing import publish_commit
from tfunc.inference.results import get_component_name
from tfunc.io import domain_checks
from tfunc.io.domain import Domain, load_domain
from tfunc.io.identities import collect_pair_identities, group_by_subject
from tfunc.io.pairs import CaseReader
from tfunc.io.scan_lists import ScanLocation, list_pairs, list_scans, skip_alignment_check
from tfunc.models.run import Run, batch_by_shape, join_images
from tfunc.recipes import STUDENT_STEPS, validate_false_positive_rate
from tfunc.uncertainty.calibration_data import CALIBRATION_PIXEL_COUNT
from tfunc.workflow.evaluation import write_initial_report

_CALIBRATION_FRAME_RANGE = 40, 256
_MAX_CALIBRATION_PIXELS = 1 << 21
_MIN_MEAN_IMAGE_SUBJECTS = 5


@dataclass(frozen=True)
class RefitResult:
    """`fitted` holds the fit summary of each refitted component, by component name."""

    fitted: dict[str, Any]
    saved_model: str | None


def calibrate(
    run: Run,
    source: ScanLocation,
    target: ScanLocation | None = None,
    reverse: bool = False,
    false_alarms: float | None = None,
    export_to: Path | None = EXPORT_ROOT,
    allow_seen: bool = False,
    files: FileOptions = DEFAULT_FILES,
    progress: Progress = SILENT,
    show_images: bool = False,
    force: bool = False,
) -> RefitResult:
    """Calibrates variances and intervals on aligned pairs or, without `target`, the OOD detector.

    The intervals are valid only for inputs that the OOD detector accepts, so both must belong to
    one site. Pairs that the detector flags therefore refit it too, and flagged images without
    targets remove the intervals.

    Args:
        run: The run to update.
        source: A directory of in-distribution input images.
        target: A directory of aligned targets, matched by file name. The two lists that
            `find_pairs` returns can replace `source` and `target`.
        reverse: Whether `source` is of the target domain, and `target` of the source domain.
        false_alarms: Refits the OOD detector for this false-positive rate. None keeps the rate.
        export_to: The root directory of the SavedModels, or None to skip the export.
        allow_seen: Whether to accept pairs that the run was trained on.
        files: The options for reading files.
        progress: Receives progress updates and notes.
        show_images: Whether the report shows patients' images.
        force: Whether to accept images that look like the opposite domain or another modality.

    Returns:
        The fit summaries of the new components, and the path of the SavedModel.
    """
    if false_alarms is not None:
        validate_false_positive_rate(false_alarms)
    with run.lock_for_update(export_to):
        directories = {reverse: source} | ({not reverse: target} if target else {})
        domains = {
            is_reverse: _load_in_distribution(run, directory, files, progress)
            for is_reverse, directory in directories.items()
        }
        if target:
            digests = (domain.digests for domain in domains.values())
            domain_checks.require_distinct_images((source, target), *digests)
        if not force:
            for is_reverse, domain in domains.items():
                domain_checks.require_domain(
                    run, directories[is_reverse], domain.frames, is_reverse
                )
        fitted: dict[str, Any] = {}
        if target:
            fitted |= _fit_intervals(
                run, directories[False], directories[True], allow_seen, files, progress
            )
        for is_reverse, domain in domains.items():
            fitted |= _adapt_to_site(
                run,
                directories[is_reverse],
                domain,
                is_reverse,
                bool(target),
                false_alarms,
                progress,
            )
        _commit_components(run, fitted)
        if target:
            source, target = skip_alignment_check(list_pairs(source, target, ImageLoader(files)))
        write_report = partial(
            write_initial_report, run, source, target, files, progress, reverse, show_images
        )
        return RefitResult(fitted, publish_commit(run, write_report, export_to, progress))


def _adapt_to_site(
    run: Run,
    directory: ScanLocation,
    domain: Domain,
    reverse: bool,
    has_targets: bool,
    false_positive_rate: float | None,
    progress: Progress,
) -> dict[str, Any]:
    """Refits one direction's OOD detector if needed, and drops another site's intervals."""
    ood_rate = domain_checks.compute_ood_rate(run, domain.frames, reverse)
    if is_new_site := ood_rate > domain_checks.MAX_IN_DISTRIBUTION_OOD_RATE:
        progress.note(
            f"The OOD detector flagged {ood_rate:.0%} of {directory}, and is refitted to that site."
        )
    if is_new_site and not has_targets and run.get_fit_summary("intervals", reverse):
        run.model.fitted -= {
            get_component_name("intervals", reverse, fast) for fast in (False, True)
        }
        progress.note("The old site's intervals are dropped. Calibrate on pairs for new ones.")
    if has_targets and not is_new_site and false_positive_rate is None:
        return {}
    if false_positive_rate is None:
        false_positive_rate = run.get_fit_summary("guard", reverse)["false_alarms"]
    return fit_ood_detector(run.model, [domain], reverse, false_positive_rate, progress)


def calibrate_run(
    run: Run, source: ScanLocation, target: ScanLocation, files: FileOptions, progress: Progress
) -> None:
    """Calibrates on the validation pairs. If they are too few, only reports a note."""
    try:
        _commit_components(run, _fit_intervals(run, source, target, True, files, progress))
    except InputError as error:
        progress.note(f"The run is not calibrated. {error}")


def distil(
    run: Run,
    source: Path,
    steps: int = STUDENT_STEPS,
    reverse: bool = False,
    export_to: Path | None = EXPORT_ROOT,
    files: FileOptions = DEFAULT_FILES,
    progress: Progress = SILENT,
    show_images: bool = False,
    force: bool = False,
) -> RefitResult:
    """Trains a new student network, which `--fast` uses, for one direction.

    Args:
        run: The run to update.
        source: A directory of that direction's input images.
        steps: The number of training steps.
        reverse: Whether the direction is target to source.
        export_to: The root directory of the SavedModels, or None to skip the export.
        files: The options for reading files.
        progress: Receives progress updates and notes.
        show_images: Whether the report shows patients' images.
        force: Whether to accept images that look like the opposite domain or another modality.

    Returns:
        The fit summaries of the new components, and the path of the SavedModel.
    """
    with run.lock_for_update(export_to):
        domain = _load_in_distribution(run, source, files, progress)
        if not force:
            domain_checks.require_domain(run, source, domain.frames, reverse)
        fitted = fit_student(run.model, domain, reverse, steps, progress)
        if run.get_fit_summary("intervals", reverse):
            progress.note("--fast has no intervals until you run `tfunc calibrate` again.")
        _commit_components(run, fitted)
        write_report = partial(
            write_initial_report, run, source, None, files, progress, reverse, show_images
        )
        return RefitResult(fitted, publish_commit(run, write_report, export_to, progress))


def fit_ood_detector(
    model: Any,
    domains: Sequence[Domain],
    reverse: bool,
    false_positive_rate: float,
    progress: Progress,
) -> dict[str, Any]:
    """Fits one direction's detector to in-distribution `domains`, which must share no subject."""
    image_count = sum(len(domain.frames) for domain in domains)
    frames, subjects_by_domain = [], []
    for index, domain in enumerate(domains):
        rows = select_even_indices(
            len(domain.frames),
            math.ceil(model.max_ood_detector_images * len(domain.frames) / image_count),
        )
        frames.append(domain.frames[rows])
        subjects_by_domain.append(domain.subjects[rows] * len(domains) + index)
    subject_ids = np.concatenate(subjects_by_domain)
    component_name = get_component_name("guard", reverse)
    # The first fit also stores the mean image.
    is_first_fit = component_name not in model.fitted
    model.adapt_guard(np.concatenate(frames), subject_ids, reverse, false_positive_rate)
    max_subject_frames = np.bincount(subject_ids).max()
    if is_first_fit and _MIN_MEAN_IMAGE_SUBJECTS * max_subject_frames > len(subject_ids):
        _blur_mean_image(model.directions[reverse].mean_image)
        progress.note(
            f"The mean {domain_checks.DOMAIN_NAMES[reverse]} image would show a patient, so it is "
            "stored blurred. That weakens the baselines of `tfunc evaluate`."
        )
    if image_count + 1 < 1 / false_positive_rate:
        progress.note(
            f"With {format_count(image_count, 'image')} to fit the OOD detector to, expect a "
            f"false-positive rate of about {1 / (image_count + 1):.0%}, not "
            f"{false_positive_rate:.0%}."
        )
    summary = {
        "images": image_count,
        "subjects": sum(len(set(domain.subjects)) for domain in domains),
        "false_alarms": false_positive_rate,
    }
    return {component_name: summary}


def _blur_mean_image(variable: Any) -> None:
    """Keeps only the means of 8×8 blocks: unlike a convolution, that cannot be inverted."""
    from scipy import ndimage

    height, width, channels = variable.shape
    block_indices = np.ix_(np.arange(height) * 8 // height, np.arange(width) * 8 // width)
    labels = np.arange(64 * channels).reshape(8, 8, channels)[block_indices]
    variable.assign(ndimage.mean(variable.numpy(), labels, labels).astype(np.float32))


def fit_anomaly_network(
    model: Any, domain: Domain, reverse: bool, steps: int, progress: Progress
) -> dict[str, Any]:
    model.adapt_anomaly(domain.volumes, steps, reverse, progress)
    return {get_component_name("anomaly", reverse): {"steps": steps}}


def fit_student(
    model: Any, domain: Domain, reverse: bool, steps: int, progress: Progress
) -> dict[str, Any]:
    agreement = model.distil(domain.volumes, steps, reverse, progress)
    return {get_component_name("student", reverse): asdict(agreement)}


def _fit_intervals(
    run: Run,
    source: ScanLocation,
    target: ScanLocation,
    allow_seen: bool,
    files: FileOptions,
    progress: Progress,
) -> dict[str, Any]:
    """Fits the intervals of both directions, for the sampled model and for each student."""
    frame_pixels = math.prod(run.preprocessing.shape[:2])
    max_frames = int(np.clip(_MAX_CALIBRATION_PIXELS // frame_pixels, *_CALIBRATION_FRAME_RANGE))
    cases = CaseReader(run, source, target, loader := ImageLoader(files, progress), max_frames)
    calibration_data, metadata = defaultdict(list), []
    sources: list[Source] = []
    for batch in batch_by_shape(
        cases.iterate_cases("Calibrating", allow_seen), lambda case: case.loaded
    ):
        sides = [
            join_images([case.loaded for case in batch]),
            join_images([case.get_target_scan() for case in batch]),
        ]
        scan_indices = len(sources) + np.arange(len(batch)).repeat(len(sides[0]) // len(batch))
        sources += [case.loaded.source for case in batch]
        metadata += [case.metadata for case in batch]
        scaled_size, pixel_count = (
            batch[0].loaded.size,
            CALIBRATION_PIXEL_COUNT * len(batch) // len(cases),
        )
        for reverse in (False, True):
            for fast in run.model.list_fast_values(reverse):
                part = run.model.collect_calibration_data(
                    sides[reverse],
                    sides[not reverse],
                    scan_indices,
                    reverse,
                    fast,
                    scaled_size,
                    pixel_count,
                )
                calibration_data[reverse, fast].append(part)
    loader.report_failures()
    if not sources:
        raise InputError(f"No pair of {source} and {target} can be read. Check the paths.")
    identities = collect_pair_identities(sources, metadata)
    subject_ids, fitted = group_by_subject(sources, identities), {}
    for key, parts in calibration_data.items():
        parts = [replace(part, subjects=subject_ids[part.subjects]) for part in parts]
        fitted[get_component_name("intervals", *key)] = asdict(run.model.fit_intervals(parts, *key))
    run.record["calibrated_on"] = DataFingerprint.from_identities(identities).to_json()
    return fitted


def _load_in_distribution(
    run: Run, directory: ScanLocation, files: FileOptions, progress: Progress
) -> Domain:
    loader = ImageLoader(files, progress, use_cache=True)
    scans = list_scans(directory, loader)
    decoded = decode_into_cache(scans.sources, scans.root, run.preprocessing, loader)
    loader.report_failures()
    placeholder_ids = find_placeholders(
        [metadata.patient for metadata in decoded.metadata if metadata]
    )
    domain = load_domain(scans, decoded, progress, (), placeholder_ids)
    if not len(domain.frames):
        raise InputError(f"{directory} holds no readable, non-blank image.")
    return domain


def _commit_components(run: Run, fitted: dict[str, Any]) -> None:
    summaries = run.record["fitted"] | fitted
    run.record["fitted"] = {name: summaries[name] for name in sorted(run.model.fitted)}
    run.commit_update(run.model)
