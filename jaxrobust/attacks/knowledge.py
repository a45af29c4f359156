"""What an attacker works out from the honest rows that it knows."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.engines.columns import map_columns, to_stack
from jaxrobust.core.numerics import matmul, safe_sqrt
from jaxrobust.core.stack.rows import Rows


def deviation(owner: str, honest: Rows, mean: Array, ddof: int = 1) -> Array:
    """The standard deviation of each coordinate."""
    if honest.n < max(2, ddof + 1):
        raise ValueError(
            f"{owner} needs a deviation, which takes at least {max(2, ddof + 1)} known rows, got {honest.n}; "
            "add honest rows, or attackers if they know only their own"
        )

    def variance(tile: Array, mean: Array) -> Array:
        return matmul(jnp.full(len(tile), 1 / (len(tile) - ddof), tile.dtype), (tile - mean[None]) ** 2)

    return safe_sqrt(map_columns(variance, honest, mean))


def repeated(known: Rows, count: int) -> Rows:
    """The known rows, repeated to stand for `count` honest clients."""
    if count < known.n:
        raise ValueError(
            f"n - f = {count} is fewer than the {known.n} honest rows; pass the real n, or leave it out"
        )
    if count == known.n:
        return known
    return Rows.of(jax.tree.map(lambda leaf: leaf[jnp.arange(count) % known.n], to_stack(known)))
