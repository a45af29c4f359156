"""Bulyan: select rows with Krum, then trim each coordinate around their median."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.aggregators.krum import distances_to_others, krum_scores, sum_of_terms
from jaxrobust.core.components.checks import check_bound, check_choice
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context
from jaxrobust.core.engines.geometry import gram, measured
from jaxrobust.core.engines.order import EVEN, Even, coordinate_median, mean_around
from jaxrobust.core.engines.selection import lowest, normalised, relaxed
from jaxrobust.core.numerics import matmul
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows

Selection = Literal["krum", "one_shot", "multi_krum"]


def _repeated_krum(rows: Rows, f: int) -> Array:
    """n - 2f times, Krum on the rows that are left."""
    distances = distances_to_others(rows)
    order = jnp.argsort(distances, axis=1)
    ascending = jnp.take_along_axis(distances, order, axis=1)

    def pick(left: Array, neighbors: Array) -> tuple[Array, Array]:
        candidates = left[order] & (ascending < jnp.inf)
        nearest = candidates & (jnp.cumsum(candidates, axis=1) <= neighbors)
        winner = lowest(sum_of_terms(ascending, nearest, left), 1)
        return left & (winner == 0), winner

    neighbors = jnp.maximum(jnp.arange(rows.n, 2 * f, -1) - f - 2, 1)
    return lax.scan(pick, gram(rows).valid, neighbors)[1]


def _one_shot(rows: Rows, f: int) -> Array:
    """The n - 2f best rows of one scoring."""
    scores = krum_scores(rows, rows.n - f - 2)
    best = jnp.argsort(scores)[: rows.n - 2 * f]
    return jax.nn.one_hot(best, rows.n, dtype=rows.dtype)


def _repeated_multi_krum(rows: Rows, f: int) -> Array:
    """n - 2f - 2 times, the mean of the best rows; then the very best leaves every score."""
    distances = distances_to_others(rows)
    nearest = lowest(distances, rows.n - f - 2) > 0

    def emit(left: Array, m: Array) -> tuple[Array, Array]:
        scores = sum_of_terms(distances, nearest & left[None], left)
        return left & (lowest(scores, 1) == 0), normalised(lowest(scores, m))

    return lax.scan(emit, gram(rows).valid, jnp.arange(rows.n - f - 2, f, -1))[1]


_SELECTIONS = {"krum": _repeated_krum, "one_shot": _one_shot, "multi_krum": _repeated_multi_krum}


class Bulyan(Aggregator, name="bulyan"):
    """Krum's selection, then the coordinate-wise mean around its median."""

    bound = "n >= 4f + 3"

    f: int
    selection: Selection = "krum"
    even: Even = "midpoint"

    def check(self) -> None:
        check_choice(self.name, "selection", self.selection, _SELECTIONS)
        check_choice(self.name, "even", self.even, EVEN)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        n, f = rows.n, self.f
        check_bound(self.name, self.bound, lambda n, f: n >= 4 * f + 3, n, f)
        rows = measured(rows)
        valid = gram(rows).valid
        picks = jnp.where(valid[None], _SELECTIONS[self.selection](lax.stop_gradient(rows), f), 0)
        void = jnp.sum(picks, axis=1) == 0  # only when over 2f rows are invalid
        if rows.temperature is not None:
            picks = relaxed(picks, krum_scores(rows, n - f - 2), n - 2 * f, rows.temperature)
        are_copies = rows.temperature is None and self.selection != "multi_krum"
        selected = (rows.selected if are_copies else rows.mixed)(picks, valid, void)
        centre = coordinate_median(selected, self.even).value
        update, weights = mean_around(selected, centre, selected.n - 2 * f)
        return Aggregate(update, matmul(weights, picks))


def bulyan(updates: PyTree, *, f: int, selection: Selection = "krum", even: Even = "midpoint") -> PyTree:
    """Selects n - 2f rows, then averages in each coordinate the n - 4f nearest their median (El Mhamdi et al. 2018).

    `"krum"` runs Krum again after each pick. `"one_shot"` scores once, as Flower's newer API does.
    `"multi_krum"` is AggregaThor's variant, which goes with `even="upper"`. Time O(n^2 d + n^3).

    >>> bulyan(jnp.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 1e9]), f=1)
    Array(3., dtype=float32)
    """
    return Bulyan(f, selection, even)(updates)
