"""Order statistics down the columns. NaN ranks as +inf, and equal values split their share of a mean equally."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.kernels import networks
from jaxrobust.core.kernels.plain.passes import map_columns
from jaxrobust.core.kernels.shard import Shard
from jaxrobust.core.numerics import add_up, nan_as_inf

NETWORK_LIMIT = 32  # rows; a network reads the stack once where a sort copies it, but compiles slowly


def _exchange(first: Array, second: Array) -> tuple[Array, Array]:
    return lax.min(first, second), lax.max(first, second)


def _ascending(tile: Array) -> list[Array] | Array:
    if len(tile) > NETWORK_LIMIT:
        return lax.sort(nan_as_inf(tile), dimension=0, is_stable=False)
    rows: list[Array] = networks.sorted_rows(_exchange, tile)
    return rows


def window_mean(shard: Shard, *, start: int, stop: int) -> Array:
    """In each column, the mean of `sorted(values)[start:stop]`."""

    def mean(tile: Array) -> Array:
        window = _ascending(tile)[start:stop]
        return (add_up(window) if isinstance(window, list) else jnp.sum(window, axis=0)) / (stop - start)

    return map_columns(mean, shard)


def nearest_mean(shard: Shard, centre: Array, *, count: int) -> Array:
    """In each column, the mean of the `count` values nearest `centre`. Ties go to the lower value."""

    def mean(tile: Array, centre: Array) -> Array:
        values = _ascending(tile)
        if isinstance(values, list):
            return networks.mean_of_nearest(values, centre, count)
        # The window moves up for as long as the value that enters is nearer than the one that leaves.
        start = count_rows(values[count:] - centre[None] < centre[None] - values[:-count], jnp.int32)[None]
        ranks = jnp.arange(len(values), dtype=jnp.int32)[:, None]
        return jnp.sum(jnp.where((ranks >= start) & (ranks < start + count), values, 0), axis=0) / count

    return map_columns(mean, shard, centre)


def values_at(tile: Array, ranks: Sequence[int]) -> list[Array]:
    values = _ascending(tile)
    return [values[rank] for rank in ranks]


def count_rows(mask: Array, dtype: Any) -> Array:
    """How many rows are true in each column."""
    return jnp.sum(mask, axis=0, dtype=dtype)


def part_inside(before: Array, equal: Array, start: int, stop: int) -> Array:
    """The part of `equal` tied values, ranked from `before` on, that falls in the window."""
    inside = jnp.minimum(before + equal, stop) - jnp.maximum(before, start)
    return jnp.maximum(inside, 0) / jnp.maximum(equal, 1)


def window_shares(tile: Array, *, start: int, stop: int) -> Array:
    """Each value's share of its column's `window_mean`."""
    values, edges = nan_as_inf(tile), values_at(tile, sorted({start, stop - 1}))
    shares = ((values > edges[0][None]) & (values < edges[-1][None])).astype(tile.dtype)
    for edge in edges:
        below, tied = values < edge[None], values == edge[None]
        part = part_inside(count_rows(below, tile.dtype), count_rows(tied, tile.dtype), start, stop)
        shares = jnp.where(tied, part[None], shares)
    return jnp.divide(shares, stop - start)


def nearest_shares_by(
    values_at: Callable[[Array, Sequence[int]], list[Array]],
    count_rows: Callable[[Array, Any], Array],
    tile: Array,
    centre: Array,
    count: int,
) -> Array:
    values = nan_as_inf(tile)
    gaps = nan_as_inf(jnp.abs(values - centre[None]))
    radius = values_at(gaps, [count - 1])[0][None]
    shares, before = (gaps < radius).astype(tile.dtype), count_rows(gaps < radius, tile.dtype)
    for side in (values <= centre[None], ~(values <= centre[None])):
        tied = (gaps == radius) & side
        equal = count_rows(tied, tile.dtype)
        shares = jnp.where(tied, part_inside(before, equal, 0, count)[None], shares)
        before += equal
    return shares / count


def nearest_shares(tile: Array, centre: Array, *, count: int) -> Array:
    """Each value's share of its column's `nearest_mean`."""
    return nearest_shares_by(values_at, count_rows, tile, centre, count)


def kth_lowest(scores: Array, k: int | Array) -> Array:
    """The `k`-th lowest score along the last axis, counted from 1."""
    return jnp.sort(scores, axis=-1)[..., k - 1]
