"""What came after what in a launch: which errors and reports the job outlived, and which a stop brought about.

Where only a line's place in its file tells its order, this is judged from the steps that stand below it.
The limits in lines and seconds that this takes stand in `distances.py`, each behind the question that it answers.
"""

import bisect
import enum
import functools
from dataclasses import replace

from rankfilter.read.evidence.kinds import Certainty, Error, Order, Proof, Report, is_error
from rankfilter.read.evidence.state import RankState, comes_after, stands_above
from rankfilter.read.progress import is_said_at_the_end
from rankfilter.read.record import Origin, Record
from rankfilter.read.why import distances
from rankfilter.signs.numbers import masked
from rankfilter.signs.sign import BEGINNINGS, ENDS, Cause, Hint, Meaning

ABORTED, KILLED, TERMINATED = -6, -9, -15  # The status of a process that a signal ended is minus its number.
POLITE_ENDS = (-1, -2, TERMINATED, 128 + 2, 128 + 15)  # SIGHUP, SIGINT and SIGTERM, and the last two from a shell.

_STEPS_KEPT = 5  # Of each log.
_CRASHES_KEPT = 20  # So many of them are enough to tell whether a job failed again.


class _Later(enum.IntEnum):
    """How much work a file shows after some line."""

    NONE = enum.auto()
    ONE_STEP = enum.auto()  # Another rank may finish its step, or a bar be drawn once more.
    SOME_STEPS = enum.auto()  # These may be older prints, which had waited in a buffer.
    WENT_ON = enum.auto()


class Timeline:
    def __init__(self, states: list[RankState], reports: list[Report], undivided: set[str], start: str) -> None:
        """The `undivided` files also hold launches before this one, which began at `start`."""
        self._states = states
        self._errors = [error.last for state in states for error in state.errors.values()]
        self._progress = _last_steps(states)
        done = [report.record for report in reports if report.sign.meaning is Meaning.FINISHED]
        self._finished = {line.log: line for line in done if not self._is_said_whatever_happened(line, reports)}
        self._end_marks = _end_marks(states, reports)

        self._restarts = self._find_restarts(reports, undivided, start)
        reports = [report for report in reports if self._counts(report)]

        stops = distances.of_the_last_stop([report for report in reports if report.sign.meaning is Meaning.STOP])
        # One stop makes several lines. The first tells when it was, and the scheduler's tells why.
        self._first_stop = min(stops, key=lambda stop: (stop.time, stop.record.line), default=None)
        self.stop = max(stops, key=_how_telling, default=None)
        clean_ups = [report for report in reports if report.sign.meaning is Meaning.STOP_OR_CLEAN_UP]
        self._clean_ups = stops[:1] + clean_ups[:1]
        self.reports = [report for report in reports if not self._follows_the_stop(report)]

        # An uncaught exception ends a process with status 1. A launcher that gives no status may mean that too.
        self._lines_with_status_1 = {(r.record.log, r.record.line) for r in self.reports if r.status == 1}
        statuses = {report.status for report in self.reports} - {None, TERMINATED}
        has_failed = any(report.sign.meaning is Meaning.FAILED for report in reports)
        self._has_status_1 = 1 in statuses if statuses else has_failed

    def _is_said_whatever_happened(self, finished: Record, reports: list[Report]) -> bool:
        """A job's script may say that the training has finished right after its launcher has said that it failed."""
        steps = [step for step in self._progress.get(finished.log, ()) if step.line < finished.line]
        failures = (report.record for report in reports if report.sign.has_agent and report.status)
        return any(stands_above(own, finished) and not any(step.line > own.line for step in steps) for own in failures)

    def _find_restarts(
        self, reports: list[Report], undivided: set[str], start: str
    ) -> dict[tuple[str, str | None], int]:
        """By log, the last line that is over. If a job went on after a failure or a stop, it was restarted."""
        errors = [error for error in self._errors if not error.is_secondary]
        crashes = [error.record for error in errors if error.certainty is Certainty.FATAL][-_CRASHES_KEPT:]
        ends = [report for report in reports if report.sign.meaning in ENDS and report.order is Order.PLACE]
        ends.sort(key=lambda report: report.record.line)
        last_ends: dict[object, Report] = {report.record.log: report for report in ends}
        restarts = {
            end.record.log: end.record.line for end in ends if self._was_restarted_after(end, crashes, last_ends)
        }
        return restarts | {(file, None): _end_of_earlier_launches(file, errors, ends, start) for file in undivided}

    def is_current(self, line: Record | Proof, writer: Origin) -> bool:
        """Whether it comes after the last restart in its log."""
        return line.line > self._restarts.get((line.file, writer.pod), 0)

    def is_after_the_stop(self, record: Record) -> bool:
        if not (stop := self._first_stop):
            return False
        if record.log == stop.record.log:
            return record.line > stop.record.line
        return distances.is_in_the_aftermath(record, stop)

    def weighed(self, error: Error, state: RankState) -> Error | None:
        """The error, with the certainty that is left of it after what followed. None if its writer outlived it."""
        if state.is_quiet and error.certainty is not Certainty.FATAL and self._did_the_job_go_on(error.record):
            return None
        if self._is_of_the_tear_down(error):
            return None
        if error.order is Order.PLACE:
            return self._weighed_by_its_place(error, state)
        if _was_outlived(error, state) or self._did_its_peers_work_on(error, state):
            return None
        return error

    def _weighed_by_its_place(self, error: Error, state: RankState) -> Error | None:
        record, is_fatal = error.record, error.certainty is Certainty.FATAL
        if not (self.is_current(record, record.origin) and self._is_near_an_end(error, state)):
            return None
        if state.rank is None and not error.is_secondary and self._was_another_programs(error):
            return None
        steps = state.progress if state.rank is not None else self._progress.get(record.log, [])
        later = self._later(record, steps)
        if (is_fatal and self._was_reported_at_once(record)) or self._did_the_work_stop(error, state, later):
            return error
        if error.certainty is Certainty.LOGGED or later is _Later.WENT_ON:
            return None
        if self._has_status_1 and (is_fatal or later is _Later.ONE_STEP):
            return replace(error, certainty=Certainty.PRINTED)
        return error if is_fatal and self._were_all_buffered(steps, record) else None

    def _was_another_programs(self, error: Error) -> bool:
        """A script runs several, and goes on if one fails. Then much output follows, and nobody reports a failure."""
        record = error.record
        if any(stands_above(record, line) for line in self._signs_of_failure):
            return False
        end = self._next_end(record)
        after = [line for line in self._ordinary_lines if stands_above(record, line) and line.line < end]
        if distances.may_be_a_scripts_last_lines(after):
            return False
        # Prints that had waited in a buffer come last, have no level, and are few.
        last = max(after, key=lambda line: line.line)
        is_followed = end < self._end_marks[record.log][-1] or any(stands_above(last, own) for own in self._crashes)
        return is_followed or bool(last.level) or distances.is_beyond_a_tracebacks_reach(last, record)

    @functools.cached_property
    def _ordinary_lines(self) -> list[Record]:
        return [line for state in self._states for line in state.ordinary]

    @functools.cached_property
    def _crashes(self) -> list[Record]:
        return [error.record for error in self._errors if error.certainty is Certainty.FATAL]

    @functools.cached_property
    def _signs_of_failure(self) -> list[Record]:
        of_victims = [error.record for error in self._errors if error.meaning in (Meaning.TIMED_OUT, Meaning.LOST_PEER)]
        failures = (Meaning.EXIT, Meaning.FAILED, Meaning.TOLD_TO_END)
        return [*of_victims, *(report.record for report in self.reports if report.sign.meaning in failures)]

    def shows_work_after(self, record: Record) -> bool:
        """Whether any writer did a step after it or said that its work was done, or may have."""
        if any(log != record.log or line.line > record.line for log, line in self._finished.items()):
            return True
        for log, steps in self._progress.items():
            can_be_compared = log == record.log or (record.time and steps[-1].time)
            if comes_after(steps[-1], record) or not can_be_compared:
                return True
        return False

    def _is_of_the_tear_down(self, error: Error) -> bool:
        """A job that has finished may kill its DataLoader's workers, which the rank then reports."""
        finished = self._finished.get(error.record.log)
        if not finished or error.hint is not Hint.WORKER_KILLED or self._has_status_1:
            return False
        return not any(comes_after(step, finished) for step in self._progress.get(finished.log, ()))

    def _did_the_job_go_on(self, record: Record) -> bool:
        """A console has no steps of a quiet rank, so those of the shown ranks stand for them."""
        return any(self._later(record, steps) > _Later.ONE_STEP for steps in self._progress.values())

    def _did_its_peers_work_on(self, error: Error, state: RankState) -> bool:
        """Often only rank 0 logs the steps. They count for another rank too, for as long as that was still there."""
        if error.certainty is Certainty.FATAL or error.is_secondary or not error.record.time:
            return False
        signs_of_life = [own.record.time for own in (state.end, state.last_stall) if own]
        last_seen = max([*signs_of_life, state.beat.time if state.beat else ""])
        since = distances.end_of_the_steps_under_way(error.record)
        return any(sum(since < step.time < last_seen for step in steps) > 1 for steps in self._progress.values())

    def _is_near_an_end(self, error: Error, state: RankState) -> bool:
        """A rank's crash and a secondary error are signs of an end themselves."""
        if error.is_secondary or (state.rank is not None and error.certainty is Certainty.FATAL):
            return True
        return distances.may_explain_the_end(error, self._next_end(error.record))

    def _was_reported_at_once(self, record: Record) -> bool:
        """Then its process ended there, even if other ranks went on."""
        end = self._next_end(record)
        return (record.log, end) in self._lines_with_status_1 and distances.follows_at_once(end, record)

    def _did_the_work_stop(self, error: Error, state: RankState, later: _Later) -> bool:
        """The surer an error is, the more steps may stand below it."""
        if error.certainty is Certainty.LOGGED:
            return later is _Later.NONE and (error.is_secondary or not self._said_more(error.record, state))
        if error.record.level == "CRITICAL":  # It came through torch's hook for uncaught exceptions.
            return later <= _Later.SOME_STEPS
        return later <= (_Later.ONE_STEP if error.certainty is Certainty.FATAL else _Later.NONE)

    def _were_all_buffered(self, steps: list[Record], crash: Record) -> bool:
        """Stdout may have been held back from its first line on, to come out only as the process ended."""
        is_the_last_end = self._next_end(crash) == self._end_marks.get(crash.log, [0])[-1]
        return is_the_last_end and not any(step.line < crash.line or step.level for step in steps)

    def _later(self, record: Record, steps: list[Record]) -> _Later:
        finished = self._finished.get(record.log)
        if finished and finished.line > record.line:
            return _Later.WENT_ON
        after = [step for step in steps if comes_after(step, record)]
        if len(after) < 2:
            return _Later.ONE_STEP if after else _Later.NONE
        return _Later.WENT_ON if distances.show_work_after_an_error(after, record) else _Later.SOME_STEPS

    def _was_restarted_after(self, report: Report, crashes: list[Record], last_ends: dict[object, Report]) -> bool:
        """Whether the job went on after this report of its end."""
        record = report.record
        steps = [step for step in self._progress.get(record.log, ()) if step.line > record.line]
        later_crashes = [crash for crash in crashes if stands_above(record, crash)]
        if len(steps) < 2:
            return _failed_again_when_requeued(report, later_crashes, last_ends[record.log])
        if report.sign.hint is Hint.WORKER_DIED and distances.are_more_than_a_clean_up(steps):
            return True  # Ray passes steps on at once, so these have not waited in a buffer.
        finished = self._finished.get(record.log)
        if finished and finished.line > steps[0].line:
            return True
        has_crashed_again = any(crash.line > steps[-1].line for crash in later_crashes)
        return has_crashed_again or distances.shows_work_after_a_report(steps[-1], report)

    def _counts(self, report: Report) -> bool:
        """A script may end its helper processes when the training has finished."""
        finished = self._finished.get(report.record.log)
        may_be_a_helpers = report.sign.is_any_programs or report.sign.meaning is Meaning.STOP_OR_CLEAN_UP
        if finished and may_be_a_helpers and finished.line < report.record.line:
            return False
        return report.sign.meaning in BEGINNINGS or self.is_current(report.record, report.record.origin)

    def _follows_the_stop(self, report: Report) -> bool:
        if report.sign.meaning not in (Meaning.EXIT, Meaning.FAILED):
            return False
        # Whatever the reason for a clean-up, it ends workers with these signals.
        is_cleaned_up = report.status in (KILLED, *POLITE_ENDS) and any(
            comes_after(report.record, clean_up.record) for clean_up in self._clean_ups
        )
        return is_cleaned_up or self.is_after_the_stop(report.record)

    def _next_end(self, record: Record) -> int:
        """The number of the first line from this one on that tells of an end."""
        marks = self._end_marks.get(record.log) or [record.line]
        return marks[min(bisect.bisect_left(marks, record.line), len(marks) - 1)]

    def _said_more(self, record: Record, state: RankState) -> bool:
        """Whether its writer logged an INFO line between this one and the next end."""
        reach = self._next_end(record) - record.line
        return any(own.level == "INFO" and stands_above(record, own, within=reach) for own in state.lines)


def _last_steps(states: list[RankState]) -> dict[object, list[Record]]:
    """By log, the last few lines that show progress."""
    steps: dict[object, list[Record]] = {}
    for step in sorted((step for state in states for step in state.progress), key=lambda step: step.line):
        steps.setdefault(step.log, []).append(step)
    return {log: own[-_STEPS_KEPT:] for log, own in steps.items()}


def _failed_again_when_requeued(report: Report, later_crashes: list[Record], last_end: Report) -> bool:
    """Slurm puts a job that it has requeued into the same file, and that job may fail before it logs a step."""
    if last_end.status != 1 or not any(crash.line < last_end.record.line for crash in later_crashes):
        return False
    if report.sign.cause in (Cause.PREEMPTED, Cause.NODE_FAILURE):
        return True
    return report.sign.meaning is Meaning.STOP and distances.is_after_the_aftermath(last_end, report)


def _was_outlived(error: Error, state: RankState) -> bool:
    """By the times that its writer stamped. A print with a later stamp may still be older than the error."""
    if state.end and error.certainty > Certainty.LOGGED and not state.is_ray_worker:
        return True  # The end note says how it ended.
    later = [said for said in state.said if said.order is Order.TIME and said.record.time > error.record.time]
    may_be_survived = error.certainty is Certainty.LOGGED or error.order is Order.RELAYED or state.is_ray_worker
    went_on = any(step.order is not Order.PLACE and step.record.time > error.record.time for step in state.worked)
    return distances.are_more_than_a_clean_up(later) or (may_be_survived and went_on) or _printed_on(error, state)


def _printed_on(error: Error, state: RankState) -> bool:
    """Whether a line that only looks like an error was followed by other prints, well after any that explain it."""
    if error.order is not Order.RELAYED or error.certainty is not Certainty.LOGGED:
        return False
    lines = (line for line in state.lines if not (line.bar or is_error(line) or is_said_at_the_end(line)))
    late = [line for line in lines if distances.is_too_late_for_last_words(line, error.record)]
    return distances.are_more_than_a_clean_up(late)


def _end_of_earlier_launches(file: str, errors: list[Error], ends: list[Report], start: str) -> int:
    """Of such a file's errors only the last can be this launch's, and only if a report says that it failed."""
    own = sorted((e for e in errors if e.record.file == file), key=lambda error: (error.certainty, error.record.line))
    if own and any(end.status != 0 and (end.record.file != file or end.time > start) for end in ends):
        last = own[-1]
        own = [e for e in own if e.record.line < last.record.line and masked(e.headline) != masked(last.headline)]
    earlier_ends = [end for end in ends if end.record.file == file and (not end.time or end.time < start)]
    return max([0, *(error.record.line for error in own), *(end.record.line for end in earlier_ends)])


def _how_telling(stop: Report) -> tuple[object, ...]:
    """The user's own sign tells the most, then a line that names a node, and then one that gives a reason."""
    return (
        stop.sign.is_users,
        bool(stop.worker.node),
        stop.sign.cause is not Cause.CANCELLED,
        not stop.sign.hint,
        stop.time,
    )


def _end_marks(states: list[RankState], reports: list[Report]) -> dict[object, list[int]]:
    """By log, the lines that tell of an end: a launcher's reports, secondary errors, and last the end of the file."""
    records = [report.record for report in reports if report.sign.meaning not in (*BEGINNINGS, Meaning.FINISHED)]
    records += [error.first.record for state in states for error in state.errors.values() if error.first.is_secondary]
    everything = sorted([*records, *(r for state in states for r in state.lines)], key=lambda record: record.line)
    last_lines = {record.log: record.line for record in everything}
    marks: dict[object, set[int]] = {log: {line + 1} for log, line in last_lines.items()}
    for record in records:
        marks[record.log].add(record.line)
    return {log: sorted(own) for log, own in marks.items()}
