"""Write one page for the whole job: verdict, ranks against time, the merged log, collectives and findings.

The page needs no network. The exit status is 0 if it was written, whatever it says.

examples:
  rankfilter report logs/ -o job.html
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from rankfilter.cli import check, comms, output, why
from rankfilter.cli import launches as launch_list
from rankfilter.cli.loading import Logs
from rankfilter.cli.page.charts import charts_of
from rankfilter.cli.page.excerpt import Excerpt
from rankfilter.cli.page.picture import Picture
from rankfilter.cli.page.render import render
from rankfilter.cli.page.series import AllSeries
from rankfilter.events.analyzer import check_offline
from rankfilter.read.comms.calls import Timings, is_profiled, timings
from rankfilter.read.input.files import Source, ignore
from rankfilter.read.merge.fold import Event, fold
from rankfilter.read.merge.thinning import thinned
from rankfilter.schema import EVENTS_LOGGER
from rankfilter.signs import secrets

_MOST_VERDICTS = 20
_MOST_PICTURES = 3
_MOST_ROWS = 100  # Of each table or list.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "all, with the last one first")
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the HTML file to write, or -")


def main(args: argparse.Namespace) -> int:
    target = Path(args.output)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"-o: {target} is not a file in a folder that exists")
    secrets.look_at_the_environment()  # A console has not been scrubbed, and the page is made to be passed on.
    with output.without_collecting_garbage(), output.reading(args, passes=2) as (sources, notes):
        if target.exists() and any(os.path.samefile(target, s.name) for s in sources if os.path.isfile(s.name)):
            raise ValueError(f"-o: {target} is one of the logs; name another file")
        page = render(_gather(args, sources, notes)).encode(errors="backslashreplace")
    if args.output == "-":
        sys.stdout.buffer.write(page)
        return 0
    try:
        target.write_bytes(page)
    except OSError as error:
        raise ValueError(f"-o: cannot write {target}: {error.strerror}") from None
    return 0


def _gather(args: argparse.Namespace, sources: list[Source], notes: output.Notes) -> dict[str, Any]:
    """The values that `page/page.html` is filled with."""
    logs = Logs(args.paths, sources, notes)
    launches, everything, chosen = logs.launches, logs.chosen("all"), logs.chosen(args.launch or "all")
    latest = chosen[-1].number
    judged = {launch: launch.judged() for launch in reversed(chosen[-_MOST_VERDICTS:])}
    pictures = {}
    for launch in chosen[-_MOST_PICTURES:]:
        job, verdict = judged[launch]
        pictures[launch.number] = Picture(job.launch, verdict)

    culprits = {(launch.number, rank.number) for launch, (_, verdict) in judged.items() for rank in verdict.culprits}
    excerpt, series = Excerpt(culprits, latest), AllSeries()
    only = latest if len(chosen) < len(everything) else None  # The launch that --launch singles out.
    wanted = (lambda _, launch: launch.number == only) if only else None
    folded = launches.sources_of(chosen[0].found) if only else sources
    has_events = False
    for events in fold(folded, launches, exact=False, wanted=wanted, note=notes, for_numbers=True):
        excerpt.add(thinned(events))
        _draw(events, pictures, series, latest)
        has_events = has_events or any(event.records[0].logger == EVENTS_LOGGER for event in events)

    timed = next((job.launch for job, _ in judged.values() if is_profiled(job.launch)), None)
    measured = timings(launches, timed, notes) if timed else Timings([], [], compared=False)
    findings = _findings(sources, only) if has_events else []

    parts = []
    for launch, (job, verdict) in judged.items():
        part = _verdict_part(launch.answer(job, verdict), len(everything))
        if picture := pictures.get(launch.number):
            bands = picture.bands(verdict, measured.stragglers if job.launch is timed else [])
            part |= {"bands": bands, "role": picture.role, "ticks": picture.ticks() if bands else []}
        parts.append(part)

    listed = everything[max(0, latest - _MOST_ROWS) :][:_MOST_ROWS] if len(everything) > 1 else []
    rows = list(map(launch_list.row_of, listed))
    entries, shortened = excerpt.entries()
    charts, undrawn = charts_of(series)
    omitted = [
        (f"Of {excerpt.count:,} events, left out of the log and its search", excerpt.count - len(entries), "merge"),
        ("Long texts whose middle is left out", shortened, "merge"),
        ("Earlier launches without their full verdict", len(chosen) - _MOST_VERDICTS, "why"),
        ("Launches left out of the list", len(everything) - _MOST_ROWS, "launches"),
        ("Numeric fields that aren't drawn", undrawn, "merge --json"),
        ("Rows of collectives left out", len(measured.ops) - _MOST_ROWS, "comms --json"),
        ("Findings left out", len(findings) - _MOST_ROWS, "check"),
    ]
    return {
        "launches": parts,
        "list": launch_list.cells_of(rows) if rows else [],
        "left_out": [*(f"{what}: {n:,}. See rankfilter {command}." for what, n, command in omitted if n > 0), *notes],
        "entries": entries,
        "charts": charts,
        "timed_launch": timed and timed.number,
        "slow": comms.lines_on_stragglers(measured),
        "columns": comms.COLUMNS,
        "ops": list(map(comms.cells, measured.ops[:_MOST_ROWS])),
        "findings": findings[:_MOST_ROWS],
    }


def _verdict_part(answer: dict[str, Any], launch_count: int) -> dict[str, Any]:
    """What the page says of one launch, as yet without a picture."""
    return {
        "number": answer["launch"],
        "heading": why.heading_of(answer),
        "colour": why.colour_of(answer),
        "summary": answer["summary"],
        "about": why.about(answer, launch_count),
        "sections": why.sections(answer),
        "bands": None,
    }


def _draw(events: list[Event], pictures: dict[int, Picture], series: AllSeries, latest: int) -> None:
    """Each launch's events go into its picture, and those of the `latest` launch into the charts too."""
    for event in events:
        if event.launch.number in pictures:
            pictures[event.launch.number].add(event.records)
        if event.launch.number == latest:
            series.add(event.records)


def _findings(sources: list[Source], launch: int | None) -> list[str]:
    paths = [part.path for source in sources for part in source.with_its_parts() if not part.is_dump]
    # The fold has noted all that is passed over, and under the files' own names.
    return check.lines(check_offline(paths, ignore, launch))
