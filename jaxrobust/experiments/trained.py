"""A model that a run has trained, ready to predict."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrobust.experiments.data.encoding import Encoding
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.models.network import Network
from jaxrobust.experiments.models.weights import fitted
from jaxrobust.experiments.runner import simulation, stages
from jaxrobust.experiments.settings.config import SETTINGS, make_config
from jaxrobust.experiments.store import models, repeating, storage

__all__ = ["TrainedModel", "load_model"]

_CHUNK = 250


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """What `load_model` returns: the `params` and the `model_state` after round number `round`."""

    params: Any
    model_state: Any
    round: int
    _network: Network
    _description: models.Description

    def predict(self, examples: Any) -> np.ndarray:
        """The label, the value or the next token for each example, as the data set's own file would hold it.

        Give the examples as they were stored, and not normalised: an array, a table's rows, or a list of texts.
        """
        x = self._encoding.inputs(examples)
        is_text = self._network.task.kind == "next-token"
        ends = self._encoding.last_positions(examples) if is_text else np.full(len(x), -1)
        predictions = self._over_chunks(_predictions, x, ends)
        if self._network.task.kind != "regression" and (predictions < 0).any():
            raise UserError(
                "the model's outputs are not finite; it has diverged, or the examples are in other units"
            )
        return self._encoding.labels(predictions)

    def outputs(self, x: Any) -> np.ndarray:
        """The network's own outputs, such as logits, for normalised inputs such as those of `load_dataset`."""
        return self._over_chunks(Network.outputs, np.asarray(x))

    @functools.cached_property
    def _encoding(self) -> Encoding:
        return Encoding.from_json(self._description.encoding)

    def _over_chunks(self, function: Any, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        shape = self._description.input_shape
        fits = x.ndim == 2 if self._description.tokens else x.shape[1:] == shape
        if not fits or not len(x):
            raise UserError(
                f"the model takes one or more examples of the shape {shape}, got an array of {x.shape}"
            )
        apply = functools.partial(
            jax.jit(function, static_argnums=0), self._network, self.params, self.model_state
        )
        return np.concatenate(
            [
                apply(*(part[start : start + _CHUNK] for part in (x, *others)))
                for start in range(0, len(x), _CHUNK)
            ]
        )


def _predictions(network: Network, params: Any, model_state: Any, x: jax.Array, ends: jax.Array) -> jax.Array:
    outputs = network.outputs(params, model_state, x)
    outputs = outputs[np.arange(len(x)), ends] if outputs.ndim == 3 else outputs
    has_several = network.task.kind == "regression" and outputs.ndim > 1 and outputs.shape[-1] > 1
    return network.task.predictions(
        network.task.aligned(outputs, (len(x), *outputs.shape[-1:][:has_several]))
    )


def load_model(run: str | Path, *, best: bool = False) -> TrainedModel:
    """The final model of the run in this folder, or with `best` the one that did best on the validation data.

    The path of one of a run's .safetensors files will do too. Loading imports the model's and the task's modules, if
    they are a user's own.
    """
    path = Path(run).expanduser()
    if best and path.is_file():
        raise UserError(f"{path} is one model; with best=True, name the run's folder")
    stored = models.read(path, "best" if best else "final")
    if path.is_dir():
        repeating.make_importable(path)
    description = stored.description or _described_anew(path)
    network = stages.build_network(
        description.model, description.classes, description.input_shape, description.tokens, description.task
    )
    x = jax.ShapeDtypeStruct((1, *description.input_shape), description.input_dtype)
    params, model_state, _ = fitted(stored.arrays, *network.shapes(x), str(path))
    assert stored.round is not None
    return TrainedModel(
        jax.device_put(params), jax.device_put(model_state), stored.round, network, description
    )


def _described_anew(path: Path) -> models.Description:
    """A run of release 0.1.0 did not store its data's scale, so the data set is read for it."""
    if not path.is_dir():
        raise UserError(f"{path} was not written by a run; to train on from it, pass it as --init-from")
    config = storage.read_config(path)
    return simulation.describe(make_config({key: config[key] for key in SETTINGS if key in config}))
