"""Finds a defence's best trial by its worst validation score, and asks only for the runs that could change the choice.

A trial's worst score can only fall with each further attack. So a trial is judged as if every attack that it has not
met were harmless, and the choice is made once the best trial by that measure has met them all.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.features.backdoors import VALIDATION_ACCURACY
from jaxrobust.experiments.judging.design import Defence
from jaxrobust.experiments.judging.ranges import Trial, on_the_edge
from jaxrobust.experiments.presentation.intervals import merit
from jaxrobust.experiments.settings.resolution import backdoor_stage
from jaxrobust.experiments.store.results import StoredRun


class Outcome(NamedTuple):
    """A trial's mean validation scores under one attack, with signs that make higher better for the defence."""

    backdoor: float
    score: float


_HARMLESS = Outcome(math.inf, math.inf)


class Tuning:
    """The trials of one defence so far.

    Attributes:
        defence: The defence.
        required: If the backdoors are what counts, the signed score that a trial must keep under every attack.
        outcomes: For each trial, its outcome under each attack that it has met, or None if that could not be run.
        runs: The runs on which those rest.
    """

    def __init__(self, defence: Defence, attacks: Sequence[str], required: float | None = None) -> None:
        self.defence, self._attacks, self.required = defence, attacks, required
        self.outcomes: list[dict[str, Outcome | None]] = [{} for _ in defence.trials]
        self.runs: list[StoredRun] = []

    @property
    def best(self) -> int:
        return max(range(len(self.outcomes)), key=self._merit)

    @property
    def chosen(self) -> Trial:
        return self.defence.trials[self.best]

    @property
    def edges(self) -> list[str]:
        """The keys in which a value beyond those tried may be better than the chosen one."""
        return on_the_edge([self.defence.trials[trial] for trial in self._ranking()])

    def next_runs(self) -> list[tuple[int, str]]:
        """The trials to run next, each with an attack. There are none once the choice is made."""
        if not self.outcomes[0]:  # Lists of attacks tend to end with the strongest.
            return [(trial, self._attacks[-1]) for trial in range(len(self.outcomes))]
        if not (contenders := self._contenders()):
            return []
        leader, *others = contenders
        wanted = [(leader, attack) for attack in self._lacking(leader)]
        if (champion := self._champion()) is None:
            return wanted
        # What did the best complete trial most harm is the likeliest to rule another out.
        harm = {
            attack: one or Outcome(-math.inf, -math.inf) for attack, one in self.outcomes[champion].items()
        }
        return wanted + [(trial, min(self._lacking(trial), key=harm.__getitem__)) for trial in others]

    def possible_runs(self) -> list[tuple[int, str]]:
        """All that the choice may still need."""
        return [(trial, attack) for trial in self._contenders() for attack in self._lacking(trial)]

    def record(self, trial: int, attack: str, runs: Sequence[StoredRun | None]) -> None:
        """Take the runs of every seed, with None for one that could not be run."""
        ended = [run for run in runs if run]
        self.outcomes[trial][attack] = self._outcome(ended) if len(ended) == len(runs) else None
        self.runs += ended

    def _outcome(self, runs: Sequence[StoredRun]) -> Outcome:
        score, attack = runs[0].score, runs[0].config["attack"]
        signed = merit((run.metrics[-1][score.validation] for run in runs), score.higher_is_better)
        if self.required is None or not backdoor_stage(attack):
            return Outcome(math.inf, statistics.mean(signed))
        backdoor = statistics.mean(run.metrics[-1].get(VALIDATION_ACCURACY, math.nan) for run in runs)
        if math.isnan(backdoor):
            raise UserError(
                f"{attack} has no backdoor accuracy on the validation examples, so nothing can be tuned against it; "
                "raise --validation-fraction, leave that attack out, or compare without tuning by --trials 0"
            )
        return Outcome(-backdoor, statistics.mean(signed))

    def _lacking(self, trial: int) -> list[str]:
        return [attack for attack in self._attacks if attack not in self.outcomes[trial]]

    def _champion(self) -> int | None:
        """The best of the trials that have met every attack."""
        complete = (trial for trial in range(len(self.outcomes)) if not self._lacking(trial))
        return max(complete, key=self._merit, default=None)

    def _ranking(self) -> list[int]:
        return sorted(range(len(self.outcomes)), key=self._merit, reverse=True)

    def _contenders(self) -> list[int]:
        """The trials that may still beat the champion, the most promising first."""
        ranked, champion = self._ranking(), self._champion()
        return ranked if champion is None else ranked[: ranked.index(champion)]

    def _merit(self, trial: int) -> tuple[Any, ...]:
        """No trial gains by an attack that it cannot be run under. Of equal trials, the first wins."""
        met = [self.outcomes[trial].get(attack, _HARMLESS) for attack in self._attacks]
        ran = [outcome for outcome in met if outcome is not None]
        scores, backdoors = merit(one.score for one in ran), merit(one.backdoor for one in ran)
        kept = () if self.required is None else min([self.required, *scores])
        return len(ran), kept, backdoors, scores, -trial

    def records(self) -> list[dict[str, Any]]:
        """A row for each trial, with its worst validation figures under the attacks that it has met."""
        sign, best = 1 if not self.runs or self.runs[0].score.higher_is_better else -1, self.best

        def record(trial: int) -> dict[str, Any]:
            ran = [outcome for outcome in self.outcomes[trial].values() if outcome is not None]
            status = "chosen" if trial == best else "dropped" if self._lacking(trial) else "complete"
            backdoors = [-one.backdoor for one in ran if math.isfinite(one.backdoor)]
            return {
                "trial": trial + 1,
                **self.defence.trials[trial],
                "status": status if trial == best or len(ran) == len(self.outcomes[trial]) else "failed",
                "attacks": len(ran),
                "worst_validation": sign * min(one.score for one in ran) if ran else None,
            } | ({} if self.required is None else {"worst_backdoor": max(backdoors, default=None)})

        return [record(trial) for trial in range(len(self.outcomes)) if self.outcomes[trial]]
