"""Checking that a pytree is a stack, and converting between its leaves and flat coordinates."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxrobust.core.kernels import split_columns

PyTree: TypeAlias = Any
"""The type of any pytree, such as one update or a stack of them."""

Real: TypeAlias = float | Array
"""The type of a real hyperparameter, which may be traced."""

Mask: TypeAlias = ArrayLike | Sequence[bool] | None
"""The type of `present`: one boolean for each row, or None if all rows are present."""

Count: TypeAlias = int | Array
"""The type of a number of rows, which is a traced integer when rows may be absent."""


@functools.lru_cache(maxsize=64)
def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def working_dtype(*dtypes: Any) -> np.dtype[Any]:
    """The dtype to compute in: float64 if any input has it, and otherwise float32, also for half precision."""
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def outline(update: PyTree, n: int) -> PyTree:
    """The shapes and dtypes of a stack of `n` such updates."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *np.shape(x)), jnp.result_type(x)), update)


def _describe(path: Any) -> str:
    return f"leaf {jax.tree_util.keystr(path)}" if path else "the array"


def refuse_list_of_clients(stack: PyTree) -> None:
    """Refuses a list of entries of the same shapes, which could equally well be clients or layers."""
    if not isinstance(stack, list) or len(stack) < 2:
        return
    forms = {(jax.tree.structure(entry), tuple(map(np.shape, jax.tree.leaves(entry)))) for entry in stack}
    if len(forms) == 1:
        raise TypeError(
            f"got a list of {len(stack)} like-shaped entries, which could be clients or layers; "
            "use jr.stack(entries) if they are clients, or tuple(entries) if they are layers"
        )


@functools.lru_cache(maxsize=256)
def _float_dtypes(given: tuple[Any, ...], default: np.dtype[Any]) -> tuple[np.dtype[Any] | None, ...]:
    """Each leaf's dtype in JAX, or None if it is no float. `default` is JAX's float, and so tells if x64 is on."""
    dtypes: list[Any] = [jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) for dtype in given]
    if all(jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_ for dtype in dtypes):
        return (default,) * len(dtypes)
    return tuple(np.dtype(dtype) if is_float(dtype) else None for dtype in dtypes)


def _refuse_shapes(stack: PyTree) -> None:
    """Says why the leaves have no client axis in common."""
    leaves = jax.tree.leaves_with_path(stack)
    if not leaves:
        raise ValueError("the stack has no arrays; pass a pytree whose leaves have a leading client axis")
    for path, leaf in leaves:
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{_describe(path)} has no client axis; build the stack with jr.stack or jax.vmap"
            )
    first, n = leaves[0][0], leaves[0][1].shape[0]
    path, leaf = next((path, leaf) for path, leaf in leaves if leaf.shape[0] != n)
    raise ValueError(
        f"leaves disagree on the number of clients: {_describe(first)} has {n} rows but "
        f"{_describe(path)} has {leaf.shape[0]}; give every leaf the same leading client axis"
    )


def _refuse_dtype(stack: PyTree, index: int) -> None:
    path, leaf = jax.tree.leaves_with_path(stack)[index]
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    raise TypeError(
        f"{_describe(path)} has dtype {dtype}, but updates are real floats; leave it out "
        "(set it to None, or pass only the parameters, as in nnx.state(model, nnx.Param)) or cast it. "
        "For a torch state_dict, use jaxrobust.integrations.state_dicts.aggregate_state_dicts"
    )


def overflows(values: Any) -> bool:
    """Whether a NumPy array holds integers that would wrap round in jax's, which have 32 bits by default."""
    if not isinstance(values, np.ndarray | np.integer) or values.dtype.kind not in "iu" or not values.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
    return bool(values.min() < limits.min or values.max() > limits.max)


def count_rows(stack: PyTree) -> int:
    """Checks a stack and returns its number of rows, at once if it is a single array of floats."""
    if getattr(getattr(stack, "dtype", None), "kind", None) == "f" and stack.shape:
        return int(stack.shape[0])
    if any(map(overflows, jax.tree.leaves(stack))):
        raise ValueError("the stack holds integers that would wrap round in JAX's 32 bits; cast it to floats")
    return Layout.of(stack)[1]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The tree structure, shapes and dtypes of one client's update.

    Attributes:
        treedef: The structure of the tree.
        shapes: The shape of each leaf, without the client axis.
        dtypes: The float dtype of each leaf.
    """

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype[Any], ...]

    @staticmethod
    def of(stack: PyTree) -> tuple["Layout", int]:
        """Checks a stack, and returns the layout of its updates and its number of rows.

        Args:
            stack: A stack of arrays or `jax.ShapeDtypeStruct`s. If all its leaves are integers, they count as
                floats.
        """
        leaves, treedef = jax.tree.flatten(stack)
        shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in leaves]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            _refuse_shapes(stack)
        dtypes: Any = _float_dtypes(
            tuple(leaf.dtype for leaf in leaves), jax.dtypes.canonicalize_dtype(float)
        )
        for index, dtype in enumerate(dtypes):
            if dtype is None:
                _refuse_dtype(stack, index)
        return Layout(treedef, tuple(shape[1:] for shape in shapes), dtypes), shapes[0][0]

    @staticmethod
    def of_update(update: PyTree) -> "Layout":
        """The layout of one update, which has no client axis."""
        return Layout.of(outline(update, 1))[0]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of coordinates in each leaf."""
        return tuple(map(math.prod, self.shapes))

    @property
    def size(self) -> int:
        """The total number of coordinates, d."""
        return sum(self.sizes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of flat vectors: float64 if any leaf has it, and otherwise float32."""
        return working_dtype(*self.dtypes)

    def widened(self) -> "Layout":
        """This layout with half precision raised to float32, for state that accumulates over many steps."""
        return dataclasses.replace(self, dtypes=tuple(map(working_dtype, self.dtypes)))

    def zeros(self, *leading: int) -> PyTree:
        """An update of zeros, or a stack of them.

        Args:
            *leading: Nothing for one update, or the number of rows for a stack.
        """
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return self.treedef.unflatten([jnp.zeros((*leading, *shape), dtype) for shape, dtype in pairs])

    def flatten(self, update: PyTree, name: str = "the update") -> Array:
        """Turns one update into a `(d,)` vector.

        Args:
            update: A pytree with this layout and no client axis, such as `context.server_update`.
            name: What to call it in the error message if it does not match.
        """
        leaves, treedef = jax.tree.flatten(update)
        shapes = tuple(map(jnp.shape, leaves))
        if treedef != self.treedef or shapes != self.shapes:
            raise ValueError(
                f"{name} must look like one row of the stack, without a client axis: "
                f"expected {self.treedef} with shapes {self.shapes}, got {treedef} with shapes {shapes}"
            )
        return lax.concatenate([jnp.asarray(leaf, self.dtype).ravel() for leaf in leaves], 0)

    def unflatten(self, flat: Array) -> PyTree:
        """Turns flat coordinates back into a pytree with this layout.

        Args:
            flat: A `(d,)` vector, which becomes one update, or an `(m, d)` matrix, which becomes a stack.
        """
        if flat.shape[-1:] != (self.size,):
            raise ValueError(f"expected {self.size} coordinates on the last axis, got shape {flat.shape}")
        return self.from_blocks(split_columns(flat, self.sizes))

    def from_blocks(self, blocks: Any) -> PyTree:
        """Builds the tree from `blocks`, which hold each leaf with its coordinates flattened to one axis."""
        parts = zip(blocks, self.shapes, self.dtypes, strict=True)
        return self.treedef.unflatten(
            [block.reshape(*block.shape[:-1], *shape).astype(dtype) for block, shape, dtype in parts]
        )


def check_rows_like(layout: Layout, result: PyTree, owner: str) -> None:
    """Refuses a stack that `owner` returned unless its rows have the tree and shapes of `layout`."""
    found, _ = Layout.of(result)
    if (found.treedef, found.shapes) != (layout.treedef, layout.shapes):
        raise ValueError(
            f"{owner} must return a stack whose rows have shapes {layout.shapes} in the tree {layout.treedef}, "
            f"but got rows of {found.shapes} in {found.treedef}"
        )
