"""How a failed job ends: the launcher's answer, torchrun's error file, the termination log and `--fix-status`."""

import itertools
import json
import os
import re
import shlex
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import pytest

import rankfilter
from rankfilter.cli import termination_log
from rankfilter.read.why import one_node
from rankfilter.read.why.rules import judge

import jobs
from logs import launches, verdicts

PROGRAM = jobs.ROOT / "tests/programs/ending.py"
FLAGS = ("--fix-status=42", "--termination-log=answer")
RUN = [*jobs.RANKFILTER, "run", *FLAGS]
NODE = socket.gethostname()
FIX_IT = "What to do: Fix this error, at {}. The job would most likely fail again in the same way."
FIX_ENDING = FIX_IT.format("ending.py:32 in <module>")
LOST_PEER = 'RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:1")'
ON_SIGTERM = """
    import os, signal, sys, time
    def on_sigterm(number, frame):
        {}
    signal.signal(signal.SIGTERM, on_sigterm)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
"""


def answer_in(console):
    return [record["message"] for record in jobs.records(console) if record["logger"] == "rankfilter.why"]


def written():
    return Path("answer").read_text(encoding="utf-8").splitlines()


def root_cause(console):
    return console.partition("Root Cause")[2]


def verdicts_on(console):
    Path("console").write_text(console)
    return verdicts("console")


def as_rank(rank, *code, status, flags=FLAGS, **env):
    return jobs.under_run(*code, flags=flags, status=status, env={"RANK": rank, "WORLD_SIZE": 4, **env})


# The launcher's answer


@pytest.mark.torch
@pytest.mark.parametrize("format", ["text", "json"])
def test_torchrun_ends_with_the_traceback_in_its_table_and_then_the_answer(format):
    result = jobs.run(*RUN, f"--format={format}", "--", *jobs.torchrun(2, PROGRAM, "exception"), status=42)
    [launch] = launches("logs")
    assert written() == [launch["summary"], f"What to do: {launch['advice']}"]
    assert written()[0] == f"Rank 1 on {NODE} failed after step 199: ValueError: bad batch in attempt 0"
    *_, border, sentence, advice = result.stderr.splitlines()
    assert set(border) == {"="} and written()[0] in sentence and FIX_ENDING in advice
    assert answer_in(result.stderr) == (written() if format == "json" else [])
    assert re.search(r"(?s)rank +: 1 .*raise ValueError", root_cause(result.stderr))
    assert verdicts_on(result.stderr) == [("error", [1])]


@pytest.mark.torch
def test_launcher_in_a_script_answers_for_its_last_attempt_in_files_of_any_name():
    config = jobs.EXAMPLE_CONFIG.read_text().replace("logs/{role}-{rank}.jsonl", "out/{rank}/train.log")
    Path("logging.yaml").write_text(config)
    job = shlex.join(map(str, jobs.torchrun(2, "--max-restarts=1", PROGRAM, "exception")))
    os.mkdir("tmp")
    flags = ["--config=logging.yaml", "--max-bytes=20K"]
    result = jobs.run(*RUN, *flags, "--", "sh", "-c", f"{job}; echo $?", env={"TMPDIR": Path("tmp").resolve()})
    assert result.stdout == "42\n" and Path("out/1/train.log.1").exists()
    assert answer_in(result.stderr) == written()
    assert written() == [f"Rank 1 on {NODE} failed after step 199: ValueError: bad batch in attempt 1", FIX_ENDING]
    assert not list(Path("tmp").glob("rankfilter-*"))


@pytest.mark.torch
@pytest.mark.exhaustive
def test_only_the_node_of_the_culprit_asks_for_a_fix():
    port, faulty = jobs.free_port(), jobs.ROOT / "tests/programs/faulty.py"
    nodes = [jobs.torchrun(2, "--nnodes=2", f"--node-rank={node}", faulty, "exception", port=port) for node in (0, 1)]
    with jobs.started(*RUN, "--", *nodes[0]) as first, jobs.started(*RUN, "--", *nodes[1]) as second:
        victims, culprits = jobs.finish(first, 1).stderr, jobs.finish(second, 42).stderr
    command = f"rankfilter why {Path('logs').resolve()}"
    assert answer_in(victims) == [
        f"Ranks 0-1 on {NODE} seem to be only victims. To find the cause, run `{command}` on the logs of all nodes."
    ]
    assert answer_in(culprits) == written()
    advice = FIX_IT.format("faulty.py:27 in break_down")
    assert written() == [f"Rank 2 on {NODE} failed after step 1: ValueError: bad batch on rank 2", advice]
    assert "error.json" not in victims
    assert verdicts_on(victims + culprits) == [("error", [2])]


@pytest.mark.torch
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGTERM to the launcher"])
@pytest.mark.exhaustive
def test_error_with_which_a_rank_answers_sigterm_is_no_bug(fault):
    result = jobs.run(*RUN, "--", *jobs.torchrun(2, PROGRAM, fault), status=1)
    assert "RuntimeError: preempted" in result.stderr and "error.json" not in result.stderr


@pytest.mark.torch
@pytest.mark.parametrize(("arguments", "status"), [([PROGRAM, "healthy"], 0), (["--no-such-option"], 2)])
@pytest.mark.exhaustive
def test_launcher_says_nothing_of_an_earlier_failure(arguments, status):
    as_rank(1, "raise ValueError('earlier')", flags=(), status=1)
    result = jobs.run(*RUN, "--", *jobs.torchrun(2, *arguments), status=status)
    assert not answer_in(result.stderr) and not Path("answer").exists()


@pytest.mark.torch
@pytest.mark.parametrize("has_a_group", [True, False])
@pytest.mark.exhaustive
def test_parent_of_spawned_ranks_answers(has_a_group):
    code = f"""
        import os, time, torch.distributed as dist, torch.multiprocessing as mp
        def work(rank):
            if {has_a_group}:
                dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
                dist.barrier()
            time.sleep(600 * (rank == 0))
            raise ValueError("bad batch")
        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
    """
    result = jobs.under_run(code, flags=FLAGS, status=42)
    assert answer_in(result.stderr) == written()
    assert re.fullmatch(r"Rank 1.* failed: ValueError: bad batch", written()[0])


@pytest.mark.framework
@jobs.needs("deepspeed", "accelerate")
@pytest.mark.parametrize("launcher", ["deepspeed.launcher.runner", "accelerate.commands.launch"])
def test_nested_launchers_answer_once(launcher):
    options = ["--num_processes=1", "--cpu"]
    if "deepspeed" in launcher:
        options = ["--num_gpus=1", "--master_addr=127.0.0.1", f"--master_port={jobs.free_port()}"]
    command = [sys.executable, "-m", launcher, *options, jobs.script("raise ValueError('bad batch')")]
    result = jobs.run(*RUN, "--", *command, status=42, env={"DS_ACCELERATOR": "cpu"})
    assert answer_in(result.stderr) == written()
    assert written()[0].endswith("failed: ValueError: bad batch")


@pytest.mark.parametrize(
    "recording", sorted((jobs.ROOT / "tests/samples/faults").iterdir()), ids=lambda path: path.name
)
def test_no_node_blames_a_rank_that_the_logs_of_all_nodes_do_not(recording):
    """Each part of a recorded job's ranks stands for a node."""
    whole, files = rankfilter.load(recording / "logs")[-1].verdict, sorted(recording.glob("logs/default-?.jsonl"))
    if whole["verdict"] == "all_failed":
        pytest.skip("every rank failed, so none can be blamed wrongly")
    was_sure = False
    for paths in (part for size in range(1, len(files)) for part in itertools.combinations(files, size)):
        job = one_node.without_absent_ranks(rankfilter.load(paths)[-1].judged()[0])
        verdict = judge(job, time.time())
        if verdict.failed:
            is_sure = one_node.holds_a_culprit(job, verdict) or one_node.may_stop_retries(job, verdict)
            assert not is_sure or {rank.number for rank in verdict.culprits} <= set(whole["culprits"]), paths
            was_sure |= is_sure
    assert was_sure or whole["verdict"] != "error"


# A program of any kind is a launcher if it starts ranks.
PARENT = """
    import os, subprocess, sys
    child = "import logging; logging.error('hello'); raise ValueError('bad batch')"
    subprocess.run([sys.executable, "-c", child], env={**os.environ, "RANK": "1", "WORLD_SIZE": "16000"})
"""


def test_launcher_opens_no_file_of_another_node():
    os.mkdir("logs")
    os.mkfifo("logs/default-7.jsonl")
    as_rank(0, "raise KeyError('of another job')", flags=(), status=1, WORLD_SIZE=16000)
    result = jobs.under_run(PARENT, "sys.exit(1)", flags=FLAGS[:1], status=42)
    assert answer_in(result.stderr) == [
        f"Rank 1 on {NODE} failed: ValueError: bad batch",
        FIX_IT.replace(", at {}", ""),
    ]


@pytest.mark.parametrize("python", ["exit 1", pytest.param("exec sleep 600", marks=pytest.mark.slow)])
@pytest.mark.exhaustive
def test_failure_to_answer_changes_nothing(python):
    Path("python").write_text(f"#!/bin/sh\n{python}\n")
    os.chmod("python", 0o755)
    code = PARENT, "sys.executable = os.path.abspath('python')", "sys.exit(3)"
    result = jobs.under_run(*code, flags=FLAGS[:1], status=3)
    assert jobs.messages(result.stderr) == ["hello", "uncaught ValueError: bad batch"]
    assert len(result.stderr.splitlines()) == 2


# Without a launcher


def test_new_status_comes_after_the_whole_of_the_programs_exit():
    code = """
        import atexit, ctypes
        atexit.register(print, "exit handler")
        ctypes.CDLL(None).printf(b"from C")
        left_open = open("results", "w")
        left_open.write("in a buffer")
        raise ValueError("bad batch")
    """
    result = jobs.under_run(code, flags=FLAGS, status=42)
    assert (result.stdout, Path("results").read_text()) == ("exit handler\nfrom C", "in a buffer")
    assert written() == ["A process failed: ValueError: bad batch", FIX_IT.format("script.py:7 in <module>")]
    assert jobs.messages(result.stderr) == ["uncaught ValueError: bad batch"]


@pytest.mark.parametrize(
    ("code", "status", "start"),
    [
        ("raise ValueError('bad batch')", 42, f"Rank 2 on {NODE} failed: ValueError"),
        ("raise RuntimeError('CUDA out of memory.')", 42, f"Rank 2 on {NODE} ran out of GPU memory"),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error')", 1, f"Rank 2 on {NODE} had a GPU fault"),
        ("import sys; sys.exit(3)", 3, f"Rank 2 on {NODE} exited with status 3"),
        ("import logging, sys; logging.error('giving up'); sys.exit(1)", 1, f"Rank 2 on {NODE} exited with status 1"),
        (f"raise {LOST_PEER}", 1, f"Rank 2 on {NODE} seems to be only a victim"),
        ("raise RuntimeError('Timed out waiting 3000ms for recv operation')", 1, f"Rank 2 on {NODE} seems"),
        ("raise type('DistBackendError', (RuntimeError,), {})('a new message')", 1, "These logs don't show whether"),
        (ON_SIGTERM.format("raise RuntimeError('preempted')"), 1, "These logs don't show whether"),
    ],
)
def test_rank_asks_for_a_fix_only_after_an_exception_of_its_own(code, status, start):
    as_rank(2, code, status=status)
    assert written()[0].startswith(start)


def test_ctrl_c_still_ends_the_program_with_its_signal():
    as_rank(2, "raise KeyboardInterrupt", status=-2)
    assert not Path("answer").exists()


def test_subprocess_of_the_program_keeps_its_status():
    code = "import subprocess, sys; print(subprocess.run([sys.executable, '-c', 'raise KeyError']).returncode)"
    for env in ({}, {"RANK": 0}):
        assert jobs.under_run(code, flags=FLAGS, env=env).stdout == "1\n"
    assert not Path("answer").exists()


def test_first_culprits_answer_stays_and_that_of_an_earlier_launch_does_not():
    Path("answer").write_text("Rank 9 failed in an earlier launch. " * 9)
    errors = [LOST_PEER, "ValueError('first')", "ValueError('second')", LOST_PEER]
    code = f"""
        import os, time
        open("ready-" + os.environ["RANK"], "w").close()
        input()
        raise [{", ".join(errors)}][int(os.environ["RANK"])]
    """
    command, found = [*RUN, "--", sys.executable, jobs.script(code)], []
    with ExitStack() as stack:
        ranks = [jobs.started(*command, env={"RANK": rank, "WORLD_SIZE": 4}, stdin=PIPE) for rank in range(4)]
        ranks = list(map(stack.enter_context, ranks))
        jobs.wait_for(lambda: len(list(Path().glob("ready-*"))) == 4)
        for rank in ranks:
            rank.communicate(b"\n")
            found.append((rank.returncode, written()))
    assert [status for status, _ in found] == [1, 42, 42, 1]
    assert len(found[0][1]) == 1 and "only a victim" in found[0][1][0]
    first = [f"Rank 1 on {NODE} failed: ValueError: first", FIX_IT.format("script.py:5 in <module>")]
    assert [lines for _, lines in found[1:]] == 3 * [first]


def test_termination_log_is_cut_at_a_whole_character():
    termination_log.write("answer", "a" + "é" * 3000, 0, bool)
    assert Path("answer").read_text(encoding="utf-8") == "a" + "é" * 2047


def test_termination_log_is_that_of_kubernetes_if_there_is_one(monkeypatch):
    monkeypatch.setattr(termination_log, "DEFAULT", "mounted")
    assert termination_log.checked(None, "logs") is None
    Path("mounted").touch()
    assert termination_log.checked(None, "logs") == "mounted"
    assert termination_log.checked(os.devnull, "logs") is None


def test_termination_log_may_be_among_the_logs_and_is_scrubbed():
    as_rank(0, "raise ValueError('key k-123')", flags=["--termination-log=logs/.answer", r"--mask=k-\d+"], status=1)
    assert "ValueError: key" in (text := Path("logs/.answer").read_text()) and "k-123" not in text


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--fix-status=0", "from 1 to 255, got 0"),
        ("--fix-status=256", "from 1 to 255, got 256"),
        ("--fix-status=x", "invalid int value"),
        ("--termination-log=", "it is empty"),
        ("--termination-log=.", "the path of a regular file"),
        ("--termination-log=/dev/stderr", "the path of a regular file"),
        ("--termination-log=missing/answer", "there is no folder"),
    ],
)
def test_bad_flag_is_refused_before_the_command_starts(flag, complaint):
    result = jobs.under_run("print('started')", flags=[flag], status=2)
    assert not result.stdout and complaint in result.stderr and flag.partition("=")[0] in result.stderr


# torchrun's error file

WITH_A_FILE = {"RANK": 1, "WORLD_SIZE": 2, "TORCHELASTIC_ERROR_FILE": "error.json"}
CONFIGURE = "import logging, os, rankfilter, sys; rankfilter.configure()"


def error_file(*code, status=1, **env):
    """Its line and its traceback, or None."""
    jobs.python(CONFIGURE, *code, status=status, env=WITH_A_FILE | env)
    assert len(list(Path().glob("error.json?*"))) == 0
    if not Path("error.json").exists():
        return None
    message = json.loads(Path("error.json").read_text())["message"]
    return message["message"], message["extraInfo"]["py_callstack"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("raise ValueError('bad batch')", 1),
        ("rankfilter.capture(exceptions=False)\nraise ValueError('bad batch')", 1),
        ("try: raise ValueError('bad batch')\nexcept ValueError: sys.exit(3)", 3),
        (f"try: raise ValueError('bad batch')\nfinally: raise {LOST_PEER}", 1),
        ("try:\n  with rankfilter.log_errors(): raise ValueError('bad batch')\nfinally: os.kill(os.getpid(), 15)", -15),
    ],
)
def test_ranks_own_error_goes_to_the_error_file(code, status):
    _, trace = error_file(code, status=status)
    assert trace.startswith("Traceback") and "\nValueError: bad batch" in trace


@pytest.mark.parametrize(
    ("code", "status"),
    [
        (f"raise {LOST_PEER}", 1),
        ("raise RuntimeError('Timed out waiting 3000ms for recv operation')", 1),
        ("raise KeyboardInterrupt", -2),
        (ON_SIGTERM.format("raise RuntimeError('preempted')"), 1),
        (ON_SIGTERM.format("sys.exit('preempted')"), 1),
        ("try:\n  with rankfilter.log_errors(): raise ValueError\nexcept ValueError: pass\nos._exit(9)", 9),
        ("import threading; threading.Thread(target=lambda: 1 / 0).start()", 0),
        ("import multiprocessing as mp; p = mp.get_context('fork').Process(target=lambda: 1 / 0); p.start()", 0),
        ("if os.fork(): os.wait()\nelse: 1 / 0", 0),
        (f"import subprocess; subprocess.run([sys.executable, '-c', '{CONFIGURE}; 1 / 0'])", 0),
        ("rankfilter.reset(); 1 / 0", 1),
    ],
)
def test_no_other_error_goes_to_the_error_file(code, status):
    assert error_file(code, status=status) is None


@pytest.mark.parametrize(
    "mask",
    [
        "os.environ['API_TOKEN'] = os.environ['CODE']",
        "rankfilter.configure(mask='hunter\\w+')",
        "from traceback import format_exception\n"
        "sys.excepthook = lambda *info: sys.stderr.write(hide(''.join(format_exception(*info))))",
        "class Masking(logging.Formatter):\n  def format(self, record): return hide(super().format(record))\n"
        "logging.basicConfig(); logging.root.handlers[-1].setFormatter(Masking())",
    ],
)
def test_error_file_is_masked(mask):
    hide = "hide = lambda text: text.replace(os.environ['CODE'], '***')"
    line, trace = error_file(hide, mask, "raise ValueError('refused ' + os.environ['CODE'])", CODE="hunter2x9f3a")
    assert line.startswith("ValueError") and "ValueError: refused" in trace and "hunter2x9f3a" not in line + trace


def test_error_file_that_cannot_be_written_changes_nothing():
    result = jobs.python(CONFIGURE, "1 / 0", status=1, env=WITH_A_FILE | {"TORCHELASTIC_ERROR_FILE": "missing/error"})
    assert jobs.messages(result.stderr.splitlines()[0]) == ["uncaught ZeroDivisionError: division by zero"]
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.torch
def test_file_of_torchs_record_stays():
    code = """
        from torch.distributed.elastic.multiprocessing.errors import record
        record(rankfilter.log_errors()(lambda: 1 / 0))()
    """
    assert error_file(code)[0] == "ZeroDivisionError: division by zero"
    assert set(json.loads(Path("error.json").read_text())["message"]["extraInfo"]) == {"py_callstack", "timestamp"}


@pytest.mark.torch
@pytest.mark.parametrize(("end", "verdict"), [("time.sleep(600)", "stalled"), ("sys.exit(75)", "error")])
@pytest.mark.exhaustive
def test_printed_error_is_not_blamed_if_only_a_peer_shows_that_the_job_went_on(end, verdict):
    code = f"""
        import sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(40):
            if dist.get_rank() == 1 and step == 2: print("CUDA out of memory, skipping a batch")
            if dist.get_rank() == 1 and step == 25: {end}
            dist.all_reduce(torch.ones(1)), time.sleep(0.1)
            if dist.get_rank() == 0: print("step", step)
    """
    flags = ["--stall-after=2", "--abort-after=4", "--termination-log=answer"]
    jobs.run(*jobs.RANKFILTER, "run", *flags, "--", *jobs.torchrun(2, jobs.script(code)), status=1)
    [launch] = launches()
    assert (launch["verdict"], launch["culprits"]) == (verdict, [1]) and launch["cause"] != "gpu_memory"
    assert "memory" not in Path("answer").read_text()


@pytest.mark.torch
@pytest.mark.parametrize(("end", "verdict"), [("os.kill(os.getpid(), 9)", "vanished"), ("sys.exit(3)", "error")])
@pytest.mark.exhaustive
def test_ranks_that_raise_at_the_launchers_sigterm_are_not_blamed(end, verdict):
    code = f"""
        import glob, os, signal, sys, time
        def give_up(*_): raise RuntimeError("got SIGTERM")
        signal.signal(signal.SIGTERM, give_up), open(f"ready-{{os.environ['RANK']}}", "w")
        while os.environ["RANK"] != "1" or len(glob.glob("ready-*")) < 3: time.sleep(0.05)
        {end}
    """
    command = [*jobs.RANKFILTER, "run", "--termination-log=answer", "--", *jobs.torchrun(3, jobs.script(code))]
    Path("console").write_text(jobs.run(*command, status=1).stderr)
    for path in ("logs", "console"):
        assert verdicts(path) == [(verdict, [1])]
    assert Path("answer").read_text().startswith("Rank 1 ")
