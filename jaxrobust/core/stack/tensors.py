"""Calling a function of JAX arrays on torch tensors. Whoever holds a tensor has imported torch, so this does not."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.kernels import host

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_COPIED_VALUES = 2**15  # Copying up to this many values is quicker than DLPack's handshake.


def tensor_type() -> Any:
    """The second argument of an `isinstance` that finds tensors."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def to_numpy(value: Any) -> np.ndarray:
    """Any array as NumPy's, without its gradient. A tensor on the CPU shares its memory with the result."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    dtype = value.dtype
    if dtype is torch.bfloat16 or (dtype.itemsize == 1 and dtype.is_floating_point):  # NumPy lacks these.
        bits = value.detach().view(torch.int16 if dtype is torch.bfloat16 else torch.int8)
        return to_numpy(bits).view(jnp.dtype(str(dtype).removeprefix("torch.")))
    array: np.ndarray = value.numpy(force=True)
    return array


def to_array(value: Any) -> Any:
    """A tensor as an argument for JAX, without its gradient and if possible without a copy. Other values stay."""
    if not isinstance(value, tensor_type()):
        return value
    if value.is_cuda and jax.default_backend() == "gpu":
        return jax.dlpack.from_dlpack(value.detach().contiguous())
    return to_numpy(value)


def to_tensor(value: Any, device: Any) -> Any:
    """An array as a tensor on a device, which takes over the array's memory if it can. Random keys stay JAX's."""
    torch = sys.modules["torch"]
    if not isinstance(value, np.ndarray | jax.Array) or not isinstance(value.dtype, np.dtype):
        return value
    if isinstance(value, np.ndarray):  # DLPack, as NumPy speaks it, lacks bfloat16.
        if value.dtype.kind != "V":
            return torch.from_numpy(value).to(device)
        bits = torch.from_numpy(value.view(f"int{8 * value.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name)).to(device)
    if device.type != "cuda" and (value.size <= _COPIED_VALUES or jax.default_backend() != "cpu"):
        return to_tensor(np.array(value), device)
    return torch.from_dlpack(value.block_until_ready()).to(device)


def accepts_tensors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Lets a function of a stack take torch tensors, and return tensors if it got any.

    The results are on the device of the largest tensor, and take part in torch's autograd. If a tensor holds float64,
    the call runs with `jax_enable_x64`. A stack may be a list of one-dimensional tensors, which are its rows.

    Args:
        function: A function or a method whose first argument is a stack.
    """
    place, name = next(
        pair for pair in enumerate(inspect.signature(function).parameters) if pair[1] != "self"
    )

    def on_rows(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            return function(*args, **kwargs | {name: host.stacked(kwargs[name])})
        return function(*args[:place], host.stacked(args[place]), *args[place + 1 :], **kwargs)

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if kind := tensor_type():
            leaves, treedef = jax.tree.flatten((args, kwargs))
            if tensors := {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kind)}:
                stack = args[place] if place < len(args) else kwargs.get(name)
                called = on_rows if _is_list_of_rows(stack) else function
                return cast(_Result, _Call(called, treedef, leaves, tensors).result())
        return function(*args, **kwargs)

    return call


def _is_list_of_rows(stack: Any) -> bool:
    """Whether this is a list of flat updates, which is how torch's libraries of robust rules pass them."""
    if not isinstance(stack, list) or not all(
        isinstance(row, tensor_type()) and row.ndim == 1 for row in stack
    ):
        return False
    if len(lengths := {len(row) for row in stack}) > 1:
        raise ValueError(f"the rows have the lengths {sorted(lengths)}; give every client's the same length")
    return bool(stack)


class _Call:
    """A call whose flattened arguments hold `tensors`, which are given by their places among the leaves."""

    def __init__(
        self, function: Callable[..., Any], treedef: Any, leaves: list[Any], tensors: dict[int, Any]
    ):
        if not host.is_eager():
            raise TypeError(
                "JAX cannot trace torch tensors; call it outside jit, grad and vmap, or pass arrays"
            )
        self._torch = torch = sys.modules["torch"]
        self._function, self._treedef, self._leaves, self._tensors = function, treedef, leaves, tensors
        self._device = max(tensors.values(), key=torch.numel).device
        is_double = any(tensor.dtype is torch.float64 for tensor in tensors.values())
        self._precision = jax.enable_x64 if is_double else contextlib.nullcontext
        self._result_tree: Any = None

    def result(self) -> Any:
        torch, tensors = self._torch, list(self._tensors.values())
        if any(
            (tensor.requires_grad and torch.is_grad_enabled())
            or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None  # For torch to refuse.
            for tensor in tensors
        ):
            # The backward pass reads the arguments again. Torch notices a change to a tensor, but not to an array.
            self._leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in self._leaves]
            results = _autograd_function().apply(self, *tensors)
        else:
            results = self.forward(tensors)
        return self._result_tree.unflatten(results)

    def _on_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        leaves = list(self._leaves)
        for place, array in zip(self._tensors, arrays, strict=True):
            leaves[place] = array
        args, kwargs = self._treedef.unflatten(leaves)
        results, self._result_tree = jax.tree.flatten(self._function(*args, **kwargs))
        return results

    def forward(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        with self._precision():
            return self._to_tensors(self._on_arrays(list(map(to_array, tensors))))

    def _to_tensors(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Tensors can be overwritten, so each gets memory that no argument and no other result has."""
        seen, tensors = set(map(id, self._leaves)), []
        for array in arrays:
            is_shared = isinstance(array, np.ndarray) or (id(array) in seen and isinstance(array, jax.Array))
            tensors.append(to_tensor(array.copy() if is_shared else array, self._device))
            seen.add(id(array))
        return tuple(tensors)

    def backward(self, tensors: Sequence[Any], wanted: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
        """The gradients of the `wanted` tensors, from those of the results, of which the unused have None."""
        used = [i for i, gradient in enumerate(gradients) if gradient is not None]
        with self._precision():
            arrays = list(map(to_array, tensors))

            def of_wanted(varied: dict[int, Any]) -> list[Any]:
                results = self._on_arrays([varied.get(i, array) for i, array in enumerate(arrays)])
                return [results[i] for i in used]

            _, pull_back = jax.vjp(of_wanted, {i: array for i, array in enumerate(arrays) if wanted[i]})
            (found,) = pull_back([to_array(gradients[i]) for i in used])
            # A gradient may be its result's own, or that of another argument.
            return [
                to_tensor(found[i].copy(), tensor.device) if wanted[i] else None
                for i, tensor in enumerate(tensors)
            ]


@functools.cache
def _autograd_function() -> Any:
    autograd = sys.modules["torch"].autograd

    class JaxFunction(autograd.Function):  # type: ignore[misc, name-defined]
        @staticmethod
        def forward(context: Any, call: _Call, *tensors: Any) -> tuple[Any, ...]:
            context.call = call
            context.save_for_backward(*tensors)
            context.set_materialize_grads(False)
            return call.forward(tensors)

        @staticmethod
        @autograd.function.once_differentiable  # type: ignore[untyped-decorator]
        def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
            return None, *context.call.backward(
                context.saved_tensors, context.needs_input_grad[1:], gradients
            )

    return JaxFunction
