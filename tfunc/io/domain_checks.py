"""Rejects images of the wrong domain: swapped, duplicated, or of another modality."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tfcommon.data.frames import Frames
from tfcommon.errors import InputError
from tfcommon.io.scan import select_even_indices
from tfcommon.types import Array
from tfunc.data import contrast
from tfunc.io.scan_lists import ScanLocation
from tfunc.models.run import Run

DOMAIN_NAMES = ("source", "target")
MAX_IN_DISTRIBUTION_OOD_RATE = 0.3
_MAX_SHARED_FRACTION = 0.25
_OOD_IMAGE_COUNT = 64


def require_distinct_images(
    directories: Sequence[ScanLocation],
    source_digests: Collection[str],
    target_digests: Collection[str],
) -> None:
    """Raises `InputError` if over a quarter of either directory's images are also in the other."""
    shared_count = len(set(source_digests) & set(target_digests))
    image_count = min(len(source_digests), len(target_digests))
    if shared_count > _MAX_SHARED_FRACTION * image_count:
        raise InputError(
            f"{directories[0]} and {directories[1]} hold identical images ({shared_count:,} of "
            f"{image_count:,}). Give source-domain images as the source, and target-domain images "
            "as the target."
        )


def require_pair_order(
    option: str,
    directories: Sequence[ScanLocation],
    pairs: Sequence[Array | Frames],
    domains: Sequence[Array | Frames],
) -> None:
    """Raises `InputError` unless the two sides of `pairs` differ as the training `domains` do.

    Only the difference between the sides counts, so the pairs may come from another site.

    Args:
        option: The prefix of the options that gave `directories`, such as `--val`.
        pairs, domains: The source images and the target images.
    """
    for measure in (contrast.measure_contrast, contrast.measure_acquisition):
        source_domain, target_domain = map(measure, domains)
        source, target = (
            contrast.locate_between_domains(measure(images), source_domain, target_domain)
            for images in pairs
        )
        if not math.isnan(source):
            break
    # The expected difference is 1, and that of a few images is noisy. NaN compares as false.
    if not target - source < min(0.25, 1 - 2 / math.sqrt(len(pairs[0]))):
        return
    names = [
        f"{option}-{side} {directory}" if isinstance(directory, Path) else str(directory)
        for side, directory in zip(DOMAIN_NAMES, directories, strict=True)
    ]
    mismatches = []
    if source > 0.5 or target > 0.5:
        mismatches.append(f"{names[0]} looks like the target domain")
    if target <= 0.5:
        mismatches.append(f"{names[1]} looks like the source domain")
    fix = "Swap them" if len(mismatches) == 2 else "Give one directory of each domain"
    raise InputError(f"{', and '.join(mismatches)}. {fix}, in the order of SOURCE and TARGET.")


def compute_ood_rate(run: Run, images: Frames, reverse: bool) -> float:
    """The fraction of `images`, of the training shape, that one direction's OOD detector flags."""
    signals = run.model.directions[reverse].ood_detector(
        images[select_even_indices(len(images), _OOD_IMAGE_COUNT)]
    )
    return float(np.mean(np.max(signals, axis=1) > 1))


def require_domain(run: Run, directory: ScanLocation, images: Frames, reverse: bool) -> None:
    """Raises `InputError` unless `images` are of the source domain or, with `reverse`, the target.

    The OOD detectors decide where only one of them accepts the images and their contrast does not
    contradict it. Both flag a new site, and the detector of a varied domain may accept the other.
    """
    is_accepted, is_accepted_as_opposite = (
        compute_ood_rate(run, images, direction) <= MAX_IN_DISTRIBUTION_OOD_RATE
        for direction in (reverse, not reverse)
    )
    statistics = contrast.measure_contrast(images)
    expected, opposite = (_read_contrast(run, direction) for direction in (reverse, not reverse))
    is_expected, is_opposite = (
        contrast.is_same_modality(statistics, reference) for reference in (expected, opposite)
    )
    if is_opposite and contrast.locate_between_domains(statistics, expected, opposite) > 0.75:
        is_swapped = True
    elif is_accepted != is_accepted_as_opposite:
        is_swapped = is_accepted_as_opposite
    else:
        is_swapped = is_opposite and not is_expected
    expected_name, opposite_name = DOMAIN_NAMES[reverse], DOMAIN_NAMES[not reverse]
    if is_swapped:
        raise InputError(
            f"{directory} looks like the {opposite_name} domain of {run.directory.path}, where the "
            f"{expected_name} domain is expected. Check the order of the directories, and "
            "--reverse. If they are correct, pass --force."
        )
    if not (is_expected or is_accepted):
        raise InputError(
            f"{directory} looks like another modality than the {expected_name} domain of "
            f"{run.directory.path}: its contrast polarity is {statistics.mean[0]:.2f} and its "
            f"highlight ratio {math.exp(statistics.mean[1]):.2f}, where {expected.mean[0]:.2f} and "
            f"{math.exp(expected.mean[1]):.2f} are expected. Check the path or, if it is the same "
            "modality, pass --force."
        )


def _read_contrast(run: Run, reverse: bool) -> contrast.FeatureStatistics:
    if stored := run.record.get("contrast_statistics"):
        return contrast.FeatureStatistics(**stored[DOMAIN_NAMES[reverse]])
    # A format-1 run holds only the mean image and the OOD detector's square-root histogram.
    direction = run.model.directions[reverse]
    mean_image = direction.mean_image.numpy()
    histograms = np.square(direction.ood_detector.means[0].numpy()).reshape(
        mean_image.shape[-1], -1
    )
    return contrast.estimate_contrast(mean_image, histograms.mean(axis=0))
