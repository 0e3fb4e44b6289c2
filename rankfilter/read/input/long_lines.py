"""Reads a line that is too long to be held whole."""

import re
from typing import BinaryIO, NamedTuple

from rankfilter.read.input.kinds import OWN_JSON

MAX_LINE_BYTES = 1 << 20
MAX_RECORD_BYTES = 8 << 20  # For our own JSON, whose writer may have been given a higher limit than its usual one.
_KEPT = 50_000  # Bytes at each end.
# A progress bar makes one endless line, and so do the zeros in a file that was emptied while in use.
_BREAKS = (b"\n", b"\r", b"\0")
# No character is cut in two, and no escape of JSON. So a record with one huge text is still a record.
_CUT_AT_THE_END = re.compile(rb"(?:[\xc0-\xff][\x80-\xbf]{0,3}|(?<!\\)\\+\w{0,4})\Z")
_CUT_AT_THE_START = re.compile(rb'\A(?:[\x80-\xbf]{1,3}|\\*"?)')


class Piece(NamedTuple):
    data: bytes
    length: int  # In the file. It is more than that of the data if something was left out.


def long_line_at(file: BinaryIO, start: int, head: bytes, end: int) -> Piece:
    """`head` is the line's beginning. A line with breaks in it is given piece by piece, and loses nothing."""
    if cut := max(map(head.rfind, _BREAKS)) + 1:
        return Piece(head[:cut], cut)
    length = _after_next_break(file, start + len(head), end) - start
    file.seek(start)
    if head.startswith(OWN_JSON) and length <= MAX_RECORD_BYTES:
        return Piece(file.read(length), length)
    file.seek(start + length - _KEPT)
    first, last = _CUT_AT_THE_END.sub(b"", head[:_KEPT]), _CUT_AT_THE_START.sub(b"", file.read(_KEPT))
    return Piece(first + f" [{length - len(first) - len(last):,} bytes left out] ".encode() + last, length)


def _after_next_break(file: BinaryIO, position: int, end: int) -> int:
    file.seek(position)
    while data := file.read(min(MAX_LINE_BYTES, end - position)):
        if places := [place for place in map(data.find, _BREAKS) if place >= 0]:
            return position + min(places) + 1
        position += len(data)
    return position
