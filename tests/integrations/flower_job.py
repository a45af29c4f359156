"""A job for Flower's simulation runtime, in which nodes join late, fail and leave. It prints its result."""

import json
import logging
import socket
import time

import numpy as np

NODES, ROUNDS = 8, 6


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Ray must have no network but loopback; run test_flower_simulation.py instead")

    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    from jaxrobust import aggregators
    from jaxrobust.integrations.flower import RobustStrategy

    client_app, server_app = ClientApp(), ServerApp()

    @client_app.train()
    def train(message, context):
        """Adds 1 to the weight. Node 0 attacks; node 1 crashes in round 2, and nodes 1 and 2 in round 3."""
        number, round_ = context.node_config["partition-id"], message.content["config"]["server-round"]
        if (round_, number) in {(2, 1), (3, 1), (3, 2)}:
            raise RuntimeError("this node crashes")
        [weight] = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([weight + (1e6 if number == 0 else 1)])
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @server_app.main()
    def serve(grid, context):
        while len(nodes := sorted(grid.get_node_ids())) < NODES:
            time.sleep(0.1)

        # The runtime connects all its nodes at the start, so they come and go through its own registry.
        def connect(count):
            for node in nodes[:count]:
                grid.state.activate_node(node, heartbeat_interval=3600)
            for node in nodes[count:]:
                grid.state.deactivate_node(node)

        weights = []

        def after_round(round_, arrays):
            weights.append(arrays.to_numpy_ndarrays()[0].item())
            if round_ in (0, 3, 4, 5):
                connect({0: 3, 3: 7, 4: 6, 5: 8}[round_])

        def join_late(record):
            """Once the strategy waits in round 1. A timer would race with it."""
            if "; waiting" in record.getMessage() and len(weights) == 1:
                connect(NODES)
            return True

        logging.getLogger("flwr").addFilter(join_late)
        strategy = RobustStrategy(aggregators.MultiKrum(f=2), fraction_evaluate=0.0, wait_seconds=1)
        result = strategy.start(grid, ArrayRecord([np.zeros(1)]), num_rounds=ROUNDS, evaluate_fn=after_round)
        print(json.dumps({"weights": weights, "trained": list(result.train_metrics_clientapp)}), flush=True)

    ray = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "_node_ip_address": "127.0.0.1"}
    config = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server_app, client_app, NODES, backend_config=config)


if __name__ == "__main__":
    main()
