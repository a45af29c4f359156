"""Stacks and their checks, components, users' own stages, and smoothing."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrobust as jr
from jaxrobust import aggregators, engine
from tests import reference
from tests.catalogue import KEY, build, normal


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        ({"w": np.ones((3, 2)), "count": np.ones(3, int)}, r"\['count'\] has dtype int32.*leave it out"),
        ({"w": np.ones((3, 2)), "rng": jax.random.split(KEY, 3)}, r"\['rng'\] has dtype key"),
        ({"a": np.ones((3, 2)), "b": np.ones(4)}, r"\['a'\] has 3 rows but leaf \['b'\] has 4"),
        ({"t": 1.0}, r"\['t'\] has no client axis"),
        ([np.ones(3), np.ones(3)], r"jr.stack\(entries\) if they are clients, or tuple"),
        ([{"w": np.ones(3)}] * 4, "jr.stack"),
        ({}, "no arrays"),
        (np.ones((0, 3)), "no rows"),
        (np.ones((3, 2), complex), "real floats"),
    ],
)
def test_a_bad_stack_is_refused(stack, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aggregators.median(stack)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: aggregators.Krum(f=-1), "f >= 0"),
        (lambda: aggregators.Krum(f=1.5), "whole number"),
        (lambda: aggregators.Krum(f=True), "whole number"),
        (lambda: aggregators.MultiKrum(f=1, m=2.5), "whole number"),
        (lambda: jax.jit(lambda f: aggregators.krum(np.ones(9), f=f))(1), "static_argnames"),
        (lambda: jax.jit(lambda p: jr.sparsify.top_k(np.ones((2, 9)), fraction=p))(0.5), "concrete fraction"),
        (lambda: aggregators.Clip(radius=0), "radius > 0"),
        (lambda: aggregators.Clip(radius=np.nan), "needs a number"),
        (lambda: aggregators.Clip(radius="2"), "real number"),
        (lambda: aggregators.Clip(radius=None), "real number"),
        (lambda: aggregators.Median(even="low"), "'lower'"),
        (lambda: aggregators.mean(np.ones(3), weights=[1, -1, 1]), "weights >= 0"),
        (lambda: aggregators.mean(np.ones(3), weights=[1, 1]), "each of the 3 rows"),
        (lambda: jr.chain(aggregators.Median(), aggregators.NNM(f=1)), "must come last"),
        (lambda: jr.chain(aggregators.Median), "pass an instance"),
        (lambda: jr.chain(aggregators.Bucketing(size=2), aggregators.FoolsGold()), "belong to no client"),
        (lambda: jr.chain(lambda x: x[0, :1])(np.ones((3, 2))), "must look like one row"),
        (lambda: jr.stack([np.ones(2), np.ones(3)]), "client 1 has shape"),
        (lambda: jr.concat({"a": np.ones(2)}, {"b": np.ones(2)}), "make them alike"),
        (lambda: jr.smooth(aggregators.median, temperature=1.0), "pass a component"),
    ],
)
def test_a_bad_argument_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_bound_that_cannot_be_checked_is_refused():
    class Vague(aggregators.TrimmedMean):
        bound = "n much larger than f"

    with pytest.raises(ValueError, match="cannot be checked; write one comparison"):
        Vague(f=1)(np.ones(5))


def test_integers_that_would_wrap_round_are_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="cast it to floats"):
        aggregators.median(np.array([2**33, 2**34, 2**35]))


@pytest.mark.filterwarnings("error")
def test_doubles_are_stacked_without_a_warning():
    np.testing.assert_array_equal(jr.stack([np.ones(2), np.zeros(2)]), [[1, 1], [0, 0]])


def test_a_negative_trusted_position_counts_from_the_last_row_under_a_mask_too():
    rows, present = np.array([0.0, 1.0, 2.0, 8.0, 9.0, 10.0]), np.arange(6) > 0
    np.testing.assert_allclose(aggregators.monna(rows, f=2, present=present, trusted=-1), 9)


def test_integers_become_floats():
    assert aggregators.median(np.array([[1], [2]]))[0] == 1.5


def test_components_are_frozen_and_jit_tells_their_classes_apart():
    with pytest.raises(dataclasses.FrozenInstanceError):
        aggregators.Krum(f=1).f = 2
    x, apply = normal(9, 3), jax.jit(lambda rule, x: rule(x))
    for name in ("trimmed_mean", "phocas", "cge"):
        assert_allclose(apply(build(name), x), reference.STAGES[name](x), atol=1e-6)


def test_real_hyperparameters_vmap_and_do_not_retrace():
    x, traces = normal(5, 3), []

    @jax.jit
    def apply(rule):
        traces.append(None)
        return rule(x)

    one_by_one = [apply(aggregators.Clip(radius)) for radius in (1, 2.5)]
    assert len(traces) == 1
    assert_allclose(
        jax.vmap(lambda r: aggregators.clip(x, radius=r))(jnp.array([1, 2.5])), one_by_one, rtol=1e-6
    )


def test_the_geometric_medians_init_is_both_a_setting_and_a_method():
    rule = aggregators.GeometricMedian(init="zero")
    assert rule.init == "zero"
    assert jax.tree.map(lambda x: x, rule).init(normal(3, 2)) == ()


def test_plain_callables_stand_for_stages_and_are_never_stale():
    x, settings = normal(5, 3), {"scale": 1.0}

    def scaled(stack, key):
        return settings["scale"] * stack + 0 * jax.random.normal(key)

    rule = jr.chain(scaled, aggregators.Clip(radius=100.0), aggregators.median)
    for settings["scale"] in (1.0, 2.0):
        update, _, info = rule.step(x, rule.init(x), key=KEY)
        assert_allclose(update, settings["scale"] * np.median(x, axis=0))
    assert np.isnan(info["weights"]).all()


def test_a_rule_written_outside_the_package_gets_the_guarantees():
    class Medoid(jr.Aggregator):
        def aggregate(self, rows, context):
            distances = engine.squared_distances(rows)
            return engine.average(rows, engine.lowest(jnp.sort(distances, axis=1)[:, rows.n // 2], 1))

    jr.testing.check_rule(Medoid(), f=5, dtypes=["float32"])


@pytest.mark.parametrize(
    "name",
    [
        "median",
        "trimmed_mean",
        "meamed",
        "krum",
        "multi_krum",
        "bulyan",
        "mda",
        "smea",
        "cge",
        "aksel",
        "dnc",
        "nnm",
    ],
)
@pytest.mark.slow
def test_smooth_rules_tend_to_the_exact_rule_and_reach_rejected_rows(name, x64):
    rule = jr.chain(build(name), aggregators.Krum(f=2)) if name == "nnm" else build(name)
    x = normal(11, 4, dtype=np.float64)
    x[-2:] = 2.5

    @jax.jit
    def both(x, temperature):
        smooth = jr.smooth(rule, temperature=temperature)
        result, pull_back = jax.vjp(lambda x: smooth(x, key=KEY), x)
        return result, pull_back(jnp.arange(4.0))[0], rule(x, key=KEY)

    errors = [np.abs(result - exact).max() for result, _, exact in (both(x, t) for t in (1.0, 1e-3, 1e-7))]
    assert errors[0] > errors[1] >= errors[2] - 1e-9
    assert errors[2] < 1e-5
    gradient = both(x, 1.0)[1]
    assert np.abs(gradient[-1]).max() > 1e-6
    x[-1] += 0.1  # away from the tie
    direction = normal(11, 4, seed=1, dtype=np.float64)
    up, down = (both(x + step * direction, 1.0)[0] @ np.arange(4.0) for step in (1e-6, -1e-6))
    assert_allclose(np.sum(both(x, 1.0)[1] * direction), (up - down) / 2e-6, rtol=1e-4)


def test_import_loads_only_jax_and_numpy_and_leaves_the_config_alone():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jaxrobust\n"
        "assert before == dict(jax.config.values)\n"
        "assert not {'optax', 'flax', 'pydantic', 'sklearn', 'matplotlib', 'rich', 'orbax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
