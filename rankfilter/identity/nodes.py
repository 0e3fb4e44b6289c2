"""Which ranks a node holds, as far as the variables of its first rank tell."""

from typing import NamedTuple

from rankfilter.identity.current import Place
from rankfilter.identity.launchers import SLURM, Variables


class Share(NamedTuple):
    """One node's part of a job."""

    ranks: tuple[int, ...]  # The writer's own comes first.
    world_size: int
    # How many ranks it holds besides, whose numbers aren't known. None if that isn't known either.
    more: int | None = 0


def share_of(place: Place, env: Variables) -> Share | None:
    """None unless this process is its node's first rank, in a job that is known to have several nodes."""
    me = place.identity
    place_on_node, count, _ = place.positions["node"]
    if me.rank is None or me.world_size is None or place_on_node:
        return None
    is_a_slurm_task = (env.number(SLURM.rank), env.number(SLURM.world_size)) == (me.rank, me.world_size)
    if is_a_slurm_task and (tasks := _tasks_on_this_node(env))[:1] == (me.rank,):
        share = Share(tasks, me.world_size)
    elif count and place_on_node == 0 and env.number("LOCAL_WORLD_SIZE", "LOCAL_SIZE") == count:
        share = Share(tuple(range(me.rank, min(me.rank + count, me.world_size))), me.world_size)
    elif count and place_on_node == 0:  # MPI may deal the ranks out to the nodes in any order.
        share = Share((me.rank,), me.world_size, more=count - 1)
    elif is_a_slurm_task and place_on_node == 0 and (env.number("SLURM_STEP_NUM_NODES") or 1) > 1:
        share = Share((me.rank,), me.world_size, more=None)
    elif me.local_rank is None and env.text("KUBERNETES_SERVICE_HOST"):  # The pod itself was given the rank.
        share = Share((me.rank,), me.world_size)
    else:
        return None
    return share if len(share.ranks) + (share.more or 0) < me.world_size else None


def _tasks_on_this_node(env: Variables) -> tuple[int, ...]:
    tasks = (env.text("SLURM_GTIDS") or "").split(",")
    return tuple(map(int, tasks)) if all(task.isdecimal() and len(task) < 19 for task in tasks) else ()
