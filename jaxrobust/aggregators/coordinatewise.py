"""Rules that treat each coordinate alone. They rank NaN as +inf, and take time O(d n log^2 n)."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Even, Mask, PyTree, Real, Rows, check_real


class Median(Aggregator, name="median"):
    """The coordinate-wise median."""

    even: Even = "midpoint"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        return Aggregate(*engine.coordinate_median(rows, self.even))


def median(updates: PyTree, *, even: Even = "midpoint", present: Mask = None) -> PyTree:
    """The median of each coordinate (Yin et al. 2018).

    For even n it is the `"midpoint"` of the two middle values, the `"lower"` or the `"upper"`.

    >>> median(jnp.array([1.0, 2.0, 3.0, 4.0, jnp.nan]))
    Array(3., dtype=float32)
    """
    return Median(even)(updates, present=present)


class TrimmedMean(Aggregator, name="trimmed_mean"):
    """The coordinate-wise mean without the f lowest and f highest values."""

    bound = "n > 2f"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        return Aggregate(*engine.rank_mean(rows, self.f, rows.count - self.f))


def trimmed_mean(updates: PyTree, *, f: int, present: Mask = None) -> PyTree:
    """In each coordinate, the mean without the f lowest and the f highest values (Yin et al. 2018).

    >>> trimmed_mean(jnp.array([1.0, 2.0, 4.0, 1e20]), f=1)
    Array(3., dtype=float32)
    """
    return TrimmedMean(f)(updates, present=present)


class MeaMed(Aggregator, name="meamed"):
    """The coordinate-wise mean of the n - f values nearest the median."""

    bound = "n > 2f"

    f: int
    even: Even = "midpoint"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        centre = engine.coordinate_median(rows, self.even).value
        return Aggregate(*engine.mean_around(rows, centre, rows.count - self.f))


def meamed(updates: PyTree, *, f: int, even: Even = "midpoint", present: Mask = None) -> PyTree:
    """In each coordinate, the mean of the n - f values nearest the median (Xie et al. 2018).

    >>> meamed(jnp.array([1.0, 2.0, 3.0, 6.0, 50.0]), f=1)
    Array(3., dtype=float32)
    """
    return MeaMed(f, even)(updates, present=present)


class Phocas(Aggregator, name="phocas"):
    """The coordinate-wise mean of the n - f values nearest the trimmed mean."""

    bound = "n > 2f"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        centre = engine.rank_mean(rows, self.f, rows.count - self.f).value
        return Aggregate(*engine.mean_around(rows, centre, rows.count - self.f))


def phocas(updates: PyTree, *, f: int, present: Mask = None) -> PyTree:
    """In each coordinate, the mean of the n - f values nearest the trimmed mean (Xie et al. 2018).

    >>> phocas(jnp.array([1.0, 2.0, 3.0, 6.0, 50.0]), f=1)
    Array(3., dtype=float32)
    """
    return Phocas(f)(updates, present=present)


def _vote(tile: Array) -> Array:
    return jnp.sign(engine.matmul(jnp.ones(len(tile), tile.dtype), jnp.sign(engine.nan_as_inf(tile))))


def _winning_votes(tile: Array, result: Array) -> Array:
    won = jnp.sign(engine.nan_as_inf(tile)) * result[None] > 0
    return engine.matmul(won.astype(tile.dtype), engine.safe_divide(1.0, engine.count_rows(won, tile.dtype)))


class SignMajority(Aggregator, name="sign_majority"):
    """The sign of the sum of signs."""

    promise = "bounded"
    moves_with_data = False

    def largest_norm(self, honest_norm: float, d: int) -> float:
        return math.sqrt(d)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        rows = rows.absent_as_zero()
        result = engine.map_columns(_vote, rows)
        return Aggregate(result, engine.sum_columns(_winning_votes, rows, result))


def sign_majority(updates: PyTree, *, present: Mask = None) -> PyTree:
    """In each coordinate, the sign of the sum of signs (Bernstein et al. 2019). Time O(nd).

    >>> sign_majority(jnp.array([0.1, 0.2, -1e9]))
    Array(1., dtype=float32)
    """
    return SignMajority()(updates, present=present)


class Condense(Aggregator, name="condense"):
    """Each coordinate is the median with probability p, else the receiver's own value."""

    needs = ("key",)
    takes = ("trusted",)

    p: Real = 0.9
    index: int = 0

    def check(self) -> None:
        check_real(self.name, "p", self.p, above=0, most=1)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        index = engine.trusted_position(rows, context, self.index)
        from_median = jax.random.bernoulli(context.key, self.p, (rows.d,))
        centre = engine.coordinate_median(rows, counted=from_median.astype(rows.dtype))
        own = jnp.mean((~from_median).astype(rows.dtype))
        # Fused with both passes, the choice takes a GPU's compiler a minute on a tree of many leaves.
        chosen, median, trusted = jax.lax.optimization_barrier(
            (from_median, centre.value, engine.row(rows, index))
        )
        return Aggregate(jnp.where(chosen, median, trusted), centre.weights.at[index].add(own))


def condense(
    updates: PyTree,
    *,
    key: Array,
    p: Real = 0.9,
    index: int = 0,
    present: Mask = None,
    trusted: Array | None = None,
) -> PyTree:
    """Each coordinate is the median with probability `p`, and else that of the trusted row `index`.

    `trusted` is as in `monna`.

    >>> condense(jnp.array([1.0, 2.0, 9.0]), key=jax.random.key(0), p=1.0)
    Array(2., dtype=float32)
    """
    return Condense(p, index)(updates, key=key, present=present, trusted=trusted)
