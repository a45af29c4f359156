"""--per-client, against scores that are computed from the saved model."""

import json

import numpy as np
import pandas as pd
import pytest

from jaxrobust import experiments
from jaxrobust.experiments.datasets import load_dataset
from jaxrobust.experiments.errors import UserError
from tests.experiments.command_line import cli_fixture  # noqa: F401
from tests.experiments.test_report import tables_of

SMALL = {
    "model": "logistic",
    "rounds": 10,
    "eval_every": 10,
    "lr": 0.5,
    "per_client": True,
    "progress": False,
}


def sites(path, *, is_regression=False, rows=100, names="abcd"):
    """Each site has an offset that shows whose a row is. Site b's targets go against a's and c's, and d's more so."""
    rng = np.random.default_rng(0)
    site, x = np.repeat(list(names), rows), rng.normal(size=len(names) * rows)
    slope = pd.Series(site).map({"a": 1, "b": 0.2, "c": 1, "d": -1}).fillna(1).to_numpy()
    y = slope * x + 0.2 * rng.normal(size=len(x))
    offset = [ord(name) - ord("a") + 0.5 for name in site]
    table = pd.DataFrame(
        {"site": site, "offset": offset, "x": x, "y": y if is_regression else (y > 0).astype(int)}
    )
    table.to_csv(path, index=False)
    return {"dataset": str(path), "target": "y", "client_column": "site"}


def answers(run, examples):
    outputs = run.model.outputs(examples.x)
    return outputs.argmax(axis=1) if outputs.shape[-1] > 1 else outputs.ravel()


def test_without_named_clients_each_has_its_mix_of_classes(tmp_path):
    setting = {"split": "dirichlet:alpha=0.3", "clients": 8, "byzantine": 2, "clients_per_round": 4}
    run, test = experiments.run(out=tmp_path, **SMALL, **setting), load_dataset("digits").test
    by_class = pd.Series(answers(run, test) == test.y).groupby(test.y).mean()
    dealt = experiments.split_data(**setting)
    expected = dealt.label.map(by_class).groupby(dealt.client).mean()[:6]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "clients.csv").accuracy, expected)
    last = run.metrics.iloc[-1]
    assert (last.worst_client_accuracy, last.worst_class_accuracy) == pytest.approx(
        (expected.min(), by_class.min())
    )
    found = tables_of(tmp_path)
    assert found["Worst client's accuracy (%)"].rows == [["mean", f"{100 * expected.min():.1f}"]]
    assert found["Worst class's accuracy (%)"].rows == [["mean", f"{100 * by_class.min():.1f}"]]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_named_clients_are_scored_on_their_own_examples_and_attackers_are_not(tmp_path, task):
    data = sites(tmp_path / "sites.csv", is_regression=task == "regression") | {"task": task}
    run = experiments.run(out=tmp_path / "run", byzantine=1, **SMALL | {"lr": 0.1}, **data)
    dataset = load_dataset(data.pop("dataset"), **data)
    test, site = dataset.test, np.unique(dataset.test.x[:, 0], return_inverse=True)[1]
    if task == "regression":
        errors = (answers(run, test) - test.y.ravel()) * dataset.encoding.target_std
        name, expected, worst = "rmse", np.sqrt(pd.Series(errors**2).groupby(site).mean()), np.max
    else:
        name, expected, worst = (
            "accuracy",
            pd.Series(answers(run, test) == test.y).groupby(site).mean(),
            np.min,
        )
    assert worst(expected) == expected[3]
    np.testing.assert_allclose(pd.read_csv(run.folder / "clients.csv")[name], expected[:3], rtol=1e-5)
    assert run.metrics[f"worst_client_{name}"].iloc[-1] == pytest.approx(worst(expected[:3]), rel=1e-5)
    assert ("worst_class_accuracy" in run.metrics) == (task == "classification")


@pytest.mark.parametrize(
    ("names", "part", "sizes"), [("cxa", "test", [20, 0, 20, 0]), ("xy", "validation", None)]
)
def test_a_test_file_gives_the_examples_of_those_clients_that_it_names(cli, names, part, sizes):
    sites("train.csv"), sites("test.csv", rows=20, names=names)
    said = cli(
        "run --dataset train.csv --test-data test.csv --target y --client-column site --model logistic --rounds 1 "
        "--per-client --out run"
    ).out
    clients = pd.read_csv("run/clients.csv")
    assert set(clients.scored_on) == {part} and f"its own {part} examples" in said
    assert clients.examples.tolist() == sizes if sizes else clients.examples.sum() == 40
    assert ("2 of 4 honest clients have nothing" in said) == (part == "test")
    assert pd.read_csv("run/metrics.csv").worst_client_accuracy[0] == clients.accuracy.min()


def test_on_a_graph_each_node_is_scored_with_its_own_model(tmp_path):
    graph = {"topology": "ring", "byzantine_nodes": "1", "attack": "isolation", "clients": 4}
    data = sites(tmp_path / "sites.csv")
    experiments.run(out=tmp_path / "run", **SMALL, **graph, **data)
    clients = pd.read_csv(tmp_path / "run/clients.csv").set_index("client")
    test = load_dataset(data.pop("dataset"), **data).test
    assert clients.examples.to_dict() == {
        i: np.sum(test.x[:, 0] == np.unique(test.x[:, 0])[i]) for i in (0, 2, 3)
    }
    # Nodes 0 and 2 hear nothing but the attacker's echo, and so fit their own data.
    assert clients.accuracy[[0, 2]].min() > 0.75


def test_a_private_run_keeps_its_noise_and_stores_no_clients(tmp_path):
    private = SMALL | {"privacy": "central:radius=1:noise=1", "clients": 5}
    scored, plain = (
        experiments.run(out=tmp_path, **private),
        experiments.run(**private | {"per_client": False}),
    )
    assert scored.metrics.test_loss.equals(plain.metrics.test_loss)
    assert "worst_client_accuracy" in scored.metrics and not (tmp_path / "clients.csv").exists()


def test_texts_are_scored_by_their_authors(tmp_path):
    for part, names in (("train", "abc"), ("test", "cb")):
        (tmp_path / part).mkdir()
        for name in names:
            (tmp_path / part / f"{name}.txt").write_text({"a": "xy", "b": "xyz", "c": "zzzzy"}[name] * 40)
    dataset = load_dataset(tmp_path, sequence_length=8)
    assert np.bincount(dataset.test_client_ids).tolist() == [0, 15, 25]
    assert len(dataset.validation_client_ids) == len(dataset.validation.y)
    text = SMALL | {
        "dataset": tmp_path,
        "sequence_length": 8,
        "model": "lstm:hidden=4",
        "rounds": 1,
        "batch_size": 2,
    }
    with pytest.warns(UserWarning, match="1 of 3 honest clients have nothing to be scored on"):
        last = experiments.run(split="natural", **text).metrics.iloc[-1]
    assert last.worst_client_perplexity > last.test_perplexity
    with pytest.raises(UserError, match="has no classes"):
        experiments.run(clients=3, **text)


def test_leafs_users_keep_their_numbers_in_the_test_part(tmp_path):
    for part, users in (("train", ["u1", "u2", "u10"]), ("test", ["u10", "new", "u2"])):
        shares = {user: {"x": [[len(user), i] for i in range(4)], "y": [0, 1, 0, 1]} for user in users}
        (tmp_path / part).mkdir()
        (tmp_path / part / "data.json").write_text(json.dumps({"users": users, "user_data": shares}))
    assert load_dataset(tmp_path).test_client_ids[::4].tolist() == [2, -1, 1]
