"""Selects the raters whose mean best matches gold grades (Eq. 6), and estimates its stability."""

from dataclasses import dataclass

import numpy as np

from tfaddle import metrics, operating_points
from tfcommon.errors import InputError
from tfcommon.metrics.bootstrap import sample_bootstrap_weights
from tfcommon.types import Array

_RESAMPLE_COUNT = 100
_MIN_WIN_RATE = 0.8
_JT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class GreedySelection:
    """The result of selection, and of repeating it on bootstrap resamples of the patients.

    Attributes:
        selected_raters: The raters to use: the greedy subset, or all candidates if it is unstable.
        greedy_subset: The greedy subset, in the order of selection.
        selection_frequencies: For each rater, the fraction of resamples that select them.
        win_rate: The fraction of resamples whose subset beats the mean rater out of bag.
        operating_points: Thresholds on the mean score of the raters to use.
    """

    selected_raters: list[int]
    greedy_subset: list[int]
    selection_frequencies: Array
    win_rate: float
    operating_points: tuple[float, ...]


def select_with_stability(
    by_rater: Array,
    gold: Array,
    patients: Array,
    criterion: str = "loss",
    cautious: bool = True,
    candidate_mask: Array | None = None,
) -> GreedySelection:
    """Runs `select_greedily` with a bootstrap, since some raters match a few patients by chance.

    Args:
        by_rater: Probabilities of shape (cases, raters, K).
        gold: Grade indices of shape (cases,).
        patients: A patient id per case.
        criterion: See `select_greedily`.
        cautious: Whether to use all candidates unless, out of bag, the greedy subset beats their
            mean in 80% of the resamples and has no lower JT index on average.
        candidate_mask: 1 for each rater who may be selected, else 0. Defaults to all raters.
    """
    rater_count, grade_count = by_rater.shape[1:]
    candidates = (
        np.arange(rater_count) if candidate_mask is None else np.flatnonzero(candidate_mask)
    )
    by_rater = by_rater[:, candidates]
    greedy_subset = select_greedily(by_rater, gold, criterion)
    resampled_subsets, gains, mean_probabilities = [], [], by_rater.mean(axis=1)
    for weights in sample_bootstrap_weights(patients, _RESAMPLE_COUNT, np.random.default_rng(0)):
        in_bag, out_of_bag = np.repeat(np.arange(len(gold)), weights), weights == 0
        if len(np.unique(gold[in_bag])) > 1 and out_of_bag.any():
            resampled_subsets.append(select_greedily(by_rater[in_bag], gold[in_bag], criterion))
            subset_and_mean = np.stack(
                [by_rater[:, resampled_subsets[-1]].mean(axis=1), mean_probabilities], axis=1
            )[out_of_bag]
            gains.append(
                [
                    -np.diff(_score_candidates(subset_and_mean, gold[out_of_bag], metric))[0]
                    for metric in (criterion, "jt")
                ]
            )
    criterion_gains, jt_gains = np.reshape(gains, (-1, 2)).T
    selection_counts = np.bincount(
        [candidates[rater] for subset in resampled_subsets for rater in subset],
        minlength=rater_count,
    )
    win_rate = np.count_nonzero(criterion_gains > 0) / max(1, len(resampled_subsets))
    is_stable = win_rate >= _MIN_WIN_RATE and np.nansum(jt_gains) >= -_JT_TOLERANCE * len(
        resampled_subsets
    )
    selected = greedy_subset if is_stable or not cautious else list(range(len(candidates)))
    thresholds = operating_points.choose_thresholds(
        gold, metrics.compute_scores(by_rater[:, selected].mean(axis=1)), grade_count
    )
    frequencies = selection_counts / max(1, len(resampled_subsets))
    return GreedySelection(
        candidates[selected].tolist(),
        candidates[greedy_subset].tolist(),
        frequencies,
        win_rate,
        thresholds,
    )


def select_greedily(by_rater: Array, gold: Array, criterion: str = "loss") -> list[int]:
    """Repeatedly adds the rater who most improves the subset's mean prediction, until none does.

    Args:
        by_rater: Probabilities of shape (cases, raters, K).
        gold: Grade indices of shape (cases,).
        criterion: `"loss"` (Frank–Hall) or `"jt"`. JT depends only on the order of the cases, so it
            may select a subset that grades every case too high.
    """
    if criterion not in ("loss", "jt"):
        raise InputError(f'The criterion must be "loss" or "jt", not "{criterion}".')
    if len(np.unique(gold)) < 2:
        raise InputError("Choosing raters needs gold cases of at least two different grades.")
    selected: list[int] = []
    probability_sum, best_score = np.zeros_like(by_rater[:, :1], dtype=np.float64), -np.inf
    while len(selected) < by_rater.shape[1]:
        candidate_scores = _score_candidates(
            (probability_sum + by_rater) / (len(selected) + 1), gold, criterion
        )
        candidate_scores[selected] = -np.inf
        if candidate_scores.max() <= best_score + 1e-9:
            break
        best_score = candidate_scores.max()
        selected.append(int(candidate_scores.argmax()))
        probability_sum += by_rater[:, selected[-1:]]
    return selected


def _score_candidates(candidates: Array, gold: Array, criterion: str) -> Array:
    if criterion == "loss":
        return -metrics.frank_hall_losses(gold[:, None], candidates).mean(axis=0)
    return np.array(
        [
            metrics.jonckheere_terpstra(gold, scores)
            for scores in metrics.compute_scores(candidates).T
        ]
    )
