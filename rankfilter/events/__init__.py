"""Typed events, and rules over them. Only the names in ``__all__`` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from rankfilter.events.emitting import emit
from rankfilter.events.hashing import checksum
from rankfilter.events.kinds import Entry, Event, StepEnd, UnknownEvent, WeightChecksum
from rankfilter.events.rules import RULES, Finding

__all__ = [
    "RULES",
    "Analyzer",
    "CheckFailed",
    "Entry",
    "Event",
    "Finding",
    "StepEnd",
    "UnknownEvent",
    "WeightChecksum",
    "checksum",
    "emit",
    "read",
]

if TYPE_CHECKING:
    from rankfilter.events.analyzer import Analyzer, CheckFailed
    from rankfilter.events.reading import read
else:

    def __getattr__(name: str) -> object:
        """A rank that only emits doesn't load the reader."""
        if name not in __all__:
            raise AttributeError(f"module 'rankfilter.events' has no attribute {name!r}")
        module = "rankfilter.events.reading" if name == "read" else "rankfilter.events.analyzer"
        return getattr(import_module(module), name)
