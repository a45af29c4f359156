"""The values that tuning tries: ranges and lists of choices, and the trials that a Sobol sequence draws from them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxrobust.experiments.errors import UserError, same_word
from jaxrobust.experiments.settings import grid, objects
from jaxrobust.experiments.settings.listing import KINDS
from jaxrobust.experiments.settings.syntax import choose, read_value

Trial = dict[str, Any]

_SCALES = ("linear", "log", "int")
_FORMS = "write a list of choices such as [0.5, 0.9], or a range such as { log = [0.01, 3] } or { linear = [0, 1] }"
_DRAWS_PER_TRIAL = 64  # Among choices, many points of the sequence give a trial that was drawn before.


class Choices(NamedTuple):
    values: Sequence[Any]

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def at(self, share: float) -> float:
        """The value at a share of the way. It keeps about three digits, so that every machine gets the same run.

        >>> Range(0.01, 3, is_log=True, is_whole=False).at(0.5), Range(1, 4, is_log=False, is_whole=True).at(0.8)
        (0.173, 4)
        """
        low, high = (
            (math.ceil(self.low), math.floor(self.high) + 1) if self.is_whole else (self.low, self.high)
        )
        value: float = low * (high / low) ** share if self.is_log else low + share * (high - low)
        if self.is_whole:
            return math.floor(round(value, 9))
        scale = value * min(1, math.log(high / low)) if self.is_log else high - low
        return float(min(max(round(value, 2 - math.floor(math.log10(scale))), low), high))


Ranges = dict[str, Range | Choices]


def unquoted(value: Any) -> Any:
    """A number as Python's own, be it NumPy's or in quotes. A list is read item by item."""
    value = objects.plain(value)
    return (
        list(map(unquoted, value))
        if isinstance(value, list)
        else read_value(value)
        if type(value) is str
        else value
    )


def read_ranges(table: Any) -> Ranges:
    """The keys of a `tune` table, each with what it may take."""
    if not isinstance(table, Mapping):
        raise UserError(f"tune must be a table, as in tune = {{ lr = {{ log = [0.01, 3] }} }}; got {table!r}")
    given = grid.known_keys({key: _Unread(entry) for key, entry in _flattened(table).items()})
    return {key: _read(key, one.entry) for key, one in given.items()}


class _Unread(NamedTuple):
    entry: Any  # A range is a table itself, which must not pass for a part of its key.


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `rule.radius` as a table within a table."""
    flat: dict[str, Any] = {}
    for key, entry in table.items():
        has_arguments = prefix or any(same_word(str(key), setting) for setting in KINDS)
        is_nested = (
            has_arguments and isinstance(entry, Mapping) and entry and entry.keys().isdisjoint(_SCALES)
        )
        flat |= _flattened(entry, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": entry}
    return flat


def _read(key: str, entry: Any) -> Range | Choices:
    if isinstance(entry, Range | Choices):
        return entry
    if not isinstance(entry, Mapping):
        values = [
            one for value in grid.values_of(entry) for one in grid.spelt_out(key, objects.spelt(key, value))
        ]
        if not values:
            raise UserError(f"tune has no choices for {key}; {_FORMS}")
        return Choices(unquoted(values))
    match [(scale, unquoted(ends)) for scale, ends in entry.items()]:
        case [(str(scale), [int() | float() as low, int() | float() as high])] if key not in KINDS:
            scale = choose(scale, _SCALES, f"scale of {key}")
        case _:
            raise UserError(f"tune cannot read {key} = {dict(entry)!r}; {_FORMS}")
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise UserError(f"the range of {key} must rise between finite ends, and is [{low}, {high}]")
    if scale == "log" and low <= 0:
        raise UserError(f"the log range of {key} must begin above 0, not at {low}; raise that, or use linear")
    return Range(low, high, is_log=scale == "log", is_whole=scale == "int")


def fitted(key: str, values: Range | Choices, settings: Mapping[str, Any]) -> Range | Choices:
    """The range in whole numbers, if the setting or the argument takes no others."""
    if isinstance(values, Choices):
        return values
    if values.is_whole or grid.takes_whole_numbers(key, settings):
        if math.ceil(values.low) > values.high:
            raise UserError(
                f"{key} takes whole numbers, and there is none from {values.low} to {values.high}"
            )
        return dataclasses.replace(values, is_whole=True)
    return values


def draw_trials(ranges: Ranges, shared: Sequence[str], count: int) -> list[Trial]:
    """The first `count` distinct trials, or all that there are. More trials only add to these.

    Each of the `shared` keys has the same coordinate of the sequence for every defence, whatever else that tunes.
    """
    if not (count and ranges):
        return [{}]
    from scipy.stats import qmc  # It takes long to import.

    # Arguments go last, so that a key for a new defence's stage leaves the other defences' trials as they were.
    order = sorted(shared, key=lambda key: ("." in key, key))
    axes = {key: order.index(key) for key in order if key in ranges}
    free = (axis for axis in range(len(order) + len(ranges)) if axis not in axes.values())
    axes |= dict(zip(sorted(ranges.keys() - axes.keys()), free, strict=False))
    # Without scrambling no version of scipy gives other points. The first is a corner, and the second the centre.
    sequence = qmc.Sobol(max(axes.values()) + 1, scramble=False)
    trials: dict[str, Trial] = {}
    for point in sequence.random_base2((count * _DRAWS_PER_TRIAL).bit_length())[1:].tolist():
        trial = {key: ranges[key].at(point[axis]) for key, axis in axes.items()}
        trials.setdefault(repr(trial), trial)
        if len(trials) == count:
            break
    return list(trials.values())


def on_the_edge(ranking: Sequence[Trial]) -> list[str]:
    """The keys in which the best trial has the lowest or highest number that was tried, or one in the outer eighth.

    With fewer than two trials for each key, most trials are outermost in some key by chance. A key then counts only
    if all trials rank in its order. Zero is no edge.

    >>> on_the_edge([{"lr": 3, "momentum": 0}, {"lr": 1, "momentum": 0.9}])
    ['lr']
    """
    chosen = ranking[0]
    has_enough_trials = len(ranking) >= 2 * len(chosen)

    def is_outer(key: str) -> bool:
        values = [trial[key] for trial in ranking if type(trial[key]) in (int, float)]
        tried = sorted(set(values))
        outer = max(1, len(tried) // 8)
        if len(tried) < 2 or chosen[key] == 0 or chosen[key] not in tried[:outer] + tried[-outer:]:
            return False
        return has_enough_trials or sorted(values) in (values, values[::-1])

    return list(filter(is_outer, chosen))
