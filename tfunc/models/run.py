"""Loads a finished `tfunc train` run, and translates files with it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfcommon.data.discovery import find_scans
from tfcommon.data.loader import DEFAULT_FILES, FileOptions, ImageLoader
from tfcommon.data.preprocessing import Preprocessing
from tfcommon.errors import InputError
from tfcommon.inference.ood_aggregation import OodAggregation
from tfcommon.io import intensity
from tfcommon.io.formats import detect_format
from tfcommon.io.reader import decode_scan
from tfcommon.io.scan import Scan, Source
from tfcommon.progress import Progress, WarningProgress
from tfcommon.runs.stored_run import StoredRun
from tfcommon.types import Array
from tfunc.data.volumes import Volumes, to_volumes
from tfunc.inference.results import Translation, get_component_name, list_ood_reasons
from tfunc.inference.size_limits import require_translatable_field, require_translatable_shape
from tfunc.models.record import CycleGanRecord
from tfunc.recipes import BOUNDS, MAPS, SAMPLES, Recipe

_MAX_BATCH_SIZE = 16
_BATCH_PIXELS = 1 << 22
_MODEL_CALL_PIXELS = 1 << 21
# A few seconds of work on a small server, whose REST calls end after 30 by default.
_SAMPLED_PIXELS_PER_REQUEST = 1 << 22
_FOREGROUND_DILATION = 5
_MIN_STUDENT_CORRELATION = 0.8
_FRAME_AGGREGATION = OodAggregation(quantile=0.75, threshold=1.0)


@dataclass(frozen=True)
class TranslatedScan:
    """`frames` has an entry for each frame of `scan.pixels`; see `Scan.on_own_grid`."""

    source: Source
    scan: Scan
    frames: Translation

    @property
    def ood_score(self) -> float:
        """The upper quartile over frames, since some in-distribution slices are flagged too."""
        scores = np.asarray(self.frames.ood_score)[self.scan.evaluation_mask]
        return _FRAME_AGGREGATION.compute_score(scores)

    @property
    def ood(self) -> bool:
        return self.ood_score > _FRAME_AGGREGATION.threshold

    @property
    def ood_reason(self) -> str:
        """The signals above the threshold in the flagged frames; empty unless `ood`."""
        if not self.ood:
            return ""
        signals = np.asarray(self.frames.ood_signals)
        mean_signals = signals[signals.max(axis=1) > 1].mean(axis=0)
        if reasons := list_ood_reasons(mean_signals):
            return reasons
        # Frames may exceed the threshold in different signals, so that no mean is above 1.
        return list_ood_reasons(2.0 * (mean_signals == mean_signals.max()))


class Draws(NamedTuple):
    """The sampling options of `UncertainCycleGAN.translate`."""

    samples: int = SAMPLES
    seed: int = 0
    reverse: bool = False
    fast: bool = False


DEFAULT_SAMPLING_OPTIONS = Draws()


class LoadedScan(NamedTuple):
    """A decoded scan.

    Attributes:
        size: Its height and width at the training scale.
        sampled_slices: If `scan` holds only some slices of a volume, the same with their context.
    """

    source: Source
    scan: Scan
    size: tuple[int, int]
    sampled_slices: Volumes | None = None

    @property
    def is_volume(self) -> bool:
        return self.scan.filled is not None or self.sampled_slices is not None

    def get_images(self) -> Volumes:
        if self.sampled_slices is not None:
            return self.sampled_slices
        return Volumes(self.scan.pixels) if self.is_volume else to_volumes(self.scan.pixels)


class Run(StoredRun):
    """A trained model with its preprocessing, loaded from a run directory.

    Args:
        path: The run directory.
        server: The URL of a TensorFlow Serving model to query instead of the local model.

    Example:
        run = Run("runs/t1_to_t2")
        run.model.translate(images)
        for result in run.translate_files("new_t1"): ...
    """

    kind, model_module = "tfunc", "tfunc.models.cyclegan"
    record: CycleGanRecord

    def __init__(self, path: str | Path, server: str | None = None) -> None:
        super().__init__(path, server)
        if self.record.get("member"):
            raise InputError(
                f"{path} is one member of an ensemble, and has no epistemic variance alone. "
                "Run `tfunc join` on all the members."
            )

    @property
    def _is_local(self) -> bool:
        return Recipe(network=self.record["settings"]["network"]).is_local

    def get_fit_summary(self, kind: str, reverse: bool = False, fast: bool = False) -> Any:
        """The metrics from fitting the `"guard"`, `"anomaly"`, `"student"` or `"intervals"`."""
        return self.record["fitted"].get(get_component_name(kind, reverse, fast))

    def translate_files(
        self,
        *paths: str | Path,
        samples: int = SAMPLES,
        seed: int = 0,
        reverse: bool = False,
        fast: bool = False,
        files: FileOptions = DEFAULT_FILES,
    ) -> Iterator[TranslatedScan]:
        """Translates files and directories as `tfunc translate` does, in small batches.

        Args:
            paths: Image files, volumes, or directories of them.
            samples: As for `UncertainCycleGAN.translate`.
            seed: Likewise.
            reverse: Likewise.
            fast: Likewise.
            files: How to read the files, and what to do with unreadable ones.

        Yields:
            One result for each scan, with maps of shape (frames, height, width, channels).
        """
        loader, options = ImageLoader(files, WarningProgress()), Draws(samples, seed, reverse, fast)
        self.validate_sampling(options, loader.progress)
        yield from self.translate_scans(self.read_scans(find_scans(paths, loader), loader), options)
        loader.report_failures()

    def validate_sampling(self, options: Draws, progress: Progress) -> None:
        if failure := self.record.get("self_check_failure"):
            progress.note(
                f"Warning: {self.directory.path} failed its self-check, so do not rely on its "
                f"translations. {failure}"
            )
        student = self.get_fit_summary("student", options.reverse)
        if options.fast and not student:
            raise InputError(
                f"{self.directory.path} has no student for --fast in this direction. Make one with "
                "`tfunc distil`."
            )
        if options.fast and not student["epistemic"] >= _MIN_STUDENT_CORRELATION:
            progress.note(
                f"This run's --fast epistemic map correlates only {student['epistemic']:.2f} with "
                "the sampled one. `tfunc distil` can train it for more --steps."
            )

    def read_scans(
        self, sources: Sequence[Source], loader: ImageLoader, task: str = "Translating"
    ) -> Iterator[LoadedScan]:
        """After a fatal read failure, yields nothing but reads on, to report all failures."""
        # A local generator translates in tiles, so its width does not limit the field of view.
        generator_width = 0 if self._is_local else self.record["settings"]["width"]
        load_scan = partial(_load_scan, self.preprocessing, generator_width, loader.options.volume)
        results = loader.map_sources(load_scan, sources, task, _MAX_BATCH_SIZE)
        return (result for result in results if result and not loader.has_error)

    def translate_scans(
        self, scans: Iterable[LoadedScan], options: Draws
    ) -> Iterator[TranslatedScan]:
        for batch in batch_by_shape(scans, lambda loaded: loaded):
            # Unlike a local variable, this keeps no maps alive while the next ones are computed.
            yield from self._translate_batch(batch, options)

    def _translate_batch(
        self, batch: Sequence[LoadedScan], options: Draws
    ) -> Iterator[TranslatedScan]:
        translation = self._translate_frames(join_images(batch), options, batch[0].size)
        parts = {name: np.split(v, len(batch)) for name, v in translation.arrays.items()}
        for index, loaded in enumerate(batch):
            frames = Translation(**{name: v[index] for name, v in parts.items()})
            yield TranslatedScan(
                loaded.source, loaded.scan, _mask_empty_slices(frames, loaded.scan)
            )

    def _translate_frames(
        self, images: Volumes, options: Draws, scaled_size: tuple[int, int]
    ) -> Translation:
        """Fills the maps a few frames at a time: concatenating them would double their memory."""
        if self.server:
            return self._query_server(images, options, scaled_size)
        frame_pixels = max(math.prod(images.shape[1:3]), math.prod(scaled_size))
        step = int(np.clip(_MODEL_CALL_PIXELS // frame_pixels, 1, _MAX_BATCH_SIZE))
        arrays: dict[str, Array] = {}
        for start in range(0, len(images), step):
            frames = images.select_subset(slice(start, start + step))
            translation = self.model.translate(frames, *options, scaled_size=scaled_size)
            for name, values in translation.arrays.items():
                if name not in arrays:
                    arrays[name] = np.empty((len(images), *values.shape[1:]), values.dtype)
                arrays[name][start : start + step] = values
        return Translation(**arrays)

    def _query_server(
        self, images: Volumes, options: Draws, scaled_size: tuple[int, int]
    ) -> Translation:
        assert self.server
        pass_count = 1 if options.fast else options.samples
        max_frames = _SAMPLED_PIXELS_PER_REQUEST // (pass_count * math.prod(scaled_size))
        channels, rows = self.preprocessing.channels, slice(None)
        request: dict[str, Any] = {**options._asdict(), "scaled_size": scaled_size}
        if self._is_local:
            # Zeros make the server measure each image by itself.
            is_volume = images.has_neighbors
            request["statistics"] = (
                images.read_statistics(rows)[0, 0, 0].tolist() if is_volume else [0, 0]
            )
        stacks = images.read_stacks(rows, self.record.get("context_slices", 0), channels)
        outputs = self.server.request_outputs(stacks, request, max_frames)
        names = list(MAPS)
        if self.get_fit_summary("intervals", options.reverse, options.fast):
            names += BOUNDS
        if self.get_fit_summary("anomaly", options.reverse):
            names.append("anomaly")
        return Translation(
            **{name: outputs[name].reshape(*images.shape[:3], channels) for name in names},
            ood_signals=outputs["ood_signals"],
            ood_score=outputs["ood_score"][:, 0],
            ood=outputs["ood"][:, 0] > 0,
        )


def batch_by_shape[T](items: Iterable[T], get_scan: Callable[[T], LoadedScan]) -> Iterator[list[T]]:
    """Groups consecutive 2D scans that have the same shape and scaled size. A volume is alone."""

    def get_key(item: T) -> tuple[Any, ...]:
        loaded = get_scan(item)
        return loaded.scan.pixels.shape, loaded.is_volume, loaded.size

    for (shape, is_volume, _), group in groupby(items, get_key):
        max_size = 1 if is_volume else _MAX_BATCH_SIZE
        batch_size = int(np.clip(_BATCH_PIXELS // np.prod(shape), 1, max_size))
        for first in group:
            yield [first, *islice(group, batch_size - 1)]  # noqa: B031 - continues the same iterator


def join_images(batch: Sequence[LoadedScan]) -> Volumes:
    """The frames of a batch of `batch_by_shape`."""
    if len(batch) == 1:
        return batch[0].get_images()
    return to_volumes(np.concatenate([loaded.scan.pixels for loaded in batch]))


def _load_scan(
    preprocessing: Preprocessing, generator_width: int, volume: int | None, source: Source
) -> LoadedScan:
    if detect_format(source.files[0]) == "raster":
        # A small PNG can decode to gigabytes. `decode_scan` reports a header that cannot be read.
        with suppress(OSError, Image.DecompressionBombError), Image.open(source.files[0]) as image:
            require_translatable_shape((1, image.height, image.width), preprocessing.channels)
    scan = decode_scan(source, preprocessing.get_read_options(volume))
    require_translatable_shape(scan.pixels.shape[:3], preprocessing.channels)
    scaled_size = preprocessing.compute_scaled_size(
        scan.pixels.shape[1:3], scan.aspect, scan.spacing
    )
    require_translatable_field(scaled_size, preprocessing, generator_width)
    return LoadedScan(source, scan, scaled_size)


def _mask_empty_slices(frames: Translation, scan: Scan) -> Translation:
    """Zeroes the OOD scores and the background of empty slices, which training excludes."""
    if scan.filled is None or not scan.filled.any():
        return frames
    from scipy.ndimage import maximum_filter

    mask = maximum_filter(
        intensity.find_foreground(scan.pixels), (1, _FOREGROUND_DILATION, _FOREGROUND_DILATION)
    )
    mask[scan.filled] = True
    for values in frames.arrays.values():
        values[~(mask if values.ndim == 4 else scan.filled)] = 0
    return frames
