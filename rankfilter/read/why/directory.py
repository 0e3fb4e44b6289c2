"""Finds the rank of a worker that a launcher's line names by its pid, its local rank or its task."""

from rankfilter.read.evidence.kinds import Order, Report, Worker
from rankfilter.read.evidence.state import RankState
from rankfilter.read.record import Origin
from rankfilter.read.why.nodes import Node
from rankfilter.signs.sign import Meaning


class Directory:
    def __init__(
        self, ranks: dict[int, RankState], reports: list[Report], world_size: int | None, nodes: list[Node]
    ) -> None:
        known: list[Origin | Worker] = [*(state.origin for state in ranks.values()), *(r.worker for r in reports)]
        pods = [*(state.origin.pod for state in ranks.values()), *(r.record.origin.pod for r in reports)]
        self._by_pid: dict[tuple[str | None, int], int | None] = {}
        for pod, pid, rank in {(pod, own.pid, own.rank) for pod, own in zip(pods, known, strict=True)}:
            if pid is not None and rank is not None:  # In containers, ranks on different nodes share a pid.
                self._by_pid[pod, pid] = None if (pod, pid) in self._by_pid else rank
        self._of_pods: dict[str | None, list[int]] = {node.pod: node.ranks for node in nodes if node.pod and node.line}

        tasks = {report.worker.task for report in reports if report.worker.task is not None}
        self._is_one_node = len(tasks) < 2 and not nodes and not _show_several_nodes(reports, known)
        self._lowest_speaker = min(ranks, default=0)
        self._tasks_are_ranks = _are_ranks(tasks, ranks, reports, world_size)

    def rank_of(self, worker: Worker, pod: str | None) -> int | None:
        """`pod` is that of the line."""
        if worker.task is not None:
            return worker.task if self._tasks_are_ranks else None
        if worker.rank is not None:
            return worker.rank
        pid = worker.pid or 0
        if (rank := self._by_pid.get((pod, pid), self._by_pid.get((None, pid)))) is not None:
            return rank
        if worker.local_rank is None:
            return None
        of_the_pod = self._of_pods.get(pod, [])
        if worker.local_rank < len(of_the_pod):
            return of_the_pod[worker.local_rank]
        # If only higher ranks speak, this may be the log of a later node.
        is_first_node = self._lowest_speaker <= worker.local_rank + 1
        return worker.local_rank if self._is_one_node and is_first_node else None


def _show_several_nodes(reports: list[Report], known: list[Origin | Worker]) -> bool:
    # What a launcher logs also stands on its console, where it would count as a second launcher.
    placed = [report for report in reports if report.order is Order.PLACE]
    agents = {report.record.origin.node for report in placed if report.worker.local_rank is not None}
    banners = [report for report in placed if report.sign.meaning is Meaning.START]
    has_later_node = any(own.rank is not None and own.local_rank not in (None, own.rank) for own in known)
    return has_later_node or len(agents) > 1 or len(banners) > 1


def _are_ranks(tasks: set[int], ranks: dict[int, RankState], reports: list[Report], world_size: int | None) -> bool:
    """A single task 0 may be a script that starts all ranks. A rank that was killed has had no secondary error."""
    has_agents = any(report.sign.has_agent for report in reports)
    may_be_a_script = tasks == {0} and world_size != 1 and not any(rank > 0 for rank in ranks)
    killed = {report.worker.task for report in reports if report.sign.meaning is Meaning.OUT_OF_MEMORY}
    victims = {rank for rank, state in ranks.items() if any(e.first.is_secondary for e in state.errors.values())}
    return not (has_agents or may_be_a_script or killed & victims)
