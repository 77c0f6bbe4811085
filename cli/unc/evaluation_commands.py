"""The `tfunc` commands that evaluate and compare runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .. import options
from ..console import open_progress, print_result
from ..options import PATH
from . import formatting
from .options import (
    pair_search,
    pairs,
    pop_sampling_options,
    resolve_pair_arguments,
    sampling,
    show_images,
)

if TYPE_CHECKING:
    from tfcommon.progress import Progress
    from tfunc.workflow import Trial


def _parse_named_directories(
    _: click.Context, __: click.Parameter, values: tuple[str, ...]
) -> dict[str, Path]:
    parts = [text.partition("=") for text in values]
    directories = {name: Path(directory) for name, _, directory in parts if name and directory}
    if len(directories) < len(values):
        raise click.BadParameter("give each set its own name, as in --ood ct=scans/ct.")
    return directories


trial = options.combine_options(
    pairs,
    pair_search,
    click.option(
        "--ood",
        "strange",
        multiple=True,
        callback=_parse_named_directories,
        metavar="NAME=DIR",
        help="Out-of-distribution images. May be repeated.",
    ),
    click.option(
        "--corrupt",
        "corruptions",
        type=click.Choice(["noise", "blur", "ghost", "patch", "contrast", "bias", "all"]),
        multiple=True,
        help="Also evaluate the source images with this corruption. May be repeated.",
    ),
    click.option(
        "--masks",
        type=PATH,
        metavar="DIR",
        help="Lesion masks, matched by file name. Adds the metrics inside them.",
    ),
    click.option(
        "--insert-lesions",
        is_flag=True,
        help="Count the synthetic spots that survive translation.",
    ),
    options.allow_seen,
    show_images,
    sampling,
    options.files,
)


def pop_trial(arguments: dict[str, Any], progress: Progress) -> Trial:
    from tfunc.workflow import Trial

    resolve_pair_arguments(arguments, files := options.pop_file_options(arguments), progress)
    sampling_options = pop_sampling_options(arguments)
    return Trial(draws=sampling_options, files=files, **arguments)


@click.command()
@options.run
@click.argument("source", type=PATH, required=False)
@click.argument("target", type=PATH, required=False)
@trial
@options.as_json
def evaluate(run: Path, as_json: bool, **arguments: Any) -> None:
    """Evaluate translations and intervals on aligned targets, and each score on OOD inputs.

    \b
    Example:
      tfunc evaluate runs/t1_to_t2 test_t1 test_t2 --ood ct=head_ct --corrupt all
      tfunc evaluate runs/t1_to_t2 test_t1 test_t2 --masks test_masks --insert-lesions
    """
    from tfunc import Run, workflow

    with open_progress() as progress:
        result = workflow.evaluate(Run(run), pop_trial(arguments, progress), progress)
    print_result(result, as_json, formatting.format_evaluation)


@click.command()
@click.argument("runs", type=PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--source", type=PATH, metavar="DIR")
@click.option("--target", type=PATH, metavar="DIR", help="Aligned, and matched by file name.")
@click.option("--out", type=PATH, default="comparison", show_default=True, metavar="DIR")
@trial
@options.as_json
def compare(runs: tuple[Path, ...], out: Path, as_json: bool, **arguments: Any) -> None:
    """Evaluate runs side by side, on one page with all their charts.

    \b
    Example:
      tfunc compare runs/dropout runs/flipout --source test_t1 --target test_t2 --ood ct=head_ct
    """
    from tfunc import Run, workflow

    with open_progress() as progress:
        result = workflow.compare(
            [Run(run) for run in runs], pop_trial(arguments, progress), out, progress
        )
    print_result(result, as_json, formatting.format_comparison)


COMMANDS = (evaluate, compare)
