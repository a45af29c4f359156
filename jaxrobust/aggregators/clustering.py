"""Rules that keep the largest cluster of rows, and clip it to the median norm."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.components.checks import check_real
from jaxrobust.core.components.stages import Aggregate, Aggregator, Context
from jaxrobust.core.engines.columns import sum_columns, to_stack
from jaxrobust.core.engines.geometry import combine, cosine_distances, row_norms
from jaxrobust.core.engines.sampling import spread_sample
from jaxrobust.core.engines.selection import kth_lowest, normalised
from jaxrobust.core.numerics import clip_factors, matmul, safe_divide
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows

_MEAN_SHIFT_STEPS = 300


def _median(norms: Array) -> Array:
    ascending = jnp.sort(norms)
    return ascending[(len(norms) - 1) // 2] / 2 + ascending[len(norms) // 2] / 2


def _clipped_mean(rows: Rows, kept: Array, norms: Array) -> Aggregate:
    weights = normalised(kept.astype(rows.dtype)) * clip_factors(norms, _median(norms))
    return Aggregate(combine(rows, weights), weights)


def _sign_counts(tile: Array, sample: Array) -> Array:
    return jnp.stack([matmul(sign.astype(tile.dtype), sample) for sign in (tile > 0, tile == 0, tile < 0)], 1)


def _largest_mean_shift_cluster(points: Array, valid: Array) -> Array:
    """Flat-kernel mean shift from every point. The bandwidth is the mean distance to the n/2-th nearest."""

    def distances(centres: Array, others: Array) -> Array:
        gaps = jnp.sqrt(sum((a[:, None] - b[None]) ** 2 for a, b in zip(centres.T, others.T, strict=True)))
        return jnp.where(valid[:, None] & valid[None], gaps, jnp.inf)

    reach = kth_lowest(distances(points, points), jnp.maximum(jnp.sum(valid) // 2, 1))
    bandwidth = jnp.sum(jnp.where(valid, reach, 0) * normalised(valid.astype(points.dtype)))
    bandwidth += 16 * jnp.finfo(points.dtype).eps  # the mean of equal points may round away from them

    def window(modes: Array) -> Array:
        return jnp.less_equal(distances(modes, points), bandwidth).astype(points.dtype)

    def shift(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return state[0] + 1, state[2], matmul(normalised(window(state[2])), points)

    def moving(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < _MEAN_SHIFT_STEPS) & jnp.any(state[1] != state[2])

    modes = lax.while_loop(moving, shift, (jnp.zeros((), int), points + 1, points))[2]
    # Of modes within a bandwidth of each other, the denser stays. Ties go by position, not by row order.
    order = jnp.lexsort((*modes.T[::-1], jnp.sum(window(modes), axis=1)))[::-1]
    crowded = distances(modes, modes) <= bandwidth

    def absorb(alive: Array, mode: Array) -> tuple[Array, None]:
        return jnp.where(alive[mode], (alive & ~crowded[mode]).at[mode].set(True), alive), None

    alive, _ = lax.scan(absorb, valid, order)
    to_modes = jnp.where(alive[:, None], distances(modes, points), jnp.inf)[order]
    members = (jnp.argmin(to_modes, axis=0)[None] == jnp.arange(len(points))[:, None]) & (
        to_modes <= bandwidth
    )
    return jnp.take(members, jnp.argmax(jnp.sum(members, axis=1)), axis=0)


class SignGuard(Aggregator, name="signguard"):
    """Keeps the rows of ordinary norm whose sign statistics form the largest cluster."""

    needs = ("key",)
    promise = "bounded"
    moves_with_data = False

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        norms = row_norms(rows)
        valid, typical = jnp.isfinite(norms), _median(norms)
        sample = spread_sample(context["key"], rows.d, max(1, rows.d // 10), rows.dtype)
        counts = jnp.where(valid[:, None], sum_columns(_sign_counts, lax.stop_gradient(rows), sample), 0)
        cluster = _largest_mean_shift_cluster(
            safe_divide(counts, jnp.max(counts, axis=0, keepdims=True)), valid
        )
        return _clipped_mean(rows, cluster & (norms > 0.1 * typical) & (norms < 3 * typical), norms)


def signguard(updates: PyTree, *, key: Array) -> PyTree:
    """SignGuard (Xu et al. 2022). With M the median norm, the mean of these rows clipped to M:

    those with a norm in (0.1 M, 3 M) that lie in the largest mean-shift cluster of their shares of positive,
    zero and negative values, on a random tenth of the coordinates. Zero if there are none. Time O(nd + n^2).

    >>> signguard(jnp.array([2.0, 2.0, -2.0]), key=jax.random.key(0))
    Array(2., dtype=float32)
    """
    return SignGuard()(updates, key=key)


def _first_majority_component(distances: Array) -> Array:
    """The first cluster of single linkage with over half of the rows."""

    def through(via: Array, linked: Array) -> Array:
        return jnp.minimum(linked, jnp.maximum(linked[:, via][:, None], linked[via][None]))

    linked = lax.fori_loop(0, len(distances), through, distances)  # the level at which two rows join
    levels = kth_lowest(linked, len(distances) // 2 + 1)
    return jnp.asarray(linked[jnp.argmin(levels)] <= jnp.min(levels))


class FLAME(Aggregator, name="flame"):
    """Keeps the majority cluster by cosine distance, clips it and adds noise."""

    needs = ("key",)
    promise = "bounded"
    moves_with_data = False

    noise_multiplier: Real = 0.001

    def check(self) -> None:
        check_real(self.name, "noise_multiplier", self.noise_multiplier, least=0, below=jnp.inf)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        models = lax.stop_gradient(rows)
        if context.get("params") is not None:
            wide = rows.layout.widened()
            params = wide.unflatten(lax.stop_gradient(wide.flatten(context["params"], "params")))
            models = Rows.of(jax.tree.map(lambda p, x: p[None] + x.astype(p.dtype), params, to_stack(models)))
        norms = row_norms(rows)
        admitted = _first_majority_component(cosine_distances(models)) & jnp.isfinite(norms)
        update, weights, _ = _clipped_mean(rows, admitted, norms)
        noise = (
            self.noise_multiplier * _median(norms) * jax.random.normal(context["key"], (rows.d,), rows.dtype)
        )
        return Aggregate(update + noise, weights)


def flame(updates: PyTree, *, key: Array, noise_multiplier: Real = 0.001, params: PyTree = None) -> PyTree:
    """FLAME (Nguyen et al. 2022): the majority cluster of the models `params` + row, by cosine distance.

    With S the median norm of all rows, it returns the mean of that cluster clipped to S, plus noise of
    deviation `noise_multiplier` S. Time O(n^2 d + n^3).

    >>> flame(jnp.array([2.0, 2.0, -2.0]), key=jax.random.key(0), noise_multiplier=0.0)
    Array(2., dtype=float32)
    """
    return FLAME(noise_multiplier)(updates, key=key, params=params)
