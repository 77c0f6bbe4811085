import numpy as np
import pytest

from tfunc.uncertainty.calibration_data import CalibrationData

PROTOCOLS = np.stack([np.linspace(0.2, 0.6, 32), np.full(32, 0.3)], axis=1)


def make_data(levels, is_predicted):
    """Each subject's target is constant, and the prediction is either that or 0.4."""
    targets = np.repeat(levels, 500)
    mean = targets if is_predicted else np.full_like(targets, 0.4)
    statistics = np.stack([targets, np.full_like(targets, 0.3)], axis=1)
    subjects = np.arange(len(levels)).repeat(500)
    return CalibrationData(
        mean, mean, mean, mean, targets - mean, targets > 0, subjects, statistics
    )


def test_few_subjects_get_the_gain_errors_of_the_training_targets():
    errors = make_data([0.38, 0.4, 0.43], False).resample_protocols(PROTOCOLS).errors
    assert errors.std() == pytest.approx(PROTOCOLS[:, 0].std(), rel=0.05)


@pytest.mark.parametrize(
    ("levels", "is_predicted"),
    [([0.3, 0.4, 0.5], True), ([0.7, 0.75, 0.8], False), (np.linspace(0.3, 0.5, 30), False)],
    ids=["anatomy", "another site", "many subjects"],
)
def test_otherwise_the_errors_are_kept(levels, is_predicted):
    data = make_data(levels, is_predicted)
    assert data.resample_protocols(PROTOCOLS) is data
