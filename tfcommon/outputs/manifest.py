"""Records which files of a directory the commands wrote, so that they replace no others."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath

from tfcommon.errors import InputError, format_list
from tfcommon.files import hash_file, hold_lock, write_atomically

MANIFEST_FILE = ".tfaddle-outputs.json"
_LOCK_FILE = ".tfaddle-outputs.lock"


class OutputConflictError(InputError):
    """An output would replace something that is not an unmodified earlier output."""

    def __init__(self, problem: str, fix: str = "Move it away, or choose another --out.") -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return f"{self.problem}. {self.fix}"


@dataclass(frozen=True)
class Output:
    """Files that are written and replaced together, such as a page and its charts.

    Attributes:
        hashes: For each relative path, the hashes that its content may have: one, or both the
            old and the new while it is being replaced.
    """

    hashes: dict[str, list[str]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StagedOutput:
    """An `Output` whose files are complete in `staging_directory`, in the order of their moves."""

    key: str
    staging_directory: Path
    output: Output

    @classmethod
    def from_files(
        cls, key: str, staging_directory: Path, names: Iterable[str], **metadata: str
    ) -> StagedOutput:
        hashes = {name: [hash_file(staging_directory / name)] for name in names}
        return cls(key, staging_directory, Output(hashes, metadata))


@contextmanager
def open_manifest(directory: Path) -> Iterator[Manifest]:
    """Yields the manifest of `directory`, and makes other commands wait until the block ends."""
    if not directory.is_dir():
        yield Manifest(directory, {})
        return
    with hold_lock(directory / _LOCK_FILE):
        yield Manifest(directory, _read_outputs(directory))


@dataclass
class Manifest:
    """The outputs in `directory` by key, without the files that have been deleted since."""

    directory: Path
    outputs: dict[str, Output]

    def adopt_files(self, key: str, names: Iterable[str]) -> None:
        """Adds files that the caller recognises by their content, unless they are recorded."""
        recorded = {name.casefold() for output in self.outputs.values() for name in output.hashes}
        for name in names:
            if name.casefold() not in recorded:
                hashes = self.outputs.setdefault(key, Output()).hashes
                hashes[name] = [hash_file(self.directory / name)]

    def require_directory(self, name: str | PurePath) -> None:
        """Raises `OutputConflictError` if a file or link is at `name` or any parent of it."""
        for part in (PurePath(name), *PurePath(name).parents):
            path = self.directory / part
            if part.name and (path.is_symlink() or (path.exists() and not path.is_dir())):
                raise OutputConflictError(f"{path} is a file or a link, not a directory")

    def require_replaceable(
        self, keys: Collection[str], names: Iterable[str] = (), inputs: Iterable[str | Path] = ()
    ) -> None:
        """Raises `OutputConflictError` unless the outputs `keys` can be replaced by files `names`.

        Args:
            inputs: Files that the command reads, which it may not replace either.
        """
        hashes = self._merge_hashes(keys)
        # On a case-insensitive file system, a new name may open a file recorded in another case.
        folded = {name.casefold(): value for name, value in hashes.items()}
        all_names = sorted({*hashes, *names})
        for parent in {PurePath(name).parent for name in all_names}:
            self.require_directory(parent)
        existing = [name for name in all_names if os.path.lexists(self.directory / name)]
        _require_not_inputs([self.directory / name for name in existing], inputs)
        conflicts = []
        for name in existing:
            expected_hashes = hashes.get(name, folded.get(name.casefold()))
            if reason := _describe_conflict(self.directory / name, expected_hashes):
                conflicts.append(f"{self.directory / name} {reason}")
        if len(conflicts) > 1:
            raise OutputConflictError(
                format_list(conflicts), "Move them away, or choose another --out."
            )
        if conflicts:
            raise OutputConflictError(conflicts[0])

    def replace_outputs(
        self, staged_outputs: Sequence[StagedOutput], removed_keys: Collection[str] = ()
    ) -> None:
        """Moves the staged files into `directory`, and deletes the other files of their keys.

        The manifest lists both the old and the new hashes before any file changes, so every file
        is still recognised after a kill at any point.

        Args:
            removed_keys: Other outputs to delete.
        """
        keys = {*removed_keys, *(staged.key for staged in staged_outputs)}
        moves = {
            name: staged.staging_directory / name
            for staged in staged_outputs
            for name in staged.output.hashes
        }
        self.require_replaceable(keys, moves)
        old_hashes = self._merge_hashes(keys)
        for staged in staged_outputs:
            pending = dict(self.outputs.get(staged.key, Output()).hashes)
            for name, hashes in staged.output.hashes.items():
                pending[name] = [*old_hashes.get(name, []), *hashes]
            self.outputs[staged.key] = Output(pending, staged.output.metadata)
        self.save()
        for name in old_hashes.keys() - moves.keys():
            self._delete_file(name)
        for name, staged_file in moves.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            staged_file.replace(self.directory / name)
        for key in removed_keys:
            self.outputs.pop(key, None)
        self.outputs |= {staged.key: staged.output for staged in staged_outputs}
        self.save()

    def save(self) -> None:
        entries = {key: asdict(output) for key, output in self.outputs.items()}
        with write_atomically(self.directory / MANIFEST_FILE, durable=True) as staged_file:
            staged_file.write_text(json.dumps({"outputs": entries}, sort_keys=True))

    def _merge_hashes(self, keys: Collection[str]) -> dict[str, list[str]]:
        merged: dict[str, list[str]] = {}
        for key in keys:
            for name, hashes in self.outputs.get(key, Output()).hashes.items():
                merged.setdefault(name, []).extend(hashes)
        return merged

    def _delete_file(self, name: str) -> None:
        (self.directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in PurePath(name).parents[:-1]:
                (self.directory / parent).rmdir()


def _read_outputs(directory: Path) -> dict[str, Output]:
    path = directory / MANIFEST_FILE
    if not path.exists():
        return {}
    try:
        entries = json.loads(path.read_text(encoding="utf-8"))["outputs"]
        outputs = {
            key: Output(_select_existing(directory, entry["hashes"]), dict(entry["metadata"]))
            for key, entry in entries.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OutputConflictError(f"{path} is damaged") from error
    return {key: output for key, output in outputs.items() if output.hashes or output.metadata}


def _select_existing(directory: Path, hashes: Mapping[str, list[str]]) -> dict[str, list[str]]:
    # A manifest may be copied from elsewhere, and must not cause a deletion outside `directory`.
    if any(PurePath(name).anchor or ".." in PurePath(name).parts for name in hashes):
        raise ValueError("a path leaves the directory")
    return {name: list(hashes[name]) for name in hashes if os.path.lexists(directory / name)}


def _require_not_inputs(paths: Sequence[Path], inputs: Iterable[str | Path]) -> None:
    if not paths:
        return
    by_inode = {_get_inode(path): path for path in paths if path.exists()}
    for input_path in map(Path, inputs):
        if input_path.exists() and (path := by_inode.get(_get_inode(input_path))):
            raise OutputConflictError(
                f"{path} is an input of this command, and would be replaced",
                "Choose another --out.",
            )


def _get_inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _describe_conflict(path: Path, expected_hashes: list[str] | None) -> str | None:
    if path.is_symlink() or not path.is_file():
        return "is a link or a directory"
    # An empty file, as from `mktemp`, has nothing to lose.
    if not path.stat().st_size:
        return None
    if expected_hashes is None:
        return "is not an earlier output of this command"
    return None if hash_file(path) in expected_hashes else "has been modified since it was written"
