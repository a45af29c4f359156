"""A rule in place of `pmean`, inside a user's own `shard_map`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.components.keywords import checked_keywords
from jaxrobust.core.components.results import Info
from jaxrobust.core.components.running import step_rows
from jaxrobust.core.components.stages import Stage, as_rule
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.rows import Rows


@dataclasses.dataclass(frozen=True)
class Across:
    """A rule over the devices of a mesh axis, with `init` and `step` for one that keeps state."""

    rule: Stage
    axis_name: Any

    def init(self, update: PyTree, *, devices: int) -> PyTree:
        """The rule's first state, for updates like this one from so many devices."""
        return self.rule.initial_state(Layout.of_update(update), devices)

    def step(
        self, update: PyTree, state: PyTree, *, key: Array | None = None, **context: Any
    ) -> tuple[PyTree, PyTree, Info]:
        """As the rule's own `step`. State, key and context must be the same on every device."""
        layout, n = Layout.of_update(update), lax.axis_size(self.axis_name)
        flat = layout.flatten(update)
        shards = jnp.pad(flat, (0, -len(flat) % n)).reshape(n, -1)
        block = lax.all_to_all(shards, self.axis_name, 0, 0, tiled=True)
        keywords = checked_keywords(self.rule, context | {"key": key}, n)
        return step_rows(Rows((block,), layout, axis_name=self.axis_name), self.rule, state, keywords)

    def __call__(self, update: PyTree, *, key: Array | None = None, **context: Any) -> PyTree:
        state = self.init(update, devices=lax.axis_size(self.axis_name))
        return self.step(update, state, key=key, **context)[0]


def across(rule: Any, axis_name: Any) -> Across:
    """`across(rule, "data")(grads)` stands in for `lax.pmean(grads, "data")`: each device is one client.

    One `all_to_all` gives each device a share of the coordinates, so none holds all the updates. Plain
    callables, sparsifiers and stages with per-client state take a whole stack, and gather it.
    """
    return Across(as_rule(rule), axis_name)
