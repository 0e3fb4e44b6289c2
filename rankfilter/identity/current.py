"""This process's identity, from what it was told, its process group and its environment."""

import operator
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from rankfilter.identity import launchers, owner, programs, ray
from rankfilter.identity.launchers import Reading, Variables
from rankfilter.identity.ranks import Position

DEFAULT_ROLE = "default"
# The sources that a process joins itself, unlike variables, which it may only have inherited.
TORCH_GROUP, JAX_GROUP = "process_group", "jax.distributed"
C10D = "torch.distributed.distributed_c10d"  # The module that holds torch's process groups.


@dataclass(frozen=True)
class Identity:
    """Who a process is within its job. What is unknown is ``None``."""

    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    role: str = DEFAULT_ROLE
    role_rank: int | None = None
    node: str | None = None
    node_rank: int | None = None
    run_id: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class Place:
    """An identity, and where it stands when ranks are counted per job, per node and per role."""

    identity: Identity
    positions: dict[str, Position]


_TEXT_FIELDS = ("role", "node", "run_id")
_stated: dict[str, Any] = {}
_configured_role: str | None = None
_group = Reading()  # Outlives torch's group: a rank is still that rank while it cleans up.


def whoami() -> Identity:
    """This process's identity as of now. Never imports torch or JAX, or talks to another process."""
    return current().identity


def set_identity(**values: int | str | None) -> None:
    """State fields of this process's identity outright, which beats detection.

    Takes any field of ``Identity`` but ``source``. Calls add up; ``None`` hands a field back to detection.
    """
    global _stated
    stated = {**_stated, **{name: _checked(name, value) for name, value in values.items()}}
    stated = {name: value for name, value in stated.items() if value is not None}
    if stated.get("rank", -1) >= stated.get("world_size", sys.maxsize):
        raise ValueError(f"rank: {stated['rank']} is not below world_size, {stated['world_size']}")
    _stated = stated
    _refresh()


def look_again() -> None:
    """Work the identity out afresh, for a change that no variable shows."""
    _refresh()


def set_configured_role(role: str | None) -> str | None:
    """Name a role that beats the launcher's but not RANKFILTER_ROLE. Returns the one that it replaces."""
    global _configured_role
    earlier, _configured_role = _configured_role, role
    _refresh()
    return earlier


def _checked(name: str, value: Any) -> int | str | None:
    allowed = [field.name for field in fields(Identity) if field.name != "source"]
    if name not in allowed:
        raise TypeError(f"set_identity: unknown field {name!r}; use {', '.join(allowed)}")
    if value is None:
        return None
    is_whole_number = hasattr(value, "__index__") and not isinstance(value, bool)
    if name in _TEXT_FIELDS:
        if isinstance(value, str) and value.strip():
            return str.__str__(value)  # Of an enum, this is the value and not the name.
        if is_whole_number:
            return str(value)
        raise ValueError(f"{name}: expected some text, got {value!r}")
    least = 1 if name == "world_size" else 0
    if is_whole_number and operator.index(value) >= least:
        return int(operator.index(value))
    raise ValueError(f"{name}: expected a whole number from {least} up, got {value!r}")


def detect(env: Variables) -> Place:
    """Work the identity out afresh. Afterwards `env` tells what was read and what was ignored."""
    found = _resolve(Variables({}) if programs.is_launcher() else env)
    role_name = env.text("RANKFILTER_ROLE") or _configured_role or env.text("ROLE_NAME")
    if launchers.is_ray_actor(env):  # Each group of actors counts from 0, so a rank needs a role to be unique.
        role_name = role_name or env.text("WG_PREFIX")
        if not role_name and found.source != "set_identity":
            role_name = ray.actor_class()
        if found.role_rank is None:
            found = replace(found, role_rank=found.rank, role_size=found.world_size)
    detected = Identity(
        rank=found.rank,
        local_rank=found.local_rank,
        world_size=found.world_size,
        role=role_name or DEFAULT_ROLE,
        role_rank=found.role_rank,
        node=owner.host_name(),
        node_rank=env.number(*launchers.NODE_RANKS),
        run_id=env.text("RANKFILTER_RUN_ID") or ray.job() or env.text(*launchers.RUN_IDS),
        source=found.source,
    )
    me = replace(detected, **_stated)
    return Place(me, _positions(me, found))


def _positions(me: Identity, found: Reading) -> dict[str, Position]:
    job: Position = (me.rank, me.world_size, found.not_first)
    first = 0 if me.rank == 0 else None  # Rank 0 is also the first of its node and of its role.
    on_node = me.local_rank if "local_rank" in _stated else found.place_on_node or me.local_rank
    node: Position = (first if on_node is None else on_node, found.local_size, False)
    role: Position = (first if me.role_rank is None else me.role_rank, found.role_size, False)
    has_one_role = me.role == DEFAULT_ROLE and me.role_rank is None
    return {"job": job, "node": node, "role": job if has_one_role else role}


def _resolve(env: Variables) -> Reading:
    """The best reading. A smaller group inside the job, such as an inference engine makes, changes no rank."""
    group = max(_group, _jax_group(), key=lambda reading: reading.world_size or 0)
    told = Reading("set_identity", _stated.get("rank"), world_size=_stated.get("world_size"))
    if told.rank is not None:
        return launchers.resolve(env, told, group)
    job = launchers.resolve(env)
    in_a_job = job.rank is not None or job.not_first or group.world_size == 1
    if not (in_a_job and _is_smaller(group, job)):
        job = launchers.resolve(env, group)
    _, claimed = owner.read(env)  # The engine may have rewritten the variables, or a child may lack them.
    return launchers.resolve(env, claimed) if _is_smaller(job, claimed) else job


def _jax_group() -> Reading:
    rank, size = _jax_numbers()
    # While initialize() runs, it may have set only the first.
    return Reading(JAX_GROUP, rank, world_size=size) if size > 1 and rank < size else Reading()


def _jax_numbers() -> tuple[int, int]:
    """What jax.distributed.initialize() has set, which shutdown() leaves standing. Before that, it is 0 of 1."""
    with suppress(Exception):  # No JAX, or JAX half imported.
        state = _modules[_JAX].global_state  # The public process_index() would start a backend.
        return int(state.process_id), int(state.num_processes)
    return 0, 1


def _is_smaller(one: Reading, other: Reading) -> bool:
    return one.world_size is not None and one.world_size < (other.world_size or 0)


# The rest keeps `current()` both right and cheap, since it runs on every logging call.

_JAX = "jax._src.distributed"
_modules = sys.modules
_NO_GROUP: Callable[[], object] = type(None)  # Like a dead weak reference, it gives None when called.
# The place, and what it was worked out from: the environment's newest name, a function that picks the variables that
# were read, their values, JAX's two numbers, and a weak reference to torch's default process group.
_seen: tuple[Place, object, Any, object, object, object, Callable[[], object]]
_seen = (Place(Identity(), {}), None, None, None, None, None, _NO_GROUP)


def current() -> Place:
    """The place as of now: the same object for as long as nothing about it changes."""
    place, newest, pick, values, jax_rank, jax_size, group = _seen
    # `_data` and `_world` are private, but a fraction of the cost. Without them, _refresh() gives the same answer.
    try:
        variables = os.environ._data  # type: ignore[attr-defined]
        # A dict keeps its order, so the last name is a new object if any variable was added.
        if (
            next(reversed(variables)) is newest
            and pick(variables) == values
            and (C10D not in _modules or _modules[C10D]._world._default_pg is group())
            and (
                _JAX not in _modules
                or ((jax := _modules[_JAX].global_state).process_id == jax_rank and jax.num_processes == jax_size)
            )
        ):
            return place
    except Exception:
        pass
    return _refresh()


def live_group() -> Callable[[], object]:
    """A weak reference to the default process group, which gives None if there is none."""
    current()
    return _seen[-1]


def _refresh() -> Place:
    global _group, _seen
    told = (_stated, _configured_role)
    group_ref = _NO_GROUP
    with suppress(Exception):  # No torch, torch half imported, or no group yet.
        group = _modules[C10D].GroupMember.WORLD
        reading = Reading(TORCH_GROUP, int(group.rank()), world_size=int(group.size()))
        if not _is_smaller(reading, _group):
            _group = reading
        group_ref = weakref.ref(group)  # destroy_process_group must be able to free it.
    jax_rank, jax_size = _jax_numbers()
    variables = dict(getattr(os.environ, "_data", {}))  # Before they are read, so that no change goes unseen.
    env = Variables(os.environ)
    place = detect(env)
    newest = next(reversed(variables), None)
    names = [name for name in variables if os.fsdecode(name) in env.read]
    pick = operator.itemgetter(*names) if names else len  # An itemgetter needs at least one name.
    if place == _seen[0]:
        place = _seen[0]  # Callers tell by `is` that nothing has changed.
    _seen = place, newest, pick, pick(variables), jax_rank, jax_size, group_ref
    if told != (_stated, _configured_role):  # Another thread has just stated something.
        return _refresh()
    return _seen[0]
