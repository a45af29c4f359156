"""Attacks that send one row built from the honest mean m and deviation s. Each takes time O(nd)."""

import statistics
import warnings

import jax.numpy as jnp

from jaxrobust.attacks.knowledge import deviation
from jaxrobust.core.components.attack import Attack, Forgery
from jaxrobust.core.components.checks import check_count, check_finite, check_index, check_real
from jaxrobust.core.components.stages import Context
from jaxrobust.core.engines.geometry import row_mean
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows


class SignFlip(Attack, name="sign_flip"):
    """Minus the honest mean."""

    def forge(self, honest: Rows, context: Context) -> Forgery:
        return Forgery(-row_mean(honest))


def sign_flip(honest: PyTree, *, f: int) -> PyTree:
    """f rows of -m. To negate each attacker's own gradient instead, use `bit_flip`.

    >>> sign_flip(jnp.array([1.0, 3.0]), f=2)
    Array([-2., -2.], dtype=float32)
    """
    return SignFlip(f)(honest)


class IPM(Attack, name="ipm"):
    """Minus epsilon times the honest mean."""

    epsilon: Real = 2.0

    def check(self) -> None:
        check_finite(self.name, "epsilon", self.epsilon)

    def forge(self, honest: Rows, context: Context) -> Forgery:
        return Forgery(-self.epsilon * row_mean(honest))


def ipm(honest: PyTree, *, f: int, epsilon: Real = 2.0) -> PyTree:
    """Inner-product manipulation, or Fall of Empires: f rows of -`epsilon` m (Xie et al. 2019).

    >>> ipm(jnp.array([1.0, 3.0]), f=1, epsilon=10.0)
    Array([-20.], dtype=float32)
    """
    return IPM(f, epsilon)(honest)


def _default_z(n: int, f: int) -> float:
    supporters = n // 2 + 1 - f
    if supporters < 1:
        raise ValueError(f"alie's default z needs 2f <= n, got n={n}, f={f}; pass z, or lower f")
    return statistics.NormalDist().inv_cdf((n - f - supporters) / (n - f))


class ALIE(Attack, name="alie"):
    """The honest mean plus z deviations."""

    z: Real | None = None
    ddof: int = 1

    def check(self) -> None:
        check_finite(self.name, "z", self.z)
        check_count(self.name, "ddof", self.ddof)

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = row_mean(honest)
        spread = deviation(self.name, honest, mean, self.ddof)
        if self.z is not None:
            return Forgery(mean + spread * self.z)
        if (z := _default_z(context["n"], self.f)) == 0:
            warnings.warn(
                f"alie's default z is 0 at n={context['n']}, f={self.f}, so it sends the honest mean; "
                "set z, or use tuned_alie",
                stacklevel=1,
            )
        return Forgery(mean + spread * z)


def alie(honest: PyTree, *, f: int, z: Real | None = None, ddof: int = 1, n: int | None = None) -> PyTree:
    """A little is enough: f rows of m + `z` s (Baruch et al. 2019).

    By default z = ppf((n - f - k) / (n - f)) with k = floor(n/2) + 1 - f. That can be no attack at all: it is
    0.253 at n=25, f=5, and 0 at n=7, f=1. `tuned_alie` finds the z that hurts.

    >>> alie(jnp.array([1.0, 2.0, 3.0]), f=1, z=1.5)
    Array([3.5], dtype=float32)
    """
    return ALIE(f, z, ddof)(honest, n=n)


class OneCoordinate(Attack, name="one_coordinate"):
    """The honest mean with one coordinate moved."""

    strength: Real
    index: int = -1

    def check(self) -> None:
        check_real(self.name, "strength", self.strength)

    def forge(self, honest: Rows, context: Context) -> Forgery:
        index = check_index(self.name, self.index, honest.d, "coordinates")
        return Forgery(
            row_mean(honest) + jnp.pad(jnp.reshape(self.strength, 1), (index, honest.d - 1 - index))
        )


def one_coordinate(honest: PyTree, *, f: int, strength: Real, index: int = -1) -> PyTree:
    """f rows of m, plus `strength` at one flat `index` of the tree (El Mhamdi et al. 2018).

    >>> one_coordinate(jnp.ones((3, 2)), f=1, strength=5.0)
    Array([[1., 6.]], dtype=float32)
    """
    return OneCoordinate(f, strength, index)(honest)
