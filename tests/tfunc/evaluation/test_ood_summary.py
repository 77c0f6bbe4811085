import numpy as np
import pytest

from tfunc.evaluation.measurement import Measurements
from tfunc.evaluation.summary import SCORES, _summarize_detection
from tfunc.recipes import SIGNALS


@pytest.mark.parametrize("signal_count", [8, 9])
def test_a_detection_lists_only_the_signals_of_the_run(signal_count):
    names, subjects = SIGNALS[:signal_count], np.arange(4)
    in_distribution, ood_set = Measurements(), Measurements()
    in_distribution.values.update({name: [1, 2, 3, 4] for name in SCORES})
    ood_set.values.update({name: [3, 4, 5, 6] for name in SCORES}, flagged=[0, 0, 0, 1])
    ood_set.values.update({f"signal {name}": [0, 0, 0, 1] for name in names})
    detection = _summarize_detection(in_distribution, ood_set, subjects, subjects)
    assert detection.signals == dict.fromkeys(names, 0.25)
