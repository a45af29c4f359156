"""The engines' view of a stack: an `n x d` matrix, with mixing that is applied only when it is read."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.numerics import filled_like, matmul
from jaxrobust.core.stack import sharding
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.mixing import Mixing, compose


class Gram(NamedTuple):
    """Inner products of the rows about a central point."""

    matrix: Array  # zero for invalid rows. One further row and column, if there, stand for the origin
    valid: Array  # the rows that are finite, with a finite squared norm

    @property
    def has_origin(self) -> bool:
        return len(self.matrix) > len(self.valid)

    def mixed(self, weights: Array, valid: Array) -> "Gram":
        """The Gram matrix of affine combinations of the points, about the one nearest the old centre."""
        squares = jnp.sum(matmul(weights, self.matrix) * weights, axis=1)[: len(valid)]
        offsets = weights - weights[jnp.argmin(jnp.where(valid, squares, jnp.inf))][None]
        offsets = jnp.where(jnp.append(valid, True)[: len(weights), None], offsets, 0)
        matrix = matmul(matmul(offsets, self.matrix), offsets.T)
        return Gram(matrix / 2 + matrix.T / 2, valid)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A stack as stages receive it: `n` rows of `d` coordinates, read through `jaxrobust.engine`.

    Clipping and mixing only update small matrices, so a chain never writes the stack out again.
    """

    blocks: tuple[Array, ...]  # each leaf as a matrix, in its own dtype
    layout: Layout
    mixing: Mixing | None = None
    gram: Gram | None = None
    sources: Array | None = None  # each row in terms of the original clients; a matrix or a diagonal
    sources_unknown: bool = dataclasses.field(default=False, metadata={"static": True})
    temperature: Array | None = None  # set by `smooth`
    # Set by `across`: the single block is this device's coordinate shard along that manual mesh axis.
    axis_name: Any = dataclasses.field(default=None, metadata={"static": True})

    @staticmethod
    def of(stack: PyTree) -> "Rows":
        layout, n = Layout.of(stack)
        if n == 0:
            raise ValueError("the stack has no rows; pass at least one client")
        pairs = zip(jax.tree.leaves(stack), layout.dtypes, strict=True)
        leaves = [jnp.asarray(leaf).astype(dtype) for leaf, dtype in pairs]
        mesh = sharding.mesh_of(leaves)
        return Rows(tuple(sharding.as_block(leaf, mesh) for leaf in leaves), layout)

    @property
    def n(self) -> int:
        return len(self.blocks[0] if self.mixing is None else self.mixing.matrix)

    @property
    def d(self) -> int:
        return self.layout.size

    @property
    def dtype(self) -> Any:
        return self.layout.dtype

    def zeros(self, *shape: int, dtype: Any = None) -> Array:
        """Zeros that may start a loop over results of the engines, inside `shard_map` too."""
        if self.axis_name is not None:
            return jnp.zeros(shape, dtype or self.dtype)
        return filled_like(self.blocks[0], shape, dtype=dtype or self.dtype)

    def replaced(self, stack: PyTree) -> "Rows":
        """New values for the same clients."""
        new = Rows.of(stack)
        return dataclasses.replace(
            self, blocks=new.blocks, layout=new.layout, mixing=None, gram=None, axis_name=None
        )

    def scaled(self, factors: Array) -> "Rows":
        """Each row times its factor. A factor of zero gives a zero row, whatever the row held."""
        gram = None
        if self.gram is not None and self.gram.has_origin:
            weights = jnp.diag(jnp.append(factors, 1)).at[:-1, -1].set(1 - factors)
            gram = self.gram.mixed(weights, jnp.ones(self.n, bool))
        return self._mapped(factors, factors != 0, None, gram)

    def mixed(self, weights: Array, valid: Array, void: Array | None = None) -> "Rows":
        """Averages of the `valid` rows, one for each row of `weights`, which sums to 1; NaN where `void`."""
        weights = jnp.where(valid[None], weights, 0)
        gram = None
        if self.gram is not None:
            points = weights
            if self.gram.has_origin:
                points = jnp.pad(weights, (0, 1)).at[-1, -1].set(1)
            gram = self.gram.mixed(points, jnp.ones(len(weights), bool) if void is None else ~void)
        return self._mapped(weights, valid, void, gram)

    def selected(self, picks: Array, valid: Array, void: Array) -> "Rows":
        """As `mixed`, where each row of `picks` that is not `void` has a single 1, at a valid row."""
        rows = self.mixed(picks, valid, void)
        if self.mixing is not None or rows.mixing is None:
            return rows
        return dataclasses.replace(rows, mixing=rows.mixing._replace(picked=jnp.argmax(picks, axis=1)))

    def _mapped(self, matrix: Array, usable: Array, void: Array | None, gram: Gram | None) -> "Rows":
        mixing = Mixing(matrix, usable, void)
        if self.mixing is not None:
            mixing = Mixing(compose(matrix, self.mixing.matrix), self.mixing.usable, void)
        return dataclasses.replace(self, mixing=mixing, gram=gram, sources=compose(matrix, self.sources))
