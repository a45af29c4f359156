"""--attack-rounds every:N and --attack-probability."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxrobust import experiments
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.presentation.naming import readable
from jaxrobust.experiments.results import load_rounds
from jaxrobust.experiments.runner.plan import make_plan
from jaxrobust.experiments.settings.config import make_config
from jaxrobust.experiments.settings.grid import expand_grid
from jaxrobust.experiments.settings.resolution import resolve
from jaxrobust.experiments.settings.tolerance import exceeded_bounds, is_past_bound, stored_rule
from jaxrobust.experiments.store.identity import run_id
from tests.experiments.test_report import ACCURACY, tables_of

SMALL = {"model": "logistic", "clients": 7, "byzantine": 2, "rule": "cge", "momentum": 0.5}
SMALL |= {"attack": "gaussian:std=100", "rounds": 20, "eval_every": 10}


def run(**settings):
    return experiments.run(progress=False, **SMALL | settings)


def resolved(**settings):
    return resolve(make_config(SMALL | settings))


def same_figures(one, other, columns):
    pd.testing.assert_frame_equal(one.metrics[columns], other.metrics[columns], atol=1e-5)


def test_a_period_attacks_in_its_multiples_and_goes_on_in_further_rounds(tmp_path):
    run(attack_rounds="Every : 6", rounds=10, out=tmp_path)
    longer = run(attack_rounds="every:6", out=tmp_path)
    assert [row["round"] for row in load_rounds(tmp_path) if row["attackers"]] == [6, 12, 18]
    assert longer.metrics.detection_recall.iloc[-1] == 1 and not longer.metrics.forged_weight.any()
    assert "attack every 6 rounds" in readable(tables_of(tmp_path)[ACCURACY].setting)


@pytest.mark.filterwarnings("ignore:cge is past its bound in about 16%")
def test_only_forged_rows_count_as_attackers(tmp_path):
    run(attack_probability=0.4, rule="cge:f=1", rounds=10, out=tmp_path / "cut")
    resumed, whole = (
        run(attack_probability=0.4, rule="cge:f=1", out=tmp_path / name) for name in ("cut", "whole")
    )
    same_figures(resumed, whole, whole.metrics.columns.drop("train_seconds"))
    rounds = load_rounds(whole.folder)
    forged = np.array([len(row["attackers"]) for row in rounds])
    assert set(forged) == {0, 1, 2}
    # The rule drops the longest row, which is a forged one if there is any, and averages the other six.
    last, through = whole.metrics.iloc[-1], np.maximum(forged - 1, 0) / 6
    assert last.detection_recall == pytest.approx(np.sum(forged > 0) / forged.sum())
    assert last.detection_fpr == pytest.approx(np.sum(forged == 0) / np.sum(7 - forged))
    assert last.forged_weight == pytest.approx(through[10:].mean(), abs=1e-5)


def test_probability_0_gives_the_run_without_an_attack():
    sampled = {"clients": 14, "byzantine": 4, "clients_per_round": 7}
    with pytest.warns(UserWarning, match="those of no attack"):
        never, unattacked = run(attack_probability=0, **sampled), run(attack="none", **sampled)
    same_figures(never, unattacked, unattacked.metrics.columns.drop("train_seconds"))


def test_settings_that_mean_always_keep_the_id():
    assert run_id(resolved(attack_probability=1, attack_rounds="every:1")) == run_id(resolved())


@pytest.mark.parametrize(
    "axis", [{"attack_probability": [0, 0.3, 0.9]}, {"attack_rounds": ["every:2", "every:7"]}]
)
def test_a_sweep_shares_one_program(axis):
    plan = make_plan(
        expand_grid(SMALL | {"grid": axis}, {}), slice(0, None, 1), 1, is_finished=lambda run: True
    )
    assert [len(group.runs) for group in plan.groups] == list(map(len, axis.values()))


def test_the_bound_counts_the_attackers_who_act():
    settings = resolved(clients=20, byzantine=5, rule="trimmed_mean:f=3", attack_probability=0.5).model_dump()
    [warning] = exceeded_bounds(stored_rule(settings["rule"]), settings)
    assert f"about {100 * stats.binom.sf(3, 5, 0.5):.3g}% of the rounds" in warning
    assert [is_past_bound(settings | {"attack_probability": p}) for p in (0, 0.05, 0.5, 1)] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack_rounds": "every:0"}, "hold none"),
        ({"attack_rounds": "every:21"}, "hold none"),
        ({"attack_rounds": "3,every:5"}, "like every:5"),
        ({"attack_probability": 50}, "less than or equal to 1"),
        ({"attack_probability": "nan"}, "attack_probability"),
        ({"attack_probability": 0.5, "topology": "complete"}, "attackers hold no model"),
        ({"attack_rounds": "every:2", "topology": "complete"}, "attackers hold no model"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        run(**settings)
