"""Judges one exception or one line by the signs: is it a cause or a secondary error, and did it end its process?"""

import re
from typing import NamedTuple

from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import CHAINED, exception_in
from rankfilter.read.record import Record
from rankfilter.read.why.evidence import Certainty, Error, Worker
from rankfilter.read.why.frames import frames_in
from rankfilter.read.why.sign import ERRORS, Cause, Meaning, Sign
from rankfilter.read.why.signs import SIGNS, signs_in

_STOPS = (Meaning.STOP, Meaning.STOP_OR_CLEAN_UP)
_SIGNS = [sign for sign in SIGNS if sign.meaning in (*ERRORS, *_STOPS)]
_CHAIN = re.compile(rf"^ *(?:{'|'.join(CHAINED)}).*$", re.MULTILINE)
_TOP_LEVEL = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_ENDS_A_LOOP = ("StopIteration", "Empty")
# Once any rank has timed out, NCCL's process group logs such lines as errors, on the rank that was late too.
_SHUTDOWN_NOTICE = re.compile(
    r"\[PG [^]]{1,80} Rank \d+\] .{0,80}(?:[Dd]ump|Flight Recorder)|Stack trace of the failed collective"
    r"|Some NCCL operations have failed or timed out|To avoid data inconsistency, we are taking the entire process"
)


class _Judged(NamedTuple):
    text: str
    meaning: Meaning
    sign: Sign | None


def has_exception(record: Record) -> bool:
    return any(name in ("exc_type", "exc_info") for name, _ in record.fields)


def error_in_exception(record: Record, shown: str | None = None) -> Error:
    """The record's exception; or with `shown`, the one in that text, which may be a whole traceback."""
    kind, trace = record.field("exc_type"), str(record.field("exc_info") or "")
    text = f"{kind}: {record.field('exc_message') or ''}".strip().removesuffix(":") if kind else record.message
    if shown is not None:
        trace, text = shown, _exception_text(_CHAIN.split(shown)[-1]) or shown
    links = _CHAIN.split(trace)[: -1 - len(_CHAIN.findall(text))]  # A chain inside the text is another process's.
    chain = [_judge(link, trace) for link in (*filter(None, map(_exception_text, links)), text)]
    telling, certainty = _telling(chain), _certainty(record, trace)
    if not kind and shown is None:  # It is cut short.
        certainty = Certainty.LOGGED
    elif telling.sign is None and chain[-1].sign:  # The program may have expected the first exception.
        certainty = min(certainty, Certainty.PRINTED)
    return Error(record, telling.text, certainty, telling.meaning, telling.sign, trace)


def error_in_line(record: Record, exception: tuple[str, str] | None, is_error: bool) -> Error | None:
    """`exception` is the type and text, if the line looks like a traceback's last."""
    text = ": ".join(filter(None, exception)) if exception else record.message
    _, meaning, sign = _judge(text, "", is_exception=bool(exception))
    if not (sign or exception or (is_error and not _SHUTDOWN_NOTICE.search(text))):
        return None
    found = list(signs_in(text, _SIGNS))
    certainty = Certainty.PRINTED if exception else Certainty.LOGGED
    # Python may print nothing else for a syntax error. And only ranks that crash together mix their lines so.
    kind = text.partition(":")[0] if exception else None
    is_sure = kind and (kind in ("SyntaxError", "IndentationError") or 2 * kind in record.message)
    is_sure = is_sure or (kind and record.origin.rank is not None and not record.level)  # Its traceback was cut off.
    if record.was_printed and (is_sure or any(own.is_fatal for own, _ in found)):
        certainty = Certainty.FATAL
    elif record.origin.text and sign and not record.level and sign.cause not in (None, Cause.NETWORK):
        certainty = max(certainty, Certainty.PRINTED if meaning is Meaning.CAUSE else Certainty.LOGGED)
    ranks = [int(values["group_rank"]) for _, values in found if "group_rank" in values]
    worker = Worker(rank=ranks[0]) if ranks and record.origin.rank is None else None
    return Error(record, text, certainty, meaning, sign, worker=worker)


def _exception_text(trace: str) -> str:
    """What follows a traceback's own frames."""
    lines = trace.strip().splitlines()
    for place, line in enumerate(lines):
        if exception := exception_in(line):
            return "\n".join([": ".join(filter(None, exception)), *lines[place + 1 :]])
    return ""


def _judge(text: str, trace: str, is_exception: bool = True) -> _Judged:
    kind = text.partition(":")[0]
    for sign, _ in signs_in(text, _SIGNS):
        has_the_type = not sign.exception or (is_exception and re.fullmatch(sign.exception, kind))
        if has_the_type and (not sign.frame or re.search(sign.frame, trace)):
            return _Judged(text, Meaning.SIGNALLED if sign.meaning in _STOPS else sign.meaning, sign)
    return _Judged(text, Meaning.CAUSE, None)


def _telling(chain: list[_Judged]) -> _Judged:
    """Of exceptions that were each raised while the one before was handled, the one that tells the most."""
    first, last = chain[0], chain[-1]
    if signalled := [link for link in chain if link.meaning is Meaning.SIGNALLED]:
        return signalled[0]
    if causes := [link for link in chain if link.sign and link.meaning is Meaning.CAUSE]:
        return min(reversed(causes), key=lambda link: _SIGNS.index(link.sign or _SIGNS[0]))
    if first.sign:  # What went wrong in handling a secondary error is no cause either.
        return last if last.sign else first
    # A rank that raised may then fail in the barrier of its own clean-up.
    return first if last.sign and not first.text.startswith(_ENDS_A_LOOP) else last


def _certainty(record: Record, trace: str) -> Certainty:
    outermost = next((frame.function for frame in frames_in(_CHAIN.split(trace)[-1][:2000])), "")
    if record.logger != UNCAUGHT:  # In plain text, an uncaught exception may happen to stand under a logged error.
        return Certainty.PRINTED if record.origin.text and outermost in _TOP_LEVEL else Certainty.LOGGED
    if outermost == "_bootstrap_inner":  # It ended a thread.
        return Certainty.PRINTED
    # A traceback that was caught begins at the function that caught it.
    is_syntax_error = trace.startswith("  File")
    is_fatal = not record.origin.text or record.level == "CRITICAL" or outermost in _TOP_LEVEL or is_syntax_error
    is_fatal |= "RayTaskError" in trace  # It has ended a task, whether or not the driver goes on.
    return Certainty.FATAL if is_fatal else Certainty.PRINTED
