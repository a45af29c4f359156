import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxrobust.experiments.runner import training
from jaxrobust.experiments.store import models, storage
from jaxrobust.experiments.store.journal import Journal
from jaxrobust.experiments.store.locks import locked
from jaxrobust.experiments.store.results import read_run
from tests.experiments.command_line import SMALL, cli_fixture, column, contents, start, table  # noqa: F401

RUN = f"run {SMALL} --rounds 8 --eval-every 2"


@pytest.fixture(scope="module")
def left_alone():
    """The tables of the run that nothing disturbs, once the first test has trained it."""
    return {}


@pytest.fixture
def same_as_left_alone(cli, monkeypatch, left_alone):
    monkeypatch.setattr(training, "_WORK_PER_SAVE", 0)  # A checkpoint at every evaluation.

    def tables(folder):
        return {name: table(Path(folder, name)) for name in ("metrics.csv", "weights.csv")}

    if not left_alone:
        cli(f"{RUN} --out alone")
        left_alone.update(tables("alone"))
    return lambda folder: tables(folder) == left_alone


def fail_at_write(patch, number, error):
    """Raise `error` in the middle of the write with this number, counted from 0."""
    writes, save = itertools.count(), models.save

    def fsync(descriptor):
        if next(writes) == number:
            raise error

    def save_uncounted(*arguments):  # How often a model is the best so far depends on the run.
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(os, "fsync", lambda descriptor: None)
            save(*arguments)

    patch.setattr(models, "save", save_uncounted)
    patch.setattr(os, "fsync", fsync)


def fail_in_evaluation(patch, number, error):
    """Raise `error` in place of recording the row with this number, counted from 1."""
    rows, record = itertools.count(1), Journal.record

    def record_or_fail(*arguments):
        if next(rows) == number:
            raise error
        record(*arguments)

    patch.setattr(Journal, "record", record_or_fail)


def stop(cli, folder, evaluation):
    with pytest.MonkeyPatch.context() as patch:
        fail_in_evaluation(patch, evaluation, KeyboardInterrupt())
        assert "same command resumes" in cli(f"{RUN} --out {folder}", status=130).err


def terminate_in_round(patch, number):
    """Send this process SIGTERM while it trains the round with this number."""
    before_call = training.BatchTrainer._keep_models

    def signal_if_due(trainer, batch, state, done):
        before_call(trainer, batch, state, done)
        if done + 1 == number:
            signal.raise_signal(signal.SIGTERM)

    patch.setattr(training, "_SECONDS_PER_CALL", 0)
    patch.setattr(training.BatchTrainer, "_keep_models", signal_if_due)


def terminate(cli, command, round_):
    with pytest.MonkeyPatch.context() as patch:
        terminate_in_round(patch, round_)
        assert "Stopped by SIGTERM" in cli(command, status=143).err


# The config is written first. Each evaluation then writes the checkpoint and its seal, the weights, the metrics and
# the progress, which the first also writes before its tables.
@pytest.mark.parametrize(
    ("write", "resumed"), [(0, 0), (1, 0), (3, 0), (6, 0), (7, 2), (8, 2), (9, 2), (11, 2), (20, 6)]
)
def test_a_run_stopped_in_any_write_resumes_to_the_same_files(cli, same_as_left_alone, write, resumed):
    with pytest.MonkeyPatch.context() as patch:
        fail_at_write(patch, write, KeyboardInterrupt())
        cli(f"{RUN} --out stopped", status=130)
    assert (f"after round {resumed}." in cli(f"{RUN} --out stopped").out) == bool(resumed)
    assert same_as_left_alone("stopped")


def test_a_row_that_a_kill_tore_is_ignored_but_a_table_that_lost_its_end_is_damaged(cli, same_as_left_alone):
    stop(cli, "torn", 3)
    shutil.copytree("torn", "cut")
    for name in ("metrics.csv", "weights.csv"):
        with Path("torn", name).open("a") as file:
            file.write("6,0.12")
    assert [row["round"] for row in read_run(Path("torn")).metrics] == [2, 4]
    assert "after round 4" in cli(f"{RUN} --out torn").out
    Path("cut/metrics.csv").write_text("".join(Path("cut/metrics.csv").read_text().splitlines(True)[:-1]))
    assert "metrics.csv is damaged" in cli(f"{RUN} --out cut").out
    assert same_as_left_alone("torn")
    assert same_as_left_alone("cut")
    assert not Path("torn/progress.json").exists()


def test_each_row_is_written_about_once(cli, monkeypatch):
    written, as_line = [], storage._csv_line
    monkeypatch.setattr(storage, "_csv_line", lambda values: written.append(line := as_line(values)) or line)
    monkeypatch.setattr(training, "_WORK_PER_SAVE", 0)
    Path("grid.toml").write_text('[grid]\nseed = "0-9"')
    flags = f"{SMALL.replace('trimmed_mean', 'krum')} --eval-every 1"
    for command in (f"run {flags} --rounds 12", f"sweep grid.toml {flags} --rounds 1"):
        written.clear()
        cli(f"{command} --out {(folder := Path(command.split()[0]))}")
        assert list(folder.rglob("rounds.csv"))
        assert 1 <= len("".join(written)) / sum(path.stat().st_size for path in folder.rglob("*.csv")) < 2


@pytest.mark.parametrize("rounds", [[1], [4], [3, 5, 7]])
def test_sigterm_loses_no_round_and_changes_no_number(cli, same_as_left_alone, monkeypatch, rounds):
    monkeypatch.setattr(training, "_WORK_PER_SAVE", 10**9)
    for round_ in rounds:
        terminate(cli, f"{RUN} --out stopped", round_)
    assert f"after round {rounds[-1]}." in cli(f"{RUN} --out stopped").out
    assert same_as_left_alone("stopped")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_sweep_gets_sigterm_twice_between_two_evaluations(cli):
    Path("grid.toml").write_text("[grid]\nseed = [0, 1, 2]")
    sweep = f"sweep grid.toml {SMALL} --rounds 8 --eval-every 4 --width 3 --out"
    cli(f"{sweep} alone")
    for round_ in (5, 7):
        terminate(cli, f"{sweep} stopped", round_)
    assert cli(f"{sweep} stopped").out.count("after round 7.") == 3
    assert table("stopped/results.csv") == table("alone/results.csv")


def test_an_extension_that_was_stopped_and_taken_back_leaves_no_trace(cli):
    cli(f"{RUN} --out run")
    terminate(cli, f"{RUN} --out run --rounds 12", 9)
    cli(f"{RUN} --out run")
    assert "after round 8." in cli(f"{RUN} --out run --rounds 10").out


FAULTY = """
import jax
from jaxrobust.experiments import tasks

class Task(tasks.Classification):
    def metrics(self, *arguments):
        raise RuntimeError("no such column")

def rule(updates):
    def fail(row):
        raise MemoryError
    return jax.tree.map(lambda leaf: jax.pure_callback(fail, jax.typeof(leaf[0]), leaf[0]), updates)
"""


@pytest.mark.parametrize("fault", ["--task failing.Task", "--rule failing.rule"])
def test_a_run_that_failed_before_any_result_leaves_its_folder_to_the_next(
    cli, same_as_left_alone, monkeypatch, fault
):
    monkeypatch.delitem(sys.modules, "failing", raising=False)
    Path("failing.py").write_text(FAULTY)
    cli(f"{RUN} {fault} --out run", status=1)
    Path("run/notes.txt").write_text("mine")
    shutil.copytree("run", "sweep")
    config = Path("run/config.json").read_text()
    Path("grid.toml").write_text("[grid]\nseed = [0]")
    cli(f"{RUN} --out run")
    cli(f"{RUN.replace('run', 'sweep grid.toml')} --out sweep")
    assert same_as_left_alone("run")
    assert same_as_left_alone(*Path("sweep/runs").iterdir())
    for folder in (Path("run"), Path("sweep")):
        kept = [(folder / name).read_text() for name in ("notes.txt", "replaced/1/config.json")]
        assert kept == ["mine", config]


def test_a_checkpoint_before_the_first_evaluation_keeps_the_folder(cli):
    terminate(cli, f"{RUN} --out run", 1)
    assert "holds another run" in cli(f"{RUN} --lr 1 --out run", status=1).err


@pytest.mark.parametrize("which", ["best", "final"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_run_stopped_beside_a_models_write_resumes_to_the_same_models(
    cli, same_as_left_alone, which, is_saved
):
    save = models.save

    def save_and_stop(folder, name, model):
        stops = name == which and model.round > 2
        if is_saved or not stops:
            save(folder, name, model)
        if stops:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "save", save_and_stop)
        cli(f"{RUN} --out stopped", status=130)
    cli(f"{RUN} --out stopped")
    assert same_as_left_alone("stopped")
    best = 2 + 2 * np.argmax(column("stopped/metrics.csv", "val_accuracy"))
    assert [models.read(Path("stopped"), name).round for name in ("best", "final")] == [best, 8]


def test_a_full_disk_is_named_and_loses_nothing(cli, same_as_left_alone):
    with pytest.MonkeyPatch.context() as patch:
        fail_at_write(patch, 8, OSError(errno.ENOSPC, "No space left on device"))
        assert "No space left" in cli(f"{RUN} --out full", status=1).err
    assert [row["round"] for row in read_run(Path("full")).metrics] == [2]
    cli(f"{RUN} --out full")
    assert same_as_left_alone("full")


@pytest.mark.parametrize("damaged", [["6"], ["6", "4"]])
def test_a_damaged_checkpoint_is_named_and_passed_over(cli, same_as_left_alone, damaged):
    stop(cli, "run", 4)
    shutil.rmtree("run/checkpoints/8")  # It has no row yet.
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["4", "6"]
    for name in damaged:
        max(contents(f"run/checkpoints/{name}"), key=os.path.getsize).write_bytes(b"rot")
    out = cli(f"{RUN} --out run").out
    assert (out.count("is damaged"), "after round 4" in out) == (len(damaged), len(damaged) == 1)
    assert same_as_left_alone("run")


def test_a_second_process_is_turned_away(cli):
    stop(cli, "run", 2)
    before = contents("run")
    with locked(Path("run")):
        assert "another process" in cli(f"{RUN} --out run", status=1).err
    assert contents("run") == before


WITH_ORBAX = """
from jaxrobust.experiments.store import checkpoints
checkpoints._MOST_PACKED_BYTES = 0
"""
KILL_IN_SECOND_CHECKPOINT = """
import os, signal, sys
def kill(event, arguments):
    if event == "os.rename" and "orbax" in str(arguments[0]) and "/2.partial" not in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


@pytest.mark.slow
def test_sigkill_inside_orbax_loses_nothing(cli, same_as_left_alone):
    process = start(f"{RUN} --out killed", before=WITH_ORBAX + KILL_IN_SECOND_CHECKPOINT)
    output, _ = process.communicate()
    assert process.returncode == -signal.SIGKILL, output
    assert list(Path("killed/checkpoints").glob("*.partial"))
    assert "after round 2" in cli(f"{RUN} --out killed").out
    assert same_as_left_alone("killed")
    assert [path.name for path in Path("killed/checkpoints").iterdir()] == ["8"]


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["", WITH_ORBAX], ids=["msgpack", "orbax"])
def test_a_checkpoint_that_cannot_be_written_gets_one_message(cli, same_as_left_alone, writer):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    process = start(f"{RUN} --out full", before=writer + limit)
    output, _ = process.communicate()
    assert (process.returncode, "Traceback" in output) == (1, False), output
    assert "cannot write full/checkpoints/2: File too large" in output
    cli(f"{RUN} --out full")
    assert same_as_left_alone("full")


@pytest.mark.slow
def test_a_batch_stopped_between_its_runs_checkpoints_resumes_to_the_same_results(cli, monkeypatch):
    monkeypatch.setattr(training, "_WORK_PER_SAVE", 0)
    Path("grid.toml").write_text("[grid]\nseed = [0, 1, 2]")
    sweep = f"sweep grid.toml {SMALL} --rounds 8 --eval-every 2 --width 3 --out"
    cli(f"{sweep} alone")
    with pytest.MonkeyPatch.context() as patch:
        fail_in_evaluation(patch, 3 + 2, KeyboardInterrupt())
        cli(f"{sweep} stopped", status=130)
    out = cli(f"{sweep} stopped").out
    assert (out.count("after round 4"), out.count("after round 2")) == (1, 2)
    assert table("stopped/results.csv") == table("alone/results.csv")


def test_a_folder_of_format_1_opens_and_resumes(cli):
    """The folder was written by release 0.1.0. Never write it again: users have folders like it."""
    shutil.copytree(Path(__file__).parent / "format_1", ".", dirs_exist_ok=True)
    finished = table("sweep/results.csv")
    out = cli("sweep grid.toml --out sweep").out
    assert "3 runs: 2 finished, 1 to do" in out
    assert "after round 2" in out
    assert [{name: row[name] for name in finished[0]} for row in table("sweep/results.csv")[:2]] == finished
    assert "3 runs: 3 finished, 0 to do" in cli("sweep grid.toml --out sweep").out
    losses = column("sweep/results.csv", "train_loss")
    np.testing.assert_allclose(losses[2], float(Path("final_loss.txt").read_text()), rtol=1e-3)
