"""Rows that a broken client might send: noise, and constants."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.attacks.knowledge import deviation
from jaxrobust.core.components.attack import Attack, Forgery
from jaxrobust.core.components.checks import check_finite, check_real
from jaxrobust.core.components.stages import Context
from jaxrobust.core.engines.geometry import row_mean
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows


class Gaussian(Attack, name="gaussian"):
    """Gaussian noise, different for each attacker."""

    needs = ("key",)

    mean: Real = 0.0
    std: Real = 1.0
    fitted: bool = False

    def check(self) -> None:
        check_finite(self.name, "mean", self.mean)
        check_real(self.name, "std", self.std, least=0, below=jnp.inf)

    def forge(self, honest: Rows, context: Context) -> Forgery:
        noise = self.mean + self.std * jax.random.normal(context["key"], (self.f, honest.d), honest.dtype)
        if not self.fitted:
            return Forgery(noise)
        mean = row_mean(honest)
        return Forgery(mean[None] + deviation(self.name, honest, mean)[None] * noise)


def gaussian(
    honest: PyTree, *, f: int, key: Array, mean: Real = 0.0, std: Real = 1.0, fitted: bool = False
) -> PyTree:
    """f rows of noise. With `fitted`, each row is m + s noise, which by default has the honest rows' moments.

    >>> gaussian(jnp.ones((3, 4)), f=2, key=jax.random.key(0)).shape
    (2, 4)
    """
    return Gaussian(f, mean, std, fitted)(honest, key=key)


class Constant(Attack, name="constant"):
    """One value everywhere, which may be NaN or infinite."""

    value: Real

    def check(self) -> None:
        if isinstance(self.value, str | bool):
            raise TypeError(f"{self.name} needs a real number for value, got value={self.value!r}")

    def forge(self, honest: Rows, context: Context) -> Forgery:
        return Forgery(jnp.full(honest.d, self.value, honest.dtype))


def constant(honest: PyTree, *, f: int, value: Real) -> PyTree:
    """f rows that hold `value` everywhere.

    >>> constant(jnp.ones((3, 2)), f=1, value=jnp.nan)
    Array([[nan, nan]], dtype=float32)
    """
    return Constant(f, value)(honest)
