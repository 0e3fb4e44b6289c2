"""Takes a console's line apart where a progress bar has made several run together."""

import re

from rankfilter.read.bars import bar_in
from rankfilter.read.progress import is_training

_BAR = re.compile(r"[^|\[\]]{0,200}?(?:\d+%\|[^|]*\|[^\[\]]*|\| +\| \d+/\? |\d+\w{0,4} )\[[\d:]+(?:<[\d:?]+)?,[^\]]*\]")
_GLUED_RANK = re.compile(r"(?<=[^\s:\"'])(?=\[rank\d{1,9}\]:(?:\[[IWEF]|   | Traceback| [\w.]+(?:Error|Exception)))")
_RICH_BAR = re.compile(r"[^━╸╺]{0,200}[━╸╺]+ +\d+/[\d-]+ +[\d:-]+ • [\d:-]+ +[\d.]+it/s(?: +[\w/]+: [\w.+-]+)* *$")
_FIRST = 4  # Lightning draws its bar three times before it counts.
_NOT_FINITE = re.compile(r"[= ]-?(?:nan|inf)\b")


def split_glued(text: str, losses: int = 0) -> tuple[list[str], list[str]]:
    """Some states that were drawn over, of bars that may count steps; and the lines that ran together.

    The states are the first few, the last two, the first with a value that isn't finite, and up to so many `losses`.
    """
    pieces = [piece for piece in text.split("\r") if piece.strip()]
    states: list[str] = []
    rests = [rest for piece in pieces if (rest := _take_bars(piece, states)).strip()]
    if not rests:  # Nothing was drawn over the last state, so that is the line.
        rests, states = pieces[-1:], states[:-1]
    lines: list[str] = []
    for rest in rests:
        lines += [rest] if '{"' in rest else _GLUED_RANK.split(rest)
    return list(filter(_may_count_steps, _sample_of(states, losses))), lines


def _take_bars(text: str, states: list[str]) -> str:
    """Add the bars at the start of the text to `states`, and return the rest of it."""
    start = 0
    while bar := _BAR.match(text, start) or ("━" in text and _RICH_BAR.match(text, start)):
        states.append(bar[0])
        start = bar.end()
    return text[start:]


def _sample_of(states: list[str], losses: int) -> list[str]:
    if len(states) <= _FIRST:
        return states
    places, text = {*range(_FIRST), len(states) - 2, len(states) - 1}, "\r".join(states)
    if ("nan" in text or "inf" in text) and (match := _NOT_FINITE.search(text)):
        places.add(text.count("\r", 0, match.start()))
    if losses and "oss" in text:
        # A bar is drawn when it has counted, and again when it gets that step's loss.
        last_of_each = list({_count_in(state): place for place, state in enumerate(states)}.values())
        places.update(last_of_each[:: len(last_of_each) // losses + 1])
    return [states[place] for place in sorted(places)]


def _count_in(state: str) -> str:
    """The state's text up to the end of its count."""
    return state[: state.find("/", max(state.find("%|"), state.find("━"), 0))]


def _may_count_steps(state: str) -> bool:
    bar = bar_in(state)
    return bar is not None and is_training(bar, state) is not False
