"""Applying a rule to whole models, which the Flower strategy and the state dict functions share."""

import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.aggregators import ClippedClustering
from jaxrobust.core.components.adapters import Adapter, as_component, as_rule, asked_for, is_built_in, name_of
from jaxrobust.core.components.checks import check_real
from jaxrobust.core.components.component import compiled, contains, declared, having, needed, parts
from jaxrobust.core.components.composition import Chain, chain
from jaxrobust.core.components.keywords import as_weights, checked_keywords, holds_user_component
from jaxrobust.core.components.running import NOT_ONE_UPDATE, Info, result_of, run_step
from jaxrobust.core.components.stages import Stage
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.rows import Rows
from jaxrobust.core.stack.tensors import to_numpy
from jaxrobust.integrations.deltas import Deltas, Model, checked_statistics, layout_of, stays_finite

# JAX would otherwise take 75% of a GPU's memory at once, and leave none for torch clients on the same card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_MOST_CLIENTS = 4096  # If a rule refuses every number of clients up to this one, the number is not the cause.

# Each number of rows needs its own compilation, so a stack is filled up with absent rows. These are the numbers of
# clients that people choose, and those at which the kernels change their method.
_CAPACITIES = (5, 10, 20, 32, 50, 64, 100, 128)
# On more values, the absent rows would soon cost more than the compilations that they save.
_MOST_PADDED_VALUES = 2**27

_OF_NO_LAYER = {"key", "weights", "round_index", "trusted"}  # The keywords that suit a flattened stack too.

_FORMAT = 1


def _capacity(rows: int) -> int:
    return next((capacity for capacity in _CAPACITIES if capacity >= rows), rows + -rows % 64)


class Memory:
    """The state of a rule or an attack between rounds, and each client's row in it."""

    def __init__(self, component: Any, warn: Callable[[str], None]) -> None:
        self._component, self._warn = component, warn
        self._rows: dict[Hashable, int] = {}
        self._layout: Layout | None = None
        self._state: PyTree = None
        self._population = 0

    def __len__(self) -> int:
        return len(self._rows)

    def copy(self) -> "Memory":
        other = copy.copy(self)
        other._rows = dict(self._rows)
        return other

    def enrol(self, clients: Iterable[Hashable]) -> list[int]:
        """Returns each client's row in the state, and assigns a new row to each new client."""
        return [self._rows.setdefault(client, len(self._rows)) for client in clients]

    def recall(self, layout: Layout, population: int) -> PyTree:
        """The state for at least this many clients, with fresh rows for those that have joined since the last round."""
        known = self._layout
        fits = known is not None and (known.treedef, known.shapes) == (layout.treedef, layout.shapes)
        if fits and population <= self._population:
            return self._state
        fresh = self._component.initial_state(layout, max(population, self._population))
        if fits:
            return jax.tree.map(
                lambda old, new: old if old.shape == new.shape else new.at[: len(old)].set(old),
                self._state,
                fresh,
            )
        if known is not None and jax.tree.leaves(fresh):
            self._warn("The clients now train other arrays than before, so the rule's memory starts anew")
        return fresh

    def keep(self, state: PyTree, layout: Layout, population: int) -> None:
        self._state, self._layout, self._population = state, layout, max(population, self._population)

    def _stages(self) -> list[str]:
        return list(map(name_of, parts(self._component)))

    def saved(self) -> dict[str, Any]:
        """A copy that holds only NumPy arrays, the clients' ids and Python's own types."""
        layout = self._layout or layout_of({}, ())
        names = layout.treedef.unflatten(range(len(layout.shapes)))
        leaves = jax.tree.leaves(self._state)
        return {
            "format": _FORMAT,
            "stages": self._stages(),
            "clients": list(self._rows),
            "population": self._population,
            "shapes": {name: list(layout.shapes[i]) for name, i in names.items()},
            "dtypes": [dtype.name for dtype in layout.dtypes],
            "arrays": [np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for leaf in leaves],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        if not isinstance(saved, Mapping) or "format" not in saved:
            raise TypeError("this is no saved state; pass what state_dict() returned")
        if saved["format"] != _FORMAT:
            raise ValueError(f"the state has format {saved['format']}, not {_FORMAT}; upgrade jaxrobust")
        if list(saved["stages"]) != self._stages():
            raise ValueError(
                f"the state is that of {', '.join(saved['stages'])}, not of {', '.join(self._stages())}; "
                "load it into the stages that it was saved from"
            )
        layout = (
            layout_of(dict(sorted(saved["shapes"].items())), saved["dtypes"]) if saved["shapes"] else None
        )
        fresh = layout and self._component.initial_state(layout, saved["population"])
        leaves, treedef = jax.tree.flatten(fresh)
        arrays = list(map(_as_leaf, saved["arrays"], leaves))
        if len(saved["arrays"]) != len(leaves) or list(map(np.shape, arrays)) != list(map(np.shape, leaves)):
            raise ValueError(
                "the state has other shapes than these stages keep; give them their former arguments"
            )
        self._state = jax.tree.unflatten(treedef, arrays)
        self._layout, self._population = layout, saved["population"]
        self._rows = {client: row for row, client in enumerate(saved["clients"])}


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _as_leaf(saved: Any, like: Any) -> Any:
    values = np.array(to_numpy(saved))  # The caller may overwrite what it has loaded.
    if _is_key(like):
        return jax.random.wrap_key_data(jnp.asarray(values), impl=jax.random.key_impl(like))
    return jnp.asarray(values, jnp.result_type(like))


def _moved(params: Model, server_lr: float, update: Model) -> Model:
    return {name: value + server_lr * update[name] for name, value in params.items()}


def model_keywords(
    stages: Any, deltas: Deltas, server_model: Model | None, server_lr: float, given: dict[str, Any]
) -> dict[str, Any]:
    """The given keywords, and those that the stages may read of the global model and the server's."""
    keywords = {name: value for name, value in given.items() if value is not None}
    if {"params", "apply_update"} & declared(stages) or holds_user_component(stages):
        keywords["params"] = deltas.finite_params()
    if server_model is not None:
        keywords["server_update"] = deltas.of(server_model)
    if "apply_update" in asked_for(stages):
        keywords.setdefault("apply_update", jax.tree_util.Partial(_moved, keywords["params"], server_lr))
    return keywords


def _step(with_info: bool, stack: PyTree, rule: Stage, state: PyTree, keywords: dict[str, Any]) -> Any:
    """A step on a stack whose absent rows hold NaN. Without `info`, XLA spares the passes that it takes."""
    rows = dataclasses.replace(Rows.of(stack), stored=keywords.get("present"))
    outcome = run_step(rows, rule, state, keywords)
    if outcome.update is None:
        raise TypeError(NOT_ONE_UPDATE)
    info = {"skipped": outcome.info.get("skipped", False)} | (outcome.info if with_info else {})
    return result_of(outcome), outcome.state, info


_STEPS = {with_info: compiled(functools.partial(_step, with_info), quick=True) for with_info in (False, True)}


def _with_components(rule: Stage) -> Stage:
    """The rule with the component in place of each of the library's functions, which would compile in every round."""

    def same_as(stage: Stage) -> Stage:
        if not isinstance(stage, Adapter) or stage.binds_context or not is_built_in(stage):
            return stage
        component = as_component(stage)
        is_stateless = type(component).initial_state is Stage.initial_state  # As the function is.
        return component if is_stateless else stage

    return chain(*map(same_as, rule.stages)) if isinstance(rule, Chain) else same_as(rule)


class ModelRule:
    """Updates a model with a rule's aggregate of the clients' deltas, and keeps the rule's state by client id."""

    def __init__(
        self,
        owner: str,
        rule: Any,
        server_lr: float,
        statistics: str | Sequence[str],
        warn: Callable[[str], None],
    ) -> None:
        if server_lr is None:
            raise TypeError(f"{owner} needs a value for server_lr, not None; pass 1.0")
        check_real(owner, "server_lr", server_lr, above=0, below=np.inf)
        self.rule = _with_components(as_rule(rule))
        self.server_lr, self._warn = server_lr, functools.cache(warn)
        if server_lr != 1 and (found := having(self.rule, "takes_deltas")):
            raise ValueError(
                f"the result of {name_of(found[0])} must be added to the model as it is, so {owner} needs server_lr=1.0"
            )
        self.statistics = checked_statistics(owner, statistics)
        self.memory = Memory(self.rule, warn)
        # The tests hold the library's own stages to the same result with absent rows, and on a flattened stack.
        self._is_built_in = not holds_user_component(self.rule) and not contains(self.rule, Adapter)
        self._accepted = _MOST_CLIENTS + 1

    def if_needed(self, **keywords: Any) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if name in needed(self.rule)}

    def step(
        self,
        model: Model,
        trained: Mapping[Hashable, Model | None],
        context: dict[str, Any],
        *,
        server_model: Model | None = None,
        with_info: bool = False,
    ) -> tuple[Model | None, Info]:
        """The next model, or None if the rule skips the round, and the step's `info` as NumPy arrays.

        All the models in `trained` have the same names. None marks a malformed one, which becomes a row of NaN.
        """
        deltas = Deltas(model, list(trained.values()), self.statistics)
        if not deltas.params:
            return model | deltas.moved({}), {"skipped": np.array(False)}
        keywords = model_keywords(self.rule, deltas, server_model, self.server_lr, context)
        ids, layout = self.memory.enrol(trained), deltas.layout
        rows, population = len(ids), len(self.memory)
        if self._may_pad(rows, layout, keywords):
            rows, population = _capacity(rows), _capacity(population)
            given = _padded(ids, rows, population, keywords)
        else:
            given = keywords | {"client_ids": ids}
        state = self.memory.recall(layout, population)
        stack = deltas.stack(rows, flat=self._may_flatten(layout, state, keywords))
        checked = checked_keywords(self.rule, given, rows)
        update, next_state, info = _STEPS[with_info](stack, self.rule, state, checked)
        info = jax.tree.map(np.array, info)
        info = jax.tree.map(lambda leaf: leaf[: len(ids)] if leaf.shape[:1] == (rows,) else leaf, info)
        if info["skipped"]:
            # A traced mask skips a step that has too few rows. Without the mask, the rule says what it needs.
            sent = jax.tree.map(lambda leaf: leaf[: len(ids)], stack)
            jax.eval_shape(lambda sent: self.rule.step(sent, state, client_ids=ids, **keywords), sent)
            return None, info
        new = deltas.moved(update, self.server_lr)
        # Only a warning, since a positive parameter may cross zero.
        for name in deltas.variances_at_risk(new):
            self._warn(
                f"The array {name!r} turns negative or zero through the server's step alone. "
                f"If it is a variance, as BatchNorm's, name it and its mean in statistics=[{name!r}, ...]"
            )
        # A round that may be discarded must not change the rule's state.
        if not jax.tree.leaves(state) or stays_finite(model, new):
            self.memory.keep(next_state, layout, population)
        return model | new, info

    def _may_pad(self, rows: int, layout: Layout, keywords: dict[str, Any]) -> bool:
        """Whether absent rows, which spare a compilation for each number of clients, give the same result."""
        capacity = _capacity(rows)
        windows = [part.window for part in parts(self.rule) if isinstance(part, ClippedClustering)]
        return (
            self._is_built_in
            and not having(self.rule, "refuses_absent_rows")
            and all(capacity <= window for window in windows)  # A window needs room for the absent rows too.
            and "trusted" not in keywords  # That position may count from the last row.
            and ("weights" not in keywords or np.shape(keywords["weights"]) == (rows,))
            and capacity * layout.size <= _MOST_PADDED_VALUES
        )

    def _may_flatten(self, layout: Layout, state: PyTree, keywords: dict[str, Any]) -> bool:
        """Whether one matrix, which compiles three times as fast as many leaves, gives the same result."""
        reads_layers = (
            having(self.rule, "by_layer") or jax.tree.leaves(state) or keywords.keys() - _OF_NO_LAYER
        )
        return self._is_built_in and not reads_layers and len(set(layout.dtypes)) == 1

    def fewest_clients(
        self, model: Model, present: int, *, key: jax.Array | None, has_server_model: bool
    ) -> int | None:
        """The fewest clients, at least `present`, that the rule accepts, or None if more clients would not help."""
        if self._is_built_in and present >= self._accepted:  # The bounds of these rules are all from below.
            return present
        deltas = Deltas(model, [model], self.statistics)
        given = {"key": key} | self.if_needed(round_index=np.int32(0))
        keywords = model_keywords(
            self.rule, deltas, model if has_server_model else None, self.server_lr, given
        )

        def takes(count: int) -> bool:
            def step() -> Any:
                state, stack = self.rule.initial_state(deltas.layout, count), deltas.layout.zeros(count)
                if self._may_flatten(deltas.layout, state, keywords):
                    stack = jnp.zeros((count, deltas.layout.size))
                return self.rule.step(stack, state, client_ids=np.arange(count), **keywords)

            try:
                jax.eval_shape(step)
            except Exception:  # An error with another cause is raised again by the real step.
                return False
            self._accepted = min(self._accepted, count)
            return True

        refused, taken = present - 1, present
        while not takes(taken):
            if taken >= _MOST_CLIENTS:
                return None
            refused, taken = taken, taken + 1 + taken // 2
        return next((count for count in range(refused + 1, taken) if takes(count)), taken)


def _padded(ids: list[int], rows: int, population: int, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `rows` rows. Those after the clients' own are absent, and belong to clients that sit out."""
    others = itertools.islice(
        itertools.filterfalse(set(ids).__contains__, range(population)), rows - len(ids)
    )
    padded = {"client_ids": np.array([*ids, *others]), "present": np.arange(rows) < len(ids)}
    if "weights" in keywords:
        padded["weights"] = np.pad(as_weights(keywords["weights"]), (0, rows - len(ids)))
    return keywords | padded
