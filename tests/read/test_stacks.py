"""`stacks` gets answers from real processes, and harms none."""

import os
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from rankfilter.read.status.ask import ask

import jobs
from logs import Rank, ago, command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="`stacks` needs Linux")

READY = """
    import ctypes, multiprocessing, signal, threading, time
    def ready(): open(f"ready-{os.environ['RANK']}", "w").close()
    def wait():
        ready()
        while not os.path.exists("go"): time.sleep(0.02)
"""


@contextmanager
def ranks(code, count=1, before=()):
    """Runs until the block ends. Each rank must then end well."""
    name = jobs.script(jobs.SET_UP, READY, code)
    with ExitStack() as stack:
        variables = [{"RANK": rank, "WORLD_SIZE": count} for rank in range(count)]
        processes = [stack.enter_context(jobs.started(*before, sys.executable, name, env=env)) for env in variables]
        jobs.wait_for(lambda: len(list(Path().glob("ready-*"))) == count)
        yield processes
        Path("go").touch()
        for process in processes:
            assert jobs.finish(process).stdout == ""


def stacks(status=0):
    out, err = command("stacks", "--json", "logs", status=status)
    return jobs.strict(out), err


def test_equal_stacks_show_once_the_rarest_first_and_the_users_frames_marked():
    code = """
        import queue
        def load():
            ready(); queue.Queue().get()
        threading.Thread(target=lambda: (wait(), os._exit(0)), daemon=True).start()
        load() if os.environ["RANK"] == "1" else threading.Event().wait()
    """
    with ranks(code, 3):
        time.sleep(0.2)
        text = command("stacks", "logs")[0]
    assert [line for line in text.splitlines() if line.endswith(":")][:2] == ["rank 1:", "ranks 0,2:"]
    marked = {line.split('"')[1].rpartition("/")[2]: ">" in line[:4] for line in text.splitlines() if "File" in line}
    assert marked == {"script.py": True, "queue.py": False, "threading.py": False}


def test_other_threads_show_if_they_are_in_the_users_code():
    code = """
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        (worker := threading.Thread(target=wait)).start()
        worker.join()
    """
    with ranks(code):
        found = stacks()[0]["groups"]
    assert [(group["kind"], group["stack"].count("in wait")) for group in found] == [("rank", 0), ("thread", 1)]


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
def test_rank_that_is_blocked_in_c_answers_and_stays_blocked(library):
    os.mkfifo("pipe")
    code = f"""
        def blocked():
            fd = os.open("pipe", os.O_RDWR)
            ready()
            assert ctypes.{library}(None).read(fd, ctypes.create_string_buffer(1), 1) == 1
        blocked()
    """
    with ranks(code):
        time.sleep(0.2)
        for _ in range(2):
            [group] = stacks()[0]["groups"]
            assert group["stack"].endswith("in blocked")
        Path("pipe").write_text("x")


def test_rank_that_is_busy_in_python_survives_many_questions():
    """faulthandler's own handler crashes such a process about once in a hundred times."""
    code = """
        ready()
        while not os.path.exists("go"):
            for _ in range(100): sorted(range(50), key=lambda value: sum(n for n in range(3)))
    """
    with ranks(code):
        answers = [asked for _ in range(100) for asked in ask(["logs/default-0.jsonl"], print)]
    assert len(answers) == 100


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_answer_apart_from_their_rank(method):
    code = f"""
        if __name__ == "__main__":
            (child := multiprocessing.get_context({method!r}).Process(target=wait)).start()
            child.join()
    """
    with ranks(code):
        found = stacks()[0]["groups"]
    assert [(group["kind"], group["ranks"]) for group in found] == [("rank", [0]), ("child", [0])]


def test_signals_of_slurm_lightning_and_submitit_are_left_alone():
    code = """
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGCONT, signal.SIGURG, signal.SIGHUP):
            signal.signal(number, print)
        wait()
    """
    with ranks(code):
        assert stacks()[0]["unreached"] == []


@pytest.mark.parametrize(
    "code",
    [
        "for number in range(signal.SIGRTMIN, signal.SIGRTMAX): signal.signal(number, print)",
        "for number in range(signal.SIGRTMIN, signal.SIGRTMAX): signal.signal(number, signal.SIG_DFL)",
        "os.closerange(3, 9000)",
        "os.execvp('sh', ['sh', '-c', 'touch ready-0; until [ -e go ]; do sleep 0.05; done'])",
    ],
)
def test_process_that_is_no_longer_ready_is_not_signalled(code):
    with ranks(f"{code}\nwait()"):
        found, notes = stacks(status=1)
    assert found == {"groups": [], "unreached": [0]} and "rank 0: no answer" in notes


def test_process_that_waits_for_any_signal_is_not_woken():
    with ranks("signal.signal(signal.SIGUSR1, lambda *_: sys.exit()), ready(), signal.pause(), print('woken')") as [
        job
    ]:
        time.sleep(0.2)
        assert "signal.pause()" in stacks(status=1)[1]
        job.send_signal(signal.SIGUSR1)


def test_stopped_process_stays_stopped():
    with ranks("wait()", 2) as (_, stopped):
        stopped.send_signal(signal.SIGSTOP)
        os.waitpid(stopped.pid, os.WUNTRACED)
        found, notes = stacks()
        assert found["unreached"] == [1] and f"process {stopped.pid} did not answer" in notes
        stopped.send_signal(signal.SIGCONT)


def test_pid_in_the_log_that_is_another_jobs_now_is_left_alone():
    with ranks("wait()") as [process]:
        Rank(0, 1, at=ago(1), path="old/default-0.jsonl", node=os.uname().nodename, pid=process.pid)
        assert jobs.strict(command("stacks", "--json", "old", status=1)[0])["groups"] == []


def test_job_on_another_node_gets_a_clear_message():
    Rank(0, 1, at=ago(1))
    assert "rank 0: on another node (gpu-0); run this there" in stacks(status=1)[1]
