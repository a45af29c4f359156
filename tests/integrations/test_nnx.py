"""flax's nnx. It imports jax's private names, so a new jax can break it; no other test file imports it."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrobust as jr
from jaxrobust import aggregators


def test_a_state_keeps_its_form():
    states = [nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), nnx.Param) for seed in range(3)]
    result = aggregators.median(jr.stack(states))
    assert jax.tree.structure(result) == jax.tree.structure(states[0])
    expected = np.median([state["kernel"][...] for state in states], axis=0)
    np.testing.assert_array_equal(result["kernel"][...], expected)


def test_an_optimizer_refuses_gradients_without_the_client_axis():
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jr.as_optax(aggregators.Median(), num_clients=3), wrt=nnx.Param)
    with pytest.raises(ValueError, match=r"leading client axis.*bias"):
        optimizer.update(model, nnx.state(model))


def test_a_round_carries_batch_statistics_and_random_keys():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(40, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, batch, model_state):
        model = nnx.merge(graph, params, model_state, copy=True)
        return model(batch).sum(), nnx.split(model, nnx.Param, ...)[2]

    def rule(rows):
        return aggregators.mean(rows), {"kept": rows["layers"][0]["bias"][...]}

    round_, batches = jr.federated.make_round(loss, optax.sgd(0.1), rule=rule), np.full((3, 2, 40), 4.0)
    state, seen = round_.init(params, batches, model_state=rest), set()
    for _ in range(2):
        state, metrics = jax.jit(round_.step)(state, batches, key=jax.random.key(0))
        seen |= {tuple(row) for row in np.asarray(metrics["kept"])}
    np.testing.assert_allclose(state.model_state["layers"][0]["mean"][...], 3, rtol=1e-6)
    assert len(seen) == 6, "every client and round has its own dropout mask"
