"""Turning whole models into a stack of deltas, and an update back into a model.

A model holds more than its parameters. Counters, BatchNorm statistics and masks must bypass a rule or an attack.
"""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.core.kernels import host
from jaxrobust.core.numerics import HUGE
from jaxrobust.core.stack.layout import Layout, PyTree, is_float

Model = dict[str, np.ndarray]

STATISTICS = ("running_mean", "running_var", "batch_stats", "moving_mean", "moving_variance")


def conformed(model: Model, arrays: Model) -> Model:
    """Casts `arrays` to the model's dtypes. They may be a subset of its arrays, but must match in name and shape."""
    result = {}
    for name, array in arrays.items():
        if name not in model:
            raise ValueError(f"it has the array {name!r}, which the global model lacks")
        expected = model[name]
        if array.shape != expected.shape:
            raise ValueError(f"{name!r} has the shape {array.shape}, not {expected.shape}")
        result[name] = array if array.dtype == expected.dtype else _cast(name, array, expected.dtype)
    if not result:
        raise ValueError("it holds no array")
    return result


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    is_real = is_float(array.dtype) or array.dtype.kind in "biu"
    if not (is_real if is_float(dtype) else np.can_cast(array.dtype, dtype, "same_kind")):
        raise ValueError(f"{name!r} holds {array.dtype}, not {dtype}")
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(result, array):
        raise ValueError(f"{name!r} holds a number that does not fit {dtype}")
    return result


def select_arrays(arrays: Model, names: Collection[str]) -> Model:
    """The arrays with these names, all of which must be there."""
    try:
        return {name: arrays[name] for name in names}
    except KeyError as missing:
        raise ValueError(f"it lacks the array {missing}, which other clients train") from None


def stays_finite(old: Model, new: Model) -> bool:
    finite = {name: np.isfinite(value) for name, value in new.items()}
    return all(mask.all() or not np.any(np.isfinite(old[name]) & ~mask) for name, mask in finite.items())


def checked_statistics(owner: str, statistics: str | Sequence[str]) -> tuple[str, ...]:
    if statistics is None:
        raise TypeError(f"{owner} needs a value for statistics, not None; pass ()")
    parts = (statistics,) if isinstance(statistics, str) else tuple(statistics)
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"{owner} needs names for statistics, got {statistics!r}; write 3 as '3'")
    return parts


@functools.lru_cache(maxsize=2**14)
def _has_part(name: str, *parts: str) -> bool:
    """Whether `name` contains one of the parts. A number matches only as a whole, so "1" is not in "10" or "conv1"."""

    def contains(part: str) -> bool:
        if part.isdigit():
            return part in re.split(r"[\W_]+", name)
        before, after = (r"(?<!\d)" if part[:1].isdigit() else ""), (r"(?!\d)" if part[-1:].isdigit() else "")
        return re.search(before + re.escape(part) + after, name) is not None

    return any(map(contains, parts))


def _as_reals(model: Model) -> Model:
    """Turns complex arrays into pairs of real numbers, which a rule can aggregate."""
    return {
        name: np.stack([value.real, value.imag], axis=-1) if value.dtype.kind == "c" else value
        for name, value in model.items()
    }


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.itemsize < 4 and is_float(array.dtype) else array


def layout_of(shapes: dict[str, Sequence[int]], dtypes: Sequence[Any]) -> Layout:
    """The layout of a dict of arrays whose names are in ascending order, as JAX has them."""
    treedef = jax.tree.structure(dict.fromkeys(shapes, 0))
    return Layout(
        treedef, tuple(map(tuple, shapes.values())), tuple(map(jax.dtypes.canonicalize_dtype, dtypes))
    )


class Deltas:
    """How one round's trained models differ from the global one.

    All the trained models have the same names. None stands for a malformed one, which becomes a row of NaN.

    Attributes:
        params: The global model's arrays that pass through a rule, in at least single precision.
        layout: The layout of a delta.
    """

    def __init__(self, model: Model, trained: Sequence[Model | None], statistics: Sequence[str]) -> None:
        for part in statistics:
            if part not in STATISTICS and not any(_has_part(name, part) for name in model):
                raise ValueError(f"statistics={part!r} matches no array; use a part of a name in the model")
        self._model, self._reals = model, _as_reals(model)
        self._trained = [arrays and _as_reals(arrays) for arrays in trained]
        self._sound = [arrays for arrays in self._trained if arrays is not None]
        self.params = {
            name: _widened(self._reals[name])
            for name in sorted(self._sound[0])
            if is_float(self._reals[name].dtype) and not _has_part(name, *statistics)
        }
        self.layout = layout_of(
            {name: old.shape for name, old in self.params.items()},
            [old.dtype for old in self.params.values()],
        )
        ranges = {name: (old.min(initial=0), old.max(initial=0)) for name, old in self.params.items()}
        self._positive = [name for name, (low, high) in ranges.items() if low == 0 < high]
        # An attention mask has entries that are NaN, infinite or huge.
        self._masks = {name for name, (low, high) in ranges.items() if not -HUGE < low <= high < HUGE}

    def finite_params(self) -> Model:
        """The parameters as a rule gets them, with zeros for the entries of masks."""
        masks = {name: self.params[name] for name in self._masks}
        return self.params | {name: np.where(np.abs(old) < HUGE, old, 0) for name, old in masks.items()}

    def _subtract(self, models: Sequence[Model | None], stack: Model) -> None:
        """NumPy subtracts, so that a float64 model's small steps survive JAX's float32."""
        with np.errstate(over="ignore", invalid="ignore"):
            for name, old in self.params.items():
                for row, model in enumerate(models):
                    delta = stack[name][row, ...]
                    np.subtract(np.nan if model is None else model[name], old, out=delta)
                    if name in self._masks and model is not None:
                        delta[~np.isfinite(old)] = 0

    def _empty(self, rows: int) -> Model:
        pairs = zip(self.layout.shapes, self.layout.dtypes, strict=True)
        return dict(
            zip(self.params, host.empty(*(((rows, *shape), dtype) for shape, dtype in pairs)), strict=True)
        )

    def of(self, model: Model) -> Model:
        """The delta of one further model."""
        self._subtract([_as_reals(model)], stack := self._empty(1))
        return {name: leaf[0, ...] for name, leaf in stack.items()}

    def stack(self, rows: int, *, flat: bool = False) -> PyTree:
        """The deltas in the first of `rows` rows, as a dict or as one matrix. The other rows hold NaN."""
        stack: PyTree = (
            host.empty(((rows, self.layout.size), self.layout.dtype))[0] if flat else self._empty(rows)
        )
        self._subtract(self._trained, self._by_name(stack))
        for leaf in jax.tree.leaves(stack):
            leaf[len(self._trained) :] = np.nan
        return stack

    def _by_name(self, values: PyTree) -> Model:
        """An update or a stack as a dict. That of a flat one holds views of it."""
        if isinstance(values, dict):
            return {name: np.asarray(leaf) for name, leaf in values.items()}
        flat, ends = np.asarray(values), np.cumsum(self.layout.sizes).tolist()
        return {
            name: flat[..., end - old.size : end].reshape(flat.shape[:-1] + old.shape)
            for (name, old), end in zip(self.params.items(), ends, strict=True)
        }

    def _median(self, name: str) -> np.ndarray:
        """The lower median, which is a client's own value, so that a counter stays whole. NaN ranks highest."""
        values = np.stack([model[name] for model in self._sound])
        return np.array(np.sort(_widened(values), axis=0)[(len(values) - 1) // 2], values.dtype)

    def moved(self, update: PyTree, factor: float = 1.0) -> Model:
        """The trained arrays after a step of `factor` times the update. All but the parameters take their median."""
        new = {name: self._median(name) for name in self._sound[0] if name not in self.params}
        with np.errstate(over="ignore", invalid="ignore"):
            for name, change in self._by_name(update).items():
                step = change if factor == 1 else factor * change
                new[name] = np.asarray(self.params[name] + step, self._reals[name].dtype)
        for name in self._masks:  # A rule's noise must not change a mask.
            median, old = self._median(name), self._reals[name]
            new[name] = np.where(~np.isfinite(old) | (median == old), median, new[name])
        return {name: _like(self._model[name], new[name]) for name in self._sound[0]}

    def variances_at_risk(self, new: Model) -> Iterator[str]:
        """The arrays that the step alone has made negative or zero, which a variance must not become."""
        for name in self._positive:
            after = _widened(_as_reals({name: new[name]})[name])
            if np.any(after <= 0):
                median = _widened(self._median(name))
                if np.all(median >= 0) and np.any(np.sign(after) < np.sign(median)):
                    yield name


def _like(old: np.ndarray, reals: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(reals).view(old.dtype)[..., 0] if old.dtype.kind == "c" else reals
