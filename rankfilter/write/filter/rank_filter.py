"""The filter: shown ranks say everything, and quiet ranks say only their errors."""

import logging
from collections.abc import Collection, Mapping

from rankfilter.process.dynamo import keep_out_of
from rankfilter.signs import secrets
from rankfilter.write.filter.backlog import Backlog
from rankfilter.write.filter.rule import parse_rule
from rankfilter.write.hooks import HookedFilter
from rankfilter.write.stamps import is_own, own_origin, stamp_of

Ranks = int | str | Collection[int | str]


class RankFilter(HookedFilter):
    """Drops records below `quiet_level` on every rank but `ranks`. A process of unknown rank keeps them.

    On a handler this is an ordinary filter. On the root logger it governs every logger and handler of the
    process, except handlers whose ``all_ranks`` attribute is true.

    :param ranks: the shown ranks: ``0``, ``[0, 7]``, ``"0-3,8"``, ``"last"``, ``"all"`` or ``"none"``.
    :param quiet_level: the lowest level that is shown from the other ranks; ERROR at most.
    :param per: count `ranks` within the ``"job"``, each ``"node"`` or each ``"role"``.
    :param roles: other ranks for some roles, counted within the role.
    :param loggers: another `quiet_level` for some loggers and their children.
    :param backlog: how many dropped records a quiet rank's next error carries in its field ``backlog``.
    :param mask: regular expressions. What they match is scrubbed from all that rankfilter writes in this process.
    """

    def __init__(
        self,
        ranks: Ranks = 0,
        *,
        quiet_level: int | str = "ERROR",
        per: str = "job",
        roles: Mapping[str, Ranks] | None = None,
        loggers: Mapping[str, int | str] | None = None,
        backlog: int = 0,
        mask: str | Collection[str] | None = None,
    ) -> None:
        super().__init__()
        if type(backlog) is not int or not 0 <= backlog <= 1_000_000:
            raise ValueError(f"backlog: expected a number of records from 0 to 1000000, got {backlog!r}")
        self._rule = parse_rule(ranks, per, roles, quiet_level, loggers)
        self._backlog = Backlog(backlog) if backlog else None
        secrets.add_patterns(self, secrets.parse_patterns(mask))

    @keep_out_of
    def filter(self, record: logging.LogRecord) -> bool:
        level, origin = record.levelno or 0, stamp_of(record)["origin"]
        least = self._rule.least_level(origin["stamps"]["role"], origin["positions"], record.name)
        if level >= least or record.__dict__.get("all_ranks"):
            if level >= logging.ERROR and self._backlog and is_own(origin) and not is_shown(self):
                self._backlog.attach_to(record)
            return True
        if self._backlog and self not in logging.root.filters:  # There, the gate waits for the program's masks.
            self._remember(record)
        return False

    def _least_level(self, logger: str) -> int:
        if type(self).filter is not RankFilter.filter:  # A subclass may keep any record.
            return logging.NOTSET
        origin = own_origin()
        return self._rule.least_level(origin["stamps"]["role"], origin["positions"], logger)

    def _remember(self, record: logging.LogRecord) -> None:
        if self._backlog:
            self._backlog.add(record)


def is_shown(rank_filter: RankFilter) -> bool:
    """Whether the filter lets this process say everything."""
    origin = own_origin()
    return rank_filter._rule.shows(origin["stamps"]["role"], origin["positions"])
