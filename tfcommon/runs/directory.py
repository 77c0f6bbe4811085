"""The files of one training run, and the protocol that keeps them consistent."""

import csv
import json
import platform
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile

from filelock import FileLock, Timeout

from tfcommon.errors import InputError
from tfcommon.files import hash_file, remove_partials, write_atomically
from tfcommon.runs.migrations import FORMAT_VERSION, migrate_record
from tfcommon.runs.record import RunRecord
from tfcommon.tables.csv_files import write_csv


@dataclass(frozen=True)
class RunDirectory:
    """`model.keras`, `history.csv`, and `run.json`, which names the model by its hash.

    Two files cannot be renamed atomically, so a commit writes the new record to
    `pending_record_file`, renames the model into place, and then renames the record. The pending
    record is current exactly if it names the model that is in place.
    """

    path: Path

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def pending_record_file(self) -> Path:
        return self.path / "run.pending.json"

    @property
    def model_file(self) -> Path:
        return self.path / "model.keras"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoints" / "latest.npz"

    @property
    def lock_file(self) -> Path:
        return self.path / ".run.lock"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Excludes other writers, and finishes or removes what a killed one left. Reentrant."""
        lock = FileLock(self.lock_file, timeout=0, is_singleton=True)
        try:
            acquired = lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another command is writing to {self.path}. Wait for it to end, and repeat this "
                "one."
            ) from error
        with acquired:
            if lock.lock_counter == 1:
                remove_partials(self.path)
                if self.find_record_file() == self.pending_record_file:
                    self.pending_record_file.replace(self.record_file)
                self.pending_record_file.unlink(missing_ok=True)
            yield

    def write_run(
        self,
        model: Any,
        history: Mapping[str, Sequence[float]],
        record: Mapping[str, Any],
    ) -> None:
        """Stores a newly trained model. It inherits the `run_id` of a run that it replaces."""
        versions = {name: version(name) for name in ("tfaddle", "keras", "tensorflow", "numpy")}
        versions["python"] = platform.python_version()
        run_id = self.find_run_id() or secrets.token_hex(8)
        header = {"format_version": FORMAT_VERSION, "versions": versions, "run_id": run_id}
        self.update_run(model, {**record, **header})
        with write_csv(self.path / "history.csv", ["epoch", *history]) as write:
            for epoch, values in enumerate(zip(*history.values(), strict=True), start=1):
                write([epoch, *map(float, values)])

    def update_run(self, model: Any, record: Mapping[str, Any]) -> RunRecord:
        """Commits a model and its record together. Returns the record with the new `model_id`."""
        # A finished run has no use for the optimizer state, which is twice the size of the weights.
        model.optimizer, model.compiled = None, False
        with self.acquire_lock():
            with write_atomically(self.model_file, durable=True) as staged_model:
                model.save(staged_model)
                committed = {**record, "model_id": _compute_model_id(staged_model)}
                with write_atomically(self.pending_record_file, durable=True) as staged_record:
                    text = json.dumps(committed, indent=1, ensure_ascii=False)
                    staged_record.write_text(text, encoding="utf-8")
            self.pending_record_file.replace(self.record_file)
        return cast(RunRecord, committed)

    def find_record_file(self) -> Path | None:
        """The file that describes the current `model.keras`, or None without a finished run."""
        with suppress(FileNotFoundError, NotADirectoryError):
            pending = json.loads(self.pending_record_file.read_text(encoding="utf-8"))
            if pending["model_id"] == _compute_model_id(self.model_file):
                return self.pending_record_file
        return self.record_file if self.record_file.is_file() else None

    def find_run_id(self) -> str | None:
        """None unless the directory holds a finished run that this release can read."""
        try:
            return self.read_record()["run_id"]
        except InputError:
            return None

    def read_record(self, kind: str | None = None) -> RunRecord:
        """Returns the record in the current format. `kind` is the library that must own it."""
        if not ((file := self.find_record_file()) and self.model_file.is_file()):
            raise InputError(
                f"{self.path} is not a finished run: it needs run.json and model.keras. "
                f"Give the directory that `{kind} train --out` wrote."
            )
        try:
            record = json.loads(file.read_text(encoding="utf-8"))
            stored_kind, stored_version = record["kind"], int(record["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged. Restore it from a copy.") from error
        if kind not in (None, stored_kind):
            raise InputError(f"{self.path} is a {stored_kind} run. Open it with `{stored_kind}`.")
        if stored_version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {stored_version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade tfaddle."
            )
        return cast(RunRecord, migrate_record(record, lambda: _compute_model_id(self.model_file)))

    def read_history(self) -> dict[str, list[float]]:
        """The columns of `history.csv`: none if it is gone, or if the run was joined."""
        if not (path := self.path / "history.csv").exists():
            return {}
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        if not rows:
            return {}
        columns = {name: [float(row[name] or "nan") for row in rows] for name in rows[0]}
        return {**columns, "epoch": [int(row["epoch"]) for row in rows]}

    def read_model(self, model_id: str | None = None) -> Any:
        """Loads `model.keras`, which must have the `model_id` of the caller's record."""
        import keras

        try:
            model = keras.saving.load_model(
                self.model_file.absolute(), compile=False, safe_mode=True
            )
        except (ValueError, OSError, BadZipFile) as error:
            raise InputError(
                f"Cannot open {self.model_file}: {error} Restore it from a copy."
            ) from error
        # Hashing after loading also detects a commit during the load.
        if model_id not in (None, _compute_model_id(self.model_file)):
            raise InputError(
                f"{self.model_file} is not the model that run.json described. If another command "
                "has just updated the run, repeat this one. Otherwise restore both from one copy."
            )
        return model


def _compute_model_id(model_file: Path) -> str:
    return hash_file(model_file)[:16]
