"""Reads the user's own known messages: a YAML list of `{pattern, cause, action, advice}`."""

import os
import re
from pathlib import Path

import yaml

from rankfilter.signs.sign import ACTIONS, Cause, Meaning, Sign

_KEYS = ("pattern", "cause", "action", "advice")
_CAUSES = [cause.value for cause in Cause]
_STOPS = (Cause.TIME_LIMIT, Cause.PREEMPTED, Cause.CANCELLED, Cause.NODE_FAILURE)
_LARGEST = 1 << 20  # Bytes.


class _Fault(ValueError):
    def __init__(self, node: yaml.Node, text: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {text}")


def signs_from(path: str) -> list[Sign]:
    """Raises ValueError, which names the file, the line and the key."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            data = file.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise ValueError("it is over 1 MB; is it a log?")
        return _signs_in(yaml.compose(data, yaml.SafeLoader))
    except OSError as error:
        raise ValueError(f"signs in {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Put a pattern between single quotes, and indent with spaces"
        raise ValueError(f"signs in {path}: line {line}: it is not YAML: {error.problem}. {advice}") from None
    except yaml.YAMLError:
        raise ValueError(f"signs in {path}: it is not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"signs in {path}: {error}") from None


def _signs_in(top: yaml.Node | None) -> list[Sign]:
    if top is None:
        return []
    if not isinstance(top, yaml.SequenceNode):
        raise _Fault(top, "expected a list, in which each sign begins with `- pattern:`")
    return list(map(_sign_of, top.value))


def _sign_of(entry: yaml.Node) -> Sign:
    nodes = _by_key(entry)
    for key in ("pattern", "cause"):
        if key not in nodes:
            raise _Fault(entry, f"{key}: it is missing")
    cause = Cause(_one_of(_CAUSES, "cause", nodes["cause"]))
    action = _one_of([*ACTIONS, "none", "null"], "action", nodes["action"]) if "action" in nodes else None
    return Sign(
        Meaning.STOP if cause in _STOPS else Meaning.CAUSE,
        _pattern_in(nodes["pattern"]),
        example="",
        cause=cause,
        is_users=True,
        action="none" if action == "null" else action,
        advice=" ".join(nodes["advice"].value.split()) if "advice" in nodes else None,
    )


def _by_key(entry: yaml.Node) -> dict[str, yaml.ScalarNode]:
    """Each value is taken as the text that was typed."""
    if not isinstance(entry, yaml.MappingNode):
        raise _Fault(entry, f"expected a sign with the keys {', '.join(_KEYS)}")
    nodes = {}
    for key, value in entry.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Fault(key, f"expected one of the keys {', '.join(_KEYS)}")
        if key.value not in _KEYS:
            raise _Fault(key, f"{key.value}: there is no such key; use {', '.join(_KEYS)}")
        if key.value in nodes:
            raise _Fault(key, f"{key.value}: it comes twice; begin each sign with a dash")
        if not isinstance(value, yaml.ScalarNode):
            raise _Fault(value, f"{key.value}: expected text; put it between single quotes")
        nodes[key.value] = value
    return nodes


def _one_of(allowed: list[str], key: str, node: yaml.ScalarNode) -> str:
    if (value := str(node.value).strip().lower()) not in allowed:
        raise _Fault(node, f"{key}: cannot read {node.value!r}; use one of {', '.join(allowed)}")
    return value


def _pattern_in(node: yaml.ScalarNode) -> str:
    pattern = str(node.value).strip("\n")
    try:
        matches_anything = re.search(pattern, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise _Fault(node, f"pattern: {pattern!r} is not a regular expression: {error}") from None
    if matches_anything:
        raise _Fault(node, f"pattern: {pattern!r} matches an empty line, so it would not tell messages apart")
    return pattern
