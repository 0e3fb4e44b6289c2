"""The collector for the lines in which a node says which ranks it holds."""

import re

from rankfilter.identity.ranks import members_of
from rankfilter.read.evidence.kinds import NodeLine
from rankfilter.read.record import Record
from rankfilter.signs.node_lines import node_line_in

_OWN_END = re.compile(r"rank \d+ ended(?: with (?:status (?P<status>\d{1,3})|(?P<exception>\w+)))?")


def node_line_of(record: Record) -> NodeLine | None:
    if not (match := node_line_in(record.message)):
        return None
    try:
        ranks, shown = members_of(match["ranks"]), members_of(match["shown"]) if match["shown"] else frozenset[int]()
    except ValueError:
        return None
    line = NodeLine(record, match["node"], ranks, int(match["size"]), has_more=bool(match["more"]), shown=shown)
    if not (how := match["how"]):
        return line
    if own := _OWN_END.match(how):
        status = int(own["status"]) if own["status"] else None
        return line._replace(is_end=True, status=status, has_failed=bool(status or own["exception"]))
    is_well = how.startswith("all ended with status 0")
    return line._replace(is_end=True, is_launchers=True, status=0 if is_well else None, has_failed=not is_well)
