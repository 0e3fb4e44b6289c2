"""Every crash reaches the rank's file, whoever handles it afterwards and however the process ends."""

import signal
from pathlib import Path

import pytest

import jobs

CRASH = """
    import logging, os, resource, signal, sys, threading, time, traceback
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def crash():
        raise KeyError("gone")
"""
IN_A_THREAD = "thread = threading.Thread(target=crash); thread.start(), thread.join()"


def check_file(rank=1):
    [record] = [record for record in jobs.read(f"logs/default-{rank}.jsonl") if record["logger"] == "py.exceptions"]
    assert (record["level"], record["exc_type"], record["exc_message"]) == ("CRITICAL", "KeyError", "'gone'")
    assert "in crash" in record["exc_info"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("sys.excepthook = lambda *_: os._exit(4); crash()", 4),
        ("sys.excepthook = lambda *_: sys.exit(5); crash()", 5),
        ("sys.excepthook = lambda *_: os.kill(os.getpid(), 9); crash()", -signal.SIGKILL),
        ("sys.excepthook = lambda *_: 1 / 0; crash()", 1),
        ("sys.excepthook = sys.__excepthook__; crash()", 1),
        ("import rich.traceback; rich.traceback.install(); crash()", 1),
        ("import atexit; sys.excepthook = print; atexit.register(os._exit, 6); crash()", 6),
        (f"threading.excepthook = lambda _: os._exit(7); {IN_A_THREAD}", 7),
        (f"threading.excepthook = threading.__excepthook__; {IN_A_THREAD}", 0),
        ("sys.stderr.close(); crash()", 1),
        # These look as if they might mask, so they run first.
        ("sys.excepthook = lambda *_: print('a:b'.replace(':', '-')); crash()", 1),
        ("sys.excepthook = lambda _, error, __: (str(error).replace('a', 'b'), os._exit(8)); crash()", 8),
        (
            "sys.excepthook = lambda _, error, __: (logging.error(str(error).replace('a', 'b')), os.abort()); crash()",
            -6,
        ),
    ],
)
def test_crash_is_in_the_file_once_whoever_handles_it(code, status):
    jobs.under_run(CRASH, code, status=status, env={"RANK": 1})
    check_file()


def test_crash_is_in_the_file_while_another_thread_keeps_the_process_alive():
    code = """
        sys.excepthook = print
        threading.Timer(0.5, os.kill, [os.getpid(), 9]).start()
        crash()
    """
    jobs.under_run(CRASH, code, status=-signal.SIGKILL, env={"RANK": 1})
    check_file()


@pytest.mark.parametrize("raised", ["RuntimeError('a worker died')", "SystemExit(9)"])
def test_signal_handler_that_raises_while_the_traceback_is_formatted_loses_nothing(raised):
    code = f"""
        import linecache
        def handle(number, frame):
            signal.signal(number, signal.SIG_DFL)
            raise {raised}
        signal.signal(signal.SIGCHLD, handle)
        getline = linecache.getline
        linecache.getline = lambda *args: (signal.raise_signal(signal.SIGCHLD), getline(*args))[1]
        crash()
    """
    result = jobs.under_run(CRASH, code, status=None, env={"RANK": 1})
    check_file()
    assert result.returncode != 0 and "gone" in result.stderr


@pytest.mark.torch
@pytest.mark.exhaustive
def test_dataloader_workers_that_die_with_the_crash_do_not_hide_it():
    code = """
        import multiprocessing, torch
        class Slow(KeyError):
            def __str__(self):
                for worker in multiprocessing.active_children():
                    worker.kill()
                time.sleep(0.3)
                return "gone"
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2, multiprocessing_context="fork"))
        next(batches)
        raise Slow
    """
    jobs.under_run(CRASH, code, status=1, env={"RANK": 1})
    [record] = [record for record in jobs.read("logs/default-1.jsonl") if record["logger"] == "py.exceptions"]
    assert (record["message"], "raise Slow" in record["exc_info"]) == ("uncaught Slow: gone", True)


def test_log_errors_lets_a_signal_handlers_exception_through():
    code = """
        import rankfilter
        class Interrupted(Exception):
            def __str__(self):
                signal.raise_signal(signal.SIGALRM)
                return "gone"
        def time_is_up(number, frame):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise TimeoutError
        signal.signal(signal.SIGALRM, time_is_up)
        try:
            with rankfilter.log_errors():
                raise Interrupted
        except TimeoutError:
            print("timed out")
    """
    result = jobs.under_run(CRASH, code, env={"RANK": 1})
    assert (result.stdout, jobs.messages(result.stderr)) == ("timed out\n", ["Interrupted: gone"])


def test_crash_reaches_the_programs_log_through_a_stderr_that_logs():
    code = """
        class ToLog:
            write = staticmethod(lambda text: text.strip() and logging.error(text.rstrip()))
            flush = staticmethod(lambda: None)
        logging.basicConfig(filename="own.log")
        sys.stderr = ToLog()
        crash()
    """
    jobs.under_run(CRASH, code, status=1, env={"RANK": 1})
    check_file()
    assert "in crash" in Path("own.log").read_text()


def test_crash_and_warning_stay_on_stderr_though_the_program_logs_to_stdout():
    code = "import rankfilter, warnings; rankfilter.configure(); logging.basicConfig(stream=sys.stdout)"
    result = jobs.python(CRASH, code, "warnings.warn('old'), crash()", status=1)
    assert (result.stdout, [line["level"] for line in jobs.records(result.stderr)]) == ("", ["WARNING", "CRITICAL"])


def test_program_that_looks_for_a_last_traceback_finds_none():
    code = """
        import pdb, sys, traceback
        assert not getattr(sys, "last_traceback", None) and not hasattr(sys, "last_value")
        try:
            traceback.print_last()
        except ValueError as error:
            print(error)
    """
    assert jobs.under_run(code).stdout == "no last exception\n"
