"""One pass over the data: a kernel over the columns of a stack, on any number of devices.

A kernel is `kernel(shard, *vectors, *args)`, and a formula `formula(tile, *vectors, *args)`. `vectors` are the
same columns of `(d,)` arrays, and `args` are small arrays. Neither may close over traced values.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxrobust.core import kernels
from jaxrobust.core.kernels import split_columns
from jaxrobust.core.kernels.plain import passes
from jaxrobust.core.kernels.shard import Formula, Shard
from jaxrobust.core.numerics import joined, with_derivative_of
from jaxrobust.core.stack import sharding
from jaxrobust.core.stack.layout import Count, PyTree
from jaxrobust.core.stack.rows import Rows

Kernel = Callable[..., Any]

_FEW_VALUES = 2**14  # on so few, every platform does best to join the leaves


def with_counts(function: Kernel, *counts: Count) -> tuple[Kernel, tuple[Count, ...]]:
    """A kernel or formula whose last arguments are `counts`, and the `args` to run it with.

    Python ints are bound at once, so that they still prune a sorting network.
    """
    if all(isinstance(count, int) for count in counts):
        return lambda *inputs: function(*inputs, *counts), ()
    return function, tuple(jnp.asarray(count, jnp.int32) for count in counts)


def _padded(array: Array, multiple: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def _on_mesh(kernel: Kernel, summed: Any, mesh: Any, rows: Rows, vectors: Sequence[Array], args: Any) -> Any:
    axes, devices = tuple(mesh.auto_axes), sharding.device_count(mesh)
    blocks = [block for block in rows.blocks if block.shape[1]]
    sizes = [block.shape[1] for block in blocks]

    def on_device(blocks: list[Array], parts: list[list[Array]], small: Any) -> Any:
        def leaving(is_sum: bool, result: Array) -> Any:
            if is_sum:
                return lax.psum(result, axes)
            return [part.T for part in split_columns(result, [block.shape[1] for block in blocks])]

        mixing, args = small
        results = kernel(Shard(blocks, mixing, rows.dtype, rows.d), *map(jnp.concatenate, parts), *args)
        return jax.tree.map(leaving, summed, results)

    def whole(is_sum: bool, result: Any) -> Any:
        if is_sum:
            return result
        return jnp.concatenate([part[:size].T for part, size in zip(result, sizes, strict=True)], axis=-1)

    results = jax.shard_map(
        on_device,
        mesh=mesh,
        axis_names=set(axes),
        in_specs=(P(None, axes), P(axes), P()),
        out_specs=jax.tree.map(lambda is_sum: P() if is_sum else P(axes), summed),
    )(
        [_padded(block, devices) for block in blocks],
        [[_padded(part, devices) for part in split_columns(vector, sizes)] for vector in vectors],
        (rows.mixing, args),
    )
    return jax.tree.map(whole, summed, results)


def _on_manual_axis(kernel: Kernel, summed: Any, rows: Rows, vectors: Sequence[Array], args: Any) -> Any:
    axis, width = rows.axis_name, rows.blocks[0].shape[1]
    start = lax.axis_index(axis) * width
    parts = [lax.dynamic_slice_in_dim(_padded(v, lax.axis_size(axis)), start, width) for v in vectors]

    def whole(is_sum: bool, result: Array) -> Any:
        if is_sum:
            return lax.psum(result, axis)
        return lax.all_gather(result, axis, axis=result.ndim - 1, tiled=True, to="invarying")[..., : rows.d]

    return jax.tree.map(
        whole, summed, kernel(Shard(rows.blocks, rows.mixing, rows.dtype, rows.d), *parts, *args)
    )


def on_devices(kernel: Kernel, summed: Any, rows: Rows, vectors: Sequence[Array], args: Sequence[Any]) -> Any:
    """Runs a kernel on each device's columns. `summed` says of each result whether to add it up, or else join it."""
    rows = rows.absent_as_nan()
    if rows.axis_name is not None:
        return _on_manual_axis(kernel, summed, rows, vectors, args)
    if rows.d and (mesh := sharding.mesh_of(rows.blocks)) is not None:
        return _on_mesh(kernel, summed, mesh, rows, vectors, args)
    return kernel(Shard(rows.blocks, rows.mixing, rows.dtype, rows.d), *vectors, *args)


def _as_kernel(read: Kernel, formula: Formula, vector_count: int) -> Kernel:
    """The kernel that gives a formula the columns as `read` cuts them."""

    def kernel(shard: Shard, *inputs: Any) -> Any:
        vectors, args = inputs[:vector_count], inputs[vector_count:]
        if len(shard.blocks[0]) * shard.width <= _FEW_VALUES:
            return formula(shard.read(joined(shard.blocks, shard.dtype)), *inputs)
        return read(lambda *columns: formula(*columns, *args), shard, *vectors)

    return kernel


def plainly(formula: Formula, summed: bool, rows: Rows, vectors: Sequence[Array], args: Sequence[Any]) -> Any:
    """A pass without loops on every platform, which autodiff handles well."""
    read = passes.sum_columns if summed else passes.map_columns
    return on_devices(_as_kernel(read, formula, len(vectors)), summed, rows, vectors, args)


def run_pass(
    kernel: Kernel,
    rows: Rows,
    *vectors: Array,
    args: Sequence[Any] = (),
    summed: bool = False,
    derivative: Formula,
) -> Array:
    """A kernel's result over all the columns, with the derivative of a formula."""
    inputs = (dataclasses.replace(rows, gram=None, sources=None, temperature=None), vectors, tuple(args))
    value: Array = on_devices(kernel, summed, *lax.stop_gradient(inputs))
    if jnp.issubdtype(value.dtype, jnp.floating):
        value = with_derivative_of(functools.partial(plainly, derivative, summed), value, *inputs)
    return value


def map_columns(
    formula: Formula, rows: Rows, *vectors: Array, args: Sequence[Any] = (), elementwise: bool = False
) -> Array:
    """Applies `formula(tile, *vectors, *args)`, from an `(n, width)` tile to `(..., width)`, and returns `(..., d)`.

    The formula gets the tile's own columns of each `(d,)` vector, and `args` whole; it may not close over traced
    values. `elementwise` says that it is one loop, which needs no temporary.
    """
    read = functools.partial(kernels.map_columns, elementwise=elementwise)
    return run_pass(_as_kernel(read, formula, len(vectors)), rows, *vectors, args=args, derivative=formula)


def sum_columns(
    formula: Formula, rows: Rows, *vectors: Array, args: Sequence[Any] = (), derivative: Formula | None = None
) -> Array:
    """Adds up `formula(tile, *vectors, *args)` over all tiles. Columns of zeros must add nothing."""
    kernel = _as_kernel(kernels.sum_columns, formula, len(vectors))
    return run_pass(kernel, rows, *vectors, args=args, summed=True, derivative=derivative or formula)


def to_stack(rows: Rows) -> PyTree:
    """The rows as a pytree again, with their mixing applied. Absent rows are NaN."""
    rows = rows.absent_as_nan()
    if rows.axis_name is not None:
        return rows.layout.unflatten(map_columns(lambda tile: tile, rows))
    if rows.mixing is None:
        return rows.layout.from_blocks(rows.blocks)
    mesh = sharding.mesh_of(rows.blocks)
    # Left free, XLA would gather the stack to mix it straight into the caller's client shards.
    mixed = [sharding.as_block(rows.mixing.apply(block.astype(rows.dtype)), mesh) for block in rows.blocks]
    return rows.layout.from_blocks(mixed)
