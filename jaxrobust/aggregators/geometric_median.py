"""The geometric median, by Weiszfeld's iteration on the Gram matrix."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.components.checks import check_choice, check_count, check_real
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, average
from jaxrobust.core.engines.geometry import gram, measured, row_norms, squared_distances
from jaxrobust.core.engines.selection import kth_lowest, normalised
from jaxrobust.core.numerics import matmul, safe_divide, safe_sqrt
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows

Start = Literal["robust", "zero"]

_RELATIVE_SMOOTHING = 1e-6


class _StartAndMethod(str):
    """`init` names both this rule's start and every stage's method, so the string also answers the call."""

    def __call__(self, updates: PyTree) -> PyTree:
        return Aggregator().init(updates)


class GeometricMedian(Aggregator, name="geometric_median"):
    """The point with the least sum of distances to the rows."""

    iterations: int = 64
    smoothing: Real | None = None
    init: Start = "robust"  # type: ignore[assignment]

    def check(self) -> None:
        check_count(self.name, "iterations", self.iterations, least=1)
        check_real(self.name, "smoothing", self.smoothing, least=0, below=jnp.inf)
        check_choice(self.name, "init", self.init, ("robust", "zero"))
        self._set("init", _StartAndMethod(self.init))

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        rows = measured(rows)
        products, valid = gram(rows)
        majority = jnp.sum(valid) // 2 + 1
        radii = kth_lowest(
            squared_distances(rows), majority
        )  # squared, of the ball around each that holds one
        typical = kth_lowest(radii, majority)
        smoothing = _RELATIVE_SMOOTHING * jnp.sqrt(typical) if self.smoothing is None else self.smoothing
        smoothing = jnp.maximum(smoothing, jnp.finfo(rows.dtype).tiny ** 0.45)

        def reweigh(distances: Array) -> Array:
            distances = jnp.where(valid, jnp.where(distances > smoothing, distances, smoothing), jnp.inf)
            return normalised(safe_divide(lax.stop_gradient(jnp.min(distances)), distances))

        def weiszfeld_step(_: Array, weights: Array) -> Array:
            pull = matmul(products, weights)
            return reweigh(safe_sqrt(jnp.diagonal(products) - pull + (matmul(weights, pull) - pull)))

        if self.init == "zero":
            weights, steps = reweigh(row_norms(rows)), self.iterations - 1
        else:
            weights, steps = normalised((valid & (radii <= typical)).astype(rows.dtype)), self.iterations
        return average(rows, lax.fori_loop(0, steps, weiszfeld_step, weights))


def geometric_median(
    updates: PyTree, *, iterations: int = 64, smoothing: Real | None = None, init: Start = "robust"
) -> PyTree:
    """Repeats z = sum w_i x_i / sum w_i with w_i = 1 / max(`smoothing`, |z - x_i|) (Pillutla et al. 2022).

    By default it starts from the mean of the more central half of the rows, and `smoothing` is a millionth of
    their spread, so it moves and scales with the data. `init="zero"` is ByzFL's start.
    Time O(n^2 d + iterations n^2): an iteration does not read the data.

    >>> round(float(geometric_median(jnp.array([1.0, 2.0, 3.0, 4.0, 1e20]))))
    2
    """
    return GeometricMedian(iterations, smoothing, init)(updates)
