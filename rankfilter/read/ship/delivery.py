"""Sends events batch by batch, counts what became of them, and keeps the ledger up to date."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from rankfilter.read.merge.fold import Event
from rankfilter.read.merge.live import LiveFold
from rankfilter.read.record import Record
from rankfilter.read.ship.ledger import Ledger
from rankfilter.read.ship.sender import Sender
from rankfilter.read.ship.streams import Batch, batches_of


@dataclass
class Totals:
    records: int = 0
    entries: int = 0
    refused: int = 0  # Of those entries.
    skipped: int = 0  # Records that were too old to be wanted.

    @property
    def is_all_refused(self) -> bool:
        return 0 < self.refused == self.entries


class Delivery:
    """Events before the timestamp `oldest` are left out for good. So are refused ones, if the server takes others."""

    def __init__(self, sender: Sender, ledger: Ledger, totals: Totals, *, oldest: str, each_record: bool) -> None:
        self._sender, self._ledger, self._totals = sender, ledger, totals
        self._oldest, self._each_record = oldest, each_record

    def run(self, fold: LiveFold, *, follow: bool) -> None:
        for events in fold.batches(once=not follow):
            wanted = self._without_old_ones(events)
            if not follow:  # `is_late` depends on what this run has sent before, so a repeat would differ.
                wanted = [event._replace(is_late=False) if event.is_late else event for event in wanted]
            owed = {id(record): record for event in wanted for record in event.records}
            for batch in batches_of(wanted, self._ledger.newest, each_record=self._each_record):
                self._send(batch)
                for entry in batch.entries:
                    for record in entry.records:
                        del owed[id(record)]
                self._save(itertools.chain(owed.values(), fold.waiting()))
        if self._totals.skipped:
            self._save(())

    def _without_old_ones(self, events: list[Event]) -> list[Event]:
        wanted = []
        for event in events:
            if event.time and event.time < self._oldest:
                self._totals.skipped += len(event.records)
            else:
                wanted.append(event)
        return wanted

    def _send(self, batch: Batch) -> None:
        refused = self._sender.send(batch)
        self._totals.records += sum(len(entry.records) for entry in batch.entries)
        self._totals.entries += len(batch.entries)
        self._totals.refused += refused
        if refused < len(batch.entries):
            newest = self._ledger.newest
            newest[batch.stream] = max(batch.entries[-1].time, newest.get(batch.stream, 0))

    def _save(self, owed: Iterable[Record]) -> None:
        # Where nothing at all is taken, the fault may be in the server's settings. Those can be mended.
        if not self._totals.is_all_refused:
            self._ledger.save(owed)
