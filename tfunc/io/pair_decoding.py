"""Checks the pairs that a run trains or validates on, and decodes them into the cache."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tfcommon.data.cache import read_cached
from tfcommon.data.decoding import DecodedScans, FrameSelection, decode_into_cache
from tfcommon.data.loader import ImageLoader
from tfcommon.data.preprocessing import Preprocessing
from tfcommon.io.reader import decode_scan, try_read
from tfcommon.io.resampling import ResampledSource
from tfcommon.io.scan import ReadOptions, Scan, Source
from tfcommon.types import Array
from tfunc.io import alignment
from tfunc.io.domain import Domain, make_domain
from tfunc.io.identities import group_by_subject, list_scan_identities
from tfunc.io.scan_lists import PairLists, skip_alignment_check

# Part of the cache key. Increment it whenever `align_pair` would give another result.
_ALIGNMENT_VERSION = 1


@dataclass(frozen=True)
class _Inspection:
    """What the cache stores about a pair. With `has_source_geometry`, it needs no resampling."""

    diagnosis_fields: dict[str, Any]
    frame_indices: Sequence[int]
    target_digest: str
    has_source_geometry: bool

    @property
    def diagnosis(self) -> alignment.PairDiagnosis:
        return alignment.PairDiagnosis(**self.diagnosis_fields)


@dataclass(frozen=True)
class Pair:
    """One usable pair.

    Attributes:
        index: The index in the lists of scans.
        identities: The identities of the source, and those of the target.
        frame_indices: The frames that are not empty, and that the target covers.
    """

    index: int
    identities: tuple[list[str], list[str]]
    frame_indices: Sequence[int]

    @property
    def all_identities(self) -> list[str]:
        return [*self.identities[0], *self.identities[1]]


@dataclass(frozen=True)
class DecodedPairs:
    """Both sides on the sources' grids. `frame_indices` has the usable frames by pair index."""

    scans: PairLists
    sides: tuple[DecodedScans, DecodedScans]
    frame_indices: dict[int, Sequence[int]]

    def list_pairs(self, placeholder_ids: Collection[str]) -> list[Pair]:
        """The readable pairs, without duplicates."""
        pair_by_digests: dict[tuple[str, str], Pair] = {}
        for index, frame_indices in self.frame_indices.items():
            source_ids, target_ids = (
                list_scan_identities(scans.sources[index], metadata, placeholder_ids)
                for scans, side in zip(self.scans, self.sides, strict=True)
                if (metadata := side.metadata[index])
            )
            pair = Pair(index, (source_ids, target_ids), frame_indices)
            pair_by_digests.setdefault((source_ids[0], target_ids[0]), pair)
        return list(pair_by_digests.values())

    def number_subjects(self, pairs: Sequence[Pair]) -> Array:
        sources = [self.scans[0].sources[pair.index] for pair in pairs]
        return group_by_subject(sources, [pair.all_identities for pair in pairs])

    def make_domains(self, pairs: Sequence[Pair], subject_ids: Array) -> tuple[Domain, Domain]:
        source, target = (
            make_domain(
                decoded,
                {pair.index: pair.identities[side] for pair in pairs},
                subject_ids,
                [pair.frame_indices for pair in pairs],
            )
            for side, decoded in enumerate(self.sides)
        )
        return source, target

    def select_scans(self, pairs: Sequence[Pair]) -> PairLists:
        """The files of `pairs`, whose alignment needs no second check."""
        source, target = (
            replace(scans, sources=tuple(scans.sources[pair.index] for pair in pairs))
            for scans in self.scans
        )
        return skip_alignment_check((source, target))


def list_resampled_targets(scans: PairLists) -> list[ResampledSource]:
    return list(map(ResampledSource.from_sources, scans[1].sources, scans[0].sources, strict=True))


def decode_pairs(
    scans: PairLists, preprocessing: Preprocessing, loader: ImageLoader, frames_per_scan: float
) -> DecodedPairs:
    """Raises `InputError` for misaligned pairs. Unreadable files are recorded in `loader`."""
    options = preprocessing.get_read_options(loader.options.volume)
    resampled_targets = list_resampled_targets(scans)
    entries, _ = read_cached(
        loader,
        scans[1].root,
        (options, alignment.PairDiagnosis, _ALIGNMENT_VERSION),
        partial(_inspect_pair, options),
        resampled_targets,
        "Checking pairs",
    )
    inspections = {
        index: _Inspection(*entry[0]) for index, entry in enumerate(entries) if entry and entry[0]
    }
    alignment.report_diagnoses(
        [
            (scans[0].sources[index], scans[1].sources[index], inspection.diagnosis)
            for index, inspection in inspections.items()
        ],
        scans[0].check_alignment,
        loader.progress,
    )
    targets = list(scans[1].sources)
    for index, inspection in inspections.items():
        if not inspection.has_source_geometry:
            targets[index] = resampled_targets[index]
    decoded_sources, decoded_targets = (
        decode_into_cache(
            sources, side.root, preprocessing, loader, frames_per_scan, FrameSelection.ALL
        )
        for sources, side in zip((scans[0].sources, targets), scans, strict=True)
    )
    frame_indices = {}
    for index, inspection in inspections.items():
        if decoded_sources.metadata[index] and (metadata := decoded_targets.metadata[index]):
            # Leakage checks know a resampled target by the pixels of its file.
            decoded_targets.metadata[index] = metadata._replace(digest=inspection.target_digest)
            frame_indices[index] = inspection.frame_indices
    return DecodedPairs(scans, (decoded_sources, decoded_targets), frame_indices)


def _inspect_pair(options: ReadOptions, pair: Source) -> tuple[Any, None]:
    """Returns the fields of an `_Inspection`, as a reader for `read_cached`."""
    assert isinstance(pair, ResampledSource)
    source, target = (
        try_read(partial(decode_scan, options=options), side)
        for side in (pair.reference, pair.original)
    )
    if not (isinstance(source, Scan) and isinstance(target, Scan)):
        # Decoding each side reports the unreadable file under its own name.
        return None, None
    aligned, diagnosis = alignment.align_pair(source, target)
    is_blank = source.filled is not None and not source.filled.any()
    frame_indices = [] if is_blank else np.flatnonzero(aligned.evaluation_mask).tolist()
    has_source_geometry = aligned.pixels is target.pixels and (
        (target.spacing, target.aspect) == (source.spacing, source.aspect)
    )
    return [asdict(diagnosis), frame_indices, target.digest, has_source_geometry], None
