"""Every update attack against one rule, as a table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.attacks.fang import FangKrum, FangTrimmedMean
from jaxrobust.attacks.faults import Constant, Gaussian
from jaxrobust.attacks.mimic import AutoMimic, Mimic
from jaxrobust.attacks.min_max import AntiCGE, MinMax, MinSum
from jaxrobust.attacks.optimize import Optimize
from jaxrobust.attacks.statistical import ALIE, IPM, SignFlip
from jaxrobust.attacks.tuned import TunedALIE, TunedIPM
from jaxrobust.core.components.attack import as_attack
from jaxrobust.core.components.checks import check_count
from jaxrobust.core.components.component import compiled
from jaxrobust.core.components.stages import as_rule
from jaxrobust.core.engines.geometry import row_mean, squared_distances_to
from jaxrobust.core.functions import checked, concat
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.rows import Rows


class Finding(NamedTuple):
    """One attack's result. `share` is NaN for a plain callable, whose weights are unknown."""

    attack: str
    damage: float  # the distance from the honest mean; infinite if the result is not finite
    share: float  # the attackers' share of the result
    coefficient: float  # damage^2 over the honest variance


class Audit(tuple[Finding, ...]):
    """Findings, the worst first. It prints as a table, and `pandas.DataFrame` takes it."""

    @property
    def worst(self) -> Finding:
        return self[0]

    @property
    def coefficient(self) -> float:
        """The empirical robustness coefficient: a lower bound on the kappa of Allouah et al. 2023."""
        return self.worst.coefficient

    def __repr__(self) -> str:
        width = max(len("attack"), *(len(finding.attack) for finding in self))
        lines = [
            f"{name:<{width}} {damage:>10.4g} {share:>7.3f} {kappa:>12.4g}"
            for name, damage, share, kappa in self
        ]
        return "\n".join([f"{'attack':<{width}} {'damage':>10} {'share':>7} {'coefficient':>12}", *lines])


def _catalogue(n: int, f: int) -> dict[str, Any]:
    kinds: list[Any] = [
        SignFlip,
        IPM,
        ALIE,
        Mimic,
        AutoMimic,
        MinMax,
        MinSum,
        FangTrimmedMean,
        AntiCGE,
        Gaussian,
    ]
    kinds += [TunedALIE, TunedIPM, Optimize, *([FangKrum] if n >= 2 * f + 3 else [])]
    return {kind.name: kind(f) for kind in kinds} | {"nan": Constant(f, jnp.nan), "inf": Constant(f, jnp.inf)}


@compiled
def _error_and_variance(honest: PyTree, update: PyTree) -> tuple[Array, Array]:
    rows = Rows.of(honest)
    mean = row_mean(rows)
    error = jnp.sum((rows.layout.flatten(update, "the rule's result") - mean) ** 2)
    return jnp.where(jnp.isnan(error), jnp.inf, error), jnp.mean(squared_distances_to(rows, mean))


def audit(
    rule: Any, honest: PyTree, *, f: int, key: Array, attacks: dict[str, Any] | None = None, **context: Any
) -> Audit:
    """Runs the catalogue of attacks, or your own `attacks` by name, with f attackers against `rule`.

    Other keywords, such as `server_update` and `rule_state`, go to the rule. The attackers never see its key.

    >>> from jaxrobust import aggregators, attacks
    >>> honest, key = jnp.array([1.0, 3.0, 2.0]), jax.random.key(0)
    >>> audit(aggregators.Mean(), honest, f=1, key=key, attacks={"flip": attacks.SignFlip(f=1)})
    attack     damage   share  coefficient
    flip            1   0.250          1.5
    """
    f, rule = check_count("audit", "f", f, least=1), as_rule(rule)
    n = Layout.of(checked(honest))[1] + f
    if attacks is None and n <= 2 * f:
        raise ValueError(f"audit needs more honest rows than attackers, got {n - f} and f={f}; lower f")
    attack_key, server_key = jax.random.split(key)
    state, findings = context.pop("rule_state", None), []
    for name, attack in (attacks or _catalogue(n, f)).items():
        forged = as_attack(attack, f)(honest, key=attack_key, against=rule, rule_state=state, **context)
        updates = concat(honest, forged)
        update, _, info = rule.step(
            updates, rule.init(updates) if state is None else state, key=server_key, **context
        )
        error, variance = _error_and_variance(honest, update)
        share = jnp.sum(info["weights"][n - f :])
        findings.append(
            Finding(
                name, float(jnp.sqrt(error)), float(share), float(jnp.where(error > 0, error / variance, 0))
            )
        )
    return Audit(sorted(findings, key=lambda finding: -finding.damage))
