"""What a round gives its stages and attackers, and other algorithms made of its phases."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust as jr
from jaxrobust import aggregators, attacks, engine, federated
from tests.catalogue import KEY, normal

N, D = 5, 3
TARGETS = 1 + normal(N, D)
MEAN = aggregators.Mean()


def pull_to(w, target):
    return jnp.sum((w - target) ** 2) / 2


def rounds(round_, count, batches=TARGETS, model_state=None, **keywords):
    state, step = round_.init(jnp.zeros(D), batches, model_state=model_state), jax.jit(round_.step)
    for _ in range(count):
        state, metrics = step(state, batches, key=KEY, **keywords)
    return state, metrics


def test_stages_get_what_they_name_and_their_info_reaches_the_metrics():
    def sparsifier(rows, *, round_index):
        return rows, {"seen": round_index}

    def rule(rows, *, loss, params, root_batch, round_index, client_ids):
        return rows.mean(axis=0), {"root_loss": loss(params, root_batch), "seen": round_index + client_ids}

    round_ = federated.make_round(pull_to, optax.sgd(0.5), rule=rule, sparsifier=sparsifier)
    ids = np.array([3, 0, 1, 4, 2])
    metrics = rounds(round_, 2, root_batch=np.ones(D), client_ids=ids)[1]
    assert_allclose(metrics["root_loss"], pull_to(TARGETS.mean(axis=0) / 2, 1), rtol=1e-5)
    assert_array_equal(metrics["client_ids"], ids)
    assert metrics["seen"] == 1
    assert_array_equal(metrics["rule/seen"], 1 + ids)
    with pytest.raises(TypeError, match="did you mean root_batch"):
        rounds(round_, 1, root_batches=np.ones(D))


class Colluding(attacks.TrainingAttack):
    """Sends the coalition's mean gradient times the number of rounds so far, and poisons the model state."""

    def initial_state(self, layout, n):
        return {"rounds": jnp.zeros(())}

    def forge(self, honest, context):
        gradients = context["clients"].map(lambda client: client.update(client.batches))
        count = context.state["rounds"] + 1
        info = {"draw": jax.random.uniform(context.key), "honest": engine.row_mean(honest)}
        return engine.Forgery(
            count * gradients.mean(axis=0), {"rounds": count}, info, model_state=jnp.float32(9)
        )


def test_attackers_that_train_keep_state_collude_and_poison_model_state():
    def loss(w, target, model_state):
        return pull_to(w, target), jnp.float32(4)

    round_ = federated.make_round(loss, optax.sgd(0.5), rule=MEAN, attack=Colluding(f=2), state_rule=MEAN)
    state, metrics = rounds(round_, 2, model_state=jnp.float32(0))
    w = np.zeros(D)
    for count in (1, 2):
        honest = (w - TARGETS[:3]).mean(axis=0)
        w = w - 0.5 * (3 * honest + 2 * count * (w - TARGETS[3:]).mean(axis=0)) / N
    assert_allclose(state.params, w, rtol=1e-5)
    assert_allclose(metrics["honest"], honest, rtol=1e-5)
    assert_allclose(state.model_state, (3 * 4 + 2 * 9) / N, rtol=1e-6)
    assert 0 < metrics["draw"] < 1


def test_an_attack_that_trains_chains_with_an_update_attack():
    attack = jr.chain(attacks.BitFlip(f=2), attacks.IPM(f=2, epsilon=3.0))
    state = rounds(federated.make_round(pull_to, optax.sgd(1.0), rule=MEAN, attack=attack), 1)[0]
    assert_allclose(state.params, (TARGETS[:3].sum(axis=0) + 3 * TARGETS[3:].sum(axis=0)) / N, rtol=1e-5)
    with pytest.raises(ValueError, match="put it first"):
        jr.chain(attacks.IPM(f=2), attacks.BitFlip(f=2))
    with pytest.raises(ValueError, match="give all the same f"):
        jr.chain(attacks.BitFlip(f=1), attacks.IPM(f=2))
    with pytest.raises(TypeError, match="attacks or a defence"):
        jr.chain(attacks.IPM(f=2), MEAN)


def test_scaffold_from_the_phases_removes_the_clients_drift():
    steps, rate = 10, 0.1
    curvatures = np.linspace(0.2, 2, N, dtype=np.float32)
    batches = tuple(np.repeat(part[:, None], steps, axis=1) for part in (curvatures, TARGETS))
    round_ = federated.make_round(
        lambda w, batch: batch[0] * pull_to(w, batch[1]),
        optax.sgd(1.0),
        rule=MEAN,
        client_optimizer=optax.sgd(rate),
    )

    def corrected(client, correction):
        return client.fit(client.batches, objective=lambda loss, delta: loss + correction @ delta)

    def scaffold(carry, _):
        state, controls = carry
        corrections = controls.mean(axis=0) - controls
        exchange = round_.train(round_.begin(state, batches, key=KEY), corrected, corrections)
        state = round_.finish(round_.aggregate(round_.attack(round_.compress(exchange))))[0]
        return (state, -corrections - exchange.updates / (steps * rate)), None

    state = jax.lax.scan(scaffold, (round_.init(jnp.zeros(D), batches), jnp.zeros((N, D))), length=60)[0][0]
    optimum = np.average(TARGETS, axis=0, weights=curvatures)
    assert_allclose(state.params, optimum, atol=1e-5)
    assert np.abs(rounds(round_, 60, batches)[0].params - optimum).max() > 0.01


@pytest.mark.parametrize("start", [np.int32(2**24), np.int32(2**31 - 20), np.uint32(2**32 - 20), np.int8(-5)])
def test_integer_model_state_stays_exact(start):
    def loss(w, target, model_state):
        return pull_to(w, target), model_state + 1

    state = rounds(federated.make_round(loss, optax.sgd(0.1), rule=MEAN), 10, model_state=start)[0]
    assert (int(state.model_state), state.model_state.dtype) == (int(start) + 10, start.dtype)


def test_a_clients_schedule_warns_and_can_go_by_round():
    schedule, batches = optax.piecewise_constant_schedule(0.5, {2: 0.01}), np.ones((N, 1, D), np.float32)

    def make(optimizer):
        return federated.make_round(pull_to, optax.sgd(1.0), rule=MEAN, client_optimizer=optimizer)

    for optimizer in (optax.adam(schedule), optax.inject_hyperparams(optax.sgd)(schedule)):
        with pytest.warns(UserWarning, match="client_optimizer=lambda round_index"):
            make(optimizer).init(jnp.zeros(D), batches)
    state = rounds(make(lambda round_index: optax.sgd(schedule(round_index))), 3, batches)[0]
    assert_allclose(state.params, 1 - 0.5 * 0.5 * 0.995, rtol=1e-6)
    with pytest.raises(TypeError, match=r"call it, as in optax.sgd\(0.1\)"):
        make(optax.sgd)


def test_a_root_set_of_examples_is_refused():
    examples = normal(6, 2), np.arange(6)
    with pytest.raises(TypeError, match="indices of the server's examples"):
        federated.ClientData.from_indices(examples, [[0, 1]], root=examples)
