"""The audit gives a rule no help from where the attackers stand."""

import jax
import numpy as np
import pytest

import jaxrobust as jr
from jaxrobust import aggregators, attacks
from tests.catalogue import KEY, normal

HONEST = normal(8, 4)
FAR = {"far": attacks.Constant(f=3, value=100.0)}


@pytest.mark.parametrize("kept", [slice(-3), slice(3, None), slice(3, -3)], ids=["first", "last", "middle"])
def test_a_rule_that_trusts_places_is_broken(kept):
    assert jr.audit(lambda rows: rows[kept].mean(axis=0), HONEST, f=3, key=KEY, attacks=FAR).worst.damage > 20


def test_a_trusted_row_stays_honest_and_progress_is_shown(capsys):
    assert jr.audit(aggregators.MoNNA(f=3), HONEST, f=3, key=KEY, attacks=FAR).worst.share == 0
    assert capsys.readouterr().err == "audit: attack 1 of 1, far\n"
    jr.audit(aggregators.MoNNA(f=3), HONEST, f=3, key=KEY, attacks=FAR, progress=False)
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_a_rule_without_a_derivative_gets_the_other_attacks():
    def on_host(rows):
        return jax.pure_callback(lambda x: np.median(x, axis=0), rows[0], rows, vmap_method="sequential")

    with pytest.warns(UserWarning, match="leaves out optimize"):
        found = jr.audit(on_host, HONEST, f=3, key=KEY)
    assert {"tuned_alie", "nan"} <= {finding.attack for finding in found}
    assert "optimize" not in repr(found)


@pytest.mark.parametrize("place", [3, 5])
def test_a_rule_that_trusts_any_one_place_is_found_out(place):
    def rule(rows):
        return jax.tree.map(lambda leaf: leaf[place], rows)

    assert (
        jr.audit(rule, HONEST, f=1, key=KEY, attacks={"far": attacks.Constant(1, 100.0)}).worst.damage > 100
    )
    with pytest.raises(AssertionError, match=f"from row {place}"):
        jr.testing.check_rule(rule, f=1, dtypes=["float32"])


def test_a_trusted_last_row_stays_honest():
    assert jr.audit(aggregators.MoNNA(3, -1), HONEST, f=3, key=KEY, attacks=FAR).worst.share == 0


def test_a_check_that_would_try_nothing_hostile_does_not_pass():
    with pytest.raises(TypeError, match="list of float dtypes"):
        jr.testing.check_rule(aggregators.mean, dtypes=[])
    with pytest.raises(AssertionError, match="n=4, f=1"):
        jr.testing.check_rule(aggregators.mean, n=4, dtypes=["float32"])


def test_scores_are_not_taken_for_verdicts():
    with pytest.raises(ValueError, match="not scores or indices"):
        jr.chain(lambda rows: (rows.mean(0), {"rejected": rows[:, 0]}))(HONEST)
