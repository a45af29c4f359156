"""How many values a client may send, and what that costs in bytes."""

import functools
import math
import numbers
from fractions import Fraction
from typing import Any, Literal

import jax

from jaxrobust.engine import Layout, PyTree, Sparsifier, as_sparsifier, check_choice, check_count, check_real

Scope = Literal["leaf", "global"]

INDEX_BYTES = 4


def check_budget(owner: str, fraction: float | None, k: int | None, scope: Scope) -> None:
    if (fraction is None) == (k is None):
        raise ValueError(f"{owner} needs exactly one of fraction and k, got fraction={fraction}, k={k}")
    check_real(owner, "fraction", fraction, above=0, most=1)
    check_choice(owner, "scope", scope, ("leaf", "global"))
    if k is not None:
        check_count(owner, "k", k, least=1)


def kept_count(size: int, fraction: float | None, k: int | None = None) -> int:
    """max(1, floor(fraction * size)), or k, but no more than there are."""
    # The decimal that the user wrote: in binary, 0.29 * 100 falls short of 29.
    wanted = k or max(1, math.floor(Fraction(str(fraction)) * size))
    return min(wanted, size)


def bytes_sent(update: PyTree, *, sparsifier: Any = None) -> int:
    """The bytes that one client sends for an update shaped like this one, which has no client axis.

    Your own compressor has to declare them in `message_bytes(layout)`: a method of its class, or an attribute of
    a plain function. Without that this raises, since what it returns does not show how it is encoded.

    >>> from jaxrobust.sparsify import TopK
    >>> bytes_sent(jnp.zeros(100)), bytes_sent(jnp.zeros(100), sparsifier=TopK(fraction=0.1))
    (400, 80)
    """
    size = declared_bytes(update, sparsifier)
    if size is None:
        raise ValueError(
            "this compressor does not declare the bytes that it sends; define message_bytes(self, layout) beside "
            "its compress, or for a function set my_function.message_bytes = lambda layout: ..."
        )
    return size


def declared_bytes(update: PyTree, sparsifier: Any) -> int | None:
    """As `bytes_sent`, but None for a compressor that does not say."""
    layout = Layout.of_update(update)
    if sparsifier is None:
        return Sparsifier().message_bytes(layout)
    declaration = _declaration(as_sparsifier(sparsifier))
    if declaration is None:
        return None
    size = declaration(layout) if callable(declaration) else declaration
    if not isinstance(size, numbers.Real | jax.Array) or not 0 <= float(size) < math.inf:
        raise ValueError(f"message_bytes must give a number of bytes, at least 0; got {size!r}")
    return math.ceil(float(size))


def _declaration(stage: Sparsifier) -> Any:
    counting, compressing = (
        next(cls for cls in type(stage).__mro__ if method in vars(cls))
        for method in ("message_bytes", "compress")
    )
    if not counting.__module__.startswith("jaxrobust."):
        return stage.message_bytes
    if not compressing.__module__.startswith("jaxrobust."):
        return None  # The count that it inherits is that of another encoding.
    if hasattr(stage, "compressor"):
        return _declaration(stage.compressor)
    if not hasattr(stage, "function"):
        return stage.message_bytes
    function = stage.function
    while isinstance(function, functools.partial) and not hasattr(function, "message_bytes"):
        function = function.func
    return getattr(function, "message_bytes", None)
