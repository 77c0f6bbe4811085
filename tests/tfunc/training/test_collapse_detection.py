import numpy as np
import pytest
from brains import T1, T2

from tfunc.training import collapse_detection


@pytest.mark.parametrize(
    ("outputs", "problem"),
    [(T1, "only copies"), (1 - T2, "inverted"), (T2[[0] * 16], "collapsed"), (T2 * np.nan, "NaN")],
)
def test_each_failure_is_named_and_a_correct_translation_passes(outputs, problem):
    failing = collapse_detection.DirectionOutputs(T1, outputs, T2[::-1])
    correct = collapse_detection.DirectionOutputs(T1[:8], T2[:8], T2[8:])
    assert problem in collapse_detection.find_collapse(failing)
    assert collapse_detection.find_collapse(correct) is None


def test_a_member_with_another_mapping_is_divergent(rng):
    outputs = T2[:, None] + rng.normal(0, 0.02, (16, 5, 16, 16, 1))
    assert collapse_detection.find_divergent_members(outputs) == []
    outputs[:, 3] = np.sqrt(T1)
    assert collapse_detection.find_divergent_members(outputs) == [3]
