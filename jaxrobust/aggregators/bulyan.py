"""Bulyan: select rows with Krum, then trim each coordinate around their median."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Count, Even, Mask, PyTree, Rows

Selection = Literal["krum", "one_shot", "multi_krum"]


def _repeated_krum(distances: Array, n: Count, f: int) -> Array:
    """n - 2f times, Krum on the rows that are left. Each pick is a row of the result."""
    order = jnp.argsort(distances, axis=1)
    ascending = jnp.take_along_axis(distances, order, axis=1)

    def pick(left: Array, taken: Array) -> tuple[Array, Array]:
        others = left[order] & (ascending < jnp.inf)
        nearest = others & (jnp.cumsum(others, axis=1) <= jnp.maximum(n - taken - f - 2, 1))
        winner = engine.lowest(jnp.where(left, engine.sum_where(ascending, nearest), jnp.inf), 1)
        return left & (winner == 0), winner

    return lax.scan(pick, ~jnp.isnan(distances[:, 0]), jnp.arange(len(distances) - 2 * f))[1]


def _one_shot(distances: Array, n: Count, f: int) -> Array:
    """The n - 2f best rows of one scoring."""
    best = jnp.argsort(engine.sum_of_lowest(distances, n - f - 2, power=1))[: len(distances) - 2 * f]
    return jax.nn.one_hot(best, len(distances), dtype=distances.dtype)


def _repeated_multi_krum(distances: Array, n: Count, f: int) -> Array:
    """n - 2f - 2 times, the mean of the best rows; then the very best leaves every score."""
    nearest = engine.lowest(distances, n - f - 2) > 0

    def pick(left: Array, taken: Array) -> tuple[Array, Array]:
        scores = jnp.where(left, engine.sum_where(distances, nearest & left[None]), jnp.inf)
        return left & (engine.lowest(scores, 1) == 0), engine.normalised(
            engine.lowest(scores, n - taken - f - 2)
        )

    return lax.scan(pick, ~jnp.isnan(distances[:, 0]), jnp.arange(len(distances) - 2 * f - 2))[1]


_SELECTIONS = {"krum": _repeated_krum, "one_shot": _one_shot, "multi_krum": _repeated_multi_krum}


class Bulyan(Aggregator, name="bulyan"):
    """Krum's selection, then the coordinate-wise mean around its median."""

    bound = "n >= 4f + 3"

    f: int
    selection: Selection = "krum"
    even: Even = "midpoint"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        picks, selected = self._select(engine.with_gram(rows))
        median = engine.coordinate_median(selected, self.even).value
        update, shares = engine.mean_around(selected, median, selected.count - 2 * self.f)
        rejected = ~jnp.any(selected.where_present(picks.T, 0) != 0, axis=1)
        return Aggregate(
            update, engine.matmul(selected.where_present(shares, 0), picks), info={"rejected": rejected}
        )

    def _select(self, rows: Rows) -> tuple[Array, Rows]:
        """The selected rows, and the matrix that makes them of the given ones."""
        n, f, distances, valid = rows.count, self.f, engine.distances_to_others(rows), engine.gram(rows).valid
        picks = jnp.where(valid[None], _SELECTIONS[self.selection](lax.stop_gradient(distances), n, f), 0)
        # With each absent row, the selection ends one pick sooner.
        present = None if rows.present is None else jnp.arange(len(picks)) < len(picks) - (len(rows) - n)
        if rows.temperature is None and self.selection != "multi_krum":
            return picks, rows.selected(picks, valid, present=present)
        soft = engine.relaxed(
            picks, engine.sum_of_lowest(distances, n - f - 2, power=1), n - 2 * f, rows.temperature
        )
        return soft, rows.mixed(soft, valid, jnp.sum(picks, axis=1) == 0, present=present)


def bulyan(
    updates: PyTree, *, f: int, selection: Selection = "krum", even: Even = "midpoint", present: Mask = None
) -> PyTree:
    """Selects n - 2f rows, then averages in each coordinate the n - 4f nearest their median (El Mhamdi et al. 2018).

    `"krum"` runs Krum again after each pick. `"one_shot"` scores once, as Flower's newer API does.
    `"multi_krum"` is AggregaThor's variant, which goes with `even="upper"`. Time O(n^2 d + n^3).

    >>> bulyan(jnp.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 1e9]), f=1)
    Array(3., dtype=float32)
    """
    return Bulyan(f, selection, even)(updates, present=present)
