import os
import socket
import sys
import time
from pathlib import Path

import pytest

import jobs
from logs import START, Rank, command, launches, verdicts

CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:4242"
TIMED_OUT = "DistBackendError: Watchdog caught collective operation timeout"


@pytest.mark.parametrize("cause", ["OutOfMemoryError: CUDA", "ConnectionResetError: Connection reset by peer"])
def test_cause_beats_secondary_errors_though_its_clock_is_late(cause):
    for rank in range(4):
        Rank(rank, at=90 * (rank == 2)).crash(cause if rank == 2 else CLOSED)
    [launch] = launches()
    assert [launch[key] for key in ("verdict", "culprits", "victims", "error", "world_size")] == [
        *("error", [2], [0, 1, 3], cause, 4)
    ]


def test_of_two_causes_the_earlier_is_the_culprit():
    Rank(0, 2).crash("KeyError: late", after=5)
    Rank(1, 2).crash("ValueError: early")
    [launch] = launches()
    assert (launch["culprits"], "KeyError: late" in launch["evidence"][1]) == ([1], True)


@pytest.mark.slow
def test_silent_node_among_1000_ranks_is_named_on_one_screen():
    for number in range(1000):
        rank = Rank(number, 1000).say("step 1")
        if number // 8 != 7:
            rank.crash(CLOSED if number % 2 else TIMED_OUT)
        Path(f"logs/default-{number}.stacks").touch()
    text = command("why", "logs", status=1)[0]
    assert text.startswith("Ranks 56-63 on gpu-7 stopped without logging why after step 1.\n  what to do ")
    assert "verdict     vanished (1000 ranks" in text
    assert "culprits    56-63 on gpu-7\n" in text and "victims     0-55,64-999\n" in text
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 180


def test_rank_that_never_wrote_a_line_has_vanished():
    for rank in (0, 1, 3):
        Rank(rank).crash(TIMED_OUT)
    assert verdicts() == [("vanished", [2])]


def test_error_that_was_survived_is_no_failure_and_no_cause():
    for number in range(4):
        Rank(number).say("step failed", "ERROR", exc_type="OSError", exc_message="x").end()
    for number in range(4):
        rank = Rank(number, at=100, pid=number + 1).say("step 1")
        if number == 1:
            rank.say("step failed", "ERROR", exc_type="OSError", exc_message="x").say("step 2")
        if number != 3:
            rank.crash(CLOSED)
    assert verdicts() == [("ok", []), ("vanished", [3])]


def test_job_that_is_still_running_has_not_vanished():
    name = jobs.script(jobs.SET_UP, "print(flush=True), input()")
    jobs.python(jobs.SET_UP, env={"RANK": 0, "WORLD_SIZE": 2})
    jobs.script(jobs.SET_UP, "print(flush=True), input()")
    with jobs.started(sys.executable, name, stdin=-1, env={"RANK": 1, "WORLD_SIZE": 2}) as process:
        process.stdout.readline()
        assert "rank 1: still running" in command("why", "logs")[0]
        process.kill(), process.wait()
    assert verdicts() == [("vanished", [1])]


@pytest.mark.parametrize(("age", "expected"), [(10, ("unknown", [])), (3600, ("vanished", [1]))])
def test_rank_on_another_machine_gets_some_minutes_to_end(age, expected):
    Rank(0, 2, at=time.time() - START - age).end()
    Rank(1, 2, at=time.time() - START - age)
    assert verdicts() == [expected]


def test_quiet_ranks_silence_on_a_console_is_no_evidence():
    first = Rank(0, noted=False, path="console").say("the words failed and error")
    assert "per-rank files" in command("why", "console")[0]
    first.crash(CLOSED)
    assert (verdicts("console"), command("why", "console", status=1)[1]) == ([("unknown", [])], "")
    Rank(3, noted=False, path="console").crash("ValueError: x")
    assert verdicts("console") == [("error", [3])]


def test_launches_on_one_console_are_told_apart():
    for launch in range(3):
        first = Rank(0, at=100 * launch, noted=False, path="console", pid=launch + 1).say("step", after=0)
        if launch != 1:
            Rank(launch + 1, at=100 * launch + 90, noted=False, path="console", pid=launch + 10).crash("ValueError: x")
        first.say("step", after=95)
    assert verdicts("console") == [("error", [1]), ("unknown", []), ("error", [3])]


def test_single_process_has_a_verdict_for_each_start():
    jobs.python(jobs.SET_UP, "log.info('hello'); 1 / 0", status=1)
    jobs.python(jobs.SET_UP, "log.info('hello')")
    assert [(launch["verdict"], launch["error"]) for launch in launches()] == [
        *(("error", "ZeroDivisionError: division by zero"), ("ok", None))
    ]


@pytest.mark.parametrize(
    "report",
    [
        "srun: error: gpu-7: task 1: Killed",
        "mpirun noticed that process rank 1 with PID 0 on node gpu-7 exited on signal 9 (Killed).",
    ],
)
def test_launchers_word_counts(report):
    Path("out").write_text(f"[rank0]: hello\n[rank1]: hello\n{report}\n")
    [launch] = launches("out")
    assert (launch["verdict"], launch["evidence"]) == ("vanished", ["rank 1 was killed by SIGKILL"])


@pytest.mark.parametrize("cause", ["DataLoader timed out after 5 seconds", "S3 read failed: Connection reset by peer"])
def test_ranks_own_timeout_is_not_secondary(cause):
    for rank in range(4):
        Rank(rank).crash(f"RuntimeError: {cause}" if rank == 2 else CLOSED)
    assert verdicts() == [("error", [2])]


def test_survived_error_is_not_blamed_for_a_kill():
    Rank(0, 2).crash(CLOSED)
    Rank(1, 2).say("bad sample", "ERROR", exc_type="KeyError", exc_message="x")
    Path("logs/default-1.stacks").touch()
    assert verdicts() == [("vanished", [1])]


def test_missing_files_of_a_healthy_job_are_no_failure():
    Rank(0).end()
    assert "the files of ranks 1-3 are not here" in command("why", "logs")[0]


def test_all_failed_needs_all():
    for number in range(4):
        Rank(number).crash("MemoryError: x") if number < 3 else Rank(number).end()
    assert verdicts() == [("error", [0, 1, 2])]


def agent(pid, rank, local_rank, clock="09:30:00"):
    """What torchrun prints when a worker fails."""
    return (
        f"E0105 {clock}.000000 1 torch/distributed/elastic/api.py:1] failed (exitcode: 1) local_rank: {local_rank} "
        f"(pid: {pid}) of binary\n{'-' * 9}\n{'-' * 9}\n  rank : {rank} (local_rank: {local_rank})\n"
        f"  exitcode : 1 (pid: {pid})\n"
    )


def traceback(prefix, error):
    return f'{prefix}Traceback (most recent call last):\n{prefix}  File "a.py", line 1\n{prefix}{error}\n'


def test_plain_traceback_after_which_the_rank_went_on_is_no_failure():
    Path("out").write_text(
        f"[default0]:WARNING:root:no cache\n{traceback('[default0]:', 'OSError: x')}[default0]:done\n"
    )
    assert "no line shows a failure" in command("why", "out")[0]


def test_traceback_without_a_rank_is_shown_with_the_rank_that_the_launcher_names():
    Path("out").write_text(traceback("", "OSError: no shard") + agent(70, 2, 2))
    [launch] = launches("out")
    assert (launch["culprits"], launch["error"]) == ([2], "OSError: no shard")


def test_two_nodes_in_one_file_are_one_launch():
    text = traceback("[rank1]: ", "KeyError: 1") + agent(70, 1, 1) + traceback("[rank2]: ", CLOSED) + agent(80, 2, 0)
    Path("out").write_text(text + "srun: error: gpu-1: tasks 0-1: Exited with exit code 1\n")
    assert [(x["culprits"], x["victims"]) for x in launches("out")] == [([1], [2])]


def test_consoles_of_other_jobs_are_other_launches():
    Rank(0, 1, at=20).end()
    Path("first").write_text(agent(70, 0, 0))
    Path("second").write_text(agent(80, 0, 0, "09:30:10"))
    for name in ("first", "second"):  # torch's lines have no year, so the file's time gives it.
        os.utime(name, (START, START))
    assert sorted(verdicts("logs", "first", "second")) == [("error", [0]), ("error", [0]), ("ok", [])]


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("srun: error: gpu-7: tasks 0,2-3: Out Of Memory", ("vanished", [0, 2, 3])),
        ("  Process name: [[31686,1],1]\n  Exit code:    3", ("error", [1])),
        ("=   EXIT CODE: 9", ("unknown", [])),
    ],
)
def test_other_reports_of_launchers_are_failures(report, expected):
    Path("out").write_text(f"[rank0]: hello\n{report}\n")
    assert (verdicts("out"), command("why", "out", status=1)[1]) == ([expected], "")


def test_verdict_opens_with_one_sentence_and_blames_by_role_rank_and_node():
    for number in range(4):
        rank = Rank(number, node="gpu-07", role="trainer").say("step 39")
        if number == 2:
            out_of_memory = {"exc_type": "OutOfMemoryError", "exc_message": "CUDA out of memory", "exc_info": "..."}
            rank.say("uncaught", "CRITICAL", "py.exceptions", step=40, **out_of_memory)
    [launch] = launches()
    assert command("why", "logs", status=1)[0].startswith("Rank 2 on gpu-07 ran out of GPU memory at step 40.\n")
    assert (launch["action"], launch["blamed"]) == ("fix", [{"role": "trainer", "rank": 2, "node": "gpu-07"}])
    assert launch["proof"] == [{"file": "logs/default-2.jsonl", "line": 3, "text": "uncaught"}]
    page = command("report", "logs", "-o", "-")[0]
    assert all(
        text in page for text in (launch["summary"], "gpu_memory (action: fix)", "default-2.jsonl:3", "smaller batch")
    )


def test_pid_that_another_process_has_now_is_not_running():
    with jobs.started(sys.executable, "-c", "input()", stdin=-1) as process:
        Rank(0, 1, node=socket.gethostname(), pid=process.pid, at=time.time() - START - 60)
        assert verdicts() == [("vanished", [0])]


def test_error_logged_just_before_the_whole_job_was_killed_is_shown():
    for number in range(2):
        Rank(number, 2).say("step 1").say(*("the disk is slow", "ERROR") if number else ("step 2",))
    assert [(launch["verdict"], launch["error"]) for launch in launches()] == [("unknown", "the disk is slow")]


ABORT = "Fatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n"
SIGTERM = "Stack (most recent call first):\n"
IN_ALL_REDUCE = '  File "distributed_c10d.py", line 1 in all_reduce\n  File "a.py", line 5 in train\n'
AT_ITEM, ASLEEP = '  File "a.py", line 6 in train\n', '  File "a.py", line 9 in save\n'


@pytest.mark.parametrize(
    ("stacks", "expected"),
    [
        ([ABORT + IN_ALL_REDUCE, SIGTERM + IN_ALL_REDUCE, SIGTERM + ASLEEP], ("stalled", [2])),
        ([ABORT + AT_ITEM, ABORT + AT_ITEM, SIGTERM + ASLEEP, SIGTERM + AT_ITEM], ("stalled", [2])),
        ([ABORT + IN_ALL_REDUCE, ABORT + IN_ALL_REDUCE, ABORT + ASLEEP], ("stalled", [2])),
        ([ABORT + IN_ALL_REDUCE, ABORT + IN_ALL_REDUCE, ""], ("stalled", [2])),
        ([ABORT + IN_ALL_REDUCE] * 3, ("stalled", [])),
        ([SIGTERM + IN_ALL_REDUCE, SIGTERM + IN_ALL_REDUCE, ABORT + ASLEEP], ("vanished", [2])),
        ([SIGTERM + IN_ALL_REDUCE, ABORT.replace("Thread", "Current thread") + IN_ALL_REDUCE], ("vanished", [1])),
        ([SIGTERM + IN_ALL_REDUCE, SIGTERM + ASLEEP], ("stopped", [])),
    ],
)
def test_abort_by_nccls_watchdog_marks_a_victim_and_any_other_abort_a_culprit(stacks, expected):
    for number, text in enumerate(stacks):
        Rank(number, len(stacks)).say("step 1")
        Path(f"logs/default-{number}.stacks").write_text(text)
    assert verdicts() == [expected]


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("sys.exit(3)", 3, None),
        ("exit('shard 2 is missing')", 1, "shard 2 is missing"),
        ("sys.exit()", 0, None),
        ("try: sys.exit(3)\nfinally: log.info('cleaning up')", 3, None),
        ("try: sys.exit(3)\nexcept SystemExit: pass", 0, None),
        ("import threading; threading.Thread(target=sys.exit, args=[3]).start()", 0, None),
        ("log.root.handlers = [Masking()]; sys.exit('bad token hunter2')", 1, "bad token ***"),
    ],
)
def test_end_note_has_the_status_and_text_of_the_exit_that_ended_the_process(code, status, text):
    masking = """
        import logging, sys
        log = logging.getLogger("job")
        class Hide(logging.Formatter):
            def format(self, record): return super().format(record).replace("hunter2", "***")
        class Masking(logging.StreamHandler):
            def __init__(self): super().__init__(), self.setFormatter(Hide())
    """
    jobs.under_run(masking, code, status=status or 0, env={"RANK": 0, "WORLD_SIZE": 1})
    end = jobs.read("logs/default-0.jsonl", notes=True)[-1]
    assert (end["outcome"], end.get("status"), end.get("cause")) == ("exit", status, text)
    assert [(launch["verdict"], launch["error"]) for launch in launches()] == [("error" if status else "ok", text)]


def test_rank_that_lost_a_peer_just_before_its_own_sigterm_was_stopped_with_the_rest():
    lost = {"exc_type": "RuntimeError", "exc_message": "Connection closed by peer", "exc_info": "..."}
    for number, stack in enumerate([IN_ALL_REDUCE, IN_ALL_REDUCE, ASLEEP]):
        rank = Rank(number, 3).say("step 1")
        if number == 1:
            rank.say("uncaught", "CRITICAL", "py.exceptions", **lost)
        Path(f"logs/default-{number}.stacks").write_text(SIGTERM + stack)
    assert verdicts() == [("stopped", [])]


def test_node_that_fell_silent_before_the_watchdogs_aborts_has_vanished():
    for number in range(16):
        Rank(number, 16).say("step 1")
        Path(f"logs/default-{number}.stacks").write_text(ABORT + IN_ALL_REDUCE if number < 8 else "")
    assert verdicts() == [("vanished", list(range(8, 16)))]
