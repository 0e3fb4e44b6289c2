"""Whose file one of the program's handlers writes: this rank's own, a shared one, or a private one."""

import logging
import os
import re
import stat
import weakref
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

from rankfilter.process import lifetime
from rankfilter.process.streams import is_standard_stream
from rankfilter.write.own_code import stream_of
from rankfilter.write.stamps import Origin, own_origin

_READABLE_BY_OTHERS = 0o004
_MOST_HELD = 1000  # Lines that wait to see if their file gets a sibling.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 10.0  # Seconds between looks for one. The file system may be slow.

os.umask(_umask := os.umask(0o077))  # It can only be read by setting it.


class _File:
    """What is known of one handler's path, for one identity."""

    def __init__(self, path: str, origin: Origin) -> None:
        self.path, self.origin = path, origin
        rank, pid, size = (origin["stamps"][name] for name in ("rank", "pid", "world_size"))
        # The folders above the working directory are the job's, and their numbers, as in `sweep/3`, are no ranks.
        path = os.path.abspath(path)
        above = os.path.commonpath([os.getcwd(), path])
        rest = path[len(above) :]
        says_rank = rf"rank[-_=.]?0*{rank}(?!\d)"
        says_pid = rf"(?<!\d){pid}(?!\d)" if pid > 999 else rf"pid[-_=.]?{pid}(?!\d)"  # A small one may be any number.
        self.is_own = bool(
            re.search(rf"(?<!lora.)(?<!lora){says_rank}|{says_pid}", rest.lower())  # LoRA has a rank of its own.
            or any(re.fullmatch(says_rank, folder) for folder in above.lower().split(os.sep))
        )
        self.siblings = [] if rank is None else [above + sibling for sibling in _siblings(rest, rank, size)]
        self.held: deque[str] = deque(maxlen=_MOST_HELD)
        self._next_look, self._pause = 0.0, _FIRST_PAUSE

    def look_for_a_sibling(self, handler: Any, at_once: bool = False) -> None:
        """The other ranks may open their files later than this one logs. What was held is then written."""
        if not at_once and monotonic() < self._next_look:
            return
        self._next_look, self._pause = monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        self.is_own = any(map(os.path.exists, self.siblings))
        if self.is_own and self.held:
            with handler.lock, suppress(OSError, ValueError):
                handler.flush()
                with open(self.path, "a", encoding=getattr(handler, "encoding", None)) as file:
                    (handler.stream or file).write("".join(self.held))
                self.held.clear()
                handler.flush()


_files: "weakref.WeakKeyDictionary[logging.Handler, _File]" = weakref.WeakKeyDictionary()


def _siblings(path: str, rank: int, size: int | None) -> list[str]:
    """The path as rank 0 and this rank's neighbours would have it, if this rank's number is in it."""
    others = [other for other in {0, rank - 1, rank + 1} - {-1, rank} if size is None or other < size]
    places = list(re.finditer(rf"(?<!\d)0*{rank}(?!\d)", path))
    found = set()
    for other in others:
        for chosen in (places, *([place] for place in places)):  # All of them, or any one.
            found.add(_with_number(path, chosen, other, is_padded=False))
            found.add(_with_number(path, chosen, other, is_padded=True))
    return sorted(found - {path})


def _with_number(path: str, places: list[re.Match[str]], number: int, *, is_padded: bool) -> str:
    for place in reversed(places):
        digits = str(number).zfill(len(place[0]) if is_padded else 0)
        path = path[: place.start()] + digits + path[place.end() :]
    return path


def is_ranks_own(handler: logging.Handler) -> bool:
    """Whether the path says `rank<N>` or the pid, or has a sibling that differs only by another rank's number."""
    path = getattr(handler, "baseFilename", None) or getattr(getattr(handler, "stream", None), "name", None)
    if not isinstance(path, str) or path.startswith("<"):
        return False
    file, origin = _files.get(handler), own_origin()
    if file is None or file.path != path or file.origin is not origin:
        try:
            file = _files[handler] = _File(path, origin)
        except (OSError, ValueError):  # The working directory is gone, or on another drive.
            return False
    if file.siblings and not file.is_own:
        file.look_for_a_sibling(handler)
    return file.is_own


def hold(handler: logging.Handler, record: logging.LogRecord, line: str | None) -> None:
    """Keep a dropped record's line, if the handler's file may yet turn out to be this rank's own."""
    if isinstance(handler, logging.StreamHandler) and (file := _files.get(handler)) and file.siblings:
        with suppress(Exception):
            file.held.append(f"{handler.format(record) if line is None else line}{handler.terminator}")


def are_private(handlers: list[Any], propagates: bool) -> bool:
    """Whether these are all files that other users can't read.

    Under a strict umask every file is so, which must not exempt all the loggers that propagate.
    """
    are_streams = all(isinstance(h, logging.StreamHandler) and not is_standard_stream(stream_of(h)) for h in handlers)
    if not are_streams or (propagates and _umask & _READABLE_BY_OTHERS):
        return False
    try:
        modes = (_mode_of(handler) for handler in handlers)
        return all(stat.S_ISREG(mode) and not mode & _READABLE_BY_OTHERS for mode in modes)
    except (AttributeError, OSError, ValueError):
        return False


def _mode_of(handler: Any) -> int:
    if handler.stream is None and not os.path.exists(handler.baseFilename):  # It was made with `delay=True`.
        with handler.lock:
            handler.stream = handler.stream or handler._open()
    return os.stat(handler.stream.fileno() if handler.stream else handler.baseFilename).st_mode


def _look_a_last_time() -> None:
    for handler, file in list(_files.items()):
        if file.held and file.origin is own_origin():
            file.look_for_a_sibling(handler, at_once=True)


lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_look_a_last_time)
