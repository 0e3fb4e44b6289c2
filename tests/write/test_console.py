import collections
import fcntl
import io
import logging
import os
import pty
import signal
import sys
import time
from contextlib import ExitStack, redirect_stderr

import pytest

from rankfilter import ConsoleHandler

import jobs

# As the libraries that copy a program's output do.
WRAP = """
class Tee:
    def __init__(self, stream): self.stream = stream
    def write(self, text): return self.stream.write(text)
    def __getattr__(self, name): return getattr(self.stream, name)
sys.stderr = Tee(sys.stderr)
"""
bare_and_wrapped = pytest.mark.parametrize("wrap", ["", WRAP], ids=["bare", "wrapped"])


def read_slowly(fd):
    chunks = []
    while chunk := os.read(fd, 16384):
        chunks.append(chunk)
        time.sleep(0.001)
    os.close(fd)
    return b"".join(chunks).decode()


@bare_and_wrapped
def test_eight_processes_on_a_slow_pipe_tear_no_line(wrap):
    sizes = [200, 3_000, 8_000, 200, 70_000, 200_000] * 3
    name = jobs.script(jobs.SET_UP, wrap, f"for size in {sizes}: log.error(os.environ['RANK'] * size)")
    reader, writer = os.pipe()
    with ExitStack() as stack:
        for rank in range(8):
            stack.enter_context(jobs.started(sys.executable, "-u", name, stderr=writer, env={"RANK": rank}))
        os.close(writer)
        lines = [jobs.strict(line) for line in read_slowly(reader).splitlines()]
    expected = [str(rank) * size for rank in range(8) for size in sizes]
    assert collections.Counter(jobs.messages(lines)) == collections.Counter(expected)


def test_signals_during_a_blocked_write_cut_nothing_even_if_their_handler_logs():
    name = jobs.script(
        jobs.SET_UP,
        """
        import signal
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(log.info("tick")))
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        for _ in range(10):
            log.info("x" * 200_000)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(len(ticks))
        """,
    )
    reader, writer = os.pipe()
    with jobs.started(sys.executable, "-u", name, stderr=writer) as process:
        os.close(writer)
        lines = [jobs.strict(line) for line in read_slowly(reader).splitlines()]
        ticks = int(jobs.finish(process).stdout)
    assert ticks > 0
    assert collections.Counter(jobs.messages(lines)) == {"x" * 200_000: 10, "tick": ticks}


@bare_and_wrapped
def test_fork_while_a_thread_logs_flat_out_hangs_no_child(wrap):
    result = jobs.python(
        jobs.SET_UP,
        wrap,
        """
        import threading, warnings
        warnings.simplefilter("ignore")
        done = threading.Event()
        def chatter():
            while not done.is_set():
                log.info("parent")
        threading.Thread(target=chatter).start()
        for _ in range(20):
            if not (pid := os.fork()):
                log.info("child")
                sys.stderr.flush()
                os._exit(0)
            os.waitpid(pid, 0)
        done.set()
        """,
        env={"RANK": 0},
        timeout=60,
    )
    assert jobs.messages(result.stderr).count("child") == 20
    assert jobs.messages(jobs.read("logs/default-0.jsonl")).count("child") == 20


def test_process_stopped_in_mid_line_holds_no_other_up():
    reader, writer = os.pipe()
    holder = jobs.script(jobs.SET_UP, "log.info('x' * 200_000)", name="holder.py")
    other = jobs.script(jobs.SET_UP, "for n in range(100): log.info('line %d', n)")
    with jobs.started(sys.executable, holder, stderr=writer) as stopped:
        seen = os.read(reader, 100)
        stopped.send_signal(signal.SIGSTOP)
        os.waitpid(stopped.pid, os.WUNTRACED)
        seen += os.read(reader, 1 << 20)
        with pytest.raises(OSError):  # It does hold the lock.
            fcntl.lockf(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
        jobs.run(sys.executable, other, stderr=writer, timeout=30)
        stopped.kill()
    os.close(writer)
    _, *lines = (seen.decode() + read_slowly(reader)).splitlines()
    assert jobs.messages(map(jobs.strict, lines)) == [f"line {n}" for n in range(100)]


def test_pipe_that_nobody_reads_holds_the_job_up_once_and_writing_resumes():
    name = jobs.script(
        jobs.SET_UP,
        """
        from rankfilter.process import pipe
        pipe.READER_PATIENCE = 0.5
        for _ in range(200):
            log.info("x" * 10_000)
        print(flush=True), input()
        log.info("back")
        """,
    )
    with jobs.started(sys.executable, name, stdin=-1, env={"RANK": 0}) as process:
        process.stdout.readline()
        whole = os.read(process.stderr.fileno(), 1 << 20).count(b"\n")
        process.stdin.write(b"\n")
        back, resumed = jobs.records(jobs.finish(process).stderr)
    assert (back["message"], resumed["lost"]) == ("back", 200 - whole)
    in_file = jobs.messages(jobs.read("logs/default-0.jsonl"))
    assert len(in_file) == 202
    assert sum("nobody has read" in message for message in in_file) == 1


# A console of the program's on a wrapped stream writes by itself, so that pair is left out.
@pytest.mark.parametrize(("wrap", "own_console"), [("", ""), ("", "logging.basicConfig()"), (WRAP, "")])
@pytest.mark.exhaustive
def test_without_a_file_errors_wait_for_a_paused_reader_and_dropped_lines_are_counted(wrap, own_console):
    code = f"""
        import logging, sys, rankfilter
        from rankfilter.process import pipe
        pipe.READER_PATIENCE = 0.2
        rankfilter.configure()
        {own_console}
        for n in range(1000):
            logging.getLogger("job").info("line %d", n)
        print(flush=True)
        logging.getLogger("job").error("the error")
        raise KeyError("the crash")
    """
    with jobs.started(sys.executable, jobs.script("import sys", wrap, code)) as process:
        process.stdout.readline()
        time.sleep(1)  # Five times as long as a line waits.
        found = jobs.records(jobs.finish(process, status=1).stderr)
    lines = [record for record in found if record["level"] == "INFO"]
    [count] = [record["lost"] for record in found if "lost" in record]
    assert (len(lines) + count, count > 0) == (1000, True)
    errors = [record["message"] for record in found if record["level"] in ("ERROR", "CRITICAL")]
    assert errors == ["the error", "uncaught KeyError: 'the crash'"]


@bare_and_wrapped
@pytest.mark.parametrize("status", [0, 3])
def test_closed_pipe_is_noted_once_and_keeps_the_exit_status(wrap, status):
    reader, writer = os.pipe()
    os.close(reader)
    code = f"""
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        for _ in range(5):
            log.info("hello")
        sys.exit({status})
    """
    jobs.python(jobs.SET_UP, wrap, code, stderr=writer, status=status, env={"RANK": 0})
    os.close(writer)
    first, note, *rest = jobs.messages(jobs.read("logs/default-0.jsonl"))
    assert "cannot write to the console (<stderr>): Broken pipe" in note
    assert [first, *rest] == ["hello"] * 5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@bare_and_wrapped
def test_console_on_a_full_disk_keeps_the_exit_status(wrap):
    with open("/dev/full", "w") as full:
        jobs.python(jobs.SET_UP, wrap, "log.info('a'), log.info('b')", stderr=full, env={"RANK": 0})
    first, note, last = jobs.messages(jobs.read("logs/default-0.jsonl"))
    assert (first, "No space left" in note, last) == ("a", True, "b")


def test_it_follows_a_replaced_or_patched_stderr(log):
    log.addHandler(ConsoleHandler())
    with redirect_stderr(io.StringIO()) as replaced:
        log.error("replaced")
    with open("real", "w") as real, redirect_stderr(real):
        real.write = (patched := []).append
        log.error("patched")
    with redirect_stderr(None):
        log.error("nowhere")
    assert (replaced.getvalue(), patched) == ("replaced\n", ["patched\n"])


@pytest.mark.parametrize("rank", [0, 1])
def test_stderr_that_logs_what_it_is_given_neither_loops_nor_hides_an_error(rank):
    code = """
        class ToLog:
            write = staticmethod(lambda text: [log.warning(line) for line in text.splitlines()])
        sys.stderr = ToLog()
        log.error("first"), log.error("second"), print("printed", end="", file=sys.stderr)
        sys.stderr = sys.__stderr__
    """
    result = jobs.python(jobs.SET_UP, code, env={"RANK": rank})
    assert jobs.messages(jobs.read(f"logs/default-{rank}.jsonl")) == ["first", "second", "printed"]
    assert jobs.messages(result.stderr) == ["first", "second", "printed"][: 3 - rank]


@pytest.mark.parametrize(("wrap", "make"), [("", pty.openpty), (WRAP, os.pipe)], ids=["terminal", "wrapped pipe"])
def test_wait_is_bounded_on_a_stalled_terminal_and_behind_a_wrapper(wrap, make):
    reader, writer = make()
    code = """
        from rankfilter.process import pipe
        pipe.READER_PATIENCE = 0.2
        for size in [100] * 100 + [100_000] * 3:
            log.info("x" * size)
    """
    jobs.python(jobs.SET_UP, wrap, code, stderr=writer, timeout=30, env={"RANK": 0})
    os.close(reader), os.close(writer)
    assert len(jobs.read("logs/default-0.jsonl")) == 104


def test_signal_handler_and_thread_that_log_to_two_consoles_do_not_deadlock():
    code = """
        import rankfilter, signal, threading, time
        logging.root.addHandler(rankfilter.ConsoleHandler(sys.stdout))
        def chatter(end=time.monotonic() + 1):
            while time.monotonic() < end:
                log.info("chatter")
        signal.signal(signal.SIGALRM, lambda *_: log.info("tick"))
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        threading.Thread(target=chatter).start()
        chatter()
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    result = jobs.python(jobs.SET_UP, code, timeout=30)
    assert jobs.messages(result.stderr).count("tick") == result.stdout.count("tick") > 0


def test_line_follows_what_was_printed_and_fits_any_encoding():
    result = jobs.python(
        """
        import logging, sys, rankfilter
        logging.root.addHandler(rankfilter.ConsoleHandler(sys.stdout))
        print("first")
        logging.error("caf\\xe9")
        """,
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert result.stdout == "first\ncaf\\xe9\n"


def test_failing_formatter_loses_no_record(log):
    log.propagate = False
    log.handlers[:] = [ConsoleHandler(stream := io.StringIO())]
    log.handlers[0].setFormatter(logging.Formatter("%(absent)s"))
    log.error("%d", "kept")
    assert stream.getvalue().endswith("ERROR test.job: kept\n")


def test_it_works_without_fcntl_and_poll():
    hide = "import sys, select; sys.modules['fcntl'] = None; del select.poll"
    result = jobs.python(hide, jobs.SET_UP, "log.info('x' * 100_000)", env={"RANK": 0})
    assert jobs.messages(result.stderr) == jobs.messages(jobs.read("logs/default-0.jsonl")) == ["x" * 100_000]
