"""Translates files, and writes the mean, both variances and the scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfcommon.data.discovery import find_scans, require_distinct_names
from tfcommon.data.loader import DEFAULT_FILES, FileOptions, ImageLoader
from tfcommon.errors import InputError, format_count, format_list
from tfcommon.files import make_staging_directory, require_space, require_writable
from tfcommon.progress import SILENT, Progress
from tfcommon.tables.csv_files import write_csv
from tfunc.io.map_writer import write_maps
from tfunc.io.translation_directory import SCORES_FILE, SLICES_FILE, TranslationDirectory
from tfunc.models.run import DEFAULT_SAMPLING_OPTIONS, Draws, Run, TranslatedScan

_SCORE_COLUMNS = ["aleatoric", "epistemic", "ood_score", "ood", "ood_reason"]


@dataclass(frozen=True)
class TranslationResult:
    """Counts of translated, flagged and unreadable inputs. `folder` is the output directory."""

    images: int
    ood: int
    unreadable: int
    calibrated: bool
    folder: str


def translate(
    run: Run,
    inputs: Sequence[Path],
    out: Path,
    draws: Draws = DEFAULT_SAMPLING_OPTIONS,
    files: FileOptions = DEFAULT_FILES,
    progress: Progress = SILENT,
    bit_depth: int | None = None,
) -> TranslationResult:
    """Writes each input's maps, `scores.csv` and, for volumes and clips, `slices.csv`.

    Nothing appears in `out` until every input is translated. Earlier translations in `out` are
    kept, and the tables are merged: see `TranslationDirectory`.

    Args:
        run: The trained run.
        inputs: Files or directories. Their subdirectories are mirrored in `out`.
        out: The output directory.
        draws: The sampling options.
        files: The options for reading files.
        progress: Receives progress updates and notes.
        bit_depth: 8 or 16, for the means of raster images. By default, that of each input.

    Returns:
        The numbers of translated, flagged and unreadable inputs, and the output directory.
    """
    if bit_depth not in (None, 8, 16):
        raise InputError(f"bit_depth must be 8 or 16, not {bit_depth!r}.")
    run.validate_sampling(draws, progress)
    require_writable(out)
    for input_path in inputs:
        if input_path.is_dir() and out.resolve().is_relative_to(input_path.resolve()):
            raise InputError(
                f"{out} is inside {input_path}, and would be read next time. Change --out."
            )
    loader = ImageLoader(files, progress)
    sources = find_scans(inputs, loader)
    require_distinct_names(sources)
    settings = _describe_settings(run, draws, bit_depth)
    directory = TranslationDirectory(out, settings, files.volume or 0)
    directory.require_replaceable(sources)
    outputs, ood_count, bytes_written = [], 0, 0
    with make_staging_directory(out) as staged:
        with (
            write_csv(staged / SCORES_FILE, ["input", *_SCORE_COLUMNS]) as write_score,
            write_csv(
                staged / SLICES_FILE, ["input", "slice", "empty", *_SCORE_COLUMNS]
            ) as write_slice,
        ):
            for result in run.translate_scans(run.read_scans(sources, loader), draws):
                paths, variance_scale = write_maps(staged, result, bit_depth)
                outputs.append(directory.describe_maps(result.source, staged, paths))
                maps = (result.frames.aleatoric, result.frames.epistemic)
                means = (
                    variance_scale * float(result.scan.on_own_grid(variance).mean(dtype=float))
                    for variance in maps
                )
                write_score(
                    [str(result.source), *means, result.ood_score, result.ood, result.ood_reason]
                )
                if len(result.scan.pixels) > 1:
                    for row in _iterate_slice_rows(result, variance_scale):
                        write_slice(row)
                ood_count, bytes_written = (
                    ood_count + result.ood,
                    bytes_written + _sum_file_sizes(paths),
                )
                require_space(out, bytes_written / len(outputs) * (len(sources) - len(outputs)))
                # Otherwise these maps stay in memory while the next ones are computed.
                del result, maps, means
        loader.report_failures()
        if not outputs:
            raise InputError(f"{format_list(inputs)}: no readable image was found.")
        directory.commit_translations(staged, outputs, progress)
    if ood_count:
        progress.note(
            f"{format_count(ood_count, 'image')} flagged as out of distribution: see scores.csv."
        )
    calibrated = bool(run.get_fit_summary("intervals", draws.reverse, draws.fast))
    return TranslationResult(len(outputs), ood_count, len(loader.unreadable), calibrated, str(out))


def _describe_settings(run: Run, sampling: Draws, bit_depth: int | None) -> str:
    """Describes everything besides the input that determines a translation."""
    sampling_flags = (
        "--fast" if sampling.fast else f"--samples {sampling.samples} --seed {sampling.seed}"
    )
    direction = " --reverse" if sampling.reverse else ""
    depth = f" --bit-depth {bit_depth}" if bit_depth else ""
    return f"model {run.model_id} with {sampling_flags}{direction}{depth}"


def _iterate_slice_rows(result: TranslatedScan, variance_scale: int) -> Iterator[list[object]]:
    frames, grid, is_nonempty = result.frames, result.scan.grid, result.scan.filled
    slice_numbers = grid.slice_indices if grid else np.arange(len(frames.mean))
    columns = [
        slice_numbers,
        np.zeros(len(slice_numbers), bool) if is_nonempty is None else ~is_nonempty,
        *(
            np.float32(variance_scale) * variance.mean(axis=(1, 2, 3))
            for variance in (frames.aleatoric, frames.epistemic)
        ),
        *map(np.asarray, (frames.ood_score, frames.ood, frames.ood_reasons)),
    ]
    for index in np.argsort(slice_numbers):
        yield [str(result.source), *(column[index].item() for column in columns)]


def _sum_file_sizes(paths: Sequence[Path]) -> int:
    return sum(
        file.stat().st_size
        for path in paths
        for file in (path.iterdir() if path.is_dir() else [path])
    )
