"""The ranks' first meeting on the Store: they agree on a fresh name for their keys, and on who the primaries are.

Keys outlive a torchrun restart, and the restart count differs between nodes, so nothing that a rank knows beforehand
names this launch. The leader makes a name up. A member answers whichever name it finds, stale or not, with a token
of its own, and believes only a plan that carries that token.
"""

import json
import os
import time
from dataclasses import dataclass, field
from typing import Any

from rankfilter.identity.current import current
from rankfilter.primary.choice import LAST
from rankfilter.primary.lifeline import Address, Lifeline, own_address
from rankfilter.primary.waiting import TimedOut, wait

MAX_LIFELINES = 32  # For each primary, and of each rank. The first rank to see a death tells the rest.


@dataclass
class Meeting:
    """One rank's view. Members are numbered from 0, who is the leader."""

    prefix: str
    index: int
    size: int
    primary: int  # This member's.
    primaries: dict[int, int]  # Each primary's global rank.
    lifelines: dict[int, Lifeline]  # To the primaries that this member watches.
    addresses: list[Address | None] = field(default_factory=list)  # Everyone's, known to the leader only.
    calls: int = 0


def meet(store: Any, rank: int, world_size: int, wanted: int, per: str, deadline: float) -> Meeting:
    """Returns once every member has come. For per="role" those are the role's ranks, if the launcher counts them."""
    place = current()
    me, (role_rank, role_size, _) = place.identity, place.positions["role"]
    name, index, size = f"rankfilter/{per}/{wanted}", rank, world_size
    if per == "role" and role_rank is not None and role_size is not None and role_rank < role_size < world_size:
        name, index, size = f"{name}/{me.role}", role_rank, role_size
    scope = {"job": "", "node": f"{me.node} {me.node_rank}", "role": me.role}[per]
    token = os.urandom(8).hex()
    card = json.dumps({"token": token, "rank": rank, "scope": scope, "address": own_address(_host_of(store))})

    def until(done: Any) -> None:
        start = time.monotonic()
        if not wait(done, "every rank to reach its first run_once", deadline):
            waited = time.monotonic() - start
            raise TimedOut(f"run_once timed out after {waited:.0f} s: not every rank has called it, as each must")

    cards: list[dict[str, Any]] = []
    if index == 0:
        store.set(name, token)
        keys = [f"{name}/{token}/card/{member}" for member in range(1, size)]
        until(lambda: store.check(keys))
        cards = [json.loads(text) for text in (card, *map(store.get, keys))]
        for member, plan in enumerate(_plans(cards, wanted, per)):
            store.set(f"{name}/{token}/plan/{member}", json.dumps(plan))

    prefix = ""

    def has_plan() -> bool:
        nonlocal plan, prefix
        if not store.check([name]):
            return False
        if (offered := f"{name}/{store.get(name).decode()}") != prefix:
            prefix = offered
            store.set(f"{prefix}/card/{index}", card)
        key = f"{prefix}/plan/{index}"
        return bool(store.check([key])) and (plan := json.loads(store.get(key)))["token"] == token

    until(has_plan)
    # No primary starts before its watchers are connected: later, a refusal could as well be a firewall.
    lifelines = {member: Lifeline(address) for member, address in plan.get("watch", ())}
    store.delete_key(f"{prefix}/card/{index}")
    store.delete_key(f"{prefix}/plan/{index}")
    store.set(f"{prefix}/at/{index}", "0")
    store.add(f"{prefix}/met", 1)
    until(lambda: store.add(f"{prefix}/met", 0) == size)
    if "error" in plan:
        raise ValueError(plan["error"])
    addresses = [entry["address"] for entry in cards]
    return Meeting(prefix, index, size, plan["primary"], dict(plan["primaries"]), lifelines, addresses)


def _plans(cards: list[dict[str, Any]], wanted: int, per: str) -> list[dict[str, Any]]:
    plans: list[dict[str, Any]] = [{"token": card["token"]} for card in cards]
    scopes: dict[str, list[int]] = {}
    for member, card in enumerate(cards):
        scopes.setdefault(card["scope"], []).append(member)
    if wanted != LAST and wanted >= (least := min(map(len, scopes.values()))):
        return [{**plan, "error": f"rank: there is no rank {wanted} in a {per} of {least}"} for plan in plans]
    primaries = [members[wanted] for members in scopes.values()]
    ranks = [(primary, cards[primary]["rank"]) for primary in primaries]
    for primary, members in zip(primaries, scopes.values(), strict=True):
        for position, member in enumerate(members):
            watched = primaries[:MAX_LIFELINES] if member == 0 else [primary] if position < MAX_LIFELINES else []
            watch = [(other, cards[other]["address"]) for other in watched if other != member]
            plans[member] |= {"primary": primary, "primaries": ranks, "watch": watch}
    return plans


def _host_of(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", None) or "127.0.0.1")  # A FileStore has none.
