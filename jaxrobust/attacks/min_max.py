"""Attacks that go as far as a distance or norm test allows, in closed form."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxrobust.attacks.knowledge import deviation, repeated
from jaxrobust.core.components.attack import Attack, Forgery
from jaxrobust.core.components.checks import check_bound, check_choice
from jaxrobust.core.components.stages import Context
from jaxrobust.core.engines.geometry import (
    combine,
    inner_products,
    row_mean,
    row_norms,
    squared_distances,
    squared_distances_to,
)
from jaxrobust.core.engines.selection import lowest
from jaxrobust.core.numerics import safe_sqrt, unit
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows

Direction = Literal["std", "unit", "sign"]


class _AlongDirection(Attack):
    direction: Direction = "std"

    def check(self) -> None:
        check_choice(self.name, "direction", self.direction, ("std", "unit", "sign"))

    def _unit_direction(self, honest: Rows, mean: Array) -> Array:
        if self.direction == "std":
            return -unit(deviation(self.name, honest, mean))
        return -unit(mean if self.direction == "unit" else jnp.sign(mean))


class MinMax(_AlongDirection, name="min_max"):
    """As far from the mean as keeps it within the honest diameter of every honest row."""

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = row_mean(honest)
        p = self._unit_direction(honest, mean)
        q = -inner_products(honest, p, about=mean)
        slack = jnp.max(squared_distances(honest)) - squared_distances_to(honest, mean)
        return Forgery(mean + p * jnp.min(safe_sqrt(q**2 + slack) - q))


def min_max(honest: PyTree, *, f: int, direction: Direction = "std") -> PyTree:
    """f rows of m + g p, with the largest g that keeps them within the honest diameter of every honest row.

    p is -s (`"std"`), -m (`"unit"`) or -sign m (`"sign"`) (Shejwalkar and Houmansadr 2021). Time O(n^2 d).

    >>> min_max(jnp.array([0.0, 2.0]), f=1)
    Array([0.], dtype=float32)
    """
    return MinMax(f, direction)(honest)


class MinSum(_AlongDirection, name="min_sum"):
    """As far from the mean as keeps its sum of squared distances within an honest row's."""

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = row_mean(honest)
        radius = safe_sqrt(jnp.max(squared_distances_to(honest, mean)))
        return Forgery(mean + radius * self._unit_direction(honest, mean))


def min_sum(honest: PyTree, *, f: int, direction: Direction = "std") -> PyTree:
    """As `min_max`, but the sum of squared distances to the honest rows is at most the largest honest one.

    Time O(nd).

    >>> min_sum(jnp.array([0.0, 2.0]), f=1)
    Array([0.], dtype=float32)
    """
    return MinSum(f, direction)(honest)


class AntiCGE(Attack, name="anti_cge"):
    """Against the shortest honest rows, at the largest norm that CGE keeps."""

    bound = "n > 2f"

    def forge(self, honest: Rows, context: Context) -> Forgery:
        n, f = context["n"], self.f
        check_bound(self.name, self.bound, lambda n, f: n > 2 * f, n, f)
        honest = repeated(honest, n - f)
        norms = row_norms(honest)
        # A tie would go to the honest row, so stay below it by more than rounding moves a norm.
        margin = max(
            64 * float(jnp.finfo(honest.dtype).eps),
            *(float(jnp.finfo(dtype).eps) for dtype in honest.layout.dtypes),
        )
        size = jnp.sort(norms)[n - 2 * f] * (1 - margin)
        return Forgery(-size * unit(combine(honest, lowest(norms, n - 2 * f))))


def anti_cge(honest: PyTree, *, f: int, n: int | None = None) -> PyTree:
    """f rows against the sum of the n - 2f shortest honest rows, just shorter than the next. Time O(nd).

    >>> anti_cge(jnp.array([1.0, 2.0, 4.0]), f=1).round(3)
    Array([-4.], dtype=float32)
    """
    return AntiCGE(f)(honest, n=n)
