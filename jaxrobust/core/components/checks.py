"""Checks on hyperparameters, with messages that give the value and the remedy."""

import math
import operator
from collections.abc import Collection
from typing import Any

import jax

from jaxrobust.core.stack.tensors import to_numpy


def is_traced(value: Any) -> bool:
    """Whether a value is a JAX tracer, whose contents are known only when the program runs.

    Args:
        value: Any value.
    """
    return isinstance(value, jax.core.Tracer)


def _refuse_stack(owner: str, name: str, value: Any) -> None:
    """Explains the likely mistake when a hyperparameter holds arrays: a stack was passed to the component's class."""
    if any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{owner} got arrays for {name}; pass one value. A stack goes to the function or to an instance, "
            "as in median(updates) or Median()(updates)"
        )


def check_count(owner: str, name: str, value: Any, *, least: int | None = 0) -> int:
    """Checks a hyperparameter that sets a shape or a loop length, and returns it as a Python int.

    Args:
        owner: The component's name, for the error message.
        name: The hyperparameter's name.
        value: Its value, which must be a concrete integer.
        least: The smallest valid value, or None for no limit.
    """
    if is_traced(value):
        raise TypeError(
            f"{owner} needs a Python int for {name}, got a traced value; "
            f"close over {name} or list it in jit's static_argnames"
        )
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None:
        _refuse_stack(owner, name, value)
        raise TypeError(f"{owner} needs a whole number for {name}, got {name}={value!r}; pass a Python int")
    if least is not None and count < least:
        raise ValueError(f"{owner} needs {name} >= {least}, got {name}={count}; raise it")
    return count


def check_real(
    owner: str,
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    below: float | None = None,
    most: float | None = None,
) -> None:
    """Refuses a real hyperparameter that is NaN or out of range.

    Args:
        owner: The component's name, for the error message.
        name: The hyperparameter's name.
        value: A number or an array of numbers. None and traced values are not checked.
        above: An exclusive lower limit.
        least: An inclusive lower limit.
        below: An exclusive upper limit. Pass `math.inf` to refuse infinity.
        most: An inclusive upper limit.
    """
    if value is None or is_traced(value):
        return
    low = high = value
    if type(value) is not float:
        values = to_numpy(value)
        if values.dtype.kind in "bcOSU":
            raise TypeError(f"{owner} needs a real number for {name}, got {name}={value!r}")
        if not values.size:
            return
        low, high = values.min(), values.max()
    if low != low:
        raise ValueError(f"{owner} needs a number for {name}, got {name}={value}")
    limits = [(">", operator.gt, low, above), (">=", operator.ge, low, least)]
    limits += [("<", operator.lt, high, below), ("<=", operator.le, high, most)]
    for symbol, holds, extreme, limit in limits:
        if limit is not None and not holds(extreme, limit):
            wanted = f"a finite {name}" if math.isinf(limit) else f"{name} {symbol} {limit:g}"
            raise ValueError(f"{owner} needs {wanted}, got {name}={value}")


def check_finite(owner: str, name: str, value: Any) -> None:
    """Refuses a real hyperparameter that is NaN or infinite.

    Args:
        owner: The component's name, for the error message.
        name: The hyperparameter's name.
        value: A number or an array of numbers. None and traced values are not checked.
    """
    check_real(owner, name, value, above=-math.inf, below=math.inf)


def check_choice(owner: str, name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuses a hyperparameter that is not one of the choices.

    Args:
        owner: The component's name, for the error message.
        name: The hyperparameter's name.
        value: Its value.
        choices: The valid strings or integers.
    """
    if not isinstance(value, str | int) or value not in choices:
        _refuse_stack(owner, name, value)
        raise ValueError(f"{owner} has no {name}={value!r}; use one of {', '.join(map(repr, choices))}")


def check_index(owner: str, index: int, size: int, of: str = "rows") -> int:
    """Refuses an index that is out of range, and returns it as a non-negative one.

    Args:
        owner: The component's name, for the error message.
        index: The index. A negative one counts from the end.
        size: The number of items.
        of: What the items are, for the error message.
    """
    if not -size <= index < size:
        raise ValueError(f"{owner} got index={index} for {size} {of}; use an index from 0 to {size - 1}")
    return index % size
