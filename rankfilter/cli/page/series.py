"""Gathers every rank's value of each numeric field at each step, and the seconds that each step took."""

import collections
import math
from array import array
from collections.abc import Sequence
from operator import attrgetter, sub
from typing import Any, NamedTuple

from rankfilter.read.merge.numbers import cut_out
from rankfilter.read.parse.prefixes import without_colours
from rankfilter.read.record import STEP_FIELDS, Record, seconds
from rankfilter.read.why.progress import epoch_of, step_in_fields, step_of
from rankfilter.read.why.values import NOT_FINITE_TEXTS, flattened, named_numbers_in, values_of

STEP_TIME = "seconds per step"

_MOST_STEPS, _MOST_VALUES, _MOST_FIELDS = 20_000, 20_000_000, 40
_COUNTERS = {*STEP_FIELDS, "iter", "epoch", "rank", "of", "batch"}

_fields, _message, _rank, _time = map(attrgetter, ("fields", "message", "origin.rank", "time"))


class Values(NamedTuple):
    """Of one field at one step."""

    ranks: "array[int]"
    numbers: "array[float]"


class _Epochs:
    """Counts on where the steps begin again with each epoch."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}  # By epoch.
        self._offset = self._highest = 0

    def position_of(self, epoch: int | None, step: int) -> int:
        if epoch is None:
            return step
        if epoch not in self._offsets:
            if self._offset + step < self._highest:
                self._offset = self._highest + (step == 0)
            self._offsets[epoch] = self._offset
        position = self._offsets[epoch] + step
        self._highest = max(self._highest, position)
        return position


class Series:
    """It keeps every step; or of a long job, every second or fourth and so on."""

    def __init__(self) -> None:
        self.fields: dict[tuple[str, str], dict[int, Values]] = {}  # By role and name, then by step.
        self._steps: dict[int, bool] = {}  # In the order in which they came, and whether each is kept.
        self._every, self._seen, self._count = 1, 0, 0
        self._last: dict[str, tuple[dict[int, int], dict[int, float]]] = {}  # By role: each rank's last step and time.
        self._epochs: dict[str, _Epochs] = collections.defaultdict(_Epochs)  # By role.

    def add(self, records: Sequence[Record]) -> None:
        """The records of one event."""
        if (step := step_of(records[0])) is None or None in (ranks := list(map(_rank, records))):
            return
        in_fields, in_text = _columns(records), _columns_in_text(records)
        with_step = in_text if step_in_fields(records[0]) is None else in_fields or {}
        steps = next((own for name, own in with_step.items() if name in STEP_FIELDS and str(own[0]) == str(step)), None)
        if in_fields is None or len(set(map(str, steps or map(step_of, records)))) > 1:
            for alike in _by_step_and_names(records):
                self.add(alike)
            return
        role = records[0].origin.role or "default"
        step = self._epochs[role].position_of(epoch_of(records[0]), step)
        times = self._step_times(role, step, ranks, records)
        if self._keeps(step):
            numeric = {name: own for name, own in in_fields.items() if _is_number(own[0])}
            for name, values in {**in_text, **numeric}.items():
                if name.lower() not in _COUNTERS:
                    self._add_values((role, name), step, ranks, values)
            self._add_values((role, STEP_TIME), step, *times)

    def _step_times(
        self, role: str, step: int, ranks: list[int], records: Sequence[Record]
    ) -> tuple[list[int], list[float]]:
        """From each rank's first line of its last step to its first line of this one."""
        last_steps, last_times = self._last.setdefault(role, ({}, {}))
        before = list(map(last_steps.get, ranks))
        if before.count(before[0]) < len(before):
            parts = [
                self._step_times(role, step, [rank], [record]) for rank, record in zip(ranks, records, strict=True)
            ]
            return [rank for own, _ in parts for rank in own], [time for _, own in parts for time in own]
        if before[0] == step or not records[0].time:
            return [], []
        times, earlier = list(map(seconds, map(_time, records))), [last_times.get(rank, 0.0) for rank in ranks]
        last_steps.update(dict.fromkeys(ranks, step))
        last_times.update(zip(ranks, times, strict=True))
        if before[0] is None or before[0] > step:
            return [], []
        return ranks, list(map((1 / (step - before[0])).__mul__, map(sub, times, earlier)))

    def _keeps(self, step: int) -> bool:
        if step not in self._steps:
            self._steps[step], self._seen = self._seen % self._every == 0, self._seen + 1
            if len(self._steps) > _MOST_STEPS * min(self._every, 8) or self._count > _MOST_VALUES:
                self._thin_out()
        return self._steps.get(step, False)

    def _thin_out(self) -> None:
        kept = [step for step, is_kept in self._steps.items() if is_kept]
        if len(kept) >= _MOST_STEPS or self._count > _MOST_VALUES:
            kept, self._every, self._count = kept[::2], 2 * self._every, self._count // 2
        self._steps = dict.fromkeys(kept, True)
        for key, by_step in self.fields.items():
            self.fields[key] = {step: values for step, values in by_step.items() if step in self._steps}

    def _add_values(self, key: tuple[str, str], step: int, ranks: list[int], values: Sequence[Any]) -> None:
        is_wanted = key in self.fields or len(self.fields) < _MOST_FIELDS or key[1] == STEP_TIME or "loss" in key[1]
        try:
            numbers = array("d", map(float, values))
        except (TypeError, ValueError, OverflowError):
            return
        if numbers and (is_wanted or not math.isfinite(sum(numbers))) and len(self.fields) < 10 * _MOST_FIELDS:
            by_step = self.fields.setdefault(key, {})
            own = by_step.get(step) or by_step.setdefault(step, Values(array("q"), array("d")))
            own.ranks.extend(ranks)
            own.numbers.extend(numbers)
            self._count += len(numbers)


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or value in NOT_FINITE_TEXTS


def _by_step_and_names(records: Sequence[Record]) -> list[list[Record]]:
    groups: dict[object, list[Record]] = {}
    for record in records:
        groups.setdefault((step_of(record), *(name for name, _ in flattened(record.fields))), []).append(record)
    return list(groups.values()) if len(groups) > 1 else [[record] for record in records]


def _columns(records: Sequence[Record]) -> dict[str, Sequence[Any]] | None:
    """By name, the values of the records' fields. None unless all have the same fields in the same order."""
    rows = list(map(_fields, records))
    if any(type(value) is dict for _, value in rows[0]):
        rows = [tuple(flattened(fields)) for fields in rows]
    if len(set(map(len, rows))) > 1:
        return None
    columns: dict[str, Sequence[Any]] = {}
    for column in zip(*rows, strict=True):
        names, values = zip(*column, strict=True)
        if names.count(names[0]) < len(names):
            return None
        columns[names[0]] = values
    return columns


def _columns_in_text(records: Sequence[Record]) -> dict[str, Sequence[Any]]:
    """The same for named numbers in the texts, which differ in nothing else."""
    texts = list(map(without_colours, map(_message, records)))
    names = [match["name"] for match in named_numbers_in(texts[0])]
    wanted = {*values_of(records[0]), *STEP_FIELDS}
    columns = cut_out(texts, lambda text: [match.span("value") for match in named_numbers_in(text)])
    columns = [[text.replace(",", "") for text in own] if "," in "".join(own) else own for own in columns]
    return {name: column for name, column in zip(names, columns, strict=False) if name in wanted}
