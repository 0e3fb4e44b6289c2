"""Decides which of several ranks' records, all alike in their text, are one event."""

import itertools
from collections.abc import Sequence
from operator import attrgetter, itemgetter

from rankfilter.read.align import by_time, in_bursts
from rankfilter.read.record import STEP_FIELDS, Record, seconds
from rankfilter.signs.numbers import NUMBER

_Lists = list[list[Record]]  # One for each writer.
_Marks = list[list[object]]  # For each of their records, what says which occurrence it is.

_time, _message, _fields = attrgetter("time"), attrgetter("message"), attrgetter("fields")


def matched(lists: _Lists, *, exact: bool, far: float) -> list[Sequence[Record]]:
    """Groups of records, at most one from each list. Unless `exact`, a gap of over `far` seconds splits a group."""
    groups = _groups([_tidy(records) if len(records) > 1 else records for records in lists], exact)
    return groups if exact else [part for group in groups for part in _apart(group, far)]


def _tidy(records: list[Record]) -> list[Record]:
    """One writer's records in time order. One that is both in its file and on the console counts once."""
    times = list(map(_time, records))
    if len(set(times)) == len(times) and times == sorted(times):
        return records
    records.sort(key=_time)
    once: dict[object, Record] = {}
    for record in records:
        # Only our own records have a `seq`. Equal lines of plain text may well be different lines.
        key = (record.time, record.message, record.origin.pid, record.seq) if record.seq else id(record)
        once[key] = record
    return list(once.values())


def _groups(lists: _Lists, exact: bool) -> list[Sequence[Record]]:
    reference = max(lists, key=len)
    if len(lists) == 1:
        return [[record] for record in reference]
    if exact:
        return _in_order(lists)
    is_repeated = len(reference) > 1
    marks = _steps(lists)
    if not marks and is_repeated:
        marks = _counters(lists, reference)
    if marks:
        return _in_order(lists) if _are_in_step(marks) else _by_marks(lists, marks)
    if is_repeated and all(records[0].time for records in lists):
        return _by_times(lists)
    return _in_order(lists)


def _are_in_step(marks: _Marks) -> bool:
    """Whether each writer has the same marks as the first, as far as both have got."""
    first = marks[0]
    return all(own[: len(first)] == first[: len(own)] for own in marks)


def _in_order(lists: _Lists) -> list[Sequence[Record]]:
    return [list(filter(None, records)) for records in itertools.zip_longest(*lists)]


def _by_marks(lists: _Lists, marks: _Marks) -> list[Sequence[Record]]:
    groups: dict[object, list[Record]] = {}
    for records, own in zip(lists, marks, strict=True):
        seen: dict[object, int] = {}
        for record, mark in zip(records, own, strict=True):
            seen[mark] = occurrence = seen.get(mark, 0) + 1
            groups.setdefault((mark, occurrence), []).append(record)
    return list(groups.values())


def _by_times(lists: _Lists) -> list[Sequence[Record]]:
    times = [list(map(seconds, map(_time, records))) for records in lists]
    if bursts := in_bursts(times):
        return [[lists[rank][position] for rank, position in burst] for burst in bursts]
    longest = max(times, key=len)
    groups: _Lists = [[] for _ in longest]
    for records, own_times in zip(lists, times, strict=True):
        for position, record in zip(by_time(own_times, longest), records, strict=True):
            groups[position].append(record)
    return list(groups)


def _apart(records: Sequence[Record], limit: float) -> list[Sequence[Record]]:
    """The records, split wherever `limit` seconds lie between them."""
    times = list(map(_time, records))
    if min(times)[:16] == max(times)[:16]:  # In the same minute.
        return [records]
    groups: _Lists = []
    last = 0.0
    for record in sorted(records, key=_time):
        time = seconds(record.time)
        if not groups or (last and time - last > limit):
            groups.append([])
        groups[-1].append(record)
        last = time
    return list(groups)


def _steps(lists: _Lists) -> _Marks | None:
    """Each record's step, if all have such a field."""
    names = [name for name, _ in lists[0][0].fields]
    wanted = next((name for name in STEP_FIELDS if name in names), None)
    if wanted is None:
        return None
    try:
        marks = [list(map(itemgetter(names.index(wanted)), map(_fields, records))) for records in lists]
        return marks if all(name == wanted for own in marks for name, _ in set(own)) else None
    except (IndexError, TypeError):
        return None


def _counters(lists: _Lists, reference: list[Record]) -> _Marks | None:
    """Each record's value of the whole number in the text that counts alike on all ranks, if there is one."""
    texts = list(map(_message, reference))
    columns = list(zip(*(NUMBER.finditer(text) for text in texts), strict=False))
    values = [[match[0] for match in column] for column in columns]
    whole = [slot for slot, own in enumerate(values) if len(set(own)) > 1 and all(map(str.isdigit, own))]
    for slot in sorted(whole, key=lambda slot: -len(set(values[slot]))):
        rising = sum(int(a[:18]) <= int(b[:18]) for a, b in itertools.pairwise(values[slot]))
        if rising < 0.8 * (len(texts) - 1):
            continue
        # A rank that is in step has the same text up to just after the counter, which is quick to see.
        beginnings = [match.string[: match.end() + 1] for match in columns[slot]]
        is_at_the_end = columns[slot][0].end() == len(texts[0])
        known, marks = set(values[slot]), []
        for records in lists:
            own = list(map(_message, records))
            if all(map(str.__eq__ if is_at_the_end else str.startswith, own, beginnings)):
                marks.append(list[object](values[slot][: len(own)]))
                continue
            marks.append([found[slot] if slot < len(found) else None for found in map(NUMBER.findall, own)])
            if sum(map(known.__contains__, marks[-1])) < len(own) / 2:
                break
        else:
            return marks
    return None
