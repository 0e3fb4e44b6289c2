"""Turns the signs in one writer's messages into reports and positions, and tells whose error a traceback is."""

import itertools
import signal
from collections.abc import Iterator

from rankfilter.read.evidence.errors import error_quoted
from rankfilter.read.evidence.kinds import Error, Found, Position, Report, Worker, around_anchor, call_of, proof_of
from rankfilter.read.record import Record, parse_time
from rankfilter.signs.sign import ERRORS, Meaning, Sign
from rankfilter.signs.table import signs_in, signs_with

_MOST_TASKS = 100_000  # In one line of srun's.
_MOST_LINES = 100_000  # Of one message.
_SIGNAL_NUMBERS = {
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
_FAILURES = (Meaning.FAILED, Meaning.EXIT)


class SignReader:
    """It remembers what the line before said, since a launcher's report takes several."""

    def __init__(self) -> None:
        self._named: dict[str, str] = {}  # What the report so far has said of its worker.
        self._heading: Sign | None = None  # What the line before says of a traceback under it.
        self._has_reported = False  # Its last exception was a launcher's report on its workers.

    def in_exception(self, error: Error, *, was_caught: bool = False) -> Iterator[Found]:
        """The error, or the reports that its text consists of. A launcher's report that was caught ends nothing."""
        record, heading = error.record, self._heading
        self._heading = None
        if (heading and heading.meaning is Meaning.HARMLESS) or _is_harmless(error):
            return
        if heading:
            error = error.of_failed(_worker(self._named))
        self._has_reported = False
        for found in self._in_lines(record, error.text, error.trace):
            if not (was_caught and _is_a_launchers(found)):
                self._has_reported |= isinstance(found, Report) and found.sign.meaning in _FAILURES
                yield found
        if self._heading and self._heading.has_traceback:  # The launcher's exception holds its worker's.
            inner = error.text.partition(self._heading.anchor)[2].strip()
            yield error_quoted(record, inner).of_failed(_worker(self._named))
        elif not self._has_reported:
            yield error
        self._heading = None

    def in_message(self, record: Record, error: Error | None, *, may_be_a_launcher: bool = True) -> list[Found]:
        """`error` is what the message is if it neither reports on others nor heads a traceback."""
        self._heading = None
        found = [own for own in self._in_lines(record, record.message) if may_be_a_launcher or not _is_a_launchers(own)]
        if error and not self._heading and not any(map(_is_a_launchers, found)):
            found.append(error)
        return found

    def in_line(self, record: Record, line: str, trace: str = "") -> Iterator[Found]:
        """All but errors, of which a record has one."""
        for sign, values in signs_in(line):
            if not sign.fits(trace, is_a_workers=record.origin.is_a_worker):
                continue
            if sign.meaning is Meaning.HARMLESS or sign.has_traceback:
                self._heading = sign
            if "enqueued" in values or "call" in values:
                yield _position(record, line, values)
            elif sign.meaning not in (Meaning.HARMLESS, *ERRORS):
                self._named = {**self._named, **values} if sign.continues else values
                yield from _reports(record, around_anchor(line, sign)[:1000], sign, self._named)

    def is_a_report(self, cause: str) -> bool:
        """Whether the exception that ended the writer only says that its workers have failed."""
        return self._has_reported or any(sign.meaning in _FAILURES and not sign.frame for sign, _ in signs_in(cause))

    def _in_lines(self, record: Record, text: str, trace: str = "") -> Iterator[Found]:
        for line in text.splitlines()[:_MOST_LINES]:
            yield from self.in_line(record, line, trace)


def _is_harmless(error: Error) -> bool:
    found = (signs_in(text, signs_with(Meaning.HARMLESS)) for text in (error.record.message, error.text))
    return any(sign.fits(error.trace) for sign, _ in itertools.chain(*found))


def _is_a_launchers(found: Found) -> bool:
    return isinstance(found, Report) and not (found.sign.meaning is Meaning.ABSENT or found.sign.is_users)


def _worker(values: dict[str, str]) -> Worker:
    rank, local_rank, pid = (int(values[name]) if name in values else None for name in ("rank", "local_rank", "pid"))
    return Worker(rank, local_rank, pid, node=values.get("node"))


def _reports(record: Record, line: str, sign: Sign, values: dict[str, str]) -> Iterator[Report]:
    # Slurm's time has no zone. Beside JSON, the time of the record before is surer.
    time = max(parse_time(values.get("time", "")) or "", record.time)
    status = _status(sign, values)
    size = int(values["size"]) if "size" in values else None
    for worker in _workers(values):
        yield Report(record, line, sign, worker, time, status, size)


def _status(sign: Sign, values: dict[str, str]) -> int | None:
    """Negative for a signal. An exit of which the line gives neither the signal nor the status has status 1."""
    if sign.meaning is Meaning.OUT_OF_MEMORY and "tasks" in values:
        return -_SIGNAL_NUMBERS["Killed"]
    if sign.meaning is not Meaning.EXIT:
        return None
    if number := _signal_number(values.get("signal", "")):
        return -number
    status = int(values.get("status", 1))
    return _SHELL_STATUSES.get(status, status)


def _signal_number(text: str) -> int | None:
    """From its number, its name, or the words with which a shell describes it."""
    if text.isdecimal():
        return int(text)
    words = text.replace("-", " ")
    return next((number for name, number in _SIGNAL_NUMBERS.items() if words.startswith(name)), None)


def _workers(values: dict[str, str]) -> list[Worker]:
    """One line may name many."""
    worker = _worker(values)
    if "tasks" in values:
        spans = [[int(end) for end in span.split("-")] for span in values["tasks"].split(",")]
        tasks = itertools.chain.from_iterable(range(min(span), max(span) + 1) for span in spans)
        return [worker._replace(task=task) for task in itertools.islice(tasks, _MOST_TASKS)]
    if "ranks" in values:
        return [Worker(rank=int(rank)) for rank in values["ranks"].split(",")]
    return [worker]


def _position(record: Record, line: str, values: dict[str, str]) -> Position:
    waits_in, enqueued = (int(values[name]) if name in values else None for name in ("call", "enqueued"))
    calls = ((waits_in, call_of(values["op"], values.get("elements"))),) if waits_in and "op" in values else ()
    # The rank inside the line counts within its group, so torch's prefix is better where there is one.
    rank, group_rank, worker = record.origin.rank, values.get("group_rank"), None
    if group_rank is not None and rank is None:
        worker = Worker(rank=int(group_rank))
    elif group_rank is not None and int(group_rank) != rank:
        calls = ()  # It is in some smaller group, so its call can't be compared with another rank's.
    return Position(
        proof_of(record, line), values.get("group"), enqueued, waits_in, calls, worker, values.get("op", "")
    )
