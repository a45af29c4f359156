"""Pre-aggregators that average rows with each other, which shrinks the honest rows' spread."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxrobust import engine
from jaxrobust.engine import Context, Mask, PreAggregator, PyTree, Rows, check_count


class NNM(PreAggregator, name="nnm"):
    """Replaces each row by the mean of its n - f nearest rows."""

    bound = "n > 2f"

    f: int

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        rows = engine.with_gram(rows)
        valid = engine.gram(rows).valid
        nearest = engine.lowest(engine.squared_distances(rows), rows.count - self.f, rows.temperature)
        weights = engine.normalised(jnp.where(valid[:, None], nearest, valid[None].astype(rows.dtype)))
        return rows.mixed(weights, valid, jnp.broadcast_to(~valid.any(), valid.shape)), ()


def nnm(updates: PyTree, *, f: int, present: Mask = None) -> PyTree:
    """Nearest-neighbour mixing: each row becomes the mean of its n - f nearest, itself included (Allouah et al. 2023).

    A row that is not finite becomes the mean of the finite rows. Time O(n^2 d).

    >>> nnm(jnp.array([1.0, 3.0, 99.0]), f=1)
    Array([ 2.,  2., 51.], dtype=float32)
    """
    return NNM(f)(updates, present=present)


def _shuffled(key: Array, rows: Rows) -> Array:
    """A place for each row. The present rows get those that `permutation` would give them alone."""
    places = jnp.arange(len(rows), dtype=jnp.int32)
    if rows.present is None:
        return jax.random.permutation(key, places)
    # jax sorts by 32 random bits, once more for every 32 bits of count^3, and its first draws ignore the length.
    shuffled = places
    for done in range(math.ceil(3 * math.log2(len(rows)) / 32)):
        key, subkey = jax.random.split(key)
        order = jnp.lexsort((jax.random.bits(subkey, places.shape, jnp.uint32), places >= rows.count))
        shuffled = jnp.where(rows.count > min(int(2 ** (32 * done / 3)), 2**30), shuffled[order], shuffled)
    return shuffled[jnp.cumsum(rows.present) - 1]


class Bucketing(PreAggregator, name="bucketing"):
    """Shuffles the rows and averages groups of `size`."""

    needs = ("key",)
    keeps_identity = False

    size: int

    def check(self) -> None:
        check_count(self.name, "size", self.size, least=1)

    def transform(self, rows: Rows, context: Context) -> tuple[Rows, PyTree]:
        buckets = jnp.arange(-(-len(rows) // self.size), dtype=jnp.int32)
        members = rows.where_present(
            buckets[:, None] == _shuffled(context.key, rows)[None] // self.size, False
        )
        valid = jnp.isfinite(engine.row_norms(rows)) if rows.gram is None else rows.gram.valid
        spoilt = jnp.any(members & ~valid[None], axis=1)
        filled = None if rows.present is None else members.any(axis=1)
        return rows.mixed(engine.normalised(members.astype(rows.dtype)), valid, spoilt, present=filled), ()


def bucketing(updates: PyTree, *, size: int, key: Array, present: Mask = None) -> PyTree:
    """Shuffles the rows and averages groups of `size`; the last may be short (Karimireddy et al. 2022).

    The next rule sees ceil(n / size) rows and the same f. A bucket with a row that is not finite is NaN.
    With `present`, the buckets that the present rows fill come first, and the others are zero.

    >>> bucketing(jnp.ones((5, 3)), size=2, key=jax.random.key(0)).shape
    (3, 3)
    """
    return Bucketing(size)(updates, key=key, present=present)
