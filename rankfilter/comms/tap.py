"""A kernel on each of the dispatcher's `c10d::` operators. This is private API of torch's.

Every call passes these, also DDP's from C++, a compiled graph's, and that of a function that was imported early.
"""

import sys
import threading
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

from rankfilter.comms import calls, endings, gpu, recorder
from rankfilter.comms.calls import Call
from rankfilter.comms.ops import OBJECT_FUNCTIONS, OPERATORS, Op
from rankfilter.process import dynamo
from rankfilter.process.patches import Patches
from rankfilter.read.comms.bandwidth import POINT_TO_POINT

_C10D_FILES = ("distributed_c10d.py", "c10d_logger.py")
_OPS_FILE = "_ops.py"  # Functional collectives, as DTensor's and compiled graphs' are, come through `torch.ops`.
_parts = threading.local()  # `last`: the latest part of an object function, and where in that function it was.


def install(torch: Any, patches: Patches) -> None:
    """Puts the kernels in. Raises, and changes nothing, if torch lacks a part."""
    all_names = torch._C._dispatch_get_all_op_names()
    names = [name.removeprefix("c10d::") for name in all_names if name.startswith("c10d::")]
    operators = [_Operator(torch, name) for name in names if "process_group" in _parameters(torch, name)]
    if not operators:
        raise LookupError("no c10d operators")
    library = torch.library.Library("c10d", "IMPL")
    remove: Callable[[], object] = library._destroy
    try:
        for operator in operators:
            library.impl(operator.name, operator.kernel, "BackendSelect", with_keyset=True)
    except Exception:
        remove()
        raise
    patches.add("torch's c10d operators", remove)
    dynamo.keep_out_of(_Operator.kernel)


def _parameters(torch: Any, name: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.c10d, name).default._schema.arguments]


class _Operator:
    def __init__(self, torch: Any, name: str) -> None:
        self.name, self._op = name, OPERATORS.get(name, Op(name.strip("_"), None))
        self._redispatch = getattr(torch.ops.c10d, name).default.redispatch
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        self._unbox_group, self._unbox_work = torch.distributed.ProcessGroup.unbox, torch.distributed.Work.unbox
        self._callback_work = getattr(torch._C._distributed_c10d, "PythonCallbackWork", None)
        self._backward_id = torch._C._current_graph_task_id
        positions = {name: position for position, name in enumerate(_parameters(torch, name))}
        self._group_at, self._async_at = positions["process_group"], positions.get("async_op", len(positions))
        self._peer_at = positions.get("dst", positions.get("src"))

    def kernel(self, keyset: Any, *args: Any) -> Any:
        call = tensor = None
        try:
            if recorder.is_on() and (tensor := _first_tensor(args[: self._group_at])) is not None:
                call = self._begin(args, tensor, sys._getframe().f_back)
        except Exception as error:
            recorder.give_up(error)
        if call is None:
            return self._redispatch(keyset & self._below, *args)
        try:
            result = self._redispatch(keyset & self._below, *args)
        except BaseException:
            calls.drop(call)
            raise
        try:
            return self._watch(call, result, tensor)
        except Exception as error:
            recorder.give_up(error)
            return result

    def _begin(self, args: tuple[Any, ...], tensor: Any, caller: FrameType | None) -> Call | None:
        if not tensor.is_cpu and (tensor.is_meta or (tensor.is_cuda and gpu.is_capturing())):
            return None
        process_group = self._unbox_group(args[self._group_at])
        op, group = self._op, calls.group_of(process_group)
        size, previous = op.bytes_of(args[op.argument or 0], len(group.ranks)), group.latest
        if (frame := _object_function(caller)) is None:
            call = calls.begin(op.name, size, group)
        else:
            call = _begin_a_part(frame, size, group)
        call.is_async = args[self._async_at] if self._async_at < len(args) else True  # A default isn't passed.
        if self._peer_at is not None and 0 <= args[self._peer_at] < len(group.ranks):
            call.peer = group.ranks[args[self._peer_at]]
        call.caller = caller.f_code.co_filename if caller else ""
        if call.is_async and call.number:
            if not call.caller.endswith(_OPS_FILE):  # DDP's buckets overlap its backward pass; DTensor's block it.
                call.backward = self._backward_id()
            if previous and previous.is_async:
                overlaps = previous in calls.under_way and tensor.is_cpu
                is_in_the_same_backward = call.backward != -1 and call.backward == previous.backward
                call.follows = overlaps or is_in_the_same_backward
        if tensor.is_cuda:
            gpu.started(call, process_group, tensor.device)
        return call

    def _watch(self, call: Call, result: Any, tensor: Any) -> Any:
        if result is None:  # monitored_barrier blocks.
            calls.end(call, perf_counter() - call.start)
            return result
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else self._unbox_work(boxed)
        if tensor.is_cuda:
            is_ddps = call.backward != -1 and not call.caller.endswith(_C10D_FILES)
            gpu.launched(call, work, tensor.device, output_stays=is_ddps)
        elif not tensor.is_cpu or work is None:
            calls.end(call, None)
        elif endings.by_future(call, work, caller_waits=not call.is_async and call.caller.endswith(_C10D_FILES)):
            pass  # Its future ends it.
        elif call.op in POINT_TO_POINT or not (call.caller.endswith(_OPS_FILE) and self._callback_work):
            endings.by_wait(call, work)
        else:  # Only C++ gets this Work and waits for it, which a Work of ours alone can see.
            calls.drop(call)
            untimed = [call]  # Only the first wait ends it.

            def wait(timeout: Any) -> Any:
                return endings.timed_wait(untimed.pop(), work.wait, timeout) if untimed else work.wait(timeout)

            ours = self._callback_work(wait).boxed()
            return (*result[:-1], ours) if isinstance(result, tuple) else ours
        return result


def _begin_a_part(frame: FrameType, size: int, group: calls.Group) -> Call:
    """An operator of the object function that runs in `frame`. Together they count as one call."""
    name = frame.f_code.co_name
    before, position = getattr(_parts, "last", (None, 0))
    if not (before and before.op == name and before.parts_left and frame.f_lasti > position):
        before = None  # The function has been called anew.
    call = calls.begin(name, size, group, before)
    call.parts_left = (before.parts_left if before else OBJECT_FUNCTIONS[name]) - 1
    _parts.last = call, frame.f_lasti
    return call


def _first_tensor(values: Any) -> Any:
    for value in values:
        if (tensor := _first_tensor(value) if type(value) is list else value) is not None:
            return tensor
    return None


def _object_function(frame: FrameType | None) -> FrameType | None:
    """The frame of the function, such as all_gather_object, of which this operator is a part."""
    while frame and frame.f_code.co_filename.endswith(_C10D_FILES):
        if frame.f_code.co_name in OBJECT_FUNCTIONS:
            return frame
        frame = frame.f_back
    return None
