"""Top-k: each client sends its values of largest magnitude."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import Context, Layout, PyTree, Sparsifier, compiled, static
from jaxrobust.sparsify.budget import INDEX_BYTES, Scope, check_budget, kept_count


class TopK(Sparsifier, name="top_k"):
    """Keeps each client's k values of largest magnitude."""

    fraction: float | None = static(default=None)
    k: int | None = None
    scope: Scope = "leaf"

    def check(self) -> None:
        check_budget(self.name, self.fraction, self.k, self.scope)

    def _counts(self, layout: Layout) -> list[int]:
        sizes = layout.sizes if self.scope == "leaf" else [layout.size]
        return [kept_count(size, self.fraction, self.k) for size in sizes]

    def _blocks(self, updates: PyTree) -> list[Array]:
        """The matrices within whose rows values compete: each leaf, or the whole tree."""
        layout, n = Layout.of(updates)
        parts = zip(jax.tree.leaves(updates), layout.sizes, layout.dtypes, strict=True)
        blocks = [leaf.reshape(n, size).astype(dtype) for leaf, size, dtype in parts]
        if self.scope == "leaf":
            return blocks
        dtype = layout.dtypes[0] if len(set(layout.dtypes)) == 1 else layout.dtype
        return [jnp.concatenate([block.astype(dtype) for block in blocks], axis=1)]

    def _mask(self, updates: PyTree) -> PyTree:
        layout, n = Layout.of(updates)
        masks = engine.largest_masks(self._blocks(updates), self._counts(layout))
        if self.scope == "global":
            masks = list(engine.split_columns(masks[0], layout.sizes))
        return layout.treedef.unflatten(
            [m.reshape(n, *shape) for m, shape in zip(masks, layout.shapes, strict=True)]
        )

    def compress(self, updates: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda kept, leaf: jnp.where(kept, leaf, 0), self._mask(updates), updates), ()

    def message_bytes(self, layout: Layout) -> int:
        one_row = jax.eval_shape(lambda: self._blocks(layout.zeros(1)))
        pairs = zip(self._counts(layout), one_row, strict=True)
        return sum(count * (block.dtype.itemsize + INDEX_BYTES) for count, block in pairs)


def top_k(
    updates: PyTree, *, fraction: float | None = None, k: int | None = None, scope: Scope = "leaf"
) -> PyTree:
    """Keeps exactly k values of largest magnitude in each row, and zeroes the rest.

    k is max(1, floor(`fraction` size)), in each leaf or over the `"global"` tree. A leaf smaller than k is kept
    whole. Ties go to the lowest index, and NaN ranks as infinity. Time O(nd) at any k.

    >>> top_k(jnp.array([[1.0, -4.0, 3.0, 2.0]]), fraction=0.5)
    Array([[ 0., -4.,  3.,  0.]], dtype=float32)
    """
    return TopK(fraction, k, scope)(updates)


_mask = compiled(lambda updates, stage: stage._mask(updates))


def top_k_mask(
    updates: PyTree, *, fraction: float | None = None, k: int | None = None, scope: Scope = "leaf"
) -> PyTree:
    """The values that `top_k` keeps, as a stack of booleans.

    >>> top_k_mask(jnp.array([[1.0, -4.0, 3.0]]), k=1)
    Array([[False,  True, False]], dtype=bool)
    """
    return _mask(engine.checked(updates), TopK(fraction, k, scope))
