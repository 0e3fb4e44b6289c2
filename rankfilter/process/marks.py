"""Under `run --stdio`, marks in a rank's output tell its relay what is saved already, and who the rank is.

They are escape sequences of a kind that terminals ignore, and the relay takes them out.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

VARIABLE = "RANKFILTER_STDIO"  # The pipes that some relay reads, so that child processes know them too.
WHO = "RANKFILTER_RELAY_FOR"  # Tells a new relay who its rank is. Later changes come as an `introduction`.

OPENING, CLOSING = b"\x1b_rankfilter", b"\x1b\\"
MARK = re.compile(rb"\x1b_rankfilter([^\x1b]*)\x1b\\")
BEGIN, END = (OPENING + word + CLOSING for word in (b"[", b"]"))  # Around what is to be shown, and not saved.
BEGIN_TEXT, END_TEXT = BEGIN.decode(), END.decode()
FLUSH = OPENING + b"flush" + CLOSING  # The relay answers when it has dealt with all that came before.

relayed = set(os.environ.get(VARIABLE, "").split())


def name_of(fd: int) -> str | None:
    """Where the descriptor leads. None if it is closed."""
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return f"{status.st_dev}:{status.st_ino}"


def is_relayed(fd: int) -> bool:
    """The program may have pointed the descriptor elsewhere."""
    return bool(relayed) and name_of(fd) in relayed


def as_logged(data: bytes, fd: int) -> bytes:
    """What to write to the descriptor so that a relay shows `data` and doesn't save it."""
    return BEGIN + data + END if is_relayed(fd) else data


def introduction(who: object) -> bytes:
    return OPENING + json.dumps(who).encode() + CLOSING


@contextmanager
def logging_to_the_console() -> Iterator[None]:
    """Have a relay show, and not save, all that someone else's code writes inside the block."""
    descriptors = {name_of(fd): fd for fd in (1, 2) if is_relayed(fd)}.values()  # One, if both lead to one pipe.

    def mark(which: bytes) -> None:
        if not descriptors:
            return
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(AttributeError, OSError, RuntimeError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        for fd in descriptors:
            with suppress(OSError):
                os.write(fd, which)

    mark(BEGIN)
    try:
        yield
    finally:
        mark(END)
