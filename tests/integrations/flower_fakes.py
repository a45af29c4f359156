"""Stand-ins for Flower's nodes and grid."""

import types

import numpy as np
import pytest

pytest.importorskip("flwr")  # This file is collected too, for its doctests.


from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from jaxrobust.integrations.flower import RobustStrategy


@pytest.fixture(autouse=True)
def identity():
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def record(**arrays):
    return ArrayRecord(
        {name: v if isinstance(v, Array) else Array(np.asarray(v)) for name, v in arrays.items()}
    )


def reply(metrics=None, **arrays):
    return RecordDict({"arrays": record(**arrays), "metrics": MetricRecord(metrics or {"num-examples": 1})})


def train_round(strategy, model, replies, server_round=1):
    """The new model and the metrics. `replies` is a list, or a dict by node id."""
    replies = replies if isinstance(replies, dict) else dict(enumerate(replies, 10))
    grid = types.SimpleNamespace(get_node_ids=lambda: list(replies))
    sent = strategy.configure_train(server_round, model, ConfigRecord(), grid)
    answers = [Message(replies[message.metadata.dst_node_id], reply_to=message) for message in sent]
    arrays, metrics = strategy.aggregate_train(server_round, answers)
    return arrays and {name: array.numpy() for name, array in arrays.items()}, metrics


class Grid:
    """Each node adds 1 to `w`. `connected` gets the number of rounds done, and returns the nodes' ids."""

    def __init__(self, connected, train=lambda model: reply(w=model["w"].numpy() + 1)):
        self.connected, self.train, self.asked = connected, train, []

    def get_node_ids(self):
        return self.connected(len(self.asked))

    def send_and_receive(self, messages, timeout):
        if messages:
            self.asked.append(sorted(message.metadata.dst_node_id for message in messages))
        return [Message(self.train(message.content["arrays"]), reply_to=message) for message in messages]

    def run(self, rule, rounds, **options):
        strategy = RobustStrategy(rule, fraction_evaluate=0.0, **options)
        result = strategy.start(self, record(w=[0.0]), num_rounds=rounds)
        return result.arrays["w"].numpy().item(), list(result.train_metrics_clientapp)
