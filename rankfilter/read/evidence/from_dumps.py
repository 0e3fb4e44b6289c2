"""The collector for dumps of torch's flight recorder, which list each rank's latest collectives."""

import functools
import io
import os
import pickle
import re
from typing import Any, NamedTuple

import orjson

from rankfilter.read.evidence.kinds import Position, Proof, Recorded, Transfer
from rankfilter.read.evidence.works import Counters, Work, entries_by_group, group_of, have_shared_numbers, works_in
from rankfilter.read.input.files import Note, Source
from rankfilter.read.input.kinds import unpacked_name
from rankfilter.read.record import timestamp

MAX_DUMP_BYTES = 256_000_000
_CALLS_KEPT = 50  # Of each group.
_DEFAULT_GROUP = "0"


class Dump(NamedTuple):
    rank: int
    time: str  # Of its last call; empty if there is none.
    size: int | None  # Of the job.
    positions: list[Position]


class _PlainValues(pickle.Unpickler):
    """A pickle can run any code, but only by naming a class or a function."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and a dump holds only plain values")


def dump_in(source: Source, note: Note) -> Dump | None:
    """None, with a note, if it can't be read."""
    name = unpacked_name(os.path.basename(source.name))
    numbers = re.findall(r"rank[-_]?(\d{1,7})(?!\d)", name) or re.findall(r"(?<!\d)\d{1,7}(?!\d)", name)
    try:
        if not numbers:
            raise ValueError("its name doesn't hold its rank")
        if source.size > MAX_DUMP_BYTES:
            raise ValueError(f"it is larger than {MAX_DUMP_BYTES // 1_000_000} MB")
        with open(source.path, "rb") as file:
            data = file.read()
        values = _PlainValues(io.BytesIO(data)).load() if data.startswith(b"\x80") else orjson.loads(data)
        return _summary(source.name, int(numbers[-1]), values)
    except Exception as error:  # A damaged pickle may raise anything.
        note(f"{source.name}: passed over this flight recorder dump: {str(error)[:200] or type(error).__name__}")
        return None


def _summary(name: str, rank: int, values: dict[str, Any]) -> Dump:
    entries = values.get("entries") or []
    members = {str(group): _ranks_in(str(own.get("ranks"))) for group, own in values.get("pg_config", {}).items()}
    counters = _counters_by_group(values)
    works = {group: works_in(own, counters.get(group)) for group, own in entries_by_group(entries).items()}
    oldest = min((work for own in works.values() for work in own if work.is_open), default=None)
    positions = [_position(name, group, own, members.get(group, ()), oldest) for group, own in works.items()]
    is_whole = not entries or entries[0].get("record_id") == 0  # Nothing has been forgotten.
    for group in sorted({_DEFAULT_GROUP, *counters} - works.keys()):  # Each rank is in the default group.
        positions.append(_position_without_entries(name, group, counters.get(group), is_whole=is_whole))
    time = timestamp(entries[-1]["time_created_ns"] / 1e9) if entries and "time_created_ns" in entries[-1] else ""
    return Dump(rank, time, len(members.get(_DEFAULT_GROUP, ())) or None, positions)


@functools.lru_cache(maxsize=64)
def _ranks_in(text: str) -> tuple[int, ...]:
    """Each dump of a large job has the same long list."""
    return tuple(map(int, re.findall(r"\d+", text)))


def _counters_by_group(values: dict[str, Any]) -> dict[str, Counters]:
    """torch keeps them by an id that is the rank's own. Ids and names both count up as groups are made."""
    status = {int(own_id): own for own_id, own in (values.get("pg_status") or {}).items()}
    names = {int(entry["pg_id"]): group_of(entry) for entry in values.get("entries") or [] if "pg_id" in entry}
    listed = list(map(str, values.get("pg_config", {})))
    if len(listed) == len(status) and all(map(str.isdecimal, listed)):
        in_order = dict(zip(sorted(status), sorted(listed, key=int), strict=True))
        if names.items() <= in_order.items():
            names = in_order
    return {
        names[own_id]: Counters(int(own["last_enqueued_collective"]), int(own["last_completed_collective"]))
        for own_id, own in status.items()
        if own_id in names
    }


def _position(name: str, group: str, works: list[Work], members: tuple[int, ...], oldest: Work | None) -> Position:
    numbered = [work for work in works if not work.is_transfer] if have_shared_numbers(works) else []
    waits_in = next((work for work in numbered if work.is_open), None)
    transfer = next((work for work in works if work.is_transfer and work.is_open), None)
    # A send or a receive has the number of the collective before it.
    enqueued = works[-1].number if have_shared_numbers(works) else None
    finished = waits_in.number - 1 if waits_in else enqueued
    recorded = Recorded(
        members,
        finished=None if works[-1].backend == "gloo" else finished,  # gloo retires a call that timed out too.
        is_waiting=any(work.is_open for work in works),
        transfer=transfer and Transfer(transfer.call.op, tuple(members[p] for p in transfer.peers if p < len(members))),
        is_oldest=waits_in is oldest,
        has_started=bool(waits_in and waits_in.has_started),
    )
    calls = tuple((work.number, work.call) for work in numbered[-_CALLS_KEPT:] if not work.is_bare)
    proof = Proof(name, 1, f"process_group {group}, {(waits_in or transfer or works[-1]).quotation}")
    if waits_in is None:
        return Position(proof, group, enqueued, None, calls, recorded=recorded)
    return Position(proof, group, enqueued, waits_in.number, calls, op=waits_in.call.op, recorded=recorded)


def _position_without_entries(name: str, group: str, counters: Counters | None, *, is_whole: bool) -> Position:
    if counters is None:
        proof = Proof(name, 1, f"process_group {group}: no entry")
        return Position(proof, group, 0 if is_whole else None, recorded=Recorded(members=()))
    proof = Proof(name, 1, f"process_group {group}, last_enqueued_collective {counters.enqueued}")
    return Position(proof, group, recorded=Recorded(members=(), finished=counters.completed, counter=counters.enqueued))
