"""ALIE and IPM at the strength that hurts a given rule most."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.attacks.knowledge import deviation
from jaxrobust.attacks.simulation import GRID_POINTS, Simulation, radius_and_limit
from jaxrobust.engine import Attack, Context, Forgery, PyTree, Real, Rows, check_count, check_real

_EVALUATIONS = 48


class _Tuned(Attack):
    needs = ("against",)

    max_distance: Real | None = None
    evaluations: int = _EVALUATIONS

    def check(self) -> None:
        check_real(self.name, "max_distance", self.max_distance, above=0, below=jnp.inf)
        check_count(self.name, "evaluations", self.evaluations, least=GRID_POINTS)

    def _search(self, honest: Rows, context: Context, mean: Array, step: Array) -> tuple[Array, Array, Array]:
        """The best row on the line mean + t step, that t, and the damage."""
        server = Simulation(honest, self.f, context, self.max_distance)
        share, damage = server.best_along(server.distance_from_mean, engine.unit(step), self.evaluations)
        distance = share * radius_and_limit(honest, mean, self.max_distance)[1]
        return mean + distance * engine.unit(step), engine.safe_divide(distance, engine.length(step)), damage


class TunedALIE(_Tuned, name="tuned_alie"):
    """ALIE at the z, of either sign, that moves the rule farthest from the honest mean."""

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = engine.row_mean(honest)
        forged, z, damage = self._search(honest, context, mean, deviation(honest, context, mean))
        return Forgery(forged, info={"z": z, "damage": damage})


def tuned_alie(
    honest: PyTree,
    *,
    f: int,
    against: Any,
    max_distance: Real | None = None,
    evaluations: int = _EVALUATIONS,
    **context: Any,
) -> PyTree:
    """f rows of m + z s, with the z that maximises |against(honest and forged) - m|.

    The search runs the rule `evaluations` times, coarse to fine, within `max_distance` of m: by default 100
    times the farthest honest row's distance. `context` is as for `Attack.step`: `n`, `key`, `rule_state`, ...

    >>> from jaxrobust.aggregators import Mean
    >>> tuned_alie(jnp.array([1.0, 3.0]), f=1, against=Mean(), max_distance=7.0) - 2
    Array([7.], dtype=float32)
    """
    return TunedALIE(f, max_distance, evaluations)(honest, against=against, **context)


class TunedIPM(_Tuned, name="tuned_ipm"):
    """IPM at the epsilon, of either sign, that moves the rule farthest from the honest mean."""

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = engine.row_mean(honest)
        forged, t, damage = self._search(honest, context, mean, mean)
        return Forgery(forged, info={"epsilon": -1 - t, "damage": damage})


def tuned_ipm(
    honest: PyTree,
    *,
    f: int,
    against: Any,
    max_distance: Real | None = None,
    evaluations: int = _EVALUATIONS,
    **context: Any,
) -> PyTree:
    """f rows of -epsilon m, with epsilon found as `tuned_alie` finds z.

    >>> from jaxrobust.aggregators import Median
    >>> bool(tuned_ipm(jnp.array([1.0, 2.0, 3.0, 9.0]), f=1, against=Median())[0] <= 2)
    True
    """
    return TunedIPM(f, max_distance, evaluations)(honest, against=against, **context)
