"""The attacks of Fang et al. 2020, which push each coordinate against the sign of the honest mean."""

import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.attacks.knowledge import deviation, repeated
from jaxrobust.core.components.attack import Attack, Forgery
from jaxrobust.core.components.checks import check_bound, check_choice, check_real
from jaxrobust.core.components.stages import Context
from jaxrobust.core.engines.geometry import inner_products, row_mean, squared_distances, squared_distances_to
from jaxrobust.core.engines.order import rank_mean
from jaxrobust.core.engines.selection import lowest
from jaxrobust.core.numerics import filled_like, safe_sqrt
from jaxrobust.core.stack.layout import PyTree, Real
from jaxrobust.core.stack.rows import Rows

Partial = Literal["repeat", "grow"]

_LEAST_STRENGTH = 1e-5
_MOST_HALVINGS = 128


def _sum_to_nearest(distances: Array, count: int) -> Array:
    to_others = jnp.where(jnp.eye(len(distances), dtype=bool), jnp.inf, distances)
    return jnp.sum(jnp.where(lowest(to_others, count) > 0, distances, 0), axis=1)


def _strength(known: Rows, signs: Array, fewest: int, most: int) -> Array:
    """The l at which Krum, on the known rows and copies of -l signs, picks a copy, with as few as suffice."""
    neighbors = known.n - 2  # n - f - 2, with the copies as f
    between, squares = squared_distances(known), squared_distances_to(known, None)
    tightest = jnp.min(_sum_to_nearest(safe_sqrt(between), neighbors))
    along, signs_square = inner_products(known, signs), jnp.sum(signs**2)

    def strength_at(copies: Array, halvings: Array) -> Array:
        spare = jnp.maximum(known.n - copies - 1, 1).astype(known.dtype)
        start = (tightest / spare + safe_sqrt(jnp.max(squares))) / math.sqrt(max(known.d, 1))
        return start * jnp.ldexp(jnp.ones_like(start), -halvings)

    def exhausted(copies: Array, halvings: Array) -> Array:
        return ~(strength_at(copies, halvings) >= _LEAST_STRENGTH) | (halvings >= _MOST_HALVINGS)

    def goes_on(attempt: tuple[Array, Array]) -> Array:
        strength, present = strength_at(*attempt), jnp.arange(most) < attempt[0]
        across = (squares + 2 * strength * along + strength**2 * signs_square)[:, None]
        across = jnp.where(present[None], across, jnp.inf)
        among = jnp.where(present[:, None] & present[None], jnp.zeros((), known.dtype), jnp.inf)
        scores = _sum_to_nearest(jnp.block([[between, across], [across.T, among]]), neighbors)
        rejected = jnp.argmin(scores[: known.n + 1]) < known.n
        return rejected & ~(exhausted(*attempt) & (attempt[0] == most))

    def next_attempt(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        copies, halvings = attempt
        anew = exhausted(copies, halvings)
        return jnp.where(anew, copies + 1, copies), jnp.where(anew, 0, halvings + 1)

    zero = filled_like(tightest, (), 0, jnp.int32)
    return strength_at(*lax.while_loop(goes_on, next_attempt, (zero + fewest, zero)))


class FangKrum(Attack, name="fang_krum"):
    """Against the sign of the mean, halved until Krum picks it."""

    bound = "n >= 2f + 3"

    partial: Partial = "repeat"

    def check(self) -> None:
        check_choice(self.name, "partial", self.partial, get_args(Partial))

    def forge(self, honest: Rows, context: Context) -> Forgery:
        n, f = context["n"], self.f
        check_bound(self.name, self.bound, lambda n, f: n >= 2 * f + 3, n, f)
        signs = jnp.sign(row_mean(honest))
        if self.partial == "repeat" or n <= honest.n + f:
            return Forgery(-_strength(repeated(honest, n - f), signs, f, f) * signs)
        if honest.n < 3:
            raise ValueError(
                f"{self.name} needs 3 known rows for partial=grow, got {honest.n}; use partial=repeat"
            )
        return Forgery(-_strength(honest, signs, 1, f) * signs)


def fang_krum(honest: PyTree, *, f: int, n: int | None = None, partial: Partial = "repeat") -> PyTree:
    """f rows of -l sign m. From the paper's upper bound, l halves until Krum picks an attacker or l < 1e-5.

    With partial knowledge, which is when `n` exceeds the known rows plus f, Krum is simulated on the known rows
    repeated to n - f (`"repeat"`), or as FLPoison does (`"grow"`): on the known rows and one forged row, adding
    one more until the search succeeds. Time O(n^2 d): a halving does not read the data.

    >>> bool(fang_krum(jnp.array([1.0, 2.0, 3.0, 4.0]), f=1)[0] < 0)
    True
    """
    return FangKrum(f, partial)(honest, n=n)


class FangTrimmedMean(Attack, name="fang_trimmed_mean"):
    """Just beyond the honest extreme, against the sign of the mean."""

    needs = ("key",)

    b: Real = 2.0

    def check(self) -> None:
        check_real(self.name, "b", self.b, least=1, below=jnp.inf)

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = row_mean(honest)
        draws = jax.random.uniform(context["key"], (self.f, honest.d), honest.dtype)
        if context["n"] > honest.n + self.f:
            return Forgery(
                mean[None] - (jnp.sign(mean) * deviation(self.name, honest, mean))[None] * (3 + draws)
            )
        least, most = (rank_mean(honest, rank, rank + 1).value for rank in (0, honest.n - 1))
        edge = jnp.where(mean > 0, least, most)
        beyond = jnp.where((mean > 0) == (edge > 0), edge / self.b, edge * self.b)
        return Forgery(edge[None] + draws * (beyond - edge)[None])


def fang_trimmed_mean(honest: PyTree, *, f: int, key: Array, b: Real = 2.0, n: int | None = None) -> PyTree:
    """Where m > 0, uniform between the honest minimum and that value moved down by a factor `b`; else mirrored.

    With partial knowledge, which is when `n` exceeds the known rows plus f, it is uniform from 3 to 4
    deviations off m, against its sign. Each attacker draws its own values. Time O(nd).

    >>> bool(1 <= fang_trimmed_mean(jnp.array([2.0, 5.0]), f=1, key=jax.random.key(0))[0] <= 2)
    True
    """
    return FangTrimmedMean(f, b)(honest, key=key, n=n)
