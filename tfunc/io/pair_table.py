"""Reads a table that lists aligned pairs."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tfcommon.data.discovery import find_scans
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError, format_list, format_quoted, format_rows
from tfcommon.io.formats import get_stem
from tfcommon.io.scan import Source
from tfcommon.tables.reader import Row, fold_name, parse_table, split_header

_SIDES = ("source", "target")
_PATIENT_WORDS = {"patient", "subject", "participant", "case", "mrn"}
# The table reader suggests options that only `tfaddle` has.
_OPTION_ADVICE = re.compile(r", or name (it|its encoding) with --.*")


def read_pair_table(path: Path, loader: ImageLoader) -> list[tuple[Source, Source]]:
    """Returns the source and the target of each row. Their paths are relative to the table."""
    rows = _parse_rows(path, loader)
    source_paths, target_paths = (_resolve_column(path, rows, side) for side in _SIDES)
    source_counts = Counter(source_paths)
    target_set = set(target_paths)
    for is_invalid, problem in [
        (lambda source: source_counts[source] > 1, "the same source is listed several times"),
        (target_set.__contains__, "the source is listed as a target too"),
    ]:
        row_numbers = [
            row.number for row, source in zip(rows, source_paths, strict=True) if is_invalid(source)
        ]
        if row_numbers:
            raise InputError(f"{format_rows(path, row_numbers)}: {problem}. Correct these rows.")
    sources, targets = (
        _find_column_scans(path, rows, paths, loader) for paths in (source_paths, target_paths)
    )
    return list(zip(sources, targets, strict=True))


def _parse_rows(path: Path, loader: ImageLoader) -> list[Row]:
    try:
        table = parse_table(path, {role: role for role in (*_SIDES, "patient")}, _SIDES)
    except InputError as error:
        raise InputError(_OPTION_ADVICE.sub(".", str(error))) from error
    for role in table.rows[0].cells:
        if row_numbers := [row.number for row in table.rows if not fold_name(row.cells[role])]:
            raise InputError(
                f"{format_rows(path, row_numbers)}: the {role} is empty. Fill it in, or remove "
                "these rows."
            )
    similar_headers = [
        header
        for header in table.unused_headers.values()
        if _PATIENT_WORDS.intersection(split_header(header))
    ]
    if similar_headers and "patient" not in table.rows[0].cells:
        loader.progress.note(
            f"{path}: the column {format_quoted(similar_headers)} is not used. To keep each "
            'patient\'s pairs on one side of a split, name it "patient".'
        )
    return table.rows


def _resolve_column(path: Path, rows: Sequence[Row], side: str) -> list[str]:
    # `Path.resolve` would follow symbolic links to files without an image extension.
    paths = [os.path.normpath(path.parent / row.cells[side].replace("\\", "/")) for row in rows]
    # `Path.exists` raises an error for a name that is too long.
    missing = [row for row, file in zip(rows, paths, strict=True) if not os.path.exists(file)]  # noqa: PTH110
    if missing:
        raise InputError(
            f"{format_rows(path, (row.number for row in missing))}: the {side} "
            f"{format_quoted(row.cells[side] for row in missing)} does not exist. Give the path "
            "of a file or a DICOM directory, either absolute or relative to the table."
        )
    return paths


def _find_column_scans(
    path: Path, rows: Sequence[Row], paths: Sequence[str], loader: ImageLoader
) -> list[Source]:
    """Names each scan as `find_scans` would in the directory that contains all of `paths`."""
    absolute_paths = [Path(os.path.abspath(file)) for file in paths]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in absolute_paths])
    sources = []
    for row, file, absolute_path in zip(rows, paths, absolute_paths, strict=True):
        if absolute_path.is_dir():
            scans = find_scans([file], loader)
        else:
            scans = [Source((str(absolute_path),), display_path=file)]
        if len(scans) > 1:
            raise InputError(
                f"{format_rows(path, [row.number])}: {file} holds several scans, "
                f"{format_list(scans)}. Give each a row, and each DICOM series its own directory."
            )
        name = get_stem(absolute_path.relative_to(root).as_posix())
        # Fixed-width exports pad IDs with NUL, which would make one patient two.
        patient = fold_name(row.cells.get("patient", "").replace("\0", ""))
        sources.append(replace(scans[0], name=name, required=True, patient=patient))
    return sources
