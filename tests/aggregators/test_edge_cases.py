"""Small inputs that broke other libraries, with the right answers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrobust as jr
from jaxrobust import aggregators
from tests import reference
from tests.catalogue import KEY, TRANSFORMS, build, normal

pytestmark = pytest.mark.both_kernels


def test_nan_neither_wins_nor_spreads():
    x = np.array([1, 2, 3, 4, np.nan])
    assert aggregators.krum(x, f=1) == 2
    assert aggregators.median(x) == 3


def test_an_infinite_row_leaves_the_others_alone():
    x = normal(7, 3)
    x[2] = np.inf
    honest = np.delete(x, 2, axis=0)
    assert_allclose(aggregators.nnm(x, f=1), np.tile(honest.mean(axis=0), (7, 1)), atol=1e-6)
    assert_allclose(
        aggregators.clip(x, radius=1.0), np.insert(reference.clip(honest, 1), 2, 0, axis=0), atol=1e-6
    )
    assert_array_equal(aggregators.arc(x, f=1)[2], 0)
    assert_allclose(
        aggregators.centered_clipping(x, radius=1.0), reference.clip(honest, 1).sum(0) / 7, atol=1e-6
    )
    assert_array_equal(np.sort(np.isnan(aggregators.bucketing(x, size=2, key=KEY)).sum(axis=1)), [0, 0, 0, 3])


def test_an_offset_does_not_change_krums_choice():
    small = np.float32(1e4) + np.array([[0.5], [0], [0.01], [0.02], [0.04]], np.float32)
    large = np.float32(1e4) + 0.01 * normal(30, 1000)
    large[0] += 0.5
    for x in (small, large):
        winner = np.argmin(reference.krum_scores(x.astype(float) - 1e4, len(x) - 3))
        assert winner != 0
        assert_array_equal(aggregators.krum(x, f=1), x[winner])


def test_huge_rows_do_not_cancel_in_a_total():
    x = normal(9, 4)
    results = [aggregators.trimmed_mean(np.vstack([x, np.full((2, 4), value)]), f=2) for value in (100, 1e20)]
    assert_array_equal(*results)


def test_spectral_rules_finish_on_degenerate_input():
    x = normal(9, 4)
    attacked = np.vstack([x[:7], np.full((2, 4), 100)])
    radius = reference.norms(x[:7] - x[:7].mean(axis=0)).max()
    assert np.linalg.norm(aggregators.caf(attacked, f=2) - x[:7].mean(axis=0)) <= radius
    for rule in (aggregators.caf, aggregators.smea):
        assert_allclose(rule(np.tile(x[0], (9, 1)), f=2), x[0], rtol=1e-6)
    assert_allclose(aggregators.caf(x, f=0), x.mean(axis=0), atol=1e-6)


def test_attackers_cannot_move_the_start():
    x = np.vstack([np.full((2, 4), 1e20), normal(7, 4)])
    assert np.linalg.norm(aggregators.geometric_median(x, iterations=1)) < 2
    assert np.linalg.norm(aggregators.centered_clipping(x, radius=10.0)) < 2


@pytest.mark.parametrize(
    ("rule", "n", "message"),
    [
        (aggregators.Krum(f=2), 5, r"krum needs n >= 2f \+ 3, got n=5, f=2; use f <= 1 or add clients"),
        (aggregators.Krum(f=5), 3, r"n >= 2f \+ 3, got n=3, f=5"),
        (aggregators.Krum(f=1, neighbors=4), 5, "neighbors <= n - f - 1"),
        (aggregators.MultiKrum(f=1, m=5), 5, "m <= n - f"),
        (aggregators.Bulyan(f=1), 6, r"n >= 4f \+ 3"),
        (aggregators.TrimmedMean(f=3), 6, "n > 2f"),
        (aggregators.MoNNA(f=1, index=5), 5, "index from 0 to 4"),
        (aggregators.DnC(f=2, iterations=3), 6, "n > iterations"),
        (aggregators.MDA(f=30), 100, "multi_krum instead"),
        (aggregators.SMEA(f=10), 30, "caf instead"),
        (aggregators.FLTrust(), 3, "fltrust needs server_update"),
    ],
)
def test_an_impossible_setting_is_refused(rule, n, message):
    with pytest.raises(ValueError, match=message):
        rule(np.zeros((n, 2)), key=KEY)


@pytest.mark.parametrize("n", [10, 40])
def test_a_large_row_costs_the_others_no_digits(n):
    for power in range(1, 19):
        x = np.random.default_rng(6).normal(size=(n, 100))
        x[:2] *= 10.0**power
        z = np.median(x, axis=0)
        for _ in range(100):
            z = np.average(x, axis=0, weights=1 / reference.norms(x - z))
        assert_allclose(
            aggregators.geometric_median(x.astype(np.float32)), z, atol=1e-3, err_msg=f"1e{power}"
        )


@pytest.mark.parametrize("name", ["multi_krum", "bulyan", "nnm"])
def test_small_rows_are_told_apart_down_to_the_stated_limit(name):
    x, scale = normal(11, 8), np.float32(2.0**-50)  # about 1e-15
    assert_allclose(build(name)(x * scale) / scale, build(name)(x), atol=1e-6)
    with jax.enable_x64():
        assert_allclose(build(name)(x.astype(float) * 1e-25) / 1e-25, build(name)(x), atol=1e-6)


def test_the_input_is_not_overwritten():
    x = normal(11, 4)
    for name in TRANSFORMS:
        build(name)(x, key=KEY)
    assert_array_equal(x, normal(11, 4))


def test_scalar_parameters_give_a_scalar():
    assert aggregators.median(jr.stack([{"t": 1.0}] * 3))["t"].shape == ()


def test_fltrust_never_becomes_the_mean():
    one = jnp.array(1.0)
    assert aggregators.fltrust(jnp.array([1.0, 1.0, -100.0]), server_update=one) == 1
    assert aggregators.fltrust(jnp.array([-1.0, -2.0]), server_update=one) == 0


def test_no_valid_row_gives_nan_and_not_a_plausible_zero():
    x = np.full((7, 2), np.nan)
    for rule in (
        aggregators.Krum(f=1),
        aggregators.Bulyan(f=1),
        jr.chain(aggregators.NNM(f=1), aggregators.Mean()),
    ):
        assert not np.isfinite(rule(x)).any()


@pytest.mark.parametrize("name", ["smea", "caf", "dnc"])
def test_a_cpu_is_never_given_a_batch_of_eigenproblems(name):
    """jaxlib can deadlock on one."""
    sweep = jax.jit(jax.vmap(lambda stack: build(name)(stack, key=KEY)))
    text = sweep.trace(normal(3, 12, 20)).lower(lowering_platforms=("cpu",)).as_text()
    assert set(re.findall(r'lapack_\w+.*num_batch_dims = "(\d+)"', text)) == {"0"}


def test_smea_rules_out_no_set_that_could_be_the_best():
    """In many dimensions all sets are nearly as good, and a wrong bound would skip the best."""
    rule = jax.jit(aggregators.SMEA(3))
    for seed, scale in enumerate([1, 1e-12, 1e12, np.geomspace(1, 1e6, 11)[:, None], 1]):
        x = (scale * normal(11, 300, seed=seed)).astype(np.float32)
        expected = reference.best_subset(
            x.astype(float), 3, lambda rows: np.linalg.norm(rows - rows.mean(0), 2)
        )
        assert_allclose(rule(x), expected, atol=1e-5 * np.abs(expected).max())
