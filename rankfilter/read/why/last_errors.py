"""The rules for a log that ends in an error which may have been caught. If no work follows, that error ended the job.

Without them, the verdict could be worse than a look at the end of the file.
"""

import re

from rankfilter.read.evidence.errors import outermost_function
from rankfilter.read.evidence.kinds import Error, Order
from rankfilter.read.evidence.state import stands_above
from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import is_sure
from rankfilter.read.record import Record
from rankfilter.read.why import ends
from rankfilter.read.why.distances import LAST_LINES
from rankfilter.read.why.job import Job
from rankfilter.read.why.raised import Failure, answers_the_launcher, verdict_on
from rankfilter.read.why.timeline import KILLED, TERMINATED
from rankfilter.read.why.verdict import Verdict
from rankfilter.signs.sign import Meaning

_GOES_ON = re.compile(r"\b(?:skipping|retrying|ignoring|continuing|falling back)\b", re.IGNORECASE)
_OF_HELPERS = ("_bootstrap_inner", "_feed", "_run_finalizers", "_exitfunc", "__del__", "_serve")


def traceback_before_the_kills(job: Job) -> Verdict | None:
    """A rank logged its exception and then killed the job's processes, as SGLang does. The dead are its victims."""
    failures = [own for own in _exceptions(job) if own.rank.number is not None and _are_last_words(own)]
    writers = {failure.rank for failure in failures}
    others = [rank for rank in job.ranks if rank not in writers]
    silent = set(ends.silent(job))
    killed = [rank for rank in others if rank.status in (KILLED, TERMINATED) or rank in silent]
    # On a console, the launcher may name several of the dead, or none. A single death is that rank's own.
    is_whole_job = len(killed) == len(others) if job.has_rank_files else len(killed) != 1
    has_kills = killed or any(report.status == KILLED for report in job.reports(Meaning.EXIT))
    if job.stop or not (has_kills and is_whole_job):
        return None
    if verdict := verdict_on(job, failures):
        verdict.victims = killed
    return verdict


def traceback_at_the_end(job: Job) -> Verdict | None:
    """If nothing else shows that the job failed, the exception must stand at the end, and not be one of a helper's."""
    failures = _exceptions(job)
    if not (job.launcher_failed or ends.secondary_failures(job)):
        failures = [own for own in failures if _stands_at_the_end(own.error, job) and not _is_often_survived(own, job)]
    return verdict_on(job, failures)


def line_at_the_end(job: Job) -> Verdict | None:
    """A logged error, or a known message, with nothing after it."""
    failures = [own for own in _without_work_after(job) if _is_a_console(own.error, job) and not own.error.trace]
    failures = [own for own in failures if not (_lines_after(own.error, job) or _says_it_goes_on(own.error))]
    telling = [failure for failure in failures if failure.error.sign] or failures[-1:]
    return verdict_on(job, [failure._replace(times=1) for failure in telling])  # One process may log a line often.


def _says_it_goes_on(error: Error) -> bool:
    return error.record.level in ("WARNING", "INFO", "DEBUG") or _GOES_ON.search(error.text) is not None


def _without_work_after(job: Job) -> list[Failure]:
    """A process that lives, or that noted a good end, has outlived whatever it logged."""
    failures = []
    for writer in job.everyone:
        if writer.state.is_alive or writer.state.is_ray_worker or writer.has_ended_well:
            continue
        for error in writer.own_errors:
            if not (job.works_after(error.last.record) or answers_the_launcher(error.last, writer, job)):
                failures.append(Failure(error.last, writer, error.count, error.last.record.line))
    return failures


def _exceptions(job: Job) -> list[Failure]:
    return [own for own in _without_work_after(job) if own.error.trace or is_sure(own.error.headline)]


def _are_last_words(failure: Failure) -> bool:
    return not failure.rank.ordinary_lines_after(failure.error.record)


def _is_a_console(error: Error, job: Job) -> bool:
    """Rank files say by themselves whether a job has ended."""
    return error.order is Order.PLACE and not job.noted


def _lines_after(error: Error, job: Job) -> list[Record]:
    return [line for writer in job.everyone for line in writer.ordinary_lines_after(error.record)]


def _stands_at_the_end(error: Error, job: Job) -> bool:
    """A job's script may print a few more lines. A program that goes on logs them."""
    later = _lines_after(error, job)
    reach = LAST_LINES + (0 if error.record.logger == UNCAUGHT else error.trace.count("\n"))
    is_near = all(stands_above(error.record, line, within=reach) and not line.level for line in later)
    return is_near and _is_a_console(error, job)


def _is_often_survived(failure: Failure, job: Job) -> bool:
    """Threads and finalizers fail when a healthy process ends, and a warning may quote a traceback."""
    error, length = failure.error, failure.error.trace.count("\n")
    if error.sign:
        return False
    if error.record.origin.is_a_worker and error.record.logger in (UNCAUGHT, ""):
        return True  # An exception that ends a task of Ray's is reported by the driver.
    warnings = failure.rank.state.warnings.values()
    is_quoted = any(stands_above(warning, error.record, within=length + 2) for warning in warnings)
    return is_quoted or outermost_function(error.record) in _OF_HELPERS or job.has_survived(error)
