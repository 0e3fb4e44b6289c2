"""Follows whether a process gets on, from one look at it after another."""

from collections import deque

from rankfilter.write.monitor.places import Stack

_SHORTEST = 2.0  # Seconds. No shorter pause is news.
_MEMORY = 600.0  # Seconds for which a pause counts towards the usual one.


class Pauses:
    """`paused` is the time without progress. `still` is the part of it that was spent at `place`."""

    def __init__(self, stall_after: float) -> None:
        self.paused = self.still = self._clock = 0.0
        self.place: Stack | None = None
        self._was_elsewhere = False
        self._longest = stall_after / 2
        self._earlier: deque[tuple[float, float]] = deque()  # When each ended, and its length.

    def progress(self, seconds: float) -> None:
        self._clock += seconds
        self._leave()
        self.paused = 0.0

    def no_progress(self, seconds: float, place: Stack) -> None:
        """One look that finds it elsewhere doesn't count, since a loop that polls is now and then caught awake."""
        self._clock += seconds
        if self.place is None or (place != self.place and self._was_elsewhere):
            self._leave()
            self.place = place
        self._was_elsewhere = place != self.place
        self.paused, self.still = self.paused + seconds, self.still + seconds

    def forget(self) -> None:
        """Another part of the program begins, with a pace of its own."""
        self._earlier.clear()

    @property
    def state(self) -> str:
        """`paused` at one place, `busy` in changing ones, or `working`."""
        lengths = sorted(length for _, length in self._earlier)  # The usual pause is the longest that came twice.
        usual = lengths[-2] if len(lengths) > 1 else 0
        unusual = min(self._longest, max(_SHORTEST, 2 * usual + 1))
        if self.still >= unusual:
            return "paused"
        return "busy" if self.paused >= unusual else "working"

    def _leave(self) -> None:
        if self.still > _SHORTEST * 0.75:
            self._earlier.append((self._clock, self.still))
        while self._earlier and self._earlier[0][0] < self._clock - _MEMORY:
            self._earlier.popleft()
        self.place, self.still = None, 0.0
