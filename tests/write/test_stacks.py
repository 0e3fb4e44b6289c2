"""A native crash leaves its stacks, and no other signal is taken."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import jobs

STACKS = Path("logs/default-1.stacks")
CONFIGURE = "import rankfilter; rankfilter.configure(log_dir='logs')"
NO_CORE = "import ctypes, faulthandler, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
# The handlers of all signals, as the C library has them.
HANDLERS = """
    import ctypes, signal, threading
    threading.Thread().start()
    ctypes.pythonapi.PyOS_getsig.restype = ctypes.c_void_p
    def handlers():
        return {number: ctypes.pythonapi.PyOS_getsig(number) for number in signal.valid_signals()}
"""
both_set_ups = pytest.mark.parametrize("set_up", [CONFIGURE, jobs.SET_UP], ids=["configure", "dictConfig"])


@both_set_ups
def test_only_the_signals_of_a_crash_get_a_handler(set_up):
    code = "print(*sorted(signal.Signals(n).name for n, handler in handlers().items() if handler != before[n]))"
    result = jobs.python(HANDLERS, "before = handlers()", set_up, code, env={"RANK": 1})
    assert result.stdout.split() == ["SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV"]


@pytest.mark.parametrize("order", [1, -1], ids=["set before", "set after"])
def test_crash_handler_of_a_c_library_is_left_alone(order):
    """A JVM needs its own handler of SIGSEGV."""
    library = "libc = ctypes.CDLL(None); libc.signal(signal.SIGSEGV, libc.getpid); theirs = handlers()[signal.SIGSEGV]"
    code = """
        import logging
        rankfilter.set_identity(role="other"), logging.error("in another file")
        assert handlers()[signal.SIGSEGV] == theirs
        rankfilter.reset()
        assert handlers()[signal.SIGSEGV] == theirs
    """
    jobs.python(HANDLERS, *[library, CONFIGURE][::order], code, env={"RANK": 1})


@pytest.mark.skipif(not shutil.which("java"), reason="needs a JVM")
@pytest.mark.parametrize("order", [1, -1], ids=["started before", "started after"])
def test_process_with_a_jvm_lives(order):
    [library] = Path(shutil.which("java")).resolve().parents[1].glob("lib/server/libjvm.*")
    start = f"""
        import ctypes
        arguments, machine, environment = (ctypes.c_long * 3)(0x10008), ctypes.c_void_p(), ctypes.c_void_p()
        jvm = ctypes.CDLL({str(library)!r})
        assert jvm.JNI_CreateJavaVM(ctypes.byref(machine), ctypes.byref(environment), arguments) == 0
    """
    code = """
        import logging
        theirs = handlers()[signal.SIGSEGV]
        rankfilter.set_identity(role="other"), logging.error("in another file")
        assert handlers()[signal.SIGSEGV] == theirs == of_the_jvm
    """
    start += "    of_the_jvm = handlers()[signal.SIGSEGV]\n"
    jobs.python(HANDLERS, *[start, CONFIGURE][::order], code, env={"RANK": 1})


def test_stacks_of_a_crash_follow_the_rank_to_another_file():
    code = "import logging; rankfilter.set_identity(role='other'), logging.info('moved'), ctypes.string_at(0)"
    jobs.python(CONFIGURE, NO_CORE, code, status=-signal.SIGSEGV, env={"RANK": 1})
    assert "Segmentation fault" in Path("logs/other-1.stacks").read_text() and not STACKS.exists()


@both_set_ups
def test_native_crash_leaves_stacks(set_up):
    code = """
        import time
        from rankfilter.write.monitor import threads
        def crash(): ctypes.string_at(0)
        while not all(threads.running.copy().values()):  # Python 3.14 ends its dump at a thread that has yet to begin.
            time.sleep(0.01)
        crash()
    """
    jobs.python(set_up, NO_CORE, code, status=-signal.SIGSEGV, env={"RANK": 1})
    assert "Segmentation fault" in STACKS.read_text() and "in crash" in STACKS.read_text()


@both_set_ups
def test_faulthandler_with_a_file_of_its_own_keeps_it(set_up):
    code = "faulthandler.enable(own := open('own', 'w')), ctypes.string_at(0)"
    jobs.python(set_up, NO_CORE, code, status=-signal.SIGSEGV, env={"RANK": 1})
    assert "Segmentation fault" in Path("own").read_text()


@pytest.mark.parametrize("name", ["train.log.{rank}", "train.{rank}", "{rank}", "rank{rank}/train.log"])
def test_each_rank_has_its_own_stacks_however_its_file_is_named(name):
    set_up = f"import logging, rankfilter; logging.root.addHandler(rankfilter.RankFileHandler('logs/{name}'))"
    code = "logging.warning('at work'), rankfilter.whoami().rank == 1 and ctypes.string_at(0)"
    for rank in range(3):
        jobs.python(set_up, NO_CORE, code, status=None, env={"RANK": rank, "WORLD_SIZE": 3})
    [stacks] = Path("logs").rglob("*.stacks")
    assert "1" in str(stacks)
    files = [path for path in Path("logs").rglob("*") if path.is_file() and path != stacks]
    [launch] = json.loads(jobs.run(*jobs.RANKFILTER, "why", "--json", *files, status=1).stdout)["launches"]
    assert launch["culprits"] == [1]
    assert "Segmentation fault" in json.dumps(launch)


def test_stacks_can_be_switched_off():
    code = """
        import faulthandler, logging, os, rankfilter, signal, sys
        logging.root.addHandler(rankfilter.RankFileHandler("logs/{rank}.jsonl", stacks=False))
        logging.warning("at work")
        assert not faulthandler.is_enabled() and len(sys._current_frames()) == 1
        os.kill(os.getpid(), signal.SIGTERM)
    """
    jobs.python(code, status=-signal.SIGTERM, env={"RANK": 1})
    assert [name for name in os.listdir("logs") if not name.endswith(".lock")] == ["1.jsonl"]


def test_healthy_rank_leaves_no_stacks_though_its_pool_is_terminated():
    code = """
        import multiprocessing, time
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(log.info, ["in the worker"])
            pool.apply_async(time.sleep, [60])
    """
    jobs.python(jobs.SET_UP, code, env={"RANK": 1})
    assert os.listdir("logs") == ["default-1.jsonl"]
