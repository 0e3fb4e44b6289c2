"""The kinds of evidence that collectors yield. Each piece knows the file and line that it came from."""

import enum
import logging
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankfilter.frames import Frame, frames_in
from rankfilter.read.parse.tracebacks import exception_in
from rankfilter.read.progress import is_progress, is_said_at_the_end
from rankfilter.read.record import Record, level_number
from rankfilter.schema import DEFAULT_STALL_AFTER
from rankfilter.signs.sign import SECONDARY_ERRORS, Cause, Hint, Meaning, Sign

_PROOF_LENGTH = 400
_OPS_WITH_EQUAL_SIZES = ("all_reduce", "allreduce", "broadcast", "reduce")  # On all ranks.
_WRAPS_ANOTHER = re.compile(
    r"Original Traceback|terminated with the following error|ray::\S+ \(pid=|import on the worker"
)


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


class Order(enum.Enum):
    """What tells which lines came after a line."""

    TIME = enum.auto()  # Its writer stamped it at once, so that its time and number also identify it.
    RELAYED = enum.auto()  # It was printed, and stamped when it was saved. It may have waited in a buffer before.
    PLACE = enum.auto()  # Its time is missing, borrowed or without a zone, so only its place in the file tells.


def is_error(record: Record) -> bool:
    return level_number(record.level) >= logging.ERROR


class Said(NamedTuple):
    """Any record. It shows that its writer was still at work."""

    record: Record
    is_progress: bool
    order: Order
    is_ordinary: bool  # It is no sign, and nothing that a process says as it goes down.


class Started(NamedTuple):
    """The start note in a rank's file."""

    record: Record


class Ended(NamedTuple):
    """The end note, with the exception, or the status and text of `sys.exit`."""

    record: Record
    status: int | None
    error: "Error | None"

    @property
    def hides_status(self) -> bool:
        """As after `raise SystemExit(n)`. A note of an earlier release has no such field, and stands for success."""
        return ("status", None) in self.record.fields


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
    order: Order = Order.TIME
    quote: str | None = None  # What stands at the record's line, if that is not its message.

    def of_failed(self, worker: Worker) -> "Error":
        """The same error, once a launcher has said that it ended this worker."""
        return replace(self, worker=worker, certainty=Certainty.FATAL)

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
        return headline_of(self.text)

    @property
    def proof(self) -> Proof:
        message = self.record.message
        return proof_of(self.record, self.quote or (around_anchor(message, self.sign) if self.sign else message))


def headline_of(text: str) -> str:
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
    order: Order = Order.TIME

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


def call_of(op: str, size: object) -> Call:
    return Call(op, str(size) if size is not None and op.lower() in _OPS_WITH_EQUAL_SIZES else None)


class Transfer(NamedTuple):
    """A send, a receive, or a batch of them."""

    op: str
    peers: tuple[int, ...]  # Global ranks. Empty if the dump doesn't tell.


class Recorded(NamedTuple):
    """What only the flight recorder shows of a rank in one group."""

    members: tuple[int, ...]  # Empty if the dump doesn't list them.
    finished: int | None = None  # The number of its last collective that is known to have ended well.
    counter: int | None = None  # That of its latest call of any kind, where no entry of the group is left.
    is_waiting: bool = False  # Some call of the group is open.
    transfer: Transfer | None = None  # The oldest that is open.
    is_oldest: bool = False  # No call of any group has been open for longer than the one that it waits in.
    has_started: bool = False  # Its GPU has begun that call. torch notes this only if it is told to time the calls.


@dataclass(frozen=True)
class Position:
    """How far a rank has got in one group's collectives, from NCCL's watchdog or the flight recorder."""

    proof: Proof
    group: str | None  # None if the line doesn't tell.
    enqueued: int | None = None  # The number of its latest call.
    waits_in: int | None = None  # The number of a call that didn't end.
    calls: tuple[tuple[int, Call], ...] = ()  # Its last few, by number.
    worker: Worker | None = None
    op: str = ""  # That of the call that didn't end.
    recorded: Recorded | None = None


@dataclass(frozen=True)
class OpenCall:
    """The profiler's report of a call that has not ended, or has ended after all."""

    record: Record
    group_name: str
    members: str  # As ranges.
    number: str
    peer: str
    call: Call
    is_over: bool

    @property
    def is_transfer(self) -> bool:
        """The profiler doesn't number a send or a receive."""
        return self.number == "0"


class Batch(NamedTuple):
    """One of the profiler's batches of timings."""

    entered: dict[tuple[str, str], tuple[int, str]]  # By a group's name and members: the latest call's number and op.
    busy_groups: frozenset[str]  # The names of those in which calls ended.


@dataclass(frozen=True)
class Stack:
    """What faulthandler wrote beside a rank's file.

    Up to release 0.2 it also wrote at SIGTERM. A stack of such a rank that is empty shows that it got none.
    """

    text: str = ""
    proof: Proof | None = None
    crash: str | None = None  # As "Segmentation fault". If there is text but no crash, the signal was SIGTERM.
    is_foreign: bool = False  # The crash was on a thread that Python doesn't know, such as NCCL's watchdog.

    @property
    def frames(self) -> list[Frame]:
        return frames_in(self.text)[::-1]


class Count(NamedTuple):
    """How many collectives a rank has begun in one group."""

    number: int
    backend: str


@dataclass(frozen=True)
class Beat:
    """What a process's monitor last saw. Its line on a stall has only the first few of these."""

    proof: Proof
    state: str  # As docs/stuck.rst lists them.
    place: str
    waits_in: str | None
    counts: dict[tuple[str, str], Count]  # By the group's name and ranks.
    paused: float  # Seconds without progress.
    time: str = ""
    modified: float = 0.0  # By the file system's clock.
    stall_after: float = DEFAULT_STALL_AFTER
    pid: int | None = None
    frames: list[Frame] = field(default_factory=list)  # Of the thread that is at work, outermost first.
    stacks: list[list[Frame]] = field(default_factory=list)  # The main thread's, and then the others'.
    memory: int = 0
    kills: int = 0  # For lack of memory, in its cgroup.

    @property
    def is_active(self) -> bool:
        """The process makes progress, or at least its stack keeps changing."""
        return self.state in ("working", "busy")


class Stall(NamedTuple):
    """A line of the monitor's."""

    record: Record
    kind: str  # `open`, `over` or `abort`.
    beat: Beat | None = None


class NodeLine(NamedTuple):
    """A line in which a node says which ranks it holds."""

    record: Record
    node: str
    ranks: frozenset[int]
    size: int  # The job's.
    has_more: bool  # The node may have ranks besides these.
    shown: frozenset[int]
    is_end: bool = False
    is_launchers: bool = False  # Otherwise the node's first rank wrote it, and the rest is about that rank alone.
    status: int | None = None
    has_failed: bool = False

    @property
    def time(self) -> str:
        return self.record.time

    @property
    def proof(self) -> Proof:
        return proof_of(self.record)


class Liveness(NamedTuple):
    """Known only on the rank's own machine."""

    is_alive: bool


Found = Error | Report | Position  # What the signs in a message can show.
Evidence = Found | Said | Started | Ended | OpenCall | Batch | Stack | Beat | Stall | NodeLine | Liveness


def in_order(order: Order, record: Record, found: list[Found]) -> list[Evidence]:
    """What was found in a record, and then the record itself, each marked with what tells its order."""
    marked = [own if isinstance(own, Position) else replace(own, order=order) for own in found]
    is_plain = not (found or is_error(record))
    return [*marked, Said(record, is_plain and is_progress(record), order, is_plain and _is_ordinary(record))]


def _is_ordinary(line: Record) -> bool:
    """Python indents the rest of a warning."""
    is_a_warning = line.level == "WARNING" or "Warning" in line.message
    return not (is_a_warning or is_said_at_the_end(line) or line.message.startswith(" "))
