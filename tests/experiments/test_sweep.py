import shutil
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrobust.experiments.runner import sweep
from jaxrobust.experiments.store.locks import locked
from tests.experiments.command_line import SMALL, cli_fixture, column, contents, table  # noqa: F401

SWEEP = f"sweep grid.toml {SMALL} --rounds 6 --eval-every 3"


def write_grid(**axes):
    Path("grid.toml").write_text("[grid]\n" + "".join(f"{key} = {values}\n" for key, values in axes.items()))


@pytest.mark.slow
def test_vmapped_cells_share_a_compilation_and_equal_the_runs_done_alone(cli, caplog):
    write_grid(seed=[0, 1], lr=[0.1, 0.5], attack=["ipm:epsilon=1", "ipm:epsilon=3"])
    flags = SMALL.replace("--attack ipm", "") + " --rounds 7 --eval-every 3"
    with jax.log_compiles():
        assert "8 to do in 1 compilation." in cli(f"sweep grid.toml {flags} --width 3 --out sweep").out
    assert caplog.text.count("Compiling jit(advance)") == 1
    rows = table("sweep/results.csv")
    assert len({row["train_loss"] for row in rows}) == 8
    for row in (rows[1], rows[-1]):
        cli(f"run {flags} --seed {row['seed']} --lr {row['lr']} --attack {row['attack']}")
        for name in ("train_loss", "byzantine_weight", "test_accuracy"):
            alone, batched = (
                column(f"{top}/runs/{row['run_id']}/metrics.csv", name) for top in (".", "sweep")
            )
            np.testing.assert_allclose(batched, alone, rtol=1e-3)


def test_shards_fill_one_folder_and_a_longer_grid_runs_only_what_is_new(cli):
    write_grid(seed=[0, 1, 2])
    assert "1 run:" in cli(f"{SWEEP} --shard 1/2 --out sweep").out
    assert "2 runs:" in cli(f"{SWEEP} --shard 0/2 --out sweep").out
    assert column("sweep/results.csv", "seed") == [0, 1, 2]
    before = contents("sweep/runs")
    write_grid(seed=[3, 0, 1, 2])
    assert "3 finished, 1 to do" in cli(f"{SWEEP} --out sweep").out
    assert before.items() < contents("sweep/runs").items()
    assert column("sweep/results.csv", "seed") == [3, 0, 1, 2]


def test_a_dry_run_counts_lists_impossible_cells_and_creates_nothing(cli):
    write_grid(byzantine=[0, 1, 3], attack=["ipm:epsilon=1", "ipm:epsilon=5"], rule="'krum'", clients=7)
    out = cli("sweep grid.toml --model logistic --dry-run --out sweep").out
    assert "3 runs: 0 finished, 3 to do in 2 compilations. 2 impossible cells." in out
    assert "byzantine=3 attack=ipm:epsilon=5 rule=krum clients=7: krum needs n >= 2f + 3" in out
    assert not Path("sweep").exists()


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"rule": ["mean", "medain"]}, "did you mean 'median'"),
        ({"byzantine": [20, 30]}, "no cell can run"),
        ({"attack": ["ipm", "alie"]}, "an attack but no attackers"),
    ],
)
def test_a_misspelt_or_hopeless_grid_stops_before_it_starts(cli, axes, message):
    write_grid(**axes)
    assert message in cli("sweep grid.toml --out sweep", status=1).err
    assert not Path("sweep").exists()


FAULTY = """
import jax

def at_once(updates):
    raise RuntimeError("[bold]a bug")

def later(updates):
    def fail(row):
        raise RuntimeError("out of luck")
    return jax.tree.map(lambda leaf: jax.pure_callback(fail, jax.typeof(leaf[0]), leaf[0]), updates)
"""


def test_failing_cells_stop_no_other(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "faulty", raising=False)
    Path("faulty.py").write_text(FAULTY)
    write_grid(rule=["faulty.at_once", "faulty.later", "trimmed_mean"])
    err = cli(f"{SWEEP.replace('--rule trimmed_mean', '')} --out sweep", status=1).err
    assert all(
        words in err for words in ("2 runs did not finish", "[bold]a bug", "faulty.py, line 5", "later")
    )
    assert [row["rule"] for row in table("sweep/results.csv")] == ["trimmed_mean:f=2"]


def test_a_run_whose_lock_will_never_be_freed_is_listed(cli):
    write_grid(seed=[0, 1])
    cli(f"{SWEEP} --shard 0/2 --out sweep")
    (held,) = Path("sweep/runs").iterdir()
    (held / "metrics.csv").unlink()
    with locked(held):
        assert "seed=0: another process" in cli(f"{SWEEP} --out sweep", status=1).err
    assert column("sweep/results.csv", "seed") == [1]


@pytest.mark.parametrize("other_finishes", [True, False])
def test_a_sweep_waits_for_a_run_that_another_holds_and_trains_it_if_that_dies(
    cli, monkeypatch, other_finishes
):
    write_grid(seed=[0, 1])
    cli(f"{SWEEP} --shard 0/2 --out sweep")
    (held,) = Path("sweep/runs").iterdir()
    (held / "metrics.csv").rename("kept.csv")
    holding, waiting = threading.Event(), threading.Event()

    def other():
        with locked(held):
            holding.set()
            waiting.wait(60)
            if other_finishes:
                shutil.copy("kept.csv", held / "metrics.csv")

    said = []
    monkeypatch.setattr(sweep, "say", lambda text: (said.append(text), "Waiting" in text and waiting.set()))
    threading.Thread(target=other).start()
    holding.wait()
    cli(f"{SWEEP} --out sweep")
    assert waiting.is_set()
    assert column("sweep/results.csv", "seed") == [0, 1]
    assert any(text.startswith("seed=0  round 6") for text in said) != other_finishes


def test_a_sweep_clears_what_a_kill_left_and_trains_a_damaged_run_again(cli):
    write_grid(seed=[0, 1, 2])
    cli(f"{SWEEP} --out sweep")
    results, (whole, cut, unreadable) = table("sweep/results.csv"), Path("sweep/runs").iterdir()
    for litter in ("sweep/.results.csv.0a.partial", whole / ".metrics.csv.0a.partial"):
        Path(litter).touch()
    (whole / "checkpoints/3.partial/state").mkdir(parents=True)
    for file in (cut / "metrics.csv", unreadable / "config.json"):
        file.write_bytes(file.read_bytes()[:-4])
    damaged = (cut / "metrics.csv").read_bytes()
    out = cli(f"{SWEEP} --out sweep").out
    assert ("1 finished, 2 to do" in out, out.count("is damaged")) == (True, 2)
    assert table("sweep/results.csv") == results
    assert (cut / "replaced/1/metrics.csv").read_bytes() == damaged
    assert not list(Path("sweep").rglob("*.partial"))
