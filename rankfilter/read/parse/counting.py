"""Works out which of a writer's bars counts its steps, and gives that count to the losses that it prints meanwhile."""

from operator import attrgetter

from rankfilter.read.bars import Bar, bar_in, may_hold_a_bar
from rankfilter.read.progress import beginning_of, epoch_of, has_loss, has_training_loss, is_training, step_of
from rankfilter.read.record import Counted, Origin, Record, seconds

_NEXT = 3  # Lines. On a console, blank ones stand between a print and the bar that is drawn again after it.
_AT_ONCE = 0.05  # Seconds.
_OTHER_WORK = Counted(None, is_state=True)

_message = attrgetter("message")


class Counting:
    """Takes one file's records in order, and fills in their `bar`."""

    def __init__(self) -> None:
        self._writers: dict[Origin, _Writer] = {}
        self._held: list[Record] = []
        self._has_counted = False  # Some bar has given a step.

    def marked(self, records: list[Record], *, may_hold_back: bool = False) -> list[Record]:
        """With `may_hold_back`, a last record that waits for its bar's next state comes with the next call."""
        records, self._held = self._held + records, []
        if not (self._has_counted or may_hold_a_bar("".join(map(_message, records)))):
            return records
        waiting: dict[Origin, int] = {}  # By writer, the place of its last record, if that lacks a step.
        for place, record in enumerate(records):
            origin, text = record.origin, beginning_of(record)
            earlier, writer = waiting.pop(origin, None), self._writers.get(origin)
            if bar := bar_in(text):
                writer = writer or self._writers.setdefault(origin, _Writer())
                if earlier is not None and record.line - records[earlier].line > _NEXT:
                    earlier = None
                follows_a_dict = earlier is not None and _is_a_training_dict(records[earlier])
                counted = writer.take(bar, record, follows_a_dict)
                self._has_counted |= counted.step is not None
                records[place] = record._replace(bar=counted)
                if earlier is not None and _is_drawn_again(records[place], records[earlier]):
                    records[earlier] = records[earlier]._replace(bar=_for_a_line(counted))
            elif writer and _lacks_a_step(record, text):
                records[place] = record._replace(bar=writer.count_for_a_line())
                waiting[origin] = place
        if may_hold_back and len(records) - 1 in waiting.values():
            self._held = [records.pop()._replace(bar=None)]
        return records


def _for_a_line(counted: Counted) -> Counted:
    """A bar's count, for a line that was printed meanwhile. Such a line shows that the bar counts steps."""
    return counted._replace(is_state=False, is_a_guess=False)


def _lacks_a_step(record: Record, text: str) -> bool:
    return (text.startswith("{'") or has_loss(text)) and step_of(record) is None


def _is_drawn_again(state: Record, line: Record) -> bool:
    """`tqdm.write` does that after a line. Only then is the count exact, since a fast bar isn't drawn at each step."""
    if not state.bar or state.bar.step is None or seconds(state.time) - seconds(line.time) > _AT_ONCE:
        return False
    return line.bar.before == state.bar.before if line.bar else _is_a_training_dict(line)


def _is_a_training_dict(record: Record) -> bool:
    """Hugging Face's Trainer prints these through its training bar."""
    return record.message.startswith("{'") and has_training_loss(beginning_of(record))


class _Writer:
    """One writer's training bar."""

    def __init__(self) -> None:
        self._bar: Bar | None = None  # Its latest state.
        self._counted = Counted(None)

    def take(self, bar: Bar, record: Record, follows_a_dict: bool) -> Counted:
        last, known = self._bar, self._counted
        counts_steps = is_training(bar, beginning_of(record))  # None if this state doesn't tell.
        if counts_steps is False:
            return _OTHER_WORK
        is_shown_by_a_dict = follows_a_dict and bar.done > 0
        is_the_same = last is not None and last.total == bar.total
        if not (bar.name or is_the_same or is_shown_by_a_dict or self._gives_way(has_a_loss=bool(counts_steps))):
            return _OTHER_WORK
        is_a_guess = not (counts_steps or is_shown_by_a_dict) and (known.is_a_guess or not is_the_same)
        epoch, before = epoch_of(record), known.before
        if known.is_a_guess and not is_the_same:
            before = 0
        elif last and _has_begun_again(bar, last, record.origin, is_another_epoch=epoch != known.epoch):
            before += last.total or last.done
        self._bar = bar
        self._counted = Counted(bar.done or None, epoch, before, is_a_guess, is_state=True)
        if (own_step := step_of(record)) is not None:  # As in `global_step=1200`.
            return Counted(own_step, epoch, is_state=True)
        return self._counted

    def count_for_a_line(self) -> Counted | None:
        """A bar that has ended without any sign of training has nothing to do with the line."""
        if self._counted.step is None or (self._counted.is_a_guess and not self._is_running()):
            return None
        return _for_a_line(self._counted)

    def _gives_way(self, has_a_loss: bool) -> bool:
        """Whether a nameless bar of another length takes the place of this one. If not, it is an evaluation's."""
        return self._bar is None or (self._counted.is_a_guess and (has_a_loss or not self._is_running()))

    def _is_running(self) -> bool:
        return self._bar is not None and self._bar.done != self._bar.total


def _has_begun_again(bar: Bar, last: Bar, origin: Origin, *, is_another_epoch: bool) -> bool:
    if is_another_epoch and last.done == last.total:
        return True
    # On a console, the bars of several ranks may pass for one, and they are a little apart.
    slack = 0 if origin.rank is not None or is_another_epoch else (last.total or last.done) // 2
    return bar.done < last.done - slack
