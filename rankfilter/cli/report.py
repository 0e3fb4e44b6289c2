"""Write one page for the whole job: verdict, ranks against time, the folded log, collectives and findings.

The page needs no network. The exit status is 0 if it was written, whatever it says.

examples:
  rankfilter report logs/ -o job.html
"""

import argparse
import base64
import hashlib
import os
import time
from pathlib import Path
from typing import Any

from rankfilter.cli import check, comms, output, why
from rankfilter.cli.page.excerpt import Excerpt, shortened
from rankfilter.cli.page.picture import Picture
from rankfilter.events.analyzer import check_offline
from rankfilter.read.calls import Timings, is_profiled, timings
from rankfilter.read.fold import fold
from rankfilter.read.launches import Launch, Launches
from rankfilter.read.sources import Note, Source
from rankfilter.read.stragglers import Straggler
from rankfilter.read.verdict import judge
from rankfilter.schema import EVENTS_LOGGER

_PARTS = Path(__file__).with_name("page")
_LAUNCHES, _PICTURES, _ROWS = 20, 3, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the HTML file to write")


def main(args: argparse.Namespace) -> int:
    target = Path(args.output)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"-o: {target} is not a file in a folder that exists")
    with output.reading(args, passes=2, bar=True) as (sources, note):
        if target.exists() and any(os.path.samefile(target, s.name) for s in sources if os.path.isfile(s.name)):
            raise ValueError(f"-o: {target} is one of the logs; name another file")
        page = _render(_gather(sources, note))
    try:
        target.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ValueError(f"-o: cannot write {target}: {error.strerror}") from None
    return 0


def _gather(sources: list[Source], tell: Note) -> dict[str, Any]:
    left_out: dict[str, None] = {}

    def note(text: str) -> None:
        tell(text)
        left_out[text if len(left_out) < 20 else "and more of the kind"] = None

    launches = Launches(sources, note)
    everything = launches.all or [Launch(number=1)]
    pictures, excerpt, has_events = {launch: Picture(launch) for launch in everything[-_PICTURES:]}, Excerpt(), False
    for events in fold(sources, launches, False, None, note):
        for event in events:
            excerpt.add(event)
            has_events |= event[3][0][2] == EVENTS_LOGGER
            if event[2] in pictures:
                pictures[event[2]].add(event)
    timed = next(filter(is_profiled, reversed(everything)), None)
    measured = timings(sources, launches, timed, note) if timed else Timings([], [], False)
    findings = check.lines(check_offline([source.path for source in sources], len)) if has_events else []

    entries = excerpt.entries()
    omitted = {
        f"of {excerpt.count:,} events in the middle of the log; `rankfilter merge`": excerpt.count - len(entries),
        "long texts' middles; `rankfilter merge`": excerpt.cut,
        "earlier launches' verdicts; `rankfilter why`": len(everything) - _LAUNCHES,
        "rows of collectives; `rankfilter comms --json`": len(measured.ops) - _ROWS,
        "findings; `rankfilter check`": len(findings) - _ROWS,
    }
    return {
        "launches": [
            _launch(launch, everything, pictures.get(launch), measured.stragglers if launch is timed else [])
            for launch in reversed(everything[-_LAUNCHES:])
        ],
        "left_out": [f"Left out: {n:,} {what} has them." for what, n in omitted.items() if n > 0] + [*left_out],
        "entries": entries,
        "timed_launch": timed and timed.number,
        "slow": comms.verdict(measured),
        "columns": comms.COLUMNS,
        "ops": list(map(comms.cells, measured.ops[:_ROWS])),
        "findings": findings[:_ROWS],
    }


def _launch(launch: Launch, everything: list[Launch], picture: Picture | None, slow: list[Straggler]) -> dict[str, Any]:
    verdict = judge(launch, everything)
    report = why.report_of(launch, verdict)
    ticks = picture.ticks() if picture else []
    form = "%m-%d %H:%M" if ticks and ticks[-1][1] - ticks[0][1] > 86_400 else "%H:%M:%S"
    return {
        "verdict": verdict.verdict,
        "about": why.about(report, len(everything)),
        "sections": why.sections(report),
        "bands": picture.bands(verdict, slow) if picture else [],
        "ticks": [(place, time.strftime(form, time.gmtime(moment))) for place, moment in ticks],
        "no_picture": "No picture: no line has a rank and a time."
        if picture
        else "Only the last launches have a picture.",
    }


def _render(values: dict[str, Any]) -> str:
    import jinja2

    def as_text(value: object) -> object:
        """Whatever a log put into a value, it is short and has no control characters."""
        return output.as_text(shortened(value, 3000)).replace("\n    ", "\n") if type(value) is str else value

    options: dict[str, Any] = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True, "finalize": as_text}
    template = jinja2.Environment(loader=jinja2.FileSystemLoader(_PARTS), **options).get_template("page.html")
    script = (_PARTS / "page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return template.render(values, script=script, script_hash=script_hash)
