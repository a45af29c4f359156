"""The protocol of all attackers, and the base of those that forge rows from the updates they can see."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components.bounds import check_bounds
from jaxrobust.core.components.callables import plain_callable
from jaxrobust.core.components.checks import check_count
from jaxrobust.core.components.component import Component, compiled, declared, in_dtype
from jaxrobust.core.components.context import Context, named_by
from jaxrobust.core.components.fields import static
from jaxrobust.core.components.keywords import (
    checked_keywords,
    is_users,
    on_present_rows,
    open_context,
    refuse_unread,
)
from jaxrobust.core.components.population import where_tree
from jaxrobust.core.components.results import Forgery, Info
from jaxrobust.core.components.running import is_skipped, present_for
from jaxrobust.core.components.stages import (
    as_rule,
    as_sparsifier,
    call_on_rows,
    once,
)
from jaxrobust.core.functions import checked
from jaxrobust.core.stack.layout import Layout, PyTree, check_rows_like, refuse_list_of_clients
from jaxrobust.core.stack.rows import Rows

# The keywords that are for the attack itself. All others are also for the rule that it aims at.
ATTACK_KEYWORDS = (
    "against",
    "rule_state",
    "sparsifier",
    "sparsifier_key",
    "n",
    "attackers",
    "cohort",
    "honest",
)


class Cohort(NamedTuple):
    """Which rows the server will get: a mask over the honest rows, and one over the f forged."""

    honest: Array
    forged: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Total:
    """The number of clients in all, as jit takes a static argument."""

    n: int | None


class Attacker(Component):
    """The protocol of every attack: `forge` turns what the attackers know into their `f` rows."""

    uses_momentum: ClassVar[bool] = False  # in a round, its rows pass the clients' momentum as honest ones do

    f: int

    def forge(self, honest: Rows, context: Context) -> Forgery:
        """The attackers' rows, given the honest rows that they know.

        `context["n"]` is the number of clients in all, and `context["attackers"]` that of the forged rows that will
        be sent. Both are traced when rows may be absent, and then `f` is only the most attackers there can be.
        """
        raise NotImplementedError(f"{self.name} must define forge(self, honest, context)")

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        """The state before the first step, for `n` known rows of this layout."""
        return ()


class Attack(Attacker):
    """The base of update attacks, which turn the honest stack into `f` rows. Subclasses write `forge`."""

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
        size = Layout.of(checked(honest))[1]
        total = Total(None if n is None else check_count(self.name, "n", n, least=self.f + 1))
        context |= {
            "key": key,
            "against": None if against is None else as_rule(against),
            "sparsifier": None if sparsifier is None else as_sparsifier(sparsifier).without_state(),
        }
        keywords = checked_keywords(self, context, size, ATTACK_KEYWORDS[:4])
        if subset := on_present_rows(honest, keywords):  # tracing it raises whatever these rows alone would
            jax.eval_shape(lambda rows: self(rows, n=n, **subset[1]), subset[0])
        result: tuple[PyTree, PyTree, Info] = _step(honest, self, state, keywords, total)
        return result

    def __call__(self, honest: PyTree, *, key: Array | None = None, **context: Any) -> PyTree:
        """The forged rows of one step from a fresh state."""
        return self.step(honest, self.init(honest), key=key, **context)[0]


@compiled
def _step(
    stack: PyTree, attack: Attack, state: PyTree, keywords: dict[str, Any], total: Total
) -> tuple[PyTree, PyTree, Info]:
    honest, cohort = Rows.of(stack, keywords.get("present")), None
    if honest.present is not None:
        others = honest.present if total.n is None else jnp.ones(total.n - attack.f, bool)
        cohort = Cohort(others, jnp.ones(attack.f, bool))
    context = attack_context(attack, state, keywords, cohort or total.n or len(honest) + attack.f)
    forged, state, info = concluded(attack, honest, honest.layout, context)
    # An attack that does not run a user's rule cannot know what that reads.
    if not is_users(keywords.get("against")):
        refuse_unread(attack, keywords, context, ATTACK_KEYWORDS + tuple(declared(keywords.get("against"))))
    return as_sent(forged, context) if attack.f else forged, state, info or {}


def attack_context(
    attack: Attacker, state: PyTree, keywords: dict[str, Any], clients: Cohort | int
) -> Context:
    """`clients` is their number in all, or the masks that say which take part."""
    if isinstance(clients, int):
        return open_context(attack, state, keywords | {"n": clients, "attackers": attack.f})
    honest, attackers = (jnp.sum(mask, dtype=jnp.int32) for mask in clients)
    context = open_context(
        attack, state, keywords | {"n": honest + attackers, "attackers": attackers, "cohort": clients}
    )
    context.require(attackers > 0, "needs an attacker")
    return context


def forge(attack: Attacker, honest: Any, layout: Layout, context: Context) -> Forgery:
    """One attack, within its bounds, with its rows as a stack of `f`."""
    context = context.at(
        attack, context.state, present=None if honest is None else present_for(attack, honest)
    )
    check_bounds(attack, context, context["n"], f=context["attackers"])
    forgery = (in_dtype(attack, layout.dtype) if isinstance(attack, Attack) else attack).forge(
        honest, context
    )
    if not isinstance(forgery, Forgery):
        raise TypeError(
            f"{attack.name}.forge must return engine.Forgery(rows), got a {type(forgery).__name__}"
        )
    return forgery._replace(rows=as_stack(forgery.rows, attack.f, layout), info=forgery.info or {})


def concluded(attack: Attacker, honest: Rows | None, layout: Layout, context: Context) -> Forgery:
    """As `forge`, with rows of zero and the old state if the step is skipped."""
    if attack.f == 0:
        return Forgery(layout.zeros(0), context.state, {})
    forgery = forge(attack, honest, layout, context)
    if (skipped := is_skipped(context, honest if isinstance(attack, Attack) else None)) is None:
        return forgery
    return forgery._replace(
        rows=jax.tree.map(lambda leaf: jnp.where(skipped, 0, leaf), forgery.rows),
        state=where_tree(skipped, context.state, forgery.state),
        info={**(forgery.info or {}), "skipped": skipped},
    )


def as_stack(forged: PyTree, f: int, layout: Layout) -> PyTree:
    """A `(d,)` row, an `(f, d)` matrix or a stack, as a stack of `f` rows."""
    leaves, treedef = jax.tree.flatten(forged)
    if treedef == layout.treedef and [jnp.shape(leaf) for leaf in leaves] == [(f, *s) for s in layout.shapes]:
        return layout.treedef.unflatten(map(jnp.astype, leaves, layout.dtypes))
    if not jax.tree_util.treedef_is_leaf(treedef):
        check_rows_like(layout, forged, "an attack")
        raise ValueError(f"the attack returned {len(leaves[0])} rows for f={f}; return one for each attacker")
    stack = layout.unflatten(jnp.atleast_2d(forged))
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (f, *leaf.shape[1:])), stack)


def as_sent(forged: PyTree, context: Context) -> PyTree:
    """A stack of forged rows as the server receives it: through the clients' sparsifier."""
    if (sparsifier := context.get("sparsifier")) is None:
        return forged
    f, ids = Layout.of(forged)[1], context.get("client_ids")
    ids = context["n"] - f + jnp.arange(f) if ids is None else ids[-f:]
    keywords = {name: context.keywords.get(name) for name in declared(sparsifier) - {"present", "weights"}}
    return once(
        sparsifier,
        forged,
        keywords | {"key": context.get("sparsifier_key", context.get("key")), "client_ids": ids},
    )


class _PlainAttack(Attack):
    needs = named_by("function", required=True)
    takes = named_by("function")

    function: Callable[..., Any] = static()

    def forge(self, honest: Rows, context: Context) -> Forgery:
        forged = call_on_rows(self.function, honest, context)
        check_rows_like(honest.layout, forged, "an attack")
        if (count := Layout.of(forged)[1]) != self.f:
            raise ValueError(f"the attack returned {count} rows for f={self.f}; return one for each attacker")
        return Forgery(forged)


def as_attack(attack: Any, f: int) -> Attack:
    """An attack component as it is, or a plain `honest stack -> stack of f rows` as one."""
    return attack if isinstance(attack, Attack) else _PlainAttack(f, plain_callable(attack, "an attack"))
