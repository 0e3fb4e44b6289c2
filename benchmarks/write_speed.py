"""What a logging call costs, as a ratio of CPU time beside a peer in the same run.

    python benchmarks/write_speed.py

Each side is timed in turn for many short rounds, and its best round counts, so that a busy machine slows
neither more than the other.
"""

import itertools
import logging
import os
import platform
import subprocess
import sys
import tempfile
import time
from functools import partial

import structlog
from pythonjsonlogger.json import JsonFormatter as PeerFormatter
from pythonjsonlogger.orjson import OrjsonFormatter

import rankfilter

ROUNDS, CALLS = 300, 250
# What torchrun gives rank 1 of 8.
os.environ.update(
    RANK="1",
    LOCAL_RANK="1",
    WORLD_SIZE="8",
    LOCAL_WORLD_SIZE="8",
    GROUP_RANK="0",
    ROLE_NAME="trainer",
    ROLE_RANK="1",
    ROLE_WORLD_SIZE="8",
    TORCHELASTIC_RUN_ID="91842",
)
PEER_OPTIONS = {
    "fmt": ["levelname", "name", "message", "process"],
    "rename_fields": {"levelname": "level", "name": "logger", "process": "pid"},
    "timestamp": True,
    "static_fields": {
        "rank": 1,
        "local_rank": 1,
        "world_size": 8,
        "role": "trainer",
        "node": platform.node(),
        "run_id": "91842",
        "seq": 118,
        "dedup_key": "9f2c41d07be35a60-1",
    },
}


class UnhookedLogger(logging.Logger):
    """Keeps the standard methods, so that the peers don't pay for rankfilter's idle hooks."""

    _log, callHandlers = logging.Logger._log, logging.Logger.callHandlers


log, peer_log = logging.getLogger("train"), UnhookedLogger("train")
peer_log.parent = logging.root
peer_log.manager = logging.root.manager
logging.root.setLevel(logging.INFO)
# Every message is new, which is the dearest case for dedup_key.
steps = itertools.count()


def timed(work, items):
    start = time.process_time()
    work(items)
    return (time.process_time() - start) / len(items)


def next_steps():
    return list(itertools.islice(steps, CALLS))


def plain_calls(log, items):
    for i in items:
        log.info("step %d", i)


def calls_with_fields(log, items):
    for i in items:
        log.info("step %d", i, extra={"step": i, "loss": 0.25})


def logged(work, handler, root_filter=None):
    def measure():
        logging.root.handlers[:] = [handler]
        logging.root.filters[:] = [root_filter] if root_filter else []
        return timed(partial(work, log if root_filter else peer_log), next_steps())

    return measure


def formatted(formatter):
    def work(records):
        for record in records:
            formatter.format(record)

    make = partial(log.makeRecord, "train", logging.INFO, __file__, 1, "step %d")
    return timed(work, [make((i,), None, extra={"step": i, "loss": 0.25}) for i in next_steps()])


def written_by_structlog(folder):
    """The set-up that structlog's docs give as its fastest. It bypasses the logging module."""
    import orjson

    def work(items):
        for i in items:
            logger.info("step %d", i, step=i, loss=0.25)

    with open(f"{folder}/structlog.jsonl", "ab") as file:
        processors = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            structlog.processors.JSONRenderer(serializer=orjson.dumps),
        ]
        wrapper = structlog.make_filtering_bound_logger(logging.INFO)
        logger = structlog.wrap_logger(structlog.BytesLogger(file), processors, wrapper)
        logger = logger.bind(**PEER_OPTIONS["static_fields"])
        return timed(work, next_steps())


def compare(title, ours, peer, target=None):
    times = [(ours(), peer()) for _ in range(ROUNDS)]
    mine, theirs = (min(side) * 1e6 for side in zip(*times, strict=True))
    goal = f"goal {target:.2f}{', missed' if mine / theirs > target else ''}" if target else ""
    print(f"{title:<44}{mine:6.2f} us {theirs:6.2f} us {mine / theirs:6.2f}  {goal}")


def import_cost(folder):
    code = (
        "import logging, time; start = time.process_time(); from rankfilter import RankFilter;"
        "print(time.process_time() - start)"
    )
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    best = min(float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(15))
    print(f"{'importing RankFilter, after logging':<44}{best * 1e3:6.1f} ms{'':19}goal 25 ms")


def main(folder):
    print(f"Python {platform.python_version()} on {platform.machine()}\n{'':<44}  ours      peer     ratio")
    filtering_handler = logging.StreamHandler()
    filtering_handler.addFilter(lambda record: record.levelno >= logging.ERROR)
    peer_handler = logging.FileHandler(f"{folder}/peer.jsonl")
    peer_handler.setFormatter(PeerFormatter(**PEER_OPTIONS))
    rank_file = rankfilter.RankFileHandler(f"{folder}/{{rank}}.jsonl")

    drop = logged(plain_calls, logging.StreamHandler(), rankfilter.RankFilter())
    remember = logged(plain_calls, logging.StreamHandler(), rankfilter.RankFilter(backlog=20))
    peer_drop = logged(plain_calls, filtering_handler)
    ours = partial(formatted, rankfilter.JsonFormatter())
    write = logged(calls_with_fields, rank_file, rankfilter.RankFilter())
    peer_write = logged(calls_with_fields, peer_handler)
    rows = [
        ("dropped call : handler filter", drop, peer_drop, 0.20),
        ("the same with a backlog", remember, peer_drop, 0.25),
        ("format : JsonFormatter", ours, partial(formatted, PeerFormatter(**PEER_OPTIONS)), 0.40),
        ("format : OrjsonFormatter", ours, partial(formatted, OrjsonFormatter(**PEER_OPTIONS)), 0.85),
        ("into a file : JsonFormatter, FileHandler", write, peer_write, 0.60),
        ("structlog into a file : the same peer", partial(written_by_structlog, folder), peer_write),
    ]
    for row in rows:
        compare(*row)
    import_cost(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
