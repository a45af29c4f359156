"""One round as a pure function: clients, momentum, sparsifier, attack, rule and the server's step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from jaxrobust.aggregators import Median
from jaxrobust.attacks import TrainingAttack
from jaxrobust.core.components.attack import Attack, as_attack
from jaxrobust.core.components.checks import check_choice, check_count, check_real, is_traced
from jaxrobust.core.components.component import Component, call_naming
from jaxrobust.core.components.population import check_client_ids
from jaxrobust.core.components.stages import as_rule, as_sparsifier, plain_callable
from jaxrobust.core.stack.layout import Layout, PyTree, Real, outline
from jaxrobust.federated.placement import check_mesh
from jaxrobust.federated.senders import make_client, send
from jaxrobust.federated.server import apply_update, next_model_state
from jaxrobust.federated.state import Inputs, Knowledge, RoundState, Setup


def _count_clients(batches: PyTree) -> int:
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batches)}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(f"batches must share one leading client axis, got leading sizes {sorted(sizes)}")
    return sizes.pop()[0]


class Round:
    """What `make_round` returns. `init` and `step` are pure: jit, scan, vmap or differentiate them."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def init(
        self, params: PyTree, batches: PyTree, *, model_state: PyTree = None, population: int | None = None
    ) -> RoundState:
        """The state before the first round. Pass `population` if steps will be given `client_ids`."""
        setup, n = self._setup, _count_clients(batches)
        population = n if population is None else check_count("a round", "population", population, least=n)
        params, model_state = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), (params, model_state)
        )
        layout = Layout.of_update(params)
        attack, f = self._attack(params, n)
        if isinstance(attack, Attack):
            attack_state = attack.initial_state(layout, f if setup.knowledge == "own" else n - f)
        else:
            attack_state = None if attack is None else layout.zeros()
        return RoundState(
            params,
            model_state,
            setup.server_optimizer.init(params),
            None if setup.momentum is None else layout.widened().zeros(population),
            None if setup.sparsifier is None else setup.sparsifier.initial_state(layout, population),
            attack_state,
            setup.rule.initial_state(layout, population),
            jnp.zeros((), jnp.int32),
        )

    def step(
        self,
        state: RoundState,
        batches: PyTree,
        *,
        key: Array,
        client_ids: Array | None = None,
        weights: Array | None = None,
        root_batch: PyTree = None,
    ) -> tuple[RoundState, dict[str, Array]]:
        """Runs one round on a stack of batches, one for each client; the last `attack.f` are the attackers.

        `client_ids` says who they are in the population. `weights` are their example counts, which only the
        plain means use. `root_batch` is the server's own, for FLTrust. The metrics are the honest clients' mean
        `loss`, each row's share of the update as `weights`, and the attackers' as `byzantine_weight`.
        """
        n = _count_clients(batches)
        attack, f = self._attack(state.params, n)
        client_key, sparsifier_key, attack_key, rule_key, root_key, state_key = jax.random.split(key, 6)
        if client_ids is not None:
            check_client_ids(client_ids, self._population(state))
            client_ids = jnp.asarray(client_ids)
        elif self._population(state) not in (None, n):
            raise ValueError(
                f"the state is for {self._population(state)} clients and this round has {n}; pass client_ids"
            )
        weights = None if weights is None else jnp.asarray(weights)
        context = {"client_ids": client_ids, "weights": weights, "params": state.params}
        if root_batch is not None:
            server = make_client(self._setup, (state.params, state.model_state), root_batch, root_key)
            context["server_update"] = server.update(root_batch)
        inputs = Inputs(
            state, batches, jax.random.split(client_key, n), client_ids, sparsifier_key, attack_key, context
        )

        updates, state, trained = send(self._setup, attack, inputs)
        update, rule_state, info = self._setup.rule._step(updates, state.rule, rule_key, context)
        state = apply_update(self._setup, state, update)._replace(
            rule=rule_state,
            model_state=next_model_state(self._setup, inputs, trained.model_state, state_key),
            round=state.round + 1,
        )
        shares = info["weights"]
        return state, {
            "loss": jnp.mean(trained.loss[: n - f]),
            "weights": shares,
            "byzantine_weight": jnp.sum(shares[n - f :]),
        }

    def _attack(self, params: PyTree, n: int) -> tuple[Attack | TrainingAttack | None, int]:
        """The attack as a component, and its number of attackers."""
        attack = self._setup.attack
        if attack is None:
            return None, 0
        if not isinstance(attack, Component):

            def forge(honest: PyTree, key: Array) -> PyTree:
                return call_naming(attack, honest, key=key, n=n, against=self._setup.rule, params=params)

            forged = jax.eval_shape(lambda honest: forge(honest, jax.random.key(0)), outline(params, n))
            attack = as_attack(attack, Layout.of(forged)[1])
        if attack.f >= n:
            raise ValueError(
                f"the attack has f={attack.f}, but batches holds {n} clients; include the attackers' own"
            )
        return attack, attack.f

    def _population(self, state: RoundState) -> int | None:
        if state.momentum is not None:
            return len(jax.tree.leaves(state.momentum)[0])
        sizes = [
            self._setup.rule._population(state.rule),
            self._setup.sparsifier and self._setup.sparsifier._population(state.sparsifier),
        ]
        return next((size for size in sizes if size), None)


def make_round(
    loss_fn: Callable[..., Any],
    server_optimizer: optax.GradientTransformation,
    *,
    rule: Any,
    attack: Any = None,
    sparsifier: Any = None,
    client_optimizer: optax.GradientTransformation | None = None,
    momentum: Real = 0.0,
    knowledge: Knowledge = "full",
    active: Callable[[Array], Any] | None = None,
    state_rule: Any = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Round:
    """A round of training for `loss_fn(params, batch)`, with any pytree of parameters.

    Args:
        loss_fn: Gets `key=` if it names it. With model state it names `model_state`, and returns the next
            one beside the loss.
        server_optimizer: Receives the aggregated gradient or, under FedAvg, the negated aggregated delta.
        rule: A rule, a chain or a plain callable. Its `f` need not be the attack's.
        attack: An update attack, an attack by training, or a plain callable `honest stack -> forged stack`.
        sparsifier: What every client's update passes, the attackers' too.
        client_optimizer: Turns FedSGD into FedAvg. Batches then have the shape `(clients, local steps, ...)`.
        momentum: The clients' beta in m = beta m + (1 - beta) g.
        knowledge: Whether an update attack sees all honest updates, or only those of its `"own"` clients.
        active: Whether the attackers attack in the round with this index, from 0. They are honest in the others.
        state_rule: Aggregates the model state; the median by default.
        chunk_size: How many clients train at once, which bounds memory; all by default.
        mesh: Shards the clients over these devices.

    >>> from jaxrobust import aggregators, attacks
    >>> def loss(w, x):
    ...     return (w - x) ** 2 / 2
    >>> round_ = make_round(loss, optax.sgd(1.0), rule=aggregators.Median(), attack=attacks.IPM(f=1, epsilon=100))
    >>> batches = jnp.array([1.0, 2.0, 3.0, 4.0, 0.0])
    >>> state, metrics = round_.step(round_.init(0.0, batches), batches, key=jax.random.key(0))
    >>> float(state.params), float(metrics["byzantine_weight"])
    (2.0, 0.0)
    """
    check_real("make_round", "momentum", momentum, least=0, below=1)
    check_choice("make_round", "knowledge", knowledge, ("full", "own"))
    check_mesh(mesh)
    setup = Setup(
        loss_fn,
        server_optimizer,
        as_rule(rule),
        attack if isinstance(attack, Attack | TrainingAttack | None) else plain_callable(attack, "an attack"),
        None if sparsifier is None else as_sparsifier(sparsifier),
        client_optimizer,
        momentum if is_traced(momentum) or momentum != 0 else None,
        knowledge,
        active,
        Median() if state_rule is None else as_rule(state_rule),
        None if chunk_size is None else check_count("make_round", "chunk_size", chunk_size, least=1),
        mesh,
    )
    return Round(setup)
