"""Attacks that copy an honest row, so that its client counts many times over."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.components.attack import Attack, Forgery
from jaxrobust.core.components.checks import check_count, check_index
from jaxrobust.core.components.stages import Context
from jaxrobust.core.engines.geometry import combine, inner_products, row, row_mean, squared_distances_to
from jaxrobust.core.kernels import when
from jaxrobust.core.numerics import unit
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.rows import Rows


class Mimic(Attack, name="mimic"):
    """A copy of one honest row."""

    index: int = 0

    def forge(self, honest: Rows, context: Context) -> Forgery:
        return Forgery(row(honest, check_index(self.name, self.index, honest.n)))


def mimic(honest: PyTree, *, f: int, index: int = 0) -> PyTree:
    """f copies of the honest row `index` (Karimireddy et al. 2022).

    >>> mimic(jnp.array([1.0, 3.0]), f=2, index=1)
    Array([3., 3.], dtype=float32)
    """
    return Mimic(f, index)(honest)


class AutoMimic(Attack, name="auto_mimic"):
    """Copies the row that lies farthest along the top direction of variance (Karimireddy et al. 2022).

    For `warmup` steps it tracks that direction by one power step each, starting from the row farthest from the
    mean. Then it keeps the index. Steps whose rows are not finite are skipped. Time O(nd).

    >>> AutoMimic(f=1)(jnp.array([1.0, 2.0, 9.0]))
    Array([9.], dtype=float32)
    """

    warmup: int = 10

    def check(self) -> None:
        check_count(self.name, "warmup", self.warmup, least=1)

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        vector, count = jnp.zeros(layout.size, layout.dtype), jnp.zeros((), jnp.int32)
        return {"mean": vector, "direction": vector, "index": count, "steps": count}

    def forge(self, honest: Rows, context: Context) -> Forgery:
        state = jax.tree.map(lambda leaf: leaf + honest.zeros(dtype=leaf.dtype), context.state)
        learn = functools.partial(self._learn, lax.stop_gradient(honest))
        state = when(state["steps"] < self.warmup, learn, state)
        return Forgery(row(honest, state["index"]), state, {"index": state["index"]})

    def _learn(self, honest: Rows, state: dict[str, Array]) -> dict[str, Array]:
        rate = 1 / (state["steps"] + 1).astype(honest.dtype)
        mean = state["mean"] + rate * (row_mean(honest) - state["mean"])
        farthest = row(honest, jnp.argmax(squared_distances_to(honest, mean)))
        direction = jnp.where(jnp.any(state["direction"] != 0), state["direction"], unit(farthest - mean))
        projections = unit(inner_products(honest, direction, about=mean))
        stretched = combine(honest, projections) - jnp.sum(projections) * mean
        direction = unit((1 - rate) * direction + rate * unit(stretched))
        index: Array = jnp.argmax(inner_products(honest, direction, about=mean)).astype(jnp.int32)

        learnt = {"mean": mean, "direction": direction, "index": index, "steps": state["steps"] + 1}
        usable = jnp.isfinite(jnp.sum(mean**2))
        return {name: jnp.where(usable, value, state[name]) for name, value in learnt.items()}
