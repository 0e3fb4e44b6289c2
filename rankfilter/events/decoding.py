"""Turns an event's JSON back into the event, by its annotations."""

import ast
import base64
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import pathlib
import types
import typing
import uuid
from collections import abc
from contextlib import suppress
from typing import Any, NamedTuple

from rankfilter.events.kinds import Event, UnknownEvent, by_name

_FROM_TEXT = (pathlib.PurePath, uuid.UUID, decimal.Decimal)


class _Misfit(ValueError):
    """The value is not of this type."""


class _Field(NamedTuple):
    hint: Any
    is_an_argument: bool  # Of the constructor.


def decode(name: str, data: Any) -> tuple[Event, dict[str, Any]]:
    """The event, and the fields that its class doesn't have."""
    with suppress(Exception):  # A user's class may refuse the data in any way.
        kind: Any = by_name[name]
        return _dataclass(kind, data), {key: value for key, value in data.items() if key not in _fields(kind)}
    return UnknownEvent(name, data), {}


@functools.cache
def _fields(kind: Any) -> dict[str, _Field]:
    try:
        hints = typing.get_type_hints(kind)
    except NameError:  # An annotation names something local. The others can still be read.
        hints = {field.name: _hint(kind, field.type) for field in dataclasses.fields(kind)}
    return {field.name: _Field(hints[field.name], field.init) for field in dataclasses.fields(kind)}


def _hint(kind: Any, annotation: Any) -> Any:
    """One annotation of the class. `get_type_hints` reads all or none, so it gets a class that has only this one."""
    holder = type("Holder", (), {"__annotations__": {"field": annotation}, "__module__": kind.__module__})
    try:
        return typing.get_type_hints(holder)["field"]
    except NameError:
        return Any


def _dataclass(kind: Any, data: dict[str, Any]) -> Any:
    fields = _fields(kind)
    values = {name: _lenient(value, fields[name].hint) for name, value in data.items() if name in fields}
    result = kind(**{name: value for name, value in values.items() if fields[name].is_an_argument})
    for name, value in values.items():
        if not fields[name].is_an_argument:
            object.__setattr__(result, name, value)
    return result


def _lenient(value: Any, hint: Any, *, is_key: bool = False) -> Any:
    """A value that doesn't fit its annotation stays as it is."""
    if hint is str:
        return value
    with suppress(ValueError, TypeError, ArithmeticError):
        if is_key:  # JSON made text of it.
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                if str(parsed := ast.literal_eval(value[:200])) == value:
                    return _typed(list(parsed) if type(parsed) is tuple else parsed, hint)
        return _typed(value, hint)
    return value


def _typed(value: Any, hint: Any) -> Any:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hasattr(hint, "__supertype__"):  # A NewType.
        return _typed(value, hint.__supertype__)
    if kind in (typing.Union, types.UnionType, typing.Final):
        for option in arguments:
            with suppress(ValueError, TypeError):
                return _typed(value, option)
        raise _Misfit
    if kind is typing.Literal and value in arguments:
        return value
    if kind is Any or not isinstance(kind, type):
        raise _Misfit
    if issubclass(kind, enum.Enum):
        return kind(value)
    if isinstance(value, dict):
        return _from_dict(value, kind, arguments)
    if isinstance(value, list):
        return _from_list(value, kind, arguments)
    return _from_scalar(value, kind)


def _from_scalar(value: Any, kind: Any) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if kind is datetime.timedelta:
        return kind(seconds=value)
    if not isinstance(value, str):
        raise _Misfit
    if kind is int and len(value) > 18:  # `emit` writes one over 64 bits as text.
        return int(value)
    if (kind is float and value in ("NaN", "Infinity", "-Infinity")) or issubclass(kind, _FROM_TEXT):
        return kind(value)
    if issubclass(kind, datetime.date | datetime.time):
        return kind.fromisoformat(value)
    if kind is bytes:
        return base64.b64decode(value, validate=True)
    raise _Misfit


def _from_dict(value: dict[str, Any], kind: Any, arguments: tuple[Any, ...]) -> Any:
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind, value)
    if not issubclass(kind, abc.Mapping):
        raise _Misfit
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        return {key: _lenient(item, hints.get(key)) for key, item in value.items()}
    keys, items = (*arguments, Any, Any)[:2]
    if keys is items is str:
        return value
    return {_lenient(key, keys, is_key=True): _lenient(item, items) for key, item in value.items()}


def _from_list(value: list[Any], kind: Any, arguments: tuple[Any, ...]) -> Any:
    if not issubclass(kind, abc.Iterable) or issubclass(kind, str | bytes | abc.Mapping):
        raise _Misfit
    if hasattr(kind, "_fields"):  # A NamedTuple.
        hints = typing.get_type_hints(kind)
        return kind(*(_lenient(item, hints.get(name)) for item, name in zip(value, kind._fields, strict=True)))
    if kind is tuple and arguments and arguments[-1] is not ...:
        return tuple(_lenient(item, hint) for item, hint in zip(value, arguments, strict=True))
    items = [_lenient(item, arguments[0] if arguments else Any) for item in value]
    if inspect.isabstract(kind):
        return set(items) if issubclass(kind, abc.Set) else items
    return kind(items)
