"""Show where every rank is now, and which are behind, silent or gone.

It shows the last launch and all others that are running, and reads only the ends of the files.
The exit status is 1 if a rank is behind, silent or gone, or has failed.

examples:
  rankfilter status logs/
  rankfilter status --watch logs/
"""

import argparse
import sys
import time
from typing import Any, NamedTuple

from rankfilter.cli import output
from rankfilter.cli.answer import note_object
from rankfilter.cli.table import aligned
from rankfilter.cli.wording.standing import ASK_FOR_STACKS, duration, note_line, place_of, sentences_of
from rankfilter.identity.ranks import as_ranges
from rankfilter.read.input.files import Note, opened
from rankfilter.read.input.follow import is_pipe
from rankfilter.read.status.latest import latest_in
from rankfilter.read.status.standing import Standing, beat_age, last_words, standing_of
from rankfilter.read.why.job import Rank
from rankfilter.read.why.notes import JobNote, notes_of
from rankfilter.read.why.verdict import numbers_of
from rankfilter.signs.numbers import masked

_EVERY = 2.0  # Seconds between two looks under --watch.
_MOST_ROWS = 10
_MOST_NOTES = 4
_WIDTH = 160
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


class _Row(NamedTuple):
    label: str  # One of `_STYLES`.
    standing: Standing
    ranks: list[Rank]


_Line = tuple[str, str]  # Its text and its style.
_BLANK: _Line = ("", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "the last, and all that are running")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every rank")
    parser.add_argument("--watch", action="store_true", help="look again every 2 seconds, until Ctrl-C")


def main(args: argparse.Namespace) -> int:
    if args.watch and any(map(is_pipe, args.paths)):
        raise ValueError("--watch: a pipe can be read only once; give the job's files or their folder")
    with output.notes(args) as note:
        status = _look(args, note)
        if args.watch and not args.json and sys.stdout.isatty():
            _redraw_for_ever(args, status, note)
        _print(status, as_json=args.json)
        while args.watch:
            time.sleep(_EVERY)
            if not args.json:
                print()
            status = _look_again(args, note, status)
            _print(status, as_json=args.json)
    return int(any(standing.is_alarming for standing in status.standings))


def _look(args: argparse.Namespace, note: Note) -> _Status:
    with output.without_collecting_garbage(), opened(args.paths, note) as sources:
        now = time.time()  # Before reading, which sees no more than the files had when they were opened.
        jobs, since = latest_in(sources, note, args.launch)
        standings = [standing for job in jobs if (standing := standing_of(job, now)).states]
    if not standings:
        raise ValueError("these files have no lines yet")
    return _Status(standings, [own for job in jobs for own in notes_of(job, since)])


def _look_again(args: argparse.Namespace, note: Note, last: _Status) -> _Status:
    """The files may be away for a moment, as when a job is started anew."""
    try:
        return _look(args, note)
    except (ValueError, OSError):
        return last._replace(standings=[standing_of(standing.job, time.time()) for standing in last.standings])


def _print(status: _Status, *, as_json: bool) -> None:
    if as_json:
        output.print_json(_as_object(status))
    elif sys.stdout.isatty():
        from rich.console import Console

        Console().print(_drawn(status))
    else:
        print("\n".join(output.shortened(text, _WIDTH) for text, _ in _lines(status)))
    sys.stdout.flush()


def _redraw_for_ever(args: argparse.Namespace, status: _Status, note: Note) -> None:
    from rich.live import Live

    with Live(auto_refresh=False) as live:
        while True:
            live.update(_drawn(status, f"At {time.strftime('%H:%M:%S')}. Ctrl-C ends this."), refresh=True)
            time.sleep(_EVERY)
            status = _look_again(args, note, status)


def _drawn(status: _Status, *footer: str) -> Any:
    """Sentences may take several lines, but the table's rows are cut to the terminal's width."""
    from rich.console import Group
    from rich.text import Text

    lines = [*_lines(status), *((text, "dim") for text in footer)]
    return Group(*(Text(text, style, no_wrap=text.startswith(" "), overflow="ellipsis") for text, style in lines))


def _sentences(standing: Standing, status: _Status) -> list[str]:
    first, *rest = sentences_of(standing)
    if _ranks_need_their_launch(status.standings):
        launch = standing.job.launch
        run_id = f" (run id {output.shortened(launch.run_id, 40)})" if launch.run_id else ""
        first = f"Launch {launch.number}{run_id}: {first}"
    return [first, *rest]


def _ranks_need_their_launch(standings: list[Standing]) -> bool:
    """Whether two launches have the same role, so that a role and a number don't say which rank is meant."""
    roles = [role for standing in standings for role in {rank.role for rank in standing.states}]
    return len(set(roles)) < len(roles)


def _as_object(status: _Status) -> dict[str, Any]:
    standings = status.standings
    return {
        "summary": " ".join(text for standing in standings for text in _sentences(standing, status)),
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
            "launch": standing.job.launch.number,
            "role": rank.role,
            "rank": rank.number,
            "node": rank.node,
            "state": state,
            "step": rank.step,
            "age_s": round(standing.ages[rank], 1) if rank in standing.ages else None,
            "message": line.message if (line := last_words(rank)) else None,
            "is_behind": rank in standing.behind,
            "is_silent": rank in silent,
            **_stack_of(rank),
        }
        for rank, state in standing.states.items()
    ]


def _stack_of(rank: Rank) -> dict[str, Any]:
    beat = rank.state.beat
    if not beat or (rank.state.end and not rank.is_stalled):
        return {"place": place_of(rank) if rank.is_stalled else None, "stack": None, "stack_age_s": None}
    place = place_of(rank) if rank.saved_frames else beat.place
    stack = "\n".join(map(str, beat.frames))
    return {"place": place or None, "stack": stack or None, "stack_age_s": round(beat_age(beat, time.time()), 1)}


def _lines(status: _Status) -> list[_Line]:
    lines: list[_Line] = []
    for standing in status.standings:
        style = "bold yellow" if standing.is_alarming else "bold green"
        first, *rest = _sentences(standing, status)
        lines += [(first, style), *((text, "") for text in rest)]
    lines += [_BLANK, *_table(status.standings)]
    if hints := _hints(status):
        lines += [_BLANK, *hints]
    return [(output.as_text(text), style) for text, style in lines]


def _hints(status: _Status) -> list[_Line]:
    hints = [(output.shortened(note_line(note), 2 * _WIDTH), "yellow") for note in status.notes[:_MOST_NOTES]]
    if len(status.notes) > _MOST_NOTES:
        hints.append(("There are more notes; see --json.", ""))
    if any(not rank.saved_frames for standing in status.standings for rank in standing.silent):
        hints.append((ASK_FOR_STACKS, ""))
    if any(state in ("failed", "gone") for standing in status.standings for state in standing.states.values()):
        hints.append(("`rankfilter why` says which rank broke the job, and how.", ""))
    return hints


def _table(standings: list[Standing]) -> list[_Line]:
    """Ranks that are alike share a row. If the rows are too many, those of one state share one whatever they said."""
    rows = _rows(standings, by_line=True)
    if len(rows) > _MOST_ROWS:
        rows = _rows(standings, by_line=False)
    has_roles = any(rank.role != "default" for standing in standings for rank in standing.states)
    needs_launches = _ranks_need_their_launch(standings)
    cells, styles = [("ranks", "state", "step", "age", "last line")], ["dim"]
    for label, standing, ranks in rows[:_MOST_ROWS]:
        name = output.shortened(as_ranges(numbers_of(ranks)), 30) or "?"
        if has_roles:
            name = f"{ranks[0].role} {name}"
        if needs_launches:
            name = f"launch {standing.job.launch.number}: {name}"
        cells.append((name, label, *_step_age_and_line(standing, ranks)))
        styles.append(_STYLES[label])
    lines = [(f"  {text}", style) for text, style in zip(aligned(cells), styles, strict=True)]
    if len(rows) > _MOST_ROWS:
        lines.append((f"  and {len(rows) - _MOST_ROWS} more rows; see --json", "dim"))
    return lines


def _step_age_and_line(standing: Standing, ranks: list[Rank]) -> tuple[str, str, str]:
    steps = sorted(rank.step for rank in ranks if rank.step is not None)
    ages = sorted(standing.ages[rank] for rank in ranks if rank in standing.ages)
    last = last_words(min(ranks, key=lambda rank: standing.ages.get(rank, 0)))
    place = f"[at {place_of(ranks[0])}] " if ranks[0].saved_frames else ""
    message = last.message.strip().partition("\n")[0][:_WIDTH] if last else ""
    return _span(list(map(str, steps))), _span(list(map(duration, ages))), place + message


def _rows(standings: list[Standing], *, by_line: bool) -> list[_Row]:
    rows: dict[object, _Row] = {}
    for standing in standings:
        labels: dict[Rank, str] = {**standing.states, **dict.fromkeys(standing.behind, "behind")}
        labels |= dict.fromkeys(standing.silent, "silent") | dict.fromkeys(standing.different, "differs")
        for rank, label in labels.items():
            line = last_words(rank)
            said = masked(line.message[:_WIDTH]) if line and by_line else ""
            key = (standing.job.launch.number, label, rank.role, said, place_of(rank) if rank.saved_frames else None)
            rows.setdefault(key, _Row(label, standing, [])).ranks.append(rank)
    return sorted(rows.values(), key=lambda row: (list(_STYLES).index(row.label), len(row.ranks)))


def _span(ordered: list[str]) -> str:
    if not ordered:
        return "-"
    return ordered[0] if ordered[0] == ordered[-1] else f"{ordered[0]}..{ordered[-1]}"
