"""Puts a target on its source's grid, and detects misalignment by the orientation of their edges.

The score is the correlation of normalised gradient fields, with the angles doubled so that it
ignores an edge's polarity, and thus the contrast. One FFT gives it for every in-plane shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tfcommon.errors import InputError, format_count, format_list
from tfcommon.io.resampling import resample_scan
from tfcommon.io.scan import Scan, Source, select_even_indices
from tfcommon.progress import Progress
from tfcommon.types import Array

_MAX_SLICE_COUNT = 4
_WORKING_SPACING_MM = 1.9
_WORKING_SIZE_RANGE = 128, 256
# In working pixels, so about 4 mm in a head.
_MIN_SHIFT = 2
# Smaller images, and those whose neighbouring pixels correlate less, give unreliable scores.
_MIN_SIDE = 32
_MIN_NEIGHBOUR_CORRELATION = 0.7
# A pair is refused if its score is under this fraction of its score after a transformation.
_SHIFT_RATIO = 0.35
_FLIP_RATIO = 0.6
# Registered thick-slice scans can be 5 mm apart across the slices, so that only gives a warning.
_SLICE_SHIFT_RATIOS = {5: 0.0, 10: _SHIFT_RATIO, 20: _SHIFT_RATIO}
_WARNING_RATIO = 0.6
# A mirror image resembles another subject's. Unrelated scans score low, and about as much as it.
_MAX_UNRELATED_SCORE = 0.17
_UNRELATED_FLIP_RATIO = 1.4


@dataclass(frozen=True)
class PairDiagnosis:
    """What is wrong with a pair. Each text describes the target, and is empty if there is no fault.

    Attributes:
        geometry_error: Why the target cannot be put on the source's grid.
        misalignment: How the target's content differs enough for the pair to be refused.
        warning: How it differs less than that.
        uncovered_count: The number of non-empty source slices that the target does not cover.
    """

    geometry_error: str = ""
    misalignment: str = ""
    warning: str = ""
    uncovered_count: int = 0


@dataclass(frozen=True)
class _Transformation:
    description: str
    score: float
    refusal_ratio: float


def align_pair(source: Scan, target: Scan) -> tuple[Scan, PairDiagnosis]:
    """Returns `target` on the grid of `source`, or unchanged with a `geometry_error`."""
    if (aligned := resample_scan(target, source)) is None:
        sizes = ["×".join(map(str, scan.pixels.shape[2::-1])) for scan in (target, source)]
        return target, PairDiagnosis(f"is {sizes[0]}, not the size of its source, {sizes[1]}")
    candidates = np.flatnonzero(aligned.evaluation_mask)
    if not len(candidates):
        return target, PairDiagnosis("covers none of its source's slices")
    uncovered_count = int(source.evaluation_mask.sum()) - len(candidates)
    indices = candidates[select_even_indices(len(candidates), _MAX_SLICE_COUNT)]
    if not all(_has_structure(scan.pixels[indices]) for scan in (source, aligned)):
        return aligned, PairDiagnosis(uncovered_count=uncovered_count)
    score, transformations = _score_transformations(source, aligned.pixels, indices)
    best = max(transformations, key=lambda transformation: transformation.score)
    flip_score = max(t.score for t in transformations if t.refusal_ratio == _FLIP_RATIO)
    misalignment = warning = ""
    if best.score > _MAX_UNRELATED_SCORE and score < _WARNING_RATIO * best.score:
        warning = f"matches better when {best.description}"
        if any(t.refusal_ratio and score < t.refusal_ratio * t.score for t in transformations):
            misalignment, warning = warning, ""
    elif score < min(_MAX_UNRELATED_SCORE, _UNRELATED_FLIP_RATIO * flip_score):
        misalignment = "shares no edges with its source, as if rotated or of another patient"
    return aligned, PairDiagnosis("", misalignment, warning, uncovered_count)


def report_diagnoses(
    pairs: Sequence[tuple[Source, Source, PairDiagnosis]], check_alignment: bool, progress: Progress
) -> None:
    """Raises `InputError` for the pairs that cannot be used, and notes the lesser faults."""

    def describe_faults(field: str) -> str:
        return format_list(
            f"{target} (for {source}) {text}"
            for source, target, diagnosis in pairs
            if (text := getattr(diagnosis, field))
        )

    advice = "Pairs must be aligned: register each target to its source, or remove the pair."
    if faults := describe_faults("geometry_error"):
        raise InputError(f"{faults}. {advice}")
    if check_alignment and (faults := describe_faults("misalignment")):
        raise InputError(f"{faults}. {advice} If it is aligned, pass --allow-misaligned.")
    if check_alignment and (faults := describe_faults("warning")):
        progress.note(f"Warning: {faults}. Check the registration.")
    counts = {
        str(target): pair.uncovered_count for _, target, pair in pairs if pair.uncovered_count
    }
    if counts:
        progress.note(
            f"{format_count(sum(counts.values()), 'source slice')} left out, as outside the field "
            f"of view of {format_list(counts)}."
        )


def _has_structure(frames: Array) -> bool:
    if min(frames.shape[1:3]) < _MIN_SIDE:
        return False
    difference_variance = np.mean([np.square(np.diff(frames, axis=axis)).mean() for axis in (1, 2)])
    return bool(difference_variance < 2 * (1 - _MIN_NEIGHBOUR_CORRELATION) * frames.var())


def _score_transformations(
    source: Scan, target: Array, indices: Array
) -> tuple[float, list[_Transformation]]:
    """The score of the frames at `indices`, and their scores after shifts and flips of `target`."""
    from scipy import fft

    sides = np.array([target.shape[1] * source.aspect, target.shape[2]])
    field_of_view = sides.max() * source.spacing[1] if source.spacing else 0
    size = min(np.clip(field_of_view / _WORKING_SPACING_MM, *_WORKING_SIZE_RANGE), 2 * sides.max())
    height, width = (
        fft.next_fast_len(max(8, round(side))) for side in (sides * size / sides.max()).tolist()
    )
    source_field, target_field = (
        _compute_edge_field(pixels[indices], height, width) for pixels in (source.pixels, target)
    )
    source_spectrum = fft.fft2(source_field).conj()

    def correlate_shifts(field: Array) -> Array:
        return fft.ifft2((source_spectrum * fft.fft2(field)).sum(axis=0)).real

    scores = correlate_shifts(target_field)
    distances = np.hypot(*np.ix_(*(fft.fftfreq(length, 1 / length) for length in scores.shape)))
    peak = np.unravel_index(np.where(distances >= _MIN_SHIFT, scores, -1).argmax(), scores.shape)
    shift = distances[peak] / size * (field_of_view or sides.max())
    unit = "mm" if field_of_view else "pixels"
    transformations = [
        _Transformation(f"shifted by {shift:.1f} {unit}", scores[peak], _SHIFT_RATIO)
    ]
    for axis, description in [(1, "flipped upside down"), (2, "flipped left to right")]:
        # A reflection negates the angles.
        flip_score = correlate_shifts(np.flip(target_field, axis).conj()).max()
        transformations.append(_Transformation(description, flip_score, _FLIP_RATIO))
    if source.grid and source.spacing and source.filled is not None:
        thickness = np.linalg.norm(source.grid.slice_affine[:3, 0])
        for distance, ratio in _SLICE_SHIFT_RATIOS.items():
            offset = max(1, round(distance / thickness))
            description = f"shifted by {offset * thickness:.1f} mm across the slices"
            for shifted_indices in (indices - offset, indices + offset):
                frames = target[shifted_indices.clip(0, len(target) - 1)]
                score = (
                    (source_field.conj() * _compute_edge_field(frames, height, width)).sum().real
                )
                transformations.append(_Transformation(description, score, ratio))
    return float(scores[0, 0]), transformations


def _compute_edge_field(frames: Array, height: int, width: int) -> Array:
    """A complex array of shape (frames, height, width) and norm 1, or 0 if there is no edge."""
    from scipy import ndimage

    grey = np.array(
        [
            Image.fromarray(frame.mean(axis=-1)).resize((width, height), Image.Resampling.BICUBIC)
            for frame in frames
        ]
    )
    rows, columns = np.gradient(ndimage.gaussian_filter(grey, (0, 0.7, 0.7)), axis=(1, 2))
    gradient = columns + 1j * rows
    magnitude = np.abs(gradient)
    # Weak gradients are noise. Strong ones saturate, so that the outline does not dominate.
    field = gradient**2 / (magnitude**2 + magnitude.mean() ** 2 + 1e-12)
    # The local mean is the coarse shape, which different subjects share.
    field -= ndimage.uniform_filter(field, (1, 9, 9))
    return field / (np.linalg.norm(field) + 1e-12)
