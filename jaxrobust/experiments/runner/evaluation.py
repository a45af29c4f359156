"""Accuracy on the validation, test and backdoor examples."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.experiments.data.datasets import Examples
from jaxrobust.experiments.models.network import Network
from jaxrobust.experiments.runner.simulation import SimulatedRun

_CHUNK = 250


def evaluate(simulation: SimulatedRun, params: Any, model_state: Any) -> dict[str, float]:
    sets = {"val_accuracy": simulation.dataset.validation, "test_accuracy": simulation.dataset.test}
    if simulation.backdoor_test is not None:
        sets["backdoor_accuracy"] = simulation.backdoor_test
    network = simulation.cell.program.network
    params, model_state = jax.device_put((params, model_state))
    return {column: accuracy(network, params, model_state, examples) for column, examples in sets.items()}


def accuracy(network: Network, params: Any, model_state: Any, examples: Examples) -> float:
    """The share classified rightly; NaN if there are no examples."""
    total = len(examples.y)
    if not total:
        return math.nan
    # The last chunk wraps around, so that one compilation serves sets of any size.
    chunks = (np.arange(start, start + _CHUNK) % total for start in range(0, total, _CHUNK))
    labels = [np.asarray(_predict(network, params, model_state, examples.x[chunk])) for chunk in chunks]
    return float(np.mean(np.concatenate(labels)[:total] == examples.y))


@functools.partial(jax.jit, static_argnums=0)
def _predict(network: Network, params: Any, model_state: Any, x: jax.Array) -> jax.Array:
    logits = network.logits(params, model_state, x)
    # argmax calls NaN class 0, which would score a diverged model as a perfect backdoor.
    return jnp.where(jnp.isfinite(logits).all(axis=-1), logits.argmax(axis=-1), -1)
