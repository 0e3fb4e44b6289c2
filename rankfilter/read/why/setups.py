"""What was run, as the ranks' start notes have it, and where a few ranks differ from the rest."""

import collections
import itertools
import os
import re
from typing import NamedTuple

from rankfilter.read.record import Origin, Record
from rankfilter.read.why.job import Job, Rank
from rankfilter.schema import digest

# Lightning gives Hydra's options to every rank but the first.
_OF_EACH_RANK = re.compile(r"VISIBLE_DEVICES|HOSTID|(?:^|[-_.]|local|node)rank$|^hydra\.", re.IGNORECASE)
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z][\w./@-]*)=(.*)", re.DOTALL)


class Difference(NamedTuple):
    name: str
    ranks: list[Rank]
    value: str | None  # Theirs; None if they lack it.
    usual: str | None


def command_of(job: Job) -> tuple[str, ...]:
    """The program's name, and its arguments as `comparable` has them. Empty if no start note says."""
    program, *arguments = next(filter(None, (_command_in(rank.state.start) for rank in job.everyone)), [""])
    return (program, *(comparable(word.replace("=", " ", 1)) for word in arguments)) if program else ()


def comparable(value: str) -> str:
    """A path is a digest for as long as it doesn't exist, and is spelt out after that."""
    return " ".join(word if word.startswith("#") else digest(word) for word in value.split(" "))


def _given(start: Record | None) -> dict[str, object]:
    return given if start and isinstance(given := start.field("setup"), dict) else {}


def _command_in(start: Record | None) -> list[str]:
    """Without Python and its options, and without the program's folder."""
    command = _given(start).get("command")
    words = list(map(str, command)) if isinstance(command, list) else []
    if words and os.path.basename(words[0]).lower().startswith(("python", "pypy")):
        words = list(itertools.dropwhile(lambda word: word.startswith("-"), words[1:]))
    return [*map(os.path.basename, words[:1]), *words[1:]]


def setup_in(start: Record | None) -> dict[str, str]:
    """Each option of the command line stands under its own name, and the other arguments under `command`."""
    setup = {name: str(value) for name, value in _given(start).items() if name != "command" and value is not None}
    name = "command"  # A plain word is a value of the option before it, or else part of the command.
    for word in _command_in(start):
        if assignment := _ASSIGNMENT.fullmatch(word):
            _add_word(setup, *assignment.groups())
            name = "command"
        elif _OPTION.fullmatch(word):
            name = word
            setup.setdefault(name, "")
        else:
            _add_word(setup, name, word)
    return setup


def _add_word(setup: dict[str, str], name: str, word: str) -> None:
    setup[name] = f"{setup.get(name, '')} {word}".lstrip()


def setups_of(ranks: list[Rank]) -> tuple[dict[str, str], list[Difference]]:
    """The set-up that these ranks have as a rule, and the exceptions. What always differs is in neither."""
    known = [rank for rank in ranks if _given(rank.state.start)]
    known = [rank for rank in known if _command_in(rank.state.start)] or known
    if all(_given(rank.state.start) == _given(known[0].state.start) for rank in known[1:]):
        known = known[:1]
    setups = {rank: setup_in(rank.state.start) for rank in known}
    given = {name for rank in known for name in _given(rank.state.start)} - {"command"}
    usual: dict[str, str] = {}
    differences = []
    for name in dict.fromkeys(name for setup in setups.values() for name in setup):
        holders = _ranks_by_value(setups, name)
        value = max(holders, key=lambda value: (len(holders[value]), value is None))
        share, is_an_argument = len(holders[value]) / len(known), name not in given
        if _OF_EACH_RANK.search(name) or share < 0.5 or (share == 0.5 and (is_an_argument or _are_own(holders))):
            continue
        if value is not None:
            usual[name] = value
        differences += [Difference(name, few, own, value) for own, few in holders.items() if own != value]
    return usual, differences


def _ranks_by_value(setups: dict[Rank, dict[str, str]], name: str) -> dict[str | None, list[Rank]]:
    """A value and its digest count as one, which is spelt as the first rank has it."""
    holders: dict[str | None, list[Rank]] = collections.defaultdict(list)
    spellings: dict[str | None, str | None] = {}
    for rank, setup in setups.items():
        value = setup.get(name)
        spelling = spellings.setdefault(value and comparable(value), value)
        holders[spelling].append(rank)
    return holders


def _are_own(holders: dict[str | None, list[Rank]]) -> bool:
    """Whether each of the values holds the name of its node or the number of its rank, as a cache's path may."""

    def is_own(value: str, origin: Origin) -> bool:
        numbers = re.findall(r"[^\d.](\d+)(?![\d.]\d)", value)[-1:]
        is_numbered = numbers in ([str(origin.rank)], [str(origin.local_rank)])
        return is_numbered or bool(origin.node and origin.node.partition(".")[0] in value)

    return all(is_own(value or "", rank.state.origin) for value, ranks in holders.items() for rank in ranks)
