import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrobust import sparsify
from tests import reference
from tests.catalogue import KEY, normal

pytestmark = pytest.mark.both_kernels

SIZES = (1, 7, 9, 100, 300_001)


@pytest.fixture(scope="module")
def leaves():
    """The first row is generic, the second full of ties and the third zero."""
    blocks = [normal(3, size, seed=size) for size in SIZES]
    return tuple(np.stack([x[0], np.round(x[1]), 0 * x[2]]) for x in blocks)


def test_top_k_keeps_exactly_k_in_each_leaf(leaves):
    counts = [1, 2, 2, 29, 87_000]
    sparse, masks = sparsify.top_k(leaves, fraction=0.29), sparsify.top_k_mask(leaves, fraction=0.29)
    for leaf, k, kept, mask in zip(leaves, counts, sparse, masks, strict=True):
        assert_array_equal(kept, reference.top_k(leaf, k))
        assert_array_equal(mask.sum(axis=1), k)
        assert mask[2, :k].all()


@pytest.mark.both_kernels
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_top_k_is_exact_where_a_sample_misleads(dtype):
    size = 40_000
    x = normal(6, size)
    x[0, ::61], x[1, ::61], x[2] = 0, 1e30, x[2] ** 15
    x[3, : size // 2], x[4, 1::3], x[5] = np.nan, -np.inf, np.sign(x[5])
    x = jnp.asarray(x, dtype)
    sizes = np.abs(np.asarray(x, np.float32))
    ranks = np.argsort(np.argsort(-np.where(np.isnan(sizes), np.inf, sizes), kind="stable"), kind="stable")
    for k in (1, 700, size - 1):
        assert_array_equal(sparsify.top_k_mask(x, k=k), ranks < k)


@pytest.mark.parametrize("scope", ["leaf", "global"])
def test_the_wire_format_round_trips(leaves, scope):
    tree = leaves[:4]
    sparse, message = sparsify.top_k(tree, k=8, scope=scope), sparsify.encode(tree, k=8, scope=scope)
    assert_array_equal(np.hstack(sparsify.decode(message)), np.hstack(sparse))
    if scope == "global":
        assert_array_equal(np.hstack(sparse), reference.top_k(np.hstack(tree), 8))
    one_client = sparsify.bytes_sent(tuple(x[0] for x in tree), sparsifier=sparsify.TopK(k=8, scope=scope))
    assert message.nbytes == 3 * one_client == 3 * 8 * (8 if scope == "global" else 1 + 7 + 8 + 8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_top_k_in_other_dtypes_ranks_nan_first(dtype, x64):
    x = jnp.array([[1, np.nan, -3, 2, -np.inf]], dtype)
    assert_array_equal(sparsify.top_k_mask(x, k=3), [[False, True, True, False, True]])
    assert sparsify.top_k(x, k=3).dtype == dtype


def test_a_hostile_index_harms_only_its_sender():
    message = sparsify.encode(normal(3, 6), k=4)
    hostile = dataclasses.replace(message, indices=message.indices.at[1].set(jnp.array([-1, 6, 2, 2])))
    decoded = sparsify.decode(hostile)
    assert_array_equal(decoded[::2], sparsify.decode(message)[::2])
    assert_allclose(decoded[1], np.eye(6)[2] * message.values[1, 2:].sum())


def test_random_k_is_unbiased_and_can_share_its_mask():
    x = 1 + np.abs(normal(3, 10))
    draws = jax.vmap(lambda key: sparsify.random_k(x, fraction=0.35, key=key))(jax.random.split(KEY, 8000))
    assert_array_equal((draws != 0).sum(axis=2), 3)
    assert_allclose(draws.mean(axis=0), x, rtol=0.07)
    assert np.any((draws[:, 0] != 0) != (draws[:, 1] != 0))
    shared = sparsify.random_k(x, fraction=0.35, key=KEY, shared=True, rescale=False)
    assert_array_equal(shared, x * (shared[0] != 0))


def test_error_feedback_loses_nothing_and_forgets_hostile_rounds():
    stage = sparsify.ErrorFeedback(sparsify.TopK(k=2))
    state, owed = stage.init(np.zeros((5, 6))), np.zeros((5, 6))
    for seed in range(6):
        ids, x = np.random.default_rng(seed).permutation(5)[:3], normal(3, 6, seed=seed)
        _, state, _ = stage.step(np.full_like(x, np.inf), state, client_ids=ids)
        sent, state, _ = stage.step(x, state, client_ids=ids)
        owed[ids] += x
        assert_allclose(sent, reference.top_k(owed[ids], 2), atol=1e-5)
        owed[ids] -= np.asarray(sent)
    assert_allclose(state, owed, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sparsify.ErrorFeedback(sparsify.RandomK(fraction=0.5)), "rescale=False"),
        (lambda: sparsify.TopK(), "exactly one of fraction and k"),
        (lambda: sparsify.TopK(fraction=0.1, k=3), "exactly one of fraction and k"),
        (lambda: sparsify.TopK(fraction=10), "fraction <= 1"),
        (lambda: sparsify.TopK(k=0), "k >= 1"),
    ],
)
def test_a_bad_budget_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_gain_past_half_precision_leaves_the_zeros():
    sent = sparsify.random_k(np.full((1, 70_000), 0.5, np.float16), fraction=1e-5, key=KEY)
    assert_allclose(np.asarray(sent, float).sum(), 35_000, rtol=1e-3)


def test_error_feedback_refuses_the_rescaling_function_as_it_does_the_component():
    with pytest.raises(ValueError, match="diverges"):
        sparsify.ErrorFeedback(functools.partial(sparsify.random_k, fraction=0.1))
