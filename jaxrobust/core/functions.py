"""The public functions of a stack: checking, joining and flattening it, and its norms, distances and weighted sums."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrobust.core.components.component import compiled
from jaxrobust.core.engines import geometry
from jaxrobust.core.kernels import host
from jaxrobust.core.numerics import joined, safe_sqrt
from jaxrobust.core.stack import sharding
from jaxrobust.core.stack.layout import Layout, PyTree, count_rows, refuse_list_of_clients
from jaxrobust.core.stack.rows import Rows
from jaxrobust.core.stack.tensors import accepts_tensors


def checked(updates: PyTree) -> PyTree:
    """Checks that a pytree is a stack, and returns it unchanged.

    Args:
        updates: A pytree whose leaves should share a leading client axis.

    Raises:
        ValueError: If the tree has no arrays, a leaf has no client axis, or the leaves disagree on its length.
        TypeError: If floats are mixed with other dtypes, or the tree is a list of entries of the same shapes, which
            could be either clients or layers.
    """
    refuse_list_of_clients(updates)
    count_rows(updates)
    return updates


def _check_alike(trees: Sequence[PyTree], what: str, skipped_axes: int) -> None:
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
    """Stacks the updates of several clients along a new leading axis.

    Args:
        updates: One pytree for each client. All must have the same structure and the same shapes.

    Returns:
        A stack, which has the structure of one update and a leading client axis on every leaf.

    Examples:
        >>> stack([{"t": 1.0}, {"t": 2.0}])
        {'t': Array([1., 2.], dtype=float32)}
    """
    clients = tuple(updates)
    if not clients:
        raise ValueError("stack got no updates; pass at least one")
    return _stack(clients)


@accepts_tensors
def _stack(clients: tuple[PyTree, ...]) -> PyTree:
    def stacked(*leaves: Any) -> Any:
        rows = host.stacked(leaves)
        return jax.device_put(rows, may_alias=True) if isinstance(rows, np.ndarray) else rows

    _check_alike(clients, "client", 0)
    return jax.tree.map(stacked, *clients)


def join_stacks(first: PyTree, *others: PyTree) -> PyTree:
    """Joins stacks along the client axis, without the checks and the `jit` of `jaxrobust.concat`.

    Use it inside a step, where the stacks are already known to match.

    Args:
        first: The stack whose rows come first.
        *others: Further stacks, whose rows have the same structure and shapes.
    """
    mesh = sharding.mesh_of((first, others))

    def join(*leaves: Array) -> Array:
        # Once the leaves are sharded by coordinate, joining rows needs no communication.
        blocks = [sharding.as_block(jnp.asarray(leaf), mesh) for leaf in leaves]
        return jnp.concatenate(blocks).reshape(sum(map(len, leaves)), *leaves[0].shape[1:])

    return sharding.spread(jax.tree.map(join, first, *others), mesh)


_concat = compiled(join_stacks)


@accepts_tensors
def concat(first: PyTree, *others: PyTree) -> PyTree:
    """Joins stacks along the client axis, such as the honest updates and the forged ones.

    Args:
        first: The stack whose rows come first.
        *others: Further stacks, whose rows have the same structure and shapes.

    Returns:
        One stack with all the rows, in the order given.

    Examples:
        >>> concat(jnp.zeros((4, 2)), jnp.ones((1, 2))).shape
        (5, 2)
    """
    _check_alike([checked(part) for part in (first, *others)], "stack", 1)
    return _concat(first, *others)


@compiled
def _flatten(updates: PyTree) -> Array:
    rows = Rows.of(updates)
    return joined(rows.blocks, rows.dtype)


@accepts_tensors
def flatten(updates: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Turns a stack into a matrix with one row for each client.

    The matrix is a copy of the stack. Half precision is raised to float32.

    Args:
        updates: A stack of n client updates, each with d coordinates in all.

    Returns:
        The `(n, d)` matrix, and a function that restores the original tree and dtypes. That function turns a `(d,)`
            vector into one update, and an `(m, d)` matrix into a stack.

    Examples:
        >>> matrix, unflatten = flatten({"w": jnp.ones((3, 2, 2)), "b": jnp.zeros(3)})
        >>> matrix.shape, unflatten(matrix[0])["w"].shape
        ((3, 5), (2, 2))
    """
    return _flatten(checked(updates)), accepts_tensors(Layout.of(updates)[0].unflatten)


_norms = compiled(lambda updates: geometry.row_norms(Rows.of(updates)), quick=True)

_distances = compiled(lambda updates: safe_sqrt(geometry.squared_distances(Rows.of(updates))))

_squared_distances = compiled(lambda updates: geometry.squared_distances(Rows.of(updates)))


@accepts_tensors
def norms(updates: PyTree) -> Array:
    """The Euclidean norm of each client's update, taken over all its leaves.

    Args:
        updates: A stack of n client updates.

    Returns:
        An `(n,)` array. The norm is infinite for an update that is not finite or whose squared norm overflows.

    Examples:
        >>> norms(jnp.array([[3.0, 4.0], [0.0, jnp.nan]]))
        Array([ 5., inf], dtype=float32)
    """
    lengths: Array = _norms(checked(updates))
    return lengths


@accepts_tensors
def pairwise_distances(updates: PyTree, *, squared: bool = False) -> Array:
    """The Euclidean distance between every two clients' updates, taken over all their leaves.

    The rounding error of a squared distance is relative to the two updates' squared distances from the majority. An
    offset that all updates share therefore costs no accuracy.

    Args:
        updates: A stack of n client updates.
        squared: Whether to return the squared distances.

    Returns:
        An exactly symmetric `(n, n)` array with a zero diagonal. An update that is not finite, or whose squared
            norm overflows, is at an infinite distance from all the others.

    Examples:
        >>> pairwise_distances(jnp.array([0.0, 3.0, 4.0]))[0]
        Array([0., 3., 4.], dtype=float32)
    """
    return jnp.asarray((_squared_distances if squared else _distances)(checked(updates)))


def per_row(rows: Rows, values: Any, name: str) -> Array:
    """Checks that an argument has one number for each row, and casts it to the rows' dtype.

    Args:
        rows: The rows that the numbers belong to.
        values: An array or a sequence of length `len(rows)`.
        name: The argument's name, for the error message.
    """
    array = jnp.asarray(values, rows.dtype)
    if array.shape != (len(rows),):
        raise ValueError(f"{name} has shape {array.shape}; pass one number for each of the {len(rows)} rows")
    return array


@compiled
def _weighted_sum(updates: PyTree, weights: ArrayLike) -> PyTree:
    rows = Rows.of(updates)
    return rows.layout.unflatten(geometry.combine(rows, per_row(rows, weights, "weights")))


@accepts_tensors
def weighted_sum(updates: PyTree, *, weights: ArrayLike) -> PyTree:
    """The sum of the clients' updates, each multiplied by its weight.

    An update of weight zero is left out, even if it holds NaN or infinities.

    Args:
        updates: A stack of n client updates.
        weights: One weight for each client. They are not normalised.

    Returns:
        One update, with the tree and dtypes of the stack.

    Examples:
        >>> weighted_sum(jnp.array([1.0, 3.0, jnp.nan]), weights=jnp.array([0.5, 0.5, 0.0]))
        Array(2., dtype=float32)
    """
    return _weighted_sum(checked(updates), weights)
