"""Parts the tracebacks that several processes without a rank wrote at the same time, line by line."""

import collections
import math
from collections.abc import Iterable, Iterator

from rankfilter.read.merge.consoles import is_anyones
from rankfilter.read.parse.text import UNCAUGHT
from rankfilter.read.parse.tracebacks import CHAINED, Traceback, exception_in
from rankfilter.read.record import Record
from rankfilter.signs.numbers import masked

_MOST_HELD = 5_000  # Records, while the next batch may have more pieces.
_READINGS = 32  # So many ways to read the lines are followed at once.

_Reading = tuple[tuple[str, ...], tuple[int, ...]]  # One copy so far, and how many of its lines each process has shown.


def untangled(batches: Iterable[list[Record]]) -> Iterator[list[Record]]:
    """The same lines. Pieces that add up to N copies of one traceback are replaced with those copies."""
    held: list[Record] = []
    for batch in batches:
        records, held = held + batch, []
        tangles = _tangles(records)
        if tangles and tangles[-1][-1] == len(records) - 1 and len(records) - tangles[-1][0] < _MOST_HELD:
            start = tangles.pop()[0]
            records, held = records[:start], records[start:]
        if records:
            yield _replaced(records, tangles)
    if held:
        yield _replaced(held, _tangles(held))


def _tangles(records: list[Record]) -> list[list[int]]:
    """The places of each run of pieces. One begins where a traceback is cut short."""
    found: list[list[int]] = []
    for start in [place for place, record in enumerate(records) if record.logger == UNCAUGHT]:
        first = records[start]
        is_in_the_last_run = found and start <= found[-1][-1]
        if not is_in_the_last_run and not first.field("exc_type") and is_anyones(first.origin):
            found.append(_pieces(records, start))
    return found


def _replaced(records: list[Record], tangles: list[list[int]]) -> list[Record]:
    replaced: dict[int, list[Record]] = {}
    for places in tangles:
        if copies := _copies([records[place] for place in places]):
            replaced |= {place: [] for place in places} | {places[0]: copies}
    if not replaced:
        return records
    return [own for place, record in enumerate(records) for own in replaced.get(place, [record])]


def _lines_of(piece: Record) -> list[str]:
    return str(piece.field("exc_info") or piece.message).split("\n")


def _form(line: str) -> str:
    """The frames must be the same, but each process's error may have its own numbers."""
    return line if line.startswith(" ") else masked(line)


def _pieces(records: list[Record], start: int) -> list[int]:
    """The places of the records from there on that are parts of tracebacks."""
    origin, found = records[start].origin, []
    for place in range(start, len(records)):
        record = records[place]
        if record.origin != origin:
            continue
        text = "" if record.level else record.message
        if not (record.logger == UNCAUGHT or text.startswith((" ", *CHAINED)) or exception_in(text, must_be_sure=True)):
            break
        found.append(place)
    return found


def _copies(pieces: list[Record]) -> list[Record] | None:
    lines = [line for piece in pieces for line in _lines_of(piece)]
    texts: dict[str, list[str]] = collections.defaultdict(list)
    for line in lines:
        texts[_form(line)].append(line)
    count = math.gcd(*map(len, texts.values()))
    forms = _one_copy(list(map(_form, lines)), count) if count > 1 else None
    if not forms:
        return None
    unused = {form: iter(own) for form, own in texts.items()}
    rows = [[next(unused[form]) for _ in range(count)] for form in forms]
    copies = [_as_record(list(own), pieces[0]) for own in zip(*rows, strict=True)]
    return list(filter(None, copies)) if all(copies) else None


def _one_copy(lines: list[str], count: int) -> tuple[str, ...] | None:
    """The lines that give these if `count` processes each print them."""
    per_copy = {line: total // count for line, total in collections.Counter(lines).items()}
    readings: list[_Reading] = [((), (0,) * count)]
    for line in lines:
        following = (new for reading in readings for new in _after(reading, line, per_copy[line]))
        readings = list(dict.fromkeys(following))[:_READINGS]
    return readings[0][0] if readings else None


def _after(reading: _Reading, line: str, most: int) -> Iterator[_Reading]:
    """The line is from a process that is behind, or is the next of the one that is ahead."""
    copy, shown = reading
    for length in dict.fromkeys(shown):
        process = shown.index(length)
        moved = (*shown[:process], length + 1, *shown[process + 1 :])
        if length < len(copy) and copy[length] == line:
            yield copy, moved
        elif length == len(copy) and copy.count(line) < most:
            yield (*copy, line), moved


def _as_record(lines: list[str], first: Record) -> Record | None:
    traceback = Traceback.beginning_with(lines[0], first.line)
    if not all(traceback.take(line, first.line, from_hook=False) for line in lines[1:]):
        return None
    return first._replace(message=traceback.headline(), fields=traceback.fields())
