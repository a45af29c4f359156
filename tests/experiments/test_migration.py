"""What releases 0.1 and 0.2 stored in format 1 opens, resumes, and is not trained again.

Those releases wrote the files `format_1*`. Never write them again.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxrobust.experiments.data.files import data_checksum
from jaxrobust.experiments.settings import catalogue
from jaxrobust.experiments.settings.config import make_config
from jaxrobust.experiments.settings.resolution import resolve
from jaxrobust.experiments.settings.syntax import parse_stage
from jaxrobust.experiments.store import corrections, migration, storage
from jaxrobust.experiments.store.identity import Shelf, run_id
from jaxrobust.experiments.store.results import read_runs
from tests.experiments.command_line import cli_fixture, contents, table  # noqa: F401

HERE = Path(__file__).parent


def test_a_sweep_of_release_0_1_is_trained_again_only_where_asked(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "released", raising=False)
    shutil.copytree(HERE / "format_1_stages", ".", dirs_exist_ok=True)
    before = contents("sweep/runs")
    out = cli("sweep grid.toml --out sweep").out
    assert "3 runs: 3 finished, 0 to do" in out
    assert "the default of a rule or an attack has changed" in out
    assert contents("sweep/runs") == before
    assert {row["run_id"] for row in table("sweep/results.csv")} == {
        path.name for path in Path("sweep/runs").iterdir()
    }
    assert "0 finished, 3 to do" in cli("sweep grid.toml --out sweep --retrain-stale --dry-run").out
    Path("points.npz").write_bytes(Path("points.npz").read_bytes() + b"#")
    assert "2 finished, 1 to do" in cli("sweep grid.toml --out sweep --dry-run").out


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["momentum", "scaffold", "ef21", "marina", "dasha_page", "gossip", "backdoor"]
)
def test_a_run_that_release_0_2_left_cut_resumes_to_that_releases_numbers(cli, name):
    shutil.unpack_archive(HERE / "format_1_algorithms.zip")
    expected = json.loads(Path("expected.json").read_text())[name]
    out = cli(f"run {expected['flags']} --out {name}").out
    assert f"Resuming {name} after round 2" in out
    assert "clean model in" not in out
    [run] = read_runs(name)
    assert (run.config["format_version"], run.stale) == (2, {})
    assert {key: run.metrics[-1][key] for key in expected["metrics"]} == pytest.approx(
        expected["metrics"], rel=1e-4
    )


def test_every_spelling_of_format_1_becomes_todays():
    settings = {"RULE": "rule", "ATTACK": "attack", "SPARSIFIER": "sparsify"}
    for line in (HERE.parent / "data" / "spellings.txt").read_text().splitlines():
        kind, spelling = line.split()
        setting = settings.get(kind, kind.lower())
        upgraded = parse_stage(migration.upgraded({"format_version": 1, setting: spelling})[setting])
        today = parse_stage(catalogue.look_up(getattr(catalogue, kind), parse_stage(spelling)).text())
        assert (
            parse_stage(spelling).arguments.items() <= upgraded.arguments.items() <= today.arguments.items()
        )
        assert today.arguments.keys() - upgraded.arguments.keys() <= {"limit", "variant", "partial"}


@pytest.mark.parametrize(
    ("setting", "stored", "today"),
    [
        ("model", "jaxrobust.experiments.models.Logistic", "logistic"),
        ("split", "jaxrobust.experiments.splits.dirichlet:alpha=0.5", "dirichlet:alpha=0.5"),
        (
            "rule",
            "ctma:f=1:rule=(never_imported.rule:tau=2.0)",
            "ctma:f=1:rule=(never_imported.rule:tau=2.0)",
        ),
        ("attack", "jaxrobust.attacks.statistical.IPM:epsilon=3.0", "jaxrobust.attacks.IPM:epsilon=3.0"),
        ("topology", "graphs/edges.csv", "graphs/edges.csv"),
    ],
)
def test_paths_that_are_gone_become_names_and_a_users_own_stay(setting, stored, today):
    assert migration.upgraded({"format_version": 1, setting: stored})[setting] == today


def stored_by(release, folder, **settings):
    """A config as that release wrote it, with these settings spelt as it did."""
    config = resolve(make_config({"byzantine": 4})).model_dump() | settings
    folder.mkdir(parents=True)
    fields = {"format_version": 1, "run_id": folder.name, **config, "versions": {"jaxrobust": release}}
    (folder / "config.json").write_text(json.dumps(fields))
    return storage.read_config(folder)


@pytest.mark.parametrize(
    ("settings", "corrected"),
    [
        ({"attack": "ipm:epsilon=2.0", "rule": "nnm:f=4,trimmed_mean:f=4"}, None),
        ({"rule": "never_imported.rule"}, None),
        ({"attack": "ipm:epsilon=2.0", "rule": "never_imported.rule"}, "meets the attackers"),
        (
            {"attack": "ipm:epsilon=2.0", "rule": "bulyan:even=midpoint:f=4:selection=krum"},
            "meets the attackers",
        ),
        ({"attack": "ipm:epsilon=2.0", "model": "resnet18"}, "model state"),
        ({"attack": "ipm:epsilon=2.0", "model": "resnet18:norm=group"}, None),
        ({"attack": "ipm:epsilon=2.0", "model": "resnet", "attack_rounds": "3-200"}, None),
        ({"privacy": "central:noise=1.0:radius=1.0"}, "noise"),
        ({"attack": "ipm:epsilon=2.0", "rule": "dnc:f=4"}, "decoy"),
        ({"attack": "ipm:epsilon=2.0", "rule": "cge:f=4"}, None),
        ({"attack": "ipm:epsilon=2.0", "rule": "cge:f=4", "sparsify": "sign"}, "meets the attackers"),
        (
            {"attack": "ipm:epsilon=2.0", "attack_rounds": "3-200", "model": "resnet"}
            | {"rule": "cge:f=4", "state_rule": "never_imported.rule"},
            "meets the attackers",
        ),
        ({"rule": "signguard"}, "default"),
        ({"rule": "gas:f=4:rule=(jaxrobust.aggregators.SignGuard)"}, "default"),
        ({"rule": "signguard:variant=authors"}, None),
        ({"attack": "alie:ddof=1"}, None),
        ({"attack": "alie:ddof=1", "byzantine": 2, "byzantine_per_round": 2}, "z of ALIE"),
        ({"metric": "sklearn.metrics.log_loss:better=lower"}, "metric"),
        (
            {"metric": "sklearn.metrics.r2_score", "score": {"name": "r2_score", "higher_is_better": False}},
            "metric",
        ),
        ({"attack": "lookahead:rounds=200:steps=0"}, "Lookahead"),
        ({"attack": "optimize:objective=oppose"}, "Lookahead"),
        ({"attack": "mine.Planner:horizon=48:memory=2048"}, "Lookahead"),
        ({"attack": "tuned_alie"}, None),
        ({"tokens": "words"}, "text"),
        ({"topology": "complete", "split": "natural", "clients": 6, "byzantine_nodes": "0/1/2/3"}, "site"),
        ({"client_column": "ward"}, "--client-column"),
    ],
)
def test_only_a_run_that_a_correction_would_change_is_stale(tmp_path, settings, corrected):
    found = corrections.since(stored_by("0.2.0", tmp_path / "old", **settings), None)
    assert [corrected in name for name in found] == ([True] if corrected else [])
    assert list(read_runs(tmp_path / "old")[0].stale) == found
    assert corrections.since(stored_by("0.3.0", tmp_path / "new", **settings), None) == []


@pytest.mark.parametrize(("errors", "is_stale"), [((0.5, 0.3, 0.2), True), ((0.2, 0.3, 0.5), False)])
def test_an_own_metric_that_fell_with_the_loss_was_taken_the_wrong_way(tmp_path, errors, is_stale):
    score = {"name": "own", "higher_is_better": True}
    stored = stored_by("0.2.0", tmp_path / "old", metric="never_imported.own", score=score)
    rows = [{"round": i + 1, "test_own": error, "test_loss": 3 - i} for i, error in enumerate(errors)]
    storage.write_csv(tmp_path / "old" / "metrics.csv", rows)
    assert bool(corrections.since(stored, tmp_path / "old")) == is_stale


def test_an_attack_without_an_end_stays_one_when_its_config_is_read_again():
    typed = resolve(make_config({"attack": "lookahead:rounds=none", "byzantine": 2}))
    stored = migration.upgraded({"format_version": 1, "attack": "lookahead"})["attack"]
    assert "rounds=none" in typed.attack and stored == typed.attack == resolve(typed).attack


def test_a_run_of_release_0_1_opens_whatever_its_own_attack_means_by_fraction(tmp_path):
    stored = stored_by("0.1.0", tmp_path / "old", attack="never_imported.attack:fraction=half")
    assert corrections.since(stored, None) == []


def test_of_two_runs_that_now_have_one_spelling_the_sound_one_is_found(tmp_path):
    stored_by("0.2.0", tmp_path / "a", rule="signguard")
    config = resolve(make_config({"byzantine": 4, "rule": "signguard"}))
    assert Shelf(tmp_path).folder_of(config).name == "a"
    stored_by("0.2.0", tmp_path / "b", rule="signguard:variant=authors")
    assert Shelf(tmp_path).folder_of(config).name == "b"


def test_a_run_that_started_from_a_stale_one_is_stale(tmp_path):
    for name, rule in (("sound", "mean"), ("stale", "signguard")):
        stored_by("0.2.0", tmp_path / name, rule=rule)
        child = stored_by("0.2.0", tmp_path / f"after_{name}", init_from=str(tmp_path / name))
        assert corrections.since(child, None) == ["the run that it starts from"] * (name == "stale")


def test_a_run_that_ignored_its_client_column_is_the_stale_run_of_the_same_flags(tmp_path):
    rows = "".join(f"{i * 37 % 11 / 7},{'abcdef'[i % 6]},{i // 6 % 2}\n" for i in range(240))
    (data := tmp_path / "wards.csv").write_text("x,ward,label\n" + rows)
    flags = {"byzantine": 4, "dataset": str(data), "target": "label", "client_column": "ward"}
    stored = stored_by("0.2.0", tmp_path / "runs" / "old", **flags)
    stored["versions"][f"data file {data}"] = data_checksum(data)
    (tmp_path / "runs/old/config.json").write_text(json.dumps(stored))
    natural, iid = (resolve(make_config(flags | more)) for more in ({}, {"split": "iid"}))
    shelf = Shelf(tmp_path / "runs")
    assert [shelf.folder_of(config).name for config in (natural, iid, natural)] == ["old", run_id(iid), "old"]


def write_mnist(folder, seed):
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for part, count in (("train", 60), ("t10k", 20)):
        images, labels = rng.integers(256, size=(count, 28, 28)), np.arange(count) % 10
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())
    return resolve(make_config({"byzantine": 4, "dataset": "mnist", "data_dir": str(folder)}))


def test_a_built_in_name_on_other_data_is_another_run(tmp_path):
    first, copy, other = (write_mnist(tmp_path / name, seed) for name, seed in (("a", 0), ("b", 0), ("c", 1)))
    assert run_id(first) == run_id(copy) != run_id(other)
    stored_by("0.2.0", tmp_path / "runs" / "old", dataset="mnist", data_dir=first.data_dir)
    found = [Shelf(tmp_path / "runs").folder_of(config).name for config in (first, copy, other)]
    assert found == ["old", "old", run_id(other)]
