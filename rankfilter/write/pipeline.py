"""The way of every record: stamp it, pick its handlers, ask the filter, deliver."""

import logging
from collections.abc import Sequence

from rankfilter.process import streams
from rankfilter.process.dynamo import keep_out_of
from rankfilter.write import kinds, routing
from rankfilter.write.delivery import Delivery
from rankfilter.write.format.message import message_of
from rankfilter.write.frames import as_logging_frame
from rankfilter.write.routes import route_of
from rankfilter.write.stamps import STAMP, is_own, stamp_of


@as_logging_frame
def handle(logger: logging.Logger, record: logging.LogRecord, rank_filter: routing.RootFilter) -> None:
    """Take a record that the program logged to its handlers."""
    if streams.writing and streams.is_our_own_output(message_of(record)):
        return
    stamp = stamp_of(record)
    kept = rank_filter.filter(record)
    route = route_of(logger, rank_filter, stamp["origin"]) if is_own(stamp["origin"]) else None
    steps = (route.kept if kept else route.dropped) if route and "filed_by" not in stamp else None
    if steps is None:
        delivery = Delivery(record, routing.pick(logger, stamp), bool(kept))
        record = delivery.run()
        if delivery.was_filtered_out:
            return
    else:  # No handler runs the program's code, so none can mask the record or see its stamp.
        for level, deliver in steps:
            if record.levelno >= level:
                deliver(record)
    if not kept and route and route.backlog:
        rank_filter._remember(record)


@keep_out_of
def submit(
    record: logging.LogRecord,
    *,
    files_only: bool = False,
    captured: bool = False,
    through: Sequence[logging.Handler] = (),
) -> bool:
    """Take in a record that passed through no logger, whatever its logger's level. Returns whether a console showed it.

    :param files_only: give it only to the handlers that take every rank's records. A second call gives it to the rest.
    :param captured: the program didn't log it, so under `rankfilter run` its handlers only lend their masks.
    :param through: consoles that it goes to as well.
    """
    stamp = stamp_of(record)
    handlers = routing.pick(logging.getLogger(record.name), stamp, through)
    rank_filter = None if files_only else routing.governing_filter()
    kept = rank_filter is None or bool(rank_filter.filter(record))
    chosen = routing.without_the_programs(handlers) if captured else handlers
    if files_only:
        chosen = list(filter(kinds.takes_all_ranks, chosen))
        routing.mark_as_filed(stamp)
    delivery = Delivery(record, chosen, kept, [handler for handler in handlers if handler not in chosen])
    masked = delivery.run()
    if rank_filter and not kept:
        rank_filter._remember(masked)
    vars(record)[STAMP] = stamp
    return delivery.shown


def file_data(record: logging.LogRecord, field: str) -> bool:
    """Write a record whose `field` is data to the rank's files, uncut and at any level. False if there are none."""
    stamp = stamp_of(record)
    stamp["data"] = field
    routing.mark_as_filed(stamp)
    files = routing.rank_files()
    for handler in files:
        handler.handle(record)
    return bool(files)
