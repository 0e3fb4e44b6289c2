"""Taps on the process's own stdout and stderr, through which all text goes that Python code writes there.

The streams stay the same objects, and only get a `write` and a `flush` of ours. So a tap lies below whatever the
program puts in `sys.stdout`: a tee or a tracker sees all the text, and we see none that it masks or redirects.
"""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Any

from rankfilter.process.dynamo import Function, keep_out_of
from rankfilter.process.patches import Patches
from rankfilter.process.streams import harmless_writes

writers: set[int] = set()  # The threads that have written. The monitor empties it.

_taps: dict[Any, "Tap"] = {}  # By stream.
_users: set[object] = set()
_patches = Patches()


def _never_traced(function: Function) -> Function:
    """Where compiled code calls it, the graph breaks silently, as it does at the stream's own method."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return keep_out_of(function)


class Tap:
    """`take` gets each text, and `before_a_flush` each flush. `pass_on` writes as the stream would have."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.number = stream, stream.fileno()
        self.pass_on: Callable[[str], int] = stream.write
        self.flush: Callable[[], object] = stream.flush
        if "write" in vars(stream):
            self._go_below_the_text()
        else:
            _patches.set(stream, "write", write := self._write())
            harmless_writes.add(write)
        self.let_all_pass()
        _patches.set(stream, "flush", self._flush)

    def let_all_pass(self) -> None:
        self.take: Callable[[str], int] = self.pass_on
        self.before_a_flush: Callable[[], object] = lambda: None

    def _write(self) -> Callable[[str], int]:
        note, thread = writers.add, get_ident  # A program may still print when Python has emptied this module.

        @_never_traced
        def tapped_write(text: str) -> int:
            note(thread())
            return self.take(text)

        return tapped_write

    @_never_traced
    def _flush(self) -> None:
        self.before_a_flush()
        self.flush()

    def _go_below_the_text(self) -> None:
        """Someone has replaced `write` before us, as W&B does. What they pass on reaches the buffer as bytes."""
        stream, write_bytes, write_text = self.stream, self.stream.buffer.write, self._write()

        def write(data: Any) -> int:
            write_text(str(data, stream.encoding, "surrogateescape"))
            return memoryview(data).nbytes

        self.pass_on = lambda text: write_bytes(text.encode(stream.encoding, "surrogateescape"))
        was_through = stream.write_through
        stream.reconfigure(write_through=True)
        _patches.add("write-through for stdout and stderr", lambda: _set_back(stream, was_through))
        _patches.set(stream.buffer, "write", write)


def use(patches: Patches, go_below_others: bool) -> list[Tap]:
    """The taps, which stay until the last user's patches are undone."""
    _users.add(user := object())
    patches.add("the `write` and `flush` of stdout and stderr", lambda: _leave(user))
    for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
        if _is_plain(stream) and stream not in _taps and (go_below_others or "write" not in vars(stream)):
            _taps[stream] = Tap(stream)
    return list(_taps.values())


def _is_plain(stream: Any) -> bool:
    """Whether it is Python's own kind of stream on descriptor 1 or 2. The program may have opened one anew."""
    try:
        return type(stream) is io.TextIOWrapper and stream.fileno() in (1, 2)
    except (OSError, ValueError):
        return False


def _leave(user: object) -> None:
    _users.discard(user)
    if not _users:
        _taps.clear()
        _patches.undo()


def _set_back(stream: Any, write_through: bool) -> None:
    with suppress(OSError, ValueError):
        stream.reconfigure(write_through=write_through)
