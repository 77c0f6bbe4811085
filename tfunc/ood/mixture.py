"""Fits a Gaussian mixture to image patches, with expectation maximization (EM)."""

from dataclasses import dataclass

import numpy as np

from tfcommon.types import Array

COMPONENT_COUNT = 8
_ITERATION_COUNT = 10
# One gray level, squared. It keeps the covariance of a constant background invertible.
_VARIANCE_FLOOR = (1 / 255) ** 2
# The mean and covariance of fewer patches than this could reveal an individual patch.
_MIN_PATCH_COUNT = 100


@dataclass(frozen=True)
class Mixture:
    """A Gaussian mixture in whitened form.

    Attributes:
        whitening: Shape (size, components, size). The last axis is in order of rising variance.
        offsets: Shape (components, size): the whitened means.
        log_weights: Shape (components,): the log of each weight times the density's normalizer.
    """

    whitening: Array
    offsets: Array
    log_weights: Array


def assign_components(patches: Array) -> Array:
    """Runs EM on `patches` of shape (n, size).

    Returns:
        The responsibilities, of shape (n, components). A component has either at least
        `_MIN_PATCH_COUNT` patches, or an equal share of every patch.
    """
    from scipy.special import softmax

    # Initializing by contrast and brightness is deterministic, and needs few iterations.
    order = np.argsort(patches.std(axis=1) + 0.3 * patches.mean(axis=1), kind="stable")
    labels = np.argsort(order) * COMPONENT_COUNT // len(patches)
    responsibilities = np.eye(COMPONENT_COUNT, dtype=np.float32)[labels]
    for _ in range(_ITERATION_COUNT):
        mixture = estimate_mixture(patches, responsibilities)
        whitened = np.tensordot(patches, mixture.whitening, 1) - mixture.offsets
        logits = mixture.log_weights - 0.5 * np.einsum("nkd,nkd->nk", whitened, whitened)
        # The lower bound avoids subnormal numbers, which are slow.
        responsibilities = softmax(np.maximum(logits - logits.max(axis=1)[:, None], -30), axis=1)
        responsibilities[:, responsibilities.sum(axis=0) < _MIN_PATCH_COUNT] = 1 / len(patches)
    return responsibilities


def estimate_mixture(patches: Array, responsibilities: Array) -> Mixture:
    """The maximization step, for `responsibilities` of shape (n, components)."""
    weights = responsibilities.T + np.float32(1e-8)
    counts = weights.sum(axis=1)
    means = weights @ patches / counts[:, None]
    covariances = []
    for component_weights, mean in zip(weights, means, strict=True):
        deviations = (patches - mean) * np.sqrt(component_weights)[:, None]
        covariances.append(deviations.T @ deviations)
    variances, eigenvectors = np.linalg.eigh(np.array(covariances, float) / counts[:, None, None])
    variances = variances.clip(0) + _VARIANCE_FLOOR
    whitening = (eigenvectors / np.sqrt(variances)[:, None]).astype(np.float32)
    log_weights = np.log(counts / counts.sum()) - 0.5 * np.log(variances).sum(axis=1)
    return Mixture(
        whitening.transpose(1, 0, 2),
        np.einsum("ki,kij->kj", means, whitening),
        log_weights.astype(np.float32),
    )
