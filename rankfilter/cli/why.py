"""Say why the job failed, which rank broke it, and what to do next.

PATH may also be a dump of torch's flight recorder. The exit status is 1 if the latest launch failed or was stopped, or
if a launch hangs.

examples:
  rankfilter why logs/ slurm-1234.out
  kubectl logs --prefix --tail=-1 -l job-name=train | rankfilter why -
"""

import argparse
import sys
import textwrap
from typing import Any

from rankfilter.cli import output
from rankfilter.cli.loading import Launch, Logs
from rankfilter.cli.markdown import page_of
from rankfilter.cli.where import lines_on_where
from rankfilter.cli.wording.evidence import quotation_of
from rankfilter.identity.ranks import as_ranges
from rankfilter.read.evidence.kinds import headline_of
from rankfilter.signs.secrets import look_at_the_environment

_WIDTH = 160
_MOST_CALLERS = _MOST_PROOFS = _MOST_NOTES = 3
_MOST_NODES = 4
_MOST_PLACES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_paths(parser)
    output.add_launch(parser, "all")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--action", action="store_true", help="print only the last launch's action and its blamed nodes")
    form.add_argument("--markdown", action="store_true", help="print the last launch as a page for a ticket or a chat")


def main(args: argparse.Namespace) -> int:
    with output.reading(args, passes=1) as (sources, note):
        logs = Logs(args.paths, sources, note)
        chosen = logs.chosen(args.launch or "all")
        if args.action or args.markdown:
            chosen = chosen[-1:]
        answers = [] if args.markdown else [launch.verdict for launch in chosen]
        page = _page(chosen[0], logs.count) if args.markdown else None
    if page:
        sys.stdout.buffer.write(page.encode())
    elif args.json:
        output.print_json({"launches": answers})
    elif args.action:
        print(_action_and_nodes(answers[0]))
    else:
        print("\n\n".join(_render(answer, logs.count) for answer in answers))
    one_hangs = any(launch.outcome.has_failed and launch.is_running for launch in chosen)
    return 1 if chosen[-1].outcome.has_failed or one_hangs else 0


def _action_and_nodes(answer: dict[str, Any]) -> str:
    nodes = dict.fromkeys(_short_name(blamed["node"]) for blamed in answer["blamed"] if blamed["node"])
    return output.as_text(f"{answer['action'] or 'none'} {','.join(nodes)}".strip())


def _short_name(node: str) -> str:
    """A host's name without its domain. An IP address stays whole."""
    is_an_address = node.replace(".", "").isdecimal()
    return node if is_an_address else node.partition(".")[0]


def _page(launch: Launch, launch_count: int) -> str:
    look_at_the_environment()  # Before any text is shortened.
    job, verdict = launch.judged()
    answer = launch.answer(job, verdict)
    return page_of(job, verdict, answer, _heading_with_details(answer, launch_count))


def _on_nodes(nodes: list[dict[str, Any]]) -> list[str]:
    parts = [
        (as_ranges(node["ranks"]) or "a process") + (f" on {node['node']}" if node["node"] else "")
        for node in nodes[:_MOST_NODES]
    ]
    if rest := [rank for node in nodes[_MOST_NODES:] for rank in node["ranks"]]:
        more = len(nodes) - _MOST_NODES
        parts.append(f"{as_ranges(rest)} on {more} more {'node' if more == 1 else 'nodes'}")
    return ["; ".join(parts)] if parts else []


def _error(text: str) -> list[str]:
    """At most three lines of an error. If it quotes another process's traceback, the exception in there is one."""
    lines, headline = text.splitlines(), headline_of(text)
    if lines and headline != lines[0]:
        return [lines[0], headline]
    return lines if len(lines) <= 3 else [*lines[:2], lines[-1]]


def heading_of(answer: dict[str, Any]) -> str:
    """The verdict, which says only how the processes ended, and what must not be overlooked beside it."""
    loss = answer["bad_loss"]
    if loss is None:
        return str(answer["verdict"])
    return f"{answer['verdict']}, {'but' if answer['verdict'] == 'ok' else 'and'} the loss is {loss['value']}"


def colour_of(answer: dict[str, Any]) -> str:
    if answer["bad_loss"]:
        return "red"
    return {"ok": "green", "unknown": "yellow", "stopped": "yellow"}.get(answer["verdict"], "red")


def about(answer: dict[str, Any], launch_count: int) -> str:
    """As in `launch 2 of 3, 4 ranks, started 2026-01-05 09:30:00 UTC`."""
    parts = []
    if launch_count > 1:
        parts.append(f"launch {answer['launch']} of {launch_count}")
    if size := answer["world_size"]:
        parts.append(f"{size} rank{'s' if size > 1 else ''}")
    if started := answer["started"]:
        parts.append(f"started {started[:19].replace('T', ' ')} UTC")
    return ", ".join(parts)


def _heading_with_details(answer: dict[str, Any], launch_count: int) -> str:
    details = about(answer, launch_count)
    return heading_of(answer) + (f" ({details})" if details else "")


def sections(answer: dict[str, Any]) -> dict[str, list[str]]:
    """The lines under each heading, few and short enough for one screen."""
    places = [f"{as_ranges(own['ranks']) or '?'}: {own['place']}" for own in answer["places"]]
    if len(places) > _MOST_PLACES:
        places = [*places[: _MOST_PLACES - 1], "and elsewhere; see --json"]
    roles = {own["role"] for own in answer["blamed"]} - {None, "default"}
    role = f"{roles.pop()} " if len(roles) == 1 else ""
    action = f" (action: {answer['action']})" if answer["action"] else ""
    texts = {
        "what to do": textwrap.wrap(answer["advice"] or "", 100),
        "cause": [answer["cause"] + action] if answer["cause"] else [],
        "culprits": [role + ranks for ranks in _on_nodes(answer["nodes"])],
        "error": _error(answer["error"] or ""),
        "where": lines_on_where(answer["traceback"] or "", answer["error"] or "", _MOST_CALLERS),
        "last lines": [line.partition("\n")[0] for line in answer["last_lines"][-3:]],
        "victims": [as_ranges(answer["victims"])] if answer["victims"] else [],
        "silent": _on_nodes(answer["silent"]) if answer["silent"] != answer["nodes"] else [],
        "ranks were": places,
        "notes": [note["summary"] for note in answer["notes"][:_MOST_NOTES]],
    }
    shown = {name: [output.shortened(output.as_text(line), _WIDTH) for line in lines] for name, lines in texts.items()}
    evidence = [line for sentence in answer["evidence"] for line in _on_a_few_lines(sentence)]
    # A file's name stays whole, so that the file can be opened.
    proofs = [f"{own['file']}:{own['line']}: {quotation_of(own['text'])}" for own in answer["proof"][:_MOST_PROOFS]]
    return shown | {"evidence": evidence, "proof": list(map(output.as_text, proofs))}


def _on_a_few_lines(sentence: str) -> list[str]:
    """A sentence of evidence has its counts in the middle, so it is wrapped before any of it is left out."""
    text = output.shortened(output.as_text(sentence.partition("\n")[0]), 2 * _WIDTH)
    return textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _render(answer: dict[str, Any], launch_count: int) -> str:
    summary = output.as_text(answer["summary"])
    if output.wants_colour():
        from rich.style import Style

        summary = Style(bold=True, color=colour_of(answer)).render(summary)
    lines = [summary]
    advice, *rest = sections(answer).items()
    for name, texts in (advice, ("verdict", [_heading_with_details(answer, launch_count)]), *rest):
        lines += [f"  {'' if number else name:<12}{text}" for number, text in enumerate(texts)]
    return "\n".join(lines)
