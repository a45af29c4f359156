"""FLTrust: weigh the rows by their agreement with an update that the server computed itself."""

import jax.numpy as jnp

from jaxrobust import engine
from jaxrobust.engine import Aggregate, Aggregator, Context, Mask, PyTree, Rows


class FLTrust(Aggregator, name="fltrust"):
    """Weighs rows by their cosine with the server's own update, and rescales them to its norm."""

    needs = ("server_update",)
    promise = "bounded"
    moves_with_data = False

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        reference = rows.layout.flatten(context.server_update, "server_update")
        norms = engine.row_norms(rows)
        trust = engine.normalised(
            jnp.maximum(engine.safe_divide(engine.inner_products(rows, engine.unit(reference)), norms), 0)
        )
        update = engine.combine(rows, engine.safe_divide(trust, norms)) * engine.length(reference)
        return Aggregate(update, trust, info={"rejected": trust == 0})


def fltrust(updates: PyTree, *, server_update: PyTree, present: Mask = None) -> PyTree:
    """The mean of the rows rescaled to |g|, weighted by max(0, cos(x_i, g)), g = `server_update` (Cao et al. 2021).

    It is zero if no row is trusted. Time O(nd).

    >>> fltrust(jnp.array([1.0, 1.0, -100.0]), server_update=jnp.array(1.0))
    Array(1., dtype=float32)
    """
    return FLTrust()(updates, server_update=server_update, present=present)
