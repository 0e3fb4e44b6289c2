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
_group = Reading()  # Outlives the group: a rank is still that rank while it cleans up.


def whoami() -> Identity:
    """This process's identity as of now. Never imports torch or talks to another process."""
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
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if name in _TEXT_FIELDS:
        if whole or (isinstance(value, str) and value.strip()):
            return "".join([value]) if isinstance(value, str) else str(value)  # An enum gives its value.
        raise ValueError(f"{name}: expected some text, got {value!r}")
    least = 1 if name == "world_size" else 0
    if whole and operator.index(value) >= least:
        return int(operator.index(value))
    raise ValueError(f"{name}: expected a whole number from {least} up, got {value!r}")


def detect(env: Variables) -> Place:
    """Work the identity out afresh. Afterwards `env` tells what was read and what was ignored."""
    found = _resolve(Variables({}) if programs.is_launcher() else env)
    role_name = env.text("RANKFILTER_ROLE") or _configured_role or env.text("ROLE_NAME")
    if launchers.is_ray_actor(env):  # Each group of actors counts from 0, so a rank needs a role to be unique.
        role_name = (
            role_name or env.text("WG_PREFIX") or (None if found.source == "set_identity" else ray.actor_class())
        )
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
    job: Position = (me.rank, me.world_size, found.not_first)
    first = 0 if me.rank == 0 else None  # Rank 0 is also the first of its node and of its role.
    node: Position = (first if me.local_rank is None else me.local_rank, found.local_size, False)
    role: Position = (first if me.role_rank is None else me.role_rank, found.role_size, False)
    one_role = me.role == DEFAULT_ROLE and me.role_rank is None
    return Place(me, {"job": job, "node": node, "role": job if one_role else role})


def _resolve(env: Variables) -> Reading:
    """The best reading. A smaller group inside the job, such as an inference engine makes, changes no rank."""
    told = Reading("set_identity", _stated.get("rank"), world_size=_stated.get("world_size"))
    if told.rank is not None:
        return launchers.resolve(env, told, _group)
    job = launchers.resolve(env)
    in_a_job = job.rank is not None or job.not_first or _group.world_size == 1
    if not (in_a_job and _is_smaller(_group, job)):
        job = launchers.resolve(env, _group)
    _, claimed = owner.read(env)  # The engine may have rewritten the variables, or a child may lack them.
    return launchers.resolve(env, claimed) if _is_smaller(job, claimed) else job


def _is_smaller(one: Reading, other: Reading) -> bool:
    return one.world_size is not None and one.world_size < (other.world_size or 0)


# The rest keeps `current()` both right and cheap, since it runs on every logging call.

_C10D = "torch.distributed.distributed_c10d"
_modules = sys.modules
# The place, and what it was worked out from: the environment's newest name, a function that picks the variables that
# were read, their values, and a weak reference to the default process group.
_seen: tuple[Place, object, Any, object, Callable[[], object]] = (Place(Identity(), {}), None, None, None, type(None))


def current() -> Place:
    """The place as of now: the same object for as long as nothing about it changes."""
    place, newest, pick, values, group = _seen
    # `_data` and `_world` are private, but a fraction of the cost. Without them, _refresh() gives the same answer.
    try:
        variables = os.environ._data  # type: ignore[attr-defined]
        # A dict keeps its order, so the last name is a new object if any variable was added.
        if (
            next(reversed(variables)) is newest
            and pick(variables) == values
            and (_C10D not in _modules or _modules[_C10D]._world._default_pg is group())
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
    group_ref: Callable[[], object] = type(None)
    with suppress(Exception):  # No torch, torch half imported, or no group yet.
        group = _modules[_C10D].GroupMember.WORLD
        reading = Reading("process_group", int(group.rank()), world_size=int(group.size()))
        _group = _group if _is_smaller(reading, _group) else reading
        group_ref = weakref.ref(group)  # destroy_process_group must be able to free it.
    variables = dict(getattr(os.environ, "_data", {}))  # Before they are read, so that no change goes unseen.
    place = detect(env := Variables(os.environ))
    newest = next(reversed(variables), None)
    names = [name for name in variables if os.fsdecode(name) in env.read]
    pick = operator.itemgetter(*names) if names else len
    _seen = _seen[0] if place == _seen[0] else place, newest, pick, pick(variables), group_ref
    return _seen[0] if told == (_stated, _configured_role) else _refresh()  # Another thread has just spoken.
