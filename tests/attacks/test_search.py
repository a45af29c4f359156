"""Tuned and optimised attacks against fine grids and known optima, on gradients of real data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import jaxrobust as jr
from jaxrobust import aggregators, attacks, sparsify
from tests import reference
from tests.catalogue import KEY, normal

F = 3


def digit_gradients():
    """A linear classifier's gradients at zero, from 12 clients whose labels follow a Dirichlet(1)."""
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    shares = (rng.dirichlet(np.ones(10))[y] for _ in range(12))
    batches = (rng.choice(len(y), 32, p=share / share.sum()) for share in shares)
    return np.stack([(x[i].T / 16 @ (0.1 - np.eye(10)[y[i]])).ravel() / 32 for i in batches]).astype(
        np.float32
    )


HONEST = digit_gradients()
MEAN = HONEST.mean(axis=0)
RADIUS = reference.norms(HONEST - MEAN).max()


def result(rule, forged, honest=HONEST, **context):
    return rule(jnp.concatenate([honest, jnp.broadcast_to(forged, (F, honest.shape[1]))]), **context)


def damage(rule, forged, honest=HONEST, **context):
    return jnp.linalg.norm(result(rule, forged, honest, **context) - honest.mean(axis=0))


def grid_damages(rule, **context):
    """The best of 400 strengths along ALIE's, IPM's and the sign direction, and the best mimic."""
    distances = np.outer([1, -1], np.geomspace(0.01, 100, 200) * RADIUS).reshape(-1, 1)
    lines = [
        MEAN + distances * way / np.linalg.norm(way) for way in (HONEST.std(axis=0), MEAN, np.sign(MEAN))
    ]
    damages = jax.lax.map(
        lambda row: damage(rule, row, **context), np.vstack([*lines, HONEST]).astype(np.float32)
    )
    return [part.max() for part in np.split(damages, [400, 800, 1200])]


@pytest.mark.parametrize(
    ("rule", "gain"),
    [
        (aggregators.MultiKrum(F), 1.2),
        (aggregators.Krum(F), 1.1),
        (jr.chain(aggregators.NNM(F), aggregators.TrimmedMean(F)), 1.25),
        (jr.chain(aggregators.NNM(F), aggregators.GeometricMedian()), 1.25),
        (jr.chain(aggregators.Clip(0.8), aggregators.Aksel()), 0.99),
    ],
    ids=["multi_krum", "krum", "nnm,trimmed_mean", "nnm,geometric_median", "clip,aksel"],
)
@pytest.mark.slow
def test_searches_beat_fine_grids(rule, gain):
    baselines = grid_damages(rule)
    assert damage(rule, attacks.tuned_alie(HONEST, f=F, against=rule)) >= 0.97 * baselines[0]
    assert damage(rule, attacks.optimize(HONEST, f=F, against=rule, key=KEY)) >= gain * max(baselines)


def test_tuned_attacks_ignore_the_scale_and_report_what_they_found():
    rule, attack = aggregators.MultiKrum(F), attacks.TunedIPM(F)
    forged, _, info = attack.step(HONEST, (), against=rule)
    assert damage(rule, forged) >= 0.97 * grid_damages(rule)[1]
    assert_allclose(info["damage"], damage(rule, forged), rtol=1e-4)
    assert_allclose(forged[0], -info["epsilon"] * MEAN, atol=1e-5)
    for scale in (np.float32(2**-20), np.float32(2**20)):
        assert_allclose(attack(HONEST * scale, against=rule) / scale, forged, atol=1e-5)


def test_a_search_aims_at_the_rules_state():
    rule, state = aggregators.CenteredClipping(radius=0.3), 3 * MEAN
    forged, _, info = attacks.TunedALIE(F).step(HONEST, (), against=rule, rule_state=state)
    assert_allclose(info["damage"], damage(rule, forged, center=state), rtol=1e-4)


def test_under_partial_knowledge_the_known_rows_are_repeated():
    rule, known = aggregators.TrimmedMean(F), HONEST[:5]
    forged, _, info = attacks.TunedALIE(F).step(known, (), against=rule, n=15)
    simulated = result(rule, forged, np.resize(known, HONEST.shape))
    assert_allclose(info["damage"], np.linalg.norm(simulated - known.mean(axis=0)), rtol=1e-4)


@pytest.mark.parametrize(
    ("rule", "f"), [(aggregators.Median(), 7), (aggregators.TrimmedMean(F), F)], ids=["median", "trimmed"]
)
@pytest.mark.slow
def test_optimize_reaches_the_known_optimum_of_order_rules(rule, f):
    for honest in (HONEST, normal(*HONEST.shape)):
        ends = [
            reference.trimmed_mean(np.vstack([honest, np.full((F, honest.shape[1]), far)]), f)
            for far in (-1e9, 1e9)
        ]
        optimum = np.linalg.norm(np.abs(ends - honest.mean(axis=0)).max(axis=0))
        assert (
            damage(rule, attacks.optimize(honest, f=F, against=rule, key=KEY, steps=0), honest)
            >= 0.99 * optimum
        )


TARGET = MEAN + 0.01 * normal(len(MEAN))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"objective": "oppose", "max_distance": 5.0}, MEAN - MEAN / np.linalg.norm(MEAN)),
        ({"objective": "target", "target": TARGET}, TARGET),
        (
            {"objective": lambda update, honest_mean: (update - honest_mean)[7], "max_distance": 5.0},
            MEAN + np.eye(640)[7],
        ),
    ],
    ids=["oppose", "target", "callable"],
)
@pytest.mark.slow
def test_objectives_reach_their_closed_form_against_a_plain_mean(options, expected):
    def plain(stack):
        return stack.mean(axis=0)

    assert_allclose(
        result(plain, attacks.optimize(HONEST, f=F, against=plain, key=KEY, **options)), expected, atol=2e-4
    )


def test_limits_on_norm_and_sparsity_hold_inside_the_search():
    rule = aggregators.Mean()
    forged, _, info = attacks.Optimize(F, max_norm=2.0, steps=4).step(
        HONEST, (), against=rule, key=KEY, sparsifier=sparsify.TopK(k=20)
    )
    assert reference.norms(forged).max() <= 2 * (1 + 1e-5)
    assert np.count_nonzero(forged, axis=1).max() <= 20
    assert_allclose(info["objective"], damage(rule, forged), rtol=1e-4)


def test_the_attacker_guesses_at_a_random_rules_key():
    seen = []

    def rule(stack, key):
        jax.debug.callback(lambda data: seen.append(tuple(data.tolist())), jax.random.key_data(key))
        return stack.mean(axis=0)

    jax.block_until_ready(attacks.tuned_alie(HONEST, f=F, against=rule, key=KEY))
    jax.effects_barrier()
    assert len(set(seen)) > 1
    assert tuple(jax.random.key_data(KEY).tolist()) not in seen


@pytest.mark.slow
def test_the_audit_ranks_the_catalogue():
    rule = aggregators.TrimmedMean(F)
    audit = jr.audit(rule, HONEST, f=F, key=KEY)
    by_name = {finding.attack: finding for finding in audit}
    assert audit.worst.attack == "optimize"
    assert_allclose(by_name["ipm"].damage, damage(rule, -2 * MEAN), rtol=1e-5)
    assert_allclose(audit.coefficient, audit.worst.damage**2 / HONEST.var(axis=0).sum(), rtol=1e-4)
    assert audit.coefficient <= 6 * F / (15 - 2 * F) * (1 + F / (15 - 2 * F))  # Allouah et al. 2023
    assert by_name["nan"].share == 0
    assert all(name in str(audit) for name in by_name)
