"""What a user should know before reading a run's numbers. None of it stops the run."""

import math
from collections.abc import Iterator
from typing import Any

import jaxrobust as jr
from jaxrobust.experiments import catalogue
from jaxrobust.experiments.catalogue import Choice, look_up
from jaxrobust.experiments.console import real_share
from jaxrobust.experiments.format_1 import is_ours
from jaxrobust.experiments.resolution import NONE
from jaxrobust.experiments.simulation import Simulation
from jaxrobust.experiments.syntax import parse_chain, parse_stage


def cautions(simulation: Simulation) -> list[str]:
    config = simulation.config
    clients, attackers = config.clients_per_round or 0, config.byzantine_per_round or 0
    warnings = list(broken_bounds(config.rule, clients, attackers))
    of_state = [
        f"for the model's state, {text}" for text in broken_bounds(config.state_rule, clients, attackers)
    ]
    if of_state and simulation.model_shapes[1] is not None:
        warnings += of_state
    if "trigger" in parse_stage(config.attack).arguments and not simulation.measures_backdoor:
        warnings.append(
            f"{parse_stage(config.attack).name} does not train on a trigger that the run knows, so no backdoor "
            "accuracy is given. Train on self.poison, and give your own poison a target and a trigger(inputs)"
        )
    if config.sparsify != NONE and simulation.bytes_per_round is None:
        warnings.append(f"{config.sparsify} has no message_bytes(layout), so bytes_sent is not given")
    share = real_share(config.model_dump())
    return [f"Warning: {text}." for text in warnings] + ([share] if share else [])


def broken_bounds(rule: str, clients: int, attackers: int) -> Iterator[str]:
    """A line for each stage of the chain that can meet more bad rows than it tolerates."""
    rows = clients
    for choice in (look_up(catalogue.RULE, stage) for stage in parse_chain(rule)):
        bad, (most, remedy) = min(attackers, rows), _tolerated(choice, rows)
        if bad > most:
            what = "clients of a round are" if rows == clients else "buckets can be"
            facts = f"{bad} of {rows} {what} Byzantine, and it tolerates {most}"
            yield f"{choice.name} is past its bound: {facts}; {remedy}"
        if issubclass(_component(choice), jr.aggregators.Bucketing):
            rows = math.ceil(rows / choice.arguments["size"])


def _tolerated(choice: Choice, rows: int) -> tuple[int, str]:
    """The most bad rows, and how to raise that. The undefended means promise nothing, so they break no bound."""
    component, limits = _component(choice), [(rows, "")]
    # A rule that compares rows with the server's own update needs no majority.
    if getattr(component, "promise", None) in ("near", "bounded") and "server_update" not in getattr(
        component, "needs", ()
    ):
        limits.append(((rows - 1) // 2, "it needs an honest majority"))
    if isinstance(choice.arguments.get("f"), int):
        limits.append((choice.arguments["f"], "raise its f or --tolerate, unless that is the experiment"))
    if issubclass(component, jr.aggregators.MultiKrum) and choice.arguments.get("m"):
        limits.append((rows - choice.arguments["m"], "lower its m, unless that is the experiment"))
    return min(limits)


def _component(choice: Choice) -> type:
    """The stage's class, also where a function of the package is named by its import path."""
    factory: Any = choice.factory
    if is_ours(factory):
        factory = catalogue.RULE.names.get(factory.__name__, factory)
    return factory if isinstance(factory, type) else object
