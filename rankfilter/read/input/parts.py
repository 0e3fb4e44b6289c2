"""Finds the older parts of a rank file that has been rotated, by rankfilter or by logrotate."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from rankfilter.read.input.kinds import unpacked_name, unrotated_name

_OUR_TIME = re.compile(rb'\0*\{"@?timestamp": ?"([^"]+)".*"seq":')


def parts_of(names: Iterable[str], head_of: Callable[[str], bytes]) -> dict[str, list[str]]:
    """By each file to be read, its older parts, oldest first. Those that stand beside it count even if not named.

    Only our own JSON has parts. In other logs a number at the end may be a rank.
    """
    files_in = functools.cache(_files_in)
    found: dict[str, list[str]] = {}
    for first_name, given in _by_first_name(names).items():
        current = next((name for name in given if unpacked_name(name) == first_name), None)
        beside = files_in(os.path.dirname(first_name)).get(first_name, []) if current else []
        parts = _each_once(name for name in given + beside if unpacked_name(name) != first_name)
        may_be_rotated = parts and (current or first_name.endswith(".jsonl"))
        first_time = _time_in(head_of(parts[0])) if may_be_rotated else b""
        if not first_time:
            found |= {name: [] for name in given}
            continue
        if len(parts) > 1 and b"" < _time_in(head_of(parts[-1])) < first_time:  # logrotate's newest part has number 1.
            parts.reverse()
        newest = current or parts.pop()
        found[newest] = parts
    return found


def parts_beside(name: str) -> list[str]:
    """The parts that stand in the same folder as a file, or as one of its parts."""
    first_name = unrotated_name(name)
    return _each_once(part for part in _files_in(os.path.dirname(name)).get(first_name, ()) if part != first_name)


def _files_in(folder: str) -> dict[str, list[str]]:
    with suppress(OSError):
        return _by_first_name(os.path.join(folder, name) for name in os.listdir(folder or "."))
    return {}


def _by_first_name(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups them by the name that they had before any rotation."""
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(unrotated_name(name), []).append(name)
    return found


def _each_once(names: Iterable[str]) -> list[str]:
    """In the order of their numbers. While a part is being compressed it is there twice, and the plain one counts."""
    chosen = {unpacked_name(name): name for name in sorted(set(names), reverse=True)}
    return [chosen[name] for name in sorted(chosen, key=lambda name: (len(name), name))]


def _time_in(head: bytes) -> bytes:
    """The time of a file's first record. Empty unless that is our own JSON."""
    match = _OUR_TIME.match(head)
    return match[1] if match else b""
