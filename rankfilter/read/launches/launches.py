"""Tells which launch each record belongs to. Every command asks this one object, whether the files grow or not."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from rankfilter.read.input.files import Note, Source, ignore
from rankfilter.read.launches import families, index, matching, ray
from rankfilter.read.launches.launch import Launch, Life
from rankfilter.read.launches.placing import Placing, launch_at
from rankfilter.read.launches.process import Process, Processes
from rankfilter.read.parse.picks import pick_ahead
from rankfilter.read.parse.reader import Reader
from rankfilter.read.parse.survey import survey_together
from rankfilter.read.record import Origin, Record, TextLaunch, seconds

_first = attrgetter("first")


def parse_launch(value: object) -> int | str:
    """What `Launches.chosen` takes. Raises ValueError for anything else."""
    text = str(value).strip().lower()
    if text in ("last", "all"):
        return text
    if text.isascii() and text.isdecimal() and len(text) < 19 and int(text):
        return int(text)
    raise ValueError(f"cannot read {value!r} as a launch; use a number from 1 up, 'last' or 'all'")


class Launches:
    """The launches in some files, and in the records that are added later.

    Of a rank file it looks only at the start notes, until `read` is called for a launch. Other files are skimmed at
    once. Whenever a new process has appeared, all are grouped again, so the order in which they came doesn't matter.
    """

    def __init__(self, sources: Sequence[Source] = (), note: Note = ignore, *, for_verdicts: bool = True) -> None:
        self.readers: dict[str, Reader] = {}  # By file. A follower goes on where they have stopped.
        self._note, self._for_verdicts = note, for_verdicts
        self._indexed: dict[str, list[Life]] = {}  # By file.
        self._skimmed: list[Source] = []
        self._processes = Processes()
        self._all: list[Launch] | None = None
        self._of: dict[Process, list[Launch]] = {}
        self._of_text: dict[TextLaunch, list[Launch]] = {}
        for lives, source in zip(index.lives_in_each(sources), sources, strict=True):
            if lives:
                self._indexed[source.name] = lives
            else:
                self._skimmed.append(source)
        pick_ahead(self._skimmed, errors=for_verdicts)
        survey_together(sources)
        for source in self._skimmed:
            reader = self.readers[source.name] = Reader(source, note)
            for records in reader.batches(1 << 20, skimmed=True, errors=for_verdicts):
                self._processes.add(records, source, for_verdicts=True)
        for process in self._processes:
            process.finish()

    def add(self, records: Iterable[Record], source: Source) -> None:
        """Take records that have been written since, before asking for their launches."""
        if self._processes.add(records, source, for_verdicts=self._for_verdicts):
            self._all = None

    @property
    def all(self) -> list[Launch]:
        """Oldest first."""
        if self._all is None:
            self._all = self._group()
        return self._all

    def chosen(self, which: int | str) -> list[Launch]:
        """Those that a number, `last` or `all` stands for. Raises ValueError if there is no such launch."""
        if isinstance(which, str):
            return self.all[-1:] if which == "last" else self.all
        if not 0 < which <= len(self.all):
            there = {0: "none", 1: "only launch 1"}.get(len(self.all), f"launches 1 to {len(self.all)}")
            raise ValueError(f"there is no launch {which}; these logs have {there}")
        return [self.all[which - 1]]

    def of(self, record: Record) -> Launch:
        everything, process = self.all, self._processes.of(record)
        lives = self._indexed.get(record.file)
        if lives and not (process and process.source.name == record.file):
            life = lives[max(0, bisect.bisect(lives, seconds(record.time), key=_first) - 1)]
            assert life.launch
            return life.launch
        found: list[Launch] | None = None
        if process:
            found = self._of[process]
        elif record.origin.text:  # Skimming has passed over this writer.
            found = self._of_text.get(record.origin.text)
        return launch_at(record.time, found or everything or [Launch(number=1)])

    def of_each(self, records: list[Record]) -> list[Launch]:
        """As `of`, for many. If a writer's first and last record are of one launch, so are those between them."""
        origins = list(map(attrgetter("origin"), records))
        lasts = dict(zip(origins, records, strict=True))
        firsts = dict(zip(reversed(origins), reversed(records), strict=True))
        known: dict[Origin, Launch] = {}
        for origin, first in firsts.items():
            if (launch := self.of(first)) is self.of(lasts[origin]):
                known[origin] = launch
        if len(known) == len(firsts):
            return list(map(known.__getitem__, origins))
        return [known.get(record.origin) or self.of(record) for record in records]

    def sources_of(self, launch: Launch) -> list[Source]:
        """The parts of files that may have records of this launch."""
        return [*(life.part for life in launch.lives if not life.process), *self._skimmed]

    def read(self, launch: Launch) -> Launch:
        """A copy that has all that is known of each rank. None of that is kept here."""
        if launch.ray_job or not launch.lives:
            return launch
        whole = replace(launch, ranks={})
        ends: dict[Origin, str] = {}  # The time of each process's last record in its rank's file.
        parts = {life: life.part for life in launch.lives if not life.process}
        pick_ahead(list(parts.values()), errors=True)
        for life in launch.lives:
            processes = [life.process] if life.process else self._processes_of(parts.pop(life), life.source)
            for process in processes:
                # A console or a copy repeats some of the records in the rank's file.
                if process.origin not in ends or process.last > ends[process.origin]:
                    whole.add(process)
                if process.state.start:
                    ends.setdefault(process.origin, process.last)
        for process in launch.consoles:
            whole.add(process)
        return whole

    def _processes_of(self, part: Source, whole: Source) -> list[Process]:
        """The process whose start note begins this part of a rank's file, and its children."""
        processes = Processes()
        for records in Reader(part, self._note).batches(1 << 20, skimmed=True):
            processes.add(records, whole, for_verdicts=True)
        found = sorted(processes, key=lambda process: (not process.state.start, process.first))
        # The part ends with the start note of the next process, which is left out.
        kept = [*found[:1], *(process for process in found[1:] if not process.state.start)]
        for process in kept:
            process.finish()
        return kept

    def _group(self) -> list[Launch]:
        everyone = list(self._processes)
        of_ray, rest = ray.launches_of([process for process in everyone if not process.origin.text])
        lives = [life for own in self._indexed.values() for life in own]
        lives += [Life.of(process) for process in rest if process.origin.rank is not None]
        stamped = sorted([*of_ray, *matching.launches_of(lives)], key=attrgetter("start"))
        self._of = {}
        for launch in stamped:
            for life in launch.lives:
                life.launch = launch
                if life.process:
                    self._of[life.process] = [launch]
        placing = Placing(stamped, self._of)
        alone = placing.unranked([process for process in rest if process.origin.rank is None])
        of_text = families.launches_of(placing.consoles(families.families_of(everyone)))
        for launch in of_ray:
            for process in launch.consoles:
                launch.add(process)
        times = {launch: seconds(launch.start) for launch in stamped} | of_text
        latest = max(of_text, key=of_text.__getitem__) if of_text and not stamped else None
        for process in alone:
            if not (latest and _goes_with(process, latest)):
                latest = Launch(start=process.first)
                times[latest] = seconds(process.first)
            latest.add(process)
        launches = sorted(times, key=times.__getitem__)
        for number, launch in enumerate(launches, 1):
            launch.number = number
            self._of |= {process: [launch] for process in launch.processes() if not launch.lives}
        self._of_text = {process.origin.text: own for process, own in self._of.items() if process.origin.text}
        return launches


def _goes_with(process: Process, launch: Launch) -> bool:
    """Whether a process that is in no launch of ranks belongs to this one.

    Each start of a program is a launch of its own. But launchers that run at once on different nodes share one.
    """
    started = [other for other in launch.others if other.state.start]
    if not (started and process.state.start):
        return True
    are_launchers = all(own.state.start and own.state.start.field("launcher") for own in (*started, process))
    return are_launchers and all(own.origin.node != process.origin.node and own.last > process.first for own in started)
