"""The keys of a tfaddle run's `run.json`."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from tfcommon.runs.record import RunRecord, RunResults, RunSetup


class SelectionRecord(TypedDict):
    """The result of `select`. `SelectionResult` describes the keys that it shares.

    Attributes:
        raters: The names of the raters that the greedy rater averages.
        chosen_on: The `DataFingerprint` of the gold cases, as JSON.
    """

    raters: list[str]
    picked: dict[str, float]
    wins: float
    operating_points: list[float]
    cases: int
    chosen_on: dict[str, Any]


class AddleSetup(RunSetup):
    """`raters` is None for a run that was trained without rater identities."""

    uncertainty: NotRequired[str | None]
    grades: Sequence[str]
    raters: Sequence[str] | None


class AddleResults(RunResults):
    """The outcome of training, and of any later `select` and `enrol`.

    Attributes:
        epochs: None for the per-rater method if only `minutes` limited training.
        best_epoch: The epoch whose weights are kept. None in the same case as `epochs`.
        stopping_loss: The validation loss at `best_epoch`. None for the per-rater method.
        audit: The counts from the audit of the ratings table.
        habits: The fields of each rater's `RaterStatistics`, in the order of `raters`.
        outsiders: The indices of the raters that the mean rater excludes.
    """

    epochs: NotRequired[int | None]
    best_epoch: int | None
    stopping_loss: float | None
    selection: SelectionRecord | None
    audit: NotRequired[dict[str, Any]]
    habits: NotRequired[list[dict[str, Any]]]
    outsiders: NotRequired[list[int]]


class AddleRecord(RunRecord, AddleSetup, AddleResults):
    """The type of `Run.record`."""
