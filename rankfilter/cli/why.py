"""Say why the job failed, which rank broke it, and what to do next.

PATH may also be a dump of torch's flight recorder. The exit status is 1 if the latest launch failed or was stopped.

examples:
  rankfilter why logs/ slurm-1234.out
  kubectl logs --prefix --tail=-1 -l job-name=train | rankfilter why -
"""

import argparse
import os
import sys
import textwrap
import time
from typing import Any

import orjson

from rankfilter.cli import output
from rankfilter.cli.wording.advice import advice_of
from rankfilter.cli.wording.evidence import line_of, quotation_of
from rankfilter.cli.wording.standing import ASK_FOR_STACKS, note_line, place_of, sentences_of
from rankfilter.cli.wording.summary import summary_of
from rankfilter.identity.ranks import as_ranges
from rankfilter.read.launches.launches import Launches
from rankfilter.read.merge.numbers import masked
from rankfilter.read.status.standing import standing_of
from rankfilter.read.why.gather import jobs_of
from rankfilter.read.why.job import Job, Rank
from rankfilter.read.why.notes import JobNote, notes_of
from rankfilter.read.why.rules import judge
from rankfilter.read.why.verdict import Reason, Verdict, numbers_of

_WIDTH, _TRACE_LINES, _NODES, _PLACES, _PROOFS_SHOWN, _PROOFS, _NOTES = 160, 8, 4, 5, 3, 10, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    reports, has_failed = [], False
    with output.reading(args, passes=1, bar=True) as (sources, note):
        for job in jobs_of(Launches(sources, note), sources, note):
            verdict = judge(job, time.time())
            reports.append(report_of(job, verdict))
            has_failed = verdict.failed
    if args.json:
        sys.stdout.buffer.write(orjson.dumps({"launches": reports}, option=orjson.OPT_APPEND_NEWLINE))
    else:
        print("\n\n".join(_render(report, len(reports)) for report in reports))
    return int(has_failed)


def report_of(job: Job, verdict: Verdict) -> dict[str, Any]:
    first, error = next(iter(verdict.culprits), None), verdict.error
    stack = first.state.stack.text if first and first.state.stack else None
    is_secondary = error and error.is_secondary  # Then the culprit's stack says more than the victim's traceback.
    action, advice = advice_of(job, verdict)
    proofs = [proof for finding in verdict.findings for proof in finding.proof]
    proofs += [error.proof] if error else []
    blamed = [
        *({"role": r.state.origin.role or "default", "rank": r.number, "node": r.host} for r in verdict.culprits),
        *({"role": None, "rank": None, "node": node} for node in verdict.failed_nodes),
    ]
    notes = notes_of(job)
    shows_places = verdict.verdict in ("unknown", "stalled") or any(rank.answered_frames for rank in job.ranks)
    report = {
        "launch": job.launch.number,
        "started": job.launch.start or None,
        "verdict": verdict.verdict,
        "summary": summary_of(job, verdict),
        "cause": verdict.cause and verdict.cause.value,
        "action": action,
        "advice": advice,
        "culprits": numbers_of(verdict.culprits),
        "blamed": blamed,
        "victims": numbers_of(verdict.victims),
        "error": error and error.text,
        "world_size": job.size,
        "traceback": (stack if is_secondary and first else (error and error.trace) or stack) or None,
        "last_lines": [_last_line(r.time, r.level, r.message) for r in first.state.lines] if first else [],
        "nodes": _nodes(verdict.culprits),
        "silent": _nodes(verdict.silent),
        "places": _places(job) if shows_places else [],
        "evidence": list(map(line_of, verdict.findings)),
        "proof": [{**p._asdict(), "file": _printable(p.file)} for p in list(dict.fromkeys(proofs))[:_PROOFS]],
        "notes": list(map(note_object, notes)),
        "behind": [],
    }
    return report | (_while_running(job) if verdict.findings[0].reason in (Reason.RUNNING, Reason.NO_END_YET) else {})


def _while_running(job: Job) -> dict[str, Any]:
    """What `status` would say, if that is more than that the job runs."""
    standing = standing_of(job, time.time())
    if not (standing.is_alarming or standing.waiting):
        return {}
    said = sentences_of(standing)
    has_stacks = any(rank.answered_frames for rank in job.ranks)
    advice = "Look at where the odd ranks are. " + (
        "The others may only wait for them." if has_stacks else ASK_FOR_STACKS
    )
    if standing.has_stopped and not has_stacks and not any(rank.state.is_alive for rank in job.ranks):
        advice = "The job may hang, or all its ranks were killed at once. The scheduler knows which. " + ASK_FOR_STACKS
    found = {"summary": " ".join(said), "behind": numbers_of(standing.behind), "silent": _nodes(list(standing.silent))}
    return found | ({"advice": advice} if standing.is_alarming else {})


def note_object(note: JobNote) -> dict[str, Any]:
    values = {"kind": note.kind, "ranks": numbers_of(note.ranks), "step": note.step, "message": note.message}
    return values | {"field": note.field, "role": note.ranks[0].role, "summary": note_line(note)}


def _printable(name: str) -> str:
    """A file's name may have bytes that aren't UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def _last_line(timestamp: str, level: str, message: str) -> str:
    return " ".join(filter(None, [timestamp[11:23], level, message]))


def _nodes(ranks: list[Rank]) -> list[dict[str, Any]]:
    by_node: dict[str | None, list[Rank]] = {}
    for rank in ranks:
        by_node.setdefault(rank.state.origin.node, []).append(rank)
    return [{"node": node, "ranks": numbers_of(there)} for node, there in by_node.items()]


def _places(job: Job) -> list[dict[str, Any]]:
    """Where each rank was: its frame if there is one, and else its last line. The rarest places come first."""
    places: dict[object, dict[str, Any]] = {}
    for rank in job.ranks or job.others:
        frame = place_of(rank)
        line = next(reversed(rank.state.progress or rank.state.lines), None)
        if frame:
            text = frame
        elif line:
            text = line.message.partition("\n")[0][:1000]
        else:
            continue
        key = (text if frame else masked(text), rank.step)
        places.setdefault(key, {"ranks": [], "step": rank.step, "place": text})["ranks"] += numbers_of([rank])
    return sorted(places.values(), key=lambda place: len(place["ranks"]))


def _where(nodes: list[dict[str, Any]]) -> list[str]:
    parts = [
        (as_ranges(node["ranks"]) or "a process") + (f" on {node['node']}" if node["node"] else "")
        for node in nodes[:_NODES]
    ]
    if rest := [rank for node in nodes[_NODES:] for rank in node["ranks"]]:
        parts.append(f"{as_ranges(rest)} on {len(nodes) - _NODES} more nodes")
    return ["; ".join(parts)] if parts else []


def about(report: dict[str, Any], count: int) -> str:
    size, started = report["world_size"], report["started"]
    parts = [
        f"launch {report['launch']} of {count}" if count > 1 else None,
        size and f"{size} rank{'s' if size > 1 else ''}",
        started and f"started {started[:19].replace('T', ' ')} UTC",
    ]
    return ", ".join(filter(None, parts))


def sections(report: dict[str, Any]) -> dict[str, list[str]]:
    """The lines under each heading, few and short enough for one screen."""
    trace = [line for line in (report["traceback"] or "").splitlines() if line.strip(" ^~")]
    newest_first = "most recent call first" in (report["traceback"] or "")
    error = (report["error"] or "").splitlines()
    places = [f"{as_ranges(own['ranks']) or '?'}: {own['place']}" for own in report["places"]]
    roles = {own["role"] for own in report["blamed"]} - {None, "default"}
    role = f"{roles.pop()} " if len(roles) == 1 else ""
    action = f" (action: {report['action']})" if report["action"] else ""
    texts = {
        "what to do": textwrap.wrap(report["advice"] or "", 100),
        "cause": [report["cause"] + action] if report["cause"] else [],
        "culprits": [role + where for where in _where(report["nodes"])],
        "error": error if len(error) <= 3 else [*error[:2], error[-1]],
        "where": trace[:_TRACE_LINES] if newest_first else trace[-_TRACE_LINES:],
        "last lines": [line.partition("\n")[0] for line in report["last_lines"][-3:]],
        "victims": [as_ranges(report["victims"])] if report["victims"] else [],
        "silent": _where(report["silent"]) if report["silent"] != report["nodes"] else [],
        "ranks were": places if len(places) <= _PLACES else [*places[: _PLACES - 1], "and elsewhere; see --json"],
        "notes": [note["summary"] for note in report["notes"][:_NOTES]],
        "evidence": [line.partition("\n")[0] for line in report["evidence"]],
    }
    shown = {name: [output.shortened(output.as_text(line), _WIDTH) for line in lines] for name, lines in texts.items()}
    # A file's name stays whole, so that the file can be opened.
    proofs = [f"{own['file']}:{own['line']}: {quotation_of(own['text'])}" for own in report["proof"][:_PROOFS_SHOWN]]
    return shown | {"proof": list(map(output.as_text, proofs))}


def _render(report: dict[str, Any], count: int) -> str:
    summary, (advice, *rest) = output.as_text(report["summary"]), sections(report).items()
    if output.wants_colour():
        from rich.style import Style

        colour = {"ok": "green", "unknown": "yellow", "stopped": "yellow"}.get(report["verdict"], "red")
        summary = Style(bold=True, color=colour).render(summary)
    details = about(report, count)
    lines = [summary]
    for name, texts in (advice, ("verdict", [report["verdict"] + (f" ({details})" if details else "")]), *rest):
        lines += [f"  {'' if number else name:<12}{text}" for number, text in enumerate(texts)]
    return "\n".join(lines)
