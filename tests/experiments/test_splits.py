import dataclasses

import numpy as np
import pytest

from jaxrobust.experiments.datasets import Dataset, Examples
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.splits import SPLITS


def labelled(examples):
    part = Examples(np.zeros((examples, 1), np.float32), np.arange(examples) % 10)
    return Dataset(part, part, part, classes=10)


def split(name, dataset, clients, seed=0, **keywords):
    return SPLITS[name](dataset, clients=clients, rng=np.random.default_rng(seed), **keywords)


def class_counts(name, examples, clients, **keywords):
    """A row for each client and a column for each class."""
    shares = split(name, labelled(examples), clients, **keywords)
    return np.array([np.bincount(share % 10, minlength=10) for share in shares])


@pytest.mark.parametrize("clients", [10, 37, 102, 103])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        *((name, {}) for name in SPLITS),
        *(("dirichlet", {"alpha": 1e-4}), ("fang", {"q": 1})),
        *(("gamma_similarity", {"gamma": gamma}) for gamma in (0, 0.03, 1)),
    ],
)
def test_a_split_is_a_repeatable_partition_without_empty_clients(name, keywords, clients):
    dataset = dataclasses.replace(labelled(103), client_ids=np.arange(103) % clients)
    shares, again = (split(name, dataset, clients, **keywords) for _ in range(2))
    assert len(shares) == clients
    assert min(map(len, shares)) >= 1
    assert sorted(np.concatenate(shares)) == list(range(103))
    assert all(map(np.array_equal, shares, again))


@pytest.mark.parametrize("name", ["iid", "dirichlet", "gamma_similarity", "fang"])
def test_the_seed_changes_a_random_split(name):
    assert set(split(name, labelled(500), 10, seed=0)[0]) != set(split(name, labelled(500), 10, seed=1)[0])


@pytest.mark.parametrize("alpha", [0.3, 1, 10])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    clients = 200
    shares = class_counts("dirichlet", 200_000, clients, alpha=alpha) / 20_000
    assert shares.var() == pytest.approx((clients - 1) / clients**2 / (clients * alpha + 1), rel=0.2)


def test_sorted_cuts_the_labels_in_order():
    np.testing.assert_array_equal(class_counts("sorted", 200, 20), 10 * np.repeat(np.eye(10), 2, axis=0))


def test_gamma_is_the_share_dealt_at_random():
    counts = class_counts("gamma_similarity", 50_000, 10, gamma=0.3)
    np.testing.assert_allclose(counts / 5000, 0.7 * np.eye(10) + 0.03, atol=0.04)


def test_fang_gives_each_class_an_equal_group_with_share_q():
    counts = class_counts("fang", 100_000, 30, q=0.6)
    own_class = counts.argmax(1)
    assert np.bincount(own_class).tolist() == [3] * 10
    expected = np.where(np.eye(10)[own_class], 0.6, 0.4 / 9)
    np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), expected, atol=0.04)


def test_by_client_follows_the_ids():
    dataset = dataclasses.replace(labelled(5), client_ids=np.array([1, 0, 1, 2, 0]))
    assert [share.tolist() for share in split("by_client", dataset, 3)] == [[1, 4], [0, 2], [3]]
    with pytest.raises(UserError, match="3 client ids for 4 clients"):
        split("by_client", dataset, 4)


@pytest.mark.parametrize(
    ("name", "clients", "keywords", "message"),
    [
        ("iid", 51, {}, "50 training examples to 51 clients"),
        ("dirichlet", 5, {"alpha": 0}, "alpha > 0"),
        ("dirichlet", 5, {"alpha": np.nan}, "alpha > 0"),
        ("gamma_similarity", 5, {"gamma": 1.5}, "gamma <= 1"),
        ("fang", 10, {"q": -0.1}, "0 <= q"),
        ("fang", 9, {}, "10 classes and 9 clients"),
        ("by_client", 5, {}, "client_ids"),
        ("natural", 5, {}, "--client-column"),
        ("labels", 3, {"k": 2}, "use k from 4 to 10"),
        ("labels", 20, {"k": 11}, "use k from 1 to 10"),
        ("shards", 5, {"k": 0}, "1 <= k"),
    ],
)
def test_an_impossible_split_is_explained(name, clients, keywords, message):
    with pytest.raises(UserError, match=message):
        split(name, labelled(50), clients, **keywords)


@pytest.mark.parametrize(("clients", "k"), [(20, 2), (13, 3), (5, 2), (4, 4), (10, 1)])
def test_labels_gives_each_client_k_labels_in_even_shares(clients, k):
    counts = class_counts("labels", 2000, clients, k=k)
    assert (counts > 0).sum(1).tolist() == [k] * clients
    assert counts.sum(0).tolist() == [200] * 10
    assert all(counts[client, client % 10] for client in range(clients))
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def test_shards_deals_whole_pieces_of_the_sorted_examples():
    counts = class_counts("shards", 2000, 20, k=2)
    assert counts.sum(1).tolist() == [100] * 20
    assert set(counts.ravel()) <= {0, 50, 100} and (counts == 50).any()


def with_targets(y, task):
    part = Examples(np.zeros((len(y), 1), np.float32), y)
    return Dataset(part, part, part, classes=1, task=task)


@pytest.mark.parametrize(("name", "keywords"), [("labels", {"k": 1}), ("fang", {"q": 1}), ("sorted", {})])
def test_a_regression_is_split_by_the_deciles_of_its_target(name, keywords):
    ranks = np.random.default_rng(0).permutation(200)
    shares = split(name, with_targets(np.exp(ranks / 20), "regression"), 10, **keywords)
    assert sorted(np.unique(ranks[share] // 20).tolist() for share in shares) == [[n] for n in range(10)]


def test_a_text_is_cut_as_it_runs_and_not_by_labels():
    text = with_targets(np.arange(24)[::-1].reshape(6, 4), "next-token")
    assert [share.tolist() for share in split("sorted", text, 2)] == [[0, 1, 2], [3, 4, 5]]
    for name in ("dirichlet", "gamma_similarity", "fang", "labels", "shards"):
        with pytest.raises(UserError, match=f"{name} deals examples by their labels.*use iid, sorted"):
            split(name, text, 2)
