"""Weighted sums, and the rows' inner products about a robust centre."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.kernels import plain
from jaxrobust.core.kernels.cpu.order import kth_lowest, values_by_network
from jaxrobust.core.kernels.cpu.sums import fused_sums
from jaxrobust.core.kernels.cpu.tiling import (
    CACHE_LINE,
    Tiles,
    fused_tiles,
    map_columns,
    stored,
    sum_tiles,
    when,
)
from jaxrobust.core.kernels.plain import as_centre, products_about, self_product
from jaxrobust.core.kernels.shard import Formula, Shard
from jaxrobust.core.numerics import (
    add_up,
    diagonal,
    distances_from_products,
    joined,
    matmul,
    nan_as_inf,
    split_rows,
)

BLOCKS_LIMIT = 160  # With more rows, XLA's own matrix product is faster.
BLOCKS_FROM = 2**11  # On fewer columns it is as fast, and needs no compilation.
MEDIAN_LIMIT = 2**21  # On more values, it pays to compile a search for a central row.

_BLOCK = 4  # The rows of a block. The sums for two blocks stay in the registers.
_STRETCH = 2**12
_CACHED_VALUES = 2**17


def _as_matrix(sums: Array, n: int, tops: np.ndarray, pairs: np.ndarray) -> Array:
    """Arranges the `(height, height, pairs)` products of the blocks that start at rows `tops`."""
    place = np.zeros((len(tops), len(tops)), np.int32)
    place[tuple(pairs.T)] = np.arange(len(pairs))
    low, high = np.sort(np.indices((n, n)), axis=0)
    first, second = low // len(sums), high // len(sums)
    found = np.ravel_multi_index((low - tops[first], high - tops[second], place[first, second]), sums.shape)
    return jnp.take(sums.ravel(), found.astype(np.int32), mode="clip")


@jax.jit
def self_product_in_blocks(tile: Array) -> Array:
    """Computes the products of every two blocks of rows, on one stretch of columns at a time.

    It is one loop that reads the tile in place. XLA's own product would copy the tile twice, compute every pair
    twice, and on few rows use one thread.
    """
    n, width = tile.shape
    if width < BLOCKS_FROM:
        return self_product(tile)
    height, stretches = min(_BLOCK, n), max(2, -(-width // min(_STRETCH, _CACHED_VALUES // n)))
    length = width // stretches // CACHE_LINE * CACHE_LINE
    tops = np.minimum(np.arange(0, n, height), n - height)  # The last block may overlap the one before it.
    pairs, starts = np.stack(np.triu_indices(len(tops)), axis=1), length * np.arange(width // length)
    corners = np.stack(np.broadcast_arrays(tops[pairs], starts[:, None, None]), axis=-1).reshape(-1, 2, 2)
    axes = lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0, 1))
    left, right = (
        jnp.split(lax.gather(tile, side, axes, (height, length), mode="promise_in_bounds"), height, axis=1)
        for side in corners.astype(np.int32).swapaxes(0, 1)
    )
    parts = fused_sums([first * second for first in left for second in right], (1, 2))
    sums = jnp.sum(lax.concatenate(parts, 0).reshape(height, height, len(starts), len(pairs)), axis=2)
    return _as_matrix(sums, n, tops, pairs) + self_product(tile[:, len(starts) * length :])


_UNROLL_LIMIT = 64  # Up to this many rows, a weighted sum is fastest when it is unrolled.
PRODUCT_FROM = 2**22
_SAMPLE_COLUMNS = 32
_OFF_CENTRE = (
    16  # A row replaces the centre if its squared distance to a majority is this many times smaller.
)


def weighted_sum(shard: Shard, weights: Array) -> Array:
    def unrolled(tile: Array) -> Array:
        return add_up(jnp.where(w != 0, w * row, 0) for w, row in zip(weights, split_rows(tile), strict=True))

    def masked(tile: Array) -> Array:
        return matmul(weights, jnp.where((weights != 0)[:, None], tile, 0))

    if shard.n <= _UNROLL_LIMIT:
        return map_columns(unrolled, shard, elementwise=True, evenly=True)
    block, *others = shard.blocks
    if others or block.dtype != shard.dtype or block.size < PRODUCT_FROM:
        return map_columns(masked, shard)
    # A plain product copies nothing. It is right unless a row of weight zero holds NaN or an infinity.
    total = matmul(weights, block)
    result: Array = when(jnp.isnan(jnp.sum(total)), lambda _: map_columns(masked, shard), total)
    return result


def _row_as_centre(shard: Shard, index: Array, shared: Array) -> Array:
    mixing = shard.mixing
    if mixing is None or not mixing.is_product:
        return map_columns(lambda tile: as_centre(tile[index], shard.d, shared), shard, elementwise=True)
    chosen = jax.nn.one_hot(index, shard.n, dtype=shard.dtype)
    row = weighted_sum(shard._replace(mixing=None), mixing.of_stored_rows(chosen))
    return as_centre(row, shard.d, shared)


def _central_in_a_sample(shard: Shard, count: int | Array) -> Array:
    """The row nearest the median in a few evenly spaced columns of the largest leaf."""
    block = max(shard.blocks, key=lambda block: block.shape[1])
    sample = shard.read(block[:, :: max(1, -(-block.shape[1] // _SAMPLE_COLUMNS))])
    median = kth_lowest(sample.T, (count + 1) // 2)
    return jnp.argmin(nan_as_inf(jnp.sum(jnp.abs(sample - median[None]), axis=1)))


def _better_centre(matrix: Array, index: Array) -> Array:
    """A row that is much nearer to a majority than row `index`, the centre of `matrix`, is. If none is, `index`."""
    squares = nan_as_inf(diagonal(matrix))
    valid = jnp.isfinite(squares)
    half = jnp.sum(valid) // 2
    near = kth_lowest(squares, half + 1) / _OFF_CENTRE
    distances = distances_from_products(matrix, valid)
    better = valid & (jnp.sum(distances < near, axis=1) > half)
    crowding = jnp.mean(jnp.minimum(distances / near, 1), axis=1)
    return jnp.where(better.any(), jnp.argmin(jnp.where(better, crowding, jnp.inf)), index)


def _about_a_row(
    formula: Formula, shard: Shard, columns: Sequence[Array], count: int | Array, origin: bool
) -> tuple[Array, Array]:
    """The rows' inner products about a row that lies among the majority, and that row.

    A sample of columns nearly always finds such a row. If attackers have fooled the sample, the products reveal it
    and identify a better row for another pass. If the products of most rows overflow, they do not share the huge
    values that the row may have, and another pass leaves those out of the centre.
    """
    n = shard.n
    tiles = fused_tiles(shard, copies=origin) if n <= BLOCKS_LIMIT else Tiles(4048)

    def another_pass(state: tuple[Array, ...]) -> tuple[Array, ...]:
        passes, _, index, shared, _ = state
        # Without the barrier, XLA would move the casting and scaling out of the loop, and store the whole stack.
        blocks, mixing, index = lax.optimization_barrier((shard.blocks, shard.mixing, index))
        own = shard._replace(blocks=blocks, mixing=mixing)
        matrix = sum_tiles(formula, own, [_row_as_centre(own, index, shared), *columns], tiles)
        overflowed = shared & (2 * jnp.sum(jnp.isfinite(diagonal(matrix)[:n]), dtype=jnp.int32) <= count)
        better = jnp.where(overflowed, index, _better_centre(matrix[:n, :n], index))
        return passes + 1, jnp.where(overflowed, -1, index), better, shared & ~overflowed, matrix

    guess = _central_in_a_sample(shard, count)
    empty = lax.full_like(guess, 0, shard.dtype, (n + origin, n + origin))
    shared = lax.full_like(guess, not origin, bool)  # The origin must stay within reach.
    start: tuple[Array, ...] = (jnp.zeros_like(guess), guess - 1, guess, shared, empty)
    _, index, _, shared, matrix = lax.while_loop(
        lambda state: ((state[0] < n) | (state[1] < 0)) & (state[1] != state[2]), another_pass, start
    )
    return matrix, _row_as_centre(shard, index, shared)


def centred_products(shard: Shard, *columns: Array, count: int | Array, origin: bool) -> tuple[Array, Array]:
    product = self_product_in_blocks if shard.n <= BLOCKS_LIMIT else self_product
    formula = functools.partial(products_about, product, origin)
    if shard.n > plain.NETWORK_LIMIT or len(shard.blocks[0]) * shard.width > MEDIAN_LIMIT:
        return _about_a_row(formula, shard, columns, count, origin)
    median = functools.partial(plain.median_as_centre, values_by_network, shard.d, count, origin)
    block = joined(shard.blocks, shard.dtype)
    centre = stored(lambda block: median(shard.read(block)), block)
    return formula(shard.read(block), centre, *columns), centre
