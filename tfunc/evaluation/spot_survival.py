"""Measures how many synthetic spots survive translation."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tfcommon.data.preprocessing import convert_channels
from tfcommon.types import Array
from tfunc import metrics
from tfunc.data.spots import SPOT_KINDS, Spot, find_spot_sites, get_slice_spacing, insert_spots
from tfunc.evaluation import statistics
from tfunc.models.run import Draws, LoadedScan, Run

_MIN_RESPONSE = 0.5
_MIN_TOTAL_PER_KIND = 70
_MAX_COPIES_PER_SCAN = 4
# These keep the spots too sparse to change the intensity statistics of a scan.
_SITES_PER_SPOT, _MAX_PER_KIND_AND_COPY = 250, 8


@dataclass(frozen=True)
class SpotSurvival:
    """The outcome for one kind of synthetic spot.

    Attributes:
        amplitude: The intensity change at the centre, on the scale 0 to 1.
        sigma: The Gaussian's standard deviation, in pixels.
        survival: `survived` divided by `inserted`.
        intervals: The 95% confidence interval of `survival`.
    """

    amplitude: float
    sigma: float
    inserted: int
    survived: int
    survival: float
    intervals: dict[str, list[float]]


def has_survived(spot: Spot, output_change: Array) -> bool:
    """`output_change` is the translation of a scan with `spot`, minus that of the original."""
    delta = convert_channels(spot.delta, output_change.shape[-1])
    return metrics.spot_response(delta, output_change[spot.region]) >= _MIN_RESPONSE


@dataclass(frozen=True)
class SpotTest:
    """Translates copies of each of `scan_count` scans, with enough spots for 70 of each kind."""

    run: Run
    sampling: Draws
    scan_count: int
    rng: np.random.Generator

    def count_spots(
        self, loaded: LoadedScan, output: Array, foreground: Array, lesion: Array | None
    ) -> dict[str, float]:
        """Counts each kind's inserted and surviving spots. `output` is the scan's translation."""
        scan, slice_spacing = loaded.scan, get_slice_spacing(loaded.scan)
        foreground = foreground & scan.evaluation_mask[:, None, None]
        sites = find_spot_sites(scan.pixels, foreground, lesion, slice_spacing)
        quota = math.ceil(_MIN_TOTAL_PER_KIND / self.scan_count)
        round_count = np.clip(
            len(sites) // (_SITES_PER_SPOT * len(SPOT_KINDS)), 1, _MAX_PER_KIND_AND_COPY
        )
        inserted: Counter[object] = Counter()
        survived: Counter[object] = Counter()
        for _ in range(_MAX_COPIES_PER_SCAN):
            # Wide spots go first, since they are the hardest to fit.
            kinds = [
                kind
                for index in range(round_count)
                for kind in sorted(SPOT_KINDS, key=lambda kind: -kind.sigma)
                if inserted[kind] + index < quota
            ]
            pixels, spots = insert_spots(scan.pixels, sites, kinds, self.rng, slice_spacing)
            if not spots:
                break
            # The same seed gives the same posterior samples, so only the spots change the output.
            copy = loaded._replace(scan=replace(scan, pixels=pixels))
            (result,) = self.run.translate_scans([copy], self.sampling)
            output_change = result.frames.mean - output
            inserted.update(spot.kind for spot in spots)
            survived.update(spot.kind for spot in spots if has_survived(spot, output_change))
        return {
            f"{name} {kind}": counts[kind]
            for name, counts in {"inserted": inserted, "survived": survived}.items()
            for kind in SPOT_KINDS
        }


def summarize_spots(values: Mapping[str, list[float]], subjects: Array) -> list[SpotSurvival]:
    """Pools the per-scan `values` of `SpotTest.count_spots`. Empty if there are none."""
    results = []
    for kind in SPOT_KINDS:
        if f"inserted {kind}" in values:
            inserted, survived = (
                np.array(values[f"{name} {kind}"]) for name in ("inserted", "survived")
            )
            estimate = statistics.estimate_proportion(survived, inserted, subjects)
            results.append(
                SpotSurvival(
                    kind.amplitude,
                    kind.sigma,
                    int(inserted.sum()),
                    int(survived.sum()),
                    estimate.value,
                    {"survival": estimate.interval},
                )
            )
    return results
