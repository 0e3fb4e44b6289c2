"""The ranks' first meeting on the Store: they agree on a fresh name for their keys, and on who the primaries are.

Keys outlive a torchrun restart, and the restart count differs between nodes, so nothing that a rank knows beforehand
names this launch. The leader makes a name up. A member answers whichever name it finds, stale or not, with a token
of its own, and believes only a plan that carries that token.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from rankfilter.identity.current import current
from rankfilter.primary.choice import LAST
from rankfilter.primary.lifeline import Address, Lifeline, own_address
from rankfilter.primary.waiting import TimedOut, wait

MAX_LIFELINES = 32  # For each primary, and of each rank. The first rank to see a death tells the rest.


class Meeting:
    """One rank's view. Members are numbered from 0, who is the leader.

    For per="role" the members are the role's ranks, if the launcher counts them; otherwise all ranks.
    """

    def __init__(self, rank: int, world_size: int, wanted: int, per: str) -> None:
        place = current()
        me = place.identity
        role_rank, role_size, _ = place.positions["role"]
        name, self.index, self.size = f"rankfilter/{per}/{wanted}", rank, world_size
        if per == "role" and role_rank is not None and role_size is not None and role_rank < role_size < world_size:
            name, self.index, self.size = f"{name}/{me.role}", role_rank, role_size
        self.calls = 0  # Counted even if a call times out, or later ones would pair up wrongly.
        self.cleaned = 0  # The last call whose keys the leader has deleted.
        self.prefix = ""  # Of this launch's keys.
        self.primary = 0  # This member's.
        self.primaries: dict[int, int] = {}  # Each primary's global rank.
        self.lifelines: dict[int, Lifeline] = {}  # To the members that this one watches.
        self.addresses: list[Address | None] = []  # Everyone's, known to the leader only.
        self._store: Any = None
        self._error: str | None = None
        scope = {"job": "", "node": f"{me.node} {me.node_rank}", "role": me.role}[per]
        self._steps = self._meet(name, {"rank": rank, "scope": scope}, wanted, per)

    def attend(self, store: Any, deadline: float) -> None:
        """Returns once every member has come. After a timeout, the next call takes up where this one stopped."""
        self._store = store
        if not wait(lambda: next(self._steps, True), "every rank to reach its first run_once", deadline):
            raise TimedOut("run_once timed out: not every rank has called it yet; every rank must call it")
        if self._error or not self.primaries:
            raise ValueError(self._error or "run_once cannot go on, since its first call was interrupted")

    def is_the_leader_gone(self) -> bool:
        return 0 in self.lifelines and self.lifelines[0].is_cut()

    def _meet(self, name: str, about: dict[str, Any], wanted: int, per: str) -> Iterator[bool]:
        """Yields False whenever it has to wait."""
        token = os.urandom(8).hex()
        card = json.dumps({**about, "token": token, "address": own_address(self._store.host_name())})
        if self.index == 0:
            self._store.set(name, token)
            keys = [f"{name}/{token}/card/{member}" for member in range(1, self.size)]
            while not self._store.check(keys):
                yield False
            cards = [json.loads(text) for text in (card, *map(self._store.get, keys))]
            self.addresses = [entry["address"] for entry in cards]
            for member, plan in enumerate(_plans(cards, wanted, per)):
                self._store.set(f"{name}/{token}/plan/{member}", json.dumps(plan))

        while not self._store.check([name]):
            yield False
        while True:
            if (offered := f"{name}/{self._store.get(name).decode()}") != self.prefix:
                self.prefix = offered
                self._store.set(f"{offered}/card/{self.index}", card)
            key = f"{offered}/plan/{self.index}"
            if self._store.check([key]) and (plan := json.loads(self._store.get(key)))["token"] == token:
                break
            yield False

        # No primary starts before its watchers are connected: later, a refusal could as well be a firewall.
        self.lifelines = {member: Lifeline(address) for member, address in plan.get("watch", ())}
        self._store.delete_key(f"{offered}/card/{self.index}")
        self._store.delete_key(key)
        self._store.set(f"{offered}/at/{self.index}", str(self.calls - 1))
        self._store.add(f"{offered}/met", 1)
        while self._store.add(f"{offered}/met", 0) < self.size:
            yield False
        self._error = plan.get("error")
        self.primary, self.primaries = plan.get("primary", 0), dict(plan.get("primaries", ()))


def _plans(cards: list[dict[str, Any]], wanted: int, per: str) -> list[dict[str, Any]]:
    """For each member: its primary, all the primaries, and whose death it watches for. Or else an error."""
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
            if member == 0:
                watched = primaries[:MAX_LIFELINES]
            elif position < MAX_LIFELINES:
                watched = [primary]
            else:
                watched = []
            watch = [(other, cards[other]["address"]) for other in watched if other != member]
            plans[member] |= {"primary": primary, "primaries": ranks, "watch": watch}
    return plans
