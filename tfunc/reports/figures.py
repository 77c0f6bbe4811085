"""The charts and example images of an evaluation of one or more systems."""

from collections.abc import Iterator, Mapping

import numpy as np

from tfcommon.reports.elements import Chart, ImageStrip, Series
from tfcommon.types import Array
from tfunc.evaluation.statistics import SPARSIFICATION_BINS
from tfunc.evaluation.summary import SCORES, EvaluationMetrics

_MAX_THUMBNAIL_SIDE = 360


def build_calibration_charts(evaluations: Mapping[str, EvaluationMetrics]) -> list[Chart]:
    coverage_series, reliability_series, sparsification_series, axis_limit = [], [], [], 0.0
    removed_fractions = np.arange(SPARSIFICATION_BINS) / SPARSIFICATION_BINS
    for name, evaluation in evaluations.items():
        if pixel_errors := evaluation.in_distribution.pixel_errors:
            columns = [
                [getattr(coverage, field) for coverage in evaluation.result.coverage]
                for field in ("level", "coverage")
            ]
            coverage_series.append(Series(name, columns[0], columns[1]))
            predicted, observed = 255 * np.array(pixel_errors.compute_reliability())
            reliability_series.append(Series(name, predicted, observed))
            axis_limit = max(axis_limit, predicted.max(), observed.max())
            by_uncertainty, oracle = pixel_errors.compute_sparsification()
            sparsification_series += [
                Series(name, removed_fractions, by_uncertainty),
                Series(f"{name}, oracle", removed_fractions, oracle),
            ]
    if not coverage_series:
        return []
    return [
        Chart(
            "levels",
            "Coverage",
            "Level",
            "Fraction of foreground pixels covered",
            [*coverage_series, Series("ideal", [0.5, 1], [0.5, 1])],
        ),
        Chart(
            "reliability",
            "Predicted and observed error",
            "Total deviation",
            "Root mean square error",
            [*reliability_series, Series("ideal", [0, axis_limit], [0, axis_limit])],
        ),
        Chart(
            "sparsification",
            "Sparsification",
            "Fraction of pixels removed, most uncertain first",
            "Fraction of the MAE remaining",
            sparsification_series,
        ),
    ]


def build_detection_charts(
    name: str, evaluation: EvaluationMetrics, prefix: str
) -> Iterator[Chart]:
    """The paper's histograms and ROC curves. `prefix` makes each system's file names unique."""
    from sklearn.metrics import roc_curve

    sets = {"source images": evaluation.in_distribution} | {
        f"{set_name} ": ood_set for set_name, ood_set in evaluation.ood_sets.items()
    }
    for score in SCORES[:3]:
        log_scores = {
            set_name: np.log10(measurements[score].clip(1e-2))
            for set_name, measurements in sets.items()
        }
        edges = np.histogram_bin_edges(np.concatenate(list(log_scores.values())), 24)
        histograms = [
            Series(
                set_name,
                edges.repeat(2),
                np.pad(np.histogram(values, edges)[0].repeat(2) / len(values), 1),
            )
            for set_name, values in log_scores.items()
        ]
        title = f"{name[:30]}: {score}"
        x_label = "log10 of " + ("ood_score" if score == "ood_score" else "the mean variance")
        yield Chart(f"{prefix}histogram_{score}", title, x_label, "Fraction of images", histograms)
    if not evaluation.ood_sets:
        return
    for score in SCORES[:3]:
        curves = []
        for set_name, ood_set in evaluation.ood_sets.items():
            is_ood = np.repeat(
                [0, 1], [len(evaluation.in_distribution.sources), len(ood_set.sources)]
            )
            curves.append(
                Series(
                    set_name,
                    *roc_curve(is_ood, np.r_[evaluation.in_distribution[score], ood_set[score]])[
                        :2
                    ],
                )
            )
        labels = f"{name[:30]}: ROC of {score}", "False-positive rate", "True-positive rate"
        yield Chart(f"{prefix}roc_{score}", *labels, curves)


def build_example_strips(name: str, evaluation: EvaluationMetrics) -> Iterator[ImageStrip]:
    """One row per view of an example. The standard deviations have the same scale in all rows."""
    examples = [("source image", views) for views in evaluation.in_distribution.examples]
    examples += [
        (set_name, ood_set.examples[0]) for set_name, ood_set in evaluation.ood_sets.items()
    ]
    first_maps = evaluation.in_distribution.examples[0][0].maps
    white_levels = {
        kind: 2 * float(np.sqrt(np.quantile(first_maps[kind], 0.99))) + 1e-6
        for kind in ("aleatoric", "epistemic")
    }
    for label, views in examples:
        for view in views:
            tiles = _collect_tiles(view.maps, white_levels)
            row = np.hstack([_make_thumbnail(tile, view.aspect) for tile in tiles.values()])
            title = ", ".join(filter(None, [name, label, view.plane]))
            yield ImageStrip(f"{title}: {', '.join(tiles)}", row, len(tiles))


def _collect_tiles(
    maps: Mapping[str, Array], white_levels: Mapping[str, float]
) -> dict[str, Array]:
    tiles = {"input": maps["input"], "translation": maps["mean"]}
    if "target" in maps:
        tiles["target"] = maps["target"]
        tiles["error"] = np.abs(maps["target"] - maps["mean"]) / white_levels["aleatoric"]
    for kind, white_level in white_levels.items():
        title = f"{kind} deviation (white: {255 * white_level:.0f})"
        tiles[title] = np.sqrt(maps[kind]) / white_level
    for kind in ("anomaly", "mask"):
        if kind in maps:
            tiles[kind] = np.broadcast_to(maps[kind], maps["mean"].shape)
    return tiles


def _make_thumbnail(pixels: Array, aspect: float) -> Array:
    """Resamples to square pixels. `aspect` is the height of a pixel divided by its width."""
    sides = np.array([pixels.shape[0] * aspect, pixels.shape[1]]) / min(aspect, 1)
    sides *= min(1, _MAX_THUMBNAIL_SIDE / sides.max())
    rows, columns = (
        ((np.arange(count) + 0.5) * size / count).astype(int)
        for count, size in zip(np.maximum(sides.round(), 1), pixels.shape, strict=False)
    )
    return pixels[np.ix_(rows, columns)]
