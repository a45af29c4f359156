import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrobust as jr
from jaxrobust import aggregators, attacks, federated

KEY = jax.random.key(0)
ROWS = jnp.ones((3, 2))
BOTH = pytest.mark.parametrize("gradient", ["smoothed", "exact"])


def scaled_mean(updates, *, scale=1.0, f=2, name="unused"):
    return scale * updates.mean(axis=0)


def distance_from_target(rule, target, key):
    return jnp.mean((rule(ROWS) - target) ** 2)


@BOTH
def test_it_finds_the_minimum_of_the_worst_case_and_not_of_the_mean(gradient):
    # The worst of (s - 2)^2, (s - 2)^2 and (s - 8)^2 is least at 5, and their mean at 4.
    fit = jr.fit_rule(
        scaled_mean,
        distance_from_target,
        attacks=[2, 2, 8],
        key=KEY,
        steps=60,
        gradient=gradient,
        spread=0.05,
    )
    assert fit.values == {"scale": pytest.approx(5, rel=0.03)}
    np.testing.assert_allclose(fit.rule(ROWS), fit.values["scale"], rtol=1e-6)
    np.testing.assert_allclose(fit.losses[0], [1, 1, 49], rtol=0.02, atol=0.02)


@BOTH
def test_it_fits_a_network_to_its_least_squares_solution(gradient):
    inputs = np.random.default_rng(0).normal(size=(20, 2))
    targets = inputs @ [1.5, -0.5] - 0.7

    def rule(rows, *, network):
        return rows @ network["weights"] + network["bias"]

    def error(rule, attack, key, inputs):
        return jnp.mean((rule(inputs) - targets) ** 2)

    start = functools.partial(rule, network={"weights": jnp.ones(2), "bias": 0.0})
    fit = jr.fit_rule(start, error, attacks=[None], key=KEY, args=[inputs], steps=60, gradient=gradient)
    np.testing.assert_allclose(fit.values["network.weights"], [1.5, -0.5], atol=0.05)
    assert fit.values["network.bias"] == pytest.approx(-0.7, abs=0.05)


def test_the_smoothed_gradient_climbs_a_loss_without_a_derivative():
    def stairs(rule, attack, key):
        return jnp.floor(jnp.abs(rule(ROWS)[0] - 6))

    assert jr.fit_rule(scaled_mean, stairs, attacks=[None], key=KEY, steps=60).values["scale"] > 5


@BOTH
@pytest.mark.parametrize("start", [0.0, 0.8])
def test_no_run_and_no_result_leaves_a_range(gradient, start):
    def wants_more(rule, attack, key):
        return jnp.where(rule.beta < 1, -rule.beta, jnp.nan)

    fit = jr.fit_rule(aggregators.Momentum(start), wants_more, attacks=[None], key=KEY, gradient=gradient)
    assert 0.97 < fit.rule.beta < 1 and np.isfinite(fit.losses).all()


def test_one_of_the_library_s_functions_stays_in_its_range_too():
    start = functools.partial(aggregators.discounted_median, discount=3.0)
    fit = jr.fit_rule(start, lambda rule, *_: -rule.keywords["discount"], attacks=[None], key=KEY, steps=10)
    assert 3.5 < fit.values["discount"] <= 4


@pytest.mark.parametrize(
    "clipped", [aggregators.ClippedMean, functools.partial(functools.partial, aggregators.clipped_mean)]
)
def test_noise_that_is_off_stays_off(clipped):
    fit = jr.fit_rule(clipped(radius=0.2), distance_from_target, attacks=[0.5], key=KEY, spread=0.05)
    assert fit.values == {"radius": pytest.approx(0.5 * np.sqrt(2), rel=0.03)}


@BOTH
def test_a_fit_that_finds_no_slope_says_so(gradient):
    with pytest.warns(UserWarning, match="no slope in radius"):
        jr.fit_rule(
            aggregators.ClippedMean(1e6),
            distance_from_target,
            attacks=[0],
            key=KEY,
            steps=2,
            gradient=gradient,
        )


def test_it_reaches_into_chains_and_dicts_and_leaves_fixed_values():
    def loss(both, attack, key):
        return jnp.sum((both["rule"](ROWS) - 3) ** 2) + (both["lr"] - 0.2) ** 2

    start = {"rule": jr.chain(aggregators.Clip(9.0), scaled_mean), "lr": 0.1}
    fit = jr.fit_rule(start, loss, attacks=[None], key=KEY, steps=60, gradient="exact", fixed=["radius"])
    assert fit.values == pytest.approx({"lr": 0.2, "rule.stages.1.scale": 3}, rel=0.03)
    assert fit.rule["rule"].stages[0].radius == 9.0


def test_a_diverged_run_pushes_the_fit_away():
    def cliff(rule, attack, key):
        return jnp.where(rule(ROWS)[0] > 1.1, jnp.nan, 1.0)

    assert jr.fit_rule(scaled_mean, cliff, attacks=[None], key=KEY).values["scale"] < 0.9


def test_the_width_changes_no_value():
    def noisy(rule, attack, key):
        return distance_from_target(rule, 3 + jax.random.normal(key), key)

    one, four = (jr.fit_rule(scaled_mean, noisy, attacks=[None], key=KEY, steps=5, width=w) for w in (1, 4))
    assert one.values == pytest.approx(four.values, rel=1e-4)


@pytest.mark.slow
def test_a_fitted_radius_is_as_good_as_a_grid_s_best_against_an_attack_that_is_aimed_anew():
    points = np.random.default_rng(0).normal(size=(80, 5)).astype(np.float32)
    data = federated.ClientData.from_indices(points, np.arange(80).reshape(8, 10))
    sampler = federated.Sampler(batch_size=4)

    def final_loss(rule, attack, key):
        round_ = federated.make_round(
            lambda w, x: jnp.mean((w - x) ** 2), optax.sgd(1.0), rule=rule, attack=attack
        )
        state = round_.init(jnp.ones(5), sampler.draw(data, key).batches)
        state, _ = federated.train(round_, state, data, sampler=sampler, key=key, rounds=10)
        return jnp.sum(state.params**2)

    start, attack = aggregators.Huber(threshold=5.0), attacks.TunedIPM(f=2)
    fit = jr.fit_rule(start, final_loss, attacks=[attack], key=KEY, runs=4)
    fresh = jax.random.split(jax.random.key(1), 16)
    judged = jax.jit(lambda rule: jax.vmap(lambda key: final_loss(rule, attack, key))(fresh).mean())
    best = min(judged(aggregators.Huber(threshold)) for threshold in np.geomspace(0.05, 5, 9).tolist())
    assert judged(fit.rule) < 1.2 * best < judged(start) / 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": aggregators.Median()}, "no real value to fit"),
        ({"fixed": ["scal"]}, r"real values are \['scale'\]"),
        ({"args": ROWS}, "args must be a list"),
        ({"key": 0}, "one random key"),
        ({"runs": 3}, "make runs=3 even"),
        ({"attacks": attacks.IPM(f=1)}, "must be a list"),
        ({"final_loss": lambda rule, attack, key: rule(ROWS)}, "one scalar"),
        ({"final_loss": lambda rule, attack, key: rule(ROWS)[0] * jnp.nan}, "every run diverged"),
        (
            {"final_loss": lambda rule, attack, key: jnp.sqrt(rule(ROWS)[0] - 1), "gradient": "exact"},
            "not finite",
        ),
    ],
)
def test_mistakes_are_explained(changes, message):
    arguments = {"rule": scaled_mean, "final_loss": distance_from_target, "attacks": [2], "key": KEY}
    with pytest.raises((TypeError, ValueError, FloatingPointError), match=message):
        jr.fit_rule(**arguments | changes)
