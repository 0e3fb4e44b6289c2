"""A call that nobody would get returns early, yet each change to logging counts from the next record on."""

import io
import logging
import os
import sys
from pathlib import Path

import pytest

from rankfilter import JsonFormatter, RankFileHandler, RankFilter, TextFormatter

import jobs

pytestmark = pytest.mark.usefixtures("quiet")


@pytest.fixture
def handler():
    """Makes a plain handler the root logger's only one. pytest adds its own just before the test runs."""

    def make(handler):
        logging.root.handlers[:], logging.root.filters[:] = [handler], [RankFilter()]
        logging.root.setLevel(logging.INFO)
        made.append(handler)
        return handler

    made = []
    yield make
    for each in made:
        each.close()


def exempt():
    handler = logging.StreamHandler(io.StringIO())
    handler.all_ranks = True
    return handler


def made_and_shown(make, handler):
    return lambda *arguments: handler.handle(record := make(*arguments)) and record


CHANGES = {
    "a handler on root": lambda log, plain, new: logging.root.addHandler(new),
    "a new list on root": lambda log, plain, new: setattr(logging.root, "handlers", [new]),
    "a handler on the logger": lambda log, plain, new: log.addHandler(new),
    "a handler on its parent": lambda log, plain, new: logging.getLogger("test").addHandler(new),
    "a mark": lambda log, plain, new: (plain.setStream(new.stream), setattr(plain, "all_ranks", True)),
    "a filter": lambda log, plain, new: log.addFilter(new.handle),
    "another rank": lambda log, plain, new: (plain.setStream(new.stream), os.environ.update(RANK="0", LOCAL_RANK="0")),
    "a filter on the handler": lambda log, plain, new: plain.addFilter(new.handle),
    "a record factory": lambda log, plain, new: setattr(log, "makeRecord", made_and_shown(log.makeRecord, new)),
    "no rank filter": lambda log, plain, new: (plain.setStream(new.stream), logging.root.filters.clear()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_counts_from_the_next_record(change, handler, log):
    plain, new = handler(logging.StreamHandler(sys.__stderr__)), exempt()
    log.info("dropped"), log.info("dropped")
    CHANGES[change](log, plain, new)
    log.info("seen")
    assert new.stream.getvalue() == "seen\n"


def test_record_is_not_even_made(handler, log):
    handler(logging.StreamHandler(sys.__stderr__))
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(frame.f_code.co_name))
    log.info("dropped", extra={"step": 1})
    sys.setprofile(None)
    assert "info" in calls and "makeRecord" not in calls


def test_kept_record_still_names_its_caller():
    code = """
        import logging, rankfilter
        logging.basicConfig(format="%(funcName)s")
        logging.root.addFilter(rankfilter.RankFilter())
        def inner():
            logging.error("a"), logging.getLogger("job").error("b"), logging.getLogger("job").error("c", stacklevel=2)
        def outer():
            inner()
        outer()
    """
    assert jobs.python(code, env={"RANK": 1}).stderr.split() == ["inner", "inner", "outer"]


def test_mask_that_is_added_later_counts_for_the_file_and_the_backlog(handler, log):
    def mask(record):
        record.msg = record.msg.replace("secret", "***")
        return True

    file = handler(RankFileHandler("{rank}.jsonl", stacks=False))
    logging.root.addHandler(console := logging.StreamHandler(io.StringIO()))
    log.info("first"), log.info("second")
    console.addFilter(mask)
    log.info("a secret"), log.error("trouble")
    file.close()
    assert jobs.messages(jobs.read("1.jsonl")) == ["first", "second", "a ***", "trouble"]
    assert "secret" not in Path("1.jsonl").read_text()


@pytest.mark.parametrize("formatter", [JsonFormatter("%(funcName)s"), TextFormatter("%(funcName)s")])
def test_format_that_names_the_caller_gets_it_every_time(formatter, handler, log):
    handler(RankFileHandler("{rank}.log", stacks=False)).setFormatter(formatter)
    log.info("first"), log.info("second")
    assert Path("1.log").read_text().count("test_format_that_names_the_caller") == 2


@pytest.mark.parametrize("name", ["name", "message", "args"])
def test_extra_that_clashes_raises_on_a_quiet_rank_too(name, handler, log):
    handler(logging.StreamHandler(sys.__stderr__))
    log.info("dropped"), log.info("dropped")
    with pytest.raises(KeyError, match="Attempt to overwrite"):
        log.info("dropped", extra={name: "x"})
