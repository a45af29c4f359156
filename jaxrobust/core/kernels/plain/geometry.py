"""The two passes of a geometric rule: inner products about a robust centre, and a weighted sum."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.kernels.plain.order import window_mean
from jaxrobust.core.kernels.plain.passes import map_columns, sum_columns
from jaxrobust.core.kernels.shard import Shard
from jaxrobust.core.numerics import matmul


@jax.custom_jvp
def self_product(tile: Array) -> Array:
    return lax.dot_general(tile, tile, (((1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST)


@self_product.defjvp
def _self_product_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = matmul(tangents[0], primals[0].T)  # one product, where autodiff would take two
    return self_product(primals[0]), half + half.T


def as_centre(point: Array, d: int) -> Array:
    """Even a bad point must give a short centre, or the products would tell nothing of the other rows."""
    return jnp.where(jnp.abs(point) < (jnp.finfo(point.dtype).max / (16 * max(d, 1))) ** 0.5, point, 0)


def products_about(
    product: Callable[[Array], Array], origin: bool, tile: Array, centre: Array, *columns: Array
) -> Array:
    """The inner products of the rows, and with `origin` of zero too, less `centre`, where `columns` is 1."""
    offsets = tile - centre[None]
    if origin:
        offsets = jnp.concatenate([offsets, -centre[None]])
    return product(jnp.where(columns[0][None] > 0, offsets, 0) if columns else offsets)


def centred_products(shard: Shard, *columns: Array, count: int | Array, origin: bool) -> tuple[Array, Array]:
    """`products_about` a centre that no minority of the rows can move, and that centre.

    It is the coordinate-wise median of the `count` rows that are present. Without one, an offset that the rows
    share would cost their distances every digit.
    """
    middle = (count - 1) // 2
    centre = as_centre(window_mean(shard, middle, middle + 1), shard.d)
    return sum_columns(
        functools.partial(products_about, self_product, origin), shard, centre, *columns
    ), centre


def weighted_sum(shard: Shard, weights: Array) -> Array:
    """The sum of the rows times their weights. A row of weight zero is skipped, whatever it holds."""
    column = weights[:, None]
    return map_columns(lambda tile: jnp.sum(jnp.where(column != 0, column * tile, 0), axis=0), shard)
