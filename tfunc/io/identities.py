"""Identifies subjects as `tfunc.data.subjects` does, and by a pair table's patient column."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tfcommon.data.decoding import ScanMetadata
from tfcommon.data.splits import find_placeholders, group_rows
from tfcommon.io.scan import Source
from tfcommon.runs.id_spellings import normalize_identity
from tfcommon.types import Array
from tfunc.data import subjects
from tfunc.io.scan_lists import remove_common_suffix


def list_scan_identities(
    source: Source, metadata: ScanMetadata, placeholder_ids: Collection[str] = ()
) -> list[str]:
    """The identities of one scan. The first is that of its pixels."""
    identities = subjects.list_identities(source, metadata, placeholder_ids)
    return [*identities, f"patient {source.patient}"] if source.patient else identities


def collect_pair_identities(
    sources: Sequence[Source], metadata: Sequence[Sequence[ScanMetadata]]
) -> list[list[str]]:
    """Each source's identities, and those of its target."""
    placeholder_ids = find_placeholders([scan.patient for pair in metadata for scan in pair])
    return [
        [key for scan in pair for key in list_scan_identities(source, scan, placeholder_ids)]
        for source, pair in zip(sources, metadata, strict=True)
    ]


def group_by_subject(sources: Sequence[Source], identities: Sequence[Sequence[str]]) -> Array:
    """Returns a subject index for each source. A patient column overrides the file names."""
    if all(source.patient for source in sources):
        return group_rows([[normalize_identity(key) or key for key in row] for row in identities])
    names = remove_common_suffix([source.name for source in sources])
    renamed = [replace(source, name=name) for source, name in zip(sources, names, strict=True)]
    return subjects.number_subjects(renamed, identities)
