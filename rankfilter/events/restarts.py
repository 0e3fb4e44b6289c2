"""Says which period of a job a record belongs to, as the files grow. A period begins when trainers start again.

Steps are done again after a restart, so only the events of one period are compared. A restart may be of all trainers
or of one: a process that lives through another's goes on into the next period. An engine's restart redoes no step,
and doesn't count.
"""

import re
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from rankfilter.read.input.files import Source, ignore
from rankfilter.read.launches.launch import Launch, Life
from rankfilter.read.launches.launches import Launches
from rankfilter.read.parse.reader import Reader
from rankfilter.read.record import Record, seconds
from rankfilter.schema import OWN_LOGGER

_TRAINER = re.compile(rb'"source\\?": ?\\?"trainer|"StepEnd')
_TOGETHER = 600.0  # Seconds within which starts are part of one restart.

_Seat = tuple[str | None, int | None]  # A role and a rank.


@dataclass
class _Restart:
    start: float  # Its time, by which the period is known.
    launch: Launch
    lives: dict[_Seat, Life] = field(default_factory=dict)

    def takes_along(self, life: Life) -> bool:
        """Whether a process that was running before goes on in it, and is not part of another job."""
        same_role = [own for (role, _), own in self.lives.items() if role == life.role]
        is_of_its_job = not same_role or same_role[0].marks.job == life.marks.job
        return (life.role, life.rank) not in self.lives and is_of_its_job


class Restarts:
    def __init__(self) -> None:
        self._launches = Launches(for_verdicts=False)
        self._trainers: set[_Seat] = set()
        self._starts: dict[tuple[int, int], float] = {}  # By launch and place in it. A note that comes late moves none.
        self._restarts: list[_Restart] = []
        self._periods: dict[tuple[int, _Seat], list[float]] = {}  # By launch and seat, those that the process is in.
        self._lasts: dict[float, float] = {}  # By period, the time of its last record.

    def add(self, sources: list[Source]) -> None:
        """Take what is new in the files, before asking for any period. Who shares a file with a trainer is one."""
        launches_before, trainers_before = self._launches.all, len(self._trainers)
        for source in sources:
            has_a_trainer = any(_TRAINER.search(block.data) for block in source.blocks(1 << 20, ignore))
            for records in Reader(source, ignore).batches(1 << 20, skimmed=True, errors=False):
                self._launches.add(records, source)
                if has_a_trainer:
                    self._trainers.update((record.origin.role, record.origin.rank) for record in records)
        if self._launches.all is not launches_before or len(self._trainers) != trainers_before:
            self._find_restarts()

    def _find_restarts(self) -> None:
        self._restarts, self._periods, seen = [], {}, set[_Seat]()
        for launch in self._launches.all:
            owners = {(life.role, life.rank): life for life in reversed(launch.lives) if life.has_start}
            again = [life for seat, life in owners.items() if seat in self._trainers and seat in seen]
            restarts: list[_Restart] = []
            for life in sorted(again, key=attrgetter("first")):
                if not restarts or life.first - restarts[-1].start > _TOGETHER:
                    start = self._starts.setdefault((launch.number, len(restarts)), life.first)
                    restarts.append(_Restart(start, launch))
                restarts[-1].lives[life.role, life.rank] = life
            if restarts:  # A seat that is new in this launch begins with its first restart.
                restarts[0].lives.update({seat: owners[seat] for seat in owners.keys() - seen})
            self._restarts += restarts
            seen.update(owners)
        self._restarts.sort(key=attrgetter("start"))

    def period(self, record: Record) -> float:
        """The time at which it began; 0 for the one before any restart."""
        launch, time = self._launches.of(record), seconds(record.time)
        seat = (record.origin.role, record.origin.rank)
        if (periods := self._periods.get((launch.number, seat))) is None:
            periods = self._periods[launch.number, seat] = self._periods_of_seat(launch, seat)
        period = max(own for own in periods if own <= time or own == periods[0])
        self._lasts[period] = max(time, self._lasts.get(period, 0.0))
        return period

    def _periods_of_seat(self, launch: Launch, seat: _Seat) -> list[float]:
        """The one in which its process began, and then those that it has lived on into."""
        life = next((life for life in launch.lives if (life.role, life.rank) == seat), None)
        if life is None:
            return [0.0, *(own.start for own in self._restarts)]
        restarts = self._restarts_around(launch)
        of_launch = [own for own in restarts if own.launch is launch]
        if of_launch:
            first = next((own for own in of_launch if seat in own.lives), of_launch[0]).start
        else:
            before = (own.start for own in restarts if own.launch.number < launch.number and own.start <= life.first)
            first = max(before, default=0.0)
        return [first, *(own.start for own in restarts if own.start > first and own.takes_along(life))]

    def _restarts_around(self, launch: Launch) -> list[_Restart]:
        """Those of its own run. A run that has no trainer, only engines, goes by the restarts of all."""
        lives = (life for other in self._launches.all if other.run_id == launch.run_id for life in other.lives)
        if any((life.role, life.rank) in self._trainers for life in lives):
            return [restart for restart in self._restarts if restart.launch.run_id == launch.run_id]
        return self._restarts

    def periods_of(self, which: int | str) -> set[float]:
        """Those in which the ranks of that launch began. Raises ValueError if there is no such launch."""
        chosen = self._launches.chosen(which)
        seats = ((launch, (life.role, life.rank)) for launch in chosen for life in launch.lives)
        return {self._periods_of_seat(launch, seat)[0] for launch, seat in seats} or {0.0}

    def follows(self, later: float, earlier: float) -> bool:
        """Whether one period took the other's place, and didn't run beside it."""
        if later <= earlier:
            return False
        restart = next((own for own in self._restarts if own.start == later), None)
        return self._lasts.get(earlier, 0.0) <= later + (restart.launch.skew if restart else 0)

    def is_current(self, period: float) -> bool:
        return not (self._restarts and self.follows(self._restarts[-1].start, period))


def lifecycle_of(record: Record) -> dict[str, Any]:
    return dict(record.fields) if record.logger == OWN_LOGGER else {}
