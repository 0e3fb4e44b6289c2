"""How far apart two lines may be and still belong together. Each limit stands behind the question that it answers."""

from collections.abc import Sized

from rankfilter.read.evidence.kinds import Certainty, Error, Report
from rankfilter.read.record import Record, seconds, timestamp

LAST_LINES = 30  # As many as a job's script or a library may print after the error that ended the job.
_BUFFERED_LINES = 500  # As many prints as may come out of the ranks' buffers when they end.
_GRACE_SECONDS = 120.0  # For so long a job that has failed, or was told to end, may still log steps.
_AFTERMATH_SECONDS = 600.0  # For so long after a stop, errors are taken to follow from it.
# How many lines may stand between an error and the next sign of the launch's end.
_REACH = {Certainty.LOGGED: 50, Certainty.PRINTED: 200, Certainty.FATAL: 2_000}


def are_more_than_a_clean_up(lines: Sized) -> bool:
    """After an exception that is on its way up, a rank says a few things at most."""
    return len(lines) > 3


def may_be_a_scripts_last_lines(lines: Sized) -> bool:
    return len(lines) <= LAST_LINES


def is_too_late_for_last_words(line: Record, error: Record) -> bool:
    """A program that gives up may print many lines, but it does so within seconds."""
    return seconds(line.time) - seconds(error.time) > 10


def end_of_the_steps_under_way(error: Record) -> str:
    """The time until which other ranks may finish the steps that they had begun before the error."""
    return timestamp(seconds(error.time) + 1)


def follows_at_once(line_number: int, error: Record) -> bool:
    return line_number - error.line < 5


def may_explain_the_end(error: Error, line_number: int) -> bool:
    """The surer an error is, the further above the end it may stand. One with a traceback counts as printed."""
    certainty = max(error.certainty, Certainty.PRINTED) if error.trace else error.certainty
    return line_number - error.record.line <= _REACH[certainty] + error.trace.count("\n")


def is_beyond_a_tracebacks_reach(line: Record, error: Record) -> bool:
    return line.line - error.line > _REACH[Certainty.PRINTED]


def show_work_after_an_error(steps: list[Record], error: Record) -> bool:
    """Whether these steps below an error reach too far down, or came too late, to have waited in a buffer."""
    last = steps[-1]
    if last.log == error.log and last.line - error.line > _BUFFERED_LINES:
        return True
    if not (last.level and last.time):
        return False  # Only log lines are flushed at once, so only their times can be trusted.
    began = next(line.time for line in (error, *steps) if line.time)
    return seconds(last.time) - seconds(began) >= _GRACE_SECONDS / 2


def shows_work_after_a_report(step: Record, end: Report) -> bool:
    """The same for a step below a launcher's report of an end, in the same log."""
    if step.line - end.record.line > _BUFFERED_LINES / 2:
        return True
    return bool(step.level and end.time) and seconds(step.time) - seconds(end.time) > _GRACE_SECONDS


def of_the_last_stop(stops: list[Report]) -> list[Report]:
    """One stop makes several reports, close together in time."""
    latest = max((seconds(stop.time) for stop in stops), default=0.0)
    return [stop for stop in stops if not stop.time or latest - seconds(stop.time) < _GRACE_SECONDS]


def is_in_the_aftermath(line: Record, stop: Report) -> bool:
    return bool(line.time and stop.time) and 0 < seconds(line.time) - seconds(stop.time) < _AFTERMATH_SECONDS


def is_after_the_aftermath(report: Report, stop: Report) -> bool:
    return bool(stop.time) and seconds(report.time) - seconds(stop.time) > _AFTERMATH_SECONDS
