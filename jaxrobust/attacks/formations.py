"""How several attackers share out one direction, and the search for the formation that a rule lets through.

Attackers who all send one vector are easy to catch for a rule that punishes similarity. In a formation they keep a
common share of the direction, and differ in the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.attacks.knowledge import deviation
from jaxrobust.attacks.search import Judge, Simulation, nan_as_worst
from jaxrobust.engine import Count, Real


class Formation(NamedTuple):
    """Where each attacker stands. With the defaults, all send the honest mean plus a multiple of the direction.

    Attributes:
        strength: The length of an attacker's push, relative to the honest updates' distance from where it starts.
        origin: The multiple of the honest mean at which it starts. A rule that judges by angle or norm looks from 0.
        signs: How much of the direction is replaced by its signs times the honest deviation, which suits
            coordinate-wise rules.
        tilt: The power of the honest deviation by which the direction is weighted, for a rule that scales coordinates.
        spread: One minus the cosine between two pushes. What sets them apart sums to zero over the attackers.
        roles: What sets them apart. At 0 it is noise, and at 1 each attacker takes over a part of the coordinates.
        disguise: How far each moves towards an honest update of its own, among those farthest along the direction.
        stagger: The logarithm of the ratio of the longest push to the shortest.
        decoy: Above one half, the last attacker sends an outlier, to draw the rule's attention from the others.
    """

    strength: Real
    origin: Real = 1.0
    signs: Real = 0.0
    tilt: Real = 0.0
    spread: Real = 0.0
    roles: Real = 0.0
    disguise: Real = 0.0
    stagger: Real = 0.0
    decoy: Real = 0.0


_NEAR, _FAR = 1.0, 25.0
FORMATIONS = (
    Formation(_NEAR),
    Formation(_NEAR, signs=1.0),
    Formation(_FAR),
    Formation(_NEAR, origin=0.0, spread=1.0, roles=1.0),
    Formation(_FAR, signs=1.0),
    Formation(_NEAR, spread=0.5),
    Formation(_FAR, origin=0.0, spread=1.0, roles=1.0),
    Formation(_NEAR, origin=0.0),
    Formation(_NEAR, decoy=1.0),
    Formation(_FAR, signs=1.0, spread=0.7),
    Formation(_NEAR, disguise=0.7),
    Formation(_FAR, spread=1.15),
    Formation(_NEAR, spread=1.0),
    Formation(_FAR, stagger=1.5),
    Formation(_NEAR, origin=0.0, spread=0.6),
    Formation(_FAR, decoy=1.0),
    Formation(_NEAR, signs=1.0, spread=0.5),
    Formation(_NEAR, spread=1.0, decoy=1.0),
    Formation(_NEAR, tilt=1.5),
    Formation(_FAR, tilt=-1.0),
)
# For each field, its least and greatest value, and the most by which a neighbouring formation changes it.
_RANGES = {
    "strength": (0.02, 100, 0),
    "origin": (-1, 2, 0.5),
    "signs": (0, 1, 0.4),
    "tilt": (-3, 3, 0.8),
    "spread": (0, 1.3, 0.25),
    "roles": (0, 1, 0.5),
    "disguise": (0, 1, 0.3),
    "stagger": (0, 3, 0.5),
    "decoy": (0, 1, 1),
}
_LEAST, _MOST, _STRIDES = np.transpose([_RANGES[field] for field in Formation._fields])

# The factors by which a line search may lower or raise the strength.
_FRESH_REACH, _KEPT_REACH, _NEIGHBOURS_REACH, _LAST_REACH = 4.0, 1.4, 1.6, 1.2
_STRENGTHS_TRIED = 6
_STRENGTHS_TRIED_AHEAD = 4  # Each takes several simulated rounds.
_GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio, whose multiples fill the 32-bit range most evenly


class Trials(NamedTuple):
    """Line searches, each with the fields of a `Formation` and a reach. Only the first `due` take place."""

    formations: Array
    reaches: Array
    due: Count


def all_trials(dtype: np.dtype) -> Trials:
    """A wide search for each of the `FORMATIONS`."""
    count = len(FORMATIONS)
    return Trials(jnp.asarray(np.array(FORMATIONS), dtype), jnp.full(count, _FRESH_REACH, dtype), count)


def next_trials(formation: Array, turn: Array) -> Trials:
    """The trials of a search that goes on from round to round.

    The first turn tries all the `FORMATIONS`. A later one tries the formation in use, one that differs from it in one
    field, and the next of the `FORMATIONS`.
    """
    dtype, fields, fresh = (
        formation.dtype,
        np.arange(len(formation), dtype=np.int32),
        all_trials(formation.dtype),
    )
    stride = _STRIDES.astype(dtype) * jnp.sin(turn.astype(dtype))  # of either sign, and never the same twice
    neighbour = formation + jnp.where(fields == 1 + turn % (len(fields) - 1), stride, 0)
    kept = jnp.clip(jnp.stack([formation, neighbour]), _LEAST[None].astype(dtype), _MOST[None].astype(dtype))
    order = (turn + jnp.arange(len(FORMATIONS), dtype=jnp.int32)) % len(FORMATIONS)
    reaches = jnp.concatenate([jnp.asarray([_KEPT_REACH, _NEIGHBOURS_REACH], dtype), fresh.reaches])
    due = jnp.where(turn == 0, np.int32(len(reaches)), len(kept) + 1)
    return Trials(jnp.concatenate([kept, fresh.formations[order]]), reaches, due)


class Found(NamedTuple):
    """An outcome of a search: its value, the rule's result, the `(f, d)` offsets and their formation."""

    value: Array
    update: Array
    offsets: Array
    formation: Array

    def or_better(self, other: "Found") -> "Found":
        better: Found = engine.where_tree(other.value > self.value, other, self)
        return better


def _normalised(vector: Array) -> Array:
    """`engine.unit` for a vector of moderate length, which takes one pass fewer."""
    return engine.safe_divide(vector, engine.length(vector))


class Deployment:
    """Turns formations about a unit direction into offsets from the honest mean."""

    def __init__(self, server: Simulation, direction: Array) -> None:
        known, self._server, self._direction = server.known, server, direction
        deviations = deviation(known, server.context, server.mean)
        self._dispersion = engine.length(deviations)
        self._profile = engine.safe_divide(deviations, self._dispersion)
        self._places = jnp.arange(server.f, dtype=jnp.int32)
        ahead = known.where_present(engine.inner_products(known, direction, about=server.mean), -jnp.inf)
        leaders = jnp.argsort(-ahead)[self._places % known.count]
        self._disguises = jax.vmap(lambda leader: engine.row(known, leader) - server.mean)(leaders)

    def _common(self, formation: Formation) -> Array:
        """The unit vector that all attackers share."""
        sizes = self._profile + 0.1 * len(self._profile) ** -0.5  # Some coordinates have no deviation at all.
        tilted = _normalised(self._direction * (sizes * len(sizes) ** 0.5) ** formation.tilt)
        return _normalised(tilted + formation.signs * (jnp.sign(self._direction) * self._profile - tilted))

    def line_of(self, formation: Formation) -> tuple[Array, Array]:
        """The offsets at a strength of zero, and their change for each unit of strength."""
        server, common = self._server, self._common(formation)
        attackers = jnp.asarray(server.context["attackers"], jnp.int32)
        pushing = jnp.where((formation.decoy > 0.5) & (attackers > 1), attackers - 1, attackers)
        count = pushing.astype(common.dtype)
        others = jnp.maximum(count - 1, 1)

        # A coordinate has the same owner and sign in every round, so that the attackers' histories differ too.
        hashes = jnp.arange(len(common), dtype=jnp.uint32) * np.uint32(_GOLDEN) >> 16
        lots = (hashes * (2 * pushing).astype(jnp.uint32) >> 16).astype(jnp.int32)
        noise = jnp.where(lots % 2 == 0, self._profile, -self._profile)
        shares = jnp.where(lots[None] // 2 == self._places[:, None], count - 1, -1) * lax.rsqrt(others)
        parts = shares * _normalised(noise + formation.roles * (common - noise))[None]
        apart = jnp.clip(formation.spread * (1 - 1 / count), 0, 0.98)
        pushes = jnp.sqrt(1 - apart) * common[None] + jnp.sqrt(apart) * parts

        shift = (formation.origin - 1) * server.mean
        lengths = jnp.hypot(self._dispersion, engine.length(shift))
        lengths *= jnp.exp(-formation.stagger * self._places.astype(common.dtype) / others)
        # A decoy sends noise, which does not undo the others' work if the rule keeps it.
        is_decoy = (self._places >= pushing)[:, None]
        start = jnp.where(
            is_decoy, server.limit * noise[None], shift[None] + formation.disguise * self._disguises
        )
        return start, jnp.where(is_decoy, 0, lengths[:, None] * pushes)


def best_formation(
    server: Simulation, judge: Judge, direction: Array, trials: Trials, last: Array | None = None
) -> Found:
    """The best outcome of the trials. The rule is traced once, however many there are.

    Args:
        server: The simulated server.
        judge: Gives the value of `(f, d)` offsets from the honest mean, and the rule's result on them.
        direction: The unit vector that the attackers share out.
        trials: The formations to try.
        last: Offsets to try too, as they are and a little scaled. If they win, the best formation is kept for later.
    """
    deployment, zero = Deployment(server, direction), jnp.zeros_like(server.radius)
    tries = _STRENGTHS_TRIED if judge.rounds == 1 else _STRENGTHS_TRIED_AHEAD

    def run_trial(index: Array, best: Found) -> Found:
        formation, is_last = trials.formations[index], index == trials.due
        line = *deployment.line_of(Formation(*formation)), formation[0], trials.reaches[index]
        if last is not None:
            line = engine.where_tree(is_last, (zero, last, zero + 1, zero + _LAST_REACH), line)
        start, slope, middle, reach = line

        # The value grows with the strength until the rule objects, so this climbs from the weak end in halving steps.
        def try_stronger(step: Array, kept: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            strength = kept[2] * jnp.where(step == 0, 1, reach ** (2 * 0.5 ** step.astype(zero.dtype)))
            value, update = judge(start + strength * slope)
            stronger: tuple[Array, Array, Array] = engine.where_tree(
                nan_as_worst(value) > kept[0], (value, update, strength), kept
            )
            return stronger

        weakest = zero - jnp.inf, best.update, zero + middle / reach
        value, update, strength = lax.fori_loop(0, tries, try_stronger, weakest)
        formation = jnp.where(is_last, best.formation, formation.at[0].set(strength))
        return best.or_better(Found(value, update, start + strength * slope, formation))

    honest = engine.filled_like(zero, (server.f, len(direction)))
    nothing = Found(zero - jnp.inf, server.mean, honest, zero + trials.formations[0])
    found: Found = lax.fori_loop(0, trials.due + int(last is not None), run_trial, nothing)
    return found
