"""Show all ranks' logs in time order, each event once, with its ranks.

Lines that differ only in numbers fold, and show how they differ.

examples:
  rankfilter merge logs/
  rankfilter merge --follow --tail 20 logs/
  rankfilter merge --since 10m --level warning --rank 0-3 slurm-1234.out
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import orjson

from rankfilter.cli import output, selection
from rankfilter.cli.selection import Selection
from rankfilter.read.comms.calls import is_profiled
from rankfilter.read.input.files import Note, Source, opened
from rankfilter.read.input.follow import Follower, has_logs, is_pipe
from rankfilter.read.launches.growing import GrowingLaunches
from rankfilter.read.launches.launches import Launches
from rankfilter.read.launches.process import Launch
from rankfilter.read.merge import ends
from rankfilter.read.merge.fold import Event, fold
from rankfilter.read.merge.live import WAIT, LiveFold
from rankfilter.read.merge.summary import as_object, summary
from rankfilter.read.parse.seek import last_time_in
from rankfilter.read.record import seconds

_STYLES = {"DEBUG": "dim", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per event, with every value")
    parser.add_argument("--exact", action="store_true", help="merge only identical text")
    parser.add_argument("-f", "--follow", action="store_true", help="keep reading as the files grow, until Ctrl-C")
    selection.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    merge = _Merge(args)
    if args.follow:
        merge.follow(output.notes_at_once(args))
        return 0
    with output.reading(args, passes=2, bar=not sys.stdout.isatty()) as (sources, note):
        for events in merge.events_so_far(sources, note):
            merge.write(events)
    return 0


class _Merge:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._selection, self._text = args, Selection(args), _TextWriter()
        self._launches = Launches([], print)

    def write(self, events: list[Event]) -> None:
        if self._args.json:
            _write_json(events)
        else:
            self._text.write(events, self._launches)

    def events_so_far(self, sources: list[Source], note: Note) -> Iterator[list[Event]]:
        chosen = self._selection
        chosen.settle_times(max(map(last_time_in, sources), default="") if chosen.needs_the_end else "")
        if chosen.since and not self._args.exact:  # That counts each text's occurrences from the start.
            sources = ends.parts_since(sources, chosen.since)
        elif chosen.steps and not self._args.exact:
            sources = ends.parts_from_step(sources, chosen.steps.start)
        with output.without_collecting_garbage():
            if chosen.tail is None:
                yield from self._fold(sources, note)
            else:
                yield ends.last_events(sources, chosen.tail, lambda parts: self._each(parts, note))

    def _each(self, sources: list[Source], note: Note) -> Iterator[Event]:
        return itertools.chain.from_iterable(self._fold(sources, note))

    def _fold(self, sources: list[Source], note: Note) -> Iterator[list[Event]]:
        self._launches = launches = Launches(sources, note, for_verdicts=False)
        if any(map(is_profiled, launches.all)):
            note("the timings of collectives are left out; `rankfilter comms` shows them")
        self._selection.forget_steps()
        return map(self._selection.of, fold(sources, launches, self._args.exact, self._selection.before_folding, note))

    def follow(self, note: Note) -> None:
        follower, files = Follower(self._args.paths, note), []
        for path in self._args.paths:
            if not is_pipe(path) and has_logs(path):
                files.append(path)
            elif not is_pipe(path):
                note(f"{path}: there are no logs yet; waiting for them")
        with opened(files, note, may_be_none=True) as sources:
            sources = [source.whole_lines() for source in sources]
            follower.pass_over(sources)
            now, fresh = time.time(), []
            for events in self.events_so_far(sources, note):  # The newest may still wait for some of their ranks.
                fresh += [event for event in events if abs(now - seconds(event.time)) < WAIT]
                self.write([event for event in events if abs(now - seconds(event.time)) >= WAIT])
        launches = GrowingLaunches(self._launches)
        live = LiveFold(follower, launches, self._args.exact, self._selection.before_folding, note)
        live.add([record for event in fresh for record in event.records])
        sys.stdout.flush()
        try:
            for events in live.batches():
                self.write(self._selection.of(events))
                sys.stdout.flush()
                if output.has_no_reader():
                    return
        except KeyboardInterrupt:
            self.write(self._selection.of(live.rest()))
            raise


def _write_json(events: list[Event]) -> None:
    dumps, line = orjson.dumps, orjson.OPT_APPEND_NEWLINE
    for start in range(0, len(events), 100):
        sys.stdout.buffer.write(b"".join([dumps(as_object(e), option=line) for e in events[start : start + 100]]))


class _TextWriter:
    def __init__(self) -> None:
        self._launches: Launches | None = None
        self._has_several = self._has_roles = False
        self._place: tuple[Launch | None, str] = (None, "")
        self._styles: dict[str, Any] = {}
        if output.wants_colour():
            from rich.style import Style

            self._styles = {level: Style.parse(style) for level, style in _STYLES.items()}

    def write(self, events: list[Event], launches: Launches) -> None:
        """`launches` are those that the files had at first."""
        if launches is not self._launches:
            self._launches, self._has_several = launches, len(launches.all) > 1
            roles = {process.origin.role for launch in launches.all for process in launch.processes()}
            self._has_roles = bool(roles - {None, "default"})
        for event in events:
            time, first = event.time, event.records[0]
            self._write_title(event)
            level, logger, role = first.level, first.logger, first.origin.role or "default"
            ranks, text = summary(event)
            who = f"[{role} {ranks}]" if self._has_roles or role != "default" else f"[{ranks}]"
            parts = [time[11:23], who, "(late)" if event.is_late else "", level, logger and f"{logger}:", text]
            line = output.as_text(" ".join(filter(None, parts)))
            style = self._styles.get(level) or (event.is_late and self._styles.get("DEBUG"))
            print(style.render(line) if style else line)

    def _write_title(self, event: Event) -> None:
        launch, day = event.launch, event.time[:10]
        if self._place != (launch, day):
            self._place = (launch, day)
            title = [f"launch {launch.number}"] if self._has_several or launch.number > 1 else []
            if title := [*title, f"{day} UTC"] if day else title:
                print(f"--- {', '.join(title)}")
