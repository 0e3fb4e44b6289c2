"""What came after what in a launch: which errors and reports the job outlived, and which a stop brought about.

Plain text has no end notes, so there this must be judged from the steps that were logged later.
"""

import bisect
import enum
from dataclasses import replace

from rankfilter.read.record import Record, seconds
from rankfilter.read.why.evidence import Certainty, Error, Proof, Report
from rankfilter.read.why.sign import BEGINNINGS, ENDS, Cause, Meaning
from rankfilter.read.why.state import RankState, comes_after

ABORTED, KILLED, TERMINATED = -6, -9, -15
POLITE_ENDS = (-1, -2, TERMINATED, 128 + 2, 128 + 15)

_CLEAN_UP_LINES = 3  # After an exception that is on its way up, a rank says a few things at most.
_BUFFERED_LINES = 500  # As many prints as may come out of the ranks' buffers when they end.
_AT_ONCE = 5  # Lines.
_CRASHES = 20  # So many of them are enough to tell whether a job failed again.
_GRACE = 120.0  # Seconds for which a job that has failed, or was told to end, may still log steps.
_AFTERMATH = 600.0  # Seconds after a stop in which errors in other files are taken to follow from it.
# How many lines may stand between an error in plain text and the next sign of the launch's end.
_REACH = {Certainty.LOGGED: 50, Certainty.PRINTED: 200, Certainty.FATAL: 2_000}


class _Later(enum.IntEnum):
    """How much work a file shows after some line."""

    NONE = enum.auto()
    ONE_STEP = enum.auto()  # Another rank may finish its step, or a bar be drawn once more.
    SOME_STEPS = enum.auto()  # These may be older prints, which had waited in a buffer.
    WENT_ON = enum.auto()


class Timeline:
    def __init__(self, states: list[RankState], reports: list[Report]) -> None:
        self._progress: dict[str, list[Record]] = {}  # By file, the last few lines that show progress.
        for record in sorted((r for state in states for r in state.progress), key=lambda record: record.line):
            self._progress[record.file] = [*self._progress.get(record.file, [])[-4:], record]
        self._finished = {r.record.file: r.record for r in reports if r.sign.meaning is Meaning.FINISHED}
        self._end_marks = _end_marks(states, reports)

        # If a job went on after a failure or a stop, it was restarted, and all that came before is over.
        errors = [error.last for state in states for error in state.errors.values() if not error.last.is_secondary]
        crashes = [error.record for error in errors if error.certainty is Certainty.FATAL][-_CRASHES:]
        ends = [report for report in reports if report.sign.meaning in ENDS and report.record.origin.text]
        ends.sort(key=lambda report: report.record.line)
        last_ends = {report.record.file: report for report in ends}
        self._restarts = {end.record.file: end.record.line for end in ends if self._is_over(end, crashes, last_ends)}
        reports = [report for report in reports if self._counts(report)]

        stops = _last_stop([report for report in reports if report.sign.meaning is Meaning.STOP])
        # One stop makes several lines. The first tells when it was, and the scheduler's tells why.
        self._first_stop = min(stops, key=lambda stop: (stop.time, stop.record.line), default=None)
        self.stop = max(stops, key=lambda stop: (bool(stop.worker.node), not stop.sign.hint, stop.time), default=None)
        self._clean_ups = [*stops[:1], *[r for r in reports if r.sign.meaning is Meaning.STOP_OR_CLEAN_UP][:1]]
        self.reports = [report for report in reports if not self._follows_the_stop(report)]
        self._failures = {(r.record.file, r.record.line) for r in self.reports if r.status == 1}
        statuses = {report.status for report in self.reports} - {None, TERMINATED}
        self._has_status_1 = 1 in statuses or (not statuses and any(r.sign.meaning is Meaning.FAILED for r in reports))

    def is_current(self, record: Record | Proof) -> bool:
        """Whether it comes after the last restart in its file."""
        return record.line > self._restarts.get(record.file, 0)

    def is_after_the_stop(self, record: Record) -> bool:
        if not (stop := self._first_stop):
            return False
        if record.file == stop.record.file:
            return record.line > stop.record.line
        return bool(record.time and stop.time) and 0 < seconds(record.time) - seconds(stop.time) < _AFTERMATH

    def weighed(self, error: Error, state: RankState) -> Error | None:
        """The error, with the certainty that is left of it after what followed. None if its writer outlived it."""
        record = error.record
        if not record.origin.text:
            return error if _is_last_in_json(error, state) else None
        if not self.is_current(record):
            return None
        is_a_ranks_crash = state.rank is not None and error.certainty is Certainty.FATAL
        end = self._next_end(record)
        if end - record.line > _REACH[error.certainty] and not (error.is_secondary or is_a_ranks_crash):
            return None
        if error.certainty is Certainty.FATAL and (record.file, end) in self._failures and end - record.line < _AT_ONCE:
            return error  # Its process ended there, even if other ranks went on.
        steps = state.progress if state.rank is not None else self._progress.get(record.file, [])
        later = self._later(record, steps)
        if error.certainty is Certainty.LOGGED:
            return None if later > _Later.NONE or (self._said_more(record, state) and not error.is_secondary) else error
        if later is _Later.NONE or (later is _Later.ONE_STEP and error.certainty is Certainty.FATAL):
            return error
        if later is _Later.WENT_ON:
            return None
        if record.level == "CRITICAL":  # It came through torch's hook for uncaught exceptions.
            return error
        # Status 1 is that of an uncaught exception. And stdout may have been held back from its first line on.
        was_all_buffered = not any(step.line < record.line or step.level for step in steps)
        if self._has_status_1 and (error.certainty is Certainty.FATAL or later is _Later.ONE_STEP):
            return replace(error, certainty=Certainty.PRINTED)
        if error.certainty is Certainty.FATAL and was_all_buffered and end == self._end_marks[record.file][-1]:
            return error
        return None

    def _later(self, record: Record, steps: list[Record]) -> _Later:
        after = [step for step in steps if comes_after(step, record)]
        finished = self._finished.get(record.file)
        if finished and finished.line > record.line:
            return _Later.WENT_ON
        if len(after) < 2:
            return _Later.ONE_STEP if after else _Later.NONE
        last = after[-1]
        is_far = last.file == record.file and last.line - record.line > _BUFFERED_LINES
        # Log lines are flushed at once, so their times can be trusted.
        began = seconds(record.time or after[0].time)
        is_long = bool(last.level and last.time) and seconds(last.time) - began >= _GRACE / 2
        return _Later.WENT_ON if is_far or is_long else _Later.SOME_STEPS

    def _is_over(self, report: Report, crashes: list[Record], last_ends: dict[str, Report]) -> bool:
        """Whether the job went on after this report of its end."""
        record = report.record
        steps = [step for step in self._progress.get(record.file, ()) if step.line > record.line]
        crashed_again = [crash for crash in crashes if crash.file == record.file and crash.line > record.line]
        if len(steps) < 2:  # Slurm puts a job that it has requeued into the same file.
            last_end = last_ends[record.file]
            failed_again = last_end.status == 1 and any(crash.line < last_end.record.line for crash in crashed_again)
            is_requeued = report.sign.cause in (Cause.PREEMPTED, Cause.NODE_FAILURE)
            is_long_ago = bool(report.time) and seconds(last_end.time) - seconds(report.time) > _AFTERMATH
            return failed_again and (is_requeued or (is_long_ago and report.sign.meaning is Meaning.STOP))
        last, finished = steps[-1], self._finished.get(record.file)
        return (
            bool(finished and finished.line > steps[0].line)
            or any(crash.line > last.line for crash in crashed_again)
            or last.line - record.line > _BUFFERED_LINES / 2
            or bool(last.level and report.time and seconds(last.time) - seconds(report.time) > _GRACE)
        )

    def _counts(self, report: Report) -> bool:
        """A script may end its helper processes when the training has finished."""
        finished = self._finished.get(report.record.file)
        may_be_a_helpers = report.sign.is_any_programs or report.sign.meaning is Meaning.STOP_OR_CLEAN_UP
        if finished and may_be_a_helpers and finished.line < report.record.line:
            return False
        return report.sign.meaning in BEGINNINGS or self.is_current(report.record)

    def _follows_the_stop(self, report: Report) -> bool:
        if report.sign.meaning not in (Meaning.EXIT, Meaning.FAILED):
            return False
        # Whatever the reason for a clean-up, it ends workers with these signals.
        is_cleaned_up = report.status in (KILLED, *POLITE_ENDS) and any(
            comes_after(report.record, clean_up.record) for clean_up in self._clean_ups
        )
        return is_cleaned_up or self.is_after_the_stop(report.record)

    def _next_end(self, record: Record) -> int:
        marks = self._end_marks.get(record.file) or [record.line]
        return marks[min(bisect.bisect_left(marks, record.line), len(marks) - 1)]

    def _said_more(self, record: Record, state: RankState) -> bool:
        end = self._next_end(record)
        return any(
            own.level == "INFO" and own.file == record.file and record.line < own.line < end for own in state.lines
        )


def _is_last_in_json(error: Error, state: RankState) -> bool:
    if state.end and error.certainty > Certainty.LOGGED and not state.is_ray_worker:
        return False  # The end note says how it ended.
    later = [line for line in state.lines if not line.was_printed and line.time > error.record.time]
    may_be_survived = error.certainty is Certainty.LOGGED or error.record.was_printed or state.is_ray_worker
    went_on = any(not line.origin.text and line.time > error.record.time for line in state.progress)
    return len(later) <= _CLEAN_UP_LINES and not (may_be_survived and went_on)


def _last_stop(stops: list[Report]) -> list[Report]:
    latest = max((seconds(stop.time) for stop in stops), default=0.0)
    return [stop for stop in stops if not stop.time or latest - seconds(stop.time) < _GRACE]


def _end_marks(states: list[RankState], reports: list[Report]) -> dict[str, list[int]]:
    """By file, the lines that tell of an end: a launcher's reports, secondary errors, and last the end of the file."""
    records = [report.record for report in reports if report.sign.meaning not in (*BEGINNINGS, Meaning.FINISHED)]
    records += [error.first.record for state in states for error in state.errors.values() if error.first.is_secondary]
    everything = sorted([*records, *(r for state in states for r in state.lines)], key=lambda record: record.line)
    marks: dict[str, set[int]] = {record.file: {record.line + 1} for record in everything}
    for record in records:
        marks[record.file].add(record.line)
    return {file: sorted(own) for file, own in marks.items()}
