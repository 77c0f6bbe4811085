"""Upgrades older runs and models in memory. Opening them never rewrites their files."""

import re
from collections.abc import Callable, Mapping
from typing import Any

FORMAT_VERSION = 2
# An unfinished format-1 run has this file in `checkpoints/`.
FORMAT_1_LOCK_FILE = "lock"
# The registered name of tfaddle's `Ensemble` layer in a format-1 Keras config.
FORMAT_1_ENSEMBLE_NAME = "tfaddle>Members"
# The defaults of tfunc's `Recipe` that have changed. A format-1 run resumes with these.
FORMAT_1_CYCLEGAN_DEFAULTS = {
    "network": "unet",
    "hop_noise": 0.25,
    "gain_noise": 0.2,
    "dropout": 0.2,
    "max_gradient_norm": None,
    "learning_rate": 1.5e-3,
    "adversarial_weight": 1.0,
}

# Keras builds a layer's path from attribute names and, inside a list, from class names. It visits
# attributes in sorted order, so a model's attribute that sorts after `layers` is stored under
# `layers/`. Each pattern matches whole components of a current path, in this order.
_FORMAT_1_WEIGHT_PATHS = {
    r"layers/mahalanobis_detector": "guard",
    r"layers/uncertainty_layer": "doubt",
    r"layers/ensemble": "layers/members",
    r"directions/direction(_1)?/ood_detector": r"layers/way\1/guard",
    r"directions/direction(_1)?": r"layers/way\1",
    r"(cycle(?:_\d+)?)/discriminators": r"\1/critics",
}


def migrate_record(record: Mapping[str, Any], hash_model: Callable[[], str]) -> dict[str, Any]:
    """Returns `run.json` of any released format in the layout of `FORMAT_VERSION`.

    Args:
        hash_model: Computes the `model_id` of the run's `model.keras`.
    """
    migrated = dict(record)
    if record["format_version"] == 1:
        # A format-1 export names only its model, so that id identifies the run from here on.
        migrated["run_id"] = migrated["model_id"] = hash_model()
        # Format 1 graded only this many frames of a clip.
        migrated["preprocessing"] = {
            name: value for name, value in record["preprocessing"].items() if name != "frames"
        }
    return {**migrated, "format_version": FORMAT_VERSION}


def has_format_1_cyclegan_settings(settings: Mapping[str, Any]) -> bool:
    """Whether a tfunc run has the only U-Net of format 1, which is no longer the default."""
    return settings.get("network") == FORMAT_1_CYCLEGAN_DEFAULTS["network"]


def get_exported_run_id(description: Mapping[str, Any]) -> str | None:
    """The `run_id` in an export's `model.json` of any released format."""
    return description.get("run_id", description.get("model"))


def get_format_1_weight_path(path: str) -> str:
    """The path in a format-1 weights file of the layer that Keras now stores at `path`."""
    for pattern, replacement in _FORMAT_1_WEIGHT_PATHS.items():
        path = re.sub(rf"(?<![^/]){pattern}(?![^/])", replacement, path)
    return path
