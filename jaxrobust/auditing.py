"""Runs many update attacks against one rule for a single round, and tabulates their damage."""

import dataclasses
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrobust.attacks.adaptive import TunedALIE, TunedIPM
from jaxrobust.attacks.fang import FangKrum, FangTrimmedMean
from jaxrobust.attacks.faults import Constant, Gaussian
from jaxrobust.attacks.gradient_ascent import Optimize
from jaxrobust.attacks.mimic import AutoMimic, Mimic
from jaxrobust.attacks.min_max import AntiCGE, MinMax, MinSum
from jaxrobust.attacks.search import why_no_derivative
from jaxrobust.attacks.statistical import ALIE, IPM, SignFlip
from jaxrobust.core.components.adapters import as_rule, trusted_index, without_default_step
from jaxrobust.core.components.attack import Attack, as_attack
from jaxrobust.core.components.checks import check_count, check_index
from jaxrobust.core.components.component import compiled, declared
from jaxrobust.core.components.keywords import understood
from jaxrobust.core.components.seating import Seating
from jaxrobust.core.components.stages import Stage
from jaxrobust.core.components.tolerance import warn_of_broken_bounds
from jaxrobust.core.engines.geometry import row_mean, squared_distances_to
from jaxrobust.core.functions import checked, concat
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.rows import Rows
from jaxrobust.core.stack.tensors import to_array

_SHUFFLES = 3
_MOST_SHIFTS = 32
_ROUNDING = 1 + 1e-5  # Another order of the updates counts as worse only if the damage grows by this factor.


class Finding(NamedTuple):
    """The result of one attack in an audit.

    Attributes:
        attack: The attack's name.
        damage: The distance of the rule's result from the honest mean. It is infinite if the result is not finite.
        share: The attackers' share of the result. It is NaN for a plain callable, whose weights are unknown.
        coefficient: The squared damage, divided by the honest updates' mean squared distance from their mean.
    """

    attack: str
    damage: float
    share: float
    coefficient: float


class Audit(tuple[Finding, ...]):
    """A tuple of findings with the largest damage first. It prints as a table, and `pandas.DataFrame` accepts it."""

    @property
    def worst(self) -> Finding:
        return self[0]

    @property
    def coefficient(self) -> float:
        """The empirical robustness coefficient, which is a lower bound on the kappa of Allouah et al. 2023."""
        return self.worst.coefficient

    def __repr__(self) -> str:
        width = max(len("attack"), *(len(finding.attack) for finding in self))
        lines = [
            f"{name:<{width}} {damage:>10.4g} {share:>7.3f} {kappa:>12.4g}"
            for name, damage, share, kappa in self
        ]
        return "\n".join([f"{'attack':<{width}} {'damage':>10} {'share':>7} {'coefficient':>12}", *lines])


def _catalogue(n: int, f: int) -> dict[str, Any]:
    kinds: list[Any] = [SignFlip, IPM, Mimic, AutoMimic, MinMax, MinSum, FangTrimmedMean, AntiCGE]
    kinds += [ALIE] if f >= 3 - n % 2 else []  # With fewer attackers it has no strength of its own.
    kinds += [Gaussian, TunedALIE, TunedIPM, Optimize, *([FangKrum] if n >= 2 * f + 3 else [])]
    return {kind.name: kind(f) for kind in kinds} | {"nan": Constant(f, jnp.nan), "inf": Constant(f, jnp.inf)}


@compiled
def _error_and_variance(honest: PyTree, update: PyTree, present: Any) -> tuple[Array, Array]:
    rows = Rows.of(honest, None if present is None else jnp.asarray(present))
    mean = row_mean(rows)
    error = jnp.sum((rows.layout.flatten(update, "the rule's result") - mean) ** 2)
    return jnp.where(jnp.isnan(error), jnp.inf, error), jnp.mean(
        squared_distances_to(rows, mean), where=rows.present
    )


def _orders(n: int, f: int, trusted: int | None) -> Iterator[np.ndarray]:
    """Permutations that move the f forged rows from the end of the stack to other blocks, and to random positions."""
    movable, rng = np.arange(n), np.random.default_rng(0)
    if trusted is not None:
        honest = min(trusted % n, n - f - 1)
        movable = np.delete(movable, honest)
    shifts = range(0, len(movable), max(f, -(-n // _MOST_SHIFTS)))
    shifted = (np.roll(movable, shift) for shift in dict.fromkeys([0, f, *shifts]))
    for rows in (*shifted, *(rng.permutation(movable) for _ in range(_SHUFFLES))):
        yield rows if trusted is None else np.insert(rows, trusted % n, honest)


def _seatings(rule: Stage, n: int, f: int, trusted: int | None, state: PyTree, ids: Any) -> list[Seating]:
    """A seating for each order. The clients swap ids as they swap rows, so that neither gives an attacker away."""
    ids = np.arange(n) if ids is None else np.asarray(ids)
    population = (state is not None and rule._population(state)) or max(n, ids.max() + 1)

    def seating(order: np.ndarray) -> Seating:
        aliases = np.arange(population)
        aliases[ids[order]] = ids
        return Seating(jnp.asarray(order), jnp.asarray(aliases))

    return list(map(seating, _orders(n, f, trusted)))


def _finding(
    name: str,
    rule: Stage,
    honest: PyTree,
    forged: PyTree,
    state: PyTree,
    seating: Seating,
    context: dict[str, Any],
) -> Finding:
    """The result of these forged updates in one seating."""
    updates, f, present = concat(honest, forged), Layout.of(forged)[1], context.get("present")
    context = context | {"present": None if present is None else np.append(present, np.ones(f, bool))}
    update, _, info = seating.step(rule, updates, rule.init(updates) if state is None else state, context)
    error, variance = _error_and_variance(honest, update, present)
    share, coefficient = jnp.sum(info["weights"][-f:]), jnp.where(error > 0, error / variance, 0)
    return Finding(name, float(jnp.sqrt(error)), float(share), float(coefficient))


def _forgeries(
    attack: Attack, rule: Stage, honest: PyTree, seatings: list[Seating], keywords: dict[str, Any]
) -> Iterable[PyTree]:
    """The forged updates for each seating. A search is run for each, as its best answer depends on its place."""
    if isinstance(
        attack, Optimize
    ):  # An audit measures one round, so the attackers have no later one to spare.
        attack = dataclasses.replace(attack, foresight=1)
    if "against" not in declared(attack) or rule.symmetric:
        return [attack(honest, against=rule, **keywords)] * len(seatings)
    return map(jax.jit(lambda seating: attack(honest, against=rule, seating=seating, **keywords)), seatings)


def _why_optimize_fails(rule: Stage, honest: PyTree, f: int, context: dict[str, Any]) -> str | None:
    (layout, count), keywords = Layout.of(honest), understood(rule, context) | {"present": None}
    return why_no_derivative(
        lambda rows: sum(map(jnp.sum, jax.tree.leaves(rule(rows, **keywords)))), layout.zeros(count + f)
    )


def audit(
    rule: Any,
    honest: PyTree,
    *,
    f: int,
    key: Array,
    attacks: dict[str, Any] | None = None,
    trusted: int | None = None,
    progress: bool = True,
    **context: Any,
) -> Audit:
    """Runs update attacks against a rule for one round, and reports the damage that each does.

    A rule may depend on the order of the updates. Each attack's updates are therefore tried as a contiguous block
    at up to 32 positions in the stack, and at random positions, and the worst result counts. An attack that searches
    does so anew for each position, unless the rule is `symmetric`.

    Args:
        rule: An aggregation rule, a chain or a plain callable.
        honest: A stack of the honest updates, all of which the attackers know.
        f: The number of attackers.
        key: A random key. The attackers never see the key that the rule gets.
        attacks: A dict of attacks by name, to run in place of the built-in selection. The selection leaves out
            `optimize`, with a warning, if the rule has no derivative.
        trusted: A position that always holds an honest update. The default is the rule's own `index`, if it has one.
        progress: Whether to name each attack on stderr as it starts.
        **context: Further keywords for the rule, such as `server_update`, `loss` and `features`, and its state as
            `rule_state`. A rule that takes `apply_update` must be given it.

    Returns:
        An `Audit`, which is a tuple of one `Finding` for each attack, with the largest damage first.

    Examples:
        >>> from jaxrobust import aggregators, attacks
        >>> honest, key = jnp.array([1.0, 3.0, 2.0]), jax.random.key(0)
        >>> audit(aggregators.Mean(), honest, f=1, key=key, attacks={"flip": attacks.SignFlip(f=1)})
        attack     damage   share  coefficient
        flip            1   0.250          1.5
    """
    honest, context = jax.tree.map(to_array, (honest, context))
    f, rule = check_count("audit", "f", f, least=1), as_rule(rule)
    n = Layout.of(checked(honest))[1] + f
    if attacks is None and n <= 2 * f:
        raise ValueError(f"audit needs more honest rows than attackers, got {n - f} and f={f}; lower f")
    attack_key, server_key = jax.random.split(key)
    state, findings = context.pop("rule_state", None), []
    trusted = trusted_index(rule) if trusted is None else trusted
    if trusted is not None:
        check_index("audit", trusted, n)
    if attacks and not hasattr(attacks, "items"):
        raise TypeError('audit needs attacks by name; pass a dict, as in attacks={"ipm": IPM(f)}')
    for name in ("weights", "client_ids"):
        if context.get(name) is not None and np.shape(context[name]) != (n,):
            raise ValueError(f"audit needs {n} {name}: those of the honest rows, and then the attackers' {f}")
    context = without_default_step("audit", rule, context)
    chosen = attacks or _catalogue(n, f)
    if not attacks and (reason := _why_optimize_fails(rule, honest, f, context | {"key": server_key})):
        warnings.warn(
            f"the audit leaves out optimize, since the rule has no derivative: {reason}", stacklevel=2
        )
        del chosen[Optimize.name]
    warn_of_broken_bounds(rule, n, f)
    seatings = _seatings(rule, n, f, trusted, state, context.get("client_ids"))
    keywords = understood(rule, context) | {"key": server_key}
    for number, (name, attack) in enumerate(chosen.items(), 1):
        if progress:
            print(f"audit: attack {number} of {len(chosen)}, {name}", file=sys.stderr, flush=True)
        known = context | {"key": attack_key, "rule_state": state}
        forgeries = _forgeries(as_attack(attack, f), rule, honest, seatings, known)
        worst, *others = (
            _finding(name, rule, honest, forged, state, seating, keywords)
            for forged, seating in zip(forgeries, seatings, strict=True)
        )
        for finding in others:
            worst = finding if finding.damage > worst.damage * _ROUNDING else worst
        findings.append(worst)
    return Audit(sorted(findings, key=lambda finding: -finding.damage))
