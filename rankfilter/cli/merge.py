"""Show all ranks' logs in time order, each event once, with its ranks.

Lines that differ only in numbers fold, and show how they differ.

examples:
  rankfilter merge logs/
  rankfilter merge --follow --tail 20 logs/
  rankfilter merge --since 10m --level warning --rank 0-3 slurm-1234.out
"""

import argparse
import collections
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import orjson

from rankfilter.cli import output, selection
from rankfilter.cli.selection import Selection
from rankfilter.read.input.files import Note, Source, opened
from rankfilter.read.input.follow import Follower, has_logs, is_pipe
from rankfilter.read.launches.launches import Launches
from rankfilter.read.merge import ends
from rankfilter.read.merge.fold import Event, fold
from rankfilter.read.merge.live import WAIT, LiveFold
from rankfilter.read.merge.summary import as_object, summary
from rankfilter.read.merge.thinning import thinned
from rankfilter.read.parse.seek import last_time_in
from rankfilter.read.record import seconds

_STYLES = {"DEBUG": "dim", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "bold red"}
_EVENTS_IN_A_WRITE = 100

_flattened = itertools.chain.from_iterable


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
    with output.reading(args, passes=2, may_show_a_bar=not sys.stdout.isatty()) as (sources, note):
        for events in merge.events_so_far(sources, note):
            merge.write(events)
    return 0


class _Merge:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._selection, self._text = args, Selection(args), _TextWriter()
        self._launches = Launches()

    def write(self, events: list[Event]) -> None:
        if self._args.json:
            _write_json(events)
        else:
            self._text.write(events, self._launches)

    def events_so_far(self, sources: list[Source], note: Note) -> Iterator[list[Event]]:
        chosen = self._selection
        chosen.settle_times(max(map(last_time_in, sources), default="") if chosen.needs_the_end else "")
        with output.without_collecting_garbage():
            if self._args.launch not in (None, "all"):
                yield from self._of_one_launch(sources, note)
                return
            if chosen.since and not self._args.exact:  # --exact counts each text's occurrences from the start.
                sources = ends.parts_since(sources, chosen.since)
            elif chosen.steps and not self._args.exact:
                sources = ends.parts_from_step(sources, chosen.steps.start)
            if chosen.tail is None:
                yield from self._fold_all(sources, note)
            else:
                yield ends.last_events(sources, chosen.tail, lambda parts: _flattened(self._fold_all(parts, note)))

    def _of_one_launch(self, sources: list[Source], note: Note) -> Iterator[list[Event]]:
        self._launches = Launches(sources, note, for_verdicts=False)
        found = self._launches.chosen(self._args.launch)
        self._selection.launch = found[0].number if found else 1
        batches = self._fold(self._launches.sources_of(found[0]) if found else [], note)
        if self._selection.tail is None:
            yield from batches
        else:
            yield list(collections.deque(_flattened(batches), maxlen=self._selection.tail))

    def _fold_all(self, sources: list[Source], note: Note) -> Iterator[list[Event]]:
        self._launches = Launches(sources, note, for_verdicts=False)
        return self._fold(sources, note)

    def _fold(self, sources: list[Source], note: Note) -> Iterator[list[Event]]:
        chosen = self._selection
        chosen.forget_steps()
        batches = fold(sources, self._launches, self._args.exact, chosen.before_folding, note, notes_timings=True)
        return map(self._shown, batches)

    def _shown(self, events: list[Event]) -> list[Event]:
        return thinned(self._selection.of(events), keeps_all_states=self._args.exact)

    def follow(self, note: Note) -> None:
        follower, files = Follower(self._args.paths, note), []
        for path in self._args.paths:
            if is_pipe(path):
                continue
            if has_logs(path):
                files.append(path)
            else:
                note(f"{path}: there are no logs yet; waiting for them")
        with opened(files, note, may_be_none=True) as sources:
            sources = [source.whole_lines() for source in sources]
            follower.pass_over(sources)
            now, fresh = time.time(), []
            for events in self.events_so_far(sources, note):  # The newest may still wait for some of their ranks.
                fresh += [event for event in events if abs(now - seconds(event.time)) < WAIT]
                self.write([event for event in events if abs(now - seconds(event.time)) >= WAIT])
        live = LiveFold(follower, self._launches, self._args.exact, self._selection.before_folding, note)
        live.add([record for event in fresh for record in event.records])
        sys.stdout.flush()
        try:
            for events in live.batches():
                self.write(self._shown(events))
                sys.stdout.flush()
                if output.has_no_reader():
                    return
        except KeyboardInterrupt:
            self.write(self._shown(live.rest()))
            raise


def _write_json(events: list[Event]) -> None:
    for start in range(0, len(events), _EVENTS_IN_A_WRITE):
        some = events[start : start + _EVENTS_IN_A_WRITE]
        lines = [orjson.dumps(as_object(event), option=orjson.OPT_APPEND_NEWLINE) for event in some]
        sys.stdout.buffer.write(b"".join(lines))


class _TextWriter:
    def __init__(self) -> None:
        self._launches: Launches | None = None
        self._has_several_launches = self._has_roles = self._has_ranks = False
        self._titled = (0, "")  # The launch and the day of the last title.
        self._styles: dict[str, Any] = {}
        if output.wants_colour():
            from rich.style import Style

            self._styles = {level: Style.parse(style) for level, style in _STYLES.items()}

    def write(self, events: list[Event], launches: Launches) -> None:
        if launches is not self._launches:
            self._launches, self._has_several_launches = launches, len(launches.all) > 1
            self._has_roles = any(launch.all_roles() - {"default"} for launch in launches.all)
        self._has_ranks = self._has_ranks or any(
            launch.ranks or launch.lives or launch.roles for launch in launches.all
        )
        for event in events:
            first = event.records[0]
            self._write_title(event)
            level, logger, role = first.level, first.logger, first.origin.role or "default"
            ranks, text = summary(event)
            who = f"[{role} {ranks}]" if self._has_roles or role != "default" else f"[{ranks}]"
            if who == "[?]" and not self._has_ranks:
                who = ""
            parts = [event.time[11:23], who, "(late)" if event.is_late else "", level, logger and f"{logger}:", text]
            line = output.as_text(" ".join(filter(None, parts)))
            style = self._styles.get(level)
            if event.is_late and not style:
                style = self._styles.get("DEBUG")
            print(style.render(line) if style else line)

    def _write_title(self, event: Event) -> None:
        launch, day = event.launch, event.time[:10]
        if self._titled == (launch.number, day):
            return
        self._titled = (launch.number, day)
        parts = []
        if self._has_several_launches or launch.number > 1:
            parts.append(f"launch {launch.number}")
        if day:
            parts.append(f"{day} UTC")
        if parts:
            print(f"--- {', '.join(parts)}")
