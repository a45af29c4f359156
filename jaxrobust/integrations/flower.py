"""A rule as a strategy for Flower's message API. Needs the `flower` extra."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from logging import WARNING
from typing import Any

import jax
import numpy as np

from jaxrobust.core.components.checks import check_real
from jaxrobust.core.components.stages import as_rule

try:
    from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    from flwr.common import log
    from flwr.serverapp import Grid
    from flwr.serverapp.strategy import FedAvg
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install jaxrobust with its extra, as jaxrobust[flower]") from error

__all__ = ["RobustStrategy"]

_Model = dict[str, np.ndarray]


class RobustStrategy(FedAvg):
    """FedAvg whose new model is the old one plus `server_lr` times the rule's aggregate of the deltas.

    Clients reply with their trained models, as they do to FedAvg. What they report as their number of
    examples is ignored, and their metrics are combined by the median. A malformed reply is a row of NaN:
    a bad client, which counts towards the rule's `f`.

    Args:
        rule: A component, a chain or a plain callable. Its state follows each node's id.
        key: For a random rule.
        server_lr: Scales the aggregate.
        statistics: Parts of the names of arrays that are no parameters. These and all integer arrays
            bypass the rule, and become the clients' lower median.
        server_train: For FLTrust: trains the global model on the server's own data, as a client would.
        **options: Those of `FedAvg`, such as `fraction_train`.
    """

    def __init__(
        self,
        rule: Any,
        *,
        key: jax.Array | None = None,
        server_lr: float = 1.0,
        statistics: str | Sequence[str] = ("running_mean", "running_var", "batch_stats"),
        server_train: Callable[[ArrayRecord], ArrayRecord] | None = None,
        **options: Any,
    ) -> None:
        check_real("RobustStrategy", "server_lr", server_lr, above=0, below=np.inf)
        options.setdefault("train_metrics_aggr_fn", _median_metrics)
        options.setdefault("evaluate_metrics_aggr_fn", _median_metrics)
        super().__init__(**options)
        self._rule, self._key, self._server_lr, self._server_train = (
            as_rule(rule),
            key,
            server_lr,
            server_train,
        )
        self._statistics = [statistics] if isinstance(statistics, str) else statistics
        self._model: _Model = {}
        self._asked: set[int] = set()
        self._client_ids: dict[int, int] = {}
        self._state: Any = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._model = {name: array.numpy() for name, array in arrays.items()}
        self._asked = {message.metadata.dst_node_id for message in messages}
        for node in sorted(grid.get_node_ids()):
            self._client_ids.setdefault(node, len(self._client_ids))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self._model:
            raise RuntimeError("deltas need the global model; call configure_train before aggregate_train")
        contents = self._by_node(replies, is_train=True)
        if not contents:
            return None, None
        models = {node: self._decode(content, f"node {node}") for node, content in contents.items()}
        sound = [contents[node] for node, model in models.items() if model is not None]
        if not sound:
            return _skipped(server_round, "every reply is malformed")
        try:
            model = self._new_parameters(server_round, models)
        except ValueError as error:
            if len(models) >= len(self._asked):
                raise
            return _skipped(server_round, f"{len(models)} of {len(self._asked)} nodes replied, and {error}")
        for name in self._model.keys() - model.keys():
            values = np.sort([reply[name] for reply in models.values() if reply is not None], axis=0)
            model[name] = np.asarray(values[(len(values) - 1) // 2])
        if any(np.any(np.isfinite(old) & ~np.isfinite(model[name])) for name, old in self._model.items()):
            return _skipped(server_round, "too many replies are malformed or not finite for this rule")
        metrics = self.train_metrics_aggr_fn(sound, self.weighted_by_key)
        metrics["malformed-replies"] = len(models) - len(sound)
        return _record({name: model[name] for name in self._model}), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        contents = list(self._by_node(replies, is_train=False).values())
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _by_node(self, replies: Iterable[Message], *, is_train: bool) -> dict[int, RecordDict]:
        """One reply for each node, in an order that no node can win by being quick."""
        # FedAvg's own validation would let one odd reply end the run.
        answers, _ = self._check_and_log_replies(replies, is_train, validate=False)
        contents = {answer.metadata.src_node_id: answer.content for answer in answers}
        return {node: contents[node] for node in sorted(contents)}

    def _decode(self, content: RecordDict, sender: str) -> _Model | None:
        """The model in a reply, or None unless it has the global model's names, shapes and kinds of number."""
        try:
            [record] = content.array_records.values()
            return _like(self._model, record)
        except Exception as error:  # The bytes are the sender's, so decoding them can fail in any way.
            log(WARNING, "The reply of %s is malformed, and counts as a bad client's: %r", sender, error)
            return None

    def _new_parameters(self, server_round: int, models: dict[int, _Model | None]) -> _Model:
        params = {
            name: value
            for name, value in self._model.items()
            if value.dtype.kind == "f" and not any(part in name for part in self._statistics)
        }
        if not params:
            return {}
        context: dict[str, Any] = {"params": {name: _widened(value) for name, value in params.items()}}
        context["client_ids"] = [self._client_ids.setdefault(node, len(self._client_ids)) for node in models]
        if self._key is not None:
            context["key"] = jax.random.fold_in(self._key, server_round)
        if self._server_train is not None:
            context["server_update"] = _delta(
                _like(self._model, self._server_train(_record(self._model))), params
            )
        deltas = jax.tree.map(
            lambda *rows: np.stack(rows), *(_delta(model, params) for model in models.values())
        )
        update, state, _ = self._rule.step(deltas, self._state_for_all_nodes(deltas), **context)
        if any(update[name].shape != value.shape for name, value in params.items()):
            raise TypeError(
                "the rule returns a stack, not one update; end its chain with a rule such as Mean()"
            )
        self._state = state
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                name: np.asarray(value + self._server_lr * np.asarray(update[name]), value.dtype)
                for name, value in params.items()
            }

    def _state_for_all_nodes(self, deltas: _Model) -> Any:
        """The rule's state, with fresh rows for nodes that have joined since the last round."""
        nodes = len(self._client_ids)
        stack = {name: np.broadcast_to(rows[0], (nodes, *rows.shape[1:])) for name, rows in deltas.items()}
        fresh = self._rule.init(stack)
        if self._state is None:
            return fresh
        return jax.tree.map(
            lambda old, new: old if old.shape == new.shape else new.at[: len(old)].set(old),
            self._state,
            fresh,
        )


def _like(model: _Model, record: ArrayRecord) -> _Model:
    if differing := sorted(model.keys() ^ record.keys()):
        raise ValueError(f"only one of it and the global model has {differing[0]}")
    arrays = {}
    for name, expected in model.items():
        array = record[name].numpy()
        if array.shape != expected.shape:
            raise ValueError(f"{name} has shape {array.shape}, not {expected.shape}")
        with np.errstate(over="ignore"):
            arrays[name] = array.astype(expected.dtype, casting="same_kind")
    return arrays


def _delta(model: _Model | None, params: _Model) -> _Model:
    """Subtracted in NumPy, so that a float64 model's small steps survive jax's float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            name: (np.nan if model is None else model[name]) - _widened(old) for name, old in params.items()
        }


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _record(model: _Model) -> ArrayRecord:
    return ArrayRecord({name: Array(value) for name, value in model.items()})


def _skipped(server_round: int, reason: str) -> tuple[None, None]:
    log(WARNING, "Round %d leaves the model as it was: %s", server_round, reason)
    return None, None


def _median_metrics(contents: list[RecordDict], weight_key: str) -> MetricRecord:
    """The median of each single number that most clients report. NaN ranks highest."""
    reported = defaultdict(list)
    for content in contents:
        own = {name: value for record in content.metric_records.values() for name, value in record.items()}
        for name, value in own.items():
            if name != weight_key and not isinstance(value, list):
                reported[name].append(np.inf if value != value else value)
    common = {name: values for name, values in reported.items() if 2 * len(values) > len(contents)}
    return MetricRecord({name: float(np.median(values)) for name, values in common.items()})
