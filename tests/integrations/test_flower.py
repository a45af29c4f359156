import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flwr")


from flwr.app import Array, ConfigRecord, Error, Message, RecordDict

import jaxrobust as jr
from jaxrobust import aggregators
from jaxrobust.integrations.flower import RobustStrategy
from tests.integrations.flower_fakes import identity as identity
from tests.integrations.flower_fakes import record, reply, train_round


@pytest.mark.parametrize("origin", [0.0, 100.0, 1e12])
def test_the_rule_sees_deltas(origin):
    strategy = RobustStrategy(jr.chain(aggregators.Clip(radius=2.0), aggregators.Mean()), server_lr=0.5)
    model, _ = train_round(
        strategy, record(w=[origin]), [reply(w=[origin + delta]) for delta in (0.5, 0.5, 50)]
    )
    assert model["w"] - origin == pytest.approx([0.5])


def test_scalars_integers_and_statistics_keep_their_form_and_sway_no_distance():
    def arrays(t, count, variance):
        return {"t": np.float16(t), "count": np.int64(2**60 + count), "running_var": np.float32([variance])}

    replies = [
        arrays(1, 1, 3),
        arrays(2, 2, 1e9),
        arrays(3, 3, 2),
        arrays(5, 4, np.nan),
        arrays(90, 10**9, 1),
    ]
    strategy = RobustStrategy(aggregators.Krum(f=1), server_lr=2.0)
    model, _ = train_round(strategy, record(**arrays(0, 0, 9)), [reply(**one) for one in replies])
    assert list(model) == ["t", "count", "running_var"]
    for name, expected in arrays(4, 3, 3).items():
        np.testing.assert_array_equal(model[name], expected, strict=True)


def test_a_claimed_number_of_examples_sways_neither_model_nor_metrics():
    replies = [reply({"num-examples": 1, "loss": w}, w=[w]) for w in (1.0, 2.0)]
    replies.append(reply({"num-examples": 10**9, "loss": float("nan"), "other": [1, 2]}, w=[9.0]))
    strategy = RobustStrategy(aggregators.Mean())
    model, metrics = train_round(strategy, record(w=[0.0]), replies)
    assert model["w"] == pytest.approx([4])
    assert dict(metrics) == {"loss": 2, "malformed-replies": 0}
    grid = types.SimpleNamespace(get_node_ids=lambda: range(4))
    sent = strategy.configure_evaluate(1, record(w=[0.0]), ConfigRecord(), grid)
    answers = [
        Message(content, reply_to=to) for content, to in zip([*replies, RecordDict()], sent, strict=True)
    ]
    assert dict(strategy.aggregate_evaluate(1, answers)) == {"loss": 2}


MALFORMED = {
    "shape": reply(w=[1.0, 1.0]),
    "broadcastable shape": reply(w=1.0),
    "name": reply(v=[1.0]),
    "extra array": reply(w=[1.0], v=[1.0]),
    "text": reply(w=["1"]),
    "complex": reply(w=[1j]),
    "bytes": reply(w=Array("float64", (1,), "numpy.ndarray", b"\x93NUMPY\x01")),
    "no record": RecordDict(),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_reply_is_one_of_the_f_bad_clients(fault):
    replies = [MALFORMED[fault], *(reply(w=[w]) for w in (1.0, 2.0, 3.0, 4.0))]
    model, metrics = train_round(RobustStrategy(aggregators.Krum(f=1)), record(w=[0.0]), replies)
    assert (model["w"].tolist(), metrics["malformed-replies"]) == ([2], 1)


@pytest.mark.parametrize(
    ("rule", "last"), [(aggregators.Mean(), reply(w=[np.nan])), (aggregators.Krum(f=0), Error(1, "crashed"))]
)
def test_a_round_that_cannot_be_aggregated_keeps_the_model(rule, last, caplog):
    assert train_round(RobustStrategy(rule), record(w=[0.0]), [reply(w=[1.0]), reply(w=[2.0]), last]) == (
        None,
        None,
    )
    assert "leaves the model as it was" in caplog.text


def test_a_bound_that_a_full_round_breaks_skips_it_and_says_how_many_are_needed(caplog):
    strategy = RobustStrategy(aggregators.Krum(f=5), wait_seconds=0)
    assert train_round(strategy, record(w=[0.0]), [reply(w=[1.0])] * 3) == (None, None)
    assert "3 nodes replied, and the rule needs 13" in caplog.text


def test_a_fault_that_more_nodes_would_not_mend_is_an_error():
    with pytest.raises(ValueError, match="needs server_update"):
        train_round(RobustStrategy(aggregators.FLTrust()), record(w=[0.0]), [reply(w=[1.0])] * 3)


def test_state_follows_the_nodes_as_others_join_and_leave():
    rule, rows = aggregators.FoolsGold(), np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
    strategy, state = RobustStrategy(rule), rule.init(np.zeros((4, 4), "f"))
    for deltas, nodes, ids in zip(rows, [(20, 30, 40), (5, 30, 40)], [(0, 1, 2), (3, 1, 2)], strict=True):
        replies = {node: reply(w=delta) for node, delta in zip(nodes, deltas, strict=True)}
        model, _ = train_round(strategy, record(w=np.zeros(4, "f")), replies)
        expected, state, _ = rule.step(deltas, state, client_ids=ids)
        np.testing.assert_allclose(model["w"], expected, atol=1e-6)


def test_a_random_rule_gets_a_key_for_each_round():
    strategy = RobustStrategy(lambda stack, key: {"w": jax.random.normal(key)}, key=jax.random.key(0))
    one, again, two = (train_round(strategy, record(w=0.0), [reply(w=0.0)] * 2, i)[0] for i in (1, 1, 2))
    assert one == again != two


def test_fltrust_gets_the_servers_delta():
    strategy = RobustStrategy(
        aggregators.FLTrust(), server_train=lambda model: record(w=model["w"].numpy() + 1)
    )
    model, _ = train_round(strategy, record(w=[100.0]), [reply(w=[w]) for w in (101.0, 105.0, 0.0)])
    assert model["w"] == pytest.approx([101])


def numbered(*arrays):
    return {str(number): np.float32([value]) for number, value in enumerate(arrays)}


def test_a_variance_under_another_name_gets_a_warning_whose_remedy_works(caplog):
    model, replies = record(**numbered(0, 1, *[0] * 9)), [reply(**numbered(-1, 0.25, *[1] * 9))] * 3
    train_round(RobustStrategy(aggregators.Median(), server_lr=2.0), model, replies)
    assert caplog.text.count("turns negative") == 1 and "statistics=['1', ...]" in caplog.text
    new, _ = train_round(RobustStrategy(aggregators.Median(), server_lr=2.0, statistics="1"), model, replies)
    assert (new["0"], new["1"], new["10"]) == (-2, 0.25, 2)
    assert caplog.text.count("turns negative") == 1


@pytest.mark.parametrize(
    "rule",
    [aggregators.Mean(), aggregators.Krum(f=0), lambda stack: jax.tree.map(lambda x: x[0] + 0.5, stack)],
)
def test_an_infinite_buffer_stays_while_the_rest_trains(rule):
    mask = np.float32([0, -np.inf, np.inf, np.nan])
    new, _ = train_round(RobustStrategy(rule), record(w=[0.0], mask=mask), [reply(w=[1.0], mask=mask)] * 3)
    np.testing.assert_array_equal(new["mask"], mask, strict=True)
    assert new["w"] in (1, 1.5)


@pytest.mark.parametrize("low", [-np.inf, np.finfo("f").min])
def test_a_mask_neither_blinds_flame_nor_gets_its_noise(low):
    mask, strategy = np.float32([0, low]), RobustStrategy(aggregators.FLAME(), key=jax.random.key(0))
    replies = [reply(w=np.float32(w), mask=mask) for w in ([-2, 0], [0, -2], [1, 1], [1, 1], [1, 1])]
    new, _ = train_round(strategy, record(w=np.zeros(2, "f"), mask=mask), replies)
    np.testing.assert_array_equal(new["mask"], mask, strict=True)
    assert new["w"] == pytest.approx([1, 1], abs=0.01)


def test_a_variance_that_lands_on_zero_gets_the_warning_too(caplog):
    strategy = RobustStrategy(aggregators.Median(), server_lr=2.0)
    train_round(strategy, record(var=[1.0], pruned=[1.0, 0.0]), [reply(var=[0.5], pruned=[2.0, 0.0])] * 3)
    assert "'var' turns negative or zero" in caplog.text and "pruned" not in caplog.text


class RunningSum(jr.Aggregator):
    def initial_state(self, layout, n):
        return jnp.zeros(layout.size)

    def aggregate(self, rows, context):
        total = context.state + jr.engine.to_stack(rows)["w"].sum(0)
        return jr.engine.Aggregate(total, jnp.ones(rows.n) / rows.n, total)


def test_a_skipped_round_leaves_no_trace_in_the_rules_memory():
    strategy = RobustStrategy(RunningSum())
    first, skipped, last = (
        train_round(strategy, record(w=[0.0]), [reply(w=[w])] * 2)[0] for w in (1.0, np.nan, 2.0)
    )
    assert (first["w"], skipped, last["w"]) == (2, None, 6)


def test_a_minority_cannot_change_a_mask_and_the_majority_can_fill_a_buffer():
    replies = [reply(bias=[1.0, -np.inf], least=[w]) for w in (3.0, 4.0)] + [
        reply(bias=[1.0, 0.0], least=[9.0])
    ]
    new, _ = train_round(
        RobustStrategy(aggregators.Mean()), record(bias=[0, -np.inf], least=[np.inf]), replies
    )
    assert (new["bias"].tolist(), new["least"].tolist()) == ([1, -np.inf], [4])


def test_replies_may_hold_a_part_of_the_model_and_the_majority_says_which():
    replies = [reply(head=[w]) for w in (1.0, 2.0, 3.0)] + [reply(body=[9.0]), reply(head=[4.0], body=[9.0])]
    new, metrics = train_round(RobustStrategy(aggregators.Median()), record(body=[7.0], head=[0.0]), replies)
    assert (new["body"], new["head"], metrics["malformed-replies"]) == (7, 3, 1)


def test_a_rules_memory_starts_anew_when_other_arrays_are_trained(caplog):
    strategy, model = RobustStrategy(aggregators.CenteredClipping(radius=1.0)), record(a=[0.0], b=[0.0, 0.0])
    train_round(strategy, model, [reply(a=[9.0])] * 2)
    new, _ = train_round(strategy, model, [reply(b=[0.0, 9.0])] * 2)
    assert new["b"] == pytest.approx([0, 1]) and "memory starts anew" in caplog.text


@pytest.mark.parametrize(
    ("held", "sent"), [(jnp.bfloat16, jnp.bfloat16), (jnp.bfloat16, "f"), ("f", jnp.bfloat16)]
)
def test_bfloat16_trains_and_the_model_keeps_its_dtype(held, sent):
    def arrays(value, dtype):
        return {"w": np.array([value], dtype), "running_var": np.array(value, dtype)}

    replies = [reply(**arrays(value, sent)) for value in (np.nan, 1.5, 2.5)]
    new, _ = train_round(RobustStrategy(aggregators.Median()), record(**arrays(1, held)), replies)
    for name, expected in arrays(2.5, held).items():
        assert (new[name].shape, new[name].tobytes()) == (expected.shape, expected.tobytes())


def test_a_rule_gets_the_rounds_index_and_may_skip_the_round():
    def rule(rows, *, round_index):
        return {"w": rows["w"].mean(0)}, {"skipped": round_index == 0}

    strategy, replies = RobustStrategy(rule), [reply(w=[1.0]), reply(w=[3.0])]
    assert train_round(strategy, record(w=[0.0]), replies, server_round=1) == (None, None)
    assert train_round(strategy, record(w=[0.0]), replies, server_round=2)[0]["w"] == pytest.approx([2])


def test_arrays_are_read_in_any_order_and_a_cut_one_is_malformed():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    whole = Array(values)
    cut = Array(whole.dtype, whole.shape, whole.stype, whole.data[:-4])
    replies = [reply(w=whole), reply(w=np.asfortranarray(values)), reply(w=cut)]
    new, metrics = train_round(RobustStrategy(aggregators.FiniteMean()), record(w=0 * values), replies)
    np.testing.assert_array_equal(new["w"], values)
    assert metrics["malformed-replies"] == 1
