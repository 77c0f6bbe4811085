"""The identities that link an image to others of the same subject."""

from collections.abc import Collection

from tfcommon.data.decoding import ScanMetadata


def list_scan_identities(metadata: ScanMetadata, placeholder_ids: Collection[str]) -> list[str]:
    """Lists a scan's pixel digest, then its DICOM PatientID unless that is empty or a placeholder.

    Stored runs hold hashes of these strings, so their format must not change.
    """
    identities = [f"pixels {metadata.digest}"]
    if metadata.patient and metadata.patient not in placeholder_ids:
        identities.append(f"header {metadata.patient}")
    return identities
