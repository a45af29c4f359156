"""A linen classifier as a run trains and evaluates it."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from jaxrobust.experiments.data.datasets import Examples


@dataclass(frozen=True)
class Network:
    """A linen classifier as the functions that training and evaluation need."""

    module: Any

    def init(self, key: jax.Array, x: Any) -> tuple[Any, Any]:
        """The parameters, and the other collections or None."""
        variables = dict(self.module.init({"params": key, "dropout": key}, x, train=False))
        return variables.pop("params"), variables or None

    def logits(self, params: Any, model_state: Any, x: jax.Array) -> Any:
        return self.module.apply({"params": params, **(model_state or {})}, x, train=False)

    def loss(self, params: Any, batch: Examples, *, key: jax.Array) -> Any:
        return self.loss_and_state(params, batch, model_state={}, key=key)[0]

    def loss_and_state(self, params: Any, batch: Examples, *, model_state: Any, key: jax.Array) -> Any:
        x, y = batch
        logits, model_state = self.module.apply(
            {"params": params, **model_state}, x, train=True, rngs={"dropout": key}, mutable=list(model_state)
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), model_state
