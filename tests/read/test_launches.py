"""Many launches in one folder: telling them apart, choosing one, and adding them up."""

import json
import random
import shutil
from pathlib import Path

import pytest

from rankfilter.cli.main import COMMANDS
from rankfilter.read.input.files import ignore, opened
from rankfilter.read.launches.launches import Launches
from rankfilter.read.parse import reader
from rankfilter.read.parse.reader import Reader

import jobs
from logs import Rank, ago, command, following, job, launches, listed, merged, status, unranked, verdicts

BANNER = """\
W0105 09:30:00.000 7 torch/distributed/run.py:774]
W0105 09:30:00.000 7 torch/distributed/run.py:774] *****************************************
W0105 09:30:00.000 7 torch/distributed/run.py:774] Setting OMP_NUM_THREADS environment variable for each process
"""


def sweep_point(name, at, marks, **stamps):
    """Ranks that have each found their usual file in use."""
    pids = {"a": 100, "b": 200}[name]
    return [
        Rank(rank, 2, at=at[rank], path=f"logs/{name}-{rank}.jsonl", pid=pids + rank, start={"launch": marks}, **stamps)
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"rendezvous": "gpu-0:29500"}, {"rendezvous": "gpu-0:29501"}),
        ({"rendezvous": "gpu-0:29500"}, {"rendezvous": "gpu-9:29500"}),
        ({"slurm_step": "61.0"}, {"slurm_step": "61.1"}),
        ({"mpi_job": "a"}, {"mpi_job": "b"}),
        ({"agent": "a1", "attempt": 0}, {"agent": "b2", "attempt": 0}),
        ({"parent_pid": 7}, {"parent_pid": 8}),
    ],
    ids=str,
)
def test_jobs_at_once_mix_nothing_though_their_ranks_start_in_another_order(first, second):
    one, other = sweep_point("a", (0, 3), first), sweep_point("b", (2, 1), second)
    for step in range(61):
        for ranks, loss in ((one[: 2 * (step < 34)], 1.5), (other, 7.5)):
            for rank in ranks:
                rank.say(f"step {step} loss {loss}")
    one[1].crash("KeyError: 3"), one[0].crash("RuntimeError: Connection closed by peer", after=9)
    other[0].end(), other[1].end()
    assert [launch["summary"] for launch in launches()] == [
        "Rank 1 on gpu-0 failed after step 33: KeyError: 3",
        "The job finished normally after step 60.",
    ]
    losses = {
        (event["launch"], event["message"][-3:], *event["ranks"]) for event in merged() if "loss" in event["message"]
    }
    assert losses == {(1, "1.5", 0, 1), (2, "7.5", 0, 1)}


def test_jobs_at_once_on_two_machines_are_apart_though_both_meet_at_localhost():
    marks = {"rendezvous": "127.0.0.1:29500"}
    sweep_point("a", (0, 3), marks, node="gpu-1")[1].crash("KeyError: 3")
    for rank in sweep_point("b", (2, 1), marks, node="gpu-2"):
        rank.end()
    assert [(launch["verdict"], launch["nodes"]) for launch in launches()] == [
        ("error", [{"node": "gpu-1", "ranks": [1]}]),
        ("ok", []),
    ]


def test_nodes_that_spell_the_rendezvous_and_count_the_attempts_differently_make_one_launch():
    for at in (0, 50):
        for node, host in enumerate(["localhost", "gpu-0.cluster", "10.0.0.1"]):
            marks = {"rendezvous": f"{host}:29500", "node_rank": node, "agent": f"a{node}", "attempt": at * node}
            Rank(node, 3, at=at + node / 2, node=f"gpu-{node}", pid=at + 1, start={"launch": marks}).end()
    assert [(launch["verdict"], launch["world_size"]) for launch in launches()] == [("ok", 3)] * 2


def test_rank_that_died_before_its_first_note_is_missed_in_that_attempt():
    Rank(0, 2, start={"launch": {"attempt": 0}}).crash("RuntimeError: Connection closed by peer")
    Rank(1, 2, at=3, pid=6, start={"launch": {"attempt": 1}}).end()
    Rank(0, 2, at=9, pid=5, start={"launch": {"attempt": 1}}).end()
    assert verdicts() == [("vanished", [1]), ("ok", [])]


def test_jobs_of_an_earlier_release_that_shared_their_files_are_apart_by_run_id():
    one, other = ([Rank(r, 2, at=n / 2, pid=10 * n + r + 1, run_id=f"run{n}") for r in range(2)] for n in range(2))
    for step in range(9):
        for rank in [*one, *other[: 2 * (step < 4)]]:
            rank.say(f"step {step}")
    other[0].crash("KeyError: 3"), one[0].end(), one[1].end()
    assert [(row["run_id"], row["last_step"], row["verdict"]) for row in listed()["launches"]] == [
        ("run0", 8, "ok"),
        ("run1", 3, "error"),
    ]


def test_folders_of_a_team_keep_their_launches_and_each_nodes_folder_joins_the_others():
    for folder, times in (("ann", (0, 3)), ("bob", (2, 1))):
        for rank, at in enumerate(times):
            Rank(rank, 2, at=at, path=f"{folder}/{rank}.jsonl", node=f"{folder}{rank}").say(
                f"step {len(folder) + at}"
            ).end()
    assert [(row["folder"], row["last_step"]) for row in listed("ann", "bob")["launches"]] == [("ann", 6), ("bob", 5)]
    for rank in range(2):
        Rank(rank, 2, path=f"node{rank}/{rank}.jsonl", node=f"gpu-{rank}").end()
    assert [row["verdict"] for row in listed("node0", "node1")["launches"]] == ["ok"]


@pytest.mark.parametrize("has_marks", [True, False])
def test_launchers_banner_belongs_to_the_launch_that_it_starts(has_marks):
    for number, at in ((1, 0), (2, 100)):
        start = {"launcher": True, "launch": {"parent_pid": 1}} if has_marks else {}
        unranked(70 + number, at=at, start=start).say(f"banner {'x' * number}", "WARNING")
        job(range(3), at=at + 5, start={"launch": {"parent_pid": 70 + number}} if has_marks else {})
    assert [event["launch"] for event in merged() if "banner" in event["message"]] == [1, 2]


def test_banner_on_a_console_belongs_to_the_launch_below_it():
    for at in (0, 100, 200):
        with open("out", "a") as console:
            console.write(BANNER)
        Rank(0, 1, at=at, pid=at + 1, noted=False, path="out").say("step 1").say("step 2")
    assert [event["launch"] for event in merged("out")] == [1] * 5 + [2] * 5 + [3] * 5


def test_each_launchers_report_goes_to_its_own_job_of_two_at_once():
    agents = [unranked(70 + n, at=n, start={"launcher": True, "launch": {"parent_pid": 1}}) for n in range(2)]
    sweep_point("a", (5, 5), {"parent_pid": 70, "rendezvous": "n:1"})
    for rank in sweep_point("b", (6, 6), {"parent_pid": 71, "rendezvous": "n:2"}):
        rank.say("step 1", after=50).end()
    agents[0].say("failed (exitcode: -11) local_rank: 1 (pid: 101) of binary: python", "ERROR", after=20)
    assert [(launch["cause"], launch["culprits"]) for launch in launches()] == [("crash", [1]), (None, [])]


def test_launcher_that_starts_no_rank_and_a_program_without_ranks_are_launches_of_their_own():
    job(range(3))
    unranked(70, at=20, start={"launcher": True, "launch": {"parent_pid": 1}}).crash("OSError: no such port")
    unranked(71, at=40, start={"launch": {"parent_pid": 1}}).say("step 9").end()
    assert [(launch["verdict"], launch["error"]) for launch in launches()] == [
        *(("ok", None), ("error", "OSError: no such port"), ("ok", None)),
    ]


def test_script_that_only_sends_a_mail_does_not_hide_the_failure_before_it():
    job(range(3), ending="KeyError: 3")
    unranked(71, at=40, start={"launch": {"parent_pid": 1}}).say("mail sent").end()
    assert [launch["verdict"] for launch in launches()] == ["error"]


def test_launcher_that_starts_its_ranks_through_another_is_no_launch_of_its_own():
    runner = unranked(70, start={"launcher": True, "launch": {"parent_pid": 1, "started_by": "gpu-0-70"}})
    job(range(3), at=5, start={"launch": {"parent_pid": 71, "started_by": "gpu-0-70"}})
    runner.say("done", after=20).end()
    assert [(launch["verdict"], launch["world_size"]) for launch in launches()] == [("ok", 2)]


def test_launch_whose_files_a_rerun_has_taken_over_is_dead_wherever_it_ran():
    job(range(1, 35), ending=None, run_id="55"), job(range(31, 40), at=100, run_id="55")
    assert [row["verdict"] for row in listed()["launches"]] == ["vanished", "ok"]
    assert listed()["totals"]["steps_redone"] == 4


def test_child_of_a_program_without_ranks_stays_with_it():
    job(range(3))
    program = unranked(71, at=40, start={"launch": {"parent_pid": 1}}).say("step 1")
    unranked(72, at=43, noted=False).say("from a worker")
    program.say("step 2", after=9).end()
    assert [event["launch"] for event in merged() if event["message"] == "from a worker"] == [2]


@pytest.mark.parametrize("is_under_run", [False, True])
def test_process_that_logs_before_it_knows_its_rank_makes_one_launch(is_under_run):
    program = """
        import logging, rankfilter
        rankfilter.configure(log_dir="logs")
        logging.info("step 0 of loading")
        rankfilter.set_identity(rank=0, world_size=1)
        logging.info("step 1")
        raise KeyError(3)
    """
    for _ in range(2):
        (jobs.under_run if is_under_run else jobs.python)(program, status=1)
    assert [(launch["error"], launch["culprits"]) for launch in launches()] == [("KeyError: 3", [0])] * 2


def test_slurms_word_goes_to_the_job_that_its_file_is_named_for():
    sweep_point("a", (0, 0), {"slurm_job": "61"}, run_id="61")
    for rank in sweep_point("b", (5, 5), {"slurm_job": "62"}, run_id="62"):
        rank.say("step 1", after=60).end()
    Path("logs/slurm-61.out").write_text(
        "error: *** JOB 61 ON n1 CANCELLED AT 2026-01-05T09:30:30 DUE TO TIME LIMIT ***\n"
    )
    assert [launch["cause"] for launch in launches()] == ["time_limit", None]


@pytest.mark.parametrize("seed", range(20))
def test_records_get_the_same_launches_in_whatever_portions_they_come(seed):
    chance, expected = random.Random(seed), {}
    for number in range(1, 6):
        marks = {"rendezvous": f"gpu-0:{chance.randrange(2)}"} if seed % 2 else {}
        for rank in [0, *chance.sample(range(1, 4), chance.choice([2, 3, 3]))]:
            pid = rank + 1 if seed % 3 else 10 * number + rank
            Rank(rank, at=100 * number + chance.random(), pid=pid, start={"launch": marks}).say(f"{number} {rank}")
            expected[f"{number} {rank}"] = number
    with opened(["logs"], ignore) as sources:
        files = {source: [r for batch in Reader(source, ignore).batches(1 << 20) for r in batch] for source in sources}
        everything, growing = [record for own in files.values() for record in own], Launches()
        while source := chance.choice([source for source in sources if files[source]] or [None]):
            growing.add([record := files[source].pop(0)], source)
            assert growing.of(record).number
        for found in (growing, Launches(sources)):
            assert {own.message: found.of(own).number for own in everything if own.logger == "train"} == expected


@pytest.mark.parametrize("kind", ["a rank restarts first", "a launcher", "plain text"])
@pytest.mark.exhaustive
def test_follower_numbers_a_restart_as_merge_does(kind):
    def launch(number):
        at = ago(100 - 20 * number)
        if kind == "plain text":
            with open("logs/out", "a") as console:
                console.write(f"{BANNER}[rank0]: hello {'x' * number}\n[rank1]: hello {'x' * number}\n")
            return
        if kind == "a launcher":
            unranked(70 + number, at=at - 3).say(f"banner {'x' * number}", "WARNING")
        for rank in (1, 0):
            Rank(rank, 2, at=at - rank, pid=10 * number + rank).say(f"hello {'x' * number}")

    Path("logs").mkdir()
    launch(1)
    with following("logs") as shown:
        for number in (2, 3):
            shown(f"hello {'x' * (number - 1)}")
            launch(number)
        followed = shown("hello xxx")
    numbers = [{(own["message"], own["launch"]) for own in events} for events in (followed, merged())]
    assert numbers[0] == numbers[1] >= {("hello x", 1), ("hello xx", 2), ("hello xxx", 3)}


def test_status_shows_every_launch_that_is_running_and_none_that_was_killed_before():
    job(range(3), at=ago(9000), ending=None, run_id="killed")
    hung = sweep_point("a", [ago(200)] * 2, {}, run_id="hangs")
    done = sweep_point("b", [ago(190)] * 2, {}, run_id="done")
    for step in range(20):
        for rank in (*hung, *done):
            rank.say(f"step {step}")
    done[0].end(), done[1].end()
    text = command("status", "logs", status=1)[0]
    assert "Launch 2 (run id hangs): All ranks stopped" in text and "Launch 3 (run id done): The job has ended" in text
    assert {(row["launch"], row["state"]) for row in status()["ranks"]} == {(2, "running"), (3, "ended")}
    assert command("status", "--launch", "last", "logs")[0].startswith("The job has ended")


def test_rows_and_totals_are_those_worked_out_by_hand():
    fault = "RuntimeError: CUDA error: unspecified launch failure"
    job(range(1, 34), ending=fault)  # Step n is at second n, and the ranks end at 35 s.
    job(range(21, 51), at=100, ending=fault)  # It has done step 21 again at 101 s, and step 41 at 121 s.
    job(range(41, 61), at=200)  # It has done step 41 again at 201 s.
    job(range(1, 11), at=9000, ending="KeyError: 3")  # Nothing is known to be lost but the 2 s after its last step.
    found = listed()
    assert [(row["first_step"], row["last_step"], row["duration_s"], row["cause"]) for row in found["launches"]] == [
        *((1, 33, 35, "gpu_fault"), (21, 50, 32, "gpu_fault"), (41, 60, 21, None), (1, 10, 12, "program")),
    ]
    assert found["totals"] == {
        "running_s": 100,
        "lost_s": (101 - 21) + (201 - 121) + 2,
        "steps_redone": 13 + 10,
        "by_cause": {"gpu_fault": 2, "program": 1},
        "nodes": {"gpu-0": 2},
    }
    text = command("launches", "logs")[0]
    assert "21-50  error    Rank 1 on gpu-0 had a GPU fault after step 50." in text and "gpu-0 (2 times)" in text


def test_next_point_of_a_sweep_does_no_step_twice():
    for at, rate in ((0, "0.1"), (100, "0.2")):
        job(range(9), at=at, ending="KeyError: 3", start={"setup": {"command": ["train.py", "--lr", rate]}})
    assert listed()["totals"]["steps_redone"] == 0


@pytest.mark.parametrize("name", ["step", "iteration"])
def test_first_step_is_found_far_from_the_start_of_a_rank_file_and_of_plain_text(name):
    lines = [*["loading"] * 500, *(f"{name} {step} loss 2.5" for step in range(7, 900))]
    rank = Rank(0, 1, start={"launch": {"slurm_step": "61.0"}})
    for line in [*lines, *["saving"] * 9]:
        rank.say(line)
    Path("out").write_text("".join(f"[rank0]: {line}\n" for line in lines))
    for path in ("logs", "out"):
        assert [(row["first_step"], row["last_step"]) for row in listed(path)["launches"]] == [(7, 899)]


def test_last_launch_is_judged_without_parsing_the_rest(monkeypatch):
    for number in range(30):
        job(range(100 * number, 100 * number + 20), at=100 * number)
    parsed, parse = [], reader.own_records
    monkeypatch.setattr(reader, "own_records", lambda lines, *rest: parsed.extend(lines) or parse(lines, *rest))
    [launch] = launches("--launch", "last", "logs")
    assert (launch["launch"], launch["summary"]) == (30, "The job finished normally after step 2919.")
    assert parsed and min(json.loads(line)["timestamp"] for line in parsed) == launch["started"]


def test_copy_of_a_folder_adds_no_launch():
    job(range(3), ending="KeyError: 3"), job(range(3), at=50)
    shutil.copytree("logs", "copy")
    assert [launch["verdict"] for launch in launches("logs", "copy")] == ["error", "ok"]


def test_launch_chooses_in_merge_why_and_launches():
    job(range(3), ending="KeyError: 3"), job(range(5, 7), at=50)
    assert [event["message"][:6] for event in merged("--launch", 2, "logs")] == ["step 5", "step 6"]
    assert merged("--launch", 1, "--tail", 99, "logs") == [event for event in merged() if event["launch"] == 1]
    assert "launch 1 of 2" in command("why", "--launch", 1, "logs", status=1)[0]
    assert [row["launch"] for row in listed("--launch", "last", "logs")["launches"]] == [2]
    assert {row["state"] for row in status("--launch", 1, "logs")["ranks"]} == {"failed"}


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"run", "doctor", "skill"}))
def test_launch_that_does_not_exist_is_refused_by_every_command(name):
    job(range(3)), job(range(3), at=50)
    Rank(0, 1, at=99).say("timings", logger="rankfilter.comms", comms={"kinds": [], "calls": []})
    flags = {"report": ["-o", "-"], "ship": ["--endpoint", f"http://127.0.0.1:{jobs.free_port()}"]}.get(name, [])
    assert "there is no launch 4" in command(name, "--launch", 4, *flags, "logs", status=2)[1]
    for text in ("0", "-1", "first", ""):
        with pytest.raises(SystemExit, match="2"):
            command(name, f"--launch={text}", *flags, "logs")


@pytest.mark.parametrize("marks", [7, [], {"rendezvous": [], "attempt": {}, "parent_pid": "x", "node_rank": 1.5}])
def test_damaged_marks_and_setup_are_passed_over(marks):
    (
        job(range(3), start={"launch": marks, "setup": marks}),
        job(range(3), at=50, start={"setup": {"command": [[], None]}}),
    )
    assert [launch["verdict"] for launch in launches()] == ["ok", "ok"]
    assert command("diff", "logs")[0] and command("launches", "logs")[0]
