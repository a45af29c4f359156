"""Standardises inputs by the training examples, without losing digits to float32 on the way."""

import logging
from typing import NamedTuple

import numpy as np

from jaxrobust.experiments.errors import UserError

_log = logging.getLogger(__name__)

# Rounding to float32 is harmless while it stays below this share of a column's deviation.
_HARMLESS_ROUNDING = 1e-5
_FLOAT32 = np.finfo(np.float32)


class Scale(NamedTuple):
    """In the units of the stored values."""

    mean: float | np.ndarray
    std: float | np.ndarray
    white: float


class Standardised(NamedTuple):
    """`brightest` is the value of a white pixel, or a table's largest."""

    train: np.ndarray
    test: np.ndarray
    brightest: float


def standardise(name: str, train: np.ndarray, test: np.ndarray, scale: Scale | None) -> Standardised:
    """Float32 copies. Unless given, the scale is one for all pixels, or one for each column of a table."""
    stored = (train, test)
    train, test = _as_float32(name, "train", train), _as_float32(name, "test", test)
    try:
        with np.errstate(over="raise"):
            if scale is None:
                _restore_digits(*map(_columns, (*stored, train, test)))
                _compare_units(name, _columns(train[_sample(train)]), _columns(test[_sample(test)]))
                scale = _measured(train, is_bytes=stored[0].dtype == np.uint8)
            for x in (train, test):
                x -= scale.mean
                x /= scale.std
    except FloatingPointError:
        raise UserError(
            f"{name}: normalising by the training examples' mean and deviation overflows float32; "
            "drop the extreme values, or store x_train and x_test in the same units"
        ) from None
    brightest = (scale.white - scale.mean) / scale.std if train.ndim == 4 else train.max()
    return Standardised(train, test, float(brightest))


def _as_float32(name: str, part: str, x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = x.astype(np.float32, order="C")
    if x.dtype.kind == "f" and not np.isfinite(rounded).all():
        raise UserError(f"{name}: x_{part} holds NaN or values beyond float32; fill or drop those examples")
    return rounded


def _columns(x: np.ndarray) -> np.ndarray:
    """Values that share a scale share a column."""
    return x if x.ndim == 2 else x.reshape(-1, 1)


def _sample(x: np.ndarray) -> slice:
    return slice(None, None, max(1, len(x) // 1000))


def _measured(x: np.ndarray, *, is_bytes: bool) -> Scale:
    axis = 0 if x.ndim == 2 else None
    std = x.std(axis, dtype=np.float64)
    return Scale(x.mean(axis, dtype=np.float64), np.where(std > 0, std, 1), 255 if is_bytes else x.max())


def _restore_digits(
    exact_train: np.ndarray, exact_test: np.ndarray, train: np.ndarray, test: np.ndarray
) -> None:
    """Where float32 is too coarse for a column, as for timestamps, standardise the stored values instead."""
    if np.can_cast(exact_train.dtype, np.float32) and np.can_cast(exact_test.dtype, np.float32):
        return
    rounding = np.maximum(np.abs(train[0], dtype=np.float64) * _FLOAT32.epsneg, _FLOAT32.smallest_subnormal)
    for column in np.flatnonzero(rounding > _HARMLESS_ROUNDING * train.std(0, dtype=np.float64)):
        origin = exact_train[:1, column]
        shifted = [_difference(x[:, column], origin) for x in (exact_train, exact_test)]
        rounded = [_difference(x[:, column], train[:1, column]) for x in (train, test)]
        span = np.ptp(shifted[0]) or 1  # Divided out first, since the squares of tiny values underflow.
        deviation = span * (np.std(shifted[0] / span) or 1)
        error = max(np.abs(one - other).max() for one, other in zip(shifted, rounded, strict=True))
        if error > _HARMLESS_ROUNDING * deviation:
            train[:, column], test[:, column] = ((x - shifted[0].mean()) / deviation for x in shifted)


def _difference(x: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """`x - origin` as floats. Integers are split in two, since float64 holds only 53 of their 64 bits."""

    def halves(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        if values.dtype.kind == "f" or values.dtype.itemsize < 8:
            return values.astype(np.promote_types(values.dtype, np.float64)), 0.0
        low = values % 2**32
        return (values - low).astype(np.float64), low.astype(np.float64)

    (high, low), (origin_high, origin_low) = halves(x), halves(origin)
    return np.asarray((high - origin_high) + (low - origin_low))


def _compare_units(name: str, train: np.ndarray, test: np.ndarray) -> None:
    """A shift between the two can be the experiment itself, so only a change of all units is refused."""
    if min(len(train), len(test)) < 20:
        return
    (low, high), (test_low, test_high) = (
        np.quantile(x.astype(float), [0.05, 0.95], 0) for x in (train, test)
    )
    span, test_span = high - low, test_high - test_low
    narrow, wide = np.minimum(span, test_span), np.maximum(span, test_span)
    varies = narrow > 0
    apart = (test_low > high + span) | (test_high < low - span)
    # The quantiles of a sparse column jump with the sample, so its extremes have to differ too.
    extents = np.sort([np.ptp(x.astype(float), 0) for x in (train, test)], 0)
    odd = np.flatnonzero(varies & (apart | ((wide > 10 * narrow) & (extents[1] > 5 * extents[0]))))
    if not len(odd):
        return
    where = f" in column {odd[0]}" + (f" and {len(odd) - 1} more" if len(odd) > 1 else "")
    message = (
        f"{name}: x_train and x_test differ in range{where if train.shape[1] > 1 else ''}: most values lie "
        f"from {low[odd[0]]:.4g} to {high[odd[0]]:.4g} in the one and from {test_low[odd[0]]:.4g} to "
        f"{test_high[odd[0]]:.4g} in the other; store both in the same units and the same order of columns"
    )
    if np.mean(wide[varies] > 50 * narrow[varies]) > 0.9:
        raise UserError(message)
    _log.warning("Warning: %s, unless the shift is meant.", message)
