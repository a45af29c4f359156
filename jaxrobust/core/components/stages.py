"""The stages that read a stack: rules, pre-aggregators and sparsifiers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components.checks import check_bound, check_real
from jaxrobust.core.components.component import (
    Component,
    call_naming,
    check_keywords,
    compiled,
    in_dtype,
    names_parameter,
    static,
)
from jaxrobust.core.components.population import check_client_ids
from jaxrobust.core.engines import geometry
from jaxrobust.core.engines.columns import to_stack
from jaxrobust.core.engines.selection import normalised
from jaxrobust.core.engines.shares import client_shares
from jaxrobust.core.functions import checked
from jaxrobust.core.stack.layout import Layout, PyTree, refuse_list_of_clients
from jaxrobust.core.stack.rows import Rows

Info = dict[str, Any]
Promise = Literal["near", "bounded", "finite", "nothing"]

NOT_ONE_UPDATE = "the rule returns a stack, not one update; end its chain with a rule such as Mean()"

_REMEDIES = {"key": "it is random; pass key=jax.random.key(seed)"}


@dataclasses.dataclass(frozen=True)
class Context:
    """What one step receives beside the rows: the stage's state, and the keywords given to `step`."""

    owner: str
    state: PyTree
    values: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        if self.values.get(name) is None:
            raise ValueError(f"{self.owner} needs {name}: {_REMEDIES.get(name, f'pass {name}=...')}")
        return self.values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def at(self, stage: Component, state: PyTree, **values: Any) -> "Context":
        """The same step as a nested stage sees it."""
        return Context(stage.name, state, self.values | values)


class Aggregate(NamedTuple):
    """A rule's result: the `(d,)` update, each row's weight in it, and the state for the next step."""

    update: Array
    weights: Array
    state: PyTree = ()


class Outcome(NamedTuple):
    """What any stage yields: its rows and, if it was a rule, the update and the weights it gave them."""

    rows: Rows
    state: PyTree
    update: Array | None = None
    weights: Array | None = None


def average(rows: Rows, weights: Array) -> Aggregate:
    """The weighted mean of the rows. It is NaN if no row has any weight."""
    weights = normalised(weights)
    return Aggregate(jnp.where(jnp.any(weights != 0), geometry.combine(rows, weights), jnp.nan), weights)


def as_context(owner: Component, key: Array | None, values: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a step, checked, with per-client lists as arrays."""
    values = {name: value for name, value in {**values, "key": key}.items() if value is not None}
    for name in ("client_ids", "weights"):
        if isinstance(values.get(name), list | tuple | range):
            values[name] = jnp.asarray(values[name])
    check_real(owner.name, "weights", values.get("weights"), least=0, below=math.inf)
    check_keywords(owner, values)
    return values


class Stage(Component):
    """Anything that reads a stack, and so can stand in a `chain`."""

    needs: ClassVar[tuple[str, ...]] = ()  # the keywords that `step` requires
    per_client: ClassVar[bool] = False  # its state has one row for each client
    keeps_identity: ClassVar[bool] = True  # row i of its result belongs to client i
    moves_with_data: ClassVar[bool] = True  # shifting all rows shifts its result

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        """The state before the first step, for `n` clients whose updates have this layout."""
        return ()

    def _run(self, rows: Rows, context: Context) -> Outcome:
        raise NotImplementedError

    def _population(self, state: PyTree) -> int | None:
        return len(jax.tree.leaves(state)[0]) if self.per_client else None

    def _is_random(self) -> bool:
        return "key" in self.needs

    def init(self, updates: PyTree) -> PyTree:
        """The first state, from arrays or ShapeDtypeStructs. With `client_ids`, pass the whole population's."""
        refuse_list_of_clients(updates)
        return self.initial_state(*Layout.of(updates))

    def step(
        self, updates: PyTree, state: PyTree, *, key: Array | None = None, **context: Any
    ) -> tuple[PyTree, PyTree, Info]:
        """Returns the result, the next state and `{"weights": each client's share of the result}`."""
        return self._step(checked(updates), state, key, context)

    def __call__(self, updates: PyTree, *, key: Array | None = None, **context: Any) -> PyTree:
        """The result of one step from a fresh state."""
        return self._once(checked(updates), key, context)

    # A round enters below the checks: its stacks may be lists of like-shaped layers.
    def _step(
        self, updates: PyTree, state: PyTree, key: Array | None, context: dict[str, Any]
    ) -> tuple[PyTree, PyTree, Info]:
        context = as_context(self, key, context)
        check_client_ids(context.get("client_ids"), self._population(state))
        result: tuple[PyTree, PyTree, Info] = _step(updates, self, state, context)
        return result

    def _once(self, updates: PyTree, key: Array | None, context: dict[str, Any]) -> PyTree:
        return _call(updates, self, as_context(self, key, context))


def step_rows(
    rows: Rows, stage: Stage, state: PyTree, context: dict[str, Any]
) -> tuple[PyTree, PyTree, Info]:
    outcome = in_dtype(stage, rows.dtype)._run(rows, Context(stage.name, state, context))
    if outcome.update is None:
        result, weights = to_stack(outcome.rows), jnp.ones(outcome.rows.n, rows.dtype)
    else:
        result, weights = outcome.rows.layout.unflatten(outcome.update), outcome.weights
    if weights is None or outcome.rows.sources_unknown:
        return result, outcome.state, {"weights": jnp.full(rows.n, jnp.nan, rows.dtype)}
    return result, outcome.state, {"weights": client_shares(rows, weights, outcome.rows.sources)}


@compiled
def _step(
    updates: PyTree, stage: Stage, state: PyTree, context: dict[str, Any]
) -> tuple[PyTree, PyTree, Info]:
    return step_rows(Rows.of(updates), stage, state, context)


@compiled
def _call(updates: PyTree, stage: Stage, context: dict[str, Any]) -> PyTree:
    rows = Rows.of(updates)
    state = stage.initial_state(rows.layout, rows.n)
    if stage._population(state) is not None:  # a fresh state is the same for everyone
        context = {name: value for name, value in context.items() if name != "client_ids"}
    return step_rows(rows, stage, state, context)[0]


class Aggregator(Stage):
    """The base of rules, which turn a stack into one update. Subclasses write `aggregate`.

    `promise` is what the rule keeps under hostile rows, and `moves_with_data` says that shifting all rows
    shifts the result. `jaxrobust.testing.check_rule` holds a rule to both.
    """

    promise: ClassVar[Promise] = "near"

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        raise NotImplementedError(f"{self.name} must define aggregate(self, rows, context)")

    def reach(self, n: int) -> float:
        """For the promise "near": the most honest diameters between the result and the honest mean."""
        return 2 * math.sqrt(n)

    def largest_norm(self, honest_norm: float, d: int) -> float:
        """For the promise "bounded": the longest result from a fresh state, given the longest honest row."""
        return honest_norm

    def _run(self, rows: Rows, context: Context) -> Outcome:
        result: Any = self.aggregate(rows, context)
        if not isinstance(result, tuple) or len(result) != len(Aggregate._fields):
            raise TypeError(
                f"{self.name}.aggregate must return engine.Aggregate(update, weights), with a (d,) update and "
                f"a weight for each row; got a {type(result).__name__}"
            )
        update, weights, state = result
        return Outcome(rows, state, update, weights)


class PreAggregator(Stage):
    """The base of stages that turn a stack into a stack. Subclasses write `transform`."""

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        """Returns the new rows and the next state."""
        raise NotImplementedError(f"{self.name} must define transform(self, rows, context)")

    def _run(self, rows: Rows, context: Context) -> Outcome:
        return Outcome(*self.transform(rows, context))


class Sparsifier(Stage):
    """The base of stages that clients apply before sending. Subclasses write `compress`."""

    moves_with_data = False

    def compress(self, updates: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        """Returns the stack as it is sent, and the next state."""
        raise NotImplementedError(f"{self.name} must define compress(self, updates, context)")

    def message_bytes(self, layout: Layout) -> int:
        """The bytes that one client sends. Unless a subclass knows better, every value."""
        return sum(size * dtype.itemsize for size, dtype in zip(layout.sizes, layout.dtypes, strict=True))

    def without_state(self) -> "Sparsifier":
        """The stage that attackers' rows pass."""
        return self

    def _run(self, rows: Rows, context: Context) -> Outcome:
        sent, state = self.compress(to_stack(rows), context)
        return Outcome(rows.replaced(sent), state)


def check_minority(stage: Any, n: int) -> None:
    check_bound(stage.name, "n > 2f", lambda n, f: n > 2 * f, n, stage.f)


def check_rows_like(layout: Layout, result: PyTree, owner: str) -> None:
    found, _ = Layout.of(result)
    if (found.treedef, found.shapes) != (layout.treedef, layout.shapes):
        raise ValueError(
            f"{owner} must return a stack whose rows have shapes {layout.shapes} in the tree {layout.treedef}, "
            f"but got rows of {found.shapes} in {found.treedef}"
        )


class _PlainStage(Stage):
    """A user's `stack -> update` or `stack -> stack`. Its weights are unknown, and reported as NaN."""

    function: Callable[..., Any] = static()

    def _is_random(self) -> bool:
        return names_parameter(self.function, "key")

    def _run(self, rows: Rows, context: Context) -> Outcome:
        result = call_naming(self.function, to_stack(rows), **context.values)
        if list(map(jnp.ndim, jax.tree.leaves(result))) != [len(shape) + 1 for shape in rows.layout.shapes]:
            return Outcome(rows, (), rows.layout.flatten(result, "the result of a rule"))
        check_rows_like(rows.layout, result, "a pre-aggregator")
        return Outcome(dataclasses.replace(rows.replaced(result), sources=None, sources_unknown=True), ())


class _PlainSparsifier(Sparsifier):
    function: Callable[..., Any] = static()

    def compress(self, updates: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        sent = call_naming(self.function, updates, **context.values)
        check_rows_like(Layout.of(updates)[0], sent, "a sparsifier")
        return sent, ()


def plain_callable(value: Any, role: str) -> Callable[..., Any]:
    """A user's function in a form that can be a static field."""
    if isinstance(value, type) and issubclass(value, Component):
        raise TypeError(f"{value.__name__} is a class; pass an instance, as in {value.__name__}(...)")
    if isinstance(value, Component) or not callable(value):
        raise TypeError(f"expected {role} or a plain callable, got {value!r}")
    function: Callable[..., Any] = value if issubclass(type(value), Hashable) else functools.partial(value)
    return function


def as_rule(rule: Any) -> Stage:
    return rule if isinstance(rule, Stage) else _PlainStage(plain_callable(rule, "a rule"))


def as_sparsifier(sparsifier: Any) -> Sparsifier:
    if isinstance(sparsifier, Sparsifier):
        return sparsifier
    return _PlainSparsifier(plain_callable(sparsifier, "a sparsifier"))


def require_update(outcome: Outcome) -> Array:
    if outcome.update is None:
        raise ValueError(NOT_ONE_UPDATE)
    return outcome.update
