"""Send the merged log to Loki or any OpenTelemetry collector: each event once, with its ranks.

It remembers what the server has accepted, and goes on from there the next time.
It reads OpenTelemetry's OTEL_ variables, and needs `pip install "rankfilter[otlp]"`.

examples:
  rankfilter ship logs/ --endpoint http://loki:3100/otlp
  OTEL_SERVICE_NAME=llama rankfilter ship --follow logs/
"""

import argparse
import hashlib
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rankfilter.cli import output
from rankfilter.cli.times import parse_when
from rankfilter.read.input.files import files_at, ignore, opened
from rankfilter.read.input.follow import Follower, has_logs, is_pipe
from rankfilter.read.launches.growing import GrowingLaunches
from rankfilter.read.launches.launches import Launches
from rankfilter.read.merge.live import LiveFold
from rankfilter.read.merge.summary import by_rank
from rankfilter.read.parse.seek import start_notes_only
from rankfilter.read.ship.ledger import Ledger

if TYPE_CHECKING:
    from rankfilter.read.ship.entries import Entry

_BATCH_BYTES, _BATCH_ENTRIES = 1 << 20, 2_000  # Loki takes bursts of 6 MB.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("--endpoint", metavar="URL", help="the collector (default: OTEL_EXPORTER_OTLP_ENDPOINT)")
    parser.add_argument("-f", "--follow", action="store_true", help="keep reading as the files grow, until Ctrl-C")
    parser.add_argument("--all", action="store_true", help="send every rank's record by itself")
    parser.add_argument(
        "--since", metavar="T", help="leave out for good what is older, as 6d; Loki refuses over 7 days"
    )
    parser.add_argument("--state", metavar="FILE", help="where to note what was sent (default: beside the logs)")
    parser.add_argument(
        "--patience",
        metavar="S",
        type=float,
        help="give up after so many seconds of outage (default: 20, or never with --follow)",
    )


def main(args: argparse.Namespace) -> int:
    try:
        from rankfilter.read.ship.entries import entries_of
        from rankfilter.read.ship.sender import Sender, url_of
    except ImportError:
        raise ValueError("it needs OpenTelemetry's packages: pip install 'rankfilter[otlp]'") from None
    note, url, since = output.notes_at_once(args), url_of(args.endpoint), parse_when("--since", args.since)
    sender = Sender(url, (math.inf if args.follow else 20) if args.patience is None else args.patience, note)
    oldest = since.timestamp("", may_be_future=False) if since else ""
    paths = [path if is_pipe(path) else os.path.realpath(path) for path in args.paths]
    launches = _launches_so_far(args, paths)
    follower, state = Follower(paths, note), _state_file(args, paths, sender.name)
    records = entries = skipped = 0
    with _only_one_at_a_time(state):
        ledger = Ledger(state, follower)
        fold = LiveFold(follower, launches, False, None, note, ledger.unsent)
        for events in fold.batches(once=not args.follow):
            groups = [
                (event, group)
                for event in events
                if not event.time or event.time >= oldest
                for group in ([[record] for record in event.records] if args.all else [by_rank(event.records)])
            ]
            skipped += sum(len(event.records) for event in events) - sum(len(group) for _, group in groups)
            owed = {id(record): record for _, group in groups for record in group}
            for batch in _batches(entry for event, group in groups for entry in entries_of(event, group)):
                sender.send(batch)
                sent = [owed.pop(id(record)) for entry in batch for record in entry.records]
                ledger.save(itertools.chain(owed.values(), fold.waiting()))
                records, entries = records + len(sent), entries + len(batch)
        if skipped:
            ledger.save(())
            note(f"{skipped:,} records are older than --since, and won't be sent later either")
    rejected = f"; it rejected {sender.rejected:,} of those" if sender.rejected else ""
    print(
        f"Sent {records:,} records to {sender.name}, as {entries:,} entries and {sender.bytes_sent:,} bytes{rejected}."
    )
    return 0


def _launches_so_far(args: argparse.Namespace, paths: list[str]) -> GrowingLaunches:
    files = []
    for given, path in zip(args.paths, paths, strict=True):
        if not is_pipe(path) and has_logs(path):
            files.append(path)
        elif not is_pipe(path) and args.follow:
            output.notes_at_once(args)(f"{given}: there are no logs yet; waiting for them")
        elif not is_pipe(path):
            files_at([given])  # This raises for a folder.
            raise ValueError(f"{given}: there is no such file or folder")
    with opened(files, ignore, may_be_none=args.follow or not files) as sources:
        return GrowingLaunches(Launches(list(map(start_notes_only, sources)), ignore, for_verdicts=False))


def _state_file(args: argparse.Namespace, paths: list[str], server: str) -> str | None:
    """Each server has one of its own, and so has each choice of files."""
    if args.state or all(map(is_pipe, paths)):
        return os.path.abspath(args.state) if args.state else None
    first = min(path for path in paths if not is_pipe(path))
    is_folder = os.path.isdir(first) or not (os.path.exists(first) or os.path.splitext(first)[1])
    folder = first if is_folder else os.path.dirname(first)
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    digest = hashlib.sha256(f"{server} {args.all}".encode()).hexdigest()[:12]
    return os.path.join(folder, f".rankfilter-ship-{digest}.json")


@contextmanager
def _only_one_at_a_time(state: str | None) -> Iterator[None]:
    """Two would send everything twice."""
    try:
        lock = open(f"{state}.lock" if state else os.devnull, "ab")  # noqa: SIM115 (it is closed below)
    except OSError as error:
        raise ValueError(f"{state}: cannot write the state file: {error.strerror}; see --state") from None
    with lock:
        try:
            if state:
                os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise ValueError("another `rankfilter ship` is sending these logs to that server") from None
        except (AttributeError, OSError):  # This file system has no locks.
            pass
        yield


def _batches(entries: "Iterator[Entry]") -> "Iterator[list[Entry]]":
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        size += entry.message.ByteSize()
        if size > _BATCH_BYTES or len(batch) >= _BATCH_ENTRIES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
