"""Rules and pre-aggregators that bound each row's norm. A row that is not finite counts as zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.components.checks import check_count, check_real, is_traced
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, PreAggregator, check_minority
from jaxrobust.core.engines.geometry import combine, row_norms, squared_distances_to
from jaxrobust.core.numerics import clip_factors, safe_sqrt
from jaxrobust.core.stack.layout import Layout, PyTree, Real
from jaxrobust.core.stack.rows import Rows


class Clip(PreAggregator, name="clip"):
    """Shortens every row to at most `radius`."""

    moves_with_data = False

    radius: Real

    def check(self) -> None:
        check_real(self.name, "radius", self.radius, above=0)

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        return rows.scaled(clip_factors(row_norms(rows), self.radius)), ()


def clip(updates: PyTree, *, radius: Real) -> PyTree:
    """Each row x becomes x min(1, `radius` / |x|). Time O(nd).

    >>> clip(jnp.array([1.0, -8.0, jnp.inf]), radius=2.0)
    Array([ 1., -2.,  0.], dtype=float32)
    """
    return Clip(radius)(updates)


class ARC(PreAggregator, name="arc"):
    """Clips the longest rows to the norm of the next."""

    bound = "n > 2f"
    moves_with_data = False

    f: int

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        check_minority(self, rows.n)
        norms = row_norms(rows)
        k = 2 * self.f * (rows.n - self.f) // rows.n
        return rows.scaled(clip_factors(norms, jnp.sort(norms)[rows.n - 1 - k])), ()


def arc(updates: PyTree, *, f: int) -> PyTree:
    """Adaptive robust clipping to the (k+1)-th largest norm, k = floor(2f(n-f)/n) (Allouah et al. 2025).

    Time O(nd).

    >>> arc(jnp.array([1.0, 2.0, 4.0, 64.0]), f=1)
    Array([1., 2., 4., 4.], dtype=float32)
    """
    return ARC(f)(updates)


class ClippedMean(Aggregator, name="clipped_mean"):
    """The mean of the clipped rows, with optional Gaussian noise."""

    promise = "bounded"
    moves_with_data = False

    radius: Real
    noise_std: Real = 0.0

    def check(self) -> None:
        check_real(self.name, "radius", self.radius, above=0)
        check_real(self.name, "noise_std", self.noise_std, least=0, below=jnp.inf)

    def largest_norm(self, honest_norm: float, d: int) -> float:
        return float(self.radius)

    def _is_random(self) -> bool:
        return True

    def _check_keywords(self, context: dict[str, Any]) -> None:
        if "key" not in context and not is_traced(self.noise_std) and self.noise_std != 0:
            raise ValueError(
                f"{self.name} needs key for noise_std={self.noise_std}; pass key=jax.random.key(seed)"
            )

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        weights = clip_factors(row_norms(rows), self.radius) / rows.n
        if (
            context.get("key") is None
        ):  # a traced noise_std escapes the check above, but must not go unnoticed
            noise = jnp.where(self.noise_std == 0, 0, jnp.asarray(jnp.nan, rows.dtype))
        else:
            noise = self.noise_std * jax.random.normal(context["key"], (rows.d,), rows.dtype)
        return Aggregate(combine(rows, weights) + noise, weights)


def clipped_mean(updates: PyTree, *, radius: Real, noise_std: Real = 0.0, key: Array | None = None) -> PyTree:
    """The mean of the rows clipped to `radius`, plus noise of deviation `noise_std` (Sun et al. 2019).

    Time O(nd).

    >>> clipped_mean(jnp.array([1.0, 64.0]), radius=2.0)
    Array(1.5, dtype=float32)
    """
    return ClippedMean(radius, noise_std)(updates, key=key)


class CenteredClipping(Aggregator, name="centered_clipping"):
    """Moves from its last output towards the rows, each pulling by at most `radius`."""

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
        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            centre, weights = carry
            pulls = clip_factors(safe_sqrt(squared_distances_to(rows, centre)), self.radius) / rows.n
            kept = 1 - jnp.sum(pulls)
            return kept * centre + combine(rows, pulls), kept * weights + pulls

        start = rows.layout.flatten(context.get("center", context.state), "center")
        centre, weights = lax.fori_loop(
            0, self.iterations, step, (start + rows.zeros(rows.d), rows.zeros(rows.n))
        )
        return Aggregate(centre, weights, rows.layout.widened().unflatten(centre))


def centered_clipping(updates: PyTree, *, radius: Real, center: PyTree = None, iterations: int = 1) -> PyTree:
    """Repeats v += mean_i clip(x_i - v, `radius`), from `center` or zero (Karimireddy et al. 2021).

    The component starts from its last output instead. Time O(iterations nd).

    >>> centered_clipping(jnp.array([1.0, 1.0, 1.0, 4096.0]), radius=2.0)
    Array(1.25, dtype=float32)
    """
    return CenteredClipping(radius, iterations)(updates, center=center)
