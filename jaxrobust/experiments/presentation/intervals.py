"""Confidence intervals for worst cases and for their differences, and which defences those tell apart.

A defence's scores have a row for each attack and a column for each seed, and its worst case is the worst row's mean.
Defences that are compared have the same seeds in the same order. Where scores are shares of a test set, `step` is one
over its size.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

ERROR_RATE = 0.05

_INFINITE = 1e100  # Stands for a diverged run's score, so that a test then counts such runs.
_ROUNDING = 1e-5  # Two ways to compute one score may differ by this share of it.
_BORROWED_SPREAD = 0.3  # In simulations with three seeds, less covers too rarely and more only widens.


class Interval(NamedTuple):
    """An estimate and its 95% confidence interval, whose ends are NaN if there is only one seed."""

    estimate: float
    low: float
    high: float


def worst_case(scores: ArrayLike, higher_is_better: bool = True, step: float = 0.0) -> Interval:
    """The worst mean over the attacks. With a single attack, that is a plain mean.

    >>> [round(value, 2) for value in worst_case([[0.9, 0.9, 0.9], [0.5, 0.6, 0.7]])]
    [0.6, 0.35, 0.85]
    """
    seeds = np.shape(scores)[1]
    if seeds > 1:
        # Of several attacks that tie, the one that looks worst has often missed its rare values, and so its spread.
        # It borrows some from the others by way of the step, half of which is the least deviation that counts.
        tied = _may_be_lowest(_finite(scores) * (1 if higher_is_better else -1), ERROR_RATE, 1 / _INFINITE)
        step = max(step, 2 * _BORROWED_SPREAD * float(np.median(tied.std(axis=1, ddof=1))))
    return difference(scores, np.zeros((1, seeds)), higher_is_better, step)


def difference(
    one: ArrayLike,
    other: ArrayLike,
    higher_is_better: bool = True,
    step: float = 0.0,
    error_rate: float = ERROR_RATE,
) -> Interval:
    """One worst case less the other. Seeds are paired, so the luck of a split or a first model cancels."""
    # The highest of some means is minus the lowest of their negatives.
    ours, theirs = (_finite(one), _finite(other)) if higher_is_better else (-_finite(other), -_finite(one))
    lowest = [float(scores.mean(axis=1).min()) for scores in (ours, theirs)]
    if ours.shape[1] < 2:
        return Interval(_restored(lowest[0] - lowest[1]), math.nan, math.nan)
    # A few seeds can agree by chance, which is no evidence that all would.
    least_std = max(step / 2, _ROUNDING * max(map(abs, lowest)), 1 / _INFINITE)
    low = _least_lead(ours, theirs, error_rate, least_std)
    high = -_least_lead(theirs, ours, error_rate, least_std)
    return Interval(*map(_restored, (lowest[0] - lowest[1], low, high)))


def told_apart(defences: Sequence[ArrayLike], higher_is_better: bool = True, step: float = 0.0) -> np.ndarray:
    """For each pair of defences, whether their worst cases differ, by the procedure of Benjamini and Hochberg (1995).

    If all defences are equal, the chance of any yes is 5%. Otherwise at most 5% of the yeses are expected to be false.
    """

    def differ(i: int, j: int, error_rate: float) -> bool:
        _, low, high = difference(defences[i], defences[j], higher_is_better, step, error_rate)
        return low > 0 or high < 0

    # The largest set of pairs that all differ at the share of the error rate that they make up of all pairs.
    pairs = every_pair = list(itertools.combinations(range(len(defences)), 2))
    while pairs != (
        kept := [one for one in pairs if differ(*one, ERROR_RATE * len(pairs) / len(every_pair))]
    ):
        pairs = kept
    apart = np.zeros((len(defences),) * 2, bool)
    for i, j in pairs:
        apart[i, j] = apart[j, i] = True
    return apart


def leaders(apart: np.ndarray) -> int:
    """How many of the first defences are told apart from all the rest and not from each other, or 0."""
    clear = (count for count in range(1, len(apart)) if apart[:count, count:].all())
    return next((count for count in clear if not apart[:count, :count].any()), 0)


def merit(means: Iterable[float], higher_is_better: bool = True) -> list[float]:
    """A key that sorts by the worst of these scores, then by the second worst, and so on. The best comes last."""
    sign = 1 if higher_is_better else -1
    return sorted(-math.inf if math.isnan(mean) else sign * mean for mean in means)


def _least_lead(ours: np.ndarray, theirs: np.ndarray, error_rate: float, least_std: float) -> float:
    """A lower confidence bound on our lowest mean less theirs.

    We lead if every row of ours is above some row of theirs. "Every" needs no correction for the number of rows. "Some"
    does, for those rows that may be their lowest. Where several may be, the other end of the interval is too far out
    to miss, so this end gets its half of the error rate too.
    """
    rivals = _may_be_lowest(theirs, error_rate, least_std)
    bounds = _lower_bounds(ours[:, None] - rivals, error_rate / max(2, len(rivals)), least_std)
    return float(bounds.max(axis=1).min())


def _may_be_lowest(scores: np.ndarray, error_rate: float, least_std: float) -> np.ndarray:
    """The rows whose true mean may be the lowest."""
    above_lowest = scores - scores[scores.mean(axis=1).argmin()]
    is_rival = _lower_bounds(above_lowest[:, None], error_rate / len(scores), least_std)[:, 0] <= 0
    return np.asarray(scores[is_rival])


def _lower_bounds(samples: np.ndarray, error_rate: float, least_std: float) -> np.ndarray:
    """Student's bound on the means along the last axis, moved down by Hall's (1992) correction if a tail hangs there.

    A sample that lacks its rare low values also hides its skew, so it takes that of the samples beside it if larger.
    """
    count, mean = samples.shape[-1], samples.mean(axis=-1)
    std = np.maximum(samples.std(axis=-1, ddof=1), least_std)
    cubes = (((mean[..., None] - samples) / std[..., None]) ** 3).sum(axis=-1)
    skew = cubes * count / max(1, (count - 1) * (count - 2))
    bend = np.maximum(skew, skew.mean(axis=-1, keepdims=True)).clip(1e-6) / (3 * math.sqrt(count))
    student = stdtrit(count - 1, 1 - error_rate)
    hall = (1 - np.cbrt(1 - 3 * bend * (student + bend / 2))) / bend
    # The correction is for large samples, and runs away in small ones.
    return np.asarray(mean - hall.clip(student, 2 * student) * std / math.sqrt(count))


def _finite(scores: ArrayLike) -> np.ndarray:
    return np.asarray(scores, float).clip(-_INFINITE, _INFINITE)


def _restored(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > _INFINITE**0.9 else value + 0.0
