import errno
import gzip
import os
import signal
import sys
from pathlib import Path

import pytest

import rankfilter
from rankfilter.read.input import cores
from rankfilter.read.parse import picks

import jobs
from logs import Rank, command, launches


@pytest.fixture
def forks(monkeypatch):
    """Makes small files count as large on a machine with three cores, and lists the workers that are started."""
    monkeypatch.setattr(cores, "_BYTES_FOR_A_CORE", 1)
    monkeypatch.setattr(picks, "_STRETCH", 5_000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    started, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: started.append(fork()) or started[-1])
    yield started
    for pid in started:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def console():
    steps = [f"[rank{rank}]: step {step} loss 2.5\n" for step in range(500) for rank in range(4)]
    Path("out").write_text("".join(steps) + "[rank2]: torch.OutOfMemoryError: CUDA out of memory.\n")
    return "out"


def many_launches():
    samples = sorted((jobs.ROOT / "tests/samples/why").glob("*.log"))[::4]
    Path("out.gz").write_bytes(gzip.compress(b"".join(map(Path.read_bytes, samples))))
    return "out.gz"


def rank_files():
    for launch in range(2):
        for number in range(4):
            rank = Rank(number, at=1000 * launch, pid=100 * launch + number, noted=number < 3)
            for step in range(40):
                rank.say(f"step {step}")
            rank.crash("KeyError: 'x'") if number == launch else rank.say("waiting")
    return "logs"


@pytest.mark.parametrize("make", [console, many_launches, rank_files])
def test_one_core_and_several_give_the_same_answer(make, forks, monkeypatch):
    path = make()
    on_several = command("why", "--json", path, status=None)
    count = len(forks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert command("why", "--json", path, status=None) == on_several
    assert len(forks) == count >= 3


def test_lines_keep_their_numbers_across_the_workers(forks):
    [launch] = launches(console())
    assert (launch["summary"], launch["proof"][0]["line"]) == ("Rank 2 ran out of GPU memory after step 499.", 2001)


def test_load_starts_no_process(forks):
    assert rankfilter.load(console())[0].verdict["culprits"] == [2]
    assert not forks


@pytest.mark.parametrize("allowed", [0, 1])
def test_work_is_done_here_if_a_worker_cannot_be_started(allowed, forks, monkeypatch):
    def fork(real=os.fork):
        if len(forks) == allowed:
            raise BlockingIOError(errno.EAGAIN, "too many processes")
        return real()

    monkeypatch.setattr(os, "fork", fork)
    assert list(cores.map_on_cores(abs, range(0, -9, -1), cores=3, size=9)) == list(range(9))


def test_work_of_a_killed_worker_is_done_here_and_its_error_is_raised_here(forks):
    def work(number, here=os.getpid()):  # noqa: B008
        if number == 4 and os.getpid() != here:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1 // (number - 9), os.getpid() == here

    results = cores.map_on_cores(work, range(10), cores=3, size=10)
    assert [number for number in range(9) if next(results)[1]] == [4, 7]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_ctrl_c_ends_the_workers_quietly():
    code = """
        import os, signal, sys, time
        from rankfilter.cli.main import main
        from rankfilter.read.input import cores
        from rankfilter.read.parse import picks
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cores._BYTES_FOR_A_CORE, picks._STRETCH, os.sched_getaffinity = 1, 5_000, lambda _: {0, 1}
        picks._skim = lambda *_: os.write(1, b".") and time.sleep(600)
        sys.exit(main(["why", "out"]))
    """
    console()
    with jobs.started(sys.executable, jobs.script(code)) as process:
        assert os.read(process.stdout.fileno(), 1) + os.read(process.stdout.fileno(), 1) == b".."
        os.killpg(process.pid, signal.SIGINT)
        assert (process.communicate(timeout=30), process.returncode) == ((b"", b""), 130)  # No worker holds the pipes.
