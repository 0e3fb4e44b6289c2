"""Finds the input files, and reads each as blocks of whole UTF-8 lines."""

import bz2
import codecs
import errno
import functools
import gzip
import itertools
import json
import lzma
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

from rankfilter.read.input import kinds
from rankfilter.read.input.long_lines import MAX_LINE_BYTES, Piece, long_line_at
from rankfilter.read.input.parts import parts_beside, parts_of
from rankfilter.schema import STACKS_SUFFIX

_CHUNK = 1 << 20
_BUFFER_BYTES = 4096  # With Python 3.14's default, each short look into a file would read 128 KiB.
_AT_ONE_OPENING = 1 << 14  # Bytes. Opening a file is slow, above all on a shared disk.
MARK_BYTES = 256  # So many of a log's bytes tell it from another log.
# By a file's first bytes.
_COMPRESSIONS: dict[bytes, tuple[str, Callable[[str], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    **{b"BZh%d1AY&SY" % level: ("bzip2", bz2.open) for level in range(1, 10)},
}
_ZSTANDARD = b"\x28\xb5\x2f\xfd"

Note = Callable[[str], object]  # Tells the user about something that was passed over.


def ignore(note: str) -> None:
    """The `Note` for a pass over files that another pass reads in full."""


class Block(NamedTuple):
    data: bytes
    first_line: int
    lines: int  # How many of them end in it.
    end: int  # Its offset in the file.


@dataclass(frozen=True)
class Source:
    """A file as it was when we began: a job that is still running gives the same on every pass."""

    name: str
    path: str  # Plain UTF-8: the file itself, or a temporary copy.
    start: int
    size: int
    modified: float
    is_dump: bool = False  # It is no log, but a dump of torch's flight recorder.
    head: bytes = b""  # Its first bytes, by which it is found again if it is rotated meanwhile.
    earlier: bytes = b""  # Lines from before `start` that are read first: the start notes, where the rest is left out.
    first_line: int = 1
    # The older parts of a rotated file, oldest first. Each is opened when it is called, and is None if that fails.
    parts: "Sequence[Callable[[], Source | None]]" = field(default=(), compare=False)
    # It is called with the number of bytes read, for a progress bar. The default does nothing.
    advance: Callable[[int], object] = field(default=int, compare=False)
    cores: int = field(default=1, compare=False)  # How many may read it. Only a command allows more than one.
    # What a first pass has learnt. All sources share it, as one file may tell for another.
    learnt: dict[object, Any] = field(default_factory=dict, compare=False)

    def blocks(self, size: int, note: Note) -> Iterator[Block]:
        """Runs of whole lines, of about `size` bytes. The file is closed between them, so there can be thousands."""
        position, line = self.start, self.first_line + self.earlier.count(b"\n")
        if self.earlier:
            yield Block(self.earlier, self.first_line, line - self.first_line, position)
        while position < self.size and not self.is_dump:
            try:
                with self.open() as file:
                    blocks = list(_next_blocks(file, position, size, self.size))
            except OSError as error:
                note(self._cannot_read(error))
                return
            for data, length in blocks:
                if not length:
                    return
                if len(data) < length:
                    note(f"{self.name}: left out the middle of a line of {length:,} bytes")
                lines = count_lines(data)
                yield Block(data, line, lines, position + length)
                position, line = position + length, line + lines

    def between(self, begins: Sequence[int], ends: Sequence[int], note: Note) -> Iterator[bytes]:
        """The lines between each begin and its end, which must lie within one block."""
        if not begins:
            return
        try:
            with self.open() as file:
                for begin, end in zip(begins, ends, strict=True):
                    if begin < self.start:
                        yield self.part(begin, end, first_line=0).earlier
                    else:
                        yield _next_block(file, begin, end - begin, end).data
        except OSError as error:
            note(self._cannot_read(error))

    def _cannot_read(self, error: OSError) -> str:
        return f"{self.name}: could not read it to its end: {error.strerror or error}"

    def cut(self, size: int) -> "list[Source]":
        """Cut it into stretches of whole lines, of about `size` bytes. Each numbers its lines from `first_line`."""
        if self.size - self.start <= size:
            return [self]
        cuts = [self.start - len(self.earlier)]
        with suppress(OSError), self.open() as file:
            for offset in range(self.start + size, self.size, size):
                file.seek(offset)
                if file.readline(min(MAX_LINE_BYTES, self.size - offset - 1)).endswith(b"\n"):
                    cuts.append(file.tell())
        return [self.part(begin, end, self.first_line) for begin, end in itertools.pairwise([*cuts, self.size])]

    def part(self, begin: int, end: int, first_line: int) -> "Source":
        """What lies between two offsets. `earlier` counts as standing just before `start`."""
        base = self.start - len(self.earlier)
        earlier, start, size = self.earlier[begin - base : end - base], max(begin, self.start), max(end, self.start)
        return replace(self, start=start, size=size, earlier=earlier, first_line=first_line, learnt={})

    def with_its_parts(self) -> "Iterator[Source]":
        """Its older parts and then itself, each as a source without parts."""
        yield from filter(None, (open_part() for open_part in self.parts))
        yield replace(self, parts=()) if self.parts else self

    def open(self) -> BinaryIO:
        """The file, also if a rotation has since renamed, copied or compressed it."""
        with suppress(FileNotFoundError):
            file = open(self.path, "rb", _BUFFER_BYTES)  # noqa: SIM115 (the caller closes it)
            if file.read(len(self.head)) == self.head:
                return file
            file.close()
        for name in reversed(parts_beside(self.path)):
            if _first_bytes(name).startswith(self.head):
                with suppress(FileNotFoundError):
                    return open(_plain_copy(name, self.head)[1], "rb", _BUFFER_BYTES)
        raise FileNotFoundError(errno.ENOENT, "it has been removed or written anew", self.path)

    def whole_lines(self) -> "Source":
        """Without a last line that is still being written."""
        with self.open() as file:
            return self if self.is_dump else replace(self, size=end_of_last_line(file, self.start, self.size))


def count_lines(data: bytes) -> int:
    """The number of newlines. This is several times as fast as `count`, which looks at each byte by itself."""
    return len(data) - len(data.replace(b"\n", b""))


def end_of_last_line(file: BinaryIO, start: int, size: int) -> int:
    """The offset after the last whole line, or `start` if there is none.

    A progress bar never ends its line. So once that is very long, a carriage return counts as an end too.
    """
    end = size
    while end > start:
        begin = file.seek(max(start, end - 4096))
        data = file.read(end - begin)
        cut = data.rfind(b"\n") + 1
        if not cut and size - end > 65_536:
            cut = data.rfind(b"\r") + 1
        if cut:
            return begin + cut
        end = begin
    return start


def _next_blocks(file: BinaryIO, start: int, size: int, end: int) -> Iterator[Piece]:
    """One block, or several if they are small. A length of 0 means that the file has become shorter."""
    position, last_start = start, start + max(0, _AT_ONE_OPENING - size)
    while position < end and position <= last_start:
        piece = _next_block(file, position, size, end)
        yield piece
        if not piece.length:
            return
        position += piece.length


def _next_block(file: BinaryIO, start: int, size: int, end: int) -> Piece:
    file.seek(start)
    data = file.read(min(size, MAX_LINE_BYTES, end - start))
    if whole := data.rfind(b"\n") + 1:
        return Piece(data[:whole], whole)
    data += file.readline(min(MAX_LINE_BYTES + 1, end - start) - len(data))
    return Piece(data, len(data)) if len(data) <= MAX_LINE_BYTES else long_line_at(file, start, data, end)


class NotALog(Exception):
    """Its text says why."""


@contextmanager
def opened(paths: Iterable[str], note: Note, *, may_be_none: bool = False) -> Iterator[list[Source]]:
    """The logs at `paths`, each once. Raises ValueError if one can't be read, or if there are none and must be."""
    _keep_freed_memory()
    with tempfile.TemporaryDirectory(prefix="rankfilter-") as spool:
        learnt: dict[object, Any] = {}
        found = dict(files_at(paths).values())

        def open_one(name: str) -> Source | None:
            is_named = found.get(name, False)
            if name != kinds.unrotated_name(name) and not os.path.exists(name):  # It may have been compressed since.
                name = next((own for own in parts_beside(name) if kinds.unpacked_name(own) == name), name)
            try:
                return open_source(name, spool, note, learnt)
            except NotALog as reason:
                if is_named or not name.endswith(".json"):  # Each checkpoint has several.
                    note(f"{name}: passed over, as {reason}")
            except OSError as error:
                if not isinstance(error, FileNotFoundError) or (is_named and not may_be_none):
                    raise ValueError(f"{name}: cannot read it: {error.strerror or error}") from None
                note(f"{name}: passed over, as it has been removed")
            return None

        # A file of stacks may be named by `logs/*`. It is read with its rank's file.
        names = [name for name in found if not name.endswith(STACKS_SUFFIX) or len(found) == 1]
        sources = _open_with_parts(names, open_one)
        if not (sources or may_be_none):
            raise ValueError("none of these files is a log that can be read")
        yield sources


def _open_with_parts(names: list[str], open_one: Callable[[str], Source | None]) -> list[Source]:
    """Of a rotated file, it opens the newest part that can be read. The older ones are opened when they are needed."""
    listed = parts_of(names, _first_bytes)
    newest = []
    for name, parts in listed.items():
        source = open_one(name)
        while not source and parts:
            source = open_one(parts.pop())
        if source:
            newest.append(source)
    # A job may have rotated a file between the listing and the opening, or since.
    listed_again = parts_of([source.name for source in newest], _first_bytes)
    sources = []
    for source in newest:
        parts = listed_again.get(source.name) or listed.get(source.name, [])
        known = set(map(kinds.unpacked_name, listed.get(source.name, ())))
        older = itertools.takewhile(functools.partial(_is_older, source, known), parts)
        openers = [functools.cache(functools.partial(open_one, part)) for part in older]
        sources.append(replace(source, parts=openers) if openers else source)
    return sources


def _keep_freed_memory() -> None:
    """glibc hands each block's memory back to the system, and getting it anew takes a third of the time of skimming.

    It stops doing so once it has seen a larger allocation freed. This one is never touched, and so costs nothing.
    """
    bytes(16 * _CHUNK)


def _is_older(source: Source, known: set[str], part: str) -> bool:
    """A part that has appeared since the listing, and begins as `source` does, is that very log under a new name."""
    return kinds.unpacked_name(part) in known or not (source.head and _first_bytes(part).startswith(source.head))


def files_at(paths: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """By real path: the name, and whether the user gave that very file."""
    found: dict[str, tuple[str, bool]] = {}
    for path in paths:
        if path == "-" or not os.path.isdir(path):
            found[os.path.realpath(path)] = path, True
            continue
        if not (names := sorted(_logs_in(path, os.path.realpath(path)))):
            raise ValueError(f"{path}: there are no log files in this folder")
        for name, real_path in names:
            found.setdefault(real_path, (name, False))
    return found


def _logs_in(folder: str, real_folder: str) -> Iterator[tuple[str, str]]:
    """Each with its real path. A follower asks several times a second, so no file is looked at by itself."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            real_path = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(real_folder, entry.name)
            if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                yield from _logs_in(entry.path, real_path)
            elif kinds.has_a_logs_name(entry.name) and entry.is_file():
                yield entry.path, real_path


def open_source(name: str, spool: str, note: Note, learnt: dict[object, Any]) -> Source:
    """A file that isn't plain UTF-8 gets a copy in the folder `spool`. Raises NotALog or OSError."""
    path = name
    if name == "-":
        path = _copy(sys.stdin.buffer, spool)
    elif not os.path.isfile(name):  # A pipe, as from `<(kubectl logs ...)`; or nothing, and this raises.
        with open(name, "rb") as file:
            path = _copy(file, spool)
    modified = os.path.getmtime(path)
    path = _unpacked(name, path, spool, note)
    start, head = _head(path)
    if kinds.is_flight_recorder_dump(head):
        return Source(name, path, 0, os.path.getsize(path), modified, is_dump=True, learnt=learnt)
    encoding = json.detect_encoding(head)  # UTF-16, as PowerShell writes it, with or without a BOM.
    if not encoding.startswith("utf-8") and _is_text_in(encoding, head):
        with open(path, "rb") as file:
            path = _copy(codecs.EncodedFile(file, "utf-8", encoding, "replace"), spool)
        start, head = _head(path)
    if kinds.is_binary(name, head):
        raise NotALog("it is not text")
    if kinds.is_other_json(name, head):
        raise NotALog("its JSON holds no log records")
    start += len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
    with open(path, "rb", _BUFFER_BYTES) as file:  # Both from one file, whatever happens to its name.
        size, mark = os.fstat(file.fileno()).st_size, file.read(MARK_BYTES)
    return Source(name, path, start, size, modified, head=mark, learnt=learnt)


def _is_text_in(encoding: str, head: bytes) -> bool:
    """Without a BOM, an encoding is guessed from where the zeros stand. A binary file has zeros too."""
    has_a_bom = head[0] in codecs.BOM_UTF16
    text = head[:1024].decode(encoding, "ignore")
    return has_a_bom or "\n" in text or text.isprintable()


@functools.lru_cache(maxsize=16)
def _plain_copy(name: str, head: bytes) -> tuple[object, str]:
    """A temporary folder, which lasts as long as the cache keeps it, and the path of the file's plain bytes.

    `head` is only a key for the cache, since a rotation gives one name to one log after another.
    """
    spool = tempfile.TemporaryDirectory(prefix="rankfilter-")
    return spool, _unpacked(name, name, spool.name, ignore)


def _first_bytes(name: str) -> bytes:
    """Unpacked; empty if they can't be read."""
    with suppress(EOFError, OSError, zlib.error, lzma.LZMAError), open(name, "rb", _BUFFER_BYTES) as file:
        head = file.read(kinds.HEAD_BYTES)
        for first_bytes, (_, open_packed) in _COMPRESSIONS.items():
            if head.startswith(first_bytes):
                with open_packed(name) as packed:
                    return bytes(packed.read(kinds.HEAD_BYTES))
        return head
    return b""


def _unpacked(name: str, path: str, spool: str, note: Note) -> str:
    """The path of a plain copy, if the file is compressed."""
    with open(path, "rb", _BUFFER_BYTES) as file:
        magic = file.read(16)
    if magic.startswith(_ZSTANDARD):
        raise NotALog(f"it is compressed with Zstandard; unpack it first, as with `zstd -d {name}`")
    for first_bytes, (compression, open_packed) in _COMPRESSIONS.items():
        if magic.startswith(first_bytes):
            with open_packed(path) as packed, tempfile.NamedTemporaryFile(dir=spool, delete=False) as copy:
                while True:
                    try:
                        piece = packed.read1(_CHUNK)
                    except (EOFError, OSError, zlib.error, lzma.LZMAError):
                        note(f"{name}: the {compression} data is cut short or damaged; read what comes before that")
                        break
                    if not piece:
                        break
                    copy.write(piece)
            return copy.name
    return path


def _copy(file: Any, spool: str) -> str:
    with tempfile.NamedTemporaryFile(dir=spool, delete=False) as copy:
        shutil.copyfileobj(file, copy, _CHUNK)
    return copy.name


def _head(path: str) -> tuple[int, bytes]:
    """Where the file's text begins, and its first bytes from there. logrotate's copytruncate leaves zeros before it."""
    with open(path, "rb", _BUFFER_BYTES) as file:
        head = file.read(kinds.HEAD_BYTES)
        if not head.startswith(bytes(4)):
            return 0, head
        while head and not head.lstrip(b"\0"):
            head = file.read(_CHUNK)
        start = file.seek(-len(head.lstrip(b"\0")), os.SEEK_CUR)
        return start, file.read(kinds.HEAD_BYTES)
