"""`why` on the consoles of jobs that never used rankfilter."""

import json
import os
import re
from pathlib import Path

import pytest

import jobs
from logs import START, command, launches

SAMPLES = jobs.ROOT / "tests/samples/why"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T12:00:00 DUE TO TIME LIMIT ***\n"
BAR = "\r 12%|##   | 120/1000 [04:00<29:20,  2.00s/it]"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:4242"


def check(name, path):
    launch, expected = launches(path)[-1], EXPECTED[name]
    assert launch["verdict"] in expected["verdicts"]
    assert (launch["cause"] or "none") in (expected["cause"], *expected.get("also_causes", ()))
    assert expected["culprits"] is None or set(launch["culprits"]) <= set(expected["culprits"])
    assert re.search(expected["error_regex"] or "", launch["error"] or "")
    return launch


@pytest.mark.parametrize("name", EXPECTED)
def test_sample_has_its_verdict_with_advice_and_with_proof_that_stands_in_the_file(name):
    launch = check(name, SAMPLES / name)
    lines = re.sub(r"\x1b\[\d+m", "", (SAMPLES / name).read_bytes().decode()).split("\n")
    has_failed = launch["verdict"] not in ("ok", "unknown")
    assert launch["advice"] and bool(launch["proof"]) == has_failed
    assert launch["launch"] == EXPECTED[name].get("launches", launch["launch"])
    for proof in launch["proof"]:
        assert proof["file"] == str(SAMPLES / name) and proof["text"] in lines[proof["line"] - 1]
    assert command("why", SAMPLES / name, status=int(has_failed))[0].count(launch["summary"] + "\n  what to do ") == 1


def before_each_line(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.split("\n")[:-1])


CHANGES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "kubectl": before_each_line("[pod/job-0/main] 2026-03-02T10:00:00.123456789Z "),
    "docker": lambda text: "".join(json.dumps({"log": f"{line}\n"}) + "\n" for line in text.split("\n")),
    "after much else": lambda text: "".join(f"read the file {n} of many\n" for n in range(40_000)) + text,
    "after a failed launch": lambda text: (SAMPLES / "argparse_exit_2.log").read_text() + BANNER + text,
}
BANNER = "Setting OMP_NUM_THREADS environment variable for each process\n"


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.slow
def test_sample_keeps_its_verdict_however_it_was_saved(name, change):
    text = CHANGES[change]((SAMPLES / name).read_bytes().decode())
    if name.startswith("mpi_fatal") and change.startswith("after"):
        text = re.sub(r"(?m)^(\d): ", r"[\1] ", text).replace("[0] ", "[rank0]: ").replace("[1] ", "[rank1]: ")
    if name.startswith("appended_jobs") and change.startswith(
        "after"
    ):  # Only the file's first lines tell its jobs apart.
        text = (SAMPLES / name).read_text() + text
    Path("out").write_bytes(text.encode())
    check(name, "out")


def why(text):
    Path("out").write_text(text)
    os.utime("out", (START + 86_400, START + 86_400))
    launch = launches("out")[-1]
    return launch["verdict"], launch["culprits"], launch["cause"]


def traceback(error, prefix="", function="<module>"):
    lines = ["Traceback (most recent call last):", f'  File "a.py", line 1, in {function}', "    f()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def steps(*numbers, prefix=""):
    return "".join(f"{prefix}2026-01-05 10:{n:02d}:00,000 - train - INFO - step {n}\n" for n in numbers)


def failed(rank, status=1):
    return f"failed (exitcode: {status}) local_rank: {rank} (pid: 7{rank}) of binary\n"


def table(rank):
    return f"{'=' * 60}\n  rank      : {rank} (local_rank: {rank})\n  exitcode  : 1 (pid: 7{rank})\n{'=' * 60}\n"


def watchdog(rank, call=9, op="ALLREDUCE"):
    work = f"WorkNCCL(SeqNum={call}, OpType={op}, NumelIn=4, NumelOut=4)"
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective operation timeout: {work}\n"
    )


def enqueued(rank, latest, group=0, failed_at=None):
    head = f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [PG ID {group} PG GUID {group}(pg) Rank 0]"
    if failed_at:
        status = f"PG status: last enqueued work: {latest}, last completed work: 1"
        return (
            watchdog(rank, failed_at)
            + f"{head}  failure detected by watchdog at work sequence id: {failed_at} {status}\n"
        )
    return f"{head} Received a dump signal. Last enqueued NCCL work: {latest}, last completed NCCL work: 1.\n"


STOPPED, HEALTHY = ("stopped", [], "time_limit"), ("unknown", [], None)
PREEMPTED = TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION")
CASES = {
    "an error before a time limit wins": (
        traceback("KeyError: 1", "[rank2]: ") + steps(1, 2, 3, prefix="[rank0]: ") + TIME_LIMIT,
        ("error", [2], "program"),
    ),
    "so does one without a rank": (steps(1) + traceback("KeyError: 1") + TIME_LIMIT, ("error", [], "program")),
    "but not one that was survived": (traceback("KeyError: 1") + steps(1, 2) + TIME_LIMIT, STOPPED),
    "nor one that the stop brought about": (TIME_LIMIT + traceback("KeyError: 1", "[rank2]: ") + failed(2), STOPPED),
    "nor one long before, though no line shows a step": (
        traceback("OSError: 1", function="load") + "working\n" * 300 + TIME_LIMIT,
        STOPPED,
    ),
    "a survived error is not why a rank was killed": (
        traceback("KeyError: 1") + steps(1, 2, 3) + failed(1, -9),
        ("vanished", [1], None),
    ),
    "prints that waited in a buffer come after the error": (
        traceback("KeyError: 1") + "step 1\nstep 2\nstep 3\n" + failed(1),
        ("error", [1], "program"),
    ),
    "a requeued job is another launch": (
        TIME_LIMIT.replace("T12", "T09").replace("TIME LIMIT", "PREEMPTION") + steps(1) + traceback("KeyError: 1"),
        ("error", [], "program"),
    ),
    "and so is a rerun that prints no banner": (
        steps(1) + traceback("KeyError: 1") + failed(1) + steps(30) + TIME_LIMIT,
        STOPPED,
    ),
    "the kernel's kill explains a SIGKILL": (
        failed(1, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n",
        ("vanished", [1], "host_memory"),
    ),
    "a step that is cancelled after a task's crash is secondary": (
        "srun: error: n1: task 3: Segmentation fault\n"
        + TIME_LIMIT.replace("JOB 7", "STEP 7.0").replace(" DUE TO TIME LIMIT", "")
        + "srun: error: n1: tasks 0-2: Killed\n",
        ("vanished", [3], "crash"),
    ),
    "srun's tasks are nodes if torchrun runs inside": (
        failed(1, -11).replace("pid: 71", "pid: 5") + "  rank : 5 (local_rank: 1)\n  exitcode : -11 (pid: 5)\n"
        "srun: error: n2: task 1: Exited with exit code 1\n",
        ("vanished", [5], "crash"),
    ),
    "the rank that torchrun names may only have had the secondary error": (
        traceback("KeyError: 1") + traceback(CLOSED) + failed(1),
        ("error", [], "program"),
    ),
    "a TypeError about a timeout is no timeout": (
        traceback("TypeError: init_process_group() got an unexpected keyword argument 'timeout'", "[rank1]: "),
        ("error", [1], "program"),
    ),
    "an error before a failed barrier in its clean-up counts": (
        traceback("KeyError: 1", "[rank1]: ")
        + "[rank1]: During handling of the above exception, another exception occurred:\n"
        + traceback(CLOSED, "[rank1]: "),
        ("error", [1], "program"),
    ),
    "a GPU fault that aborts from C++": (
        "terminate called after throwing an instance of 'c10::Error'\n"
        "  what():  CUDA error: uncorrectable ECC error encountered\n" + failed(3, -6),
        ("error", [3], "gpu_fault"),
    ),
    "NCCL's error on its peers follows from a rank's death": (
        traceback("DistBackendError: NCCL error in: a.cpp:1, internal error", "[rank0]: ") + failed(1, -9),
        ("vanished", [1], None),
    ),
    "torchrun twice, without a banner": (
        traceback("KeyError: 1")
        + failed(1)
        + table(1)
        + traceback("OutOfMemoryError: CUDA out of memory")
        + failed(0)
        + table(0),
        ("error", [0], "gpu_memory"),
    ),
    "frames that lost their indent": (
        traceback("OSError: No space left on device").replace("  ", ""),
        ("error", [], "disk"),
    ),
    "Ray's task that was killed for memory": (
        traceback("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
        ("error", [], "host_memory"),
    ),
    "a requeued job that fails later": (
        PREEMPTED + "resuming\nstep 20\nstep 21\n" + traceback("KeyError: 1"),
        ("error", [], "program"),
    ),
    "a healthy job that was requeued": (PREEMPTED + "step 20\nstep 21\nTraining finished.\n", HEALTHY),
    "a healthy job that ends its helper": ("step 1\nTraining finished.\njob.sh: line 9: 71 Killed  monitor\n", HEALTHY),
    "a healthy job whose import had a fallback": (
        traceback("ModuleNotFoundError: apex") + "step 1\nstep 2\nTraining finished.\n",
        HEALTHY,
    ),
    "a caught import error is not why a rank was killed": (
        traceback("ModuleNotFoundError: apex") + "step 1\nstep 2\n" + failed(1, -9),
        ("vanished", [1], None),
    ),
    "a bar that is drawn once more is no progress": (
        traceback("KeyError: 1") + BAR + "\n" + TIME_LIMIT,
        ("error", [], "program"),
    ),
    "torchrun's own exception is never the error": (
        f"ERROR:torch.distributed.elastic:{failed(1, 255)}" + traceback("errors.ChildFailedError: "),
        ("error", [1], None),
    ),
    "a later node's local rank is no rank": (
        traceback(CLOSED, "[rank6]: ") + "process 1 terminated with signal SIGKILL\n",
        ("vanished", [], None),
    ),
    "ranks that srun kills after a crash are victims": (
        "srun: error: n2: task 3: Segmentation fault\nsrun: error: n1: tasks 0-1: Killed\n",
        ("vanished", [3], "crash"),
    ),
    "a node whose console is missing is not blamed": ("".join(map(watchdog, range(4, 12))), ("stalled", [], "timeout")),
    "calls in different groups are no mismatch": (
        watchdog(0) + watchdog(1) + watchdog(2, op="BROADCAST").replace("Rank 2", "Rank 0"),
        ("stalled", [], "timeout"),
    ),
    "a GPU fault on all ranks of a node is still that node's": (
        "".join(traceback("RuntimeError: uncorrectable ECC error", f"[rank{rank}]: ") for rank in range(2)),
        ("error", [0, 1], "gpu_fault"),
    ),
    "a task's error counts though the other tasks went on": (
        traceback("KeyError: 1") + "srun: error: n1: task 1: Exited with exit code 1\n" + steps(1, 2) + TIME_LIMIT,
        ("error", [1], "program"),
    ),
    "two ranks' syntax errors in one line": ("SyntaxErrorSyntaxError: : badbad\n: bad\n", ("error", [], "program")),
    "a script's next line is not why the job failed": (
        watchdog(0) + watchdog(1) + failed(0, -6) + "job.sh: line 4: --flag: command not found\n",
        ("stalled", [], "timeout"),
    ),
    "tasks that were killed in the clean-up count towards the size": (
        traceback("KeyError: 1") + "srun: error: n1: tasks 0,2: Exited with exit code 1\n"
        "srun: Terminating StepId=7.0\nsrun: error: n1: tasks 1,3: Killed\n",
        ("error", [0, 2], "program"),
    ),
    "conda's complaint long before a time limit": (
        "CommandNotFoundError: no conda\n" + "text\n" * 9 + TIME_LIMIT,
        STOPPED,
    ),
    "a launcher's status for SIGKILL": (
        "srun: error: n1: task 1: Exited with exit code 247\n",
        ("vanished", [1], None),
    ),
    "NCCL's error about a peer blames nobody": (
        traceback("DistBackendError: ncclRemoteError: A call failed", "[rank1]: "),
        ("error", [], "network"),
    ),
    "a rank's exception whose traceback was cut off": (
        "[rank0]: RuntimeError: CUDA error: device-side assert triggered\n[rank0]: For debugging, pass a flag.\n",
        ("error", [0], "program"),
    ),
    "the last of a chain of Ray's errors": (
        traceback("ray.exceptions.RayTaskError(OSError): ray::f() (pid=1, ip=10.0.0.1)")
        + "KeyError: 1\n\nThe above exception was the direct cause of the following exception:\n\n"
        + 'ray::g() (pid=2, ip=10.0.0.1)\n  File "a.py", line 1, in g\nOSError: No space left on device\n',
        ("error", [], "disk"),
    ),
    "pdsh": (
        "gpu-1: [launch.py:1:main] dist_world_size=4\ngpu-2: [launch.py:1:main] dist_world_size=4\n"
        + traceback("KeyError: 1", "gpu-2: [rank3]: "),
        ("error", [3], "program"),
    ),
    "torchrun's host template": ("gpu-1:0: hello\n" + traceback("KeyError: 1", "gpu-2:3: "), ("error", [3], "program")),
    "the last rank slept": (
        "dist_world_size=4\n" + watchdog(0) + watchdog(1) + watchdog(2),
        ("stalled", [3], "timeout"),
    ),
    "one node's console blames no other node": (
        "".join(map(watchdog, range(8, 16))),
        ("stalled", [], "timeout"),
    ),
    "one rank's timeout blames nobody": (watchdog(1), ("stalled", [], "timeout")),
    "the lowest enqueued work": (
        enqueued(0, 12, failed_at=9) + enqueued(1, 9, failed_at=9) + enqueued(2, 8) + enqueued(3, 10),
        ("stalled", [2], "timeout"),
    ),
    "a rank that waits in another group is a victim": (
        enqueued(0, 9, failed_at=9) + enqueued(1, 8) + enqueued(1, 5, group=1, failed_at=5) + enqueued(2, 4, group=1),
        ("stalled", [2], "timeout"),
    ),
    "one number for different collectives": (
        watchdog(0) + watchdog(1, op="BROADCAST") + watchdog(2),
        ("stalled", [1], "mismatch"),
    ),
    "a healthy job with frightening words": (
        "slurmstepd: error: couldn't chdir to `/a'\nERROR: pip's resolver failed\n"
        + traceback("OSError: retrying", function="fetch")
        + steps(1, 2)
        + "NCCL WARN socketProgress: Connection closed by remote peer n2\n",
        ("unknown", [], None),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_verdict(name):
    text, expected = CASES[name]
    assert why(text) == expected
    command("why", "out", status=int(expected != HEALTHY))


@pytest.mark.parametrize("megabytes", [5, jobs.exhaustive(70)])
@pytest.mark.slow
def test_traceback_is_found_after_a_long_line_of_progress_bars(megabytes):
    bars = BAR * (megabytes * 10**6 // len(BAR))
    assert why(bars + traceback("KeyError: 1") + failed(1)) == ("error", [1], "program")
    command("why", "out", status=1)


def test_unknown_shows_the_last_error_where_each_rank_was_and_what_would_tell():
    why(
        steps(1, 2, prefix="[rank0]: ")
        + steps(1, prefix="[rank1]: ")
        + "[rank1]: ERROR:data:no shard\n[rank1]: waiting\n"
    )
    [launch] = launches("out")
    assert (launch["verdict"], launch["error"], launch["action"]) == ("unknown", "no shard", None)
    assert [(place["ranks"], place["step"]) for place in launch["places"]] == [([0], 2), ([1], 1)]
    assert "rankfilter run" in launch["advice"]


def test_failed_node_is_blamed_and_the_node_that_reports_it_is_not():
    [launch] = launches(SAMPLES / "slurm_node_failure.log")
    assert (launch["action"], launch["blamed"]) == ("replace_node", [{"role": None, "rank": None, "node": "elm-09"}])


def test_consoles_in_one_folder_are_launches_in_the_order_of_their_jobs():
    Path("logs").mkdir()
    Path("logs/slurm-999.out").write_text(traceback("KeyError: 1"))
    os.utime("logs/slurm-999.out", (START - 600, START - 600))
    Path("logs/slurm-1000.out").write_text(steps(1) + TIME_LIMIT)
    assert [launch["verdict"] for launch in launches()] == ["error", "stopped"]


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 300), (100, 300), (300, 0), (5000, 5000)])
def test_proof_on_the_screen_shows_the_whole_path_and_the_known_message(before, after):
    path = Path("experiments-" * 12, "console.log")
    path.parent.mkdir()
    error = "CUDA error: uncorrectable ECC error encountered"
    path.write_text(f"[rank1]: RuntimeError: {'x' * before} {error} {'y' * after}\n")
    [proof] = [line for line in command("why", path, status=1)[0].splitlines() if line.startswith("  proof ")]
    _, quotation = proof.split(f" {path}:1: ")
    assert "uncorrectable ECC error" in quotation and len(quotation) < 150
