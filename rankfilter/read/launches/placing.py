"""Finds the launches of the writers that have no start note of a rank: launchers, lone programs and consoles."""

import bisect
import collections
import copy
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter, itemgetter

from rankfilter.read.evidence.kinds import NodeLine, Report
from rankfilter.read.evidence.state import RankState
from rankfilter.read.launches.families import DAY, SLACK, Family
from rankfilter.read.launches.launch import Launch, marks_of
from rankfilter.read.launches.process import Process
from rankfilter.read.record import seconds, timestamp
from rankfilter.signs.sign import Meaning

_NEAR = 50  # Of the launches that began before a process, so many may still be going on.


def launch_at(time: str, launches: list[Launch]) -> Launch:
    """The last of them that had started by then, or else the first. The last of all if the time is unknown."""
    if not time:
        return launches[-1]
    return launches[max(0, bisect.bisect(launches, time, key=attrgetter("start")) - 1)]


class Placing:
    """`launches` are those with JSON records, oldest first. `of` gets each process's, of which it may have several."""

    def __init__(self, launches: list[Launch], of: dict[Process, list[Launch]]) -> None:
        self._launches, self._of = launches, of
        # When ranks started: by their parent or their own pid, by the `rankfilter run` above them, and by their node.
        self._starts: dict[object, list[tuple[float, Launch]]] = collections.defaultdict(list)
        self._of_pods: dict[str | None, list[Launch]] = collections.defaultdict(list)
        for launch in launches:
            for pod in {life.process.origin.pod for life in launch.lives if life.process} - {None}:
                self._of_pods[pod].append(launch)

    def unranked(self, processes: list[Process]) -> list[Process]:
        """Add each process to its launch. Returns the rest, which are programs on their own and their children."""
        if processes:
            self._find_starts({(process.origin.node, process.origin.pid) for process in processes})
        alone: list[Process] = []
        for process in sorted(processes, key=attrgetter("first")):
            is_a_child = any(_may_be_parent_of(earlier, process) for earlier in alone[-_NEAR:])
            if is_a_child or not self._place(process):
                alone.append(process)
        return alone

    def _find_starts(self, unranked: set[tuple[str | None, int | None]]) -> None:
        """A process may log before it knows its rank, and is then among the `unranked` too."""
        for launch in self._launches:
            for life in launch.lives:
                if (key := (life.marks.node, life.pid)) in unranked:
                    self._starts[key].append((life.first, launch))
            has_rank_files = launch.has_rank_files
            firsts = {life.marks: life.first for life in launch.lives if life.has_start or not has_rank_files}
            for marks, first in firsts.items():
                for mark in ((marks.node, marks.parent_pid), ("run", marks.started_by), marks.node):
                    self._starts[mark].append((first, launch))
        for starts in self._starts.values():
            starts.sort(key=itemgetter(0))

    def _started(self, key: object, since: float, until: float) -> list[Launch]:
        starts = self._starts.get(key, [])
        low = bisect.bisect_left(starts, since, key=itemgetter(0))
        high = bisect.bisect(starts, until, key=itemgetter(0))
        return sorted({launch for _, launch in starts[low:high]}, key=attrgetter("start"))

    def _place(self, process: Process) -> bool:
        """Add it to the launches that it started, or else to the one that it is part of. False if it has none."""
        origin, start = process.origin, process.state.start
        marks, first, last = marks_of(origin, start), seconds(process.first), seconds(process.last)
        until = _latest_end_of(process)
        found = self._of_pods.get(origin.pod) or self._started((origin.node, origin.pid), first, until)
        if not found and marks.started_by:
            of_its_command = self._started(("run", marks.started_by), first - DAY, last + DAY)
            found = [launch_at(process.last, of_its_command)] if of_its_command else []
        if not found and marks.parent_pid is None:  # It has no marks, so the time must tell.
            found = self._started(origin.node, first, last)
            if not found and start:  # A launcher may fall silent just before its ranks start.
                found = self._started(origin.node, first, min(until, last + SLACK))[:1]
        found = found or self._beside(process)
        if found:
            self._add(process, found, process.last if until == last else "")
        return bool(found)

    def _beside(self, process: Process) -> list[Launch]:
        """The launch that was going on meanwhile, unless the start note shows that the process is no part of it.

        A program that logs no step and doesn't fail, such as one that sends a mail, goes with the launch next to it.
        """
        start, first = process.state.start, seconds(process.first)
        marks = marks_of(process.origin, start)
        end = bisect.bisect(self._launches, process.last, key=attrgetter("start"))
        near = self._launches[max(0, end - _NEAR) : end + 1]
        if marks.parent_pid is None or not start:
            launch = launch_at(process.last, near) if near else None
            is_apart = launch and start and first > launch.last + SLACK and launch.has_rank_files
            return [launch] if launch and not is_apart else []

        end_note = process.state.end
        is_a_helper = not (process.first_steps or (end_note and (end_note.error or end_note.status)))

        def is_part_of(launch: Launch) -> bool:
            if launch.last + SLACK < first or seconds(launch.start) > seconds(process.last) + SLACK:
                return False
            if start.field("launcher") is not True:
                has_its_run_id = marks.job.run_id is not None and marks.job.run_id == launch.run_id
                return is_a_helper or (has_its_run_id and launch.last >= first and launch.start <= process.last)
            # It may be the launcher of a node whose ranks never started.
            are_elsewhere = all(own.marks.node != marks.node for own in launch.lives)
            is_short = len({life.rank for life in launch.lives}) < (launch.world_size or 0)
            return are_elsewhere and is_short and launch.lives[0].marks.slurm_job == marks.slurm_job

        found = list(filter(is_part_of, near))
        return [launch_at(process.last, found)] if found else []

    def consoles(self, families: list[Family]) -> list[Family]:
        """Add the text to the launches whose console it is. Returns the rest, which is that of other jobs."""
        if not (self._launches and families):
            return families
        named: dict[object, list[Launch]] = collections.defaultdict(list)  # By file, by pid and by Slurm's job.
        pids = {pid for family in families for pid in family.pids}
        for launch in self._launches:
            keys = {life.source.name for life in launch.lives if life.process}
            jobs = {job for life in launch.lives for job in (life.marks.slurm_job, life.marks.job.run_id)}
            for key in (*keys, *(("job", job) for job in jobs), *(pids & {life.pid for life in launch.lives})):
                named[key].append(launch)
        for process, own in self._of.items():
            named.setdefault(process.source.name, own)  # A console on which only the launcher wrote JSON.
        last_in_file = {family.name.family: family for family in families}
        last = max(launch.last for launch in self._launches)
        rest = []
        for family in families:
            ends_its_file = last_in_file[family.name.family] is family
            if not self._add_console(family, named, last, ends_its_file):
                rest.append(family)
        return rest

    def _add_console(self, family: Family, named: dict[object, list[Launch]], last: float, ends_its_file: bool) -> bool:
        """Add it to the launches whose console it is. False if it is another job's."""

        def launches_by(keys: Iterable[object]) -> list[Launch]:
            return sorted({own for key in keys for own in named.get(key, ())}, key=attrgetter("start"))

        by_pid = launches_by(family.pids)
        in_its_file = launches_by({process.source.name for process in family.processes})
        by_job = launches_by(("job", number) for number in re.findall(r"\d+", family.name.family.rpartition("/")[2]))
        if in_its_file:
            return self._add_text_between_records(family, in_its_file, is_known_by_pid=bool(by_pid))
        if not _shows_a_launch(family):  # So it is some other program's log.
            for process in family.processes:
                self._add(process, by_job or self._launches, process.last, has_a_say=False)
            return True
        launches = by_pid or by_job or self._launches
        time = _end_of(family, self._launches[0], last, ends_its_file)
        if not by_pid and (family.pids or not _is_meanwhile(family, time, launches[0], last)):
            return False
        if _has_only_banners(family) and launch_at(timestamp(time), launches).last < time:
            launches = [own for own in launches if 0 < seconds(own.start) - time < SLACK] or launches
        for process in family.processes:
            self._add(process, launches, timestamp(time), has_our_times=False)
        return True

    def _add_text_between_records(self, family: Family, launches: list[Launch], is_known_by_pid: bool) -> bool:
        """`launches` have JSON records in the same file. There the text has the time of the JSON before it."""
        banners = [report.time for report in family.reports if report.sign.meaning is Meaning.START]
        if banners and family.name.number and not is_known_by_pid:
            launches = [launch for launch in self._launches if launch.start > min(banners)]
        if not launches:
            return False
        for process in family.processes:
            own = self._of_pods.get(process.origin.pod, launches)
            self._add(process, own, process.last or own[0].start)
        return True

    def _add(
        self, process: Process, launches: list[Launch], end: str, *, has_a_say: bool = True, has_our_times: bool = True
    ) -> None:
        """Add the process to the launch that was going on at its `end`.

        If it is a launcher that outlives a restart, each of its reports goes to the launch that it is about.
        Without `has_a_say`, nothing that it wrote counts for a verdict. Without that or `has_our_times`, all of its
        records are of the one launch, whatever their times.
        """
        home = launch_at(end, launches)
        state = process.state if has_a_say else RankState(process.origin)
        outlives_a_restart = process.origin.rank is None and launch_at(process.first, launches) is not home
        reports = _reports_by_launch(state, launches) if outlives_a_restart else {}
        reports.pop(home, None)
        for launch, own in reports.items():
            part = Process(process.origin, process.source, min(report.time for report in own.values()))
            part.state.of_others.update(own)
            launch.others.append(part)
        moved = {key for own in reports.values() for key in own}
        rest = copy.copy(process)
        rest.state = replace(state, of_others={key: own for key, own in state.of_others.items() if key not in moved})
        if process.origin.rank is None:
            home.others.append(rest)
        else:
            home.consoles.append(rest)
        self._of[process] = launches if has_our_times and has_a_say else [home]


def _reports_by_launch(state: RankState, launches: list[Launch]) -> dict[Launch, dict[object, Report | NodeLine]]:
    reports: dict[Launch, dict[object, Report | NodeLine]] = collections.defaultdict(dict)
    for key, report in state.of_others.items():
        if isinstance(report, Report | NodeLine) and report.time:
            reports[launch_at(report.time, launches)][key] = report
    return reports


def _latest_end_of(process: Process) -> float:
    """Without an end note, it may have lived until the next start in its file."""
    if process.state.end:
        return seconds(process.last)
    return seconds(process.next_start.time) if process.next_start else math.inf


def _shows_a_launch(family: Family) -> bool:
    return bool(family.ranks) or any(not report.sign.is_any_programs for report in family.reports)


def _has_only_banners(family: Family) -> bool:
    return bool(family.reports) and all(report.sign.meaning is Meaning.START for report in family.reports)


def _is_meanwhile(family: Family, end: float, first: Launch, last: float) -> bool:
    """Whether a console with that `end` fits launches from `first` on, whose last record has the time `last`."""
    if end < seconds(first.start) - SLACK:
        return False
    has_timed_ranks = family.ranks and family.last
    return not has_timed_ranks or end <= last + DAY


def _may_be_parent_of(parent: Process, process: Process) -> bool:
    """A child has no start note."""
    is_meanwhile = parent.origin.node == process.origin.node and process.first <= parent.last
    return bool(parent.state.start and is_meanwhile and not process.state.start)


def _end_of(family: Family, first: Launch, last: float, ends_its_file: bool) -> float:
    """When a console ends, by the clock of the JSON records. `last` is the time of the last of those."""
    # If it ends with the last launch, but for whole quarters of an hour, the difference is its time zone.
    offset = abs(last - family.last)
    if family.modified > seconds(first.start) and offset < DAY and abs(math.remainder(offset, 900)) < SLACK / 3:
        return last if offset > SLACK else family.last
    # A file's last change has no zone to get wrong, so it counts unless the file has been copied since.
    is_original = ends_its_file and family.modified < last + SLACK and abs(family.modified - family.last) < DAY
    return family.modified if is_original or not family.last else family.last
