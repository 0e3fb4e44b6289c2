"""One launch's answer as a page of Markdown, to paste into a ticket or a chat.

All that comes from a log stands in a code block, so it can't become a link, a mention or a heading.
"""

import re
from typing import Any, NamedTuple

from rankfilter.cli import output
from rankfilter.cli.where import lines_on_where
from rankfilter.identity.ranks import as_ranges
from rankfilter.read.why.job import Job
from rankfilter.read.why.setups import setups_of
from rankfilter.read.why.verdict import Verdict
from rankfilter.signs import secrets

_WIDTH = 400  # Characters.
_MOST_LINES = 50  # At each end of a section.
_LEFT_OUT = "[...]"
# A private key's last line may be short and unpadded. This page is made to be posted, so it hides whatever may be one.
_LINE_OF_A_KEY = re.compile(r"^(?=.*\d)(?=.*[A-Z])[A-Za-z0-9+/]{20,}=*$")
_CALLERS = _LAST_LINES = 10


class _Section(NamedTuple):
    title: str
    room: int  # Bytes. All sections and the heading together take less than 8,000.
    lines: list[str]


def page_of(job: Job, verdict: Verdict, answer: dict[str, Any], heading: str) -> str:
    """`heading` must hold no text of a log."""
    setup, _ = setups_of(job.ranks or job.others)
    sections = [
        _Section("Answer", 2200, _answer(answer)),
        _Section("Error", 1200, (answer["error"] or "").splitlines()),
        _Section("Where", 1400, lines_on_where(answer["traceback"] or "", answer["error"] or "", _CALLERS)),
        _Section("Last lines", 1600, _last_lines(job, verdict)),
        _Section("Set-up", 1300, [f"{name}: {_unless_secret(name, value)}" for name, value in setup.items()]),
    ]
    return "\n".join([f"## rankfilter why: {heading}\n", *(_rendered(own) for own in sections if own.lines)])


def _answer(answer: dict[str, Any]) -> list[str]:
    values = {
        "what to do": answer["advice"],
        "cause": answer["cause"],
        "action": answer["action"],
        "culprits": as_ranges(answer["culprits"]),
        "nodes": ", ".join(dict.fromkeys(own["node"] for own in answer["blamed"] if own["node"])),
        "victims": as_ranges(answer["victims"]),
    }
    return [
        answer["summary"],
        *(f"{name}: {value}" for name, value in values.items() if value),
        *(f"evidence: {line}" for line in answer["evidence"]),
        *(f"note: {note['summary']}" for note in answer["notes"]),
        *(f"proof: {proof['file']}:{proof['line']}" for proof in answer["proof"][:3]),
    ]


def _last_lines(job: Job, verdict: Verdict) -> list[str]:
    """Those of the first culprit, or else of the whole launch."""
    records = [line for rank in verdict.culprits[:1] for line in rank.state.lines]
    records = records or [line for writer in job.everyone for line in writer.state.lines]
    records.sort(key=lambda record: (record.time, record.line))
    lines = []
    for record in records[-_LAST_LINES:]:
        rank = "" if record.origin.rank is None else f"[{record.origin.rank}]"
        message = _LINE_OF_A_KEY.sub(secrets.HIDDEN, secrets.scrub(record.message).partition("\n")[0])
        lines.append(" ".join(filter(None, [record.time[11:19], rank, record.level, message])))
    return lines


def _unless_secret(name: str, value: str) -> str:
    return secrets.HIDDEN if secrets.is_secret(name, value) else value


def _rendered(section: _Section) -> str:
    """It keeps the first and the last lines of a section that is too long."""
    scrubbed = secrets.scrub("\n".join(section.lines)).split("\n")
    lines = [_narrowed(output.as_text(line), section.room // 4) for line in scrubbed]
    kept = lines if len(lines) <= 2 * _MOST_LINES else [*lines[:_MOST_LINES], *lines[-_MOST_LINES:]]
    while True:
        middle = (len(kept) + 1) // 2
        text = _block(section.title, lines if kept == lines else [*kept[:middle], _LEFT_OUT, *kept[middle:]])
        if len(text.encode()) <= section.room:
            return text
        kept = kept[: len(kept) // 2] + kept[len(kept) // 2 + 1 :]  # Without its middle line.


def _narrowed(line: str, most_bytes: int) -> str:
    width = _WIDTH
    while len((short := output.shortened(line, width)).encode()) > most_bytes:
        width = width * 3 // 4
    return short


def _block(title: str, lines: list[str]) -> str:
    """The fence is longer than any row of backticks inside it."""
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(row) + 1 for row in re.findall("`+", text))])
    return f"**{title}**\n\n{fence}text\n{text}\n{fence}\n"
