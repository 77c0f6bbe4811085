import numpy as np
import pytest
from brains import T1, T2
from skimage.metrics import peak_signal_noise_ratio

from tfunc import metrics


def test_metrics_agree_with_scikit_image_and_a_hand_count():
    expected = [peak_signal_noise_ratio(a, b, data_range=1) for a, b in zip(T2, T1, strict=True)]
    np.testing.assert_allclose(metrics.psnr(T2, T1), expected, rtol=1e-5)
    assert metrics.ssim(T2, T2) == pytest.approx(1)
    assert metrics.auroc([1, 3], [3, 4]) == 3.5 / 4
