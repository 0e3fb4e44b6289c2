"""The timing of calls on CUDA. These use a stand-in, and so check our logic and not torch's."""

import sys
import types

import pytest

from rankfilter.comms import calls, gpu


@pytest.fixture
def stream(monkeypatch):
    """It has no `synchronize`, and there is no way to make another stream."""
    stream = types.SimpleNamespace(clock=0, reached=0, devices=[])

    class Event:
        def __init__(self, enable_timing):
            self.query = lambda: stream.reached >= self.time
            self.elapsed_time = lambda other: other.time - self.time

        def record(self, on):
            self.time = on.clock = on.clock + 7

    cuda = types.SimpleNamespace(Event=Event, current_stream=lambda device: stream, set_device=stream.devices.append)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    yield stream
    for table in (gpu._pending, calls.under_way, calls.ended):
        table.clear()


class Group:
    timed = 0

    def _enable_collectives_timing(self):
        self.timed += 1


def launch(work=None, group=None, size=4, output_stays=False):
    call = calls.begin("all_reduce", size, calls.Group("0", [0], "0"))
    call.is_async = work is not None
    gpu.started(call, group, "cuda:3")
    gpu.launched(call, work, "cuda:3", output_stays=output_stays)
    return call


def work_on(stream):
    """It has no future and no `wait`."""
    return types.SimpleNamespace(is_completed=lambda: stream.reached > 0, _get_duration=lambda: 5.0)


def test_blocking_call_ends_when_its_event_has(stream):
    call = launch()
    gpu.read_events()
    assert call in calls.under_way
    stream.reached = 14
    gpu.read_events()
    assert (calls.ended.pop(), call.latency, calls.under_way) == (call, 0.007, {})


@pytest.mark.parametrize("error", ["SUCCESS", "TIMEOUT"])
def test_call_that_the_watchdog_aborted_is_not_counted(stream, error):
    backend = types.SimpleNamespace(get_error=lambda: error)
    group = types.SimpleNamespace(_get_backend=lambda device: backend)
    c10d = types.SimpleNamespace(
        _resolve_process_group=lambda name: group, ErrorType=types.SimpleNamespace(SUCCESS="SUCCESS")
    )
    sys.modules["torch"]._C = types.SimpleNamespace(_distributed_c10d=c10d)
    call, stream.reached = launch(), 14
    call.start -= 600
    gpu.read_events()
    assert (list(calls.ended), calls.under_way) == ([call] if error == "SUCCESS" else [], {})


def test_async_call_has_torchs_own_time_and_little_is_kept_alive_for_that(stream):
    group = Group()
    launched = [launch(work_on(stream), group, 40 << 20, output_stays) for output_stays in (False, False, True)]
    stream.reached = 1
    gpu.read_events()
    assert ([call.latency for call in launched], group.timed, stream.clock) == ([0.005, None, 0.005], 1, 0)


@pytest.mark.parametrize("status", [0, 1], ids=["with the guards", "without"])
def test_side_thread_asks_cuda_only_with_the_watchdogs_guards(stream, monkeypatch, status):
    modes = []
    driver = types.SimpleNamespace(
        cuThreadExchangeStreamCaptureMode=lambda mode: modes.append(mode._obj.value) or status
    )
    monkeypatch.setattr(gpu.ctypes, "CDLL", lambda name: driver)
    call, stream.reached = launch(), 14
    assert gpu.read_events_from_a_side_thread() == ({call} if status else set())
    assert (modes, stream.devices, call.latency) == (([1], [], None) if status else ([1], ["cuda:3"], 0.007))


def test_open_receive_does_not_hold_up_other_calls(stream):
    receive = calls.begin("recv", 4, calls.Group("0", [0], "0"))
    receive.is_async, receive.peer = True, 1
    gpu.launched(receive, types.SimpleNamespace(is_completed=lambda: False), "cuda:3", output_stays=False)
    call, stream.reached = launch(), 14
    gpu.read_events()
    assert (call.latency, list(calls.under_way)) == (0.007, [receive])


def test_call_that_met_a_cuda_error_ends_without_a_time(stream):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    call = launch(types.SimpleNamespace(is_completed=fail, _get_duration=fail), Group())
    gpu.read_events()
    assert (calls.ended.pop(), call.latency) == (call, None)
