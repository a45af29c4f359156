"""The base of attacks that forge rows from the updates they can see."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components.checks import check_count
from jaxrobust.core.components.component import Component, call_naming, compiled, in_dtype, static
from jaxrobust.core.components.stages import (
    Context,
    Info,
    as_context,
    as_rule,
    as_sparsifier,
    check_rows_like,
    plain_callable,
)
from jaxrobust.core.engines.columns import to_stack
from jaxrobust.core.functions import checked
from jaxrobust.core.stack.layout import Layout, PyTree, refuse_list_of_clients
from jaxrobust.core.stack.rows import Rows


class Forgery(NamedTuple):
    """An attack's result: one `(d,)` row that all attackers send, or `(f, d)`; its state and diagnostics."""

    rows: Array
    state: PyTree = ()
    info: Info | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Total:
    n: int | None


class Attack(Component):
    """The base of update attacks, which turn the honest stack into `f` rows. Subclasses write `forge`."""

    needs: ClassVar[tuple[str, ...]] = ()  # the keywords that `step` requires

    f: int

    def forge(self, honest: Rows, context: Context) -> Forgery:
        """`context["n"]` is the number of clients in all, which exceeds `honest.n + f` under partial knowledge."""
        raise NotImplementedError(f"{self.name} must define forge(self, honest, context)")

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        """The state before the first step, for `n` known rows of this layout."""
        return ()

    def init(self, honest: PyTree) -> PyTree:
        """The first state, from arrays or ShapeDtypeStructs."""
        refuse_list_of_clients(honest)
        return self.initial_state(*Layout.of(honest))

    def step(
        self,
        honest: PyTree,
        state: PyTree,
        *,
        key: Array | None = None,
        n: int | None = None,
        against: Any = None,
        sparsifier: Any = None,
        **context: Any,
    ) -> tuple[PyTree, PyTree, Info]:
        """Returns a stack of `f` forged rows, the next state and diagnostics.

        `n` is the number of clients in all. The rows pass `sparsifier`, with `sparsifier_key`, also inside a
        search. Adaptive attacks aim at the rule `against`, in its `rule_state`; other keywords go to that rule.
        """
        return self._step(
            checked(honest), state, key=key, n=n, against=against, sparsifier=sparsifier, **context
        )

    def _step(
        self,
        honest: PyTree,
        state: PyTree,
        *,
        key: Array | None,
        n: int | None,
        against: Any,
        sparsifier: Any,
        **context: Any,
    ) -> tuple[PyTree, PyTree, Info]:
        context["against"] = None if against is None else as_rule(against)
        context["sparsifier"] = None if sparsifier is None else as_sparsifier(sparsifier).without_state()
        total = _Total(None if n is None else check_count(self.name, "n", n, least=self.f + 1))
        result: tuple[PyTree, PyTree, Info] = _step(
            honest, self, state, as_context(self, key, context), total
        )
        return result

    def __call__(self, honest: PyTree, *, key: Array | None = None, **context: Any) -> PyTree:
        """The forged rows of one step from a fresh state."""
        return self.step(honest, self.init(honest), key=key, **context)[0]


@compiled
def _step(
    stack: PyTree, attack: Attack, state: PyTree, values: dict[str, Any], total: _Total
) -> tuple[PyTree, PyTree, Info]:
    honest = Rows.of(stack)
    context = Context(attack.name, state, {**values, "n": total.n or honest.n + attack.f})
    if attack.f == 0:
        return honest.layout.zeros(0), state, {}
    forgery = in_dtype(attack, honest.dtype).forge(honest, context)
    return as_sent(forgery.rows, attack.f, honest.layout, context), forgery.state, forgery.info or {}


def as_sent(forged: Array, f: int, layout: Layout, context: Context) -> PyTree:
    """Forged rows as the server receives them: a stack of `f`, through the clients' sparsifier."""
    stack = layout.unflatten(jnp.atleast_2d(forged))
    stack = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (f, *leaf.shape[1:])), stack)
    sparsifier = context.get("sparsifier")
    if sparsifier is None:
        return stack
    ids = context.get("client_ids", jnp.arange(context["n"]))[-f:]
    key = context.get("sparsifier_key", context.get("key"))
    return sparsifier.compress(
        stack, Context(sparsifier.name, (), as_context(sparsifier, key, {"client_ids": ids}))
    )[0]


class _PlainAttack(Attack):
    function: Callable[..., Any] = static()

    def forge(self, honest: Rows, context: Context) -> Forgery:
        forged = call_naming(self.function, to_stack(honest), **context.values)
        check_rows_like(honest.layout, forged, "an attack")
        if (count := Layout.of(forged)[1]) != self.f:
            raise ValueError(f"the attack returned {count} rows for f={self.f}; return one for each attacker")
        return Forgery(jax.vmap(honest.layout.flatten)(forged))


def as_attack(attack: Any, f: int) -> Attack:
    """An attack component as it is, or a plain `honest stack -> stack of f rows` as one."""
    return attack if isinstance(attack, Attack) else _PlainAttack(f, plain_callable(attack, "an attack"))
