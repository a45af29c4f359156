"""A grid of runs in one folder: train what is missing, and keep results.csv up to date."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrobust.experiments import storage
from jaxrobust.experiments.config import SETTINGS
from jaxrobust.experiments.console import describe, progress_bar, say
from jaxrobust.experiments.devices import announce_devices
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.failures import explain
from jaxrobust.experiments.hosts import on_writer
from jaxrobust.experiments.journal import FolderInUse, Journal, locked
from jaxrobust.experiments.plan import Group, Plan, Run
from jaxrobust.experiments.provenance import warn_of_edits
from jaxrobust.experiments.simulation import Simulation
from jaxrobust.experiments.training import Trainer


def find_unfinished(plan: Plan, out: Path | None) -> set[str]:
    """The ids of the runs left to do. Refuses a folder in which a sweep would overwrite something."""
    if out is None:
        return {run.id for run in plan.runs}
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a folder")
    if (out / storage.CONFIG_FILE).exists():
        raise UserError(f"{out} holds a single run's {storage.CONFIG_FILE}; choose another --out")
    if (out / storage.RESULTS_FILE).exists() and not storage.run_folders(out):
        raise UserError(f"{out} holds a {storage.RESULTS_FILE} that is not a sweep's; choose another --out")
    journals = [_journal(run, out) for run in plan.runs]
    unfinished = {journal.run_id for journal in journals if journal.final_metrics() is None}
    warn_of_edits((journal.folder, journal.config) for journal in journals)
    return unfinished


def announce(plan: Plan, unfinished: set[str]) -> None:
    """Say which cells cannot run and why, and how much there is to do."""
    for verdict, cells in (("Impossible", plan.impossible), ("Failed", plan.broken)):
        for label, reason in cells:
            say(f"{verdict}: {label}: {reason}")
    for remark, (first, *others) in plan.cautions.items():
        cells_named = first + (f" and {len(others)} more" if others else "")
        say(f"{remark} ({cells_named})" if first else remark)
    runs, left = len(plan.runs), len(unfinished)
    compilations = _count(len(_groups_left(plan, unfinished)), "compilation")
    impossible = _count(len(plan.impossible), "impossible cell")
    say(f"{_count(runs, 'run')}: {runs - left} finished, {left} to do in {compilations}. {impossible}.")
    if not runs and plan.is_whole:
        raise UserError("no cell can run; mend the settings named above")


class Sweep:
    """A plan and the folder that it fills."""

    def __init__(self, plan: Plan, out: Path, unfinished: set[str]) -> None:
        self._plan, self._out, self._unfinished = plan, out, unfinished
        self._failures = list(plan.broken)
        self._results: dict[Path, dict[str, Any]] = {}

    def train(self) -> None:
        """Train every unfinished run. One that fails is reported at the end and stops no other."""
        rounds = sum(run.config.rounds for run in self._plan.runs if run.id in self._unfinished)
        if rounds:
            announce_devices()
        with progress_bar(rounds) as on_rounds:
            for group in _groups_left(self._plan, self._unfinished):
                trainer = Trainer(group.lanes, on_rounds)
                for batch in group.batches:
                    self._train_batch(trainer, batch)
        on_writer(self._write_results)
        if self._failures:
            labels: dict[str, list[str]] = {}
            for label, reason in self._failures:
                labels.setdefault(reason, []).append(label)
            reasons = "".join(f"\n  {'; '.join(alike)}: {reason}" for reason, alike in labels.items())
            raise UserError(
                f"{_count(len(self._failures), 'run')} did not finish. The other results are kept, "
                f"and the same command tries these again:{reasons}"
            )

    def _train_batch(self, trainer: Trainer, batch: Sequence[Run]) -> None:
        with contextlib.ExitStack() as held:
            claims = {
                lane: self._claim(run, held) for lane, run in enumerate(batch) if run.id in self._unfinished
            }
            journals = {lane: journal for lane, journal in claims.items() if journal}
            if not journals:
                return
            try:
                trainer.train([Simulation(run.config) for run in batch], journals)
            except OSError:
                raise  # A full disk would fail every later run too.
            except Exception as error:
                for lane in journals:
                    say(f"Failed: {batch[lane].label}")
                    self._failures.append((batch[lane].label, explain(error)))
                return
        on_writer(self._write_results)
        for lane, journal in journals.items():
            if metrics := on_writer(journal.final_metrics):
                say(f"{batch[lane].label}  {describe(metrics)}")

    def _claim(self, run: Run, held: contextlib.ExitStack) -> Journal | None:
        journal = _journal(run, self._out)
        try:
            return journal if on_writer(journal.claim, held) else None
        except FolderInUse as error:
            self._failures.append((run.label, str(error)))
            return None

    def _write_results(self) -> None:
        """One row for each finished run in the folder, other shards' and earlier grids' included."""
        if not self._out.exists():
            return
        with locked(self._out, wait=True):
            for folder in set(storage.run_folders(self._out)) - self._results.keys():
                if metrics := storage.final_metrics(folder):
                    config = storage.read_config(folder)
                    self._results[folder] = {key: config.get(key) for key in ("run_id", *SETTINGS)} | metrics
            place = {identity: index for index, identity in enumerate(self._plan.order)}
            order = sorted(self._results, key=lambda folder: (place.get(folder.name, len(place)), folder))
            if order:
                storage.write_csv(self._out / storage.RESULTS_FILE, map(self._results.__getitem__, order))


def _journal(run: Run, out: Path) -> Journal:
    return Journal(out / storage.RUNS_FOLDER / run.id, run.config, run.id, keep_final_state=False)


def _groups_left(plan: Plan, unfinished: set[str]) -> list[Group]:
    return [group for group in plan.groups if any(run.id in unfinished for run in group.runs)]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
