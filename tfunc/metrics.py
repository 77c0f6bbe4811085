"""Metrics of translation quality, of lesion preservation and of OOD detection."""

import numpy as np
from numpy.typing import ArrayLike

from tfcommon.data.arrays import MAX_PIXEL, MIN_PIXEL, require_unit_range
from tfcommon.errors import InputError
from tfcommon.metrics import roc
from tfcommon.types import Array
from tfcommon.validation import require_finite, to_numeric_array

ERRORS = ("psnr", "ssim", "mae", "masked_psnr", "masked_ssim", "masked_mae")
_SSIM_WINDOW = 7
# A noisy output overshoots [0, 1] in a few pixels. One on another scale does so in many, or by far.
_MAX_OVERSHOOT_FRACTION = 0.1
_MAX_OUTPUT_MAGNITUDE = 4
_SHELL_WIDTH = 6
# An exact copy counts as 100 dB, so that it does not make a mean infinite.
_MIN_SQUARED_ERROR = 1e-10
_MIN_VARIANCE = 1e-12
_MIN_CONTRAST = 0.5 / 255


def psnr(targets: ArrayLike, outputs: ArrayLike) -> Array:
    """Computes each image's peak signal-to-noise ratio.

    Args:
        targets: Shape (n, height, width, channels), in [0, 1].
        outputs: The translations, with the same shape and scale.

    Returns:
        Shape (n,), in dB. An output with NaN, as from a diverged model, gives NaN.
    """
    first, second = _align_images(targets, outputs)
    with np.errstate(divide="ignore"):
        return -10 * np.log10(np.square(first - second).mean(axis=(1, 2, 3)))


def ssim(targets: ArrayLike, outputs: ArrayLike) -> Array:
    """Computes each image's SSIM with scikit-image's defaults: a uniform 7×7 window.

    Args:
        targets: Shape (n, height, width, channels), in [0, 1].
        outputs: The translations, with the same shape and scale.

    Returns:
        Shape (n,). An output with NaN gives NaN.
    """
    return np.array([value for value, _ in _compute_ssim_maps(*_align_images(targets, outputs))])


def errors(targets: ArrayLike, outputs: ArrayLike, mask: Array) -> dict[str, float]:
    """Computes the PSNR, SSIM and MAE, over whole images and inside a mask.

    Args:
        targets: Shape (n, height, width, channels), in [0, 1].
        outputs: The translations, with the same shape and scale.
        mask: Booleans that broadcast to that shape.

    Returns:
        The mean over images of each of `ERRORS`, with the MAE in gray levels (0 to 255). An output
        with NaN gives NaN, and so does an empty mask for the masked metrics.
    """
    target_images, output_images = _align_images(targets, outputs)
    mask = _to_booleans("`mask`", _broadcast_to_targets("`mask`", mask, target_images.shape))
    ssims, ssim_maps = map(
        np.array, zip(*_compute_ssim_maps(target_images, output_images), strict=True)
    )
    squared_errors, absolute_errors = (
        np.square(target_images - output_images) + _MIN_SQUARED_ERROR,
        255 * np.abs(target_images - output_images),
    )
    axes, has_mask = (1, 2, 3), mask.any(axis=(1, 2, 3))
    values = [
        -10 * np.log10(squared_errors.mean(axis=axes)),
        ssims,
        absolute_errors.mean(axis=axes),
    ]
    squared_errors, *others = (
        x[has_mask].mean(axis=axes, where=mask[has_mask])
        for x in (squared_errors, ssim_maps, absolute_errors)
    )
    values += [-10 * np.log10(squared_errors), *others]
    return {k: float(v.mean()) if len(v) else np.nan for k, v in zip(ERRORS, values, strict=True)}


def scan_psnr(target: ArrayLike, output: ArrayLike) -> float:
    """Computes the PSNR of one scan, from the mean squared error of all its frames together.

    Args:
        target: Shape (frames, height, width, channels), in [0, 1].
        output: The translation, with the same shape and scale.

    Returns:
        The PSNR in dB, at most 100. It is never above the mean of the frames' `psnr`.
    """
    target_frames, output_frames = _align_images(target, output)
    return convert_to_psnr(np.square(target_frames - output_frames).mean())


def correlation(target: ArrayLike, output: ArrayLike, foreground: ArrayLike) -> float:
    """Computes Pearson's correlation in the foreground of one scan. It ignores gain and offset.

    Args:
        target: Shape (frames, height, width, channels), in [0, 1]. Channels are averaged.
        output: The translation, with the same shape and scale.
        foreground: Booleans of shape (frames, height, width).

    Returns:
        The correlation. It is 0 for a constant output, and NaN for a constant target or an empty
        foreground.
    """
    frames = _align_images(target, output)
    mask = _to_region("`foreground`", foreground, frames[0].shape)
    if not mask.any():
        return np.nan
    covariance = np.cov(np.stack([values[mask].mean(axis=-1) for values in frames]), ddof=0)
    return normalize_covariance(covariance[0, 1], covariance[0, 0], covariance[1, 1])


def find_lesion_shell(lesion: ArrayLike, foreground: ArrayLike, is_volume: bool = True) -> Array:
    """Marks the foreground within 6 voxels of a lesion, by city-block distance.

    Args:
        lesion: Booleans of shape (frames, height, width).
        foreground: Booleans of the same shape.
        is_volume: Whether the shell extends into the neighbouring frames.

    Returns:
        Booleans of that shape, which are false inside the lesion.
    """
    from scipy.ndimage import binary_dilation

    lesion_mask = _to_region("`lesion`", lesion, np.shape(lesion))
    axes = (0, 1, 2) if is_volume else (1, 2)
    dilated = binary_dilation(lesion_mask, iterations=_SHELL_WIDTH, axes=axes)
    return dilated & ~lesion_mask & _to_region("`foreground`", foreground, lesion_mask.shape)


def lesion_contrast(image: ArrayLike, lesion: ArrayLike, shell: ArrayLike) -> float:
    """Computes the median intensity of a lesion minus that of the tissue around it.

    Args:
        image: One scan, of shape (frames, height, width, channels). Channels are averaged.
        lesion: Booleans of shape (frames, height, width).
        shell: The surrounding tissue, as from `find_lesion_shell`.

    Returns:
        The difference, or NaN if `lesion` or `shell` is empty.
    """
    frames = to_numeric_array("`image`", image)
    if frames.ndim != 4:
        raise InputError(f"`image` must be (frames, height, width, channels), not {frames.shape}.")
    inside, outside = (
        frames[_to_region(name, mask, frames.shape)].mean(axis=-1)
        for name, mask in {"`lesion`": lesion, "`shell`": shell}.items()
    )
    if not (len(inside) and len(outside)):
        return np.nan
    return float(np.median(inside) - np.median(outside))


def lesion_retention(
    target: ArrayLike, output: ArrayLike, lesion: ArrayLike, shell: ArrayLike
) -> float:
    """Computes the `lesion_contrast` of a translation, divided by that of its target.

    Args:
        target: One scan, of shape (frames, height, width, channels), in [0, 1].
        output: The translation, with the same shape and scale.
        lesion: As for `lesion_contrast`.
        shell: As for `lesion_contrast`.

    Returns:
        1 for a preserved lesion, 0 for an erased one, and a negative value for an inverted one.
        NaN if the target's contrast is under half a grey level, or undefined.
    """
    target_contrast, output_contrast = (
        lesion_contrast(frames, lesion, shell) for frames in _align_images(target, output)
    )
    return divide_contrasts(output_contrast, target_contrast)


def spot_response(input_change: ArrayLike, output_change: ArrayLike) -> float:
    """Computes how much of a change δ of the input appears in the output: abs(Δ·δ) / δ·δ.

    Args:
        input_change: δ, the input with a spot minus the original. Any shape.
        output_change: Δ, the difference between the translations of both, with the same shape.

    Returns:
        1 if the spot is copied or inverted, and 0 if it is erased. A spot survives from 0.5.
    """
    delta = to_numeric_array("`input_change`", input_change).astype(float)
    change = to_numeric_array("`output_change`", output_change)
    if delta.shape != change.shape or not delta.any():
        raise InputError(
            f"`input_change` must be nonzero, with the shape of `output_change`. The shapes are "
            f"{delta.shape} and {change.shape}."
        )
    return float(abs(np.vdot(delta, change)) / np.vdot(delta, delta))


def nll(targets: ArrayLike, means: ArrayLike, variances: ArrayLike) -> float:
    """Computes the Gaussian negative log-likelihood.

    Args:
        targets: Any shape and unit.
        means: The predicted means, which broadcast to the shape of `targets`.
        variances: The predicted variances, likewise.

    Returns:
        The mean over all values, in nats.
    """
    targets = to_numeric_array("`targets`", targets).astype(float)
    if not targets.size:
        raise InputError("`targets` is empty.")
    means = _broadcast_to_targets("`means`", means, targets.shape)
    variances = _broadcast_to_targets("`variances`", variances, targets.shape)
    for name, values in {"targets": targets, "means": means, "variances": variances}.items():
        require_finite(f"`{name}`", values)
    if variances.min() < 0:
        raise InputError(
            f"`variances` must not be negative, but the lowest is {variances.min():g}. "
            "Apply `exp` to log-variances."
        )
    squared_errors, safe_variances = np.square(targets - means), variances.astype(float) + 1e-12
    return float(np.mean(np.log(2 * np.pi * safe_variances) + squared_errors / safe_variances) / 2)


def auroc(normal: ArrayLike, strange: ArrayLike) -> float:
    """Computes the area under the ROC curve of an OOD score.

    Args:
        normal: The scores of in-distribution inputs, of any shape.
        strange: The scores of out-of-distribution inputs, of any shape.

    Returns:
        The probability that an OOD input scores above an in-distribution one. Ties count a half.
    """
    scores = np.ravel(normal), np.ravel(strange)
    if not all(values.size and np.isfinite(values).all() for values in scores):
        raise InputError("Both sets need scores, and all of them must be finite.")
    _, counts = roc.compute_histograms(
        np.repeat([0, 1], [len(values) for values in scores]), np.concatenate(scores)
    )
    return float(roc.compute_area(counts[:, 0], counts[:, 1])[0])


def convert_to_psnr(mean_squared_error: float) -> float:
    return float(-10 * np.log10(max(mean_squared_error, _MIN_SQUARED_ERROR)))


def normalize_covariance(
    covariance: float, target_variance: float, output_variance: float
) -> float:
    if target_variance < _MIN_VARIANCE:
        return np.nan
    # NaN would omit a collapsed output from the mean over scans.
    if output_variance < _MIN_VARIANCE:
        return 0.0
    return float(covariance / np.sqrt(target_variance * output_variance))


def divide_contrasts(output_contrast: float, target_contrast: float) -> float:
    if abs(target_contrast) < _MIN_CONTRAST:
        return np.nan
    return float(output_contrast / target_contrast)


def _to_booleans(name: str, mask: Array) -> Array:
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise InputError(f"{name} must hold true and false, such as `targets > 0.05`.")
    return mask.astype(bool, copy=False)


def _to_region(name: str, mask: ArrayLike, scan_shape: tuple[int, ...]) -> Array:
    region = np.asarray(mask)
    if region.ndim != 3 or region.shape != scan_shape[:3]:
        raise InputError(
            f"{name} must have the scan's (frames, height, width), {scan_shape[:3]}, not the "
            f"shape {region.shape}."
        )
    return _to_booleans(name, region)


def _compute_ssim_maps(first: Array, second: Array) -> list[tuple[float, Array]]:
    from skimage.metrics import structural_similarity

    if min(first.shape[1:3]) < _SSIM_WINDOW:
        raise InputError(
            f"SSIM needs (n, height, width, channels) images with sides of at least "
            f"{_SSIM_WINDOW}, not {first.shape}."
        )
    return [
        structural_similarity(a, b, data_range=1, channel_axis=-1, full=True)
        for a, b in zip(first, second, strict=True)
    ]


def _align_images(targets: ArrayLike, outputs: ArrayLike) -> tuple[Array, Array]:
    target_images, output_images = (
        to_numeric_array("Images", x).astype(np.float64) for x in (targets, outputs)
    )
    if (
        target_images.ndim != 4
        or target_images.shape != output_images.shape
        or not target_images.size
    ):
        raise InputError(
            f"Need two (n, height, width, channels) arrays, not {target_images.shape} and "
            f"{output_images.shape}."
        )
    require_unit_range(target_images)
    overshoot_fraction = np.mean((output_images < MIN_PIXEL) | (output_images > MAX_PIXEL))
    if overshoot_fraction > _MAX_OVERSHOOT_FRACTION or np.any(
        np.abs(output_images) > _MAX_OUTPUT_MAGNITUDE
    ):
        raise InputError(
            f"`outputs` must be floats in [0, 1], but they run from {np.nanmin(output_images):g} "
            f"to {np.nanmax(output_images):g}. Divide 8-bit images by 255."
        )
    return target_images, output_images


def _broadcast_to_targets(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = to_numeric_array(name, values)
    try:
        return np.broadcast_to(array, shape)
    except ValueError as error:
        raise InputError(
            f"{name} has the shape {array.shape}, which does not broadcast to the targets' {shape}."
        ) from error
