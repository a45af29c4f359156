"""The geometry engine: one pass gives the Gram matrix, a rule turns it into weights, one pass applies them.

A row that is not finite, or whose squared norm overflows, is *invalid*: infinitely far from everything. So is
a row that is absent.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core import kernels
from jaxrobust.core.engines.columns import (
    map_columns,
    on_devices,
    plainly,
    run_pass,
    sum_columns,
    with_counts,
)
from jaxrobust.core.kernels.plain.geometry import products_about, self_product
from jaxrobust.core.kernels.shard import Shard
from jaxrobust.core.numerics import (
    distances_from_products,
    matmul,
    safe_divide,
    safe_sqrt,
    with_derivative_of,
)
from jaxrobust.core.stack.layout import Count
from jaxrobust.core.stack.rows import Gram, Rows


def _has_finite_square(tile: Array) -> Array:
    """Rows with any other value are invalid, and their derivative is zero."""
    return jnp.less(jnp.abs(tile), jnp.finfo(tile.dtype).max ** 0.5)


def _gram(rows: Rows, origin: bool, columns: tuple[Array, ...]) -> Gram:
    def of_valid_rows(tile: Array, centre: Array, *rest: Array) -> Array:
        *columns, valid = rest
        return products_about(
            self_product, origin, jnp.where(valid[:, None], tile, centre[None]), centre, *columns
        )

    def centred_products(shard: Shard, *rest: Any) -> tuple[Array, Array]:
        return kernels.centred_products(shard, *rest[:-1], count=rest[-1], origin=origin)

    kernel, args = with_counts(centred_products, rows.count)
    matrix, centre = on_devices(kernel, (True, False), lax.stop_gradient(rows), columns, args)
    valid = jnp.isfinite(jnp.diagonal(matrix)[: len(rows)])
    derivative = functools.partial(plainly, of_valid_rows, True)
    matrix = with_derivative_of(derivative, matrix, rows, (centre, *columns), (valid,))
    points = jnp.append(valid, True)[: len(matrix)]
    return Gram(jnp.where(points[:, None] & points[None], matrix / 2 + matrix.T / 2, 0), valid)


def gram(rows: Rows, *, columns: Array | None = None) -> Gram:
    """The Gram `matrix` about a robust centre, and which rows are `valid`; over all `columns`, or those that are 1."""
    if columns is not None:
        return _gram(rows, False, (columns,))
    if rows.gram is None:
        return _gram(rows, False, ())
    return Gram(rows.gram.matrix[: len(rows), : len(rows)], rows.gram.valid)


def with_gram(rows: Rows, *, origin: bool = False) -> Rows:
    """The rows with their Gram matrix attached, which mixing then carries along without reading the data.

    With `origin`, norms and clipping need no pass either. That loses digits on rows much shorter than the
    centre, so it is for searches and not for a rule's own result.
    """
    return rows if rows.gram is not None else dataclasses.replace(rows, gram=_gram(rows, origin, ()))


def squared_distances(rows: Rows) -> Array:
    """The `n x n` squared distances: exactly symmetric, zero on the diagonal, infinite for invalid rows."""
    return gram(rows).squared_distances


def squared_distances_to_others(rows: Rows) -> Array:
    """Squared distances for scoring rows: infinite to the row itself and to invalid rows, and NaN from those."""
    products = gram(rows)
    distances = jnp.where(jnp.eye(len(rows), dtype=bool), jnp.inf, products.squared_distances)
    return jnp.where(products.valid[:, None], distances, jnp.nan)


def _row_sums(tile: Array) -> Array:
    return matmul(tile, jnp.ones(tile.shape[1], tile.dtype))


def _offsets(tile: Array, *point: Array) -> Array:
    return tile - point[0][None] if point else tile


def squared_distances_to(rows: Rows, point: Array | None) -> Array:
    """Each row's squared distance to a `(d,)` point, or to the origin. Infinite for invalid rows."""

    def plain(*inputs: Array) -> Array:
        return jnp.sum(jnp.where(_has_finite_square(_offsets(*inputs)), _offsets(*inputs), 0) ** 2, axis=1)

    vectors = () if point is None else (point,)
    squares = sum_columns(lambda *inputs: _row_sums(_offsets(*inputs) ** 2), rows, *vectors, derivative=plain)
    return jnp.where(jnp.isfinite(squares), squares, jnp.inf)


def row_norms(rows: Rows) -> Array:
    """Each row's Euclidean norm. Infinite for invalid rows."""
    if rows.gram is not None and rows.gram.has_origin:
        return safe_sqrt(
            distances_from_products(rows.gram.matrix, jnp.append(rows.gram.valid, True))[-1, :-1]
        )
    return safe_sqrt(squared_distances_to(rows, None))


def inner_products(rows: Rows, vector: Array, *, about: Array | None = None) -> Array:
    """Each <row - about, vector>, for `(d,)` vectors. Meaningless, but finite, for invalid rows."""

    def products(tile: Array, part: Array, *point: Array) -> Array:
        return matmul(jnp.where(_has_finite_square(tile), _offsets(tile, *point), 0), part)

    return sum_columns(products, rows, vector, *(() if about is None else (about,)))


def cosine_distances(rows: Rows) -> Array:
    """1 - cos between rows, accurate for nearly parallel ones. 1 for a zero row, infinite for an invalid one."""
    norms = row_norms(rows)
    distances = squared_distances(rows.scaled(safe_divide(1.0, norms))) / 2
    distances = jnp.where((norms[:, None] == 0) | (norms[None] == 0), 1, distances)
    distances = jnp.where(jnp.isinf(norms[:, None]) | jnp.isinf(norms[None]), jnp.inf, distances)
    return jnp.where(jnp.eye(len(rows), dtype=bool), 0, distances)


def _masked_sum(tile: Array, weights: Array) -> Array:
    return matmul(weights, jnp.where((weights != 0)[:, None] | _has_finite_square(tile), tile, 0))


def combine(rows: Rows, weights: Array) -> Array:
    """The `(d,)` sum of the rows times their weights. A row of weight zero is skipped, whatever it holds."""
    weights, mixing = rows.where_present(weights, 0), rows.mixing
    stored = dataclasses.replace(rows, mixing=None, gram=None, present=None)
    if mixing is None:
        return run_pass(kernels.weighted_sum, stored, args=(weights,), derivative=_masked_sum)
    total = combine(stored, mixing.of_stored_rows(weights))
    if mixing.nan_rows is None:
        return total
    return jnp.where((mixing.nan_rows & (weights != 0)).any(), jnp.nan, total)


def row(rows: Rows, position: Count) -> Array:
    """One row as a `(d,)` vector."""
    if rows.mixing is not None or rows.present is not None:
        return combine(rows, jax.nn.one_hot(position, len(rows), dtype=rows.dtype))
    return map_columns(lambda tile, index: tile[index], rows, args=(jnp.asarray(position),), elementwise=True)


def equal_weights(rows: Rows) -> Array:
    """1 / n for each of the n rows that are present, and 0 for the others."""
    if rows.present is None:
        return jnp.full(len(rows), 1 / len(rows), rows.dtype)
    return safe_divide(rows.present.astype(rows.dtype), jnp.asarray(rows.count, rows.dtype))


def row_mean(rows: Rows) -> Array:
    """The `(d,)` mean of the rows."""
    if rows.present is not None:
        return combine(rows, equal_weights(rows))

    def mean(tile: Array) -> Array:
        return matmul(jnp.full(len(tile), 1 / len(tile), tile.dtype), tile)

    as_stored = rows.mixing is None and all(block.dtype == rows.dtype for block in rows.blocks)
    return map_columns(mean, rows, elementwise=as_stored)
