"""Check a job's events: replicas that drift apart, stale engines, and steps that failed or were done twice.

The exit status is 1 if there is a finding, or if there are no events at all.

examples:
  rankfilter check logs/
"""

import argparse
import os

from rankfilter.cli import output
from rankfilter.events.analyzer import check_offline
from rankfilter.events.rules import Finding
from rankfilter.identity.ranks import named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "all")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every finding")


def main(args: argparse.Namespace) -> int:
    for path in args.paths:
        if path != "-" and not os.path.exists(path):
            raise ValueError(f"{path}: cannot read it: No such file or directory")
    with output.notes(args) as note:
        findings = check_offline(args.paths, note, args.launch)
    if args.json:
        output.print_json({"findings": findings})
    else:
        print("\n".join(map(output.as_text, lines(findings))) or "no findings")
    return int(bool(findings))


def lines(findings: list[Finding]) -> list[str]:
    """Drift lasts, so a finding that recurs is one line."""
    steps: dict[tuple[str, str, str], list[int | None]] = {}
    for finding in findings:
        steps.setdefault((finding.rule, named(finding.ranks), finding.message), []).append(finding.step)
    result = []
    for (rule, ranks, message), (first, *later) in steps.items():
        step = "" if first is None else f"step {first}"
        where = ", ".join(filter(None, [step, ranks, rule]))
        repeats = f" ({len(later) + 1} times, up to step {later[-1]})" if later else ""
        result.append(f"{where}: {message}{repeats}")
    return result
