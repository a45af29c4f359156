"""What spares a sweep its wait: shared draws, programs that are compiled ahead and kept, and jobs on spare cores."""

import threading

import jax
import numpy as np
import pytest

from jaxrobust import experiments
from jaxrobust.experiments.runner import jobs, programs
from jaxrobust.experiments.runner.jobs import Job
from jaxrobust.experiments.runner.training import BatchTrainer
from jaxrobust.experiments.simulation import program
from jaxrobust.experiments.simulation.draws import BLOCK, draw_block
from tests.experiments.test_simulation import simulate

SMALL = {"model": "logistic", "clients": 7, "byzantine": 2, "rule": "median", "progress": False}


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "fltrust", "attack": "gaussian", "seed": 3},
        {"clients_per_round": 5, "dropout": 0.3, "weighted": True, "local_epochs": 1, "batch_size": 100},
    ],
    ids=["server's examples", "cohorts"],
)
def test_rounds_that_are_drawn_ahead_equal_those_that_draw_for_themselves(settings):
    run = simulate(**settings)
    cell, examples, rounds, done = run.cell, run.dataset.train, np.int32(3), np.int32(BLOCK + 7)
    state, block = program.start(cell, examples), draw_block(cell.lottery, examples, np.int32(BLOCK))
    own = program.advance((cell, state), examples, rounds, done)
    ahead = program.advance((cell, state, block), examples, rounds, done)
    for theirs, ours in zip(jax.tree.leaves(own), jax.tree.leaves(ahead), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    other = program.advance(
        (cell, state, draw_block(cell.lottery, examples, np.int32(0))), examples, rounds, done
    )
    assert not np.allclose(other[1].loss, own[1].loss)


def test_a_run_over_several_blocks_is_the_librarys_and_is_the_same_in_a_sweep():
    settings = SMALL | {"attack": "ipm", "rounds": BLOCK + 30, "eval_every": 70}
    alone = experiments.run(**settings, seed=1).metrics.drop(columns="train_seconds")
    history = experiments.sweep({"seed": range(4)}, **settings).history
    np.testing.assert_array_equal(history.query("seed == 1")[alone.columns], alone)
    run = simulate(**{name: value for name, value in settings.items() if name != "progress"}, seed=1)
    state, losses = program.start(run.cell, run.dataset.train), []
    for done, count in ((0, 70), (70, 60)):
        state, log = program.advance((run.cell, state), run.dataset.train, np.int32(count), np.int32(done))
        losses.append(log.loss[:count].mean())
    np.testing.assert_allclose(alone["train_loss"], losses, rtol=1e-4)


def test_a_head_start_on_another_thread_keeps_the_callers_settings(monkeypatch):
    monkeypatch.setattr(programs, "CORES", 2)
    monkeypatch.setattr(jobs, "_spare_cores", threading.Semaphore(1))
    threads, calls = set(), BatchTrainer._calls

    def noted(*arguments):
        for call in calls(*arguments):
            threads.add(threading.current_thread())
            yield call

    monkeypatch.setattr(BatchTrainer, "_calls", noted)
    settings = SMALL | {"rounds": 6, "eval_every": 2}
    with jax.enable_x64():
        beside = experiments.sweep({"seed": range(6)}, **settings).history
        assert threads - {threading.current_thread()}
        monkeypatch.setattr(programs, "CORES", 1)
        in_turn = experiments.sweep({"seed": range(6)}, **settings).history
    assert beside.drop(columns="train_seconds").equals(in_turn.drop(columns="train_seconds"))


def test_runs_whose_rule_calls_python_train_in_turn(monkeypatch):
    monkeypatch.setattr(programs, "CORES", 2)
    monkeypatch.setattr(BatchTrainer, "give_head_start", lambda *arguments: head_starts.append(arguments))
    head_starts = []

    def numpy_mean(updates):
        def mean(leaf):
            return jax.pure_callback(lambda rows: np.mean(rows, axis=0), leaf[0], leaf)

        return jax.tree.map(mean, updates)

    history = experiments.sweep({"seed": range(2)}, **SMALL | {"rule": numpy_mean, "rounds": 2}).history
    assert set(history["seed"]) == {0, 1}
    assert not head_starts


def test_each_program_is_compiled_once_and_a_later_sweep_neither_traces_nor_compiles():
    jax.clear_caches()
    events = []

    def note(event, seconds, fun_name="", **others):
        events.append((event.rpartition("/")[2], fun_name))

    grid, settings = {"attack": ["none", "ipm"]}, SMALL | {"rounds": 2, "momentum": 0.5}
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        experiments.sweep(grid | {"seed": [0, 1]}, **settings)
        first = [name for event, name in events if event == "backend_compile_duration"]
        events.clear()
        experiments.sweep(grid | {"lr": [0.2, 0.3, 0.4]}, **settings | {"momentum": 0.9})
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert [first.count(f"jit({name})") for name in ("advance", "first_model", "draw_block")] == [2, 1, 1]
    assert not [name for event, name in events if name == "one_round" or event != "jaxpr_trace_duration"]


def test_a_job_gives_its_result_or_its_error_and_is_done_once():
    done = []
    begun = [Job(lambda number=number: done.append(number) or 1 / number) for number in range(20)]
    assert [job.result() for job in reversed(begun[1:])] == [1 / number for number in range(19, 0, -1)]
    with pytest.raises(ZeroDivisionError):
        begun[0].result()
    assert sorted(done) == list(range(20))


def test_whoever_waits_for_a_job_does_the_others_and_the_costliest_first(monkeypatch):
    monkeypatch.setattr(jobs, "_spare_cores", threading.Semaphore(1))
    begun, freed, order = threading.Event(), threading.Event(), []
    slow = Job(lambda: (begun.set(), freed.wait(60))[1])
    begun.wait()
    Job(lambda: (order.append("cheap"), freed.set()), cost=1)
    Job(lambda: order.append("costly"), cost=2)
    assert slow.result()
    assert order == ["costly", "cheap"]
