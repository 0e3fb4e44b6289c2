import gc
import logging
import os
import weakref

import pytest

from rankfilter import RankFilter, set_identity

import jobs


@pytest.fixture(params=["root", "handler"])
def install(request, console):
    """The rule is the same in both places, though on root most records are never built."""

    def install(*args, **options):
        (logging.root if request.param == "root" else console).addFilter(RankFilter(*args, **options))

    return install


def speakers(console, log):
    for _ in jobs.each_rank():
        log.warning("hello")
    return [record["rank"] for record in console.records]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, [0]),
        ({"ranks": [0, 7]}, [0, 7]),
        ({"ranks": "0-2, 5"}, [0, 1, 2, 5]),
        ({"ranks": ["1-2", "last"]}, [1, 2, 7]),
        ({"ranks": -1}, [7]),
        ({"ranks": "ALL"}, list(range(8))),
        ({"ranks": "none"}, []),
        ({"ranks": "6-999999999999"}, [6, 7]),
        ({"per": "node"}, [0, 4]),
        ({"per": "node", "ranks": "last"}, [3, 7]),
        ({"per": "role"}, [0, 6]),
        ({"per": "role", "ranks": "last"}, [5, 7]),
        ({"roles": {"producer": "all"}}, [0, 6, 7]),
        ({"roles": {"producer": 1, "trainer": "none"}}, [7]),
    ],
)
def test_chosen_ranks_are_shown(install, console, log, options, shown):
    install(**options)
    assert speakers(console, log) == shown


@pytest.mark.parametrize(("value", "shown"), [("all", list(range(8))), ("2,3", [2, 3]), ("", [0, 4, 6, 7])])
def test_variable_replaces_ranks_per_and_roles(install, console, log, value, shown):
    os.environ["RANKFILTER_RANKS"] = value
    install(per="node", roles={"producer": "all"})
    assert speakers(console, log) == shown


@pytest.mark.parametrize(
    ("variables", "options", "kept"),
    [
        ({}, {}, True),
        ({}, {"ranks": 3}, True),
        ({}, {"ranks": "none"}, False),
        ({"NODE_RANK": "1"}, {}, False),
        ({"NODE_RANK": "1"}, {"ranks": [0, 3]}, True),
        ({"NODE_RANK": "1"}, {"per": "node"}, True),
        ({"RANK": "1"}, {"ranks": "last"}, True),
        ({"RANK": "1"}, {"per": "role"}, False),
        ({"RANK": "1", "RANKFILTER_ROLE": "critic"}, {"per": "role"}, True),
    ],
)
def test_record_is_kept_unless_its_rank_is_known_not_to_be_shown(install, console, log, variables, options, kept):
    os.environ.update(variables)
    install(**options)
    log.info("hello")
    assert bool(console.records) == kept


def test_error_on_quiet_rank_reaches_console(install, console, log, quiet):
    install()
    for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL):
        log.log(level, "level %d", level)
    log.info("for all", extra={"all_ranks": True})
    log.info("not for all", extra={"all_ranks": False})
    assert console.messages == ["level 40", "level 50", "for all"]
    assert "all_ranks" not in console.records[-1]


def test_nearest_named_logger_sets_the_quiet_level(install, console, quiet):
    install(quiet_level="warning", loggers={"test.data": "INFO", "test.data.cache": logging.ERROR})
    for name in ("test", "test.data", "test.data.reader", "test.database", "test.data.cache.lru"):
        logging.getLogger(name).info("%s info", name)
        logging.getLogger(name).warning("%s warning", name)
    assert console.messages == [
        *("test warning", "test.data info", "test.data warning"),
        *("test.data.reader info", "test.data.reader warning", "test.database warning"),
    ]


def test_late_rank_counts_from_the_next_record(install, console, log):
    install()
    log.info("unknown")
    os.environ["RANK"] = "1"
    log.info("quiet")
    set_identity(rank=0)
    log.info("shown")
    assert [(record["message"], record["rank"]) for record in console.records] == [
        ("unknown", None),
        ("shown", 0),
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"ranks": "0..3"}, "ranks: cannot read '0..3'; use a number, a list, a range like '0-3,8'"),
        *(({"ranks": bad}, "ranks: cannot read") for bad in ("3-1", -2, 1.5, None, "", "0,,1", [[0]])),
        ({"ranks": False}, "YAML reads no"),
        ({"per": "host"}, "per: cannot read 'host'; use 'job', 'node' or 'role'"),
        ({"roles": ["a"]}, "roles: expected a mapping"),
        ({"roles": {"a": "some"}}, "roles.a: cannot read 'some'"),
        ({"quiet_level": "CRITICAL"}, "quiet_level: 'CRITICAL' would hide errors"),
        ({"quiet_level": "LOUD"}, "quiet_level: cannot read 'LOUD'"),
        ({"loggers": {"a": 41}}, "loggers.a: 41 would hide errors"),
        *(({"backlog": bad}, "backlog: expected a number") for bad in (-1, True, "5")),
    ],
)
def test_bad_option_is_refused_by_name(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        RankFilter(**options)


def test_bad_variable_is_refused_by_name():
    os.environ["RANKFILTER_RANKS"] = "first"
    with pytest.raises(ValueError, match="RANKFILTER_RANKS: cannot read 'first'"):
        RankFilter()


def backlog(record):
    return [entry["message"] for entry in record.get("backlog", [])]


def test_next_error_carries_the_last_dropped_records_once(install, console, log, quiet):
    install(backlog=2, loggers={"test.loud": "INFO"})
    for step in range(5):
        log.info("step %d", step)
    logging.getLogger("test.loud").info("no error")
    log.error("first", extra={"backlog": "mine"})
    log.error("second")
    assert [backlog(record) for record in console.records] == [[], ["step 3", "step 4"], []]
    error = console.records[1]
    assert error["extra_backlog"] == "mine"
    assert error["backlog"][0] == {"timestamp": error["backlog"][0]["timestamp"], "level": "INFO"} | {
        "logger": "test.job",
        "message": "step 3",
    }
    assert error["backlog"][0]["timestamp"] <= error["timestamp"]


def test_backlog_keeps_no_object_and_calls_no_method(install, console, log, quiet):
    calls = []

    def spy(self, *args):
        calls.append(self)
        raise AssertionError

    methods = ("__str__", "__repr__", "__float__", "__index__", "__bool__", "__eq__", "__len__", "__format__")
    spy_class = type("Spy", (), dict.fromkeys(methods, spy))
    logging.root.handlers[:] = [console]  # pytest's handlers would format the records.
    install(backlog=10)
    thing = spy_class()
    alive = weakref.ref(thing)
    log.info("loss %.3f at %05d, %r 100%%", thing, 7, "x", extra={"field": thing})
    log.info("%(a)s and %(b)d", {"a": 1.5, "b": thing})
    log.info("%s", [thing])
    log.info(thing)
    log.info("%d", "no number", 2)
    del thing
    gc.collect()
    assert alive() is None
    log.error("now")
    assert calls == []
    assert backlog(console.records[0]) == [
        *("loss <Spy> at 00007, 'x' 100%", "1.5 and <Spy>", "<list>", "<Spy>"),
        "no number [unused arguments: 2]",
    ]


def test_filter_on_two_handlers_remembers_a_record_once(console, make_console, log, quiet):
    other, shared = make_console(), RankFilter(backlog=5)
    logging.root.addHandler(other)
    console.addFilter(shared)
    other.addFilter(shared)
    log.info("once")
    log.error("now")
    assert backlog(console.records[0]) == backlog(other.records[0]) == ["once"]


def test_filter_on_a_handler_affects_no_other(console, make_console, log, quiet):
    logging.root.addHandler(other := make_console())
    console.addFilter(RankFilter())
    log.info("hello")
    assert (console.messages, other.messages) == ([], ["hello"])
