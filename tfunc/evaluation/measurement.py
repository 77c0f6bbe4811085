"""Translates the scans of an evaluation, and computes the metrics of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import tee

import numpy as np

from tfcommon.data.decoding import ScanMetadata
from tfcommon.data.preprocessing import Preprocessing, convert_channels, crop_or_pad, resize_images
from tfcommon.io.scan import Scan, Source
from tfcommon.types import Array
from tfunc import metrics
from tfunc.data.corruptions import apply_corruption
from tfunc.data.masks import read_mask
from tfunc.evaluation.baselines import RankProfile, measure_rank_profile
from tfunc.evaluation.lesions import LesionRegions, LesionSamples, find_lesion_regions
from tfunc.evaluation.spot_survival import SpotTest
from tfunc.evaluation.statistics import PixelErrors
from tfunc.evaluation.views import View, select_views
from tfunc.inference.results import Translation
from tfunc.io.identities import collect_pair_identities, group_by_subject
from tfunc.io.map_writer import SQUARED_GREY
from tfunc.io.pairs import Case
from tfunc.models.run import Draws, Run, TranslatedScan
from tfunc.recipes import FOREGROUND, LEVEL, LEVELS, SIGNALS

_MAX_PIXEL_SAMPLES = 1 << 20
_EXAMPLE_COUNT = 2


@dataclass(frozen=True)
class MeasurementOptions:
    """The optional measurements of a set of scans.

    Attributes:
        masks: The lesion mask of each source.
        insert_spots: Whether to measure the survival of synthetic spots.
        foreground_threshold: The foreground is where the input exceeds this value.
    """

    masks: Mapping[Source, Source] | None = None
    insert_spots: bool = False
    foreground_threshold: float = FOREGROUND


_DEFAULT_OPTIONS = MeasurementOptions()


@dataclass
class Measurements:
    """The per-scan measurements of one set of scans.

    Attributes:
        values: For each metric name, one value per scan.
        examples: The views of the input, target and maps of each of the first scans.
        pixel_samples: For each scan, a (3, pixels) array with the absolute error, total standard
            deviation and predicted mean of a random sample of foreground pixels.
    """

    values: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    sources: list[Source] = field(default_factory=list)
    metadata: list[list[ScanMetadata]] = field(default_factory=list)
    examples: list[list[View]] = field(default_factory=list)
    pixel_samples: list[Array] = field(default_factory=list)
    rank_profiles: list[RankProfile] = field(default_factory=list)
    lesion_samples: LesionSamples = field(default_factory=LesionSamples)

    def add_values(self, case: Case, values: dict[str, float]) -> None:
        """Appends one scan. A metric that only some scans have is NaN for the others."""
        for name in values.keys() | self.values.keys():
            column = self.values[name]
            column += [np.nan] * (len(self.sources) - len(column)) + [values.get(name, np.nan)]
        self.sources.append(case.loaded.source)
        self.metadata.append(case.metadata)

    def __getitem__(self, name: str) -> Array:
        return np.array(self.values[name])

    @property
    def subjects(self) -> Array:
        return group_by_subject(self.sources, collect_pair_identities(self.sources, self.metadata))

    @property
    def pixel_errors(self) -> PixelErrors | None:
        sizes = [sample.shape[1] for sample in self.pixel_samples]
        if not sum(sizes):
            return None
        errors, deviations, _ = np.hstack(self.pixel_samples)
        return PixelErrors(errors, deviations, np.arange(len(sizes)).repeat(sizes))


def corrupt_cases(cases: Iterable[Case], name: str, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for case in cases:
        pixels = apply_corruption(name, _scale_case(case), rng)
        is_volume = case.loaded.scan.filled is not None
        scan = Scan(pixels, filled=np.ones(len(pixels), bool) if is_volume else None)
        yield Case(case.loaded._replace(scan=scan, sampled_slices=None), None, case.metadata)


def _scale_case(case: Case) -> Array:
    scan = case.loaded.scan
    preprocessing = Preprocessing(*case.loaded.size, scan.pixels.shape[-1])
    return preprocessing(scan.pixels[scan.evaluation_mask], scan.aspect)


def measure_cases(
    run: Run,
    cases: Iterable[Case],
    case_count: int,
    sampling: Draws,
    options: MeasurementOptions = _DEFAULT_OPTIONS,
) -> Measurements:
    """`case_count` may be approximate: it only sets the numbers of pixels and spots per scan."""
    recorder, (cases, input_cases) = _Recorder(run, case_count, sampling, options), tee(cases)
    results = run.translate_scans((case.loaded for case in input_cases), sampling)
    for result, case in zip(results, cases, strict=True):
        recorder.record_case(case, result)
    return recorder.measurements


class _Recorder:
    """Reduces each translated scan to the values and samples in `measurements`."""

    def __init__(
        self, run: Run, case_count: int, sampling: Draws, options: MeasurementOptions
    ) -> None:
        self.run, self.sampling, self.options = run, sampling, options
        self.measurements = Measurements()
        self.max_sample_size = _MAX_PIXEL_SAMPLES // max(case_count, 1) + 32
        # Separate generators keep each metric independent of which others are measured.
        self.pixel_rng, self.lesion_rng = np.random.default_rng(0), np.random.default_rng(1)
        self.spot_test = SpotTest(run, sampling, case_count, np.random.default_rng(sampling.seed))
        self.get_mean_image = lru_cache(4)(partial(_resize_mean_image, run))

    def record_case(self, case: Case, result: TranslatedScan) -> None:
        scan, frames, size = result.scan, result.frames, case.loaded.size
        channels = frames.mean.shape[-1]
        images = {"input": convert_channels(scan.pixels, channels), **frames.maps}
        foreground = images["input"].mean(axis=-1) > self.options.foreground_threshold
        mean_input = self.get_mean_image(self.sampling.reverse, size, size)
        deviation = convert_channels(_scale_case(case), channels) - mean_input
        values = {**_measure_scores(result), "distance": float(np.square(deviation).mean())}
        lesion = None
        if self.options.masks is not None:
            lesion = read_mask(self.options.masks[result.source], result.source, scan)
            images["mask"] = lesion[..., None]
            values |= self._measure_mask(frames, lesion, foreground)
        if case.target is not None:
            images["target"] = convert_channels(case.target, channels)
            values |= self._measure_pair(case, frames, images, foreground, lesion)
        if self.options.insert_spots:
            values |= self.spot_test.count_spots(case.loaded, frames.mean, foreground, lesion)
        if len(self.measurements.examples) < _EXAMPLE_COUNT:
            region = lesion if lesion is not None and lesion.any() else foreground
            self.measurements.examples.append(select_views(scan, images, region))
        self.measurements.add_values(case, values)

    def _measure_pair(
        self,
        case: Case,
        frames: Translation,
        images: Mapping[str, Array],
        foreground: Array,
        lesion: Array | None,
    ) -> dict[str, float]:
        """The metrics that need a target, on the slices that the target covers."""
        scan = case.loaded.scan
        covered = scan.covered
        index = slice(None) if covered is None else covered
        inputs, target = images["input"][index], images["target"][index]
        foreground, nonempty = foreground[index], scan.evaluation_mask[index]
        frames = replace(frames, **{name: array[index] for name, array in frames.arrays.items()})
        values = self._measure_foreground(frames, target, foreground & nonempty[:, None, None])
        regions = None
        if lesion is not None:
            regions = find_lesion_regions(lesion[index], foreground, scan.grid is not None)
        if regions:
            values |= self._measure_lesion(frames, target, regions.lesion)
        mean_target = self.get_mean_image(
            not self.sampling.reverse, case.loaded.size, target.shape[1:3]
        )
        outputs = {
            "": frames.mean,
            "copy ": inputs,
            "mean_target ": np.broadcast_to(mean_target, target.shape),
        }
        for prefix, output in outputs.items():
            errors = _measure_errors(target, output, foreground, nonempty, regions)
            values |= {prefix + name: value for name, value in errors.items()}
        self.measurements.rank_profiles.append(
            measure_rank_profile(inputs, target, foreground, regions)
        )
        return values

    def _measure_mask(
        self, frames: Translation, lesion: Array, foreground: Array
    ) -> dict[str, float]:
        values = {
            "has_lesion": float(lesion.any()),
            "lesion_fraction": float(lesion[foreground].mean()) if foreground.any() else np.nan,
        }
        if (anomaly := frames.arrays.get("anomaly")) is not None:
            scores = [anomaly[mask].mean(axis=-1) for mask in (foreground & ~lesion, lesion)]
            self.measurements.lesion_samples.add_anomalies(
                scores, self.max_sample_size, self.lesion_rng
            )
            if all(map(len, scores)):
                values["lesion_anomaly_auroc"] = metrics.auroc(*scores)
        return values

    def _measure_foreground(
        self, frames: Translation, target: Array, foreground: Array
    ) -> dict[str, float]:
        pixels, target = _select_pixels(frames, foreground), target[foreground].ravel()
        indices = self.pixel_rng.choice(
            len(target), min(len(target), self.max_sample_size), replace=False
        )
        maps = (np.abs(target - pixels.mean), np.sqrt(pixels.total), pixels.mean)
        self.measurements.pixel_samples.append(np.array([values[indices] for values in maps]))
        if not len(target):
            return {}
        values = {"nll": metrics.nll(255 * target, 255 * pixels.mean, SQUARED_GREY * pixels.total)}
        for level in LEVELS:
            values[f"coverage {level}"], values[f"width {level}"] = self._measure_interval(
                pixels, target, level
            )
        return values

    def _measure_lesion(
        self, frames: Translation, target: Array, lesion: Array
    ) -> dict[str, float]:
        pixels, target = _select_pixels(frames, lesion), target[lesion].ravel()
        self.measurements.lesion_samples.add_errors(
            target, pixels.mean, self.max_sample_size, self.lesion_rng
        )
        coverage, width = self._measure_interval(pixels, target, LEVEL)
        mae = 255 * float(np.abs(target - pixels.mean).mean())
        return {"lesion_mae": mae, "lesion_coverage": coverage, "lesion_width": width}

    def _measure_interval(
        self, pixels: Translation, target: Array, level: float
    ) -> tuple[float, float]:
        """The coverage and mean width. An uncalibrated run gets Gaussian intervals."""
        from scipy.special import ndtri

        if pixels.lower is None:
            half_width = ndtri((1 + level) / 2) * np.sqrt(pixels.total)
            lower, upper = ((pixels.mean + sign * half_width).clip(0, 1) for sign in (-1, 1))
        else:
            lower, upper = self.run.model.interval(
                pixels, level, self.sampling.reverse, self.sampling.fast
            )
        coverage = np.mean((lower <= target) & (target <= upper))
        return float(coverage), 255 * float(np.mean(upper - lower))


def _resize_mean_image(
    run: Run, reverse: bool, scaled_size: tuple[int, int], output_size: tuple[int, int]
) -> Array:
    mean = run.model.directions[reverse].mean_image.numpy()[None]
    return np.asarray(resize_images(crop_or_pad(mean, scaled_size), output_size))


def _select_pixels(frames: Translation, mask: Array) -> Translation:
    """Flattens each map to its values inside `mask`, which has no channel axis."""
    return replace(frames, **{name: values[mask].ravel() for name, values in frames.maps.items()})


def _measure_errors(
    target: Array, output: Array, foreground: Array, nonempty: Array, regions: LesionRegions | None
) -> dict[str, float]:
    values = metrics.errors(target[nonempty], output[nonempty], foreground[nonempty, ..., None])
    values["scan_psnr"] = metrics.scan_psnr(target, output)
    values["correlation"] = metrics.correlation(target, output, foreground)
    if regions:
        values["lesion_retention"] = metrics.lesion_retention(
            target, output, regions.lesion, regions.shell
        )
    return values


def _measure_scores(result: TranslatedScan) -> dict[str, float]:
    triggered_signals, nonempty = result.ood_reason.split(), result.scan.evaluation_mask
    signal_count = np.asarray(result.frames.ood_signals).shape[1]
    return {
        "aleatoric": SQUARED_GREY * float(result.frames.aleatoric[nonempty].mean()),
        "epistemic": SQUARED_GREY * float(result.frames.epistemic[nonempty].mean()),
        "ood_score": result.ood_score,
        "flagged": result.ood,
        **{f"signal {name}": name in triggered_signals for name in SIGNALS[:signal_count]},
    }
