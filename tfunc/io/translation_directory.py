"""Adds translations to an output directory that may hold earlier ones."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from tfcommon.errors import format_count, format_list
from tfcommon.files import hash_file, make_staging_directory
from tfcommon.io.scan import Source
from tfcommon.outputs.manifest import (
    Manifest,
    Output,
    OutputConflictError,
    StagedOutput,
    open_manifest,
)
from tfcommon.progress import Progress
from tfcommon.tables.csv_files import format_cell, read_rows, write_csv
from tfunc.io.map_writer import list_map_names

SCORES_FILE, SLICES_FILE = "scores.csv", "slices.csv"
# In commit order: `scores.csv` is moved last, so that it lists only complete translations.
_TABLE_FILES = (SLICES_FILE, SCORES_FILE)
_TABLES_KEY, _KEY_PREFIX = "translation-tables", "translation:"


@dataclass(frozen=True)
class TranslationDirectory:
    """Holds one translation per stem, all made with the same settings, and their merged tables.

    A translation is replaced only by one of the same input, which is identified by its hash.

    Attributes:
        settings: Describes the model and the options.
        volume: The index of the volume that is read from 4-D inputs.
    """

    path: Path
    settings: str
    volume: int = 0

    def require_replaceable(self, sources: Sequence[Source]) -> None:
        """Raises `OutputConflictError` unless translations of `sources` can be committed."""
        names = [name for source in sources for name in list_map_names(self.path, source)]
        inputs = {file for source in sources for file in source.files}
        with open_manifest(self.path) as manifest:
            stems = {
                output.metadata["stem"].casefold()
                for output in _list_translations(manifest).values()
            }
            requests = {}
            for source in sources:
                key, input_hash = _get_key(str(source)), ""
                # Reading reports a file that cannot be opened.
                with suppress(OSError):
                    if key in manifest.outputs or source.name.casefold() in stems:
                        input_hash = self._hash_input(source)
                requests[key] = {"stem": source.name, "input": input_hash}
            replaced_keys = self._find_replaced_keys(manifest, requests)
            manifest.require_replaceable(
                [_TABLES_KEY, *replaced_keys], [*_TABLE_FILES, *names], inputs
            )

    def describe_maps(self, source: Source, staged: Path, paths: Sequence[Path]) -> StagedOutput:
        """`paths` are the files and series directories of one translation, inside `staged`."""
        files = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
        return StagedOutput.from_files(
            _get_key(str(source)),
            staged,
            (file.relative_to(staged).as_posix() for file in files),
            stem=source.name,
            input=self._hash_input(source),
            settings=self.settings,
        )

    def commit_translations(
        self, staged: Path, outputs: Sequence[StagedOutput], progress: Progress
    ) -> None:
        """Moves the maps in, and merges the two tables in `staged` into the directory's."""
        with (
            open_manifest(self.path) as manifest,
            make_staging_directory(self.path) as kept_tables,
            make_staging_directory(self.path) as merged_tables,
        ):
            # Another command may have written here since `require_replaceable`.
            requests = {maps.key: maps.output.metadata for maps in outputs}
            replaced_keys = self._find_replaced_keys(manifest, requests)
            names = [name for maps in outputs for name in maps.output.hashes]
            manifest.require_replaceable([_TABLES_KEY, *replaced_keys], [*_TABLE_FILES, *names])
            merged = self._stage_tables(merged_tables, replaced_keys, staged)
            if replaced_keys:
                # After a kill, no earlier row may describe a later map.
                manifest.replace_outputs([self._stage_tables(kept_tables, replaced_keys)])
            manifest.replace_outputs([*outputs, merged], replaced_keys)
            scored_keys = self._read_row_keys(SCORES_FILE)
            unscored = [
                output.metadata["stem"]
                for key, output in _list_translations(manifest).items()
                if output.hashes and key not in scored_keys
            ]
        if unscored:
            progress.note(
                f"{self.path / SCORES_FILE} has no row for the earlier maps of "
                f"{format_list(unscored)}: it was deleted, or their command was killed. "
                "Translate those inputs again."
            )

    def _find_replaced_keys(
        self, manifest: Manifest, requests: dict[str, dict[str, str]]
    ) -> set[str]:
        """The earlier translations that `requests` replace. Each request has `stem` and `input`.

        Raises:
            OutputConflictError: If one is of another input, or one with other settings would stay.
        """
        manifest.require_replaceable([_TABLES_KEY])
        row_keys = self._read_row_keys(*manifest.outputs.get(_TABLES_KEY, Output()).hashes)
        by_stem = {request["stem"].casefold(): request for request in requests.values()}
        replaced_keys, taken_stems, other_settings = set(), [], []
        for key, output in _list_translations(manifest).items():
            stem = output.metadata["stem"]
            matches = filter(None, [requests.get(key), by_stem.get(stem.casefold())])
            input_hashes = {request["input"] for request in matches}
            is_deleted = not output.hashes and key not in row_keys
            if output.hashes and input_hashes - {output.metadata["input"]}:
                taken_stems.append(stem)
            elif is_deleted or key in requests or output.metadata["input"] in input_hashes:
                replaced_keys.add(key)
            elif output.metadata["settings"] != self.settings:
                other_settings.append(output.metadata["settings"])
        if taken_stems:
            raise OutputConflictError(
                f"{self.path} already holds a translation of a different input under the name "
                f"{format_list(taken_stems)}",
                "Rename the input, delete those maps, or choose another --out.",
            )
        if other_settings:
            raise OutputConflictError(
                f"{self.path} holds {format_count(len(other_settings), 'other translation')} by "
                f"{other_settings[0]}, and {SCORES_FILE} would mix in {self.settings}",
                "Choose another --out, or translate all of its inputs again in one command.",
            )
        return replaced_keys

    def _stage_tables(
        self, destination: Path, dropped_keys: Collection[str], new_tables: Path | None = None
    ) -> StagedOutput:
        """The directory's tables without the rows of `dropped_keys`, then those of `new_tables`."""
        names = []
        for name in _TABLE_FILES:
            old_rows = _read_table(self.path / name)
            new_rows = _read_table(new_tables / name) if new_tables else iter([])
            header = next(new_rows, next(old_rows, []))
            rows = chain((r for r in old_rows if _get_key(r[0]) not in dropped_keys), new_rows)
            if first_row := next(rows, None):
                names.append(name)
                with write_csv(destination / name, header) as write:
                    for row in chain([first_row], rows):
                        write(row)
        return StagedOutput.from_files(_TABLES_KEY, destination, names)

    def _read_row_keys(self, *names: str) -> set[str]:
        tables = (islice(_read_table(self.path / name), 1, None) for name in names)
        return {_get_key(row[0]) for rows in tables for row in rows}

    def _hash_input(self, source: Source) -> str:
        file_hashes = [hash_file(Path(file)) for file in dict.fromkeys(source.files)]
        return _hash_text(repr((file_hashes, list(map(int, source.frames)), self.volume)))


def _list_translations(manifest: Manifest) -> dict[str, Output]:
    return {key: output for key, output in manifest.outputs.items() if key.startswith(_KEY_PREFIX)}


def _read_table(path: Path) -> Iterator[list[str]]:
    return read_rows(path) if path.exists() else iter([])


def _get_key(input_cell: str) -> str:
    """Links a translation to its rows by a hash, so that the manifest holds no input path."""
    return _KEY_PREFIX + _hash_text(str(format_cell(input_cell)))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:32]
