"""The little that is kept of a launch once it has been judged, so that later ones can be compared with it."""

import math
from typing import NamedTuple

from rankfilter.frames import place_in
from rankfilter.read.progress import source_of_step, step_of
from rankfilter.read.record import Record, seconds
from rankfilter.read.values import exact_epoch_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.setups import command_of
from rankfilter.read.why.verdict import Verdict
from rankfilter.signs.numbers import masked
from rankfilter.signs.sign import ENDS, Cause, Hint

FROM_OUTSIDE = (Cause.PREEMPTED, Cause.CANCELLED, Cause.NODE_FAILURE)
_OF_THE_MACHINE = (Hint.GPU_MAY_RECOVER, Hint.FILE_SYSTEM, Hint.STUCK_IN_CUDA, Hint.ADAPTER, Hint.NO_BEAT)
_MAY_BE_THE_MACHINES = (Cause.CRASH, Cause.TIMEOUT, Cause.NETWORK)


class Step(NamedTuple):
    number: int
    epoch: float | None
    time: float

    def is_after(self, other: "Step | None") -> bool:
        """Steps may begin again with each epoch."""
        if other is None:
            return True
        if self.epoch is None or other.epoch is None:
            return self.number > other.number
        return (self.epoch, self.number) > (other.epoch, other.number)


class Failure(NamedTuple):
    kind: tuple[object, ...]  # Equal for the same cause and message, on whatever rank.
    places: frozenset[str]  # Where those were that had the error, or that were late.
    victims_places: frozenset[str]

    def is_like(self, other: "Failure | None") -> bool:
        """A rerun overwrites the beats, so that often only the victims' tracebacks still show where it was."""
        if other is None or self.kind != other.kind:
            return False
        for own, theirs in ((self.places, other.places), (self.victims_places, other.victims_places)):
            if own and theirs:
                return not own.isdisjoint(theirs)
        return True


class Outcome(NamedTuple):
    number: int
    place: str  # The folder that it was found through.
    run_id: str | None
    command: tuple[str, ...]
    started: float  # In seconds since 1970; 0 if unknown.
    ended: float  # Or while it runs, the time of its last record.
    first: Step | None
    last: Step | None
    reached: Step | None  # The last of its culprits, if those log steps.
    is_ok: bool
    has_failed: bool
    cause: Cause | None
    failure: Failure | None  # None if it has no known cause of its own.
    suspects: frozenset[str]  # The blamed nodes, if the fault may be theirs.
    is_the_machines: bool  # The message itself points to the machine.

    def is_beyond(self, other: "Outcome") -> bool:
        return self.reached is not None and self.reached.is_after(other.reached)

    def is_rerun_of(self, earlier: "Outcome") -> bool:
        """With other arguments it is another point of a sweep, unless it goes on from a later step."""
        is_here = self.place == earlier.place or (self.run_id is not None and self.run_id == earlier.run_id)
        comes_after = not self.started or self.started >= (earlier.last.time if earlier.last else earlier.started)
        has_resumed = bool(self.first and earlier.first and self.first.is_after(earlier.first))
        is_the_same = self.command == earlier.command or not (self.command and earlier.command)
        return is_here and comes_after and (is_the_same or (has_resumed and self.command[0] == earlier.command[0]))


def outcome_of(job: Job, verdict: Verdict, place: str) -> Outcome:
    last = _last_step(job.everyone)
    can_be_compared = verdict.hint is Hint.NOT_KNOWN or verdict.cause not in (None, *FROM_OUTSIDE)
    return Outcome(
        number=job.launch.number,
        place=place,
        run_id=job.launch.run_id,
        command=command_of(job),
        started=seconds(job.launch.start),
        ended=_end_of(job),
        first=_first_step(job) or last,
        last=last,
        reached=_last_step(verdict.culprits) or last,
        is_ok=verdict.verdict == "ok",
        has_failed=verdict.failed,
        cause=verdict.cause,
        failure=_failure_of(job, verdict) if verdict.failed and can_be_compared else None,
        suspects=_suspect_nodes(job, verdict),
        is_the_machines=_is_the_machines(verdict),
    )


def _end_of(job: Job) -> float:
    """The time of its last record, of a stalled rank's last beat, or of a report of its end."""
    beats = [rank.state.beat.modified for rank in job.ranks if rank.is_stalled and rank.state.beat]
    # A report's time may be in another zone, but it can't be later than the last write to a file.
    written = max((process.source.modified for process in job.launch.processes()), default=0.0)
    reports = [min(seconds(report.time), written) for report in job.reports(*ENDS)]
    return max([job.launch.last, *beats, *reports])


def _is_the_machines(verdict: Verdict) -> bool:
    return verdict.cause in (Cause.GPU_FAULT, Cause.NODE_FAILURE) or verdict.hint in _OF_THE_MACHINE


def _suspect_nodes(job: Job, verdict: Verdict) -> frozenset[str]:
    cause, blamed = verdict.cause, {rank.host for rank in verdict.culprits}
    may_be_the_machines = cause in _MAY_BE_THE_MACHINES or (cause is None and verdict.verdict == "vanished")
    # On a job's only node, every failure is on that node.
    has_other_nodes = any(rank.host is not None and rank.host not in blamed for rank in job.ranks)
    if _is_the_machines(verdict) or (may_be_the_machines and has_other_nodes):
        return frozenset(filter(None, (*verdict.failed_nodes, *blamed)))
    return frozenset()


def _first_step(job: Job) -> Step | None:
    """From the surest source that the last steps have, so that the two can be compared."""
    sources = {source_of_step(line) for rank in job.everyone for _, line in rank.steps}
    source = next((own for own in ("field", "text") if own in sources), "guess")
    firsts = filter(None, (process.first_steps.get(source) for process in job.launch.processes()))
    return min(map(_step_in, firsts), key=_order, default=None)


def _step_in(line: Record) -> Step:
    return Step(step_of(line) or 0, exact_epoch_of(line), seconds(line.time))


def _order(step: Step) -> tuple[float, ...]:
    return -math.inf if step.epoch is None else step.epoch, step.number, step.time


def _last_step(ranks: list[Rank]) -> Step | None:
    """Only where all give an epoch does that count."""
    steps = [_step_in(line) for rank in ranks for _, line in rank.steps[-1:]]
    has_epochs = all(step.epoch is not None for step in steps)
    return max(steps, key=_order if has_epochs else lambda step: (step.number, step.time), default=None)


def _failure_of(job: Job, verdict: Verdict) -> Failure:
    if verdict.cause is Cause.TIME_LIMIT:  # It ends a job wherever that happens to be.
        return Failure((verdict.cause,), frozenset(), frozenset())
    error = verdict.error if verdict.error and not verdict.error.is_secondary else None
    is_known = error and error.cause not in (Cause.PROGRAM, Cause.DATA_LOADER)
    message = error and (error.sign if is_known else masked(error.headline))
    at_fault = verdict.culprits or [rank for rank in job.everyone if rank.raised]
    return Failure((verdict.cause, message), _places_of(at_fault), _places_of(verdict.victims or job.everyone))


def _places_of(ranks: list[Rank]) -> frozenset[str]:
    places = (rank.pause.place if rank.pause and rank.is_stalled else place_in(rank.frames) for rank in ranks)
    return frozenset(filter(None, places))
