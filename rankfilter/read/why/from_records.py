"""The collector that turns one writer's records into evidence."""

import itertools
import logging
import re
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import exception_in
from rankfilter.read.record import Record, level_number, parse_time
from rankfilter.read.why.errors import error_in_exception, error_in_line, has_exception
from rankfilter.read.why.evidence import (
    Batch,
    Call,
    Certainty,
    Ended,
    Error,
    Evidence,
    OpenCall,
    Position,
    Report,
    Said,
    Started,
    Worker,
    around_anchor,
    proof_of,
)
from rankfilter.read.why.progress import is_progress
from rankfilter.read.why.sign import ERRORS, Meaning, Sign
from rankfilter.read.why.signs import signs_in
from rankfilter.schema import COMMS_LOGGER, OWN_LOGGER

_EQUAL_SIZES = ("all_reduce", "allreduce", "broadcast", "reduce")
_MOST_TASKS = 100_000
_SIGNAL_NAMES = {
    "Hangup": 1,
    "Interrupt": 2,
    "Illegal instruction": 4,
    "Aborted": 6,
    "Bus error": 7,
    "Floating point": 8,
    "Killed": 9,
    "Out Of Memory": 9,
    "Segmentation fault": 11,
    "Terminated": 15,
    **{number.name: int(number) for number in signal.Signals},
}
# A shell reports a signal as 128 more than its number, and a launcher that exits with -9 ends with 247.
_SHELL_STATUSES = {status: -number for number in (4, 6, 7, 9, 11, 15) for status in (128 + number, 256 - number)}
_SHELL_STATUSES[128 + 2] = -2
_REPORTS_A_FAILURE = (Meaning.FAILED, Meaning.EXIT)
_OF_A_RANK = (Meaning.ENQUEUED, Meaning.ABSENT, *ERRORS)


def call_of(op: str, size: object) -> Call:
    return Call(op, str(size) if size is not None and op.lower() in _EQUAL_SIZES else None)


def is_secondary(record: Record) -> bool:
    """Whether this error only follows from another rank's trouble."""
    errors = [evidence for evidence in RecordCollector().collect(record) if isinstance(evidence, Error)]
    return record.logger == COMMS_LOGGER or not errors or errors[0].is_secondary


class RecordCollector:
    """It remembers what the line before said, since a launcher's report takes several."""

    def __init__(self) -> None:
        self._named: dict[str, str] = {}  # What the report so far has said of its worker.
        self._heading: Sign | None = None  # What the line before says of a traceback under it.
        self._has_reported = False  # Its last exception was a launcher's report on its workers.

    def collect(self, record: Record) -> Iterator[Evidence]:
        if record.logger == COMMS_LOGGER and (of_profiler := _of_profiler(record)):
            yield of_profiler
            return
        note = record.field("lifecycle") if record.logger == OWN_LOGGER else None
        if note == "driver":
            return
        if note in ("start", "end"):
            yield Started(record) if note == "start" else self._end_of(record)
            return
        is_error = level_number(record.level) >= logging.ERROR
        found: list[Evidence] = []
        if has_exception(record) and (is_error or not record.level):
            if (
                record.origin.text and record.logger != UNCAUGHT
            ):  # The line and the traceback under it may be unrelated.
                found += self._of_signs(record, record.message)
            found += self._of_exception(record)
        elif is_error or record.origin.rank is None or record.origin.text:
            found += self._of_line(record, is_error)
        yield from found
        yield Said(record, not found and not is_error and is_progress(record))

    def _of_exception(self, record: Record) -> Iterator[Evidence]:
        heading = self._heading
        error = error_in_exception(record)
        signs = [sign for text in (record.message, error.text) for sign, _ in signs_in(text)]
        if any(sign.meaning is Meaning.HARMLESS for sign in signs) or (heading and heading.meaning is Meaning.HARMLESS):
            self._heading = None
            return
        if heading:
            error = replace(error, worker=_worker(self._named), certainty=Certainty.FATAL)
        self._heading, is_a_report = None, False
        for line in error.text.splitlines()[:_MOST_TASKS]:
            for evidence in self._of_signs(record, line, error.trace):
                if isinstance(evidence, Report) and evidence.sign.meaning is not Meaning.ABSENT:
                    if record.logger != UNCAUGHT and not record.origin.text:
                        continue  # The program caught it.
                    is_a_report |= evidence.sign.meaning in _REPORTS_A_FAILURE
                yield evidence
        if self._heading and self._heading.has_traceback:  # The launcher's exception holds its worker's.
            inner = error.text.partition(self._heading.anchor)[2].strip()
            yield replace(error_in_exception(record, inner), worker=_worker(self._named), certainty=Certainty.FATAL)
        elif not is_a_report:
            yield error
        self._heading, self._has_reported = None, is_a_report

    def _end_of(self, record: Record) -> Ended:
        status, cause, error = record.field("status"), record.field("cause"), None
        if record.field("outcome") == "exception":
            signs = [sign for sign, _ in signs_in(str(cause)) if not sign.frame]
            if not (self._has_reported or any(sign.meaning in _REPORTS_A_FAILURE for sign in signs)):
                error = replace(error_in_exception(record, str(cause)), certainty=Certainty.FATAL, trace="")
            status = None if error else 1
        elif isinstance(cause, str):
            error = Error(record, cause, Certainty.LOGGED)
        return Ended(record, status if type(status) is int and abs(status) < 1 << 31 else None, error)

    def _of_line(self, record: Record, is_error: bool) -> Iterator[Evidence]:
        self._heading = None
        is_ranks_own = record.origin.rank is not None and not record.origin.text
        found = [
            evidence
            for line in record.message.splitlines()[:_MOST_TASKS]
            for evidence in self._of_signs(record, line)
            if not (is_ranks_own and isinstance(evidence, Report) and evidence.sign.meaning not in _OF_A_RANK)
        ]
        yield from found
        if self._heading or any(isinstance(e, Report) and e.sign.meaning not in _OF_A_RANK for e in found):
            return
        exception = exception_in(record.message, must_be_sure=True) if record.origin.text else None
        if error := error_in_line(record, exception, is_error):
            yield error

    def _of_signs(self, record: Record, line: str, trace: str = "") -> Iterator[Report | Position]:
        """All but errors, of which a record has one."""
        for sign, values in signs_in(line):
            if sign.frame and not re.search(sign.frame, trace):
                continue
            if sign.meaning is Meaning.HARMLESS or sign.has_traceback:
                self._heading = sign
            if "enqueued" in values or "call" in values:
                yield _position(record, line, values)
            elif sign.meaning not in (Meaning.HARMLESS, *ERRORS):
                self._named = {**self._named, **values} if sign.continues else values
                yield from _reports(record, around_anchor(line, sign)[:1000], sign, self._named)


def _worker(values: dict[str, str]) -> Worker:
    rank, local_rank, pid = (int(values[name]) if name in values else None for name in ("rank", "local_rank", "pid"))
    return Worker(rank, local_rank, pid, node=values.get("node"))


def _reports(record: Record, line: str, sign: Sign, values: dict[str, str]) -> Iterator[Report]:
    worker, status = _worker(values), None
    if sign.meaning is Meaning.EXIT:
        name = values.get("signal", "").replace("-", " ")
        number = int(name) if name.isdecimal() else next((n for s, n in _SIGNAL_NAMES.items() if name.startswith(s)), 0)
        status = -number or int(values.get("status", 1))
        status = _SHELL_STATUSES.get(status, status)
    elif sign.meaning is Meaning.OUT_OF_MEMORY and "tasks" in values:
        status = -_SIGNAL_NAMES["Killed"]
    workers = [worker]
    if "tasks" in values:
        spans = [[int(end) for end in span.split("-")] for span in values["tasks"].split(",")]
        tasks = itertools.chain.from_iterable(range(min(span), max(span) + 1) for span in spans)
        workers = [worker._replace(task=task) for task in itertools.islice(tasks, _MOST_TASKS)]
    elif "ranks" in values:
        workers = [Worker(rank=int(rank)) for rank in values["ranks"].split(",")]
    # Slurm's time has no zone. Beside JSON, the time of the record before is surer.
    time = max(parse_time(values.get("time", "")) or "", record.time)
    size = int(values["size"]) if "size" in values else None
    for each in workers:
        yield Report(record, line, sign, each, time, status, size)


def _position(record: Record, line: str, values: dict[str, str]) -> Position:
    waits_in, enqueued = (int(values[name]) if name in values else None for name in ("call", "enqueued"))
    calls = ((waits_in, call_of(values["op"], values.get("elements"))),) if waits_in and "op" in values else ()
    # The rank inside the line counts within its group, so torch's prefix is better where there is one.
    is_unranked = record.origin.rank is None and "group_rank" in values
    worker = Worker(rank=int(values["group_rank"])) if is_unranked else None
    if not is_unranked and values.get("group_rank", str(record.origin.rank)) != str(record.origin.rank):
        calls = ()  # It is in some smaller group, so its call can't be compared with another rank's.
    return Position(proof_of(record, line), values.get("group"), enqueued, waits_in, calls, worker)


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
