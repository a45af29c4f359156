"""The server as an adaptive attacker simulates it: what would the rule make of these forged rows?"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust.attacks.knowledge import repeated
from jaxrobust.attacks.line_search import maximise
from jaxrobust.core.components.attack import as_sent
from jaxrobust.core.components.component import in_dtype
from jaxrobust.core.components.stages import Context, require_update
from jaxrobust.core.engines.columns import to_stack
from jaxrobust.core.engines.geometry import measured, row_mean, squared_distances_to
from jaxrobust.core.functions import join_stacks
from jaxrobust.core.numerics import clip_factors, length, safe_divide, safe_sqrt
from jaxrobust.core.stack.layout import Real
from jaxrobust.core.stack.rows import Rows

Score = Callable[[Array], Array]

_DEFAULT_RADII = 100.0
_GRID_RADII = (0.05, 0.35, 0.55, 0.75, 1.0, 1.4, 2.5, 8.0)  # most rules begin to reject near one radius
GRID_POINTS = 2 * (len(_GRID_RADII) + 1)
_GUESSED_KEYS = 4
_ATTACKERS_OWN = ("against", "rule_state", "sparsifier", "sparsifier_key", "key", "n")


def radius_and_limit(known: Rows, mean: Array, max_distance: Real | None) -> tuple[Array, Array]:
    """The farthest honest row's distance from the mean, and how far from it a search may go."""
    radius = safe_sqrt(jnp.max(squared_distances_to(known, mean)))
    return radius, _DEFAULT_RADII * radius if max_distance is None else jnp.full_like(radius, max_distance)


class Simulation:
    """Scores forged rows, given as offsets from the honest mean. No derivative flows back into its inputs."""

    def __init__(
        self, known: Rows, f: int, context: Context, max_distance: Real | None, max_norm: Real | None = None
    ) -> None:
        known, max_distance, self._max_norm = lax.stop_gradient((known, max_distance, max_norm))
        values = {name: value for name, value in context.values.items() if name != "n"}
        self.context = Context(context.owner, (), {**lax.stop_gradient(values), "n": context["n"]})
        self.known, self.f = known, f
        self.mean = row_mean(known)
        self.radius, self.limit = radius_and_limit(known, self.mean, max_distance)
        self._honest = to_stack(repeated(known, context["n"] - f))
        self._rule = in_dtype(self.context["against"], known.dtype)

    def within_reach(self, offsets: Array) -> Array:
        return offsets * clip_factors(length(offsets), self.limit)[:, None]

    def rows_at(self, offsets: Array) -> Array:
        """The forged rows for `(d,)` or `(f, d)` offsets, within the limits."""
        rows = self.mean[None] + self.within_reach(jnp.atleast_2d(offsets))
        return rows if self._max_norm is None else rows * clip_factors(length(rows), self._max_norm)[:, None]

    def score(self, score: Score, offsets: Array, temperature: Array | None = None) -> Array:
        """The score of the rule's result, exact or smooth. `score` may return an array."""
        forged = as_sent(self.rows_at(offsets), self.f, self.known.layout, self.context)
        rows = Rows.of(join_stacks(self._honest, forged))
        return self._expected(score, dataclasses.replace(rows, temperature=temperature))

    def _expected(self, score: Score, rows: Rows) -> Array:
        state = self.context.get("rule_state", self._rule.initial_state(rows.layout, rows.n))
        values = {name: value for name, value in self.context.values.items() if name not in _ATTACKERS_OWN}

        def with_key(key: Array | None) -> Array:
            context = Context(self._rule.name, state, values if key is None else {**values, "key": key})
            return score(require_update(self._rule._run(rows, context)))

        key = self.context.get("key")
        if key is None or not self._rule._is_random():
            return with_key(None)
        # The server's key is secret, so the attacker averages over guesses.
        guesses = jax.random.split(jax.random.fold_in(key, 0xA77AC), _GUESSED_KEYS)
        return jnp.mean(lax.map(with_key, guesses), axis=0)

    def _along(self, score: Score, direction: Array) -> Callable[[Array], Array]:
        """The score at a share, from -1 to 1, of the limit along a unit direction."""
        layout, known = self.known.layout, self.known.n
        if (
            self.context.get("sparsifier") is not None
            or self._max_norm is not None
            or layout != layout.widened()
        ):
            return lambda share: self.score(score, share * self.limit * direction)
        # Every candidate is a mixture of the honest rows and one far point, so all share one Gram matrix.
        far = layout.unflatten((self.mean + self.limit * direction)[None])
        span = measured(Rows.of(join_stacks(self._honest, far)), origin=True)
        points = jnp.eye(span.n, dtype=span.dtype)
        mean = jnp.sum(points[:known], axis=0) / known

        def at(share: Array) -> Array:
            forged = jnp.tile((1 - share) * mean + share * points[-1], (self.f, 1))
            return self._expected(
                score, span.mixed(jnp.concatenate([points[:-1], forged]), jnp.ones(span.n, bool))
            )

        return at

    def best_along(self, score: Score, direction: Array, evaluations: int) -> tuple[Array, Array]:
        """The signed share of the limit that scores best along a unit direction, and its score."""
        radii = jnp.asarray(_GRID_RADII, self.mean.dtype)
        # Under a tight limit the grid shrinks with it, and keeps its points apart.
        most = radii**0.5 / (radii[-1] ** 0.5 * 1.25)
        shares = jnp.where(
            self.radius > 0, jnp.minimum(radii * safe_divide(self.radius, self.limit), most), most
        )
        shares = jnp.append(shares, 1)
        return maximise(
            self._along(score, lax.stop_gradient(direction)), jnp.concatenate([shares, -shares]), evaluations
        )

    def distance_from_mean(self, update: Array) -> Array:
        return length(update - self.mean)
