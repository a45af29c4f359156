import json
from pathlib import Path

import pytest

from jaxrobust.experiments.settings.config import make_config
from jaxrobust.experiments.settings.resolution import resolve
from jaxrobust.experiments.store import storage
from jaxrobust.experiments.store.repeating import stored_settings
from tests.experiments.command_line import SMALL, cli_fixture, column, contents, table  # noqa: F401


def test_a_stored_config_repeats_its_run(cli):
    cli(f"run {SMALL} --rounds 4 --seed 3 --out first")
    cli("run first/config.json --out again")
    assert table("again/metrics.csv") == table("first/metrics.csv")
    assert Path("again/config.json").read_text() == Path("first/config.json").read_text()
    assert "already finished" in cli("run first --out first").out


@pytest.mark.parametrize("flags", [{}, {"clients": 40}, {"byzantine": 4}, {"rounds": 50}, {"local_steps": 2}])
@pytest.mark.parametrize(
    "typed", [{"rule": "nnm,krum", "schedule": "cosine"}, {"rule": "nnm:f=1,krum", "tolerate": 3}]
)
def test_what_a_stored_run_filled_in_follows_the_flags(tmp_path, typed, flags):
    typed = typed | {"byzantine": 2}
    storage.write_config(tmp_path, {"run_id": "0a", **resolve(make_config(typed)).model_dump()})
    settings = stored_settings(tmp_path / "config.json")
    assert resolve(make_config(settings | flags)) == resolve(make_config(typed | flags))


@pytest.mark.slow
def test_a_finished_run_goes_on_to_the_longer_runs_result(cli):
    cli(f"run {SMALL} --rounds 12 --eval-every 4 --out long")
    cli(f"run {SMALL} --rounds 5 --out run")
    assert "after round 5" in cli(f"run {SMALL} --rounds 12 --eval-every 4 --out run").out
    assert column("run/metrics.csv", "round") == [1, 2, 3, 4, 5, 8, 12]
    assert table("run/metrics.csv")[-1] == table("long/metrics.csv")[-1]
    assert table("run/weights.csv") == table("long/weights.csv")
    assert Path("run/config.json").read_text() == Path("long/config.json").read_text()
    assert "after round 12" in cli("run run/config.json --rounds 13 --out run").out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rounds 1", "rounds is 2 there and 1 here"),
        ("--rounds 4 --lr 1", "holds another run"),
        ("--rounds 4 --schedule linear", "would have followed linear"),
        ("--rounds 4 --attack-rounds 2-", "other rounds"),
    ],
)
def test_a_run_goes_on_only_if_its_past_is_the_longer_runs(cli, flags, message):
    cli(f"run {SMALL} --rounds 2 --out run")
    before = contents("run")
    assert message in cli(f"run {SMALL} {flags} --out run", status=1).err
    assert contents("run") == before


def test_a_sweeps_run_is_not_taken_from_it(cli):
    Path("grid.toml").write_text("[grid]\nseed = [0]")
    cli(f"sweep grid.toml {SMALL} --rounds 2 --out sweep")
    (folder,) = Path("sweep/runs").iterdir()
    assert "no final state" in cli(f"run {folder} --rounds 4 --out {folder}", status=1).err


def test_json_that_is_no_runs_config_is_explained(cli):
    Path("other.json").write_text(json.dumps({"rounds": 3}))
    assert "not written by jaxrobust" in cli("run other.json", status=1).err
    assert "no file absent.json" in cli("run absent.json", status=1).err
