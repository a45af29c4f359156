"""Stages that remember what each client sent. A row that is not finite never enters their state."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import (
    Aggregate,
    Aggregator,
    Context,
    Layout,
    PreAggregator,
    PyTree,
    Real,
    Rows,
    check_real,
)


def _accumulate(rows: Rows, context: Context, keep: Real, add: Real) -> tuple[PyTree, Array, PyTree]:
    """Returns keep * memory + add * row for this step's clients, which of those are valid, and the next state."""
    before = context.client_state

    def blend(old: Array, new: Array) -> Array:
        return jnp.asarray(keep, old.dtype) * old + jnp.asarray(add, old.dtype) * new.astype(old.dtype)

    sent = engine.to_stack(rows)
    valid = jnp.isfinite(engine.row_norms(rows))
    after = jax.tree.map(blend, before, engine.where_rows(valid, sent, jax.tree.map(jnp.zeros_like, sent)))
    valid &= jnp.isfinite(engine.row_norms(Rows.of(after)))
    after = engine.where_rows(valid, after, before)
    return after, valid, context.updated(after)


class Momentum(PreAggregator, name="momentum"):
    """Each client's momentum m = beta m + (1 - beta) x, kept by the server.

    It makes sparsified rows dense again before a coordinate-wise rule. A row that is not finite passes on as
    it is, for the rule to reject. Memory: one row for each client.

    >>> Momentum(beta=0.75)(jnp.array([4.0, 8.0]))
    Array([1., 2.], dtype=float32)
    """

    per_client = True
    moves_with_data = False

    beta: Real = 0.9

    def check(self) -> None:
        check_real(self.name, "beta", self.beta, least=0, below=1)

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        return layout.widened().zeros(n)

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        momenta, valid, state = _accumulate(rows, context, self.beta, 1 - self.beta)
        return rows.replaced(engine.where_rows(valid, momenta, engine.to_stack(rows))), state


def _foolsgold_weights(cosines: Array, valid: Array) -> Array:
    others = valid[:, None] & valid[None] & ~jnp.eye(len(valid), dtype=bool)
    cosines = jnp.where(others, cosines, 0)
    closest = jnp.max(cosines, axis=1)
    pardoned = closest[:, None] < closest[None]
    cosines *= jnp.where(pardoned, engine.safe_divide(closest[:, None], closest[None]), 1)
    trust = jnp.where(valid, jnp.clip(1 - jnp.max(cosines, axis=1), 0, 1), 0)
    trust = jnp.minimum(engine.safe_divide(trust, jnp.max(trust)), 0.99)
    trust = jnp.maximum(trust, 0.01)  # the weight is zero long before this, and the logit stays finite
    return jnp.clip(jnp.log(trust / (1 - trust)) + 0.5, 0, 1)


class FoolsGold(Aggregator, name="foolsgold"):
    """Weighs down clients whose summed updates point the same way (Fung et al. 2020).

    It aims at sybils, and a lone attacker passes. The weights sum to 1; `normalize=False` leaves each in [0, 1],
    as the authors do. The result is zero if no client is trusted. Time O(n^2 d), and one row of memory for
    each client.

    >>> FoolsGold()(jnp.array([[1.0, 0.0], [0.0, 5.0], [0.0, 5.0]]))
    Array([1., 0.], dtype=float32)
    """

    promise = "finite"
    moves_with_data = False
    per_client = True

    normalize: bool = True

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        return layout.widened().zeros(n)

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        histories, valid, state = _accumulate(rows, context, 1.0, 1.0)
        weights = _foolsgold_weights(1 - engine.cosine_distances(Rows.of(histories, rows.present)), valid)
        update = engine.combine(rows, engine.normalised(weights) if self.normalize else weights)
        return Aggregate(update, weights, state, {"rejected": weights == 0})
