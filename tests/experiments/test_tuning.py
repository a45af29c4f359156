"""A report's choice among the defender's settings, and the evidence that it asks of a bold figure."""

import itertools

import numpy as np

from jaxrobust.experiments.presentation.naming import spans_of
from jaxrobust.experiments.presentation.tables import Entry, with_best_marked
from tests.experiments.stored_runs import write_run
from tests.experiments.test_report import ACCURACY, tables_of

TUNED = f"{ACCURACY} at the best learning rate"


def test_a_rule_gets_one_rate_for_all_attacks_by_its_worst_validation_score(tmp_path):
    validation = {0.1: (0.9, 0.2), 0.3: (0.6, 0.5), 1.0: (0.3, 0.9)}
    for (lr, scores), seed in itertools.product(validation.items(), range(2)):
        for attack, score in zip(("alie", "ipm"), scores, strict=True):
            write_run(tmp_path, 1 - score, val=score, attack=attack, lr=lr, seed=seed)
    table = tables_of(tmp_path)[TUNED]
    assert table.rows == [["mean", "40.0 ± 0.0", "50.0 ± 0.0", "40.0 ± 0.0", "lr=0.3"]]
    assert any("jaxrobust compare" in note for note in table.notes)


def test_no_seed_is_reported_with_the_choice_that_its_own_luck_made(tmp_path):
    for lr, scores in {0.1: (0.6, 0.6, 0.6), 1.0: (0.5, 0.5, 0.95)}.items():
        for seed, score in enumerate(scores):
            write_run(tmp_path, score, lr=lr, seed=seed)
    # The rate 1 has the better mean, 65, which rests on its last seed alone.
    assert tables_of(tmp_path)[TUNED].rows == [
        ["mean", "53.3 ± 5.8", "lr=1.0 for 2 of 3 seeds; lr=0.1 for 1 of 3 seeds"]
    ]


def test_momentum_and_weight_decay_are_chosen_too_among_settings_that_met_every_attack(tmp_path):
    for momentum, decay, attack in itertools.product((0.0, 0.9), (0.0, 0.01), ("alie", "ipm")):
        if (momentum, decay, attack) != (0.9, 0.01, "ipm"):
            write_run(
                tmp_path,
                0.2 + momentum / 2 + 10 * decay,
                attack=attack,
                momentum=momentum,
                weight_decay=decay,
            )
    table = tables_of(tmp_path)[f"{ACCURACY} at the best settings"]
    assert table.rows == [["mean", "65.0", "65.0", "65.0", "momentum=0.9, weight_decay=0.0 (3 of 4 tried)"]]
    assert any("single seed" in note for note in table.notes)


def is_bold(*rules):
    entries = [
        Entry("0", scores.mean(), by_seed=[dict(enumerate(scores))]) for scores in map(np.asarray, rules)
    ]
    return [spans_of(text)[0].role == "best" for [text] in with_best_marked([[entry] for entry in entries])]


def test_a_figure_is_bold_only_if_its_seeds_beat_every_rivals():
    luck = np.array([0.5, 0.7, 0.9, 0.6])
    assert is_bold(luck + np.array([0.02, 0.021, 0.019, 0.02]), luck, luck - 0.3) == [True, False, False]
    assert is_bold(luck[::-1] + 0.02, luck, luck - 0.3) == [False] * 3
    assert is_bold([0.9], [0.1]) == [False] * 2


def test_rules_that_are_alike_are_seldom_bold():
    draws = np.random.default_rng(0).normal(size=(600, 3, 4))
    assert np.mean([any(is_bold(*rules)) for rules in draws]) < 0.05
