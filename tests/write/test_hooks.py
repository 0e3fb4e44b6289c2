"""The filter on the root logger governs the whole process, and disturbs nothing else."""

import copy
import inspect
import logging
import logging.config
import logging.handlers
import os
import pickle
import queue
from pathlib import Path

import pytest

from rankfilter import RankFilter, context

import jobs


@pytest.fixture
def governed(console, quiet):
    rule = RankFilter()
    logging.root.addFilter(rule)
    return rule


def private_logger(name, handler):
    logger = logging.getLogger(name)
    logger.propagate = False
    logger.handlers[:] = [handler] if handler else []
    return logger


def say(logger):
    logger.info("info")
    logger.error("error")


def test_it_governs_root_named_and_private_loggers_and_later_handlers(governed, console, make_console, log):
    logging.root.addHandler(later := make_console())
    private = private_logger("test.private", own := make_console())
    for logger in (logging.root, log, private, private.getChild("child")):
        say(logger)
    assert console.messages == later.messages == own.messages == ["error", "error"]


def test_it_outlasts_basic_config_and_dict_config():
    result = jobs.python(
        jobs.SET_UP,
        """
        logging.basicConfig(force=True, level="INFO", format="basic %(message)s")
        log.info("info"), log.error("error")
        logging.config.dictConfig({
            "version": 1, "disable_existing_loggers": False,
            "handlers": {"h": {"class": "logging.StreamHandler"}}, "root": {"handlers": ["h"]},
        })
        log.info("info"), log.error("error")
        """,
        env={"RANK": 1},
    )
    assert result.stderr == "basic error\nerror\n"


def test_newest_filter_wins_and_removing_all_restores_logging(governed, console, log):
    logging.root.addFilter(newer := RankFilter(ranks=1))
    log.info("named"), logging.info("root")
    logging.root.removeFilter(newer)
    log.info("dropped"), logging.info("dropped")
    logging.root.removeFilter(governed)
    log.info("as it was")
    assert console.messages == ["named", "root", "as it was"]


def test_hooks_come_out_with_the_last_filter():
    jobs.python("""
        import logging, rankfilter
        before = dict(vars(logging.Logger)), dict(vars(logging.RootLogger))
        logging.root.addFilter(rankfilter.RankFilter(backlog=3))
        assert (vars(logging.Logger), vars(logging.RootLogger)) != before
        logging.root.filters.clear()
        assert (vars(logging.Logger), vars(logging.RootLogger)) == before
    """)


def test_copied_filter_and_subclass_govern_too(console, log, quiet):
    class AlsoProgress(RankFilter):
        def filter(self, record):
            return record.msg == "progress" or super().filter(record)

    logging.root.addFilter(pickle.loads(pickle.dumps(copy.deepcopy(RankFilter(backlog=2)))))
    say(log)
    logging.root.addFilter(AlsoProgress())
    log.info("progress"), log.info("other")
    assert console.messages == ["error", "progress"]
    assert len(console.records[0]["backlog"]) == 1


def test_other_filters_still_see_their_records(governed, console, log):
    seen = []
    log.addFilter(lambda record: seen.append(record.msg) or True)
    logging.root.filters.insert(0, lambda record: seen.append(record.msg) or False)
    log.info("named"), logging.info("root"), logging.error("refused")
    assert (seen, console.messages) == (["named", "root", "refused"], [])


@pytest.mark.parametrize("rank", ["0", "1"])
def test_exempt_handler_gets_every_record_exactly_once(governed, make_console, log, rank):
    os.environ["RANK"] = rank
    everything = make_console()
    everything.all_ranks = True
    logging.root.addHandler(everything)
    log.addHandler(everything)
    for logger in (logging.root, log, private_logger("test.private", make_console())):
        say(logger)
    assert everything.messages == ["info", "error"] * 3


def test_exempt_handler_on_a_named_logger_and_one_that_has_the_filter_too(governed, make_console, log):
    plain, filtered = make_console(), make_console()
    plain.all_ranks = filtered.all_ranks = True
    filtered.addFilter(governed)
    log.handlers[:] = [plain, filtered]
    say(log)
    assert (plain.messages, filtered.messages) == (["info", "error"], ["error"])


def test_record_that_a_handler_forwards_to_root_reaches_the_exempt_handler_once(governed, console, make_console):
    forward, everything = logging.Handler(), make_console()
    forward.emit, everything.all_ranks = logging.root.handle, True
    logging.root.addHandler(everything)
    say(private_logger("test.forwarded", forward))
    assert (console.messages, everything.messages) == (["error"], ["info", "error"])


def test_data_channels_are_neither_filtered_nor_copied(governed, console, make_console):
    class Collector(logging.NullHandler):
        def handle(self, record):
            collected.append(record.msg)

    collected, console.all_ranks = [], True
    say(private_logger("test.channel", Collector()))
    assert (collected, console.messages) == (["info", "error"], [])


def test_last_resort_still_speaks_for_a_logger_without_handlers(governed, console, capsys):
    console.all_ranks = True
    private = private_logger("test.bare", None)
    private.warning("dropped"), private.error("error")
    assert (capsys.readouterr().err, console.messages) == ("error\n", ["dropped", "error"])


def test_levels_answer_alike_on_every_rank(governed, log):
    assert log.isEnabledFor(logging.DEBUG)
    assert (log.getEffectiveLevel(), logging.root.manager.disable) == (logging.DEBUG, 0)


@pytest.mark.parametrize("rank", ["0", "1"])
def test_records_name_their_caller(governed, caplog, log, rank):
    def helper():
        log.error("two up", stacklevel=2, stack_info=True)

    os.environ["RANK"] = rank
    line = inspect.currentframe().f_lineno + 1
    log.error("direct"), helper(), logging.error("root"), logging.LoggerAdapter(log, {}).exception("adapter")
    places = {(record.pathname, record.lineno, record.funcName) for record in caplog.records}
    assert (len(caplog.records), places) == (4, {(__file__, line, "test_records_name_their_caller")})


def test_handler_that_walks_the_stack_finds_the_caller(governed, log):
    class Intercept(logging.Handler):
        def emit(self, record):
            frame = inspect.currentframe().f_back
            while frame.f_code.co_filename == logging.__file__:
                frame = frame.f_back
            callers.append(frame.f_code.co_filename)

    callers = []
    log.addHandler(Intercept())
    log.error("error")
    assert callers == [__file__]


def test_caplog_works_on_a_shown_rank(governed, caplog, log):
    os.environ["RANK"] = "0"
    say(log)
    assert caplog.messages == ["info", "error"]


@pytest.mark.parametrize("order", ["sentry(); ours()", "ours(); sentry()", "ours(); sentry(); ours()"])
def test_sentry_and_the_filter_both_work_in_any_order(order):
    result = jobs.python(
        f"""
        import logging, rankfilter, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []
        class Nowhere(sentry_sdk.Transport):
            def capture_envelope(self, envelope): pass
        def sentry():
            integration = LoggingIntegration(level=logging.INFO, event_level=logging.ERROR)
            sentry_sdk.init(transport=Nowhere, default_integrations=False, integrations=[integration],
                            before_send=lambda event, hint: events.append(event),
                            send_client_reports=False, auto_session_tracking=False)
        def ours():
            logging.root.addFilter(rankfilter.RankFilter(backlog=5))
        logging.basicConfig(level="INFO", format="%(message)s")
        {order}
        log = logging.getLogger("job")
        log.warning("crumb"), log.error("error")
        [event] = events
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == ["crumb"]
        assert len(event["extra"]["backlog"]) == 1
        logging.root.filters.clear()
        log.info("as it was"), log.error("again")
        assert len(events) == 2
        """,
        env={"RANK": 1},
    )
    assert result.stderr == "error\nas it was\nagain\n"


def test_stamps_through_a_queue_are_the_producers(governed, make_console, log):
    far_end, channel = make_console(), queue.Queue()
    logging.root.handlers[:] = [logging.handlers.QueueHandler(channel)]
    with context(step=7):
        try:
            raise KeyError("gone")
        except KeyError:
            log.exception("two\nlines")
    os.environ["RANK"] = "0"
    listener = logging.handlers.QueueListener(channel, far_end)
    listener.start()
    listener.stop()
    [record] = far_end.records
    assert (record["rank"], record["step"], record["message"]) == (1, 7, "two\nlines")
    assert (record["exc_type"], record["exc_message"]) == ("KeyError", "'gone'")
    assert record["exc_info"].startswith("Traceback")


def test_one_listener_keeps_several_ranks_apart():
    result = jobs.python("""
        import logging, logging.handlers, multiprocessing, os, rankfilter

        def rank(number, channel):
            os.environ.update(RANK=str(number), WORLD_SIZE="3")
            handler = logging.handlers.QueueHandler(channel)
            handler.all_ranks = True
            logging.basicConfig(level="INFO", handlers=[handler], format="%(message)s")
            logging.root.addFilter(rankfilter.RankFilter())
            logging.info("same"), logging.info("same")
            if number == 2:
                logging.error("error")

        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            channel, console = spawn.Queue(), rankfilter.ConsoleHandler()
            console.addFilter(rankfilter.RankFilter(backlog=5))
            console.setFormatter(rankfilter.JsonFormatter())
            file = rankfilter.RankFileHandler("logs/{rank}.jsonl")
            listener = logging.handlers.QueueListener(channel, console, file)
            listener.start()
            for number in range(3):
                process = spawn.Process(target=rank, args=(number, channel))
                process.start(), process.join()
            listener.stop()
    """)
    first, second = jobs.read("logs/0.jsonl"), jobs.read("logs/1.jsonl")
    *shown, error = jobs.records(result.stderr)
    assert (shown, error["rank"], "backlog" in error) == (first, 2, False)
    assert first[0]["pid"] != second[0]["pid"]
    keys = [record["dedup_key"] for record in first]
    assert len(set(keys)) == 2
    assert keys == [record["dedup_key"] for record in second]


def test_pickled_record_needs_no_rankfilter(console, quiet, log):
    logging.root.addHandler(logging.handlers.QueueHandler(sent := queue.Queue()))
    logging.root.addFilter(RankFilter(backlog=1))
    say(log)
    error = sent.get_nowait()
    assert error.backlog
    assert b"rankfilter." not in pickle.dumps(error)


@pytest.mark.torch
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.exhaustive
def test_compiled_code_has_no_more_graph_breaks_than_without_us(rank):
    code = """
        import logging, torch
        from torch._dynamo.utils import counters
        logging.basicConfig(level="INFO")

        @torch.compile(backend="eager")
        def step(x):
            y = x.sum() + 1
            logging.getLogger("job").info("inside %d", 1)
            return y * 2

        step(torch.ones(2))
        print(sum(counters["graph_break"].values()))
    """
    plain, ours = (run(code, env={"RANK": rank}) for run in (jobs.python, jobs.under_run))
    assert 0 < int(ours.stdout) <= int(plain.stdout)
    assert "rankfilter" not in ours.stderr
    assert "inside 1" in jobs.messages(jobs.read(f"logs/default-{rank}.jsonl"))


@pytest.mark.torch
def test_torch_trace_and_compiled_code_work_on_a_quiet_rank():
    result = jobs.python(
        jobs.SET_UP,
        """
        import torch

        @torch.compile(backend="eager")
        def step(x):
            y = x.sum() + 1
            log.info("inside", extra={"y": y})
            return y * 2

        assert step(torch.ones(2)) == 6
        """,
        env={"RANK": 1, "TORCH_TRACE": "trace"},
    )
    [trace] = Path("trace").glob("*.log")
    assert "dynamo_start" in trace.read_text()
    assert jobs.records(result.stderr) == []
    found = jobs.read("logs/default-1.jsonl")
    assert "torch.__trace" not in {record["logger"] for record in found}
    assert [record["y"] for record in found if record["logger"] == "job"] == [3]
