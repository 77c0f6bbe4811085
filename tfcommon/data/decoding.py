"""Decodes sets of images, either for their metadata or into preprocessed frames in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from tfcommon.data.cache import read_cached
from tfcommon.data.frames import Frames
from tfcommon.data.loader import ImageLoader
from tfcommon.data.preprocessing import Preprocessing
from tfcommon.errors import InputError
from tfcommon.io.formats import get_format_by_name
from tfcommon.io.reader import decode_scan
from tfcommon.io.scan import ReadOptions, Scan, Source, select_even_indices, to_uint16
from tfcommon.types import Array

_DIGEST_FRAME_COUNT = 8
_IMAGE_SAMPLE_SIZE = 256
_VOLUME_SAMPLE_SIZE = 12
MAX_DEFAULT_SIZE = 256


class FrameSelection(Enum):
    """Which slices of a volume are kept. A clip keeps all of its frames."""

    ALL = auto()
    NONEMPTY = auto()
    # One rated image: the nonempty slices, or all of a blank volume. Its digest covers
    # `_DIGEST_FRAME_COUNT` of the frames, as the hashes in stored runs do.
    RATED = auto()


class ScanMetadata(NamedTuple):
    """The properties of a `Scan` without its pixels. A tuple, since an archive has very many.

    Attributes:
        shape: The shape of `Scan.pixels`.
        frame_count: The number of selected frames, which are those in the cache.
        plane: `Grid.acquired_plane` for a volume, otherwise None.
        corners: `Grid.corners` for a volume, otherwise None.
    """

    digest: str
    shape: Sequence[int]
    frame_count: int
    aspect: float
    spacing: Sequence[float] | None
    patient: str
    study: str
    plane: str | None
    corners: Sequence[Sequence[float]] | None

    @classmethod
    def from_scan(cls, scan: Scan, frame_count: int) -> ScanMetadata:
        grid = scan.grid if scan.filled is not None else None
        return cls(
            *(scan.digest, scan.pixels.shape, frame_count, scan.aspect, scan.spacing),
            *(scan.identifiers.patient, scan.identifiers.study),
            grid.acquired_plane if grid else None,
            grid.corners.tolist() if grid else None,
        )


@dataclass(frozen=True)
class DecodedScans:
    """The metadata of each source (None if it has no image), and its frames in the cache.

    `starts` has the index of each source's first frame among all frames of the cache shard.
    """

    metadata: list[ScanMetadata | None]
    starts: Array
    frames: Frames

    def get_frames(self, source_indices: Sequence[int] | Array) -> Frames:
        """Returns all cached frames of the sources at `source_indices`, in that order."""
        spans = [
            (self.starts[index], metadata.frame_count)
            for index in source_indices
            if (metadata := self.metadata[index])
        ]
        return self.frames.select_subset(
            np.array([start + offset for start, count in spans for offset in range(count)], int)
        )


def read_metadata(
    sources: Sequence[Source],
    root: Path,
    read_options: ReadOptions,
    loader: ImageLoader,
    selection: FrameSelection,
) -> list[ScanMetadata | None]:
    """Decodes each source, to detect corrupt files and duplicates, and discards the pixels."""
    decode = partial(_decode_source, read_options, None, selection)
    entries, _ = read_cached(
        loader, root, (read_options, selection), decode, sources, "Reading images"
    )
    return [ScanMetadata(*entry[0]) if entry else None for entry in entries]


def decode_into_cache(
    sources: Sequence[Source],
    root: Path,
    preprocessing: Preprocessing,
    loader: ImageLoader,
    frames_per_source: float = 1,
    selection: FrameSelection = FrameSelection.NONEMPTY,
) -> DecodedScans:
    """Decodes and preprocesses the sources that are not yet cached."""
    read_options = preprocessing.get_read_options(loader.options.volume)
    settings = (read_options, preprocessing, selection)
    decode = partial(_decode_source, *settings)
    frame_shape = preprocessing.shape
    entries, pixels = read_cached(
        loader, root, settings, decode, sources, "Reading images", frame_shape, frames_per_source
    )
    return DecodedScans(
        [ScanMetadata(*entry[0]) if entry else None for entry in entries],
        np.array([entry[1] if entry else 0 for entry in entries]),
        Frames(pixels, np.arange(len(pixels))),
    )


def select_frames(scan: Scan, selection: FrameSelection) -> tuple[ScanMetadata, Array]:
    """Returns the scan's metadata and the selected frames."""
    pixels = scan.pixels
    if scan.filled is not None and selection is not FrameSelection.ALL:
        pixels = pixels[scan.evaluation_mask if selection is FrameSelection.RATED else scan.filled]
    if selection is FrameSelection.RATED and len(scan.pixels) > 1:
        scan = replace(scan, pixels=pixels[select_even_indices(len(pixels), _DIGEST_FRAME_COUNT)])
    return ScanMetadata.from_scan(scan, len(pixels)), pixels


def _decode_source(
    read_options: ReadOptions,
    preprocessing: Preprocessing | None,
    selection: FrameSelection,
    source: Source,
) -> tuple[Any, Array | None]:
    scan = decode_scan(source, read_options)
    metadata, pixels = select_frames(scan, selection)
    if preprocessing is None:
        return metadata, None
    return metadata, to_uint16(preprocessing(pixels, scan.aspect, scan.spacing))


def plan_preprocessing(
    datasets: Sequence[tuple[Path, Sequence[Source]]],
    loader: ImageLoader,
    size: int | None,
    selection: FrameSelection = FrameSelection.NONEMPTY,
    by_spacing: bool = False,
    max_default_size: int = MAX_DEFAULT_SIZE,
) -> tuple[Preprocessing, float]:
    """Infers the preprocessing from a sample of each dataset.

    The input has the sample's median aspect ratio, and three channels if any image has colour.

    Args:
        datasets: Pairs of a root directory and its sources.
        size: The longer side in pixels. Defaults to the sample's median, from 16 to
            `max_default_size`.
        by_spacing: Whether to fix the pixel spacing, if over half of the images have one.

    Returns:
        The preprocessing, and the mean number of selected frames per source.
    """

    def sample_metadata(plane: str) -> list[ScanMetadata]:
        read_options = ReadOptions(plane, loader.options.volume)
        sample: list[ScanMetadata] = []
        for root, sources in datasets:
            has_volumes = any(
                source.frames or get_format_by_name(source.files[0]) == "nifti"
                for source in sources[:99]
            )
            sample_size = _VOLUME_SAMPLE_SIZE if has_volumes else _IMAGE_SAMPLE_SIZE
            subset = [sources[index] for index in select_even_indices(len(sources), sample_size)]
            # This loader's failures are discarded: they recur when the whole dataset is read.
            sample_loader = ImageLoader(loader.options, use_cache=loader.use_cache)
            metadata = read_metadata(subset, root, read_options, sample_loader, selection)
            if not any(metadata):
                metadata = read_metadata(sources, root, read_options, loader, selection)
            sample += filter(None, metadata)
        if not sample:
            loader.report_failures()
            raise InputError(f"{datasets[0][0]} holds no image that can be read. Check the path.")
        return sample

    scans = sample_metadata(loader.options.plane or "axial")
    plane = loader.options.plane or mode([scan.plane for scan in scans if scan.plane] or ["axial"])
    if plane != (loader.options.plane or "axial"):
        scans = sample_metadata(plane)
    sides = np.array([(scan.shape[1] * scan.aspect, scan.shape[2]) for scan in scans])
    longer_side = round(np.median([max(scan.shape[1:3]) for scan in scans]))
    size = size or int(np.clip(longer_side, 16, max_default_size))
    aspect = float(np.median(sides[:, 0] / sides[:, 1]))
    shorter_side = max(min(size, 32), round(size * min(aspect, 1 / aspect)))
    height, width = (size, shorter_side) if aspect >= 1 else (shorter_side, size)
    fields_of_view = [
        max(scan_sides) * scan.spacing[1]
        for scan_sides, scan in zip(sides, scans, strict=True)
        if scan.spacing
    ]
    use_spacing = by_spacing and len(fields_of_view) > len(scans) / 2
    spacing = float(np.median(fields_of_view)) / size if use_spacing else None
    preprocessing = Preprocessing(
        height, width, max(scan.shape[3] for scan in scans), spacing, plane
    )
    return preprocessing, float(np.mean([scan.frame_count for scan in scans]))
