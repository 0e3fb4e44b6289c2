"""Whose file it is, and which of the program's output keeps its form."""

import os
import stat
from pathlib import Path

import pytest

import jobs

START = "import logging, os, sys\nlog = logging.getLogger('job')"
AUDIT = """
    os.close(os.open("audit.log", os.O_CREAT, 0o600))
    audit = logging.getLogger("audit")
    audit.addHandler(logging.FileHandler("audit.log"))
"""


def write_to(names, rank, size=4):
    code = f"""
        for name in {names}:
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            logging.root.addHandler(logging.FileHandler(name))
        log.info("hello")
    """
    jobs.under_run(START, code, env={"RANK": rank, "WORLD_SIZE": size})
    return [name for name in names if Path(name).read_text()]


def test_file_is_a_ranks_own_if_its_path_says_rank():
    own = ["rank3.log", "log.rank_03.txt", "rank_3_of_4.log", "RANK-3/out/a.log"]
    shared = ["llama-3.log", "run3.log", "3.log", "3/a.log", "rank33.log", "rank2.log", "lora_rank3.log"]
    assert write_to(own + shared, rank=3) == own


def test_file_is_a_ranks_own_if_another_rank_has_its_sibling():
    write_to(["train0.log", "worker_00/out.log", "llama-1.log"], rank=0)
    assert write_to(["train1.log", "worker_01/out.log", "seed_1.log"], rank=1) == ["train1.log", "worker_01/out.log"]


def test_lines_from_before_the_sibling_came_are_not_lost():
    code = """
        logging.basicConfig(filename="train1.log", format="%(message)s")
        log.info("early"), open("train0.log", "w"), log.info("late")
    """
    jobs.under_run(START, code, env={"RANK": 1, "WORLD_SIZE": 2})
    assert Path("train1.log").read_text() == "early\nlate\n"


def test_file_with_the_pid_is_the_ranks_own():
    jobs.under_run(START, "logging.basicConfig(filename=f'pid{os.getpid()}.log'), log.info('hello')", env={"RANK": 1})
    assert "hello" in next(Path().glob("pid*.log")).read_text()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("propagates", [True, False])
def test_logger_of_a_private_file_is_neither_filtered_nor_copied(rank, propagates):
    say = f"audit.propagate = {propagates}; audit.info('ada signed in'), log.error('failed')"
    result = jobs.under_run(START, AUDIT, say, env={"RANK": rank})
    assert Path("audit.log").read_text() == "ada signed in\n"
    assert "ada" not in result.stderr + Path(f"logs/default-{rank}.jsonl").read_text()


@pytest.mark.parametrize(
    "change",
    [
        "audit.handlers = [logging.StreamHandler(open('audit.log', 'a'))]",
        "audit.handlers = [logging.handlers.MemoryHandler(1, target=audit.handlers[0])]",
        "audit.handlers = [logging.handlers.QueueHandler(lines := queue.Queue())]\n"
        "(listener := logging.handlers.QueueListener(lines, file)).start(), atexit.register(listener.stop)",
    ],
    ids=["a stream", "a buffer", "a queue"],
)
def test_private_file_is_private_behind_anything(change):
    start = "import atexit, logging.handlers, queue; file = audit.handlers[0]"
    jobs.under_run(START, AUDIT, start, change, "audit.info('ada signed in')", env={"RANK": 1})
    assert Path("audit.log").read_text() == "ada signed in\n" and jobs.read("logs/default-1.jsonl") == []


def test_rotation_keeps_the_files_mode():
    code = "os.chmod('logs/default-0.jsonl', 0o600)\nfor step in range(30): log.info('step %d', step)"
    jobs.under_run(START, code, flags=["--max-bytes=2000"], env={"RANK": 0})
    parts = list(Path("logs").glob("*.jsonl*"))
    assert len(parts) > 3 and {stat.S_IMODE(os.stat(part).st_mode) for part in parts} == {0o600}


@pytest.mark.parametrize("set_up", ["basicConfig(stream=sys.stdout, format='%(message)s')", "root.addHandler(bare)"])
def test_bare_lines_on_stdout_keep_their_form(set_up):
    code = f"bare = logging.StreamHandler(sys.stdout); logging.{set_up}; log.info('step,loss'), log.info('1,0.5')"
    result = jobs.under_run(START, code, env={"RANK": 0})
    assert (result.stdout, result.stderr) == ("step,loss\n1,0.5\n", "")
    assert jobs.messages(jobs.read("logs/default-0.jsonl")) == ["step,loss", "1,0.5"]


@pytest.mark.parametrize("environment", [{}, {"FORCE_COLOR": 1, "TERM": "xterm"}], ids=["pipe", "colour"])
def test_lines_stay_whole_and_on_stderr_while_a_rich_bar_runs(environment):
    code = """
        import rich.progress
        with rich.progress.Progress() as bar:
            bar.add_task("training")
            log.error("a long line " * 20)
    """
    result = jobs.under_run(START, code, env={"RANK": 0, **environment})
    assert jobs.messages(result.stderr) == ["a long line " * 20] and "long line" not in result.stdout


@pytest.mark.parametrize("propagates", [True, False])
def test_frameworks_own_console_doubles_no_line_under_plain_dict_config(propagates):
    code = f"""
        framework = logging.getLogger("framework")
        framework.addHandler(logging.StreamHandler())
        framework.propagate = {propagates}
        framework.warning("one"), logging.root.addHandler(logging.StreamHandler()), log.warning("two")
    """
    shown = jobs.python(jobs.SET_UP, code, env={"RANK": 0}).stderr
    assert (shown.count("one"), shown.count("two")) == (1, 1)


@pytest.mark.parametrize("clear", ["root.handlers.clear()", "root.handlers = []", "basicConfig(force=True)"])
def test_rank_file_outlasts_the_clearing_of_roots_handlers(clear):
    jobs.python(jobs.SET_UP, f"log.info('before'); logging.{clear}; log.info('after')", env={"RANK": 1})
    assert jobs.messages(jobs.read("logs/default-1.jsonl")) == ["before", "after"]
