"""Turns the entries of a flight recorder's dump into works: the calls as torch's watchdog counts and ends them.

A coalesced call has an entry for each of its parts, and then one that closes it. Only that last one is ever retired.
"""

import itertools
import re
from typing import Any, NamedTuple

from rankfilter.read.evidence.kinds import Call, call_of

Entry = dict[str, Any]

_TRANSFER = re.compile(r"(send|recv)(?: \d+(?:->|<-)(\d+))?")


class Counters(NamedTuple):
    """A group's `pg_status`. Each is the number of a collective or of a transfer, whichever came last."""

    enqueued: int
    completed: int


class Work(NamedTuple):
    place: int  # In the dump, which begins with the oldest.
    number: int  # The group's count of collectives.
    backend: str
    call: Call
    is_transfer: bool  # A send, a receive, or a batch of them.
    peers: tuple[int, ...]  # Those of a transfer, by their ranks in the group.
    is_coalesced: bool
    is_open: bool
    has_started: bool

    @property
    def is_bare(self) -> bool:
        """It was coalesced, and the dump doesn't show from what."""
        return self.call.op == "coalesced"

    @property
    def quotation(self) -> str:
        state = "not completed" if self.is_open else "retired"
        if self.has_started:
            state = "started"
        where = "after collective_seq_id" if self.is_transfer else "collective_seq_id"
        return f"{where} {self.number}: {self.call.op}, {state}"


def group_of(entry: Entry) -> str:
    """The name that all members share. gloo leaves it empty."""
    name, *_ = entry.get("process_group") or [""]
    return str(name or entry["pg_id"])


def entries_by_group(entries: list[Entry]) -> dict[str, list[tuple[int, Entry]]]:
    """Each with its place in the dump."""
    groups: dict[str, list[tuple[int, Entry]]] = {}
    for place, entry in enumerate(entries):
        groups.setdefault(group_of(entry), []).append((place, entry))
    return groups


def works_in(entries: list[tuple[int, Entry]], counters: Counters | None) -> list[Work]:
    """Those of one group, oldest first."""
    runs: list[tuple[int, list[Entry]]] = []
    for place, entry in entries:
        if runs and _continues(runs[-1][1][-1], entry):
            runs[-1][1].append(entry)
        else:
            runs.append((place, [entry]))
    works = [_work_of(place, run) for place, run in runs]
    return _without_leftovers(works, counters) if all(work.is_open for work in works) else works


def _without_leftovers(works: list[Work], counters: Counters | None) -> list[Work]:
    """A dump of only the active entries lacks the closing ones of calls that have ended, but still has their parts."""
    has_transfers = any(work.is_transfer for work in works)
    has_batches = any(work.is_transfer and work.is_coalesced for work in works)

    def has_ended(work: Work) -> bool:
        if counters and counters.completed == counters.enqueued:
            return True
        if work.is_transfer:
            return has_batches and not work.is_coalesced
        return bool(counters and not has_transfers and work.number <= counters.completed < counters.enqueued)

    return [work._replace(is_open=False) if has_ended(work) else work for work in works]


def have_shared_numbers(works: list[Work]) -> bool:
    """Older releases of torch count transfers as collectives, so that the ranks of a pipeline disagree for good."""
    pairs = itertools.pairwise(works)
    return not any(work.is_transfer and work.number != before.number for before, work in pairs)


def _continues(last: Entry, entry: Entry) -> bool:
    if _op_of(last) == "coalesced":
        return False
    if _is_transfer(last):
        is_same_batch = _is_transfer(entry) and last.get("p2p_seq_id") == entry.get("p2p_seq_id")
        return _number_of(last) == _number_of(entry) and (is_same_batch or _op_of(entry) == "coalesced")
    return _number_of(last) == _number_of(entry) and not _is_transfer(entry)


def _work_of(place: int, run: list[Entry]) -> Work:
    first, last = run[0], run[-1]
    transfers = [match for entry in run if (match := _TRANSFER.match(_op_of(entry)))]
    op = transfers[0][1] if transfers else _op_of(first)
    return Work(
        place,
        _number_of(first),
        backend=str(first.get("profiling_name")).partition(":")[0],
        call=call_of(op, [list(shape) for shape in first.get("input_sizes", ())]),
        is_transfer=_is_transfer(first),
        peers=tuple(sorted({int(match[2]) for match in transfers if match[2]})),
        is_coalesced=_op_of(last) == "coalesced",
        is_open=last.get("state") != "completed" and not last.get("retired"),  # gloo never says "completed".
        has_started=last.get("state") == "started",
    )


def _op_of(entry: Entry) -> str:
    return str(entry.get("profiling_name", "")).rpartition(":")[2]


def _number_of(entry: Entry) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def _is_transfer(entry: Entry) -> bool:
    return bool(entry.get("is_p2p") or _TRANSFER.match(_op_of(entry)))
