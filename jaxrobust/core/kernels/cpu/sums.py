"""Sums along the rows of a stack, in vectorised loops that compute their terms as they go.

`jnp.sum` and a matrix product first store their terms. XLA leaves a reduction of several arrays at once alone, so
whatever computes its terms fuses into its loop.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.kernels.cpu.tiling import fused_tiles, mixed_rows, stored, sum_tiles
from jaxrobust.core.kernels.shard import Formula, Shard
from jaxrobust.core.numerics import add_up

_STRETCH = 2**13  # The most terms in one running sum, which keeps its rounding error small.


def _add_in_any_order(total: Array, term: Array) -> Array:
    """`total + term` as a reduction of its own. XLA vectorises several sums of floats only when they are written so."""
    if not jnp.issubdtype(total.dtype, jnp.floating):
        return total + term
    is_first = lax.eq(lax.iota(np.int32, 2), np.int32(0))
    return lax.reduce_sum(lax.select(is_first, lax.broadcast(total, (2,)), lax.broadcast(term, (2,))), (0,))


def fused_sums(terms: Sequence[Array], axes: Sequence[int]) -> Sequence[Array]:
    """Sums several arrays of one shape over their last axes, in a single loop."""
    if len(terms) == 1:
        total, zero = fused_sums([terms[0], lax.full_like(terms[0], 0, np.uint8)], axes)
        return [total + zero.astype(total.dtype)]  # XLA would drop a sum that is not used.
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    sums: Sequence[Array] = lax.reduce(
        tuple(terms), zeros, lambda totals, more: tuple(map(_add_in_any_order, totals, more)), axes
    )
    return sums


def _stretches(width: int) -> tuple[int, int]:
    """A number of equal stretches, and the columns that they cover. Any others need a loop of their own."""
    least = -(-width // _STRETCH)
    count = min(range(least, 4 * least), key=lambda count: width % count)
    return count, width - width % count


def sum_terms(term: Formula, tile: Array, *vectors: Array) -> Array:
    """The sum of an elementwise term along each row of a tile."""
    n, width = tile.shape

    def terms(columns: slice) -> Array:
        return term(tile[:, columns], *(vector[columns] for vector in vectors))

    if width <= _STRETCH:
        return fused_sums([terms(slice(None))], (1,))[0]
    count, covered = _stretches(width)
    (stretches,) = fused_sums([terms(slice(covered)).reshape(n, count, -1)], (2,))
    total = jnp.sum(stretches, axis=1, dtype=stretches.dtype)
    return total + fused_sums([terms(slice(covered, None))], (1,))[0] if covered < width else total


def row_sums(term: Formula, shard: Shard, *vectors: Array) -> Array:
    return sum_tiles(functools.partial(sum_terms, term), shard, vectors, fused_tiles(shard))


def sum_row_terms(terms: Callable[..., list[Array]], shard: Shard, *vectors: Array) -> Array:
    """Like `row_sums` for `terms(rows, *vectors)`, which has a term for each row and may compare it with the others.

    It is one loop, which also mixes the rows.
    """

    def in_one_loop(count: int, columns: slice, tile: Array, *parts: Array) -> Array:
        def stretched(row: Array) -> Array:
            return row[:, columns].reshape(1, count, -1)

        rows = mixed_rows(shard.mixing, [stretched(tile[j : j + 1]) for j in range(len(tile))])
        sums = fused_sums(terms(rows, *(stretched(part[None]) for part in parts)), (2,))
        return jnp.sum(lax.concatenate(sums, 0), axis=1)

    def of_tile(tile: Array, *parts: Array) -> Array:
        count, covered = _stretches(tile.shape[1])
        pieces = [(count, slice(covered))] + [(1, slice(covered, None))] * (covered < tile.shape[1])
        # If padding or a concatenation were fused into this loop, XLA's older code generator would never finish.
        return add_up(stored(functools.partial(in_one_loop, *piece), tile, *parts) for piece in pieces)

    unmixed = shard._replace(mixing=None)
    copies = shard.width > fused_tiles(unmixed).most or any(b.dtype != shard.dtype for b in shard.blocks)
    return sum_tiles(of_tile, unmixed, vectors, fused_tiles(unmixed, copies))
