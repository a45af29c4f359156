"""What a rule or an attack of your own is built from, to get the speed and the guarantees.

A stage receives `Rows`, reads them through these functions, and returns `(d,)` vectors over the whole tree.
"""

from jaxrobust.core.components.attack import Forgery
from jaxrobust.core.components.stages import Aggregate, Context, average
from jaxrobust.core.engines.columns import to_stack
from jaxrobust.core.engines.geometry import (
    combine,
    inner_products,
    row_norms,
    squared_distances,
    squared_distances_to,
)
from jaxrobust.core.engines.order import coordinate_median, mean_around, rank_mean
from jaxrobust.core.engines.selection import lowest
from jaxrobust.core.stack.layout import Layout
from jaxrobust.core.stack.rows import Rows

__all__ = [
    "Aggregate",
    "Context",
    "Forgery",
    "Layout",
    "Rows",
    "average",
    "combine",
    "coordinate_median",
    "inner_products",
    "lowest",
    "mean_around",
    "rank_mean",
    "row_norms",
    "squared_distances",
    "squared_distances_to",
    "to_stack",
]
