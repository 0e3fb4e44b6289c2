import os
import pty
import sys
from pathlib import Path

import pytest

from rankfilter import capture

import jobs

START = "import logging, os, sys, rankfilter\nlog = logging.getLogger('job')"
CONFIGURE = "rankfilter.configure(log_dir='logs')"
both_ranks = pytest.mark.parametrize("rank", [0, 1])


def console(result):
    """The console's records. There must be nothing else on it."""
    assert result.stdout == ""
    return [jobs.strict(line) for line in result.stderr.splitlines()]


def rank_file(rank):
    return jobs.read(f"logs/default-{rank}.jsonl")


LIBRARIES = """
    private, both, plain = map(logging.getLogger, ["private", "both", "plain"])
    private.propagate = plain.propagate = False
    private.addHandler(logging.StreamHandler(sys.stdout))
    private.handlers[0].setFormatter(logging.Formatter("%(name)s: %(message)s"))
    private.addHandler(logging.FileHandler("library.log"))
    both.addHandler(logging.StreamHandler())
"""


@both_ranks
@pytest.mark.parametrize("set_up", [CONFIGURE, jobs.SET_UP + "rankfilter.capture()"], ids=["default", "dictConfig"])
@pytest.mark.parametrize("order", [1, -1], ids=["imported after", "imported before"])
def test_libraries_say_each_line_once_in_our_format_and_keep_their_streams_and_files(rank, set_up, order):
    say = "for logger in (private, both, plain): logger.warning('warning'), logger.error('error')"
    result = jobs.python(START, *[set_up, LIBRARIES][::order], say, env={"RANK": rank})
    shown = ["warning", "error"][rank:]
    for output, loggers in [(result.stdout, ["private"]), (result.stderr, ["both", "plain"])]:
        lines = [(line["logger"], line["message"]) for line in map(jobs.strict, output.splitlines())]
        assert lines == [(logger, message) for logger in loggers for message in shown]
    assert Path("library.log").read_text().split() == shown
    assert jobs.messages(rank_file(rank)) == ["warning", "error"] * 3


def test_level_of_a_librarys_console_still_counts_and_switching_off_gives_it_back():
    code = """
        private.handlers[0].setLevel("WARNING")
        private.info("hidden"), private.warning("ours")
        rankfilter.capture(libraries=False)
        private.warning("theirs")
    """
    result = jobs.python(START, CONFIGURE, LIBRARIES, code)
    ours, theirs = result.stdout.splitlines()
    assert (jobs.messages(ours), theirs, result.stderr) == (["ours"], "private: theirs", "")


def test_capture_works_with_the_filter_on_a_handler():
    set_up = """
        logging.basicConfig(format="ours %(message)s")
        logging.root.handlers[0].addFilter(rankfilter.RankFilter())
        rankfilter.capture()
    """
    result = jobs.python(START, set_up, LIBRARIES, "private.warning('a'), private.error('b')", env={"RANK": 1})
    assert (result.stdout, result.stderr) == ("ours b\n", "")


@both_ranks
def test_warnings_become_records(rank):
    disable = "logging.getLogger('py.warnings'); import logging.config; logging.config.dictConfig({'version': 1})"
    result = jobs.python(START, CONFIGURE, disable, "import warnings; warnings.warn('old')", env={"RANK": rank})
    [record] = rank_file(rank)
    assert (record["logger"], "UserWarning: old" in record["message"]) == ("py.warnings", True)
    assert console(result) == [record][rank:]


CRASH = """
    def crash(*args):
        raise KeyError("gone")
"""
CHILD = """
    import multiprocessing
    if __name__ == "__main__":
        child = multiprocessing.get_context({!r}).Process(target=crash)
        child.start(), child.join()
        sys.exit(child.exitcode)
"""


def check_crash(records, level="CRITICAL"):
    [record] = records
    assert (record["level"], record["exc_type"], record["exc_message"]) == (level, "KeyError", "'gone'")
    assert "in crash" in record["exc_info"]


@pytest.mark.parametrize(
    ("where", "status"),
    [
        ("crash()", 1),
        ("log.disabled = True; logging.disable(); crash()", 1),
        ("import threading; threading.Thread(target=crash).start()", 0),
        *((CHILD.format(method), 1) for method in ("fork", "spawn", "forkserver")),
    ],
    ids=["main", "logging off", "thread", "fork", "spawn", "forkserver"],
)
def test_uncaught_exception_is_one_critical_record(where, status):
    result = jobs.python(START, CONFIGURE, CRASH, where, status=status, env={"RANK": 1})
    check_crash(console(result))
    check_crash(rank_file(1))


def test_child_that_sets_logging_up_itself_logs_its_crash_too():
    code = f"def crash():\n    {CONFIGURE}\n    raise KeyError('gone')"
    result = jobs.python(START, code, CHILD.format("spawn"), status=1, env={"RANK": 1})
    check_crash(jobs.records(result.stderr))
    assert result.stderr.count("Traceback") == 1
    assert jobs.read("logs/default-1.jsonl", notes=True)[-1]["outcome"] == "exception"


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("raise KeyboardInterrupt", -2)])
def test_exit_status_is_unchanged(ending, status):
    result = jobs.python(START, CONFIGURE, ending, status=status)
    assert jobs.messages(console(result)) == ["uncaught KeyboardInterrupt"] * (status == -2)


def test_earlier_hook_still_runs_but_does_not_print_the_traceback_again():
    hook = "sys.excepthook = lambda *args: (sys.__excepthook__(*args), open('reported', 'w'))"
    check_crash(console(jobs.python(START, hook, CONFIGURE, CRASH, "crash()", status=1)))
    assert Path("reported").exists()


def test_later_hook_shows_the_crash_and_the_file_still_gets_it():
    hook = "sys.excepthook = lambda *args: print('pretty')"
    result = jobs.python(START, CONFIGURE, hook, CRASH, "crash()", status=1, env={"RANK": 1})
    assert (result.stdout, result.stderr) == ("pretty\n", "")
    check_crash(rank_file(1))


@pytest.mark.parametrize("set_up", ["", "logging.basicConfig(filename='own.log')"])
def test_crash_warning_and_loguru_show_once_where_logging_has_no_console(set_up):
    say = "import loguru, warnings; loguru.logger.info('a' + 'b'), warnings.warn('c' + 'd'), crash()"
    result = jobs.python(START, set_up, "rankfilter.capture()", CRASH, say, status=1)
    assert [result.stderr.count(text) for text in ("in crash", " - ab", ": cd")] == [1, 1, 1]


def test_crash_is_printed_if_the_consoles_filter_refuses_it():
    set_up = "logging.basicConfig(), logging.root.handlers[0].addFilter(logging.Filter('mine')), rankfilter.capture()"
    assert jobs.python(START, set_up, CRASH, "crash()", status=1).stderr.count("in crash") == 1


def test_child_that_handles_its_exception_and_exits_has_not_crashed():
    code = f"def crash():\n    {CONFIGURE}\n    try: 1 / 0\n    except Exception: sys.exit(3)"
    assert console(jobs.python(START, code, CHILD.format("fork"), status=3, env={"RANK": 1})) == []


@pytest.mark.parametrize("set_up", [CONFIGURE, jobs.SET_UP], ids=["captured", "not captured"])
@pytest.mark.parametrize(
    "guarded",
    [
        "with rankfilter.log_errors(), rankfilter.log_errors(): crash()",
        "rankfilter.log_errors()(crash)()",
        "list(rankfilter.log_errors()(generator)())",
        "asyncio.run(rankfilter.log_errors()(coroutine)())",
    ],
)
def test_log_errors_comes_before_the_clean_up_and_is_not_repeated(set_up, guarded):
    code = f"""
        import asyncio
        def generator(): yield crash()
        async def coroutine(): crash()
        try:
            {guarded}
        finally:
            log.error("cleaning up")
    """
    *crash, clean_up = console(jobs.python(START, set_up, CRASH, code, status=1, env={"RANK": 1}))
    check_crash(crash, "ERROR")
    assert clean_up["message"] == "cleaning up"


def test_log_errors_passes_results_and_exits_through_and_captures_nothing_else():
    code = """
        assert rankfilter.log_errors()(lambda x: x + 1)(1) == 2
        try:
            with rankfilter.log_errors():
                sys.exit(0)
        except SystemExit:
            crash()
    """
    result = jobs.python(START, jobs.SET_UP, CRASH, code, status=1)
    assert (jobs.records(result.stderr), result.stderr.count("in crash")) == ([], 1)


@both_ranks
@pytest.mark.parametrize("order", [1, -1], ids=["imported after", "imported before"])
def test_quiet_rank_draws_no_bar_but_still_counts(rank, order):
    code = """
        with tqdm(total=3, desc="first") as bar, open("bar.txt", "w") as file:
            bar.update(2)
            assert bar.n == 2 and tqdm(disable=None).disable
            list(tqdm(range(3), "second", None, True, sys.stdout)), list(tqdm(range(3), file=file))
    """
    result = jobs.python(START, *[CONFIGURE, "from tqdm.auto import tqdm"][::order], code, env={"RANK": rank})
    assert ("first" in result.stderr, "second" in result.stdout) == (rank == 0, rank == 0)
    assert rank == 0 or result.stdout + result.stderr == ""
    assert "3/3" in Path("bar.txt").read_text()


@both_ranks
@pytest.mark.parametrize(
    "steps",
    [
        [CONFIGURE, "from loguru import logger"],
        ["from loguru import logger", CONFIGURE],
        [CONFIGURE, "from loguru import logger; logger.remove(0); logger.add(sys.stderr)"],
        [
            CONFIGURE,
            "import copy, loguru; loguru.logger.remove(); logger = copy.deepcopy(loguru.logger)",
            "logger.add(sys.stderr); rankfilter.capture(loguru=logger)",
        ],
    ],
    ids=["imported after", "imported before", "own sinks", "private"],
)
def test_loguru_goes_through_the_same_rule_and_format(rank, steps):
    say = """
        logger.add("own.log", format="{message}")
        logger.bind(step=4, name="x").success("100% of {}", "it")
        logger.opt(exception=KeyError("gone")).error("error")
    """
    result = jobs.python(START, *steps, say, env={"RANK": rank})
    success, error = rank_file(rank)
    assert console(result) == [success, error][rank:]
    assert [success[name] for name in ("level", "message", "step", "extra_name")] == ["SUCCESS", "100% of it", 4, "x"]
    assert (error["logger"], error["exc_type"]) == ("__main__", "KeyError")
    assert Path("own.log").read_text().startswith("100% of it\nerror\n")


@pytest.mark.parametrize(
    ("set_up", "said"),
    [
        (CONFIGURE, ["debug", "info"]),
        ("rankfilter.configure(log_dir='logs', level='INFO')", ["info"]),
        (f"{CONFIGURE}, logging.getLogger('__main__').setLevel('ERROR')", []),
    ],
    ids=["default", "asked for", "set on the logger"],
)
def test_only_a_level_that_someone_chose_hides_a_line_of_loguru(set_up, said):
    say = "from loguru import logger; logger.debug('debug'), logger.info('info')"
    result = jobs.python(START, set_up, say, env={"RANK": 0})
    assert jobs.messages(console(result)) == jobs.messages(rank_file(0)) == said


def test_field_of_loguru_is_kept_beside_one_of_the_programs_record_factory():
    code = """
        from loguru import logger
        def make_record(*args, **kwargs):
            record = logging.LogRecord(*args, **kwargs)
            record.job = "of logging"
            return record
        logging.setLogRecordFactory(make_record)
        logger.bind(job="of loguru").info("said")
    """
    [record] = console(jobs.python(START, CONFIGURE, code, env={"RANK": 0}))
    assert (record["job"], record["extra_job"]) == ("of logging", "of loguru")


def test_program_that_hands_logging_to_loguru_says_each_line_once():
    code = """
        from loguru import logger
        class Intercept(logging.Handler):
            def emit(self, record):
                logger.log(record.levelname, record.getMessage())
        logging.basicConfig(handlers=[Intercept()], level="INFO", force=True)
        logger.add("own.log", format="{message}")
        private = logging.getLogger("private")
        private.handlers, private.propagate = [Intercept()], False
        log.info("logging"), logger.info("loguru"), private.error("private")
    """
    said = ["logging", "loguru", "private"]
    assert jobs.messages(console(jobs.python(START, CONFIGURE, code, env={"RANK": 0}))) == said
    assert Path("own.log").read_text().split() == jobs.messages(rank_file(0)) == said


@both_ranks
def test_printed_lines_become_records(rank):
    code = """
        rankfilter.capture(prints=True)
        logging.basicConfig(stream=sys.stdout, level="WARNING")
        print("100%", end="", flush=True), print(" of", "it\\n\\nmore")
        log.warning("logged")
        sys.stdout.write("no newline")
    """
    result = jobs.python(START, CONFIGURE, code, env={"RANK": rank})
    assert jobs.messages(rank_file(rank)) == ["100% of it", "more", "logged", "no newline"]
    shown = [] if rank else rank_file(rank)
    assert jobs.records(result.stdout) == [line for line in shown if line["logger"] == "job"]
    assert jobs.records(result.stderr) == [line for line in shown if line["logger"] != "job"]


def test_forked_childs_last_unfinished_line_is_kept():
    code = "rankfilter.capture(prints=True)\ndef crash(): print('unfinished', end='', flush=True)"
    assert jobs.messages(console(jobs.python(START, CONFIGURE, code, CHILD.format("fork")))) == ["unfinished"]


def test_prompt_on_a_terminal_is_shown_at_once():
    reader, terminal = pty.openpty()
    code = "rankfilter.capture(prints=True), print('go on? ', end='', flush=True), os._exit(0)"
    jobs.python(START, CONFIGURE, code, stdin=terminal, stdout=terminal)
    os.close(terminal)
    assert os.read(reader, 100) == b"go on? "
    os.close(reader)


def test_prints_are_off_by_default_and_can_be_switched_off_again():
    code = "print('a'), rankfilter.capture(prints=True), print('b'), rankfilter.capture(), print('c')"
    result = jobs.python(START, CONFIGURE, code)
    assert (result.stdout, jobs.messages(result.stderr)) == ("a\nc\n", ["b"])


def test_console_on_stdout_is_not_captured_again():
    code = """
        rankfilter.capture(prints=True)
        logging.basicConfig(stream=sys.stdout, format="%(name)s %(message)s")
        print("printed"), log.error("logged")
    """
    assert jobs.python(START, code).stdout == "py.stdout printed\njob logged\n"


@pytest.mark.parametrize(("key", "captured"), [("", 0), ("capture: true", 1), ("capture: {prints: true}", 2)])
def test_config_captures_only_what_its_key_asks_for(key, captured):
    Path("c.yaml").write_text(jobs.EXAMPLE_CONFIG.read_text() + key)
    result = jobs.python(START, "import warnings; rankfilter.configure('c.yaml'), warnings.warn('a'), print('b')")
    assert len(jobs.records(result.stderr)) == captured


def test_capture_imports_none_of_the_libraries():
    code = "assert not {'torch', 'tqdm', 'loguru', 'hydra', 'multiprocessing', 'transformers'} & set(sys.modules)"
    jobs.python(START, CONFIGURE, "rankfilter.capture(prints=True)", code)


def test_library_that_cannot_be_adapted_costs_one_warning():
    Path("loguru.py").write_text("logger = 'a version to come'")
    result = jobs.python(START, CONFIGURE, "import loguru")
    [warning] = result.stderr.splitlines()
    assert warning.startswith("rankfilter: cannot adapt this version of loguru")


def test_bad_switch_is_refused_before_anything_changes():
    hook = sys.excepthook
    with pytest.raises(ValueError, match="prints: cannot read 'no'; use true or false"):
        capture(prints="no")
    assert sys.excepthook is hook
