"""Options that several `tfunc` commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .. import options
from ..options import PATH

if TYPE_CHECKING:
    from tfcommon.data.loader import FileOptions
    from tfcommon.progress import Progress
    from tfunc.io.scan_lists import PairLocations
    from tfunc.models.run import Draws

reverse = click.option("--reverse", is_flag=True, help="From the target domain to the source.")
show_images = click.option(
    "--show-images", is_flag=True, help="Show patients' images, in files that only you can read."
)
force = click.option(
    "--force",
    is_flag=True,
    help="Accept images that look like another modality, or like the opposite domain.",
)
sampling = options.combine_options(
    click.option(
        "--samples",
        type=click.IntRange(2, 100_000),
        default=20,
        show_default=True,
        help="Posterior samples. An ensemble uses its members.",
    ),
    options.seed,
    reverse,
    click.option("--fast", is_flag=True, help="One pass of the student, instead of sampling."),
)


def pop_sampling_options(arguments: dict[str, Any]) -> Draws:
    from tfunc.models.run import Draws

    return Draws(*map(arguments.pop, Draws._fields))


def make_false_alarms_option(default: float | None = None) -> options.Decorator:
    return click.option(
        "--false-alarms",
        type=click.FloatRange(0, 0.5, min_open=True, max_open=True),
        default=default,
        show_default=bool(default),
        help="The OOD detector's false-positive rate on in-distribution images.",
    )


class _Suffix(click.types.StringParamType):
    # `--config` joins a list with commas.
    envvar_list_splitter = ","


pair_search = options.combine_options(
    click.option(
        "--suffixes",
        type=_Suffix(),
        nargs=2,
        metavar="SOURCE TARGET",
        help="What the names in a directory of pairs end with, such as T1w T2w.",
    ),
    click.option(
        "--allow-misaligned", is_flag=True, help="Accept pairs whose content looks misaligned."
    ),
)
pairs = click.option(
    "--pairs",
    type=PATH,
    metavar="TABLE|DIR",
    help="Aligned pairs: a table with the columns source, target and optionally patient, or with "
    "--suffixes a BIDS dataset or another directory.",
)


def make_pair_options(name: str, purpose: str) -> options.Decorator:
    return options.combine_options(
        click.option(f"--{name}-source", type=PATH, metavar="DIR", help=purpose),
        click.option(f"--{name}-target", type=PATH, metavar="DIR", help="Matched by file name."),
    )


def pop_training_pairs(
    arguments: dict[str, Any], files: FileOptions, progress: Progress
) -> list[PairLocations | None]:
    """Returns the validation pairs and the training pairs."""
    locations = []
    for name, flag in [("val", "val-pairs"), ("paired", "pairs")]:
        source, target = arguments.pop(f"{name}_source"), arguments.pop(f"{name}_target")
        path = arguments.pop(flag.replace("-", "_"))
        if (source is None) != (target is None):
            raise click.UsageError(f"Give both --{name}-source and --{name}-target, or neither.")
        if path and source:
            raise click.UsageError(f"Give --{flag} or --{name}-source, not both.")
        locations.append((source, target) if source else path)
    return _find_pairs(locations, arguments, files, progress)


def resolve_pair_arguments(
    arguments: dict[str, Any], files: FileOptions, progress: Progress
) -> None:
    """Replaces the options of `pairs` and `pair_search` by `source` and `target` in `arguments`."""
    path, source, target = arguments.pop("pairs"), arguments["source"], arguments["target"]
    if bool(path) == bool(source):
        raise click.UsageError("Give either SOURCE or --pairs.")
    (sides,) = _find_pairs([(source, target) if target else path], arguments, files, progress)
    if sides:
        # The columns and suffixes name the run's domains, whereas SOURCE is always the input.
        is_swapped = path and arguments["reverse"]
        arguments["source"], arguments["target"] = sides[::-1] if is_swapped else sides


def _find_pairs(
    locations: list[Any], arguments: dict[str, Any], files: FileOptions, progress: Progress
) -> list[PairLocations | None]:
    from tfunc.workflow import find_pairs

    suffixes, allow_misaligned = arguments.pop("suffixes"), arguments.pop("allow_misaligned")
    if suffixes and not any(isinstance(path, Path) and not path.is_file() for path in locations):
        raise click.UsageError("--suffixes needs --pairs with a directory.")
    return [
        find_pairs(location, suffixes, allow_misaligned, files, progress)
        if isinstance(location, Path) or (location and allow_misaligned)
        else location
        for location in locations
    ]
