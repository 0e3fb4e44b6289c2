"""Tells launches apart as their records come, for a follower."""

import bisect
from operator import itemgetter

from rankfilter.read.launches.launches import Launches
from rankfilter.read.launches.process import Launch
from rankfilter.read.record import Origin, Record
from rankfilter.schema import OWN_LOGGER

_KEPT = 100  # Launches, for records that come late.

_time = itemgetter(0)
_Slot = tuple[str | None, int | None]  # A role and a rank.


class GrowingLaunches:
    """It goes on from the launches that the files had at first. A rank's second start note begins the next."""

    def __init__(self, known: Launches) -> None:
        self.count = len(known.all)
        self._all = [(launch.start, launch) for launch in known.all]
        self._starts: dict[_Slot, list[tuple[str, Launch]]] = {}
        self._latest: dict[object, Launch] = {}  # By run id and size.
        self._of_ray: dict[str, Launch] = {}
        self._of_text: dict[int, Launch] = {}  # By its number in its own file.
        for launch in known.all:
            self._of_text |= {p.origin.text.number: launch for p in launch.processes() if p.origin.text}
            self._of_ray |= {launch.ray_job: launch} if launch.ray_job else {}
            for owner in (owner for owner in launch.owners() if not owner.origin.text):
                self._join(launch, owner.origin, owner.first)
        self._first_text_number = max(self._of_text, default=0)

    def watch(self, records: list[Record]) -> None:
        """Take the records that have come, before asking for their launches."""
        starts = filter(None, (record.as_start_note() for record in records if record.logger == OWN_LOGGER))
        for start in sorted(starts, key=_time):
            origin = start.origin
            if isinstance(job := start.field("ray_job"), str):
                self._of_ray[job] = self._of_ray.get(job) or self._next(start.time)
                self._join(self._of_ray[job], origin, start.time)
            if origin.rank is None or job:
                continue
            time, own = self._starts.get((origin.role, origin.rank), [("", None)])[-1]
            launch = self._latest.get((origin.run_id, origin.world_size))
            if start.time > time:  # A file that was emptied gets the same note again.
                self._join(self._next(start.time) if launch in (None, own) else launch, origin, start.time)

    def of(self, record: Record) -> tuple[Launch, bool]:
        origin = record.origin
        if origin.text and not self._starts:
            return self._text_launch(origin.text.number, record.time), False
        if origin.run_id in self._of_ray:
            return self._of_ray[origin.run_id], False
        if not self._all:
            self._next(record.time)
        starts = self._starts.get((origin.role, origin.rank)) or self._all
        place = bisect.bisect(starts, record.time, key=_time) - 1 if record.time else -1
        return starts[max(place, 0) if record.time else -1][1], False

    def _text_launch(self, number: int, time: str) -> Launch:
        """The follower counts a file's launches from where it began to read."""
        number += self._first_text_number
        if number not in self._of_text:
            self._of_text[number] = self._next(time)
        return self._of_text[number]

    def _join(self, launch: Launch | None, origin: Origin, time: str) -> None:
        assert launch
        starts = self._starts.setdefault((origin.role, origin.rank), [])
        starts[:] = [*starts[-_KEPT:], (time, launch)]
        self._latest[origin.run_id, origin.world_size] = launch

    def _next(self, time: str) -> Launch:
        """A launcher's lines may have come before any rank's, and then their launch is the first."""
        if len(self._all) == 1 and not (self._starts or self._of_text or self._of_ray):
            return self._all[0][1]
        self.count += 1
        self._all = [*self._all[-_KEPT:], (time, Launch(start=time, number=self.count))]
        return self._all[-1][1]
