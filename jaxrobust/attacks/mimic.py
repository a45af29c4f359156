"""Attacks that copy an honest row, so that its client counts many times over."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.attacks.knowledge import farthest
from jaxrobust.engine import Attack, Context, Forgery, Layout, Mask, PyTree, Rows, check_count


class Mimic(Attack, name="mimic"):
    """A copy of one honest row."""

    index: int = 0

    def forge(self, honest: Rows, context: Context) -> Forgery:
        return Forgery(engine.row(honest, engine.position_of(honest, context, self.index)))


def mimic(honest: PyTree, *, f: int, index: int = 0, present: Mask = None) -> PyTree:
    """f copies of the honest row `index` (Karimireddy et al. 2022).

    >>> mimic(jnp.array([1.0, 3.0]), f=2, index=1)
    Array([3., 3.], dtype=float32)
    """
    return Mimic(f, index)(honest, present=present)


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
        state = engine.when(state["steps"] < self.warmup, learn, state)
        return Forgery(engine.row(honest, honest.position(state["index"])), state, {"index": state["index"]})

    def _learn(self, honest: Rows, state: dict[str, Array]) -> dict[str, Array]:
        rate = 1 / (state["steps"] + 1).astype(honest.dtype)
        mean = state["mean"] + rate * (engine.row_mean(honest) - state["mean"])
        start = engine.row(honest, farthest(honest, mean)[0])
        direction = jnp.where(jnp.any(state["direction"] != 0), state["direction"], engine.unit(start - mean))
        projections = engine.unit(
            honest.where_present(engine.inner_products(honest, direction, about=mean), 0)
        )
        stretched = engine.combine(honest, projections) - jnp.sum(projections) * mean
        direction = engine.unit((1 - rate) * direction + rate * engine.unit(stretched))
        position = jnp.argmax(
            honest.where_present(engine.inner_products(honest, direction, about=mean), -jnp.inf)
        )
        index = jnp.sum(honest.where_present(jnp.arange(len(honest)) < position, False), dtype=jnp.int32)

        learnt = {"mean": mean, "direction": direction, "index": index, "steps": state["steps"] + 1}
        usable = jnp.isfinite(jnp.sum(mean**2))
        return {name: jnp.where(usable, value, state[name]) for name, value in learnt.items()}
