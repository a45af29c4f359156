"""Choosing rows by score: exactly, or softly at a temperature."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core import kernels
from jaxrobust.core.numerics import nan_as_inf, safe_divide

_SATURATED = 40.0  # a sigmoid is 0 or 1 beyond it


def kth_lowest(scores: Array, k: int | Array) -> Array:
    """The `k`-th lowest score along the last axis, counted from 1. It has no derivative."""
    return kernels.kth_lowest(lax.stop_gradient(scores), k)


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
        excess = jnp.sum(chosen(lax.stop_gradient(logits), shift), -1, keepdims=True) - k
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


def normalised(weights: Array) -> Array:
    """Weights that sum to 1 along the last axis, or all zero."""
    return safe_divide(weights, jnp.sum(weights, axis=-1, keepdims=True))


def relaxed(weights: Array, scores: Array, k: int, temperature: Array | None) -> Array:
    """Smooths a combinatorial choice of rows by blending in a soft choice of the `k` lowest scores."""
    if temperature is None:
        return weights
    soft = jnp.broadcast_to(normalised(lowest(scores, k, temperature)), weights.shape)
    return (weights + temperature * soft) / (1 + temperature)
