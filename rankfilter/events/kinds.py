"""The types of events."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

OUTCOMES = ("ok", "retry", "error")
SOURCES = ("trainer", "engine")

by_name: dict[str, type["Event"]] = {}


@dataclass(frozen=True)
class Event:
    """Derive a frozen dataclass from this. Its class name is its type in the logs, so keep that unique."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        by_name[cls.__name__] = cls


@dataclass(frozen=True)
class UnknownEvent(Event):
    """One that was read back, and whose class isn't imported here or doesn't fit its data."""

    type: str
    data: Any


@dataclass(frozen=True)
class StepEnd(Event):
    """How an attempt at a step ended, in each cell (a replica). Emit one for every attempt.

    An outcome is ``"ok"``, ``"retry"`` or ``"error"``, or a list of those with one for each of the cell's ranks.
    """

    step: int
    outcomes: Mapping[int | str, str | Sequence[str]]
    attempt: int = 0

    def __post_init__(self) -> None:
        _whole_numbers(self, "step", "attempt")
        if not isinstance(self.outcomes, Mapping) or not self.outcomes:
            raise ValueError(f"outcomes: expected each cell's outcome, as in {{0: 'ok'}}, got {self.outcomes!r}")
        for cell, outcome in self.outcomes.items():
            of_its_ranks = outcome if isinstance(outcome, list | tuple) else [outcome]
            if not of_its_ranks or any(one not in OUTCOMES for one in of_its_ranks):
                raise ValueError(
                    f"outcomes: cannot read {outcome!r} for cell {cell!r}; use 'ok', 'retry', 'error' or a list"
                )


@dataclass(frozen=True)
class WeightChecksum(Event):
    """The weights that one shard of a replica holds after a step, as `checksum` gives them.

    `source` is ``"trainer"`` or ``"engine"``. `replica` defaults to the rank that emits the event.
    """

    step: int
    checksums: Mapping[str, str]
    source: str = "trainer"
    replica: int | str | None = None
    shard: int | str = 0
    attempt: int = 0

    def __post_init__(self) -> None:
        _whole_numbers(self, "step", "attempt")
        for name in ("replica", "shard"):
            if not isinstance(getattr(self, name), str | None):
                _whole_numbers(self, name)
        if self.source not in SOURCES:
            raise ValueError(f"source: cannot read {self.source!r}; use 'trainer' or 'engine'")
        hashes = self.checksums
        if not isinstance(hashes, Mapping) or not all(isinstance(one, str | int) for one in hashes.values()):
            raise ValueError("checksums: expected a hash for each name, as `checksum(model)` gives")


BUILT_IN = (StepEnd, WeightChecksum)  # Those that the rules judge.


class Entry(NamedTuple):
    """An event as it was read back."""

    event: Event
    rank: int | None
    role: str | None
    timestamp: str
    extra: dict[str, Any]  # Its fields that the class doesn't have here, as from a newer version.


def _whole_numbers(event: Event, *names: str) -> None:
    """A NumPy number or a tensor becomes an int."""
    for name in names:
        try:
            object.__setattr__(event, name, operator.index(getattr(event, name)))
        except TypeError:
            raise ValueError(f"{name}: expected a whole number, got {getattr(event, name)!r}") from None
