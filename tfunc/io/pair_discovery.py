"""Finds aligned pairs in a table, in a BIDS dataset, or by the suffixes of their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tfcommon.data.discovery import find_scans, require_distinct_names
from tfcommon.data.listing import list_sources
from tfcommon.data.loader import DEFAULT_FILES, FileOptions, ImageLoader
from tfcommon.errors import InputError, format_count, format_list
from tfcommon.io.formats import get_format_by_name, get_stem
from tfcommon.io.scan import Source
from tfcommon.progress import SILENT, Progress
from tfunc.io.pair_table import read_pair_table
from tfunc.io.scan_lists import PairLists, ScanList, list_pairs, skip_alignment_check

_SEPARATORS = "-_./ "
_SESSION_DIRECTORY = re.compile(r"^sub-[^/]*/(?:ses-[^/]*/)?")
_RUN_ENTITY = re.compile(r"_run-0*(\d+)")


def find_pairs(
    location: Path | tuple[Path, Path],
    suffixes: tuple[str, str] | None = None,
    allow_misaligned: bool = False,
    files: FileOptions = DEFAULT_FILES,
    progress: Progress = SILENT,
) -> PairLists:
    """Lists aligned pairs, for `train`, `calibrate` and `Trial` to take in place of directories.

    Args:
        location: A table with the columns `source`, `target` and optionally `patient`; a BIDS
            dataset or another directory that holds both sides; or a directory for each side.
        suffixes: For one directory, what the source's and the target's names end with, such as
            `("T1w", "T2w")`.
        allow_misaligned: Whether the workflows accept pairs that are visibly misaligned.
        files: The options for reading files.
        progress: Receives notes on the files that are left out.

    Returns:
        The source scans and the target scans, in matching order.
    """
    loader = ImageLoader(files, progress)
    if isinstance(location, tuple):
        sides = list_pairs(*location, loader)
    else:
        path, labels = Path(location), ("source", "target")
        if not path.exists():
            raise InputError(f"{path} does not exist. Check its path.")
        if not path.is_dir():
            pairs = read_pair_table(path, loader)
        elif suffixes:
            pairs, labels = _match_suffixes(path, suffixes, loader), suffixes
        else:
            raise InputError(
                f"{path} is a directory. Say what the names of its sources and targets end with, "
                "as in --suffixes T1w T2w, or give a table of pairs."
            )
        sides = (
            ScanList(tuple(source for source, _ in pairs), path, f"{path} ({labels[0]})"),
            ScanList(tuple(target for _, target in pairs), path, f"{path} ({labels[1]})"),
        )
    loader.report_failures()
    if not sides[0].sources:
        raise InputError(f"No pair of {sides[0]} and {sides[1]} can be read. Check the paths.")
    return skip_alignment_check(sides) if allow_misaligned else sides


def _match_suffixes(
    directory: Path, suffixes: tuple[str, str], loader: ImageLoader
) -> list[tuple[Source, Source]]:
    endings = [suffix.strip(_SEPARATORS) for suffix in suffixes]
    if not all(endings) or endings[0].casefold() == endings[1].casefold():
        raise InputError(f"--suffixes needs two different names, not {format_list(suffixes)}.")
    is_bids = any(directory.glob("sub-*/anat")) or any(directory.glob("sub-*/ses-*/anat"))
    is_bids |= (directory / "dataset_description.json").exists()
    scans = _list_bids_scans(directory, loader) if is_bids else find_scans([directory], loader)
    # The shortest prefix wins, so `a_gd_t1` ends with `gd_t1` rather than `t1`.
    pattern = re.compile(
        rf"(?:(.*?)[{_SEPARATORS}])??(?:({re.escape(endings[0])})|({re.escape(endings[1])}))",
        re.IGNORECASE,
    )
    matches = [(scan, match) for scan in scans if (match := pattern.fullmatch(scan.name))]
    require_distinct_names([scan for scan, _ in matches])
    sources, targets = (
        {match[1] or "": scan for scan, match in matches if match[group]} for group in (2, 3)
    )
    pairs = [(scan, targets[prefix]) for prefix, scan in sources.items() if prefix in targets]
    if is_bids:
        pairs += _match_within_sessions(sources, targets)
    if not pairs:
        raise InputError(
            f'{directory} has {format_count(len(sources), "scan")} ending with "{suffixes[0]}" and '
            f'{len(targets):,} with "{suffixes[1]}", and no two differ only in that. Check '
            "--suffixes, or list the pairs in a table."
        )
    paired_scans = {scan for pair in pairs for scan in pair}
    if unpaired := [scan for scan, _ in matches if scan not in paired_scans]:
        loader.progress.note(
            f"{format_count(len(unpaired), 'scan')} left out for lack of a counterpart: "
            f"{format_list(unpaired)}."
        )
    return sorted(pairs, key=lambda pair: pair[0].name)


def _list_bids_scans(directory: Path, loader: ImageLoader) -> list[Source]:
    """The subjects' NIfTI files, which excludes `derivatives` and `sourcedata`."""
    return [
        replace(file, name=f"{subject.name}/{get_stem(file.name)}")
        for subject in sorted(directory.glob("sub-*/"))
        for file in list_sources(subject, loader)
        if get_format_by_name(file.name) == "nifti"
    ]


def _match_within_sessions(
    sources: dict[str, Source], targets: dict[str, Source]
) -> list[tuple[Source, Source]]:
    """Pairs the scans of the BIDS sessions in which no two have the same entities.

    Entities such as `acq` differ between contrasts, and only one contrast may have several runs.
    """
    sessions: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, prefixes in enumerate((sources, targets)):
        for prefix in prefixes:
            sessions["".join(_SESSION_DIRECTORY.findall(prefix))][side].append(prefix)
    pairs = []
    for source_prefixes, target_prefixes in sessions.values():
        if not target_prefixes or not set(source_prefixes).isdisjoint(target_prefixes):
            continue
        for prefix in source_prefixes:
            candidates = _select_run(target_prefixes, prefix)
            if len(candidates) > 1 or _count_acquisitions(source_prefixes) > 1:
                scans = [*map(sources.get, source_prefixes), *map(targets.get, target_prefixes)]
                raise InputError(
                    f"{format_list(scans)} can be paired in several ways. List the pairs in a "
                    "table with the columns source, target and patient."
                )
            pairs += [(sources[prefix], targets[candidate]) for candidate in candidates]
    return pairs


def _select_run(target_prefixes: Sequence[str], source_prefix: str) -> list[str]:
    """The targets that do not have another run number than the source."""
    run = _RUN_ENTITY.findall(source_prefix)
    return [
        prefix for prefix in target_prefixes if not run or _RUN_ENTITY.findall(prefix) in ([], run)
    ]


def _count_acquisitions(prefixes: Sequence[str]) -> int:
    return len({_RUN_ENTITY.sub("", prefix) for prefix in prefixes})
