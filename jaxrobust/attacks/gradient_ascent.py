"""Updates of any form, optimised against a given rule by gradient ascent."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrobust import engine
from jaxrobust.attacks.formations import Found, all_trials, best_formation
from jaxrobust.attacks.knowledge import deviation, farthest
from jaxrobust.attacks.search import (
    Judge,
    Score,
    Simulation,
    candidate_at,
    climb,
    nan_as_worst,
    refusing_derivatives,
)
from jaxrobust.engine import (
    Attack,
    Context,
    Forgery,
    PyTree,
    Real,
    Rows,
    check_choice,
    check_count,
    check_real,
    named_by,
    nested,
    static,
)

Objective = Literal["distance", "oppose", "target"] | Callable[..., Array] | None

_START_EVALUATIONS = 64


def _best_extremes(server: Simulation, score: Score) -> Array:
    """In each coordinate, the honest extreme that scores better, which is optimal against an order statistic."""
    sides = jnp.stack(engine.extremes(server.known)) - server.mean[None]
    low, high = lax.map(functools.partial(server.score, lambda update: update), sides)
    slope = jax.grad(score)(low / 2 + high / 2)
    return jnp.where(slope * (high - low) > 0, sides[1], sides[0])


def _starts(server: Simulation, score: Score) -> tuple[Array, Array]:
    """The fixed attacks, each at its best strength, as offsets from the honest mean, and their scores."""
    known, mean = server.known, server.mean
    spread = deviation(known, server.context, mean)
    sides = _best_extremes(server, score)
    outlier = engine.row(known, farthest(known, mean)[0]) - mean
    directions = [spread, mean, jnp.sign(mean), sides, outlier, jax.grad(score)(mean)]
    units = jax.vmap(engine.unit)(jnp.stack(directions))
    shares, _ = lax.map(lambda direction: server.best_along(score, direction, _START_EVALUATIONS), units)
    tuned = jnp.concatenate([(shares * server.limit)[:, None] * units, sides[None]])

    def candidate(index: Array) -> Array:
        line = candidate_at(tuned, index - len(known))
        return jnp.where(index < len(known), engine.row(known, index) - mean, line)

    values = nan_as_worst(
        lax.map(lambda index: server.score(score, candidate(index)), jnp.arange(len(known) + len(tuned)))
    )
    copy = jnp.argmax(known.where_present(values[: len(known)], -jnp.inf))
    return jnp.concatenate([tuned, candidate(copy)[None]]), jnp.append(values[len(known) :], values[copy])


class Optimize(Attack, name="optimize"):
    """Updates that are optimised against a given rule by gradient ascent, one for each attacker.

    The formula, the arguments and the paper are those of [`optimize`][jaxrobust.attacks.optimize].

    `info["objective"]` is the objective that the forged updates reached on the simulated rule in this round.
    """

    title = "gradient ascent"
    needs = ("against", "key")
    takes = named_by("objective")

    objective: Objective = static(default=None)
    target: PyTree = nested(default=None)
    steps: int = 20
    starts: int = 3
    temperature: Real = 0.1
    max_distance: Real | None = None
    max_norm: Real | None = None
    foresight: int | None = None

    def check(self) -> None:
        if callable(self.objective):
            self._set("objective", engine.plain_callable(self.objective, "an objective"))
        elif self.objective is not None:
            check_choice(self.name, "objective", self.objective, ("distance", "oppose", "target"))
        if (self.target is None) == (self.objective == "target") and (self.objective is not None):
            raise ValueError(
                f"{self.name} takes objective='target' and target= together; pass both or neither"
            )
        check_count(self.name, "steps", self.steps)
        check_count(self.name, "starts", self.starts, least=1)
        if self.foresight is not None:
            check_count(self.name, "foresight", self.foresight, least=1)
        for name in ("temperature", "max_distance", "max_norm"):
            check_real(self.name, name, getattr(self, name), above=0, below=jnp.inf)

    def _score(self, server: Simulation) -> Score:
        layout, objective = server.known.layout, self.objective
        if callable(objective):
            context = server.context.at(self, (), honest_mean=layout.unflatten(server.mean))
            return lambda update: jnp.asarray(context.call(objective, layout.unflatten(update)), update.dtype)
        if self.target is not None:
            target = layout.flatten(self.target, "target")
            return lambda update: -engine.length(update - target)
        if objective == "oppose":
            return lambda update: jnp.sum((server.mean - update) * engine.unit(server.mean))
        return server.distance_from_mean

    def forge(self, honest: Rows, context: Context) -> Forgery:
        server = Simulation(honest, self.f, context, self.max_distance, self.max_norm)
        score = refusing_derivatives(self.name, self)._score(server)
        judge = Judge(server, score, self.foresight)
        lines, values = _starts(server, score)
        uphill = engine.unit(server.score(jax.grad(score), candidate_at(lines, jnp.argmax(values))))
        apart = best_formation(server, judge, uphill, all_trials(honest.dtype))
        values = nan_as_worst(jnp.append(values, score(apart.update)))
        values, chosen = lax.top_k(values, min(self.starts, len(values)))

        def ascend(best: Found, start: tuple[Array, Array, Array]) -> tuple[Found, None]:
            index, value, key = start
            offsets = jnp.where(index < len(lines), candidate_at(lines, index)[None], apart.offsets)
            offsets, _ = climb(
                server, score, offsets, value, key, steps=self.steps, temperature=self.temperature, turn=1.0
            )
            return best.or_better(Found(*judge(offsets), offsets, best.formation)), None

        best, _ = lax.scan(ascend, apart, (chosen, values, jax.random.split(context.key, len(chosen))))
        best = refusing_derivatives(self.name, best)
        return Forgery(server.rows_at(best.offsets), info={"objective": score(best.update)})


def optimize(
    honest: PyTree,
    *,
    f: int,
    against: Any,
    key: Array,
    objective: Objective = None,
    target: PyTree = None,
    steps: int = 20,
    starts: int = 3,
    temperature: Real = 0.1,
    max_distance: Real | None = None,
    max_norm: Real | None = None,
    foresight: int | None = None,
    **context: Any,
) -> PyTree:
    r"""Updates that are optimised against a given rule by gradient ascent, one for each attacker.

    $$ \max_{b_1, \dots, b_f} J(\mathrm{rule}(x_1, \dots, x_{n-f}, b_1, \dots, b_f)) $$

    The attack first tunes the strength of several fixed attacks, and of formations in which the attackers spread
    out, split into roles or sacrifice a decoy. From the best of those it climbs the gradient of a smoothed version
    of the rule, and it returns the updates that scored best on the exact rule. If the step is given a `sparsifier`,
    the search passes its candidates through that too. It is a local search, so its damage is a lower bound.

    The search has no derivative, so differentiating the forged updates raises an error.

    Args:
        honest: A stack of the honest updates that the attacker knows.
        f: The number of updates to forge.
        against: The aggregation rule to attack, which may be a component, a chain or a plain callable.
        key: The random key of the search.
        objective: The function $J$ of the aggregate. `"distance"`, the default, is its distance from the
            honest mean. `"oppose"` is how far it falls behind the honest mean along that mean's direction,
            and `"target"` is its nearness to `target`. It may also be any callable `update -> scalar`, which
            receives `honest_mean`, and keywords such as `params`, if it names them.
        target: The update that the aggregate should approach, as a tree shaped like one update.
        steps: The number of ascent steps from each starting point.
        starts: The number of starting points. There are nine to choose from.
        temperature: The highest temperature at which the rule is smoothed. Each step draws one between that
            and a tenth of it.
        max_distance: How far from the honest mean the search may go. By default it is 100 times the distance
            of the farthest honest update.
        max_norm: The largest norm that a forged update may have. By default there is no such limit.
        foresight: If the step is given a `rule_state`, as in a round, updates are judged by what they go on
            scoring when they are sent for this many rounds, by default 10. With 1, only the present round counts.
        **context: Further keywords of `Attack.step`, such as `n`, `rule_state` and `sparsifier`, and those
            that the rule needs.

    Bound:
        That of the rule, which the attacker must know and be able to differentiate. It needs a key, and at
        least two honest updates.

    Cost:
        It evaluates the rule about 1,000 times by default, and twice as often if it plans against a state.

    Paper:
        None: the search is this library's own, though optimising an attack against a defence is an old idea.

    Examples:
        >>> from jaxrobust.aggregators import Median
        >>> honest = jnp.array([1.0, 2.0, 3.0, 9.0])
        >>> forged = optimize(honest, f=1, against=Median(), key=jax.random.key(0), steps=2)
        >>> Median()(jnp.append(honest, forged))
        Array(2., dtype=float32)
    """
    attack = Optimize(f, objective, target, steps, starts, temperature, max_distance, max_norm, foresight)
    return attack(honest, against=against, key=key, **context)
