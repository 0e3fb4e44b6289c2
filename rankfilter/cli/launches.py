"""List the launches, each with its verdict, and add up what the failures have cost.

examples:
  rankfilter launches logs/
  rankfilter launches --json /scratch/*/logs
"""

import argparse
from typing import Any

from rankfilter.cli import output
from rankfilter.cli.loading import Launch, Logs
from rankfilter.cli.table import aligned
from rankfilter.cli.wording.standing import duration
from rankfilter.read.record import timestamp
from rankfilter.read.why.losses import Totals, totals_of

_MOST_NODES = 10
_WIDTH = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "all")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    with output.reading(args, passes=1) as (sources, note):
        chosen = Logs(args.paths, sources, note).chosen(args.launch or "all")
        rows, totals = list(map(row_of, chosen)), totals_of([launch.outcome for launch in chosen])
    if args.json:
        found = {"launches": rows, "totals": totals._asdict()}
        output.print_json(found)
    else:
        print("\n".join([*aligned(cells_of(rows)), "", *map(output.as_text, _sums(totals))]))
    return 0


def row_of(launch: Launch) -> dict[str, Any]:
    answer, outcome = launch.answer(*launch.judged()), launch.outcome
    return {
        "launch": launch.number,
        "run_id": outcome.run_id,
        "started": answer["started"],
        "ended": timestamp(outcome.ended) if outcome.ended and not launch.is_running else None,
        "duration_s": round(max(0.0, outcome.ended - outcome.started), 3) if outcome.started else None,
        "world_size": answer["world_size"],
        "first_step": outcome.first and outcome.first.number,
        "last_step": outcome.last and outcome.last.number,
        **{key: answer[key] for key in ("verdict", "cause", "action", "summary")},
        "folder": output.printable(outcome.place.rstrip("/") or "."),
    }


def cells_of(rows: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """The headings, and then each launch's cells. A column is left out if it says nothing."""
    columns = {
        "launch": [str(row["launch"]) for row in rows],
        "folder": [row["folder"] for row in rows] if len({row["folder"] for row in rows}) > 1 else [],
        "run id": [output.shortened(row["run_id"] or "", 40) for row in rows],
        "started (UTC)": [(row["started"] or "")[:19].replace("T", " ") for row in rows],
        "took": ["" if row["duration_s"] is None else duration(row["duration_s"]) for row in rows],
        "ranks": [str(row["world_size"] or "") for row in rows],
        "steps": ["" if row["last_step"] is None else f"{row['first_step']}-{row['last_step']}" for row in rows],
        "verdict": [row["verdict"] for row in rows],
        "": [output.shortened(row["summary"].partition("\n")[0], _WIDTH) for row in rows],
    }
    kept = [[heading, *cells] for heading, cells in columns.items() if any(cells)]
    return list(zip(*kept, strict=True))


def _sums(totals: Totals) -> list[str]:
    """The lines below the table. Logs without times show no durations."""
    lines = [f"Running: {duration(totals.running_s)}."] if totals.running_s else []
    if not totals.by_cause:
        return [*lines, "These logs show no failure."]
    if totals.running_s:
        lines.append(f"Lost to failures and restarts: {duration(totals.lost_s)}.")
    lines.append(f"Steps done twice: {totals.steps_redone:,}.")
    lines.append(f"Failures: {', '.join(f'{count} {cause}' for cause, count in totals.by_cause.items())}.")
    if nodes := [f"{node} ({count} times)" for node, count in totals.nodes.items()]:
        more = f", and {len(nodes) - _MOST_NODES} more" if len(nodes) > _MOST_NODES else ""
        lines.append(f"Nodes that keep failing: {', '.join(nodes[:_MOST_NODES])}{more}.")
    return lines
