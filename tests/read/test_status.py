"""`status`, and `why` on a job that still runs."""

import os
import pty
import re
from pathlib import Path

import pytest

import jobs
from logs import Rank, ago, command, launches, status


def running(rank, steps, size=4, pace=1.0, quiet_for=0.0, every=1, text="step {} loss 2.5", **stamps):
    """A rank on another node, whose last step was `quiet_for` seconds ago."""
    logged = range(every, steps + 1, every)
    writer = Rank(rank, size, at=ago(quiet_for + len(logged) * every * pace + 1), **stamps)
    for step in logged:
        writer.say(text.format(step), after=pace * every)
    return writer


def odd(found=None):
    found = found or status()
    return found["behind"], found["silent"]


def test_hung_rank_lagging_rank_and_lone_warning_are_all_named():
    running(0, 100), running(1, 20, quiet_for=80), running(2, 40, pace=2.5)
    running(3, 50, quiet_for=50).say("disk 95% full", "WARNING", after=0).say("step 100 loss 2.5", after=50)
    found = status()
    assert odd(found) == ([2], [1])
    assert [(row["rank"], row["state"], row["step"]) for row in found["ranks"]] == [
        (rank, "running", step) for rank, step in enumerate([100, 20, 40, 100])
    ]
    assert 79 < found["ranks"][1]["age_s"] < 100 and found["ranks"][1]["message"] == "step 20 loss 2.5"
    text = command("status", "logs", status=1)[0]
    assert re.findall(r"^  ([\d,]+) +(\w+)", text, re.MULTILINE) == [
        ("1", "silent"),
        ("2", "behind"),
        ("0,3", "running"),
    ]
    assert "Rank 2 on gpu-0 is 60 steps behind." in text and "Only rank 3 logged this: disk 95% full" in text
    [launch] = launches()
    assert (launch["verdict"], launch["behind"], launch["silent"]) == (
        "unknown",
        [2],
        [{"node": "gpu-0", "ranks": [1]}],
    )
    assert "Rank 1 on gpu-0 has been silent" in launch["summary"] and "60 steps behind" in launch["summary"]
    assert [(note["kind"], note["ranks"], note["message"]) for note in launch["notes"]] == [
        ("lone_warning", [3], "disk 95% full")
    ]


HEALTHY = {
    "a step or two apart": lambda rank: running(rank, 100 - rank),
    "each at its own speed": lambda rank: running(rank, 100 - 11 * rank, pace=1 + rank / 8),
    "some log every 50 steps": lambda rank: running(rank, 349, every=50, quiet_for=49) if rank else running(0, 349),
    "only rank 0 logs steps": lambda rank: running(rank, 0, quiet_for=900).say("ready") if rank else running(0, 900),
    "slow steps": lambda rank: running(rank, 10, pace=600, quiet_for=550),
    "one clock is two minutes slow": lambda rank: running(rank, 100, quiet_for=120 * (rank == 2)),
    "still loading": lambda rank: running(rank, 0, quiet_for=200).say("a", after=0).say("b", after=0).say("c", after=0),
    "some have ended": lambda rank: running(rank, 50, quiet_for=50).end() if rank else running(0, 100),
    "one is first in a new epoch": lambda rank: running(rank, 99, text="epoch 0 step {}").say(
        f"epoch {int(rank == 1)} step {100 * (rank != 1)}", after=0
    ),
    "the first checkpoint": lambda rank: running(rank, 100, quiet_for=60).say(
        "waiting" if rank else "saving checkpoint", after=0
    ),
    "time per step differs": lambda rank: running(rank, 100, text=f"time per step: {100 * rank} ms, step {{}}"),
    "rank 0 evaluates": lambda rank: (
        running(rank, 100, quiet_for=60) if rank else running(0, 100, quiet_for=60).say("eval step 3", after=59)
    ),
}


@pytest.mark.parametrize("write", HEALTHY.values(), ids=HEALTHY)
def test_healthy_job_raises_no_alarm(write):
    for rank in range(4):
        write(rank)
    assert odd() == ([], [])
    assert command("status", "logs")[0].startswith("The job is running")


@pytest.mark.parametrize(("quiet_for", "silent"), [(70, []), (200, [0, 1, 2, 3])])
def test_pause_like_the_jobs_earlier_ones_is_no_hang(quiet_for, silent):
    for rank in range(4):
        writer = Rank(rank, at=ago(quiet_for + 300 + 2 * 59 + 1))
        for step in range(300):
            writer.say(f"step {step}", after=60 if step in (100, 200) else 1)
    assert odd() == ([], silent)


@pytest.mark.parametrize(
    ("size", "differ", "words"),
    [
        (4, None, None),
        (4, "step", "Rank 1 on gpu-0 differs, at step 99."),
        (2, "step", "Rank 1 on gpu-0 differs, at step 99."),
        (4, "line", "Rank 1 on gpu-0 differs, last said: opening shard 7."),
        (4, "retries", "Rank 1 on gpu-0 differs, last said: cannot connect."),
    ],
)
def test_ranks_that_all_stopped_are_said_to_and_the_odd_one_is_named(size, differ, words):
    writers = [running(rank, 100 - (differ == "step" and rank == 1), size, quiet_for=300) for rank in range(size)]
    if differ == "line":
        writers[1].say("opening shard 7")
    for _ in range(6 * (differ == "retries")):
        writers[1].say("cannot connect", "WARNING", after=50)
    found = status()
    assert found["all_stopped"] and found["different"] == ([1] if differ else [])
    assert found["summary"] == " ".join(filter(None, ["All ranks stopped at once, 5 min ago, after step 100.", words]))


@pytest.mark.parametrize("text", ["step {}", "Step: {}/900", "iter={} lr=3", "iteration {:>6}/ 900", "global_step={}"])
def test_step_comes_from_the_usual_texts_even_far_from_the_end(text):
    writer = running(0, 12, size=1, text=text)
    for _ in range(30):
        writer.say("cache is warm", after=0)
    assert status()["ranks"][0]["step"] == 12


@pytest.mark.parametrize(
    ("text", "fields", "step"),
    [
        ("step 12,200 of 50,000", {}, 12200),
        (" 40%|####  | 40/100 [00:40<01:00, 1it/s]", {}, 40),
        ("Loading shards: 40%|####  | 2/5 [00:40<01:00, 1it/s]", {}, None),
        ("train", {"step": 40.0}, 40),
    ],
)
def test_step_in_other_forms(text, fields, step):
    Rank(0, 1, at=ago(2)).say("train", step=1 if fields else None).say(text, **fields)
    assert status()["ranks"][0]["step"] == step


def test_majority_may_be_behind_and_so_may_a_rank_in_an_earlier_epoch():
    for rank in range(8):
        running(rank, 40 if rank < 5 else 100, size=8)
        running(
            rank, 80 if rank == 3 else 40, size=8, text=f"epoch {1 + (rank != 3)} step {{}}", path=f"epochs/{rank}.log"
        )
    assert (odd(), odd(status("epochs"))) == (([0, 1, 2, 3, 4], []), ([3], []))


@pytest.mark.parametrize("beating", [[0], [0, 1, 2, 3]])
def test_lines_of_a_timer_hide_no_hang(beating):
    for rank in range(4):
        writer = Rank(rank, at=ago(400))
        for second in range(399):
            writer.time += 1
            if second < 100 - (rank == 2):
                writer.say(f"step {second}", after=0)
            if second % 10 == 8 and rank in beating:
                writer.say(f"gpu mem {second} GB", after=0)
    assert (status()["all_stopped"], status()["different"]) == (True, [2])


@pytest.mark.parametrize("fast", [0, 8], ids=["the culprit's", "the other"])
def test_node_whose_clock_is_three_minutes_fast_hides_no_hang(fast):
    for rank in range(16):
        late = rank == 2
        running(rank, 100 - late, size=16, quiet_for=60 + late - 180 * (fast <= rank < fast + 8))
    found = status()
    assert (found["all_stopped"], found["different"], found["silent"]) == (True, [2], list(range(16)))


def test_fast_clock_with_no_step_to_compare_gives_no_negative_age():
    running(0, 5, size=16, quiet_for=1)
    Rank(8, 16, at=ago(-180)).say("step 900")
    assert [row["age_s"] for row in status()["ranks"] if row["rank"] == 8] == [0]


def test_error_that_one_rank_survived_is_a_lone_warning():
    running(0, 5, size=2), running(1, 4, size=2, quiet_for=1).say("NaN in grads", "ERROR", after=0).say("step 5")
    assert [(note["ranks"], note["message"]) for note in status()["notes"]] == [([1], "NaN in grads")]


def test_field_beats_text():
    Rank(0, 1, at=ago(2)).say("step 3 of warm-up", step=70).say("wrote step 2")
    assert status()["ranks"][0]["step"] == 70


def test_states_and_ranks_without_a_file():
    running(0, 9, size=6).end(), running(1, 9, size=6).crash("KeyError: 3"), running(2, 9, size=6)
    running(3, 9, size=6, node=os.uname().nodename, pid=1 << 23)
    found = status()
    assert [row["state"] for row in found["ranks"]] == ["ended", "failed", "running", "gone"]
    assert found["missing"] == [4, 5]


def test_warning_of_many_ranks_is_not_lone_and_a_filtered_console_shows_none():
    for rank in range(8):
        writer = running(rank, 5, size=8).say(f"slow disk on rank {rank}", "WARNING")
        if rank in (2, 5):
            writer.say(f"{rank} retries", "WARNING")
    assert [note["ranks"] for note in status()["notes"]] == [[2, 5]]
    Rank(0, path="console/out", noted=False).say("old flag", "WARNING")
    Rank(1, path="console/out", noted=False).say("trouble", "ERROR")
    assert launches("console")[0]["notes"] == []


def test_long_files_are_read_at_their_ends_and_only_the_last_launch_counts(monkeypatch):
    monkeypatch.setattr("rankfilter.read.status.latest._ALL_FILES_BYTES", 40_000)
    for rank in range(4):
        running(rank, 300, quiet_for=5000, pid=rank + 1).crash("KeyError: 3")
        # Every rank warned at its step 150, which only the hung rank's last lines still show.
        writer = running(rank, 150, quiet_for=850).say("old flag", "WARNING", after=0)
        for step in range(151, 160 if rank == 1 else 1001):
            writer.say(f"step {step} loss 2.5")
    found = status()
    assert {row["state"] for row in found["ranks"]} == {"running"}
    assert (odd(found), found["notes"]) == (([], [1]), [])


def test_two_roles_are_each_judged_among_their_own():
    for rank in range(2):
        running(rank, 500, size=2, role="rollout", path=f"logs/rollout-{rank}.jsonl", pid=50 + rank, pace=0.1)
        running(rank, 20, size=2, role="trainer", path=f"logs/trainer-{rank}.jsonl")
    assert odd() == ([], [])
    assert sorted({row["role"] for row in status()["ranks"]}) == ["rollout", "trainer"]


def test_many_ranks_that_all_differ_fit_one_screen():
    for rank in range(600):
        running(rank, 3, size=600).say(f"reading {'abcdefghijklmnopqrstuvwxyz'[rank % 26]}\x1b[2J" + "x" * 500, after=0)
    lines = command("status", "logs")[0].splitlines()
    assert len(lines) < 24 and max(map(len, lines)) < 170 and "\x1b" not in "".join(lines)


@pytest.mark.parametrize("name", ["status", "stacks"])
def test_folder_without_logs_gets_a_clear_message(name):
    Path("logs").mkdir()
    assert command(name, "logs", status=2)[1] == f"rankfilter {name}: logs: there are no log files in this folder\n"


def test_watch_redraws_on_a_terminal():
    writer = running(0, 5, size=1)
    outer, inner = pty.openpty()
    seen = b""
    with jobs.started(*jobs.RANKFILTER, "status", "--watch", "logs", stdout=inner, env={"TERM": "xterm"}):
        for text in (b"at step 5", b"at step 6"):
            while text not in seen:
                seen += os.read(outer, 4096)
            writer.say("step 6 [bold]", after=0)
    assert b"\x1b[2K" in seen


@pytest.mark.torch
@pytest.mark.exhaustive
def test_real_hang_from_symptom_to_answer():
    with jobs.started(*jobs.forked(4, jobs.ROOT / "tests/programs/stuck.py", "loader")) as job:
        jobs.wait_for(lambda: len(jobs.rank_files()) == 4 and status()["silent"] == [0, 1, 2, 3])
        assert status()["summary"].startswith("All ranks stopped at once")
        assert [note["ranks"] for note in status()["notes"]] == [[3]]
        found = jobs.strict(command("stacks", "--json", "logs")[0])
        assert [(group["kind"], group["ranks"]) for group in found["groups"]] == [
            *(("rank", [2]), ("rank", [0, 1, 3])),
            ("child", [2]),
        ]
        assert "in all_reduce" in found["groups"][1]["stack"] and "in read_sample" in found["groups"][2]["stack"]
        assert status()["different"] == [2]
        [launch] = launches()
        assert "Rank 2" in launch["summary"] and [place["ranks"] for place in launch["places"]] == [[2], [0, 1, 3]]
        assert "in all_reduce" in command("status", "logs", status=1)[0]
        assert "in all_reduce" in command("report", "logs", "-o", "-")[0]
        Path("go").touch()
        jobs.finish(job)
    assert launches()[0]["verdict"] == "ok"
    assert {(row["state"], row["place"]) for row in status()["ranks"]} == {("ended", None)}


@pytest.mark.torch
@pytest.mark.exhaustive
def test_primary_inside_run_once_raises_no_alarm():
    with jobs.started(*jobs.forked(4, jobs.ROOT / "tests/programs/stuck.py", "run_once")) as job:
        jobs.wait_for(lambda: len(jobs.rank_files()) == 4 and all(row["step"] == 4 for row in status()["ranks"]))
        jobs.wait_for(lambda: min(row["age_s"] for row in status()["ranks"]) > 6)
        assert odd() == ([], [])
        assert "Ranks 0-1,3 are waiting in run_once for rank 2." in status()["summary"]
        Path("go").touch()
        assert "waiting for" not in jobs.finish(job).stderr
