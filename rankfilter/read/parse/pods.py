"""Finds which launch each pod is part of, in a console of plain text.

When a Job is restarted, new pods take the ranks over, and kubectl gives the old and the new in the order of their
names. So only the times of the lines in which they say which ranks they hold can sort them.
"""

import collections
from typing import NamedTuple

from rankfilter.read.align import by_time
from rankfilter.read.record import seconds


class _Start(NamedTuple):
    time: float
    line: int
    pod: str


class Pods:
    def __init__(self) -> None:
        self._starts: dict[str, list[_Start]] = collections.defaultdict(list)  # By the ranks that they hold.

    def saw_a_start(self, pod: str, ranks: str, time: str, line: int) -> None:
        self._starts[ranks].append(_Start(seconds(time), line, pod))

    def launches(self) -> dict[str, dict[int, int]]:
        """By pod, and by the line of each of its starts, the launch's number from 0.

        The ranks that were started most often give the launches, and the others' starts are matched to those.
        """
        everyone = list(map(sorted, self._starts.values()))
        reference = [start.time for start in max(everyone, key=len, default=[])]
        launches: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for starts in everyone:
            for start, number in zip(starts, by_time([start.time for start in starts], reference), strict=True):
                launches[start.pod][start.line] = number
        return dict(launches)
