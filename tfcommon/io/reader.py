"""Dispatches a file or a DICOM series to the decoder for its format."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from tfcommon.io.formats import detect_format
from tfcommon.io.resampling import ResampledSource, resample_scan
from tfcommon.io.scan import NotAnImageError, ReadOptions, Scan, Source

# Resolved lazily, so that only the libraries of the formats in use are imported.
_READERS = {
    "raster": "tfcommon.io.raster:read_raster",
    "nifti": "tfcommon.io.nifti:read_nifti",
    "dicom": "tfcommon.io.dicom.decoding:read_dicom",
}


@dataclass(frozen=True)
class ReadFailure:
    """Why a source was not read. `skipped` is true for a valid file that is not an image."""

    reason: str
    skipped: bool = False


def decode_scan(source: Source, options: ReadOptions) -> Scan:
    if isinstance(source, ResampledSource):
        scan = decode_scan(source.original, options)
        return resample_scan(scan, decode_scan(source.reference, options)) or scan
    return resolve_name(_READERS[detect_format(source.files[0])])(source, options)


def try_read[T](read_source: Callable[[Source], T], source: Source) -> T | ReadFailure:
    """Returns `read_source(source)`, or a `ReadFailure` if it raises. Suppresses warnings."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return read_source(source)
        except NotAnImageError as error:
            return ReadFailure(str(error), skipped=True)
        # The decoders raise almost any type of error on a damaged file.
        except Exception as error:
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            return ReadFailure(" ".join(reason.split()))
