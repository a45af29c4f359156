"""A coarse-to-fine search for the strength that maximises a jagged function."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine

_FLAT = 1e-4
_FINEST = 1.005  # closer to the edge of rejection, rounding would decide which side a row falls on


def _next_strength(strengths: Array, values: Array, polishing: Array) -> Array:
    """Splits the interval that could hide the most or, when `polishing`, the wider one beside the best value.

    Damage grows about linearly with strength until the rule rejects it, so an interval could hold its inner
    end's value times the ratio of its ends. One with equal ends is a plateau, and hides nothing.
    """
    order = jnp.argsort(strengths)
    strengths, values = strengths[order], values[order]
    floor = jnp.minimum(jnp.min(jnp.where(jnp.isfinite(values), values, jnp.inf)), 0)
    gains = jnp.where(jnp.isfinite(values), values - floor, 0)
    left, right = strengths[:-1], strengths[1:]
    inner, outer = jnp.where(left > 0, gains[:-1], gains[1:]), jnp.where(left > 0, gains[1:], gains[:-1])
    ratio = jnp.maximum(right / left, left / right)
    hope = jnp.maximum(inner * ratio, outer * ratio**0.25)
    hope = jnp.where(jnp.abs(inner - outer) <= _FLAT * inner, inner / 2, hope)
    open_ = jnp.isfinite(right) & (left * right > 0) & (ratio > _FINEST)
    peak = jnp.arange(len(values)) == jnp.argmax(values)
    beside = open_ & (peak[:-1] | peak[1:])
    best = jnp.argmax(
        jnp.where(polishing & beside.any(), jnp.where(beside, ratio, -1), jnp.where(open_, hope, -1))
    )
    return left[best] * jnp.sqrt(jnp.where(open_[best], right[best] / left[best], 1))


def maximise(value_at: Callable[[Array], Array], grid: Array, evaluations: int) -> tuple[Array, Array]:
    """The best strength and its value, after trying `grid` and then refining, `evaluations` times in all."""

    def evaluate(index: Array, tried: tuple[Array, Array]) -> tuple[Array, Array]:
        strengths, values = tried
        polishing = evaluations - index <= (evaluations - len(grid)) // 4 + 1
        strength = jnp.where(index < len(grid), grid[index], _next_strength(strengths, values, polishing))
        value = value_at(strength)
        return strengths.at[index].set(strength), values.at[index].set(
            jnp.where(jnp.isnan(value), -jnp.inf, value)
        )

    untried = engine.filled_like(grid, (evaluations,), jnp.inf)
    strengths, values = lax.fori_loop(0, evaluations, evaluate, (untried, -untried))
    return strengths[jnp.argmax(values)], jnp.max(values)
