"""Arranges runs into panels of rule by attack, in whose cells only the seed varies."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.report.labels import describe, reading_order, short_names
from jaxrobust.experiments.settings.cohorts import real_share, usual_attackers
from jaxrobust.experiments.settings.syntax import without_f
from jaxrobust.experiments.store.results import StoredRun, faults

TEST, VALIDATION, BACKDOOR = "test_accuracy", "val_accuracy", "backdoor_accuracy"
HEATMAP_AXES = ("byzantine", "split")

# Left at their defaults, these settings only repeat another.
_ECHOES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "clients_per_round": lambda settings: settings.get("clients"),
    "byzantine_per_round": lambda settings: settings.get("byzantine"),
    "tolerate": usual_attackers,
}

Settings = dict[str, Any]
_Item = TypeVar("_Item")


class Spread(NamedTuple):
    """The mean and the sample deviation over seeds. One seed has no deviation, so that is NaN."""

    mean: float
    std: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        if not values or not all(map(math.isfinite, values)):
            return cls(math.nan, math.nan)
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan)


@dataclass(frozen=True)
class TableCell:
    """Runs that differ in their seed alone. Diverged runs count, and unfinished or damaged ones do not."""

    runs: Sequence[StoredRun] = ()

    @property
    def ended(self) -> list[StoredRun]:
        return [run for run in self.runs if run.has_ended]

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def score(self, metric: str, round_: int | None = None) -> Spread:
        """After this round, by default the last."""
        rows = (
            next(row for row in reversed(run.metrics) if round_ in (None, row["round"])) for run in self.ended
        )
        return Spread.of([row.get(metric, math.nan) for row in rows])

    def has(self, metric: str) -> bool:
        return math.isfinite(self.score(metric).mean)

    def reports(self, metric: str) -> bool:
        """Whether any run has this column, be it NaN."""
        return any(metric in row for run in self.runs for row in run.metrics[:1])

    def best_round(self) -> int:
        """The first with the highest validation accuracy. The test set never picks a result."""
        rounds = common_rounds([run.metrics for run in self.ended])
        return max(rounds, key=lambda round_: self.score(VALIDATION, round_).mean)


def common_rounds(tables: Sequence[Sequence[dict[str, Any]]]) -> list[int]:
    """The rounds that every table has. A run that was given more rounds may have been evaluated at others."""
    rounds = [{row["round"] for row in table} for table in tables]
    return sorted(set.intersection(*rounds)) if rounds else []


@dataclass(frozen=True)
class Panel:
    """Rules by attacks, under the `settings` that tell this panel from the others."""

    settings: Settings
    cells: dict[tuple[str, str], TableCell]

    @property
    def rules(self) -> list[str]:
        return sorted({rule for rule, _ in self.cells}, key=reading_order)

    def attacks(self, metric: str = TEST) -> list[str]:
        """The attacks under which `metric` is measured. Every run measures the test accuracy."""
        measured = {
            attack for (_, attack), cell in self.cells.items() if metric == TEST or cell.reports(metric)
        }
        return sorted(measured, key=reading_order)

    def cell(self, rule: str, attack: str) -> TableCell:
        return self.cells.get((rule, attack), TableCell())

    def worst(self, rule: str, metric: str = TEST) -> TableCell:
        """The rule's cell with the lowest mean accuracy, or with the highest backdoor accuracy."""
        scored = [cell for attack in self.attacks() if (cell := self.cell(rule, attack)).has(metric)]
        sign = -1 if metric == BACKDOOR else 1
        return min(scored, key=lambda cell: sign * cell.score(metric).mean, default=TableCell())

    def attacks_scored(self, rule: str, metric: str = TEST) -> int:
        return sum(self.cell(rule, attack).has(metric) for attack in self.attacks())


@dataclass(frozen=True)
class Arrangement:
    """The panels, and what their labels leave out."""

    panels: list[Panel]
    shared: Settings
    full_names: list[tuple[str, str]]
    notes: list[str]


def arrange(runs: Sequence[StoredRun]) -> Arrangement:
    """A setting that varies makes a panel of each value, unless the rule or the attack fixes it."""
    notes, runs = faults(runs), [run for run in runs if run.config]
    rows = _settings(runs)
    full_names: list[tuple[str, str]] = []
    for stage in ("rule", "attack"):
        names = short_names({row[stage] for row in rows})
        full_names += sorted((short, full) for full, short in names.items() if short != full)
        rows = [row | {stage: names[row[stage]]} for row in rows]
    keys = [key for key in rows[0] if key not in ("rule", "attack", "seed")]
    shared = {key: rows[0][key] for key in keys if len({row[key] for row in rows}) == 1}
    axes = [key for key in keys if key not in shared]
    shares = {share for run in runs if (share := real_share(run.settings))}
    notes += _version_notes(runs) + sorted(shares, key=reading_order)
    for stage in ("rule", "attack"):
        # For example, a backdoor's run defaults to FedAvg, and FLTrust's gets a root set.
        tied = [key for key in axes if key not in HEATMAP_AXES and determines(rows, stage, key)]
        axes = [key for key in axes if key not in tied]
        notes += _tie_notes(rows, stage, tied) if tied else []
    rows = [row | {"rule": row["rule"] + mark} for row, mark in zip(rows, _stale_marks(runs), strict=True)]
    groups = grouped(zip(rows, runs, strict=True), lambda pair: {key: pair[0][key] for key in axes})
    return Arrangement([_panel(settings, pairs) for settings, pairs in groups], shared, full_names, notes)


def grouped(items: Iterable[_Item], by: Callable[[_Item], Settings]) -> list[tuple[Settings, list[_Item]]]:
    """Items with equal settings together, in reading order."""
    groups: dict[tuple[tuple[str, Any], ...], list[_Item]] = {}
    for item in items:
        groups.setdefault(tuple(by(item).items()), []).append(item)
    order = sorted(groups, key=lambda settings: [reading_order(value) for _, value in settings])
    return [(dict(settings), groups[settings]) for settings in order]


def across(panels: Iterable[Panel], keys: Collection[str]) -> list[tuple[Settings, list[Panel]]]:
    """Groups of panels that differ only in `keys`, each with the settings that it shares."""
    return grouped(panels, lambda panel: {k: v for k, v in panel.settings.items() if k not in keys})


def determines(rows: Sequence[Settings], cause: str, effect: str) -> bool:
    return len({(row.get(cause), row.get(effect)) for row in rows}) == len({row.get(cause) for row in rows})


def _settings(runs: Sequence[StoredRun]) -> list[Settings]:
    """Each run's settings under the same keys, with None for those that only repeat another."""
    blank = dict.fromkeys(key for run in runs for key in run.settings)
    echoes = {
        key: None
        for key, source in _ECHOES.items()
        if all(run.settings.get(key) == source(run.settings) for run in runs)
    }
    rows = []
    for settings in (run.settings for run in runs):
        f = settings.get("tolerate")
        rules = {key: without_f(settings[key], f) for key in ("rule", "state_rule") if key in settings}
        rows.append(blank | settings | echoes | rules)
    return rows


def _stale_marks(runs: Sequence[StoredRun]) -> list[str]:
    """Stale runs get a rule's name of their own, so every table and plot marks them and none averages them in."""
    ages = [tuple(sorted(run.stale.items())) for run in runs]
    numbers = {age: number for number, age in enumerate(sorted(set(filter(None, ages))), 1)}
    marks = {age: f" (stale {number})" if len(numbers) > 1 else " (stale)" for age, number in numbers.items()}
    return [marks.get(age, "") for age in ages]


def _version_notes(runs: Sequence[StoredRun]) -> list[str]:
    names = Counter(name for name, _ in {pair for run in runs for pair in run.versions.items()})
    mixed = sorted(name for name, count in names.items() if count > 1)
    return [f"The runs used different versions of {', '.join(mixed)}."] if mixed else []


def _tie_notes(rows: Sequence[Settings], stage: str, tied: Sequence[str]) -> list[str]:
    notes = []
    for settings, members in grouped(rows, lambda row: {key: row[key] for key in tied}):
        names = "; ".join(sorted({row[stage] for row in members}, key=reading_order))
        notes.append(f"Run with {describe(settings) or 'the default ' + ', '.join(tied)}: {names}.")
    return notes


def _panel(settings: Settings, pairs: Sequence[tuple[Settings, StoredRun]]) -> Panel:
    cells: dict[tuple[str, str], dict[int, StoredRun]] = {}
    for row, run in pairs:
        twin = cells.setdefault((row["rule"], row["attack"]), {}).setdefault(row["seed"], run)
        if twin is not run:
            raise UserError(
                f"{twin.folder} and {run.folder} have the same settings and seed, so one is a copy or "
                "used another version of the data file; move one of them away"
            )
    return Panel(settings, {place: TableCell(list(by_seed.values())) for place, by_seed in cells.items()})
