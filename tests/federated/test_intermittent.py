"""Attackers who act now and then, each by its own coin."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrobust import aggregators, attacks, engine, federated, sparsify
from tests.catalogue import KEY, normal

N, F, D = 9, 3, 4
TARGETS = 1 + normal(N, D)


def pull_to(w, target):
    return jnp.sum((w - target) ** 2) / 2


def make(attack, probability=1.0, rule=None, rate=0.5, **settings):
    rule = rule or aggregators.Mean()
    return federated.make_round(
        pull_to, optax.sgd(rate), rule=rule, attack=attack, attack_probability=probability, **settings
    )


def history(round_, rounds=8, batches=TARGETS, **keywords):
    """The model after each round, and the rounds' metrics."""

    def step(state, key):
        state, metrics = round_.step(state, batches, key=key, **keywords)
        return state, (state.params, metrics)

    return jax.lax.scan(step, round_.init(jnp.zeros(D), batches), jax.random.split(KEY, rounds))[1]


class Contrary(attacks.TrainingAttack):
    """Trains towards the opposite of its data."""

    def train(self, client):
        return client.update(-client.batches)


def test_each_attacker_tosses_its_own_coin():
    _, metrics = history(make(attacks.IPM(F), 0.3), rounds=4000)
    acted = np.asarray(metrics["attackers"])
    assert not acted[:, : N - F].any()
    assert_allclose(acted[:, N - F :].mean(axis=0), 0.3, atol=0.03)
    assert_allclose(np.corrcoef(acted[:, N - F :].T), np.eye(F), atol=0.06)
    assert_allclose(metrics["forged_weight"], acted.sum(axis=1) / N, atol=1e-6)
    assert_allclose(metrics["byzantine_weight"], F / N, atol=1e-6)


@pytest.mark.parametrize("attack", ["update", "function", "poisoning"])
def test_a_resting_attacker_sends_what_an_honest_client_would(attack):
    forging = {
        "update": attacks.IPM(F, epsilon=2.0),
        "function": lambda honest: jnp.tile(-2 * honest.mean(axis=0), (F, 1)),
        "poisoning": Contrary(F),
    }
    models, metrics = history(make(forging[attack], 0.5, momentum=0.8))
    w, momenta, poisoned = np.zeros(D), np.zeros((N, D)), np.zeros((N, D))
    assert len(np.unique(metrics["attackers"].sum(axis=1))) > 2
    for model, acted in zip(models, np.asarray(metrics["attackers"]), strict=True):
        momenta, poisoned = 0.8 * momenta + 0.2 * (w - TARGETS), 0.8 * poisoned + 0.2 * (w + TARGETS)
        forged = poisoned if attack == "poisoning" else -2 * momenta[: N - F].mean(axis=0)
        w = w - 0.5 * np.where(acted[:, None], forged, momenta).mean(axis=0)
        assert_allclose(model, w, atol=1e-5)


@pytest.mark.parametrize(
    ("attack", "settings", "keywords"),
    [
        (attacks.ALIE(F), {"sparsifier": sparsify.ErrorFeedback(sparsify.RandomK(0.5, rescale=False))}, {}),
        (attacks.IPM(F), {"momentum": 0.5, "knowledge": "own"}, {"present": np.arange(N) % 4 != 3}),
        (
            Contrary(F),
            {"local": federated.LocalSteps(optax.adam(0.1), keep_state=True)},
            {"batches": np.stack([TARGETS, TARGETS], 1)},
        ),
    ],
    ids=["compressed", "dropout", "kept_optimizer"],
)
def test_one_program_gives_no_attack_at_0_and_the_whole_attack_at_1(attack, settings, keywords):
    def run(attack, probability):
        models, metrics = history(make(attack, probability, aggregators.Median(), **settings), **keywords)
        return models, metrics["attackers"]

    never, always = zip(*jax.vmap(lambda p: run(attack, p))(jnp.array([0.0, 1.0])), strict=True)
    for (models, acted), expected in (never, run(None, 1.0)), (always, run(attack, 1.0)):
        assert_allclose(models, expected[0], atol=1e-5)
        assert_array_equal(acted, expected[1])
    assert not np.allclose(never[0], always[0], atol=1e-2)


def test_an_attack_that_simulates_the_rule_knows_who_rests():
    class Reporting(attacks.IPM):
        def forge(self, honest, context):
            forgery = super().forge(honest, context)
            rows = engine.as_sent(engine.as_stack(forgery.rows, self.f, honest.layout), context)
            return forgery._replace(info={"foreseen": (engine.to_stack(honest).sum(0) + rows.sum(0)) / N})

    models, metrics = history(make(Reporting(F, epsilon=5.0), 0.5))
    assert_allclose(np.diff(models, axis=0), -0.5 * metrics["foreseen"][1:], atol=1e-5)


def test_those_who_act_share_the_boost_among_themselves():
    class Replacing(attacks.TrainingAttack):
        def train(self, client):
            return client.boost * jnp.ones(D)

    models, metrics = history(make(Replacing(F), 0.5, rate=1.0), batches=jnp.zeros((N, D)), rounds=1)
    assert 0 < metrics["attackers"].sum() < F
    assert_allclose(models[0], -1, atol=1e-5)


@pytest.mark.parametrize("probability", [-0.1, 1.5, float("nan")])
def test_a_probability_outside_0_to_1_is_refused(probability):
    with pytest.raises(ValueError, match="attack_probability"):
        make(attacks.IPM(F), probability)
