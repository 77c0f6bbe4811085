"""The `tfunc` command. Each subcommand imports the library lazily, so that `--help` is fast."""

from pathlib import Path
from typing import Any

import click

from .. import options
from ..console import CommandGroup, open_progress, print_result, print_training_result
from ..export_command import make_export_command
from ..options import PATH
from . import calibration_commands, evaluation_commands, formatting
from .options import (
    make_false_alarms_option,
    make_pair_options,
    pair_search,
    pairs,
    pop_sampling_options,
    pop_training_pairs,
    sampling,
    show_images,
)


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tfaddle")
def main() -> None:
    """Translate images, with aleatoric and epistemic uncertainty.

    \b
    Example:
      tfunc demo
    """


@main.command()
@click.option("--out", type=PATH, default="tfunc-demo", show_default=True, metavar="DIR")
@options.as_json
def demo(out: Path, as_json: bool) -> None:
    """Train, translate, evaluate and export on synthetic brain slices, with no download.

    \b
    Example:
      tfunc demo --out tfunc-demo
    """
    from tfunc import demo

    with open_progress() as progress:
        result = demo.run_demo(out, progress=progress)
    print_result(result, as_json, formatting.format_demo)


@main.command()
@click.argument("source", type=PATH, required=False)
@click.argument("target", type=PATH, required=False)
@click.option(
    "--method",
    type=click.Choice(["dropout", "dropconnect", "flipout", "ensemble"]),
    default="dropout",
    show_default=True,
    help="The source of the epistemic variance.",
)
@pairs
@click.option(
    "--val-pairs", type=PATH, metavar="TABLE|DIR", help="Validation pairs, as for --pairs."
)
@pair_search
@make_pair_options("val", "Aligned pairs that select the epoch, and calibrate.")
@make_pair_options("paired", "Aligned pairs to train on, beside the unpaired images.")
@make_false_alarms_option(default=0.05)
@click.option(
    "--member",
    type=options.COUNT,
    help="Train only this member of an ensemble, as a separate job. See `join`.",
)
@show_images
@options.training
@options.training_files
@options.as_json
def train(
    source: Path | None,
    target: Path | None,
    method: str,
    false_alarms: float,
    member: int | None,
    recipe: str,
    show_images: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train on two directories of images, volumes or DICOM series, which need not be paired.

    For fully paired data, give --pairs instead of SOURCE and TARGET.

    \b
    Example:
      tfunc train t1 t2 --method flipout --minutes 10 --out runs/t1_to_t2
      tfunc train --pairs pairs.csv --out runs/t1_to_t2
    """
    from tfunc import workflow
    from tfunc.recipes import RECIPES

    files = options.pop_file_options(arguments)
    with open_progress() as progress:
        validation, paired = pop_training_pairs(arguments, files, progress)
        job = workflow.Job(**arguments)
        result = workflow.train(
            source,
            target,
            job,
            RECIPES[recipe],
            method,
            validation,
            files,
            progress,
            member,
            paired,
            false_alarms,
            show_images,
        )
    print_training_result(result, as_json, formatting.format_training)


@main.command()
@click.argument("members", type=PATH, nargs=-1, required=True, metavar="RUN...")
@options.out_run
@options.as_json
def join(members: tuple[Path, ...], as_json: bool, **job_options: Any) -> None:
    """Make one ensemble of runs that were trained with --member, and export it.

    \b
    Example:
      tfunc join runs/member1 runs/member2 runs/member3 --out runs/t1_to_t2
    """
    from tfunc import workflow

    with open_progress() as progress:
        result = workflow.join(members, workflow.Job(**job_options), progress)
    print_result(result, as_json, formatting.format_join)


@main.command()
@options.run
@click.argument("inputs", type=PATH, nargs=-1, required=True, metavar="INPUT...")
@click.option("--out", type=PATH, required=True, metavar="DIR")
@click.option(
    "--bit-depth",
    type=click.Choice([8, 16]),
    help="Of the means of PNG, JPEG, TIFF and BMP images. By default, that of each input.",
)
@sampling
@options.server
@options.files
@options.as_json
def translate(
    run: Path,
    inputs: tuple[Path, ...],
    out: Path,
    bit_depth: int | None,
    server: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Write each image's translation, its two variance maps, its interval, and scores.csv.

    \b
    Example:
      tfunc translate runs/t1_to_t2 new_t1 --out synthetic_t2
    """
    from tfunc import Run, workflow

    with open_progress() as progress:
        sampling_options, files = (
            pop_sampling_options(arguments),
            options.pop_file_options(arguments),
        )
        result = workflow.translate(
            Run(run, server), inputs, out, sampling_options, files, progress, bit_depth
        )
    print_result(result, as_json, formatting.format_translation)


for command in (
    *calibration_commands.COMMANDS,
    *evaluation_commands.COMMANDS,
    make_export_command("tfunc", "runs/t1_to_t2"),
):
    main.add_command(command)
