"""`stacks` shows what real processes have saved, wherever the folder is read."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import jobs
from logs import Rank, ago, command, status

READY = """
    import ctypes, multiprocessing, signal, threading, time
    def ready(): open(f"ready-{os.environ['RANK']}", "w").close()
    def wait():
        ready()
        while not os.path.exists("go"): time.sleep(0.2)
"""


@contextmanager
def ranks(code, count=1, before=()):
    """Runs until the block ends. Each rank must then end well."""
    name = jobs.script(jobs.SET_UP, READY, code)
    with ExitStack() as stack:
        variables = [{"RANK": rank, "WORLD_SIZE": count} for rank in range(count)]
        processes = [stack.enter_context(jobs.started(*before, sys.executable, name, env=env)) for env in variables]
        jobs.wait_for(lambda: len(list(Path().glob("ready-*"))) == count)
        jobs.wait_for(lambda: len(list(Path().glob("logs/default-?.live.stacks"))) == count)
        time.sleep(1.5)  # Into the pause.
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
        text = command("stacks", "logs")[0]
    assert [line for line in text.splitlines() if line.endswith(":")][:2] == ["rank 1:", "ranks 0,2:"]
    marked = {line.split('"')[1].rpartition("/")[2]: ">" in line[:4] for line in text.splitlines() if "File" in line}
    assert marked == {"script.py": True, "queue.py": False, "threading.py": False}


@pytest.mark.exhaustive
def test_other_threads_show_if_they_are_in_the_users_code():
    code = """
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        (worker := threading.Thread(target=wait)).start()
        worker.join()
    """
    with ranks(code):
        found = stacks()[0]["groups"]
    assert [(group["kind"], group["stack"].count("in wait")) for group in found] == [("rank", 0), ("thread", 1)]


def test_rank_that_is_blocked_in_c_shows_and_stays_blocked():
    os.mkfifo("pipe")
    code = """
        def blocked():
            fd = os.open("pipe", os.O_RDWR)
            ready()
            assert ctypes.CDLL(None).read(fd, ctypes.create_string_buffer(1), 1) == 1
        blocked()
    """
    with ranks(code):
        shutil.copytree("logs", "on another machine")
        [group] = jobs.strict(command("stacks", "--json", "on another machine")[0])["groups"]
        assert group["stack"].endswith("in blocked") and 0 < group["age_s"] < 30
        [row] = status()["ranks"]
        assert row["place"].endswith("in blocked") and 0 < row["stack_age_s"] < 30
        Path("pipe").write_text("x")


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.exhaustive
def test_children_show_apart_from_their_rank(method):
    code = f"""
        if __name__ == "__main__":
            (child := multiprocessing.get_context({method!r}).Process(target=wait)).start()
            child.join()
    """
    with ranks(code):
        found = jobs.wait_for(lambda: (groups := stacks()[0]["groups"])[1:] and groups)
    assert os.listdir("logs") == ["default-0.jsonl"]
    assert [(group["kind"], group["ranks"]) for group in found] == [("rank", [0]), ("child", [0])]


@pytest.mark.exhaustive
def test_stack_of_a_stopped_process_grows_old():
    with ranks("wait()") as [stopped]:
        stopped.send_signal(signal.SIGSTOP)
        os.utime("logs/default-0.live.stacks", (time.time() - 600,) * 2)
        assert "as of 10 min ago" in command("stacks", "logs")[0]
        assert status()["silent"] == [0]
        stopped.send_signal(signal.SIGCONT)


def test_answer_that_release_0_2_saved_is_still_read():
    writer = Rank(0, 1, at=ago(5))
    answer = {"pid": 1000, "is_child": False, "stack": 'File "/job/train.py", line 31, in load'}
    saved = {"timestamp": jobs.read(writer.path, notes=True)[0]["timestamp"], "processes": [answer]}
    Path("logs/default-0.live.stacks").write_text(json.dumps(saved))
    assert [group["stack"] for group in stacks()[0]["groups"]] == [answer["stack"]]
    assert status()["ranks"][0]["place"] == "train.py:31 in load"


@pytest.mark.parametrize("content", ["", "[]", '{"timestamp": 3, "processes": [{"pid": 1000, "stack": ""}]}', "\0"])
def test_damaged_or_missing_beat_gets_a_clear_message(content):
    Rank(0, 1, at=ago(1))
    Path("logs/default-0.live.stacks").write_text(content)
    assert "rank 0: no stack is saved" in stacks(status=1)[1]
