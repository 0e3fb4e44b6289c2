"""Ordinary output can look as if it had a launcher's label. This tells from a file's first lines whether it has."""

import re
from typing import NamedTuple

from rankfilter.read.parse.prefixes import Labels

AGENT = re.compile(r"torch/distributed/(?:run|elastic|launcher)|torch\.distributed\.(?:run|elastic)|\[launch\.py:")


class Sampled(NamedTuple):
    number: int
    text: str
    labels: Labels


def are_labels(row: str, sample: list[Sampled]) -> bool:
    """Whether the lines that look as if they had this prefix do. A batch script's own lines may stand around them."""
    lines = [line for line in sample if row in line.labels.rows]
    if not lines or len(lines) < min(0.2 * len(sample), 50):
        return False
    is_dense = len(lines) >= 0.6 * (lines[-1].number - lines[0].number + 1)
    if row == "pdsh":
        return _has_a_traceback(lines) or (is_dense and (_is_stacked(lines) or _hosts_say_the_same(lines)))
    if row == "torchrun's host template":  # A compiler's `file.c:12: text` looks the same.
        is_a_file = re.search(r"\.(?:py|cu|[ch]|cc|[ch]pp)$", lines[0].labels.node or "")
        return not is_a_file and (is_dense or _has_a_traceback(lines))
    return is_dense and (_is_stacked(lines) or not _is_a_numbered_list(lines, row))


def _is_stacked(lines: list[Sampled]) -> bool:
    return any(len({*line.labels.rows} - {"wrapper"}) > 1 for line in lines)


def _has_a_traceback(lines: list[Sampled]) -> bool:
    return any(line.text.startswith("Traceback (most") or AGENT.search(line.text) for line in lines)


def _hosts_say_the_same(lines: list[Sampled]) -> bool:
    """Any word may stand before a colon. But hosts' names have digits, and hosts say the same things."""
    said = {(line.labels.place or "", line.text) for line in lines if re.search("[A-Za-z]{3}", line.text)}
    numbered = {(place, text) for place, text in said if re.search(r"\d", place)}
    return len(numbered) > len({text for _, text in numbered})


def _is_a_numbered_list(lines: list[Sampled], row: str) -> bool:
    numbers = [int((line.labels.task if row == "srun" else line.labels.rank) or 0) for line in lines]
    return numbers == sorted(set(numbers)) and len({line.text for line in lines}) == len(lines)
