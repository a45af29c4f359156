"""Carries out a comparison. It tunes the defences in a folder apart, and then trains the choices on fresh seeds."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from jaxrobust.experiments.console import caution, say, show
from jaxrobust.experiments.errors import SweepFailed, UserError
from jaxrobust.experiments.hosts import on_writer
from jaxrobust.experiments.judging.design import Defence, Design
from jaxrobust.experiments.judging.publishing import Published
from jaxrobust.experiments.judging.tuning import Tuning
from jaxrobust.experiments.judging.verdict import Entrant, Verdict
from jaxrobust.experiments.presentation.naming import Naming
from jaxrobust.experiments.runner.plan import Plan
from jaxrobust.experiments.runner.sweep import Sweep, compile_ahead
from jaxrobust.experiments.settings import files
from jaxrobust.experiments.settings.config import flag
from jaxrobust.experiments.settings.grid import GridCell
from jaxrobust.experiments.settings.syntax import NONE
from jaxrobust.experiments.store import storage, superseded
from jaxrobust.experiments.store.results import StoredRun, read_run

TUNING_FOLDER = "tuning"
AFTER_THE_SHARDS = "When all shards have ended, the same command without --shard prints the table."

_PROGRAMS_AT_ONCE = 60  # A process keeps only so many.


def why_not_run(refused: Iterable[tuple[str, str]]) -> list[str]:
    """Each reason with the first run that it stopped, since a user's exception does not name their rule."""
    labels: dict[str, list[str]] = {}
    for label, reason in refused:
        labels.setdefault(reason.rstrip("."), []).append(label)
    return [
        f"Not run: {reason} [{first}{f', and {len(rest)} more' if rest else ''}]."
        for reason, (first, *rest) in labels.items()
    ]


class Comparison:
    """A design and the folder that it fills. A shard takes whole defences, so that it waits for no other.

    Attributes:
        failures: What the sweeps have said of runs that did not finish.
    """

    def __init__(
        self, design: Design, folder: Path, shard: slice, width: int | None, retrain_stale: bool
    ) -> None:
        self._design, self._folder, self._is_whole = design, folder, shard.step == 1
        self._width, self._retrain_stale = width, retrain_stale
        self._batch = max(1, _PROGRAMS_AT_ONCE // len(design.attacks))
        self._defences = design.defences[shard]
        self._refused: list[tuple[str, str]] = []
        self.failures: list[str] = []
        self._sweep([], folder, quiet=True)  # It refuses a folder that is not for a sweep, before any tuning.
        _require_validation(design.defences)

    def planned(self) -> list[Sweep]:
        """The trials that may still be needed, and the final runs of the defences whose choice is made."""
        baseline, tunings = self._baseline(trains=False), self._tunings(None)
        if baseline is None or self._is_settled(baseline):
            tunings = self._tunings(self._required(baseline))
            self._tune(tunings, trains=False)
        unsettled = [tuning for tuning in tunings if not self._is_settled(tuning)]
        trials = [cell for one in unsettled for run in one.possible_runs() for cell in self._cells(one, *run)]
        final = self._final_cells([tuning for tuning in tunings if tuning not in unsettled])
        sweeps = []
        if trials:
            say("Tuning needs at most these runs, as it drops a trial that cannot win.")
            sweeps.append(self._sweep(trials, self._folder / TUNING_FOLDER, trains=False))
            later = len(unsettled) * len(self._design.attacks) * len(self._design.seeds)
            say(f"The choices then get {later} final runs.")
        if final:
            say("The final runs of the defences that need no further tuning:")
            sweeps.append(self._sweep(final, self._folder, trains=False))
        return sweeps

    def carry_out(self, publish: Callable[[Path, Verdict], Published]) -> Published | None:
        """Train what is missing, and publish the verdict. A shard has none."""
        design = self._design
        if not self._folder.exists():
            self._compile_ahead()
        baseline = self._baseline(trains=True)
        tunings = self._tunings(self._required(baseline))
        self._in_batches(tunings)
        final = self._sweep(self._final_cells(tunings), self._folder, quiet=not self._is_whole)
        runs = iter(self._train(final, self._folder))
        entrants = [
            Entrant(
                tuning, {attack: list(itertools.islice(runs, len(design.seeds))) for attack in design.attacks}
            )
            for tuning in tunings
        ]
        undefended = []
        if baseline:
            cells = [design.baseline.cell(baseline.chosen, NONE, seed) for seed in design.seeds]
            undefended = [run or self._refuse_baseline() for run in self._trials(cells, trains=True)]
        if not self._is_whole:
            show(AFTER_THE_SHARDS)
        if not (self._is_whole and any(one.ended for one in entrants)):
            return None
        folder, notes = self._folder, why_not_run(self._refused)
        on_writer(superseded.record, folder, [(one.tuning.chosen, one.ended) for one in entrants])
        return on_writer(
            lambda: publish(folder, Verdict(design, entrants, undefended, Naming.of(folder), notes))
        )

    def _compile_ahead(self) -> None:
        """Start on the programs of later waves too, beginning with those of the first wave's attack."""
        pairs = itertools.product(reversed([*self._design.attacks]), self._defences[: self._batch])
        compile_ahead([one.cell(one.trials[0], attack, 0) for attack, one in pairs], self._width)

    def _in_batches(self, tunings: Sequence[Tuning]) -> None:
        """Tune a few defences at a time, and train their choices while their programs are still in memory."""
        for start in range(0, len(tunings), self._batch):
            batch = tunings[start : start + self._batch]
            if names := [one.defence.name or one.defence.rule for one in batch if not self._is_settled(one)]:
                say(f"Tuning {'; '.join(names)} ({start + len(batch)} of {len(tunings)} defences).")
                self._tune(batch, trains=True)
                if len(batch) < len(tunings):
                    with contextlib.suppress(SweepFailed):  # The sweep of all final runs reports it.
                        self._sweep(self._final_cells(batch), self._folder, quiet=True).train()

    def _sweep(
        self, cells: Sequence[GridCell], folder: Path, *, quiet: bool = False, trains: bool = True
    ) -> Sweep:
        whole = slice(0, None, 1)
        return Sweep(cells, folder, whole, self._width, self._retrain_stale, quiet=quiet, will_train=trains)

    def _tunings(self, required: float | None) -> list[Tuning]:
        return [Tuning(defence, list(self._design.attacks), required) for defence in self._defences]

    def _baseline(self, *, trains: bool) -> Tuning | None:
        """Where backdoors are judged, the plain mean without an attack, which shows what score there is to keep."""
        if self._design.keep is None:
            return None
        tuning = Tuning(self._design.baseline, [NONE])
        self._tune([tuning], trains=trains)
        return tuning

    def _is_settled(self, tuning: Tuning) -> bool:
        """A lone trial needs no runs, unless it is the baseline's and sets the mark for the trials of others."""
        rivals = [tuning.defence, *(self._defences if tuning.defence is self._design.baseline else ())]
        return all(len(defence.trials) == 1 for defence in rivals) or not tuning.next_runs()

    def _required(self, baseline: Tuning | None) -> float | None:
        if baseline is None or not baseline.outcomes[0]:
            return None
        outcome = baseline.outcomes[baseline.best][NONE] or self._refuse_baseline()
        # The best trial tends to lie just within the limit, and would then often miss it on the test set.
        return self._design.required(outcome.score, share_of_loss=0.5)

    def _refuse_baseline(self) -> NoReturn:
        reasons = " ".join([*why_not_run(self._refused), *self.failures])
        raise UserError(f"a backdoor is judged beside the plain mean, which could not be trained. {reasons}")

    def _tune(self, tunings: Sequence[Tuning], *, trains: bool) -> None:
        """Each wave has the next runs of every defence. Without training, a defence stops where its runs do."""
        while tunings := [tuning for tuning in tunings if not self._is_settled(tuning)]:
            wave = [(tuning, *run) for tuning in tunings for run in tuning.next_runs()]
            runs = iter(self._trials([cell for one in wave for cell in self._cells(*one)], trains=trains))
            for tuning, trial, attack in wave:
                of_seeds = list(itertools.islice(runs, len(self._design.tuning_seeds)))
                if trains or all(of_seeds):
                    tuning.record(trial, attack, of_seeds)
                else:
                    tunings = [other for other in tunings if other is not tuning]

    def _cells(self, tuning: Tuning, trial: int, attack: str) -> list[GridCell]:
        defence = tuning.defence
        return [defence.cell(defence.trials[trial], attack, seed) for seed in self._design.tuning_seeds]

    def _final_cells(self, tunings: Sequence[Tuning]) -> list[GridCell]:
        return [cell for one in tunings for cell in self._design.final_cells(one.defence, one.chosen)]

    def _trials(self, cells: Sequence[GridCell], *, trains: bool) -> list[StoredRun | None]:
        """Runs that are kept apart from the final ones, and whose test scores are not printed."""
        folder = self._folder / TUNING_FOLDER
        sweep = self._sweep(cells, folder, quiet=True, trains=trains)
        if not trains:
            return on_writer(_read, folder, sweep.plan, sweep.unfinished)
        known = {reason for _, reason in self._refused}
        for note in why_not_run(
            one for one in sweep.plan.impossible + sweep.plan.broken if one[1] not in known
        ):
            caution(note)
        return self._train(sweep, folder)

    def _train(self, sweep: Sweep, folder: Path) -> list[StoredRun | None]:
        self._refused += sweep.plan.impossible + sweep.plan.broken
        try:
            sweep.train()
        except SweepFailed as failure:
            self.failures.append(str(failure))
        return on_writer(_read, folder, sweep.plan, set())


def _require_validation(defences: Sequence[Defence]) -> None:
    configs = (defence.config(trial) for defence in defences for trial in range(1, len(defence.trials)))
    if (config := next(filter(None, configs), None)) and not len(files.dataset_of(config).validation.y):
        raise UserError(
            f"tuning needs validation examples, and there are none; set {flag('validation_fraction')} "
            "above 0, or compare without tuning by --trials 0"
        )


def _read(folder: Path, plan: Plan, unfinished: set[str]) -> list[StoredRun | None]:
    """The run of each cell, or None if it has not ended."""
    paths = {run.id: folder / storage.RUNS_FOLDER / run.folder_name for run in plan.runs}
    begun = {key: read_run(path) for key, path in paths.items() if (path / storage.CONFIG_FILE).exists()}
    ended = {key: run for key, run in begun.items() if run.has_ended and key not in unfinished}
    return [ended.get(key) if key else None for key in plan.ids]
