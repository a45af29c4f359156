"""Arranges runs along a numeric setting, `x`, so that each rule and attack makes one line, and tabulates those lines.

With the number of attackers as `x`, such a line is the rule's breakdown curve.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from jaxrobust.experiments.errors import UserError, same_word
from jaxrobust.experiments.presentation import tables
from jaxrobust.experiments.presentation.naming import Naming, advice, reading_order
from jaxrobust.experiments.presentation.panels import (
    Arrangement,
    Measure,
    Panel,
    Settings,
    arranged,
    determines,
    settings_of,
)
from jaxrobust.experiments.presentation.tables import WORST_CASE, Table
from jaxrobust.experiments.settings import cohorts
from jaxrobust.experiments.settings.config import SETTINGS
from jaxrobust.experiments.settings.listing import KINDS
from jaxrobust.experiments.settings.syntax import (
    NONE,
    StageText,
    format_value,
    map_stages,
    read_value,
    stages_in,
    without_rounds,
)
from jaxrobust.experiments.store.results import StoredRun
from jaxrobust.federated.sampling import attackers_in_proportion

_Point = tuple[Settings, StoredRun]

_OF_THE_ATTACKERS = (
    "attack",
    "attack_rounds",
    "attack_probability",
    "knowledge",
    "attacker_data",
    "idle_attackers",
)


def along(runs: Sequence[StoredRun], x: str, naming: Naming | None = None) -> Arrangement:
    """Like `arrange`, but a rule or an attack has one label at every value of `x`. A run may be in several lines."""
    known = [run for run in runs if run.config]
    if (spelt := _spelt(str(x))) is None:
        raise _no_axis(x, known)
    x = spelt
    points = [(_with_x(row, run, x), run) for row, run in zip(settings_of(known), known, strict=True)]
    if len({row[x] for row, _ in points} - {None}) < 2:
        raise _no_axis(x, known)
    points, notes = _at_every_x(_with_following_f(points, x), x)
    points, ties = _without_ties(points, x)
    # Runs that differ only in what a line leaves out, as an f that the rule lacks, are the same experiment.
    distinct = {(*row.items(), *run.stale.items()): (row, run) for row, run in _with_clean_starts(points, x)}
    layout = arranged(list(distinct.values()), runs, naming, x)
    layout.notes[:0] = [*notes, *ties]
    return layout


def _spelt(x: str) -> str | None:
    """The canonical spelling, or None if it names no setting or argument that a line could follow."""
    typed, dot, argument = x.strip().removeprefix("--").partition(".")
    settings = KINDS if dot else (one for one in SETTINGS if one != "seed")
    return next((setting + dot + argument for setting in settings if same_word(setting, typed)), None)


def _no_axis(x: str, runs: Sequence[StoredRun]) -> UserError:
    options = " or ".join(_varying(runs))
    remedy = f"give --x {options}" if options else "sweep over it, as with byzantine = [0, 2, 4] under [grid]"
    return UserError(f"{x!r} is no setting that has two numbers among these runs; {remedy}")


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _varying(runs: Sequence[StoredRun]) -> list[str]:
    """The settings and the stages' arguments that could be `x`."""
    values: dict[str, set[float | None]] = {}
    for row in settings_of(runs):
        for setting, value in row.items():
            values.setdefault(setting, set()).add(_number(value))
            for stage in stages_in(value) if value and setting in KINDS.keys() - {"topology"} else ():
                for name, text in stage.arguments.items():
                    values.setdefault(f"{setting}.{name}", set()).add(_number(read_value(text)))
    return [key for key, found in values.items() if key != "seed" and len(found - {None}) > 1]


def _with_x(row: Settings, run: StoredRun, x: str) -> Settings:
    """The run's row with its number for `x`, or None. An argument of a stage is taken out of that stage's text."""
    row = row | {"rule": run.settings["rule"], "eval_every": None}
    if x == "rounds":
        row |= {key: without_rounds(row[key], row[x]) for key in ("rule", "attack", "schedule") if row[key]}
    if "." not in x:
        return row | {x: _number(run.settings.get(x))}
    (setting, *named, argument), found = x.split("."), dict[str, float]()
    places = itertools.count(1)

    def without_x(stage: StageText) -> StageText:
        names = (str(next(places)), stage.name, stage.name.rpartition(".")[2])
        for name, text in stage.arguments.items():
            is_meant = same_word(name, argument) and (
                not named or any(same_word(".".join(named), one) for one in names)
            )
            if is_meant and (value := _number(read_value(text))) is not None:
                found[f"{setting}.{names[2]}.{name}"] = value
                return StageText(
                    stage.name, {key: one for key, one in stage.arguments.items() if key != name}
                )
        return stage

    text = row[setting] and map_stages(row[setting], without_x)
    if len(set(found.values())) > 1:
        raise UserError(f"several stages of {row[setting]} have {argument}; give --x {' or '.join(found)}")
    return row | {setting: text, x: next(iter(found.values()), None)}


def _with_following_f(points: Sequence[_Point], x: str) -> list[_Point]:
    """Each rule without any `f` that follows the attackers. Where a fixed `f` equals that, the run is in both lines."""
    spellings = [
        _spellings(row["rule"], f)[: 1 if row["node_f"] == "own" else None]  # A node's own f is never fixed.
        for (row, _), f in zip(points, _followed(points, x), strict=True)
    ]
    uses, lines = Counter(itertools.chain(*spellings)), set[str]()
    for own in sorted(spellings, key=len):
        if lines.isdisjoint(own):
            lines.add(max(own, key=uses.__getitem__))
    return [
        (row | {"rule": rule}, run)
        for (row, run), own in zip(points, spellings, strict=True)
        for rule in own
        if rule in lines
    ]


def _followed(points: Sequence[_Point], x: str) -> Iterator[int | None]:
    """For each run, the `f` that a stage has if it follows the attackers or `x`."""
    rows = [run.settings | {x: row[x]} for row, run in points]
    moves_with_x = len({row["tolerate"] for row in rows}) > 1 and determines(rows, x, "tolerate")
    any_own = any(row["node_f"] == "own" for row in rows)
    for row in rows:
        if any_own:  # On a graph, a stage's own f makes all nodes use the same.
            yield None if row["node_f"] == "same" else row["tolerate"]
        else:
            yield row["tolerate"] if moves_with_x else cohorts.usual_attackers(row)


def _spellings(rule: str, f: int | None) -> list[str]:
    """The chain with each choice of its stages' `f` left out, beginning with all of them.

    >>> _spellings("nnm:f=2,cge:f=2,krum:f=1", 2)[:3]
    ['nnm,cge,krum:f=1', 'nnm,cge:f=2,krum:f=1', 'nnm:f=2,cge,krum:f=1']
    """
    first, *others = re.split(rf":f={f}(?=[:,)]|$)", rule)
    return [
        first + "".join(pieces) for pieces in itertools.product(*((one, f":f={f}{one}") for one in others))
    ]


def _at_every_x(points: Sequence[_Point], x: str) -> tuple[list[_Point], list[str]]:
    """A rule or an attack that lacks the argument `x` is a flat line. Any other run without a number is left out."""
    placed, stage = [(row, run) for row, run in points if row[x] is not None], x.partition(".")[0]
    if not (others := [(row, run) for row, run in points if row[x] is None]):
        return placed, []
    if stage not in ("rule", "attack"):
        return placed, [advice(f"The runs that have no number for {x} are left out.")]
    values = {row[x] for row, _ in placed}
    flat = [(row | {x: value}, run) for row, run in others for value in values]
    return placed + flat, [f"Any {stage} that has no number for {x} has the same figures at every value."]


def _without_ties(points: Sequence[_Point], x: str) -> tuple[list[_Point], list[str]]:
    """The rows without the settings that follow from `x` or show in the rule's name, and a note on the former."""
    rows = sorted((row for row, _ in points), key=lambda row: row[x])
    tied = [
        key
        for key in rows[0].keys() - {x, "rule", "attack", "seed"}
        if len({row[key] for row in rows}) > 1 and determines(rows, x, key)
    ]
    notes = [
        f"As {x} rises, {key} is {', '.join(format_value(one) for one in {row[x]: row[key] for row in rows}.values())}."
        for key in sorted(tied)
    ]
    blank = dict.fromkeys({*tied, "tolerate", *["byzantine_per_round"] * _are_in_proportion(points)} - {x})
    return [(row | blank, run) for row, run in points], notes


def _are_in_proportion(points: Iterable[_Point]) -> bool:
    return all(
        one["byzantine_per_round"]
        == attackers_in_proportion(one["byzantine"], one["clients_per_round"], one["clients"])
        for one in (run.settings for _, run in points)
    )


def _with_clean_starts(points: Sequence[_Point], x: str) -> Iterator[_Point]:
    """A run without attackers has no attack, and so begins the line of every attack that is otherwise like it."""

    def alike(row: Settings) -> tuple[Any, ...]:
        return tuple(value for key, value in row.items() if key not in (x, "seed", *_OF_THE_ATTACKERS))

    def is_start(row: Settings) -> bool:
        return bool(x in ("byzantine", "byzantine_per_round") and row[x] == 0 and row["attack"] == NONE)

    threats: dict[tuple[Any, ...], dict[Any, Settings]] = {}
    for row in (row for row, _ in points if not is_start(row)):
        threat = {key: row[key] for key in _OF_THE_ATTACKERS}
        threats.setdefault(alike(row), {})[*threat.values()] = threat
    for row, run in points:
        found = threats.get(alike(row), {}).values() if is_start(row) else ()
        yield from ((row | threat, run) for threat in found or [{}])


def lines_of(panels: Sequence[Panel], measure: Measure) -> tuple[list[str], list[str]]:
    """The rules of panels that differ only in `x`, and the attacks under which they have the measure."""

    def ordered(names: Iterable[Collection[str]]) -> list[str]:
        return sorted(set().union(*names), key=reading_order)

    return ordered(panel.rules for panel in panels), ordered(
        panel.attacks(measure.column) for panel in panels
    )


def line_table(layout: Arrangement, settings: Settings, panels: Sequence[Panel], measure: Measure) -> Table:
    """A row for each rule under each attack, and a column for each panel."""
    x, seeds = str(layout.x), max(panel.seeds for panel in panels)
    rules, attacks = lines_of(panels, measure)
    figures = {
        (rule, attack): [tables.final_entry(panel.cell(rule, attack), measure, seeds) for panel in panels]
        for attack in attacks
        for rule in rules
    }
    notes = [
        f"The figures are taken after the last round{tables.over_seeds(seeds)}.",
        *tables.direction(measure),
    ]
    if len(attacks) > 1:
        notes.append("The worst case is the worst mean over the attacks.")
        for rule in rules:
            figures[rule, WORST_CASE] = [
                tables.worst_entry(one, rule, measure, attacks, seeds) for one in panels
            ]
    if x.startswith("byzantine"):
        notes.append(
            "A rule that takes an f follows the number of attackers, unless its name gives a fixed one."
        )
    header: list[str] = [layout.naming.listed({x: panel.settings[x]}) for panel in panels]
    group = Panel(settings, {}, panels[0].score)
    return tables.table_by_pair(layout, group, f"{measure.title} by {x}", header, figures, notes)
