"""Krum and Multi-Krum: keep the rows that sit closest to their neighbours."""

import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Mask, PyTree, Real, Rows, check_count, check_real


def _scores(rule: "Krum | MultiKrum", rows: Rows) -> Array:
    """For each row, the sum of distance^power to its n - f - 2 nearest neighbours."""
    neighbors = rows.count - rule.f - 2 if rule.neighbors is None else rule.neighbors
    squared_distances = engine.squared_distances_to_others(rows)
    return engine.sum_of_lowest(squared_distances, neighbors, power=rule.power / 2)


def _bounds(rule: "Krum | MultiKrum") -> list[str]:
    return [rule.bound] if rule.neighbors is None else ["n > 2f", "neighbors <= n - f - 1"]


def _check(rule: "Krum | MultiKrum", *counts: str) -> None:
    check_real(rule.name, "power", rule.power, above=0, below=jnp.inf)
    for name in counts:
        if getattr(rule, name) is not None:
            check_count(rule.name, name, getattr(rule, name), least=1)


class Krum(Aggregator, name="krum"):
    """The row closest to its n - f - 2 nearest neighbours."""

    bound = "n >= 2f + 3"

    f: int
    neighbors: int | None = None
    power: Real = 2.0

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        is_winner = engine.lowest(
            _scores(self, rows), 1, rows.temperature
        )  # only `smooth` sets a temperature
        return engine.average(rows, is_winner)

    def bounds(self) -> list[str]:
        return _bounds(self)

    def check(self) -> None:
        _check(self, "neighbors")


def krum(
    updates: PyTree, *, f: int, neighbors: int | None = None, power: Real = 2.0, present: Mask = None
) -> PyTree:
    """The row with the least sum of distance^`power` to its nearest `neighbors` (Blanchard et al. 2017).

    `neighbors` is n - f - 2 by default. With your own, n > 2f suffices, but fewer than f let colluders win.
    Time O(n^2 d).

    >>> krum(jnp.array([1.0, 2.0, 3.0, 4.0, jnp.nan]), f=1)
    Array(2., dtype=float32)
    """
    return Krum(f, neighbors, power)(updates, present=present)


class MultiKrum(Aggregator, name="multi_krum"):
    """The mean of the m rows with the best Krum scores."""

    bound = "n >= 2f + 3"

    f: int
    m: int | None = None
    neighbors: int | None = None
    power: Real = 2.0

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        m = rows.count - self.f if self.m is None else self.m
        is_chosen = engine.lowest(_scores(self, rows), m, rows.temperature)
        return engine.average(rows, is_chosen)

    def bounds(self) -> list[str]:
        return _bounds(self) + ([] if self.m is None else ["m <= n - f"])

    def check(self) -> None:
        _check(self, "neighbors", "m")


def multi_krum(
    updates: PyTree,
    *,
    f: int,
    m: int | None = None,
    neighbors: int | None = None,
    power: Real = 2.0,
    present: Mask = None,
) -> PyTree:
    """Scores the rows once as `krum` does, and averages the `m` best, n - f by default. Time O(n^2 d).

    >>> multi_krum(jnp.array([1.0, 2.0, 3.0, 4.0, 1e30]), f=1)
    Array(2.5, dtype=float32)
    """
    return MultiKrum(f, m, neighbors, power)(updates, present=present)
