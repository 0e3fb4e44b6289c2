"""Send the merged log to Loki or any OpenTelemetry collector: each event once, with its ranks.

It remembers what the server has accepted, and goes on from there the next time.
It reads OpenTelemetry's OTEL_ variables, and needs the extra `otlp`: in a checkout, `pip install ".[otlp]"`.
It exits with 1 if the server refused some entries, and with 2 if it took none or was down.

examples:
  rankfilter ship logs/ --endpoint http://loki:3100/otlp
  OTEL_SERVICE_NAME=llama rankfilter ship --follow logs/
"""

import argparse
import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rankfilter.cli import output
from rankfilter.cli.times import parse_when
from rankfilter.read.input.files import Note, files_at, ignore, opened
from rankfilter.read.input.follow import Follower, has_logs, is_pipe
from rankfilter.read.launches.launches import Launches
from rankfilter.read.merge.live import LiveFold
from rankfilter.read.parse.seek import start_notes_only
from rankfilter.read.ship.ledger import Ledger
from rankfilter.signs.secrets import look_at_the_environment

if TYPE_CHECKING:
    from rankfilter.read.ship.delivery import Totals
    from rankfilter.read.ship.sender import Sender


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "all")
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
        from rankfilter.read.ship.delivery import Delivery, Totals
        from rankfilter.read.ship.sender import Sender, url_of
    except ImportError:
        raise ValueError("it needs OpenTelemetry's packages; in rankfilter's checkout: pip install '.[otlp]'") from None
    look_at_the_environment()
    note, oldest, totals = output.notes_at_once(args), _oldest(args), Totals()
    sender = Sender(url_of(args.endpoint), _patience(args), note)
    with _unsent(args, sender.name, note) as (fold, ledger):
        try:
            Delivery(sender, ledger, totals, oldest=oldest, each_record=args.all).run(fold, follow=args.follow)
        finally:  # Also after an outage or Ctrl-C, since what was refused until then is not sent again.
            _report(totals, sender, note)
    if totals.is_all_refused:
        raise ValueError(f"{sender.name} refused every entry, so the next run sends them again")
    return 1 if totals.refused else 0


def _oldest(args: argparse.Namespace) -> str:
    since = parse_when("--since", args.since)
    return since.timestamp("", may_be_future=False) if since else ""


def _patience(args: argparse.Namespace) -> float:
    if args.patience is not None:
        return float(args.patience)
    return math.inf if args.follow else 20


def _report(totals: "Totals", sender: "Sender", note: Note) -> None:
    if totals.skipped:
        note(f"{totals.skipped:,} records are older than --since, and won't be sent later either")
    size = f"{totals.entries:,} entries and {sender.bytes_sent:,} bytes"
    refused = f"; it refused {totals.refused:,} of those entries" if totals.refused else ""
    print(f"Sent {totals.records:,} records to {sender.name}, as {size}{refused}.")


@contextmanager
def _unsent(args: argparse.Namespace, server: str, note: Note) -> Iterator[tuple[LiveFold, Ledger]]:
    """The events that the server has not had yet, and the ledger in which to note those that it gets."""
    paths = [path if is_pipe(path) else os.path.realpath(path) for path in args.paths]
    launches, number = _launches_so_far(args, paths, note)
    wanted = (lambda _, launch: launch.number == number) if number else None
    purpose = f"{server} {args.all} {number}" if number else f"{server} {args.all}"
    follower, state = Follower(paths, note), _state_file(args, paths, purpose)
    with _only_one_at_a_time(state):
        ledger = Ledger(state, follower)
        yield LiveFold(follower, launches, exact=False, wanted=wanted, note=note, sieve=ledger.unsent), ledger


def _launches_so_far(args: argparse.Namespace, paths: list[str], note: Note) -> tuple[Launches, int | None]:
    """The launches that the files have now, and the number of the one that --launch singles out, if it does."""
    files, number = [], None
    for given, path in zip(args.paths, paths, strict=True):
        if is_pipe(path):
            continue
        if has_logs(path):
            files.append(path)
        elif args.follow:
            note(f"{given}: there are no logs yet; waiting for them")
        else:
            files_at([given])  # For a folder without logs, this raises a better error.
            raise ValueError(f"{given}: there is no such file or folder")
    with opened(files, ignore, may_be_none=args.follow or not files) as sources:
        if args.launch not in (None, "all"):
            if args.state or len(files) < len(paths):
                raise ValueError("--launch: it takes files that exist already, and can't be combined with --state")
            number = next((own.number for own in Launches(sources, for_verdicts=False).chosen(args.launch)), 1)
        return Launches(list(map(start_notes_only, sources)), for_verdicts=False), number


def _state_file(args: argparse.Namespace, paths: list[str], purpose: str) -> str | None:
    """Each `purpose` has one of its own: the server, and what is sent to it."""
    if args.state:
        return os.path.abspath(str(args.state))
    if all(map(is_pipe, paths)):
        return None
    first = min(path for path in paths if not is_pipe(path))
    # With --follow it may not exist yet. Then a name without an extension is taken for a folder.
    is_folder = os.path.isdir(first) if os.path.exists(first) else not os.path.splitext(first)[1]
    folder = first if is_folder else os.path.dirname(first)
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    digest = hashlib.sha256(purpose.encode()).hexdigest()[:12]
    return os.path.join(folder, f".rankfilter-ship-{digest}.json")


@contextmanager
def _only_one_at_a_time(state: str | None) -> Iterator[None]:
    """Two would send everything twice."""
    if not state:
        yield
        return
    try:
        lock = open(f"{state}.lock", "ab")  # noqa: SIM115 (it is closed below)
    except OSError as error:
        raise ValueError(f"{state}: cannot write the state file: {error.strerror}; see --state") from None
    with lock:
        try:
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise ValueError("another `rankfilter ship` is sending these logs to that server") from None
        except (AttributeError, OSError):  # This file system has no locks.
            pass
        yield
