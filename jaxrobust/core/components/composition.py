"""Stages made of other stages: chains, and the smooth version of a rule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxrobust.core.components.checks import check_real
from jaxrobust.core.components.component import nested
from jaxrobust.core.components.stages import Aggregator, Context, Outcome, Stage, as_rule
from jaxrobust.core.stack.layout import Layout, PyTree, Real
from jaxrobust.core.stack.rows import Rows


class Chain(Stage):
    """Stages in order. Its state is the tuple of theirs."""

    stages: tuple[Stage, ...] = nested()

    def check(self) -> None:
        if not self.stages:
            raise ValueError("chain got no stages; pass at least one")
        for index, stage in enumerate(self.stages):
            later = self.stages[index + 1 :]
            if later and isinstance(stage, Aggregator):
                raise ValueError(
                    f"{stage.name} returns one update, so it must come last; move {later[0].name} before it"
                )
            stateful = next((other for other in later if other.per_client), None)
            if stateful is not None and not stage.keeps_identity:
                raise ValueError(
                    f"{stateful.name} keeps state per client, but the rows after {stage.name} belong to no "
                    f"client; move {stateful.name} before it or drop one of them"
                )

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        return tuple(stage.initial_state(layout, n) for stage in self.stages)

    def _population(self, state: PyTree) -> int | None:
        sizes = (stage._population(part) for stage, part in zip(self.stages, self._parts(state), strict=True))
        return next((size for size in sizes if size is not None), None)

    def _parts(self, state: PyTree) -> tuple[PyTree, ...]:
        if not isinstance(state, tuple | list) or len(state) != len(self.stages):
            raise ValueError(
                f"the state is not that of this chain of {len(self.stages)} stages; use its init"
            )
        return tuple(state)

    def _is_random(self) -> bool:
        return any(stage._is_random() for stage in self.stages)

    def _run(self, rows: Rows, context: Context) -> Outcome:
        outcome, states, key = Outcome(rows, ()), [], context.get("key")
        for stage, state in zip(self.stages, self._parts(context.state), strict=True):
            if outcome.update is not None:
                raise ValueError(f"a stage before {stage.name} returned one update; only the last stage may")
            try:
                outcome = stage._run(outcome.rows, context.at(stage, state, key=key))
            except ValueError as error:
                if outcome.rows.n == rows.n:
                    raise
                reason = f"the stages before it turn {rows.n} rows into {outcome.rows.n}"
                raise ValueError(f"{error} ({reason})") from error
            states.append(outcome.state)
            if stage._is_random() and key is not None:
                key = jax.random.fold_in(key, 0x5EED)  # a lone random stage gets the caller's key itself
        return outcome._replace(state=tuple(states))


def chain(*stages: Any) -> Stage:
    """Runs stages in order, as one stage: pre-aggregators and sparsifiers, then at most one rule.

    It equals calling them one by one, but clipping and mixing never write the stack out. A plain callable
    may stand for any stage.

    >>> from jaxrobust import aggregators
    >>> rule = chain(aggregators.Clip(radius=2.0), aggregators.Median())
    >>> rule(jnp.array([1.0, 5.0, 9.0]))
    Array(2., dtype=float32)
    """
    parts = map(as_rule, stages)
    return Chain(
        tuple(part for stage in parts for part in (stage.stages if isinstance(stage, Chain) else [stage]))
    )


class Smooth(Stage):
    """A rule whose choices are soft."""

    rule: Stage = nested()
    temperature: Real

    def check(self) -> None:
        check_real("smooth", "temperature", self.temperature, above=0, below=jnp.inf)

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        return self.rule.initial_state(layout, n)

    def _population(self, state: PyTree) -> int | None:
        return self.rule._population(state)

    def _is_random(self) -> bool:
        return self.rule._is_random()

    def _run(self, rows: Rows, context: Context) -> Outcome:
        warm = dataclasses.replace(rows, temperature=jnp.asarray(self.temperature, rows.dtype))
        outcome = self.rule._run(warm, context.at(self.rule, context.state))
        return outcome._replace(rows=dataclasses.replace(outcome.rows, temperature=rows.temperature))


def smooth(rule: Stage, *, temperature: Real) -> Stage:
    """The smooth version of a component, in which a rejected or trimmed row still has a gradient.

    It tends to the exact rule as the temperature, which is relative to the data's scale, falls. It is a
    surrogate for attacks to climb, and not a defence: score damage on the exact rule.

    >>> from jaxrobust import aggregators
    >>> soft = smooth(aggregators.Median(), temperature=0.1)
    >>> bool(jax.grad(soft)(jnp.array([1.0, 2.0, 9.0]))[2] > 0)
    True
    """
    if not isinstance(rule, Stage):
        raise TypeError(f"smooth cannot see inside {rule!r}; pass a component, such as Krum(f=1), or a chain")
    return Smooth(rule, temperature)
