"""For a torch without the private hooks: wraps the functions of torch.distributed, and so sees only calls of those."""

import functools
import inspect
from time import perf_counter
from typing import Any

from rankfilter.comms import calls, endings, recorder
from rankfilter.comms.calls import Call
from rankfilter.comms.ops import FUNCTIONS, Op
from rankfilter.process.patches import Patches
from rankfilter.read.comms.bandwidth import POINT_TO_POINT


def install(torch: Any, patches: Patches) -> None:
    dist = torch.distributed
    for name in FUNCTIONS.keys() - {"isend", "irecv"}:  # P2POp accepts only the very `isend` and `irecv`.
        if hasattr(dist, name):
            patches.set(dist, name, _wrap(torch, getattr(dist, name), FUNCTIONS[name]))


def _wrap(torch: Any, function: Any, op: Op) -> Any:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = failure = None
        try:
            if recorder.is_on():
                call = _begin(torch, op, signature.bind(*args, **kwargs).arguments)
        except Exception as error:
            failure = error
        if call:
            return _timed(torch, call, function, args, kwargs)
        result = function(*args, **kwargs)
        if failure:  # torch has taken these arguments, so the fault is ours.
            recorder.give_up(failure)
        return result

    return wrapper


def _begin(torch: Any, op: Op, given: dict[str, Any]) -> Call | None:
    """None on a rank outside the group, where torch does nothing."""
    process_group = given.get("group") or torch.distributed.group.WORLD
    if process_group == torch.distributed.GroupMember.NON_GROUP_MEMBER:
        return None
    group = calls.group_of(process_group)
    tensors = None if op.argument is None else list(given.values())[op.argument]
    call = calls.begin(op.name, op.bytes_of(tensors, len(group.ranks)), group)
    if op.name in POINT_TO_POINT:
        call.peer = given.get("dst", given.get("src"))
    return call


def _timed(torch: Any, call: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        result = function(*args, **kwargs)
    except BaseException:
        calls.drop(call)
        raise
    try:
        _watch(torch, call, result)
    except Exception as error:
        recorder.give_up(error)
    return result


def _watch(torch: Any, call: Call, result: Any) -> None:
    if torch.cuda.is_initialized():  # The call may only have been enqueued.
        calls.end(call, None)
    elif isinstance(result, torch.distributed.Work):
        endings.by_wait(call, result)
    elif isinstance(result, torch.Future):
        endings.by_callback(call, result)
    else:
        calls.end(call, perf_counter() - call.start)
