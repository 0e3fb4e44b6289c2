"""Show where every rank is now, and which are behind, silent or gone.

It reads only the ends of the files. The exit status is 1 if a rank is behind, silent or gone, or has failed.

examples:
  rankfilter status logs/
  rankfilter status --watch logs/
"""

import argparse
import sys
import time
from typing import Any, NamedTuple

import orjson

from rankfilter.cli import output
from rankfilter.cli.why import note_object
from rankfilter.cli.wording.standing import ASK_FOR_STACKS, duration, note_line, place_of, sentences_of
from rankfilter.identity.ranks import as_ranges
from rankfilter.read.input.files import Note, opened
from rankfilter.read.input.follow import is_pipe
from rankfilter.read.merge.numbers import masked
from rankfilter.read.status.latest import latest_in
from rankfilter.read.status.standing import Standing, last_words, standing_of
from rankfilter.read.why.job import Rank
from rankfilter.read.why.notes import JobNote, notes_of
from rankfilter.read.why.verdict import numbers_of

_EVERY = 2.0  # Seconds between two looks under --watch.
_ROWS, _NOTES, _WIDTH = 10, 4, 160
# In the order of the rows.
_STYLES = {
    "failed": "red",
    "gone": "red",
    "differs": "bold yellow",
    "silent": "yellow",
    "behind": "yellow",
    "running": "",
    "ended": "dim",
}


class _Status(NamedTuple):
    standings: list[Standing]
    notes: list[JobNote]


Line = tuple[str, str]  # Its text and its style.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every rank")
    parser.add_argument("--watch", action="store_true", help="look again every 2 seconds, until Ctrl-C")


def main(args: argparse.Namespace) -> int:
    if args.watch and any(map(is_pipe, args.paths)):
        raise ValueError("--watch: a pipe can be read only once; give the job's files or their folder")
    with output.notes(args) as note:
        status = _look(args.paths, note)
        if args.watch and not args.json and sys.stdout.isatty():
            _redraw_for_ever(args.paths, status, note)
        _print(status, args.json)
        while args.watch:
            time.sleep(_EVERY)
            print(end="" if args.json else "\n")
            _print(status := _look_again(args.paths, note, status), args.json)
    return int(any(standing.is_alarming for standing in status.standings))


def _look(paths: list[str], note: Note) -> _Status:
    with output.without_collecting_garbage(), opened(paths, note) as sources:
        now = time.time()  # Before reading, which sees no more than the files had when they were opened.
        jobs, since = latest_in(sources, note)
        standings = [standing for job in jobs if (standing := standing_of(job, now)).states]
    if not standings:
        raise ValueError("these files have no lines yet")
    return _Status(standings, [own for job in jobs for own in notes_of(job, since)])


def _look_again(paths: list[str], note: Note, last: _Status) -> _Status:
    """The files may be away for a moment, as when a job is started anew."""
    try:
        return _look(paths, note)
    except (ValueError, OSError):
        return last._replace(standings=[standing_of(standing.job, time.time()) for standing in last.standings])


def _print(status: _Status, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.write(orjson.dumps(_as_object(status), option=orjson.OPT_APPEND_NEWLINE))
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(_drawn(status))
    else:
        print("\n".join(output.shortened(text, _WIDTH) for text, _ in _lines(status)))
    sys.stdout.flush()


def _redraw_for_ever(paths: list[str], status: _Status, note: Note) -> None:
    from rich.live import Live

    with Live(auto_refresh=False) as live:
        while True:
            live.update(_drawn(status, f"At {time.strftime('%H:%M:%S')}. Ctrl-C ends this."), refresh=True)
            time.sleep(_EVERY)
            status = _look_again(paths, note, status)


def _drawn(status: _Status, *footer: str) -> Any:
    """Sentences may take several lines, but the table's rows are cut to the terminal's width."""
    from rich.console import Group
    from rich.text import Text

    lines = [*_lines(status), *((text, "dim") for text in footer)]
    return Group(*(Text(text, style, no_wrap=text.startswith(" "), overflow="ellipsis") for text, style in lines))


def _as_object(status: _Status) -> dict[str, Any]:
    standings = status.standings
    return {
        "summary": " ".join(text for standing in standings for text in sentences_of(standing)),
        "ranks": [row for standing in standings for row in _rank_objects(standing)],
        **{
            key: numbers_of(rank for standing in standings for rank in getattr(standing, key))
            for key in ("behind", "silent", "different", "waiting", "missing")
        },
        "all_stopped": any(standing.has_stopped for standing in standings),
        "notes": list(map(note_object, status.notes)),
    }


def _rank_objects(standing: Standing) -> list[dict[str, Any]]:
    silent = set(standing.silent)
    return [
        {
            "role": rank.role,
            "rank": rank.number,
            "node": rank.state.origin.node,
            "state": state,
            "step": rank.step,
            "age_s": round(standing.ages[rank], 1) if rank in standing.ages else None,
            "message": line.message if (line := last_words(rank)) else None,
            "is_behind": rank in standing.behind,
            "is_silent": rank in silent,
            "place": place_of(rank) if rank.answered_frames else None,
            "stack": "\n".join(map(str, rank.answered_frames)) or None,
        }
        for rank, state in standing.states.items()
    ]


def _lines(status: _Status) -> list[Line]:
    lines: list[Line] = []
    for standing in status.standings:
        style = "bold yellow" if standing.is_alarming else "bold green"
        lines += [(text, "" if place else style) for place, text in enumerate(sentences_of(standing))]
    lines += [("", ""), *_table(status.standings)]
    hints = [(output.shortened(note_line(note), 2 * _WIDTH), "yellow") for note in status.notes[:_NOTES]]
    if len(status.notes) > _NOTES:
        hints.append(("There are more notes; see --json.", ""))
    if any(not rank.answered_frames for standing in status.standings for rank in standing.silent):
        hints.append((ASK_FOR_STACKS, ""))
    if any(state in ("failed", "gone") for standing in status.standings for state in standing.states.values()):
        hints.append(("`rankfilter why` says which rank broke the job, and how.", ""))
    return [(output.as_text(text), style) for text, style in [*lines, *([("", "")] if hints else []), *hints]]


def _table(standings: list[Standing]) -> list[Line]:
    """Ranks that are alike share a row. If the rows are too many, those of one state share one whatever they said."""
    rows = _groups(standings, by_line=True)
    rows = rows if len(rows) <= _ROWS else _groups(standings, by_line=False)
    has_roles = any(rank.role != "default" for standing in standings for rank in standing.states)
    cells = [("ranks", "state", "step", "age", "last line")]
    for label, standing, ranks in rows[:_ROWS]:
        steps = sorted(rank.step for rank in ranks if rank.step is not None)
        ages = sorted(standing.ages[rank] for rank in ranks if rank in standing.ages)
        last = last_words(min(ranks, key=lambda rank: standing.ages.get(rank, 0)))
        place = f"[at {place_of(ranks[0])}] " if ranks[0].answered_frames else ""
        name = f"{ranks[0].role} " * has_roles + (output.shortened(as_ranges(numbers_of(ranks)), 30) or "?")
        message = place + (last.message.strip().partition("\n")[0][:_WIDTH] if last else "")
        cells.append((name, label, _span(list(map(str, steps))), _span(list(map(duration, ages))), message))
    widths = [max(len(row[column]) for row in cells) for column in range(4)]
    texts = ["  " + "  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in cells]
    lines = list(zip(texts, ["dim", *(_STYLES[label] for label, _, _ in rows[:_ROWS])], strict=True))
    return lines + ([(f"  and {len(rows) - _ROWS} more rows; see --json", "dim")] if len(rows) > _ROWS else [])


def _groups(standings: list[Standing], by_line: bool) -> list[tuple[str, Standing, list[Rank]]]:
    groups: dict[object, tuple[str, Standing, list[Rank]]] = {}
    for standing in standings:
        labels: dict[Rank, str] = {**standing.states, **dict.fromkeys(standing.behind, "behind")}
        labels |= dict.fromkeys(standing.silent, "silent") | dict.fromkeys(standing.different, "differs")
        for rank, label in labels.items():
            line = last_words(rank)
            said = masked(line.message[:_WIDTH]) if line and by_line else ""
            key = (label, rank.role, said, place_of(rank) if rank.answered_frames else None)
            groups.setdefault(key, (label, standing, []))[2].append(rank)
    return sorted(groups.values(), key=lambda group: (list(_STYLES).index(group[0]), len(group[2])))


def _span(ordered: list[str]) -> str:
    return "-" if not ordered else ordered[0] if ordered[0] == ordered[-1] else f"{ordered[0]}..{ordered[-1]}"
