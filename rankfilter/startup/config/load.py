"""Reads a config as people really save it, or says what is wrong with the file."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, MutableSequence
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000
MAX_DEPTH = 30

_TOO_LARGE = f"it unfolds to over {MAX_VALUES} values or {MAX_DEPTH} levels; use fewer aliases or less nesting"
# By the character at which YAML gave up.
_FIXES = {
    "\t": "YAML allows no tabs here; indent with spaces",
    "%": "put a value that starts with % in quotes",
    "`": "remove the ``` lines around the config",
    "@": "put a value that starts with @ in quotes",
}


class ConfigError(ValueError):
    """A config that can't be used. The message names the file and the key, and says how to fix it."""


class UnreadableConfig(ConfigError):
    """A file that can't even be looked into."""


def load(source: "str | os.PathLike[str] | Mapping[str, Any]") -> tuple[str, dict[str, Any]]:
    """What to call the config in messages, and a copy of it that is ours to change."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise ConfigError(f"source: expected the path of a YAML or JSON file, or a dict, got {source!r}")
    name = "config" if isinstance(source, Mapping) else os.fspath(source)
    try:
        config = _copy(source if isinstance(source, Mapping) else _read(name), itertools.count(1), depth=0)
    except ConfigError as error:
        raise type(error)(f"{name}: {error}") from None
    if not isinstance(config, dict) or not config:
        found = f"a {type(config).__name__}" if config else "nothing, as it is empty"
        raise ConfigError(f"{name}: expected keys such as filters, handlers and root, but found {found}")
    return name, config


def _read(path: str) -> Any:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UnreadableConfig(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UnreadableConfig("it is over 1 MB, which is too large for a logging config; is this the right file?")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None
    text = text.lstrip("\ufeff").removesuffix("\x1a")  # Windows's `copy` may leave that at the end.
    if match := re.search(r"^[ -]*[^\S \t\r\n]|^[^#\"'\n]*:\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, match.start()) + 1
        raise ConfigError(f"line {line} has a special space, {match[0][-1]!r}; replace it with a plain one")
    return _parse_json(text) if path.lower().endswith(".json") else _parse_yaml(text)


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ConfigError(f"duplicate key {key!r}; keep one of the two")
            result[key] = value
        return result

    try:
        return json.loads(text, object_pairs_hook=unique) if text.strip() else None
    except RecursionError:
        raise ConfigError(_TOO_LARGE) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from None


def _parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explained(error, text)) from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:  # As from `!!int x`.
        raise ConfigError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _explained(error: yaml.MarkedYAMLError, text: str) -> str:
    """The line at which YAML gave up, and the fix if the mistake is a common one."""
    problem = f"not valid YAML: {error.problem}"
    mark = error.problem_mark or error.context_mark
    if mark is None:
        return problem
    character, lines = text[mark.index : mark.index + 1], text.splitlines()
    if character in _FIXES:
        problem = _FIXES[character]
    elif mark.line < len(lines) and re.search(r":\s+[^\s\"']*\{\w+(:\w+)?\}", lines[mark.line]):
        problem = "put a value that has {braces} in quotes"
    return f"line {mark.line + 1}: {problem}"


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys and alias bombs, and keeps `8:16` and `010` from becoming 496 and 8."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._path: list[str] = []
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, alias = self._values, self.check_event(yaml.AliasEvent)
        self._path.append(str(index.value) if isinstance(index, yaml.ScalarNode) else "")
        if len(self._path) > MAX_DEPTH or before > MAX_VALUES:
            raise ConfigError(_TOO_LARGE)
        node = super().compose_node(parent, index)
        if alias:  # One that points at its own ancestor has no size yet, and no end.
            self._values += self._sizes.get(id(node), MAX_VALUES)
        else:
            self._values += 1
            self._sizes[id(node)] = self._values - before
            self._refuse_duplicates(node)
        if self._values > MAX_VALUES:
            raise ConfigError(_TOO_LARGE)
        self._path.pop()
        return node

    def _refuse_duplicates(self, node: Any) -> None:
        if not isinstance(node, yaml.MappingNode):
            return
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                line = key.start_mark.line + 1
                if key.value in seen:
                    path = ".".join(filter(None, [*self._path, key.value]))
                    raise ConfigError(f"{path}: duplicate key, on lines {seen[key.value]} and {line}; keep one")
                seen[key.value] = line

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if tag.endswith((":int", ":float")) and re.match(r"[-+]?0\d|.*:", value):
            return self.DEFAULT_SCALAR_TAG
        return tag


def _copy(value: Any, counter: Iterator[int], depth: int) -> Any:
    """Copies containers only: a dict may also hold streams, queues and classes. `counter` counts the values."""
    if next(counter) > MAX_VALUES or depth > MAX_DEPTH:
        raise ConfigError(_TOO_LARGE)
    if isinstance(value, Mapping):
        return {key: _copy(value[key], counter, depth + 1) for key in value}
    if isinstance(value, MutableSequence):
        return [_copy(item, counter, depth + 1) for item in value]
    return value
