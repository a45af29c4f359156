"""What stages and attacks return."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrobust.core.engines.geometry import combine
from jaxrobust.core.engines.selection import normalised
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows

Info = dict[str, Any]

NOT_ONE_UPDATE = "the rule returns a stack, not one update; end its chain with a rule such as Mean()"


class _Aggregate(NamedTuple):
    update: Array
    weights: Array
    state: PyTree = ()


class Aggregate(_Aggregate):
    """A rule's result: the `(d,)` update, each row's weight in it, its next state, and a dict of diagnostics.

    It unpacks as the first three.
    """

    info: Info | None = None

    def __new__(
        cls, update: Array, weights: Array, state: PyTree = (), info: Info | None = None
    ) -> "Aggregate":
        result = super().__new__(cls, update, weights, state)
        result.info = info
        return result

    def _replace(self, **changes: Any) -> "Aggregate":
        return Aggregate(**{**self._asdict(), "info": self.info, **changes})


class _Forgery(NamedTuple):
    rows: PyTree
    state: PyTree = ()
    info: Info | None = None


class Forgery(_Forgery):
    """An attack's result: its rows, its next state, a dict of diagnostics, and the model state that it reports.

    `rows` is one `(d,)` row that all attackers send, an `(f, d)` matrix, or a stack of f rows. `model_state` is one
    state or a stack of f, and by default is not poisoned. It unpacks as the first three.
    """

    model_state: PyTree = None

    def __new__(
        cls, rows: PyTree, state: PyTree = (), info: Info | None = None, model_state: PyTree = None
    ) -> "Forgery":
        result = super().__new__(cls, rows, state, info)
        result.model_state = model_state
        return result

    def _replace(self, **changes: Any) -> "Forgery":
        return Forgery(**self._asdict() | {"model_state": self.model_state} | changes)


class Outcome(NamedTuple):
    """What any stage yields: its rows and, if it was a rule, the update and the weights it gave them."""

    rows: Rows
    state: PyTree
    info: Info
    update: Array | None = None
    weights: Array | None = None


def weighted_mean(rows: Rows, weights: Array) -> Aggregate:
    """The weighted mean of the rows that are present. It is NaN if none has any weight."""
    weights = normalised(rows.where_present(weights, 0))
    return Aggregate(jnp.where(jnp.any(weights != 0), combine(rows, weights), jnp.nan), weights)


def average(rows: Rows, weights: Array, *, state: PyTree = (), info: Info | None = None) -> Aggregate:
    """As `weighted_mean`, for a rule that selects: the rows of weight zero are reported as rejected."""
    update, shares, _ = weighted_mean(rows, weights)
    return Aggregate(update, shares, state, {"rejected": weights == 0} | (info or {}))


def merged(earlier: Info, later: Info, prefix: str) -> Info:
    """Both dicts in one. Where a name is in both, the earlier one becomes "`prefix`/name"."""
    return {f"{prefix}/{name}" if name in later else name: value for name, value in earlier.items()} | later
