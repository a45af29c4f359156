"""Plain means: the undefended baseline, and two that only skip what is not finite."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, average
from jaxrobust.core.engines.columns import map_columns, sum_columns
from jaxrobust.core.engines.geometry import combine
from jaxrobust.core.engines.selection import normalised
from jaxrobust.core.functions import per_row
from jaxrobust.core.kernels import count_rows
from jaxrobust.core.numerics import matmul
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows


def _client_weights(rows: Rows, context: Context) -> Array:
    return per_row(rows, context.get("weights", jnp.ones(rows.n)), "weights")


class Mean(Aggregator, name="mean"):
    """The mean, weighted if the step is given `weights`. No defence."""

    promise = "nothing"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        return average(rows, _client_weights(rows, context))


def mean(updates: PyTree, *, weights: ArrayLike | None = None) -> PyTree:
    """The weighted mean of the rows, as in FedAvg (McMahan et al. 2017). One bad row decides it. Time O(nd).

    >>> mean(jnp.array([1.0, 2.0, 6.0]))
    Array(3., dtype=float32)
    """
    return Mean()(updates, weights=weights)


class FiniteMean(Aggregator, name="finite_mean"):
    """The mean of the clients whose values are all finite."""

    promise = "finite"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        broken = sum_columns(lambda tile: jnp.sum(~jnp.isfinite(tile), axis=1).clip(max=1), rows)
        weights = normalised(jnp.where(broken > 0, 0, _client_weights(rows, context)))
        return Aggregate(combine(rows, weights), weights)


def finite_mean(updates: PyTree, *, weights: ArrayLike | None = None) -> PyTree:
    """The weighted mean without the clients that sent a NaN or an infinity; zero if none is left. Time O(nd).

    >>> finite_mean(jnp.array([[1.0, 1.0], [3.0, 3.0], [9.0, jnp.nan]]))
    Array([2., 2.], dtype=float32)
    """
    return FiniteMean()(updates, weights=weights)


def _finite_shares(tile: Array) -> Array:
    finite = jnp.isfinite(tile)
    return jnp.where(finite, 1 / jnp.maximum(count_rows(finite, tile.dtype), 1)[None], 0)


class NanMean(Aggregator, name="nan_mean"):
    """In each coordinate, the mean of the finite values."""

    promise = "finite"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        def finite_values_mean(tile: Array) -> Array:
            terms = _finite_shares(tile) * jnp.where(jnp.isfinite(tile), tile, 0)
            return matmul(jnp.ones(len(tile), tile.dtype), terms)

        counted = jnp.ones(rows.d, rows.dtype)
        weights = sum_columns(lambda tile, counted: matmul(_finite_shares(tile), counted), rows, counted)
        return Aggregate(map_columns(finite_values_mean, rows), weights)


def nan_mean(updates: PyTree) -> PyTree:
    """In each coordinate, the mean of the finite values, or zero (AggregaThor, for lossy links). Time O(nd).

    >>> nan_mean(jnp.array([[1.0, 1.0], [3.0, jnp.nan]]))
    Array([2., 1.], dtype=float32)
    """
    return NanMean()(updates)
