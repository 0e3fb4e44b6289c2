"""The kinds of evidence that collectors yield. Each piece knows the file and line that it came from."""

import enum
import re
from dataclasses import dataclass
from typing import NamedTuple

from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import exception_in
from rankfilter.read.record import Record
from rankfilter.read.why.frames import Frame, frames_in
from rankfilter.read.why.sign import SECONDARY_ERRORS, Cause, Hint, Meaning, Sign

_PROOF_LENGTH = 400
_WRAPS_ANOTHER = re.compile(r"Original Traceback|terminated with the following error|ray::\S+ \(pid=")


class Proof(NamedTuple):
    file: str
    line: int
    text: str


def proof_of(record: Record, text: str | None = None) -> Proof:
    line = (record.message if text is None else text).strip().partition("\n")[0]
    return Proof(record.file, record.line, line[:_PROOF_LENGTH])


class Worker(NamedTuple):
    """Whom a line is about, as far as it tells."""

    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    task: int | None = None  # srun's, which is a rank unless a launcher runs inside.
    node: str | None = None


class Said(NamedTuple):
    """Any record. It shows that its writer was still at work."""

    record: Record
    is_progress: bool


class Started(NamedTuple):
    """The start note in a rank's file."""

    record: Record


class Ended(NamedTuple):
    """The end note, with the exception, or the status and text of `sys.exit`."""

    record: Record
    status: int | None
    error: "Error | None"


class Certainty(enum.IntEnum):
    """How sure it is that an error ended its process."""

    LOGGED = enum.auto()  # A log line. The program may have gone on.
    PRINTED = enum.auto()  # A traceback, which may have been caught.
    FATAL = enum.auto()


@dataclass(frozen=True)
class Error:
    record: Record
    text: str  # An exception's type and text, or the line.
    certainty: Certainty
    meaning: Meaning = Meaning.CAUSE
    sign: Sign | None = None
    trace: str = ""
    worker: Worker | None = None  # Whose error it is, if not the writer's own.

    @property
    def is_secondary(self) -> bool:
        return self.meaning in SECONDARY_ERRORS

    @property
    def cause(self) -> Cause | None:
        return self.sign.cause if self.sign else Cause.PROGRAM

    @property
    def hint(self) -> Hint | None:
        return self.sign.hint if self.sign else None

    @property
    def headline(self) -> str:
        """One line. Of an exception that wraps another process's, the innermost."""
        return _headline(self.text)

    @property
    def proof(self) -> Proof:
        record = self.record
        if record.logger == UNCAUGHT and record.origin.text and (kind := record.field("exc_type")):
            return proof_of(record, _headline(f"{kind}: {record.field('exc_message')}").removesuffix(": "))
        return proof_of(record, around_anchor(record.message, self.sign) if self.sign else None)


def _headline(text: str) -> str:
    first, *rest = text.splitlines() or [""]
    inner = [line for line in rest if exception_in(line, must_be_sure=True)]
    return inner[-1] if inner and _WRAPS_ANOTHER.search(text) else first


def around_anchor(line: str, sign: Sign) -> str:
    """A sign may stand at the end of a very long line."""
    return line[max(0, line.find(sign.anchor) - 200) :]


@dataclass(frozen=True)
class Report:
    """What a launcher or a scheduler says of a worker or of the whole launch."""

    record: Record
    text: str
    sign: Sign
    worker: Worker
    time: str
    status: int | None = None  # Negative for a signal.
    size: int | None = None

    @property
    def is_vague(self) -> bool:
        """Whether the line only says that the worker failed, so that its status is taken to be 1."""
        return self.sign.regex.groupindex.keys().isdisjoint(("status", "signal", "tasks"))

    @property
    def proof(self) -> Proof:
        return proof_of(self.record, self.text)


class Call(NamedTuple):
    """A collective. Ranks that agree have equal calls, so `size` is None for an op whose sizes may differ."""

    op: str
    size: str | None = None


@dataclass(frozen=True)
class Position:
    """How far a rank has got in one group's collectives, from NCCL's watchdog or the flight recorder."""

    proof: Proof
    group: str | None  # None if the line doesn't tell.
    enqueued: int | None = None  # The number of its latest call.
    waits_in: int | None = None  # The number of a call that didn't end.
    calls: tuple[tuple[int, Call], ...] = ()  # Its last few, by number.
    worker: Worker | None = None


@dataclass(frozen=True)
class OpenCall:
    """The profiler's report of a call that has not ended, or has ended after all."""

    record: Record
    group_name: str
    members: str  # As ranges.
    number: str  # "0" for a send or a receive.
    peer: str
    call: Call
    is_over: bool


class Batch(NamedTuple):
    """One of the profiler's batches of timings."""

    entered: dict[tuple[str, str], tuple[int, str]]  # By a group's name and members: the latest call's number and op.
    busy_groups: frozenset[str]  # The names of those in which calls ended.


@dataclass(frozen=True)
class Stack:
    """What faulthandler wrote beside a rank's file. It is empty if the rank had no signal that can be caught."""

    text: str = ""
    proof: Proof | None = None
    crash: str | None = None  # As "Segmentation fault". If there is text but no crash, the signal was SIGTERM.
    is_foreign: bool = False  # The crash was on a thread that Python doesn't know, such as NCCL's watchdog.

    @property
    def frames(self) -> list[Frame]:
        return frames_in(self.text)[::-1]


class Answer(NamedTuple):
    """Where the rank was when `rankfilter stacks` last asked it."""

    time: str
    frames: list[Frame]  # Outermost first.
    file: str


class Liveness(NamedTuple):
    """Known only on the rank's own machine."""

    is_alive: bool


Evidence = Said | Started | Ended | Error | Report | Position | OpenCall | Batch | Stack | Answer | Liveness
