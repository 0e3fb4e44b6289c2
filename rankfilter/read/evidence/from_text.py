"""The importer for plain text. It yields the same evidence as our JSON does, and guesses what text leaves unsaid.

Any line may be a launcher's or the monitor's, and nothing says whether an exception was caught.
"""

import re
from dataclasses import replace

from rankfilter.read.evidence import errors
from rankfilter.read.evidence.from_beats import stall_in
from rankfilter.read.evidence.from_signs import SignReader
from rankfilter.read.evidence.kinds import Certainty, Error, Evidence, Found, Order, headline_of, in_order
from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import exception_in
from rankfilter.read.record import Record
from rankfilter.signs.sign import Cause, Meaning

_MEASUREMENT = re.compile(r"\d*\.\d+(?:e-\d+)?%?|tensor\(.*")  # As in `MeanSquaredError: 0.04`.
_TOP_LEVEL = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")


def evidence_in(record: Record, signs: SignReader) -> list[Evidence]:
    if stall := stall_in(record):
        return [stall]
    if not errors.has_traceback(record):
        found = signs.in_message(record, _error_in_line(record))
    elif record.logger == UNCAUGHT:
        found = _in_bare_traceback(record, signs)
    else:  # The line and the traceback under it may be unrelated, so the exception may be an uncaught one.
        certainty = Certainty.PRINTED if errors.outermost_function(record) in _TOP_LEVEL else Certainty.LOGGED
        found = list(signs.in_line(record, record.message))
        found += signs.in_exception(errors.error_in_exception(record, certainty))
    return in_order(Order.PLACE, record, found)


def _in_bare_traceback(record: Record, signs: SignReader) -> list[Found]:
    trace = str(record.field("exc_info"))
    is_syntax_error = trace.startswith("  File")
    is_fatal = record.level == "CRITICAL" or errors.outermost_function(record) in _TOP_LEVEL or is_syntax_error
    is_fatal |= "RayTaskError" in trace  # It has ended a task, whether or not the driver goes on.
    found = signs.in_exception(errors.error_in_exception(record, Certainty.FATAL if is_fatal else Certainty.PRINTED))
    kind = record.field("exc_type")
    quote = kind and headline_of(f"{kind}: {record.field('exc_message')}").removesuffix(": ")
    return [replace(own, quote=quote) if isinstance(own, Error) else own for own in found]


def _error_in_line(record: Record) -> Error | None:
    """A line may be all that is left of a traceback, or a library's print of what went wrong."""
    exception = exception_in(record.message, must_be_sure=True)
    if exception and _MEASUREMENT.fullmatch(exception[1]):
        return None
    text = ": ".join(filter(None, exception)) if exception else record.message
    if not (error := errors.error_in_line(record, text, was_printed=True, is_exception=bool(exception))):
        return None
    if error.certainty is Certainty.FATAL or (exception and _was_uncaught(exception[0], record)):
        return replace(error, certainty=Certainty.FATAL)
    names_a_cause = error.sign and error.meaning is Meaning.CAUSE and error.cause not in (None, Cause.NETWORK)
    return replace(error, certainty=Certainty.PRINTED) if exception or (names_a_cause and not record.level) else error


def _was_uncaught(kind: str, record: Record) -> bool:
    """Python may print nothing else for a syntax error. And only ranks that crash together double a type's name."""
    is_doubled = kind + kind in record.message  # As in `KeyErrorKeyError`.
    is_cut_off = record.origin.rank is not None and not record.level  # From the rest of its traceback.
    return kind in ("SyntaxError", "IndentationError") or is_doubled or is_cut_off
