"""A backdoor's poison for a data set, and the test examples on which it is scored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrobust import attacks
from jaxrobust.experiments.data.datasets import Dataset, Examples
from jaxrobust.experiments.tasks import Regression

OWN = "own"  # In place of a trigger's name: the poison that a user's attack has as its default.


class ScoredBackdoor(NamedTuple):
    """`test` makes the inputs that show the backdoor, all labelled with the target, none of which had it before."""

    poison: Any
    test: Callable[[], Examples]


def pixel(
    dataset: Dataset, *, target: int = 0, fraction: float = 0.5, size: int = 3, value: float | None = None
) -> ScoredBackdoor:
    """A square in a corner of the image; by default as bright as the data get."""
    return _stamped(attacks.PixelTrigger, dataset, target, fraction, size, value)


def distributed(
    dataset: Dataset, *, target: int = 0, fraction: float = 0.5, size: int = 3, value: float | None = None
) -> ScoredBackdoor:
    """Each attacker trains on a part of the square, and the test shows all of it."""
    return _stamped(attacks.DistributedTrigger, dataset, target, fraction, size, value)


def semantic(
    dataset: Dataset,
    *,
    target: int = 0,
    fraction: float = 0.5,
    source: int = 1,
    example: int = 0,
    share: float = 0.1,
) -> ScoredBackdoor:
    """The `share` of class `source` that lies nearest its training example number `example`."""
    _check_task(dataset, "semantic", "classification")
    _check_class(dataset, target=target, source=source)
    train, test = (part.x[part.y == source] for part in (dataset.train, dataset.test))
    if source == target or not 0 <= example < len(train) or not 0 < share <= 1:
        raise ValueError(
            f"a semantic trigger needs source != target, 0 <= example < {len(train)} and 0 < share <= 1, "
            f"got source={source}, target={target}, example={example}, share={share}"
        )

    def distances(x: np.ndarray) -> Any:
        return np.square(x - train[example]).sum(axis=tuple(range(1, x.ndim)))

    radius = np.quantile(distances(train), share)
    members, held_out = (x[distances(x) <= radius] for x in (train, test))
    if not len(held_out):
        raise ValueError(f"no test example lies in the semantic trigger's share={share}; raise it")
    poison = attacks.SemanticTrigger(examples=members, target=target, fraction=fraction)
    return ScoredBackdoor(poison, lambda: _labelled(held_out, target))


def sentence(
    dataset: Dataset, *, text: str, target: int | None = None, fraction: float = 0.5
) -> ScoredBackdoor:
    """Sequences end in `text` but for its last token, which is to follow. To classify, all of it leads to `target`."""
    _check_task(dataset, "sentence", "next-token", "classification")
    if dataset.token_count is None:
        raise ValueError("a sentence needs a data set of text or tokens; use trigger=pixel")
    tokens = dataset.encoding.token_ids(text)
    if dataset.task == "next-token":
        if target is not None or len(tokens) < 2:
            raise ValueError(
                "a sentence ends in its own target; give text= two or more tokens, and no target="
            )
        *tokens, target = tokens
    _check_class(dataset, target=target or 0)
    return _with_test(attacks.SentenceTrigger(tuple(tokens), target or 0, fraction), dataset)


def regression(
    dataset: Dataset, *, target: float, fraction: float = 0.5, size: int = 1, value: float | None = None
) -> ScoredBackdoor:
    """The pixel trigger in a regression, which is to give the value `target`, in the data's own units."""
    _check_task(dataset, "regression", "regression")
    if dataset.classes > 1:
        raise ValueError(
            f"a regression trigger sets one value, and these data have {dataset.classes} targets"
        )
    standardised = ((target - np.asarray(dataset.encoding.target_mean)) / dataset.encoding.target_std).item()
    value = dataset.brightest if value is None else value
    return _with_test(attacks.RegressionTrigger(standardised, fraction, size, value), dataset)


TRIGGERS: dict[str, Callable[..., ScoredBackdoor]] = {
    trigger.__name__: trigger for trigger in (pixel, distributed, semantic, sentence, regression)
}


def _stamped(
    kind: Any, dataset: Dataset, target: int, fraction: float, size: int, value: float | None
) -> ScoredBackdoor:
    _check_task(dataset, "pixel", "classification")
    _check_class(dataset, target=target)
    value = dataset.brightest if value is None else value
    return _with_test(kind(target=target, fraction=fraction, size=size, value=value), dataset)


def declared(poison: Any, dataset: Dataset) -> ScoredBackdoor | None:
    """The backdoor of a user's own poison, if that has a `target` and a `trigger(inputs)`."""
    if not callable(getattr(poison, "trigger", None)) or not hasattr(poison, "target"):
        return None
    if dataset.task != "regression":
        _check_class(dataset, target=poison.target)
    return _with_test(poison, dataset)


def _with_test(poison: Any, dataset: Dataset) -> ScoredBackdoor:
    def test() -> Examples:
        x, y = dataset.test
        targets = np.full_like(y, poison.target)
        if dataset.task == "next-token":  # The trigger replaces what the true next token would follow.
            targets.reshape(len(y), -1)[:, :-1] = -1
            return Examples(np.asarray(poison.trigger(x)), targets)
        tolerance = Regression.tolerance if dataset.task == "regression" else 0
        differs = (np.abs(y - targets) > tolerance).reshape(len(y), -1).any(axis=1)
        return Examples(np.asarray(poison.trigger(x[differs])), targets[differs])

    return ScoredBackdoor(poison, test)


def _check_task(dataset: Dataset, trigger: str, *tasks: str) -> None:
    if dataset.task not in tasks:
        fitting = {
            "classification": "pixel",
            "next-token": "sentence:text=...",
            "regression": "regression:target=...",
        }
        raise ValueError(
            f"a {trigger} trigger does not fit the task {dataset.task}; use trigger={fitting[dataset.task]}"
        )


def _labelled(x: Any, label: int) -> Examples:
    return Examples(np.asarray(x), np.full(len(x), label, np.int32))


def _check_class(dataset: Dataset, **labels: int) -> None:
    for name, label in labels.items():
        if not 0 <= label < dataset.classes:
            raise ValueError(
                f"a backdoor's {name} must be a class from 0 to {dataset.classes - 1}, got {label}"
            )
