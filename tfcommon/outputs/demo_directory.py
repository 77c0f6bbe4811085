"""Lets a demo replace an earlier, unmodified demo, and nothing else."""

import re
from pathlib import Path

from tfcommon.errors import InputError
from tfcommon.files import hash_file, require_writable
from tfcommon.outputs.manifest import MANIFEST_FILE, Output, open_manifest

_MARKER_FILE = "SYNTHETIC.txt"
# Existing demo directories are recognised by this exact text.
_MARKER_TEXT = b"Everything in this folder comes from synthetic data."
_MANIFEST_KEY = "demo"
_TRANSLATION_NAME = re.compile(r"scores\.csv|.+_(mean\.png|(aleatoric|epistemic|lower|upper)\.tif)")


def claim_demo_directory(directory: Path) -> None:
    """Raises `InputError` unless `directory` is new, empty, or holds an unmodified demo.

    A demo that was interrupted, or written by version 0.1, is recognised by its marker file alone.
    """
    require_writable(directory)
    marker, translations = directory / _MARKER_FILE, directory / "translations"
    is_demo = marker.is_file() and marker.read_bytes().strip() == _MARKER_TEXT
    if not is_demo and directory.exists() and any(directory.iterdir()):
        raise InputError(f"{directory} holds other files. Give --out a new or empty directory.")
    with open_manifest(translations) as manifest:
        manifest.require_replaceable(manifest.outputs)
    with open_manifest(directory) as manifest:
        manifest.require_replaceable(manifest.outputs)
        if manifest.outputs.pop(_MANIFEST_KEY, None):
            manifest.save()
        elif not (translations / MANIFEST_FILE).exists():
            for file in translations.glob("*"):
                if _TRANSLATION_NAME.fullmatch(file.name):
                    file.unlink()
    directory.mkdir(parents=True, exist_ok=True)
    marker.write_bytes(_MARKER_TEXT + b"\n")


def record_demo_outputs(directory: Path) -> None:
    """Records the data and the model that were written since `claim_demo_directory`."""
    start_time = (directory / _MARKER_FILE).stat().st_mtime_ns
    hashes = {
        file.relative_to(directory).as_posix(): [hash_file(file)]
        for file in [*directory.glob("data/**/*"), directory / "run/model.keras"]
        if file.is_file() and file.stat().st_mtime_ns >= start_time
    }
    with open_manifest(directory) as manifest:
        manifest.outputs[_MANIFEST_KEY] = Output(hashes)
        manifest.save()
