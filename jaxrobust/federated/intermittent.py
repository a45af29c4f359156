"""Attackers who act now and then, each by its own coin.

The attack forges all its rows in every round, and a coin says whether an attacker sends that row or its honest one.
No row is masked, so this works with every attack and every rule.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrobust.core.components.context import where_rows
from jaxrobust.engine import Context, Layout, PyTree, Real, Sparsifier, inherited, nested

_COIN = 0x70551C01  # This is folded into the attack's key. It is far from any number that an attack folds in.


def toss(probability: Real, attack_key: Array, f: int) -> Array:
    """Which of the `f` attackers act. With one key, those who act at some probability do so at any higher one too."""
    return jax.random.uniform(jax.random.fold_in(attack_key, _COIN), (f,), jnp.float32) < probability


class UnlessResting(Sparsifier):
    """What the server receives of a forgery. An attack that simulates the rule thus plans against the true round."""

    needs = inherited()

    sparsifier: Sparsifier | None = nested()
    acts: Array = nested()
    honest_rows: PyTree = nested()

    def compress(self, updates: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        if (sparsifier := self.sparsifier) is not None:
            state = sparsifier.initial_state(Layout.of(updates)[0], context.size)
            updates = sparsifier.compress(updates, context.at(sparsifier, state))[0]
        return where_rows(self.acts, updates, optax.tree.cast_like(self.honest_rows, updates)), ()
