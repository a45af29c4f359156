"""What a round is made of, what it carries over, and what it is given."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import optax
from jax import Array
from jax.sharding import Mesh

from jaxrobust.core.components.stages import Sparsifier, Stage
from jaxrobust.core.stack.layout import PyTree, Real

Knowledge = Literal["full", "own"]


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """The checked arguments of `make_round`."""

    loss_fn: Callable[..., Any]
    server_optimizer: optax.GradientTransformation
    rule: Stage
    attack: Any
    sparsifier: Sparsifier | None
    client_optimizer: optax.GradientTransformation | None
    momentum: Real | None
    knowledge: Knowledge
    active: Callable[[Array], Any] | None
    state_rule: Stage
    chunk_size: int | None
    mesh: Mesh | None


class RoundState(NamedTuple):
    """All that a run carries from round to round, as plain containers of arrays."""

    params: PyTree
    model_state: PyTree
    optimizer: PyTree
    momentum: PyTree  # one row for each client of the population, or None
    sparsifier: PyTree
    attack: PyTree  # for attacks by training, the last global update
    rule: PyTree
    round: Array


class Inputs(NamedTuple):
    """One round's arguments, and the state before it."""

    state: RoundState
    batches: PyTree
    client_keys: Array
    client_ids: Array | None
    sparsifier_key: Array
    attack_key: Array
    context: dict[str, Any]  # the keywords that the rule receives
