import numpy as np
import pytest
from scipy.stats import multivariate_normal

from tfunc.ood.mixture import COMPONENT_COUNT, assign_components, estimate_mixture


@pytest.mark.parametrize("seed", range(3))
def test_the_whitened_form_equals_the_weighted_gaussian_density(seed):
    rng = np.random.default_rng(seed)
    patches = (rng.normal(size=(300, 4)) @ rng.normal(size=(4, 4))).astype("float32")
    responsibilities = rng.dirichlet([1, 2, 3], 300).astype("float32")
    mixture = estimate_mixture(patches, responsibilities)
    whitened = np.tensordot(patches, mixture.whitening, 1) - mixture.offsets
    actual = mixture.log_weights - 0.5 * np.square(whitened).sum(axis=-1) - 2 * np.log(2 * np.pi)
    for index, weights in enumerate(responsibilities.T):
        covariance = np.cov(patches.T, aweights=weights, bias=True) + np.eye(4) / 255**2
        density = multivariate_normal(np.average(patches, 0, weights), covariance)
        expected = density.logpdf(patches) + np.log(weights.mean())
        np.testing.assert_allclose(actual[:, index], expected, atol=0.02)


def test_no_component_memorizes_a_rare_patch(rng):
    patches = rng.normal(0.3, 0.02, (2000, 25)).astype("float32")
    patches[:3] = rng.random(25)
    responsibilities = assign_components(patches)
    assert responsibilities.shape == (2000, COMPONENT_COUNT)
    assert (responsibilities / responsibilities.sum(axis=0)).max() <= 0.01
