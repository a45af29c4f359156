"""Bulyan: select rows with Krum, then trim each coordinate around their median."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.aggregators.bulyan_variants import one_shot, repeated_multi_krum
from jaxrobust.engine import Aggregate, Aggregator, Context, Count, Even, Mask, PyTree, Rows

Selection = Literal["krum", "one_shot", "multi_krum"]


class Bulyan(Aggregator, name="bulyan"):
    """Krum's selection, then the coordinate-wise mean around its median."""

    bound = "n >= 4f + 3"

    f: int
    selection: Selection = "krum"
    even: Even = "midpoint"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        picks, selected = _select(engine.with_gram(rows), self.f, self.selection)
        theta = selected.count  # n - 2f
        beta = theta - 2 * self.f
        median = engine.coordinate_median(selected, self.even).value
        update, shares = engine.mean_around(selected, median, beta)

        weights = engine.matmul(selected.where_present(shares, 0), picks)
        never_picked = ~jnp.any(selected.where_present(picks.T, 0) != 0, axis=1)
        return Aggregate(update, weights, info={"rejected": never_picked})


def _repeated_krum(squared: Array, n: Count, f: int) -> Array:
    """theta rounds of Krum on the squared distances, each of which removes its winner. One one-hot row a round."""
    order = jnp.argsort(squared, axis=1)
    ascending = jnp.take_along_axis(squared, order, axis=1)

    def pick(remaining: Array, removed: Array) -> tuple[Array, Array]:
        neighbors = jnp.maximum(n - removed - f - 2, 1)  # for f <= 1 the paper's count reaches zero
        others = remaining[order] & (ascending < jnp.inf)
        scores = engine.sum_where(ascending, others & (jnp.cumsum(others, axis=1) <= neighbors))
        is_winner = engine.lowest(jnp.where(remaining, scores, jnp.inf), 1)
        return remaining & (is_winner == 0), is_winner

    valid = ~jnp.isnan(squared[:, 0])
    return lax.scan(pick, valid, jnp.arange(len(squared) - 2 * f))[1]


_SELECTIONS = {"krum": _repeated_krum, "one_shot": one_shot, "multi_krum": repeated_multi_krum}


def _select(rows: Rows, f: int, selection: Selection) -> tuple[Array, Rows]:
    """The matrix that picks the selected rows, and those rows."""
    n, squared, valid = rows.count, engine.squared_distances_to_others(rows), engine.gram(rows).valid
    picks = jnp.where(valid[None], _SELECTIONS[selection](lax.stop_gradient(squared), n, f), 0)
    # With each absent row, the selection ends one pick sooner.
    present = None if rows.present is None else jnp.arange(len(picks)) < len(picks) - (len(rows) - n)
    if rows.temperature is None and selection != "multi_krum":
        return picks, rows.selected(picks, valid, present=present)
    # Under `smooth`, every pick takes in some of the rows that the first scoring favours.
    soft = engine.relaxed(
        picks, engine.sum_of_lowest(squared, n - f - 2, power=1), n - 2 * f, rows.temperature
    )
    return soft, rows.mixed(soft, valid, jnp.sum(picks, axis=1) == 0, present=present)


def bulyan(
    updates: PyTree, *, f: int, selection: Selection = "krum", even: Even = "midpoint", present: Mask = None
) -> PyTree:
    """Selects n - 2f rows, then averages in each coordinate the n - 4f nearest their median (El Mhamdi et al. 2018).

    `"krum"` runs Krum again after each pick. `"one_shot"` scores once, as Flower's newer API does.
    `"multi_krum"` is AggregaThor's variant, which goes with `even="upper"`. `even` says whether the median of an even
    number of values is the midpoint of the middle two, or the lower or the upper. Time O(n^2 d + n^3).

    >>> bulyan(jnp.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 1e9]), f=1)
    Array(3., dtype=float32)
    """
    return Bulyan(f, selection, even)(updates, present=present)
