"""A linen model as a run trains and evaluates it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxrobust.experiments.data.datasets import Examples
from jaxrobust.experiments.tasks import Classification, Task

_CLASSIFICATION = Classification()


@dataclass(frozen=True)
class Network:
    """A linen model and its task, as the functions that training and evaluation need."""

    module: Any
    task: Task = _CLASSIFICATION
    own_loss: Callable[..., Any] | None = None  # In place of the task's.

    def init(self, key: jax.Array, x: Any) -> tuple[Any, Any]:
        """The parameters, and the other collections or None."""
        variables = dict(self.module.init({"params": key, "dropout": key}, x, train=False))
        return variables.pop("params"), variables or None

    def shapes(self, x: Any) -> tuple[Any, Any]:
        """Those of what `init` returns."""
        shapes: tuple[Any, Any] = jax.eval_shape(lambda x: self.init(jax.random.key(0), x), x)
        return shapes

    def outputs(self, params: Any, model_state: Any, x: jax.Array) -> Any:
        return self._apply(params, model_state or {}, x, jax.random.key(0), train=False)[0]

    def loss(self, params: Any, batch: Examples, *, key: jax.Array) -> Any:
        return self.loss_and_state(params, batch, model_state={}, key=key)[0]

    def loss_and_state(self, params: Any, batch: Examples, *, model_state: Any, key: jax.Array) -> Any:
        x, y = batch
        outputs, model_state = self._apply(params, model_state, x, key, train=True)
        return self.mean_loss(self.task.aligned(outputs, y.shape), jnp.asarray(y)), model_state

    def mean_loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean((self.own_loss or self.task.loss)(outputs, targets))

    def _apply(self, params: Any, model_state: Any, x: Any, key: jax.Array, *, train: bool) -> Any:
        variables = {"params": params, **model_state}
        if not train:
            return self.module.apply(variables, x, train=False), model_state
        return self.module.apply(variables, x, train=True, rngs={"dropout": key}, mutable=list(model_state))
