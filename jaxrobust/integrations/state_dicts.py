"""A rule on torch's `state_dict`s, or any flat dicts of arrays. It never imports torch."""

import functools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.integrations.named_arrays import STATISTICS, Model, ModelRule, conformed, only

__all__ = ["StateDictAggregator", "aggregate_state_dicts"]

StateDict = Mapping[str, Any]


class StateDictAggregator:
    """`aggregate_state_dicts` for many rounds: it keeps the rule's memory, and follows each client's id.

    Call it as `aggregator(model, trained, client_ids=ids, key=key)`. Without ids, a client is its position.
    """

    def __init__(
        self, rule: Any, *, server_lr: float = 1.0, statistics: str | Sequence[str] = STATISTICS
    ) -> None:
        warn = functools.partial(warnings.warn, stacklevel=2)
        self._rule = ModelRule("aggregate_state_dicts", rule, server_lr, statistics, warn)

    def __call__(
        self,
        model: StateDict,
        trained: Iterable[StateDict],
        *,
        client_ids: Iterable[Hashable] | None = None,
        key: jax.Array | None = None,
        server_model: StateDict | None = None,
        **context: Any,
    ) -> dict[str, Any]:
        arrays, clients = _arrays(model, "the global model"), list(trained)
        if not clients or not all(isinstance(client, Mapping) for client in clients):
            raise TypeError("trained must be a list with one state_dict for each client, and at least one")
        if "present" in context:  # The counters and statistics would not know of it.
            raise TypeError("in place of present=, leave absent clients out of trained, and pass client_ids=")
        given = range(len(clients)) if client_ids is None else client_ids
        ids = [id_.item() if hasattr(id_, "item") else id_ for id_ in given]
        if len(ids) != len(clients) or len(set(ids)) != len(ids):
            raise ValueError(f"client_ids must be {len(clients)} distinct ids, one for each model; got {ids}")
        if all(_is_view(client, model) for client in clients):
            raise ValueError(
                "every trained model shares its tensors with the global model, so all deltas are zero; "
                "keep each as copy.deepcopy(net.state_dict())"
            )
        if len(set(map(id, clients))) > 1 and all(_is_view(client, clients[0]) for client in clients):
            warnings.warn(
                "all trained models share their tensors, so each is the last client's; "
                "keep each as copy.deepcopy(net.state_dict())",
                stacklevel=2,
            )
        names = [name for name in arrays if any(name in client for client in clients)]
        models: dict[Hashable, Model | None] = {
            id_: _checked(arrays, client, names, f"the model of client {id_}")
            for id_, client in zip(ids, clients, strict=True)
        }
        server = None if server_model is None else _checked(arrays, server_model, names, "server_model")
        new = self._rule.step(arrays, models, server_model=server, key=key, **context)
        if new is None:
            warnings.warn("the rule skipped this round, so the model stays as it was", stacklevel=2)
        return {name: _like(model[name], value) for name, value in (new or arrays).items()}


def aggregate_state_dicts(
    rule: Any,
    model: StateDict,
    trained: Iterable[StateDict],
    *,
    server_lr: float = 1.0,
    statistics: str | Sequence[str] = STATISTICS,
    key: jax.Array | None = None,
    server_model: StateDict | None = None,
    **context: Any,
) -> dict[str, Any]:
    """The next global model: `model` plus `server_lr` times the rule's aggregate of the clients' deltas.

    Integer arrays, such as `num_batches_tracked`, and arrays named by `statistics` bypass the rule and become
    the clients' lower median. Arrays that no client sends stay. Tensors come back as tensors, in the model's
    dtypes and on its devices. The rule starts from a fresh state; `StateDictAggregator` keeps one.

    Args:
        rule: A component, a chain or a plain callable.
        model: The global model that the clients started from.
        trained: The clients' trained models, in the order of the rule's rows.
        server_lr: Scales the aggregate.
        statistics: Parts of the names of arrays that are no parameters.
        key: For a random rule.
        server_model: For FLTrust: the global model after training on the server's own data.
        **context: Further keywords of the rule's step, such as `weights`.

    >>> from jaxrobust import aggregators
    >>> trained = [{"w": np.array(w), "steps": np.array(5)} for w in (1.0, 2.0, 900.0)]
    >>> aggregate_state_dicts(aggregators.Median(), {"w": np.array(0.0), "steps": np.array(0)}, trained)
    {'w': array(2.), 'steps': array(5)}
    """
    aggregator = StateDictAggregator(rule, server_lr=server_lr, statistics=statistics)
    return aggregator(model, trained, key=key, server_model=server_model, **context)


def _checked(model: Model, state_dict: StateDict, names: Sequence[str], role: str) -> Model:
    arrays = _arrays(state_dict, role)
    try:
        return only(conformed(model, arrays), names)
    except ValueError as error:
        raise ValueError(f"{role} does not fit: {error}; pass state_dicts of one architecture") from None


def _arrays(state_dict: StateDict, role: str) -> Model:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"{role} is a {type(state_dict).__name__}; pass its state_dict()")
    if odd := [name for name in state_dict if not isinstance(name, str)]:
        raise TypeError(
            f"{role} has the key {odd[0]!r}; use strings, as flax's flatten_dict gives with sep='/'"
        )
    arrays = {name: _array(value) for name, value in state_dict.items()}
    if odd := [name for name, array in arrays.items() if array.dtype.kind in "OSU"]:
        raise TypeError(f"{odd[0]!r} in {role} is no array of numbers; flatten it, or leave it out")
    return arrays


def _array(value: Any) -> np.ndarray:
    if not _is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # torch gives NumPy no bfloat16.
        return np.asarray(tensor.float().numpy(), jnp.dtype(str(tensor.dtype).removeprefix("torch.")))
    return np.asarray(tensor.numpy())


def _like(old: Any, value: np.ndarray) -> Any:
    if not _is_tensor(old):
        return value.copy()
    return old.new_tensor(value.astype(np.float32) if value.dtype.kind == "V" else value)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "new_tensor")


def _is_view(client: StateDict, model: StateDict) -> bool:
    """torch's `state_dict()` holds the network's live tensors, which further training overwrites."""
    return bool(client) and all(
        _is_tensor(value) and _is_tensor(model.get(name)) and value.data_ptr() == model[name].data_ptr()
        for name, value in client.items()
    )
