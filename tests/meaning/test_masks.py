"""Under `rankfilter run`, what the program masks stays masked, and what it only lays out stays whole."""

from pathlib import Path

import pytest

import jobs

TOKEN = "hunter2x9f3a"
START = """
    import logging, logging.handlers, os, queue, re, sys, traceback
    TOKEN, log = os.environ["CODE"], logging.getLogger("job")
    def hide(text):
        return text.replace(TOKEN, "***")
    def console(change=None, rule=None, level=0):
        class Changing(logging.Formatter):
            def format(self, record):
                return change(super().format(record))
        handler = logging.StreamHandler()
        handler.setFormatter(Changing("%(asctime)s %(levelname)s %(message)s") if change else None)
        handler.setLevel(level)
        handler.filters += [rule] if rule else []
        logging.root.addHandler(handler)
        return handler
    def in_message(change):
        def rule(record):
            record.msg, record.args = change(record.getMessage()), ()
            return True
        return rule
"""
FAIL = """
    try:
        raise OSError("cuda:0 failed at step 10 in /data/run")
    except OSError:
        log.exception(MESSAGE, extra={"device": "cuda:0"})
"""
both_ranks = pytest.mark.parametrize("rank", [0, 1])


def run(*code, rank=0, status=0):
    """The program's result, and the rank's records. The token is in neither."""
    result = jobs.under_run(START, *code, status=status, env={"RANK": rank, "CODE": TOKEN})
    assert TOKEN not in result.stdout + result.stderr + Path(f"logs/default-{rank}.jsonl").read_text()
    return result, jobs.read(f"logs/default-{rank}.jsonl")


WAYS = {
    "a handler that prints": """
        class Printing(logging.StreamHandler):
            def emit(self, record):
                print(hide(record.getMessage()))
        logging.root.addHandler(Printing())
    """,
    "rich": """
        import rich.logging
        class Masking(rich.logging.RichHandler):
            def render_message(self, record, message):
                return super().render_message(record, hide(message))
        logging.root.addHandler(Masking())
    """,
    "a patched class": """
        format = logging.Formatter.format
        logging.Formatter.format = lambda self, record: hide(format(self, record))
        console()
    """,
    "a patched formatter": """
        console().formatter = formatter = logging.Formatter()
        formatter.format = lambda record: hide(record.getMessage())
    """,
    "a wrapper of stderr": """
        class Wrapper:
            def write(self, text):
                return sys.__stderr__.write(hide(text))
            def flush(self):
                pass
        sys.stderr = Wrapper()
        console()
    """,
    "a class that is patched later": """
        console(), logging.getLogger("other").debug("early")
        format = logging.Formatter.format
        logging.Formatter.format = lambda self, record: hide(format(self, record))
    """,
    "a stream around a file": """
        class Wrapper:
            file = open("side.log", "w")
            write, flush = lambda self, text: self.file.write(hide(text)), file.flush
        logging.root.addHandler(logging.StreamHandler(Wrapper()))
    """,
    "another module behind a queue": """
        import atexit, pathlib
        pathlib.Path("text.py").write_text("import os; f = lambda text: text.replace(os.environ['CODE'], '***')")
        from text import f
        listener = logging.handlers.QueueListener(queue.Queue(), console(rule=in_message(lambda text: f(text))))
        logging.root.handlers[:] = [logging.handlers.QueueHandler(listener.queue)]
        listener.start(), atexit.register(listener.stop)
    """,
    "an emit that writes bytes": """
        class Bytes(logging.StreamHandler):
            def emit(self, record):
                self.stream.buffer.write(hide(self.format(record)).encode() + b"\\n"), self.flush()
        logging.root.addHandler(Bytes())
    """,
    "an emit that writes to the descriptor": """
        class Raw(logging.StreamHandler):
            def emit(self, record):
                os.write(2, hide(self.format(record)).encode() + b"\\n")
        logging.root.addHandler(Raw())
    """,
    "an emit that writes elsewhere": """
        class Elsewhere(logging.StreamHandler):
            def emit(self, record):
                print(hide(self.format(record)), file=open("side.log", "a"))
        logging.root.handlers[:] = [logging.FileHandler(os.devnull), Elsewhere()]
    """,
    "a queue's prepare": """
        import atexit
        class Queue(logging.handlers.QueueHandler):
            def prepare(self, record):
                return in_message(hide)(record := super().prepare(record)) and record
        listener = logging.handlers.QueueListener(queue.Queue(), console())
        logging.root.handlers[:] = [Queue(listener.queue)]
        listener.start(), atexit.register(listener.stop)
    """,
    "a listener's prepare": """
        import atexit
        class Listener(logging.handlers.QueueListener):
            def prepare(self, record):
                record.msg = hide(record.message)
                return record
        listener = Listener(queue.Queue(), console())
        logging.root.handlers[:] = [logging.handlers.QueueHandler(listener.queue)]
        listener.start(), atexit.register(listener.stop)
    """,
    "a slow listener that nobody stops": """
        import time
        listener = logging.handlers.QueueListener(queue.Queue(), console(rule=lambda r: not time.sleep(0.05)))
        listener.handlers[0].addFilter(in_message(hide))
        logging.root.handlers[:] = [logging.handlers.QueueHandler(listener.queue)]
        listener.start()
    """,
    "a listener that hasn't started": """
        listener = logging.handlers.QueueListener(queue.Queue(), console(hide))
        logging.root.handlers[:] = [logging.handlers.QueueHandler(listener.queue)]
    """,
    "a subclass of our console": """
        import rankfilter
        class Masking(rankfilter.ConsoleHandler):
            def emit(self, record):
                record.msg, record.args = hide(record.getMessage()), ()
                super().emit(record)
        logging.root.addHandler(Masking())
    """,
}


@both_ranks
@pytest.mark.parametrize("way", WAYS)
def test_token_is_in_no_message_field_or_backlog(way, rank):
    say = "log.info('using %s now', TOKEN, extra={'url': f'/?code={TOKEN}', 'step': 3}), log.error('refused %s', TOKEN)"
    _, (first, second) = run(WAYS[way], say, rank=rank)
    assert first["step"] == 3 and "url" in first["withheld"]
    for record, text in [(first, "using *** now"), (second, "refused ***")]:
        assert (text in record["message"] and record["as_shown"]) or "message" in record["withheld"]


def test_handler_of_another_kind_runs_only_for_records_that_the_filter_keeps():
    """It may send mail. So it isn't run to learn its line, though it is listened to where it does run."""
    code = WAYS["a handler that prints"].replace("StreamHandler", "Handler")
    result, records = run(code, "log.info('hello'), log.error('refused %s', TOKEN)", rank=1)
    assert (result.stdout, jobs.messages(records)) == ("refused ***\n", ["hello", "refused ***"])


@both_ranks
def test_mask_in_make_record_is_followed(rank):
    code = """
        class Logger(logging.Logger):
            def makeRecord(self, name, level, path, line, message, args, *rest):
                return super().makeRecord(name, level, path, line, hide(message % args), (), *rest)
        logging.setLoggerClass(Logger)
        logging.getLogger("new").info("using %s", TOKEN), logging.getLogger("new").error("failed")
    """
    assert jobs.messages(run(code, rank=rank)[1]) == ["using ***", "failed"]


@both_ranks
def test_field_that_a_json_hook_removes_is_withheld(rank):
    code = """
        import pythonjsonlogger.json
        class Short(pythonjsonlogger.json.JsonFormatter):
            def process_log_record(self, data):
                return {name: value for name, value in data.items() if name != "login"}
        console().setFormatter(Short())
        log.info("signed in", extra={"login": TOKEN, "user": "ada"})
    """
    [record] = run(code, rank=rank)[1]
    assert (record["message"], record["user"], record["withheld"]) == ("signed in", "ada", ["login"])


@both_ranks
@pytest.mark.parametrize("value", ["{TOKEN: 1}", "[{'a': (TOKEN,)}]", "'x' * 50_000 + TOKEN", "ValueError(TOKEN)"])
def test_field_that_the_formatter_would_mask_is_withheld(value, rank):
    [record] = run("console(hide)", f"log.info('hello', extra={{'odd': {value}, 'path': '/data/a'}})", rank=rank)[1]
    assert (record["message"], record["path"], record["withheld"]) == ("hello", "/data/a", ["odd"])


@pytest.mark.parametrize(
    "format",
    [
        "f'{record.getMessage()} {record.user} ' + '*' * len(record.login)",
        "setattr(record, 'login', '***') or record.getMessage()",
    ],
    ids=["in the line", "on the record"],
)
def test_field_that_a_formatter_masks_by_its_name_is_not_written(format):
    code = f"""
        class ByName(logging.Formatter):
            def format(self, record):
                return {format}
        console().setFormatter(ByName())
        log.info("signed in", extra={{"login": TOKEN, "user": "ada"}})
    """
    [record] = run(code, rank=1)[1]
    assert record["user"] == "ada" and (record.get("withheld") == ["login"] or record["as_shown"])


def test_format_that_is_patched_later_masks_under_plain_dict_config_too():
    patch = "format = logging.Formatter.format; logging.Formatter.format = lambda *call: hide(format(*call))"
    result = jobs.python(jobs.SET_UP, START, patch, "log.error('refused %s', TOKEN)", env={"RANK": 1, "CODE": TOKEN})
    assert jobs.messages(result.stderr) == jobs.messages(jobs.read("logs/default-1.jsonl")) == ["refused ***"]


@pytest.mark.parametrize(
    "mask",
    ["log.addHandler(logging.root.handlers.pop())", "log.addFilter(in_message(hide)), logging.root.handlers.pop()"],
)
def test_end_record_hides_a_caught_exception_that_any_logger_may_mask(mask):
    code = """
        try:
            raise OSError(f"bad {TOKEN}")
        except OSError as error:
            log.error("%s", error), sys.exit(1)
    """
    run("console(hide)", mask, code, status=1)
    assert jobs.read("logs/default-0.jsonl", notes=True)[-1]["cause"].startswith("OSError")


@pytest.mark.parametrize(
    "set_up",
    [
        "side = logging.FileHandler('side.log'); side.filters = [logging.Filter('metrics'), in_message(hide)]",
        "side = Syncing('side.log'); side.setLevel('ERROR')",
        "side = Syncing('side.log', maxBytes=5, backupCount=1, delay=True)",
        "import gzip; side = logging.StreamHandler(gzip.open('side.log.gz', 'wt'))",
        "side = Silent(open('side.log', 'w'))",
    ],
    ids=["another logger's", "for errors", "rotating", "compressed", "silent on this rank"],
)
def test_side_file_that_hides_nothing_costs_no_text(set_up):
    classes = """
        class Syncing(logging.handlers.RotatingFileHandler):
            def emit(self, record):
                super().emit(record), os.fsync(self.stream.fileno())
        class Silent(logging.StreamHandler):
            def emit(self, record):
                pass
    """
    result, records = run(classes, set_up, "logging.root.addHandler(side), log.info('step 1'), log.error('disk full')")
    assert jobs.messages(result.stderr) == jobs.messages(records) == ["step 1", "disk full"]


def test_signal_handler_that_logs_is_masked_too():
    code = """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: log.error("alarm %s", TOKEN))
        signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
        for _ in range(3000):
            log.info("step %s", TOKEN)
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    _, records = run(WAYS["a handler that prints"], code, rank=1)
    assert "alarm ***" in jobs.messages(records)


def test_changed_message_is_the_programs_whole_line():
    code = r"console(lambda text: re.sub(r'login=\S+', 'login=***', text)), log.info('user=db login=db')"
    result, [record] = run(code)
    assert record["message"] == result.stderr.strip() and record["as_shown"] is True
    assert record["message"].endswith("INFO user=db login=***")


def test_structlogs_exception_is_kept_though_its_event_has_no_field():
    code = """
        import structlog
        formatter = structlog.stdlib.ProcessorFormatter
        structlog.configure([formatter.wrap_for_formatter], logger_factory=structlog.stdlib.LoggerFactory())
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        console().setFormatter(formatter(processor=renderer))
        try:
            1 / 0
        except ZeroDivisionError:
            structlog.get_logger("job").exception("failed")
    """
    assert run(code)[1][0]["exc_type"] == "ZeroDivisionError"


def test_colour_costs_no_field():
    [record] = run(r"console(lambda text: f'\x1b[31m{text}\x1b[0m')", "MESSAGE = 'failed'", FAIL)[1]
    assert (record["message"], record["device"], record["exc_type"]) == ("failed", "cuda:0", "OSError")
    assert not {"as_shown", "withheld"} & record.keys()


def test_side_file_that_rounds_numbers_changes_nothing_unmarked():
    code = r"""
        console(lambda text: re.sub(r"(\.\d\d)\d+", r"\1", text)).setStream(open("side.log", "w"))
        log.info("lr 0.00031", extra={"lr": 0.00031}), log.info("saved to /data/run", extra={"path": "/data/run"})
    """
    rounded, whole = run(code)[1]
    assert (rounded["lr"], rounded["as_shown"], rounded["message"][-7:]) == (0.00031, True, "lr 0.00")
    assert (whole["message"], whole["path"], "as_shown" in whole) == ("saved to /data/run", "/data/run", False)


@both_ranks
def test_traceback_that_a_console_leaves_out_is_kept(rank):
    hiding = "console(rule=lambda record: not vars(record).update(exc_info=None, exc_text=None))"
    result, [record] = run(hiding, "MESSAGE = 'failed'", FAIL, rank=rank)
    assert "failed" in result.stderr and "Traceback" not in result.stderr
    assert record["exc_message"] == "cuda:0 failed at step 10 in /data/run" and "raise OSError" in record["exc_info"]


def test_traceback_that_is_left_out_of_a_changed_line_keeps_only_frames_and_type():
    code = """
        console(lambda text: hide(text.partition("\\n")[0]))
        try:
            raise OSError(f"no access for {TOKEN}")
        except OSError:
            log.exception("refused %s", TOKEN)
    """
    [record] = run(code)[1]
    assert (record["exc_type"], record["withheld"]) == ("OSError", ["exc_message"])
    assert "script.py" in record["exc_info"]


def test_hook_that_masks_is_followed():
    hook = "sys.excepthook = lambda *error: sys.stderr.write(hide(''.join(traceback.format_exception(*error))))"
    _, [record] = run(hook, "raise KeyError(f'no access for {TOKEN}')", rank=1, status=1)
    assert record["exc_message"] == "'no access for ***'" and "raise KeyError" in record["exc_info"]
    jobs.python(jobs.SET_UP, START, hook, "raise KeyError(TOKEN)", status=1, env={"RANK": 2, "CODE": TOKEN})
    assert jobs.read("logs/default-2.jsonl", notes=True)[-1]["cause"] == "KeyError: '***'"
    assert TOKEN not in Path("logs/default-2.jsonl").read_text()


def test_hook_that_shortens_paths_leaves_why_its_answer():
    code = """
        def show(*error):
            sys.stderr.write("".join(traceback.format_exception(*error)).replace(os.getcwd() + "/", ""))
        sys.excepthook = show
        raise OSError(f"cannot read {os.getcwd()}/shard-2")
    """
    run(code, status=1)
    answer = jobs.run(*jobs.RANKFILTER, "why", "logs", status=1).stdout
    assert "OSError: cannot read shard-2" in answer.splitlines()[0]


def test_long_line_of_numbers_is_masked_whole():
    """A text diff of such a line takes hours, so this would run into the job's time limit."""
    [record] = run("console(hide)", "log.info('%s %s', [n % 50 for n in range(30_000)], TOKEN)")[1]
    assert record["message"].endswith(f"INFO {[n % 50 for n in range(30_000)]} ***")


@both_ranks
def test_filter_sees_no_record_below_its_handlers_level(rank):
    code = """
        seen = set()
        def rule(record):
            record.msg = record.msg.replace("a", "a")
            return record.msg not in seen and not seen.add(record.msg)
        console(rule=rule, level="WARNING")
        log.info("the disk is slow"), log.error("the disk is slow")
    """
    assert jobs.messages(run(code, rank=rank)[0].stderr) == ["the disk is slow"]


@pytest.mark.parametrize(
    ("also", "flags", "kept"),
    [
        ("", (), False),
        ("logging.root.addHandler(logging.FileHandler('all.log'))", (), True),
        ("", ("--level=INFO",), True),
    ],
    ids=["nobody asked", "another handler takes it", "the user asked"],
)
def test_record_that_no_filter_saw_is_kept_only_if_someone_wants_it(also, flags, kept):
    code = ("console(rule=in_message(hide), level='ERROR')", also, "log.info('early'), log.error('late')")
    jobs.under_run(START, *code, flags=flags, env={"RANK": 0, "CODE": TOKEN})
    assert jobs.messages(jobs.read("logs/default-0.jsonl")) == ["early"] * kept + ["late"]


def test_file_that_follows_no_masks_gets_what_logging_gives():
    code = """
        import rankfilter
        logging.root.addHandler(rankfilter.RankFileHandler("raw.jsonl", follow_masks=False))
        console(hide), log.info("using %s", TOKEN)
    """
    run(code)
    assert jobs.messages(jobs.read("raw.jsonl")) == [f"using {TOKEN}"]


def test_backlog_has_nothing_that_the_program_keeps_off_the_console():
    code = """
        console(rule=lambda record: "private" not in record.msg)
        audit = logging.getLogger("audit")
        audit.propagate, audit.handlers = False, [logging.FileHandler("audit.log")]
        for _ in range(2):
            log.info("private"), audit.info("audited"), log.info("public")
        log.error("failed")
    """
    [error] = jobs.records(run(code, rank=1)[0].stderr)
    assert jobs.messages(error["backlog"]) == ["public"] * 2


def test_handlers_share_the_record_and_a_buffer_keeps_the_programs_format():
    code = """
        import contextlib, io
        class Marking(logging.Handler):
            def emit(self, record):
                record.mark = f"marked {record.message}"
        with contextlib.redirect_stdout(io.StringIO()) as buffer:
            log.handlers, log.propagate = [logging.StreamHandler(), Marking(), logging.StreamHandler(sys.stdout)], False
            log.handlers[2].setFormatter(logging.Formatter("%(mark)s,%(message)s"))
            log.info("a")
        print(buffer.getvalue(), end="")
    """
    assert run(code)[0].stdout == "marked a,a\n"


def test_handler_that_counts_frames_finds_the_caller():
    code = """
        import inspect
        class Intercepting(logging.Handler):
            def emit(self, record):
                print(next(f.function for f in inspect.stack()[1:] if f.filename != logging.__file__))
        logging.root.addHandler(Intercepting())
        def train():
            log.info("hello")
        train()
    """
    assert run(code)[0].stdout == "train\n"


@pytest.mark.parametrize("ending", ["os._exit(3)", "os._exit(status=3)"])
def test_handler_may_end_the_process_after_its_line(ending):
    code = f"""
        class Fatal(logging.StreamHandler):
            def emit(self, record):
                print(hide(record.getMessage()), file=sys.stderr, flush=True)
                {ending}
        logging.root.addHandler(Fatal())
        log.error("refused %s", TOKEN)
    """
    _, records = run(code, status=3)
    assert "refused ***" in jobs.messages(records)
