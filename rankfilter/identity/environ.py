"""Notices changes to ``os.environ``, so that a logging call need not read it.

Launchers set their variables late, and the next record must show them. Reading those variables takes many
times as long as a whole dropped call, so the mapping is given a subclass that counts its own changes and
otherwise behaves as before.
"""

import os
from typing import Any

changes = 0
watched: object = None  # Stays None, or differs from os.environ, if someone has replaced that.

_Standard: Any = getattr(os, "_Environ", dict)


class _Environ(_Standard):  # type: ignore[misc]
    """Every other method that changes the mapping goes through these two."""

    def __setitem__(self, key: Any, value: Any) -> None:
        global changes
        super().__setitem__(key, value)
        changes += 1

    def __delitem__(self, key: Any) -> None:
        global changes
        super().__delitem__(key)
        changes += 1


def watch() -> None:
    """Start counting. A mapping of another class is left alone and read each time: slower, but right."""
    global watched
    if type(os.environ) is _Standard and _Standard is not dict:
        for mapping in (os.environ, getattr(os, "environb", None)):
            if type(mapping) is _Standard:
                mapping.__class__ = _Environ
        watched = os.environ
