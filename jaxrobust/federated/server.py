"""The server's side of a round, once the rule has spoken."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrobust.attacks import TrainingAttack
from jaxrobust.core.components.stages import NOT_ONE_UPDATE
from jaxrobust.core.stack.layout import PyTree, is_float
from jaxrobust.federated.state import Inputs, RoundState, Setup


def server_rate(setup: Setup, state: RoundState) -> Array:
    """How far the server steps now for a unit update. For SGD under any schedule, that is its rate."""

    def change(value: float) -> Array:
        gradient = jax.tree.map(lambda leaf: jnp.full_like(leaf, value), state.params)
        leaves = jax.tree.leaves(setup.server_optimizer.update(gradient, state.optimizer, state.params)[0])
        return jnp.concatenate([leaf.ravel().astype(float) for leaf in leaves])

    return jnp.max(change(0.0) - change(1.0))


def apply_update(setup: Setup, state: RoundState, update: PyTree) -> RoundState:
    if jax.tree.map(jnp.shape, update) != jax.tree.map(jnp.shape, state.params):
        raise ValueError(NOT_ONE_UPDATE)
    gradient = update if setup.client_optimizer is None else jax.tree.map(jnp.negative, update)
    change, optimizer = setup.server_optimizer.update(gradient, state.optimizer, state.params)
    if isinstance(setup.attack, TrainingAttack):
        last_update = jax.tree.map(lambda new, old: new.astype(old.dtype), change, state.attack)
        state = state._replace(attack=last_update)
    return state._replace(params=optax.apply_updates(state.params, change), optimizer=optimizer)


def next_model_state(setup: Setup, inputs: Inputs, reports: PyTree, key: Array) -> PyTree:
    """Statistics skip the optimiser and have a rule of their own, so that a variance stays positive."""
    before, n = inputs.state.model_state, len(inputs.client_keys)
    if not jax.tree.leaves(before):
        return before

    def all_rows(old: Array, new: Array) -> Array:
        # Attackers that did no honest work send the statistics back as they got them.
        rows = jnp.concatenate([new, jnp.broadcast_to(old, (n - len(new), *old.shape)).astype(new.dtype)])
        return rows if is_float(rows.dtype) else rows.astype(float)

    def restored(old: Array, new: Array) -> Array:
        return (new if is_float(old.dtype) else jnp.round(new)).astype(old.dtype)

    stack = jax.tree.map(all_rows, before, reports)
    return jax.tree.map(
        restored, before, setup.state_rule._once(stack, key, {"weights": inputs.context["weights"]})
    )
