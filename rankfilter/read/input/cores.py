"""Shares out the reading of large input among forked processes. The results are those of one process."""

import os
import pickle
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO, NoReturn, TypeVar

_MOST_CORES = 16  # Beyond this, the work that can't be shared out takes nearly all the time.
_BYTES_FOR_A_CORE = 8 << 20  # Less is read before a process would have started.

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Those that this process may run on, as `taskset` or a scheduler has set them."""
    if not hasattr(os, "fork"):
        return 1
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MOST_CORES, count or 1)


def map_on_cores(function: Callable[[Item], Result], items: Sequence[Item], cores: int, size: int) -> Iterator[Result]:
    """As `map`, for items that take `size` bytes of reading in all. The function must return all that it learns.

    What a worker doesn't deliver is done here, whether it couldn't be started, was killed, or met an error.
    """
    count = min(cores, len(items), size // _BYTES_FOR_A_CORE)
    if count < 2:
        yield from map(function, items)
        return
    with ExitStack() as workers:
        pipes: list[BinaryIO] = []
        with suppress(OSError):
            for number in range(count):
                pipes.append(_start(map(function, items[number::count]), pipes, workers))
        for place, item in enumerate(items):
            worker = place % count
            delivered: list[Result] = _next_result(pipes[worker]) if worker < len(pipes) else []
            yield delivered[0] if delivered else function(item)


def _start(results: Iterator[object], other_pipes: list[BinaryIO], workers: ExitStack) -> BinaryIO:
    """Fork a worker, and return the pipe that its results come through. `workers` ends it."""
    reading, writing = os.pipe()
    pipe = workers.enter_context(open(reading, "rb"))  # noqa: SIM115
    with open(writing, "wb") as output:
        # Until each side is ready for it, a Ctrl-C would run our clean-up in the worker, or leave the worker behind.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            if (pid := os.fork()) == 0:
                _work(results, output, [*other_pipes, pipe])
            workers.callback(_end, pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pipe


def _work(results: Iterator[object], output: BinaryIO, inherited: list[BinaryIO]) -> NoReturn:
    try:
        for pipe in inherited:  # Then a write fails if the command is killed, and that ends the worker.
            pipe.close()
        for result in results:
            pickle.dump(result, output)
            output.flush()
    finally:
        os._exit(0)


def _next_result(pipe: BinaryIO) -> list[Result]:
    """A list of the one result, or an empty list if the worker has ended."""
    try:
        return [pickle.load(pipe)]
    except (EOFError, pickle.UnpicklingError):
        return []


def _end(pid: int) -> None:
    with suppress(ChildProcessError, ProcessLookupError):  # Where SIGCHLD is ignored, one that has ended is gone.
        if os.waitpid(pid, os.WNOHANG) == (0, 0):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
