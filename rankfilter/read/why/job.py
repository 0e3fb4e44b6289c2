"""One launch as the rules see it. It holds only the evidence that still stands at the launch's end."""

import copy
import functools
import re
from dataclasses import dataclass, replace

from rankfilter.frames import Collective, Frame, collective_in, frames_in, is_reporting
from rankfilter.read.evidence.errors import exception_of
from rankfilter.read.evidence.from_beats import beats_of_children
from rankfilter.read.evidence.kinds import Beat, Certainty, Error, Proof, Report, proof_of
from rankfilter.read.evidence.state import RankState, Repeated, comes_after
from rankfilter.read.launches.launch import Launch
from rankfilter.read.progress import step_in_fields, step_of
from rankfilter.read.record import Record
from rankfilter.read.why.nodes import Node
from rankfilter.read.why.timeline import POLITE_ENDS, Timeline
from rankfilter.signs.sign import Meaning


@dataclass(eq=False)
class Rank:
    """How one rank ended, or a writer that is no rank."""

    state: RankState
    errors: list[Repeated]  # Those that it didn't outlive, and that no stop from outside brought about.

    @property
    def exit(self) -> Report | None:
        return self.state.exit

    @property
    def number(self) -> int | None:
        return self.state.rank

    @property
    def status(self) -> int | None:
        """By its own end note, or else as its launcher saw it."""
        end = self.state.end
        if end and end.status and not self.state.is_ray_worker:
            return end.status
        return self.exit.status if self.exit else None

    @property
    def has_ended_well(self) -> bool:
        """It noted its end, and neither that note nor its launcher tells of a failure."""
        return self.state.end is not None and not (self.state.end.error or self.status)

    @property
    def crash(self) -> str | None:
        return self.state.stack.crash if self.state.stack else None

    @property
    def had_foreign_abort(self) -> bool:
        """Whether it was aborted from a thread that Python doesn't know."""
        return bool(self.crash == "Aborted" and self.state.stack and self.state.stack.is_foreign)

    @property
    def was_ended_by_others(self) -> bool:
        """Whether it was told to end, and is gone without an end note."""
        return self.was_told_to_end and not (self.state.end or self.state.is_alive)

    @property
    def secondary_meaning(self) -> Meaning | None:
        return self.secondary_error.meaning if self.secondary_error else None

    @property
    def timed_out(self) -> bool:
        return self.secondary_meaning is Meaning.TIMED_OUT

    @property
    def lost_a_peer(self) -> bool:
        return self.secondary_meaning is Meaning.LOST_PEER

    @property
    def is_a_victim(self) -> bool:
        return self.timed_out or self.lost_a_peer

    @property
    def has_a_failing_status(self) -> bool:
        """One that it chose itself, and not a signal's."""
        return (self.status or 0) > 0

    @property
    def got_sigterm(self) -> bool:
        """As the stack shows that releases up to 0.2 wrote at that signal."""
        return bool(self.state.stack and self.state.stack.text and not (self.crash or self.state.is_ray_worker))

    @property
    def was_told_to_end(self) -> bool:
        """It is then a victim, however it ends; unless it had noted its own end before the signal came."""
        if self.got_sigterm or self.status in POLITE_ENDS:
            return True
        return bool(self.state.told_to_end) and not (self.state.end and self.state.end.status)

    @functools.cached_property
    def raised(self) -> Error | None:
        """Its own exception, which is not a secondary one. Of several, the surest and then the first."""
        own = [error.first for error in self.own_errors if error.first.certainty > Certainty.LOGGED]
        return max(own, key=lambda error: error.certainty, default=None)

    @property
    def own_errors(self) -> list[Repeated]:
        """Once a collective has timed out, its result is garbage. So an unknown error after that follows from it."""
        timeouts = [error.first.record for error in self.errors if error.first.meaning is Meaning.TIMED_OUT]
        own = [error for error in self.errors if not error.first.is_secondary]
        if self.number is None:  # Several ranks write these lines.
            return own
        return [e for e in own if e.first.sign or not any(comes_after(e.first.record, line) for line in timeouts)]

    @functools.cached_property
    def secondary_error(self) -> Error | None:
        """A timeout tells more than the lost connection that follows it."""
        errors = [error.first for error in self.errors if error.first.is_secondary]
        return max(errors, key=lambda error: (error.meaning is Meaning.TIMED_OUT, bool(error.trace)), default=None)

    @functools.cached_property
    def last_error(self) -> Error | None:
        """An error of its own among its last words, even if it was only logged."""
        own = [error.last for error in self.errors if not error.last.is_secondary]
        return max(reversed(own), key=lambda error: (error.certainty, error.sign is not None), default=None)

    @functools.cached_property
    def frames(self) -> list[Frame]:
        """Where it was at the end, outermost first."""
        error = self.raised or self.secondary_error
        if error and (frames := frames_in(error.trace.rpartition("Traceback (most")[2])):
            return frames
        if self.state.stack and (frames := self.state.stack.frames):
            return frames
        return self.saved_frames

    @property
    def saved_frames(self) -> list[Frame]:
        """Where its monitor saw it pause, unless it has made progress since."""
        beat = self.state.beat
        return beat.frames if beat and beat is self.pause and not beat.is_active else []

    @functools.cached_property
    def pause(self) -> Beat | None:
        """The latest word of its monitor. A stall that it reported counts even if its clean-up has moved it since."""
        beat, stall, progress = self.state.beat, self.state.stall, self.state.progress[-1:]
        if stall and not any(comes_after(line, stall.record) for line in progress):
            return beat if beat and beat.state == "stalled" else stall.beat
        is_over = beat and beat.state != "working" and any(line.time > beat.time for line in progress)
        return None if is_over or self.has_ended_well else beat

    @property
    def is_stalled(self) -> bool:
        return self.pause is not None and self.pause.state == "stalled"

    @functools.cached_property
    def children(self) -> list[Beat]:
        """Its child processes that pause at work, such as a DataLoader's worker."""
        return beats_of_children(self.state.start, self.state.beat) if self.state.start else []

    @functools.cached_property
    def collective(self) -> Collective | None:
        return collective_in(self.frames)

    @property
    def was_raising(self) -> bool:
        """SIGTERM came while it was reporting an exception, which is lost. So its stack doesn't say where it was."""
        return self.got_sigterm and not self.errors and any(map(is_reporting, self.frames))

    @property
    def role(self) -> str:
        return self.state.origin.role or "default"

    @functools.cached_property
    def steps(self) -> list[tuple[int, Record]]:
        """Its last few lines that have a step. If some have it as a field, the others' texts don't count."""
        found = [(step, line) for line in self.state.progress if (step := step_of(line)) is not None]
        return [(step, line) for step, line in found if step_in_fields(line) is not None] or found

    @property
    def step(self) -> int | None:
        return self.steps[-1][0] if self.steps else None

    @property
    def node(self) -> str | None:
        """On Kubernetes that is its pod, whose name is the one that kubectl knows."""
        return self.state.origin.pod_name or self.state.origin.node

    @property
    def host(self) -> str | None:
        """Its node, unless that is only the label of a task or a process."""
        node = self.node
        return None if node is None or re.search(r"[/ ]|^raylet", node) else node

    def ordinary_lines_after(self, record: Record) -> list[Record]:
        """Among its last few."""
        return [said.record for said in self.state.said if said.is_ordinary and comes_after(said.record, record)]

    @property
    def last_line(self) -> Record | None:
        return self.state.lines[-1] if self.state.lines else self.state.start

    @property
    def proof(self) -> Proof | None:
        """The line that best shows how it ended."""
        if error := self.raised or self.secondary_error:
            return error.proof
        if self.state.stack and self.state.stack.proof:
            return self.state.stack.proof
        if self.state.end:
            return proof_of(self.state.end.record)
        if report := self.exit or self.state.told_to_end:
            return report.proof
        return proof_of(self.last_line) if self.last_line else None


class Job:
    def __init__(
        self,
        launch: Launch,
        ranks: list[RankState],
        others: list[RankState],
        timeline: Timeline,
        reports: list[Report],
        size: int | None,
        least_size: int,
        nodes: list[Node],
    ) -> None:
        """`others` are the writers of no known rank.

        `size` is the job's if the logs give it, and `least_size` is the smallest that fits the ranks which they name.
        """
        self.launch, self.size, self.least_size = launch, size, least_size
        self.nodes = nodes  # Only on a console, and only if they have said which ranks they hold.
        self.stop, self._timeline, self._reports = timeline.stop, timeline, reports
        # Only with rank files is silence evidence: on a filtered console, a healthy quiet rank says nothing.
        self.has_rank_files = any(state.start for state in ranks)
        ends = self.reports(Meaning.EXIT, Meaning.FAILED, Meaning.TOLD_TO_END, Meaning.OUT_OF_MEMORY)
        self.launcher_failed = any(report.status != 0 for report in ends)
        self.ranks, self.others = list(map(self._rank, ranks)), list(map(self._rank, others))
        self.everyone = [*self.ranks, *self.others]
        # Those whose end notes tell whether the launch has ended.
        self.noted = self.ranks if self.has_rank_files else [other for other in self.others if other.state.start]
        self.roles: list[Job] = []  # On Ray, each role by itself.
        self.driver: Rank | None = None

    def joined(self, launch: Launch, roles: "list[Job]", lives: list[RankState], driver: RankState | None) -> "Job":
        """The whole of a Ray job. This is its first role, which has the launchers' reports."""
        whole = copy.copy(self)
        whole.launch, whole.roles, whole.size = launch, roles, launch.world_size
        whole.ranks = [rank for role in roles or [self] for rank in role.ranks]
        whole.others = [*map(self._rank, lives), *self.others]
        whole.everyone = [*whole.ranks, *whole.others]
        whole.driver = next((other for other in whole.others if other.state is driver), None)
        whole.noted, whole.has_rank_files = [whole.driver] if whole.driver else [], False
        return whole

    def without_workers(self) -> "Job":
        """A Ray job in which no worker is at fault. It is then judged as its driver alone would be."""
        rest = copy.copy(self)
        rest.ranks, rest.least_size = [], 1
        rest.others = rest.everyone = [other for other in self.others if not other.state.is_ray_worker]
        return rest

    def reports(self, *meanings: Meaning) -> list[Report]:
        return [report for report in self._reports if report.sign.meaning in meanings]

    def works_after(self, record: Record) -> bool:
        return self._timeline.shows_work_after(record)

    def has_survived(self, error: Error) -> bool:
        """Whether work followed this error, or one that was raised at the same line at an earlier time."""
        place = frames_in(error.trace)[-1:]
        errors = [own.first for writer in self.everyone for own in writer.state.errors.values()]
        earlier = [own for own in errors if place and frames_in(own.trace)[-1:] == place]
        return any(self.works_after(own.record) for own in (error, *earlier))

    def _rank(self, state: RankState) -> Rank:
        timeline, errors = self._timeline, []
        for error in state.errors.values():
            if not timeline.is_after_the_stop(error.first.record) and (last := timeline.weighed(error.last, state)):
                errors.append(Repeated(replace(error.first, certainty=last.certainty), last, error.count))
        if state.end and (final := state.end.error) and not timeline.is_after_the_stop(final.record):
            if final.certainty is Certainty.FATAL:
                errors.clear()  # The end note says what ended it, so it outlived the rest.
            recorded = _as_recorded(final, state)
            errors.append(Repeated(recorded, recorded))
        return Rank(state, errors)


def _as_recorded(final: Error, state: RankState) -> Error:
    """The error in an end note. The record of the same exception has its traceback, and the time when it was raised."""
    text = final.text.strip().removesuffix(":")
    recorded = [error.last for error in state.errors.values() if exception_of(error.last.record) == text]
    best = recorded[-1] if recorded else final
    return replace(best, certainty=final.certainty) if best.certainty is Certainty.LOGGED else best
