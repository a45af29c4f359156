"""SCAFFOLD: FedAvg whose local steps are corrected for the drift between clients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.aggregators import Mean, Median
from jaxrobust.core.components.population import select_clients, store_clients, where_rows
from jaxrobust.core.components.results import Info
from jaxrobust.core.components.stages import as_rule
from jaxrobust.core.numerics import safe_divide
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.federated.clients import client_ids
from jaxrobust.federated.optimizers import step_size
from jaxrobust.federated.phases import Round
from jaxrobust.federated.state import Exchange, RoundState


class Scaffold(Round):
    """A FedAvg round with the control variates of Karimireddy et al. 2020, in their option II.

    Client i adds c - c_i to the gradient of each of its J_i steps of rate lr, and sends x_i = X - G. Its control
    then becomes c_i - c - x_i / (J_i lr), which the server can work out too, so an attacker has no second message.
    c is the `control_rule` of all clients' c_i: by default their mean if the round's rule is the plain mean, which
    is the paper's algorithm, and otherwise their median. A client that has forged a row no longer corrects its steps.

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

    def __init__(self, round_: Round, *, control_rule: Any = None) -> None:
        super().__init__(round_._setup)
        if self._setup.client_optimizer is None or self._setup.momentum is not None:
            raise ValueError(
                "SCAFFOLD corrects local steps of plain SGD; pass client_optimizer=optax.sgd(lr), and no momentum"
            )
        # Adding up a robust rule's changes, as the paper does with the mean's, would let c drift off the c_i for good.
        usual = Mean() if isinstance(self._setup.rule, Mean) else Median()
        self._control_rule = usual if control_rule is None else as_rule(control_rule)

    def init(
        self, params: PyTree, batches: PyTree, *, model_state: PyTree = None, population: int | None = None
    ) -> RoundState:
        state = super().init(params, batches, model_state=model_state, population=population)
        layout = Layout.of_update(state.params).widened()
        population = population or len(jax.tree.leaves(batches)[0])
        controls = {"control": layout.zeros(), "client_controls": layout.zeros(population)}
        forgers = jnp.zeros(population, bool)
        return state._replace(optimizer={"server": state.optimizer, "forgers": forgers, **controls})

    def begin(self, state: RoundState, batches: PyTree, *, key: Array, **keywords: Any) -> Exchange:
        exchange, memory = super().begin(state, batches, key=key, **keywords), state.optimizer
        own, has_forged = select_clients(
            (memory["client_controls"], memory["forgers"]), client_ids(exchange), exchange.size
        )
        # A forger's c_i follows its forgeries, so to correct by it would undo them.
        corrections = jax.tree.map(lambda c, c_i: c[None] - c_i, memory["control"], own)
        corrections = where_rows(has_forged, jax.tree.map(jnp.zeros_like, corrections), corrections)
        return exchange._replace(state=state._replace(optimizer=memory["server"]), corrections=corrections)

    def finish(self, exchange: Exchange) -> tuple[RoundState, Info]:
        state, metrics = super().finish(exchange)
        before, ids = exchange.before.optimizer, client_ids(exchange)
        client_controls = store_clients(before["client_controls"], ids, self._next_controls(exchange))
        memory = {
            "server": state.optimizer,
            "forgers": jnp.asarray(before["forgers"]).at[ids].max(metrics["attackers"]),
            "control": self._control_rule(client_controls, key=jax.random.fold_in(exchange.keys.rule, 0xC0)),
            "client_controls": client_controls,
        }
        return state._replace(optimizer=memory), metrics

    def _next_controls(self, exchange: Exchange) -> PyTree:
        """The c_i of the round's clients."""
        n, before, rate = exchange.size, exchange.before.optimizer, self._client_rate(exchange.before)
        most = jax.tree.leaves(exchange.batches)[0].shape[1]
        steps = jnp.full(n, most) if exchange.steps is None else exchange.steps
        factors = safe_divide(1.0, steps.astype(float) * rate)

        def moved(c_i: Array, c: Array, x_i: Array) -> Array:
            new = c_i - c[None] - x_i.astype(c.dtype) * factors.astype(c.dtype).reshape(-1, *[1] * c.ndim)
            # One batch that is not finite must not spoil a client for the rest of the run.
            return jnp.where(jnp.isfinite(new), new, c_i)

        own = select_clients(before["client_controls"], client_ids(exchange), n)
        present = jnp.ones(n, bool) if exchange.present is None else jnp.asarray(exchange.present)
        counts = present & (rate != 0) & ~jnp.asarray(exchange.metrics.get("skipped", False))
        return where_rows(counts, jax.tree.map(moved, own, before["control"], exchange.updates), own)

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
