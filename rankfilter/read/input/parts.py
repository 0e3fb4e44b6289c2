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
    beside = functools.cache(_rotated_in)
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(unrotated_name(name), []).append(name)
    found: dict[str, list[str]] = {}
    for first_name, given in families.items():
        newest = [name for name in given if unpacked_name(name) == first_name][:1]
        parts = [*given, *(beside(os.path.dirname(first_name)).get(first_name, ()) if newest else ())]
        parts = _each_once(name for name in parts if unpacked_name(name) != first_name)
        if not (parts and (newest or first_name.endswith(".jsonl")) and (oldest := _time_in(head_of(parts[0])))):
            found |= {name: [] for name in given}
            continue
        if len(parts) > 1 and b"" < _time_in(head_of(parts[-1])) < oldest:  # logrotate's newest part has number 1.
            parts.reverse()
        *parts, last = *parts, *newest
        found[last] = parts
    return found


def parts_beside(name: str) -> list[str]:
    """The parts that stand in the same folder as a file, or as one of its parts."""
    first_name = unrotated_name(name)
    return _each_once(own for own in _rotated_in(os.path.dirname(name)).get(first_name, ()) if own != first_name)


def _rotated_in(folder: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with suppress(OSError):
        for name in (os.path.join(folder, name) for name in os.listdir(folder or ".")):
            found.setdefault(unrotated_name(name), []).append(name)
    return found


def _each_once(names: Iterable[str]) -> list[str]:
    """In the order of their numbers. While a part is being compressed it is there twice, and the plain one counts."""
    chosen = {unpacked_name(name): name for name in sorted(set(names), reverse=True)}
    return [chosen[name] for name in sorted(chosen, key=lambda name: (len(name), name))]


def _time_in(head: bytes) -> bytes:
    match = _OUR_TIME.match(head)
    return match[1] if match else b""
