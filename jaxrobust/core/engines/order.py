"""The order-statistics engine: in each coordinate, the mean of a window of the sorted values.

NaN ranks as +inf. A window's mean is a weighted sum of the rows, and those *shares* give its derivative and
each client's weight. Equal values split their share equally.
"""

import functools
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core import kernels
from jaxrobust.core.engines.columns import Kernel, map_columns, run_pass, sum_columns
from jaxrobust.core.kernels.shard import Formula
from jaxrobust.core.numerics import matmul, nan_as_inf, safe_divide
from jaxrobust.core.stack.rows import Rows

Even = Literal["midpoint", "lower", "upper"]
EVEN = get_args(Even)


class OrderStatistic(NamedTuple):
    """A `(d,)` result, and each row's share of it, averaged over the coordinates."""

    value: Array
    weights: Array


def _statistic(
    kernel: Kernel,
    shares_of: Formula,
    rows: Rows,
    counted: Array | None,
    *vectors: Array,
) -> OrderStatistic:
    def total_shares(tile: Array, counted: Array, *vectors: Array) -> Array:
        return matmul(shares_of(tile, *vectors), counted)

    def linear_part(tile: Array, *vectors: Array) -> Array:
        return matmul(jnp.ones(len(tile), tile.dtype), shares_of(*lax.stop_gradient((tile, *vectors))) * tile)

    value = run_pass(kernel, rows, *vectors, derivative=linear_part)
    counted = jnp.ones(rows.d, rows.dtype) if counted is None else counted
    weights = sum_columns(total_shares, lax.stop_gradient(rows), counted, *vectors) / max(rows.d, 1)
    if rows.temperature is not None:
        value += map_columns(_leak, rows, value, _spread(rows) * rows.temperature)
    return OrderStatistic(value, weights)


def _spread(rows: Rows) -> Array:
    """Each coordinate's interquartile range, or zero where that is not finite."""
    exact = Rows(rows.blocks, rows.layout, rows.mixing, axis_name=rows.axis_name)
    low, high = (rank_mean(exact, rank, rank + 1).value for rank in (rows.n // 4, rows.n - 1 - rows.n // 4))
    return jnp.where(jnp.isfinite(high - low), high - low, 0)


def _leak(tile: Array, value: Array, width: Array) -> Array:
    """A pull of at most `width` towards every row, so that a trimmed row still has a gradient."""
    far = jnp.finfo(tile.dtype).max ** 0.5
    offsets = jnp.clip(nan_as_inf(tile), -far, far) - value[None]
    pulls = safe_divide(offsets, width[None] + jnp.abs(offsets))
    return width * matmul(jnp.full(len(tile), 1 / len(tile), tile.dtype), pulls)


def rank_mean(rows: Rows, start: int, stop: int, *, counted: Array | None = None) -> OrderStatistic:
    """In each coordinate, the mean of `sorted(values)[start:stop]`. The weights cover the `counted` ones."""
    if not 0 <= start < stop <= rows.n:
        raise ValueError(f"rank_mean needs 0 <= start < stop <= n, got {start}, {stop} and n={rows.n}")
    mean = functools.partial(kernels.window_mean, start=start, stop=stop)
    return _statistic(mean, functools.partial(kernels.window_shares, start=start, stop=stop), rows, counted)


def mean_around(rows: Rows, centre: Array, count: int) -> OrderStatistic:
    """In each coordinate, the mean of the `count` values nearest `centre`. Ties go to the lower value."""
    if not 1 <= count <= rows.n:
        raise ValueError(f"mean_around needs 1 <= count <= n, got count={count} and n={rows.n}")
    mean = functools.partial(kernels.nearest_mean, count=count)
    return _statistic(mean, functools.partial(kernels.nearest_shares, count=count), rows, None, centre)


def coordinate_median(rows: Rows, even: Even = "midpoint", *, counted: Array | None = None) -> OrderStatistic:
    """In each coordinate, the middle value; of two, their midpoint, the lower or the upper."""
    lower, upper = (rows.n - 1) // 2, rows.n // 2
    first, last = (upper if even == "upper" else lower), (lower if even == "lower" else upper)
    return rank_mean(rows, first, last + 1, counted=counted)
