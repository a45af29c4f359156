"""Wraps an nnx model as `Network` wraps a linen model. It is imported only for such a model, and nnx with it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrobust.core.components.component import names_parameter
from jaxrobust.experiments.models.layers import speed_up
from jaxrobust.experiments.models.network import DenseCall, Network
from jaxrobust.federated.model_state import is_key


@dataclasses.dataclass(frozen=True)
class NNXNetwork(Network):
    """`module` builds the model from `rngs=`. Parameters and model state are flat dicts of plain arrays.

    The model's random streams are no part of its state: each step seeds them from its own key, or all the
    clients of a round would drop out the same units.
    """

    module: Callable[..., Any]

    def init(self, key: jax.Array, x: Any) -> tuple[Any, Any]:
        _, params, _, others = _split(self._build(key))
        return _arrays(params), _arrays(others) or None

    def _build(self, key: jax.Array) -> Any:
        names = ("default", "params", "dropout")
        model = self.module(rngs=nnx.Rngs(**dict(zip(names, jax.random.split(key, len(names)), strict=True))))
        if not isinstance(model, nnx.Module):
            raise TypeError(f"a model that takes rngs must be an nnx.Module, got a {type(model).__name__}")
        return model

    @functools.cached_property
    def _outline(self) -> Any:
        return _split(nnx.eval_shape(lambda: self._build(jax.random.key(0))))

    def _apply(
        self, params: Any, model_state: Any, x: Any, key: jax.Array, *, train: bool
    ) -> tuple[Any, Any]:
        model = self._merged(params, model_state, key)
        logits = _called(model, x, train=train)
        after = _arrays(_split(model)[3])
        return logits, {name: after[name] for name in model_state}  # Without what the call has sown.

    def _dense_calls(self, params: Any, model_state: Any, x: Any) -> tuple[Any, list[DenseCall]]:
        model = self._merged(params, model_state, jax.random.key(0))
        calls: list[DenseCall] = []
        # nnx has no interceptors, but this copy of the model is ours to change.
        for _, layer in list(nnx.iter_graph(model)):
            if isinstance(layer, nnx.Linear | nnx.LinearGeneral | nnx.Embed):
                method = "attend" if isinstance(layer, nnx.Embed) else "__call__"
                object.__setattr__(layer, "__class__", _recording(type(layer), method, calls))
        return _called(model, x, train=False), calls

    def _merged(self, params: Any, model_state: Any, key: jax.Array) -> Any:
        graph, param_shapes, streams, others = self._outline
        model = nnx.merge(
            graph, _filled(param_shapes, params), _seeded(streams, key), _filled(others, model_state)
        )
        for _, layer in nnx.iter_graph(model):
            if isinstance(layer, nnx.Conv):
                speed_up(layer)
        return model


def _called(model: Any, x: Any, *, train: bool) -> Any:
    (model.train if train else model.eval)()
    return model(x, **({"train": train} if names_parameter(model.__call__, "train") else {}))


def _recording(layer: Any, method: str, calls: list[DenseCall]) -> Any:
    """A subclass of the layer whose method adds its input and its result to `calls`."""

    def recorded(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(layer, method)(self, *args, **kwargs)
        calls.append(((*args, *kwargs.values())[0], result))
        return result

    return type(layer)(layer.__name__, (layer,), {method: recorded})


def _split(model: Any) -> Any:
    return nnx.split(model, nnx.Param, nnx.RngState, ...)


_name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")


def _arrays(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {_name(path): jax.random.key_data(leaf) if is_key(leaf) else leaf for path, leaf in leaves}


def _filled(state: Any, arrays: dict[str, Any]) -> Any:
    def stored(path: Any, leaf: Any) -> Any:
        array = arrays[_name(path)]
        return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf) else array

    return jax.tree.map_with_path(stored, state)


def _seeded(streams: Any, key: jax.Array) -> Any:
    """New keys for every stream, and counts of zero."""
    shapes, tree = jax.tree.flatten(streams)
    leaves = [
        jax.random.split(jax.random.fold_in(key, place), leaf.shape)
        if is_key(leaf)
        else jnp.zeros(leaf.shape, leaf.dtype)
        for place, leaf in enumerate(shapes)
    ]
    return jax.tree.unflatten(tree, leaves)
