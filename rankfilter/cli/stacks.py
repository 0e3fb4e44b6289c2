"""Show where the job's processes are, equal Python stacks together, each with its age.

The ranks save their stacks beside their files, so this works on any machine that sees the folder.
The exit status is 1 if no running rank has saved one.

examples:
  rankfilter stacks logs/
"""

import argparse
import itertools
import time
from typing import Any, NamedTuple

from rankfilter.cli import output
from rankfilter.cli.wording.standing import duration
from rankfilter.frames import Frame
from rankfilter.identity.ranks import named
from rankfilter.read.evidence.kinds import Beat
from rankfilter.read.input.files import Note, ignore, opened
from rankfilter.read.input.follow import is_pipe
from rankfilter.read.record import seconds
from rankfilter.read.status.latest import latest_in
from rankfilter.read.status.standing import beat_age
from rankfilter.read.why.job import Rank
from rankfilter.read.why.verdict import numbers_of

_FIRST_BEAT = 5.0  # Seconds after a rank's start, by which it has saved one.
_KINDS = {"rank": "", "thread": "a thread of ", "child": "a child process of "}  # In the order of the groups.
_LIBRARY_FRAMES = 4  # Of a longer run of them, only the first and the last few are shown.


class _Group(NamedTuple):
    launch: int
    role: str
    kind: str
    frames: tuple[Frame, ...]
    beats: list[tuple[Rank, Beat]]

    @property
    def ranks(self) -> list[int]:
        return numbers_of({rank for rank, _ in self.beats})

    @property
    def age(self) -> float:
        """That of the oldest, in seconds."""
        return max(beat_age(beat, time.time()) for _, beat in self.beats)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "all that are running")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every frame")


def main(args: argparse.Namespace) -> int:
    if any(map(is_pipe, args.paths)):
        raise ValueError("a pipe has no stacks beside it; give the job's rank files or their folder")
    with output.notes(args) as note:
        ranks, deadline = _ranks_in(args, note), time.monotonic() + _FIRST_BEAT
        while any(map(_is_about_to_beat, ranks)) and time.monotonic() < deadline:
            time.sleep(0.5)
            ranks = _ranks_in(args, ignore)
        groups = _groups({rank: launch for rank, launch in ranks.items() if not _is_over(rank)})
        unreached = [rank for rank in ranks if _is_over(rank) or not _has_a_stack(rank)]
        if args.json:
            output.print_json(_as_object(groups, unreached))
        elif groups:
            has_several = len({group.launch for group in groups}) > 1
            print("\n\n".join(_render(group, has_several) for group in groups), flush=True)
        for text in _reasons(unreached):
            note(text)
    return int(not groups)


def _ranks_in(args: argparse.Namespace, note: Note) -> dict[Rank, int]:
    """Each with the number of its launch. Where some launches are running, those that are over don't count."""
    with opened(args.paths, note) as sources:
        jobs = latest_in(sources, note, args.launch).jobs
    running = [job for job in jobs if not all(map(_is_over, job.ranks or job.others))]
    return {rank: job.launch.number for job in running or jobs for rank in job.ranks or job.others}


def _is_over(rank: Rank) -> bool:
    return bool(rank.state.end) or rank.state.is_alive is False


def _has_a_stack(rank: Rank) -> bool:
    return bool(rank.state.beat and rank.state.beat.stacks[0])


def _is_about_to_beat(rank: Rank) -> bool:
    start = rank.state.start
    if start is None or rank.state.predates_the_monitor or rank.state.beat or _is_over(rank):
        return False
    return time.time() - seconds(start.time) < _FIRST_BEAT


def _groups(ranks: dict[Rank, int]) -> list[_Group]:
    """The rarest come first."""
    groups: dict[object, _Group] = {}
    for rank, launch in ranks.items():
        beats = [("rank", rank.state.beat), *(("child", child) for child in rank.children)]
        for kind, beat in beats:
            if not beat:
                continue
            for thread, frames in enumerate(beat.stacks):  # The main thread's comes first.
                if frames:
                    key = (launch, rank.role, "thread" if thread else kind, tuple(frames))
                    groups.setdefault(key, _Group(*key, beats=[])).beats.append((rank, beat))
    return sorted(
        groups.values(), key=lambda own: (own.launch, list(_KINDS).index(own.kind), len(own.ranks), own.ranks)
    )


def _as_object(groups: list[_Group], unreached: list[Rank]) -> dict[str, Any]:
    objects = [
        {
            "launch": group.launch,
            "role": group.role,
            "ranks": group.ranks,
            "stack": "\n".join(map(str, group.frames)),
            "kind": group.kind,
            "pids": sorted({beat.pid or 0 for _, beat in group.beats}),
            "age_s": round(group.age, 1),
        }
        for group in groups
    ]
    return {"groups": objects, "unreached": numbers_of(unreached)}


def _render(group: _Group, names_its_launch: bool) -> str:
    launch = f" of launch {group.launch}" if names_its_launch else ""
    role = "" if group.role == "default" else f"{group.role} "
    count = f" ({len(group.beats)} of them)" if len(group.beats) > max(len(group.ranks), 1) else ""
    who = named(group.ranks) or "a process of no rank"
    lines = [output.as_text(f"{_KINDS[group.kind]}{role}{who}{launch}{count}:"), f"    as of {duration(group.age)} ago"]
    for is_users, run in itertools.groupby(group.frames, key=lambda frame: frame.is_users):
        texts = [output.as_text(f"  {'>' if is_users else ' '} {frame}") for frame in run]
        if not is_users and len(texts) > _LIBRARY_FRAMES + 1:
            left_out = len(texts) - _LIBRARY_FRAMES
            texts = [texts[0], f"    ... {left_out} more frames in libraries", *texts[1 + left_out :]]
        lines += [f"\x1b[1m{text}\x1b[0m" for text in texts] if is_users and output.wants_colour() else texts
    return "\n".join(lines)


def _reasons(unreached: list[Rank]) -> list[str]:
    by_reason: dict[str, list[Rank]] = {}
    for rank in unreached:
        if _is_over(rank):
            reason = "no longer running; `rankfilter why` says how the job ended"
        elif not rank.state.start:
            reason = "no rank file is here; only a job that writes them saves its stacks"
        else:
            reason = "no stack is saved; it takes a rank file with stacks switched on, and a process that can run"
        by_reason.setdefault(reason, []).append(rank)
    return [f"{output.shortened(named(numbers_of(own)) or 'a process', 100)}: {why}" for why, own in by_reason.items()]
