"""Error feedback: what a client leaves unsent, it sends later."""

import jax
import jax.numpy as jnp

from jaxrobust.core.components.component import nested
from jaxrobust.core.components.population import select_clients, store_clients, where_rows
from jaxrobust.core.components.stages import Context, Sparsifier, as_sparsifier
from jaxrobust.core.engines.geometry import row_norms
from jaxrobust.core.stack.layout import Layout, PyTree
from jaxrobust.core.stack.rows import Rows
from jaxrobust.sparsify.random_k import RandomK


class ErrorFeedback(Sparsifier, name="error_feedback"):
    """Each client adds what `compressor` left unsent last time (Stich et al. 2018).

    A row that is not finite leaves its client's residual as it was. Memory: one row for each client.

    >>> from jaxrobust.sparsify import TopK
    >>> stage, updates = ErrorFeedback(TopK(k=1)), jnp.array([[3.0, 2.0]])
    >>> _, state, _ = stage.step(updates, stage.init(updates))
    >>> stage.step(updates, state)[0]
    Array([[0., 4.]], dtype=float32)
    """

    per_client = True

    compressor: Sparsifier = nested()

    def check(self) -> None:
        self._set("compressor", as_sparsifier(self.compressor))
        if isinstance(self.compressor, RandomK) and self.compressor.rescale:
            raise ValueError(
                "error_feedback diverges around a compressor that rescales; pass rescale=False to random_k"
            )
        if self.compressor.without_state() is not self.compressor:
            raise ValueError(
                f"error_feedback needs a compressor without state, got {self.compressor.name}; unwrap it"
            )

    def _is_random(self) -> bool:
        return self.compressor._is_random()

    def initial_state(self, layout: Layout, n: int) -> PyTree:
        return layout.widened().zeros(n)

    def compress(self, updates: PyTree, context: Context) -> tuple[PyTree, PyTree]:
        ids = context.get("client_ids")
        residual = select_clients(context.state, ids, Layout.of(updates)[1])
        owed = jax.tree.map(lambda old, new: old + new.astype(old.dtype), residual, updates)
        rounded = jax.tree.map(lambda wide, like: wide.astype(like.dtype), owed, updates)
        sent, _ = self.compressor.compress(rounded, context.at(self.compressor, ()))
        unsent = jax.tree.map(lambda wide, part: wide - part.astype(wide.dtype), owed, sent)
        valid = jnp.isfinite(row_norms(Rows.of(rounded)))
        return sent, store_clients(context.state, ids, where_rows(valid, unsent, residual))

    def message_bytes(self, layout: Layout) -> int:
        return self.compressor.message_bytes(layout)

    def without_state(self) -> Sparsifier:
        return self.compressor
