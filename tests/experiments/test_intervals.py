"""Intervals for worst cases: how often they cover the truth, and what they tell apart."""

import math

import numpy as np
import pytest
from scipy import stats

from jaxrobust.experiments.presentation.intervals import difference, leaders, merit, told_apart, worst_case

REPEATS = 600
CLEAR, TIED = np.array([[0]] + [[9]] * 4 + [[20]] * 5), np.zeros((10, 1))

# Each has a mean of 0. A seed's luck is shared by its attacks in the correlated one.
NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "correlated": lambda rng, shape: rng.normal(size=shape) + rng.normal(size=shape[1]),
    "tail below": lambda rng, shape: 1 - rng.exponential(size=shape),
    "tail above": lambda rng, shape: rng.exponential(size=shape) - 1,
}


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for _, low, high in intervals])


@pytest.mark.parametrize(
    ("means", "noise", "seeds"),
    [
        (CLEAR, "normal", 3),
        (CLEAR, "normal", 8),
        (TIED, "normal", 8),
        (TIED, "correlated", 8),
        (CLEAR, "tail below", 8),
        (TIED, "tail above", 16),
        (TIED, "tail above", 3),
    ],
)
def test_the_interval_covers_the_worst_case_about_95_times_in_100(means, noise, seeds):
    rng = np.random.default_rng(0)
    samples = [means + NOISES[noise](rng, (10, seeds)) for _ in range(REPEATS)]
    assert 0.92 <= coverage(map(worst_case, samples), 0) <= 0.985


def test_the_interval_of_the_worst_attack_alone_would_not_do_for_ties():
    samples = np.random.default_rng(0).normal(size=(REPEATS, 10, 8))
    assert coverage((worst_case(one[[one.mean(1).argmin()]]) for one in samples), 0) < 0.92


@pytest.mark.parametrize(("ours", "theirs"), [(CLEAR, CLEAR[::-1]), (CLEAR, TIED)])
def test_a_paired_interval_covers_the_difference_whatever_a_seeds_luck(ours, theirs):
    rng = np.random.default_rng(1)
    lucks = 30 * rng.normal(size=(REPEATS, 8))
    found = [
        difference(*(means + luck + rng.normal(size=(10, 8)) for means in (ours + 2, theirs)))
        for luck in lucks
    ]
    assert 0.92 <= coverage(found, 2) <= 0.985
    assert np.median([high - low for _, low, high in found]) < 4


def test_symmetric_scores_under_one_attack_get_students_interval():
    scores = np.array([0.1, 0.4, 0.5, 0.6, 0.9])
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert worst_case([scores]) == pytest.approx((0.5, *expected), abs=1e-5)


def test_lower_scores_may_be_the_better_ones():
    one, other = np.random.default_rng(2).exponential(size=(2, 3, 6))
    estimate, low, high = difference(-one, -other)
    assert difference(one, other, higher_is_better=False) == pytest.approx((-estimate, -high, -low))
    assert worst_case(one, higher_is_better=False).estimate == pytest.approx(one.mean(1).max())


@pytest.mark.parametrize("means", [CLEAR, TIED])
def test_among_many_equal_defences_any_pair_is_rarely_told_apart(means):
    samples = means + np.random.default_rng(3).normal(size=(100, 6, 10, 8))
    assert np.mean([told_apart(defences).any() for defences in samples]) <= 0.06


def test_more_defences_that_plainly_differ_hide_no_difference():
    noise = np.random.default_rng(6).normal(size=(20, 1, 8))
    means = np.array([0, -2.5, *range(-20, -200, -10)])
    assert stats.ttest_rel(*(means[:2, None] + noise[:2, 0])).pvalue > 0.05 / 190
    assert told_apart(means[:, None, None] + noise)[0, 1:].all()


def test_pairs_are_told_apart_as_by_scipys_control_of_false_discoveries():
    rng = np.random.default_rng(7)
    half = rng.normal(size=(9, 4))  # Mirrored noise has no skew, so that each test is Student's.
    scores = np.hstack([half, -half]) + rng.normal(size=(9, 1))
    first, second = np.triu_indices(9, 1)
    chances = stats.ttest_rel(scores[first], scores[second], axis=1).pvalue
    expected = stats.false_discovery_control(chances) < 0.05
    assert (chances < 0.05 / 36).sum() < expected.sum() < (chances < 0.05).sum()
    np.testing.assert_array_equal(told_apart(scores[:, None])[first, second], expected)


def test_neither_rounding_nor_one_test_example_tells_defences_apart():
    scores = np.random.default_rng(4).uniform(size=(2, 3))
    assert not told_apart([scores, scores, scores * (1 + 1e-6)]).any()
    assert not told_apart([scores, scores + 1 / 359], step=1 / 359).any()
    assert told_apart([scores, scores + 10 / 359], step=1 / 359).any()


def test_divergence_counts_only_if_it_recurs():
    errors = np.random.default_rng(5).uniform(size=(1, 8))
    once, always = np.where(np.arange(8) == 0, math.inf, errors), errors + math.inf
    assert worst_case(once, higher_is_better=False).estimate == math.inf
    assert told_apart([errors, once], higher_is_better=False).sum() == 0
    assert told_apart([errors, always, always], higher_is_better=False).sum(0).tolist() == [2, 1, 1]


def test_one_seed_gives_no_interval():
    assert np.isnan(worst_case([[0.5], [0.4]])[1:]).all()
    assert not told_apart([[[0.0]], [[1.0]]]).any()


@pytest.mark.parametrize(
    ("means", "count"), [((9, 0, 0), 1), ((9, 9, 0), 2), ((0, 0, 0), 0), ((1, 0.5, 0), 0)]
)
def test_the_leaders_are_clear_of_all_the_rest(means, count):
    noise = np.array([[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    assert leaders(told_apart([[mean + one / 2] for mean, one in zip(means, noise, strict=True)])) == count


def test_no_group_leads_if_one_of_it_is_worse_than_another():
    assert leaders(np.array([[0, 0, 1, 1], [0, 0, 0, 1], [1, 0, 0, 1], [1, 1, 1, 0]], bool)) == 0


def test_merit_follows_the_worst_score_and_then_the_next():
    assert merit([0.9, math.nan]) < merit([0.5, 0.6]) < merit([0.7, 0.5]) < merit([0.6, 0.6])
    assert merit([1, 3], higher_is_better=False) < merit([2, 2], higher_is_better=False)
