"""Faults injected into real torchrun jobs. Most of them are replayed from the logs of an earlier run.

With RECORD_FAULTS=1 all of them run, and a new one's logs are kept in tests/samples/faults. With -s as well, this
prints which rank torchrun blames for each.
"""

import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

import jobs
from logs import command, launches

FAULTY = jobs.ROOT / "tests/programs/faulty.py"
IS_RECORDING = bool(os.environ.get("RECORD_FAULTS"))
NOT_RECORDED = ("exception", "SIGKILL", "watchdog", "SIGTERM to the launcher", "restart")
LIVE = [*NOT_RECORDED[:1], *map(jobs.exhaustive, NOT_RECORDED[1:])]
ENDED_BY_SIGNALS = ("SIGKILL", "SIGTERM to the launcher", "logged, then killed", "primary killed", "Ctrl-C")
# The verdict, the culprits and the cause of each launch.
CASES = {
    "exception": [("error", [2], "program")],
    "slow clean-up": [("error", [2], "program")],
    "SIGKILL": [("vanished", [2], None)],
    "segfault": [("vanished", [2], "crash")],
    "exit 3": [("error", [2], None)],
    "exit with a text": [("error", [2], "program")],
    "asleep": [("stalled", [2], "timeout")],
    "watchdog": [("stalled", [2], "timeout")],
    "other collective": [("stalled", [2], "mismatch")],
    "other size": [("stalled", [2], "mismatch")],
    "own timeout": [("error", [2], "program")],
    "primary killed": [("vanished", [2], None)],
    "worker segfault": [("error", [2], "data_loader")],
    "logged, then killed": [("vanished", [2], None)],
    "same on all": [("all_failed", [], "program")],
    "all exit": [("all_failed", [], "program")],
    "Ctrl-C": [("stopped", [], "cancelled")],
    "SIGTERM to the launcher": [("stopped", [], "cancelled")],
    "before init": [("error", [2], "program")],
    "restart": [("error", [2], "program"), ("ok", [], None)],
    "healthy": [("ok", [], None)],
}
ERRORS = {
    "exit with a text": "shard 2 is missing",
    "worker segfault": "is killed by signal: Segmentation fault",
    "logged, then killed": "the checkpoint is damaged",
    "all exit": "no data in shard",
}


def verdicts(*paths, error=""):
    found = launches(*paths)
    command("why", *paths, status=int(found[-1]["verdict"] != "ok"))
    assert error in (found[-1]["error"] or "")
    return [(launch["verdict"], launch["culprits"], launch["cause"]) for launch in found]


def recording_of(fault):
    return jobs.ROOT / "tests/samples/faults" / re.sub(r"\W+", "-", fault)


def record(fault):
    """Keep the job's logs, without this machine's name and paths."""
    (recording_of(fault) / "logs").mkdir(parents=True)
    paths = {Path.cwd(): "/job", sys.prefix: "/venv", sys.base_prefix: "/python", jobs.ROOT: "/rankfilter"}

    def neutral(text):
        for path, replacement in paths.items():
            text = text.replace(str(path), replacement)
        return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node-0", text)

    for path in (Path("console"), *Path("logs").glob("[!.]*")):
        (recording_of(fault) / neutral(str(path))).write_text(neutral(path.read_text()))


def check_verdicts(fault, is_live=False):
    # Also without what the launcher logged, as when the program calls `configure` itself.
    shutil.copytree("logs", "ranks", ignore=shutil.ignore_patterns("*unknown*"))
    for paths in (["logs"], ["logs", "console"], ["ranks"]):
        # A rank that its launcher ended looks like one that was killed, so there `why` may have to blame nobody.
        is_unsure = paths == ["ranks"] and fault in ENDED_BY_SIGNALS and is_live
        if not (is_unsure and "can't tell SIGKILL from SIGTERM" in launches(*paths)[-1]["summary"]):
            assert verdicts(*paths, error=ERRORS.get(fault, "")) == CASES[fault], paths


@pytest.mark.parametrize("fault", [] if IS_RECORDING else [fault for fault in CASES if fault not in NOT_RECORDED])
def test_why_names_the_culprit_in_recorded_logs(fault):
    shutil.copytree(recording_of(fault), ".", dirs_exist_ok=True)
    check_verdicts(fault)


@pytest.mark.parametrize(
    ("fault", "verdict", "cause"),
    [
        ("nccl timeout", "stalled", "timeout"),
        ("nccl timeout, comms", "stalled", "timeout"),
        ("nccl timeout, stdio", "stalled", "timeout"),
        ("cuda assert", "error", "program"),
        ("cuda out of memory", "error", "gpu_memory"),
    ],
)
def test_why_names_the_culprit_in_logs_from_a_gpu(fault, verdict, cause):
    """The jobs of tests/test_cuda.py wrote these on an H200, with torch 2.11."""
    shutil.copytree(recording_of(fault), ".", dirs_exist_ok=True)
    for paths in (["logs"], ["logs", "console"], ["console"]):
        assert verdicts(*paths) == [(verdict, [1], cause)], paths
        [launch] = launches(*paths)
        assert "dump" not in f"{launch['error']} {launch['notes']}"


def test_beats_of_a_hang_are_read_from_their_recording():
    shutil.copytree(recording_of("hang"), ".", dirs_exist_ok=True, copy_function=shutil.copy)
    assert verdicts("logs") == [("stalled", [2], "timeout")]
    assert re.search(r"with its worker at hanging.py:\d+ in wait_for_go", launches("logs")[0]["summary"])
    assert re.search(r"it had begun \d+ of the \d+ collectives", command("why", "logs", status=1)[0])


@pytest.mark.torch
@pytest.mark.parametrize("fault", CASES if IS_RECORDING else LIVE)
def test_why_names_the_culprit(fault):
    expected = CASES[fault]
    Path("nccl-tuning").mkdir()  # A folder's name must not make an error look like NCCL's.
    job = jobs.torchrun(4, f"--max-restarts={int(fault == 'restart')}", shutil.copy(FAULTY, "nccl-tuning"), fault)
    result = jobs.run(*jobs.RANKFILTER, "run", "--", *job, status=int(expected[-1][0] != "ok"))
    Path("console").write_text(result.stderr)
    print(f"\n{fault}: torchrun blames", re.findall(r"(?s)Root Cause.*?rank +: (\d+)", result.stderr)[:1], expected)
    check_verdicts(fault, is_live=True)
    if fault not in NOT_RECORDED and not recording_of(fault).exists():
        record(fault)


@pytest.mark.torch
@pytest.mark.parametrize("fault", ["exception", "SIGKILL"])
@pytest.mark.exhaustive
def test_why_reads_a_job_that_never_used_rankfilter(fault):
    result = jobs.run(*jobs.torchrun(4, "--tee=3", "--log-dir=consoles", FAULTY, fault), status=1)
    Path("once").write_text(result.stdout + result.stderr)
    Path("twice").write_text(Path("once").read_text() * 2)
    assert (verdicts("once"), verdicts("twice")) == (CASES[fault], CASES[fault] * 2)
    if fault == "exception":
        assert verdicts("consoles") == CASES[fault]


def recipe(title):
    page = (jobs.ROOT / "docs/aggregators.rst").read_text()
    return re.search(rf"{title}\n-+\n.*?code:: sql\n\n((?: +[^\n]*\n)+)", page, re.DOTALL)[1]


def test_duckdb_recipe_gives_what_merge_exact_gives_and_keeps_launches_apart():
    import duckdb

    code = """
        for _ in range(3):
            log.info("again")
        log.info("on node %d", int(os.environ["RANK"]) // 2)
        log.error("failed", exc_info=ValueError(os.environ["RANK"] == "1"))
    """
    for _ in range(2):
        for rank in range(3):
            jobs.python(jobs.SET_UP, code, env={"RANK": rank, "WORLD_SIZE": 3, "RANKFILTER_RUN_ID": "j"})
    events = jobs.records(jobs.run(*jobs.RANKFILTER, "merge", "--exact", "--json", "logs").stdout)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        rows = database.sql(f"SELECT launch, message, ranks FROM ({recipe('DuckDB')})").fetchall()
    assert len(rows) == 2 * 9
    assert sorted(rows) == sorted((event["launch"], event["message"], event["ranks"]) for event in events)
