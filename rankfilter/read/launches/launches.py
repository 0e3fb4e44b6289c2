"""Skims every file, and tells the launches apart: which process was which rank, in which start of the job."""

import bisect
import collections
import math
from operator import attrgetter

from rankfilter.read.input.files import Note, Source
from rankfilter.read.launches import families, ray, stamped
from rankfilter.read.launches.families import DAY, SLACK, Family
from rankfilter.read.launches.process import Launch, Process
from rankfilter.read.parse.reader import Reader
from rankfilter.read.parse.survey import survey_together
from rankfilter.read.record import Origin, Record, seconds, timestamp
from rankfilter.read.why.evidence import Report
from rankfilter.schema import OWN_LOGGER

_first, _start = attrgetter("first"), attrgetter("start")


class Launches:
    """The launches in some files. `all` has them oldest first."""

    def __init__(self, sources: list[Source], note: Note, *, for_verdicts: bool = True) -> None:
        self._processes: dict[Origin, list[Process]] = collections.defaultdict(list)
        self._last_started: dict[object, Process] = {}
        survey_together(sources)
        for source in sources:
            for records in Reader(source, note).batches(1 << 20, skimmed=True, errors=for_verdicts):
                for record in records:
                    self._add(record, source)
        everyone = [process for processes in self._processes.values() for process in processes]
        of_ray, rest = ray.launches_of([process for process in everyone if not process.origin.text])
        self._stamped = sorted(
            [*of_ray, *stamped.launches_of([p for p in rest if p.origin.rank is not None])], key=_start
        )
        unranked = sorted((process for process in rest if process.origin.rank is None), key=_first)
        consoles, of_other_jobs = self._split(families.families_of(everyone))
        times = {launch: seconds(launch.start) for launch in self._stamped} | families.launches_of(of_other_jobs)
        self.all = sorted(times, key=times.__getitem__)
        for process in unranked:
            self._place_unranked(process)
        for family, time in consoles.items():
            for process in family.processes:
                self._place(process, time or process.last)
        self._launch_of = {process: launch for launch in self.all for process in launch.processes()}
        self._launch_of_text = {p.origin.text: launch for p, launch in self._launch_of.items() if p.origin.text}
        for number, launch in enumerate(self.all, 1):
            launch.number = number

    def of(self, record: Record) -> tuple[Launch, bool]:
        """The launch of a record, and whether that is the same for all records of its origin."""
        origin = record.origin
        if not (processes := self._processes.get(origin)):  # The skimming has passed over this writer.
            launch = self._launch_of_text.get(origin.text) if origin.text else None
            return (launch, True) if launch else (self.at(record.time), False)
        process = _latest_by(processes, record.time)
        if (
            origin.rank is None
            and not (origin.text or process.ray_job)
            and self._stamped
            and self.at(process.first) is not self.at(process.last)
        ):
            return self.at(record.time), False  # An agent outlives a restart.
        return self._launch_of[process], len(processes) == 1

    def at(self, time: str) -> Launch:
        """The last launch that had started by then; the last of all if the time is unknown."""
        launches = self._stamped or self.all
        return launches[max(0, bisect.bisect(launches, time, key=_start) - 1) if time else -1]

    def _add(self, record: Record, source: Source) -> None:
        known = self._processes[record.origin]
        start = record.as_start_note() if record.logger == OWN_LOGGER else None
        record, is_start = start or record, start is not None
        process = _latest_by(known, record.time) if known else None
        # In a container the pid is the same at each launch. Then a start note tells, or `seq` beginning again.
        if process and record.time > process.last and not record.origin.text:
            begins_again = record.seq < process.seq - (100 if record.seq > 2 else 0)
            process = None if is_start or (begins_again and not process.state.start) else process
        if process is None:
            bisect.insort(known, process := Process(record.origin, source, record.time), key=_first)
        if is_start:
            process.source, slot = source, (source.name, record.origin.rank, record.origin.role)
            if (before := self._last_started.get(slot)) and before is not process:
                before.next_start = record
            self._last_started[slot] = process
        process.take(record)

    def _split(self, everything: list[Family]) -> tuple[dict[Family, str], list[Family]]:
        """The consoles of launches with JSON records, each with the time of its end; and the text of other jobs."""
        if not self._stamped:
            return {}, everything
        processes = [process for launch in self._stamped for process in launch.processes()]
        mixed, pids = {process.source for process in processes}, {process.origin.pid for process in processes}
        first, last = seconds(self._stamped[0].start), max(seconds(process.last) for process in processes)
        last_in_file = {family.name.family: family for family in everything}
        consoles, of_other_jobs = {}, []
        for family in everything:
            # A file's last change has no zone to get wrong, so it counts unless the file has been copied since.
            is_original = family.modified < last + SLACK and last_in_file[family.name.family] is family
            is_near = not family.last or abs(family.modified - family.last) < DAY
            time = family.modified if not family.last or (is_original and is_near) else family.last
            # If it ends with the last launch, but for whole quarters of an hour, the difference is its time zone.
            offset = abs(last - family.last)
            if family.modified > first and offset < DAY and abs(math.remainder(offset, 900)) < SLACK / 3:
                time = last
            if any(process.source in mixed for process in family.processes):
                consoles[family] = ""
            elif not (family.ranks or any(not report.sign.is_any_programs for report in family.reports)):
                consoles[family] = ""
                family.forget_errors()  # It shows nothing of a launch, so it is some other program's log.
            elif family.pids and family.pids.isdisjoint(pids):
                of_other_jobs.append(family)
            elif family.pids or first - SLACK <= time <= (last + DAY if family.ranks and family.last else time):
                consoles[family] = timestamp(time)
            else:
                of_other_jobs.append(family)
        return consoles, of_other_jobs

    def _place_unranked(self, process: Process) -> None:
        if self._stamped:
            self._place(process, process.last)
            return
        latest = self.all[-1] if self.all else None
        if not latest or (process.state.start and any(other.state.start for other in latest.others)):
            self.all.append(Launch(start=process.first))  # A program on its own, started again.
        self.all[-1].add(process)

    def _place(self, process: Process, time: str) -> None:
        """Add it to the launch with JSON records that was going on then."""
        if process.origin.rank is None and self.at(process.first) is not self.at(time):
            # A launcher outlives a restart, so each of its reports goes to the launch of that time.
            for key, report in list(process.state.of_others.items()):
                if isinstance(report, Report) and report.time and self.at(report.time) is not self.at(time):
                    part = Process(process.origin, process.source, report.time)
                    part.state.take(process.state.of_others.pop(key))
                    self.at(report.time).add(part)
        self.at(time).add(process)


def _latest_by(processes: list[Process], time: str) -> Process:
    return processes[max(0, bisect.bisect(processes, time, key=_first) - 1)]
