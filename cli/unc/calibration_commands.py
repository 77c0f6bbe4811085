"""The `tfunc` commands that calibrate and distil runs."""

from pathlib import Path
from typing import Any

import click

from .. import options
from ..console import open_progress, print_result
from ..options import PATH
from . import formatting
from .options import (
    force,
    make_false_alarms_option,
    pair_search,
    pairs,
    resolve_pair_arguments,
    reverse,
    show_images,
)


@click.command()
@options.run
@click.argument("source", type=PATH, required=False)
@click.argument("target", type=PATH, required=False)
@pairs
@pair_search
@make_false_alarms_option()
@reverse
@options.allow_seen
@force
@show_images
@options.add_export_options
@options.files
@options.as_json
def calibrate(run: Path, as_json: bool, **arguments: Any) -> None:
    """Calibrate intervals on aligned pairs or, without TARGET, the OOD detector on a new site.

    \b
    Example:
      tfunc calibrate runs/t1_to_t2 pairs/t1 pairs/t2
    """
    from tfunc import Run, workflow

    with open_progress() as progress:
        files = options.pop_file_options(arguments)
        resolve_pair_arguments(arguments, files, progress)
        result = workflow.calibrate(Run(run), files=files, progress=progress, **arguments)
    print_result(result, as_json, formatting.format_refit)


@click.command()
@options.run
@click.argument("source", type=PATH)
@click.option("--steps", type=options.COUNT, default=4000, show_default=True)
@reverse
@force
@show_images
@options.add_export_options
@options.files
@options.as_json
def distil(run: Path, as_json: bool, **arguments: Any) -> None:
    """Train a new student for --fast: for a joined ensemble, or for longer than `train` did.

    \b
    Example:
      tfunc distil runs/t1_to_t2 t1
    """
    from tfunc import Run, workflow

    with open_progress() as progress:
        files = options.pop_file_options(arguments)
        result = workflow.distil(Run(run), files=files, progress=progress, **arguments)
    print_result(result, as_json, formatting.format_refit)


COMMANDS = (calibrate, distil)
