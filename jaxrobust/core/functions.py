"""Building stacks, and the engines' results for plain pytrees."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrobust.core.components.component import compiled
from jaxrobust.core.engines import geometry
from jaxrobust.core.numerics import joined, safe_sqrt
from jaxrobust.core.stack import sharding
from jaxrobust.core.stack.layout import Layout, PyTree, refuse_list_of_clients
from jaxrobust.core.stack.rows import Rows


def checked(updates: PyTree) -> PyTree:
    """A user's stack, or an error that says what is wrong with it."""
    refuse_list_of_clients(updates)
    Layout.of(updates)
    return updates


def _check_alike(trees: list[PyTree], what: str, skipped_axes: int) -> None:
    treedef: Any
    first, treedef = jax.tree.flatten_with_path(trees[0])
    for index, tree in enumerate(trees):
        leaves, other = jax.tree.flatten(tree)
        if treedef != other:
            raise ValueError(
                f"{what} {index} is the tree {other}, but {what} 0 is {treedef}; make them alike"
            )
        for (path, expected), leaf in zip(first, leaves, strict=True):
            if jnp.shape(leaf)[skipped_axes:] != jnp.shape(expected)[skipped_axes:]:
                raise ValueError(
                    f"{what} {index}{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, "
                    f"but {jnp.shape(expected)} in {what} 0; make them alike"
                )


def stack(updates: Iterable[PyTree]) -> PyTree:
    """Stacks clients' updates, which share one tree, along a new leading axis.

    >>> stack([{"t": 1.0}, {"t": 2.0}])
    {'t': Array([1., 2.], dtype=float32)}
    """
    clients = list(updates)
    if not clients:
        raise ValueError("stack got no updates; pass at least one")
    _check_alike(clients, "client", 0)
    return jax.tree.map(
        lambda *leaves: jnp.stack([jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]), *clients
    )


def join_stacks(first: PyTree, *others: PyTree) -> PyTree:
    """As `concat`, without its checks, for use inside a step."""
    mesh = sharding.mesh_of((first, others))

    def join(*leaves: Array) -> Array:
        # On coordinate shards, joining rows is local.
        blocks = [sharding.as_block(jnp.asarray(leaf), mesh) for leaf in leaves]
        return jnp.concatenate(blocks).reshape(sum(map(len, leaves)), *leaves[0].shape[1:])

    return sharding.spread(jax.tree.map(join, first, *others), mesh)


_concat = compiled(join_stacks)


def concat(first: PyTree, *others: PyTree) -> PyTree:
    """Joins stacks along the client axis.

    >>> concat(jnp.zeros((4, 2)), jnp.ones((1, 2))).shape
    (5, 2)
    """
    _check_alike([checked(part) for part in (first, *others)], "stack", 1)
    return _concat(first, *others)


@compiled
def _flatten(updates: PyTree) -> Array:
    rows = Rows.of(updates)
    return joined(rows.blocks, rows.dtype)


def flatten(updates: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """The stack as an `(n, d)` matrix, and a function that turns a `(d,)` vector or a matrix back into a tree.

    >>> matrix, unflatten = flatten({"w": jnp.ones((3, 2, 2)), "b": jnp.zeros(3)})
    >>> matrix.shape, unflatten(matrix[0])["w"].shape
    ((3, 5), (2, 2))
    """
    return _flatten(checked(updates)), Layout.of(updates)[0].unflatten


_norms = compiled(lambda updates: geometry.row_norms(Rows.of(updates)))
_distances = compiled(lambda updates: safe_sqrt(geometry.squared_distances(Rows.of(updates))))
_squared_distances = compiled(lambda updates: geometry.squared_distances(Rows.of(updates)))


def norms(updates: PyTree) -> Array:
    """Each row's Euclidean norm over the whole tree; infinite if the row is not finite or its square overflows.

    >>> norms(jnp.array([[3.0, 4.0], [0.0, jnp.nan]]))
    Array([ 5., inf], dtype=float32)
    """
    return jnp.asarray(_norms(checked(updates)))


def pairwise_distances(updates: PyTree, *, squared: bool = False) -> Array:
    """The `n x n` Euclidean distances: exactly symmetric, and infinite to a row that is not finite.

    A squared distance is accurate relative to the two rows' squared distances from the majority, whatever
    offset the rows share.

    >>> pairwise_distances(jnp.array([0.0, 3.0, 4.0]))[0]
    Array([0., 3., 4.], dtype=float32)
    """
    return jnp.asarray((_squared_distances if squared else _distances)(checked(updates)))


def per_row(rows: Rows, values: Any, name: str) -> Array:
    """One number for each row, in the rows' dtype."""
    array = jnp.asarray(values, rows.dtype)
    if array.shape != (len(rows),):
        raise ValueError(f"{name} has shape {array.shape}; pass one number for each of the {len(rows)} rows")
    return array


@compiled
def _weighted_sum(updates: PyTree, weights: ArrayLike) -> PyTree:
    rows = Rows.of(updates)
    return rows.layout.unflatten(geometry.combine(rows, per_row(rows, weights, "weights")))


def weighted_sum(updates: PyTree, *, weights: ArrayLike) -> PyTree:
    """The sum of the rows times their weights. A row of weight zero is skipped, whatever it holds.

    >>> weighted_sum(jnp.array([1.0, 3.0, jnp.nan]), weights=jnp.array([0.5, 0.5, 0.0]))
    Array(2., dtype=float32)
    """
    return _weighted_sum(checked(updates), weights)
