"""Pre-aggregators that average rows with each other, which shrinks the honest rows' spread."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust.core.components.checks import check_count
from jaxrobust.core.components.stages import Context, PreAggregator, check_minority
from jaxrobust.core.engines.geometry import gram, measured, row_norms, squared_distances
from jaxrobust.core.engines.selection import lowest, normalised
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows


class NNM(PreAggregator, name="nnm"):
    """Replaces each row by the mean of its n - f nearest rows."""

    bound = "n > 2f"

    f: int

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        check_minority(self, rows.n)
        rows = measured(rows)
        valid = gram(rows).valid
        nearest = lowest(squared_distances(rows), rows.n - self.f, rows.temperature)
        weights = normalised(jnp.where(valid[:, None], nearest, valid[None].astype(rows.dtype)))
        return rows.mixed(weights, valid, void=jnp.broadcast_to(~valid.any(), valid.shape)), ()


def nnm(updates: PyTree, *, f: int) -> PyTree:
    """Nearest-neighbour mixing: each row becomes the mean of its n - f nearest, itself included (Allouah et al. 2023).

    A row that is not finite becomes the mean of the finite rows. Time O(n^2 d).

    >>> nnm(jnp.array([1.0, 3.0, 99.0]), f=1)
    Array([ 2.,  2., 51.], dtype=float32)
    """
    return NNM(f)(updates)


class Bucketing(PreAggregator, name="bucketing"):
    """Shuffles the rows and averages groups of `size`."""

    needs = ("key",)
    keeps_identity = False

    size: int

    def check(self) -> None:
        check_count(self.name, "size", self.size, least=1)

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        bucket_of_row = jax.random.permutation(context["key"], rows.n) // self.size
        members = jnp.arange(-(-rows.n // self.size))[:, None] == bucket_of_row[None]
        valid = jnp.isfinite(row_norms(rows)) if rows.gram is None else rows.gram.valid
        spoilt = jnp.any(members & ~valid[None], axis=1)
        return rows.mixed(normalised(members.astype(rows.dtype)), valid, void=spoilt), ()


def bucketing(updates: PyTree, *, size: int, key: Array) -> PyTree:
    """Shuffles the rows and averages groups of `size`; the last may be short (Karimireddy et al. 2022).

    The next rule sees ceil(n / size) rows and the same f. A bucket with a row that is not finite is NaN.

    >>> bucketing(jnp.ones((5, 3)), size=2, key=jax.random.key(0)).shape
    (3, 3)
    """
    return Bucketing(size)(updates, key=key)
