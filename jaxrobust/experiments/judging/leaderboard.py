"""The leaderboard: a comparison of every rule, whose settings, attacks and ranges come from a preset."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrobust.experiments.console import say
from jaxrobust.experiments.errors import UserError, same_word
from jaxrobust.experiments.judging.comparison import TUNING_FOLDER
from jaxrobust.experiments.judging.design import Design, read_design
from jaxrobust.experiments.judging.presets import PRESETS, around
from jaxrobust.experiments.judging.publishing import (
    Published,
    publish_verdict,
    ranking_table,
    standing_records,
)
from jaxrobust.experiments.judging.ranges import Ranges, read_ranges
from jaxrobust.experiments.judging.verdict import Standing, Verdict
from jaxrobust.experiments.presentation.naming import Phrase
from jaxrobust.experiments.presentation.panels import Spread
from jaxrobust.experiments.presentation.tables import MISSING, Entry, spread_columns
from jaxrobust.experiments.settings import grid
from jaxrobust.experiments.settings.grid import GridCell
from jaxrobust.experiments.settings.syntax import NONE, choose
from jaxrobust.experiments.store import corrections, storage
from jaxrobust.experiments.store.results import read_run
from jaxrobust.experiments.store.tally import FPR, RECALL

FILE_KEYS = ("grid", "tune", "trials", "seeds", "tuning_seeds")

_RADIUS = "rule.radius"
_FIRST_TUNED_RELEASE = (0, 3)


def leaderboard_design(
    preset: str, settings: Mapping[str, Any], rules: Sequence[str], attacks: Sequence[str], *, only: bool
) -> Design:
    """The preset's comparison.

    The user's rules and attacks join the preset's or, with `only`, replace them. The user's `settings` override
    the preset's, and are not tuned.
    """
    chosen = PRESETS[choose(preset, PRESETS, "preset")]
    for name, remedy in {"grid": "start that file with jaxrobust sweep", "seed": "set --seeds"}.items():
        if name in settings:
            raise UserError(f"this command makes its own {name}s; remove {name}, or {remedy}")
    own = [*listed(settings, "rule"), *rules]
    against = [*listed(settings, "attack"), *attacks]
    if only and not (own or against):
        raise UserError("--only keeps the rules or attacks that you name; add --rule or --attack")
    flags = {name: value for name, value in settings.items() if name not in ("rule", "attack", "tune")}
    if not same_word(str(settings.get("topology") or NONE), NONE):
        if not (only and own):
            raise UserError(
                "the preset's rules and their radii are for a server; on a graph, name the rules to rank, as in "
                "--only --rule ios --rule bridge"
            )
        flags = {"root_size": None} | flags  # A graph has no server to keep examples.
    # A preset's rule goes by its name in the table, which lacks what is tuned. So a typed radius makes another rule.
    known = {
        grid.without_arguments("rule", rule, entry.get("tune", ())): {"rule": rule, **entry}
        for rule, entry in chosen.rules.items()
    }
    # The user's rules go first, so that a fault in one shows at once.
    entrants = dict.fromkeys(own if only and own else [*own, *known])
    ranges = read_ranges(settings.get("tune", {}))
    table = chosen.settings | {
        "defence": [_with_ranges(known.get(rule, {"rule": rule}), ranges) for rule in entrants],
        "attacks": [NONE, *against] if only and against else [*chosen.attacks, *against],
        **{"tune": chosen.tune | ranges, "trials": chosen.trials, "tuning_seeds": 1, "seeds": chosen.seeds},
    }
    design = read_design(table, flags)
    distinct = {defence.full_rule: defence for defence in reversed(design.defences)}
    defences = [defence for defence in design.defences if distinct[defence.full_rule] is defence]
    return dataclasses.replace(design, defences=defences, keep=chosen.keep if design.backdoors else None)


def _with_ranges(entry: dict[str, Any], users: Ranges) -> dict[str, Any]:
    """A rule's table. A radius that the rule leaves at its default is tuned around that, and a typed one is kept."""
    ranges = entry.get("tune", {})
    if isinstance(entry["rule"], str) and not grid.is_typed(_RADIUS, entry):
        radius = grid.parameter_of(_RADIUS, entry)
        if radius and type(radius.default) in (int, float) and 0 < radius.default < math.inf:
            ranges = {_RADIUS: around(radius.default)} | ranges
    return entry | {"tune": {key: one for key, one in ranges.items() if key not in users}}


def leaderboard_cells(
    preset: str,
    settings: Mapping[str, Any],
    rules: Sequence[str],
    attacks: Sequence[str],
    *,
    only: bool,
    seeds: int | None,
) -> list[GridCell]:
    """The settings of every run, without tuning."""
    design = leaderboard_design(preset, {**settings, "trials": 0, "seeds": seeds}, rules, attacks, only=only)
    return [cell for defence in design.defences for cell in design.final_cells(defence, {})]


def listed(settings: Mapping[str, Any], name: str) -> list[Any]:
    value = settings.get(name, [])
    return value if isinstance(value, list) else [value]


def stored_trials(folder: Path | None) -> int | None:
    """The trials that a folder implies. One that a release without tuning filled is not trained again unasked."""
    if folder is None or (folder / TUNING_FOLDER).exists():
        return None
    configs = (read_run(path).config for path in storage.run_folders(folder))
    if not any(corrections.release_of(config) < _FIRST_TUNED_RELEASE for config in configs):
        return None
    say(
        f"{folder} holds a leaderboard without tuning, so this one has none; to tune, give --trials or a new --out."
    )
    return 0


def _costs(line: Standing) -> dict[str, float]:
    """Whom the rule rejects, over the attacks, and how long its round takes without one."""

    def over_attacks(metric: str) -> float:
        means = [cell.spread(metric).mean for attack, cell in line.cells.items() if attack != NONE]
        return Spread.of([mean for mean in means if not math.isnan(mean)]).mean

    seconds = [run.metrics[-1]["train_seconds"] / run.config["rounds"] for run in line.cells[NONE].runs]
    return {
        RECALL: over_attacks(RECALL),
        FPR: over_attacks(FPR),
        "round_seconds": statistics.median(seconds) if seconds else math.nan,
    }


def publish_leaderboard(folder: Path, verdict: Verdict) -> Published:
    """Writes leaderboard.md, .tex and .csv, and the details of a comparison. A rule without any run has no row."""
    verdict.standings = lines = [
        line for line in verdict.standings if any(one.runs for one in line.cells.values())
    ]
    costs = list(map(_costs, lines))
    unattacked = [line.cells[NONE].spread(verdict.test.column) for line in lines]

    def column(name: str, factor: float, form: str) -> list[Entry]:
        return [
            Entry(MISSING if math.isnan(one[name]) else format(factor * one[name], form)) for one in costs
        ]

    further = {
        "no attack": [Entry.of(verdict.test, spread) for spread in unattacked],
        "recall": column(RECALL, 100, ".0f"),
        "FPR": column(FPR, 100, ".0f"),
        Phrase("ms a round", "Time (ms)"): column("round_seconds", 1000, ".3g"),
    }
    note = (
        "Recall and FPR are the percentages of attackers and of honest clients that a rule rejects, averaged over "
        "the attacks. The time is that of a whole round without an attack."
    )
    records = [
        {"rank": line.rank, "rule": line.name, "score": record["score"], "worst_attack": line.worst_attack}
        | spread_columns({"worst_case": line.worst_cell.spread(verdict.measure.column), "no_attack": spread})
        | {name: None if math.isnan(value) else value for name, value in cost.items()}
        | {key: value for key, value in record.items() if key != "rule"}
        for line, spread, cost, record in zip(
            lines, unattacked, costs, standing_records(verdict), strict=True
        )
    ]
    table = ranking_table(verdict, "Leaderboard", further, [note])
    return publish_verdict(folder, "leaderboard", verdict, table, records)
