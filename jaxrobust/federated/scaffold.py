"""SCAFFOLD: FedAvg whose local steps are corrected for the drift between clients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components.population import select_clients, store_clients, where_rows, where_tree
from jaxrobust.core.components.results import Info
from jaxrobust.core.numerics import safe_divide
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.federated.clients import client_ids
from jaxrobust.federated.optimizers import step_size
from jaxrobust.federated.phases import Round
from jaxrobust.federated.state import Exchange, RoundState


class Scaffold(Round):
    """A FedAvg round with the control variates of Karimireddy et al. 2020, in their option II.

    Client i adds c - c_i to the gradient of each of its J_i steps of rate lr, sends x_i = X - G, and sets
    c_i -= c + x_i / (J_i lr). It sends no second message, which would be a second way in for an attacker: the server
    passes the x_i / J_i through its own rule, and moves c by that change times the share of all clients that
    answered. Under the mean, c is then the mean of all the c_i. A client that sent a forged row keeps its c_i.

    `state.optimizer` holds c as `"control"`, a row for each c_i as `"client_controls"`, and the server's optimiser.

    >>> import optax
    >>> from jaxrobust import aggregators, federated
    >>> fedavg = federated.make_round(
    ...     lambda w, x: (w - x) ** 2 / 2, optax.sgd(1.0), rule=aggregators.Mean(), client_optimizer=optax.sgd(0.5)
    ... )
    >>> round_, batches = Scaffold(fedavg), jnp.array([[1.0], [3.0]])
    >>> state, _ = round_.step(round_.init(0.0, batches), batches, key=jax.random.key(0))
    >>> state.optimizer["client_controls"].tolist()
    [-1.0, -3.0]
    """

    def __init__(self, round_: Round) -> None:
        super().__init__(round_._setup)
        if self._setup.client_optimizer is None or self._setup.momentum is not None:
            raise ValueError(
                "SCAFFOLD corrects local steps of plain SGD; pass client_optimizer=optax.sgd(lr), and no momentum"
            )

    def init(
        self, params: PyTree, batches: PyTree, *, model_state: PyTree = None, population: int | None = None
    ) -> RoundState:
        state = super().init(params, batches, model_state=model_state, population=population)
        layout = Layout.of_update(state.params).widened()
        controls = {
            "control": layout.zeros(),
            "client_controls": layout.zeros(population or len(jax.tree.leaves(batches)[0])),
        }
        return state._replace(optimizer={"server": state.optimizer, **controls})

    def begin(self, state: RoundState, batches: PyTree, *, key: Array, **keywords: Any) -> Exchange:
        exchange = super().begin(state, batches, key=key, **keywords)
        own = select_clients(state.optimizer["client_controls"], client_ids(exchange), exchange.size)
        corrections = jax.tree.map(lambda c, c_i: c[None] - c_i, state.optimizer["control"], own)
        return exchange._replace(
            state=state._replace(optimizer=state.optimizer["server"]), corrections=corrections
        )

    def finish(self, exchange: Exchange) -> tuple[RoundState, Info]:
        state, metrics = super().finish(exchange)
        before = {name: exchange.before.optimizer[name] for name in ("control", "client_controls")}
        controls = self._next_controls(exchange, **before)
        return state._replace(optimizer={"server": state.optimizer, **controls}), metrics

    def _next_controls(self, exchange: Exchange, control: PyTree, client_controls: PyTree) -> PyTree:
        n, ids, rate = exchange.size, client_ids(exchange), self._client_rate(exchange.before)
        is_idle = (rate == 0) | exchange.metrics.get("skipped", False)
        most = jax.tree.leaves(exchange.batches)[0].shape[1]
        steps = jnp.full(n, most) if exchange.steps is None else exchange.steps
        present = jnp.ones(n, bool) if exchange.present is None else jnp.asarray(exchange.present)

        # -x_i / (J_i lr) is the mean of a client's corrected gradients.
        gradients = _scaled_rows(exchange.updates, safe_divide(-1.0, steps.astype(float) * rate))
        own = select_clients(client_controls, ids, n)
        moved = jax.tree.map(lambda c_i, c, g: c_i - c[None] + g.astype(c.dtype), own, control, gradients)
        # One batch that is not finite must not spoil a client for the rest of the run.
        moved = jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(new), new, old), moved, own)
        moved = where_rows(present & ~exchange.metrics["attackers"] & ~is_idle, moved, own)

        usual, update = self._even_update(exchange, steps, present)
        share = jnp.mean(present, dtype=float) * n / Layout.of(client_controls)[1]

        def next_control(c: Array, x: Array) -> Array:
            gradient = x.astype(c.dtype) * safe_divide(-1.0, usual * rate).astype(c.dtype)
            return c + share.astype(c.dtype) * (gradient - c)

        return {
            "control": where_tree(is_idle, control, jax.tree.map(next_control, control, update)),
            "client_controls": store_clients(client_controls, ids, moved),
        }

    def _even_update(self, exchange: Exchange, steps: Array, present: Array) -> tuple[Array, PyTree]:
        """A usual number of steps, and the rule's update had every client taken those and weighed the same."""
        # At the size of real updates, since a rule may have a radius.
        usual = jnp.mean(steps.astype(float), where=present)
        if exchange.steps is None and exchange.context.get("weights") is None:
            return usual, exchange.update
        even = exchange._replace(
            updates=_scaled_rows(exchange.updates, usual / steps.astype(float)),
            state=exchange.state._replace(rule=exchange.before.rule),
        )
        if exchange.context.get("weights") is not None:
            even = even._replace(context=exchange.context | {"weights": jnp.ones(exchange.size)})
        return usual, self.aggregate(even).update

    def _client_rate(self, state: RoundState) -> Array:
        assert self._setup.client_optimizer is not None
        optimizer, origin = self._setup.client_optimizer(state.round), jnp.zeros(2)
        memory = optimizer.init(origin)
        if any(jnp.shape(leaf) == origin.shape for leaf in jax.tree.leaves(memory)):
            raise ValueError(
                "SCAFFOLD reads a client's gradients from its delta, which holds only for plain SGD; "
                "use a client optimiser without momentum or other memory"
            )
        # A small gradient, which passes any clipping.
        return step_size(optimizer, memory, origin, gradient=2.0**-40)

    def _population(self, state: RoundState) -> int | None:
        return Layout.of(state.optimizer["client_controls"])[1]


def _scaled_rows(stack: PyTree, factors: Array) -> PyTree:
    return jax.tree.map(
        lambda leaf: leaf * factors.astype(leaf.dtype).reshape(-1, *[1] * (leaf.ndim - 1)), stack
    )
