"""The collector that turns one writer's records into evidence. It hands plain text to `from_text.py`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rankfilter.read.evidence import from_text
from rankfilter.read.evidence.errors import error_in_exception, error_in_line, error_quoted, has_traceback
from rankfilter.read.evidence.from_beats import stall_in
from rankfilter.read.evidence.from_nodes import node_line_of
from rankfilter.read.evidence.from_signs import SignReader
from rankfilter.read.evidence.kinds import (
    Batch,
    Certainty,
    Ended,
    Error,
    Evidence,
    Found,
    OpenCall,
    Order,
    Started,
    call_of,
    in_order,
    is_error,
)
from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import HEADER
from rankfilter.read.record import Record
from rankfilter.schema import ANSWER_LOGGER, COMMS_LOGGER, MONITOR_LOGGER, NODE_LOGGER, OWN_LOGGER, STDIO_LOGGERS
from rankfilter.signs.table import has_a_users_sign


def is_secondary(record: Record) -> bool:
    """Whether this error only follows from another rank's trouble."""
    errors = [evidence for evidence in RecordCollector().collect(record) if isinstance(evidence, Error)]
    return record.logger == COMMS_LOGGER or not errors or errors[0].is_secondary


class RecordCollector:
    def __init__(self) -> None:
        self._signs = SignReader()
        self._has_started = False  # Then it is the rank's own process, and no relay.
        self._crash_note: Record | None = None
        self._last_uncaught = ""  # The time of its last record of an uncaught exception.

    def collect(self, record: Record) -> Iterator[Evidence]:
        if record.logger == ANSWER_LOGGER:  # It only quotes the evidence.
            return
        note = record.field("lifecycle") if record.logger == OWN_LOGGER else None
        if record.logger == UNCAUGHT and record.level == "CRITICAL":
            self._last_uncaught = max(self._last_uncaught, record.time)
        if record.logger == COMMS_LOGGER and (of_profiler := _of_profiler(record)):
            yield of_profiler
        elif (record.logger == NODE_LOGGER or record.origin.text) and (node_line := node_line_of(record)):
            yield node_line
        elif note == "start":
            self._has_started = True
            yield Started(record)
        elif note == "crash":
            self._crash_note = record
        elif note == "end":
            if record.field("exc_type"):  # No earlier record has the exception that ended it.
                yield from self._of_exception(record._replace(logger=UNCAUGHT))
            yield self._end_of(record)
        elif note == "driver":
            return
        elif record.origin.text:
            yield from from_text.evidence_in(record, self._signs)
        else:
            yield from self._evidence_in(record)

    def finish(self) -> Iterator[Evidence]:
        """A crash note counts only if the full record never followed. Then the hook ended the whole process."""
        if (note := self._crash_note) and note.time > self._last_uncaught:
            for evidence in self.collect(note._replace(logger=UNCAUGHT, level="CRITICAL")):
                yield replace(evidence, certainty=Certainty.FATAL) if isinstance(evidence, Error) else evidence

    def _evidence_in(self, record: Record) -> list[Evidence]:
        if record.logger == MONITOR_LOGGER and (stall := stall_in(record)):
            return [stall]
        is_printed, has_no_rank = record.logger in STDIO_LOGGERS, record.origin.rank is None
        found: list[Found] = []
        if has_traceback(record):
            found += self._of_exception(record)
        elif is_error(record) and HEADER in record.message:  # As from `traceback.format_exc()`.
            quoted = error_quoted(record, record.message[record.message.index(HEADER) :])
            found += self._signs.in_exception(replace(quoted, certainty=Certainty.LOGGED), was_caught=True)
        elif is_error(record) or has_no_rank or has_a_users_sign(record.message):
            # Only a relay gets a process's last words. Where the rank's Python code prints such words, it quotes them.
            error = error_in_line(record, record.message, was_printed=is_printed and not self._has_started)
            found += self._signs.in_message(record, error, may_be_a_launcher=has_no_rank)
        return in_order(Order.RELAYED if is_printed else Order.TIME, record, found)

    def _of_exception(self, record: Record) -> Iterator[Found]:
        was_caught = record.logger != UNCAUGHT
        error = error_in_exception(record, Certainty.LOGGED if was_caught else Certainty.FATAL)
        return self._signs.in_exception(error, was_caught=was_caught)

    def _end_of(self, record: Record) -> Ended:
        status, cause = record.field("status"), record.field("cause")
        if record.field("outcome") != "exception":
            error = Error(record, cause, Certainty.LOGGED) if isinstance(cause, str) else None
            return Ended(record, status if type(status) is int and abs(status) < 1 << 31 else None, error)
        if self._signs.is_a_report(str(cause)):
            return Ended(record, 1, None)
        return Ended(record, None, replace(error_quoted(record, str(cause)), trace=""))


def _of_profiler(record: Record) -> Batch | OpenCall | None:
    fields = dict(record.fields)
    if isinstance(batch := fields.get("comms"), dict):
        entered = {
            (str(name), str(members)): (number, str(op))
            for name, members, number, op, *_ in _rows(batch.get("entered"))
            if type(number) is int
        }
        return Batch(entered, frozenset(str(name) for _op, _size, name, *_ in _rows(batch.get("kinds"))))
    if "stall" not in fields:
        return None
    name, members, number, peer, op = (str(fields.get(key)) for key in ("group_name", "group", "call", "peer", "op"))
    return OpenCall(record, name, members, number, peer, call_of(op, fields.get("bytes")), fields["stall"] != "open")


def _rows(value: object) -> list[list[Any]]:
    return [row for row in value if isinstance(row, list) and len(row) > 3] if isinstance(value, list) else []
