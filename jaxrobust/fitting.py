"""Fits a rule's real hyperparameters by gradient descent on its worst case over whole runs."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxrobust.core import kernels
from jaxrobust.core.components.adapters import Adapter, as_component, is_built_in
from jaxrobust.core.components.component import Component, parameters, parts
from jaxrobust.core.components.keywords import check_key
from jaxrobust.engine import PyTree, check_choice, check_count, check_real

Values = dict[str, Any]

_HALVINGS = 8  # A move that still leaves a hyperparameter's range after so many is not made.


class Fit(NamedTuple):
    """The result of `fit_rule`.

    Attributes:
        rule: The rule that was passed, with the fitted values.
        values: Each value that was fitted, by its name.
        losses: For each step and attack, the mean loss of the step's runs.
    """

    rule: Any
    values: Values
    losses: np.ndarray


def _is_function(part: Any) -> bool:
    return isinstance(part, Adapter) or (callable(part) and jax.tree_util.all_leaves([part]))


def _mapped(change: Callable[[str, Any], Any], rule: PyTree) -> PyTree:
    """Applies `change(name, value)` to the leaves of a rule, and to the keywords of the plain functions in it."""

    def at(path: Any, part: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if isinstance(part, Adapter):
            return dataclasses.replace(part, function=at(path, part.function))
        if not callable(part):
            return change(name, part)
        defaults = {keyword: parameter.default for keyword, parameter in parameters(part).items()}
        changed = {}
        for keyword, old in (defaults | getattr(part, "keywords", {})).items():
            new = _mapped(lambda inner, leaf: change(_dotted(name, keyword, inner), leaf), old)  # noqa: B023
            if any(a is not b for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)):
                changed[keyword] = new
        return functools.partial(part, **changed) if changed else part

    return jax.tree.map_with_path(at, rule, is_leaf=_is_function)


def _dotted(*names: str) -> str:
    return ".".join(filter(None, names))


def _components(rule: PyTree) -> list[Component]:
    """Those in the rule, and those that any of the library's functions in it would build."""

    def adapted(part: Any) -> Any:
        return Adapter(part) if callable(part) and not isinstance(part, Adapter) else part

    return list(map(as_component, parts(jax.tree.map(adapted, rule, is_leaf=_is_function))))


def _starting_values(rule: PyTree, fixed: Collection[str]) -> Values:
    reals: Values = {}
    # A default of zero switches a feature off, such as the noise of ClippedMean.
    fields = (one for part in _components(rule) if is_built_in(part) for one in dataclasses.fields(part))
    switches = {field.name for field in fields if field.default == 0}

    def note(name: str, value: Any) -> Any:
        is_number = isinstance(value, float | np.floating | np.ndarray | Array)
        if is_number and jnp.issubdtype(jnp.result_type(value), jnp.floating) and np.isfinite(value).all():
            reals[name] = value
        return value

    _mapped(note, rule)
    free = {name: one for name, one in reals.items() if name.split(".")[-1] not in switches or np.any(one)}
    for wanted in [fixed] if isinstance(fixed, str) else fixed:
        if not (named := [name for name in reals if f".{wanted}." in f".{name}."]):
            raise ValueError(f"fixed names {wanted!r}, but the rule's real values are {list(reals)}")
        free = {name: value for name, value in free.items() if name not in named}
    if not free:
        raise ValueError(
            "the rule has no real value to fit; give it a float or an array to start from, as in "
            "CenteredClipping(radius=1.0) or functools.partial(my_rule, temperature=1.0)"
        )
    return free


class _Space:
    """A rule's values as a function of *moves*, which are zero at the start and have comparable effects.

    A number moves by a factor, so it keeps its sign. An array moves in units of its typical entry, and zeros in ones.
    """

    def __init__(self, rule: PyTree, fixed: Collection[str]) -> None:
        self._rule, self._start = rule, _starting_values(rule, fixed)
        self.origin = {name: np.zeros(np.shape(value)) for name, value in self._start.items()}

    def _value_and_slope(self, name: str, move: Any) -> tuple[Any, Any]:
        start = np.asarray(self._start[name], float)
        if start.ndim == 0 and start != 0:
            return start * np.exp(move), start * np.exp(move)
        unit = np.sqrt(np.mean(start**2)) or 1.0
        return start + unit * move, unit

    def values_at(self, moves: Values) -> Values:
        """They are rounded as a run would round them, so that what is checked is what runs."""

        def like(start: Any, value: Any) -> Any:
            rounded = np.asarray(value, jnp.result_type(start))
            return float(rounded) if isinstance(start, float) else rounded

        return {name: like(self._start[name], self._value_and_slope(name, moves[name])[0]) for name in moves}

    def pulled_back(self, moves: Values, gradient: Values) -> Values:
        """A gradient in the values as one in the moves."""
        return {name: gradient[name] * self._value_and_slope(name, moves[name])[1] for name in moves}

    def rule_with(self, values: Values) -> PyTree:
        return _mapped(values.get, self._rule)

    def _is_valid(self, moves: Values) -> bool:
        try:
            for part in _components(self.rule_with(self.values_at(moves))):
                part.check()
        except ValueError:
            return False
        return True

    def moved(self, moves: Values, change: Values, sign: int = 1) -> Values:
        """The moves after a change, which is halved in each value until the rule's own checks accept it."""
        for name in change:
            tries = (moves | {name: moves[name] + sign * change[name] / 2**k} for k in range(_HALVINGS))
            moves = next(filter(self._is_valid, tries), moves)
        return moves


def _stacked(points: Sequence[Values]) -> Values:
    return {name: np.stack([point[name] for point in points]) for name in points[0]}


def _smoothed_gradient(
    losses_at: Callable[..., Any], space: _Space, moves: Values, key: Array, runs: int, spread: float
) -> tuple[Values, np.ndarray]:
    """The estimate of evolution strategies, from pairs of runs that share a seed and lie on opposite sides."""
    noise_key, *run_keys = jax.random.split(key, 1 + runs // 2)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(noise_key)))
    draws = [{name: spread * rng.normal(size=np.shape(moves[name])) for name in moves} for _ in run_keys]
    points = [space.values_at(space.moved(moves, draw, sign)) for draw in draws for sign in (1, -1)]
    losses = np.asarray(losses_at(_stacked(points), jnp.repeat(jnp.stack(run_keys), 2, axis=0)), float)
    worst = losses.max(axis=1)
    if not (is_finite := np.isfinite(worst)).any():
        raise FloatingPointError(
            f"every run diverged near {space.values_at(moves)}; start where the rule trains, or return a bounded "
            "loss such as the error rate"
        )
    # A diverged run must lose to its partner, even if that is the worst of the others.
    lowest, highest = worst[is_finite].min(), worst[is_finite].max()
    worst = np.where(is_finite, worst, highest + max(highest - lowest, spread * abs(highest)))
    slopes = (worst[::2] - worst[1::2]) / (2 * spread**2 * len(draws))
    return {name: np.tensordot(slopes, noise, 1) for name, noise in _stacked(draws).items()}, losses


def _exact_gradient(
    gradients_at: Callable[..., Any], space: _Space, moves: Values, key: Array, runs: int
) -> tuple[Values, np.ndarray]:
    values = space.values_at(moves)
    gradients, losses = jax.device_get(gradients_at(_stacked([values] * runs), jax.random.split(key, runs)))
    if not all(np.isfinite(part).all() for part in (losses, *gradients.values())):
        raise FloatingPointError(
            f'a run\'s loss or gradient is not finite at {values}; use fewer rounds, or gradient="smoothed"'
        )
    return space.pulled_back(moves, {name: each.mean(axis=0) for name, each in gradients.items()}), losses


def fit_rule(
    rule: Any,
    final_loss: Callable[..., Array],
    *,
    attacks: Sequence[Any],
    key: Array,
    args: Sequence[Any] = (),
    steps: int = 30,
    runs: int = 8,
    learning_rate: float = 0.3,
    gradient: Literal["smoothed", "exact"] = "smoothed",
    spread: float = 0.3,
    fixed: Collection[str] = (),
    width: int | None = None,
) -> Fit:
    r"""Fits a rule's real hyperparameters, or a small network inside it, against attacks that adapt to it.

    $$ \min_\theta \; \mathbb E_{\mathrm{key}} \max_a L(\mathrm{rule}_\theta, a, \mathrm{key}) $$

    Every run trains anew, so an adaptive attack is always aimed at the values that it meets, and every step draws
    fresh seeds. The steps are Adam's on the normalised gradient, at a rate that falls to zero along a cosine.

    The values are the rule's floats and float arrays, and the keywords of that kind in any plain function. A number
    moves by factors, so it keeps its sign unless it starts at zero. No value leaves the range that a component's
    `check` allows. A keyword whose value is an int stays as it is, so write `1.0` for 1. So does an option of a
    built-in stage that is off at its default of zero, such as `noise_std`.

    Args:
        rule: A component, a chain or a plain function. It may also be a dict that holds one beside other values
            to fit, such as a learning rate.
        final_loss: A pure function `(rule, attack, key, *args)` that trains with them and returns the scalar to
            lower. Compute it on validation examples, and judge the result on others.
        attacks: What `final_loss` gets as `attack`. Include None, or the fit may give up accuracy for nothing.
        key: The random key of the whole fit.
        args: Pytrees of arrays for `final_loss`, such as the data, which it would otherwise compile as constants.
        steps: The number of gradient steps.
        runs: The runs for each attack in one step. The smoothed gradient needs an even number.
        learning_rate: About how far a value moves in an early step: by this share of itself or, in an array, of
            the typical entry at the start.
        gradient: `"smoothed"` estimates the gradient of the loss under Gaussian noise on the values, from runs
            alone. It works for any rule, attack and loss, the error rate included, and suits up to a hundred
            values or so. `"exact"` is `jax.grad` through the runs, which scales to many values. It sees no gain
            from changing a hard choice, and the attacks that search refuse it.
        spread: The deviation of that noise, in the units of `learning_rate`.
        fixed: The names of values to leave as they are, such as `"radius"` or, in a chain, `"0.radius"`.
        width: How many runs are vmapped together. The default is one on a CPU, and all of a step's elsewhere.

    Returns:
        A `Fit`, with the fitted rule and the losses on the way.

    Paper:
        The smoothed gradient is that of [Salimans et al. 2017](https://arxiv.org/abs/1703.03864), "Evolution
        Strategies as a Scalable Alternative to Reinforcement Learning".

    Examples:
        >>> from jaxrobust import aggregators, attacks, concat
        >>> def error(rule, attack, key):
        ...     honest = 1 + 0.1 * jax.random.normal(key, (8, 4))
        ...     return jnp.sum((rule(concat(honest, attack(honest))) - 1) ** 2)
        >>> rule = aggregators.Huber(threshold=30.0)
        >>> fit = fit_rule(rule, error, attacks=[attacks.IPM(f=2, epsilon=100)], key=jax.random.key(0))
        >>> fit.rule.threshold < 5
        True
    """
    check_choice("fit_rule", "gradient", gradient, ("smoothed", "exact"))
    for name, count in {"steps": steps, "runs": runs, "width": 1 if width is None else width}.items():
        check_count("fit_rule", name, count, least=1)
    for name, value in {"learning_rate": learning_rate, "spread": spread}.items():
        check_real("fit_rule", name, value, above=0, below=np.inf)
    if gradient == "smoothed" and runs % 2:
        raise ValueError(f"the smoothed gradient compares pairs of runs, so make runs={runs} even")
    if not isinstance(attacks, list | tuple) or not attacks:
        raise TypeError(f"attacks must be a list such as [None, Lookahead(f=3)], got {attacks!r}")
    if not isinstance(args, list | tuple):
        raise TypeError(
            f"args must be a list with an entry for each further argument, got a {type(args).__name__}"
        )
    check_key("fit_rule", key)
    space = _Space(rule, fixed)
    width = width or (1 if kernels.default_form() == "cpu" else runs)

    def losses_of(values: Values, key: Array, args: Sequence[Any]) -> Array:
        losses = [final_loss(space.rule_with(values), attack, key, *args) for attack in attacks]
        if any(getattr(loss, "shape", None) != () for loss in losses):
            raise TypeError(
                f"final_loss must return one scalar array, got {jax.tree.map(jnp.shape, losses[0])}; take its mean"
            )
        return jnp.stack(losses)

    def worst_of(*inputs: Any) -> tuple[Array, Array]:
        losses = losses_of(*inputs)
        return jnp.max(losses), losses

    @jax.jit
    def all_runs(args: Sequence[Any], *each: Any) -> Any:
        run = losses_of if gradient == "smoothed" else jax.grad(worst_of, has_aux=True)
        return lax.map(lambda one: run(one[0], one[1], args), each, batch_size=width if width > 1 else None)

    runs_at = functools.partial(all_runs, jax.device_put(tuple(args)))
    estimate = (
        functools.partial(_smoothed_gradient, spread=spread) if gradient == "smoothed" else _exact_gradient
    )
    # One run that collapses has so large a gradient that Adam alone would stall for the rest of a short fit.
    optimizer = optax.chain(
        optax.normalize_by_update_norm(eps=1e-30),
        optax.adam(optax.cosine_decay_schedule(learning_rate, steps), b1=0.5, b2=0.9),
    )
    moves, history = space.origin, []
    state = optimizer.init(moves)
    for step_key in jax.random.split(key, steps):
        slopes, losses = estimate(runs_at, space, moves, step_key, runs)
        change, state = jax.device_get(optimizer.update(slopes, state))
        moves = space.moved(moves, change)
        history.append(losses.mean(axis=0))
    values = space.values_at(moves)
    if not any(map(np.any, moves.values())):
        warnings.warn(
            f"the fit changed nothing, as the loss has no slope in {', '.join(values)}; start where these have an "
            "effect, let final_loss use the rule that it is given, and write any other value to fit as a float",
            stacklevel=2,
        )
    return Fit(space.rule_with(values), values, np.stack(history))
