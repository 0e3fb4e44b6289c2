"""Takes the wrappers and prefixes off a file's lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rankfilter.read.input.long_lines import MAX_LINE_BYTES
from rankfilter.read.parse.glued import split_glued
from rankfilter.read.parse.json_lines import TooDeep, parse_object
from rankfilter.read.parse.prefixes import Labels, peel, split_mpi_labels
from rankfilter.schema import RAY_TAG
from rankfilter.signs.colours import without_colours

_WRAPPER_STARTS = ('{"log"', '{"labels"', '{"line"', '{"stream"')  # Docker's json-file, and logcli.
_RAY_REPEATS = re.compile(r"(?<=\}) ?\[repeated \d+x across cluster\](?: \(Ray deduplicates .*)?$")
# If a pod's log ends in the middle of a line, as with a bar, kubectl goes on there with the next pod's.
_NEXT_POD = re.compile(rb"(?<=[^\"'])(?=\[pod/[\w.-]+/[\w.-]+\] )")
_RAY_TAG = re.compile(rf', "{RAY_TAG}":"\w+"(?=\}}$)| {RAY_TAG}=\w+$')


class Line(NamedTuple):
    text: str
    labels: Labels
    is_drawn_over: bool = False  # It is a bar's state, and other text came after it in the same line.


class Lines:
    """Takes one file's raw lines in order. One may give several lines, or none while it is only a piece."""

    def __init__(self, disabled: frozenset[str], *, mpi_adds_a_space: bool = False, losses: int = 0) -> None:
        """`losses` is how many more of the bars' states in one line are given out, if they show a loss."""
        self._disabled, self._mpi_adds_a_space, self._losses = disabled, mpi_adds_a_space, losses
        self._pieces: dict[str, list[str]] = {}

    def read(self, raw: bytes) -> list[Line]:
        if raw.startswith(b"[pod/") and raw.find(b"[pod/", 1) > 0 and len(parts := _NEXT_POD.split(raw)) > 1:
            return [line for part in parts for line in self.read(part)]
        whole = without_colours(raw.decode(errors="replace").strip("\0\ufeff").rstrip("\r"))
        if RAY_TAG in whole or "across cluster]" in whole:
            whole = _without_rays_additions(whole)
        text, labels = peel(whole, self._disabled)
        if labels.part or whole.startswith(_WRAPPER_STARTS):
            inside, outer = self._unwrapped(whole, text, labels)
            lines = [] if inside is None else without_colours(inside).split("\n")
            return [line for inner in lines for line in self._split(inner, outer)]
        if "\r" in text or "%|" in text or "[" in text or (self._mpi_adds_a_space and "open mpi" in labels.rows):
            return list(self._split(whole, Labels()))
        return [Line(text, labels)]

    def finish(self) -> list[Line]:
        """The pieces whose last one never came."""
        texts, self._pieces = ["".join(pieces) for pieces in self._pieces.values()], {}
        return [line for text in texts for line in self.read(text.encode(errors="replace"))]

    def _split(self, whole: str, outer: Labels) -> Iterator[Line]:
        for part in split_mpi_labels(whole):
            text, labels = peel(part, self._disabled)
            labels = outer.with_inner(labels)
            if self._mpi_adds_a_space and "open mpi" in labels.rows:
                text, inner = peel(text.removeprefix(" "), self._disabled)
                labels = labels.with_inner(inner)
            if "\r" in text or "%|" in text or "[rank" in text:
                drawn_over, pieces = split_glued(text, self._losses)
                yield from (Line(state, labels, is_drawn_over=True) for state in drawn_over)
                for piece in pieces:  # Another rank's line may follow a bar, with prefixes of its own.
                    rest, inner = peel(piece, self._disabled | {"pdsh"})
                    yield Line(rest, labels.with_inner(inner))
            else:
                yield Line(text, labels)

    def _unwrapped(self, whole: str, text: str, labels: Labels) -> tuple[str | None, Labels]:
        """The line inside Docker's, logcli's or CRI's wrapper; None while it is only a piece."""
        if labels.part:
            is_last = labels.part == "F"
            time, stream, place = labels.time, labels.stream, labels.place
        elif data := _wrapper(whole):
            text = data.get("log", data.get("line", ""))
            is_last = "line" in data or text.endswith("\n")  # Only Docker cuts a line into pieces.
            text = text.removesuffix("\n").removesuffix("\r")
            time, stream = str(data.get("time") or data.get("timestamp")), data.get("stream")
            loki_labels = data.get("labels")
            place = str(loki_labels["pod"]) if isinstance(loki_labels, dict) and "pod" in loki_labels else None
        else:
            return whole, Labels()
        pieces = self._pieces.setdefault(f"{stream} {place}", [])
        pieces.append(text)
        if not is_last and len(pieces) * len(pieces[0]) < MAX_LINE_BYTES:
            return None, Labels()
        return "".join(self._pieces.pop(f"{stream} {place}")), Labels(("wrapper",), place=place, time=time)


def _without_rays_additions(line: str) -> str:
    """Without our tag, and for JSON without Ray's count of repeats, which would spoil it."""
    line = _RAY_REPEATS.sub("", line) if '{"' in line else line
    return _RAY_TAG.sub("", line)


def _wrapper(line: str) -> dict[str, str] | None:
    try:
        data = parse_object(line)
    except TooDeep:
        return None
    return data if data and isinstance(data.get("log", data.get("line")), str) else None
