"""The frames of one domain, with the scan and the subject that each belongs to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfcommon.data.decoding import DecodedScans
from tfcommon.data.frames import Frames
from tfcommon.errors import format_count
from tfcommon.progress import Progress
from tfcommon.types import Array
from tfunc.data.volumes import Volumes
from tfunc.io.identities import group_by_subject, list_scan_identities
from tfunc.io.scan_lists import ScanList


@dataclass(frozen=True)
class Domain:
    """The images of one domain. The frames of a scan are consecutive, and in slice order.

    Attributes:
        frames: The preprocessed frames.
        subjects: The subject index of each frame.
        identities: The identities of each scan.
        scan_indices: The index in `identities` of each frame's scan.
        slice_indices: The index of each frame in its volume's `Scan.pixels`, or -1 for a 2-D image
            or a clip. The non-empty slices of an unpaired volume are numbered consecutively.
    """

    frames: Frames
    subjects: Array
    identities: list[list[str]]
    scan_indices: Array
    slice_indices: Array

    @cached_property
    def volumes(self) -> Volumes:
        """`frames`, in which each 2-D image, and each frame of a clip, is its own volume."""
        frame_ids = -1 - np.arange(len(self.frames))
        return Volumes(self.frames, np.where(self.slice_indices < 0, frame_ids, self.scan_indices))

    @property
    def digests(self) -> list[str]:
        """The identity of each scan's pixels."""
        return [scan_identities[0] for scan_identities in self.identities]


def load_domain(
    scans: ScanList,
    decoded: DecodedScans,
    progress: Progress,
    reserved_ids: Collection[str] = (),
    placeholder_ids: Collection[str] = (),
) -> Domain:
    """Builds a `Domain` without blank images, duplicates, and scans with `reserved_ids`."""
    identities = {
        index: list_scan_identities(scans.sources[index], metadata, placeholder_ids)
        for index, metadata in enumerate(decoded.metadata)
        if metadata and metadata.frame_count
    }
    index_by_digest = {
        scan_ids[0]: index
        for index, scan_ids in identities.items()
        if not any(identity in reserved_ids for identity in scan_ids)
    }
    kept = {index: identities[index] for index in sorted(index_by_digest.values())}
    if dropped_count := sum(map(bool, decoded.metadata)) - len(kept):
        progress.note(
            f"{scans}: {format_count(dropped_count, 'image')} excluded as blank, duplicated, "
            "or of validation subjects."
        )
    sources = [scans.sources[index] for index in kept]
    subject_ids = group_by_subject(sources, list(kept.values())) if kept else np.zeros(0, int)
    domain = make_domain(decoded, kept, subject_ids)
    note_single_subject(scans, domain, progress)
    return domain


def note_single_subject(scans: ScanList, domain: Domain, progress: Progress) -> None:
    if len(set(domain.subjects)) == 1:
        progress.note(
            f"{scans} has one subject, so the `ood` flag will be set on in-distribution "
            "images of other subjects. Add more subjects."
        )


def make_domain(
    decoded: DecodedScans,
    identities_by_index: Mapping[int, list[str]],
    subject_ids: Array,
    frame_indices: Sequence[Sequence[int]] | None = None,
) -> Domain:
    """Selects scans of `decoded` by their index.

    Args:
        subject_ids: The subject index of each selected scan.
        frame_indices: The frames to keep of each selected scan. By default, all cached ones.
    """
    indices = list(identities_by_index)
    metadata = [scan for index in indices if (scan := decoded.metadata[index])]
    if frame_indices is None:
        frame_indices = [range(scan.frame_count) for scan in metadata]
    scan_indices = np.repeat(np.arange(len(indices)), np.fromiter(map(len, frame_indices), int))
    offsets = np.array([offset for frames in frame_indices for offset in frames], int)
    starts = np.cumsum([0, *(scan.frame_count for scan in metadata)])
    is_volume = np.array([bool(scan.corners) for scan in metadata], bool)
    return Domain(
        decoded.get_frames(indices).select_subset(starts[scan_indices] + offsets),
        subject_ids[scan_indices],
        list(identities_by_index.values()),
        scan_indices,
        np.where(is_volume[scan_indices], offsets, -1),
    )
