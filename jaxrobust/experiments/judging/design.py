"""The design of a comparison, as its file gives it: the defences with their trials, the attacks and the seeds."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrobust.experiments.errors import UserError, same_word
from jaxrobust.experiments.failures import Impossible
from jaxrobust.experiments.judging.ranges import Ranges, Trial, draw_trials, fitted, read_ranges, unquoted
from jaxrobust.experiments.settings import grid, objects
from jaxrobust.experiments.settings.config import RunConfig, make_config
from jaxrobust.experiments.settings.grid import GridCell
from jaxrobust.experiments.settings.resolution import backdoor_stage, resolve
from jaxrobust.experiments.settings.syntax import NONE, without_f

KEYS = ("defence", "attacks", "tune", "trials", "seeds", "tuning_seeds", "keep")

_DEFAULTS = {"trials": 16, "seeds": 8, "tuning_seeds": 2}
_USUAL_KEEP = 0.95
_FIRST_TUNING_SEED = 1_000_000  # The final seeds count from 0, and never get here.

# These make the threat or the score, so they are the same for every defence. Each stands for all that begin with it.
_NOT_THE_DEFENDERS = (
    *("attack", "byzantine", "knowledge", "idle_attackers", "dropout", "split", "client_column"),
    *("dataset", "data_dir", "validation_fraction", "test_", "target", "task", "metric"),
    *("tokens", "sequence_length", "vocabulary_size"),
)
_NO_SETTINGS = {
    "attack": 'list the attacks, as in attacks = ["none", "ipm:epsilon=1"]',
    "rule": "make each rule a defence, as by a [[defence]] table",
    "seed": "set the number of seeds, as in seeds = 8",
}


class Defence(NamedTuple):
    """A rule with its settings.

    Attributes:
        name: What the user calls it, if anything.
        settings: All the settings that its runs share.
        own: Those that its own table gives, but for the rule.
        trials: The tuned values of each trial. There is at least one, which is empty if nothing is tuned.
    """

    name: str | None
    settings: dict[str, Any]
    own: dict[str, Any]
    trials: list[Trial]

    @property
    def rule(self) -> str:
        """The rule as it was typed, without the arguments that are tuned."""
        return grid.without_arguments("rule", str(self.settings["rule"]), self.trials[0])

    @property
    def full_rule(self) -> str:
        """The same in its canonical spelling."""
        if (config := self.config()) is None:
            return self.rule
        return grid.without_arguments("rule", without_f(config.rule, config.tolerate), self.trials[0])

    def cell(self, trial: Trial, attack: str, seed: int) -> GridCell:
        point = {"rule": self.rule, **self.own, **trial, "attack": attack, "seed": seed}
        return grid.make_cell(point, self.settings | trial | {"attack": attack, "seed": seed})

    def config(self, trial: int = 0, attack: str = NONE) -> RunConfig | None:
        """A trial's resolved settings, or None if they conflict. One that cannot be read raises."""
        label, settings = self.cell(self.trials[trial], attack, 0)
        try:
            return resolve(make_config(settings), attack_needs_attackers=False)
        except Impossible:
            return None
        except UserError as error:
            message = str(error).replace("[grid]", "[tune]").replace("a sweep's ", "")
            raise UserError(f"{message} (in {label.removesuffix(' seed=0')})") from None


@dataclasses.dataclass(frozen=True)
class Design:
    """A comparison that has been checked.

    Attributes:
        defences: The defences, in the order in which they were given.
        attacks: Each attack as it was typed, with its canonical spelling.
        seeds: The seeds of the final runs.
        tuning_seeds: Those of the trials.
        keep: If the backdoors' accuracy is what counts, the share of the baseline's score that a defence must keep.
        baseline: The plain mean, with the shared settings and trials.
    """

    defences: Sequence[Defence]
    attacks: Mapping[str, str]
    seeds: range
    tuning_seeds: range
    keep: float | None
    baseline: Defence

    @property
    def backdoors(self) -> list[str]:
        return [attack for attack, full in self.attacks.items() if backdoor_stage(full)]

    def required(self, undefended: float, share_of_loss: float = 1) -> float:
        """The score that a defence must keep, given the baseline's. Both have the sign that makes higher better."""
        return (
            math.nan if self.keep is None else undefended - share_of_loss * (1 - self.keep) * abs(undefended)
        )

    def final_cells(self, defence: Defence, trial: Trial) -> list[GridCell]:
        return [defence.cell(trial, attack, seed) for attack in self.attacks for seed in self.seeds]


def read_design(table: Mapping[str, Any], flags: Mapping[str, Any]) -> Design:
    """Check a comparison's table, and draw its trials.

    A flag overrides all else. Then come a defence's `tune`, its settings, the shared `tune` and the shared settings.
    """
    given, shared = _split_keys(table, KEYS)
    overriding, flags = _split_keys(flags, KEYS)
    given = _DEFAULTS | {
        key: one for pairs in (given, overriding) for key, one in pairs.items() if one is not None
    }
    shared, flags = grid.all_spelt(shared), grid.all_spelt(flags)
    _refuse_own_axes([*shared, *flags])
    trials = _count("trials", given["trials"], least=0)
    seeds, tuning_seeds = (_count(key, given[key]) for key in ("seeds", "tuning_seeds"))
    ranges = _ranges(given.get("tune", {}))
    if not (entries := grid.values_of(given.get("defence", []))):
        raise UserError(
            'a comparison needs defences; add a [[defence]] table with a line such as rule = "median"'
        )
    defences = [_defence(entry, shared, ranges, flags, trials) for entry in entries]
    attacks = _attacks(given.get("attacks", []), defences)
    everywhere = [one.settings | {"attack": attack} for one in defences for attack in attacks]
    grid.check_arguments([*shared, *ranges, *flags], everywhere)
    _check_trials(defences)
    design = Design(
        defences,
        attacks,
        range(seeds),
        range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + tuning_seeds),
        unquoted(given.get("keep")),
        _defence("mean", shared, ranges, flags, trials),
    )
    if design.keep is not None and not (type(design.keep) in (int, float) and 0 <= design.keep <= 1):
        raise UserError(f"keep must be a share from 0 to 1, such as {_USUAL_KEEP}; got {design.keep!r}")
    if design.keep is not None and not design.backdoors:
        raise UserError("keep is for a comparison against backdoors; add one to the attacks, or remove keep")
    return design


def read_comparison(table: Mapping[str, Any], flags: Mapping[str, Any]) -> Design:
    """A user's own comparison, which is judged by its backdoors if it has no other attacks."""
    design = read_design(table, flags)
    if not design.backdoors:
        return design
    # A backdoor's run defaults to FedAvg, and a defence must be the same under every attack.
    given, shared = _split_keys(table, KEYS)
    design = read_design({"algorithm": "fedavg"} | shared | given, flags)
    has_others = {full for full in design.attacks.values() if not backdoor_stage(full)} - {NONE}
    return design if has_others or design.keep is not None else dataclasses.replace(design, keep=_USUAL_KEEP)


def _split_keys(table: Mapping[str, Any], own: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of the keys in `own`, and the settings of a run."""
    meant = {key: one for key in table for one in own if same_word(str(key), one)}
    settings = grid.known_keys({key: value for key, value in table.items() if key not in meant}, own)
    return {one: table[key] for key, one in meant.items()}, settings


def _count(name: str, value: Any, least: int = 1) -> int:
    value = unquoted(value)
    if not (type(value) is int and least <= value <= grid.MAX_CELLS):
        raise UserError(f"{name} must be a whole number from {least} to {grid.MAX_CELLS:,}, got {value!r}")
    return value


def _refuse_own_axes(keys: Iterable[str]) -> None:
    for key in (key for key in keys if key in _NO_SETTINGS):
        raise UserError(f"{key} is no setting of a comparison; {_NO_SETTINGS[key]}")


def _refuse_misplaced(table: Any, place: str) -> None:
    """In TOML, a line below a table's heading belongs to that table."""
    for key in table if isinstance(table, Mapping) else ():
        if any(same_word(str(key), one) for one in (*KEYS, "out") if one != "tune"):
            raise UserError(
                f"{key} is for the whole comparison, not for {place}; move it to the top of the file"
            )


def _refuse_unfair(keys: Iterable[str], remedy: str) -> None:
    for key in keys:
        if key.startswith("attack."):
            raise UserError(
                f"{key} is the attacker's choice, and a defence would pick the weakest attack; list each strength "
                'under attacks, as in attacks = ["ipm:epsilon=1", "ipm:epsilon=10"]'
            )
        if key == "clients" or key.startswith(_NOT_THE_DEFENDERS):
            raise UserError(f"{key} must be the same for every defence and trial; {remedy}")


def _ranges(table: Any) -> Ranges:
    _refuse_misplaced(table, "tune")
    ranges = read_ranges(table)
    _refuse_own_axes(ranges)
    _refuse_unfair(ranges, "take it out of tune, and set it at the top of the file")
    for key in ranges:
        if (setting := key.partition(".")[0]) != key and setting in ranges:
            raise UserError(f"tune has both {setting} and {key}; list the whole stages under {setting}")
    return ranges


def _defence(
    entry: Any, shared: Mapping[str, Any], common: Ranges, flags: Mapping[str, Any], trials: int
) -> Defence:
    entry = entry if isinstance(entry, Mapping) else {"rule": entry}
    _refuse_misplaced(entry, "one defence")
    given, own = _split_keys(entry, ("name", "tune"))
    own, name = grid.all_spelt(own), given.get("name")
    if not isinstance(rule := own.pop("rule", None), str):
        raise UserError(f'each defence needs one rule, as in rule = "nnm,trimmed_mean"; got {rule!r}')
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise UserError(f"the name of {rule} must be some text in quotes, got {name!r}")
    _refuse_own_axes(own)
    _refuse_unfair(own, f"move it from the defence {rule} to the top of the file")
    settings, tuned = {**shared, "rule": rule, **own, **flags}, _ranges(given.get("tune", {}))
    grid.check_arguments([*own, *tuned], [{**shared, "rule": rule, **own}])

    def unless_set(ranges: Ranges, keys: Iterable[str]) -> Ranges:
        """Those whose key means something to this defence that none of the `keys` has settled."""
        settled = {target for key in keys for target in grid.targets(key, settings)}
        return {
            key: one
            for key, one in ranges.items()
            if grid.targets(key, settings) - settled and not grid.is_typed(key, flags)
        }

    ranges = unless_set(common, [*tuned, *own, *flags]) | unless_set(tuned, flags)
    targets = [target for key in ranges for target in grid.targets(key, settings)]
    if len(set(targets)) < len(targets):
        raise UserError(f"two of the keys {', '.join(ranges)} tune one argument of {rule}; keep one")
    drawn = draw_trials(
        {key: fitted(key, one, settings) for key, one in ranges.items()},
        [key for key in common if key not in flags],
        trials,
    )
    # A later key overrides an earlier one for the same argument, so the trials' keys must not be among these.
    settings = {key: value for key, value in settings.items() if key not in drawn[0]}
    return Defence(name, settings, {key: own[key] for key in own if key not in (*flags, *drawn[0])}, drawn)


def _attacks(given: Any, defences: Sequence[Defence]) -> dict[str, str]:
    typed = [objects.spelt("attack", one) for one in grid.values_of(given)]
    if not typed or not all(isinstance(attack, str) for attack in typed):
        raise UserError(f"a comparison needs attacks; {_NO_SETTINGS['attack']}")
    distinct: dict[str, str] = {}
    for attack in typed:
        config = next(filter(None, (defence.config(attack=attack) for defence in defences)), None)
        if config and config.attack == NONE and not same_word(attack, NONE):
            raise UserError(f"the attack {attack} has no attackers; set byzantine to 1 or more")
        distinct.setdefault(config.attack if config else attack, attack)
    return {attack: full for full, attack in distinct.items()}


def _check_trials(defences: Sequence[Defence]) -> None:
    """Find a slip in any trial before the first is trained."""
    names = [defence.name for defence in defences if defence.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two defences have the name {repeated[0]!r}; change one")
    for defence in defences:
        for trial in range(len(defence.trials)):
            defence.config(trial)
