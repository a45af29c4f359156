"""Rules that treat each coordinate alone. They rank NaN as +inf, and take time O(d n log^2 n)."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components.checks import check_choice, check_index, check_real
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, check_minority
from jaxrobust.core.engines.columns import map_columns, sum_columns
from jaxrobust.core.engines.geometry import row
from jaxrobust.core.engines.order import EVEN, Even, coordinate_median, mean_around, rank_mean
from jaxrobust.core.kernels import count_rows
from jaxrobust.core.numerics import matmul, nan_as_inf, safe_divide
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows


class Median(Aggregator, name="median"):
    """The coordinate-wise median."""

    even: Even = "midpoint"

    def check(self) -> None:
        check_choice(self.name, "even", self.even, EVEN)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        return Aggregate(*coordinate_median(rows, self.even))


def median(updates: PyTree, *, even: Even = "midpoint") -> PyTree:
    """The median of each coordinate (Yin et al. 2018).

    For even n it is the `"midpoint"` of the two middle values, the `"lower"` or the `"upper"`.

    >>> median(jnp.array([1.0, 2.0, 3.0, 4.0, jnp.nan]))
    Array(3., dtype=float32)
    """
    return Median(even)(updates)


class TrimmedMean(Aggregator, name="trimmed_mean"):
    """The coordinate-wise mean without the f lowest and f highest values."""

    bound = "n > 2f"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        return Aggregate(*rank_mean(rows, self.f, rows.n - self.f))


def trimmed_mean(updates: PyTree, *, f: int) -> PyTree:
    """In each coordinate, the mean without the f lowest and the f highest values (Yin et al. 2018).

    >>> trimmed_mean(jnp.array([1.0, 2.0, 4.0, 1e20]), f=1)
    Array(3., dtype=float32)
    """
    return TrimmedMean(f)(updates)


class MeaMed(Aggregator, name="meamed"):
    """The coordinate-wise mean of the n - f values nearest the median."""

    bound = "n > 2f"

    f: int
    even: Even = "midpoint"

    def check(self) -> None:
        check_choice(self.name, "even", self.even, EVEN)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        centre = coordinate_median(rows, self.even).value
        return Aggregate(*mean_around(rows, centre, rows.n - self.f))


def meamed(updates: PyTree, *, f: int, even: Even = "midpoint") -> PyTree:
    """In each coordinate, the mean of the n - f values nearest the median (Xie et al. 2018).

    >>> meamed(jnp.array([1.0, 2.0, 3.0, 6.0, 50.0]), f=1)
    Array(3., dtype=float32)
    """
    return MeaMed(f, even)(updates)


class Phocas(Aggregator, name="phocas"):
    """The coordinate-wise mean of the n - f values nearest the trimmed mean."""

    bound = "n > 2f"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        centre = rank_mean(rows, self.f, rows.n - self.f).value
        return Aggregate(*mean_around(rows, centre, rows.n - self.f))


def phocas(updates: PyTree, *, f: int) -> PyTree:
    """In each coordinate, the mean of the n - f values nearest the trimmed mean (Xie et al. 2018).

    >>> phocas(jnp.array([1.0, 2.0, 3.0, 6.0, 50.0]), f=1)
    Array(3., dtype=float32)
    """
    return Phocas(f)(updates)


def _vote(tile: Array) -> Array:
    return jnp.sign(matmul(jnp.ones(len(tile), tile.dtype), jnp.sign(nan_as_inf(tile))))


def _winning_votes(tile: Array, result: Array) -> Array:
    won = jnp.sign(nan_as_inf(tile)) * result[None] > 0
    return matmul(won.astype(tile.dtype), safe_divide(1.0, count_rows(won, tile.dtype)))


class SignMajority(Aggregator, name="sign_majority"):
    """The sign of the sum of signs."""

    promise = "bounded"
    moves_with_data = False

    def largest_norm(self, honest_norm: float, d: int) -> float:
        return math.sqrt(d)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        result = map_columns(_vote, rows)
        return Aggregate(result, sum_columns(_winning_votes, rows, result))


def sign_majority(updates: PyTree) -> PyTree:
    """In each coordinate, the sign of the sum of signs (Bernstein et al. 2019). Time O(nd).

    >>> sign_majority(jnp.array([0.1, 0.2, -1e9]))
    Array(1., dtype=float32)
    """
    return SignMajority()(updates)


class Condense(Aggregator, name="condense"):
    """Each coordinate is the median with probability p, else the receiver's own value."""

    needs = ("key",)

    p: Real = 0.9
    index: int = 0

    def check(self) -> None:
        check_real(self.name, "p", self.p, above=0, most=1)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        index = check_index(self.name, self.index, rows.n)
        from_median = jax.random.bernoulli(context["key"], self.p, (rows.d,))
        centre = coordinate_median(rows, counted=from_median.astype(rows.dtype))
        own = jnp.mean((~from_median).astype(rows.dtype))
        return Aggregate(
            jnp.where(from_median, centre.value, row(rows, index)), centre.weights.at[index].add(own)
        )


def condense(updates: PyTree, *, key: Array, p: Real = 0.9, index: int = 0) -> PyTree:
    """Each coordinate is the median with probability `p`, and else that of the trusted row `index`.

    >>> condense(jnp.array([1.0, 2.0, 9.0]), key=jax.random.key(0), p=1.0)
    Array(2., dtype=float32)
    """
    return Condense(p, index)(updates, key=key)
