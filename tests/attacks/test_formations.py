"""Attackers who differ: the geometry of their formations, and the rules that those get past."""

import types

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust as jr
from jaxrobust import aggregators, attacks, engine
from jaxrobust.attacks.formations import Deployment, Formation
from jaxrobust.attacks.search import Judge, Simulation
from tests.attacks import zoo
from tests.catalogue import KEY, normal

D = 4000
HONEST = 0.3 + normal(12, D)
MEAN = HONEST.mean(axis=0)
DIRECTION = normal(D, seed=1) / np.linalg.norm(normal(D, seed=1))


class InFormation(jr.Attack):
    needs = ("against",)

    formation: Formation = engine.static()

    def forge(self, honest, context):
        server = Simulation(honest, self.f, context, None)
        start, slope = Deployment(server, jnp.asarray(DIRECTION)).line_of(self.formation)
        return engine.Forgery(server.rows_at(start + self.formation.strength * slope))


def forged(f, **fields):
    return np.asarray(InFormation(f, Formation(1.0, **fields))(HONEST, against=aggregators.Mean()))


@pytest.mark.parametrize(
    ("f", "spread", "roles"), [(2, 1.0, 0.0), (3, 0.4, 0.0), (3, 1.0, 1.0), (6, 0.8, 0.5)]
)
def test_spread_attackers_have_the_asked_cosine_and_add_up_to_the_direction(f, spread, roles):
    rows = forged(f, origin=0.0, spread=spread, roles=roles)
    assert_allclose(zoo.cosines(rows)[~np.eye(f, dtype=bool)], 1 - spread, atol=0.08)
    assert_allclose(rows.sum(axis=0) / np.linalg.norm(rows.sum(axis=0)), DIRECTION, atol=1e-6)
    assert_allclose(zoo.norms(rows), np.median(zoo.norms(HONEST)), rtol=0.15)


def test_a_decoy_stands_far_out_and_the_others_close_ranks():
    offsets = forged(3, spread=1.0, decoy=1.0) - MEAN
    assert zoo.norms(offsets[2]) > 50 * zoo.norms(offsets[0])
    assert_allclose(zoo.cosines(np.stack([offsets[0] + offsets[1], DIRECTION]))[0, 1], 1, atol=1e-5)


def test_a_lone_attacker_neither_spreads_nor_sacrifices_itself():
    offset = forged(1, spread=1.0, decoy=1.0, stagger=1.0)[0] - MEAN
    assert_allclose(offset, np.linalg.norm(HONEST.std(axis=0, ddof=1)) * DIRECTION, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("f", [2, 3])
def test_optimize_spreads_out_against_a_rule_that_weighs_down_similar_updates(f):
    def push(rows):
        return (zoo.inverse_similarity(jnp.concatenate([HONEST, rows])) - clean) @ DIRECTION

    clean = zoo.inverse_similarity(HONEST)
    found = attacks.optimize(
        HONEST,
        f=f,
        against=zoo.inverse_similarity,
        key=KEY,
        steps=0,
        objective=lambda update: update @ DIRECTION,
    )
    # Together they weigh as one. At right angles each has full weight, and a cosine of 1 / sqrt(f) with the direction.
    assert push(found) > 0.7 * np.sqrt(f) * push(np.tile(1e3 * DIRECTION, (f, 1)))


class OneStrike(jr.Aggregator):
    """The mean of the clients who have never sent an update of more than twice the median's length."""

    per_client = symmetric = True

    def initial_state(self, layout, n):
        return jnp.ones(n, layout.dtype)

    def aggregate(self, rows, context):
        lengths, trust = engine.row_norms(rows), context.client_state
        later = jnp.where(lengths > 2 * jnp.median(lengths), 0, trust)
        return engine.average(rows, trust, state=context.updated(later))


@pytest.mark.slow
@pytest.mark.parametrize("ids", [None, 3 * np.arange(15)], ids=["all clients", "a sample"])
def test_optimize_goes_to_the_edge_of_a_ban_unless_it_sees_only_this_round(ids):
    def lengths(foresight):
        attack = attacks.Optimize(
            3, lambda update: update @ DIRECTION, steps=0, starts=1, foresight=foresight
        )
        trust = jnp.ones(15) if ids is None else jnp.zeros(45).at[ids].set(1)
        rows = attack(HONEST, against=OneStrike(), rule_state=trust, client_ids=ids, key=KEY)
        return zoo.norms(rows) / np.median(zoo.norms(np.vstack([HONEST, rows])))

    assert lengths(1).min() > 50
    assert 1.5 < np.median(lengths(10)) <= 2


@pytest.mark.parametrize(
    ("before", "foresight", "rounds"),
    [(aggregators.NNM(3), None, 1), (aggregators.NNM(3), 4, 4), (aggregators.Momentum(), None, 10)],
)
def test_attackers_plan_against_a_memory_but_not_against_a_warm_start(before, foresight, rounds):
    rule = jr.chain(before, aggregators.CenteredClipping(1.0))
    server = types.SimpleNamespace(context={"against": rule, "rule_state": rule.init(HONEST)})
    assert Judge(server, jnp.sum, foresight).rounds == rounds
