"""The lines in which each node of a job says on the console which ranks it holds, and how they ended.

Without them, a node of quiet ranks leaves no trace there, and so can't be missed. The node's first rank says the first
line. torchrun says the second if it runs under `rankfilter run`, because it outlives the ranks that it ends with
SIGTERM. Otherwise the first rank says that too, and speaks only of its own end.
`read/evidence/from_nodes.py` reads them back from the message, so that any format will do.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rankfilter.identity import programs
from rankfilter.identity.current import current, whoami
from rankfilter.identity.launchers import Variables
from rankfilter.identity.nodes import Share, share_of
from rankfilter.identity.ranks import named
from rankfilter.process import lifetime, lineage
from rankfilter.process.imports import after_import
from rankfilter.process.patches import Patches
from rankfilter.schema import ABORT_STATUS, NODE_LOGGER
from rankfilter.write import destinations
from rankfilter.write.filter.rank_filter import RankFilter
from rankfilter.write.handlers import ending
from rankfilter.write.monitor.watch import before_an_abort
from rankfilter.write.own_records import own_record

_LAUNCHER = "RANKFILTER_LAUNCHER"  # The pid of the launcher that will say how its ranks ended.

_console: logging.Handler | None = None
_has_begun = False
_held: Share | None = None  # The ranks whose end this process has yet to tell.


def begin(patches: Patches) -> None:
    """Call it whenever logging has been set up. `patches` get the change to a launcher."""
    global _console, _has_begun, _held
    _console = next(iter(destinations.main_consoles()), _console)
    if programs.is_launcher():
        if not _has_begun:
            after_import(patches, "torch.distributed.elastic.multiprocessing", partial(_watch_starts, patches))
        _has_begun = True
        return
    place = current()
    if _has_begun or programs.is_ray_worker() or lineage.is_child(place.identity):
        return
    if share := share_of(place, Variables(os.environ)):
        _has_begun = True
        _say(f"holds {_described(share)} and shows {named(_shown_among(share)) or 'none'}")
        if os.environ.get(_LAUNCHER) not in [str(pid) for pid in lineage.ancestors()]:
            _held = share
            ending.watch()
            lifetime.watch_childs_exit()


def _watch_starts(patches: Patches, module: Any) -> None:
    def start_processes(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        global _held
        with suppress(Exception):
            _say_the_end("its launcher starts them again")
            workers = list(kwargs["envs"].values())
            share = Share(tuple(sorted(int(own["RANK"]) for own in workers)), int(workers[0]["WORLD_SIZE"]))
            if len(share.ranks) < share.world_size:
                _held = share
                patches.set_variable(_LAUNCHER, str(os.getpid()))
                ending.watch()
        return start(*args, **kwargs)

    patches.wrap(module, "start_processes", start_processes)


def _described(share: Share) -> str:
    more = "" if share.more == 0 else f" and {share.more or 'perhaps'} more"
    return f"{named(share.ranks)}{more} of {share.world_size}"


def _shown_among(share: Share) -> list[int]:
    """The ranks whose progress reaches the console. Only with them does silence mean anything."""
    rank_filter = destinations.governing_filter()
    if not isinstance(rank_filter, RankFilter):
        return []
    role, shown = whoami().role, []
    for place_on_node, rank in enumerate(share.ranks):
        in_the_job = (rank, share.world_size, False)
        positions = {"job": in_the_job, "role": in_the_job, "node": (place_on_node, len(share.ranks), False)}
        if rank_filter._rule.least_level(role, positions, "") <= logging.INFO:
            shown.append(rank)
    return shown


def _say(text: str) -> None:
    """The line goes only to the console, whatever the level is. The rank's file has notes of its own."""
    if _console:
        with suppress(Exception):
            _console.handle(own_record(logging.INFO, f"node {whoami().node} {text}", NODE_LOGGER))


def _say_the_end(how: str) -> None:
    global _held
    if share := _held:
        _held = None
        _say(f"held {_described(share)}: {how}")


def _end(how: ending.Ending) -> None:
    if programs.is_launcher():  # It ends well only if all its ranks have. Its own status may yet be replaced.
        _say_the_end("all ended with status 0" if how.status == 0 else "its launcher ended with a failure")
    elif how.error is not None and not (how.was_caught or isinstance(how.error, SystemExit)):
        _say_the_end(f"rank {whoami().rank} ended with {type(how.error).__name__}")
    else:
        _say_the_end(f"rank {whoami().rank} ended" + ("" if how.status is None else f" with status {how.status}"))


def _at_exit() -> None:
    if _held:
        _end(ending.how())


def _after_fork() -> None:
    global _has_begun, _held
    _has_begun, _held = False, None


lifetime.at_exit[lifetime.Stage.LAST_RECORDS].append(_at_exit)
before_an_abort.append(lambda: _end(ending.Ending(ABORT_STATUS)))
lifetime.after_fork_in_child.append(_after_fork)
