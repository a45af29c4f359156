"""Top-k and random-k, with which a client sends some of its values, and the wire format of values and indices."""

import dataclasses
import itertools
import math
from fractions import Fraction
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import Context, Layout, PyTree, Sparsifier, check_count, check_real, compiled, static


def uniform_draws(layout: Layout, n: int, context: Context, *, shared: bool = False) -> list[Array]:
    """For each leaf, an `(n, size)` matrix of draws from [0, 1). If they are `shared`, it has one row."""
    key = context.key
    positions = jnp.cumsum(context.get("present", jnp.ones(n, bool))) - 1  # among the rows that are present
    ids = jnp.zeros(1, int) if shared else context.get("client_ids", positions)

    def draws_of(client: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, client), (layout.size,), jnp.float32)

    return list(engine.split_columns(jax.vmap(draws_of)(ids), layout.sizes))


Scope = Literal["leaf", "global"]

_INDEX_BYTES = 4


def kept_count(size: int, fraction: float | None, k: int | None = None) -> int:
    """How many of `size` values to keep: `k` or else max(1, floor(fraction * size)), but at most `size`."""
    # Use the decimal that the user wrote, because in binary 0.29 * 100 falls short of 29.
    wanted = k or max(1, math.floor(Fraction(str(fraction)) * size))
    return min(wanted, size)


class TopK(Sparsifier, name="top_k"):
    """Keeps the k values of largest magnitude in each update, and sets the rest to zero.

    The formula, the arguments and the paper are those of [`top_k`][jaxrobust.sparsify.top_k].
    """

    title = "Top-k"

    fraction: float | None = static(default=None)
    k: int | None = None
    scope: Scope = "leaf"

    def check(self) -> None:
        if (self.fraction is None) == (self.k is None):
            raise ValueError(
                f"{self.name} needs exactly one of fraction and k, got fraction={self.fraction}, k={self.k}"
            )
        check_real(self.name, "fraction", self.fraction, above=0, most=1)
        if self.k is not None:
            check_count(self.name, "k", self.k, least=1)

    def _counts(self, layout: Layout) -> list[int]:
        sizes = layout.sizes if self.scope == "leaf" else [layout.size]
        return [kept_count(size, self.fraction, self.k) for size in sizes]

    def _blocks(self, updates: PyTree) -> list[Array]:
        """The matrices in whose rows the top k are chosen: one for each leaf, or one for the whole tree."""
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
        return sum(count * (block.dtype.itemsize + _INDEX_BYTES) for count, block in pairs)


def top_k(
    updates: PyTree, *, fraction: float | None = None, k: int | None = None, scope: Scope = "leaf"
) -> PyTree:
    r"""Keeps the k values of largest magnitude in each update, and sets the rest to zero.

    $$ C(x)_j = x_j \text{ if } \lvert x_j \rvert \text{ is among the } k \text{ largest, else } 0 $$

    Here $x$ is one leaf of an update or, with `scope="global"`, the whole update. If it has $d$ values, a
    `fraction` keeps $k = \max(1, \lfloor \mathrm{fraction} \cdot d \rfloor)$ of them, and a leaf of fewer
    than $k$ values is kept whole. Exactly $k$ values are kept: ties go to the lowest index, and NaN ranks as
    infinity.

    Clients keep different coordinates, so a coordinate-wise rule on their results returns mostly zeros.

    Args:
        updates: A stack of n client updates.
        fraction: The share of the values to keep. Give either this or `k`.
        k: The number of values to keep. Give either this or `fraction`.
        scope: Whether to choose within each `"leaf"`, or over the `"global"` tree.

    Bound:
        None. It is contractive with alpha = k / d.

    Cost:
        Time O(nd) at any k. A message holds k values and k indices of 32 bits.

    Paper:
        [Stich et al. 2018](https://arxiv.org/abs/1809.07599), "Sparsified SGD with Memory". The method is
        older, and this paper analyses it.

    Examples:
        >>> top_k(jnp.array([[1.0, -4.0, 3.0, 2.0]]), fraction=0.5)
        Array([[ 0., -4.,  3.,  0.]], dtype=float32)
    """
    return TopK(fraction, k, scope)(updates)


_mask = compiled(lambda updates, stage: stage._mask(updates))


@engine.accepts_tensors
def top_k_mask(
    updates: PyTree, *, fraction: float | None = None, k: int | None = None, scope: Scope = "leaf"
) -> PyTree:
    """Marks the values that `top_k` keeps.

    Args:
        updates: A stack of n client updates.
        fraction: The share of the values to keep. Give either this or `k`.
        k: The number of values to keep. Give either this or `fraction`.
        scope: Whether to choose within each `"leaf"`, or over the `"global"` tree.

    Returns:
        A stack of booleans, with the tree and the shapes of `updates`.

    Examples:
        >>> top_k_mask(jnp.array([[1.0, -4.0, 3.0]]), k=1)
        Array([[False,  True, False]], dtype=bool)
    """
    return _mask(engine.checked(updates), TopK(fraction, k, scope))


class RandomK(Sparsifier, name="random_k"):
    """Keeps k random values in each leaf of each update, and by default rescales them to remove the bias.

    The formula, the arguments and the paper are those of [`random_k`][jaxrobust.sparsify.random_k].
    """

    title = "Random-k"
    needs = ("key",)

    fraction: float = static()
    shared: bool = False
    rescale: bool = True

    def check(self) -> None:
        check_real(self.name, "fraction", self.fraction, above=0, most=1)

    def compress(self, updates: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        layout, n = Layout.of(updates)
        counts = [kept_count(size, self.fraction) for size in layout.sizes]
        masks = engine.largest_masks(uniform_draws(layout, n, context, shared=self.shared), counts)

        def keep(leaf: Array, mask: Array, count: int) -> Array:
            gain = mask.shape[1] / count if self.rescale and count else 1.0
            kept = jnp.where(mask.reshape(len(mask), *leaf.shape[1:]), leaf, 0)
            if gain > float(jnp.finfo(leaf.dtype).max):  # an infinite gain would make NaN of the zeros
                return (kept.astype(jnp.float32) * gain).astype(leaf.dtype)
            return kept * gain

        return layout.treedef.unflatten(map(keep, jax.tree.leaves(updates), masks, counts)), ()

    def message_bytes(self, layout: Layout) -> int:
        """The bytes of one update of this `layout`. Only values count, as the server derives indices from the key."""
        pairs = zip(layout.sizes, layout.dtypes, strict=True)
        return sum(kept_count(size, self.fraction) * dtype.itemsize for size, dtype in pairs)

    def variance_bound(self, layout: Layout) -> float | None:
        """The largest d / k - 1 of the leaves of this `layout`, or None without `rescale`, when it is biased."""
        gains = [size / kept_count(size, self.fraction) for size in layout.sizes if size]
        return max(gains, default=1.0) - 1 if self.rescale else None


def random_k(
    updates: PyTree, *, fraction: float, key: Array, shared: bool = False, rescale: bool = True
) -> PyTree:
    r"""Keeps k random values in each leaf of each update, and by default rescales them to remove the bias.

    $$ Q(x)_j = \frac{d}{k} x_j \text{ if } j \in S, \text{ else } 0 $$

    Here $x$ is one leaf of an update, with $d$ values, and $S$ is a random set of
    $k = \max(1, \lfloor \mathrm{fraction} \cdot d \rfloor)$ of its coordinates.

    Args:
        updates: A stack of n client updates.
        fraction: The share of each leaf's values to keep.
        key: The random key from which the coordinates are drawn.
        shared: Whether all clients keep the same coordinates. Coordinate-wise rules need that, or they return
            mostly zeros.
        rescale: Whether to multiply the kept values by $d / k$. Error feedback needs `False`.

    Bound:
        None. It needs a key. With `rescale` it is unbiased with omega = d / k - 1, and without it is
        contractive with alpha = k / d.

    Cost:
        Time O(nd). A message holds only the k values, because the server derives the indices from the key.

    Paper:
        [Stich et al. 2018](https://arxiv.org/abs/1809.07599), "Sparsified SGD with Memory". The method is
        older, and this paper analyses it without the rescaling.

    Examples:
        >>> int(random_k(jnp.ones((1, 8)), fraction=0.25, key=jax.random.key(0)).sum())
        8
    """
    return RandomK(fraction, shared, rescale)(updates, key=key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Message:
    """The sparse messages of n clients, as `encode` returns them.

    Attributes:
        values: The kept values. With `scope="leaf"` this is a tree like the stack, with an `(n, k)` array for
            each leaf. With `scope="global"` it is a single such array.
        indices: The flat int32 index of each value, in the same form.
        layout: The tree, shapes and dtypes of one dense update.
        scope: Whether the indices count within each `"leaf"`, or over the `"global"` tree.
    """

    values: PyTree
    indices: PyTree
    layout: Layout
    scope: Scope = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        """The bytes that all the clients send together."""
        return sum(
            math.prod(leaf.shape) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves((self.values, self.indices))
        )


@compiled
def _encode(updates: PyTree, stage: TopK) -> Message:
    layout, _ = Layout.of(updates)
    blocks, counts = stage._blocks(updates), stage._counts(layout)
    indices = [
        jax.vmap(lambda row, k=k: jnp.nonzero(row, size=k)[0])(mask).astype(jnp.int32)
        for mask, k in zip(engine.largest_masks(blocks, counts), counts, strict=True)
    ]
    values = [jnp.take_along_axis(block, at, axis=1) for block, at in zip(blocks, indices, strict=True)]
    if stage.scope == "global":
        return Message(values[0], indices[0], layout, stage.scope)
    return Message(layout.treedef.unflatten(values), layout.treedef.unflatten(indices), layout, stage.scope)


@engine.accepts_tensors
def encode(
    updates: PyTree, *, fraction: float | None = None, k: int | None = None, scope: Scope = "leaf"
) -> Message:
    """Packs the values that `top_k` keeps, with their flat indices in ascending order.

    Args:
        updates: A stack of n client updates.
        fraction: The share of the values to keep. Give either this or `k`.
        k: The number of values to keep. Give either this or `fraction`.
        scope: Whether to choose within each `"leaf"`, or over the `"global"` tree.

    Returns:
        The clients' `Message`.

    Examples:
        >>> message = encode(jnp.array([[1.0, -4.0, 3.0, 2.0]]), k=2)
        >>> message.indices.tolist(), message.values.tolist(), message.nbytes
        ([[1, 2]], [[-4.0, 3.0]], 16)
    """
    layout, _ = Layout.of(engine.checked(updates))
    largest = layout.size if scope == "global" else max(layout.sizes)
    engine.check_indexable("a message", largest, "split the leaf, with scope='leaf'")
    message: Message = _encode(updates, TopK(fraction, k, scope))
    return message


def _scatter(values: Array, indices: Array, size: int) -> Array:
    if values.shape != indices.shape or values.ndim != 2 or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(
            f"a message needs (n, k) values and integer indices, got {jax.typeof(values)} and {jax.typeof(indices)}"
        )

    def one_row(values: Array, indices: Array) -> Array:
        return jnp.zeros(size, values.dtype).at[indices].add(values, mode="drop", wrap_negative_indices=False)

    return jax.vmap(one_row)(values, indices)


@engine.accepts_tensors
@jax.jit
def decode(message: Message) -> PyTree:
    """Rebuilds the dense stack from sparse messages.

    A bad index from a Byzantine client harms only that client's update. An index that is negative or out of
    range is dropped, and the values at a repeated index are added up.

    Args:
        message: The clients' `Message`.

    Returns:
        A stack of n updates, with zeros where no value was sent.

    Examples:
        >>> decode(encode(jnp.array([[1.0, -4.0, 3.0, 2.0]]), k=2))
        Array([[ 0., -4.,  3.,  0.]], dtype=float32)
    """
    layout = message.layout
    if message.scope == "global":
        return layout.unflatten(_scatter(message.values, message.indices, layout.size))
    parts = zip(jax.tree.leaves(message.values), jax.tree.leaves(message.indices), layout.sizes, strict=True)
    return layout.from_blocks(list(itertools.starmap(_scatter, parts)))
