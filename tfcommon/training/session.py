"""Locks a run directory for training, and loads the state to resume from."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tfcommon.distribute.context import DistributionContext
from tfcommon.errors import InputError, ModelCollapseError, TrainingError
from tfcommon.files import remove_partials
from tfcommon.progress import Progress
from tfcommon.runs.directory import RunDirectory
from tfcommon.runs.job import Job
from tfcommon.runs.migrations import FORMAT_1_LOCK_FILE
from tfcommon.runs.record import RunResults, RunSetup
from tfcommon.training.checkpoint import Checkpoint, describe_differences


@dataclass(frozen=True)
class TrainingSession:
    """A run that is being trained.

    Attributes:
        setup: Its data description and settings, as `run.json` will hold them.
        checkpoint: The checkpoint to resume from, if any.
        is_done: Whether `--resume` found the run finished.
    """

    job: Job
    context: DistributionContext
    setup: RunSetup
    progress: Progress
    checkpoint: Checkpoint | None
    is_done: bool

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.job.out)

    def save_run(
        self,
        model: Any,
        history: Mapping[str, Sequence[float]],
        results: RunResults,
        keep_checkpoint: bool = False,
    ) -> None:
        summary = {"trained_with": self.context.description, "epochs": len(history["loss"])}
        self.directory.write_run(model, history, {**self.setup, **summary, **results})
        if not keep_checkpoint:
            self.directory.checkpoint_file.unlink(missing_ok=True)


@contextmanager
def open_session(
    job: Job, context: DistributionContext, setup: RunSetup, progress: Progress
) -> Iterator[TrainingSession]:
    import tensorflow as tf

    directory, errors = RunDirectory(job.out), tf.errors
    try:
        with ExitStack() as stack:
            if context.cluster.is_chief:
                stack.enter_context(_lock_directory(directory))
            _require_same_setup(context, {**setup, "resume": job.resume})
            checkpoint, is_done = None, False
            if job.resume:
                checkpoint, is_done = _load_start_state(job, context, setup, progress)
            yield TrainingSession(job, context, setup, progress, checkpoint, is_done)
    except errors.ResourceExhaustedError as error:
        raise TrainingError(
            "The device ran out of memory. Lower --batch-size or --size."
        ) from error
    except errors.OpError as error:
        if context.cluster.workers == 1:
            raise
        raise TrainingError(
            f"Training across workers failed, as it does when a worker disconnects "
            f"({type(error).__name__}). Restart all workers with --resume."
        ) from error


@contextmanager
def _lock_directory(directory: RunDirectory) -> Iterator[None]:
    checkpoint_directory = directory.checkpoint_file.parent
    with directory.acquire_lock():
        try:
            remove_partials(checkpoint_directory)
            yield
        except ModelCollapseError:
            directory.checkpoint_file.unlink(missing_ok=True)
            raise
        finally:
            with suppress(OSError):
                if not directory.checkpoint_file.exists():
                    (checkpoint_directory / FORMAT_1_LOCK_FILE).unlink(missing_ok=True)
                    checkpoint_directory.rmdir()
            if list(directory.path.iterdir()) == [directory.lock_file]:
                shutil.rmtree(directory.path, ignore_errors=True)


def _require_same_setup(context: DistributionContext, setup: Mapping[str, Any]) -> None:
    chief_setup = json.loads(context.broadcast_bytes(json.dumps(setup).encode()))
    changes = describe_differences(chief_setup, setup)
    if context.reduce_max([bool(changes)])[0]:
        detail = f"here {changes}" if changes else "another worker differs. Its log says how"
        raise InputError(f"Every worker needs the chief's data and settings, but {detail}.")


def _load_start_state(
    job: Job, context: DistributionContext, setup: RunSetup, progress: Progress
) -> tuple[Checkpoint | None, bool]:
    directory, is_chief = RunDirectory(job.out), context.cluster.is_chief
    checkpoint_file = directory.checkpoint_file
    data = context.broadcast_bytes(
        checkpoint_file.read_bytes() if is_chief and checkpoint_file.exists() else b""
    )
    checkpoint = Checkpoint.from_bytes(data, checkpoint_file) if data else None
    record = None
    if is_chief and not checkpoint and directory.find_record_file() is not None:
        record = directory.read_record(setup["kind"])
    record_json = context.broadcast_bytes(json.dumps(record).encode())
    stored_setup = checkpoint.metadata["setup"] if checkpoint else json.loads(record_json)
    changes = ""
    if stored_setup:
        compared_setup = _drop_mutable_settings(setup, stored_setup, checkpoint)
        changes = describe_differences(stored_setup, compared_setup)
    # With both --resume and --overwrite, a finished run with a different setup is replaced.
    if not stored_setup or (changes and job.overwrite and not checkpoint):
        progress.note(
            f"{directory.path} has no checkpoint yet, so training starts from the beginning."
        )
        return None, False
    if changes:
        raise InputError(
            f"Cannot resume {directory.path}: {changes}. Pass the original data and settings, or "
            "start again with --overwrite in place of --resume."
        )
    if checkpoint:
        progress.note(
            f"Resuming after {checkpoint.metadata.get('unit', 'step')} "
            f"{checkpoint.metadata['step']:,}."
        )
    else:
        progress.note(f"{directory.path} has finished training already.")
    return checkpoint, not checkpoint


def _drop_mutable_settings(
    setup: Mapping[str, Any], stored_setup: Mapping[str, Any], checkpoint: Checkpoint | None
) -> dict[str, Any]:
    """`setup` without the entries that `--resume` lets differ from `stored_setup`."""
    fixed_setup = dict(setup)
    # `enrol` appends raters to a finished run.
    raters, stored_raters = setup.get("raters"), stored_setup.get("raters") or []
    if raters and stored_raters[: len(raters)] == raters:
        del fixed_setup["raters"]
    # Settings that a later release added do not apply to the stored run.
    names = set(stored_setup["settings"])
    if checkpoint and checkpoint.metadata.get("is_extendable"):
        names -= {"epochs", "minutes"}
    fixed_setup["settings"] = {k: v for k, v in setup["settings"].items() if k in names}
    return fixed_setup
