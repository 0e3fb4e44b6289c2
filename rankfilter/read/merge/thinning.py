"""Leaves out most states of progress bars, where events are shown to people."""

from rankfilter.read.bars import Bar, bar_in
from rankfilter.read.merge.fold import Event
from rankfilter.read.progress import beginning_of
from rankfilter.read.record import DRAWN_OVER
from rankfilter.signs.numbers import masked


def thinned(events: list[Event], *, keeps_all_states: bool = False) -> list[Event]:
    """Of each bar, it keeps only the last state in each minute that it has run, and the last before an error."""
    kept = []
    later: dict[object, dict[object, Bar]] = {}  # By writer, and by name and length: the next state that is kept.
    for event in reversed(events):
        record = event.records[0]
        if record.logger == DRAWN_OVER:
            continue
        if record.level in ("ERROR", "CRITICAL"):
            later.clear()
        elif record.bar and not keeps_all_states and (bar := bar_in(beginning_of(record))):
            writer = min((own.origin for own in event.records), key=lambda origin: origin.rank or 0)
            bars = later.setdefault(writer, {})
            kind = (masked(bar.name), bar.total, record.bar.epoch)
            if (bars and not bar.done) or (kind in bars and _is_replaced(bar, bars[kind])):
                continue
            bars[kind] = bar
        kept.append(event)
    return kept[::-1]


def _is_replaced(bar: Bar, later: Bar) -> bool:
    return bar.minutes == later.minutes and bar.done <= later.done
