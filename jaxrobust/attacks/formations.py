"""How several attackers share out one direction, and the search for the formation that a rule lets through.

Attackers who all send one vector are easy to catch for a rule that punishes similarity. In a formation they keep a
common share of the direction, and differ in the rest.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.attacks.knowledge import deviation
from jaxrobust.attacks.search import Judge, Simulation, candidate_at, nan_as_worst
from jaxrobust.engine import Real


class Formation(NamedTuple):
    """Where each attacker stands. With the defaults, all send the honest mean plus a multiple of the direction.

    Attributes:
        strength: The length of an attacker's push, in typical distances of an honest update from the origin below.
        origin: The multiple of the honest mean from which they push. A rule that judges by angle or norm looks from 0.
        signs: The share of the line that is the direction's signs times the honest deviation, which suits
            coordinate-wise rules. The rest is the direction itself.
        spread: One minus the cosine between two pushes. What sets them apart sums to zero over the attackers.
        roles: What sets them apart. At 0 it is noise, and at 1 each attacker takes over a part of the coordinates.
        disguise: How far each moves towards an honest update of its own, among those farthest along the direction.
        stagger: The logarithm of the ratio of the longest push to the shortest.
        decoy: Above one half, the last attacker sends an outlier, to draw the rule's attention from the others.
    """

    strength: Real
    origin: Real = 1.0
    signs: Real = 0.0
    spread: Real = 0.0
    roles: Real = 0.0
    disguise: Real = 0.0
    stagger: Real = 0.0
    decoy: Real = 0.0


_NEAR, _FAR = (
    1.0,
    25.0,
)  # Each is the middle of a range of strengths, which reaches four times as far each way.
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
)
_LEAST = Formation(0.02, origin=-1.0)
_MOST = Formation(100.0, origin=2.0, signs=1.0, spread=1.3, roles=1.0, disguise=1.0, stagger=3.0, decoy=1.0)
_STRIDES = Formation(0.0, origin=0.5, signs=0.4, spread=0.25, roles=0.5, disguise=0.3, stagger=0.5, decoy=1.0)

_STRENGTHS_TRIED = 6
_GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio, whose multiples fill the 32-bit range most evenly


class Trial(NamedTuple):
    """One line search, or a table of them.

    Attributes:
        formation: The fields of a `Formation`, as an array.
        reach: The factor by which the search may lower or raise its strength.
    """

    formation: Array
    reach: Array


def fresh_trials(dtype: np.dtype) -> Trial:
    """A wide search for each of the `FORMATIONS`."""
    return Trial(jnp.asarray(np.array(FORMATIONS), dtype), jnp.full(len(FORMATIONS), 4, dtype))


def next_trials(formation: Array, turn: Array) -> tuple[Trial, Array]:
    """The trials of a search that goes on from round to round, and how many of them are due.

    The first turn tries all the `FORMATIONS`. A later one tries the formation in use, one that differs from it in one
    field, and the next of the `FORMATIONS`.
    """
    dtype, fields = formation.dtype, np.arange(len(formation), dtype=np.int32)
    stride = jnp.asarray(_STRIDES, dtype) * jnp.sin(turn.astype(dtype))  # of either sign, and never the same
    neighbour = formation + jnp.where(fields == 1 + turn % (len(fields) - 1), stride, 0)
    neighbour = jnp.clip(neighbour, jnp.asarray(_LEAST, dtype), jnp.asarray(_MOST, dtype))
    fresh = fresh_trials(dtype)
    order = (turn + jnp.arange(len(FORMATIONS), dtype=jnp.int32)) % len(FORMATIONS)
    trials = Trial(
        jnp.concatenate([formation[None], neighbour[None], fresh.formation[order]]),
        jnp.concatenate([jnp.asarray([1.4, 1.6], dtype), fresh.reach]),
    )
    return trials, jnp.where(turn == 0, np.int32(len(trials.reach)), 3)


class Found(NamedTuple):
    """An outcome of a search: its value, the rule's result, the `(f, d)` offsets and their formation."""

    value: Array
    update: Array
    offsets: Array
    formation: Array

    def or_better(self, other: "Found") -> "Found":
        better: Found = engine.where_tree(other.value > self.value, other, self)
        return better


class _Ground:
    """Turns formations about a unit direction into offsets from the honest mean."""

    def __init__(self, server: Simulation, direction: Array) -> None:
        known, self._server, self._direction = server.known, server, direction
        self._deviation = deviation(known, server.context, server.mean)
        self._signs = engine.unit(jnp.sign(direction) * self._deviation)
        ahead = known.where_present(engine.inner_products(known, direction, about=server.mean), -jnp.inf)
        self._places = jnp.arange(server.f, dtype=jnp.int32)
        leaders = jnp.argsort(-ahead)[self._places % known.count]
        self._disguises = jax.vmap(lambda leader: engine.row(known, leader) - server.mean)(leaders)

    def _parts(self, line: Array, roles: Array, count: Array) -> Array:
        """Vectors of about unit length that sum to zero over the first `count` attackers.

        Each coordinate belongs to the same attacker in every round, so that their histories differ too.
        """
        hashed = jnp.arange(len(line), dtype=jnp.uint32) * np.uint32(_GOLDEN)
        lots = ((hashed >> 16) * (2 * count).astype(jnp.uint32) >> 16).astype(jnp.int32)
        noise = engine.unit(jnp.where(lots % 2 == 0, self._deviation, -self._deviation))
        size = count.astype(line.dtype)
        shares = jnp.where(lots[None] // 2 == self._places[:, None], size - 1, -1)
        return (
            shares
            * engine.unit((1 - roles) * noise + roles * line)[None]
            * lax.rsqrt(jnp.maximum(size - 1, 1))
        )

    def line_of(self, formation: Formation) -> tuple[Array, Array]:
        """The offsets at a strength of zero, and their change for each unit of strength."""
        server, dtype = self._server, self._direction.dtype
        attackers = jnp.asarray(server.context["attackers"], jnp.int32)
        count = jnp.where((formation.decoy > 0.5) & (attackers > 1), attackers - 1, attackers)
        others = jnp.maximum(count - 1, 1).astype(dtype)

        line = engine.unit((1 - formation.signs) * self._direction + formation.signs * self._signs)
        apart = jnp.clip(formation.spread * (1 - 1 / count.astype(dtype)), 0, 0.98)
        parts = self._parts(line, jnp.asarray(formation.roles), count)
        pushes = jnp.sqrt(1 - apart) * line[None] + jnp.sqrt(apart) * parts

        shift = (formation.origin - 1) * server.mean
        typical = jnp.hypot(engine.length(self._deviation), engine.length(shift))
        lengths = typical * jnp.exp(-formation.stagger * self._places.astype(dtype) / others)
        # The decoy stands across the line, so it does not undo the others' work if the rule keeps it.
        outlier = server.limit * engine.unit(jnp.roll(line, 1) * self._deviation)
        is_decoy = (self._places >= count)[:, None]
        start = jnp.where(is_decoy, outlier[None], shift[None] + formation.disguise * self._disguises)
        return start, jnp.where(is_decoy, 0, lengths[:, None] * pushes)


def best_formation(
    server: Simulation,
    judge: Judge,
    direction: Array,
    trials: Trial,
    due: int | Array,
    last: Array | None = None,
) -> Found:
    """The best outcome of the first `due` trials. The rule is traced once.

    Args:
        server: The simulated server.
        judge: Gives the value of `(f, d)` offsets from the honest mean, and the rule's result on them.
        direction: The unit vector that the attackers share out.
        trials: The formations to try.
        due: How many of them to try.
        last: Offsets to try as they are, after the formations. If they win, the best formation is reported with them.
    """
    ground, zero = _Ground(server, direction), jnp.zeros_like(server.radius)

    def run_trial(index: Array, best: Found) -> Found:
        trial = Trial(trials.formation[index], trials.reach[index])
        start, slope = ground.line_of(Formation(*trial.formation))
        tries: int | Array = _STRENGTHS_TRIED
        if last is not None:
            start, slope, tries = engine.where_tree(index == due, (last, 0 * slope, 1), (start, slope, tries))

        # The value grows with the strength until the rule objects, so this climbs from the weak end in halving steps.
        def try_stronger(step: Array, kept: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            strength = kept[2] * jnp.where(step == 0, 1, trial.reach ** (2 * 0.5 ** step.astype(zero.dtype)))
            value, update = judge(start + strength * slope)
            return engine.where_tree(nan_as_worst(value) > kept[0], (value, update, strength), kept)

        weakest = trial.formation[0] / trial.reach + zero
        value, update, strength = lax.fori_loop(
            0, tries, try_stronger, (zero - math.inf, best.update, weakest)
        )
        formation = trial.formation.at[0].set(jnp.clip(strength, _LEAST.strength, _MOST.strength))
        formation = jnp.where(index == due, best.formation, formation)
        return best.or_better(Found(value, update, start + strength * slope, formation))

    nothing = Found(
        zero - math.inf,
        server.mean,
        engine.filled_like(zero, (server.f, len(direction))),
        candidate_at(trials.formation, jnp.int32(0)) + zero,
    )
    found: Found = lax.fori_loop(0, due + int(last is not None), run_trial, nothing)
    return found
