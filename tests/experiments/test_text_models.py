import re

import jax
import numpy as np
import pytest
from scipy.special import expit

from jaxrobust.experiments.models import MODELS

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(7, size=(3, 6), dtype=np.int32)
SMALL = {"lstm": {"embedding": 4, "hidden": 4}, "transformer": {"width": 9, "heads": 3}}


def small(name, **fields):
    """A model and random weights for it."""
    model, rng = MODELS[name](**{"classes": 7, "tokens": 7} | SMALL[name] | fields), np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, KEY, IDS)
    return model, jax.tree.map(lambda leaf: rng.normal(0, 0.7, leaf.shape).astype(np.float32), shapes)


def count(**fields):
    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(MODELS["lstm"](**fields).init, KEY, IDS)))


def test_the_default_lstm_is_leafs():
    assert count(classes=80, tokens=80) == 817_872


def test_the_next_word_lstm_lacks_only_torchs_second_biases():
    ours = count(classes=50_000, tokens=50_000, embedding=200, hidden=200, dropout=0.2, tied=True)
    assert ours + 2 * 4 * 200 == 10_693_200


@pytest.mark.parametrize("tied", [False, True])
def test_the_lstm_equals_its_equations(tied):
    model, variables = small("lstm", tied=tied)
    params = variables["params"]
    table = params["Embed_0"]["embedding"]
    head = {"kernel": table.T, "bias": params["bias"]} if tied else params["Dense_0"]
    for ids, logits in zip(IDS, jax.jit(model.apply)(variables, IDS), strict=True):
        h, c = np.zeros((2, 2, 4))
        for token, ours in zip(ids, logits, strict=True):
            x = table[token]
            for depth in range(2):
                layer = params[f"LSTM_{depth}"]
                gates = x @ layer["input"]["kernel"] + h[depth] @ layer["recurrent_kernel"]
                i, f, g, o = (gates + layer["input"]["bias"]).reshape(4, -1)
                c[depth] = expit(f) * c[depth] + expit(i) * np.tanh(g)
                x = h[depth] = expit(o) * np.tanh(c[depth])
            np.testing.assert_allclose(ours, x @ head["kernel"] + head["bias"], atol=1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_a_token_reaches_later_positions_of_its_own_sequence_only(name):
    model, variables = small(name, classes=5)
    changed = IDS.copy()
    changed[1, 3] = (changed[1, 3] + 1) % 7
    apply = jax.jit(model.apply)
    before, after = apply(variables, IDS), apply(variables, changed)
    assert before.shape == (3, 6, 5)
    expected = np.zeros(IDS.shape, bool)
    expected[1, 3:] = True
    np.testing.assert_array_equal(np.any(before != after, -1), expected)


def test_the_transformer_knows_the_order_of_tokens():
    """Without positions, one layer of attention sees only the set of earlier tokens."""
    model, variables = small("transformer", layers=1)
    logits = jax.jit(model.apply)(variables, np.int32([[1, 2, 3], [2, 1, 3]]))
    assert np.abs(logits[0, -1] - logits[1, -1]).max() > 1e-3


@pytest.mark.parametrize("name", SMALL)
def test_dropout_acts_in_training_only(name):
    model, variables = small(name, dropout=0.5, layers=1)
    whole = model.clone(dropout=0.0)

    @jax.jit
    def outputs(variables):
        dropped = model.apply(variables, IDS, True, rngs={"dropout": KEY})
        return whole.apply(variables, IDS, True), model.apply(variables, IDS, False), dropped

    expected, evaluated, dropped = outputs(variables)
    np.testing.assert_allclose(evaluated, expected, atol=1e-6)
    assert not np.allclose(dropped, expected, atol=0.01)


@pytest.mark.parametrize(
    ("name", "fields", "x", "message"),
    [
        ("lstm", {"tokens": None}, IDS, "lstm needs sequences of token ids"),
        ("lstm", {}, IDS.astype(np.float32), "or use mlp or logistic"),
        ("transformer", {"tokens": None}, np.zeros((2, 8, 8, 1), np.float32), "or use cnn or resnet18"),
        ("lstm", {"tied": True}, IDS, "write lstm:tied=true:embedding=256:hidden=256"),
        ("lstm", {"tied": True, "hidden": 8, "classes": 2}, IDS, "7 tokens, but the task has 2 outputs"),
        ("lstm", {"layers": 0}, IDS, "lstm needs layers >= 1"),
        ("lstm", {"dropout": 1.0}, IDS, "got dropout=1.0"),
        ("transformer", {"heads": 3}, IDS, "must divide its width of 128, got 3"),
    ],
)
def test_refusals_name_the_cause(name, fields, x, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(MODELS[name](**{"classes": 7, "tokens": 7} | fields).init, KEY, x)
