"""Lists of scans that stand in for a directory, and their matching by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from tfcommon.data.discovery import find_scans, require_distinct_names
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError, format_quoted
from tfcommon.io.scan import Source

# Digits alone number a slice or a visit, and do not name a contrast.
_SUFFIX = re.compile(r"[-_./ ][^\W_]*[^\W\d_].*")


@dataclass(frozen=True)
class ScanList:
    """One side of a set of pairs. Workflows accept it wherever they read a directory of pairs.

    Attributes:
        sources: The scans, in the order of the other side's.
        root: The path by which the scans are cached.
        label: Names the list in messages.
        check_alignment: Whether pairs that are visibly misaligned are refused.
    """

    sources: tuple[Source, ...]
    root: Path
    label: str
    check_alignment: bool = True

    def __str__(self) -> str:
        return self.label


type ScanLocation = Path | ScanList
type PairLocations = tuple[ScanLocation, ScanLocation]
type PairLists = tuple[ScanList, ScanList]


def list_scans(location: ScanLocation, loader: ImageLoader) -> ScanList:
    if isinstance(location, ScanList):
        return location
    return ScanList(tuple(find_scans([location], loader)), Path(location), str(location))


def list_pairs(source: ScanLocation, target: ScanLocation, loader: ImageLoader) -> PairLists:
    """Lists both sides in matching order. Two single scans may differ in name."""
    sources, targets = list_scans(source, loader), list_scans(target, loader)
    if isinstance(source, ScanList) and isinstance(target, ScanList):
        if len(sources.sources) != len(targets.sources):
            raise InputError(f"{source} and {target} are not the two sides of one set of pairs.")
        return sources, targets
    if len(sources.sources) == len(targets.sources) == 1:
        return sources, targets
    require_distinct_names(sources.sources)
    require_distinct_names(targets.sources)
    keys = [[scan.name for scan in side.sources] for side in (sources, targets)]
    if set(keys[0]).isdisjoint(keys[1]):
        stems = [remove_common_suffix(names) for names in keys]
        keys = keys if set(stems[0]).isdisjoint(stems[1]) else stems
    source_by_key = dict(zip(keys[0], sources.sources, strict=True))
    target_by_key = dict(zip(keys[1], targets.sources, strict=True))
    unmatched_keys = source_by_key.keys() ^ target_by_key.keys()
    if unmatched_keys and not (loader.options.skip_unreadable and loader.unreadable):
        loader.report_failures()
        raise InputError(
            f"Pairs are matched by file name, but only one of {source} and {target} has "
            f"{format_quoted(sorted(unmatched_keys))}. Rename or remove those files."
        )
    matched_keys = [key for key in source_by_key if key in target_by_key]
    return (
        replace(sources, sources=tuple(source_by_key[key] for key in matched_keys)),
        replace(targets, sources=tuple(target_by_key[key] for key in matched_keys)),
    )


def skip_alignment_check(pairs: PairLists) -> PairLists:
    return replace(pairs[0], check_alignment=False), replace(pairs[1], check_alignment=False)


def remove_common_suffix(names: Sequence[str]) -> list[str]:
    """Removes the suffix, such as `_t1`, that all of several `names` end with."""
    columns = zip(*map(reversed, names), strict=False)
    common_length = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
    match = _SUFFIX.search(names[0], len(names[0]) - common_length) if len(names) > 1 else None
    return [name.removesuffix(match[0] if match else "") for name in names]
