"""Checks on hyperparameters, with messages that give the value and the remedy."""

import math
import operator
from collections.abc import Collection
from typing import Any

import jax
import numpy as np


def is_traced(value: Any) -> bool:
    """Whether a value is known only when the program runs."""
    return isinstance(value, jax.core.Tracer)


def overflows(values: Any) -> bool:
    """Whether a NumPy array holds integers that would wrap round in jax's, which have 32 bits by default."""
    if not isinstance(values, np.ndarray | np.integer) or values.dtype.kind not in "iu" or not values.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
    return bool(values.min() < limits.min or values.max() > limits.max)


def _refuse_stack(owner: str, name: str, value: Any) -> None:
    """A component's class is easily mistaken for its function."""
    if any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{owner} got arrays for {name}; pass one value. A stack goes to the function or to an instance, "
            "as in median(updates) or Median()(updates)"
        )


def check_count(owner: str, name: str, value: Any, *, least: int | None = 0) -> int:
    """Returns `value` as a Python int, which it must be because it sets a shape or a loop length."""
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
    """Checks the range of a real hyperparameter, unless it is traced or None."""
    if value is None or is_traced(value):
        return
    values = np.asarray(value)
    if values.dtype.kind in "bcOSU":
        raise TypeError(f"{owner} needs a real number for {name}, got {name}={value!r}")
    if np.isnan(values).any():
        raise ValueError(f"{owner} needs a number for {name}, got {name}={value}")
    limits = [(">", np.greater, above), (">=", np.greater_equal, least)]
    limits += [("<", np.less, below), ("<=", np.less_equal, most)]
    for symbol, holds, limit in limits:
        if limit is not None and not holds(values, limit).all():
            wanted = f"a finite {name}" if math.isinf(limit) else f"{name} {symbol} {limit:g}"
            raise ValueError(f"{owner} needs {wanted}, got {name}={value}")


def check_finite(owner: str, name: str, value: Any) -> None:
    """Refuses NaN and infinities, unless the value is traced or None."""
    check_real(owner, name, value, above=-math.inf, below=math.inf)


def check_choice(owner: str, name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuses a value that is none of the choices."""
    if not isinstance(value, str | int) or value not in choices:
        _refuse_stack(owner, name, value)
        raise ValueError(f"{owner} has no {name}={value!r}; use one of {', '.join(map(repr, choices))}")


def check_index(owner: str, index: int, size: int, of: str = "rows") -> int:
    """Returns `index` counted from the start, or refuses one that is out of range."""
    if not -size <= index < size:
        raise ValueError(f"{owner} got index={index} for {size} {of}; use an index from 0 to {size - 1}")
    return index % size
