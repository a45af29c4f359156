"""The attacks of Fang et al. 2020, which push each coordinate against the sign of the honest mean."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.attacks.knowledge import all_honest, deviation, is_partial
from jaxrobust.engine import Attack, Context, Count, Forgery, Mask, PyTree, Real, Rows, check_real

Partial = Literal["repeat", "grow"]

_LEAST_STRENGTH = 1e-5
_MOST_HALVINGS = 128


def _sum_to_nearest(distances: Array, count: Count) -> Array:
    to_others = jnp.where(jnp.eye(len(distances), dtype=bool), jnp.inf, distances)
    return jnp.sum(jnp.where(engine.lowest(to_others, count) > 0, distances, 0), axis=1)


def _strength(known: Rows, signs: Array, fewest: Count, most: Count, room: int) -> Array:
    """The l at which Krum, on the known rows and copies of -l signs, picks a copy, with as few as suffice."""
    neighbors = known.count - 2  # n - f - 2, with the copies as f
    between, squares = (
        engine.squared_distances(known),
        known.where_present(engine.squared_distances_to(known, None), 0),
    )
    tightest = jnp.min(known.where_present(_sum_to_nearest(engine.safe_sqrt(between), neighbors), jnp.inf))
    along, signs_square = engine.inner_products(known, signs), jnp.sum(signs**2)

    def strength_at(copies: Array, halvings: Array) -> Array:
        spare = jnp.maximum(known.count - copies - 1, 1).astype(known.dtype)
        start = (tightest / spare + engine.safe_sqrt(jnp.max(squares))) / math.sqrt(max(known.d, 1))
        return start * jnp.ldexp(jnp.ones_like(start), -halvings)

    def exhausted(copies: Array, halvings: Array) -> Array:
        return ~(strength_at(copies, halvings) >= _LEAST_STRENGTH) | (halvings >= _MOST_HALVINGS)

    def goes_on(attempt: tuple[Array, Array]) -> Array:
        strength, present = strength_at(*attempt), jnp.arange(room) < attempt[0]
        across = known.where_present(squares + 2 * strength * along + strength**2 * signs_square, jnp.inf)[
            :, None
        ]
        across = jnp.where(present[None], across, jnp.inf)
        among = jnp.where(present[:, None] & present[None], jnp.zeros((), known.dtype), jnp.inf)
        scores = _sum_to_nearest(jnp.block([[between, across], [across.T, among]]), neighbors)
        rejected = ~(scores[len(known)] < jnp.min(known.where_present(scores[: len(known)], jnp.inf)))
        return rejected & ~(exhausted(*attempt) & (attempt[0] >= most))

    def next_attempt(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        copies, halvings = attempt
        anew = exhausted(copies, halvings)
        return jnp.where(anew, copies + 1, copies), jnp.where(anew, 0, halvings + 1)

    zero = engine.filled_like(tightest, (), 0, jnp.int32)
    return strength_at(*lax.while_loop(goes_on, next_attempt, (zero + fewest, zero)))


class FangKrum(Attack, name="fang_krum"):
    """Against the sign of the mean, halved until Krum picks it."""

    bound = "n >= 2f + 3"

    partial: Partial = "repeat"

    def forge(self, honest: Rows, context: Context) -> Forgery:
        f, signs = context["attackers"], jnp.sign(engine.row_mean(honest))
        strength = _strength(all_honest(honest, context), signs, f, f, self.f)
        if self.partial == "grow" and (partial := is_partial(honest, context)) is not False:
            context.require(
                (honest.count >= 3) >= partial,
                f"needs 3 known rows for partial=grow, got {len(honest)}; use partial=repeat",
            )
            strength = jnp.where(partial, _strength(honest, signs, 1, f, self.f), strength)
        return Forgery(-strength * signs)


def fang_krum(
    honest: PyTree, *, f: int, n: int | None = None, partial: Partial = "repeat", present: Mask = None
) -> PyTree:
    """f rows of -l sign m. From the paper's upper bound, l halves until Krum picks an attacker or l < 1e-5.

    With partial knowledge, which is when `n` exceeds the known rows plus f, Krum is simulated on the known rows
    repeated to n - f (`"repeat"`), or as FLPoison does (`"grow"`): on the known rows and one forged row, adding
    one more until the search succeeds. Time O(n^2 d): a halving does not read the data.

    >>> bool(fang_krum(jnp.array([1.0, 2.0, 3.0, 4.0]), f=1)[0] < 0)
    True
    """
    return FangKrum(f, partial)(honest, n=n, present=present)


class FangTrimmedMean(Attack, name="fang_trimmed_mean"):
    """Just beyond the honest extreme, against the sign of the mean."""

    needs = ("key",)

    b: Real = 2.0

    def check(self) -> None:
        check_real(self.name, "b", self.b, least=1, below=jnp.inf)

    def forge(self, honest: Rows, context: Context) -> Forgery:
        mean = engine.row_mean(honest)
        draws = jax.random.uniform(context.key, (self.f, honest.d), honest.dtype)
        edge = jnp.where(mean > 0, *engine.extremes(honest))
        beyond = jnp.where((mean > 0) == (edge > 0), edge / self.b, edge * self.b)
        forged = edge[None] + draws * (beyond - edge)[None]
        if (partial := is_partial(honest, context)) is not False:
            guess = mean[None] - (jnp.sign(mean) * deviation(honest, context, mean, when=partial))[None] * (
                3 + draws
            )
            forged = guess if partial is True else jnp.where(partial, guess, forged)
        return Forgery(forged)


def fang_trimmed_mean(
    honest: PyTree, *, f: int, key: Array, b: Real = 2.0, n: int | None = None, present: Mask = None
) -> PyTree:
    """Where m > 0, uniform between the honest minimum and that value moved down by a factor `b`; else mirrored.

    With partial knowledge, which is when `n` exceeds the known rows plus f, it is uniform from 3 to 4
    deviations off m, against its sign. Each attacker draws its own values. Time O(nd).

    >>> bool(1 <= fang_trimmed_mean(jnp.array([2.0, 5.0]), f=1, key=jax.random.key(0))[0] <= 2)
    True
    """
    return FangTrimmedMean(f, b)(honest, key=key, n=n, present=present)
