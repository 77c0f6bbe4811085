"""The keys of a tfunc run's `run.json`."""

from collections.abc import Sequence
from typing import Any, NotRequired, cast

from tfcommon.runs.directory import RunDirectory
from tfcommon.runs.record import RunRecord, RunResults, RunSetup


class CycleGanSetup(RunSetup):
    """`member` is the number, from 1, of an ensemble member that was trained as a separate job."""

    member: NotRequired[int | None]
    context_slices: NotRequired[int]


class CycleGanResults(RunResults):
    """The outcome of training, and of any later refitting.

    Attributes:
        epochs, best_epoch: Absent from a joined ensemble.
        validation_psnr: None without validation pairs. Absent from a joined ensemble.
        members_left_out: The indices of the ensemble members that sampling excludes.
        fitted: The metrics of each OOD detector, student and calibration, by component name.
        contrast_statistics: Each domain's `FeatureStatistics`. Absent in format 1.
        mapping: Only in a member: subsampled translations in each direction, which `join` compares.
        joined: Only in a joined ensemble: each member's training results.
        calibrated_on: The `DataFingerprint` of the calibration pairs, as JSON.
    """

    epochs: NotRequired[int]
    best_epoch: NotRequired[int]
    validation_psnr: NotRequired[float | None]
    members_left_out: list[int]
    ood_threshold: float
    ood_signals: Sequence[str]
    fitted: dict[str, dict[str, Any]]
    contrast_statistics: NotRequired[dict[str, dict[str, Any]]]
    mapping: NotRequired[list[Any]]
    joined: NotRequired[list[dict[str, Any]]]
    calibrated_on: NotRequired[dict[str, Any]]


class CycleGanRecord(RunRecord, CycleGanSetup, CycleGanResults):
    """The type of `Run.record`."""


def read_record(directory: RunDirectory) -> CycleGanRecord:
    """Unlike `Run`, this also accepts one member of an ensemble."""
    return cast(CycleGanRecord, directory.read_record("tfunc"))
