"""A comparison's file, the trials that it gives each defence, and the choice among them."""

import itertools
import math
import tomllib
from pathlib import Path

import numpy as np
import pytest

from jaxrobust import aggregators, experiments
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.judging.design import Defence, read_comparison
from jaxrobust.experiments.judging.ranges import on_the_edge
from jaxrobust.experiments.judging.tuning import Tuning
from jaxrobust.experiments.store.results import StoredRun
from jaxrobust.experiments.store.score import Score

RATES = {"lr": {"log": [0.01, 3]}, "momentum": {"linear": [0.5, 0.99]}}
RADII = {"rule.radius": {"log": [0.01, 10]}}


def design(flags=(), **table):
    usual = {"byzantine": 3, "attacks": ["none", "ipm"], "defence": ["median"], "trials": 7}
    return read_comparison(usual | table, dict(flags))


def tried(defence, *keys):
    return [tuple(trial[key] for key in keys) for trial in defence.trials]


def test_defences_get_the_same_shared_values_whatever_their_place_and_their_own_keys():
    (alone,) = design(tune=RATES).defences
    own = {"rule": "centered_clipping", "tune": {"batch_size": [8, 16], "rule.iterations": [1, 2]}}
    joined = design(tune=RADII | dict(reversed(RATES.items())), defence=[own, "median"], trials=12).defences
    assert joined[1].trials[:7] == alone.trials
    assert tried(joined[0], "lr", "momentum") == tried(joined[1], "lr", "momentum")
    assert [len(defence.trials) for defence in joined] == [12, 12]


def test_trials_spread_evenly_over_a_range():
    (defence,) = design(tune=RATES).defences
    rates, momenta = np.sort(tried(defence, "lr", "momentum"), axis=0).T
    np.testing.assert_allclose(rates, np.geomspace(0.01, 3, 9)[1:-1], rtol=5e-3)
    np.testing.assert_allclose(momenta, np.linspace(0.5, 0.99, 9)[1:-1], atol=1e-3)


def test_whole_numbers_and_choices_are_tried_once_each():
    tune = {"rule.m": {"linear": [3, 5]}, "local_steps": {"log": [1, 2]}, "server_optimizer": ["sgd", "adam"]}
    (defence,) = design(tune=tune, defence=["multi_krum"], trials=50).defences
    expected = [(m, steps, name) for m in (3, 4, 5) for steps in (1, 2) for name in ("adam", "sgd")]
    assert sorted(tried(defence, *tune)) == expected


def test_an_unquoted_key_is_the_quoted_one():
    bare = tomllib.loads("rule.radius = { log = [0.01, 10] }\nrule.centered_clipping.iterations = [1, 2]")
    quoted = RADII | {"rule.centered_clipping.iterations": [1, 2]}
    assert design(tune=bare, defence="centered_clipping") == design(tune=quoted, defence="centered_clipping")


def test_numbers_may_be_in_quotes():
    quoted = design(trials="3", tune={"lr": {"log": ["0.1", "1"]}, "batch_size": ["8", "16"]})
    assert quoted == design(trials=3, tune={"lr": {"log": [0.1, 1]}, "batch_size": [8, 16]})


def test_the_more_particular_setting_wins():
    chain = "clip:radius=1,centered_clipping"
    defences = [
        {"rule": aggregators.ClippedMean(radius=5.0)},
        {"rule": "clipped_mean", "lr": 0.7, "rule.radius": 2},
        {"rule": chain, "rule.1.radius": 3, "tune": {"rule.2.radius": [4, 5], "lr": [6, 7]}},
    ]
    tuned, fixed, own = design({"momentum": 0.3}, lr=9, tune=RATES | RADII, defence=defences).defences
    assert (tuned.rule, list(tuned.trials[0])) == ("clipped_mean", ["lr", "rule.radius"])
    assert (tuned.config().lr, tuned.config().momentum) == (0.173, 0.3)
    assert tuned.config().rule.endswith("radius=0.316")
    assert (fixed.trials, fixed.config().lr, fixed.config().rule[-10:]) == ([{}], 0.7, "radius=2.0")
    assert own.config().rule == "clip:radius=3.0,centered_clipping:iterations=1:radius=5.0"
    assert set(tried(own, "lr")) == {(6,), (7,)}


def test_no_final_seed_is_a_tuning_seed():
    many = design(seeds=10_000, tuning_seeds=10_000)
    assert not set(many.seeds) & set(many.tuning_seeds)


def test_backdoors_alone_are_judged_as_backdoors_and_all_runs_train_alike():
    alone, mixed = design(attacks=["none", "pixel_backdoor"]), design(attacks=["ipm", "pixel_backdoor"])
    assert (alone.keep, mixed.keep, design().keep) == (0.95, None, None)
    assert [one.defences[0].config().algorithm for one in (alone, design())] == ["fedavg", "fedsgd"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"defence": []}, r"add a \[\[defence\]\]"),
        ({"defence": [{"name": "ours"}]}, "needs one rule"),
        ({"defence": [{"rule": "median", "name": "a"}] * 2}, "two defences have the name"),
        ({"defence": ["medain"]}, "did you mean 'median'"),
        ({"defense": ["median"]}, "did you mean 'defence'"),
        ({"defence": [{"rule": "median", "byzantine": 1}]}, "same for every defence"),
        ({"defence": [{"rule": "median", "seeds": 3}]}, "top of the file"),
        ({"defence": [{"rule": "median", "tune": RADII}, "clipped_mean:radius=1"]}, "no argument of median"),
        ({"attacks": []}, "needs attacks"),
        ({"attacks": ["none", "ipn"]}, "did you mean 'ipm'"),
        ({"attack": "ipm"}, "list the attacks"),
        ({"byzantine": 0}, "has no attackers"),
        ({"seeds": [0, 1]}, "seeds must be a whole number"),
        ({"lr": [0.1, 1]}, r"under \[tune\]"),
        ({"keep": 0.9}, "against backdoors"),
        ({"keep": 95}, "from 0 to 1"),
        ({"tune": RADII}, "no argument of median"),
        ({"tune": RADII, "defence": "clip,clipped_mean"}, "ambiguous.*rule.clip.radius"),
        ({"tune": RADII | {"rule.1.radius": [1]}, "defence": "clipped_mean"}, "tune one argument"),
        ({"tune": {"attack.epsilon": [1, 2]}}, "attacker's choice"),
        ({"tune": {"split": {"alpha": [1, 2]}}}, "same for every defence"),
        ({"tune": {"lr": {"log": [0, 1]}}}, "above 0"),
        ({"tune": {"lr": {"log": [3, 1]}}}, "must rise"),
        ({"tune": {"lr": {"lgo": [1, 3]}}}, "unknown scale of lr"),
        ({"tune": {"lr": {"low": 1, "high": 3}}}, "or a range such as"),
        ({"tune": {"lr": []}}, "no choices"),
        ({"tune": {"momentum": [0.5, 1.5]}}, "less than 1"),
        ({"tune": {"batch_size": {"linear": [1.2, 1.8]}}}, "whole numbers"),
    ],
)
def test_a_slip_is_named_before_anything_is_trained(table, message):
    with pytest.raises(UserError, match=message):
        design(**table)


def test_only_tuning_needs_validation_examples():
    table = {"defence": "median", "attacks": "none", "tune": RATES, "validation_fraction": 0, "dry_run": True}
    with pytest.raises(UserError, match="needs validation examples"):
        experiments.compare(**table)
    assert len(experiments.compare(**table, trials=0, seeds=2)) == 2


@pytest.mark.parametrize(("rate", "edges"), [(1, ["lr"]), (2, ["lr"]), (3, []), (14, []), (16, ["lr"])])
def test_a_choice_in_the_outer_eighth_is_on_the_edge(rate, edges):
    trials = [{"lr": rate, "schedule": name} for rate in range(1, 17) for name in ("constant", "cosine")]
    assert on_the_edge([{"lr": rate, "schedule": "cosine"}, *trials]) == edges


def test_among_few_trials_a_key_is_on_the_edge_only_if_they_rank_in_its_order():
    (defence,) = design(tune=RATES | {"weight_decay": {"log": [0.01, 1]}}, trials=4).defences
    assert on_the_edge(sorted(defence.trials, key=lambda trial: trial["momentum"])) == ["momentum"]
    rankings = list(itertools.permutations(defence.trials))
    assert sum("lr" in on_the_edge(ranking) for ranking in rankings) == 2


def race(scores, score=None, backdoors=None, required=None):
    """The tuning of trials with these validation scores by attack, or None where one cannot run, and its cost."""
    score, attacks = score or Score(), [f"backdoor:trigger={place}" for place in range(len(scores[0]))]
    tuning, count = Tuning(Defence(None, {}, {}, [{}] * len(scores)), attacks, required), 0
    while wave := tuning.next_runs():
        for trial, attack in wave:
            place, count = attacks.index(attack), count + 1
            row = {score.validation: scores[trial][place]}  # It has no test score that could be read.
            row |= {"val_backdoor_accuracy": backdoors[trial][place]} if backdoors else {}
            run = StoredRun(Path(), {"attack": attack, "score": score.stored()}, [row])
            tuning.record(trial, attack, [None if scores[trial][place] is None else run])
    return tuning.best, count


@pytest.mark.parametrize("sign", [1, -1])
def test_dropping_trials_never_changes_the_choice(sign):
    rng, counts = np.random.default_rng(0), []
    for _ in range(100):  # The scores are coarse, so that many tie.
        scores = rng.integers(4, size=(9, 5)) + rng.integers(3, size=(9, 1)) + rng.integers(6, size=5)
        best, count = race((sign * scores).tolist(), Score("error", sign == 1))
        assert best == np.lexsort(-np.sort(scores).T[::-1])[0]
        counts.append(count)
    assert np.mean(counts) < 0.7 * 9 * 5


def test_if_the_last_attack_is_the_worst_only_one_trial_meets_the_others():
    assert race([[0.9, 0.9, 0.9, worst] for worst in (0.1, 0.5, 0.3)]) == (1, 3 + 3)


def test_a_trial_gains_nothing_by_diverging_or_by_escaping_an_attack():
    assert race([[0.1, math.nan], [0.1, math.inf], [5, 9]], Score("rmse", False))[0] == 2
    assert race([[0.9, None], [None, None], [0.2, 0.1]])[0] == 2
    assert race([[0.5, None], [0.9, None], [0.7, None]])[0] == 1


def test_the_weakest_backdoor_wins_among_the_trials_that_keep_their_accuracy():
    scores = [[0.1, 0.1], [0.95, 0.95], [0.9, 0.85], [0.9, 0.7]]
    backdoors = [[0.0, 0.0], [0.9, 0.1], [0.3, 0.4], [0.1, 0.1]]
    assert [race(scores, None, backdoors, required)[0] for required in (0.6, 0.8, 0.99)] == [3, 2, 1]
    with pytest.raises(UserError, match="no backdoor accuracy on the validation"):
        race(scores, None, [[math.nan] * 2] * 4, 0.8)
