"""Reads a stage's arguments from text, with the types that its function or class annotates."""

import contextlib
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter

from jaxrobust.experiments.errors import UserError
from jaxrobust.experiments.settings.syntax import LIST_SEPARATOR, StageText, choose, format_value, is_number

REQUIRED = inspect.Parameter.empty

_DESCRIPTIONS = {float: "a number", int: "a whole number", bool: "true or false", str: "a word"}
_adapter = functools.cache(TypeAdapter)


class Parameter(NamedTuple):
    """A keyword that text can set: the types to try on the text, in order, and the default."""

    kinds: tuple[Any, ...]
    default: Any

    @classmethod
    def fixed(cls, word: str) -> "Parameter":
        """A parameter that takes any spelling of `word` and nothing else."""
        return cls((Literal[word],), word)


def signature(factory: Callable[..., Any]) -> inspect.Signature:
    """The signature of a function or class. If a metaclass hides it, as nnx's does, that of `__init__`."""
    # A sweep asks dozens of times for each run. A user's code may change, and need not be hashable.
    is_defined = inspect.isclass(factory) or inspect.isfunction(factory)
    is_fixed = is_defined and str(factory.__module__).startswith(("jaxrobust.", "optax."))
    return _fixed_signature(factory) if is_fixed else _signature(factory)


def _signature(factory: Callable[..., Any]) -> inspect.Signature:
    if inspect.isclass(factory) and inspect.isfunction(type(factory).__call__):
        return inspect.signature(functools.partial(factory.__init__, None))
    return inspect.signature(factory)


_fixed_signature = functools.lru_cache(maxsize=1024)(_signature)


def input_names(factory: Callable[..., Any], count: int) -> tuple[str, ...]:
    """The names of a function's first `count` parameters, which receive the run's data. A class has none."""
    return () if inspect.isclass(factory) else tuple(signature(factory).parameters)[:count]


def parameters_of(factory: Callable[..., Any], hidden: Collection[str] = ()) -> dict[str, Parameter]:
    """The keywords of `factory` that text can set, which excludes arrays and functions."""
    found = {}
    for name, parameter in signature(factory).parameters.items():
        if name not in hidden and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            kinds = _kinds(_annotation(factory, parameter), parameter.default)
            plain = parameter.default is REQUIRED or isinstance(
                parameter.default, int | float | str | tuple | None
            )
            if kinds and plain:
                found[name] = Parameter(kinds, parameter.default)
    return found


def bind(stage: StageText, parameters: Mapping[str, Parameter], **defaults: Any) -> dict[str, Any]:
    """A value for every parameter, from the stage's text, or else the run's `defaults`, or else its own default."""
    given = {
        choose(key, parameters, f"parameter of {stage.name}"): text for key, text in stage.arguments.items()
    }
    values = {}
    for key, parameter in parameters.items():
        default = defaults.get(key, parameter.default)
        if key in given:
            values[key] = _read(given[key], parameter, f"{key} of {stage.name}")
        elif default is REQUIRED:
            raise UserError(f"{stage.name} needs a value for {key}; write {stage.name}:{key}=...")
        else:
            # A default of 1 for a real parameter must equal the 1.0 that a user may type.
            values[key] = float(default) if type(default) is int and parameter.kinds[0] is float else default
    return values


def can_spell(value: Any, parameter: Parameter) -> bool:
    """Whether the value, as a stage's text would have it, reads back as itself."""
    text = format_value(value) if isinstance(value, int | float | str | tuple | None) else ""
    if not re.fullmatch(r"[^\s,:()]([^,:()]*[^\s,:()])?", text):
        return False
    with contextlib.suppress(UserError):
        read = _read(text, parameter, "")
        return format_value(read) == text == "nan" or (
            read == value and (type(read) is bool) == (type(value) is bool)
        )
    return False


def _annotation(factory: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    with contextlib.suppress(NameError):  # Names imported only for type checkers say nothing here.
        namespace = getattr(factory, "__globals__", None) or vars(sys.modules.get(factory.__module__, typing))
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        return typing.get_type_hints(holder, namespace)["value"]
    return Any


def _kinds(annotation: Any, default: Any) -> tuple[Any, ...]:
    if annotation in (REQUIRED, Any):
        if isinstance(default, bool | float | str):
            return (type(default),)
        return (int, float, bool, str, types.NoneType)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    kinds = [kind for kind in (float, int, bool) if kind in members]
    kinds += [m for m in members if typing.get_origin(m) is Literal or m in (tuple[int, ...], str)]
    return (*kinds, types.NoneType) if kinds and types.NoneType in members else tuple(kinds)


def _read(text: str, parameter: Parameter, what: str) -> Any:
    if text.lower() == "none" and (types.NoneType in parameter.kinds or parameter.default is None):
        return None
    for kind in parameter.kinds:
        with contextlib.suppress(ValueError):
            if typing.get_origin(kind) is Literal:
                options = {format_value(option): option for option in typing.get_args(kind)}
                return options[choose(text, options, what)]
            is_list = typing.get_origin(kind) is tuple
            pieces = text.split(LIST_SEPARATOR) if is_list else [text]
            if kind in (bool, str) or all(map(is_number, pieces)):
                return _adapter(kind).validate_python(pieces if is_list else text)
    raise UserError(f"{what} must be {' or '.join(map(_describe, parameter.kinds))}, got {text!r}")


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(map(format_value, typing.get_args(kind)))
    if typing.get_origin(kind) is tuple:
        return f"whole numbers joined by {LIST_SEPARATOR!r}"
    return _DESCRIPTIONS.get(kind, "none")
