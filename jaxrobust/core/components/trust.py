"""The row that some rules trust, such as the receiver's own."""

import inspect
from typing import Any

from jaxrobust.core.components.checks import check_index
from jaxrobust.core.components.component import parts
from jaxrobust.core.components.context import Context
from jaxrobust.core.stack.layout import Count
from jaxrobust.core.stack.rows import Rows


def position_of(rows: Rows, context: Context, index: int) -> Count:
    """Where the present row with this `index` is. The step requires that there is one."""
    check_index(context.owner, index, len(rows))
    context.require(max(index + 1, -index) <= rows.count, f"needs a row at index={index}")
    return rows.position(index)


def trusted_position(rows: Rows, context: Context, index: int) -> Count:
    """As `position_of`, unless the step's `trusted` keyword names a row, as a round does that shuffles them."""
    trusted: Count | None = context.get("trusted")
    return position_of(rows, context, index) if trusted is None else trusted


def trusted_index(rule: Any) -> int | None:
    """The `index` of the row that a rule, or the function in it, trusts."""
    for part in parts(rule):
        if isinstance(index := vars(part).get("index"), int):
            return index
        if "index" in (*part.takes, *getattr(getattr(part, "function", None), "keywords", ())):
            default = inspect.signature(vars(part)["function"]).parameters["index"].default
            return default if isinstance(default, int) else None
    return None
