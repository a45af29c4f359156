"""The server's side of a round: its context, the rule, and the optimiser's step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components import stages
from jaxrobust.core.components.results import NOT_ONE_UPDATE
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.federated.clients import keywords_for, make_client, model_of
from jaxrobust.federated.reporting import reported
from jaxrobust.federated.state import Exchange, RoundState, Setup

# A function is no argument of jit, so `loss` goes only to the stages that declare it.
ALWAYS_SUPPLIED = (
    "client_ids",
    "weights",
    "params",
    "model_state",
    "round_index",
    "root_batch",
    "server_update",
)


def _loss(setup: Setup, model: Any, key: Array, params: PyTree, batch: PyTree) -> Array:
    return make_client(setup, model, batch, key).loss(params, batch)


def server_context(setup: Setup, state: RoundState, root_batch: PyTree, key: Array) -> dict[str, Any]:
    """The keywords that come from what the server holds."""
    context = {
        "params": state.params,
        "model_state": state.model_state,
        "round_index": state.round,
        "loss": jax.tree_util.Partial(functools.partial(_loss, setup), model_of(state), key),
    }
    if root_batch is None:
        return context
    update = make_client(setup, model_of(state), root_batch, key).update(root_batch)
    batch = root_batch if setup.client_optimizer is None else jax.tree.map(lambda leaf: leaf[0], root_batch)
    return context | {"server_update": update, "root_batch": batch}


def aggregate(setup: Setup, exchange: Exchange) -> Exchange:
    keywords = keywords_for(setup.rule, exchange, *ALWAYS_SUPPLIED) | {
        "key": exchange.keys.rule,
        "present": exchange.present,
    }
    update, rule_state, info = stages.step(setup.rule, exchange.updates, exchange.state.rule, keywords)
    if jax.tree.map(jnp.shape, update) != jax.tree.map(jnp.shape, exchange.state.params):
        raise ValueError(NOT_ONE_UPDATE)
    metrics = reported(exchange.metrics, "rule", info)
    return exchange._replace(update=update, state=exchange.state._replace(rule=rule_state), metrics=metrics)


def optimizer_step(setup: Setup, state: RoundState, update: PyTree) -> tuple[PyTree, PyTree]:
    """The change of the parameters, and the optimiser's next state."""
    gradient = update if setup.client_optimizer is None else jax.tree.map(jnp.negative, update)
    change, optimizer = setup.server_optimizer.update(gradient, state.optimizer, state.params)
    return change, optimizer
