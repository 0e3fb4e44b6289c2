"""Judges one exception or one line by the signs: is it a cause or a secondary error, and did it end its process?"""

import re
from dataclasses import replace

from rankfilter.frames import Collective, frames_in
from rankfilter.read.evidence.kinds import Certainty, Error, Worker, is_error
from rankfilter.read.parse.tracebacks import CHAINED, exception_in
from rankfilter.read.record import Record
from rankfilter.signs.sign import ERRORS, Cause, Meaning
from rankfilter.signs.table import SIGNS, signs_in, signs_with

_STOPS = (Meaning.STOP, Meaning.STOP_OR_CLEAN_UP)
_CHAIN = re.compile(rf"^ *(?:{'|'.join(CHAINED)}).*$", re.MULTILINE)
_ENDS_A_LOOP = ("StopIteration", "Empty")
# Once any rank has timed out, NCCL's process group logs such lines as errors, on the rank that was late too.
_SHUTDOWN_NOTICE = re.compile(
    r"\[PG [^]]{1,80} Rank \d+\] .{0,80}(?:[Dd]ump|Flight Recorder)|Stack trace of the failed collective"
    r"|Some NCCL operations have failed or timed out|To avoid data inconsistency, we are taking the entire process"
)


def has_exception(record: Record) -> bool:
    return any(name in ("exc_type", "exc_info") for name, _ in record.fields)


def has_traceback(record: Record) -> bool:
    """One that is logged below the level of an error doesn't count."""
    return has_exception(record) and (is_error(record) or not record.level)


def exception_of(record: Record) -> str:
    """Its type and text."""
    return f"{record.field('exc_type')}: {record.field('exc_message') or ''}".strip().removesuffix(":")


def outermost_function(record: Record) -> str:
    """A traceback that was caught begins at the function that caught it."""
    last = _CHAIN.split(str(record.field("exc_info") or ""))[-1]
    return next((frame.function for frame in frames_in(last[:2000])), "")


def error_in_exception(record: Record, certainty: Certainty) -> Error:
    """`certainty` is the most that the writer can vouch for. The traceback itself may lower it."""
    trace = str(record.field("exc_info") or "")
    if not record.field("exc_type"):  # It is cut short.
        return _error_in_chain(record, record.message, trace, Certainty.LOGGED)
    if outermost_function(record) == "_bootstrap_inner":  # It ended only a thread.
        certainty = min(certainty, Certainty.PRINTED)
    return _error_in_chain(record, exception_of(record), trace, certainty)


def error_quoted(record: Record, quoted: str) -> Error:
    """The exception in a text that says what ended a process. That text may be a whole traceback."""
    text = _exception_text(_CHAIN.split(quoted)[-1]) or quoted
    return replace(_error_in_chain(record, text, quoted, Certainty.FATAL), certainty=Certainty.FATAL)


def error_in_line(record: Record, text: str, *, was_printed: bool, is_exception: bool = False) -> Error | None:
    """A process that dies prints its last words. One that logs such words only quotes them."""
    error = _judge(record, text, "", is_exception=is_exception)
    if not (error.sign or is_exception or (is_error(record) and not _SHUTDOWN_NOTICE.search(text))):
        return None
    found = list(signs_in(text, signs_with(*ERRORS, *_STOPS)))
    certainty = Certainty.FATAL if was_printed and any(own.is_fatal for own, _ in found) else Certainty.LOGGED
    ranks = [int(values["group_rank"]) for _, values in found if "group_rank" in values]
    worker = Worker(rank=ranks[0]) if ranks and record.origin.rank is None else None
    return replace(error, certainty=certainty, worker=worker)


def may_follow_a_death(error: Error, raised_in: Collective | None) -> bool:
    """Whether a peer's death may be behind it, though it is no known secondary error."""
    is_torchs = re.match(r"Dist\w*Error", error.text) or (raised_in and error.text.startswith("RuntimeError"))
    return error.cause is Cause.NETWORK or bool(is_torchs and not error.sign)


def _error_in_chain(record: Record, text: str, trace: str, certainty: Certainty) -> Error:
    """`text` is that of the trace's last exception. A chain inside that text is another process's."""
    parts_of_the_last = 1 + len(_CHAIN.findall(text))
    earlier = [_exception_text(part) for part in _CHAIN.split(trace)[:-parts_of_the_last]]
    chain = [_judge(record, link, trace) for link in (*filter(None, earlier), text)]
    telling = _telling(chain)
    if telling.sign is None and chain[-1].sign:  # The program may have expected the first exception.
        certainty = min(certainty, Certainty.PRINTED)
    return replace(telling, certainty=certainty)


def _exception_text(trace: str) -> str:
    """What follows a traceback's own frames."""
    lines = trace.strip().split("\n")
    for place, line in enumerate(lines):
        if exception := exception_in(line):
            return "\n".join([": ".join(filter(None, exception)), *lines[place + 1 :]])
    return ""


def _judge(record: Record, text: str, trace: str, *, is_exception: bool = True) -> Error:
    kind = text.partition(":")[0]
    for sign, _ in signs_in(text, signs_with(*ERRORS, *_STOPS)):
        has_the_type = not sign.exception or (is_exception and re.fullmatch(sign.exception, kind))
        if has_the_type and sign.fits(trace, is_a_workers=record.origin.is_a_worker):
            meaning = Meaning.SIGNALLED if sign.meaning in _STOPS else sign.meaning
            return Error(record, text, Certainty.LOGGED, meaning, sign, trace)
    return Error(record, text, Certainty.LOGGED, trace=trace)


def _telling(chain: list[Error]) -> Error:
    """Of exceptions that were each raised while the one before was handled, the one that tells the most."""
    first, last = chain[0], chain[-1]
    if signalled := [link for link in chain if link.meaning is Meaning.SIGNALLED]:
        return signalled[0]
    if causes := [link for link in chain if link.sign and link.meaning is Meaning.CAUSE]:
        return min(reversed(causes), key=lambda link: SIGNS.index(link.sign or SIGNS[0]))
    if first.sign:  # What went wrong in handling a secondary error is no cause either.
        return last if last.sign else first
    # A rank that raised may then fail in the barrier of its own clean-up.
    return first if last.sign and not first.text.startswith(_ENDS_A_LOOP) else last
