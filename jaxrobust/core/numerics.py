"""Small numerical functions that keep values accurate and derivatives finite."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Masks in models use values beyond this, such as finfo.min, in place of infinity. They would overflow a squared norm.
HUGE = 1e18

INDEX_LIMIT = 2**31 - 1  # The most values that JAX's default integers can index and count.

_MOST_UNROLLED_ROWS = 64


def check_indexable(what: str, size: int, remedy: str) -> None:
    """Refuses more values than a 32-bit index can count, which would otherwise wrap round.

    Args:
        what: The operation that indexes them, for the error message.
        size: The number of values.
        remedy: What the user can do instead.
    """
    if size > INDEX_LIMIT:
        raise ValueError(
            f"{what} takes at most {INDEX_LIMIT:,} values of an update at once, got {size:,}; {remedy}"
        )


def matmul(left: Array, right: Array) -> Array:
    """A matrix product in full precision, even where an accelerator would use TF32 or bfloat16 by default.

    Args:
        left: The left factor, as for `jnp.matmul`.
        right: The right factor.
    """
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def nan_as_inf(values: Array) -> Array:
    """Replaces NaN by +inf, which is how every rule ranks it.

    Args:
        values: An array of floats.
    """
    return lax.select(values != values, lax.full_like(values, jnp.inf), values)


def add_up(terms: Iterable[Array]) -> Array:
    """Adds arrays term by term, which XLA fuses into one loop. On a CPU, `sum(axis=0)` is 50 times slower."""
    return functools.reduce(operator.add, terms)


def scaled_back(total: Array, divisor: float | Array) -> Array:
    """A mean from a scaled sum of its terms. Rounding cannot carry it past the largest float."""
    # An infinite sum stays infinite.
    limit = jnp.maximum(jnp.abs(lax.stop_gradient(total)), jnp.finfo(total.dtype).max)
    return jnp.clip(total / divisor, -limit, limit)


def mean_from(total: Callable[[Array], Array], count: int | Array, most: int, dtype: Any) -> Array:
    """The mean of `count` terms, even if their sum overflows. `total(scale)` adds them up, each times `scale`.

    The scale is a power of two that leaves room for the `most` terms that there can be, so it changes no digit, except
    of values within a factor of 4 `most` of the smallest float. A traced count of 1 gives the term exactly.
    """
    scale = 0.5 ** (2 * most - 1).bit_length()
    if isinstance(count, int):  # Without the barrier, XLA would move the constant out of the sum.
        return scaled_back(total(lax.optimization_barrier(jnp.asarray(scale, dtype))), count * scale)
    traced = jnp.where(count == 1, 1, scale).astype(dtype)
    return scaled_back(total(traced), count.astype(dtype) * traced)


def midpoint(low: Array, high: Array) -> Array:
    """The mean of two values, which is exact at both ends of the floats' range."""
    fits = jnp.isfinite(low + high)
    before, after = jnp.where(fits, 1, 0.5).astype(low.dtype), jnp.where(fits, 0.5, 1).astype(low.dtype)
    return (before * low + before * high) * after


def mean_of(terms: Sequence[Array], count: int | Array) -> Array:
    """The sum of the terms divided by `count`, in one fused loop and without overflow."""
    if len(terms) == 1:
        return terms[0]
    if isinstance(count, int) and len(terms) == count == 2:
        return midpoint(*terms)
    return mean_from(lambda scale: add_up(scale * term for term in terms), count, len(terms), terms[0].dtype)


def split_rows(tile: Array) -> list[Array]:
    return [lax.index_in_dim(tile, i, keepdims=False) for i in range(len(tile))]


def sum_over_rows(term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of an elementwise term over the rows of a tile. It is unrolled, so that XLA fuses it into one loop.

    Args:
        term: A function of one row of each array.
        *arrays: A tile, and any further arrays with an entry for each of its rows.
    """
    if len(arrays[0]) > _MOST_UNROLLED_ROWS:
        terms = jax.vmap(term)(*arrays)
        return matmul(jnp.ones(len(terms), terms.dtype), terms)
    return add_up(map(term, *map(split_rows, arrays)))


def sum_over_columns(terms: Array) -> Array:
    """The sum along the last axis, as a matrix product, which is far faster on a CPU than a reduction.

    Args:
        terms: An array such as a tile.
    """
    return matmul(terms, jnp.ones(terms.shape[-1], terms.dtype))


def as_written(share: float) -> Fraction:
    """A share as the decimal that the user wrote. In floating point, 0.29 * 100 would round down to 28.

    Args:
        share: A concrete number, from which a count is to be taken.
    """
    return Fraction(share).limit_denominator(10**6)


def joined(blocks: Sequence[Array], dtype: Any) -> Array:
    return lax.concatenate([block.astype(dtype) for block in blocks], 1)


def safe_sqrt(squares: Array) -> Array:
    """A square root whose derivative at zero and at infinity is zero, where that of `jnp.sqrt` would give NaN.

    Args:
        squares: An array of floats. Negative values, which rounding can produce, count as zero.
    """
    smooth = (squares > 0) & (squares < jnp.inf)
    edge = lax.stop_gradient(jnp.maximum(squares, 0))
    return jnp.where(smooth, jnp.sqrt(jnp.where(smooth, squares, 1)), edge)


def safe_divide(top: float | Array, bottom: Array) -> Array:
    """A division whose result and derivative are zero where the divisor is zero or not finite.

    Args:
        top: The dividend.
        bottom: The divisor.
    """
    usable = (bottom != 0) & jnp.isfinite(bottom)
    # XLA may multiply by the reciprocal, which underflows to zero for the largest divisors.
    scale = jnp.where(jnp.abs(bottom) > float(jnp.finfo(jnp.result_type(bottom, 1.0)).max) / 8, 0.125, 1.0)
    return jnp.where(usable, top * scale / jnp.where(usable, bottom * scale, 1), 0)


def length(vector: Array) -> Array:
    """The Euclidean norm along the last axis, with a finite derivative at zero.

    Args:
        vector: A vector, or a batch of vectors. For the norms of `Rows`, use `row_norms`.
    """
    return safe_sqrt(jnp.sum(vector * vector, axis=-1))


def unit(vector: Array) -> Array:
    """Scales a vector to unit norm, without overflow or underflow. A zero vector stays zero.

    Args:
        vector: A `(d,)` vector.
    """
    vector = safe_divide(vector, lax.stop_gradient(jnp.max(jnp.abs(vector), initial=0)))
    return safe_divide(vector, length(vector))


def clip_factors(norms: Array, radius: float | Array) -> Array:
    """The factors `min(1, radius / norm)` that clip rows to a radius, for `Rows.scaled`.

    Args:
        norms: The norm of each row. An infinite norm gives the factor zero.
        radius: The largest norm after clipping.
    """
    long = norms > radius
    return jnp.where(long | jnp.isinf(norms), safe_divide(jnp.where(long, radius, 0), norms), 1)


def diagonal(matrix: Array) -> Array:
    """The diagonal as a slice, which XLA fuses into what reads it. `jnp.diagonal` is a gather."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def distances_from_products(products: Array, valid: Array) -> Array:
    """Squared distances from a Gram matrix: zero on the diagonal, and otherwise infinite for invalid rows."""
    half = diagonal(products) / 2  # Halved, so that the sum for two valid rows cannot overflow.
    squares = 2 * jnp.clip((half[:, None] + half[None]) - products, 0, jnp.finfo(products.dtype).max / 2)
    squares = jnp.where(valid[:, None] & valid[None], squares, jnp.inf)
    return jnp.where(jnp.eye(len(valid), dtype=bool), 0, squares)


def filled_like(reference: Array, shape: tuple[int, ...], value: Any = 0, dtype: Any = None) -> Array:
    """A constant array that is safe as the initial carry of a loop over `reference`.

    Inside `shard_map`, a carry must vary over the same mesh axes as the values that replace it. The result varies
    over those of `reference`, which `jnp.full` would not.

    Args:
        reference: An array that the loop reads.
        shape: The shape of the result.
        value: The value of every entry.
        dtype: The dtype of the result, by default that of `reference`.
    """
    return lax.full_like(reference, value, dtype=dtype, shape=shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative_of(plain: Callable[..., Any], value: Any, *args: Any) -> Any:
    """Returns `value`, which a tuned kernel computed, with the derivative of `plain(*args)`.

    Autodiff through tile loops and sorting networks is very slow. `plain` is traced only if a derivative is taken.
    """
    return value


@with_derivative_of.defjvp
def _plain_derivative(plain: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return with_derivative_of(plain, *primals), jax.jvp(plain, primals[1:], tangents[1:])[1]
