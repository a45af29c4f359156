"""How many values a client may send, and what that costs in bytes."""

import math
from fractions import Fraction
from typing import Any, Literal

from jaxrobust.core.components.checks import check_choice, check_count, check_real
from jaxrobust.core.components.stages import Sparsifier, as_sparsifier
from jaxrobust.core.stack.layout import Layout, PyTree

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

    >>> from jaxrobust.sparsify import TopK
    >>> bytes_sent(jnp.zeros(100)), bytes_sent(jnp.zeros(100), sparsifier=TopK(fraction=0.1))
    (400, 80)
    """
    stage = Sparsifier() if sparsifier is None else as_sparsifier(sparsifier)
    return stage.message_bytes(Layout.of_update(update))
