"""Show what the job's processes on this node are doing, equal Python stacks together.

The stacks are also saved beside the rank files, where status, why and report find them from any node.
The exit status is 1 if no process answered.

examples:
  rankfilter stacks logs/
  srun --overlap --jobid 1234 --ntasks-per-node 1 rankfilter stacks logs/
"""

import argparse
import itertools
import sys
from typing import TYPE_CHECKING, NamedTuple

import orjson

from rankfilter.cli import output
from rankfilter.identity.owner import host_name
from rankfilter.identity.ranks import named
from rankfilter.read.input.files import opened
from rankfilter.read.input.follow import is_pipe
from rankfilter.read.status.latest import latest_in
from rankfilter.read.why.frames import Frame
from rankfilter.read.why.job import Rank
from rankfilter.read.why.verdict import numbers_of

if TYPE_CHECKING:
    from rankfilter.read.status.ask import Asked

_KINDS = {"rank": "", "thread": "a thread of ", "child": "a child process of "}  # In the order of the groups.
_LIBRARY_FRAMES = 4  # Of a longer run of them, only the first and the last few are shown.


class _Group(NamedTuple):
    role: str
    kind: str
    frames: tuple[Frame, ...]
    processes: "list[Asked]"

    @property
    def ranks(self) -> list[int]:
        return sorted({asked.who["rank"] for asked in self.processes} - {None})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every frame")


def main(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise ValueError("this command works on Linux only; run it on the job's nodes")
    if any(map(is_pipe, args.paths)):
        raise ValueError("a pipe doesn't say which processes to ask; give the job's rank files or their folder")
    from rankfilter.read.status.ask import ask

    with output.notes(args) as note, opened(args.paths, note) as sources:
        answered = ask([source.name for source in sources], note)
        reached = {(asked.who["role"], asked.who["rank"]) for asked in answered if not asked.who["is_child"]}
        ranks = [rank for job in latest_in(sources, note).jobs for rank in job.ranks]
        unreached = [rank for rank in ranks if (rank.role, rank.number) not in reached]
        groups = _groups(answered)
        if args.json:
            sys.stdout.buffer.write(_as_json(groups, unreached))
        elif groups:
            print("\n\n".join(map(_render, groups)), flush=True)
        if not answered:
            note(f"no process of this job answered on {host_name()}")
        for text in _reasons(unreached):
            note(text)
    return int(not answered)


def _groups(answered: "list[Asked]") -> list[_Group]:
    """The rarest come first."""
    groups: dict[object, _Group] = {}
    for asked in answered:
        stacks = [("child" if asked.who["is_child"] else "rank", asked.frames)]
        for kind, frames in stacks + [("thread", frames) for frames in asked.threads]:
            group = _Group(asked.who["role"], kind, tuple(frames), [])
            groups.setdefault((group.role, kind, group.frames), group).processes.append(asked)
    return sorted(groups.values(), key=lambda group: (list(_KINDS).index(group.kind), len(group.ranks), group.ranks))


def _as_json(groups: list[_Group], unreached: list[Rank]) -> bytes:
    objects = [
        {
            "role": group.role,
            "ranks": group.ranks,
            "stack": "\n".join(map(str, group.frames)),
            "kind": group.kind,
            "pids": sorted({asked.process.pid for asked in group.processes}),
        }
        for group in groups
    ]
    return orjson.dumps({"groups": objects, "unreached": numbers_of(unreached)}, option=orjson.OPT_APPEND_NEWLINE)


def _render(group: _Group) -> str:
    role = "" if group.role == "default" else f"{group.role} "
    count = f" ({len(group.processes)} of them)" if len(group.processes) > max(len(group.ranks), 1) else ""
    lines = [output.as_text(f"{_KINDS[group.kind]}{role}{named(group.ranks) or 'a process of no rank'}{count}:")]
    for is_users, run in itertools.groupby(group.frames, key=lambda frame: frame.is_users):
        texts = [output.as_text(f"  {'>' if is_users else ' '} {frame}") for frame in run]
        if not is_users and len(texts) > _LIBRARY_FRAMES + 1:
            texts[1 : 1 - _LIBRARY_FRAMES] = [f"    ... {len(texts) - _LIBRARY_FRAMES} more frames in libraries"]
        lines += [f"\x1b[1m{text}\x1b[0m" for text in texts] if is_users and output.wants_colour() else texts
    return "\n".join(lines)


def _reasons(unreached: list[Rank]) -> list[str]:
    by_reason: dict[str, list[Rank]] = {}
    for rank in unreached:
        if rank.state.end or rank.state.is_alive is False:
            reason = "no longer running; `rankfilter why` says how the job ended"
        elif not rank.state.start:
            reason = "no rank file is here; only a job that writes them can be asked"
        elif rank.state.origin.node != host_name():
            reason = "on another node ({nodes}); run this there, as by `srun --overlap` or `kubectl exec`"
        else:
            reason = "no answer; it takes the job's own user and container, and a rank file with stacks switched on"
        by_reason.setdefault(reason, []).append(rank)
    return [
        f"{output.shortened(named(numbers_of(ranks)), 100)}: "
        + reason.format(nodes=output.shortened(", ".join(sorted({str(r.state.origin.node) for r in ranks})), 80))
        for reason, ranks in by_reason.items()
    ]
