"""Rows that a broken client might send: noise, and constants."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.attacks.knowledge import deviation
from jaxrobust.engine import Attack, Context, Forgery, Mask, PyTree, Real, Rows, check_finite, check_real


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
        noise = self.mean + self.std * jax.random.normal(context.key, (self.f, honest.d), honest.dtype)
        if not self.fitted:
            return Forgery(noise)
        mean = engine.row_mean(honest)
        return Forgery(mean[None] + deviation(honest, context, mean)[None] * noise)


def gaussian(
    honest: PyTree,
    *,
    f: int,
    key: Array,
    mean: Real = 0.0,
    std: Real = 1.0,
    fitted: bool = False,
    present: Mask = None,
) -> PyTree:
    """f rows of noise. With `fitted`, each row is m + s noise, which by default has the honest rows' moments.

    >>> gaussian(jnp.ones((3, 4)), f=2, key=jax.random.key(0)).shape
    (2, 4)
    """
    return Gaussian(f, mean, std, fitted)(honest, key=key, present=present)


class Constant(Attack, name="constant"):
    """One value everywhere, which may be NaN or infinite."""

    value: Real

    def check(self) -> None:
        if isinstance(self.value, str | bool):
            raise TypeError(f"{self.name} needs a real number for value, got value={self.value!r}")

    def forge(self, honest: Rows, context: Context) -> Forgery:
        return Forgery(jnp.full(honest.d, self.value, honest.dtype))


def constant(honest: PyTree, *, f: int, value: Real, present: Mask = None) -> PyTree:
    """f rows that hold `value` everywhere.

    >>> constant(jnp.ones((3, 2)), f=1, value=jnp.nan)
    Array([[nan, nan]], dtype=float32)
    """
    return Constant(f, value)(honest, present=present)
