"""The nodes of a launch, as their own lines on a console show them. With rank files, these aren't needed."""

from dataclasses import dataclass

from rankfilter.read.evidence.kinds import Ended, NodeLine, Report
from rankfilter.read.evidence.state import RankState
from rankfilter.read.record import Origin

LARGEST_JOB = 1 << 20  # Ranks. A larger size is taken to be damaged, and its ranks aren't listed one by one.


@dataclass(eq=False)
class Node:
    """One that has neither line is known only from the gap that the others leave."""

    ranks: list[int]
    name: str | None = None  # Its pod's, if the console has kubectl's prefixes.
    pod: str | None = None
    start: NodeLine | None = None
    end: NodeLine | None = None
    is_cut: bool = False  # Its log begins so late that it has no line of its ranks.

    @property
    def line(self) -> NodeLine | None:
        return self.end or self.start


def nodes_of(lines: list[NodeLine], ranks: dict[int, RankState], reports: list[Report], size: int) -> list[Node]:
    """In the order of their ranks. `ranks` are those that have written something."""
    found: dict[int, Node] = {}
    for line in sorted(lines, key=lambda line: (line.time, line.record.line)):
        if line.size == size and max(line.ranks) < size <= LARGEST_JOB:
            origin, first = line.record.origin, min(line.ranks)
            node = Node(sorted(line.ranks), origin.pod_name or line.node, origin.pod)
            if line.is_end:
                found.setdefault(first, node).end = line
            else:
                node.start = line
                found[first] = node
    nodes = list(found.values())
    if nodes and not any(line.has_more for line in lines):
        # A pod's launcher reports only on the ranks of that pod.
        writers = {report.worker.rank: report.record.origin for report in reports if report.record.origin.pod}
        nodes += _in_the_gaps(nodes, writers | {rank: state.origin for rank, state in ranks.items()}, size)
    for node in nodes:
        node.is_cut = bool(node.name) and not node.start and ranks.keys().isdisjoint(node.ranks)
    return sorted(nodes, key=lambda node: node.ranks)


def _in_the_gaps(known: list[Node], writers: dict[int | None, Origin], size: int) -> list[Node]:
    """The log of such a node is absent, or has lost its beginning. None is taken to be larger than the known ones."""
    largest = max(len(node.ranks) for node in known)
    nodes: list[Node] = []
    for rank in sorted(set(range(size)).difference(*(node.ranks for node in known))):
        fits_the_last_node = nodes and nodes[-1].ranks[-1] == rank - 1 and len(nodes[-1].ranks) < largest
        if not fits_the_last_node:
            nodes.append(Node([]))
        nodes[-1].ranks.append(rank)
        if origin := writers.get(rank):
            nodes[-1].name, nodes[-1].pod = origin.pod_name or origin.node, origin.pod
    return nodes


def tell_the_ranks(nodes: list[Node], ranks: dict[int, RankState]) -> None:
    """Give each rank what its node has said of it, and add the ranks that have said nothing themselves."""
    for node in nodes:
        if not node.name:
            continue
        for rank in node.ranks:
            state = ranks.setdefault(rank, RankState(Origin(rank)))
            state.origin = state.origin._replace(node=state.origin.node or node.name, pod=node.pod)
            state.is_quiet = rank not in node.start.shown if node.start else rank != 0
            # After an exception there is no status, and the rank's own record says how it ended.
            if (end := node.end) and end.status is not None and (end.is_launchers or rank == node.ranks[0]):
                state.end = Ended(end.record, end.status, None)
