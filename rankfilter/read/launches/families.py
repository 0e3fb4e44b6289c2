"""Groups the writers of plain text into launches. Text has no stamps, so ranks, pids and times must do."""

import re

from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.process import Process
from rankfilter.read.record import TextLaunch, seconds

SLACK = 120.0  # Seconds around a launch in which a console's text is taken to be of that launch.
DAY = 86_400.0  # The same where only a file's last change tells the time, or where the zone may be another.
_NEAR = 50  # A family is compared with so many of the launches before it.


class Family:
    """What one family of files shows of one launch. A stdout and its stderr are one family, for example."""

    def __init__(self, name: TextLaunch, processes: list[Process]) -> None:
        self.name, self.processes = name, processes
        processes = [process for process in processes if process.origin.text == name]  # The others span launches.
        self._attempt = match[1] if (match := re.search(r"attempt_(\d+)$", name.family)) else None
        self.reports = [report for process in processes for report in process.reports]
        workers = [report.worker for report in self.reports if report.worker.pid]
        self.ranks = {*(process.origin.rank for process in processes), *(worker.rank for worker in workers)} - {None}
        self.pids = {worker.pid for worker in workers}
        times = [*(time for p in processes for time in (p.first, p.last)), *(report.time for report in self.reports)]
        self.start = min((process.first for process in processes if process.first), default="")
        self._first, self.last = seconds(min(filter(None, times), default="")), seconds(max(times))
        self.modified = max(process.source.modified for process in processes)

    def is_of_one_launch_with(self, other: "Family") -> bool:
        """Files with different ranks are one launch's. With the same ranks, only a console and its --log-dir are."""
        if self._attempt and other._attempt and self._attempt != other._attempt:
            return False
        have_ranks, have_times = self.ranks and other.ranks, self.last and other.last
        if not have_ranks and _name_different_jobs(self.name, other.name):
            return False
        if not have_times:
            is_days_apart = not have_ranks and abs(self.modified - other.modified) > DAY
            return not is_days_apart and self.ranks.isdisjoint(other.ranks)
        gap = max(self._first - other.last, other._first - self.last)
        is_one_a_log_dir = (self._attempt is None) != (other._attempt is None)
        if is_one_a_log_dir and gap <= 0:
            return True
        return gap <= SLACK and self.ranks.isdisjoint(other.ranks)

    def take_in(self, other: "Family") -> None:
        self.ranks |= other.ranks
        self.processes += other.processes
        self.start = min(filter(None, (self.start, other.start)), default="")
        self._first = min(filter(None, (self._first, other._first)), default=0.0)
        self.last = max(self.last, other.last)


def _name_different_jobs(one: TextLaunch, other: TextLaunch) -> bool:
    """Slurm names a job's files by its number."""
    ours, theirs = (set(re.findall(r"\d{4,}", name.family.rpartition("/")[2])) for name in (one, other))
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def families_of(processes: list[Process]) -> list[Family]:
    """Stdout and stderr may show different numbers of launches. But both end with the last one."""
    names = {process: process.origin.text for process in processes if process.origin.text}
    in_order = sorted(names, key=names.__getitem__)
    last_of_families = {names[process].family: names[process] for process in in_order}
    last_of_files = {process.source.name: names[process] for process in in_order}
    by_name: dict[TextLaunch, list[Process]] = {}
    for process, name in names.items():
        is_last = name == last_of_files[process.source.name]
        by_name.setdefault(last_of_families[name.family] if is_last else name, []).append(process)
    return [Family(name, by_name[name]) for name in sorted(by_name)]


def launches_of(families: list[Family]) -> dict[Launch, float]:
    """Each with the time to sort it by. Within one file, the order of the lines counts more than their times."""
    order: dict[Family, float] = {}
    latest: dict[str, float] = {}
    for family in families:
        time = min(seconds(family.start) or family.last or family.modified, family.modified)
        order[family] = latest[family.name.family] = max(time, latest.get(family.name.family, time))
    joined: dict[int, list[Family]] = {}
    for family in sorted(families, key=order.__getitem__):
        earlier = joined.setdefault(family.name.number, [])
        if same := next((other for other in reversed(earlier[-_NEAR:]) if other.is_of_one_launch_with(family)), None):
            same.take_in(family)
        else:
            earlier.append(family)
    launches = {}
    for family in (family for number in sorted(joined) for family in joined[number]):
        launch = Launch(start=family.start)
        for process in family.processes:
            launch.add(process)
        launches[launch] = order[family]
    return launches
