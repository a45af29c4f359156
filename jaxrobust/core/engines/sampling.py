"""Random sets of coordinates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def spread_sample(key: Array, size: int, count: int, dtype: Any) -> Array:
    """A `(size,)` vector with `count` ones, in which every coordinate is equally likely.

    One is drawn from each of `count` equal stretches, which avoids the sort that a shuffle costs.
    """
    within, turn = jax.random.split(key)
    stretch, longer = divmod(size, count)
    index = jnp.arange(count)
    starts = index * stretch + jnp.minimum(index, longer)
    chosen = starts + jax.random.randint(within, (count,), 0, jnp.where(index < longer, stretch + 1, stretch))
    return jnp.roll(jnp.zeros(size, dtype).at[chosen].set(1), jax.random.randint(turn, (), 0, size))
