import os
import signal
import sys
import time
from pathlib import Path

import pytest

import jobs

STACKS = Path("logs/default-1.stacks")
WAIT = """
    import threading
    def stuck():
        print(flush=True)
        threading.Event().wait()
    stuck()
"""
NO_CORE = "import ctypes, faulthandler, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"


def terminate(process):
    process.stdout.readline()
    time.sleep(0.2)  # Into the wait.
    process.terminate()


def test_sigterm_leaves_stacks_and_still_kills():
    with jobs.started(sys.executable, jobs.script(jobs.SET_UP, WAIT), env={"RANK": 1}) as process:
        terminate(process)
        assert jobs.finish(process, -signal.SIGTERM, timeout=10).stderr == ""
    assert "in stuck" in STACKS.read_text()


@pytest.mark.parametrize("order", [1, -1], ids=["set after", "set before"])
def test_programs_handler_runs_for_every_sigterm_though_it_waits_on_a_lock(order):
    handler = """
        import signal, sys
        seen = []
        def handle(number, frame):
            assert signal.getsignal(number) is handle
            sys.exit(7) if seen else seen.append(print(flush=True))
        assert signal.signal(signal.SIGTERM, handle) is signal.SIG_DFL
    """
    with jobs.started(sys.executable, jobs.script(*[jobs.SET_UP, handler][::order], WAIT), env={"RANK": 1}) as process:
        terminate(process), terminate(process)
        jobs.finish(process, 7, timeout=10)
    assert STACKS.read_text().count("in stuck") == 2


def test_dump_does_not_crash_a_rank_whose_other_thread_is_busy():
    code = """
        import copy, signal, threading, time
        deep = []
        for _ in range(30):
            deep = [deep]
        def busy():
            while True:
                copy.deepcopy(deep)
        threading.Thread(target=busy, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: print(flush=True))
        print(flush=True), time.sleep(60)
    """
    with jobs.started(sys.executable, jobs.script(jobs.SET_UP, code), env={"RANK": 1}) as process:
        for _ in range(30):
            assert process.stdout.readline() == b"\n"
            time.sleep(0.02)
            process.terminate()
        process.kill()


@pytest.mark.parametrize("before", ["", "faulthandler.enable(all_threads=True)"])
def test_native_crash_leaves_stacks(before):
    code = "def crash(): ctypes.string_at(0)\ncrash()"
    jobs.python(jobs.SET_UP, NO_CORE, before, code, status=-signal.SIGSEGV, env={"RANK": 1})
    assert "Segmentation fault" in STACKS.read_text() and "in crash" in STACKS.read_text()


def test_faulthandler_with_a_file_of_its_own_keeps_it():
    code = "faulthandler.enable(own := open('own', 'w')), ctypes.string_at(0)"
    jobs.python(jobs.SET_UP, NO_CORE, code, status=-signal.SIGSEGV, env={"RANK": 1})
    assert "Segmentation fault" in Path("own").read_text()


def test_healthy_rank_leaves_no_stacks_though_its_pool_is_terminated():
    code = """
        import multiprocessing, time
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(log.info, ["in the worker"])
            pool.apply_async(time.sleep, [60])
    """
    jobs.python(jobs.SET_UP, code, env={"RANK": 1})
    assert os.listdir("logs") == ["default-1.jsonl"]


@pytest.mark.torch
def test_rank_blocked_in_a_collective_dies_of_sigterm_and_not_of_the_later_sigkill():
    code = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def stuck():
            dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 2:
            time.sleep(1)
            with open("pids") as file:
                os.kill(int(file.read()), 15)
        if dist.get_rank() == 1:
            open("pids", "w").write(str(os.getpid()))
            stuck()
        time.sleep(600)
    """
    result = jobs.run(*jobs.torchrun(3, jobs.script(jobs.SET_UP, code)), status=1)
    assert "in stuck" in STACKS.read_text() and "in all_reduce" in STACKS.read_text()
    assert "failed (exitcode: -15) local_rank: 1" in result.stderr
    assert "SIGKILL" not in result.stderr
