"""The monitor does its work, and the program doesn't notice it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import rankfilter
from rankfilter.write.monitor.pauses import Pauses

import jobs
from logs import command, launches

START = """
    import gc, logging, os, signal, sys, threading, time, warnings, rankfilter
    rankfilter.configure(log_dir="logs", stall_after=1)
    def after_a_beat():
        while not os.path.exists("logs/default-1.live.stacks"):
            time.sleep(0.05)
"""
# Only the source of the counts is made up, so that these tests need no torch.
GROUP = """
    import types
    class Group:
        count = 0
        _get_sequence_number_for_group, _get_backend_name = lambda self: self.count, lambda self: "gloo"
    group, c10d = Group(), types.ModuleType("c10d")
    c10d._world = types.SimpleNamespace(pg_names={group: "0"}, pg_group_ranks={group: [0, 1]}, _default_pg=None)
    sys.modules["torch.distributed.distributed_c10d"] = c10d
"""
RANK = {"RANK": 1, "WORLD_SIZE": 2}


def said(result):
    return [(line["pause"], line["level"]) for line in jobs.records(result.stderr) if "pause" in line]


def test_program_sees_no_thread_warning_or_signal_of_ours():
    code = """
        warnings.simplefilter("always")
        filters = warnings.filters[:]
        time.sleep(1.5)
        for _ in range(20):
            os._exit(0) if not (pid := os.fork()) else os.waitpid(pid, 0)
        assert warnings.filters == filters and threading.enumerate() == [threading.main_thread()]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM), time.sleep(0.1)
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
    """
    result = jobs.python(START, GROUP, code, env=RANK)
    assert said(result)[0] == ("open", "WARNING")
    assert {record["logger"] for record in jobs.read("logs/default-1.jsonl")} == {"rankfilter.monitor"}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns of a fork from 3.12 on")
def test_fork_beside_a_thread_of_the_programs_still_warns():
    code = "threading.Timer(1, int).start(); os._exit(0) if not os.fork() else os.wait()"
    jobs.python(START, code, env=RANK)
    assert "multi-threaded" in jobs.read("logs/default-1.jsonl")[0]["message"]


@pytest.mark.parametrize("switch", ["gc.disable()", "gc.enable()"])
def test_no_variable_is_kept_alive_and_the_collector_stays_as_it_was(switch):
    code = f"""
        import weakref
        class Tensor: pass
        def step():
            tensor = Tensor()
            after_a_beat(), time.sleep(0.5)
            return weakref.ref(tensor)
        {switch}
        assert step()() is None and gc.isenabled() == ("enable" in {switch!r})
    """
    jobs.python(START, code, env=RANK)


def test_stall_is_said_once_for_each_place_and_is_in_the_file_each_time():
    code = """
        for step in range(2):
            time.sleep(1.8)
            group.count += 1
        time.sleep(0.4)
    """
    result = jobs.python(START, GROUP, code, env=RANK)
    assert [kind for kind, _ in said(result)] == ["open", "over"]
    assert [record["pause"] for record in jobs.read("logs/default-1.jsonl")] == ["open", "over"] * 2
    assert "in <module>; collectives begun: 0 in group 0 (gloo, ranks 0-1)" in jobs.messages(result.stderr)[0]


@pytest.mark.parametrize(
    "work",
    ["print('.', end='')", "logging.info('a step')", "group.count += 1", "sys.stderr.write('\\r')"],
)
def test_print_record_or_collective_is_progress(work):
    assert said(jobs.python(START, GROUP, f"for _ in range(8): time.sleep(0.25); {work}", env=RANK)) == []


def test_process_without_a_group_reports_no_stall_and_is_not_aborted():
    result = jobs.under_run("import time; time.sleep(2.5)", flags=["--abort-after=1"], env=RANK)
    assert result.stderr == ""


def test_abort_comes_though_the_file_system_blocks():
    """A named pipe that nobody reads stands in the place of each file that the monitor writes."""
    code = "os.mkfifo(f'logs/.default-1.live.stacks.{os.getpid()}'), logging.info('free'), time.sleep(60)"
    result = jobs.python(START.replace("stall_after", "abort_after"), GROUP, code, status=124, env=RANK)
    assert [kind for kind, _ in said(result)] == ["open", "abort"]
    assert jobs.read("logs/default-1.jsonl", notes=True)[-1]["status"] == 124


def test_deleted_rank_file_is_made_again_though_the_rank_logs_nothing():
    code = """
        import shutil
        os.chmod("logs/default-1.jsonl", 0o600), shutil.rmtree("logs"), after_a_beat(), os._exit(0)
    """
    jobs.python(START, code, env=RANK)
    assert jobs.messages(jobs.read("logs/default-1.jsonl", notes=True)) == ["rank started"]
    assert {os.stat(path).st_mode & 0o777 for path in Path("logs").glob("default-1.[jl]*")} == {0o600}


@pytest.mark.exhaustive
def test_suspended_process_has_not_stalled_meanwhile():
    code = "print(flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)"
    with jobs.started(sys.executable, jobs.script(START.replace("=1", "=2"), GROUP, code), env=RANK) as process:
        process.stdout.readline(), process.send_signal(signal.SIGSTOP), time.sleep(3)
        process.send_signal(signal.SIGCONT), time.sleep(0.4), Path("go").touch()
        assert said(jobs.finish(process)) == []


def test_steps_of_a_few_seconds_are_soon_no_news():
    pauses, states = Pauses(stall_after=300), []
    for length in [5] * 6 + [30]:
        for _ in range(length):
            pauses.no_progress(1.0, place=())
        states.append(pauses.state)
        pauses.progress(1.0)
    assert states == ["paused"] * 2 + ["working"] * 4 + ["paused"]


CGROUPS = {
    "version 2": ("0::/job/step/task", "job/step", "memory.max", "memory.events"),
    "version 1": ("4:cpu,memory:/job\n0::/", "memory/job", "memory.limit_in_bytes", "memory.oom_control"),
}


@pytest.mark.parametrize("cgroup", CGROUPS.values(), ids=CGROUPS)
@pytest.mark.parametrize(("kills", "cause"), [(4, "host_memory"), (3, None)], ids=["killed for memory", "killed"])
def test_count_of_kills_that_a_survivor_reads_proves_the_cause(cgroup, kills, cause):
    membership, folder, limit, events = cgroup
    Path("cgroup", folder, "task").mkdir(parents=True)
    Path("membership").write_text(membership + "\n"), Path("cgroup", folder, limit).write_text("1000000\n")
    for path, count in [(Path("cgroup", folder, events), 3), (Path("cgroup", folder, "task", events), 0)]:
        path.write_text(f"oom_kill_disable 0\noom_kill {count}\n")
    made_up = "from rankfilter.write.monitor import memory; memory.ROOT, memory.MEMBERSHIP = 'cgroup', 'membership'"
    code = f"""
        if rankfilter.whoami().rank == 1:
            after_a_beat()
            open("cgroup/{folder}/{events}", "w").write("oom_kill {kills}")
            os.kill(os.getpid(), signal.SIGKILL)
        print(flush=True), sys.stdin.read()
        raise RuntimeError("Connection closed by peer")
    """
    name = jobs.script(made_up, START, code)
    with jobs.started(sys.executable, name, stdin=-1, env={**RANK, "RANK": 0}) as survivor:
        survivor.stdout.readline(), jobs.run(sys.executable, name, status=-signal.SIGKILL, env=RANK)
        jobs.finish(survivor, status=1)
    assert [(launch["verdict"], launch["culprits"], launch["cause"]) for launch in launches()] == [
        ("vanished", [1], cause)
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_why_blames_nobody_where_the_signals_look_alike(number):
    for rank in range(2):
        jobs.python(START, f"os.kill(os.getpid(), {int(number)})", status=-number, env={**RANK, "RANK": rank})
    [launch] = launches()
    assert launch["culprits"] == [] and "can't tell SIGKILL from SIGTERM" in launch["summary"]
    command("why", "logs", status=1)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "logs/flight-recorder-rank"),
        ({"TORCH_FR_DUMP_TEMP_FILE": "mine"}, "mine"),
        ({"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "old"}, None),
    ],
)
def test_run_points_the_flight_recorder_at_the_logs_unless_the_user_has(environment, expected):
    code = "import json, os; print(json.dumps(os.environ.get('TORCH_FR_DUMP_TEMP_FILE')))"
    found = json.loads(jobs.under_run(code, env=environment).stdout)
    assert (found and os.path.relpath(found)) == expected


@pytest.mark.parametrize("value", [0, -1, "5", True, float("nan")])
@pytest.mark.parametrize("option", ["stall_after", "abort_after"])
def test_bad_limit_is_refused(option, value):
    with pytest.raises(ValueError, match=f"{option}: expected a number of seconds above 0"):
        rankfilter.configure(log_dir="logs", **{option: value})


def test_limit_without_a_rank_file_is_refused():
    with pytest.raises(ValueError, match="abort_after: the monitor needs a rank file"):
        rankfilter.configure(abort_after=5)
