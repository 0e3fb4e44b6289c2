"""Finds the program's own innermost line in the traceback or the stack of a verdict."""

import re
from typing import NamedTuple

from rankfilter.frames import Frame, frames_in
from rankfilter.read.evidence.kinds import headline_of
from rankfilter.read.parse.tracebacks import CHAINED, HEADER
from rankfilter.read.why.job import Rank
from rankfilter.read.why.verdict import Verdict

_TRACE_LINES = 8
_CHAIN = re.compile("|".join(CHAINED))
_SYNTAX_ERRORS_PLACE = re.compile(r'(File "[^"\n]*", line \d+)$', re.MULTILINE)  # It names no function.


class Where(NamedTuple):
    frame: Frame
    code: str | None  # The text of that line, if the traceback shows it.
    callers: list[Frame]  # The program's own, innermost first.
    innermost: Frame  # A library's, unless it is `frame` itself.


def users_frame_of(verdict: Verdict) -> Frame | None:
    """None if there is no traceback, or if all of its frames are in libraries."""
    where = _where_in(trace_of(verdict) or "", verdict.error.text if verdict.error else "")
    return where.frame if where else None


def trace_of(verdict: Verdict) -> str | None:
    """The error's traceback. If that is only a victim's, the culprit's stack says more."""
    error = verdict.error
    stack = _stack_of(verdict.culprits[0]) if verdict.culprits else None
    if error is None or (error.is_secondary and verdict.culprits):
        return stack
    return error.trace or stack


def _stack_of(rank: Rank) -> str | None:
    """That of its crash, or else where it paused, down into its worker."""
    if rank.state.stack and rank.state.stack.text:
        return rank.state.stack.text
    parts = [("Stack (most recent call last):", rank.saved_frames)]
    parts += [(f"In its worker, process {child.pid}:", child.frames) for child in rank.children[:1]]
    lines = []
    for title, frames in parts:
        if frames:
            lines += [title, *(f"  {frame}" for frame in _own_and_innermost(frames))]
    return "\n".join(lines) or None


def _own_and_innermost(frames: list[Frame]) -> list[Frame]:
    if not any(frame.is_users for frame in frames):
        return frames
    return [*(frame for frame in frames[:-1] if frame.is_users), frames[-1]]


def lines_on_where(trace: str, error: str, most_callers: int) -> list[str]:
    """The program's own innermost line leads. A traceback that has none is shown by its innermost frames."""
    where = _where_in(trace, error)
    if where is None:
        lines = [line for line in trace.splitlines() if line.strip(" ^~")]
        return lines[:_TRACE_LINES] if _is_newest_first(trace) else lines[-_TRACE_LINES:]
    lines = [str(where.frame)]
    if where.code:
        lines.append(f"  {where.code}")
    if where.callers:
        lines.append(f"called from {', '.join(caller.place for caller in where.callers[:most_callers])}")
    if not where.innermost.is_users:
        inside = where.innermost
        lines.append(f"ends in {inside.file.rpartition('-packages/')[2]}:{inside.line} in {inside.function}")
    return lines


def _where_in(trace: str, error: str) -> Where | None:
    """`error` is the exception that counts, which needn't be the last of a chain."""
    if _is_newest_first(trace):
        return _where_among(frames_in(trace)[::-1], trace)
    trace = _SYNTAX_ERRORS_PLACE.sub(r"\1, in <module>", trace)
    return _where_among(_calls_in(_up_to(error, trace)), trace) or _where_among(_calls_in(trace), trace)


def _is_newest_first(trace: str) -> bool:
    """faulthandler writes stacks so. A Python traceback doesn't count, though it may quote such a stack from C++."""
    return "most recent call first" in trace and HEADER not in trace


def _up_to(error: str, trace: str) -> str:
    place = trace.rfind(headline_of(error))
    return trace[:place] if place > 0 else trace


def _calls_in(trace: str) -> list[Frame]:
    """Outermost first. An exception that a library caught and wrapped goes on below the one that it raised for it."""
    *earlier, last = _CHAIN.split(trace)
    calls = frames_in(last)
    for link in reversed(earlier):
        caught = frames_in(link.rpartition(HEADER)[2])
        is_wrapped = bool(caught) and not caught[0].is_users and _has_users(caught)
        if is_wrapped:
            calls += caught
        elif not _has_users(calls):
            calls = frames_in(link) + calls
    return calls


def _has_users(frames: list[Frame]) -> bool:
    return any(frame.is_users for frame in frames)


def _where_among(calls: list[Frame], trace: str) -> Where | None:
    # Dataclasses and multiprocessing run code from "<string>" too, and nobody can open that.
    own = [frame for frame in reversed(calls) if frame.is_users and frame.file != "<string>"]
    if not own:
        return None
    frame, *callers = dict.fromkeys(own)
    return Where(frame, _code_at(frame, trace), callers, calls[-1])


def _code_at(frame: Frame, trace: str) -> str | None:
    """Python indents it under the frame."""
    match = re.search(rf'{re.escape(str(frame))}\n[ |]{{4,}}(?![ |]|File ")(.+)', trace)
    return match[1] if match else None
