"""One round's aggregation in `RobustStrategy`, and in the strategy of Flower's own that computes the same."""

import logging
import os
import types

import numpy as np

from benchmarks.timing import Contender
from jaxrobust import aggregators

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads this when it is imported.

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy
from flwr.supercore.task_identity import TaskIdentity

from jaxrobust.integrations.flower import RobustStrategy

logging.getLogger("flwr").setLevel(logging.ERROR)
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # A message needs them.


def strategies(n, f):
    pairs = {
        "mean": (aggregators.Mean(), strategy.FedAvg()),
        "median": (aggregators.Median(), strategy.FedMedian()),
        "trimmed_mean": (aggregators.TrimmedMean(f), strategy.FedTrimmedAvg(beta=(f + 0.5) / n)),
        "krum": (aggregators.Krum(f), strategy.Krum(num_malicious_nodes=f)),
        "multi_krum": (
            aggregators.MultiKrum(f),
            strategy.MultiKrum(num_malicious_nodes=f, num_nodes_to_select=n - f),
        ),
        "bulyan": (aggregators.Bulyan(f, selection="one_shot"), strategy.Bulyan(num_malicious_nodes=f)),
    }
    return {name: (RobustStrategy(rule), theirs) for name, (rule, theirs) in pairs.items()}


def aggregation(server, trained, flatten) -> Contender:
    """The step from the clients' replies to the next model, which starts at zero."""
    encoded = [{name: Array(np.ascontiguousarray(layer)) for name, layer in one.items()} for one in trained]
    start = ArrayRecord(
        {name: Array(np.zeros(layer.shape, layer.dtype)) for name, layer in trained[0].items()}
    )
    grid = types.SimpleNamespace(get_node_ids=lambda: list(range(10, 10 + len(trained))))

    def replies():  # Flower's strategies empty the replies that they read.
        return [
            Message(
                RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}),
                reply_to=message,
            )
            for arrays, message in zip(
                encoded, server.configure_train(1, start, ConfigRecord(), grid), strict=True
            )
        ]

    return Contender(
        lambda replies: server.aggregate_train(1, replies)[0],
        lambda record: flatten({name: array.numpy() for name, array in record.items()}),
        replies,
    )
