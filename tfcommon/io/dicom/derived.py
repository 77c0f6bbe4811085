"""Writes generated images as a DICOM series, marked synthetic, with the source geometry."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.valuerep import DSfloat

from tfcommon.io.dicom import header
from tfcommon.io.scan import Source
from tfcommon.types import Array

# The attributes that a PACS needs to associate an image with its study.
_PATIENT_STUDY_KEYWORDS = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "StudyDescription", "AccessionNumber"),
    "ReferringPhysicianName",
)
# By the functional group that contains them in an enhanced file.
_FRAME_GEOMETRY_KEYWORDS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness", "SpacingBetweenSlices"],
}
_SHARED_GEOMETRY_KEYWORDS = (
    *("FrameOfReferenceUID", "PositionReferenceIndicator", "PixelAspectRatio", "Laterality"),
    *("ImagerPixelSpacing", "BodyPartExamined"),
)
# Rounding up can add 1.
_MAX_STORED_VALUE = 65534


def write_derived_series(
    output_directory: Path,
    frames: Array,
    source: Source,
    title: str,
    units: str,
    series_number_offset: int,
    max_value: float | None = None,
) -> None:
    """Writes each frame as a Secondary Capture image, a SOP class that any PACS accepts.

    Greyscale values are stored in 16 bits, with one Real World Value Mapping for the series. They
    are rounded up, so that no variance is understated or becomes zero. Colour values in [0, 1] are
    stored in 8 bits.

    Args:
        frames: Non-negative values of shape (frames, rows, columns, channels).
        series_number_offset: Added to the SeriesNumber of `source`.
        max_value: The greyscale value that is displayed as white. By default, the largest.
    """
    output_directory.mkdir(parents=True)
    is_grey = frames.shape[-1] == 1
    series_uid, fallback_study_uid = highdicom.UID(), highdicom.UID()
    slope = max(float(frames.max()), max_value or 0.0) / _MAX_STORED_VALUE or 1.0
    files = source.files if source.frames else source.files * len(frames)
    open_cached = lru_cache(1)(header.open_image)
    source_frames = zip(files, source.frames or range(len(frames)), frames, strict=True)
    for instance_number, (file, frame_index, values) in enumerate(source_frames, start=1):
        source_dataset = open_cached(file, False)
        source_series_number = abs(int(source_dataset.get("SeriesNumber") or 0)) % 10**6
        image = highdicom.sc.SCImage(
            np.ceil(values[..., 0].clip(0) / slope).astype(np.uint16)
            if is_grey
            else np.rint(255 * values.clip(0, 1)).astype(np.uint8),
            photometric_interpretation="MONOCHROME2" if is_grey else "RGB",
            bits_allocated=16 if is_grey else 8,
            coordinate_system="PATIENT",
            patient_orientation=("L", "P"),
            study_instance_uid=source_dataset.get("StudyInstanceUID") or fallback_study_uid,
            series_instance_uid=series_uid,
            series_number=source_series_number + series_number_offset,
            sop_instance_uid=highdicom.UID(),
            instance_number=instance_number,
            manufacturer="tfaddle",
            software_versions=version("tfaddle"),
            series_description=f"SYNTHETIC {title}",
            specific_character_set="ISO_IR 192",
        )
        _copy_attributes(source_dataset, _PATIENT_STUDY_KEYWORDS, image)
        image.ImageType, image.ConversionType = ["DERIVED", "SECONDARY", "SYNTHETIC"], "SYN"
        image.SyntheticData = "YES"
        image.DerivationDescription = (
            f"Made by a neural network, not for diagnosis: {title}, {units}"
        )
        image.SourceImageSequence = [_make_reference(source_dataset, frame_index)]
        _copy_geometry(source_dataset, frame_index, image)
        if is_grey:
            _add_value_mapping(image, slope, units)
        image.save_as(output_directory / f"{instance_number:05}.dcm")


def _add_value_mapping(image: Dataset, slope: float, units: str) -> None:
    """Sets a window over the stored values, and `slope` as their Real World Value Mapping.

    RescaleSlope cannot hold `slope`: DCMTK truncates rescaled values to integers before any window
    or VOI LUT, so it renders values from 0 to 1 as black.
    """
    image.WindowCenter, image.WindowWidth = (_MAX_STORED_VALUE + 1) / 2, _MAX_STORED_VALUE + 1
    image.RealWorldValueMappingSequence = [
        highdicom.pm.RealWorldValueMapping(
            lut_label="SYNTHETIC",
            lut_explanation=units or "no units",
            unit=codes.UCUM.NoUnits,
            value_range=(0, 65535),
            slope=slope,
            intercept=0,
        )
    ]


def _copy_attributes(source_dataset: Dataset, keywords: Sequence[str], image: Dataset) -> None:
    for keyword in keywords:
        if keyword in source_dataset:
            image.add(source_dataset[keyword])


def _make_reference(source_dataset: Dataset, frame_index: int) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = source_dataset.get("SOPClassUID")
    item.ReferencedSOPInstanceUID = source_dataset.get("SOPInstanceUID")
    if header.get_frame_count(source_dataset) > 1:
        item.ReferencedFrameNumber = frame_index + 1
    purpose = codes.DCM.SourceImageForImageProcessingOperation
    item.PurposeOfReferenceCodeSequence = [highdicom.sr.CodedConcept.from_code(purpose)]
    item.SpatialLocationsPreserved = "YES"
    return item


def _copy_geometry(source_dataset: Dataset, frame_index: int, image: Dataset) -> None:
    image.PatientOrientation = source_dataset.get("PatientOrientation")
    for group, keywords in _FRAME_GEOMETRY_KEYWORDS.items():
        attributes = header.get_frame_attributes(source_dataset, frame_index, group)
        _copy_attributes(attributes, keywords, image)
    _copy_attributes(source_dataset, _SHARED_GEOMETRY_KEYWORDS, image)
    if header.is_spect_volume(source_dataset):
        position, orientation = header.get_position_and_orientation(source_dataset, frame_index)
        image.ImagePositionPatient = [DSfloat(value, auto_format=True) for value in position]
        image.ImageOrientationPatient = [DSfloat(value, auto_format=True) for value in orientation]
    if "ImageOrientationPatient" in image:
        del image.PatientOrientation
