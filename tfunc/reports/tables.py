"""The tables of an evaluation of one or more systems."""

from collections.abc import Mapping
from typing import Any

from tfcommon.reports.elements import IntervalCell, Table
from tfunc.evaluation.summary import SCAN_METRICS, SCORES
from tfunc.metrics import ERRORS

_TITLES = {
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "mae": "MAE",
    "masked_psnr": "Masked PSNR",
    "masked_ssim": "Masked SSIM",
    "masked_mae": "Masked MAE",
    "nll": "NLL",
    "rank_correlation": "Rank correlation",
    "sparsification_error": "Sparsification error",
    "aleatoric": "Aleatoric",
    "epistemic": "Epistemic",
    "ood_score": "ood_score",
    "distance": "Distance to the mean",
    "flagged": "Flagged",
    "scan_psnr": "Scan PSNR (dB)",
    "correlation": "Correlation",
    "lesion_retention": "Lesion retention",
}
_BASELINES = {
    "copy": "a copy of the input",
    "mean_target": "the mean training target",
    "constant": "a constant in the foreground",
    "same_quantile": "quantile mapping, same order",
    "opposite_quantile": "quantile mapping, opposite order",
}

Results = Mapping[str, Mapping[str, Any]]


def build_tables(results: Results) -> dict[str, Table]:
    """The non-empty tables by name. `results` holds `asdict(EvaluationResult)` by system."""
    first_result, systems = next(iter(results.values())), results.items()
    paired = [(name, result) for name, result in systems if result["psnr"] is not None]
    detections = [
        (name, set_name, detection)
        for name, result in systems
        for set_name, detection in result["ood"].items()
    ]
    uncertainty_metrics = ["aleatoric", "epistemic", "flagged"]
    if first_result["coverage"]:
        uncertainty_metrics += ["nll", "rank_correlation", "sparsification_error"]
    tables = [
        Table(
            "quality",
            "Translation",
            ["System", *map(_TITLES.__getitem__, ERRORS)],
            [[name, *_make_interval_cells(result, ERRORS)] for name, result in paired]
            + [
                [_BASELINES[name], *errors.values()]
                for name, errors in first_result["baselines"].items()
            ],
        ),
        _build_scan_table(results),
        Table(
            "uncertainty",
            "Uncertainty",
            ["System", "Calibrated", *map(_TITLES.__getitem__, uncertainty_metrics)],
            [
                [name, result["calibrated"], *_make_interval_cells(result, uncertainty_metrics)]
                for name, result in systems
            ],
        ),
        Table(
            "coverage",
            "Intervals in the foreground",
            ["System", "Level", "Coverage", "Width", "One constant width"],
            [
                [
                    name,
                    f"{coverage['level']:.0%}",
                    *_make_interval_cells(coverage, ("coverage", "width")),
                    coverage["constant_width"],
                ]
                for name, result in paired
                for coverage in result["coverage"]
            ],
        ),
        *_build_lesion_tables(results),
        _build_spot_table(results),
        Table(
            "auroc",
            "AUROC of each score",
            ["System", "Set", *map(_TITLES.__getitem__, SCORES)],
            [
                [name, set_name, *_make_interval_cells(detection, SCORES)]
                for name, set_name, detection in detections
            ],
        ),
        Table(
            "fpr95",
            "False-positive rate at 95% detection",
            ["System", "Set", *map(_TITLES.__getitem__, SCORES)],
            [
                [
                    name,
                    set_name,
                    *(
                        IntervalCell(
                            detection["fpr95"][score], detection["intervals"][f"fpr95 {score}"]
                        )
                        for score in SCORES
                    ),
                ]
                for name, set_name, detection in detections
            ],
        ),
        Table(
            "flags",
            "OOD detector",
            ["System", "Set", "Images", "Flagged", "Most frequent signals"],
            [
                [
                    name,
                    set_name,
                    detection["images"],
                    *_make_interval_cells(detection, ["flagged"]),
                    _format_frequent_signals(detection["signals"]),
                ]
                for name, set_name, detection in detections
            ],
        ),
    ]
    return {table.name: table for table in tables if table.rows}


def _build_scan_table(results: Results) -> Table:
    baselines = next(iter(results.values()))["scan_baselines"]
    names = list(next(iter(baselines.values()), []))
    rows: list[list[object]] = []
    for name, result in results.items():
        if result["scan_psnr"] is not None:
            rows.append([name, *_make_interval_cells(result, SCAN_METRICS)])
            if "lesion_retention" in names:
                rows[-1] += _make_interval_cells(result["lesions"], ["retention"])
    rows += [[_BASELINES[name], *values.values()] for name, values in baselines.items()]
    return Table("scans", "Whole scans", ["System", *map(_TITLES.__getitem__, names)], rows)


def _build_lesion_tables(results: Results) -> list[Table]:
    lesions = {name: result["lesions"] for name, result in results.items() if result["lesions"]}

    def build_table(name: str, title: str, columns: Mapping[str, str]) -> Table:
        rows = [
            [system, values["images"], *_make_interval_cells(values, columns)]
            for system, values in lesions.items()
            if any(values[key] is not None for key in columns)
        ]
        return Table(name, title, ["System", "Images", *columns.values()], rows)

    return [
        build_table(
            "lesions",
            "Error and 90% intervals in lesions",
            {"mae": "MAE", "coverage": "Coverage", "width": "Width"},
        ),
        build_table(
            "lesion_widths",
            "A constant interval with the same lesion coverage",
            {
                "constant_width": "Its width in lesions",
                "foreground_constant_width": "Its width in the foreground",
                "foreground_width": "The system's in the foreground",
            },
        ),
        build_table(
            "anomaly",
            "Voxel AUROC of the anomaly map, for lesion against other foreground",
            {"anomaly_auroc": "Mean over images", "pooled_anomaly_auroc": "All voxels pooled"},
        ),
    ]


def _build_spot_table(results: Results) -> Table:
    rows = [
        [
            name,
            f"{'dark' if spots['amplitude'] < 0 else 'bright'} by {abs(spots['amplitude']):g}",
            f"{spots['sigma']:g} px",
            spots["inserted"],
            spots["survived"],
            *_make_interval_cells(spots, ["survival"]),
        ]
        for name, result in results.items()
        for spots in result["spots"]
    ]
    header = ["System", "Spot", "Sigma", "Inserted", "Survived", "Survival"]
    return Table("spots", "Synthetic spots", header, rows)


def _make_interval_cells(result: Mapping[str, Any], names: Any) -> list[IntervalCell]:
    return [
        IntervalCell(result[name], result["intervals"].get(name, [None, None])) for name in names
    ]


def _format_frequent_signals(signals: Mapping[str, float]) -> str:
    ranked = sorted(signals.items(), key=lambda item: -item[1])[:3]
    return ", ".join(f"{name} {fraction:.0%}" for name, fraction in ranked if fraction) or "none"
