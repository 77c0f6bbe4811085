"""Groups images by subject."""

import re
from collections.abc import Collection, Sequence

from tfcommon.data.decoding import ScanMetadata
from tfcommon.data.identities import list_scan_identities
from tfcommon.data.splits import group_rows
from tfcommon.io.scan import Source
from tfcommon.types import Array

_MIN_DIRECTORY_COUNT = 4
_MIN_STEM_COUNT = 3
_NUMBERED_SLICE = re.compile(r"^(.*\d[^/]*)[_-](?:slice|z)?\d+$")
_BIDS_SUBJECT = re.compile(r"(?:^|[/_])(sub-[A-Za-z0-9]+)")


def list_identities(
    source: Source, metadata: ScanMetadata, placeholder_ids: Collection[str] = ()
) -> list[str]:
    """Identifiers that hold across directories: pixel digest, DICOM PatientID, BIDS subject."""
    return [*list_scan_identities(metadata, placeholder_ids), *_BIDS_SUBJECT.findall(source.name)]


def number_subjects(sources: Sequence[Source], identities: Sequence[Sequence[str]]) -> Array:
    """Returns a subject index for each source.

    Sources are grouped if they share an identity or a top-level subdirectory. Fewer than four
    subdirectories are more likely sites than subjects, and are ignored. Slices named like
    `ms01_020` are grouped by their prefix, if there are at least three distinct prefixes.
    """
    directories = [source.name.partition("/")[0] for source in sources]
    group_by_directory = len(set(directories)) >= _MIN_DIRECTORY_COUNT
    stems = [_NUMBERED_SLICE.findall(source.name) for source in sources]
    group_by_stem = len({stem for matches in stems for stem in matches}) >= _MIN_STEM_COUNT
    group_keys = []
    for source, source_identities, directory, source_stems in zip(
        sources, identities, directories, stems, strict=True
    ):
        keys = list(source_identities)
        if not _BIDS_SUBJECT.search(source.name):
            if group_by_directory:
                keys.append(f"directory {directory}")
            if group_by_stem:
                keys += source_stems
        group_keys.append(keys)
    return group_rows(group_keys)
