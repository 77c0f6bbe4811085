"""Atomic file writes, file locks, file hashes, and checks of write permission and disk space."""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tfcommon.errors import InputError

_MIN_FREE_BYTES = 1 << 20
_STAGING_PREFIX = ".partial-"
_STAGING_LOCK_NAME = re.compile(r"\.partial-[0-9a-f]{16}\.lock")
# Version 0.1 staged in a `tempfile.mkdtemp` directory, without a lock.
_MKDTEMP_NAME = re.compile(r"\.partial-[a-z0-9_]{8}")


def hash_file(path: Path) -> str:
    """The first 32 hexadecimal digits of the SHA-256 of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _find_existing_ancestor(directory: Path) -> Path:
    return next(path for path in (directory, *directory.absolute().parents) if path.exists())


def require_writable(directory: Path, fix: str = "Choose another directory.") -> None:
    """Raises `InputError` if `directory` cannot be created or written to. Call it early."""
    try:
        tempfile.TemporaryFile(dir=_find_existing_ancestor(directory)).close()
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}. {fix}") from error
    require_space(directory, _MIN_FREE_BYTES, fix)


def require_space(
    directory: Path,
    required_bytes: float,
    fix: str = "Free disk space, or choose another directory.",
) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(_find_existing_ancestor(directory)).free):
        raise InputError(
            f"{directory} needs about {required_bytes / 1e6:,.0f} MB of disk space, and has "
            f"{free_bytes / 1e6:,.0f} MB. {fix}"
        )


@contextmanager
def hold_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Holds an exclusive file lock, and deletes its file afterwards.

    Args:
        timeout: Seconds until `filelock.Timeout`, an `OSError`. Negative waits without limit.
    """
    with FileLock(path, timeout=timeout):
        try:
            yield
        finally:
            # A waiter that has opened the file sees that it is unlinked, and opens a new one.
            with suppress(OSError):
                path.unlink()


@contextmanager
def make_staging_directory(directory: Path) -> Iterator[Path]:
    """Yields a hidden subdirectory of `directory`, from which a rename into it is atomic.

    It exists only while its lock file is held, so `remove_partials` can tell that it is in use.
    Parent directories that were created for it are removed again if they stay empty.
    """
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    remove_partials(directory)
    path = directory / f"{_STAGING_PREFIX}{secrets.token_hex(8)}"
    try:
        with hold_lock(path.with_name(f"{path.name}.lock")):
            path.mkdir(mode=0o700)
            try:
                yield path
            finally:
                shutil.rmtree(path)
    finally:
        with suppress(OSError):
            for created in created_directories:
                created.rmdir()


def remove_partials(directory: Path) -> None:
    """Removes the staging directories that killed writers left. Those in use are kept."""
    for path in directory.glob(f"{_STAGING_PREFIX}*"):
        # Its writer may be alive, or it may belong to another account.
        with suppress(OSError):
            if _STAGING_LOCK_NAME.fullmatch(path.name):
                with hold_lock(path, timeout=0):
                    shutil.rmtree(path.with_suffix(""))
            elif _MKDTEMP_NAME.fullmatch(path.name) and path.lstat().st_mode & 0o777 == 0o700:
                shutil.rmtree(path)


@contextmanager
def write_atomically(target: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which replaces `target` if the block ends without an error.

    Args:
        durable: Whether to `fsync` before the rename, so that the file survives a power failure.
    """
    with make_staging_directory(target.parent) as directory:
        yield directory / target.name
        if durable:
            with (directory / target.name).open("rb+") as file:
                os.fsync(file.fileno())
        (directory / target.name).replace(target)
