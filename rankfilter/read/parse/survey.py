"""Looks through a file before it is read, to learn what its prefixes mean and so who wrote each line."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankfilter.read.input.files import Source, ignore
from rankfilter.read.parse import skim
from rankfilter.read.parse.lines import Line, Lines
from rankfilter.read.parse.prefixes import AMBIGUOUS, Labels
from rankfilter.read.parse.reruns import Reruns
from rankfilter.read.record import Origin, TextLaunch

SEVERAL = -1  # In place of a first rank, where several nodes write without a label.

_SAMPLE_LINES = 3_000
_PACKED = r"(?:\.(?:gz|xz|bz2))?"
_LOG_DIR = re.compile(rf"(.*attempt_\d+)/(\d{{1,4}})/std(?:out|err)\.log{_PACKED}$")
_RANK_IN_NAME = re.compile(r"rank[-_.]?(\d{1,9})(?!\d)", re.IGNORECASE)
_AGENT = re.compile(r"torch/distributed/(?:run|elastic|launcher)|torch\.distributed\.(?:run|elastic)|\[launch\.py:")
_RANK_AND_LOCAL = re.compile(r"rank +: (\d{1,9}) \(local_rank: (\d{1,9})\)")
_MAY_TELL_OF_NODES = (
    b"]:",
    b"local_rank: ",
    b"torch/distributed",
    b"torch.distributed",
    b"[launch.py:",
    b"OMP_NUM_THREADS",
)


class _Text(NamedTuple):
    """A block's lines of text."""

    numbers: list[int]
    lines: list[bytes]


class _Sampled(NamedTuple):
    number: int
    text: str
    labels: Labels


class Survey:
    """Use `survey_of`, which makes one for each file."""

    def __init__(self, source: Source) -> None:
        name = source.name.replace(os.sep, "/")
        # stdout and stderr, and the ranks' folders of one attempt, are one family.
        self._family = re.sub(rf"(\.(out|err|log|txt))*{_PACKED}$|[-_.]?std(out|err)", "", name)
        self._family = re.sub(r"\.[oe](\d+)$", r".\1", self._family)  # As PBS names them.
        self._named = Labels()
        if match := _LOG_DIR.match(name):
            self._family, self._named = match[1], Labels(("name",), local=match[2])
        elif match := _RANK_IN_NAME.search(os.path.basename(name)):
            self._named = Labels(("name",), rank=match[1])

        blocks = _text_of(source)
        passed: list[_Text] = []
        sample = list(itertools.islice(_sample(blocks, passed), _SAMPLE_LINES))
        self.disabled = frozenset(row for row in AMBIGUOUS if not _are_labels(row, sample))
        mpi = [line.text for line in sample if "open mpi" in line.labels.rows]
        self.mpi_adds_a_space = bool(mpi) and all(text[:1] in (" ", "") for text in mpi)  # Version 5 does.

        # By node, the rank of local rank 0.
        self.first_ranks: dict[str, int] = source.learnt.setdefault(("first ranks", self._family), {})
        self.ranks_per_node = 1
        self._nodes: set[str] = set()
        self._tasks_are_nodes = False
        lines = Lines(self.disabled, self.mpi_adds_a_space)
        self.reruns = Reruns()
        for numbers, raws in itertools.chain(passed, blocks):
            if any(map(b"\n".join(raws).__contains__, _MAY_TELL_OF_NODES)):
                for place in sorted(skim.in_text(raws, self.disabled, is_first=True, is_last=False)):
                    for line in lines.read(raws[place]):
                        self._learn(line, numbers[place])
        self.origin = functools.lru_cache(maxsize=1 << 16)(self._origin)

    @property
    def findings(self) -> object:
        """Equal for two surveys by which lines would be read alike."""
        has_several_nodes = len(self._nodes) > 1
        return self.disabled, self.mpi_adds_a_space, self._tasks_are_nodes, self.first_ranks, has_several_nodes

    def _learn(self, line: Line, number: int) -> None:
        labels = self._named.with_inner(line.labels)
        node = node_of(labels)
        if labels.local:
            self._nodes.add(node)
            self.ranks_per_node = max(self.ranks_per_node, int(labels.local) + 1)
            if labels.rank:
                self._learn_first(node, int(labels.rank) - int(labels.local))
        first = int(match[1]) - int(match[2]) if (match := _RANK_AND_LOCAL.search(line.text)) else None
        if first is not None:
            self._learn_first(node, first)
        if not node:
            self.reruns.take(line.text, number, first)
        if labels.task and (labels.local or labels.rank not in (None, labels.task) or _AGENT.search(line.text)):
            self._tasks_are_nodes = True

    def _learn_first(self, node: str, rank: int) -> None:
        if self.first_ranks.setdefault(node, rank) != rank:
            self.first_ranks[node] = SEVERAL

    def _origin(self, labels: Labels, launch: int) -> Origin:
        labels = self._named.with_inner(labels)
        node, local = node_of(labels), int(labels.local) if labels.local else None
        rank = int(labels.rank) if labels.rank else None
        if rank is None and local is not None:
            first = int(labels.task) * self.ranks_per_node if labels.task else 0 if len(self._nodes) < 2 else SEVERAL
            first = self.first_ranks.get(node, first)
            rank = None if first < 0 else first + local
        elif rank is None and labels.task and not self._tasks_are_nodes:
            rank = int(labels.task)
        where = labels.node or (node if rank is None or not labels.task else None) or None
        role = labels.role if labels.role != "default" else None
        return Origin(rank, local, role=role, node=where, text=TextLaunch(self._family, launch))


def survey_of(source: Source) -> Survey:
    if source not in source.learnt:
        source.learnt[source] = Survey(source)
    survey: Survey = source.learnt[source]
    return survey


def survey_together(sources: Iterable[Source]) -> None:
    """In torchrun's folders, one rank's file may tell the rank of another's. So all are surveyed before any is read."""
    for source in sources:
        if _LOG_DIR.match(source.name.replace(os.sep, "/")):
            survey_of(source)


def node_of(labels: Labels) -> str:
    """What keeps the lines of one node's launcher apart from another's; empty if nothing does."""
    return labels.place or (f"task {labels.task}" if labels.task else "")


def _text_of(source: Source) -> Iterator[_Text]:
    for block in source.blocks(1 << 20, ignore):
        if (text := skim.text_in(block.data)).lines:
            yield _Text(skim.numbers_of(block, text.starts), text.lines)


def _sample(blocks: Iterator[_Text], passed: list[_Text]) -> Iterator[_Sampled]:
    """`passed` gets each block that is taken."""
    lines, blanks = Lines(frozenset()), 0
    for text in blocks:
        passed.append(text)
        for number, raw in zip(text.numbers, text.lines, strict=True):
            found = [line for line in lines.read(raw) if line.text or line.labels.rows not in ((), ("wrapper",))]
            blanks += not found
            yield from (_Sampled(number - blanks, *line) for line in found)


def _are_labels(row: str, sample: list[_Sampled]) -> bool:
    """Whether the lines that look as if they had this prefix do. A batch script's own lines may stand around them."""
    lines = [line for line in sample if row in line.labels.rows]
    if not lines or len(lines) < min(0.2 * len(sample), 50):
        return False
    is_dense = len(lines) >= 0.6 * (lines[-1].number - lines[0].number + 1)
    is_stacked = any(len({*line.labels.rows} - {"wrapper"}) > 1 for line in lines)
    has_a_traceback = any(line.text.startswith("Traceback (most") or _AGENT.search(line.text) for line in lines)
    texts = {line.text for line in lines}
    if row == "pdsh":  # Any word may stand before a colon. But hosts' names have digits, and hosts say the same things.
        said = {(line.labels.place or "", line.text) for line in lines if re.search("[A-Za-z]{3}", line.text)}
        numbered = {(place, text) for place, text in said if re.search(r"\d", place)}
        repeats = len(numbered) - len({text for _, text in numbered})
        return has_a_traceback or (is_dense and (is_stacked or repeats > 0))
    if row == "torchrun's host template":  # A compiler's `file.c:12: text` looks the same.
        return not any(re.search(r"\.(?:py|cu|[ch]|cc|[ch]pp)$", line.labels.node or "") for line in lines[:1]) and (
            is_dense or has_a_traceback
        )
    if not is_dense or (row == "srun" and len({len(line.labels.padded or "") for line in lines}) > 1):
        return False
    numbers = [int((line.labels.task if row == "srun" else line.labels.rank) or 0) for line in lines]
    is_a_list = numbers == sorted(set(numbers)) and len(texts) == len(lines)
    return is_stacked or not is_a_list
