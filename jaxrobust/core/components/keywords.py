"""Checking the keywords of a step, so that a misspelt or malformed one is never silently ignored."""

import difflib
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.core.components.checks import check_real, is_traced
from jaxrobust.core.components.component import Component, declared, parts
from jaxrobust.core.components.context import FUNCTIONS, KEYWORDS, Context
from jaxrobust.core.stack.layout import PyTree, overflows

OFFERED = (
    "offered"  # This internal keyword holds a dict of further keywords, which a stage is free to ignore.
)

PER_ROW = ("weights", "client_ids", "present")  # The keywords that have one entry for each row.

_NEVER_PER_ROW = ("against", "sparsifier", "sparsifier_key", "seating")
_SYNONYMS = {"mask": "present", "rng": "key", "seed": "key", "ids": "client_ids", "round": "round_index"}


def holds_user_component(value: Any) -> bool:
    """Whether `value` holds a component from outside the library, which may read keywords that it does not declare."""
    return any(not type(part).__module__.startswith("jaxrobust.") for part in parts(value))


def understood(stage: Component, keywords: dict[str, Any]) -> dict[str, Any]:
    """Filters keywords that are meant for several receivers, so that a step of this stage accepts them."""
    known = {*KEYWORDS, *declared(stage)}
    usable = {name: value for name, value in keywords.items() if name in FUNCTIONS or not callable(value)}
    others = {name: usable.pop(name) for name in usable.keys() - known}
    return usable | {OFFERED: others} if others and holds_user_component(stage) else usable


def hint_for(stages: Any, name: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    """A hint for an unknown keyword that resembles a known one or a field of these stages, or else None."""
    if holder := next((part for part in parts(stages) if name in vars(part)), None):
        return f"it goes to the constructor, as in {type(holder).__name__}({name}=...)"
    close = _SYNONYMS.get(name) or next(iter(difflib.get_close_matches(name, sorted(known), 1, cutoff)), None)
    return close and f"did you mean {close}?"


def refuse(owner: str, stages: Any, name: str, known: Collection[str]) -> None:
    """Raises the error for an unknown keyword, with a hint if there is one."""
    otherwise = f"use one of {', '.join(KEYWORDS)}, or add it to the needs of a stage of your own"
    raise TypeError(f"{owner} takes no keyword {name!r}; {hint_for(stages, name, known) or otherwise}")


def as_array(values: Any) -> Any:
    """Converts to a NumPy array unless a value is traced, so that the values can be checked even under an outer jit."""
    return (jnp if any(map(is_traced, jax.tree.leaves(values))) else np).asarray(values)


def as_weights(weights: Any) -> Any:
    """Converts example counts to an array, and to floats if they would wrap round in jax's integers."""
    weights = as_array(weights) if isinstance(weights, list | tuple | range) else weights
    return weights.astype(float) if overflows(weights) else weights


def with_traceable_functions(keywords: dict[str, Any]) -> dict[str, Any]:
    """Wraps the keywords that are functions in `jax.tree_util.Partial`, since jit accepts them only in that form.

    An existing Partial is left alone, so that transforms still see the arrays that it holds.
    """
    plain = (name for name in FUNCTIONS if not isinstance(keywords.get(name), jax.tree_util.Partial))
    return keywords | {
        name: jax.tree_util.Partial(keywords[name]) for name in plain if callable(keywords.get(name))
    }


def checked_mask(owner: str, name: str, present: Any, size: int) -> Any:
    mask = as_array(present)
    if mask.dtype != bool or mask.shape != (size,):
        raise ValueError(
            f"{owner} needs {name} to be {size} booleans, one for each row, got {mask.dtype} of shape "
            f"{mask.shape}; pass a mask, not indices or weights"
        )
    return mask


def check_key(owner: str, key: Any) -> None:
    is_typed = jnp.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key)
    if np.ndim(key) != 0 if is_typed else (getattr(key, "dtype", None) != np.uint32 or np.ndim(key) != 1):
        raise TypeError(f"{owner} needs one random key, got key={key!r}; pass key=jax.random.key(seed)")


def checked_keywords(
    owner: Component, keywords: dict[str, Any], size: int, also: Collection[str] = ()
) -> dict[str, Any]:
    """Checks the keywords of a step on `size` rows, and converts them for jit. `also` lists further valid names."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    readers = (owner, keywords.get("against") if "against" in also else None)
    if keywords:
        keywords = _converted(owner, keywords, size, readers, also)
    for part in parts(readers):
        part._check_keywords(keywords)
    return keywords


def _converted(
    owner: Component, keywords: dict[str, Any], size: int, readers: Any, also: Collection[str]
) -> dict[str, Any]:
    known = {*KEYWORDS, *declared(readers), *also}
    for name in sorted(keywords.keys() - known - {OFFERED}):
        if not holds_user_component(readers) or isinstance(keywords[name], str):
            refuse(f"a step of {owner.name}", owner, name, known)
    if isinstance(keywords.get("client_ids"), list | tuple | range):
        keywords["client_ids"] = as_array(keywords["client_ids"])
    if "weights" in keywords:
        keywords["weights"] = as_weights(keywords["weights"])
    if "key" in keywords:
        check_key(owner.name, keywords["key"])
    if "present" in keywords:
        keywords["present"] = checked_mask(owner.name, "present", keywords["present"], size)
    keywords = with_traceable_functions(keywords)
    weights: Any = keywords.get("weights")
    if "present" in keywords and np.shape(weights) == (size,):  # An absent client's weight may be anything.
        hidden = is_traced(weights) or is_traced(keywords["present"])
        weights = None if hidden else np.asarray(weights)[np.asarray(keywords["present"])]
    check_real(owner.name, "weights", weights, least=0, below=math.inf)
    return keywords


def open_context(owner: Component, state: PyTree, keywords: dict[str, Any]) -> Context:
    own = {name: value for name, value in keywords.items() if name != OFFERED}
    return Context(owner.name, state, keywords.get(OFFERED, {}) | own).at(owner, state)


def refuse_unread(
    owner: Component, keywords: Collection[str], context: Context, also: Collection[str] = ()
) -> None:
    """Refuses the keywords that no component declared or read while the step was traced."""
    known = {*KEYWORDS, *declared(owner), *context.read, *also}
    for name in sorted(set(keywords) - known - {OFFERED}):
        refuse(f"a step of {owner.name}", owner, name, known)


def refuse_dropped_weights(stage: Component, keywords: dict[str, Any], context: Context) -> None:
    """Refuses weights that no component declared or read while the step was traced."""
    if "weights" in keywords and "weights" not in {*declared(stage), *context.read}:
        raise TypeError(
            "the rule takes no weights, and would drop them; leave them out, or use Mean, "
            'FiniteMean or a rule of your own that has "weights" in its takes or among its parameters'
        )


def on_present_rows(stack: PyTree, keywords: dict[str, Any]) -> tuple[PyTree, dict[str, Any]] | None:
    """The shapes and keywords of a step on the present rows alone, or None unless there is a concrete mask."""
    if "present" not in keywords or is_traced(keywords["present"]):
        return None
    mask = np.asarray(keywords["present"])
    if not mask.any():
        raise ValueError(
            "no row is present; pass a mask with at least one True, or trace it to skip the step"
        )
    rest = {name: value for name, value in keywords.items() if name not in ("present", "rule_state")}
    for name in rest.keys() & {"weights", "client_ids"}:
        values = as_array(rest[name])
        # An attack's keywords also cover the forged rows, which follow the honest ones.
        forged = np.ones(max(0, len(values) - len(mask)), bool)
        if values.shape == (len(mask) + len(forged),):  # The step itself refuses any other shape.
            rest[name] = values[np.append(mask, forged)]
    for name in rest.keys() - {*KEYWORDS, *_NEVER_PER_ROW}:  # A user's own keyword may also have rows.
        shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(rest[name])]
        is_an_update = shapes == [leaf.shape[1:] for leaf in jax.tree.leaves(stack)]
        if {shape[:1] for shape in shapes} == {mask.shape} and not is_an_update:
            rest[name] = jax.tree.map(lambda leaf: leaf[mask], rest[name])
    count = int(mask.sum())
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), stack), rest
