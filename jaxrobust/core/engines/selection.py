"""Choosing rows by score: exactly, or softly at a temperature."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core import kernels
from jaxrobust.core.numerics import nan_as_inf, safe_divide
from jaxrobust.core.stack.layout import Real

_SATURATED = 40.0  # a sigmoid is 0 or 1 beyond it


def kth_lowest(scores: Array, k: int | Array) -> Array:
    """The `k`-th lowest score along the last axis, counted from 1. It has no derivative."""
    return kernels.kth_lowest(lax.stop_gradient(scores), k)


def median_of(scores: Array, count: int | Array) -> Array:
    """The median of the `count` lowest scores, such as the norms of the rows that are present."""
    ascending = jnp.sort(scores)
    return ascending[(count - 1) // 2] / 2 + ascending[count // 2] / 2


def _soft_lowest(scores: Array, k: int | Array, edge: Array, temperature: Array) -> Array:
    """Sigmoids of the scores, around the threshold at which they sum to `k`."""
    finite = jnp.isfinite(scores)
    scores = jnp.where(finite, scores, 0)
    at_edge = finite & (scores == edge)
    # The mean of the tied scores is the edge again, with its derivative.
    edge = jnp.sum(
        jnp.where(at_edge, scores, 0) / jnp.maximum(at_edge.sum(-1, keepdims=True), 1).astype(scores.dtype),
        -1,
        keepdims=True,
    )
    width = temperature * jnp.abs(edge)
    gaps = jnp.clip(edge - scores, -4 * _SATURATED * width, 4 * _SATURATED * width)
    logits = jnp.where(width > 0, safe_divide(gaps, width), 4 * _SATURATED * jnp.sign(edge - scores))

    def chosen(logits: Array, shift: Array) -> Array:
        return jnp.where(finite, jax.nn.sigmoid(logits + shift), 0)

    def halve(step: Array, shift: Array) -> Array:
        excess = jnp.sum(chosen(lax.stop_gradient(logits), shift), -1, keepdims=True) - jnp.asarray(
            k, scores.dtype
        )
        return shift - jnp.sign(excess) * _SATURATED * 0.5 ** step.astype(shift.dtype)

    shift = lax.fori_loop(
        1, jnp.finfo(scores.dtype).nmant + 4, halve, lax.stop_gradient(jnp.zeros_like(edge))
    )
    # The implicit derivative of the threshold keeps the sum at k.
    soft = lax.stop_gradient(chosen(logits, shift))
    slopes = soft * (1 - soft)
    slopes = safe_divide(slopes, jnp.sum(slopes, -1, keepdims=True))
    return chosen(logits, shift - jnp.sum(slopes * (logits - lax.stop_gradient(logits)), -1, keepdims=True))


def lowest(scores: Array, k: int | Array, temperature: Array | None = None) -> Array:
    """1 for the `k` lowest scores along the last axis and 0 for the rest.

    Ties go to the lowest index, and an infinite or NaN score is never chosen. With a temperature, which is
    relative to the `k`-th score, the ones and zeros become smooth and still sum to `k`.
    """
    scores = nan_as_inf(scores)
    edge = kth_lowest(scores, k)[..., None]
    if temperature is not None:
        return _soft_lowest(scores, k, edge, temperature)
    below, tied = scores < edge, scores == edge
    chosen = below | (tied & (jnp.cumsum(tied, axis=-1) <= k - jnp.sum(below, axis=-1, keepdims=True)))
    return (chosen & (scores < jnp.inf)).astype(scores.dtype)


def _raised(terms: Array, valid: Array, power: Real) -> Array:
    """terms^power, up to a common factor that keeps it from overflowing or vanishing."""
    largest = jnp.where(valid, jnp.max(terms, axis=1), jnp.inf)
    typical = kth_lowest(largest, jnp.sum(valid) // 2 + 1)
    scale = jnp.ldexp(jnp.ones_like(typical), -jnp.frexp(typical)[1])  # a power of two leaves ties exact
    power = jnp.asarray(power, terms.dtype)
    ceiling = (jnp.finfo(terms.dtype).max ** 0.5) ** jnp.minimum(1 / lax.stop_gradient(power), 1.99)
    base = jnp.minimum(terms * scale, ceiling)
    return jnp.where(base > 0, jnp.where(base > 0, base, 1) ** power, 0)


def sum_where(distances: Array, counted: Array, *, power: Real | None = None) -> Array:
    """Each row's sum of the `counted` distances. It never overflows, and is infinite only for a row of NaN.

    With `power` it is the sum of their powers, up to a factor that all rows share.
    """
    valid, terms = ~jnp.isnan(distances[:, 0]), jnp.where(counted, distances, 0)
    sums = jnp.sum(terms if power is None else _raised(terms, valid, power), axis=1)
    return jnp.where(valid, jnp.minimum(sums, jnp.finfo(sums.dtype).max), jnp.inf)


def sum_of_lowest(distances: Array, k: int | Array, *, power: Real | None = None) -> Array:
    """As `sum_where`, over the `k` lowest distances of each row."""
    return sum_where(distances, lowest(distances, k) > 0, power=power)


def normalised(weights: Array) -> Array:
    """Weights that sum to 1 along the last axis, or all zero."""
    return safe_divide(weights, jnp.sum(weights, axis=-1, keepdims=True))


def relaxed(weights: Array, scores: Array, k: int | Array, temperature: Array | None) -> Array:
    """Smooths a combinatorial choice of rows by blending in a soft choice of the `k` lowest scores."""
    if temperature is None:
        return weights
    soft = jnp.broadcast_to(normalised(lowest(scores, k, temperature)), weights.shape)
    return (weights + temperature * soft) / (1 + temperature)
