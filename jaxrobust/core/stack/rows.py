"""The engines' view of a stack: an `n x d` matrix, with mixing that is applied only when it is read."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.numerics import distances_from_products, filled_like, matmul, safe_sqrt
from jaxrobust.core.stack import sharding
from jaxrobust.core.stack.layout import Count, Layout, PyTree
from jaxrobust.core.stack.mixing import Mixing, compose


class Gram(NamedTuple):
    """Inner products of the rows about a central point."""

    matrix: Array  # zero for invalid rows. One further row and column, if there, stand for the origin
    valid: Array  # the rows that are finite, with a finite squared norm

    @property
    def squared_distances(self) -> Array:
        return distances_from_products(self.matrix, self.valid)

    def distances_to_average(self, weights: Array) -> Array:
        """Each row's distance to the rows' weighted mean, without reading the data."""
        pull = matmul(self.matrix, weights)
        return safe_sqrt(jnp.diagonal(self.matrix) - pull + (matmul(weights, pull) - pull))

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
    """A stack as stages receive it: `len(rows)` rows of `d` coordinates, read through `jaxrobust.engine`.

    `count` of them are present. The others read as NaN, so the engine never selects them. Clipping and mixing
    only update small matrices, so a chain never writes the stack out again.
    """

    blocks: tuple[Array, ...]  # each leaf as a matrix, in its own dtype
    layout: Layout
    mixing: Mixing | None = None
    gram: Gram | None = None
    sources: Array | None = None  # each row in terms of the original clients; a matrix or a diagonal
    sources_unknown: bool = dataclasses.field(default=False, metadata={"static": True})
    temperature: Array | None = None  # set by `smooth`
    present: Array | None = None  # a mask, or None if no row can be absent
    # Set by `across`: the single block is this device's coordinate shard along that manual mesh axis.
    axis_name: Any = dataclasses.field(default=None, metadata={"static": True})

    @staticmethod
    def of(stack: PyTree, present: Array | None = None) -> "Rows":
        """The rows of a stack, or those of them that a mask marks as present."""
        layout, n = Layout.of(stack)
        if n == 0:
            raise ValueError("the stack has no rows; pass at least one client")
        pairs = zip(jax.tree.leaves(stack), layout.dtypes, strict=True)
        leaves = [jnp.asarray(leaf).astype(dtype) for leaf, dtype in pairs]
        mesh = sharding.mesh_of(leaves)
        return Rows(tuple(sharding.as_block(leaf, mesh) for leaf in leaves), layout, present=present)

    def __len__(self) -> int:
        return len(self.blocks[0] if self.mixing is None else self.mixing.matrix)

    @property
    def count(self) -> Count:
        """The n of a paper's formula: the number of rows that are present."""
        return len(self) if self.present is None else jnp.sum(self.present, dtype=jnp.int32)

    @property
    def n(self) -> int:
        if self.present is not None:
            raise ValueError(
                "rows.n is ambiguous when rows may be absent; use rows.count for the number that are present, "
                "and len(rows) for a shape"
            )
        return len(self)

    def where_present(self, values: Array, otherwise: Any) -> Array:
        """`values`, which have one entry for each row on their last axis, with `otherwise` for absent rows."""
        if self.present is None:
            return values
        return jnp.where(jnp.broadcast_to(self.present, values.shape), values, otherwise)

    def position(self, index: Count) -> Count:
        """Where the present row with this index is. A negative index counts from the last."""
        if self.present is None:
            return index % len(self) if isinstance(index, int) else index
        index = jnp.where(index < 0, index + self.count, jnp.minimum(index, self.count - 1))
        return jnp.sum(jnp.cumsum(self.present, dtype=jnp.int32) <= index, dtype=jnp.int32)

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
        gram, factors = None, self.where_present(factors, 0)
        if self.gram is not None and self.gram.has_origin:
            weights = jnp.diag(jnp.append(factors, 1)).at[:-1, -1].set(1 - factors)
            gram = self.gram.mixed(weights, self.where_present(jnp.ones(len(self), bool), False))
        return self._mapped(factors, factors != 0, None, gram, self.present)

    def mixed(
        self, weights: Array, valid: Array, void: Array | None = None, *, present: Array | None = None
    ) -> "Rows":
        """Averages of the `valid` rows, one for each row of `weights`, which sums to 1.

        `void` marks the averages that are NaN, and `present` those that are present. If there is one for each
        row, they are by default present where the rows are.
        """
        valid = self.where_present(valid, False)
        weights, gram = jnp.where(valid[None], weights, 0), None
        if present is None and len(weights) == len(self):
            present = self.present
        if self.gram is not None:
            points = jnp.pad(weights, (0, 1)).at[-1, -1].set(1) if self.gram.has_origin else weights
            finite = jnp.ones(len(weights), bool) if void is None else ~void
            gram = self.gram.mixed(points, finite if present is None else finite & present)
        return self._mapped(weights, valid, void, gram, present)

    def selected(self, picks: Array, valid: Array, *, present: Array | None = None) -> "Rows":
        """As `mixed`, where each row of `picks` has a single 1. It is NaN if that is at no valid row."""
        rows = self.mixed(picks, valid, ~jnp.any((picks != 0) & valid[None], axis=1), present=present)
        if self.mixing is not None or rows.mixing is None:
            return rows
        return dataclasses.replace(rows, mixing=rows.mixing._replace(picked=jnp.argmax(picks, axis=1)))

    def _mapped(
        self, matrix: Array, usable: Array, nan_rows: Array | None, gram: Gram | None, present: Array | None
    ) -> "Rows":
        mixing = Mixing(matrix, usable, nan_rows)
        if self.mixing is not None:
            mixing = Mixing(compose(matrix, self.mixing.matrix), self.mixing.usable, nan_rows)
        sources = compose(matrix, self.sources)
        return dataclasses.replace(self, mixing=mixing, gram=gram, sources=sources, present=present)

    def absent_as_nan(self) -> "Rows":
        """All rows as present, with NaN in place of the absent ones."""
        if self.present is None:
            return self
        mixing = self.mixing or Mixing(jnp.ones(len(self), self.dtype), self.present)
        nan_rows = ~self.present if mixing.nan_rows is None else mixing.nan_rows | ~self.present
        return dataclasses.replace(self, mixing=mixing._replace(nan_rows=nan_rows), present=None)

    def absent_as_zero(self) -> "Rows":
        """All rows as present, with zeros in place of the absent ones."""
        if self.present is None:
            return self
        nan_rows = None if self.mixing is None else self.mixing.nan_rows
        nan_rows = None if nan_rows is None else nan_rows & self.present
        return self._mapped(self.present.astype(self.dtype), self.present, nan_rows, None, None)
