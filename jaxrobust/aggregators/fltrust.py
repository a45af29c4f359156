"""FLTrust: weigh the rows by their agreement with an update that the server computed itself."""

import jax.numpy as jnp

from jaxrobust.core.components.stages import Aggregate, Aggregator, Context
from jaxrobust.core.engines.geometry import combine, inner_products, row_norms
from jaxrobust.core.engines.selection import normalised
from jaxrobust.core.numerics import length, safe_divide, unit
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows


class FLTrust(Aggregator, name="fltrust"):
    """Weighs rows by their cosine with the server's own update, and rescales them to its norm."""

    needs = ("server_update",)
    promise = "bounded"
    moves_with_data = False

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        reference = rows.layout.flatten(context["server_update"], "server_update")
        norms = row_norms(rows)
        trust = normalised(jnp.maximum(safe_divide(inner_products(rows, unit(reference)), norms), 0))
        return Aggregate(combine(rows, safe_divide(trust, norms)) * length(reference), trust)


def fltrust(updates: PyTree, *, server_update: PyTree) -> PyTree:
    """The mean of the rows rescaled to |g|, weighted by max(0, cos(x_i, g)), g = `server_update` (Cao et al. 2021).

    It is zero if no row is trusted. Time O(nd).

    >>> fltrust(jnp.array([1.0, 1.0, -100.0]), server_update=jnp.array(1.0))
    Array(1., dtype=float32)
    """
    return FLTrust()(updates, server_update=server_update)
