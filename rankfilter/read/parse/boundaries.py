"""Finds where one launch ends and the next begins in a file of plain text."""

import re
from dataclasses import dataclass, field

from rankfilter.read.parse.heads import split_head
from rankfilter.read.parse.lines import Line
from rankfilter.read.parse.opening import Opening
from rankfilter.read.parse.search import LINES_AROUND
from rankfilter.read.parse.skim_text import LINES_AFTER_A_FRAME
from rankfilter.read.parse.survey import SEVERAL, Survey, node_of
from rankfilter.read.record import Origin, parse_time, seconds
from rankfilter.signs.anchors import Anchors
from rankfilter.signs.sign import ENDS, Meaning, Sign
from rankfilter.signs.table import signs_in, signs_with

_GRACE = 120.0  # Seconds for which a job that was told to end may still be at work.
_MEANINGS = (Meaning.START, Meaning.JOINED, Meaning.TOLD_TO_END, Meaning.WORKER, *ENDS)
# torchrun's banner begins with an empty message, two lines above the sign.
_BANNERS_TOP = re.compile(r"torch[./]distributed[./]run(?:\.py:\d+\]|:|: \[WARNING\]) *$")
_ANCHORS = Anchors(sign.anchor for sign in signs_with(*_MEANINGS))


@dataclass
class _Launch:
    """The latest launch of one node's lines."""

    number: int
    has_banner: bool = False
    has_begun: bool = False
    has_joined: bool = False
    has_raised: bool = False
    has_ended: bool = False
    # Skimming passes over no line up to this one. Only such lines may begin a launch, so that all commands agree.
    read_whole_until: int = 0
    ended_at: str = ""
    latest: str = ""  # The latest time among its lines.
    is_stopped: bool = False
    agent_has_reported: bool = False  # torchrun has closed its workers by then.
    highest_rank: int = 0
    first_lines: dict[int | None, str] = field(default_factory=dict)  # By rank.
    closed: int = 0  # How many workers torchrun has told to end.
    size: int = 1  # The least number of ranks that the node has.

    def take(self, sign: Sign, values: dict[str, str], number: int, time: str) -> None:
        if sign.meaning is Meaning.START:
            self.has_banner = True
        elif sign.meaning is Meaning.JOINED:
            self.has_joined = True
        elif sign.meaning is Meaning.TOLD_TO_END:
            self.closed += 1
        self.size = max(self.size, self.closed + 1, int(values.get("local_rank", 0)) + 1)
        if sign.meaning in ENDS:
            self.has_begun = self.has_ended = True
            self.read_whole_until = max(self.read_whole_until, number + LINES_AROUND)
            self.ended_at = max(self.ended_at, parse_time(values.get("time", "")) or time)
            self.is_stopped |= sign.meaning is Meaning.STOP and "time" in values
            self.agent_has_reported |= "local_rank" in values and "pid" in values


def _is_new(line: Line, origin: Origin, launch: _Launch) -> bool:
    """Whether a rank wrote it after its agent's report. torchrun's --tee may pass older prints on later.

    A restarted rank shows itself by a later time, by a crash, or by beginning as it did before.
    """
    if line.text.startswith('{"') or (line.labels.hook is not None and not line.labels.local):
        return True
    if launch.first_lines.get(origin.rank) == line.text:
        return True
    head, _ = split_head(line.text)
    if time := parse_time(head.get("time", "")):
        return time > launch.latest
    return "clock" in head and not line.labels.local


class Boundaries:
    """Takes a file's lines in order, and says which launch each belongs to. Nodes that have a label count apart."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._nodes: dict[str, _Launch] = {}
        self._first = 0  # The launch that a node is in when it writes its first line.
        self._latest = 0  # The furthest that any node has got.
        self._signs: list[Sign] = signs_with(*_MEANINGS)
        self._openings: dict[str, Opening] = {}  # By node.
        has_several_nodes = survey.first_ranks.get("") == SEVERAL
        self._rerun_ends = survey.reruns.ends(has_several_nodes=has_several_nodes)[::-1]  # The next one is last.

    def go_on_with(self, survey: Survey) -> None:
        """The next lines are those that have been appended to the file, or it has been surveyed again."""
        self._survey, self._rerun_ends = survey, []

    def saw_a_ranks_json(self) -> None:
        self._nodes.setdefault("", _Launch(self._first)).has_begun = True

    def expect(self, text: bytes) -> None:
        """Say what the next lines are, so that only the signs which they may hold are looked for."""
        anchors = {anchor.decode() for anchor in _ANCHORS.possible_in(text)}
        self._signs = [sign for sign in signs_with(*_MEANINGS) if sign.anchor in anchors or sign.is_users]

    def launch_of(self, line: Line, number: int, origin: Origin, time: str) -> int:
        """`number` is the line's, and `time` is the latest that the file has shown."""
        text, node = line.text, node_of(line.labels)
        launch = self._by_the_survey(node, number)
        launch.latest = max(launch.latest, time)
        is_ranked = origin.rank is not None or origin.local_rank is not None
        if is_ranked:
            if launch.agent_has_reported and self._is_of_node(origin, node, launch) and _is_new(line, origin, launch):
                launch = self._begin_next(node)
        else:
            is_a_banner = "run" in text and _BANNERS_TOP.search(text)
            if (is_a_banner and self._has_begun(node)) or self._opens_again(text, number, node):
                launch = self._begin_next(node)
        if self._signs:  # Most blocks hold none.
            for sign, values in signs_in(text, self._signs):
                if self._is_of_the_next(sign, node, is_ranked):
                    launch = self._begin_next(node)
                launch.take(sign, values, number, time)
        if is_ranked:
            launch.has_begun, launch.highest_rank = True, max(launch.highest_rank, origin.rank or 0)
            launch.first_lines.setdefault(origin.rank, text)
        return launch.number if node else self._latest

    def _by_the_survey(self, node: str, number: int) -> _Launch:
        """The node's launch at this line. The survey has found those that only later lines give away."""
        launch = self._nodes.get(node) or self._nodes.setdefault(node, _Launch(self._first_of(node)))
        if launch.number < (of_this_start := self._survey.launches_of_pods.get(node, {}).get(number, 0)):
            launch = self._nodes[node] = _Launch(of_this_start)
        while self._rerun_ends and number > self._rerun_ends[-1]:
            self._rerun_ends.pop()
            self._nodes.setdefault("", _Launch(self._first))
            self._begin_next("")
            launch = self._nodes.setdefault(node, _Launch(self._first))
        return launch

    def _is_of_the_next(self, sign: Sign, node: str, is_ranked: bool) -> bool:
        if sign.meaning is Meaning.START:
            return not is_ranked and self._has_begun(node)
        if sign.meaning is Meaning.JOINED:
            return any(own.has_ended or (own.has_joined and own.has_raised) for own in self._so_far(node))
        return False

    def _opens_again(self, text: str, number: int, node: str) -> bool:
        """A pod's label holds one log. Other labels may be those of workers, which come and go within a launch."""
        launch = self._nodes[node]
        if node and not node.startswith("pod/"):
            return False
        opening = self._openings.get(node) or self._openings.setdefault(node, Opening(number))
        if not launch.has_ended:
            opening.learn(text, number)
            return False
        return number <= launch.read_whole_until and opening.is_completed_by(text)

    def saw_traceback(self, node: str, number: int) -> None:
        launch = self._nodes[node]
        launch.has_begun = launch.has_raised = True
        launch.read_whole_until = number + LINES_AFTER_A_FRAME

    def wants_progress(self, node: str) -> bool:
        """Whether it would make a difference if this node's line shows progress."""
        launch = self._nodes[node]
        return launch.has_ended or (launch.has_banner and not launch.has_begun)

    def is_long_after_a_stop(self, node: str, time: str | None) -> bool:
        """Nothing of a launch outlives a scheduler's stop by long, so then any line of the program's shows work."""
        launch = self._nodes[node]
        return bool(time and launch.is_stopped and seconds(time) > seconds(launch.ended_at) + 5 * _GRACE)

    def saw_progress(self, node: str, time: str | None) -> int:
        """Take a line that shows progress, with its own time. Returns its launch."""
        launch = self._nodes[node]
        if time and launch.ended_at and seconds(time) > seconds(launch.ended_at) + _GRACE:
            launch = self._begin_next(node)
        launch.has_begun = True
        return launch.number if node else self._latest

    def _first_of(self, node: str) -> int:
        """A pod that has replaced another begins with a later launch."""
        return max(self._first, min(self._survey.launches_of_pods.get(node, {}).values(), default=0))

    def _so_far(self, node: str) -> list[_Launch]:
        """A line without a label speaks for all nodes."""
        return [self._nodes[node]] if node else list(self._nodes.values())

    def _has_begun(self, node: str) -> bool:
        return any(own.has_begun for own in self._so_far(node))

    def _is_of_node(self, origin: Origin, node: str, launch: _Launch) -> bool:
        """Without labels, the ranks of other nodes go on writing after one node's agent has reported."""
        first = self._survey.first_ranks.get(node, 0)
        if first == SEVERAL:
            return False
        if node or origin.rank is None:
            return True
        size = max(launch.size, self._survey.ranks_per_node)
        return first <= origin.rank and max(origin.rank, launch.highest_rank) < first + size

    def _begin_next(self, node: str) -> _Launch:
        if node:
            number = self._nodes[node].number + 1
        else:
            number = self._first = max(self._nodes[node].number, self._latest - 1) + 1
            self._nodes = {name: launch for name, launch in self._nodes.items() if launch.number == number}
        self._latest = max(self._latest, number)
        self._nodes[node] = _Launch(number)
        return self._nodes[node]
