"""The input and output types of the image decoders, and the limits on image size."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from tfcommon.io.grid import Grid
from tfcommon.types import Array

MAX_PIXELS = 80_000_000
MAX_FRAMES = 20_000
MAX_VOXELS = 1 << 30


@dataclass(frozen=True, slots=True)
class Source:
    """The location of one image, clip or volume: a file, or the files of a DICOM series.

    Attributes:
        files: Absolute paths. A series has one for each slice, in slice order.
        frames: For a series, the frame index within each of `files`. Otherwise empty.
        name: The base name of the output files, and the key by which pairs are matched.
        display_path: The path that messages and tables display.
        required: Whether a table refers to the source, so that it must be an image.
        patient: The patient ID that a table gives the source, if any.
    """

    files: tuple[str, ...]
    frames: tuple[int, ...] = ()
    name: str = ""
    display_path: str = ""
    required: bool = False
    patient: str = ""

    def __str__(self) -> str:
        return self.display_path or self.files[0]


@dataclass(frozen=True)
class ReadOptions:
    """Options for decoding volumes.

    Attributes:
        plane: The anatomical plane in which volumes are sliced.
        volume: The zero-based index of the volume in a 4-D file or series. With None, 4-D input
            raises an error.
    """

    plane: str = "axial"
    volume: int | None = None


@dataclass(frozen=True, slots=True)
class PatientIdentifiers:
    """The PatientID, StudyInstanceUID and AccessionNumber of a DICOM file; otherwise empty."""

    patient: str = ""
    study: str = ""
    accession: str = ""


@dataclass(frozen=True)
class Region:
    """A crop: its row and column ranges within a frame of `shape` (height, width)."""

    rows: slice
    columns: slice
    shape: tuple[int, int]


@dataclass(frozen=True)
class Scan:
    """A decoded 2-D image, clip or volume.

    Attributes:
        pixels: float32 in [0, 1], of shape (frames, height, width, channels). The frames of a
            volume are its slices. A greyscale scan has one channel.
        spacing: The row spacing and the column spacing in millimetres, or None if unknown.
        aspect: The height of a pixel divided by its width.
        grid: The geometry of a volume, or None.
        region: The crop of an ultrasound frame that `pixels` contains, or None.
        filled: For a volume, a boolean mask of shape (frames,) of the non-empty slices.
        identifiers: The identifiers in the DICOM header.
        covered: For a volume of a pair, a boolean mask of the slices that both scans cover.
        bit_depth: 16 for a raster file that stores more than 8 bits per value, otherwise 8.
    """

    pixels: Array
    spacing: tuple[float, float] | None = None
    aspect: float = 1.0
    grid: Grid | None = None
    region: Region | None = None
    filled: Array | None = None
    identifiers: PatientIdentifiers = PatientIdentifiers()
    covered: Array | None = None
    bit_depth: int = 8

    @property
    def digest(self) -> str:
        """A hash of `pixels`, independent of the file name and of the lossless file format."""
        hasher = hashlib.sha256(str(self.pixels.shape).encode())
        for frame in self.pixels:
            hasher.update(to_uint16(frame).data)
        return hasher.hexdigest()[:32]

    @property
    def evaluation_mask(self) -> Array:
        """The boolean mask of the frames to evaluate, of shape (frames,).

        It excludes the empty slices of a volume, unless all of them are empty, and the slices that
        are not `covered`.
        """
        if self.filled is None or not self.filled.any():
            return np.ones(len(self.pixels), bool)
        return self.filled if self.covered is None else self.filled & self.covered

    def on_own_grid(self, frames: Array) -> Array:
        """Maps values that are aligned with `pixels` back to the voxel order of the source file.

        Args:
            frames: Shape (frames, height, width, channels), with the first three sizes of `pixels`.

        Returns:
            Shape (frames, rows, columns, channels) for DICOM, and (i, j, k, channels) for NIfTI.
            Values outside `region` are zero.
        """
        if self.region:
            uncropped = np.zeros((len(frames), *self.region.shape, frames.shape[-1]), frames.dtype)
            uncropped[:, self.region.rows, self.region.columns] = frames
            return uncropped
        return self.grid.to_voxels(frames) if self.grid else frames


class NotAnImageError(Exception):
    """A valid file that is not an image, and is skipped. The message is the reason."""


def to_uint16(pixels: Array) -> Array:
    """Quantises `pixels` in [0, 1] to 16 bits, which represent every 8-bit level exactly."""
    return (pixels * np.float32(65535) + np.float32(0.5)).astype(np.uint16, order="C")


def select_even_indices(frame_count: int, max_count: int | None) -> Array:
    """Returns the centre index of each of `max_count` equal intervals of `frame_count` frames.

    Returns all indices if `max_count` is None or exceeds `frame_count`.
    """
    selected_count = min(frame_count, max_count or frame_count)
    return (2 * np.arange(selected_count) + 1) * frame_count // (2 * selected_count)


def require_within_limits(frame_count: int, height: int, width: int) -> None:
    """Raises ValueError if the size in a header exceeds a limit. Call it before allocating."""
    if min(frame_count, height, width) < 1:
        raise ValueError("it has no pixels")
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}×{height} is over {MAX_PIXELS:,} pixels")
    if frame_count > MAX_FRAMES or math.prod((frame_count, height, width)) > MAX_VOXELS:
        raise ValueError(
            f"{frame_count:,} frames of {width}×{height} are over the limit of "
            f"{MAX_FRAMES:,} frames or {MAX_VOXELS:,} voxels"
        )
