"""Makes records of plain lines: finds their time, level and launch, and joins each writer's tracebacks."""

import bisect
from operator import attrgetter

from rankfilter.read.bars import bar_in
from rankfilter.read.input.files import Source
from rankfilter.read.parse.boundaries import Boundaries
from rankfilter.read.parse.heads import level_in, rank_in, split_head, time_without_a_year
from rankfilter.read.parse.joining import OpenRecord, margins_of
from rankfilter.read.parse.lines import Line
from rankfilter.read.parse.survey import Survey, node_of
from rankfilter.read.parse.tracebacks import HEADER, Traceback, begins_traceback, is_frame
from rankfilter.read.progress import is_progress, is_training
from rankfilter.read.record import DRAWN_OVER, Origin, Record, parse_time

UNCAUGHT = "py.exceptions"  # The logger of a traceback that no log line introduces, as under `capture`.

_BACKLOG = "    before: "  # TextFormatter puts these lines between an error and its traceback.
_PATIENCE = 5_000  # Lines of others, after which a writer's record counts as whole.


def _shows_work(record: Record) -> bool:
    """It isn't known yet which bar counts the steps, so every bar that may count them shows work."""
    bar = bar_in(record.message)
    return is_training(bar, record.message) is not False if bar else is_progress(record)


class Text:
    """Takes one file's lines in order. `take` gives the records that are whole, in the file's order."""

    def __init__(self, source: Source, survey: Survey) -> None:
        self.time = ""  # The latest in the file, which a line without one is given.
        self.trusts_clocks = True  # A line's own time has no zone, and so can't be set beside JSON's.
        self.boundaries = Boundaries(survey)
        self._source, self._survey = source, survey
        self._open: dict[Origin, OpenRecord] = {}  # By the writer that the prefixes name.
        self._last_hooked: dict[str, Origin] = {}  # By srun's task, who last wrote through torch's hook.
        self._bare_header: Origin | None = None  # The writer of the last line, if that was a traceback's header.
        self._dated = survey.first_date  # The latest time that came with a year.
        self._whole: list[Record] = []
        self._last_text_formatter: dict[str | None, Origin] = {}  # By pod, the writer of an open TextFormatter record.
        self._pod: str | None = None  # That of the last line.
        self._times_of_pods: dict[str | None, str] = {}

    def add_records(self, records: list[Record]) -> None:
        self._whole += records

    def passed(self, records: list[Record]) -> None:
        """The next text stands after these records of our own JSON."""
        self.time, self.trusts_clocks = records[-1].time, False
        if any(record.origin.rank is not None for record in records):
            self.boundaries.saw_a_ranks_json()

    def go_on_after(self, earlier: "Text") -> None:
        """Count the launches on from where another reading of the same file has got to."""
        self.time, self.trusts_clocks, self.boundaries = earlier.time, earlier.trusts_clocks, earlier.boundaries
        self.boundaries.go_on_with(self._survey)

    def is_idle(self) -> bool:
        """Whether it holds no record back."""
        return not (self._open or self._whole)

    def origin_of(self, line: Line, number: int) -> Origin:
        """Who wrote the line, in which launch. Ask once for each line."""
        labels = line.labels
        if labels.pod != self._pod:  # Each pod's log has its own latest time.
            self._times_of_pods[self._pod] = self.time
            self._pod = labels.pod
            self.time = self._times_of_pods.get(self._pod, "")
        if labels.time:
            self.time = parse_time(labels.time) or self.time
            labels = labels._replace(time=None)  # The survey caches an origin for each set of labels.
        origin = self._survey.origin(labels, 0)
        launch = self.boundaries.launch_of(line, number, origin, self.time)
        return self._survey.origin(labels, launch) if launch else origin

    def add(self, line: Line, origin: Origin, number: int) -> None:
        text = line.text.rstrip()
        if line.is_drawn_over:
            self._whole.append(self._record_of(line, text, origin, number)._replace(logger=DRAWN_OVER))
            return
        if origin.rank is None and text.startswith("    "):
            # TextFormatter writes a record's lines together, and indents the later ones.
            origin = self._last_text_formatter.get(origin.pod, origin)
        if not text or (line.labels.task and self._is_the_rest_of_a_line(line, origin)):
            return
        if not line.labels.rows and self._bare_header and is_frame(text):
            self._take_over(self._bare_header, origin)
        self._bare_header = origin if line.labels.place and text.endswith(HEADER) else None
        current = self._open.get(origin)
        if current and self._continues(current, line, origin, number):
            return
        if begins_traceback(text):
            self._begin(origin, self._traceback_from(text, line, origin, number))
        else:
            self._add_record(self._record_of(line, text, origin, number), line, origin)

    def _take_over(self, labelled: Origin, unlabelled: Origin) -> None:
        """Ray labels only the first line of a message from another process."""
        if opened := self._open.pop(labelled, None):
            self._begin(unlabelled, opened)

    def _add_record(self, record: Record, line: Line, writer: Origin) -> None:
        if self._last_text_formatter.get(writer.pod) == record.origin:
            writer = record.origin
        current, text = self._open.get(writer), line.text.rstrip()
        if record.message.endswith(HEADER):
            self._begin(writer, self._traceback_after(record, line))
        elif current and current.waits_for_more():
            current.interruptions += 1
            self._whole.append(record)
        elif is_frame(text):  # Ray leaves the header out, and ranks that share a pipe tear it.
            headless = self._traceback_from(text, line, writer, record.line)
            headless.plain = [record]
            self._begin(writer, headless)
        else:
            self._begin(writer, OpenRecord(record))

    def _record_of(self, line: Line, text: str, origin: Origin, number: int) -> Record:
        head, text = split_head(text)
        if not line.text.startswith("    "):
            self._last_text_formatter.pop(origin.pod, None)
        if "role" in head:
            rank = int(head["rank"]) if head["rank"] != "?" else origin.rank
            role = None if head["role"] == "default" else head["role"]
            origin = origin._replace(rank=rank, role=role)
            self._last_text_formatter[origin.pod] = origin
        elif origin.rank is None and text.startswith("[") and (rank := rank_in(head, text)) is not None:
            origin = origin._replace(rank=rank)
        own_time = self.time if line.labels.time else self._time_of(head)
        self.time = own_time or self.time
        level = level_in(head)
        record = Record(self.time, level, head.get("logger", ""), text, origin, 0, (), self._source.name, number)
        node = node_of(line.labels)
        if not (origin.text and self.boundaries.wants_progress(node) and level in ("", "INFO")):
            return record
        if _shows_work(record) or self.boundaries.is_long_after_a_stop(node, own_time):
            launch = origin.text._replace(number=self.boundaries.saw_progress(node, own_time))
            return record._replace(origin=origin._replace(text=launch))
        return record

    def _traceback_from(self, text: str, line: Line, origin: Origin, number: int) -> OpenRecord:
        """Open a traceback that no log line introduces."""
        level = "ERROR" if line.labels.hook is None else "CRITICAL"  # Without the hook, it may be survived.
        record = Record(self.time, level, UNCAUGHT, "", origin, 0, (), self._source.name, number)
        if not is_frame(text):
            self.boundaries.saw_traceback(node_of(line.labels), number)
        return OpenRecord(record, Traceback.beginning_with(text, number), last_line=number)

    def _traceback_after(self, record: Record, line: Line) -> OpenRecord:
        """Open a traceback whose header ends a log line, or is glued to the end of someone's print."""
        if record.level:
            opened = OpenRecord(record, Traceback([HEADER]))
        else:
            if before := record.message.removesuffix(HEADER).rstrip():
                self._whole.append(record._replace(message=before))
            opened = self._traceback_from(HEADER, line, record.origin, record.line)
        opened.margins = margins_of(line.text.rstrip(), record.message)
        return opened

    def _is_the_rest_of_a_line(self, line: Line, origin: Origin) -> bool:
        """srun may cut a line in two. If this is the second piece, it is added to the first."""
        task = line.labels.task or ""
        if line.labels.hook is not None:
            self._last_hooked[task] = origin
            return False
        writers = dict.fromkeys((self._last_hooked.get(task, origin), origin))
        earlier = filter(None, map(self._open.get, writers))
        return any(own.takes_the_rest_of_its_line(line.text.rstrip()) for own in earlier)

    def _continues(self, current: OpenRecord, line: Line, origin: Origin, number: int) -> bool:
        """Add the line to its writer's open record, if it belongs there."""
        text, from_hook = line.text.rstrip(), line.labels.hook is not None
        if current.traceback:
            if not from_hook and (printed := current.print_shown_by(text)):
                self._whole.append(printed)
            is_taken = current.take(text, number, from_hook)
            if is_taken and current.plain and not current.traceback.kind:
                current.plain.append(self._record_of(line, text, origin, number))
            return is_taken
        current.last_line = number
        if text.startswith(_BACKLOG) and current.record.origin == self._last_text_formatter.get(self._pod):
            current.backlog.append(text.removeprefix(_BACKLOG))
            return True
        is_introduced = current.record.level in ("ERROR", "CRITICAL") or text.startswith(" ")
        if is_introduced and not from_hook and text.lstrip() == HEADER:
            current.traceback = Traceback([text.lstrip()], indent=len(text) - len(text.lstrip()))
        return current.traceback is not None

    def _time_of(self, head: dict[str, str]) -> str | None:
        if not self.trusts_clocks:
            return None
        if "clock" in head:
            return time_without_a_year(head, self._dated, self._source.modified)
        time = parse_time(head["time"]) if "time" in head else None
        self._dated = time or self._dated
        return time

    def _begin(self, writer: Origin, new: OpenRecord) -> None:
        if done := self._open.get(writer):
            self._whole += done.records()
        self._open[writer] = new

    def release(self, line: int, earlier_line: int) -> list[Record]:
        """As `take`, for a file that still grows: a record is whole if nothing was added to it after that line.

        A traceback that has not got to its exception waits longer, and is measured by `earlier_line`.
        """
        for origin, current in list(self._open.items()):
            is_cut_short = current.traceback and not current.traceback.kind
            if max(current.record.line, current.last_line) <= (earlier_line if is_cut_short else line):
                self._whole += self._open.pop(origin).records()
        return self.take(line)

    def take(self, line: int | None) -> list[Record]:
        """`line` is how far the file has been read, or None if no record will go on."""
        for origin, current in list(self._open.items()):
            length = len(current.traceback.lines) if current.traceback else 0
            patience = _PATIENCE + length * len(self._open)  # Each writer's traceback may be as long, and come between.
            if line is None or line - current.record.line > patience:
                self._whole += self._open.pop(origin).records()
        first_open = min((current.record.line for current in self._open.values()), default=float("inf"))
        self._whole.sort(key=attrgetter("line"))
        count = bisect.bisect_left(self._whole, first_open, key=attrgetter("line"))
        ready, self._whole = self._whole[:count], self._whole[count:]
        return ready
