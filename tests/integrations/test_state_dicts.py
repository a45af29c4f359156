import copy
import functools
import io
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrobust as jr
from jaxrobust import aggregators, attacks, sparsify
from jaxrobust.integrations.state_dicts import (
    StateDictAggregator,
    StateDictAttacker,
    aggregate_state_dicts,
    attack_state_dicts,
)
from tests.catalogue import KEY, RULES, TRANSFORMS, build, normal
from tests.toy_problem import needed_by


def state_dict(weight, variance=1, batches=0):
    return {
        "fc.weight": np.float32([weight]),
        "bn.running_var": np.float32([variance]),
        "bn.num_batches_tracked": np.array(2**60 + batches),
    }


def test_counters_and_statistics_bypass_the_rule_and_the_callers_arrays_stay():
    model = state_dict(100)
    trained = [state_dict(101, 0.25, 1), state_dict(103, 0.5, 2), state_dict(np.nan, -9, 10**9)]
    new = aggregate_state_dicts(aggregators.Median(), model, trained, server_lr=2.0)
    assert list(new) == list(model)
    for name, expected in state_dict(106, 0.25, 2).items():
        np.testing.assert_array_equal(new[name], expected, strict=True)
    np.testing.assert_equal(model, state_dict(100))


def test_keywords_reach_the_rule():
    model, trained = state_dict(100), [state_dict(w) for w in (101, 105, 0)]
    trusting = aggregate_state_dicts(aggregators.FLTrust(), model, trained, server_model=state_dict(101))
    weighted = aggregate_state_dicts(aggregators.Mean(), model, trained, weights=[3, 1, 0])
    assert (trusting["fc.weight"], weighted["fc.weight"]) == pytest.approx((101, 102))


def test_an_aggregator_keeps_the_rules_state_by_client():
    rule, rows = aggregators.FoolsGold(), np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
    aggregator, state = StateDictAggregator(rule), rule.init(np.zeros((4, 4), "f"))
    for deltas, names, ids in zip(rows, ["abc", "dbc"], [(0, 1, 2), (3, 1, 2)], strict=True):
        new = aggregator({"w": np.zeros(4, "f")}, [{"w": row} for row in deltas], client_ids=iter(names))
        expected, state, _ = rule.step(deltas, state, client_ids=ids)
        np.testing.assert_allclose(new["w"], expected, atol=1e-6)


def test_a_name_of_statistics_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="statistics='moving' matches no array"):
        aggregate_state_dicts(aggregators.Median(), state_dict(0), [state_dict(1)] * 3, statistics="moving")


def test_keras_statistics_bypass_the_servers_step():
    model, trained = {"bn/moving_variance": np.ones(1)}, [{"bn/moving_variance": np.full(1, 0.25)}] * 3
    assert aggregate_state_dicts(aggregators.Median(), model, trained, server_lr=2.0) == trained[0]


def test_trained_models_that_share_their_tensors_are_refused():
    class Tensor:  # What the check reads of a torch tensor.
        def __init__(self, values):
            self.data_ptr = lambda: values.ctypes.data

    live = Tensor(np.ones(2))
    with pytest.raises(ValueError, match="all trained models share their tensors"):
        aggregate_state_dicts(aggregators.Median(), {"w": np.zeros(2)}, [{"w": live} for _ in range(3)])


@pytest.mark.parametrize(
    ("trained", "options", "message"),
    [
        ([], {}, "at least one"),
        (state_dict(1), {}, "one state_dict for each client"),
        ([state_dict(1), {"fc.weight": np.ones(1)}], {}, "client 1 does not fit: it lacks the array 'bn"),
        ([{"module.fc.weight": np.ones(1)}], {}, "which the global model lacks"),
        ([{"fc.weight": np.ones(2)}], {}, r"shape \(2,\), not \(1,\)"),
        ([{"fc": {"weight": np.ones(1)}}], {}, "'fc' in the model of client 0 is no array"),
        ([state_dict(1)] * 2, {"client_ids": [4, 4]}, "2 distinct ids"),
        ([state_dict(1)] * 2, {"present": [True, False]}, "leave absent clients out"),
        ([state_dict(1)], {"statistics": [3]}, "write 3 as '3'"),
    ],
)
def test_wrong_input_is_explained(trained, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aggregate_state_dicts(aggregators.Median(), state_dict(0), trained, **options)


@pytest.mark.slow
def test_importing_loads_neither_torch_nor_flower():
    code = "import sys, jaxrobust.integrations.state_dicts; print({'torch', 'flwr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_torch_loads_the_result(dtype):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).to(getattr(torch, dtype))
    with pytest.raises(ValueError, match=r"copy\.deepcopy"):
        aggregate_state_dicts(aggregators.Median(), net.state_dict(), [net.state_dict()] * 3)
    with pytest.raises(ValueError, match="each is the last client's"):
        aggregate_state_dicts(
            aggregators.Median(), copy.deepcopy(net.state_dict()), [net.state_dict() for _ in "abc"]
        )
    trained = [
        {name: torch.full_like(tensor, value) for name, tensor in net.state_dict().items()}
        for value in (1, 2, 100)
    ]
    for parameter in net.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    new = aggregate_state_dicts(aggregators.Median(), net.state_dict(), trained)
    torch.testing.assert_close(new, trained[1], rtol=0, atol=0)
    net.load_state_dict(new)
    assert net[1].num_batches_tracked == 2


def test_complex_parameters_pass_the_rule():
    model, trained = {"z": np.complex64([0])}, [{"z": np.complex64([z])} for z in (1 + 3j, 2 + 1e9j, 3)]
    np.testing.assert_array_equal(
        aggregate_state_dicts(aggregators.Median(), model, trained)["z"], np.complex64([2 + 3j]), strict=True
    )


def test_a_skipped_round_moves_no_statistic_either():
    with pytest.warns(UserWarning, match="skipped"):
        new = aggregate_state_dicts(
            aggregators.FiniteMean(), state_dict(0), [state_dict(1, 9, 5)], weights=[0]
        )
    np.testing.assert_equal(new, state_dict(0))


def test_a_number_names_no_layer_that_ends_in_it():
    model = {"1": np.float32([0]), "conv1.weight": np.float32([0])}
    trained = [dict.fromkeys(model, np.float32([value])) for value in (1, 2, 6)]
    new = aggregate_state_dicts(aggregators.Mean(), model, trained, statistics="1")
    assert (new["1"], new["conv1.weight"]) == (2, pytest.approx(3))


def test_a_counter_that_would_wrap_and_keys_that_are_no_names_are_refused():
    with pytest.raises(ValueError, match="does not fit int32"):
        aggregate_state_dicts(aggregators.Mean(), {"n": np.int32(0)}, [{"n": np.int64(2**31 + 5)}])
    with pytest.raises(TypeError, match="use strings"):
        aggregate_state_dicts(aggregators.Mean(), {("a", "b"): 0.0}, [{("a", "b"): 1.0}])


def deltas_of(n, seed):
    """The names are not in JAX's order, and the layers differ in scale."""
    return {"w": normal(n, 3, 4, seed=seed), "b": 9 * normal(n, 5, seed=seed + 50)}


def models_of(model, deltas):
    return [
        {name: model[name] + delta for name, delta in zip(deltas, row, strict=True)}
        for row in zip(*deltas.values(), strict=True)
    ]


ZERO = {"w": np.zeros((3, 4), "f"), "b": np.zeros(5, "f")}
QUICK = ["multi_krum", "lasa", "foolsgold", "smea", "bucketing", "top_k"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in RULES + TRANSFORMS],
)
def test_every_stage_gives_what_it_gives_on_the_clients_own_rows_and_layers(name):
    stage = build(name, f=1)
    rule = stage if name in RULES else jr.chain(stage, aggregators.Mean())
    aggregator, state = StateDictAggregator(rule), rule.init(deltas_of(8, 0))
    rounds = [range(7), range(7, 0, -1), range(7)] if jax.tree.leaves(state) else [range(7)]
    model = jax.tree.map(lambda leaf: leaf[0], deltas_of(1, 9))
    for seed, ids in enumerate(rounds):
        trained = models_of(model, deltas_of(7, seed))
        deltas = {name: np.stack([one[name] - model[name] for one in trained]) for name in model}
        context = {"key": KEY, "client_ids": ids} | needed_by(stage, deltas) | {"params": model}
        if "server_update" in stage.needs:
            context["server_update"] = jax.tree.map(lambda leaf: leaf[0], deltas)
        update, state, expected = rule.step(deltas, state, **context)
        del context["params"]
        new, info = aggregator.step(model, trained, **context)
        for layer, old in model.items():
            np.testing.assert_allclose(new[layer] - old, update[layer], atol=2e-4)
        assert info.keys() == {"skipped", *expected}
        for entry, values in expected.items():
            np.testing.assert_allclose(info[entry], values, atol=1e-4, rtol=1e-4)
            assert info[entry].shape == values.shape


@pytest.mark.parametrize(
    ("rule", "given", "meant"),
    [
        (aggregators.MoNNA(2), {"trusted": -1}, {"trusted": 6}),
        (aggregators.ClippedClustering(window=7), {}, {}),
    ],
    ids=["last row", "window of one round"],
)
def test_what_refers_to_the_number_of_rows_refers_to_the_clients(rule, given, meant):
    deltas = deltas_of(7, 0)
    new = aggregate_state_dicts(rule, ZERO, models_of(ZERO, deltas), **given)
    np.testing.assert_allclose(new["w"], rule(deltas, **meant)["w"], atol=1e-6)


def test_a_changing_number_of_clients_is_traced_once_and_too_few_are_refused(monkeypatch):
    traces, aggregate = [], aggregators.TrimmedMean.aggregate
    monkeypatch.setattr(
        aggregators.TrimmedMean, "aggregate", lambda *args: traces.append(args[1].d) or aggregate(*args)
    )
    for n in range(13, 21):
        deltas = deltas_of(n, n)
        rule = aggregators.TrimmedMean(6) if n % 2 else functools.partial(aggregators.trimmed_mean, f=6)
        new = aggregate_state_dicts(rule, ZERO, models_of(ZERO, deltas))
        np.testing.assert_allclose(new["w"], np.sort(deltas["w"], axis=0)[6:-6].mean(axis=0), atol=1e-6)
    assert traces == [17]
    with pytest.raises(ValueError, match="needs n > 2f, got n=12"):
        aggregate_state_dicts(aggregators.TrimmedMean(6), ZERO, models_of(ZERO, deltas_of(12, 0)))


def test_a_rule_of_ones_own_gets_the_clients_rows_alone_and_by_name():
    def last(updates, present=None):
        return {"w": updates["w"][-1], "b": 0 * updates["b"][-1]}

    new = aggregate_state_dicts(last, ZERO, models_of(ZERO, deltas := deltas_of(3, 0)))
    np.testing.assert_equal(new, {"w": deltas["w"][2], "b": ZERO["b"]})


def test_attackers_send_the_model_plus_the_forged_delta_and_honest_counters():
    honest = [state_dict(101, 0.25, 1), state_dict(103, 0.5, 2), state_dict(108, 9, 7)]
    forged = attack_state_dicts(attacks.IPM(f=2, epsilon=10.0), state_dict(100), honest)
    np.testing.assert_equal(forged, [state_dict(60, 0.5, 2)] * 2)
    assert not np.shares_memory(forged[0]["bn.running_var"], forged[1]["bn.running_var"])
    copies = attack_state_dicts(
        lambda rows: jax.tree.map(lambda x: x[:1], rows), state_dict(100), honest, f=1
    )
    assert copies[0]["fc.weight"] == 101
    with pytest.raises(TypeError, match="forges no updates"):
        attack_state_dicts(attacks.LabelFlip(f=1, classes=2), state_dict(100), honest)


def test_an_attack_aims_at_the_aggregators_memory_and_leaves_it():
    rule, attack = jr.chain(aggregators.Momentum(0.5), aggregators.Median()), attacks.TunedIPM(f=2)
    aggregator, first, honest = StateDictAggregator(rule), deltas_of(7, 0), deltas_of(5, 1)
    aggregator(ZERO, models_of(ZERO, first), client_ids="abcdefg")
    before, ids = aggregator.state_dict(), [6, 5, 4, 3, 2, 1, 0]
    forged = attack_state_dicts(
        attack, ZERO, models_of(ZERO, honest), against=aggregator, client_ids="gfedcba"
    )
    expected = attack(honest, against=rule, rule_state=rule.step(first, rule.init(first))[1], client_ids=ids)
    np.testing.assert_allclose([one["w"] for one in forged], expected["w"], rtol=1e-4)
    np.testing.assert_equal(aggregator.state_dict(), before)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_run_goes_on_from_its_saved_states_to_the_last_digit(library):
    convert, save, load = np.asarray, pickle.dump, pickle.load
    if library == "torch":
        torch = pytest.importorskip("torch")
        convert, save, load = torch.from_numpy, torch.save, torch.load
    rule = jr.chain(sparsify.ErrorFeedback(sparsify.TopK(k=3)), aggregators.CenteredClipping(5.0))

    def run(*, with_breaks):
        model = jax.tree.map(convert, ZERO)
        server, attacker = StateDictAggregator(rule), StateDictAttacker(attacks.AutoMimic(f=1))
        for seed, ids in enumerate(["abcz", "dcez", "fgaz"]):
            if with_breaks:
                save([server.state_dict(), attacker.state_dict()], file := io.BytesIO())
                server, attacker = StateDictAggregator(rule), StateDictAttacker(attacks.AutoMimic(f=1))
                for part, saved in zip((server, attacker), load(io.BytesIO(file.getvalue())), strict=True):
                    part.load_state_dict(saved)
            honest = models_of(model, {name: convert(leaf) for name, leaf in deltas_of(3, seed).items()})
            model = server(model, honest + attacker(model, honest), client_ids=ids)
        return jax.tree.map(np.asarray, (model, attacker.state_dict()["arrays"]))

    np.testing.assert_equal(run(with_breaks=True), run(with_breaks=False))


def test_a_state_of_another_rule_or_format_is_refused():
    aggregator = StateDictAggregator(aggregators.ClippedClustering(window=10))
    aggregator(ZERO, models_of(ZERO, deltas_of(3, 0)))
    saved = aggregator.state_dict()
    with pytest.raises(ValueError, match="that of clipped_clustering, not of median"):
        StateDictAggregator(aggregators.Median()).load_state_dict(saved)
    with pytest.raises(ValueError, match="other shapes"):
        StateDictAggregator(aggregators.ClippedClustering(window=11)).load_state_dict(saved)
    with pytest.raises(ValueError, match="format 2"):
        aggregator.load_state_dict(saved | {"format": 2})


def test_a_rules_function_keeps_no_state():
    aggregator = StateDictAggregator(functools.partial(aggregators.centered_clipping, radius=1.0))
    first, second = (aggregator(state_dict(0), [state_dict(9)])["fc.weight"] for _ in range(2))
    assert first == second == pytest.approx(1)
