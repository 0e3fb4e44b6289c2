"""Under `run --stdio`, marks in a rank's output tell its relay what is logged already, and who the rank is.

They are escape sequences of a kind that terminals ignore, and the relay takes them out.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

VARIABLE = "RANKFILTER_STDIO"  # The files that some relay reads, so that child processes know them too.

OPENING, CLOSING = b"\x1b_rankfilter", b"\x1b\\"
MARK = re.compile(rb"\x1b_rankfilter([^\x1b]*)\x1b\\")
BEGIN, END = (OPENING + word + CLOSING for word in (b"[", b"]"))  # Around what is logged already.
BEGIN_ERROR, END_ERROR = (OPENING + word + CLOSING for word in (b"<", b">"))  # Around the lines of one error.
FLUSH = OPENING + b"flush" + CLOSING  # The relay answers when it has dealt with all that came before.

relayed = set(os.environ.get(VARIABLE, "").split())


def name_of(fd: int) -> str:
    status = os.fstat(fd)
    return f"{status.st_dev}:{status.st_ino}"


def is_relayed(fd: int) -> bool:
    """The program may have pointed the descriptor elsewhere."""
    with suppress(OSError):
        return bool(relayed) and name_of(fd) in relayed
    return False


def as_logged(data: bytes, fd: int) -> bytes:
    """What to write to the descriptor so that a relay shows `data` and doesn't keep it."""
    return BEGIN + data + END if is_relayed(fd) else data


def introduction(who: object) -> bytes:
    return OPENING + json.dumps(who).encode() + CLOSING


def logging_to_the_console() -> AbstractContextManager[None]:
    """The same for all that is written inside the block, where that is done by someone else's code."""
    return between(BEGIN, END)


@contextmanager
def between(first: bytes, last: bytes) -> Iterator[None]:
    descriptors = {name_of(fd): fd for fd in (1, 2) if is_relayed(fd)}.values()

    def mark(which: bytes) -> None:
        for stream in (sys.__stdout__, sys.__stderr__) if descriptors else ():
            with suppress(AttributeError, OSError, RuntimeError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        for fd in descriptors:
            with suppress(OSError):
                os.write(fd, which)

    mark(first)
    try:
        yield
    finally:
        mark(last)
