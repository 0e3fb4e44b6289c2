"""Tells a rank's own process from its children, which share its rank but never begin or end a launch."""

import os
from collections.abc import Callable, Iterator

from rankfilter.identity import launch, owner, programs
from rankfilter.identity.current import JAX_GROUP, TORCH_GROUP, Identity, current, live_group, whoami
from rankfilter.identity.launchers import Reading, Variables
from rankfilter.process import lifetime
from rankfilter.process.patches import Patches
from rankfilter.process.small_files import text_in

claims = Patches()  # The variables that this process has set as the rank, for its children.
_forked_from: Identity | None = None
_inherited_group: Callable[[], object] | None = None
_is_helper = False


def is_child(me: Identity) -> bool:
    """Whether this process stands under one that has the same rank, or that has none either."""
    if me.source in (TORCH_GROUP, JAX_GROUP) and (_forked_from is None or _forked_from.source != me.source):
        return False  # It has joined a group itself, as a worker does that srun's task 0 has spawned.
    if _is_helper or (_forked_from is not None and _forked_from.rank == me.rank):
        return True
    if me.rank is None:
        return _forked_from is not None or programs.is_multiprocessing_child()
    pid, claimed = owner.read(Variables(os.environ))
    return claimed.rank == me.rank and pid != os.getpid()


def forked_with_a_group() -> bool:
    """Whether the process group that this process sees is only a copy of its parent's."""
    return _inherited_group is not None and _inherited_group() is not None


def mark_as_child() -> None:
    """Say that this process only helps another, though no variable shows it."""
    global _is_helper
    _is_helper = True


def claim() -> None:
    """Let later children know that this process is the rank, unless it is a child itself."""
    place = current()
    me = place.identity
    _, local_size, _ = place.positions["node"]
    _, role_size, _ = place.positions["role"]
    reading = Reading(None, me.rank, me.local_rank, me.world_size, local_size, me.role_rank, role_size)
    value = owner.describe(reading, Variables(os.environ))
    if me.rank is not None and not is_child(me) and os.environ.get(owner.OWNER) != value:
        claims.set_variable(owner.OWNER, value)


def ancestors() -> Iterator[int]:
    """The pids of the processes above this one. Without Linux's /proc, only the parent is known."""
    pid = launch.parent_pid()
    while pid:
        yield pid
        fields = text_in(f"/proc/{pid}/stat").rpartition(")")[2].split()
        pid = int(fields[1]) if fields else 0


def _note_fork() -> None:
    global _forked_from, _inherited_group
    _forked_from, _inherited_group = whoami(), live_group()


lifetime.after_fork_in_child.append(_note_fork)
