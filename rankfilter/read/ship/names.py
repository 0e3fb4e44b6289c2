"""Gives fields names that Loki takes, and can tell apart."""

import functools
import re
from collections.abc import Iterable

from rankfilter.schema import CLASH_PREFIX

_NO_LETTER_OR_DIGIT = re.compile(r"[^a-zA-Z0-9]+")
_SET_BY_LOKI = frozenset(
    ("observed_timestamp", "scope_name", "service_instance_id", "service_name", "severity_number", "severity_text")
)


def spelled(name: str) -> str:
    """Loki refuses a whole request for one name without an ASCII letter or digit. So `λ` becomes `u03bb`."""
    if _label(name).strip("_"):
        return name
    return "".join(f"u{ord(letter):04x}" for letter in name) or CLASH_PREFIX


def distinct(names: Iterable[str], ours: Iterable[str]) -> list[str]:
    """The names, with a prefix on each that Loki would take for one of `ours`, of its own, or an earlier one."""
    taken, result = {*_SET_BY_LOKI, *map(_label, ours)}, []
    for name in names:
        while _label(name) in taken:
            name = CLASH_PREFIX + name
        taken.add(_label(name))
        result.append(name)
    return result


@functools.lru_cache(maxsize=4096)
def _label(name: str) -> str:
    """What Loki makes of a name."""
    label = _NO_LETTER_OR_DIGIT.sub("_", name)
    return f"key_{label}" if label[:1].isdigit() else label
