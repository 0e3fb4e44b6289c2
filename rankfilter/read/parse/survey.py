"""Looks through a file before it is read, to learn what its prefixes mean and so who wrote each line."""

import functools
import os
import re
from collections.abc import Iterable

from rankfilter.read.input.files import Source, ignore
from rankfilter.read.input.kinds import unpacked_name
from rankfilter.read.parse.heads import first_date_in
from rankfilter.read.parse.label_check import AGENT
from rankfilter.read.parse.lines import Line, Lines
from rankfilter.read.parse.picks import picks_of
from rankfilter.read.parse.pods import Pods
from rankfilter.read.parse.prefixes import Labels
from rankfilter.read.parse.reruns import Reruns
from rankfilter.read.parse.sample import sample_of
from rankfilter.read.record import Origin, TextLaunch, parse_time
from rankfilter.signs.node_lines import node_line_in

SEVERAL = -1  # In place of a first rank, where several nodes write without a label.

_LOG_DIR = re.compile(r"(.*attempt_\d+)/(\d{1,4})/std(?:out|err)\.log$")  # A file under torchrun's --log-dir.
_RANK_IN_NAME = re.compile(r"rank[-_.]?(\d{1,9})(?!\d)", re.IGNORECASE)
_RANK_AND_LOCAL = re.compile(r"rank +: (\d{1,9}) \(local_rank: (\d{1,9})\)")


class Survey:
    """Use `survey_of`, which makes one for each file."""

    def __init__(self, source: Source) -> None:
        name = _plain_name(source)
        # stdout and stderr, and the ranks' folders of one attempt, are one family.
        self._family = re.sub(r"(\.(out|err|log|txt))*$|[-_.]?std(out|err)", "", name)
        self._family = re.sub(r"\.[oe](\d+)$", r".\1", self._family)  # As PBS names them.
        self._named = Labels()
        if match := _LOG_DIR.match(name):
            self._family, self._named = match[1], Labels(("name",), local=match[2])
        elif match := _RANK_IN_NAME.search(os.path.basename(name)):
            self._named = Labels(("name",), rank=match[1])

        self.disabled, self.mpi_adds_a_space, self.first_date = sample_of(source)

        # By node, the rank of local rank 0.
        self.first_ranks: dict[str, int] = source.learnt.setdefault(("first ranks", self._family), {})
        self.ranks_per_node = 1
        self._nodes: set[str] = set()
        self._tasks_are_nodes = False
        lines = Lines(self.disabled, mpi_adds_a_space=self.mpi_adds_a_space)
        self.reruns, self._pods = Reruns(), Pods()
        for picked in picks_of(source, errors=False).read(ignore, for_survey=True):
            for raw, number in zip(*picked, strict=True):
                for line in lines.read(raw):
                    self._learn(line, number)
        self.launches_of_pods = self._pods.launches()
        self.origin = functools.lru_cache(maxsize=1 << 16)(self._origin)

    @property
    def findings(self) -> object:
        """Equal for two surveys by which lines would be read alike."""
        has_several_nodes = len(self._nodes) > 1
        return self.disabled, self.mpi_adds_a_space, self._tasks_are_nodes, self.first_ranks, has_several_nodes

    def _learn(self, line: Line, number: int) -> None:
        labels = self._named.with_inner(line.labels)
        node = node_of(labels)
        self.first_date = self.first_date or first_date_in([line.text])
        if labels.local:
            self._nodes.add(node)
            self.ranks_per_node = max(self.ranks_per_node, int(labels.local) + 1)
            if labels.rank:
                self._learn_first(node, int(labels.rank) - int(labels.local))
        first = None
        if match := _RANK_AND_LOCAL.search(line.text):
            first = int(match[1]) - int(match[2])
            self._learn_first(node, first)
        if not node:
            self.reruns.take(line.text, number, first)
        if labels.pod and (said := node_line_in(line.text)) and not (said["how"] or line.text.startswith("{")):
            time = parse_time(labels.time or line.text.partition(" [")[0]) or ""
            self._pods.saw_a_start(labels.pod, said["ranks"], time, number)
        if labels.task and (labels.local or labels.rank not in (None, labels.task) or AGENT.search(line.text)):
            self._tasks_are_nodes = True

    def _learn_first(self, node: str, rank: int) -> None:
        if self.first_ranks.setdefault(node, rank) != rank:
            self.first_ranks[node] = SEVERAL

    def _origin(self, labels: Labels, launch: int) -> Origin:
        labels = self._named.with_inner(labels)
        local = int(labels.local) if labels.local else None
        rank = int(labels.rank) if labels.rank else None
        if rank is None and local is not None:
            first = self._first_rank_of(labels)
            rank = None if first < 0 else first + local
        elif rank is None and labels.task and not self._tasks_are_nodes:
            rank = int(labels.task)
        node = labels.node
        if not node and (rank is None or not labels.task):  # Beside a rank, srun's task adds nothing.
            node = node_of(labels) or None
        role = labels.role if labels.role != "default" else None
        return Origin(rank, local, role=role, node=node, text=TextLaunch(self._family, launch), pod=labels.pod)

    def _first_rank_of(self, labels: Labels) -> int:
        """The rank of local rank 0 on the line's node, or SEVERAL."""
        if (node := node_of(labels)) in self.first_ranks:
            return self.first_ranks[node]
        if labels.task:
            return int(labels.task) * self.ranks_per_node
        return 0 if len(self._nodes) < 2 else SEVERAL


def survey_of(source: Source) -> Survey:
    if source not in source.learnt:
        source.learnt[source] = Survey(source)
    survey: Survey = source.learnt[source]
    return survey


def survey_together(sources: Iterable[Source]) -> None:
    """In torchrun's folders, one rank's file may tell the rank of another's. So all are surveyed before any is read."""
    for source in sources:
        if _LOG_DIR.match(_plain_name(source)):
            survey_of(source)


def _plain_name(source: Source) -> str:
    return unpacked_name(source.name).replace(os.sep, "/")


def node_of(labels: Labels) -> str:
    """What keeps the lines of one node's launcher apart from another's; empty if nothing does."""
    return labels.place or (f"task {labels.task}" if labels.task else "")
