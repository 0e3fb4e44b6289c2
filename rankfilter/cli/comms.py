"""Show the latency and bandwidth of a job's collectives, and who made the others wait.

The job must have run with `rankfilter run --comms`, or with `rankfilter.comms.profile()` and per-rank files.

examples:
  rankfilter comms logs/
"""

import argparse
from collections.abc import Iterator

from rankfilter.cli import output
from rankfilter.cli.table import aligned
from rankfilter.read.comms.bandwidth import OpStats
from rankfilter.read.comms.calls import Timings, is_profiled, timings
from rankfilter.read.input.files import Note
from rankfilter.read.launches.launch import Launch
from rankfilter.read.launches.launches import Launches

_MOST_ROWS = 30
_MOST_STRAGGLERS = 10
COLUMNS = ("op", "bytes", "ranks", "count", "total ms", "mean ms", "median ms", "p99 ms", "algbw GB/s", "busbw GB/s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every row")
    output.add_launch(parser, "the latest with timings")


def main(args: argparse.Namespace) -> int:
    with output.reading(args, passes=2) as (sources, note):
        launches = Launches(sources, note, for_verdicts=False)
        for launch in _profiled(launches, args.launch, note):
            found = timings(launches, launch, note)
            if args.json:
                result = {"launch": launch.number, **found._asdict()}
                output.print_json(result)
            else:
                title = [f"--- launch {launch.number}"] if args.launch == "all" else []
                print("\n".join(map(output.as_text, [*title, *_table(found.ops), "", *lines_on_stragglers(found)])))
    return 0


def _profiled(launches: Launches, which: int | str | None, note: Note) -> Iterator[Launch]:
    """The launches with timings that `which` asks for. Each is read as its turn comes."""
    profiled = [launch for launch in launches.all if is_profiled(launches.read(launch))]
    numbers = ", ".join(str(launch.number) for launch in profiled)
    if not profiled:
        raise ValueError("there are no timings in these files; start the job with `rankfilter run --comms`")
    number = len(launches.all) if which == "last" else which
    if not (wanted := [launch for launch in profiled if number in (None, "all", launch.number)]):
        raise ValueError(f"--launch: there is no launch {number} with timings; use one of {numbers}")
    if which is None and len(profiled) > 1:
        note(f"launches {numbers} have timings; this is the latest, and --launch picks another")
    return map(launches.read, wanted if which else wanted[-1:])


def cells(row: OpStats) -> list[str]:
    numbers = (row.total_ms, row.mean_ms, row.median_ms, row.p99_ms, row.algbw, row.busbw)
    group = row.group if len(row.group) <= 20 else f"{row.group[:14]}... ({row.group_size})"
    measured = ["-" if number is None else f"{number:.{1 if number >= 100 else 3}f}" for number in numbers]
    size = f"<={row.bytes:,}" if row.rounded else f"{row.bytes:,}"
    return [row.op, size, group, f"{row.count:,}", *measured]


def _table(ops: list[OpStats]) -> list[str]:
    lines = aligned([COLUMNS, *map(cells, ops[:_MOST_ROWS])], has_numbers=True)
    if len(ops) > _MOST_ROWS:
        lines.append(f"and {len(ops) - _MOST_ROWS} rows with less time; --json has them all")
    return lines


def lines_on_stragglers(found: Timings) -> list[str]:
    if not found.compared:
        return ["too few calls end on all ranks together, as an all-reduce or a barrier does, to show a slow rank"]
    if not found.stragglers:
        return ["no rank stands out as slow"]
    lines = [
        f"rank {one.rank} made the others wait {one.delay_s:.2f} s: {one.delay_s / one.calls * 1e3:.0f} ms on each "
        f"of {one.calls:,} calls, {one.share:.0%} of the time"
        for one in found.stragglers[:_MOST_STRAGGLERS]
    ]
    if len(found.stragglers) > _MOST_STRAGGLERS:
        lines.append(f"and {len(found.stragglers) - _MOST_STRAGGLERS} more ranks")
    return lines
