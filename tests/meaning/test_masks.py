"""Under `rankfilter run`, a mask hides all that it should and nothing else, and learning it changes nothing."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankfilter.write.differences import compare

import jobs

TOKEN = "hunter2x9f3a"
START = """
    import logging, logging.handlers, os, queue, re, sys, traceback
    TOKEN, log = os.environ["TOKEN"], logging.getLogger("job")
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
    result = jobs.under_run(START, *code, status=status, env={"RANK": rank, "TOKEN": TOKEN})
    assert TOKEN not in result.stdout + result.stderr + Path(f"logs/default-{rank}.jsonl").read_text()
    return result, jobs.read(f"logs/default-{rank}.jsonl")


WAYS = {
    "a handler that prints": """
        class Printing(logging.Handler):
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
    "a filter above the record's level": "console(rule=in_message(hide), level='ERROR')",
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
def test_token_is_masked_in_message_field_and_backlog(way, rank):
    say = "log.info('using %s now', TOKEN, extra={'url': f'/?key={TOKEN}'}), log.error('refused %s', TOKEN)"
    _, (first, second) = run(WAYS[way], say, rank=rank)
    assert (first["message"], first["url"], second["message"]) == ("using *** now", "/?key=***", "refused ***")


@pytest.mark.parametrize(
    ("message", "masked"),
    [
        ("user=db password=db", "user=db password=***"),
        ("password=$#@!&* for all", "password=*** for all"),
        ("step 1 password=top-secret-1 then top-1", "step 1 password=*** then top-1"),
    ],
)
def test_secret_need_not_be_a_word_of_its_own(message, masked):
    _, [record] = run(r"console(lambda text: re.sub(r'password=\S+', 'password=***', text))", f"log.info({message!r})")
    assert record["message"] == masked


@pytest.mark.parametrize(
    ("change", "masked"),
    [
        ("hide", "***"),
        ("lambda text: text.replace(TOKEN, '')", ""),
        ("lambda text: text.replace(TOKEN, 'ab12')", "ab12"),
    ],
)
def test_message_that_is_nothing_but_the_secret(change, masked):
    _, [record] = run(f"console({change})", "log.info(TOKEN, extra={'key': [TOKEN]})")
    assert record["message"] == masked


WORDS = st.lists(
    st.sampled_from(["step", "10", "INFO", "key=", "(a)", "/data/x", "é", ":", "'b'", "\n", "*"]), max_size=8
)


@given(WORDS, WORDS, st.sampled_from(["***", "[REDACTED]", "<token>"]), st.sampled_from(["", "2026-01-05 INFO job: "]))
def test_secret_is_found_wherever_it_stands(before, after, mask, head):
    logged = " ".join([*before, TOKEN, *after])
    found = compare(logged, f"{head}{logged.replace(TOKEN, mask)} (train.py:10)")
    assert TOKEN not in found.text and any(TOKEN in secret for secret in found.replaced)
    assert compare(logged, f"{head}{logged!r}").text == logged


def test_hook_that_masks_by_a_helper_is_followed():
    hook = "sys.excepthook = lambda *error: sys.stderr.write(hide(''.join(traceback.format_exception(*error))))"
    _, [record] = run(hook, "raise KeyError(f'no access for {TOKEN}')", rank=1, status=1)
    assert record["exc_message"] == "'no access for ***'" and "raise KeyError" in record["exc_info"]
    jobs.python(jobs.SET_UP, START, hook, "raise KeyError(TOKEN)", status=1, env={"RANK": 2, "TOKEN": TOKEN})
    assert jobs.read("logs/default-2.jsonl", notes=True)[-1]["cause"] == "KeyError: ***"


@pytest.mark.parametrize(
    ("set_up", "message", "shown"),
    [
        (r"console(rule=in_message(lambda text: re.sub(r'[\d.]{7,}', '<ip>', text)))", "lost 10.0.0.6", "lost <ip>"),
        ("console(rule=in_message(lambda text: text.replace('/data/', '')))", "no /data/run", "no run"),
        (r"console(lambda text: text.replace('\n', '\\n'))", "failed at\nstep 10", "failed at\nstep 10"),
        ("console(str.upper)", "failed at step 10", "failed at step 10"),
        ("console(str).formatter.formatException = lambda info: f'OSError: {info[1]}'", "in the call", "in the call"),
        (
            "(file := console(lambda text: text[:45])).setStream(open('summary', 'w')), console()",
            "could not read the checkpoint",
            "could not read the checkpoint",
        ),
        (
            "logging.basicConfig(filename='full'), console(rule=lambda record: not setattr(record, 'exc_info', None))",
            "failed",
            "failed",
        ),
    ],
    ids=["address", "folder", "one line", "capitals", "no frames", "summary", "cleared on the console"],
)
@pytest.mark.slow
def test_ordinary_text_stays(set_up, message, shown):
    _, [record] = run(set_up, f"MESSAGE = {message!r}", FAIL)
    assert (record["message"], record["device"]) == (shown, "cuda:0")
    assert record["exc_message"] == "cuda:0 failed at step 10 in /data/run"
    assert "***" not in record["exc_info"] and "raise OSError" in record["exc_info"]


def test_filter_that_only_chooses_sees_no_record_below_its_handlers_level():
    code = """
        seen = set()
        console(rule=lambda record: record.msg not in seen and not seen.add(record.msg), level="WARNING")
        log.info("the disk is slow"), log.error("the disk is slow")
    """
    assert jobs.messages(run(code)[0].stderr) == ["the disk is slow"]


def test_filter_that_masks_in_place_leaves_the_programs_dict_alone():
    code = """
        def rule(record):
            record.args[1]["token"] = "***"
            return True
        console(rule=rule, level="WARNING")
        log.info("%s is %s", "the config", config := {"token": TOKEN})
        print(config["token"] == TOKEN)
    """
    assert run(code)[0].stdout == "True\n"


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
                record.mark = "marked"
        with contextlib.redirect_stdout(io.StringIO()) as buffer:
            log.handlers, log.propagate = [Marking(), logging.StreamHandler(sys.stdout)], False
            log.handlers[1].setFormatter(logging.Formatter("%(mark)s,%(message)s"))
            log.info("a")
        print(buffer.getvalue(), end="")
    """
    assert run(code)[0].stdout == "marked,a\n"


def test_file_is_a_ranks_own_if_its_name_plainly_says_so():
    own = ["rank1.log", "log.txt.1", "1.log", "train_1.log", "rank_1_of_2.log", "rank1/out/a.log", "worker1/a.log"]
    shared = ["run1.log", "seed_1.log", "llama-3.1.log", "deepseek-r1.log", "log_01-05.txt", "1/a.log", "rank11.log"]
    code = f"""
        for name in {own + shared}:
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            logging.root.addHandler(logging.FileHandler(name))
        log.info("hello")
    """
    run(code, rank=1)
    assert [name for name in own + shared if Path(name).read_text()] == own
