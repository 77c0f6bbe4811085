"""Console output: progress and errors on standard error, results on standard output."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tfcommon.errors import InputError, Interrupted, ServerError, TrainingError
from tfcommon.progress import Progress
from tfcommon.reports.elements import Table, format_value
from tfcommon.runtime import configure

_LOG_INTERVAL_SECONDS = 15


class CommandGroup(click.Group):
    """Turns the library's errors into one message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        configure()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except Interrupted as interruption:
            click.echo(str(interruption), err=True)
            ctx.exit(128 + interruption.signal)
        except (InputError, TrainingError, ServerError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(1 if isinstance(error, TrainingError | ServerError) else 2)


class ConsoleProgress(Progress):
    """Shows a live bar on a terminal, and otherwise logs a line at intervals."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True, markup=False, highlight=False, emoji=False),
            transient=True,
        )
        self.task_id = self.bar.add_task("", total=1, status="", visible=False)
        self.task, self.start_time, self.last_log_time = "", 0.0, 0.0

    def note(self, message: str) -> None:
        self.bar.console.print(message, soft_wrap=True)

    def update(self, task: str, fraction: float, detail: str = "") -> None:
        now = time.monotonic()
        if task != self.task:
            self.task, self.start_time, self.last_log_time = (
                task,
                now,
                now - _LOG_INTERVAL_SECONDS + 2,
            )
            self.start_fraction = fraction
        status = f"{fraction:.0%}"
        if self.start_fraction < fraction < 1:
            remaining_seconds = round(
                (now - self.start_time) * (1 - fraction) / (fraction - self.start_fraction)
            )
            status += f", {remaining_seconds // 60}:{remaining_seconds % 60:02} left"
        if detail:
            status += f"; {detail}"
        if fraction >= 1:
            self.task = ""
        if self.bar.console.is_terminal:
            self.bar.start()
            self.bar.update(
                self.task_id,
                description=task,
                completed=fraction,
                status=status,
                visible=fraction < 1,
            )
        elif (fraction < 1 and now - self.last_log_time >= _LOG_INTERVAL_SECONDS) or (
            fraction >= 1 and detail
        ):
            self.note(f"{task}: {status}")
            self.last_log_time = now


@contextmanager
def open_progress() -> Iterator[ConsoleProgress]:
    console_progress = ConsoleProgress()
    try:
        yield console_progress
    finally:
        if console_progress.bar.live.is_started:
            console_progress.bar.stop()


def print_result(result: Any, as_json: bool, format_result: Callable[[Any], str]) -> None:
    """Prints a result dataclass. JSON has no NaN, so an undefined metric is null."""
    fields = result if isinstance(result, dict) else asdict(result)
    click.echo(json.dumps(_replace_nan(fields)) if as_json else format_result(result))


def print_training_result(result: Any, as_json: bool, format_result: Callable[[Any], str]) -> None:
    if result is None:
        print_result(
            {"chief": False}, as_json, lambda _: "This worker is done. The chief writes the run."
        )
    else:
        print_result(result, as_json, format_result)


def _replace_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_table(table: Table) -> str:
    rows = [[format_value(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join([table.title, *lines])


def describe_report(run: str) -> str:
    from tfcommon.reports.page import find_run_report

    return f"Report: {find_run_report(Path(run))}"


def describe_export(saved_model: str | None) -> list[str]:
    return [f"SavedModel: {saved_model}"] if saved_model else []
