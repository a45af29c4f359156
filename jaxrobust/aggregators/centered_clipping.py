"""Centered clipping: from the last output, a step towards each row of at most a radius."""

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.engine import (
    Aggregate,
    Aggregator,
    Context,
    Layout,
    Mask,
    PyTree,
    Real,
    Rows,
    check_count,
    check_real,
)


class CenteredClipping(Aggregator, name="centered_clipping"):
    """Moves from its last output towards the rows, each pulling by at most `radius`."""

    takes = ("center",)
    promise = "bounded"
    moves_with_data = False

    radius: Real
    iterations: int = 1

    def check(self) -> None:
        check_real(self.name, "radius", self.radius, above=0)
        check_count(self.name, "iterations", self.iterations, least=1)

    def largest_norm(self, honest_norm: float, d: int) -> float:
        return float(self.radius) * self.iterations

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        return layout.widened().zeros()

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        n = jnp.asarray(rows.count, rows.dtype)

        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # v <- v + (1/n) sum_i (x_i - v) min(1, tau / |x_i - v|)
            v, weights = carry
            distances = engine.safe_sqrt(engine.squared_distances_to(rows, v))
            c = engine.clip_factors(distances, self.radius) / n
            keep = 1 - jnp.sum(c)
            v = keep * v + engine.combine(rows, c)
            return v, keep * weights + c  # each row's share of v, which is only reported

        v0 = rows.layout.flatten(context.get("center", context.state), "center")
        v, weights = lax.fori_loop(0, self.iterations, step, (v0 + rows.zeros(rows.d), rows.zeros(len(rows))))
        return Aggregate(v, weights, state=rows.layout.widened().unflatten(v))


def centered_clipping(
    updates: PyTree, *, radius: Real, center: PyTree = None, iterations: int = 1, present: Mask = None
) -> PyTree:
    """Repeats v += mean_i clip(x_i - v, `radius`), from `center` or zero (Karimireddy et al. 2021).

    `radius` is the paper's tau, and the clients' momentum is a stage of its own. `CenteredClipping` starts from its
    last output instead. Time O(iterations nd).

    >>> centered_clipping(jnp.array([1.0, 1.0, 1.0, 4096.0]), radius=2.0)
    Array(1.25, dtype=float32)
    """
    return CenteredClipping(radius, iterations)(updates, center=center, present=present)
