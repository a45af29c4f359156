"""Krum and Multi-Krum: keep the rows that sit closest to their neighbours."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.components.checks import check_bound, check_real
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, average, check_minority
from jaxrobust.core.engines.geometry import gram, measured, squared_distances
from jaxrobust.core.engines.selection import kth_lowest, lowest
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows


def distances_to_others(rows: Rows) -> Array:
    return jnp.where(jnp.eye(rows.n, dtype=bool), jnp.inf, squared_distances(rows))


def sum_of_terms(terms: Array, counted: Array, valid: Array) -> Array:
    """Scores that are infinite for invalid rows and for no others."""
    sums = jnp.sum(jnp.where(counted, terms, 0), axis=1)
    return jnp.where(valid, jnp.minimum(sums, jnp.finfo(sums.dtype).max), jnp.inf)


def _raised(squares: Array, power: Real) -> Array:
    """distance^power, up to a common factor that keeps it from overflowing or vanishing."""
    typical = kth_lowest(jnp.max(squares, axis=1), len(squares) // 2 + 1)
    scale = jnp.ldexp(jnp.ones_like(typical), -jnp.frexp(typical)[1])  # a power of two leaves ties exact
    power = jnp.asarray(power, squares.dtype)
    ceiling = (jnp.finfo(squares.dtype).max ** 0.5) ** jnp.minimum(2 / lax.stop_gradient(power), 1.99)
    base = jnp.minimum(squares * scale, ceiling)
    return jnp.where(base > 0, jnp.where(base > 0, base, 1) ** (power / 2), 0)


def krum_scores(rows: Rows, neighbors: int, power: Real = 2.0) -> Array:
    """For each row, the sum of distance^power to its nearest other rows."""
    rows = measured(rows)
    distances = distances_to_others(rows)
    nearest = lowest(distances, neighbors) > 0
    return sum_of_terms(_raised(jnp.where(nearest, distances, 0), power), nearest, gram(rows).valid)


def _neighbors(rule: "Krum | MultiKrum", n: int) -> int:
    if rule.neighbors is None:
        check_bound(rule.name, "n >= 2f + 3", lambda n, f: n >= 2 * f + 3, n, rule.f)
        return n - rule.f - 2
    check_minority(rule, n)
    if not 1 <= rule.neighbors <= n - rule.f - 1:
        raise ValueError(
            f"{rule.name} needs 1 <= neighbors <= n - f - 1, got neighbors={rule.neighbors}, n={n}, "
            f"f={rule.f}; use at most {n - rule.f - 1}, or leave it out"
        )
    return rule.neighbors


class Krum(Aggregator, name="krum"):
    """The row closest to its n - f - 2 nearest neighbours."""

    bound = "n >= 2f + 3"

    f: int
    neighbors: int | None = None
    power: Real = 2.0

    def check(self) -> None:
        check_real(self.name, "power", self.power, above=0, below=jnp.inf)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        scores = krum_scores(rows, _neighbors(self, rows.n), self.power)
        return average(rows, lowest(scores, 1, rows.temperature))


def krum(updates: PyTree, *, f: int, neighbors: int | None = None, power: Real = 2.0) -> PyTree:
    """The row with the least sum of distance^`power` to its nearest `neighbors` (Blanchard et al. 2017).

    `neighbors` is n - f - 2 by default. With your own, n > 2f suffices, but fewer than f let colluders win.
    Time O(n^2 d).

    >>> krum(jnp.array([1.0, 2.0, 3.0, 4.0, jnp.nan]), f=1)
    Array(2., dtype=float32)
    """
    return Krum(f, neighbors, power)(updates)


class MultiKrum(Aggregator, name="multi_krum"):
    """The mean of the m rows with the best Krum scores."""

    bound = "n >= 2f + 3"

    f: int
    m: int | None = None
    neighbors: int | None = None
    power: Real = 2.0

    def check(self) -> None:
        check_real(self.name, "power", self.power, above=0, below=jnp.inf)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        scores = krum_scores(rows, _neighbors(self, rows.n), self.power)
        m = rows.n - self.f if self.m is None else self.m
        if not 1 <= m <= rows.n - self.f:
            raise ValueError(
                f"{self.name} needs 1 <= m <= n - f, got m={m}, n={rows.n}, f={self.f}; "
                f"use m from 1 to {rows.n - self.f}"
            )
        return average(rows, lowest(scores, m, rows.temperature))


def multi_krum(
    updates: PyTree, *, f: int, m: int | None = None, neighbors: int | None = None, power: Real = 2.0
) -> PyTree:
    """Scores the rows once as `krum` does, and averages the `m` best, n - f by default. Time O(n^2 d).

    >>> multi_krum(jnp.array([1.0, 2.0, 3.0, 4.0, 1e30]), f=1)
    Array(2.5, dtype=float32)
    """
    return MultiKrum(f, m, neighbors, power)(updates)
