"""Logs a call that has been open too long, and again if it ends after all."""

import logging
import sys
import threading
import traceback
from time import perf_counter

from rankfilter.comms import calls, gpu
from rankfilter.comms.calls import Call
from rankfilter.schema import COMMS_LOGGER
from rankfilter.write.own_records import for_any_format, own_record


def report(limit: float) -> None:
    """Of each group, the oldest call only: those behind it wait for it."""
    now = perf_counter()
    if all(now - since < limit for since in calls.under_way.copy().values()):
        return
    unknown = gpu.read_events_from_a_side_thread()
    oldest: dict[object, tuple[Call, float]] = {}
    for call, since in calls.under_way.copy().items():
        oldest.setdefault((call.group, call.peer), (call, since))
    for call, since in oldest.values():
        if now - since >= limit and not call.stalled and call not in unknown:
            call.stalled = True
            _log(logging.ERROR, call, "open", f"is still open after {now - since:.0f} s", _stack(call))


def report_end(call: Call) -> None:
    _log(logging.WARNING, call, "over", "has ended after all")


def _stack(call: Call) -> str:
    """Where the thread that launched it is now. Autograd's threads have no Python frames."""
    frames = sys._current_frames()
    stack = traceback.extract_stack(frames.get(call.thread) or frames[threading.main_thread().ident or 0])
    shown = [frame for frame in stack if "rankfilter/comms" not in frame.filename]
    return "Stack (most recent call last):\n" + "".join(traceback.format_list(shown)).rstrip()


def _log(level: int, call: Call, state: str, text: str, stack: str | None = None) -> None:
    group = call.group
    fields = {"op": call.op, "bytes": call.bytes, "group": group.text, "group_name": group.name, "call": call.number}
    if call.number:
        which = f"call {call.number} of ranks {group.text}"
    else:
        which = "with any rank" if call.peer is None else f"with rank {call.peer}"
        fields["peer"] = call.peer
    message = f"{call.op} ({which}) {text}"
    record = own_record(level, message, COMMS_LOGGER, stall=state, stack_info=stack, all_ranks=True, **fields)
    # Through root, as a dictConfig may have disabled our logger. Its end goes wherever its beginning went.
    logging.root.handle(for_any_format(record))
