"""Keeping XLA from fusing a computation into each of its readers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.core.kernels.shard import Formula
from jaxrobust.core.numerics import filled_like


def stored(function: Formula, *arrays: Array) -> Array:
    """`function(*arrays)` in a branch that XLA cannot foresee, and so fuses with nothing outside it.

    XLA would fuse it into a broadcast, and repeat it for each row. On jax 0.10, a barrier does not stop that.
    """
    function = jax.jit(function)  # traced once, for its shape and for the branch
    value = jax.eval_shape(function, *arrays)

    def never(*arrays: Array) -> Array:
        return filled_like(arrays[0], value.shape, dtype=value.dtype)

    return jnp.asarray(lax.cond(lax.optimization_barrier(True), function, never, *arrays))
