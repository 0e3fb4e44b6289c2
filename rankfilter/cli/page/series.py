"""Gathers every rank's value of each numeric field at each step, and the seconds that each step took."""

import collections
import math
from array import array
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from rankfilter.read.progress import epoch_of, is_a_loss_without_a_step, source_of_step, step_in_fields, step_of
from rankfilter.read.record import STEP_FIELDS, Record, seconds
from rankfilter.read.values import NOT_FINITE_TEXTS, flattened, name_of, named_numbers_in, values_of
from rankfilter.signs.colours import without_colours
from rankfilter.signs.numbers import cut_out

STEP_TIME = "seconds per step"
NO_RANK = -1

_MOST_STEPS, _MOST_VALUES, _MOST_FIELDS = 20_000, 20_000_000, 40
_COUNTERS = {*STEP_FIELDS, "iter", "epoch", "rank", "of", "batch", "batch_idx"}

_Columns = dict[str, Sequence[Any]]  # By name, a value for each record of an event.

_fields, _message, _time = map(attrgetter, ("fields", "message", "time"))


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
                self._offset = self._highest + 1 if step == 0 else self._highest
            self._offsets[epoch] = self._offset
        position = self._offsets[epoch] + step
        self._highest = max(self._highest, position)
        return position


class AllSeries:
    """Keeps numbers apart by how much is known of them, so that a field is drawn from the best that there are."""

    def __init__(self) -> None:
        self._of_ranks, self._of_no_rank = Series(), Series()
        self._guessed = Series()  # From bars that may count other work than steps.
        self.by_line = Series()  # Losses without a step.
        self._lines: collections.Counter[object] = collections.Counter()

    def add(self, records: Sequence[Record]) -> None:
        """The records of one event."""
        first = records[0]
        if (step := step_of(first)) is None:
            if is_a_loss_without_a_step(first):
                kind = (first.origin.role, first.origin.rank is None, *values_of(first))
                self._lines[kind] += 1
                self.by_line.add_line(records, self._lines[kind])
        elif first.bar and source_of_step(first) == "guess":
            self._guessed.add(records, step)
        elif first.origin.rank is None:
            self._of_no_rank.add(records, step)
        else:
            self._of_ranks.add(records, step)

    def fields(self) -> dict[tuple[str, str], dict[int, Values]]:
        """By role and name, those that have more than one value."""
        worst_first = (self.by_line, self._guessed, self._of_no_rank, self._of_ranks)
        return {key: own for series in worst_first for key, own in series.fields.items() if len(own) > 1}


class Series:
    """It keeps every step; or of a long job, every second or fourth and so on."""

    def __init__(self) -> None:
        self.fields: dict[tuple[str, str], dict[int, Values]] = {}  # By role and name, then by step.
        self._steps: dict[int, bool] = {}  # In the order in which they came, and whether each is kept.
        self._every = 1  # One in so many steps is kept.
        self._steps_seen = self._values_kept = 0
        self._last: dict[str, tuple[dict[int, int], dict[int, float]]] = {}  # By role: each rank's last step and time.
        self._epochs: dict[str, _Epochs] = collections.defaultdict(_Epochs)  # By role.

    def add(self, records: Sequence[Record], step: int) -> None:
        """The records of one event, and the step of the first."""
        ranks, bar = _ranks_of(records), records[0].bar
        in_fields, in_text = _columns(records), _columns_in_text(records)
        if in_fields is None or _steps_differ(records, step, in_fields, in_text):
            for alike in _by_step_and_names(records):
                if (own_step := step_of(alike[0])) is not None:
                    self.add(alike, own_step)
            return
        role = records[0].origin.role or "default"
        step = bar.before + step if bar else self._epochs[role].position_of(epoch_of(records[0]), step)
        times = self._step_times(role, step, ranks, records)
        if self._keeps(step):
            numeric = {name: own for name, own in in_fields.items() if _is_number(own[0])}
            for name, values in {**in_text, **numeric}.items():
                if name.lower() not in _COUNTERS:
                    self._add_values((role, name), step, ranks, values, replaces=bool(bar and bar.is_state))
            if ranks[0] != NO_RANK or records[0].level:  # A print on a console only borrows its time.
                self._add_values((role, STEP_TIME), step, *times)

    def add_line(self, records: Sequence[Record], number: int) -> None:
        """The records of an event without a step, which is that many lines into the job."""
        if not self._keeps(number):
            return
        for name, values in _columns_in_text(records).items():
            if name.lower() not in _COUNTERS:
                self._add_values((records[0].origin.role or "default", name), number, _ranks_of(records), values)

    def _step_times(
        self, role: str, step: int, ranks: list[int], records: Sequence[Record]
    ) -> tuple[list[int], list[float]]:
        """From each rank's first line of its last step to its first line of this one."""
        last_steps, last_times = self._last.setdefault(role, ({}, {}))
        before = list(map(last_steps.get, ranks))
        if before.count(before[0]) < len(before):  # The ranks come from different steps.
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
        steps_done = step - before[0]
        return ranks, [(now - then) / steps_done for now, then in zip(times, earlier, strict=True)]

    def _keeps(self, step: int) -> bool:
        if step not in self._steps:
            self._steps[step] = self._steps_seen % self._every == 0
            self._steps_seen += 1
            if len(self._steps) > _MOST_STEPS * min(self._every, 8) or self._values_kept > _MOST_VALUES:
                self._thin_out()
        return self._steps.get(step, False)

    def _thin_out(self) -> None:
        kept = [step for step, is_kept in self._steps.items() if is_kept]
        if len(kept) >= _MOST_STEPS or self._values_kept > _MOST_VALUES:
            kept = kept[::2]
            self._every *= 2
            self._values_kept //= 2
        self._steps = dict.fromkeys(kept, True)
        for key, by_step in self.fields.items():
            self.fields[key] = {step: values for step, values in by_step.items() if step in self._steps}

    def _add_values(
        self, key: tuple[str, str], step: int, ranks: list[int], values: Sequence[Any], *, replaces: bool = False
    ) -> None:
        """A bar's state `replaces` the one before it at that step, which may still have had an older loss."""
        try:
            numbers = array("d", map(float, values))
        except (TypeError, ValueError, OverflowError):
            return
        if not numbers or not self._has_room_for(key, numbers):
            return
        by_step = self.fields.setdefault(key, {})
        if step not in by_step:
            by_step[step] = Values(array("q"), array("d"))
        kept = by_step[step]
        if replaces and kept.ranks[-len(ranks) :].tolist() == ranks:
            del kept.ranks[-len(ranks) :], kept.numbers[-len(ranks) :]
        kept.ranks.extend(ranks)
        kept.numbers.extend(numbers)
        self._values_kept += len(numbers)

    def _has_room_for(self, key: tuple[str, str], numbers: "array[float]") -> bool:
        """Where there are many fields, a new one must be the step's time or a loss, or have stopped being finite."""
        if len(self.fields) >= 10 * _MOST_FIELDS:
            return False
        if key in self.fields or len(self.fields) < _MOST_FIELDS:
            return True
        _, name = key
        return name == STEP_TIME or "loss" in name or not math.isfinite(sum(numbers))


def _ranks_of(records: Sequence[Record]) -> list[int]:
    return [NO_RANK if record.origin.rank is None else record.origin.rank for record in records]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) or value in NOT_FINITE_TEXTS


def _steps_differ(records: Sequence[Record], step: int, in_fields: _Columns, in_text: _Columns) -> bool:
    """`step` is the first record's. The column that it came from is quicker to look at than each record."""
    columns = in_text if step_in_fields(records[0]) is None else in_fields
    steps = next((own for name, own in columns.items() if name in STEP_FIELDS and str(own[0]) == str(step)), None)
    return len(set(map(str, steps or map(step_of, records)))) > 1


def _by_step_and_names(records: Sequence[Record]) -> list[list[Record]]:
    groups: dict[object, list[Record]] = {}
    for record in records:
        groups.setdefault((step_of(record), *(name for name, _ in flattened(record.fields))), []).append(record)
    return list(groups.values()) if len(groups) > 1 else [[record] for record in records]


def _columns(records: Sequence[Record]) -> _Columns | None:
    """By name, the values of the records' fields. None unless all have the same fields in the same order."""
    rows = list(map(_fields, records))
    if any(type(value) is dict for _, value in rows[0]):
        rows = [tuple(flattened(fields)) for fields in rows]
    if len(set(map(len, rows))) > 1:
        return None
    columns: _Columns = {}
    for column in zip(*rows, strict=True):
        names, values = zip(*column, strict=True)
        if names.count(names[0]) < len(names):
            return None
        columns[names[0]] = values
    return columns


def _columns_in_text(records: Sequence[Record]) -> _Columns:
    """The same for named numbers in the texts, which differ in nothing else."""
    texts = list(map(without_colours, map(_message, records)))
    names = list(map(name_of, named_numbers_in(texts[0])))
    wanted = {*values_of(records[0]), *STEP_FIELDS}
    columns = cut_out(texts, lambda text: [match.span("value") for match in named_numbers_in(text)])
    columns = [[text.replace(",", "") for text in own] if "," in "".join(own) else own for own in columns]
    return {name: column for name, column in zip(names, columns, strict=False) if name in wanted}
