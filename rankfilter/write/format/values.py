"""Turns whatever users log into values that strict JSON can hold, without ever raising."""

import dataclasses
import enum
import math
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from rankfilter.signs.secrets import HIDDEN, is_secret, scrub

MAX_DEPTH = 32  # Parsers have limits too: serde's is 128.
MAX_ITEMS = 1_000_000  # A few lists that hold each other many times can unfold to billions.
_LARGEST_INT = 10**308  # Past this, parsers that read numbers as doubles refuse the line.


def text_of(value: object, convert: Callable[[object], str] = str) -> str:
    """`str(value)`, or a placeholder if that raises or might compute on other ranks."""
    try:
        return _describe(value) if is_opaque_tensor(value) else convert(value)
    except Exception as error:
        return f"<unprintable {type(value).__name__}: {type(error).__name__}>"


def valid_text(text: str) -> str:
    """`text` with lone surrogates spelt out, since UTF-8 and strict parsers refuse them."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def is_opaque_tensor(value: object) -> bool:
    """Whether this is a tensor that runs code of its own when read, as a DTensor runs a collective."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    kind: Any = type(value)
    return tensor is not None and issubclass(kind, tensor) and kind.__torch_dispatch__ is not tensor.__torch_dispatch__


def jsonable(value: object, default: Callable[[Any], Any] = text_of, max_items: float = MAX_ITEMS) -> Any:
    """A copy of `value` made of dict, list, str, int, finite float, bool and None.

    `default` is asked about objects of other types, as by ``json.dumps``.
    """
    return Copier(default, max_items).copy(value)


def unique_name(name: str, taken: Mapping[str, object], prefix: str) -> str:
    """`name`, with `prefix` before it as often as it takes to be new."""
    while name in taken:
        name = prefix + name
    return name


class Copier:
    """Does the work of `jsonable`, and adds up the length of the texts."""

    def __init__(self, default: Callable[[Any], Any], max_items: float) -> None:
        self._default = default
        self._items_left = max_items
        self._path: list[int] = []
        self.size = 0

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            self.size += len(value)
            return scrub(value if value.isascii() else valid_text(value))
        if kind is float:
            if math.isfinite(value):
                return value
            if math.isnan(value):
                return "NaN"
            return "Infinity" if value > 0 else "-Infinity"
        if kind is int:
            return value if abs(value) <= _LARGEST_INT else text_of(value)
        if kind is bool or value is None or kind is ItemsCut:
            return value
        if id(value) in self._path:
            return f"<cycle: {kind.__name__}>"
        if len(self._path) >= MAX_DEPTH:
            return f"<too deep: {kind.__name__}>"
        self._path.append(id(value))
        try:
            if kind is list or kind is tuple:
                return self._copy_items(value)
            return self._copy_mapping(value) if kind is dict else self._copy_object(value)
        except Exception:
            return self.copy(text_of(value))
        finally:
            self._path.pop()

    def _copy_object(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return self.copy(value.value)
        if isinstance(value, str):
            return self.copy(str.__str__(value))
        if isinstance(value, int | float):
            return self.copy(int.__int__(value) if isinstance(value, int) else float.__float__(value))
        if isinstance(value, Mapping):
            return self._copy_mapping(value)
        if isinstance(value, list | tuple | Set | deque):
            return self._copy_items(list(value))
        if _is_array(value):
            return self.copy(_array(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # asdict() would copy tensors.
            return self.copy({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        replacement = self._default(value)
        return self.copy(text_of(value) if replacement is value else replacement)

    def _copy_items(self, items: Sequence[Any]) -> list[Any]:
        return list(map(self.copy, self._some(items, lambda note: note)))

    def _copy_mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, item in self._some(list(mapping.items()), lambda note: ("...", note)):
            name = self.copy(key)
            if type(name) is not str:  # A tuple has become a list, but is to read as it was written.
                name = self.copy(text_of(key if isinstance(name, list) else name))
            item = HIDDEN if is_secret(name, item) else item
            result[unique_name(name, result, "_") if name in result else name] = self.copy(item)  # As 1 and "1".
        return result

    def _some(self, items: Sequence[Any], marker: Callable[[str], Any]) -> Sequence[Any]:
        """All of `items`, or their two ends once the allowance runs out."""
        if len(items) > self._items_left:
            half = int(self._items_left) // 2
            items = [
                *items[:half],
                marker(ItemsCut(len(items) - 2 * half)),
                *items[len(items) - half :],
            ]
        self._items_left = max(0, self._items_left - len(items))
        return items


class ItemsCut(str):
    """Stands in for the middle items of a list or a dict that was too long."""

    items: int

    def __new__(cls, items: int) -> "ItemsCut":
        self = super().__new__(cls, f"[... {items} items cut ...]")
        self.items = items
        return self


def _is_array(value: object) -> bool:
    """Looks in sys.modules, because a program that hasn't imported a library has none of its objects."""
    kinds = (("torch", "Tensor"), ("numpy", "ndarray"), ("numpy", "generic"), ("jax", "Array"))
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds)


def _array(value: Any) -> object:
    is_elsewhere = getattr(value, "is_meta", False) or not getattr(value, "is_fully_replicated", True)
    if is_opaque_tensor(value) or math.prod(value.shape) != 1 or is_elsewhere:
        return _describe(value)
    item = value.item()
    return float(item) if type(item).__name__ == "longdouble" else item  # Its item() is itself.


def _describe(array: Any) -> str:
    device = f" on {array.device}" if str(getattr(array, "device", "cpu")) != "cpu" else ""
    return f"<{type(array).__name__} shape={tuple(array.shape)} dtype={array.dtype}{device}>"
