"""FLAME: keep the majority cluster of the clients' models, clip it, and add noise."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Mask, PyTree, Real, Rows, check_real


def _first_majority_component(distances: Array, rows: Rows) -> Array:
    """The first cluster of single linkage with over half of the rows."""

    def through(via: Array, linked: Array) -> Array:
        return jnp.minimum(linked, jnp.maximum(linked[:, via][:, None], linked[via][None]))

    linked = lax.fori_loop(0, len(distances), through, distances)  # the level at which two rows join
    levels = rows.where_present(engine.kth_lowest(linked, rows.count // 2 + 1), jnp.inf)
    return jnp.asarray(linked[jnp.argmin(levels)] <= jnp.min(levels))


class FLAME(Aggregator, name="flame"):
    """Keeps the majority cluster by cosine distance, clips it and adds noise."""

    needs = ("key",)
    takes = ("params",)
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
            models = models.replaced(
                jax.tree.map(lambda p, x: p[None] + x.astype(p.dtype), params, engine.to_stack(models))
            )
        norms = engine.row_norms(rows)
        admitted = _first_majority_component(engine.cosine_distances(models), rows) & jnp.isfinite(norms)
        radius = engine.median_of(norms, rows.count)
        weights = engine.normalised(admitted.astype(rows.dtype)) * engine.clip_factors(norms, radius)
        noise = self.noise_multiplier * radius * jax.random.normal(context.key, (rows.d,), rows.dtype)
        return Aggregate(engine.combine(rows, weights) + noise, weights, info={"rejected": ~admitted})


def flame(
    updates: PyTree,
    *,
    key: Array,
    noise_multiplier: Real = 0.001,
    params: PyTree = None,
    present: Mask = None,
) -> PyTree:
    """FLAME (Nguyen et al. 2022): the majority cluster of the models `params` + row, by cosine distance.

    With S the median norm of all rows, it returns the mean of that cluster clipped to S, plus noise of
    deviation `noise_multiplier` S. Time O(n^2 d + n^3).

    >>> flame(jnp.array([2.0, 2.0, -2.0]), key=jax.random.key(0), noise_multiplier=0.0)
    Array(2., dtype=float32)
    """
    return FLAME(noise_multiplier)(updates, key=key, params=params, present=present)
