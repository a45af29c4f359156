"""Sums along the rows of a stack, in vectorised loops that compute their terms as they go.

`jnp.sum` and a matrix product first store their terms. XLA leaves a reduction of several arrays at once alone, so
whatever computes its terms fuses into its loop.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.kernels.cpu.tiling import fused_tiles, sum_tiles
from jaxrobust.core.kernels.shard import Formula, Shard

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


def sum_terms(term: Formula, tile: Array, *vectors: Array) -> Array:
    """The sum of an elementwise term along each row of a tile."""
    n, width = tile.shape

    def terms(columns: slice) -> Array:
        return term(tile[:, columns], *(vector[columns] for vector in vectors))

    if width <= _STRETCH:
        return fused_sums([terms(slice(None))], (1,))[0]
    least = -(-width // _STRETCH)
    # Columns that are left over need a loop of their own.
    count = min(range(least, 4 * least), key=lambda count: width % count)
    covered = width - width % count
    (stretches,) = fused_sums([terms(slice(covered)).reshape(n, count, -1)], (2,))
    total = jnp.sum(stretches, axis=1, dtype=stretches.dtype)
    return total + fused_sums([terms(slice(covered, None))], (1,))[0] if covered < width else total


def row_sums(term: Formula, shard: Shard, *vectors: Array) -> Array:
    return sum_tiles(functools.partial(sum_terms, term), shard, vectors, fused_tiles(shard))
