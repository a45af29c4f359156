"""Rules that search exactly for the best n - f rows. Their cost explodes with f, so they have limits."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.components.stages import Aggregate, Aggregator, Context, average, check_minority
from jaxrobust.core.engines.geometry import gram, measured, squared_distances
from jaxrobust.core.engines.selection import kth_lowest, normalised, relaxed
from jaxrobust.core.numerics import filled_like, safe_divide
from jaxrobust.core.stack.layout import PyTree
from jaxrobust.core.stack.rows import Rows

_MDA_MOST_F = 16
_SMEA_MOST_SUBSETS = 100_000
_SMEA_BATCH_VALUES = 2**20


def _average_subset(rows: Rows, kept: Array, f: int) -> Aggregate:
    valid = gram(rows).valid
    weights = normalised((kept & valid).astype(rows.dtype))
    if rows.temperature is not None:
        distances = squared_distances(rows)
        near = (distances <= kth_lowest(distances, rows.n - f)[:, None]) & valid[None]
        spread = jnp.where(valid, jnp.sum(jnp.where(near, distances, 0) / rows.n, axis=1), jnp.inf)
        weights = relaxed(weights, spread, rows.n - f, rows.temperature)
    return average(rows, weights)


def _least_diameter(distances: Array, f: int) -> Array:
    """One end of the farthest pair must go, f times over. Bit t of a candidate says which end goes t-th."""
    n = len(distances)
    first, second = (jnp.asarray(ends) for ends in np.triu_indices(n, 1))
    # Dropping f rows removes at most f (n - 1) pairs, so the diameter is among the next longest.
    lengths, pairs = lax.top_k(distances[first, second], min(f * (n - 1) + 1, len(first)))
    candidates = jnp.arange(2**f)

    def visit(carry: tuple[Array, ...], pair: tuple[Array, Array, Array]) -> tuple[tuple[Array, ...], None]:
        (kept, dropped, diameter), (length, i, j) = carry, pair
        intact = kept[i] & kept[j]
        drop, drop_first = intact & (dropped < f), (candidates >> dropped) & 1 == 1
        kept = kept.at[i].set(kept[i] & ~(drop & drop_first))
        kept = kept.at[j].set(kept[j] & ~(drop & ~drop_first))
        diameter = jnp.where(intact & ~drop, jnp.maximum(diameter, length), diameter)
        return (kept, jnp.where(drop, dropped + 1, dropped), diameter), None

    start: tuple[Array, ...] = (
        filled_like(distances, (n, 2**f), True, bool),
        filled_like(distances, (2**f,), 0, candidates.dtype),
        filled_like(distances, (2**f,)),
    )
    (kept, _, diameter), _ = lax.scan(visit, start, (lengths, first[pairs], second[pairs]))

    def prefer_keeping(best: Array, keeps: Array) -> tuple[Array, None]:
        return jnp.where(jnp.any(best & keeps), best & keeps, best), None

    best, _ = lax.scan(prefer_keeping, diameter == jnp.min(diameter), kept)  # ties go to the lowest indices
    return kept[:, jnp.argmax(best)]


class MDA(Aggregator, name="mda"):
    """The mean of the n - f rows of least diameter."""

    bound = f"n > 2f, f <= {_MDA_MOST_F}"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        if self.f > _MDA_MOST_F:
            raise ValueError(
                f"mda would search 2^{self.f} subsets, over its limit of 2^{_MDA_MOST_F}; "
                f"use f <= {_MDA_MOST_F}, or multi_krum instead"
            )
        rows = measured(rows)
        distances = lax.stop_gradient(squared_distances(rows))
        return _average_subset(
            rows, _least_diameter(distances, self.f) if self.f else jnp.ones(rows.n, bool), self.f
        )


def mda(updates: PyTree, *, f: int) -> PyTree:
    """Minimum-diameter averaging: the mean of the n - f rows of least diameter (El Mhamdi et al. 2018).

    The search is exact, over 2^f subsets, and refuses f > 16. Time O(n^2 d + 2^f f n).

    >>> mda(jnp.array([1.0, 3.0, 9.0]), f=1)
    Array(2., dtype=float32)
    """
    return MDA(f)(updates)


def _least_top_eigenvalue(distances: Array, f: int) -> Array:
    n = len(distances)
    # In reverse, the dropped sets list the kept ones in lexicographic order, so ties go to the lowest indices.
    dropped = jnp.asarray(np.array(list(itertools.combinations(range(n), f))[::-1], np.int32))

    def kept_without(dropped: Array) -> Array:
        return jnp.all(jnp.arange(n)[None] != dropped[:, None], axis=0)

    def top_eigenvalue(dropped: Array) -> Array:
        kept = jnp.nonzero(kept_without(dropped), size=n - f)[0]
        inside = distances[kept[:, None], kept[None]]
        diameter = jnp.max(inside)
        inside = safe_divide(jnp.where(inside < jnp.inf, inside, 0), diameter)
        means = jnp.mean(inside, axis=1)
        # Centred on both sides, squared distances give the Gram matrix about the subset's own mean.
        top = jnp.linalg.eigvalsh(means[:, None] + means[None] - inside - jnp.mean(means))[-1]
        return jnp.where(diameter < jnp.inf, top / (2 * (n - f)) * diameter, jnp.inf)

    batch = max(1, min(len(dropped), _SMEA_BATCH_VALUES // n**2))
    return kept_without(dropped[jnp.argmin(lax.map(top_eigenvalue, dropped, batch_size=batch))])


class SMEA(Aggregator, name="smea"):
    """The mean of the n - f rows whose covariance has the least top eigenvalue."""

    bound = f"n > 2f, C(n, f) <= {_SMEA_MOST_SUBSETS:,}"

    f: int

    def aggregate(self, rows: Rows, context: Context) -> Aggregate:
        check_minority(self, rows.n)
        if (subsets := math.comb(rows.n, self.f)) > _SMEA_MOST_SUBSETS:
            raise ValueError(
                f"smea would search {subsets:,} subsets for n={rows.n}, f={self.f}, over its limit of "
                f"{_SMEA_MOST_SUBSETS:,}; lower f, or use caf instead"
            )
        rows = measured(rows)
        distances = lax.stop_gradient(squared_distances(rows))
        kept = _least_top_eigenvalue(distances, self.f) if self.f else jnp.ones(rows.n, bool)
        return _average_subset(rows, kept, self.f)


def smea(updates: PyTree, *, f: int) -> PyTree:
    """The mean of the n - f rows whose covariance has the least top eigenvalue (Allouah et al. 2023).

    The search is exact, and refuses more than 100,000 subsets. Time O(n^2 d + C(n, f) n^3).

    >>> smea(jnp.array([1.0, 3.0, 9.0]), f=1)
    Array(2., dtype=float32)
    """
    return SMEA(f)(updates)
