import functools
import types

import jax
import jax.numpy as jnp
import pytest

pytest.importorskip("flwr")


import jaxrobust as jr
from jaxrobust import aggregators
from jaxrobust.integrations.flower import RobustStrategy
from tests.integrations.flower_fakes import Grid, record, reply, train_round
from tests.integrations.flower_fakes import identity as identity


@pytest.fixture
def clock(monkeypatch):
    """Returns the seconds that the strategy has slept. No real time passes."""
    sleeps = []
    fake = types.SimpleNamespace(monotonic=lambda: sum(sleeps), sleep=sleeps.append)
    monkeypatch.setattr("jaxrobust.integrations.flower.time", fake)
    return fake.monotonic


def test_nodes_that_connect_late_are_waited_for_and_all_of_them_train(clock):
    grid = Grid(lambda done: range(2 if clock() < 10 else 9))
    assert grid.run(aggregators.MultiKrum(f=2), 2) == (2, [1, 2])
    assert grid.asked == [list(range(9))] * 2


def test_the_wait_goes_on_while_nodes_keep_coming(clock):
    grid = Grid(lambda done: range(2 + int(clock() / 20)))
    assert grid.run(aggregators.MultiKrum(f=2), 2) == (2, [1, 2])
    assert clock() == pytest.approx(100, abs=0.3)


def test_a_node_that_comes_and_goes_does_not_prolong_the_wait(clock):
    grid = Grid(lambda done: range(2 + int(clock()) % 2))
    assert grid.run(aggregators.MultiKrum(f=2), 2) == (0, [])
    assert clock() == pytest.approx(31, abs=0.5)


def test_a_node_that_leaves_costs_one_wait_and_not_the_result(caplog):
    grid = Grid(lambda done: range(6 if done in (2, 3, 5) else 7))
    assert grid.run(aggregators.MultiKrum(f=2), 6, wait_seconds=0.1) == (3, [1, 2, 5])
    assert caplog.text.count("The rule needs 7 nodes; waiting") == 2


def test_a_shortage_holds_up_only_its_first_round(clock):
    assert Grid(lambda done: range(3)).run(aggregators.MultiKrum(f=2), 3) == (0, [])
    assert clock() == pytest.approx(30, abs=0.3)


def test_a_sample_grows_to_what_a_chain_needs():
    grid = Grid(lambda done: range(12))
    rule = jr.chain(aggregators.Bucketing(size=2), aggregators.TrimmedMean(f=1))
    assert grid.run(rule, 1, fraction_train=0.25, key=jax.random.key(0)) == (1, [1])
    assert len(set(grid.asked[0])) == 5


def test_a_job_in_which_no_reply_fits_ends_with_the_cause():
    grid = Grid(lambda done: range(3), train=lambda model: reply(**{"module.w": [1.0]}))
    with pytest.raises(ValueError, match=r"no round trained.*'module\.w', which the global model lacks"):
        grid.run(aggregators.Median(), 2)


class Follow(jr.Aggregator):
    index: int = -1

    def aggregate(self, rows, context):
        return jr.engine.average(rows, jnp.zeros(rows.n).at[self.index].set(1))


class Derived(aggregators.MoNNA):
    pass


TRUSTING = [
    aggregators.MoNNA(f=1),
    aggregators.MoNNA(f=1, index=2),
    jr.chain(aggregators.Clip(radius=1e7), aggregators.MoNNA(f=1)),
    functools.partial(aggregators.monna, f=1),
    functools.partial(aggregators.monna, f=1, index=-1),
]


@pytest.mark.parametrize(
    "rule", [*TRUSTING, Derived(f=1), aggregators.Condense(), jr.smooth(TRUSTING[0], temperature=0.1)]
)
def test_a_rule_that_trusts_a_row_needs_the_node_named(rule):
    with pytest.raises(ValueError, match="trusted_node=node_id"):
        RobustStrategy(rule)


@pytest.mark.parametrize("rule", TRUSTING)
def test_the_trusted_row_is_the_named_nodes(rule):
    replies = {1: reply(w=[1e6]), 2: reply(w=[1.0]), 3: reply(w=[3.0])}
    assert train_round(RobustStrategy(rule, trusted_node=2), record(w=[0.0]), replies)[0]["w"] == 2


def test_a_rule_of_ones_own_finds_the_trusted_node_at_its_index():
    replies = {1: reply(w=[1e6]), 2: reply(w=[1.0]), 3: reply(w=[3.0])}
    assert train_round(RobustStrategy(Follow(), trusted_node=2), record(w=[0.0]), replies)[0]["w"] == 1


def test_a_users_rule_that_seems_to_trust_a_row_gets_a_warning(caplog):
    component = aggregators.MoNNA(f=1)
    hiding = [
        lambda u: aggregators.monna(u, f=1),
        lambda u: aggregators.MoNNA(f=1)(u),
        lambda u: component(u),
        Follow(),
    ]
    RobustStrategy(lambda u: aggregators.krum(u, f=1))
    for rule in hiding:
        RobustStrategy(rule, trusted_node=2)
    assert not caplog.text
    for rule in hiding:
        RobustStrategy(rule)
    assert caplog.text.count("trusted_node=node_id") == 4


def test_the_trusted_node_is_in_every_sample_and_no_other_stands_in(caplog):
    grid = Grid(lambda done: range(29 if done == 2 else 30))
    options = {"fraction_train": 0.1, "trusted_node": 29, "wait_seconds": 0}
    assert grid.run(aggregators.MoNNA(f=1), 3, **options) == (2, [1, 2])
    assert [29 in nodes for nodes in grid.asked] == [True, True, False]
    assert "the trusted node 29 sent no model" in caplog.text
    with pytest.raises(ValueError, match="after bucketing no row is the trusted node's"):
        RobustStrategy(jr.chain(aggregators.Bucketing(size=2), aggregators.MoNNA(f=1)), trusted_node=29)
