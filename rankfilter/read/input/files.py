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
from rankfilter.read.input.parts import parts_beside, parts_of
from rankfilter.schema import STACKS_SUFFIX

MAX_LINE_BYTES = 64_000_000
_CHUNK = 1 << 20
_AT_ONE_OPENING = 1 << 14  # Bytes. Opening a file is slow, above all on a shared disk.
_MARK = 256  # Bytes that tell one log from another.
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
    end: int = 0  # Its offset in the file.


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
    # The older parts of a rotated file, oldest first. Each is opened when it is called, and is None if that fails.
    parts: "Sequence[Callable[[], Source | None]]" = field(default=(), compare=False)
    advance: Callable[[int], object] = field(default=int, compare=False)  # Is told of the bytes read.
    # What a first pass has learnt. All sources share it, as one file may tell for another.
    learnt: dict[object, Any] = field(default_factory=dict, compare=False)

    def blocks(self, size: int, note: Note) -> Iterator[Block]:
        """Runs of whole lines, of about `size` bytes. The file is closed between them, so there can be thousands."""
        position, line = self.start, 1 + self.earlier.count(b"\n")
        if self.earlier:
            yield Block(self.earlier, 1, line - 1)
        while position < self.size and not self.is_dump:
            try:
                with self.open() as file:
                    blocks = list(_next_blocks(file, position, size, self.size))
            except OSError as error:
                note(f"{self.name}: could not read it to its end: {error.strerror or error}")
                return
            for data, length in blocks:
                if not length:
                    return
                lines = data.count(b"\n") if data else 1
                if data:
                    yield Block(data, line, lines, position + length)
                else:
                    note(f"{self.name}: passed over a line of {length:,} bytes; the limit is 64 MB")
                position, line = position + length, line + lines

    def with_its_parts(self) -> "Iterator[Source]":
        """Each by itself, oldest first."""
        yield from filter(None, (open_part() for open_part in self.parts))
        yield replace(self, parts=()) if self.parts else self

    def open(self) -> BinaryIO:
        """The file, also if a rotation has since renamed, copied or compressed it."""
        with suppress(FileNotFoundError):
            file = open(self.path, "rb")  # noqa: SIM115 (the caller closes it)
            if file.read(len(self.head)) == self.head:
                return file
            file.close()
        for name in reversed(parts_beside(self.path)):
            if _first_bytes(name).startswith(self.head):
                with suppress(FileNotFoundError):
                    return open(_plain_copy(name, self.head)[1], "rb")
        raise FileNotFoundError(errno.ENOENT, "it has been removed or written anew", self.path)

    def whole_lines(self) -> "Source":
        """Without a last line that is still being written."""
        with self.open() as file:
            return self if self.is_dump else replace(self, size=end_of_last_line(file, self.start, self.size))


def end_of_last_line(file: BinaryIO, start: int, size: int) -> int:
    """A progress bar never ends its line, so there the end of a long run of its states counts."""
    end = size
    while end > start:
        begin = file.seek(max(start, end - 4096))
        data = file.read(end - begin)
        if cut := data.rfind(b"\n") + 1 or (data.rfind(b"\r") + 1 if size - end > 65_536 else 0):
            return begin + cut
        end = begin
    return start


def _next_blocks(file: BinaryIO, start: int, size: int, end: int) -> Iterator[tuple[bytes, int]]:
    """One block, or several if they are small. A length of 0 means that the file has become shorter."""
    position, length = start, 1
    while length and position < end and position - start + size <= max(size, _AT_ONE_OPENING):
        data, length = _next_block(file, position, size, end)
        yield data, length
        position += length


def _next_block(file: BinaryIO, start: int, size: int, end: int) -> tuple[bytes, int]:
    """The block and its length. Of a line that is too long, only the length."""
    file.seek(start)
    data = file.read(min(size, end - start))
    if whole := data.rfind(b"\n") + 1:
        return data[:whole], whole
    length = len(data)
    while piece := file.readline(min(_CHUNK, end - start - length)):
        if piece.endswith(b"\n") or len(piece) < _CHUNK:
            length += len(piece)
            break
        # A progress bar makes one endless line, and so do the zeros in a file that was emptied while in use.
        cut = max(piece.rfind(b"\r"), piece.rfind(b"\0")) + 1
        length += cut or len(piece)
        if cut:
            break
    file.seek(start)
    return file.read(length) if length <= MAX_LINE_BYTES else b"", length


class NotALog(Exception):
    """Its text says why."""


@contextmanager
def opened(paths: Iterable[str], note: Note, may_be_none: bool = False) -> Iterator[list[Source]]:
    """The logs at `paths`, each once. Raises ValueError if one that is named can't be read, or if there are none."""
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
        newest, listed = [], parts_of(names, _first_bytes)
        for name, parts in listed.items():
            while not (source := open_one(name)) and parts:
                name = parts.pop()
            newest += [source] if source else []
        # A job may have turned a file over between the listing and the opening, or since.
        listed_again = parts_of([source.name for source in newest], _first_bytes)
        sources = []
        for source in newest:
            parts = listed_again.get(source.name) or listed.get(source.name, [])
            known = set(map(kinds.unpacked_name, listed.get(source.name, ())))
            older = itertools.takewhile(functools.partial(_is_older, source, known), parts)
            openers = [functools.cache(functools.partial(open_one, part)) for part in older]
            sources.append(replace(source, parts=openers) if openers else source)
        if not (sources or may_be_none):
            raise ValueError("none of these files is a log that can be read")
        yield sources


def _is_older(source: Source, known: set[str], part: str) -> bool:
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
    text = head[:1024].decode(encoding, "ignore")
    if not encoding.startswith("utf-8") and ("\n" in text or head[0] > 0xFD or text.isprintable()):
        with open(path, "rb") as file:
            path = _copy(codecs.EncodedFile(file, "utf-8", encoding, "replace"), spool)
        start, head = _head(path)
    if kinds.is_binary(name, head):
        raise NotALog("it is not text")
    if kinds.is_other_json(name, head):
        raise NotALog("its JSON holds no log records")
    start += len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
    with open(path, "rb") as file:  # Both from one file, whatever happens to its name.
        return Source(
            name, path, start, os.fstat(file.fileno()).st_size, modified, head=file.read(_MARK), learnt=learnt
        )


@functools.lru_cache(maxsize=16)
def _plain_copy(name: str, head: bytes) -> tuple[object, str]:
    """A folder that lasts as long as it is kept, and the path of the file's plain bytes."""
    spool = tempfile.TemporaryDirectory(prefix="rankfilter-")
    return spool, _unpacked(name, name, spool.name, ignore)


def _first_bytes(name: str) -> bytes:
    """Unpacked; empty if they can't be read."""
    with suppress(EOFError, OSError, zlib.error, lzma.LZMAError), open(name, "rb") as file:
        head = file.read(kinds.HEAD_BYTES)
        for first_bytes, (_, open_packed) in _COMPRESSIONS.items():
            if head.startswith(first_bytes):
                with open_packed(name) as packed:
                    return bytes(packed.read(kinds.HEAD_BYTES))
        return head
    return b""


def _unpacked(name: str, path: str, spool: str, note: Note) -> str:
    """The path of a plain copy, if the file is compressed."""
    with open(path, "rb") as file:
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
    with open(path, "rb") as file:
        head = file.read(kinds.HEAD_BYTES)
        if not head.startswith(bytes(4)):
            return 0, head
        while head and not head.lstrip(b"\0"):
            head = file.read(_CHUNK)
        start = file.seek(-len(head.lstrip(b"\0")), os.SEEK_CUR)
        return start, file.read(kinds.HEAD_BYTES)
