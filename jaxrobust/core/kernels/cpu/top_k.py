"""The threshold of each row's k largest magnitudes, by interpolation search. `lax.top_k` is far slower."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust.core.kernels.plain import count_each, kth_largest_key, magnitude_keys
from jaxrobust.core.numerics import filled_like

_SAMPLE_STRIDE = 61  # A prime, so that the sample does not follow one column of a weight matrix.
_SAMPLED_FROM = 2**15  # In rows of at least this many values, a sample gives the first trials.

# A pass tries four levels, since counting more would take longer than reading the rows.
_EVENLY = np.array([[0.2, 0.4, 0.6, 0.8]], np.float32)
_END_TO_END = np.array([[0, 1 / 3, 2 / 3, 1]], np.float32)
_DEVIATIONS = np.array([[-1.3, -0.4, 0.4, 1.3]], np.float32)


class _Bracket(NamedTuple):
    """For each row, a level that at least k values reach and one that fewer do, with those counts."""

    low: Array
    high: Array
    at_low: Array
    at_high: Array

    @property
    def inside(self) -> Array:
        return self.at_low - self.at_high

    def levels_at(self, shares: Array | np.ndarray) -> Array:
        steps = (shares * (self.high - self.low).astype(jnp.float32)).astype(self.low.dtype)
        return self.low + steps

    def narrowed(self, levels: Array, counts: Array, ks: Array) -> "_Bracket":
        reached = counts >= ks
        return _Bracket(
            jnp.max(jnp.where(reached, levels, self.low), axis=1, keepdims=True),
            jnp.min(jnp.where(reached, self.high, levels), axis=1, keepdims=True),
            jnp.min(jnp.where(reached, counts, self.at_low), axis=1, keepdims=True),
            jnp.max(jnp.where(reached, self.at_high, counts), axis=1, keepdims=True),
        )


_Search = tuple[_Bracket, Array]
_Test = Callable[[Array, Array], Array]


def _reaches(block: Array, level: Array) -> Array:
    return magnitude_keys(block) >= level


def _counts(reaches: _Test, block: Array, levels: Array) -> Array:
    masks = [reaches(block, level) for level in jnp.split(levels, levels.shape[1], axis=1)]
    return jnp.stack(count_each(masks), axis=1)


def _level(reaches: _Test, block: Array, ks: Array, bracket: _Bracket, trials: Array) -> _Bracket:
    """Narrows a bracket until exactly k values reach its low level, or ties leave no level in between.

    After the first `trials` it interpolates, which takes few passes on smooth data. Where a pass does not halve the
    values inside, the next one divides the levels evenly, which bounds the passes on any data.
    """

    def narrow(search: _Search) -> _Search:
        # Without the barrier, XLA would compute the keys before the loop, and store them.
        rows, (old, trials) = lax.optimization_barrier((block, search))
        trials = jnp.clip(trials, old.low + 1, old.high - 1)
        new = old.narrowed(trials, _counts(reaches, rows, trials), ks)
        gaps = new.inside.astype(jnp.float32) + 1
        share = ((new.at_low - ks).astype(jnp.float32) + 0.5) / gaps
        near = jnp.clip(share + _DEVIATIONS * jnp.sqrt(share * (1 - share) / gaps), 0, 1)
        return new, new.levels_at(jnp.where(new.inside <= old.inside // 2, near, _EVENLY))

    def unsettled(search: _Search) -> Array:
        return jnp.any((search[0].high - search[0].low > 1) & (search[0].at_low > ks))

    return lax.while_loop(unsettled, narrow, (bracket, trials))[0]


def _likely_range(block: Array, ks: Array) -> Sequence[Array]:
    """Two quantiles of a sample of each row's keys, between which its threshold nearly always lies."""
    sample, expected = block[:, ::_SAMPLE_STRIDE], ks[:, 0].astype(jnp.float32) / _SAMPLE_STRIDE
    ranks = jnp.concatenate([expected + deviations * jnp.sqrt(expected) + 1 for deviations in (4, -4)])
    return jnp.split(kth_largest_key(jnp.tile(sample, (2, 1)), ranks.astype(jnp.int32).clip(1))[:, None], 2)


def _threshold(block: Array, ks: Array) -> _Bracket:
    (n, size), integers = block.shape, f"int{8 * block.dtype.itemsize}"
    zero, none = (filled_like(block, (n, 1), dtype=dtype) for dtype in (integers, jnp.int32))
    infinity = int(np.array(np.inf, block.dtype).view(integers))
    whole = _Bracket(zero, zero + infinity + 1, none + size, none)
    if size < _SAMPLED_FROM:  # A fixed number of passes is as fast here, and compiles faster.
        levels = kth_largest_key(block, ks[:, 0])[:, None] + np.array([[0, 1]], integers)
        return whole.narrowed(levels, _counts(_reaches, block, levels), ks)
    low, high = _likely_range(block, ks)
    trials = whole._replace(low=low, high=high + 1).levels_at(_END_TO_END)
    return _level(_reaches, block, ks, whole, trials)


@jax.jit
def cuts(block: Array, ks: Array) -> tuple[Array, Array]:
    size, ks = block.shape[1], ks[:, None]
    threshold, _, count, above = _threshold(block, ks)

    def is_kept(rows: Array, skipped: Array) -> Array:
        keys, positions = magnitude_keys(rows), lax.broadcasted_iota(np.int32, rows.shape, 1)
        return (keys > threshold) | ((keys == threshold) & (positions < size - skipped))

    # Of the keys that equal the threshold, those in the last `skipped` positions are dropped.
    whole = _Bracket(jnp.zeros_like(count), jnp.full_like(count, size), count, above)
    skipped = _level(is_kept, block, ks, whole, whole.levels_at(_EVENLY)).low
    return threshold[:, 0], size - 1 - skipped[:, 0]


def thresholds(blocks: Sequence[Array], k: int) -> Array:
    def of_rows(block: Array) -> Array:
        return _threshold(block, jnp.full((len(block), 1), k, jnp.int32)).low[:, 0]

    if len(blocks) == 1:
        return of_rows(blocks[0])
    # Row by row, so that only one row is ever concatenated.
    return jnp.asarray(lax.map(lambda parts: of_rows(jnp.concatenate(parts)[None])[0], list(blocks)))
