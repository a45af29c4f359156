"""Small numerical pieces that keep values exact and derivatives finite."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

HUGE = 1e18  # A mask's stand-in for infinity, such as finfo.min. Its square would overflow a norm.


def matmul(left: Array, right: Array) -> Array:
    """A product in full precision, also on TF32 and TPU matrix units."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def nan_as_inf(values: Array) -> Array:
    """The values with +inf for NaN, which is how every rule ranks it."""
    return lax.select(values != values, lax.full_like(values, jnp.inf), values)


def add_up(terms: Iterable[Array]) -> Array:
    """A sum written out term by term, which XLA fuses into one loop. On a CPU, `sum(axis=0)` is 50 times slower."""
    return functools.reduce(operator.add, terms)


def split_rows(tile: Array) -> list[Array]:
    return [lax.index_in_dim(tile, i, keepdims=False) for i in range(len(tile))]


def joined(blocks: Sequence[Array], dtype: Any) -> Array:
    return lax.concatenate([block.astype(dtype) for block in blocks], 1)


def safe_sqrt(squares: Array) -> Array:
    """A square root whose derivative is zero, not infinite or NaN, at zero and at infinity."""
    smooth = (squares > 0) & (squares < jnp.inf)
    edge = lax.stop_gradient(jnp.maximum(squares, 0))
    return jnp.where(smooth, jnp.sqrt(jnp.where(smooth, squares, 1)), edge)


def safe_divide(top: float | Array, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is zero or not finite."""
    usable = (bottom != 0) & jnp.isfinite(bottom)
    return jnp.where(usable, top / jnp.where(usable, bottom, 1), 0)


def length(vector: Array) -> Array:
    """The Euclidean norm along the last axis, with a finite derivative at zero."""
    return safe_sqrt(jnp.sum(vector * vector, axis=-1))


def unit(vector: Array) -> Array:
    """The direction of `vector` at any scale, or zero."""
    vector = safe_divide(vector, lax.stop_gradient(jnp.max(jnp.abs(vector), initial=0)))
    return safe_divide(vector, length(vector))


def clip_factors(norms: Array, radius: float | Array) -> Array:
    """min(1, radius / norm), and zero for an infinite norm."""
    long = norms > radius
    return jnp.where(long | jnp.isinf(norms), safe_divide(jnp.where(long, radius, 0), norms), 1)


def distances_from_products(products: Array, valid: Array) -> Array:
    """Squared distances from a Gram matrix: zero on the diagonal, and otherwise infinite for invalid rows."""
    half = jnp.diagonal(products) / 2  # halves, so that valid rows never overflow
    squares = 2 * jnp.clip((half[:, None] + half[None]) - products, 0, jnp.finfo(products.dtype).max / 2)
    squares = jnp.where(valid[:, None] & valid[None], squares, jnp.inf)
    return jnp.where(jnp.eye(len(valid), dtype=bool), 0, squares)


def filled_like(reference: Array, shape: tuple[int, ...], value: Any = 0, dtype: Any = None) -> Array:
    """A constant that may start a loop over `reference`: inside `shard_map`, both vary over the same axes."""
    return lax.full_like(reference, value, dtype=dtype, shape=shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative_of(plain: Callable[..., Any], value: Any, *args: Any) -> Any:
    """Returns `value`, which a tuned kernel computed, with the derivative of `plain(*args)`.

    Autodiff through tile loops and sorting networks is very slow. `plain` is traced only when it is needed.
    """
    return value


@with_derivative_of.defjvp
def _plain_derivative(plain: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return with_derivative_of(plain, *primals), jax.jvp(plain, primals[1:], tangents[1:])[1]
