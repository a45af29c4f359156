import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from jaxrobust.experiments.runner import training
from jaxrobust.experiments.store import models
from jaxrobust.experiments.store.locks import locked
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


def stop(cli, folder, write):
    with pytest.MonkeyPatch.context() as patch:
        fail_at_write(patch, write, KeyboardInterrupt())
        assert "same command resumes" in cli(f"{RUN} --out {folder}", status=130).err


# The writes are the config, then for each evaluation the weights, the checkpoint's seal and the metrics.
@pytest.mark.parametrize(("write", "resumed"), [(0, 0), (3, 0), (4, 2), (5, 2), (6, 2), (12, 6)])
def test_a_run_stopped_in_any_write_resumes_to_the_same_files(cli, same_as_left_alone, write, resumed):
    stop(cli, "stopped", write)
    assert (f"after round {resumed}." in cli(f"{RUN} --out stopped").out) == bool(resumed)
    assert same_as_left_alone("stopped")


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
        fail_at_write(patch, 6, OSError(errno.ENOSPC, "No space left on device"))
        assert "No space left" in cli(f"{RUN} --out full", status=1).err
    assert column("full/metrics.csv", "round") == [2]
    cli(f"{RUN} --out full")
    assert same_as_left_alone("full")


@pytest.mark.parametrize("damaged", [["6"], ["6", "4"]])
def test_a_damaged_checkpoint_is_named_and_passed_over(cli, same_as_left_alone, damaged):
    stop(cli, "run", 10)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["4", "6"]
    for name in damaged:
        max(contents(f"run/checkpoints/{name}"), key=os.path.getsize).write_bytes(b"rot")
    out = cli(f"{RUN} --out run").out
    assert (out.count("is damaged"), "after round 4" in out) == (len(damaged), len(damaged) == 1)
    assert same_as_left_alone("run")


def test_a_second_process_is_turned_away(cli):
    stop(cli, "run", 4)
    before = contents("run")
    with locked(Path("run")):
        assert "another process" in cli(f"{RUN} --out run", status=1).err
    assert contents("run") == before


KILL_IN_SECOND_CHECKPOINT = """
import os, signal, sys
def kill(event, arguments):
    if event == "os.rename" and "orbax" in str(arguments[0]) and "/2.partial" not in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


@pytest.mark.slow
def test_sigkill_inside_orbax_loses_nothing(cli, same_as_left_alone):
    process = start(f"{RUN} --out killed", before=KILL_IN_SECOND_CHECKPOINT)
    output, _ = process.communicate()
    assert process.returncode == -signal.SIGKILL, output
    assert list(Path("killed/checkpoints").glob("*.partial"))
    assert "after round 2" in cli(f"{RUN} --out killed").out
    assert same_as_left_alone("killed")
    assert [path.name for path in Path("killed/checkpoints").iterdir()] == ["8"]


@pytest.mark.slow
def test_a_write_that_fails_inside_orbax_gets_one_message(cli, same_as_left_alone):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    process = start(f"{RUN} --out full", before=limit)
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
        fail_at_write(patch, 3 + 9 + 3, KeyboardInterrupt())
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
    assert table("sweep/results.csv")[:2] == [row | {"val_loss": "", "test_loss": ""} for row in finished]
    losses = column("sweep/results.csv", "train_loss")
    np.testing.assert_allclose(losses[2], float(Path("final_loss.txt").read_text()), rtol=1e-3)
