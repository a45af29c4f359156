"""Checks on the optimisers that a round is given."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from jaxrobust.core.components.callables import names_parameter
from jaxrobust.core.stack.layout import PyTree


def checked_optimizer(name: str, optimizer: Any) -> optax.GradientTransformation:
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        raise TypeError(
            f"{name} must be an optax optimiser, got {optimizer!r}; call it, as in optax.sgd(0.1)"
        )
    return optimizer


def by_round(optimizer: Any) -> Callable[[Array], optax.GradientTransformation]:
    """The clients' optimiser as a function of the round's index."""
    if not hasattr(optimizer, "update") and callable(optimizer) and names_parameter(optimizer, "round_index"):
        return lambda index: checked_optimizer("client_optimizer's result", optimizer(round_index=index))
    checked_optimizer("client_optimizer", optimizer)
    return lambda index: optimizer


def warn_of_restarting_schedule(optimizer: optax.GradientTransformation, params: PyTree) -> None:
    def is_schedule(state: Any) -> bool:
        return isinstance(state, optax.ScaleByScheduleState) or bool(
            getattr(state, "hyperparams_states", None)
        )

    if any(map(is_schedule, jax.tree.leaves(jax.eval_shape(optimizer.init, params), is_leaf=is_schedule))):
        warnings.warn(
            "the clients' optimiser starts afresh in every round, so its schedule counts only the local steps of one; "
            "to schedule by round, pass client_optimizer=lambda round_index: optax.sgd(schedule(round_index))",
            stacklevel=3,
        )
