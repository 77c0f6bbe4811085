"""Identifies the patient of each rating, so that no patient is on both sides of a split."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tfaddle.data.rating_table import Rating
from tfcommon.data.decoding import ScanMetadata
from tfcommon.data.identities import list_scan_identities
from tfcommon.data.splits import find_placeholders
from tfcommon.errors import InputError
from tfcommon.tables.reader import fold_name
from tfcommon.types import Array


def list_identities(
    rating: Rating, metadata: ScanMetadata, placeholder_ids: Collection[str] = ()
) -> list[str]:
    """Lists the keys that link a row to others.

    These are its pixel digest (always first), its patient or else its study, and its DICOM ids.
    """
    pixel_identity, *header_identities = list_scan_identities(metadata, placeholder_ids)
    identities = [pixel_identity]
    if rating.patient:
        identities.append(f"patient {fold_name(rating.patient)}")
    elif rating.study:
        identities.append(f"study {fold_name(rating.study)}")
    identities += header_identities
    # A table's ids may be pseudonyms, so a header id is a patient id only if the row has none.
    if header_identities and not rating.patient:
        identities.append(f"patient {fold_name(metadata.patient)}")
    if metadata.study and metadata.study not in placeholder_ids:
        identities.append(f"uid {metadata.study}")
    return identities


def find_placeholder_ids(
    ratings: Sequence[Rating], metadata: Mapping[str, ScanMetadata]
) -> set[str]:
    """DICOM patient ids and study UIDs that most images, or three named patients, share."""
    placeholders = find_placeholders([scan.patient for scan in metadata.values()])
    placeholders |= find_placeholders([scan.study for scan in metadata.values()])
    patients_by_dicom_id = defaultdict(set)
    for rating in ratings:
        if rating.patient:
            patients_by_dicom_id[metadata[rating.file].patient].add(rating.patient)
            patients_by_dicom_id[metadata[rating.file].study].add(rating.patient)
    return placeholders | {
        dicom_id for dicom_id, ids in patients_by_dicom_id.items() if dicom_id and len(ids) > 2
    }


def require_enough_patients(groups: Array) -> None:
    if (group_count := len(np.unique(groups))) < 3:
        raise InputError(
            "Training needs at least three different patients (or images), so that one can be "
            f"held out, but there are {group_count}. Check the patient column."
        )


def average_by_study(values: Array, studies: Sequence[object] | Array) -> Array:
    """The mean of `values` over each study's images, in the order in which studies first occur."""
    index_by_study: dict[object, int] = {}
    indices = np.array([index_by_study.setdefault(study, len(index_by_study)) for study in studies])
    sums = np.zeros((len(index_by_study), *values.shape[1:]))
    np.add.at(sums, indices, values)
    return (sums.T / np.bincount(indices)).T.astype(np.float32)
