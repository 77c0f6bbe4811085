"""Lists the files in a directory tree, and reads their headers.

Paths are strings here: creating a `Path` per file of a large archive would dominate start-up time.
"""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfcommon.data.cache import read_cached
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError
from tfcommon.io.formats import detect_format, get_format_by_name, is_label_map
from tfcommon.io.scan import PatientIdentifiers, Source

if TYPE_CHECKING:
    from tfcommon.io.dicom.header import Placement


@dataclass(frozen=True)
class Header:
    """The metadata of an image file that can be read without decoding its pixels.

    Attributes:
        placements: One for each frame of a DICOM file that may be part of a volume.
        auxiliary_kind: "localizer" or "label map" for an image that accompanies a scan.
    """

    identifiers: PatientIdentifiers
    placements: Sequence[Placement] = ()
    auxiliary_kind: str | None = None


_EMPTY_HEADER = Header(PatientIdentifiers())
_LABEL_MAP_HEADER = Header(PatientIdentifiers(), auxiliary_kind="label map")


def list_relative_paths(directory: Path, loader: ImageLoader) -> list[str]:
    """Returns the sorted POSIX paths of the non-hidden files, relative to `directory`."""
    paths: list[str] = []

    def visit_directory(path: str, prefix: str, ancestors: tuple[str, ...]) -> None:
        if (real_path := os.path.realpath(path)) in ancestors:
            return
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    loader.skipped[entry.path] = "hidden"
                elif entry.is_dir() and not os.access(entry.path, os.R_OK | os.X_OK):
                    loader.skipped[entry.path] = "directory without read permission"
                elif entry.is_dir():
                    visit_directory(entry.path, f"{prefix}{entry.name}/", (*ancestors, real_path))
                # A broken link is listed, to be reported as unreadable.
                elif entry.is_file() or entry.is_symlink():
                    paths.append(prefix + entry.name)

    visit_directory(str(directory), "", ())
    return sorted(paths)


def list_sources(path: str | Path, loader: ImageLoader) -> list[Source]:
    """Returns a source for the file `path`, or for each file under the directory `path`.

    Names are relative to that directory. Display paths start with `path`, absolute or not.
    """
    root = Path(path)
    if not root.exists():
        raise InputError(f"{path} does not exist. Check its path.")
    # `Path.resolve` would follow symbolic links out of a series' directory.
    absolute = os.path.abspath(root)  # noqa: PTH100
    if not root.is_dir():
        return [Source((absolute,), name=root.name, display_path=str(path))]
    names = list_relative_paths(root, loader)
    return [
        Source((f"{absolute}/{name}",), name=name, display_path=f"{root}/{name}") for name in names
    ]


def collect_headers(
    files: Sequence[Source], root: Path, loader: ImageLoader
) -> list[Header | None]:
    """Returns None for a file that is not an image, or that `skip_auxiliary_images` skips."""
    return skip_auxiliary_images(files, read_headers(files, root, loader), loader)


def skip_auxiliary_images(
    files: Sequence[Source], file_headers: Sequence[Header | None], loader: ImageLoader
) -> list[Header | None]:
    """Replaces the headers of localizers and label maps by None, and counts them as skipped.

    If `files` has no other image, they are the requested input, and are kept.
    """
    remaining = list(file_headers)
    if any(header and not header.auxiliary_kind for header in file_headers):
        for index, header in enumerate(file_headers):
            if header and header.auxiliary_kind:
                loader.skipped[str(files[index])], remaining[index] = header.auxiliary_kind, None
    return remaining


def read_headers(files: Sequence[Source], root: Path, loader: ImageLoader) -> list[Header | None]:
    """Returns None for a file that is not an image. Does not open PNG, JPEG, TIFF or BMP files."""
    file_headers: list[Header | None] = [
        _LABEL_MAP_HEADER if is_label_map(file.files[0]) else _EMPTY_HEADER for file in files
    ]
    unknown_indices = [
        index for index, file in enumerate(files) if not get_format_by_name(file.files[0])
    ]
    if unknown_indices:
        from tfcommon.io.dicom.header import Placement

        sources = [files[index] for index in unknown_indices]
        entries, _ = read_cached(loader, root, Header, _read_header, sources, "Reading headers")
        for index, entry in zip(unknown_indices, entries, strict=True):
            if entry is None:
                file_headers[index] = None
                continue
            identifiers, placements, auxiliary_kind = entry[0]
            file_headers[index] = Header(
                PatientIdentifiers(*identifiers),
                [Placement(*fields) for fields in placements],
                auxiliary_kind,
            )
    return file_headers


def _read_header(source: Source) -> tuple[Any, None]:
    if detect_format(source.files[0]) != "dicom":
        return [(), (), None], None
    from tfcommon.io.dicom import header

    dataset = header.open_image(source.files[0], pixels=False)
    placements = [list(vars(placement).values()) for placement in header.read_placements(dataset)]
    auxiliary_kind = "localizer" if header.is_localizer(dataset) else None
    return [astuple(header.read_identifiers(dataset)), placements, auxiliary_kind], None
