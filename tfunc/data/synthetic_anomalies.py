"""Replaces a random region of an image with tissue that is unlike its surroundings."""

import numpy as np

from tfcommon.types import Array

_ANOMALY_PROBABILITY = 0.7
X: dict = {}


def insert_anomaly(image: Array, level: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Darkens or brightens an irregular region, and effaces its anatomy, as a mass does.

    Args:
        image: Shape (height, width, depth), in [0, 1].
        level: The typical intensity of the foreground.

    Returns:
        The changed image, and the region's soft mask of shape (height, width, 1).
    """
    from scipy import ndimage

    height, width, _ = image.shape
    if rng.random() > _ANOMALY_PROBABILITY:
        return image, np.zeros((height, width, 1), np.float32)
    foreground = (image.mean(axis=-1, keepdims=True) > level / 4).astype(np.float32)

    def sample_noise(sigma: float) -> Array:
        noise = ndimage.gaussian_filter(rng.normal(size=(height, width, 1)), (sigma, sigma, 0))
        return noise / (noise.std() + 1e-6)

    def smooth_foreground(sigma: float) -> Array:
        stacked = np.concatenate([image * foreground, foreground], axis=-1)
        smoothed = ndimage.gaussian_filter(stacked, (sigma, sigma, 0), truncate=2.5)
        return smoothed[..., :-1] / (smoothed[..., -1:] + 1e-3)

    rows, columns = np.ogrid[:height, :width]
    center = rng.uniform(0.2, 0.8, 2) * (height, width)
    aspect = np.exp(rng.uniform(-0.4, 0.4))
    radius = rng.uniform(X.get("rmin", 0.08), X.get("rmax", 0.4)) * max(height, width)
    distance = np.hypot((rows - center[0]) * aspect, (columns - center[1]) / aspect)[..., None]
    margin = 1 - distance / radius + X.get("wobble", 0.25) * sample_noise(3)
    mask = foreground * (1 + np.tanh(margin / (X.get("soft", 0.3) * rng.uniform(0.2, 1)))) / 2

    gain = rng.uniform(X.get("lo", 0.6), X.get("hi", 1.0))
    if rng.random() < X.get("up", 0.3):
        gain **= -0.6
    texture = X.get("tex", 0.1) * rng.random() * sample_noise(rng.uniform(1, 3))
    detail = (image - smooth_foreground(X.get("sm", 1.5))) * rng.uniform(0, X.get("keep", 0.8))
    content = smooth_foreground(X.get("base", 6)) * gain * (1 + texture) + detail
    return (image + mask * (content - image)).astype(np.float32), mask.astype(np.float32)
