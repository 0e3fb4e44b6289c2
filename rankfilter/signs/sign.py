"""What a sign is: a message that tells something about a job. `table.py` has the table of them."""

import enum
import functools
import re
from dataclasses import dataclass

from rankfilter.signs.anchors import anchor_of


class Meaning(enum.Enum):
    # About whoever wrote the line.
    CAUSE = enum.auto()  # An error of its own.
    TIMED_OUT = enum.auto()  # These three are secondary: they only follow from trouble somewhere else.
    LOST_PEER = enum.auto()
    SIGNALLED = enum.auto()
    ENQUEUED = enum.auto()  # How far it has got in a group's collectives.
    HARMLESS = enum.auto()  # This error, or the traceback under this line, ends nothing.
    # About the worker that the line names, or else about some worker.
    WORKER = enum.auto()  # It exists, with this pid, rank or node.
    EXIT = enum.auto()  # It ended with this status or signal, or else with status 1.
    SUCCESS = enum.auto()
    TOLD_TO_END = enum.auto()  # Its launcher ends it, because another has failed.
    ABSENT = enum.auto()  # The others waited for it.
    # About the whole launch.
    START = enum.auto()  # A launcher begins, before any rank can speak.
    JOINED = enum.auto()  # The ranks have found each other, which happens once in a launch.
    SIZE = enum.auto()
    FINISHED = enum.auto()  # The program says that its work is done.
    FAILED = enum.auto()  # It failed, and this line doesn't say why.
    STOP = enum.auto()  # It was ended from outside.
    STOP_OR_CLEAN_UP = enum.auto()  # The same, unless something else went wrong: a launcher cleans up in this way too.
    OUT_OF_MEMORY = enum.auto()  # Some process was killed for the memory that it used.


SECONDARY_ERRORS = (Meaning.TIMED_OUT, Meaning.LOST_PEER, Meaning.SIGNALLED)
BEGINNINGS = (Meaning.START, Meaning.JOINED, Meaning.SIZE)
ENDS = (Meaning.EXIT, Meaning.FAILED, Meaning.STOP, Meaning.STOP_OR_CLEAN_UP, Meaning.OUT_OF_MEMORY)
ERRORS = (Meaning.CAUSE, *SECONDARY_ERRORS)
ACTIONS = FIX, RETRY, REPLACE_NODE = "fix", "retry", "replace_node"  # What a script may do about a failure.


class Cause(enum.Enum):
    """The values are public: `why --json` gives them."""

    PROGRAM = "program"
    GPU_MEMORY = "gpu_memory"
    HOST_MEMORY = "host_memory"
    GPU_FAULT = "gpu_fault"
    NETWORK = "network"
    NODE_FAILURE = "node_failure"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"
    RENDEZVOUS = "rendezvous"
    DISK = "disk"
    DATA_LOADER = "data_loader"
    NUMERICS = "numerics"
    CRASH = "crash"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"


class Hint(enum.Enum):
    """A special case of a cause, which has better advice than the cause in general."""

    ADAPTER = enum.auto()
    ALL_WAITED = enum.auto()
    ALL_DUMPS_READ = enum.auto()
    SOME_DUMPS_READ = enum.auto()
    ARGUMENTS = enum.auto()
    FILE_SYSTEM = enum.auto()
    GPU_CHOICE = enum.auto()
    GPU_MAY_RECOVER = enum.auto()
    GPU_STUCK = enum.auto()
    HUNG = enum.auto()
    HUNG_UP = enum.auto()
    INTERFACE = enum.auto()
    INTERRUPTED = enum.auto()
    KERNEL = enum.auto()
    NEVER_MET = enum.auto()
    NO_BEAT = enum.auto()
    NOBODY_LATE = enum.auto()
    NOBODY_NAMED = enum.auto()
    NODE_LOST = enum.auto()
    NODE_SILENT = enum.auto()
    NOT_KNOWN = enum.auto()
    ONLY_LOGGED = enum.auto()
    OUTSIDE = enum.auto()
    PORT_IN_USE = enum.auto()
    SCHEDULER = enum.auto()
    SHARED_MEMORY = enum.auto()
    SIGTERM = enum.auto()
    STUCK_IN_CUDA = enum.auto()
    WORKER_DIED = enum.auto()
    WORKER_KILLED = enum.auto()


@dataclass(frozen=True, eq=False)
class Sign:
    """One row of the table.

    The pattern is searched for anywhere in a line. Outside its groups it needs some plain text, by which the line is
    found without parsing. Named groups say whom it is about, and more: see `read/evidence/from_signs.py`.
    """

    meaning: Meaning
    pattern: str
    example: str  # The test sends it through `why`. Lines before the last are those that the last one needs.
    cause: Cause | None = None
    exception: str | None = None  # It counts only in an exception whose type matches this.
    frame: str | None = None  # It counts only in an exception whose traceback matches this.
    is_fatal: bool = False  # The process ends after this line, though no traceback shows it.
    has_traceback: bool = False  # The traceback that follows is that of the worker which this line is about.
    continues: bool = False  # It is about the worker that the lines before it name.
    has_agent: bool = False  # Whoever says this starts the ranks itself, so srun's tasks are not ranks.
    is_any_programs: bool = False  # The log of any program may have this line, and not only that of a job.
    is_drivers: bool = False  # It counts only without the label of one of Ray's workers.
    hint: Hint | None = None
    is_users: bool = False  # It is from the user's own file, and may have these two as well.
    action: str | None = None
    advice: str | None = None

    def fits(self, traceback: str, *, is_a_workers: bool = False) -> bool:
        """Whether it counts beside this traceback, and in a line that is labelled as a worker's, or isn't."""
        if self.is_drivers and is_a_workers:
            return False
        return not self.frame or re.search(self.frame, traceback, re.MULTILINE) is not None

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.MULTILINE if self.is_users else re.MULTILINE | re.ASCII)

    @functools.cached_property
    def anchor(self) -> str:
        """A user's pattern may have flags or alternatives that hide its plain text, so none is taken from it."""
        return "" if self.is_users else anchor_of(self.pattern)
