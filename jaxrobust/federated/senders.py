"""The clients' side of a round: from batches to the rows that the server receives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.attacks import TrainingAttack
from jaxrobust.core.components.attack import Attack
from jaxrobust.core.components.population import select_clients, store_clients
from jaxrobust.core.functions import join_stacks
from jaxrobust.core.kernels import stored
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.sharding import mesh_of
from jaxrobust.federated.client import Client, Trained
from jaxrobust.federated.placement import map_clients
from jaxrobust.federated.server import server_rate
from jaxrobust.federated.state import Inputs, RoundState, Setup


def _rows(stack: PyTree, start: int, stop: int | None = None) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[start:stop], stack)


def _ids(inputs: Inputs) -> Array:
    return jnp.arange(len(inputs.client_keys)) if inputs.client_ids is None else inputs.client_ids


def make_client(
    setup: Setup, model: tuple[PyTree, PyTree], batches: PyTree, key: Array, **attacker: Any
) -> Client:
    params, model_state = model
    optimizer = setup.client_optimizer
    return Client(setup.loss_fn, params, batches, optimizer, key=key, model_state=model_state, **attacker)


def _train_honestly(setup: Setup, inputs: Inputs, count: int) -> Trained:
    def work(model: tuple[PyTree, PyTree], own: tuple[PyTree, Array]) -> Trained:
        return make_client(setup, model, *own)._work(own[0])

    model, own = (inputs.state.params, inputs.state.model_state), (inputs.batches, inputs.client_keys)
    trained: Trained = map_clients(work, model, _rows(own, 0, count), setup.chunk_size, setup.mesh)
    return trained


def _with_momentum(
    setup: Setup, inputs: Inputs, state: RoundState, updates: PyTree, start: int
) -> tuple[PyTree, RoundState]:
    """m = beta m + (1 - beta) g, for the round's clients from place `start` on."""
    if setup.momentum is None:
        return updates, state
    count, beta = Layout.of(updates)[1], setup.momentum
    places = slice(start, start + count)
    ids = places if inputs.client_ids is None else inputs.client_ids[places]

    def blend(memory: Array, new: Array) -> Array:
        old: Array = select_clients(memory, ids, count)
        kept, added = jnp.asarray(beta, old.dtype), jnp.asarray(1 - beta, old.dtype)
        return kept * old + added * new.astype(old.dtype)

    # Fused into the write of some of its rows, a read of the memory would make XLA copy all of it first.
    # On a mesh, storing it would cost each device more memory than that saves.
    is_part = inputs.client_ids is None and count < len(inputs.client_keys)
    step = (
        functools.partial(stored, blend)
        if is_part and mesh_of((inputs.state.momentum, updates)) is None
        else blend
    )
    momenta = jax.tree.map(step, inputs.state.momentum, updates)
    # One batch that is not finite must not spoil a client for the rest of the run.
    finite = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), momenta)
    sent = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), momenta, updates)
    return sent, state._replace(momentum=store_clients(state.momentum, ids, finite))


def _forge(
    setup: Setup, attack: Attack, inputs: Inputs, state: RoundState, sent: PyTree
) -> tuple[PyTree, RoundState]:
    n = len(inputs.client_keys)
    forged, attack_state, _ = attack._step(
        _rows(sent, n - attack.f) if setup.knowledge == "own" else _rows(sent, 0, n - attack.f),
        state.attack,
        key=inputs.attack_key,
        n=n,
        against=setup.rule,
        rule_state=state.rule,
        sparsifier=setup.sparsifier,
        sparsifier_key=inputs.sparsifier_key,
        **inputs.context,
    )
    return forged, state._replace(attack=attack_state)


def _train_attackers(
    setup: Setup, attack: TrainingAttack, inputs: Inputs, state: RoundState
) -> tuple[PyTree, RoundState]:
    def work(shared: tuple[Any, ...], own: tuple[PyTree, Array, Array]) -> PyTree:
        (attack, model, knowledge), (batches, key, index) = shared, own
        return attack.train(
            make_client(setup, model, batches, key, index=index, attackers=attack.f, **knowledge)
        )

    n, weights = len(inputs.client_keys), inputs.context["weights"]
    first = n - attack.f
    share = attack.f / n if weights is None else jnp.sum(weights[first:]) / jnp.sum(weights)
    knowledge = {"boost": 1 / (share * server_rate(setup, state)), "last_update": state.attack}
    own = (*_rows((inputs.batches, inputs.client_keys), first), jnp.arange(attack.f))
    updates = map_clients(
        work, (attack, (state.params, state.model_state), knowledge), own, setup.chunk_size, setup.mesh
    )
    if attack.uses_momentum:
        updates, state = _with_momentum(setup, inputs, state, updates, first)
    if setup.sparsifier is not None:
        context = {"client_ids": _ids(inputs)[first:]}
        updates = setup.sparsifier.without_state()._once(updates, inputs.sparsifier_key, context)
    return updates, state


def send(
    setup: Setup, attack: Attack | TrainingAttack | None, inputs: Inputs
) -> tuple[PyTree, RoundState, Trained]:
    """Every client's row, the state with the clients' memories moved on, and the honest work's by-products."""
    n = len(inputs.client_keys)
    honest = n if attack is None else n - attack.f
    # Attackers do the honest work only if they may need it.
    need_own = setup.active is not None or (setup.knowledge == "own" and isinstance(attack, Attack))
    working = n if need_own else honest
    trained = _train_honestly(setup, inputs, working)
    sent, state = _with_momentum(setup, inputs, inputs.state, trained.update, 0)
    if setup.sparsifier is not None:
        context = {"client_ids": _ids(inputs)[:working]}
        sent, memory, _ = setup.sparsifier._step(sent, state.sparsifier, inputs.sparsifier_key, context)
        state = state._replace(sparsifier=memory)
    if attack is None or attack.f == 0:
        return sent, state, trained

    def attacking(state: RoundState) -> tuple[PyTree, RoundState]:
        if isinstance(attack, TrainingAttack):
            return _train_attackers(setup, attack, inputs, state)
        return _forge(setup, attack, inputs, state, sent)

    if setup.active is None:
        forged, state = attacking(state)
    else:
        forged, state = lax.cond(
            setup.active(state.round), attacking, lambda same: (_rows(sent, honest), same), state
        )
    return join_stacks(_rows(sent, 0, honest), forged), state, trained
