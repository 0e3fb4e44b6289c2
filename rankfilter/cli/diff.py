"""Show what changed between two launches: the set-up, the warnings, and the first step where a number departs.

With one PATH it compares the last two launches there, and with two the last of each.

examples:
  rankfilter diff logs/
  rankfilter diff --launch 3 --launch 7 logs/
  rankfilter diff yesterday/logs today/logs
"""

import argparse
from contextlib import ExitStack
from typing import Any

from rankfilter.cli import output
from rankfilter.cli.loading import Launch, Logs
from rankfilter.read.diff import Side, differences
from rankfilter.read.input.files import opened

_MOST_WARNINGS = 10
_WIDTH = 320


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "the last two; name two, or one to compare with the last", action="append")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every warning")


def main(args: argparse.Namespace) -> int:
    wanted = args.launch or []
    if len(args.paths) > 2 or len(wanted) > 2:
        raise ValueError("it compares two launches; give one or two paths, and --launch at most twice")
    with output.notes(args) as note, ExitStack() as files:
        logs = [Logs([path], files.enter_context(opened([path], note)), note) for path in dict.fromkeys(args.paths)]
        pair = _pair_in(logs[0], wanted) if len(logs) == 1 else _one_of_each(logs, wanted)
        sides, titles = [], []
        for launch, path in zip(pair, (args.paths[0], args.paths[-1]), strict=True):
            job, verdict = launch.judged()
            sides.append(Side(job, launch.each_record()))
            titles.append(f"launch {launch.number} in {path}. {launch.answer(job, verdict)['summary']}")
        found = differences(*sides)
    if args.json:
        output.print_json(found)
    else:
        lines = [f"a: {titles[0]}", f"b: {titles[1]}", *_lines(found, sides)]
        print("\n".join(output.as_text(output.shortened(line, _WIDTH)) for line in lines))
    return 0


def _pair_in(logs: Logs, wanted: list[int | str]) -> list[Launch]:
    if logs.count < 2:
        raise ValueError("these logs have only one launch; give a second path to compare it with")
    pair = [launch for which in wanted or ["last"] for launch in logs.chosen(which)]
    if len(pair) == 1 and pair[0].number == logs.count:  # The last is compared with the one before it.
        pair = logs.chosen("all")[-2:]
    elif len(pair) == 1:
        pair += logs.chosen("last")
    if len(pair) != 2:
        raise ValueError(f"--launch: that is {len(pair)} launches; name two, as in --launch 1 --launch last")
    return pair


def _one_of_each(logs: list[Logs], wanted: list[int | str]) -> list[Launch]:
    """A single --launch counts for both paths."""
    wanted = wanted or ["last"]
    pair = [*logs[0].chosen(wanted[0]), *logs[1].chosen(wanted[-1])]
    if len(pair) != 2:
        raise ValueError(f"--launch: that is {len(pair)} launches; name one for each path")
    return pair


def _lines(found: dict[str, Any], sides: list[Side]) -> list[str]:
    setup = [f"  {own['name']}: {_value(own['a'])} in a, {_value(own['b'])} in b" for own in found["setup"]]
    if not all(side.has_setup for side in sides):
        setup.append("  The logs of one or both don't say what was run.")
    lines = ["", "Set-up:", *(setup or ["  The same."])]
    for name, texts in found["warnings"].items():
        if texts:
            lines += ["", f"Warnings that only {name} has:", *(f"  {text}" for text in texts[:_MOST_WARNINGS])]
        if len(texts) > _MOST_WARNINGS:
            lines.append(f"  and {len(texts) - _MOST_WARNINGS} more; see --json")
    numbers = [f"  {own['field']} at step {own['step']}: {own['a']} in a, {own['b']} in b" for own in found["numbers"]]
    a, b = (side.numbers for side in sides)
    have_common_steps = any(not a[field].keys().isdisjoint(b[field]) for field in a.keys() & b.keys())
    nothing = "  None departs." if have_common_steps else "  The two have no number at the same step."
    return [*lines, "", "Where each number first departs:", *(numbers or [nothing])]


def _value(value: object) -> str:
    if value is None:
        return "not set"
    return str(value) or "given"
