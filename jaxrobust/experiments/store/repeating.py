"""Going on from a stored run: its config.json as settings, and its folder for more rounds."""

import contextlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrobust.experiments.console import say
from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.settings.config import SETTINGS, RunConfig, make_config, with_known_keys
from jaxrobust.experiments.settings.resolution import resolve, run_id
from jaxrobust.experiments.settings.syntax import format_rounds, parse_rounds, without_f
from jaxrobust.experiments.store import staleness, storage

_FOLLOW_THE_ROUNDS = ("rounds", "eval_every", "attack_rounds", "schedule")


def stored_settings(path: Path) -> dict[str, Any]:
    """The settings that give the run in this config.json. The modules that it used become importable."""
    if not path.is_file():
        raise UserError(f"there is no file {path}; name a run's config.json, or a TOML file")
    stored = storage.read_config_json(path)
    make_importable(path.parent)
    if (path.parent / storage.CONFIG_FILE).exists():
        for name in staleness.changed_sources([(path.parent, stored)])[0]:
            say(f"Warning: {name} has changed since {path} was written, so this is not the same run.")
    given = {key: value for key, value in stored.items() if key not in storage.NOT_SETTINGS}
    return _without_derived(with_known_keys(given, SETTINGS))


def make_importable(folder: Path) -> None:
    """Put the user's modules that the run in this folder used at the end of the path."""
    for name, source in staleness.recorded(folder).items():
        if name.startswith(staleness.MODULE) and source.path.is_file():
            root = str(source.path.parents[name.count(".") + (source.path.stem == "__init__")])
            sys.path += [] if root in sys.path else [root]


def _without_derived(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out what the run filled in, so that it follows a flag: more --clients must not begin to sample."""
    run = resolve(make_config(settings))
    shorter = {key: without_f(getattr(run, key), run.tolerate) for key in ("rule", "state_rule")}
    shorter["schedule"] = re.sub(rf":rounds={run.rounds}(?=:|$)", "", run.schedule)
    unset = {key: None for key, field in RunConfig.model_fields.items() if field.default is None}
    for key, value in (shorter | unset).items():
        with contextlib.suppress(UserError):
            if resolve(make_config(settings | {key: value})) == run:
                settings = settings | {key: value}
    return settings


def differences(stored: Mapping[str, Any], config: RunConfig) -> list[str]:
    ours = config.model_dump()
    return [
        f"{key} is {stored.get(key)} there and {ours[key]} here"
        for key in SETTINGS
        if key != "data_dir" and stored.get(key) != ours[key]
    ]


def is_longer(stored: Mapping[str, Any], config: RunConfig) -> bool:
    """Whether `config` is the stored run with more rounds, and whatever follows from their number."""
    as_stored = config.model_copy(update={key: stored.get(key) for key in _FOLLOW_THE_ROUNDS})
    return bool(run_id(as_stored) == stored["run_id"] and config.rounds > stored["rounds"])


def why_not_longer(stored: Mapping[str, Any], config: RunConfig) -> str | None:
    """What would have gone differently in the rounds already trained."""
    done = stored["rounds"]
    if stored["schedule"] != config.schedule:
        return f"its learning rate followed {stored['schedule']}, and would have followed {config.schedule}"
    ranges = parse_rounds(config.attack_rounds or "1-", config.rounds)
    so_far = [(start, min(end, done)) for start, end in ranges if start <= done]
    if so_far != parse_rounds(stored["attack_rounds"] or "1-", done):
        return f"its attack would have fallen in other rounds ({format_rounds(ranges)})"
    return None
