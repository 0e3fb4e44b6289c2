"""Takes the wrappers and prefixes off a file's lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rankfilter.read.input.files import MAX_LINE_BYTES
from rankfilter.read.parse.json_lines import TooDeep, parse_object
from rankfilter.read.parse.prefixes import Labels, peel, split_glued, split_mpi_labels, without_colours
from rankfilter.schema import RAY_TAG

WRAPPER_STARTS = ('{"log"', '{"labels"', '{"line"', '{"stream"')  # Docker's json-file, and logcli.
_RAY_REPEATS = re.compile(r"(?<=\}) ?\[repeated \d+x across cluster\](?: \(Ray deduplicates .*)?$")
_RAY_TAG = re.compile(rf', "{RAY_TAG}":"\w+"(?=\}}$)| {RAY_TAG}=\w+$')


class Line(NamedTuple):
    text: str
    labels: Labels


class Lines:
    """Takes one file's raw lines in order. One may give several lines, or none while it is only a piece."""

    def __init__(self, disabled: frozenset[str], mpi_adds_a_space: bool = False) -> None:
        self._disabled, self._mpi_adds_a_space = disabled, mpi_adds_a_space
        self._pieces: dict[str, list[str]] = {}

    def read(self, raw: bytes) -> list[Line]:
        whole = without_colours(raw.decode(errors="replace").strip("\0\ufeff").rstrip("\r"))
        if RAY_TAG in whole or "across cluster]" in whole:
            whole = _without_rays_additions(whole)
        text, labels = peel(whole, self._disabled)
        if labels.part or whole.startswith(WRAPPER_STARTS):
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
                for piece in split_glued(text):  # Another rank's line may follow a bar, with prefixes of its own.
                    rest, inner = peel(piece, self._disabled | {"pdsh"})
                    yield Line(rest, labels.with_inner(inner))
            else:
                yield Line(text, labels)

    def _unwrapped(self, whole: str, text: str, labels: Labels) -> tuple[str | None, Labels]:
        """The line inside Docker's, logcli's or CRI's wrapper; None while it is only a piece."""
        if labels.part:
            is_last, time, place, stream = labels.part == "F", labels.time, labels.place, f"{labels.stream}"
        elif data := _wrapper(whole):
            text, names = data.get("log", data.get("line", "")), data.get("labels")
            is_last, time = "line" in data or text.endswith("\n"), str(data.get("time") or data.get("timestamp"))
            text, stream = text.removesuffix("\n").removesuffix("\r"), str(data.get("stream"))
            place = str(names["pod"]) if isinstance(names, dict) and "pod" in names else None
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
