"""Running a formula over the columns of a shard, in pieces that stay in cache.

A temporary as large as the stack costs more than most whole rules, and a separate formula for each leaf multiplies
the compile time. So the leaves are treated as one matrix, which is copied out in ranges of columns called *slabs*.
The formula runs on narrower ranges of a slab, called *tiles*.
"""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.kernels import plain
from jaxrobust.core.kernels.shard import Formula, Mixing, Shard
from jaxrobust.core.numerics import INDEX_LIMIT, add_up, filled_like, joined, split_rows, with_derivative_of

MANY_LEAVES = 32
THREADS = os.cpu_count() or 1


def stored(function: Formula, *arrays: Array) -> Array:
    """Computes `function(*arrays)` in a branch that XLA cannot predict, and so cannot fuse with anything outside.

    Otherwise XLA would fuse it into a broadcast, and repeat it for each row. On jax 0.10, an optimisation barrier
    does not prevent that.
    """
    function = jax.jit(function)  # One trace then serves both for the shape and for the branch.
    value = jax.eval_shape(function, *arrays)

    def never(*arrays: Array) -> Array:
        return filled_like(arrays[0], value.shape, dtype=value.dtype)

    return jnp.asarray(lax.cond(lax.optimization_barrier(True), function, never, *arrays))


def hides_offsets(sizes: Sequence[int]) -> bool:
    """Whether the pieces are so many and so small that `split_columns` saves compile time by dynamic slices."""
    return len(sizes) >= MANY_LEAVES and max(sizes) * 10 <= sum(sizes) <= INDEX_LIMIT


def split_columns(array: Array, sizes: Sequence[int]) -> Sequence[Array]:
    split = functools.partial(plain.split_columns, sizes=sizes)
    if not hides_offsets(sizes):
        return split(array)
    # With their offsets hidden from XLA, pieces of one size share a kernel, which halves a rule's compile time.
    starts = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]])))
    cut = functools.partial(
        lax.dynamic_slice_in_dim, lax.stop_gradient(array), axis=array.ndim - 1, allow_negative_indices=False
    )
    pieces: Sequence[Array] = with_derivative_of(split, list(map(cut, starts, sizes)), array)
    return pieces


def when(condition: Array, update: Callable[[Any], Any], state: Any) -> Any:
    return lax.cond(condition, update, lambda same: same, state)


_Reader = Callable[[int, Array], Array]

CACHE_LINE = 16  # In float32 values.
_FEW_VALUES = 2**14
_TILE_VALUES = 2**18
_SLAB_VALUES = 2**20
_UNCOPIED_VALUES = 2**24  # This bounds the memory, should XLA store such a tile after all.
_LARGE_LEAF_VALUES = 2**21
_LARGE_LEAF_SHARE = 0.1
_FUSION_LIMIT = 15  # With more rows, a fused loop would read an array so often that XLA stores it instead.
_MOST_WEIGHTS = (
    30 * 30
)  # With more, or with more rows, a loop that mixes and sorts is too long to be vectorised.
_MOST_MIXED_ROWS = 64
WORTH_UNROLLING = 2**22  # Such a loop takes half a second to compile, which pays only on this many values.


class Tiles(NamedTuple):
    """Pieces of about `most` columns, whose width is a multiple of `grain` if the formula needs one."""

    most: int
    grain: int | None = None

    def width(self, d: int) -> int:
        """A width that covers `d` columns in as few pieces as `most` does, with little overlap."""
        least = -(-d // -(-d // self.most))
        if self.grain is not None:
            return min(d, least + -least % self.grain)
        # Use an odd number of cache lines, since rows a large power of two apart compete for the same cache sets.
        return min(d, (-(-least // CACHE_LINE) | 1) * CACHE_LINE)


def _zero_before(column: int | Array, array: Array) -> Array:
    return jnp.where(jnp.broadcast_to(jnp.arange(array.shape[-1]) >= column, array.shape), array, 0)


def _loop(
    formula: Formula,
    read: Callable[[Array, Array], Array],
    vectors: Sequence[Array],
    like: Array,
    d: int,
    add: bool,
) -> Array:
    """Loops over `d` columns in pieces shaped like `like`. The last piece overlaps, so that all have one shape.

    If `add` is true the results are summed, and `read` must return zeros for the columns of that overlap.
    """
    width = like.shape[1]
    formula = jax.jit(formula)  # One trace then serves both for the shape and for the loop.

    def visit(index: Array) -> tuple[Array, Array]:
        start = jnp.minimum(index * width, d - width)
        parts = [lax.dynamic_slice_in_dim(vector, start, width, vector.ndim - 1) for vector in vectors]
        if add and d % width:
            parts = [_zero_before(index * width - start, part) for part in parts]
        return start, formula(read(index, start), *parts)

    def step(index: Array, result: Array) -> Array:
        start, value = visit(index)
        return (
            result + value if add else lax.dynamic_update_slice_in_dim(result, value, start, value.ndim - 1)
        )

    value = jax.eval_shape(visit, 0)[1]
    empty = filled_like(like, value.shape if add else (*value.shape[:-1], d), dtype=value.dtype)
    result: Array = lax.fori_loop(0, -(-d // width), step, empty)
    return result


def _in_one_loop(formula: Formula, evenly: bool, block: Array, *vectors: Array) -> Array:
    """With `evenly`, the columns that do not divide among the threads are left to a second, short loop.

    XLA guards each step of a loop that it divides unevenly, which at worst keeps it from being vectorised.
    """
    covered = block.shape[1] // THREADS * THREADS
    if not evenly or covered in (0, block.shape[1]) or block.size < _SLAB_VALUES:
        return stored(formula, block, *vectors)

    def on_columns(columns: slice) -> Array:
        return stored(lambda *arrays: formula(*(array[..., columns] for array in arrays)), block, *vectors)

    return jnp.concatenate([on_columns(slice(covered)), on_columns(slice(covered, None))], axis=-1)


def _in_tiles(formula: Formula, tiles: Tiles, add: bool, block: Array, *vectors: Array) -> Array:
    n, d = block.shape
    if d <= tiles.most:
        return formula(block, *vectors)
    width = tiles.width(d)

    def read(index: Array, start: Array) -> Array:
        tile = lax.dynamic_slice_in_dim(block, start, width, 1)
        return _zero_before(index * width - start, tile) if add and d % width else tile

    return _loop(formula, read, vectors, filled_like(block, (n, width)), d, add)


def _in_slabs(
    formula: Formula, add: bool, dtype: Any, blocks: Sequence[Array], vectors: Sequence[Array]
) -> Array:
    edges = list(itertools.accumulate((block.shape[1] for block in blocks), initial=0))
    n, d = len(blocks[0]), edges[-1]
    if len(blocks) == 1:
        return formula(blocks[0], *vectors)
    if n * d <= 2 * _SLAB_VALUES:
        return formula(joined(blocks, dtype), *vectors)
    width = Tiles(max(1, _SLAB_VALUES // n)).width(d)

    def inside(leaf: int, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(blocks[leaf], start - edges[leaf], width, 1).astype(dtype)

    def straddling(first: int, _: Array) -> Array:
        parts = [
            block[:, max(first - left, 0) : first + width - left]
            for block, (left, right) in zip(blocks, itertools.pairwise(edges), strict=True)
            if left < first + width and right > first
        ]
        return joined(parts, dtype)

    def overlapping(first: int, start: Array) -> Array:
        # This is a separate branch, because zeroing after the switch would cost every slab another copy.
        return _zero_before(-d % width, straddling(first, start))

    readers: dict[tuple[_Reader, int], int] = {}
    choices = []
    for start in range(0, d, width):
        first = min(start, d - width)
        leaf = bisect.bisect_right(edges, first) - 1
        if add and first < start:
            reader: tuple[_Reader, int] = (overlapping, first)
        else:
            reader = (inside, leaf) if first + width <= edges[leaf + 1] else (straddling, first)
        choices.append(readers.setdefault(reader, len(readers)))
    branches = [functools.partial(function, argument) for function, argument in readers]

    def read(index: Array, start: Array) -> Array:
        slab: Array = lax.switch(jnp.asarray(np.array(choices, np.int32))[index], branches, start)
        return slab

    return _loop(formula, read, vectors, filled_like(blocks[0], (n, width), dtype=dtype), d, add)


def _large_leaves_apart(
    formula: Formula, add: bool, dtype: Any, blocks: Sequence[Array], vectors: Sequence[Array]
) -> Array:
    """Reads the few leaves that hold much of the stack in place, since each is worth a compilation of its own."""
    sizes = [block.shape[1] for block in blocks]
    least = max(_LARGE_LEAF_SHARE * sum(sizes), _LARGE_LEAF_VALUES / len(blocks[0]))
    large, rest = (
        [i for i, size in enumerate(sizes) if (size >= least) == wanted] for wanted in (True, False)
    )
    if not large or len(blocks) == 1:
        return _in_slabs(formula, add, dtype, blocks, vectors)
    parts = [split_columns(vector, sizes) for vector in vectors]

    def over(group: list[int]) -> Array:
        own = [jnp.concatenate([part[i] for i in group]) for part in parts]
        return _in_slabs(formula, add, dtype, [blocks[i] for i in group], own)

    groups = [[i] for i in large] + ([rest] if rest else [])
    if add:
        return functools.reduce(jnp.add, map(over, groups))
    results: dict[int, Array] = {}
    for group in groups:
        results.update(zip(group, split_columns(over(group), [sizes[i] for i in group]), strict=True))
    return jnp.concatenate([results[i] for i in range(len(blocks))], axis=-1)


def _nan_as_weights(mixing: Mixing | None) -> Mixing | None:
    """The same mixing without its pass for the rows that read as NaN. It would spoil a derivative."""
    if mixing is None or mixing.picked is not None:
        return mixing
    matrix = mixing.with_nan_rows(mixing.matrix.reshape(len(mixing.matrix), -1))
    return Mixing(matrix.reshape(mixing.matrix.shape), mixing.usable)


def _read_elementwise(shard: Shard, columns: Array) -> Array:
    """Applies the mixing in elementwise operations, which XLA fuses into the loop of the formula that follows."""
    mixing = shard.mixing
    if mixing is None or not mixing.is_product:
        return shard.read(columns)
    pairs = zip(mixing.usable, split_rows(columns.astype(shard.dtype)), strict=True)
    rows = (jnp.where(usable, row, 0) for usable, row in pairs)
    return add_up(mixing.matrix[:, j : j + 1] * row[None] for j, row in enumerate(rows))


def _run(
    formula: Formula,
    shard: Shard,
    vectors: Sequence[Array],
    tiles: Tiles | None,
    add: bool,
    evenly: bool = False,
) -> Array:
    """Runs a formula on one tile at a time, or without tiling if `tiles` is None because it needs no temporary."""
    blocks = [block for block in shard.blocks if block.shape[1]] or shard.blocks[:1]
    values, shard = len(blocks[0]) * shard.width, shard._replace(mixing=_nan_as_weights(shard.mixing))

    def on_tile(columns: Array, *parts: Array) -> Array:
        return formula(_read_elementwise(shard, columns) if tiles is None else shard.read(columns), *parts)

    if values <= _FEW_VALUES or (
        tiles is not None and shard.width <= tiles.most and values <= 2 * _SLAB_VALUES
    ):
        return on_tile(joined(blocks, shard.dtype), *vectors)
    on_block = (
        functools.partial(_in_one_loop, jax.jit(on_tile), evenly)
        if tiles is None
        else functools.partial(_in_tiles, jax.jit(on_tile), tiles, add)
    )
    return _large_leaves_apart(on_block, add, shard.dtype, blocks, vectors)


def cached_tiles(shard: Shard) -> Tiles:
    return Tiles(max(256, _TILE_VALUES // max(shard.n, len(shard.blocks[0]))))


def fused_tiles(shard: Shard, copies: bool = False) -> Tiles:
    """The tiles for a formula that reads the stack in place, unless it `copies` it or the mixing has to."""
    copies = copies or (shard.mixing is not None and shard.mixing.matrix.ndim == 2)
    values = _SLAB_VALUES if copies else _UNCOPIED_VALUES
    return Tiles(max(256, values // max(shard.n, len(shard.blocks[0]))))


def _fuses(shard: Shard) -> bool:
    return shard.mixing is None or max(shard.mixing.matrix.shape) <= _FUSION_LIMIT


def mixes_in_a_sum(shard: Shard) -> bool:
    """Whether XLA fuses `mixed_rows` into a sum along the rows."""
    mixing = shard.mixing
    return mixing is None or mixing.matrix.ndim == 1 or (mixing.is_product and _fuses(shard))


def map_columns(
    formula: Formula, shard: Shard, *vectors: Array, elementwise: bool = False, evenly: bool = False
) -> Array:
    """`evenly` suits an elementwise formula without a matrix product, which would copy the columns that it gets."""
    return _run(
        formula, shard, vectors, None if elementwise and _fuses(shard) else cached_tiles(shard), False, evenly
    )


def mixed_rows(mixing: Mixing | None, rows: list[Array]) -> list[Array]:
    """Each mixed row as an expression of its own, so that XLA fuses any number of them into one loop.

    The rows have at least two axes, of which the first has length 1.
    """
    if (mixing := _nan_as_weights(mixing)) is None:
        return rows
    weights, usable = mixing.matrix.reshape(len(mixing.matrix), -1), mixing.usable[None]

    def entry(matrix: Array, i: int, j: int) -> Array:
        return lax.broadcast_in_dim(lax.slice(matrix, (i, j), (i + 1, j + 1)), rows[0].shape, (0, 1))

    rows = [jnp.where(entry(usable, 0, j), row, 0) for j, row in enumerate(rows)]
    if not mixing.is_product:
        return [lax.mul(entry(weights, i, 0), row) for i, row in enumerate(rows)]
    return [
        functools.reduce(lax.add, (lax.mul(entry(weights, i, j), row) for j, row in enumerate(rows)))
        for i in range(len(weights))
    ]


def map_rows(formula: Callable[[list[Array]], Array], shard: Shard) -> Array:
    """Like `map_columns` for an elementwise formula of the list of rows, which saves mixing them in a copy."""

    def of_tiles(shard: Shard) -> Array:
        return map_columns(lambda tile: formula(split_rows(tile)), shard, elementwise=True, evenly=True)

    mixing = shard.mixing
    if mixing is None or _fuses(shard) or mixing.picked is not None:
        return of_tiles(shard)
    if mixing.matrix.size > _MOST_WEIGHTS or shard.n > _MOST_MIXED_ROWS:
        return of_tiles(shard)

    def of_block(block: Array) -> Array:
        if mixing.is_product and block.size < WORTH_UNROLLING:
            return of_tiles(shard._replace(blocks=[block]))
        return formula(mixed_rows(mixing, [block[j : j + 1] for j in range(len(block))]))[0]

    return map_columns(of_block, shard._replace(mixing=None), elementwise=True, evenly=True)


def sum_tiles(formula: Formula, shard: Shard, vectors: Sequence[Array], tiles: Tiles) -> Array:
    return _run(formula, shard, vectors, tiles, True)


def sum_columns(formula: Formula, shard: Shard, *vectors: Array) -> Array:
    return sum_tiles(formula, shard, vectors, cached_tiles(shard))
