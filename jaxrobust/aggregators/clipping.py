"""Rules and pre-aggregators that bound each row's norm. A row that is not finite counts as zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import (
    Aggregate,
    Aggregator,
    Context,
    Mask,
    PreAggregator,
    PyTree,
    Real,
    Rows,
    check_real,
)


class Clip(PreAggregator, name="clip"):
    """Shortens every row to at most `radius`."""

    moves_with_data = False

    radius: Real

    def check(self) -> None:
        check_real(self.name, "radius", self.radius, above=0)

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        return rows.scaled(engine.clip_factors(engine.row_norms(rows), self.radius)), ()


def clip(updates: PyTree, *, radius: Real, present: Mask = None) -> PyTree:
    """Each row x becomes x min(1, `radius` / |x|). Time O(nd).

    >>> clip(jnp.array([1.0, -8.0, jnp.inf]), radius=2.0)
    Array([ 1., -2.,  0.], dtype=float32)
    """
    return Clip(radius)(updates, present=present)


class ARC(PreAggregator, name="arc"):
    """Clips the longest rows to the norm of the next."""

    bound = "n > 2f"
    moves_with_data = False

    f: int

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        n, norms = rows.count, engine.row_norms(rows)
        k = 2 * self.f * (n - self.f) // n
        return rows.scaled(engine.clip_factors(norms, jnp.sort(norms)[n - 1 - k])), ()


def arc(updates: PyTree, *, f: int, present: Mask = None) -> PyTree:
    """Adaptive robust clipping to the (k+1)-th largest norm, k = floor(2f(n-f)/n) (Allouah et al. 2025).

    Time O(nd).

    >>> arc(jnp.array([1.0, 2.0, 4.0, 64.0]), f=1)
    Array([1., 2., 4., 4.], dtype=float32)
    """
    return ARC(f)(updates, present=present)


class ClippedMean(Aggregator, name="clipped_mean"):
    """The mean of the clipped rows, with optional Gaussian noise."""

    takes = ("key",)
    promise = "bounded"
    moves_with_data = False

    radius: Real
    noise_std: Real = 0.0

    def check(self) -> None:
        check_real(self.name, "radius", self.radius, above=0)
        check_real(self.name, "noise_std", self.noise_std, least=0, below=jnp.inf)

    def largest_norm(self, honest_norm: float, d: int) -> float:
        return float(self.radius)

    def _check_keywords(self, keywords: dict[str, Any]) -> None:
        if "key" not in keywords and not engine.is_traced(self.noise_std) and self.noise_std != 0:
            raise ValueError(
                f"{self.name} needs key for noise_std={self.noise_std}; pass key=jax.random.key(seed)"
            )

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        weights = engine.clip_factors(engine.row_norms(rows), self.radius) / jnp.asarray(
            rows.count, rows.dtype
        )
        if context.get("key") is None:
            # A traced noise_std escapes the check above, but must not go unnoticed.
            noise = jnp.where(self.noise_std == 0, 0, jnp.asarray(jnp.nan, rows.dtype))
        else:
            noise = self.noise_std * jax.random.normal(context.key, (rows.d,), rows.dtype)
        return Aggregate(engine.combine(rows, weights) + noise, weights)


def clipped_mean(
    updates: PyTree, *, radius: Real, noise_std: Real = 0.0, key: Array | None = None, present: Mask = None
) -> PyTree:
    """The mean of the rows clipped to `radius`, plus noise of deviation `noise_std` (Sun et al. 2019).

    Time O(nd).

    >>> clipped_mean(jnp.array([1.0, 64.0]), radius=2.0)
    Array(1.5, dtype=float32)
    """
    return ClippedMean(radius, noise_std)(updates, key=key, present=present)
