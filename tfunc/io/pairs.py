"""Reads source scans with their aligned targets, one at a time."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tfcommon.data.decoding import ScanMetadata
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError
from tfcommon.io.reader import decode_scan
from tfcommon.io.scan import Scan, Source, select_even_indices
from tfcommon.runs.id_spellings import NEAR_MATCH_CAUSE
from tfcommon.types import Array
from tfunc.data.volumes import Volumes
from tfunc.io.alignment import align_pair, report_diagnoses
from tfunc.io.identities import list_scan_identities
from tfunc.io.scan_lists import ScanLocation, list_pairs, list_scans
from tfunc.models.run import LoadedScan, Run


def match_pairs(
    source: ScanLocation, target: ScanLocation, loader: ImageLoader
) -> tuple[list[Source], list[Source]]:
    """The scans of both sides of `list_pairs`."""
    sources, targets = list_pairs(source, target, loader)
    return list(sources.sources), list(targets.sources)


@dataclass(frozen=True)
class Case:
    """A source scan, the pixels of its aligned target (if any), and the metadata of both.

    The target is on the source's grid, and valid in the frames of the scan's `evaluation_mask`.
    """

    loaded: LoadedScan
    target: Array | None
    metadata: list[ScanMetadata]
    sampled_target_slices: Volumes | None = None

    def get_target_scan(self) -> LoadedScan:
        """The target, as the input of the reverse direction."""
        assert self.target is not None
        scan = replace(self.loaded.scan, pixels=self.target)
        return self.loaded._replace(scan=scan, sampled_slices=self.sampled_target_slices)


class CaseReader:
    """Lazily reads the scans of a directory, with their aligned targets.

    Args:
        max_frames: If set, reads about this many evenly spaced, non-empty frames in total.
    """

    def __init__(
        self,
        run: Run,
        source: ScanLocation,
        target: ScanLocation | None,
        loader: ImageLoader,
        max_frames: int | None = None,
    ) -> None:
        self.run, self.loader = run, loader
        sides = list_pairs(source, target, loader) if target else (list_scans(source, loader),)
        indices = select_even_indices(len(sides[0].sources), max_frames)
        self.sources = [sides[0].sources[index] for index in indices]
        self.targets = [sides[-1].sources[index] for index in indices] if target else []
        self.check_alignment = sides[0].check_alignment
        self.frames_per_scan = max_frames // max(1, len(self.sources)) if max_frames else None

    def __len__(self) -> int:
        return len(self.sources)

    def iterate_cases(self, task: str, allow_seen: bool = True) -> Iterator[Case]:
        if not allow_seen and (note := self.run.trained_on.describe_missing_secret()):
            self.loader.progress.note(note)
        read_options = self.run.preprocessing.get_read_options(self.loader.options.volume)
        targets = self.loader.map_sources(
            partial(decode_scan, options=read_options), self.targets, "", 16
        )
        pairs = zip(self.sources, self.targets, targets, strict=False)
        for loaded in self.run.read_scans(self.sources, self.loader, task):
            scans = [(loaded.source, loaded.scan)]
            if self.targets:
                scan_source, target_scan = next(
                    pair[1:] for pair in pairs if pair[0] == loaded.source
                )
                if target_scan is None:
                    continue
                scans.append((scan_source, target_scan))
            metadata = [ScanMetadata.from_scan(scan, 0) for _, scan in scans]
            if not allow_seen:
                for (scan_source, _), scan_metadata in zip(scans, metadata, strict=True):
                    self._require_unseen(scan_source, scan_metadata)
            case = Case(loaded, None, metadata)
            yield self._subsample_frames(
                self._add_target(case, *scans[1]) if self.targets else case
            )
        # Decodes the remaining targets, so that one error lists every unreadable file.
        deque(pairs, maxlen=0)

    def _add_target(self, case: Case, target: Source, target_scan: Scan) -> Case:
        source, scan = case.loaded.source, case.loaded.scan
        aligned, diagnosis = align_pair(scan, target_scan)
        report_diagnoses([(source, target, diagnosis)], self.check_alignment, self.loader.progress)
        loaded = case.loaded._replace(scan=replace(scan, covered=aligned.covered))
        return Case(loaded, aligned.pixels, case.metadata)

    def _require_unseen(self, source: Source, metadata: ScanMetadata) -> None:
        fingerprint, source_ids = self.run.trained_on, list_scan_identities(source, metadata)
        if fingerprint.matches_any(source_ids):
            raise InputError(
                f"The run was trained on the pixels or the patient of {source}. Remove "
                "the training data from the input, or pass --allow-seen."
            )
        if near_match := fingerprint.find_near_match(source_ids):
            raise InputError(
                f"{source}: near-match of its PatientID with a training id: {near_match}. The ids "
                f"{NEAR_MATCH_CAUSE}. Remove the file or, if it is another patient's, pass "
                "--allow-seen."
            )

    def _subsample_frames(self, case: Case) -> Case:
        if not self.frames_per_scan:
            return case
        scan, nonempty_indices = case.loaded.scan, np.flatnonzero(case.loaded.scan.evaluation_mask)
        kept_indices = nonempty_indices[
            select_even_indices(len(nonempty_indices), self.frames_per_scan)
        ]

        def select_slices(pixels: Array) -> Volumes | None:
            return Volumes(pixels).select_subset(kept_indices) if case.loaded.is_volume else None

        loaded = case.loaded._replace(
            scan=Scan(scan.pixels[kept_indices], scan.spacing, scan.aspect),
            sampled_slices=select_slices(scan.pixels),
        )
        if case.target is None:
            return Case(loaded, None, case.metadata)
        target = case.target
        return Case(loaded, target[kept_indices], case.metadata, select_slices(target))
