"""Write one page for the whole job: verdict, ranks against time, the merged log, collectives and findings.

The page needs no network. The exit status is 0 if it was written, whatever it says.

examples:
  rankfilter report logs/ -o job.html
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

from rankfilter.cli import check, comms, output, why
from rankfilter.cli.page.charts import charts_of
from rankfilter.cli.page.excerpt import Excerpt
from rankfilter.cli.page.picture import Picture
from rankfilter.cli.page.render import render
from rankfilter.cli.page.series import Series
from rankfilter.events.analyzer import check_offline
from rankfilter.read.comms.calls import Timings, is_profiled, timings
from rankfilter.read.input.files import Source, ignore
from rankfilter.read.launches.launches import Launches
from rankfilter.read.launches.process import Launch
from rankfilter.read.merge.fold import fold
from rankfilter.read.why.gather import jobs_of
from rankfilter.read.why.rules import judge
from rankfilter.schema import EVENTS_LOGGER

_LAUNCHES, _PICTURES, _ROWS = 20, 3, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the HTML file to write, or -")


def main(args: argparse.Namespace) -> int:
    target = Path(args.output)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"-o: {target} is not a file in a folder that exists")
    with output.without_collecting_garbage(), output.reading(args, passes=2, bar=True) as (sources, notes):
        if target.exists() and any(os.path.samefile(target, s.name) for s in sources if os.path.isfile(s.name)):
            raise ValueError(f"-o: {target} is one of the logs; name another file")
        page = render(_gather(sources, notes)).encode(errors="backslashreplace")
    if args.output == "-":
        sys.stdout.buffer.write(page)
        return 0
    try:
        target.write_bytes(page)
    except OSError as error:
        raise ValueError(f"-o: cannot write {target}: {error.strerror}") from None
    return 0


def _gather(sources: list[Source], notes: output.Notes) -> dict[str, Any]:
    launches = Launches(sources, notes)
    jobs = {job.launch: job for job in jobs_of(launches, sources, notes, latest=_LAUNCHES)}
    everything = launches.all or list(jobs)
    verdicts = {launch: judge(jobs[launch], time.time()) for launch in reversed(jobs)}
    pictures, has_events = {launch: Picture(launch, verdicts[launch]) for launch in everything[-_PICTURES:]}, False
    series = Series()
    excerpt = Excerpt({(launch.number, rank.number) for launch, found in verdicts.items() for rank in found.culprits})
    for events in fold(sources, launches, False, None, notes):
        excerpt.add(events)
        for event in events:
            launch, records = event.launch, event.records
            has_events |= records[0].logger == EVENTS_LOGGER
            if launch in pictures:
                pictures[launch].add(records)
            if launch is everything[-1]:
                series.add(records)
    timed = next(filter(is_profiled, reversed(everything)), None)
    measured = timings(sources, launches, timed, notes) if timed else Timings([], [], False)
    parts = (part for source in sources for part in source.with_its_parts())
    # The fold has noted all that is passed over, and under the files' own names.
    findings = (
        check.lines(check_offline([part.path for part in parts if not part.is_dump], ignore)) if has_events else []
    )

    def part(launch: Launch) -> dict[str, Any]:
        report, picture = why.report_of(jobs[launch], verdicts[launch]), pictures.get(launch)
        bands = picture.bands(verdicts[launch], measured.stragglers if launch is timed else []) if picture else None
        return {
            "verdict": report["verdict"],
            "summary": report["summary"],
            "about": why.about(report, len(everything)),
            "sections": why.sections(report),
            "bands": bands,
            "role": picture and picture.role,
            "ticks": picture and bands and picture.ticks(),
        }

    entries, shortened = excerpt.entries()
    charts, undrawn = charts_of(series)
    omitted = [
        (f"Of {excerpt.count:,} events, left out of the log and its search", excerpt.count - len(entries), "merge"),
        ("Long texts whose middle is left out", shortened, "merge"),
        ("Earlier launches left out", len(everything) - _LAUNCHES, "why"),
        ("Numeric fields that aren't drawn", undrawn, "merge --json"),
        ("Rows of collectives left out", len(measured.ops) - _ROWS, "comms --json"),
        ("Findings left out", len(findings) - _ROWS, "check"),
    ]
    return {
        "launches": list(map(part, verdicts)),
        "left_out": [*(f"{what}: {n:,}. See rankfilter {command}." for what, n, command in omitted if n > 0), *notes],
        "entries": entries,
        "charts": charts,
        "timed_launch": timed and timed.number,
        "slow": comms.verdict(measured),
        "columns": comms.COLUMNS,
        "ops": list(map(comms.cells, measured.ops[:_ROWS])),
        "findings": findings[:_ROWS],
    }
