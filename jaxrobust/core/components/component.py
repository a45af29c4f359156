"""Components: frozen dataclasses that are pytrees, with their real hyperparameters as leaves."""

import dataclasses
import functools
import inspect
import numbers
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp

from jaxrobust.core.components.checks import check_count, is_traced
from jaxrobust.core.stack.layout import PyTree, Real, is_float
from jaxrobust.core.stack.sharding import under_auto_axes

REGISTRY: dict[str, type["Component"]] = {}

_REAL_ANNOTATION = re.compile(r"\b(float|Real|Array)\b")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Marks a real field that sets a shape, and so cannot be traced."""
    return dataclasses.field(default=default, metadata={"leaf": False})


def nested(*, default: Any = dataclasses.MISSING) -> Any:
    """Marks a field that holds other components or pytrees of arrays."""
    return dataclasses.field(default=default, metadata={"leaf": True})


def _is_leaf(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("leaf", _REAL_ANNOTATION.search(str(field.type))))


def _register_pytree(cls: Any) -> None:
    # Not register_dataclass: jax 0.10.2 then confuses classes with equal fields, and runs the wrong program.
    leaves = [field.name for field in dataclasses.fields(cls) if _is_leaf(field)]
    statics = [field.name for field in dataclasses.fields(cls) if not _is_leaf(field)]

    def flatten(component: Any) -> tuple[Any, Any]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(component, name)) for name in leaves]
        return children, tuple(getattr(component, name) for name in statics)

    def unflatten(values: Any, children: Any) -> Any:
        component = object.__new__(cls)  # transforms pass placeholders, which must skip the checks
        vars(component).update(zip([*statics, *leaves], [*values, *children], strict=True))
        return component

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


@dataclass_transform(frozen_default=True, field_specifiers=(static, nested))
class Component:
    """The base of every stage. A subclass becomes a frozen dataclass and a pytree.

    Fields annotated as `float` or an array are leaves, which can be vmapped and differentiated. All others
    are static. `class Krum(Aggregator, name="krum")` also gives the class a name on the command line.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    bound: ClassVar[str] = ""

    def __init_subclass__(cls, name: str | None = None) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        _register_pytree(cls)
        cls.name = name or cls.__name__
        if name is not None:
            known = REGISTRY.get(name, cls)
            if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
                raise ValueError(f"the name {name!r} is taken by {known.__qualname__}; choose another")
            REGISTRY[name] = cls

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if (
                field.name == "f"
                or field.type in (int, "int")
                or (field.type == int | None and value is not None)
            ):
                least = 0 if field.name == "f" else None
                self._set(field.name, check_count(self.name, field.name, value, least=least))
            elif value is None and field.type in (float, Real):
                raise TypeError(f"{self.name} needs a real number for {field.name}, got None")
            elif not _is_leaf(field) and is_traced(value):
                raise TypeError(
                    f"{self.name} needs a concrete {field.name}, as it sets a shape; do not trace it"
                )
            elif _is_leaf(field) and isinstance(value, numbers.Real) and not isinstance(value, bool):
                self._set(field.name, float(value))
        self.check()

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def check(self) -> None:
        """Refuses bad hyperparameters. It runs on construction."""

    def _check_keywords(self, context: dict[str, Any]) -> None:
        """Runs before a step is jitted, while the hyperparameters are still concrete."""


def names_parameter(function: Callable[..., Any], name: str) -> bool:
    """Whether a user's function has a parameter of this name that `functools.partial` has not filled."""
    if isinstance(function, functools.partial) and name in function.keywords:
        return False
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # some builtins have no signature
        return False


def call_naming(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Calls a user's function with those of the offered keywords that its signature names."""
    keywords = {name: value for name, value in offered.items() if names_parameter(function, name)}
    try:
        return function(*args, **keywords)
    except TypeError as error:
        from_inside = len(traceback.extract_tb(error.__traceback__)) > 1
        if from_inside or "missing" not in str(error):
            raise
        offer = f", or use these names: {', '.join(offered)}" if offered else ""
        raise TypeError(f"{error}; bind what is missing with functools.partial{offer}") from None


def in_dtype(component: Any, dtype: Any) -> Any:
    """The component with its real hyperparameters in the data's dtype, so that they promote nothing."""

    def cast(leaf: Any) -> Any:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if leaf.ndim == 0 or is_float(leaf.dtype) else leaf

    return jax.tree.map(cast, component)


def _contents(value: Any) -> Iterator[Any]:
    """`value` and everything in it, static fields included."""
    yield value
    if isinstance(value, Component):
        value = vars(value)
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _contents(part)


def check_keywords(component: Component, context: dict[str, Any]) -> None:
    for part in _contents((component, context)):
        if isinstance(part, Component):
            part._check_keywords(context)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits `function(stack, *args)`, for stacks on any kind of mesh."""

    @functools.wraps(function)
    def on_any_mesh(stack: PyTree, *args: Any) -> Any:
        return under_auto_axes(function, stack, *args)

    cached = jax.jit(on_any_mesh, keep_unused=True)  # a stack that is not read still names the devices

    def call(stack: PyTree, *args: Any) -> Any:
        if any(callable(part) and not isinstance(part, Component | str) for part in _contents(args)):
            # A plain callable may read variables that have changed, so a cached program could be stale.
            return jax.jit(lambda *inputs: on_any_mesh(*inputs), keep_unused=True)(stack, *args)
        return cached(stack, *args)

    return call
