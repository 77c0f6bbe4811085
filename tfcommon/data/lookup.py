"""Resolves the image and study names in a table to files."""

import os
import posixpath
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tfcommon.data.listing import collect_headers, list_relative_paths
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError
from tfcommon.io.formats import get_stem
from tfcommon.io.scan import Source
from tfcommon.tables.reader import fold_name


@dataclass(frozen=True, slots=True)
class Match:
    """One candidate for a name: a file, or the files of a study, as paths relative to the root."""

    files: tuple[str, ...]
    is_study: bool = False


class ImageIndex:
    """Looks up images and studies by name in the directory `root`."""

    def __init__(self, root: Path, loader: ImageLoader) -> None:
        if not root.is_dir():
            raise InputError(f"The image directory {root} does not exist. Check --images.")
        self.root, self.loader = root, loader
        self._absolute_root, self._display_root = str(root.absolute()), str(root)
        # Filled by `files`, after which an exact name needs no file system call.
        self._listed_files: set[str] = set()

    def make_source(self, file: str, required: bool = True) -> Source:
        path = self._get_path(file)
        display_path = path if path is file else f"{self._display_root}/{file}"
        return Source((path,), (), "", display_path, required)

    def _get_path(self, file: str) -> str:
        is_absolute = file.startswith("/") or file[1:3] == ":/"
        return file if is_absolute else f"{self._absolute_root}/{file}"

    @cached_property
    def files(self) -> list[str]:
        files = list_relative_paths(self.root, self.loader)
        self._listed_files = set(files)
        return files

    def filter_images(self, files: Iterable[str]) -> list[str]:
        files = list(files)
        headers = collect_headers(
            [self.make_source(file, False) for file in files], self.root, self.loader
        )
        return [file for file, header in zip(files, headers, strict=True) if header]

    def find_matches(self, name: str) -> list[Match]:
        """Returns all candidates for `name`.

        An exact path takes precedence. Otherwise matching ignores case, the path separator and a
        missing extension, and a name without a directory is searched for in subdirectories. A path
        never matches a file in another directory: `a/1.png` and `b/1.png` are different patients.
        A name that matches no file may match a study, by its directory or else by its accession
        number or UID.
        """
        if name in self._listed_files:
            return [Match((name,))]
        if (relative_path := self._make_relative(name)) in (".", "..", "/"):
            return []
        # `Path.is_file` raises an error for a name that is too long.
        if os.path.isfile(self._get_path(relative_path)):  # noqa: PTH113
            return [Match((relative_path,))]
        files = [Match((file,)) for file in self._by_name.get(fold_name(relative_path), ())]
        return files + self._find_in_directories(relative_path) if files else self.find_study(name)

    def find_study(self, name: str) -> list[Match]:
        if matches := self._find_in_directories(self._make_relative(name)):
            return matches
        return self._by_study.get(fold_name(name), [])

    def _make_relative(self, name: str) -> str:
        return posixpath.normpath(name.replace("\\", "/")).removeprefix(f"{self._absolute_root}/")

    def _find_in_directories(self, relative_path: str) -> list[Match]:
        directories = self._directories.get(fold_name(relative_path), [])
        if relative_path in directories:
            directories = [relative_path]
        return [Match(self._list_directory(directory), True) for directory in directories]

    def _list_directory(self, directory: str) -> tuple[str, ...]:
        # "0" is the character after "/".
        start, stop = (bisect_left(self.files, directory + end) for end in "/0")
        return tuple(self.files[start:stop])

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in self.files:
            path = fold_name(file)
            name = path.rpartition("/")[2]
            for key in {path, get_stem(path), name, get_stem(name)}:
                index[key].append(file)
        return index

    @cached_property
    def _directories(self) -> dict[str, list[str]]:
        directories = level = {posixpath.dirname(file) for file in self.files}
        while level := {posixpath.dirname(directory) for directory in level} - directories:
            directories = directories | level
        index = defaultdict(list)
        for directory in sorted(directories - {""}):
            for key in {fold_name(directory), fold_name(posixpath.basename(directory))}:
                index[key].append(directory)
        return index

    @cached_property
    def _by_study(self) -> dict[str, list[Match]]:
        """An accession number may cover several study UIDs, but never several patients."""
        headers = collect_headers(
            [self.make_source(file, False) for file in self.files], self.root, self.loader
        )
        index: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for file, header in zip(self.files, headers, strict=True):
            if header:
                for key in {header.identifiers.study, header.identifiers.accession} - {""}:
                    index[fold_name(key)][header.identifiers.patient].append(file)
        return {
            key: [Match(tuple(files), True) for files in by_patient.values()]
            for key, by_patient in index.items()
        }
