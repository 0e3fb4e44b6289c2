"""Reads one file of any kind as records."""

import bisect
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Sequence

from rankfilter.read.input.files import Block, Note, Source
from rankfilter.read.input.kinds import OWN_JSON
from rankfilter.read.parse import skim
from rankfilter.read.parse.counting import Counting
from rankfilter.read.parse.json_lines import MAX_DEPTH, TooDeep, own_records, parse_object, record_of
from rankfilter.read.parse.lines import Line, Lines
from rankfilter.read.parse.picks import forget_picks, picks_of
from rankfilter.read.parse.survey import Survey, survey_of
from rankfilter.read.parse.text import Text
from rankfilter.read.record import Origin, Record

_OUR_START = re.compile(r'\{"@?timestamp": ?"')
_RECORD_BYTES = 256  # A block of short plain lines is given out in batches of no more records than one of JSON has.
_LOSSES = 100  # So many states of a bar in one line are enough for a chart.
_RETRIED = 32  # If some line of JSON is damaged, the others are tried again so many at a time.
_REMEMBERED = 32  # So many of the last records are kept, in case text follows them.


class Reader:
    def __init__(self, source: Source, note: Note, *, after: "Reader | None" = None, for_numbers: bool = False) -> None:
        """`after` has read the lines before those that this one will be given.

        `for_numbers` gives more of the states of a bar that were drawn over on a console.
        """
        self._source, self._note, self._for_numbers = source, note, for_numbers
        self._has_text, self._last_line = False, 0
        self._before_text: list[Record] = after._before_text if after else []  # The last few records.
        self._counting: Counting = after._counting if after else Counting()
        if after and after._has_text:
            self._has_text = True
            self._text.go_on_after(after._text)

    # These two are made when the first line of text comes, since they need a survey of the file.
    @functools.cached_property
    def _lines(self) -> Lines:
        survey = survey_of(self._source)
        losses = _LOSSES if self._for_numbers else 0
        return Lines(survey.disabled, mpi_adds_a_space=survey.mpi_adds_a_space, losses=losses)

    @functools.cached_property
    def _text(self) -> Text:
        return Text(self._source, survey_of(self._source))

    @property
    def survey(self) -> Survey | None:
        """None as long as it has read no plain text."""
        return survey_of(self._source) if self._has_text else None

    def batches(self, block_size: int, *, skimmed: bool = False, errors: bool = True) -> Iterator[list[Record]]:
        """Every record; or if `skimmed`, those that `skim` picks, with or without the `errors` in JSON."""
        for part in filter(None, (open_part() for open_part in self._source.parts)):
            reader = Reader(part, self._note, for_numbers=self._for_numbers)
            yield from reader.batches(block_size, skimmed=skimmed, errors=errors)
        step = block_size // _RECORD_BYTES
        for records in self._picked(errors) if skimmed else self._everything(block_size):
            records = self._counting.marked(records, may_hold_back=True)
            yield from (records[start : start + step] for start in range(0, len(records), step))
        if records := self.finish(self._last_line):
            yield records

    def _everything(self, block_size: int) -> Iterator[list[Record]]:
        for block in self._source.blocks(block_size, self._note):
            self._source.advance(len(block.data))
            self._last_line = block.first_line + max(block.lines - 1, 0)
            yield self._read_all(block)

    def _picked(self, errors: bool) -> Iterator[list[Record]]:
        picks = picks_of(self._source, errors)
        for lines, numbers in picks.read(self._note):
            yield self._read(lines, numbers, all(map(skim.is_all_json, lines)))
        self._last_line = picks.last_line
        forget_picks(self._source)

    def read(self, block: Block) -> list[Record]:
        """The records that are whole after this block. Plain text is held back while a later line may add to it."""
        return self._counting.marked(self._read_all(block))

    def release(self, line: int, earlier_line: int) -> list[Record]:
        """The records that were held back, as `Text.release` has it."""
        return self._counting.marked(self._text.release(line, earlier_line)) if self._has_text else []

    def finish(self, number: int) -> list[Record]:
        """All that was held back. `number` is that of the last line."""
        if not self._has_text:
            return self._counting.marked([])
        for line in self._lines.finish():
            self._add(line, self._text.origin_of(line, number), number)
        return self._counting.marked(self._text.take(None))

    def _read_all(self, block: Block) -> list[Record]:
        lines = block.data.removesuffix(b"\n").split(b"\n")
        return self._read(lines, range(block.first_line, block.first_line + len(lines)), skim.is_all_json(block.data))

    def _read(self, lines: list[bytes], numbers: Sequence[int], is_json: bool) -> list[Record]:
        records = own_records(lines, self._source.name, numbers) if is_json else None
        if records is None or (self._has_text and not self._text.is_idle()):
            return self._with_text(lines, numbers, records)
        if records and self._has_text:
            self._text.passed(records)
        elif records:
            self._before_text = records[-_REMEMBERED:]
        return records

    def _with_text(self, lines: list[bytes], numbers: Sequence[int], records: list[Record] | None) -> list[Record]:
        """`records` are those of the lines if all are JSON."""
        text = self._text
        if not self._has_text and self._before_text:
            text.passed(self._before_text)
        self._has_text = True
        others: list[int] = []
        if records is None:
            records, others = self._json_and_others(lines, numbers)
        if others:
            text.boundaries.expect(b"\n".join(lines[place] for place in others))
        text.add_records(records)
        passed = 0  # The records before the line in hand.
        for place in others:
            number = numbers[place]
            if records and (before := bisect.bisect(records, number, key=operator.attrgetter("line"))) > passed:
                text.passed(records[passed:before])
                passed = before
            for line in self._lines.read(lines[place]):
                self._add(line, text.origin_of(line, number), number)
        if len(records) > passed:
            text.passed(records[passed:])
        return text.take(numbers[-1] if others else None)

    def _json_and_others(self, lines: list[bytes], numbers: Sequence[int]) -> tuple[list[Record], list[int]]:
        """The records of the lines that are our own JSON, and the positions of the other lines."""

        def parse(places: list[int]) -> list[Record] | None:
            chosen = list(map(lines.__getitem__, places))
            return own_records(chosen, self._source.name, list(map(numbers.__getitem__, places)))

        is_own = list(map(bytes.startswith, lines, itertools.repeat(OWN_JSON)))
        own = list(itertools.compress(range(len(lines)), is_own))
        others = list(itertools.compress(range(len(lines)), map(operator.not_, is_own)))
        if (records := parse(own) if own else []) is not None:
            return records, others
        records = []
        for start in range(0, len(own), _RETRIED):
            places = own[start : start + _RETRIED]
            if (some := parse(places)) is None:
                others += places
            else:
                records += some
        return records, sorted(others)

    def _add(self, line: Line, origin: Origin, number: int) -> None:
        text, name = self._text, self._source.name
        if "{" not in line.text:
            text.add(line, origin, number)
            return
        # A record may stand behind other text on its line: a bar, a print, or half a record that was cut short.
        starts = [match.start() for match in _OUR_START.finditer(line.text, 0, 1 << 20)][:20]
        candidates = [0, *starts] if line.text.startswith("{") else starts
        for start in dict.fromkeys(candidates):
            try:
                data = parse_object(line.text[start:])
            except TooDeep:
                self._note(f"{name}: passed over a line that is nested over {MAX_DEPTH} levels deep")
                return
            if data and (record := record_of(data, text.time, origin, name, number)):
                if line.text[:start].strip():
                    self._add(line._replace(text=line.text[:start]), origin, number)
                text.add_records([record])
                text.time = record.time
                if record.origin.text is None:  # It is our own JSON.
                    text.trusts_clocks = False
                return
        if starts[:1] == [0] and not line.text.rstrip().endswith("}"):
            self._note(f"{name}: passed over a record that is cut short: {line.text[:300]}")
        else:
            text.add(line, origin, number)
