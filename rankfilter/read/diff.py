"""Compares two launches: what was run, what they warned of, and where their numbers begin to differ."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rankfilter.identity.ranks import named
from rankfilter.read.progress import step_of
from rankfilter.read.record import Origin, Record
from rankfilter.read.values import round_of, values_of
from rankfilter.read.why.job import Job
from rankfilter.read.why.setups import comparable, setups_of
from rankfilter.read.why.verdict import numbers_of
from rankfilter.signs.numbers import masked

_TOLERANCE = 1e-5  # Of the value.
_MOST_WARNINGS, _MOST_FIELDS = 10_000, 200
# No two launches agree on the numbers with these names.
_MEASURES_THE_MACHINE = re.compile(
    r"time|elapsed|duration|latency|speed|throughput|flops|mfu|mem|took|(?<![a-z])(?:eta|dt|ms|secs?|seconds?|[tw]ps)"
    r"(?![a-z])|[/_]s$",
    re.IGNORECASE,
)

_Position = tuple[int, int]  # An epoch and a step.


class Side:
    """What is compared of one launch."""

    def __init__(self, job: Job, records: Iterable[Record]) -> None:
        self.setup, exceptions = setups_of(job.ranks or job.others)
        self.has_setup, self.size = bool(self.setup), job.size
        for name, ranks, value, _ in exceptions:
            self.setup[name] = f"{self.setup.get(name, 'not set')}; {value or 'not set'} on {named(numbers_of(ranks))}"
        self.warnings: dict[tuple[str, str], str] = {}  # The first of each logger and text.
        self.numbers: dict[str, dict[_Position, tuple[float, int]]] = {}  # The sum over the ranks, and the count.
        for record in _without_redrawn_bars(records):
            if record.level == "WARNING" and len(self.warnings) < _MOST_WARNINGS:
                text = record.message.strip().partition("\n")[0][:1000]
                self.warnings.setdefault((record.logger, masked(text)), text)
            if (step := step_of(record)) is not None:
                self._add_numbers(record, (round_of(record) or 0, step))

    def _add_numbers(self, record: Record, position: _Position) -> None:
        role = "" if record.origin.role in (None, "default") else f"{record.origin.role} "
        for name, value in values_of(record).items():
            if role + name in self.numbers or len(self.numbers) < _MOST_FIELDS:
                by_step = self.numbers.setdefault(role + name, {})
                total, count = by_step.get(position, (0.0, 0))
                by_step[position] = total + value, count + 1


def _without_redrawn_bars(records: Iterable[Record]) -> Iterator[Record]:
    """Only a bar's last state at a step counts, since the first still has the loss of the step before."""
    states: dict[Origin, Record] = {}
    for record in records:
        if not (record.bar and record.bar.is_state and record.bar.step):
            yield record
            continue
        if (before := states.get(record.origin)) and before.bar != record.bar:
            yield before
        states[record.origin] = record
    yield from states.values()


def differences(a: Side, b: Side) -> dict[str, Any]:
    """Set-ups are compared only if both launches have one in their logs. Sizes always are."""
    have_setups = a.has_setup and b.has_setup
    first = (a.setup if have_setups else {}) | {"world_size": a.size}
    second = (b.setup if have_setups else {}) | {"world_size": b.size}
    names = [name for name in first | second if not _are_alike(first.get(name), second.get(name))]
    fields = (field for field in a.numbers if field in b.numbers and not _MEASURES_THE_MACHINE.search(field))
    departures = filter(None, (_departure(field, a, b) for field in fields))
    return {
        "setup": [{"name": name, "a": first.get(name), "b": second.get(name)} for name in names],
        "warnings": {
            "a": [text for key, text in a.warnings.items() if key not in b.warnings],
            "b": [text for key, text in b.warnings.items() if key not in a.warnings],
        },
        "numbers": [found for _, found in sorted(departures, key=lambda pair: pair[0])],
    }


def _are_alike(one: object, other: object) -> bool:
    return one == other or (isinstance(one, str) and isinstance(other, str) and comparable(one) == comparable(other))


def _departure(field: str, a: Side, b: Side) -> tuple[_Position, dict[str, Any]] | None:
    """The first step at which the means over the ranks differ. A step that some ranks never logged doesn't count."""
    ours, theirs = a.numbers[field], b.numbers[field]
    common = sorted(ours.keys() & theirs.keys())
    for position in common:
        (total, count), (other_total, other_count) = ours[position], theirs[position]
        one, other = total / count, other_total / other_count
        if math.isclose(one, other, rel_tol=_TOLERANCE) or (math.isnan(one) and math.isnan(other)):
            continue
        (_, first_count), (_, other_first_count) = ours[common[0]], theirs[common[0]]
        lacks_ranks = count * other_first_count != other_count * first_count
        if not (lacks_ranks and math.isfinite(one) and math.isfinite(other)):
            return position, {"field": field, "step": position[1], "a": _as_json(one), "b": _as_json(other)}
    return None


def _as_json(value: float) -> float | str:
    """As in the records, a number that isn't finite is text."""
    return float(f"{value:.12g}") if math.isfinite(value) else json.dumps(value)
