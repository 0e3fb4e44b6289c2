"""What a logging call costs, as a ratio of CPU time beside a peer in the same run.

    python benchmarks/write_speed.py [WORD]

Each side is timed in turn for many short rounds, and its best round counts, so that a busy machine slows
neither more than the other. With a WORD, only the rows that have it in their title are run.
"""

import gc
import itertools
import logging
import logging.config
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path

import structlog
import yaml
from pythonjsonlogger.json import JsonFormatter as PeerFormatter
from pythonjsonlogger.orjson import OrjsonFormatter

import rankfilter

ROUNDS, CALLS = 300, 200
README_CONFIG = Path(__file__).resolve().parent.parent / "examples" / "logging.yaml"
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


def failure(depth=4):
    try:
        return failure(depth - 1) if depth else 1 / 0
    except ZeroDivisionError:
        if depth < 4:
            raise
        return sys.exc_info()


# Kinds of record: the message, the fields beside `step`, and the exception.
RECORDS = {
    "two numbers": ("step %d", {"loss": 0.25}, None),
    "a list": ("step %d", {"losses": [0.25, 0.5, 0.75, 1.0]}, None),
    "a dict": ("step %d", {"metrics": {"loss": 0.25, "accuracy": 0.9, "split": "train"}}, None),
    "non-ASCII text": ("étape %d 完成", {"data": "données"}, None),
    "NaN": ("step %d", {"loss": float("nan")}, None),
    "an exception": ("step %d", {"loss": 0.25}, failure()),
}

log = logging.getLogger("train")
# Every message is new, which is the dearest case for dedup_key.
steps = itertools.count()


def timed(work, items):
    start = time.process_time()
    work(items)
    return (time.process_time() - start) / len(items)


def next_steps():
    return list(itertools.islice(steps, CALLS))


def plain_calls(items):
    for i in items:
        log.info("step %d", i)


def calls_with_fields(items):
    for i in items:
        log.info("step %d", i, extra={"step": i, "loss": 0.25})


def long_calls(text, items):
    for i in items:
        log.info("step %d: %s", i, text)


def formatted(formatter, kind):
    def work(records):
        for record in records:
            formatter.format(record)

    message, fields, exc_info = RECORDS[kind]
    make = partial(log.makeRecord, "train", logging.INFO, __file__, 1, message)
    return timed(work, [make((i,), exc_info, extra={"step": i, **fields}) for i in next_steps()])


def logged(work, set_up):
    """Each round has its own set-up, so that no hook of rankfilter's is in while a peer is timed."""
    with set_up():
        logging.root.setLevel(logging.INFO)
        work(next_steps()[:20])
        cost = timed(work, next_steps())
    rankfilter.reset()
    for handler in logging.root.handlers:
        handler.close()
    logging.root.handlers.clear()
    logging.root.filters.clear()
    gc.collect()  # The hooks come out with the last filter.
    return cost


@contextmanager
def filter_alone(**options):
    logging.root.addHandler(logging.StreamHandler())
    logging.root.addFilter(rankfilter.RankFilter(**options))
    yield


@contextmanager
def readme_yaml():
    logging.config.dictConfig(yaml.safe_load(README_CONFIG.read_text()))
    yield


@contextmanager
def default_set_up(**options):
    rankfilter.configure(**options)
    yield


@contextmanager
def with_basic_config(**options):
    """What most programs are under `rankfilter run`: the default set-up, and a console of their own."""
    rankfilter.configure(**options)
    logging.basicConfig()
    yield


class Masking(logging.Formatter):
    def format(self, record):
        return super().format(record).replace("hunter2", "***")


@contextmanager
def with_a_formatter_subclass(set_up):
    with set_up():
        logging.root.addHandler(console := logging.StreamHandler())
        console.setFormatter(Masking("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        yield


@contextmanager
def shown(set_up):
    os.environ["RANKFILTER_RANKS"] = "all"
    with open("console.log", "w") as console, redirect_stderr(console), set_up():
        yield
    del os.environ["RANKFILTER_RANKS"]


@contextmanager
def peer_filter():
    assert logging.Logger.callHandlers.__name__ == "callHandlers"
    logging.root.addHandler(handler := logging.StreamHandler())
    handler.addFilter(lambda record: record.levelno >= logging.ERROR)
    yield


@contextmanager
def peer_files(*names):
    assert logging.Logger.callHandlers.__name__ == "callHandlers"
    for name in names:
        logging.root.addHandler(handler := logging.FileHandler(name))
        handler.setFormatter(PeerFormatter(**PEER_OPTIONS))
    yield


def written_by_structlog():
    """The set-up that structlog's docs give as its fastest. It bypasses the logging module."""
    import orjson

    def work(items):
        for i in items:
            logger.info("step %d", i, step=i, loss=0.25)

    with open("structlog.jsonl", "ab") as file:
        processors = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            structlog.processors.JSONRenderer(serializer=orjson.dumps),
        ]
        wrapper = structlog.make_filtering_bound_logger(logging.INFO)
        logger = structlog.wrap_logger(structlog.BytesLogger(file), processors, wrapper)
        logger = logger.bind(**PEER_OPTIONS["static_fields"])
        return timed(work, next_steps())


def compare(title, ours, peer, rounds=ROUNDS):
    if sys.argv[1:] and sys.argv[1] not in title:
        return
    times = [(ours(), peer()) for _ in range(rounds)]
    mine, theirs = (min(side) * 1e6 for side in zip(*times, strict=True))
    print(f"  {title:<52}{mine:7.2f} us {theirs:7.2f} us {mine / theirs:6.2f}")


def import_cost():
    code = (
        "import logging, time; start = time.process_time(); from rankfilter import RankFilter;"
        "print(time.process_time() - start)"
    )
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": os.getcwd()}
    best = min(float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(15))
    print(f"Importing RankFilter, after logging: {best * 1e3:.1f} ms")


def main():
    print(f"Python {platform.python_version()} on {platform.machine()}\n{'':<54}   ours       peer     ratio")
    print("A dropped call without rank files, beside a filter on a handler")
    for title, set_up in [
        ("dropped: the filter alone", filter_alone),
        ("dropped: the filter with a backlog", partial(filter_alone, backlog=20)),
        ("dropped: configure()", default_set_up),
    ]:
        compare(title, partial(logged, plain_calls, set_up), partial(logged, plain_calls, peer_filter))

    print("format(), beside python-json-logger's JsonFormatter")
    ours, peer = rankfilter.JsonFormatter(), PeerFormatter(**PEER_OPTIONS)
    for kind in RECORDS:
        compare(f"format: {kind}", partial(formatted, ours, kind), partial(formatted, peer, kind))
    ours, peer = (partial(formatted, each, "two numbers") for each in (ours, OrjsonFormatter(**PEER_OPTIONS)))
    compare("format: two numbers, beside its OrjsonFormatter", ours, peer)

    print("A call into a file, beside a FileHandler with that JsonFormatter")
    write = partial(logged, calls_with_fields)
    peer = partial(write, partial(peer_files, "peer.jsonl"))
    compare("quiet rank: the README's YAML", partial(write, readme_yaml), peer)
    compare("quiet rank: the default set-up", partial(write, partial(default_set_up, log_dir="logs")), peer)
    compare("quiet rank: the same, and basicConfig()", partial(write, partial(with_basic_config, log_dir="logs")), peer)
    compare("structlog, which bypasses logging", written_by_structlog, peer)

    print("A call into a file and onto the console, beside two such handlers")
    peer = partial(write, partial(peer_files, "peer.jsonl", "peer-console.log"))
    for title, set_up in [("the default set-up", default_set_up), ("the same, and basicConfig()", with_basic_config)]:
        compare(f"shown rank: {title}", partial(write, partial(shown, partial(set_up, log_dir="logs"))), peer)

    print("A call into a file, where both sides also have a console with a Formatter subclass")
    ours = partial(with_a_formatter_subclass, partial(default_set_up, log_dir="logs"))
    theirs = partial(shown, partial(with_a_formatter_subclass, partial(peer_files, "peer.jsonl")))
    compare("subclass: quiet rank", partial(write, ours), partial(write, theirs))
    compare("subclass: shown rank", partial(write, partial(shown, ours)), partial(write, theirs))

    print("The same, for a line of token ids that the formatter masks")
    for count in (70, 700, 7000):
        work = partial(logged, partial(long_calls, f"hunter2 {[n * 7919 % 50_000 for n in range(count)]}"))
        compare(f"long line: {count} ids", partial(work, ours), partial(work, theirs), rounds=ROUNDS // 10)
    if not sys.argv[1:]:
        import_cost()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        main()
