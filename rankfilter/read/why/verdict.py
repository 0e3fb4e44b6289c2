"""What the rules conclude. It holds no wording: `cli` has a sentence for each reason."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from rankfilter.read.evidence.kinds import Error, Proof
from rankfilter.read.why.job import Rank
from rankfilter.signs.sign import Cause, Hint, Sign

MOST_FINDINGS = 5  # Where each culprit, node or call has a finding of its own.


class Reason(enum.Enum):
    # An error.
    RAISED = enum.auto()
    RAISED_FIRST = enum.auto()
    RAISED_ALIKE = enum.auto()
    RAISED_LATER = enum.auto()
    UNRANKED = enum.auto()
    PRINTED_OFTEN = enum.auto()
    ONLY_ONE_LEFT = enum.auto()
    LOGGED_LAST = enum.auto()
    DRIVER_RAISED = enum.auto()
    NOT_FINITE = enum.auto()
    SEEN_NOT_FINITE = enum.auto()
    # An end without one.
    REPORTED = enum.auto()
    EXITED = enum.auto()
    EXITED_ALIKE = enum.auto()
    EXITED_EARLY = enum.auto()
    KILLED = enum.auto()
    CRASHED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    MEMORY_KILL = enum.auto()
    SILENT = enum.auto()
    SIGNAL_UNKNOWN = enum.auto()
    NEVER_WROTE = enum.auto()
    LEFT_THE_GROUP = enum.auto()
    MISSED = enum.auto()
    ACTOR_DIED = enum.auto()
    # A node's own lines.
    NODE_LOST = enum.auto()
    NODE_ABSENT = enum.auto()
    NODE_STOPPED = enum.auto()
    LOG_CUT = enum.auto()
    LOG_MISSING = enum.auto()
    FIRST_RANKS_ENDED = enum.auto()
    # Secondary errors.
    TIMED_OUT = enum.auto()
    LOST_PEER = enum.auto()
    SIGNALLED = enum.auto()
    WATCHDOG_ABORT = enum.auto()
    NETWORK = enum.auto()
    NEVER_MET = enum.auto()
    # Collectives.
    DID_NOT_ARRIVE = enum.auto()
    DID_NOT_TIME_OUT = enum.auto()
    NOT_ENQUEUED = enum.auto()
    NOT_FINISHED = enum.auto()
    NOT_STARTED = enum.auto()
    NEVER_ENTERED = enum.auto()
    NEVER_ANSWERED = enum.auto()
    NOBODY_ANSWERED = enum.auto()
    NOT_PROFILED = enum.auto()
    OTHER_CALL = enum.auto()
    OTHER_PLACE = enum.auto()
    CALLS_DIFFER = enum.auto()
    ALL_ENTERED = enum.auto()
    ALL_WAITED = enum.auto()
    NOT_HEARD_OF = enum.auto()
    # The monitor's reports.
    HUNG = enum.auto()
    BUSY = enum.auto()
    NO_BEAT = enum.auto()
    NO_REPORT = enum.auto()
    WAITED = enum.auto()
    ALL_WAIT = enum.auto()
    COUNTS_LEVEL = enum.auto()
    NOBODY_MISSING = enum.auto()
    # From outside.
    STOPPED = enum.auto()
    SIGTERM = enum.auto()
    # No answer.
    NO_CAUSE = enum.auto()
    NO_END = enum.auto()
    NO_END_YET = enum.auto()
    FILES_MISSING = enum.auto()
    RUNNING = enum.auto()
    STATUS_HIDDEN = enum.auto()
    ALL_ENDED = enum.auto()
    DRIVER_ENDED = enum.auto()
    NO_DRIVER = enum.auto()


@dataclass
class Finding:
    reason: Reason
    ranks: list[int] = field(default_factory=list)
    proof: list[Proof] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # `others` are ranks too.
    role: str | None = None  # That of its ranks, on Ray.


def finding(reason: Reason, ranks: Iterable[Rank] = (), proof: Iterable[Proof | None] = (), **details: Any) -> Finding:
    """Without `proof`, it takes the lines that show how the first few of those ranks ended."""
    ranks = list(ranks)
    proofs = list(filter(None, proof)) or [own for rank in ranks[:3] if (own := rank.proof)]
    roles = {rank.role for rank in ranks if rank.state.is_ray_worker} - {"default"}
    return Finding(reason, numbers_of(ranks), proofs, details, roles.pop() if len(roles) == 1 else None)


def numbers_of(ranks: Iterable[Rank]) -> list[int]:
    return sorted(rank.number for rank in ranks if rank.number is not None)


@dataclass
class Verdict:
    verdict: Literal["ok", "error", "all_failed", "vanished", "stalled", "stopped", "unknown"]
    findings: list[Finding]  # The first is the one that decided.
    culprits: list[Rank] = field(default_factory=list)
    error: Error | None = None
    cause: Cause | None = None
    hint: Hint | None = None
    users_sign: Sign | None = None  # The one that gave the cause.
    failed_nodes: list[str] = field(default_factory=list)  # Those at fault, where no rank on them is known to be.
    victims: list[Rank] = field(default_factory=list)
    silent: list[Rank] = field(default_factory=list)  # No end, no error and no sign of SIGTERM.
    failed: bool = True  # An `unknown` launch may be running or may be broken.
